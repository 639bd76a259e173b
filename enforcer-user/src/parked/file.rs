//! The file that holds parked work. It is made with the first request, since most hosts have none.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use parking_lot::Mutex;
use rusqlite::{Connection, TransactionBehavior};

const FORMAT: u32 = 1;
/// Left free on the disk for the ledger.
const SPARE: u64 = 64 << 20;

pub(super) struct File {
    path: PathBuf,
    db: Mutex<Option<Connection>>,
}

impl File {
    pub(super) fn in_folder(folder: &Path) -> Self {
        Self { path: folder.join("parked.sqlite"), db: Mutex::default() }
    }

    /// Makes the file if need be, and fails unless its disk can spare `size` bytes.
    pub(super) fn make_room(&self, size: u64) -> Result<()> {
        // Closing any descriptor of the file would drop the locks that SQLite has on it.
        if self.db.lock().is_none() && !self.path.exists() {
            let made = OpenOptions::new().create(true).append(true).mode(0o600).open(&self.path);
            made.with_context(|| format!("cannot make {}", self.path.display()))?;
        }
        let space = nix::sys::statvfs::statvfs(&self.path)?;
        let free = space.blocks_available().saturating_mul(space.fragment_size());
        ensure!(free >= size + SPARE, "the disk has under 64 MiB free");
        Ok(())
    }

    /// Runs `work` as one transaction, which is on disk when this returns.
    /// With no file there is no work, and the outcome is the empty one.
    pub(super) fn transact<T: Default>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T>,
    ) -> Result<T> {
        let mut db = self.db.lock();
        let fault = || format!("cannot use {}", self.path.display());
        if db.is_none() && self.path.try_exists().with_context(fault)? {
            *db = Some(connect(&self.path).with_context(fault)?);
        }
        let Some(db) = db.as_mut() else { return Ok(T::default()) };
        let transaction =
            db.transaction_with_behavior(TransactionBehavior::Immediate).with_context(fault)?;
        let outcome = work(&transaction)?;
        transaction.commit().with_context(fault)?;
        Ok(outcome)
    }
}

fn connect(path: &Path) -> Result<Connection> {
    let mut db = Connection::open(path)?;
    db.busy_timeout(Duration::from_secs(5))?;
    let format =
        |db: &Connection| db.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0));
    let found = format(&db)?;
    ensure!(
        found <= FORMAT,
        "it has format {found}, and this version reads format {FORMAT}; upgrade enforcer"
    );
    // A prompt that is deleted is overwritten, and no write-ahead log keeps a copy.
    db.execute_batch(
        "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL;
         PRAGMA secure_delete = ON; PRAGMA foreign_keys = ON",
    )?;
    let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    if format(&transaction)? == 0 {
        transaction.execute_batch(include_str!("schema.sql"))?;
        transaction.pragma_update(None, "user_version", FORMAT)?;
    }
    transaction.commit()?;
    Ok(db)
}
