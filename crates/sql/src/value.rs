//! SQLite's five kinds of value, borrowed and owned.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Integer(i64),
    Real(f64),
    /// Text is meant to be UTF-8, but SQLite does not check that.
    Text(&'a [u8]),
    Blob(&'a [u8]),
}

impl<'a> Value<'a> {
    /// The text, if the value is a text in valid UTF-8.
    pub fn as_str(self) -> Option<&'a str> {
        match self {
            Self::Text(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    pub fn as_integer(self) -> Option<i64> {
        match self {
            Self::Integer(integer) => Some(integer),
            _ => None,
        }
    }
}

/// One value that owns its bytes.
#[derive(Clone, Debug, PartialEq)]
pub enum Datum {
    Null,
    Integer(i64),
    Real(f64),
    Text(Vec<u8>),
    Blob(Vec<u8>),
}

impl Datum {
    pub fn as_value(&self) -> Value<'_> {
        match self {
            Self::Null => Value::Null,
            Self::Integer(integer) => Value::Integer(*integer),
            Self::Real(real) => Value::Real(*real),
            Self::Text(text) => Value::Text(text),
            Self::Blob(blob) => Value::Blob(blob),
        }
    }

    /// The SQLite literal for the value.
    pub fn to_literal(&self) -> String {
        let number = match self {
            Self::Null => return "NULL".to_owned(),
            Self::Text(text) => return crate::quote_text(&String::from_utf8_lossy(text)),
            Self::Blob(bytes) => return format!("x'{}'", hex::encode(bytes)),
            Self::Integer(integer) => integer.to_string(),
            Self::Real(real) => format!("{real:?}").replace("inf", "9e999"),
        };
        // A bare minus sign after another would start a comment.
        match number.starts_with('-') {
            true => format!("({number})"),
            false => number,
        }
    }
}

impl From<Value<'_>> for Datum {
    fn from(value: Value<'_>) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Integer(integer) => Self::Integer(integer),
            Value::Real(real) => Self::Real(real),
            Value::Text(text) => Self::Text(text.to_vec()),
            Value::Blob(blob) => Self::Blob(blob.to_vec()),
        }
    }
}

impl From<String> for Datum {
    fn from(text: String) -> Self {
        Self::Text(text.into_bytes())
    }
}

impl From<i64> for Datum {
    fn from(integer: i64) -> Self {
        Self::Integer(integer)
    }
}

impl From<bool> for Datum {
    fn from(truth: bool) -> Self {
        Self::Integer(truth.into())
    }
}

/// A list of values in two allocations, which survive [`Values::clear`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Values {
    cells: Vec<Cell>,
    #[serde(with = "as_bytes")]
    bytes: Vec<u8>,
}

/// Values as another node has sent them, before their offsets have been checked.
#[derive(Deserialize)]
struct Unchecked(Vec<Cell>, #[serde(with = "as_bytes")] Vec<u8>);

impl TryFrom<Unchecked> for Values {
    type Error = &'static str;

    fn try_from(Unchecked(cells, bytes): Unchecked) -> Result<Self, Self::Error> {
        let end = cells.iter().try_fold(0, |at, cell| match *cell {
            Cell::Text(start, end) | Cell::Blob(start, end) => {
                (start == at && start <= end).then_some(end)
            }
            _ => Some(at),
        });
        match end == Some(bytes.len()) {
            true => Ok(Self { cells, bytes }),
            false => Err("the values do not add up to their bytes"),
        }
    }
}

/// Serde would otherwise take a `Vec<u8>` one byte at a time.
mod as_bytes {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(bytes)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<u8>, D::Error> {
        <&[u8]>::deserialize(from).map(Vec::from)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Cell {
    Null,
    Integer(i64),
    Real(f64),
    Text(usize, usize),
    Blob(usize, usize),
}

impl Values {
    pub const fn new() -> Self {
        Self {
            cells: Vec::new(),
            bytes: Vec::new(),
        }
    }

    pub fn push(&mut self, value: Value<'_>) {
        let start = self.bytes.len();
        self.cells.push(match value {
            Value::Null => Cell::Null,
            Value::Integer(integer) => Cell::Integer(integer),
            Value::Real(real) => Cell::Real(real),
            Value::Text(text) => Cell::Text(start, start + text.len()),
            Value::Blob(blob) => Cell::Blob(start, start + blob.len()),
        });
        if let Value::Text(bytes) | Value::Blob(bytes) = value {
            self.bytes.extend_from_slice(bytes);
        }
    }

    pub fn get(&self, index: usize) -> Value<'_> {
        match self.cells[index] {
            Cell::Null => Value::Null,
            Cell::Integer(integer) => Value::Integer(integer),
            Cell::Real(real) => Value::Real(real),
            Cell::Text(start, end) => Value::Text(&self.bytes[start..end]),
            Cell::Blob(start, end) => Value::Blob(&self.bytes[start..end]),
        }
    }

    pub fn len(&self) -> usize {
        self.cells.len()
    }

    pub fn is_empty(&self) -> bool {
        self.cells.is_empty()
    }

    /// The bytes of memory that the values take.
    pub fn size(&self) -> usize {
        self.bytes.len() + size_of_val(&self.cells[..])
    }

    pub fn clear(&mut self) {
        self.cells.clear();
        self.bytes.clear();
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Value<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }
}

impl<'a> FromIterator<Value<'a>> for Values {
    fn from_iter<I: IntoIterator<Item = Value<'a>>>(values: I) -> Self {
        let mut list = Self::new();
        values.into_iter().for_each(|value| list.push(value));
        list
    }
}

/// A row of a result, valid until the session's next call.
#[derive(Clone, Copy)]
pub struct Row<'a>(Source<'a>);

#[derive(Clone, Copy)]
enum Source<'a> {
    Borrowed(&'a [Value<'a>]),
    Owned(&'a Values),
}

impl<'a> From<&'a [Value<'a>]> for Row<'a> {
    fn from(values: &'a [Value<'a>]) -> Self {
        Self(Source::Borrowed(values))
    }
}

impl<'a> From<&'a Values> for Row<'a> {
    fn from(values: &'a Values) -> Self {
        Self(Source::Owned(values))
    }
}

impl<'a> Row<'a> {
    pub fn len(&self) -> usize {
        match self.0 {
            Source::Borrowed(values) => values.len(),
            Source::Owned(values) => values.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn get(&self, index: usize) -> Value<'a> {
        match self.0 {
            Source::Borrowed(values) => values[index],
            Source::Owned(values) => values.get(index),
        }
    }

    /// The text in a column, or an empty string if the value has another type.
    pub fn text(&self, index: usize) -> String {
        match self.get(index) {
            Value::Text(text) => String::from_utf8_lossy(text).into_owned(),
            _ => String::new(),
        }
    }

    /// The integer in a column, or 0 if the value has another type.
    pub fn integer(&self, index: usize) -> i64 {
        match self.get(index) {
            Value::Integer(integer) => integer,
            _ => 0,
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Value<'a>> + use<'a> {
        let row = *self;
        (0..row.len()).map(move |index| row.get(index))
    }
}
