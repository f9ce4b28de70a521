//! Reads a command word by word.

use std::borrow::Cow;

use dolerite_engine::sql::{Kind, Reader, Token};
use dolerite_engine::{Error, ErrorKind, Result};

pub(super) struct Words<'a> {
    rest: Reader<'a>,
    /// Whether an error may repeat the word at fault.
    may_quote: bool,
}

impl<'a> Words<'a> {
    pub fn new(sql: &'a str) -> Self {
        let mut words = Self {
            rest: Reader::new(sql),
            may_quote: true,
        };
        while words.skip(";") {}
        words
    }

    pub fn skip(&mut self, word: &str) -> bool {
        self.rest.take_word(word)
    }

    /// Skips all of `phrase`, or nothing.
    pub fn skip_all(&mut self, phrase: &[&str]) -> bool {
        self.rest.take_all(phrase)
    }

    /// Keeps the remaining words out of error messages, since any of them may be a secret in the wrong place.
    pub fn stop_quoting(&mut self) {
        self.may_quote = false;
    }

    /// Takes a name, which keeps its case whether it is in quotes or not.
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

    /// Takes the next token, without its quotes, if it is of one of `kinds`. Otherwise the error says that `what` was expected.
    pub fn take(&mut self, kinds: &[Kind], what: &str) -> Result<Cow<'a, str>> {
        let token = self.rest.take_kind(kinds);
        (token.as_ref().map(Token::unquoted)).ok_or_else(|| self.expected(what))
    }

    pub fn expect_end(&mut self) -> Result<()> {
        while self.skip(";") {}
        match self.rest.upcoming() {
            None => Ok(()),
            Some(_) => Err(self.expected("the end of the statement")),
        }
    }

    pub fn expected(&self, what: &str) -> Error {
        let message = match self.rest.upcoming() {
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
