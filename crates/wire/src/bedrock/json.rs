//! JSON as Bedrock writes it: each value is text, and its type is guessed from that.

use serde::de::IgnoredAny;

use crate::jobs::canonical_integer;

/// Appends `bytes` as the JSON value that they look like, or else as a string.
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
