//! What `operand::type` becomes.
//!
//! SQLite's CAST knows five storage classes and takes any other type for a number: it turns a date
//! into its year and `'true'` into 0. So CAST is written only for numbers, text and blobs.

use dolerite_node::sql::{Kind, Reader, quote_text};
use dolerite_node::{Error, ErrorKind, Value, Values};

use super::grammar::Grammar;
use crate::postgres::codec::{Decoder, Format};
use crate::postgres::error::PgError;
use crate::postgres::typing::PgType;

#[derive(Clone, Copy)]
pub struct Cast {
    pub target: PgType,
    /// The digits that `numeric(precision, scale)` keeps after the point.
    scale: Option<u8>,
}

/// Where a cast's operand stands.
#[derive(Clone, Copy)]
pub struct Setting {
    pub is_parameter: bool,
    pub is_in_product: bool,
}

impl Cast {
    /// Reads the type that follows `::`.
    pub fn read(reader: &mut Reader<'_>) -> Result<Cast, Error> {
        let malformed = || Error::new(ErrorKind::Syntax, "expected a type after \"::\"");
        reader.take_all(["pg_catalog", "."]);
        let mut name = reader
            .name()
            .ok_or_else(malformed)?
            .unquoted()
            .to_lowercase();
        match name.as_str() {
            "double" => reader.take_word("PRECISION"),
            "char" | "character" => reader.take_word("VARYING"),
            _ => false,
        };
        let mut scale = None;
        if reader.take_word("(") {
            let sizes = reader.list(|reader| reader.take_kind(&[Kind::Number]));
            scale = sizes
                .ok_or_else(malformed)?
                .get(1)
                .map_or(Some(0), |scale| scale.text.parse().ok());
            reader.expect(&[")"]).ok_or_else(malformed)?;
        }
        if reader.take_all(["WITH", "TIME", "ZONE"]) {
            name.push_str("tz");
        }
        reader.take_all(["WITHOUT", "TIME", "ZONE"]);
        let is_brackets = |text: &str| text.starts_with('[') && !text.contains(char::is_alphabetic);
        if reader
            .upcoming()
            .is_some_and(|token| is_brackets(token.text))
        {
            name.push_str("[]");
        }
        let target = named(&name).ok_or_else(|| unknown(&name))?;
        Ok(Cast { target, scale })
    }

    /// The text to put before and after the operand, if it needs converting.
    pub fn conversion(self, setting: Setting) -> Option<(&'static str, String)> {
        let cast = |class| Some(("CAST(", format!(" AS {class})")));
        match (self.target, self.scale) {
            (PgType::Int2 | PgType::Int4 | PgType::Int8, _) => cast("INTEGER"),
            (PgType::Float4 | PgType::Float8, _) => cast("REAL"),
            (PgType::Text | PgType::Varchar, _) => cast("TEXT"),
            // People write `a::numeric / b` to avoid the division of integers.
            (PgType::Numeric, None | Some(0)) if setting.is_in_product => cast("REAL"),
            // round() gives a real, which would change a large whole number that a driver sent.
            (PgType::Numeric, Some(scale @ 1..))
                if !setting.is_parameter || setting.is_in_product =>
            {
                Some(("round(", format!(", {scale})")))
            }
            (PgType::Numeric, _) => cast("NUMERIC"),
            // A parameter is converted when it is bound.
            _ if setting.is_parameter => None,
            (PgType::Bytea, _) => cast("BLOB"),
            (PgType::Date, _) => Some(("date(", ")".to_owned())),
            _ => None,
        }
    }

    /// The literal for the value that `text` would be if it were bound as a parameter of this type.
    pub fn literal(self, text: &str) -> Result<String, PgError> {
        let mut values = Values::new();
        Decoder::Named(self.target).push(
            text.as_bytes(),
            Format::Text,
            &Default::default(),
            &mut values,
        )?;
        Ok(match values.get(0) {
            Value::Null => "NULL".to_owned(),
            Value::Integer(integer) => signed(integer.to_string()),
            Value::Real(real) => signed(format!("{real:?}").replace("inf", "9e999")),
            Value::Text(text) => quote_text(&String::from_utf8_lossy(text)),
            Value::Blob(bytes) => format!("x'{}'", hex::encode(bytes)),
        })
    }
}

/// A bare minus sign after another would start a comment.
fn signed(number: String) -> String {
    if number.starts_with('-') {
        format!("({number})")
    } else {
        number
    }
}

fn named(name: &str) -> Option<PgType> {
    Some(match name {
        "boolean" => PgType::Bool,
        "smallint" => PgType::Int2,
        "int" | "integer" => PgType::Int4,
        "bigint" => PgType::Int8,
        "real" | "float" | "double" => PgType::Float8,
        "decimal" => PgType::Numeric,
        "char" | "character" | "bpchar" | "name" | "time" => PgType::Text,
        "blob" => PgType::Bytea,
        "datetime" => PgType::Timestamp,
        _ => return PgType::scalars().find(|known| known.to_string() == name),
    })
}

fn unknown(name: &str) -> Error {
    let known = Vec::from_iter(PgType::scalars().map(|known| known.to_string())).join(", ");
    let message = format!("cannot cast to \"{name}\": the types are {known}");
    Error::new(ErrorKind::UndefinedObject, message)
}
