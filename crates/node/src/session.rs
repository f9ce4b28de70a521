//! A client's session: the engine's, with the server's own commands in front of it.

use std::sync::Arc;

use dolerite_engine::Settings;

use crate::commands::Command;
use crate::{
    CancelKey, Column, Completion, Cursor, Description, Hangup, Node, Receipt, Result, Row, Scope,
    Statement, TransactionState, Values,
};

/// Dropping it rolls back. [`dolerite_engine::Session`] describes the methods that pass straight on.
pub struct Session {
    pub(crate) engine: dolerite_engine::Session,
    /// What to go back to when the transaction ends, after `SET LOCAL`.
    pub(crate) lasting_settings: Option<Settings>,
    /// After `engine`, so that the session is counted until it has rolled back.
    registration: Registration,
}

struct Registration {
    node: Arc<Node>,
    key: CancelKey,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.node.clients.remove(self.key);
    }
}

impl Session {
    pub(crate) fn new(node: Arc<Node>, engine: dolerite_engine::Session) -> Result<Self> {
        let key = node.clients.add(engine.control().clone())?;
        Ok(Self {
            engine,
            lasting_settings: None,
            registration: Registration { node, key },
        })
    }

    pub fn cancel_key(&self) -> CancelKey {
        self.registration.key
    }

    /// Stops a long statement whose client has gone.
    pub fn watch(&mut self, hangup: Hangup) {
        self.engine.control().watch_for(hangup.0);
    }

    pub fn database(&self) -> &str {
        self.engine.database().name()
    }

    pub async fn describe(&mut self, statement: &Statement) -> Result<Arc<Description>> {
        match Command::parse(statement)? {
            Some(command) => Ok(command.description()),
            None => self.engine.describe(statement).await,
        }
    }

    pub async fn execute(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor> {
        if self.lasting_settings.is_some() && self.state() == TransactionState::Idle {
            self.engine.settings = self.lasting_settings.take().expect("it was just seen");
        }
        match Command::parse(statement)? {
            Some(command) => {
                let description = command.description();
                let rows = Box::pin(command.run(self)).await?;
                self.engine.reply(description, rows)
            }
            None => self.engine.execute(statement, parameters, scope).await,
        }
    }

    pub fn peek(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>> {
        self.engine.peek(sql, parameters)
    }

    #[inline]
    pub fn columns(&self, cursor: &Cursor) -> &Arc<[Column]> {
        self.engine.columns(cursor)
    }

    #[inline]
    pub fn next_row(&mut self, cursor: &Cursor) -> Result<Option<Row<'_>>> {
        self.engine.next_row(cursor)
    }

    #[inline]
    pub fn finish(&mut self, cursor: Cursor) -> Completion {
        self.engine.finish(cursor)
    }

    #[inline]
    pub fn commit_batch(&mut self) -> Result<()> {
        self.engine.commit_batch()
    }

    pub fn rollback(&mut self) {
        self.engine.rollback();
    }

    #[inline]
    pub fn state(&self) -> TransactionState {
        self.engine.state()
    }

    pub fn has_savepoints(&self) -> bool {
        self.engine.has_savepoints()
    }

    /// Replies to the transaction that has just ended, and all that follow them, must stay in the server
    /// until this is durable. Go on with requests already received first, so that they share one sync.
    #[inline]
    pub fn take_receipt(&mut self) -> Option<Receipt> {
        self.engine.take_receipt()
    }

    /// Every wait on the client's socket goes through here.
    pub async fn wait_for_client<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        self.engine.wait_for_client(future).await
    }

    pub fn reset(&mut self) {
        self.lasting_settings = None;
        self.engine.reset();
    }
}
