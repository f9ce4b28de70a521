//! Mistakes in a statement or a value, each with the SQLSTATE that PostgreSQL gives it.

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Nodes send these to each other by position, so a new one goes at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Code {
    NotSupported,
    TextTooLong,
    OutOfRange,
    NullNotAllowed,
    InvalidDatetime,
    DatetimeOverflow,
    DivisionByZero,
    InvalidRegex,
    InvalidEncoding,
    InvalidArgument,
    InvalidText,
    InvalidBinary,
    DependentObjects,
    Syntax,
    DuplicateColumn,
    UndefinedColumn,
    UndefinedObject,
    DuplicateObject,
    DatatypeMismatch,
    WrongObjectType,
    CannotCast,
    UndefinedFunction,
    GeneratedAlways,
    UndefinedTable,
    InvalidDefinition,
    TooBig,
    TooComplex,
    Internal,
}

impl Code {
    pub fn sqlstate(self) -> &'static str {
        match self {
            Self::NotSupported => "0A000",
            Self::TextTooLong => "22001",
            Self::OutOfRange => "22003",
            Self::NullNotAllowed => "22004",
            Self::InvalidDatetime => "22007",
            Self::DatetimeOverflow => "22008",
            Self::DivisionByZero => "22012",
            Self::InvalidRegex => "2201B",
            Self::InvalidEncoding => "22021",
            Self::InvalidArgument => "22023",
            Self::InvalidText => "22P02",
            Self::InvalidBinary => "22P03",
            Self::DependentObjects => "2BP01",
            Self::Syntax => "42601",
            Self::DuplicateColumn => "42701",
            Self::UndefinedColumn => "42703",
            Self::UndefinedObject => "42704",
            Self::DuplicateObject => "42710",
            Self::DatatypeMismatch => "42804",
            Self::WrongObjectType => "42809",
            Self::CannotCast => "42846",
            Self::UndefinedFunction => "42883",
            Self::GeneratedAlways => "428C9",
            Self::UndefinedTable => "42P01",
            Self::InvalidDefinition => "42P16",
            Self::TooBig => "54000",
            Self::TooComplex => "54001",
            Self::Internal => "XX000",
        }
    }
}

/// The details are boxed, so that a `Result` in a deep recursion stays small.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, PartialEq)]
struct Details {
    code: Code,
    message: String,
    hint: Option<String>,
    offset: Option<usize>,
}

impl Error {
    #[cold]
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            code,
            message: message.into(),
            hint: None,
            offset: None,
        }))
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(Code::NotSupported, message)
    }

    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }

    /// Points at a byte of the statement, unless the error already points at one.
    pub fn at(mut self, offset: usize) -> Self {
        self.0.offset.get_or_insert(offset);
        self
    }

    /// Forgets an offset that lies past a statement of `length` bytes.
    pub(crate) fn within(mut self, length: usize) -> Self {
        self.0.offset.take_if(|offset| *offset > length);
        self
    }

    pub fn code(&self) -> Code {
        self.0.code
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }

    pub fn offset(&self) -> Option<usize> {
        self.0.offset
    }
}

/// A client's text as a message quotes it: enough to recognise, never megabytes.
pub fn excerpt(text: &[u8]) -> String {
    const SHOWN: usize = 100;
    let shown = String::from_utf8_lossy(&text[..text.len().min(SHOWN)]);
    let rest = if text.len() > SHOWN { "..." } else { "" };
    format!("\"{shown}{rest}\"")
}
