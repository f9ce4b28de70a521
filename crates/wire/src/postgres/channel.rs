//! A client's messages and the replies to them, on top of the connection layer.
//!
//! If a commit is lost, its replies, up to the next ReadyForQuery, become one error: what the client would
//! have seen if the statement had failed on the spot.

use std::ops::Range;

use dolerite_node::{Advice, Error, Session, TransactionState, yield_now};

use super::error::{PgError, Result, code};
use super::input::{Frame, Input};
use super::reply;
use super::startup::Startup;
use crate::connection::{AfterLoss, Connection, Guarded, Protocol};

pub struct Postgres {
    pub startup: Startup,
    /// The ids of prepared statements whose ParseComplete was replaced by an error.
    withdrawn_statements: Vec<Range<u64>>,
}

impl Postgres {
    pub fn new(startup: Startup) -> Self {
        Self {
            startup,
            withdrawn_statements: Vec::new(),
        }
    }
}

/// What follows the replies of one transaction.
pub enum FollowedBy {
    /// The ReadyForQuery. The range has the ids of the statements that those replies announce as prepared.
    Ready(Range<u64>),
    /// Another statement of the same request.
    Statement,
}

impl Protocol for Postgres {
    type Session = Session;
    type Reply = FollowedBy;

    fn encode_loss(
        &mut self,
        followed_by: FollowedBy,
        loss: Error,
        output: &mut Vec<u8>,
    ) -> AfterLoss {
        if let FollowedBy::Ready(statements) = followed_by {
            self.withdrawn_statements.push(statements);
            reply::error(output, &loss.into());
            return AfterLoss::Continue;
        }
        // An error says that nothing after it ran. Here something did, so the connection has to end.
        let message = format!("{loss}; later statements of the same request had already run");
        let error = PgError::new(code::OUTCOME_UNKNOWN, message).hint(Advice::OutcomeUnknown);
        reply::error(output, &error.fatal());
        AfterLoss::Close
    }
}

pub struct Channel<'a> {
    connection: &'a mut Connection<Postgres>,
    pub input: Input,
    /// Whether the client may be waiting for the replies so far.
    is_flush_due: bool,
    /// Whether a statement has run since the last ReadyForQuery or flush.
    has_run_statement: bool,
    /// The ids that have been given to prepared statements during the reply in progress.
    new_statements: Range<u64>,
}

impl<'a> Channel<'a> {
    pub fn new(connection: &'a mut Connection<Postgres>, input: Input) -> Self {
        Self {
            connection,
            input,
            is_flush_due: false,
            has_run_statement: false,
            new_statements: 0..0,
        }
    }

    #[inline]
    pub fn output(&mut self) -> &mut Vec<u8> {
        self.connection.output()
    }

    #[inline]
    pub fn session(&mut self) -> &mut Guarded {
        self.connection.session()
    }

    #[inline]
    pub fn session_and_input(&mut self) -> (&mut Guarded, &Input) {
        (self.connection.session(), &self.input)
    }

    #[inline]
    pub fn session_and_output(&mut self) -> (&mut Guarded, &mut Vec<u8>) {
        self.connection.session_and_output()
    }

    pub async fn receive(&mut self) -> Result<Frame> {
        let frame = self.peek().await?;
        self.input.take(frame);
        Ok(frame)
    }

    /// The next message. Only when none is left are the replies sent and the socket read.
    pub async fn peek(&mut self) -> Result<Frame> {
        loop {
            if let Some(frame) = self.input.peek()? {
                return Ok(frame);
            }
            if self.is_flush_due {
                self.flush().await?;
            }
            self.connection.receive(self.input.buffer(), 0).await?;
        }
    }

    /// Has the replies so far sent before the next wait for the client.
    pub fn request_flush(&mut self) {
        self.is_flush_due = true;
    }

    pub async fn flush(&mut self) -> Result<()> {
        let flushed = self.connection.flush().await;
        let statements = self.end_statement_ids();
        if flushed.is_err() {
            let protocol = self.connection.protocol();
            protocol.withdrawn_statements.push(statements);
        }
        self.has_run_statement = false;
        self.is_flush_due = false;
        Ok(flushed?)
    }

    #[inline]
    pub fn is_output_full(&self) -> bool {
        self.connection.is_output_full()
    }

    /// Sends a piece of a long reply, and then lets the event loop's other clients run.
    pub async fn flush_and_yield(&mut self) -> Result<()> {
        self.flush().await?;
        yield_now().await;
        Ok(())
    }

    /// Marks where a statement's replies start. Those of an implicit transaction stand or fall together.
    pub fn begin_statement(&mut self) {
        let has_run_statement = std::mem::replace(&mut self.has_run_statement, true);
        let is_held = self.connection.is_reply_held();
        let starts_transaction = self.session().state() != TransactionState::Implicit;
        if is_held && has_run_statement || !is_held && starts_transaction {
            self.end_statement_ids();
            self.connection.end_reply(FollowedBy::Statement);
        }
    }

    /// Ends a request with ReadyForQuery.
    pub fn ready(&mut self, status: u8) {
        let statements = self.end_statement_ids();
        self.connection.end_reply(FollowedBy::Ready(statements));
        reply::ready(self.output(), status);
        self.connection.begin_reply();
        self.has_run_statement = false;
        self.is_flush_due = true;
    }

    /// The id for a statement whose ParseComplete is about to be encoded.
    pub fn new_statement_id(&mut self) -> u64 {
        self.new_statements.end += 1;
        self.new_statements.end - 1
    }

    fn end_statement_ids(&mut self) -> Range<u64> {
        let next = self.new_statements.end;
        std::mem::replace(&mut self.new_statements, next..next)
    }

    /// The ids of statements that the client takes to have been skipped, so that they must be closed.
    pub fn pop_withdrawn_statements(&mut self) -> Option<Range<u64>> {
        self.connection.protocol().withdrawn_statements.pop()
    }

    /// Encodes `error` as the last message. The loss of the reply in progress takes precedence over it.
    pub async fn end_with(&mut self, error: PgError) {
        let loss = self.connection.wait_until_durable().await.err();
        let error = loss.map_or(error, PgError::from);
        if !error.is_disconnect() {
            reply::error(self.output(), &error.fatal());
        }
    }
}
