use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context as _, Result};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use crate::kernel::Cgroups;
use crate::policy::CgroupPath;

/// Becomes readable when a cgroup that matters may have been made or removed.
pub(crate) struct CgroupWatch(Inotify);

impl CgroupWatch {
    pub(crate) fn new() -> Result<Self> {
        let flags = InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC;
        Ok(Self(Inotify::init(flags).context("cannot watch for new cgroups")?))
    }

    /// Watches the nearest parent of each path that exists, and each of `folders` itself. The periodic
    /// scan covers a watch that cannot be added.
    pub(crate) fn cover<'a>(
        &self,
        cgroups: &Cgroups,
        paths: impl Iterator<Item = &'a CgroupPath>,
        folders: impl Iterator<Item = &'a CgroupPath>,
    ) {
        let mut parents: BTreeSet<Vec<_>> = paths.map(|path| path.ancestors().collect()).collect();
        parents.extend(
            folders.map(|path| [path.clone()].into_iter().chain(path.ancestors()).collect()),
        );
        let changes = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE;
        for chain in parents {
            let mut nearest_first = chain.iter().map(CgroupPath::as_str).chain(["/"]);
            nearest_first.any(|path| self.0.add_watch(&cgroups.folder(path), changes).is_ok());
        }
    }

    pub(crate) fn drain(&self) {
        while self.0.read_events().is_ok() {}
    }
}

impl AsFd for CgroupWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
