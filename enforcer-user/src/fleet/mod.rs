//! What hosts share through Valkey or Redis.
//!
//! `member` is one host's side of the exchange and does no I/O. `exchange.lua` is the store's side.

mod claim;
mod client;
mod member;
mod notice;
#[cfg(test)]
mod simulation;
mod views;
mod wire;

pub(crate) use claim::Claim;
pub(crate) use client::Client;
pub(crate) use member::{Health, Identity, Member};
pub(crate) use notice::{Notice, Stopped};
pub(crate) use views::{Peer, View};
pub(crate) use wire::{Answer, Message, Reply};
