//! Notices when a file has changed, and has stopped changing.

use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};

use enforcer_common::Nanos;

/// A policy that is still being written can be valid and yet lack half of its agents.
const QUIET: Nanos = Nanos::from_millis(200);

/// Links are followed, so a ConfigMap's swap of one counts as a change. `None` is no file.
type Stamp = Option<(u64, u64, i64, i64)>;

pub(super) struct WatchedFile {
    path: PathBuf,
    read: Stamp,
    /// A change, and when it was first seen.
    pending: Option<(Stamp, Nanos)>,
}

impl WatchedFile {
    /// Call it before the file is first read, so that no change falls in between.
    pub(super) fn new(path: PathBuf) -> Self {
        Self { read: stamp(&path), pending: None, path }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn is_changing(&self) -> bool {
        self.pending.is_some()
    }

    /// Whether to read the file again now.
    pub(super) fn is_due(&mut self, now: Nanos) -> bool {
        self.advance(stamp(&self.path), now)
    }

    fn advance(&mut self, stamp: Stamp, now: Nanos) -> bool {
        let since = self.pending.filter(|&(pending, _)| pending == stamp).map_or(now, |(_, at)| at);
        let due = stamp != self.read && now - since >= QUIET;
        if due {
            self.read = stamp;
        }
        self.pending = (stamp != self.read).then_some((stamp, since));
        due
    }
}

fn stamp(path: &Path) -> Stamp {
    let facts = std::fs::metadata(path).ok()?;
    Some((facts.ino(), facts.size(), facts.ctime(), facts.ctime_nsec()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_once_after_it_stops_growing() {
        let mut file = WatchedFile::new("/nonexistent".into());
        let mut look =
            |size, millis| file.advance(Some((1, size, 0, 0)), Nanos::from_millis(millis));
        let due = [
            look(0, 0),
            look(90, 250),
            look(200, 500),
            look(200, 600),
            look(200, 750),
            look(200, 999),
        ];
        assert_eq!(due, [false, false, false, false, true, false]);
    }
}
