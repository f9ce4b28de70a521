//! A read-only transaction on a past state of the session's database. It has a connection of its own, which
//! ends with it.

use std::sync::Arc;

use dolerite_store::history::Past;

use super::{Session, TransactionState};
use crate::Result;
use crate::connection::Connection;
use crate::database::WaitingWriters;
use crate::statement::Begin;

pub(super) struct Visit {
    pub past: Arc<Past>,
    /// The connection that has the session's temporary objects.
    set_aside: Option<Box<Connection>>,
}

impl Session {
    /// The session must be in no transaction, or in one that passes [`Session::check_may_begin`].
    pub async fn begin_in_past(&mut self, past: Arc<Past>) -> Result<()> {
        assert_ne!(self.state(), TransactionState::Batch);
        self.check_may_begin()?;
        self.end_transaction()?;
        let mut connection = Connection::open(
            past.database(),
            self.database.limits,
            WaitingWriters::default(),
        )?;
        connection.handle.set_counters(self.counters);
        connection.handle.context_mut().watch.control = Some(self.control.clone());
        // That keeps it out of the pool.
        connection.is_personal = true;
        // In another timeline, the same cookie may have stood for another schema.
        connection.note_schema_change();
        self.begin(Begin {
            is_read_only: true,
            ..Begin::default()
        })
        .await?;
        let set_aside = self.connection.replace(connection);
        self.visit = Some(Box::new(Visit { past, set_aside }));
        Ok(())
    }

    #[inline]
    pub(super) fn leave_past(&mut self) {
        if let Some(visit) = self.visit.take() {
            self.connection = visit.set_aside;
            if let Some(connection) = &mut self.connection {
                connection.handle.set_counters(self.counters);
            }
        }
    }
}
