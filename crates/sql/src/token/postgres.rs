//! The tokens that only PostgreSQL has: two kinds of string, square brackets as punctuation, and its operators.

use std::borrow::Cow;

use memchr::{memchr2, memmem};

use super::lexer::{Kind, Token, count, is_name_byte};
use crate::{Code, Error, Result};

/// An operator comes before those that it starts with.
const OPERATORS: [&str; 24] = [
    "::", "->>", "->", "#>>", "#>", "#-", "@>", "<@", "||", "<<", ">>", "<=", ">=", "<>", "!=",
    "==", "!~~*", "!~~", "!~*", "!~", "~~*", "~~", "~*", "&&",
];

/// The kind and length of the token that starts `rest`, at byte `start`, if SQLite's rules do not apply to it.
#[inline]
pub fn scan<'a>(
    rest: &[u8],
    start: usize,
    previous: impl FnOnce() -> Token<'a>,
) -> Option<(Kind, usize)> {
    let string = |length: Option<usize>| {
        Some(length.map_or((Kind::Other, rest.len()), |length| (Kind::String, length)))
    };
    match rest {
        [b'e' | b'E', b'\'', ..] => string(escape_string(rest)),
        [b'[', ..] => opens_subscript(previous(), start).then_some((Kind::Symbol, 1)),
        [b'$', tag @ ..] if let Some(length) = dollar_tag(tag) => {
            let (quote, body) = rest.split_at(length + 2);
            string(memmem::find(body, quote).map(|end| end + 2 * quote.len()))
        }
        // To SQLite a cast after a parameter would be part of the parameter's name.
        [b'$' | b':' | b'@', name @ ..] if let length @ 1.. = count(name, is_name_byte) => name
            [length..]
            .starts_with(b"::")
            .then_some((Kind::Parameter, length + 1)),
        // This compares with a named parameter.
        [b'<', b'@', next, ..] if is_name_byte(*next) && *next != b'$' => None,
        [
            b':' | b'-' | b'#' | b'@' | b'<' | b'|' | b'>' | b'!' | b'=' | b'~' | b'&',
            b'!'..=b'~',
            ..,
        ] => {
            let operator = OPERATORS
                .iter()
                .find(|operator| rest.starts_with(operator.as_bytes()))?;
            Some((Kind::Symbol, operator.len()))
        }
        _ => None,
    }
}

/// SQLite quotes names with square brackets, so one opens a subscript only where it touches an operand.
fn opens_subscript(previous: Token<'_>, start: usize) -> bool {
    let is_operand = match previous.kind {
        Kind::Word => !previous.is_reserved() && !previous.is("BY"),
        Kind::QuotedName => previous.text.starts_with('"'),
        Kind::Parameter => true,
        _ => previous.is_any(&[")", "]", "["]),
    };
    previous.is("ARRAY") || is_operand && previous.end() == start
}

/// The length of the tag in `$tag$`, given what follows the first dollar sign.
fn dollar_tag(rest: &[u8]) -> Option<usize> {
    let length = count(rest, |byte| is_name_byte(byte) && byte != b'$');
    (rest.get(length) == Some(&b'$') && !rest[0].is_ascii_digit()).then_some(length)
}

fn escape_string(rest: &[u8]) -> Option<usize> {
    let mut length = 2;
    loop {
        length += memchr2(b'\'', b'\\', rest.get(length..)?)? + 1;
        if rest[length - 1] == b'\'' && rest.get(length) != Some(&b'\'') {
            return Some(length);
        }
        length += 1;
    }
}

/// The text that an `E'…'` or a dollar-quoted string stands for.
pub fn string_value(token: &str) -> Result<Cow<'_, str>> {
    if let Some(length) = token.strip_prefix('$').and_then(|tag| tag.find('$')) {
        return Ok(Cow::Borrowed(&token[length + 2..token.len() - length - 2]));
    }
    let bytes = unescape(&token.as_bytes()[2..token.len() - 1]).ok_or_else(|| {
        Error::new(Code::Syntax, "invalid Unicode escape")
            .with_hint("Write \\uXXXX or \\UXXXXXXXX.")
    })?;
    match String::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(Cow::Owned(text)),
        _ => Err(Error::new(
            Code::InvalidEncoding,
            "invalid byte sequence for encoding \"UTF8\"",
        )),
    }
}

fn unescape(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(rest.len());
    while let Some(special) = memchr2(b'\'', b'\\', rest) {
        bytes.extend(&rest[..special]);
        rest = &rest[special + 1..];
        let (byte, length) = match *rest {
            [b'b', ..] => (0x08, 1),
            [b'f', ..] => (0x0c, 1),
            [b'n', ..] => (b'\n', 1),
            [b'r', ..] => (b'\r', 1),
            [b't', ..] => (b'\t', 1),
            [b'v', ..] => (0x0b, 1),
            [b'0'..=b'7', ..] => {
                let (value, length) = digits(rest, 8, 3);
                (value as u8, length)
            }
            [b'x', digit, ..] if digit.is_ascii_hexdigit() => {
                let (value, length) = digits(&rest[1..], 16, 2);
                (value as u8, length + 1)
            }
            [b'u' | b'U', ..] => {
                bytes.extend(
                    unicode_escape(&mut rest)?
                        .encode_utf8(&mut [0; 4])
                        .as_bytes(),
                );
                continue;
            }
            _ => (*rest.first()?, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
    bytes.extend(rest);
    Some(bytes)
}

/// Reads `uXXXX` or `UXXXXXXXX`, and after the first half of a surrogate pair also the second.
fn unicode_escape(rest: &mut &[u8]) -> Option<char> {
    fn code_point(rest: &mut &[u8]) -> Option<u32> {
        let wanted = match rest.split_off_first()? {
            b'u' => 4,
            b'U' => 8,
            _ => return None,
        };
        let (value, length) = digits(rest, 16, wanted);
        *rest = &rest[length..];
        (length == wanted).then_some(value)
    }
    let first = code_point(rest)?;
    char::from_u32(first).or_else(|| {
        *rest = rest.strip_prefix(b"\\")?;
        let pair = [first.try_into().ok()?, code_point(rest)?.try_into().ok()?];
        char::decode_utf16(pair).next()?.ok()
    })
}

/// The value and the number of the digits that start `text`.
fn digits(text: &[u8], radix: u32, most: usize) -> (u32, usize) {
    let digits = text
        .iter()
        .take(most)
        .map_while(|&byte| char::from(byte).to_digit(radix));
    digits.fold((0, 0), |(value, length), digit| {
        (value * radix + digit, length + 1)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::postgres_tokens;

    #[test]
    fn postgresql_has_more_tokens() {
        for (sql, expected) in [
            ("$1::int[] :a::text", "$1 :: int [ ] :a :: text"),
            (r"E'a\';' $$;'$$ $x$ $$ $x$", r"E'a\';' $$;'$$ $x$ $$ $x$"),
            (
                "a[1] ARRAY [2] FROM[t] x [y]",
                "a [ 1 ] ARRAY [ 2 ] FROM [t] x [y]",
            ),
            ("a->>b<@$1<@c!~*d--e", "a ->> b <@ $1 < @c !~* d"),
        ] {
            let texts = Vec::from_iter(postgres_tokens(sql).map(|token| token.text));
            assert_eq!(texts.join(" "), expected);
        }
    }

    #[test]
    fn escapes_are_decoded_or_refused() {
        let text = string_value(r"E'a\\b''\'\n\101\x41\xz\u00e9\ud83d\ude00\q'");
        assert_eq!(text.unwrap(), "a\\b''\nAAxzé😀q");
        assert_eq!(string_value("$a$ '$$ $a$").unwrap(), " '$$ ");
        for bad in [r"E'\0'", r"E'\xff'", r"E'\u12'", r"E'\ud83d'"] {
            assert!(string_value(bad).is_err(), "{bad}");
        }
    }
}
