//! The rest of a long query's result, which stays with the shadow until the client has read up to it.

use dolerite_engine::Spool;

use super::Patience;
use super::dispatch::mismatch;
use super::messages::{Message, Product, Work};
use crate::{Cursor, Error, ErrorKind, Result, Session};

pub(super) fn closed() -> Error {
    let message = "the result is closed, because its transaction has ended";
    Error::new(ErrorKind::NoTransaction, message)
}

impl Session {
    pub(super) fn keep_tail(&mut self, cursor: &Cursor, tail: u64) {
        self.shadow().tails.insert(tail);
        self.route().tails.insert(cursor.number(), tail);
    }

    #[inline]
    pub(crate) fn has_tails(&self) -> bool {
        (self.route.as_ref()).is_some_and(|route| !route.tails.is_empty())
    }

    /// Makes sure that the cursor has its next row. It may block, as a slow step of SQLite's does.
    pub(crate) fn follow_tail(&mut self, cursor: &Cursor) {
        if self.engine.is_exhausted(cursor)
            && let Some(&tail) = self.route().tails.get(&cursor.number())
        {
            let fetched = futures_lite::future::block_on(self.fetch(tail));
            if !matches!(fetched, Ok((_, false))) {
                self.drop_tail(cursor);
            }
            self.engine.refill(cursor, fetched.map(|(rows, _)| rows));
        }
    }

    /// The next rows, and whether they are the last.
    async fn fetch(&mut self, tail: u64) -> Result<(Option<Box<Spool>>, bool)> {
        if !(self.route().shadow.as_ref()).is_some_and(|shadow| shadow.tails.contains(&tail)) {
            return Err(closed());
        }
        let patience = Patience::for_statement(&self.engine.settings);
        let returned = self.forward(&Work::Fetch { tail }, true, patience).await?;
        match returned.map(|it| (it.product, it.rows)) {
            Some((Product::Fetched { is_last }, rows)) => Ok((rows, is_last)),
            _ => Err(mismatch()),
        }
    }

    pub(crate) fn drop_tail(&mut self, cursor: &Cursor) {
        let route = self.route();
        if let (Some(tail), Some(shadow)) =
            (route.tails.remove(&cursor.number()), &mut route.shadow)
            && shadow.tails.remove(&tail)
        {
            shadow.send(Message::DropTail(tail));
        }
    }
}
