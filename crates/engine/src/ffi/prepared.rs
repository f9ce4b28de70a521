//! Compiled statements. They stay inside their [`Handle`] and are named by [`Key`], so none can outlive
//! its connection or reach another thread without it.

use std::ffi::c_int;
use std::{ptr, slice};

use libsqlite3_sys::{self as sqlite, sqlite3_stmt};

use super::{Handle, optional_text};
use crate::control::Queueing;
use crate::description::SchemaVersion;
use crate::{Column, Description, Error, ErrorKind, Result, Row, Value, Values};

/// Larger parameters are not left behind in a cached statement.
const KEPT_PARAMETERS: usize = 4096;

pub(crate) struct Key(usize);

pub(super) struct Prepared {
    /// The pointer is null for text that compiles to nothing.
    pub statement: *mut sqlite3_stmt,
    /// The current row points into the statement, and is emptied before its next step or reset.
    row: Vec<Value<'static>>,
    has_large_parameters: bool,
}

impl Handle {
    /// Compiles the first statement of `sql`, and returns the text after it too.
    pub fn prepare<'a>(&mut self, sql: &'a str, is_kept: bool) -> Result<(Key, &'a str)> {
        let too_long = |_| Error::new(ErrorKind::TooBig, "the statement is too long");
        let (db, length) = (self.db, c_int::try_from(sql.len()).map_err(too_long)?);
        let flags = u32::from(is_kept) * sqlite::SQLITE_PREPARE_PERSISTENT;
        let start = sql.as_ptr().cast();
        let (mut statement, mut tail) = (ptr::null_mut(), start);
        // SAFETY: SQLite reads `length` bytes, and copies what it keeps.
        let code = self.enter(|| unsafe {
            sqlite::sqlite3_prepare_v3(db, start, length, flags, &mut statement, &mut tail)
        });
        self.check(code)?;
        let key = self.statements.insert(Prepared {
            statement,
            row: Vec::new(),
            has_large_parameters: false,
        });
        let rest = sql.get(tail.addr() - start.addr()..).unwrap_or_default();
        Ok((Key(key), rest))
    }

    pub fn finalize(&mut self, key: Key) {
        let statement = self.statements.remove(key.0).statement;
        // SAFETY: it has just left the list, so this is its last use.
        self.enter(|| unsafe { sqlite::sqlite3_finalize(statement) });
    }

    pub fn describe(&mut self, key: &Key, schema: SchemaVersion) -> Description {
        let statement = self.statements[key.0].statement;
        // SAFETY: these accept null, the indexes are in range, and each name is copied at once.
        self.enter(|| unsafe {
            let owned = |text| optional_text(text).map(String::from);
            let column = |index| Column {
                name: owned(sqlite::sqlite3_column_name(statement, index)).unwrap_or_default(),
                declared_type: owned(sqlite::sqlite3_column_decltype(statement, index)),
            };
            let parameter = |index| owned(sqlite::sqlite3_bind_parameter_name(statement, index));
            let parameter_count = sqlite::sqlite3_bind_parameter_count(statement);
            let is_explain = sqlite::sqlite3_stmt_isexplain(statement) != 0;
            Description {
                columns: (0..sqlite::sqlite3_column_count(statement))
                    .map(column)
                    .collect(),
                parameters: (1..=parameter_count).map(parameter).collect(),
                read_only: is_explain || sqlite::sqlite3_stmt_readonly(statement) != 0,
                is_explain,
                schema,
            }
        })
    }

    pub fn bind(&mut self, key: &Key, values: &Values) -> Result<()> {
        let prepared = &mut self.statements[key.0];
        prepared.has_large_parameters = values.size() > KEPT_PARAMETERS;
        let statement = prepared.statement;
        let code = self.enter(|| {
            // SAFETY: the statement is alive, and SQLite checks the index.
            let bind = |(index, value)| unsafe { bind_value(statement, index, value) };
            let mut codes = (1..).zip(values.iter()).map(bind);
            codes.find(|&code| code != sqlite::SQLITE_OK)
        });
        self.check(code.unwrap_or(sqlite::SQLITE_OK))
    }

    /// Returns whether there is a row.
    #[inline]
    pub fn step(&mut self, key: &Key) -> Result<bool> {
        if !self.context().is_trusted {
            self.context().view.check_held()?;
        }
        let prepared = &mut self.statements[key.0];
        let (statement, mut row) = (prepared.statement, std::mem::take(&mut prepared.row));
        if statement.is_null() {
            return Ok(false);
        }
        row.clear();
        // SAFETY: the statement is alive, and `row` is emptied before its values could dangle.
        let code = self.enter(|| unsafe {
            match sqlite::sqlite3_step(statement) {
                sqlite::SQLITE_ROW => read_row(statement, &mut row),
                code => code,
            }
        });
        self.statements[key.0].row = row;
        let context = self.context();
        if !context.is_trusted && matches!(code, sqlite::SQLITE_ROW | sqlite::SQLITE_DONE) {
            context.view.reader().check_faults()?;
        }
        // SAFETY: the statement is alive.
        let is_query = || unsafe { sqlite::sqlite3_stmt_readonly(statement) } != 0;
        match code {
            // A query that went on after a callback failed has a row that cannot be trusted.
            sqlite::SQLITE_ROW if self.context().failure.is_some() && is_query() => {
                Err(self.error(code))
            }
            sqlite::SQLITE_ROW => Ok(true),
            sqlite::SQLITE_DONE => Ok(false),
            code => Err(self.error(code)),
        }
    }

    pub fn for_each_row(&mut self, key: &Key, mut visit: impl FnMut(Row<'_>)) -> Result<()> {
        while self.step(key)? {
            visit(self.row(key));
        }
        Ok(())
    }

    /// A step of a client's statement, which needs a slot if it turns out to be slow.
    #[inline]
    pub fn step_with_slot(&mut self, key: &Key, queueing: Queueing) -> Result<bool> {
        self.context_mut().progress.queueing = queueing;
        let stepped = self.step(key);
        self.context_mut().progress.queueing = Queueing::Exempt;
        stepped
    }

    /// The row of the last step.
    #[inline]
    pub fn row(&self, key: &Key) -> Row<'_> {
        Row::from(&self.statements[key.0].row[..])
    }

    #[inline]
    pub fn reset(&mut self, key: &Key) {
        let prepared = &mut self.statements[key.0];
        prepared.row.clear();
        let (statement, is_large) = (prepared.statement, prepared.has_large_parameters);
        // SAFETY: the statement is alive, or null and without parameters. Its error, if it had one, was
        // reported by the step.
        self.enter(|| unsafe {
            sqlite::sqlite3_reset(statement);
            if is_large {
                sqlite::sqlite3_clear_bindings(statement);
            }
        });
    }
}

/// # Safety
/// `statement` is alive.
unsafe fn bind_value(statement: *mut sqlite3_stmt, index: c_int, value: Value<'_>) -> c_int {
    let (copy, utf8) = (sqlite::SQLITE_TRANSIENT(), sqlite::SQLITE_UTF8 as u8);
    // SAFETY: SQLite copies the bytes. An empty slice's pointer is not null, so it does not bind NULL.
    unsafe {
        match value {
            Value::Null => sqlite::sqlite3_bind_null(statement, index),
            Value::Integer(integer) => sqlite::sqlite3_bind_int64(statement, index, integer),
            Value::Real(real) => sqlite::sqlite3_bind_double(statement, index, real),
            Value::Text(text) => {
                let (bytes, length) = (text.as_ptr().cast(), text.len() as u64);
                sqlite::sqlite3_bind_text64(statement, index, bytes, length, copy, utf8)
            }
            Value::Blob(blob) => {
                let (bytes, length) = (blob.as_ptr().cast(), blob.len() as u64);
                sqlite::sqlite3_bind_blob64(statement, index, bytes, length, copy)
            }
        }
    }
}

/// Reading a value may allocate, to expand a `zeroblob` or convert UTF-16, so it belongs with the step.
///
/// # Safety
/// `statement` is on a row. The values are valid until its next step or reset.
#[inline]
unsafe fn read_row(statement: *mut sqlite3_stmt, row: &mut Vec<Value<'static>>) -> c_int {
    // SAFETY: the indexes are in range, and each length is asked for after its pointer, as SQLite requires.
    unsafe {
        for index in 0..sqlite::sqlite3_column_count(statement) {
            let value = sqlite::sqlite3_column_value(statement, index);
            let bytes = |start: *const u8| {
                if !start.is_null() {
                    let length = sqlite::sqlite3_value_bytes(value) as usize;
                    return Some(slice::from_raw_parts(start, length));
                }
                // An empty blob has no address, and neither has a value that could not be allocated.
                // SQLite changes the type of the latter.
                (sqlite::sqlite3_value_type(value) == sqlite::SQLITE_BLOB).then_some(&[][..])
            };
            let value = match sqlite::sqlite3_value_type(value) {
                sqlite::SQLITE_INTEGER => Some(Value::Integer(sqlite::sqlite3_value_int64(value))),
                sqlite::SQLITE_FLOAT => Some(Value::Real(sqlite::sqlite3_value_double(value))),
                sqlite::SQLITE_TEXT => bytes(sqlite::sqlite3_value_text(value)).map(Value::Text),
                sqlite::SQLITE_BLOB => {
                    bytes(sqlite::sqlite3_value_blob(value).cast()).map(Value::Blob)
                }
                _ => Some(Value::Null),
            };
            let Some(value) = value else {
                return sqlite::SQLITE_NOMEM;
            };
            row.push(value);
        }
    }
    sqlite::SQLITE_ROW
}
