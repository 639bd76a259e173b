//! The daemon: starts the engine, or leaves the host as it was, and then feeds it events.

mod absent;
mod closer;
mod engine;
mod memory;
mod metering;
mod monitor;
mod policy_file;
mod reach;
mod serve;
mod source;
mod status;

use std::path::PathBuf;

use anyhow::{Result, bail};

pub(crate) use absent::{detach, end_connections, guarded_interfaces, mend_interfaces};

use self::engine::Engine;
use self::policy_file::PolicyFile;
use self::serve::Daemon;
use self::source::Source;
use crate::control::Server;
use crate::folders::{Folders, Locks};
use crate::kernel::{Cgroups, Feeds, Hooks, Pins, host};
use crate::ledger::Ledger;

#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) policy: Option<PathBuf>,
    /// Exit when no `run` is left.
    pub(crate) transient: bool,
}

/// `on_locked` is called once this is the only daemon on its folders.
pub(crate) async fn run(
    folders: &Folders,
    options: Options,
    on_locked: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let file = options.policy.as_deref().map(std::path::absolute).transpose()?.map(PolicyFile::new);
    let source = options.policy.as_deref().map(Source::read).transpose()?;
    host::require_root()?;
    host::require_kernel()?;
    let cgroups = Cgroups::find()?;

    let mut locks = Locks::default();
    locks.take(&folders.run_dir)?;
    locks.take(&folders.state_dir)?;
    let ledger = Ledger::open(&folders.state_dir)?;
    let pins = Pins::at(&folders.pin_dir);
    pins.mount()?;
    locks.take(&folders.pin_dir)?;

    let is_first = !pins.exist()?;
    let started = on_locked().and_then(|()| {
        let server = Server::bind(&folders.run_dir)?;
        let (engine, feeds) = start(source, ledger, folders, cgroups, is_first)?;
        Daemon::new(engine, feeds, server, file, options.transient)
    });
    // Hooks that were there before stay, whatever has gone wrong now.
    if started.is_err() && is_first {
        pins.remove()?;
    }
    started?.serve(folders, locks).await
}

fn start(
    source: Option<Source>,
    ledger: Ledger,
    folders: &Folders,
    cgroups: Cgroups,
    is_first: bool,
) -> Result<(Engine, Feeds)> {
    let (hooks, feeds) = Hooks::load(&Pins::at(&folders.pin_dir))?;
    let engine = Engine::start(source, ledger, folders, hooks, cgroups, host::now())?;
    match engine.placement.failures.first() {
        Some(failure) if is_first => bail!("{failure}"),
        _ => Ok((engine, feeds)),
    }
}
