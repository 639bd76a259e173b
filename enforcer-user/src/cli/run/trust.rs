//! Makes a metered command's TLS clients trust the enforcer's CA, besides what they trust already.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt as _;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use tempfile::TempDir;

use crate::proxy::{self, system_roots_pem};

/// The files last until this is dropped.
pub(super) struct Trust {
    pub(super) variables: Vec<(&'static str, PathBuf)>,
    folder: TempDir,
}

impl Trust {
    pub(super) fn in_ca(certificate: &str) -> Result<Self> {
        let make = || {
            // The command may run as another user.
            let folder = tempfile::Builder::new().prefix("enforcer-ca-").tempdir()?;
            fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
            let (roots, mut variables) = (system_roots_pem(), Vec::new());
            let usual = proxy::Trust::REPLACING.map(|name| (name, roots.as_str())).into_iter();
            for (name, usual) in usual.chain(proxy::Trust::ADDING.map(|name| (name, ""))) {
                let own = std::env::var_os(name).and_then(|path: OsString| fs::read(path).ok());
                let path = folder.path().join(format!("{name}.pem"));
                let before = own.as_deref().unwrap_or(usual.as_bytes());
                fs::write(&path, [before, b"\n", certificate.as_bytes()].concat())?;
                fs::set_permissions(&path, Permissions::from_mode(0o644))?;
                variables.push((name, path));
            }
            anyhow::Ok(Self { variables, folder })
        };
        make().context("cannot write the CA's certificate for the command")
    }

    /// For what the command has left running.
    pub(super) fn keep(self) {
        drop(self.folder.keep());
    }
}
