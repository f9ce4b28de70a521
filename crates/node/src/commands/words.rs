//! Reads a command word by word.

use std::borrow::Cow;
use std::iter::Peekable;

use crate::sql::{Kind, Token, Tokens, tokens};
use crate::{Error, ErrorKind, Result};

pub(super) struct Words<'a>(Peekable<Tokens<'a>>);

impl<'a> Words<'a> {
    pub fn new(sql: &'a str) -> Self {
        let mut words = Self(tokens(sql).peekable());
        while words.skip(";") {}
        words
    }

    pub fn skip(&mut self, word: &str) -> bool {
        self.0.next_if(|token| token.is(word)).is_some()
    }

    pub fn expect(&mut self, word: &str) -> Result<()> {
        match self.skip(word) {
            true => Ok(()),
            false => Err(self.expected(word)),
        }
    }

    /// The next token without its quotes, if it is of one of `kinds`.
    pub fn take(&mut self, kinds: &[Kind], what: &str) -> Result<Cow<'a, str>> {
        let token = self.0.next_if(|token| kinds.contains(&token.kind));
        (token.as_ref().map(Token::unquoted)).ok_or_else(|| self.expected(what))
    }

    pub fn expect_end(&mut self) -> Result<()> {
        while self.skip(";") {}
        match self.0.peek() {
            None => Ok(()),
            Some(_) => Err(self.expected("the end of the statement")),
        }
    }

    fn expected(&mut self, what: &str) -> Error {
        let message = match self.0.peek() {
            Some(token) => format!("near \"{}\": syntax error; expected {what}", token.text),
            None => format!("incomplete input; expected {what}"),
        };
        Error::new(ErrorKind::Syntax, message)
    }
}
