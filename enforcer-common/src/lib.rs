//! Everything that the kernel decides, written once and without `std`.
//!
//! The eBPF hooks run this code against BPF maps, the daemon runs it against the same memory, and
//! tests run it against plain vectors. [`Maps`] and [`Wire`] are all that differs between them.

#![no_std]
#![cfg_attr(target_arch = "bpf", feature(core_intrinsics))]
#![cfg_attr(
    target_arch = "bpf",
    expect(internal_features, reason = "the BPF target has no stable atomics")
)]

pub mod account;
mod admit;
pub mod estimate;
pub mod fence;
pub mod flow;
pub mod guard;
pub mod hello;
mod host;
pub mod layout;
pub mod limit;
pub mod names;
pub mod owner;
pub mod packet;
mod records;
pub mod share;
mod turns;
mod units;
mod word;

pub use host::{Dialler, Fault, Listener, Maps, SocketState, Wire};
pub use units::{AccountId, CgroupId, LimitId, Meter, Nanos, NetworkId, Period, Seq};
pub use word::{Half, Word};
