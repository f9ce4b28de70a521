//! Errors, sorted by what the client can do about them.

use std::fmt;

use libsqlite3_sys as sqlite;
use serde::{Deserialize, Serialize};

use crate::Violation;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    Syntax,
    UndefinedTable,
    UndefinedColumn,
    UndefinedFunction,
    UndefinedObject,
    DuplicateObject,
    /// Any other mistake in a statement.
    Invalid,
    UniqueViolation,
    NotNullViolation,
    ForeignKeyViolation,
    CheckViolation,
    ConstraintViolation,
    DatatypeMismatch,
    Overflow,
    Parameters,
    ManyStatements,
    InvalidSetting,
    NoSuchSavepoint,
    InTransaction,
    NoTransaction,
    ObjectInUse,
    ReadOnly,
    /// The statement would reach the host.
    Refused,
    PermissionDenied,
    Unauthenticated,
    /// What the transaction read has changed.
    Conflict,
    LockTimeout,
    StatementTimeout,
    Cancelled,
    IdleInTransaction,
    SnapshotTooOld,
    TooBig,
    OutOfMemory,
    TooManyConnections,
    DiskFull,
    Io,
    OutcomeUnknown,
    Corrupt,
    UnknownDatabase,
    DuplicateDatabase,
    ShuttingDown,
    /// The request cannot be served here and has had no effect, so it may be sent elsewhere or again. Either this node
    /// does not lead the shard, or it has no copy of the database, or no leader was found in time. Metrics show the name.
    NotLeader,
    /// This node cannot serve, though others may.
    Unavailable,
    /// The session cannot go on, but a new one can.
    SessionLost,
    Internal,
    /// Other clients hold the memory that the request needs.
    MemoryFull,
    /// A page does not match its hash. It is repaired if there is a good copy.
    DamagedPage,
    /// A mistake that the `sql` crate found, in a statement or in the arguments of one of its functions.
    Sql(dolerite_sql::Code),
    /// The statement was translated for another schema, and has done nothing.
    SchemaChanged,
}

/// What a client should do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    Fix,
    Retry,
    OutcomeUnknown,
}

impl Advice {
    /// What to do, in words. How to fix a request is for the error's own message to say.
    pub fn hint(self) -> Option<&'static str> {
        match self {
            Self::Fix => None,
            Self::Retry => Some("Nothing was committed, so it is safe to retry."),
            Self::OutcomeUnknown => Some("The outcome is unknown: check before you retry."),
        }
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.hint().unwrap_or_default())
    }
}

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    sqlite_code: i32,
    offset: Option<usize>,
    hint: Option<String>,
    violation: Option<Box<Violation>>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            sqlite_code: nearest_sqlite_code(kind),
            offset: None,
            hint: None,
            violation: None,
        }))
    }

    pub(crate) fn from_sqlite(sqlite_code: i32, message: String, offset: Option<usize>) -> Self {
        // SQLite carries out RESTRICT by a trigger of its own, and reports it with that trigger's code.
        let is_restrict = sqlite_code == sqlite::SQLITE_CONSTRAINT_TRIGGER
            && message == "FOREIGN KEY constraint failed";
        let kind = match is_restrict {
            true => ErrorKind::ForeignKeyViolation,
            false => kind_of_code(sqlite_code).unwrap_or_else(|| kind_of_message(&message)),
        };
        Self(Box::new(Details {
            kind,
            message,
            sqlite_code,
            offset,
            hint: None,
            violation: None,
        }))
    }

    /// The error with another message, and without a position.
    pub(crate) fn reworded(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        (self.0.message, self.0.offset) = (reword(&self.0.message), None);
        self
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// SQLite's extended result code, or the nearest one.
    pub fn sqlite_code(&self) -> i32 {
        self.0.sqlite_code
    }

    /// The byte of the statement at which SQLite found the mistake.
    pub fn offset(&self) -> Option<usize> {
        self.0.offset
    }

    /// What to do about the error, in words.
    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref().or(self.advice().hint())
    }

    /// Whether SQLite found fault with the statement itself, so that it fails alike wherever the schema is the same.
    pub fn is_mistake_in_statement(&self) -> bool {
        use ErrorKind::*;
        matches!(
            self.kind(),
            Syntax
                | UndefinedTable
                | UndefinedColumn
                | UndefinedFunction
                | UndefinedObject
                | Invalid
        )
    }

    /// The constraint at fault, if the session [names violations](crate::Session::name_violations).
    pub fn violation(&self) -> Option<&Violation> {
        self.0.violation.as_deref()
    }

    pub(crate) fn with_violation(mut self, violation: Violation) -> Self {
        self.0.violation = Some(Box::new(violation));
        self
    }

    pub fn advice(&self) -> Advice {
        use ErrorKind::*;
        match self.kind() {
            OutcomeUnknown => Advice::OutcomeUnknown,
            SessionLost => Advice::Retry,
            Conflict | LockTimeout | StatementTimeout | Cancelled | IdleInTransaction
            | SnapshotTooOld | TooManyConnections | DiskFull | Io | ShuttingDown | NotLeader
            | Unavailable | MemoryFull | DamagedPage | SchemaChanged => Advice::Retry,
            _ => Advice::Fix,
        }
    }
}

impl From<dolerite_sql::Error> for Error {
    fn from(error: dolerite_sql::Error) -> Self {
        let kind = match error.code() {
            dolerite_sql::Code::Syntax => ErrorKind::Syntax,
            code => ErrorKind::Sql(code),
        };
        let mut converted = Self::new(kind, error.message());
        converted.0.offset = error.offset();
        converted.0.hint = error.hint().map(str::to_owned);
        converted
    }
}

impl From<dolerite_store::Error> for Error {
    fn from(error: dolerite_store::Error) -> Self {
        use dolerite_store::Error::*;
        let kind = match &error {
            Io { .. } if error.is_disk_full() => {
                return Self::new(ErrorKind::DiskFull, format!("the disk is full: {error}"));
            }
            Io { .. } => ErrorKind::Io,
            OutcomeUnknown(_) => ErrorKind::OutcomeUnknown,
            Damaged { .. } | NewerFormat { .. } => ErrorKind::Corrupt,
            DamagedPages(_) => ErrorKind::DamagedPage,
            TransactionTooLarge { .. } => ErrorKind::TooBig,
            InvalidName(_) => ErrorKind::Invalid,
            Exists(_) | BeingCreated(..) | ForeignFile(_) => ErrorKind::DuplicateDatabase,
            Dropped(_) => ErrorKind::UnknownDatabase,
            Closed => ErrorKind::ShuttingDown,
            NotLeader | Moved => ErrorKind::NotLeader,
            Halted(_) | NoMajority | NotInLog(_) => ErrorKind::Unavailable,
        };
        Self::new(kind, error.to_string())
    }
}

fn kind_of_code(code: i32) -> Option<ErrorKind> {
    use ErrorKind::*;
    Some(match (code, code & 0xff) {
        (
            sqlite::SQLITE_CONSTRAINT_UNIQUE
            | sqlite::SQLITE_CONSTRAINT_PRIMARYKEY
            | sqlite::SQLITE_CONSTRAINT_ROWID,
            _,
        ) => UniqueViolation,
        (sqlite::SQLITE_CONSTRAINT_NOTNULL, _) => NotNullViolation,
        (sqlite::SQLITE_CONSTRAINT_FOREIGNKEY, _) => ForeignKeyViolation,
        (sqlite::SQLITE_CONSTRAINT_CHECK, _) => CheckViolation,
        (sqlite::SQLITE_CONSTRAINT_DATATYPE, _) | (_, sqlite::SQLITE_MISMATCH) => DatatypeMismatch,
        (_, sqlite::SQLITE_CONSTRAINT) => ConstraintViolation,
        (_, sqlite::SQLITE_READONLY) => ReadOnly,
        (_, sqlite::SQLITE_AUTH) => Refused,
        (_, sqlite::SQLITE_LOCKED | sqlite::SQLITE_BUSY) => ObjectInUse,
        (_, sqlite::SQLITE_INTERRUPT | sqlite::SQLITE_ABORT) => Cancelled,
        // A full disk comes with the store's own error, so this is `max_page_count` or the last row id.
        (_, sqlite::SQLITE_TOOBIG | sqlite::SQLITE_FULL) => TooBig,
        (_, sqlite::SQLITE_NOMEM) => OutOfMemory,
        (_, sqlite::SQLITE_RANGE) => Parameters,
        (_, sqlite::SQLITE_IOERR | sqlite::SQLITE_CANTOPEN) => Io,
        (_, sqlite::SQLITE_CORRUPT | sqlite::SQLITE_NOTADB) => Corrupt,
        (_, sqlite::SQLITE_ERROR) => return None,
        _ => Internal,
    })
}

/// SQLite reports all of these as `SQLITE_ERROR`, so only the message tells them apart.
fn kind_of_message(message: &str) -> ErrorKind {
    use ErrorKind::*;
    const STARTS: [(&str, ErrorKind); 13] = [
        ("near \"", Syntax),
        ("unrecognized token", Syntax),
        ("incomplete input", Syntax),
        ("no such table", UndefinedTable),
        ("no such view", UndefinedTable),
        ("no such column", UndefinedColumn),
        ("no such function", UndefinedFunction),
        ("wrong number of arguments", UndefinedFunction),
        ("no such savepoint", NoSuchSavepoint),
        ("no such ", UndefinedObject),
        ("there is already ", DuplicateObject),
        ("integer overflow", Overflow),
        ("cannot VACUUM from within", InTransaction),
    ];
    match STARTS.iter().find(|(start, _)| message.starts_with(start)) {
        Some((_, kind)) => *kind,
        None if message.ends_with(" already exists") => DuplicateObject,
        None if message.contains(" has no column named ") => UndefinedColumn,
        None => Invalid,
    }
}

fn nearest_sqlite_code(kind: ErrorKind) -> i32 {
    use ErrorKind::*;
    match kind {
        DatatypeMismatch => sqlite::SQLITE_MISMATCH,
        NotNullViolation => sqlite::SQLITE_CONSTRAINT_NOTNULL,
        CheckViolation => sqlite::SQLITE_CONSTRAINT_CHECK,
        ForeignKeyViolation => sqlite::SQLITE_CONSTRAINT_FOREIGNKEY,
        Parameters => sqlite::SQLITE_RANGE,
        ReadOnly => sqlite::SQLITE_READONLY,
        Refused | PermissionDenied | Unauthenticated => sqlite::SQLITE_AUTH,
        Conflict | SnapshotTooOld => sqlite::SQLITE_BUSY_SNAPSHOT,
        LockTimeout | IdleInTransaction => sqlite::SQLITE_BUSY_TIMEOUT,
        TooManyConnections | NotLeader | Unavailable => sqlite::SQLITE_BUSY,
        StatementTimeout | Cancelled | ShuttingDown => sqlite::SQLITE_INTERRUPT,
        TooBig => sqlite::SQLITE_TOOBIG,
        OutOfMemory | MemoryFull => sqlite::SQLITE_NOMEM,
        DiskFull => sqlite::SQLITE_FULL,
        Io | OutcomeUnknown => sqlite::SQLITE_IOERR,
        Corrupt | DamagedPage => sqlite::SQLITE_CORRUPT,
        UnknownDatabase => sqlite::SQLITE_CANTOPEN,
        Internal => sqlite::SQLITE_INTERNAL,
        _ => sqlite::SQLITE_ERROR,
    }
}
