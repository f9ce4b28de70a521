//! Reads a command word by word.

use std::borrow::Cow;
use std::iter::Peekable;

use crate::sql::{Kind, Token, Tokens, tokens};
use crate::{Error, ErrorKind, Result};

pub(super) struct Words<'a> {
    rest: Peekable<Tokens<'a>>,
    /// Whether an error may repeat the word at fault.
    may_quote: bool,
}

impl<'a> Words<'a> {
    pub fn new(sql: &'a str) -> Self {
        let mut words = Self {
            rest: tokens(sql).peekable(),
            may_quote: true,
        };
        while words.skip(";") {}
        words
    }

    pub fn skip(&mut self, word: &str) -> bool {
        self.rest.next_if(|token| token.is(word)).is_some()
    }

    /// Skips all of `phrase`, or nothing.
    pub fn skip_all(&mut self, phrase: &[&str]) -> bool {
        let mut ahead = self.rest.clone();
        let is_next = |word: &&str| ahead.next().is_some_and(|token| token.is(word));
        let is_there = phrase.iter().all(is_next);
        if is_there {
            self.rest = ahead;
        }
        is_there
    }

    /// Any word from here on may be a secret in the wrong place.
    pub fn stop_quoting(&mut self) {
        self.may_quote = false;
    }

    /// A name keeps its case, in quotes or not.
    pub fn name(&mut self, what: &str) -> Result<String> {
        let kinds = [Kind::Word, Kind::QuotedName, Kind::String];
        self.take(&kinds, what).map(Cow::into_owned)
    }

    pub fn expect(&mut self, word: &str) -> Result<()> {
        match self.skip(word) {
            true => Ok(()),
            false => Err(self.expected(word)),
        }
    }

    /// The next token without its quotes, if it is of one of `kinds`.
    pub fn take(&mut self, kinds: &[Kind], what: &str) -> Result<Cow<'a, str>> {
        let token = self.rest.next_if(|token| kinds.contains(&token.kind));
        (token.as_ref().map(Token::unquoted)).ok_or_else(|| self.expected(what))
    }

    pub fn expect_end(&mut self) -> Result<()> {
        while self.skip(";") {}
        match self.rest.peek() {
            None => Ok(()),
            Some(_) => Err(self.expected("the end of the statement")),
        }
    }

    pub fn expected(&mut self, what: &str) -> Error {
        let message = match self.rest.peek() {
            Some(_) if !self.may_quote => format!("syntax error; expected {what}"),
            Some(token) => format!(
                "near \"{:.128}\": syntax error; expected {what}",
                token.text
            ),
            None => format!("incomplete input; expected {what}"),
        };
        Error::new(ErrorKind::Syntax, message)
    }
}
