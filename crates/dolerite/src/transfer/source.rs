//! A consistent image of somebody's SQLite database, taken without changing or adding a file.
//!
//! Even a read-only connection creates a missing `-wal` and `-shm`, and cannot roll back a journal. So:
//!
//! | Beside the file      | The image is                                               |
//! |----------------------|------------------------------------------------------------|
//! | nothing, or a journal in use | the file itself, under SQLite's read lock unless it is in WAL mode |
//! | `-wal` and `-shm`    | a backup by SQLite, which keeps in step with other processes |
//! | only a `-wal`, or a hot journal | a copy of both, recovered by SQLite             |

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::backup::{Backup, StepResult};
use rusqlite::{Connection, ErrorCode, OpenFlags};
use tempfile::TempDir;

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// The byte of the header that is 2 in WAL mode, and 3 in the WAL2 mode that Bedrock uses.
const READ_VERSION: usize = 19;
const CHANGED: &str = "another process changed the file while it was being read; try again";

pub struct Source {
    /// This field is dropped before `file`, because closing any descriptor of a file releases the process's locks on
    /// it.
    _read_lock: Option<Connection>,
    file: File,
    stamp: Stamp,
    left: u64,
    _folder: Option<TempDir>,
}

/// A file's size and time of change.
type Stamp = (u64, SystemTime);

fn stamp(metadata: io::Result<fs::Metadata>) -> io::Result<Stamp> {
    metadata.and_then(|metadata| Ok((metadata.len(), metadata.modified()?)))
}

/// The `-wal`, `-shm` or `-journal` of a database.
pub fn sidecar(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

impl Source {
    /// Resolves symbolic links, as SQLite does to find a database's journal and WAL.
    pub fn locate(path: &Path) -> Result<PathBuf> {
        ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
        Ok(path.canonicalize()?)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let mut header = Vec::new();
        File::open(path)?.take(100).read_to_end(&mut header)?;
        if header.get(READ_VERSION) == Some(&3) {
            return Self::in_wal2_mode(path);
        }
        let has = |suffix| sidecar(path, suffix).exists();
        let is_wal = has("-wal") || header.get(READ_VERSION) == Some(&2);
        if has("-wal") && header.is_empty() {
            bail!("it is cut short: it is empty, yet has a -wal");
        }
        if is_wal && !(has("-wal") && has("-shm")) {
            return match has("-wal") || has("-journal") {
                true => Self::recovered_copy(path),
                false => Self::new(path, None, None),
            };
        }
        match lock_for_reading(path) {
            Ok(connection) if is_wal => Self::backup(path, &connection),
            Ok(connection) => Self::new(path, Some(connection), None),
            Err(error) => match error.sqlite_error_code() {
                Some(ErrorCode::ReadOnly | ErrorCode::CannotOpen) => Self::recovered_copy(path),
                // The server says more precisely what is wrong.
                Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) if !is_wal => {
                    Self::new(path, None, None)
                }
                Some(ErrorCode::DatabaseBusy) => bail!("another process keeps it locked"),
                _ => Err(error.into()),
            },
        }
    }

    fn new(path: &Path, read_lock: Option<Connection>, folder: Option<TempDir>) -> Result<Self> {
        let file = File::open(path)?;
        let stamp = stamp(file.metadata())?;
        Ok(Self {
            _read_lock: read_lock,
            file,
            stamp,
            left: stamp.0,
            _folder: folder,
        })
    }

    /// Our SQLite cannot read WAL2 logs, so the file must be complete without them.
    fn in_wal2_mode(path: &Path) -> Result<Self> {
        let is_used = |suffix| {
            sidecar(path, suffix)
                .metadata()
                .is_ok_and(|log| log.len() > 0)
        };
        ensure!(
            !is_used("-wal") && !is_used("-wal2"),
            "it is in WAL2 mode, and may have commits that are only in its -wal or -wal2; stop its \
             server, and run PRAGMA journal_mode = DELETE with that server's own build of SQLite"
        );
        Self::new(path, None, None)
    }

    fn backup(path: &Path, connection: &Connection) -> Result<Self> {
        check_whole_pages(fs::metadata(path)?.len(), connection)?;
        let (folder, copy) = scratch()?;
        let mut target = Connection::open(&copy)?;
        target.execute_batch("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")?;
        let outcome = Backup::new(connection, &mut target)?.step(-1);
        let outcome = outcome.with_context(|| no_copy(&folder))?;
        ensure!(
            outcome == StepResult::Done,
            "another process keeps it locked"
        );
        drop(target);
        Self::new(&copy, None, Some(folder))
    }

    fn recovered_copy(path: &Path) -> Result<Self> {
        const SUFFIXES: [&str; 3] = ["", "-wal", "-journal"];
        let stamps = || SUFFIXES.map(|suffix| stamp(sidecar(path, suffix).metadata()).ok());
        let before = stamps();
        let (folder, copy) = scratch()?;
        for (suffix, _) in SUFFIXES
            .iter()
            .zip(before)
            .filter(|(_, stamp)| stamp.is_some())
        {
            let original = sidecar(path, suffix);
            let unreadable = || format!("cannot read {}", original.display());
            let mut original = File::open(&original).with_context(unreadable)?;
            // `fs::copy` would make the copy of a read-only file read-only too.
            File::create(sidecar(&copy, suffix))
                .and_then(|mut copy| io::copy(&mut original, &mut copy))
                .with_context(|| no_copy(&folder))?;
        }
        ensure!(stamps() == before, CHANGED);

        let connection = Connection::open(&copy)?;
        connection.execute_batch("PRAGMA synchronous = OFF; PRAGMA schema_version")?;
        check_whole_pages(fs::metadata(&copy)?.len(), &connection)?;
        connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
        drop(connection);
        Self::new(&copy, None, Some(folder))
    }

    pub fn size(&self) -> u64 {
        self.stamp.0
    }
}

/// Withholds the last bytes of a file that has changed, so that the server never gets a torn one whole.
impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (&self.file).take(self.left).read(buffer)?;
        self.left -= count as u64;
        if (self.left == 0 || count == 0) && stamp(self.file.metadata())? != self.stamp {
            return Err(io::Error::other(CHANGED));
        }
        Ok(count)
    }
}

fn lock_for_reading(path: &Path) -> rusqlite::Result<Connection> {
    let path = percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    let connection = Connection::open_with_flags(format!("file:{path}?readonly_shm=1"), flags)?;
    connection.busy_timeout(LOCK_TIMEOUT)?;
    connection.execute_batch("BEGIN; PRAGMA schema_version")?;
    Ok(connection)
}

/// Refuses a file that ends within a page. SQLite would pad it with zeros, hiding the truncation from the server.
fn check_whole_pages(size: u64, connection: &Connection) -> Result<()> {
    let page_size: u32 = connection.pragma_query_value(None, "page_size", |row| row.get(0))?;
    ensure!(
        size.is_multiple_of(page_size.into()),
        "it is cut short: it ends within a page"
    );
    Ok(())
}

fn scratch() -> Result<(TempDir, PathBuf)> {
    let folder = TempDir::with_prefix("dolerite-import-");
    let folder = folder.context("cannot make a temporary folder (TMPDIR)")?;
    crate::process::remove_if_interrupted(folder.path())?;
    let copy = folder.path().join("copy.db");
    Ok((folder, copy))
}

fn no_copy(folder: &TempDir) -> String {
    format!("cannot copy it to {} (TMPDIR)", folder.path().display())
}
