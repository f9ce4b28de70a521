//! SQLite on its own VFS, set up as its users are advised to: WAL, `synchronous = NORMAL` and a mapped file.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use rusqlite::{Connection, OpenFlags};

use crate::timer::{Outcome, Timer};

/// Long enough that a writer which starves through a whole run does not fail.
const BUSY_TIMEOUT: Duration = Duration::from_secs(600);
/// SQLite maps no more than this unless it is built to.
const MAPPED_BYTES: i64 = 0x7fff_0000;

/// Keep this connection open while the others run, so that none of them has to set the WAL up or take it down.
pub fn open_first(file: &Path) -> Result<Connection> {
    let connection = open(file)?;
    let mode: String = connection.query_one("PRAGMA journal_mode = WAL", [], |row| row.get(0))?;
    ensure!(mode == "wal", "the journal mode stayed {mode}");
    connection.execute_batch("PRAGMA schema_version")?;
    Ok(connection)
}

pub fn open(file: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(file, flags)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    connection.pragma_update(None, "mmap_size", MAPPED_BYTES)?;
    Ok(connection)
}

/// Inserts into the empty table `users` of `workloads/schema.sql`. Each writer is a thread with a connection.
pub fn insert(timer: &Timer, file: &Path, writers: usize) -> Result<Outcome> {
    let first = open_first(file)?;
    let outcome = timer.run(writers, |_, phases| {
        let connection = open(file)?;
        let sql = "INSERT INTO users VALUES (?, '2026-01-01T00.00.00.000000Z', 'Hello')";
        let mut statement = connection.prepare(sql)?;
        phases.repeat(|| {
            let key = uuid::Builder::from_random_bytes(fastrand::u128(..).to_ne_bytes());
            statement.execute([key.into_uuid().to_string()])?;
            Ok(())
        })
    });
    let rows: i64 = first.query_one("SELECT count(*) FROM users", [], |row| row.get(0))?;
    let total = outcome.total;
    ensure!(rows as u64 == total, "{total} inserts left {rows} rows");
    Ok(outcome)
}
