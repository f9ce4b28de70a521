//! The columns of a result, with the type that each is described as.
//!
//! A SQLite column holds values of any kind, but a client must be told one type before the first
//! row. The server expects the type that the SQL suggests. When a description goes out together with a
//! result, the first rows decide the type. Once it has gone out, a value must fit or fail.

use std::sync::Arc;

use dolerite_node::{Column, Value, Values};
use dolerite_sql::postgres::{Digits, Type, Zone, time};

use super::codec::{self, Format};
use super::error::{PgError, Result, code};
use super::portal::Record;
use super::reply::{self, tag};

pub struct Shape {
    pub columns: Arc<[Column]>,
    /// The type that the SQL suggests for each column.
    pub expected: Vec<Option<Type>>,
    /// What the client is told. A column with no type is text, and takes values of any kind.
    types: Vec<Option<Type>>,
    /// The RowDescription for results in text format.
    description: Vec<u8>,
}

impl Shape {
    pub fn new(columns: Arc<[Column]>, expected: Vec<Option<Type>>) -> Arc<Self> {
        Self::with_types(columns, expected.clone(), expected)
    }

    pub fn from_declared(columns: Arc<[Column]>) -> Arc<Self> {
        let expected = columns.iter().map(declared_type).collect();
        Self::new(columns, expected)
    }

    /// The shape of a result that does not come from SQLite.
    pub fn from_names(columns: Vec<(String, Type)>) -> Arc<Self> {
        let column = |(name, kind)| {
            (
                Column {
                    name,
                    declared_type: None,
                },
                Some(kind),
            )
        };
        let (columns, expected): (Vec<_>, _) = columns.into_iter().map(column).unzip();
        Self::new(columns.into(), expected)
    }

    fn with_types(
        columns: Arc<[Column]>,
        expected: Vec<Option<Type>>,
        types: Vec<Option<Type>>,
    ) -> Arc<Self> {
        let mut shape = Self {
            columns,
            expected,
            types,
            description: Vec::new(),
        };
        let mut description = Vec::new();
        shape.encode_description(&[], &mut description);
        shape.description = description;
        Arc::new(shape)
    }

    pub fn width(&self) -> usize {
        self.types.len()
    }

    /// Whether `shape` is for these columns. No shape is for none.
    #[inline]
    pub fn matches(shape: Option<&Self>, columns: &Arc<[Column]>) -> bool {
        shape.map_or(columns.is_empty(), |shape| {
            Arc::ptr_eq(&shape.columns, columns) || shape.columns == *columns
        })
    }

    /// Gives `new` as the client knows `self`, or `None` if a new description would differ from the one that it has.
    pub fn carried_over_to(&self, new: &Arc<Self>) -> Option<Arc<Self>> {
        if self.expected != new.expected {
            return self.is_described_as(new).then(|| new.clone());
        }
        let fitted = Self::with_types(
            new.columns.clone(),
            new.expected.clone(),
            self.types.clone(),
        );
        self.is_described_as(&fitted).then_some(fitted)
    }

    pub fn is_described_as(&self, other: &Self) -> bool {
        self.description == other.description
    }

    /// The shape that suits `rows`, a flat list of whole rows, unless this one does.
    pub fn fitted_to(&self, rows: &Values) -> Option<Arc<Self>> {
        let mut types = None;
        for (column, &expected) in self.expected.iter().enumerate() {
            let values = (column..rows.len())
                .step_by(self.width())
                .map(|at| rows.get(at));
            let kind = expected
                .filter(|&kind| values.clone().all(|value| codec::fits(value, kind)))
                .or_else(|| type_of_values(values));
            if kind != self.types[column] {
                types.get_or_insert_with(|| self.types.clone())[column] = kind;
            }
        }
        types.map(|types| Self::with_types(self.columns.clone(), self.expected.clone(), types))
    }

    pub fn describe(&self, formats: &[Format], out: &mut Vec<u8>) {
        if formats.contains(&Format::Binary) {
            self.encode_description(formats, out);
        } else {
            out.extend_from_slice(&self.description);
        }
    }

    fn encode_description(&self, formats: &[Format], out: &mut Vec<u8>) {
        reply::message(out, tag::ROW_DESCRIPTION, |out| {
            out.extend((self.width() as u16).to_be_bytes());
            for (index, (column, kind)) in self.columns.iter().zip(&self.types).enumerate() {
                let kind = kind.unwrap_or(Type::Text);
                reply::string(out, &column.name);
                // No table or column number is sent, because with those JDBC would query the catalog.
                out.extend([0; 6]);
                out.extend(kind.oid().to_be_bytes());
                out.extend(size_of_type(kind).to_be_bytes());
                out.extend(modifier_of_type(kind).to_be_bytes());
                out.extend((Format::of_item(formats, index) as u16).to_be_bytes());
            }
        });
    }

    pub fn data_row(
        &self,
        record: &Record<'_>,
        formats: &[Format],
        zone: &Zone,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        reply::row(out, tag::DATA_ROW, |out| {
            self.encode_row(record, formats, zone, out)
        })
    }

    /// Appends a count and that many values: the body of a DataRow, or a row of binary COPY.
    #[inline]
    pub fn encode_row(
        &self,
        record: &Record<'_>,
        formats: &[Format],
        zone: &Zone,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        out.extend((self.width() as u16).to_be_bytes());
        for (index, &kind) in self.types.iter().enumerate() {
            out.extend((-1_i32).to_be_bytes());
            let (start, value) = (out.len(), record.get(index));
            if matches!(value, Value::Null) {
                continue;
            }
            codec::encode(value, kind, Format::of_item(formats, index), zone, out)
                .ok_or_else(|| self.type_mismatch(index, value))?;
            let length = (out.len() - start) as u32;
            out[start - 4..start].copy_from_slice(&length.to_be_bytes());
        }
        Ok(())
    }

    #[cold]
    pub fn type_mismatch(&self, index: usize, value: Value<'_>) -> PgError {
        let name = &self.columns[index].name;
        // The message leaves out the value, because this error can reach a log where the rows would not.
        let (what, cast) = match value {
            Value::Text(text) if str::from_utf8(text).is_err() => {
                let message = format!("column \"{name}\" holds text that is not valid UTF-8");
                return PgError::new(code::INVALID_ENCODING, message)
                    .hint("Select it with CAST(... AS BLOB).");
            }
            Value::Text(_) => ("a text", "TEXT"),
            Value::Blob(_) => ("a blob", "BLOB"),
            Value::Real(_) => ("a real", "REAL"),
            Value::Integer(_) | Value::Null => ("an integer", "TEXT"),
        };
        let kind = self.types[index].unwrap_or(Type::Text);
        let message = format!("column \"{name}\" holds {what} that does not fit its type, {kind}");
        if time::is_temporal(kind) {
            let hint = time::unreadable_hint(value, kind);
            return PgError::new(code::DATATYPE_MISMATCH, message).hint(hint);
        }
        PgError::new(code::DATATYPE_MISMATCH, message)
            .hint(format!("Select it with CAST(... AS {cast})."))
    }
}

fn declared_type(column: &Column) -> Option<Type> {
    Type::from_declared(column.declared_type.as_deref()?)
}

fn type_of_values<'a>(values: impl Iterator<Item = Value<'a>> + Clone) -> Option<Type> {
    let mut values = values.filter(|value| !matches!(value, Value::Null));
    match values.clone().next()? {
        Value::Blob(_) => values
            .all(|value| matches!(value, Value::Blob(_)))
            .then_some(Type::Bytea),
        _ if values
            .clone()
            .all(|value| matches!(value, Value::Integer(_))) =>
        {
            Some(Type::Int8)
        }
        _ => values
            .all(|value| codec::fits(value, Type::Float8))
            .then_some(Type::Float8),
    }
}

/// The precision and scale as `atttypmod` packs them, or -1.
fn modifier_of_type(kind: Type) -> i32 {
    match kind {
        Type::Decimal(Digits {
            precision: Some(precision @ ..=1000),
            scale: Some(scale),
        }) => (i32::from(precision) << 16 | i32::from(scale)) + 4,
        _ => -1,
    }
}

/// The size that `pg_type` gives, where -1 means that it varies.
fn size_of_type(kind: Type) -> i16 {
    match kind {
        Type::Bool | Type::Char => 1,
        Type::Int2 => 2,
        Type::Int4 | Type::Oid | Type::Float4 | Type::Date => 4,
        Type::Int8 | Type::Float8 | Type::Time | Type::Timestamp | Type::TimestampTz => 8,
        Type::Uuid | Type::Interval => 16,
        Type::Name => 64,
        _ => -1,
    }
}
