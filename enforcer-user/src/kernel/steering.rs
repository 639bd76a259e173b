//! What the daemon and the hooks tell each other about single sockets.

use std::io;
use std::os::fd::AsRawFd;

use anyhow::Result;
use aya::maps::{HashMap, MapData, SkStorage};
use enforcer_common::flow::Flow;
use enforcer_common::layout::{Dial, Origin};
use parking_lot::Mutex;

use super::Pins;
use super::plain::Plain;

pub(crate) struct Steering {
    dials: Mutex<HashMap<MapData, Plain<Origin>, Plain<Dial>>>,
    flows: Mutex<SkStorage<MapData, [u8; size_of::<Flow>()]>>,
}

impl Steering {
    pub(crate) fn open(pins: &Pins) -> Result<Self> {
        Ok(Self { dials: Mutex::new(pins.open("DIALS")?), flows: Mutex::new(pins.open("FLOWS")?) })
    }

    /// `None` for a connection that the hooks did not steer.
    pub(crate) fn dial(&self, origin: Origin) -> Option<Dial> {
        self.dials.lock().get(&Plain(origin), 0).ok().map(|Plain(dial)| dial)
    }

    pub(crate) fn forget(&self, origin: Origin) {
        let _ = self.dials.lock().remove(&Plain(origin));
    }

    /// Marks a socket as the daemon's. Only such a listener is steered to, and such a connection is
    /// not judged even where the daemon runs under the hooks.
    pub(super) fn claim(&self, socket: &impl AsRawFd) -> io::Result<()> {
        self.flows.lock().insert(socket, Flow::DAEMONS, 0).map_err(io::Error::other)
    }
}
