//! Reads a statement's tokens from left to right. A copy of a reader is a way to look ahead.

use super::{Kind, Token, Tokens, tokens};

#[derive(Clone)]
pub struct Reader<'a> {
    sql: &'a str,
    later: Tokens<'a>,
    upcoming: Option<Token<'a>>,
    position: usize,
}

impl<'a> Iterator for Reader<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let token = std::mem::replace(&mut self.upcoming, self.later.next())?;
        self.position = token.end();
        Some(token)
    }
}

impl<'a> Reader<'a> {
    pub fn new(sql: &'a str) -> Self {
        Self::over(tokens(sql))
    }

    pub fn over(mut later: Tokens<'a>) -> Self {
        Self {
            sql: later.sql(),
            upcoming: later.next(),
            later,
            position: 0,
        }
    }

    /// The whole text, with the part that has been read.
    pub fn sql(&self) -> &'a str {
        self.sql
    }

    pub fn upcoming(&self) -> Option<Token<'a>> {
        self.upcoming
    }

    pub fn is_empty(&self) -> bool {
        self.upcoming.is_none()
    }

    pub fn sees(&self, any_of: &[&str]) -> bool {
        self.upcoming.is_some_and(|token| token.is_any(any_of))
    }

    pub fn take_word(&mut self, word: &str) -> bool {
        self.sees(&[word]) && self.next().is_some()
    }

    /// Takes all of `phrase` or none of it.
    pub fn take_all(&mut self, phrase: impl IntoIterator<Item: AsRef<str>>) -> bool {
        let mut ahead = self.clone();
        let found = (phrase.into_iter()).all(|word| ahead.take_word(word.as_ref()));
        if found {
            *self = ahead;
        }
        found
    }

    pub fn take_kind(&mut self, kinds: &[Kind]) -> Option<Token<'a>> {
        self.upcoming.filter(|token| kinds.contains(&token.kind))?;
        self.next()
    }

    /// Where the last token taken ends.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Where the upcoming token starts, or the text ends.
    pub fn offset(&self) -> usize {
        self.upcoming.map_or(self.sql.len(), |token| token.start)
    }

    /// The text from `start` to the end of the last token taken.
    pub fn taken_since(&self, start: usize) -> &'a str {
        &self.sql[start..self.position]
    }

    /// The text from the upcoming token on.
    pub fn rest(&self) -> &'a str {
        &self.sql[self.offset()..]
    }
}
