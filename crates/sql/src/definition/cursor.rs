//! The steps that all definitions share: names, lists, and passing over an expression.

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};

use super::Span;
use crate::{Code, Error, Kind, Reader, Result, excerpt};

#[derive(Clone, Debug)]
pub struct Name<'a> {
    /// Without its quotes.
    pub text: Cow<'a, str>,
    pub span: Span,
}

impl Name<'_> {
    /// Compares as SQLite does, ignoring the case of ASCII letters.
    pub fn is(&self, other: &str) -> bool {
        self.text.eq_ignore_ascii_case(other)
    }
}

#[derive(Clone, Debug)]
pub struct QualifiedName<'a> {
    pub schema: Option<Name<'a>>,
    pub name: Name<'a>,
}

impl QualifiedName<'_> {
    pub fn span(&self) -> Span {
        self.schema.as_ref().unwrap_or(&self.name).span.start..self.name.span.end
    }
}

#[derive(Clone)]
pub(crate) struct Cursor<'a>(Reader<'a>);

impl<'a> Deref for Cursor<'a> {
    type Target = Reader<'a>;

    fn deref(&self) -> &Reader<'a> {
        &self.0
    }
}

impl DerefMut for Cursor<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<'a> Cursor<'a> {
    pub fn new(reader: Reader<'a>) -> Self {
        Self(reader)
    }

    /// A syntax error at the upcoming token, in SQLite's words.
    pub fn unexpected(&self) -> Error {
        let message = match self.upcoming() {
            Some(token) => format!("near {}: syntax error", excerpt(token.text.as_bytes())),
            None => "incomplete input".to_owned(),
        };
        Error::new(Code::Syntax, message).at(self.offset())
    }

    pub fn expect(&mut self, word: &str) -> Result<()> {
        match self.take_word(word) {
            true => Ok(()),
            false => Err(self.unexpected()),
        }
    }

    pub fn is_at_end(&self) -> bool {
        self.is_empty() || self.sees(&[";"])
    }

    pub fn expect_end(&self) -> Result<()> {
        match self.is_at_end() {
            true => Ok(()),
            false => Err(self.unexpected()),
        }
    }

    pub fn sees_all(&self, phrase: &[&str]) -> bool {
        self.sees(&phrase[..1]) && self.0.clone().take_all(phrase)
    }

    /// Takes `phrase` if it comes next, and gives its range.
    pub fn phrase(&mut self, phrase: &[&str]) -> Option<Span> {
        let start = self.offset();
        (self.sees(&phrase[..1]) && self.take_all(phrase)).then(|| self.since(start))
    }

    pub fn takes(&mut self, phrase: &[&str]) -> bool {
        self.phrase(phrase).is_some()
    }

    /// The range from `start` to the end of the last token taken. If none was taken since, it is the empty range
    /// after the token before.
    pub fn since(&self, start: usize) -> Span {
        start.min(self.position())..self.position()
    }

    pub fn name(&mut self) -> Result<Name<'a>> {
        let token = self.take_kind(&[Kind::Word, Kind::QuotedName, Kind::String]);
        let token = token.ok_or_else(|| self.unexpected())?;
        Ok(Name {
            text: token.unquoted(),
            span: token.start..token.end(),
        })
    }

    pub fn qualified_name(&mut self) -> Result<QualifiedName<'a>> {
        let (mut schema, mut name) = (None, self.name()?);
        if self.take_word(".") {
            schema = Some(std::mem::replace(&mut name, self.name()?));
        }
        Ok(QualifiedName { schema, name })
    }

    /// One or more items with commas between them.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.take_word(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// A list of names in brackets, if one comes next.
    pub fn names(&mut self) -> Result<Vec<Name<'a>>> {
        if !self.take_word("(") {
            return Ok(Vec::new());
        }
        let names = self.list(|cursor| {
            let name = cursor.name()?;
            // Old versions of SQLite stored a collation or an order here.
            cursor.pass_until(|_| false)?;
            Ok(name)
        })?;
        self.expect(")")?;
        Ok(names)
    }

    /// Passes over one token, or over a bracket or a `CASE` and all that it holds.
    pub fn pass_one(&mut self) -> Result<()> {
        let (mut brackets, mut cases) = (0_usize, 0_usize);
        loop {
            let token = self.upcoming().filter(|token| token.kind != Kind::Other);
            let token = token.ok_or_else(|| self.unexpected())?;
            match token.text {
                "(" | "[" => brackets += 1,
                ")" | "]" if brackets > 0 => brackets -= 1,
                ")" | "]" | ";" => return Err(self.unexpected()),
                _ if brackets > 0 => {}
                _ if token.is("CASE") => cases += 1,
                _ if token.is("END") => cases = cases.saturating_sub(1),
                _ => {}
            }
            self.next();
            if brackets == 0 && cases == 0 {
                return Ok(());
            }
        }
    }

    /// Passes over tokens up to the end of the current item of a list, or until `stops` holds outside brackets.
    pub fn pass_until(&mut self, stops: impl Fn(&Self) -> bool) -> Result<Span> {
        let start = self.offset();
        while !(self.is_empty() || self.sees(&[",", ")", ";"]) || stops(self)) {
            self.pass_one()?;
        }
        Ok(self.since(start))
    }

    /// Passes over a pair of brackets, and gives the range of the tokens between them.
    pub fn bracketed(&mut self) -> Result<Span> {
        self.expect("(")?;
        let start = self.offset();
        self.list(|cursor| cursor.pass_until(|_| false).map(drop))?;
        let inside = self.since(start);
        self.expect(")")?;
        Ok(inside)
    }

    /// Passes over the rest of the statement, which must not be empty.
    pub fn remainder(&mut self) -> Result<Span> {
        let start = self.offset();
        if self.is_at_end() {
            return Err(self.unexpected());
        }
        while !self.is_at_end() {
            self.next();
        }
        Ok(self.since(start))
    }
}
