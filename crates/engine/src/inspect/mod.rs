//! Checks a SQLite file from outside before it becomes a database, and later for `verify`.

mod integrity;

use std::path::Path;

use dolerite_store::StagedFile;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use crate::header::{self, CHANGE_COUNTER, FORMAT_VERSIONS, MAGIC, PAGE_COUNT, VALID_FOR};
use crate::{Error, ErrorKind, Result, Session, Value, Values};
pub use integrity::IntegrityReport;

/// CHECK constraints are left out: rows may break them in a sound file, and they are arbitrary code.
const SET_UP: &str = "PRAGMA ignore_check_constraints = ON; PRAGMA cache_size = -32768";

fn refused(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Corrupt, format!("the file {problem}"))
}

fn damaged(problem: impl std::fmt::Display) -> Error {
    refused(format!("is corrupt: {problem}"))
}

/// Refuses what cannot be a SQLite file, given its `bytes` at `offset`.
pub fn check_start(bytes: &[u8], offset: u64) -> Result<()> {
    let expected = MAGIC.get(offset as usize..).unwrap_or_default();
    match expected
        .iter()
        .zip(bytes)
        .all(|(wanted, found)| wanted == found)
    {
        true => Ok(()),
        false => Err(refused("is not a SQLite database, or is an encrypted one")),
    }
}

/// Checks the whole file, and takes it out of WAL mode. Returns its page size. To SQLite, an empty file
/// is an empty database.
pub fn prepare_import(staged: &StagedFile) -> Result<u32> {
    let file = staged.file();
    let size = file.size()?;
    if size == 0 {
        return Ok(0);
    }
    let mut header = [0; header::SIZE];
    file.read_at(&mut header, 0)?;
    let (page_size, full_size) = measure(&header, size)?;
    if !matches!(header[FORMAT_VERSIONS], [1..=3, 1..=3]) {
        return Err(refused(
            "has a format version that this SQLite does not know",
        ));
    }
    file.write_at(&[1, 1], FORMAT_VERSIONS.start as u64)?;
    // SQLite may have set space aside past the last page.
    file.resize(full_size)?;
    match crate::ffi::guarded(|| check_file(staged.path()))? {
        Ok(report) => match report.problems.first() {
            Some(problem) => Err(damaged(problem)),
            None => Ok(page_size),
        },
        Err(error) => Err(match error.sqlite_error_code() {
            Some(ErrorCode::SystemIoFailure | ErrorCode::CannotOpen | ErrorCode::DiskFull) => {
                Error::new(ErrorKind::Io, format!("cannot check the file: {error}"))
            }
            _ => damaged(error),
        }),
    }
}

/// The page size, and the size that the file should have.
fn measure(header: &[u8; header::SIZE], size: u64) -> Result<(u32, u64)> {
    let cut_short = |needed| refused(format!("is cut short: it has {size} bytes of {needed}"));
    if size < header::SIZE as u64 {
        return Err(cut_short("at least 512".to_owned()));
    }
    let page_size = header::page_size(header);
    if page_size < 512 || !page_size.is_power_of_two() {
        return Err(damaged(format!("{page_size} is not a page size")));
    }
    let number = |field| header::number(header, field);
    let full_size = match number(PAGE_COUNT) {
        count @ 1.. if number(VALID_FOR) == number(CHANGE_COUNTER) => {
            u64::from(count) * u64::from(page_size)
        }
        _ => size.next_multiple_of(page_size.into()),
    };
    match size < full_size {
        true => Err(cut_short(full_size.to_string())),
        false => Ok((page_size, full_size)),
    }
}

fn open(path: &Path) -> rusqlite::Result<Connection> {
    // The engine's allocator guards the stack. Installing it fails only where SQLite is in use already, which no command does first.
    let _ = crate::ffi::initialize();
    // SQLite takes a relative path that starts with `file:` for a URI.
    Connection::open_with_flags(Path::new(".").join(path), OpenFlags::SQLITE_OPEN_READ_ONLY)
}

/// The rows of a query of the server's own, on a file that it does not serve.
pub fn query(path: &Path, sql: &str) -> Result<Vec<Values>> {
    let run = || {
        let connection = open(path)?;
        let mut statement = connection.prepare(sql)?;
        let width = statement.column_count();
        let convert = |row: &rusqlite::Row<'_>| {
            let values = (0..width).map(|index| match row.get_ref_unwrap(index) {
                ValueRef::Null => Value::Null,
                ValueRef::Integer(integer) => Value::Integer(integer),
                ValueRef::Real(real) => Value::Real(real),
                ValueRef::Text(text) => Value::Text(text),
                ValueRef::Blob(blob) => Value::Blob(blob),
            });
            Ok(Values::from_iter(values))
        };
        statement
            .query_map([], convert)?
            .collect::<rusqlite::Result<_>>()
    };
    run().map_err(damaged)
}

/// What SQLite's own check finds in the file.
pub fn check_file(path: &Path) -> rusqlite::Result<IntegrityReport> {
    let mut connection = open(path)?;
    connection.execute_batch(SET_UP)?;
    futures_lite::future::block_on(integrity::check(&mut connection))
}

/// What SQLite's own check finds in the session's database.
pub async fn check_database(session: &mut Session) -> Result<IntegrityReport> {
    integrity::check(session).await
}
