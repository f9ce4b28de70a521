//! JSON as Bedrock writes it: each value is text, and its type is guessed from that.

use serde::de::IgnoredAny;

use crate::jobs::canonical_integer;

/// Members must be added in the order of their keys, whatever their case.
pub struct Object<'a> {
    out: &'a mut Vec<u8>,
    is_empty: bool,
}

impl Object<'_> {
    /// Writes a key, and gives the place for its value.
    pub fn key(&mut self, key: &str) -> &mut Vec<u8> {
        let start = if std::mem::take(&mut self.is_empty) {
            "\""
        } else {
            ",\""
        };
        for part in [start, key, "\":"] {
            self.out.extend_from_slice(part.as_bytes());
        }
        self.out
    }

    pub fn text(&mut self, key: &str, text: &str) {
        guess(self.key(key), text.as_bytes());
    }

    pub fn integer(&mut self, key: &str, value: i64) {
        integer(self.key(key), value);
    }
}

pub fn object(out: &mut Vec<u8>, fill: impl FnOnce(&mut Object<'_>)) {
    out.push(b'{');
    fill(&mut Object {
        out,
        is_empty: true,
    });
    out.push(b'}');
}

pub fn array<T>(
    out: &mut Vec<u8>,
    items: impl IntoIterator<Item = T>,
    mut write: impl FnMut(&mut Vec<u8>, T),
) {
    out.push(b'[');
    for (index, item) in items.into_iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        write(out, item);
    }
    out.push(b']');
}

pub fn integer(out: &mut Vec<u8>, value: i64) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

pub fn guess(out: &mut Vec<u8>, bytes: &[u8]) {
    let text = str::from_utf8(bytes).unwrap_or_default();
    let is_decimal = || {
        let number = text.parse::<f32>();
        number.is_ok_and(|number| number.is_finite() && format!("{number:.6}") == text)
    };
    let is_container =
        || text.starts_with(['{', '[']) && serde_json::from_str::<IgnoredAny>(text).is_ok();
    let mut literals = ["true", "false", "null"].into_iter();
    if let Some(literal) = literals.find(|literal| text.eq_ignore_ascii_case(literal)) {
        out.extend_from_slice(literal.as_bytes());
    } else if canonical_integer(text).is_some() || is_decimal() || is_container() {
        out.extend_from_slice(bytes);
    } else {
        string(out, bytes, true);
    }
}

/// Bytes that are not UTF-8 go out as they are.
pub fn string(out: &mut Vec<u8>, bytes: &[u8], escapes_slash: bool) {
    out.push(b'"');
    for &byte in bytes {
        match byte {
            b'"' | b'\\' | b'\n' | b'\r' | b'\t' => out.extend(byte.escape_ascii()),
            b'/' if escapes_slash => out.extend_from_slice(br"\/"),
            ..b' ' => out.extend_from_slice(format!(r"\u{byte:04x}").as_bytes()),
            byte => out.push(byte),
        }
    }
    out.push(b'"');
}
