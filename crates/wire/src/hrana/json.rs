//! The pieces of Hrana's responses, written straight into a buffer.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use dolerite_node::{Column, Description, Row, Value};

use crate::http::Failure;
use crate::json::Json;

/// Clients send base64 with and without padding. Go's client reads a padded blob as an empty one.
pub(super) const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_encode_padding(false)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Appends Hrana's structures to a buffer.
pub(super) trait HranaJson: Json {
    fn failure(&mut self, failure: &Failure) -> &mut Self {
        failure.write_json(self.as_mut());
        self
    }

    fn columns(&mut self, columns: &[Column]) -> &mut Self {
        self.key("cols").array(columns, |json, column| {
            json.raw("{").key("name").put(&column.name);
            json.key("decltype").put(&column.declared_type).raw("}");
        })
    }

    /// A row id is sent as a string, which keeps all 64 bits in JavaScript.
    fn row_id(&mut self, row_id: Option<i64>) -> &mut Self {
        let mut digits = itoa::Buffer::new();
        self.put(row_id.map(|row_id| digits.format(row_id)))
    }

    fn description(&mut self, description: &Description) -> &mut Self {
        self.raw("{").key("params");
        self.array(&description.parameters, |json, name| {
            json.raw("{").key("name").put(name).raw("}");
        });
        self.columns(&description.columns);
        self.key("is_explain").put(description.is_explain);
        self.key("is_readonly").put(description.read_only);
        self.raw("}")
    }

    /// Fails with the index of a column whose text is not UTF-8.
    fn row(&mut self, row: Row<'_>) -> Result<&mut Self, usize> {
        self.raw("[");
        for (index, value) in row.iter().enumerate() {
            self.separate(index);
            match value {
                Value::Null => self.raw(r#"{"type":"null""#),
                Value::Integer(integer) => {
                    self.raw(r#"{"type":"integer","value":""#);
                    self.put(integer).raw("\"")
                }
                Value::Real(real) => self.raw(r#"{"type":"float","value":"#).real(real),
                Value::Text(text) => {
                    let text = std::str::from_utf8(text).map_err(|_| index)?;
                    self.raw(r#"{"type":"text","value":"#).put(text)
                }
                Value::Blob(blob) => {
                    self.raw(r#"{"type":"blob","base64":""#);
                    self.raw(&BASE64.encode(blob)).raw("\"")
                }
            }
            .raw("}");
        }
        Ok(self.raw("]"))
    }

    /// JSON has no word for infinity, but it has numbers that round to it. SQLite has no NaN.
    fn real(&mut self, real: f64) -> &mut Self {
        match real {
            f64::INFINITY => self.raw("1e999"),
            f64::NEG_INFINITY => self.raw("-1e999"),
            finite => self.put(finite),
        }
    }
}

impl HranaJson for Vec<u8> {}
