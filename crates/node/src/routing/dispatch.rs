//! Where each of a session's calls runs, on a node that is in a cluster.

use std::sync::Arc;

use dolerite_engine::SessionState;

use super::home::OBJECTS_LEFT_BEHIND;
use super::messages::{Product, Work};
use super::{Answer, Call, Patience, Route, not_leader};
use crate::accounts::Access;
use crate::commands::{Command, Reach, ends_batch};
use crate::old_routing::*;
use crate::{
    Cursor, Error, ErrorKind, Result, Scope, Session, Statement, TransactionState, Values, Verb,
};

impl Session {
    pub(super) fn route(&mut self) -> &mut Route {
        self.route.as_mut().expect("only a cluster routes")
    }

    pub(crate) fn is_shadow(&self) -> bool {
        self.route.as_ref().is_some_and(|route| route.is_shadow)
    }

    #[inline]
    pub(super) fn check_route(&self) -> Result<()> {
        let fatal = self.route.as_ref().and_then(|route| route.fatal.clone());
        fatal.map_or_else(|| self.node().check_not_halted(), Err)
    }

    pub(crate) async fn execute_in_cluster(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor> {
        self.check_route()?;
        let command = Command::parse(statement)?;
        let reach = command.map(|command| command.reach());
        let state = self.state();
        if reach == Some(Reach::Leader) && !self.is_shadow() {
            return Box::pin(self.delegate(statement, parameters)).await;
        } else if state == TransactionState::Batch && ends_batch(statement) {
            // One request commits once at most.
            Box::pin(settle_batch(self)).await?;
        } else if statement.verb() == Verb::Rollback
            && self.is_away()
            && state != TransactionState::Idle
        {
            // It succeeds even if the leader is gone.
            self.rollback();
            return Ok(self.engine.relay(Arc::new([]), None, 0));
        }
        self.execute_somewhere(statement, parameters, scope, reach)
            .await
    }

    /// Has a session of its own take a command to the leader of shard 0.
    async fn delegate(&mut self, statement: &Statement, parameters: &Values) -> Result<Cursor> {
        leave_transaction(self).await?;
        self.find_home()?;
        self.engine.pass_read_barrier().await?;
        let (node, database) = (self.node().clone(), self.engine.database());
        let stand_in = node
            .engine
            .shard()
            .stand_in(database.database_id(), database.name());
        // Any other error waits for the leader, which may know better.
        self.prepare(false).await?;
        self.check_rights().or_else(|error| {
            (error.kind() != ErrorKind::UnknownDatabase)
                .then_some(())
                .ok_or(error)
        })?;
        let engine = self.engine.delegate(&node.shards.stand_ins, &stand_in);
        let mut delegate = Self::unlisted(node, self.identity.clone(), engine);
        let route = delegate.route();
        (route.is_delegate, route.home) = (true, (0, stand_in.id()));
        let cursor = delegate
            .execute_somewhere(statement, parameters, Scope::Alone, Some(Reach::Leader))
            .await;
        let is_taken_up_again =
            Command::parse(statement)?.is_some_and(|one| one.is_resumed_by_next_leader());
        let cursor = cursor.map_err(|error| match error.kind() {
            ErrorKind::NotLeader | ErrorKind::StatementTimeout | ErrorKind::Cancelled
                if is_taken_up_again =>
            {
                Error::new(ErrorKind::OutcomeUnknown, error.message())
            }
            _ => error,
        })?;
        self.identity = delegate.identity.clone();
        let mut rows = self.engine.spool();
        while let Some(row) = delegate.engine.next_row(&cursor)? {
            rows.push(row)?;
        }
        Ok(self
            .engine
            .relay(delegate.engine.columns(&cursor).clone(), Some(rows), 0))
    }

    #[inline]
    async fn execute_somewhere(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
        reach: Option<Reach>,
    ) -> Result<Cursor> {
        let stays = matches!(reach, Some(Reach::Session | Reach::Server));
        let mut errand = None;
        loop {
            if statement.verb() != Verb::Rollback {
                self.find_home()?;
            }
            if (stays || !self.is_away())
                && let Some(cursor) = self.try_here(statement, parameters, scope, reach).await?
            {
                return Ok(cursor);
            }
            let (work, patience) = errand.get_or_insert_with(|| {
                let (statement, parameters) = (statement.clone(), parameters.clone());
                let work = Work::Execute {
                    statement,
                    parameters,
                    scope,
                };
                (work, Patience::for_statement(&self.engine.settings))
            });
            // The entry that installs a whole file has no room for a request's id.
            let is_logged = reach != Some(Reach::Leader) && statement.verb() != Verb::Vacuum;
            if let Some(returned) = Box::pin(self.forward(work, is_logged, *patience)).await? {
                let Product::Executed {
                    columns,
                    changes,
                    tail,
                } = returned.product
                else {
                    return Err(mismatch());
                };
                if !is_logged {
                    Box::pin(self.pass_barrier_briefly()).await;
                }
                let cursor = self.engine.relay(columns, returned.rows, changes);
                tail.inspect(|&tail| self.keep_tail(&cursor, tail));
                return Ok(cursor);
            }
        }
    }

    /// `None` if the statement has to move.
    #[inline]
    async fn try_here(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
        reach: Option<Reach>,
    ) -> Result<Option<Cursor>> {
        let reads = match reach {
            None => self.engine.would_read(statement, scope),
            Some(Reach::Session | Reach::Server | Reach::Leader) => false,
            Some(Reach::Snapshot) => !self.engine.is_pinned(),
        };
        let prepared = self.prepare(reads).await;
        let before = self.bookmark();
        if self.unless_left(prepared)?.is_none() {
            return self.step_back(not_leader(), before).map(|()| None);
        }
        if reach == Some(Reach::Server) {
            Box::pin(self.before_listing()).await?;
        }
        if reach == Some(Reach::Leader) {
            if !self.node().leads() {
                return self.step_back(not_leader(), before).map(|()| None);
            }
            // No commit checks what such a command finds, and may refuse for.
            Box::pin(self.pass_barrier_of_first()).await?;
        }
        match self.execute_here(statement, parameters, scope).await {
            Err(error) if error.kind() == ErrorKind::NotLeader => {
                self.step_back(error, before).map(|()| None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// Runs `call` on the leader, at most once.
    pub(crate) async fn on_leader(&mut self, call: Call) -> Result<Answer> {
        if self.route.is_none() {
            return call.run(self).await;
        }
        self.check_route()?;
        let patience = Patience::for_statement(&self.engine.settings);
        let work = Work::Call(call);
        loop {
            self.find_home()?;
            if let (Work::Call(call), false) = (&work, self.is_away()) {
                self.prepare(false).await?;
                let before = self.bookmark();
                match call.run(self).await {
                    Err(error) if error.kind() == ErrorKind::NotLeader => {
                        self.step_back(error, before)?
                    }
                    outcome => return outcome,
                }
            }
            match Box::pin(self.forward(&work, true, patience))
                .await?
                .map(|it| it.product)
            {
                Some(Product::Answered(answer)) => return Ok(answer),
                Some(_) => return Err(mismatch()),
                None => {}
            }
        }
    }

    /// Brings what this node knows up to date, as far as the work to come needs.
    #[inline]
    pub(super) async fn prepare(&mut self, reads: bool) -> Result<()> {
        if reads {
            self.before_read().await?;
        } else if !matches!(self.rights, Ok(Access::Write)) && self.is_stale() {
            // A right that this node has yet to hear of must not be denied.
            Box::pin(self.pass_barrier_briefly()).await;
        } else if self.engine.shard().leader_term().is_some() {
            self.node().follow_accounts()?;
        }
        if self.state() != TransactionState::Idle && self.engine.database().is_dropped() {
            self.look_up_rights();
        }
        Ok(())
    }

    /// What an idle session goes back to if its work has to move.
    #[inline]
    fn bookmark(&self) -> Option<SessionState> {
        (self.state() == TransactionState::Idle).then(|| self.engine.session_state())
    }

    /// Succeeds if the work that this node has refused can go to another (invariant 1).
    fn step_back(&mut self, refusal: Error, before: Option<SessionState>) -> Result<()> {
        if self.route().is_shadow {
            return Err(refusal);
        }
        match before {
            Some(session_state) => {
                self.engine.rollback();
                // It stands for what the attempt saw, of which the client hears nothing.
                self.engine.take_receipt();
                self.engine.unpack(&session_state);
            }
            None if self.engine.can_hand_off() => {}
            None => return Err(refusal),
        }
        if self.has_left() && self.engine.has_own_objects() {
            return Err(self.end_for_good(OBJECTS_LEFT_BEHIND));
        } else if self.engine.has_own_objects() {
            return Err(self.end_for_good(
                "this session cannot write: its temporary objects are on this node, which is not the \
                 leader; connect again, and make them with read_consistency = linearizable",
            ));
        }
        Ok(())
    }

    pub(super) fn end_for_good(&mut self, reason: &str) -> Error {
        self.engine.rollback();
        (self
            .route()
            .fatal
            .insert(Error::new(ErrorKind::SessionLost, reason)))
        .clone()
    }
}

pub(crate) fn mismatch() -> Error {
    let message = "the leader's reply does not fit the request";
    Error::new(ErrorKind::Internal, message)
}
