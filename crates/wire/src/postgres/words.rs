//! Reads the few PostgreSQL commands that never reach SQLite, with PostgreSQL's rules for names and its errors.

use std::ops::{Deref, DerefMut};

use dolerite_node::sql::{Kind, Reader};

use super::error::{PgError, Result, code, excerpt};

#[derive(Clone)]
pub struct Words<'a>(Reader<'a>);

impl<'a> Deref for Words<'a> {
    type Target = Reader<'a>;

    fn deref(&self) -> &Reader<'a> {
        &self.0
    }
}

impl DerefMut for Words<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<'a> Words<'a> {
    pub fn new(text: &'a str) -> Self {
        Self(Reader::new(text))
    }

    /// Takes the words of `phrase` if they all come next.
    pub fn eat(&mut self, phrase: &str) -> bool {
        self.take_all(phrase.split(' '))
    }

    pub fn eat_any(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.eat(phrase))
    }

    pub fn expect(&mut self, phrase: &str) -> Result<()> {
        if self.eat(phrase) {
            Ok(())
        } else {
            Err(self.unexpected())
        }
    }

    pub fn end(&self) -> Result<()> {
        if self.is_empty() {
            Ok(())
        } else {
            Err(self.unexpected())
        }
    }

    /// A name, in lower case unless it was quoted.
    pub fn name(&mut self) -> Result<String> {
        if let Some(word) = self.take_kind(&[Kind::Word]) {
            return Ok(word.text.to_ascii_lowercase());
        }
        let quoted = self
            .take_kind(&[Kind::QuotedName])
            .ok_or_else(|| self.unexpected())?;
        Ok(quoted.unquoted().into_owned())
    }

    pub fn unexpected(&self) -> PgError {
        let message = match self.upcoming() {
            Some(token) => format!("syntax error at or near {}", excerpt(token.text.as_bytes())),
            None => "syntax error at end of input".to_owned(),
        };
        PgError::new(code::SYNTAX, message).at(Some(self.offset()))
    }
}
