//! SQLite's token rules. Any text has tokens; spaces and comments are skipped.
//!
//! [`postgres_tokens`] adds the tokens that only PostgreSQL has.

use std::borrow::Cow;

use memchr::{memchr, memmem};

use super::postgres;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A keyword or a bare name.
    Word,
    /// A name in `"…"`, `` `…` `` or `[…]`.
    QuotedName,
    String,
    Blob,
    Number,
    Parameter,
    /// One character of punctuation, or among PostgreSQL's tokens a whole operator.
    Symbol,
    /// A quotation that never ends.
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    /// Offset of the first byte in the SQL.
    pub start: usize,
}

impl<'a> Token<'a> {
    /// Whether this is the given keyword or symbol, in any case.
    pub fn is(&self, word_or_symbol: &str) -> bool {
        self.text.eq_ignore_ascii_case(word_or_symbol)
    }

    pub fn is_any(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.is(word))
    }

    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// Whether this is an `E'…'` or a dollar-quoted string.
    pub fn is_postgres_string(&self) -> bool {
        self.kind == Kind::String && !self.text.starts_with('\'')
    }

    /// Whether this is a keyword that SQLite never takes for a name.
    pub fn is_reserved(&self) -> bool {
        let mut upper = [0; "AUTOINCREMENT".len()];
        let Some(upper) = upper
            .get_mut(..self.text.len())
            .filter(|_| self.kind == Kind::Word)
        else {
            return false;
        };
        upper.copy_from_slice(self.text.as_bytes());
        upper.make_ascii_uppercase();
        matches!(
            &*upper,
            b"ADD"
                | b"ALL"
                | b"ALTER"
                | b"AND"
                | b"AS"
                | b"AUTOINCREMENT"
                | b"BETWEEN"
                | b"CASE"
                | b"CHECK"
                | b"COLLATE"
                | b"COMMIT"
                | b"CONSTRAINT"
                | b"CREATE"
                | b"DEFAULT"
                | b"DEFERRABLE"
                | b"DELETE"
                | b"DISTINCT"
                | b"DROP"
                | b"ELSE"
                | b"ESCAPE"
                | b"EXCEPT"
                | b"EXISTS"
                | b"FOREIGN"
                | b"FROM"
                | b"GROUP"
                | b"HAVING"
                | b"IN"
                | b"INDEX"
                | b"INSERT"
                | b"INTERSECT"
                | b"INTO"
                | b"IS"
                | b"ISNULL"
                | b"JOIN"
                | b"LIMIT"
                | b"NOT"
                | b"NOTHING"
                | b"NOTNULL"
                | b"NULL"
                | b"ON"
                | b"OR"
                | b"ORDER"
                | b"PRIMARY"
                | b"REFERENCES"
                | b"RETURNING"
                | b"SELECT"
                | b"SET"
                | b"TABLE"
                | b"THEN"
                | b"TO"
                | b"TRANSACTION"
                | b"UNION"
                | b"UNIQUE"
                | b"UPDATE"
                | b"USING"
                | b"VALUES"
                | b"WHEN"
                | b"WHERE"
        )
    }

    /// The name or text that the token spells.
    pub fn unquoted(&self) -> Cow<'a, str> {
        if !matches!(self.kind, Kind::QuotedName | Kind::String) {
            return Cow::Borrowed(self.text);
        }
        if self.is_postgres_string() {
            return postgres::string_value(self.text).unwrap_or(Cow::Borrowed(self.text));
        }
        let (quote, inner) = (&self.text[..1], &self.text[1..self.text.len() - 1]);
        if quote == "[" || !inner.contains(quote) {
            Cow::Borrowed(inner)
        } else {
            Cow::Owned(inner.replace(&quote.repeat(2), quote))
        }
    }
}

#[derive(Clone, Debug)]
pub struct Tokens<'a> {
    sql: &'a str,
    position: usize,
    is_postgres: bool,
    /// The kind and the start of the last token, which decide what a `[` means to PostgreSQL's rules.
    previous: (Kind, usize),
}

pub fn tokens(sql: &str) -> Tokens<'_> {
    Tokens {
        sql,
        position: 0,
        is_postgres: false,
        previous: (Kind::Other, 0),
    }
}

/// The tokens of a text that came through PostgreSQL's port.
pub fn postgres_tokens(sql: &str) -> Tokens<'_> {
    Tokens {
        is_postgres: true,
        ..tokens(sql)
    }
}

impl<'a> Tokens<'a> {
    /// The whole text, with the part that has been read.
    pub fn sql(&self) -> &'a str {
        self.sql
    }

    /// Goes on from byte `position`, where a token or a space must start.
    pub fn starting_at(self, position: usize) -> Self {
        Self { position, ..self }
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let previous_end = self.position;
        loop {
            let start = self.position;
            let rest = &self.sql.as_bytes()[start..];
            if rest.is_empty() {
                return None;
            }
            let previous = || {
                let (kind, start) = self.previous;
                Token {
                    kind,
                    text: &self.sql[start..previous_end],
                    start,
                }
            };
            let foreign = self
                .is_postgres
                .then(|| postgres::scan(rest, start, previous));
            let (kind, length) = match foreign.flatten() {
                Some((kind, length)) => (Some(kind), length),
                None => scan(rest),
            };
            self.position += length;
            if let Some(kind) = kind {
                self.previous = (kind, start);
                let text = &self.sql[start..self.position];
                return Some(Token { kind, text, start });
            }
        }
    }
}

/// The kind and length of the token that starts `rest`. No kind means a space or a comment.
fn scan(rest: &[u8]) -> (Option<Kind>, usize) {
    let (kind, length) = match rest {
        [b' ' | b'\t' | b'\n' | b'\x0b' | b'\x0c' | b'\r', ..] => return (None, 1),
        [b'-', b'-', ..] => return (None, memchr(b'\n', rest).unwrap_or(rest.len())),
        [b'/', b'*', body @ ..] => {
            return (
                None,
                memmem::find(body, b"*/").map_or(rest.len(), |end| end + 4),
            );
        }
        _ if rest.starts_with(BYTE_ORDER_MARK) => return (None, BYTE_ORDER_MARK.len()),
        [b'\'', ..] => (Kind::String, quotation(rest)),
        [b'"' | b'`', ..] => (Kind::QuotedName, quotation(rest)),
        [b'[', ..] => (Kind::QuotedName, memchr(b']', rest).map(|end| end + 1)),
        [b'x' | b'X', b'\'', body @ ..] => (Kind::Blob, memchr(b'\'', body).map(|end| end + 3)),
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => (Kind::Number, Some(number(rest))),
        [b'?', digits @ ..] => (Kind::Parameter, Some(1 + count(digits, is_digit))),
        [b'$' | b':' | b'@' | b'#', name @ ..] if starts_name(name) => {
            (Kind::Parameter, Some(named_parameter(rest)))
        }
        [first, ..] if is_name_byte(*first) && *first != b'$' => {
            (Kind::Word, Some(count(rest, is_name_byte)))
        }
        _ => (Kind::Symbol, Some(1)),
    };
    match length {
        Some(length) => (Some(kind), length),
        None => (Some(Kind::Other), rest.len()),
    }
}

fn is_digit(byte: u8) -> bool {
    byte.is_ascii_digit()
}

pub(super) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$' || !byte.is_ascii()
}

pub(super) fn count(bytes: &[u8], accept: impl Fn(u8) -> bool) -> usize {
    bytes.iter().take_while(|&&byte| accept(byte)).count()
}

/// A doubled quote stands for itself and does not end the quotation.
fn quotation(rest: &[u8]) -> Option<usize> {
    let mut length = 1;
    loop {
        length += memchr(rest[0], &rest[length..])? + 1;
        if rest.get(length) != Some(&rest[0]) {
            return Some(length);
        }
        length += 1;
    }
}

fn number(rest: &[u8]) -> usize {
    let digits = |from: usize| from + count(&rest[from..], |byte| is_digit(byte) || byte == b'_');
    let mut length = digits(0);
    if rest.get(length) == Some(&b'.') {
        length = digits(length + 1);
    }
    if let [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] = rest[length..] {
        length += 2;
    }
    // Takes in hexadecimal digits and exponents too.
    length + count(&rest[length..], is_name_byte)
}

fn starts_name(mut name: &[u8]) -> bool {
    while let Some(rest) = name.strip_prefix(b"::") {
        name = rest;
    }
    name.first().is_some_and(|&first| is_name_byte(first))
}

/// Names may use Tcl's syntax: `$a::b(key)`.
fn named_parameter(rest: &[u8]) -> usize {
    let mut length = 1 + count(&rest[1..], is_name_byte);
    while rest[length..].starts_with(b"::") {
        length += 2 + count(&rest[length + 2..], is_name_byte);
    }
    if rest.get(length) == Some(&b'(') {
        length += count(&rest[length..], |byte| {
            byte != b')' && !byte.is_ascii_whitespace()
        });
        length += usize::from(rest.get(length) == Some(&b')'));
    }
    length
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(sql: &str) -> Vec<&str> {
        tokens(sql).map(|token| token.text).collect()
    }

    #[test]
    fn quotations_and_comments_hide_what_they_hold() {
        let sql = "\u{feff}a 'b'';' \"c;\" [d;] `e` x'3b' -- f;\n /* g; */ 1.5e-3 0x1F /* open";
        let expected = [
            "a", "'b'';'", "\"c;\"", "[d;]", "`e`", "x'3b'", "1.5e-3", "0x1F",
        ];
        assert_eq!(texts(sql), expected);
        assert_eq!(tokens("'it''s'").next().unwrap().unquoted(), "it's");
        assert_eq!(tokens("'open").next().unwrap().kind, Kind::Other);
    }

    #[test]
    fn a_named_parameter_may_use_tcls_syntax() {
        assert_eq!(texts("?2 :a @b $c::d(;)"), ["?2", ":a", "@b", "$c::d(;)"]);
        assert_eq!(texts(":::a $::b @::::c"), [":::a", "$::b", "@::::c"]);
    }
}
