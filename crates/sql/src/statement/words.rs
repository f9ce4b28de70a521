//! Reads a command word by word, and says what it expected where the command goes wrong.

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};

use crate::{Code, Error, Kind, Reader, Result, Token, Tokens, excerpt, postgres_tokens};

#[derive(Clone)]
pub struct Words<'a> {
    reader: Reader<'a>,
    /// Whether an error may repeat the word at fault.
    may_quote: bool,
}

impl<'a> Deref for Words<'a> {
    type Target = Reader<'a>;

    fn deref(&self) -> &Reader<'a> {
        &self.reader
    }
}

impl DerefMut for Words<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.reader
    }
}

impl<'a> Words<'a> {
    /// Reads by PostgreSQL's rules for strings and comments.
    pub fn new(sql: &'a str) -> Self {
        Self::over(postgres_tokens(sql))
    }

    pub(super) fn over(tokens: Tokens<'a>) -> Self {
        let mut reader = Reader::over(tokens);
        while reader.take_word(";") {}
        let may_quote = true;
        Self { reader, may_quote }
    }

    /// Takes the words of `phrase` if they all come next.
    pub fn eat(&mut self, phrase: &str) -> bool {
        self.take_all(phrase.split(' '))
    }

    pub fn eat_any(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.eat(phrase))
    }

    /// Takes the first of the phrases that comes next, and gives what it stands for.
    pub fn choose<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        let found = choices.iter().find(|(phrase, _)| self.eat(phrase));
        found.map(|(_, meaning)| *meaning)
    }

    pub fn expect(&mut self, phrase: &str) -> Result<()> {
        let found = self.eat(phrase).then_some(());
        found.ok_or_else(|| self.expected(phrase))
    }

    /// Whether nothing but semicolons is left.
    pub fn is_at_end(&self) -> bool {
        self.reader.clone().all(|token| token.is(";"))
    }

    pub fn end(&self) -> Result<()> {
        let ended = self.is_at_end().then_some(());
        ended.ok_or_else(|| self.expected("the end of the statement"))
    }

    /// Takes the next token, without its quotes, if it is of one of `kinds`. Otherwise the error says that `what` was expected.
    pub fn take(&mut self, kinds: &[Kind], what: &str) -> Result<Cow<'a, str>> {
        let token = self.take_kind(kinds);
        (token.as_ref().map(Token::unquoted)).ok_or_else(|| self.expected(what))
    }

    /// Takes a name by PostgreSQL's rule: in lower case, unless it was quoted.
    pub fn name(&mut self) -> Result<String> {
        match self.take_kind(&[Kind::Word]) {
            Some(word) => Ok(word.text.to_ascii_lowercase()),
            None => Ok(self.take(&[Kind::QuotedName], "a name")?.into_owned()),
        }
    }

    /// Takes a name that keeps its case, whether it is in quotes or not.
    pub(super) fn exact_name(&mut self, what: &str) -> Result<String> {
        let kinds = [Kind::Word, Kind::QuotedName, Kind::String];
        self.take(&kinds, what).map(Cow::into_owned)
    }

    /// Takes a whole number that is not negative, which may be in single quotes.
    pub(super) fn number(&mut self, what: &str) -> Result<u64> {
        let digits = self.take(&[Kind::Number, Kind::String], what)?;
        let refuse = |_| Error::new(Code::Syntax, format!("{digits:.64} is not {what}"));
        digits.parse().map_err(refuse)
    }

    /// Keeps the remaining words out of error messages, since any of them may be a secret in the wrong place.
    pub(super) fn stop_quoting(&mut self) {
        self.may_quote = false;
    }

    pub fn expected(&self, what: &str) -> Error {
        let place = match self.upcoming() {
            Some(_) if !self.may_quote => String::new(),
            Some(token) => format!(" at or near {}", excerpt(token.text.as_bytes())),
            None => " at end of input".to_owned(),
        };
        let message = format!("syntax error{place}; expected {what}");
        Error::new(Code::Syntax, message).at(self.offset())
    }
}
