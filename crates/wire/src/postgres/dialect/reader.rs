//! Reads a statement's tokens from left to right. A copy of a reader is a way to look ahead.

use dolerite_node::sql::{Kind, Token, Tokens, tokens};

#[derive(Clone)]
pub struct Reader<'a> {
    sql: &'a str,
    rest: Tokens<'a>,
    upcoming: Option<Token<'a>>,
    /// Where the last token taken ends.
    pub position: usize,
}

impl<'a> Iterator for Reader<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let token = std::mem::replace(&mut self.upcoming, self.rest.next())?;
        self.position = token.end();
        Some(token)
    }
}

impl<'a> Reader<'a> {
    pub fn new(sql: &'a str) -> Self {
        let mut rest = tokens(sql);
        Reader {
            sql,
            upcoming: rest.next(),
            rest,
            position: 0,
        }
    }

    pub fn upcoming(&self) -> Option<Token<'a>> {
        self.upcoming
    }

    pub fn sees(&self, any_of: &[&str]) -> bool {
        self.upcoming.is_some_and(|token| is_any(&token, any_of))
    }

    /// Takes all of `phrase` or none of it.
    pub fn take_all(&mut self, phrase: &[&str]) -> bool {
        if !self.sees(&phrase[..1]) {
            return false;
        }
        let mut ahead = self.clone();
        let found = phrase
            .iter()
            .all(|word| ahead.next().is_some_and(|token| token.is(word)));
        if found {
            *self = ahead;
        }
        found
    }

    pub fn expect(&mut self, phrase: &[&str]) -> Option<()> {
        self.take_all(phrase).then_some(())
    }

    pub fn take_kind(&mut self, kinds: &[Kind]) -> Option<Token<'a>> {
        self.upcoming.filter(|token| kinds.contains(&token.kind))?;
        self.next()
    }

    pub fn name(&mut self) -> Option<Token<'a>> {
        self.take_kind(&[Kind::Word, Kind::QuotedName])
    }

    /// A name with or without its schema, as it was written.
    pub fn qualified_name(&mut self) -> Option<&'a str> {
        let start = self.name()?.start;
        if self.take_all(&["."]) {
            self.name()?;
        }
        Some(&self.sql[start..self.position])
    }

    /// One or more items with commas between them.
    pub fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.take_all(&[","]) {
            items.push(item(self)?);
        }
        Some(items)
    }

    pub fn end(&mut self) -> Option<()> {
        self.all(|token| token.is(";")).then_some(())
    }
}

pub fn is_any(token: &Token<'_>, words: &[&str]) -> bool {
    words.iter().any(|word| token.is(word))
}
