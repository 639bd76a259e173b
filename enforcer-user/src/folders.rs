//! The folders that make up one installation.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt as _, MetadataExt as _};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Folders")]
pub(crate) struct Folders {
    /// Where the ledger is kept
    #[arg(
        long,
        global = true,
        value_name = "DIR",
        env = "ENFORCER_STATE_DIR",
        default_value = "/var/lib/enforcer"
    )]
    pub(crate) state_dir: PathBuf,
    /// Where the control socket is
    #[arg(
        long,
        global = true,
        value_name = "DIR",
        env = "ENFORCER_RUN_DIR",
        default_value = "/run/enforcer"
    )]
    pub(crate) run_dir: PathBuf,
    /// Where maps and links are pinned; a BPF filesystem is mounted if need be
    #[arg(
        long,
        global = true,
        value_name = "DIR",
        env = "ENFORCER_PIN_DIR",
        default_value = "/sys/fs/bpf/enforcer"
    )]
    pub(crate) pin_dir: PathBuf,
    /// A CA to use in place of the host's own: tls.crt, tls.key and, for a rotation, ca.crt
    #[arg(long, global = true, value_name = "DIR", env = "ENFORCER_CA_DIR")]
    pub(crate) ca_dir: Option<PathBuf>,
}

impl Folders {
    /// The flags that give another process these same folders, wherever it starts.
    pub(crate) fn as_flags(&self) -> Result<Vec<PathBuf>> {
        let flags = [
            ("--state-dir", &self.state_dir),
            ("--run-dir", &self.run_dir),
            ("--pin-dir", &self.pin_dir),
        ];
        let mut all = Vec::new();
        for (flag, folder) in flags.into_iter().chain(self.ca_dir.iter().map(|ca| ("--ca-dir", ca)))
        {
            all.extend([flag.into(), std::path::absolute(folder)?]);
        }
        Ok(all)
    }
}

/// Folders that no other daemon can use until this is dropped, or its process dies.
#[derive(Default)]
pub(crate) struct Locks {
    held: Vec<(File, (u64, u64))>,
    /// How many of those, from the first, came from another daemon.
    handed_over: usize,
}

/// Another process holds one of the folders.
#[derive(Debug)]
pub(crate) struct Busy(PathBuf);

impl Locks {
    pub(crate) fn handed_over(locks: Vec<OwnedFd>) -> Result<Self> {
        let identified =
            |file: File| file.metadata().map(|facts| (file, (facts.dev(), facts.ino())));
        let held =
            locks.into_iter().map(File::from).map(identified).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { handed_over: held.len(), held })
    }

    pub(crate) fn were_all_handed_over(&self, folders: &[&Path]) -> bool {
        let mut identities =
            folders.iter().map(|folder| folder.metadata().map(|f| (f.dev(), f.ino())));
        identities.all(|id| {
            id.is_ok_and(|id| self.held.iter().take(self.handed_over).any(|(_, held)| *held == id))
        })
    }

    /// Whoever gets these holds the same locks.
    pub(crate) fn copies(&self) -> std::io::Result<Vec<OwnedFd>> {
        self.held.iter().map(|(file, _)| file.try_clone().map(OwnedFd::from)).collect()
    }

    /// Makes the folder, for root alone, if it is not there.
    pub(crate) fn take(&mut self, folder: &Path) -> Result<()> {
        let opened = (DirBuilder::new().recursive(true).mode(0o700).create(folder))
            .and_then(|()| File::open(folder))
            .and_then(|file| Ok((file.metadata()?, file)));
        let (facts, file) = opened.with_context(|| format!("cannot use {}", folder.display()))?;
        let identity = (facts.dev(), facts.ino());
        if self.held.iter().any(|(_, held)| *held == identity) {
            return Ok(());
        }
        match file.try_lock() {
            Ok(()) => self.held.push((file, identity)),
            Err(TryLockError::WouldBlock) => bail!(Busy(folder.into())),
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", folder.display()),
        }
        Ok(())
    }
}

impl std::fmt::Display for Busy {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "another daemon is already running on {}; stop it, replace it with --take-over, or give this \
             one its own --state-dir, --run-dir and --pin-dir",
            self.0.display()
        )
    }
}

impl std::error::Error for Busy {}
