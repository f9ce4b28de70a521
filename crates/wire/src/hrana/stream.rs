//! A stream: one session, and what Hrana keeps with it from request to request.

use dolerite_node::{
    Cursor, Error, ErrorKind, Limits, Scope, Session, Statement, TransactionState, Values, Verb,
    sql,
};
use hashbrown::HashMap;

use super::arguments;
use super::request::{Stmt, Text, malformed};
use crate::http::Failure;

pub(super) struct Stream {
    pub session: Session,
    stored: HashMap<i32, Statement>,
    stored_size: usize,
    /// Why the server rolled back a transaction that the client has not ended yet. Until it does, its
    /// statements fail, since each would otherwise be committed on its own.
    lost_transaction: Option<Error>,
}

impl Stream {
    pub fn new(mut session: Session) -> Self {
        session.tell_row_ids();
        Self {
            session,
            stored: HashMap::new(),
            stored_size: 0,
            lost_transaction: None,
        }
    }

    pub fn stored_size(&self) -> usize {
        self.stored_size
    }

    pub fn is_autocommit(&self) -> bool {
        self.session.state() == TransactionState::Idle && self.lost_transaction.is_none()
    }

    pub fn store(&mut self, id: i32, sql: &str, limits: &Limits) -> Result<(), Failure> {
        if self.stored.contains_key(&id) {
            return Err(malformed(format!(
                "SQL is already stored under the id {id}"
            )));
        }
        let (count, size) = (limits.max_prepared, limits.max_prepared_size);
        if self.stored.len() >= count || self.stored_size + sql.len() > size {
            let message = format!(
                "a stream may store {count} texts (--max-prepared) of {size} bytes in all \
                 (--max-prepared-size)"
            );
            return Err(Error::new(ErrorKind::TooBig, message).into());
        }
        self.stored_size += sql.len();
        self.stored.insert(id, Statement::new(sql));
        Ok(())
    }

    pub fn forget(&mut self, id: i32) {
        self.stored_size -= self.stored.remove(&id).map_or(0, |one| one.sql().len());
    }

    pub fn text(&self, sql: &Option<Text<'_>>, id: Option<i32>) -> Result<Statement, Failure> {
        match (sql, id) {
            (Some(Text(sql)), None) => Ok(Statement::new(sql)),
            (None, Some(id)) => (self.stored.get(&id).cloned())
                .ok_or_else(|| malformed(format!("no SQL is stored under the id {id}"))),
            _ => Err(malformed("give exactly one of `sql` and `sql_id`")),
        }
    }

    /// The statement that `stmt` asks for. Its parameters go into `values`.
    pub async fn prepare(
        &mut self,
        stmt: &Stmt<'_>,
        values: &mut Values,
    ) -> Result<Statement, Failure> {
        let statement = self.text(&stmt.sql, stmt.sql_id)?;
        if statement.verb() == Verb::Other && sql::split(statement.sql()).next().is_none() {
            return Err(Failure::new(
                "SQL_NO_STATEMENT",
                "the SQL holds no statement",
            ));
        }
        let positional = stmt.args.as_deref().unwrap_or_default();
        values.clear();
        match stmt.named_args.as_deref().unwrap_or_default() {
            [] => arguments::by_position(positional, values)?,
            named => {
                let description = self.session.describe(&statement).await?;
                arguments::by_name(&description.parameters, positional, named, values)?;
            }
        }
        Ok(statement)
    }

    /// `None` for the ROLLBACK of a transaction that is already gone.
    pub async fn execute(
        &mut self,
        statement: &Statement,
        values: &Values,
    ) -> Result<Option<Cursor>, Error> {
        let verb = statement.verb();
        if let Some(error) = self.lost_transaction.clone() {
            if matches!(verb, Verb::Commit | Verb::Rollback) {
                self.lost_transaction = None;
            }
            return (verb == Verb::Rollback).then_some(None).ok_or(error);
        }
        let was_in_transaction = !self.is_autocommit();
        let started = self.session.execute(statement, values, Scope::Alone).await;
        started.map(Some).inspect_err(|error| {
            self.note_failure(error, was_in_transaction && verb != Verb::Commit);
        })
    }

    pub fn note_failure(&mut self, error: &Error, was_in_transaction: bool) {
        use ErrorKind::*;
        // A constraint rolls back only where the SQL asks for it, and then SQLite's rules apply.
        let was_asked_for = matches!(
            error.kind(),
            UniqueViolation | NotNullViolation | CheckViolation | ConstraintViolation
        );
        if was_in_transaction && self.is_autocommit() && !was_asked_for {
            let message = format!("the transaction is over, so send ROLLBACK: {error}");
            self.lost_transaction = Some(Error::new(error.kind(), message));
        }
    }
}
