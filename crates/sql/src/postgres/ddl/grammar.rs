//! The parts that rewritten statements are made of. `None` means that the statement is left to SQLite.

use crate::{Kind, Reader, Token};

pub trait Grammar<'a>: Sized {
    fn expect(&mut self, phrase: &[&str]) -> Option<()>;
    fn name(&mut self) -> Option<Token<'a>>;
    /// A name with or without its schema, as it was written.
    fn qualified_name(&mut self) -> Option<&'a str>;
    /// One or more items with commas between them.
    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>>;
    fn end(&mut self) -> Option<()>;
}

impl<'a> Grammar<'a> for Reader<'a> {
    fn expect(&mut self, phrase: &[&str]) -> Option<()> {
        self.take_all(phrase).then_some(())
    }

    fn name(&mut self) -> Option<Token<'a>> {
        self.take_kind(&[Kind::Word, Kind::QuotedName])
    }

    fn qualified_name(&mut self) -> Option<&'a str> {
        let start = self.name()?.start;
        if self.take_word(".") {
            self.name()?;
        }
        Some(self.taken_since(start))
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.take_word(",") {
            items.push(item(self)?);
        }
        Some(items)
    }

    fn end(&mut self) -> Option<()> {
        self.all(|token| token.is(";")).then_some(())
    }
}
