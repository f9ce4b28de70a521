//! A reader of tokens, for the few PostgreSQL commands that never reach SQLite.

use dolerite_node::sql::{self, Kind, Token, Tokens};

use super::error::{PgError, Result, code, excerpt};

#[derive(Clone)]
pub struct Words<'a> {
    text: &'a str,
    tokens: Tokens<'a>,
    next: Option<Token<'a>>,
}

impl<'a> Words<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut tokens = sql::tokens(text);
        Self {
            text,
            next: tokens.next(),
            tokens,
        }
    }

    pub fn peek(&self) -> Option<Token<'a>> {
        self.next
    }

    pub fn take(&mut self) -> Option<Token<'a>> {
        std::mem::replace(&mut self.next, self.tokens.next())
    }

    pub fn take_kind(&mut self, kind: Kind) -> Option<Token<'a>> {
        self.next
            .filter(|token| token.kind == kind)
            .and_then(|_| self.take())
    }

    /// Takes the words of `phrase` if they all come next.
    pub fn eat(&mut self, phrase: &str) -> bool {
        let mut rest = self.clone();
        let found = phrase
            .split(' ')
            .all(|word| rest.take().is_some_and(|token| token.is(word)));
        if found {
            *self = rest;
        }
        found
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

    pub fn is_empty(&self) -> bool {
        self.next.is_none()
    }

    pub fn end(&self) -> Result<()> {
        if self.is_empty() {
            Ok(())
        } else {
            Err(self.unexpected())
        }
    }

    /// The text from the next token on.
    pub fn rest(&self) -> &'a str {
        &self.text[self.offset()..]
    }

    pub fn offset(&self) -> usize {
        self.next.map_or(self.text.len(), |token| token.start)
    }

    /// A name, in lower case unless it was quoted.
    pub fn name(&mut self) -> Result<String> {
        if let Some(word) = self.take_kind(Kind::Word) {
            return Ok(word.text.to_ascii_lowercase());
        }
        let quoted = self
            .take_kind(Kind::QuotedName)
            .ok_or_else(|| self.unexpected())?;
        Ok(quoted.unquoted().into_owned())
    }

    pub fn unexpected(&self) -> PgError {
        let message = match self.next {
            Some(token) => format!("syntax error at or near {}", excerpt(token.text.as_bytes())),
            None => "syntax error at end of input".to_owned(),
        };
        PgError::new(code::SYNTAX, message).at(Some(self.offset()))
    }
}
