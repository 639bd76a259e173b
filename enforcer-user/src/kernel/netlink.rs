//! What sock_diag and rtnetlink have in common.

use std::fs::File;
use std::io;

use anyhow::{Context as _, Result, anyhow};
use netlink_packet_core::{
    Emitable, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
};
use netlink_sys::Socket;
use nix::sched::{CloneFlags, setns};

pub(super) struct Netlink(Socket);

impl Netlink {
    pub(super) fn here(protocol: isize) -> Result<Self> {
        Ok(Self(Socket::new(protocol).context("cannot open netlink")?))
    }

    /// Shows `each` the replies, up to the end of a dump or up to an acknowledgement.
    pub(super) fn ask<T: NetlinkDeserializable>(
        &self,
        kind: u16,
        flags: u16,
        request: &[u8],
        mut each: impl FnMut(T),
    ) -> io::Result<()> {
        let mut header = NetlinkHeader::default();
        header.message_type = kind;
        header.flags = NLM_F_REQUEST | flags;
        header.length = (header.buffer_len() + request.len()) as u32;
        self.0.send(&[&emit(&header), request].concat(), 0)?;
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let message = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
                let length = (message.header.length as usize).next_multiple_of(4);
                rest = rest.get(length..).unwrap_or_default();
                let code = match message.payload {
                    NetlinkPayload::InnerMessage(reply) => {
                        each(reply);
                        continue;
                    }
                    NetlinkPayload::Done(done) => done.code,
                    NetlinkPayload::Error(error) => error.raw_code(),
                    _ => continue,
                };
                return if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(-code)) };
            }
        }
    }
}

pub(super) fn emit(item: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; item.buffer_len()];
    item.emit(&mut bytes);
    bytes
}

pub(super) fn inside<T: Send>(
    namespace: &File,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    aside(|| {
        setns(namespace, CloneFlags::CLONE_NEWNET).context("cannot enter an agent's network")?;
        work()
    })
}

/// Runs `work` on a thread of its own, so that a namespace which it enters is never left entered.
pub(super) fn aside<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| anyhow!("a namespace thread failed"))?
    })
}
