//! Checks JSON text, and reads its parts where they lie. No tree is built, and numbers keep their digits.

use std::borrow::Cow;

use crate::postgres::text::argument::check_size;
use crate::{Code, Error, Result, excerpt};

const MAX_DEPTH: usize = 500;

/// Reading a nested value passes over its bytes once for each container around it. A document may need this many
/// passes over all of it, and then this many bytes more.
const FREE_PASSES: usize = 16;
const MAX_REREAD: usize = 1 << 28;

/// In the order in which `jsonb` sorts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Null,
    String,
    Number,
    Boolean,
    Array,
    Object,
}

impl Kind {
    pub fn name(self) -> &'static str {
        ["null", "string", "number", "boolean", "array", "object"][self as usize]
    }

    pub fn is_container(self) -> bool {
        matches!(self, Self::Array | Self::Object)
    }
}

/// The text of one valid value, with no space around it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Json<'a>(&'a str);

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let mut checker = Checker {
            rest: text.as_bytes(),
            nested: 0,
            is_too_deep: false,
        };
        let is_valid = checker.value(0).is_some() && checker.rest.is_empty();
        if checker.is_too_deep || checker.nested > MAX_REREAD + FREE_PASSES * text.len() {
            let message = "the JSON value is nested too deeply";
            return Err(Error::new(Code::TooComplex, message));
        }
        if !is_valid {
            let place = match checker.rest {
                [] => "it ends too soon".to_owned(),
                rest => format!("unexpected {}", excerpt(rest)),
            };
            let message = format!("invalid input syntax for type json: {place}");
            return Err(Error::new(Code::InvalidText, message));
        }
        Ok(Self(text.trim_ascii()))
    }

    pub fn text(self) -> &'a str {
        self.0
    }

    pub fn without_spaces(self) -> String {
        let (mut out, mut rest) = (String::new(), self.0);
        while let Some(start) = rest.find('"') {
            let end = start + length(&rest.as_bytes()[start..]);
            out.extend(
                rest[..start]
                    .split_ascii_whitespace()
                    .chain([&rest[start..end]]),
            );
            rest = &rest[end..];
        }
        out.extend(rest.split_ascii_whitespace());
        out
    }

    pub fn kind(self) -> Kind {
        match self.0.as_bytes()[0] {
            b'{' => Kind::Object,
            b'[' => Kind::Array,
            b'"' => Kind::String,
            b't' | b'f' => Kind::Boolean,
            b'n' => Kind::Null,
            _ => Kind::Number,
        }
    }

    /// The values directly inside a container, in which an object's keys count too.
    fn parts(self, kind: Kind) -> impl Iterator<Item = Self> + Clone {
        let mut rest = if self.kind() == kind {
            &self.0[1..]
        } else {
            ""
        };
        std::iter::from_fn(move || {
            let start = rest
                .bytes()
                .position(|byte| !b", :\t\r\n".contains(&byte))?;
            let part;
            (part, rest) = rest[start..].split_at(length(&rest.as_bytes()[start..]));
            (!part.is_empty()).then_some(Self(part))
        })
    }

    /// The elements of an array. Any other value has none.
    pub fn elements(self) -> impl Iterator<Item = Self> + Clone {
        self.parts(Kind::Array)
    }

    /// The keys and values of an object, as they are written. Any other value has none.
    pub fn members(self) -> impl Iterator<Item = (Self, Self)> {
        let mut parts = self.parts(Kind::Object);
        std::iter::from_fn(move || Some((parts.next()?, parts.next()?)))
    }

    /// The members with the characters of their keys.
    pub fn named_members(self) -> Result<Vec<(Cow<'a, str>, Self)>> {
        let mut members = Vec::new();
        for (key, value) in self.members() {
            members.push((key.string()?, value));
            check_size(size_of_val(&members[..]))?;
        }
        Ok(members)
    }

    /// An object's members as `jsonb` keeps them: shorter keys first, and of equal keys the last.
    pub fn sorted_members(self) -> Result<Vec<(Cow<'a, str>, Self)>> {
        let mut members = self.named_members()?;
        members.reverse();
        members.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
        members.dedup_by(|(a, _), (b, _)| a == b);
        Ok(members)
    }

    pub fn member(self, key: &str) -> Option<Self> {
        let named = (self.members()).filter(|(name, _)| name.is_string(key));
        named.last().map(|(_, value)| value)
    }

    /// A negative index counts from the end.
    pub fn element(self, index: i64) -> Option<Self> {
        let index = match index {
            0.. => index,
            _ => self.elements().count() as i64 + index,
        };
        self.elements().nth(index.try_into().ok()?)
    }

    pub fn is_string(self, text: &str) -> bool {
        self.kind() == Kind::String && self.string().is_ok_and(|string| string == text)
    }

    /// The characters of a string, or the text of any other value.
    pub fn string(self) -> Result<Cow<'a, str>> {
        if self.kind() != Kind::String {
            return Ok(self.0.into());
        }
        if !self.0.contains('\\') {
            return Ok(self.0[1..self.0.len() - 1].into());
        }
        let string = serde_json::from_str::<String>(self.0).ok();
        let string = string.filter(|string| !string.contains('\0'));
        string.map(Cow::from).ok_or_else(|| {
            let message = r"unsupported Unicode escape sequence: text cannot hold \u0000 or half a surrogate pair";
            Error::new(Code::InvalidText, message)
        })
    }
}

/// Appends `text` as a JSON string.
pub fn write_string(text: &str, out: &mut String) {
    match text
        .bytes()
        .any(|byte| matches!(byte, ..0x20 | b'"' | b'\\'))
    {
        true => out.push_str(&serde_json::Value::from(text).to_string()),
        false => out.extend(["\"", text, "\""]),
    }
}

/// The length of the valid value that `text` starts with, or zero at the end of a container.
fn length(text: &[u8]) -> usize {
    let (mut at, mut depth) = (0, 0);
    while let Some(byte) = text.get(at) {
        match byte {
            b'"' => loop {
                at += 1 + memchr::memchr2(b'"', b'\\', &text[at + 1..]).unwrap_or(0);
                match text[at] {
                    b'\\' => at += 1,
                    _ if depth == 0 => return at + 1,
                    _ => break,
                }
            },
            b'[' | b'{' => depth += 1,
            b']' | b'}' if depth == 1 => return at + 1,
            b']' | b'}' | b',' | ..=b' ' if depth == 0 => break,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    at
}

struct Checker<'a> {
    rest: &'a [u8],
    /// The lengths of all containers, added up.
    nested: usize,
    is_too_deep: bool,
}

impl Checker<'_> {
    fn eat(&mut self, prefix: &[u8]) -> bool {
        let rest = self.rest.strip_prefix(prefix);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    /// Returns whether there was anything to skip.
    fn skip(&mut self, test: impl Fn(&u8) -> bool) -> bool {
        let count = self.rest.iter().take_while(|byte| test(byte)).count();
        self.rest = &self.rest[count..];
        count > 0
    }

    fn skip_space(&mut self) {
        self.skip(|byte| matches!(byte, b' ' | b'\t' | b'\r' | b'\n'));
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        self.skip_space();
        match self.rest.first()? {
            b'[' => self.container(b"]", depth)?,
            b'{' => self.container(b"}", depth)?,
            b'"' => self.string()?,
            b'-' | b'0'..=b'9' => self.number()?,
            _ => (self.eat(b"true") || self.eat(b"false") || self.eat(b"null")).then_some(())?,
        }
        self.skip_space();
        Some(())
    }

    fn container(&mut self, close: &[u8], depth: usize) -> Option<()> {
        self.is_too_deep = depth == MAX_DEPTH;
        let before = self.rest.len();
        self.rest = self.rest.get(1..).filter(|_| !self.is_too_deep)?;
        self.skip_space();
        let mut is_first = true;
        while !self.eat(close) {
            (std::mem::take(&mut is_first) || self.eat(b",")).then_some(())?;
            if close == b"}" {
                self.skip_space();
                self.string()?;
                self.skip_space();
                self.eat(b":").then_some(())?;
            }
            self.value(depth + 1)?;
        }
        self.nested += before - self.rest.len();
        Some(())
    }

    fn string(&mut self) -> Option<()> {
        self.eat(b"\"").then_some(())?;
        loop {
            self.skip(|byte| !matches!(byte, ..0x20 | b'"' | b'\\'));
            self.rest = match self.rest {
                [b'\\', b'u', rest @ ..] => {
                    let (digits, rest) = rest.split_at_checked(4)?;
                    digits.iter().all(u8::is_ascii_hexdigit).then_some(rest)?
                }
                [b'\\', escaped, rest @ ..] if br#""\/bfnrt"#.contains(escaped) => rest,
                _ => return self.eat(b"\"").then_some(()),
            };
        }
    }

    fn number(&mut self) -> Option<()> {
        self.eat(b"-");
        (self.eat(b"0") || self.skip(u8::is_ascii_digit)).then_some(())?;
        (!self.eat(b".") || self.skip(u8::is_ascii_digit)).then_some(())?;
        if self.eat(b"e") || self.eat(b"E") {
            _ = self.eat(b"+") || self.eat(b"-");
            self.skip(u8::is_ascii_digit).then_some(())?;
        }
        Some(())
    }
}
