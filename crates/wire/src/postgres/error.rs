//! Errors as PostgreSQL's clients know them: a severity, a SQLSTATE and a message.

use dolerite_node::{Error, ErrorKind, Violation};
pub use dolerite_sql::excerpt;

use crate::connection::Interrupted;

pub type Result<T, E = PgError> = std::result::Result<T, E>;

/// The SQLSTATEs that the protocol raises by itself. Those of the engine are in [`sqlstate`].
pub mod code {
    pub const WARNING: &str = "01000";
    pub const OUTCOME_UNKNOWN: &str = "08007";
    pub const PROTOCOL_VIOLATION: &str = "08P01";
    pub const NOT_SUPPORTED: &str = "0A000";
    pub const OUT_OF_RANGE: &str = "22003";
    pub const INVALID_ENCODING: &str = "22021";
    pub const INVALID_SETTING: &str = "22023";
    pub const INVALID_BINARY: &str = "22P03";
    pub const BAD_COPY_FORMAT: &str = "22P04";
    pub const UNTRANSLATABLE: &str = "22P05";
    pub const IN_TRANSACTION: &str = "25001";
    pub const READ_ONLY: &str = "25006";
    pub const NO_TRANSACTION: &str = "25P01";
    pub const IN_FAILED_TRANSACTION: &str = "25P02";
    pub const UNKNOWN_STATEMENT: &str = "26000";
    pub const UNKNOWN_PORTAL: &str = "34000";
    pub const PERMISSION_DENIED: &str = "42501";
    pub const SYNTAX: &str = "42601";
    pub const DUPLICATE_COLUMN: &str = "42701";
    pub const UNDEFINED_COLUMN: &str = "42703";
    pub const DATATYPE_MISMATCH: &str = "42804";
    pub const UNDEFINED_TABLE: &str = "42P01";
    pub const DUPLICATE_PORTAL: &str = "42P03";
    pub const DUPLICATE_STATEMENT: &str = "42P05";
    pub const LIMIT_EXCEEDED: &str = "54000";
    pub const WRONG_STATE: &str = "55000";
    pub const FIXED_SETTING: &str = "55P02";
    pub const CANCELLED: &str = "57014";
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    /// The statement failed; the connection goes on.
    Error,
    /// The client is told, then the connection closes.
    Fatal,
    /// The connection is over, so the error is not sent.
    Disconnected,
}

/// The report is boxed, so that the `Result` of every step on the hot path stays one word.
#[derive(Debug)]
pub struct PgError(pub Box<Report>);

#[derive(Debug)]
pub struct Report {
    pub severity: Severity,
    pub code: &'static str,
    pub message: String,
    pub hint: Option<String>,
    /// The byte at fault in the statement, until [`PgError::locate`] makes it a `position`.
    pub offset: Option<usize>,
    /// The character at fault in all the text that the client sent, counted from one.
    pub position: Option<usize>,
    pub context: Option<String>,
    pub routine: Option<&'static str>,
    pub violation: Option<Violation>,
    is_stale_plan: bool,
}

impl PgError {
    pub fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self(Box::new(Report {
            severity: Severity::Error,
            code,
            message: message.into(),
            hint: None,
            offset: None,
            position: None,
            context: None,
            routine: None,
            violation: None,
            is_stale_plan: false,
        }))
    }

    pub fn protocol(message: impl Into<String>) -> Self {
        Self::new(code::PROTOCOL_VIOLATION, message)
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(code::NOT_SUPPORTED, message)
    }

    pub fn disconnected() -> Self {
        let mut error = Self::protocol("the client has gone");
        error.0.severity = Severity::Disconnected;
        error
    }

    pub fn fatal(mut self) -> Self {
        if !self.ends_connection() {
            self.0.severity = Severity::Fatal;
        }
        self
    }

    /// Whether the SQL is at fault: class 42, or a spelling that is not supported.
    pub fn is_about_text(&self) -> bool {
        self.0.code.starts_with("42") || self.0.code == code::NOT_SUPPORTED
    }

    /// Whether a value is at fault: class 22.
    pub fn is_about_value(&self) -> bool {
        self.0.code.starts_with("22")
    }

    /// Whether the statement has done nothing, because its plan was made for another schema.
    pub fn is_stale_plan(&self) -> bool {
        self.0.is_stale_plan
    }

    pub fn ends_connection(&self) -> bool {
        self.0.severity != Severity::Error
    }

    pub fn is_disconnect(&self) -> bool {
        self.0.severity == Severity::Disconnected
    }

    pub fn hint(mut self, hint: impl ToString) -> Self {
        self.0.hint = Some(hint.to_string());
        self
    }

    pub fn context(mut self, context: String) -> Self {
        self.0.context = Some(context);
        self
    }

    pub fn routine(mut self, routine: &'static str) -> Self {
        self.0.routine = Some(routine);
        self
    }

    pub fn at(mut self, offset: Option<usize>) -> Self {
        self.0.offset = offset;
        self
    }

    pub fn without_position(mut self) -> Self {
        (self.0.offset, self.0.position) = (None, None);
        self
    }

    /// Points the client at the fault, given that `statement` is a slice of its `query`.
    pub fn locate(mut self, query: &str, statement: &str) -> Self {
        let start = statement.as_ptr().addr() - query.as_ptr().addr();
        let before = self.0.offset.and_then(|offset| query.get(..start + offset));
        self.0.position = before.map(|before| before.chars().count() + 1);
        self
    }
}

impl From<Error> for PgError {
    fn from(error: Error) -> Self {
        let mut report = Self::new(sqlstate(error.kind()), error.message()).at(error.offset());
        report.0.hint = error.hint().map(str::to_owned);
        report.0.violation = error.violation().cloned();
        report.0.is_stale_plan = error.kind() == ErrorKind::SchemaChanged;
        match error.kind() {
            ErrorKind::SessionLost => report.fatal(),
            _ => report,
        }
    }
}

impl From<dolerite_sql::Error> for PgError {
    fn from(error: dolerite_sql::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<Interrupted> for PgError {
    fn from(interrupted: Interrupted) -> Self {
        match interrupted {
            Interrupted::CommitLost(error) => error.into(),
            Interrupted::Closed => Self::disconnected(),
        }
    }
}

impl From<std::io::Error> for PgError {
    fn from(_: std::io::Error) -> Self {
        Self::disconnected()
    }
}

pub fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|error| {
        let byte = bytes[error.valid_up_to()];
        PgError::new(
            code::INVALID_ENCODING,
            format!("invalid byte sequence for encoding \"UTF8\": 0x{byte:02x}"),
        )
    })
}

fn sqlstate(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Syntax | ErrorKind::ManyStatements => code::SYNTAX,
        ErrorKind::UndefinedTable => code::UNDEFINED_TABLE,
        ErrorKind::UndefinedColumn => code::UNDEFINED_COLUMN,
        ErrorKind::UndefinedFunction => "42883",
        ErrorKind::UndefinedObject => "42704",
        ErrorKind::DuplicateObject => "42P07",
        ErrorKind::Invalid => "42000",
        ErrorKind::UniqueViolation => "23505",
        ErrorKind::NotNullViolation => "23502",
        ErrorKind::ForeignKeyViolation => "23503",
        ErrorKind::CheckViolation => "23514",
        ErrorKind::ConstraintViolation => "23000",
        ErrorKind::DatatypeMismatch => code::DATATYPE_MISMATCH,
        ErrorKind::Overflow => code::OUT_OF_RANGE,
        ErrorKind::Parameters => "42P02",
        ErrorKind::InvalidSetting => code::INVALID_SETTING,
        ErrorKind::NoSuchSavepoint => "3B001",
        ErrorKind::InTransaction => code::IN_TRANSACTION,
        ErrorKind::NoTransaction => code::NO_TRANSACTION,
        ErrorKind::ObjectInUse => "55006",
        ErrorKind::ReadOnly => code::READ_ONLY,
        ErrorKind::Refused | ErrorKind::PermissionDenied => code::PERMISSION_DENIED,
        ErrorKind::Unauthenticated => "28P01",
        ErrorKind::Conflict | ErrorKind::SchemaChanged => "40001",
        ErrorKind::LockTimeout => "55P03",
        ErrorKind::StatementTimeout | ErrorKind::Cancelled => code::CANCELLED,
        ErrorKind::IdleInTransaction => "25P03",
        ErrorKind::SnapshotTooOld => "72000",
        ErrorKind::TooBig => code::LIMIT_EXCEEDED,
        ErrorKind::OutOfMemory | ErrorKind::MemoryFull => "53200",
        ErrorKind::TooManyConnections => "53300",
        ErrorKind::DiskFull => "53100",
        ErrorKind::Io => "58030",
        ErrorKind::OutcomeUnknown => code::OUTCOME_UNKNOWN,
        ErrorKind::Corrupt | ErrorKind::DamagedPage => "XX001",
        ErrorKind::UnknownDatabase => "3D000",
        ErrorKind::DuplicateDatabase => "42P04",
        ErrorKind::ShuttingDown => "57P01",
        ErrorKind::NotLeader => "40001",
        ErrorKind::Unavailable => "57P03",
        ErrorKind::SessionLost => "08006",
        ErrorKind::Internal => "XX000",
        ErrorKind::Sql(code) => code.sqlstate(),
    }
}
