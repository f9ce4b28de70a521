//! One client's conversation: the loop that reads and answers, and where its transaction stands.
//!
//! Everything up to a ReadyForQuery is one implicit transaction, unless BEGIN opens a block. After
//! an error SQLite carries on, but PostgreSQL's clients expect the block to refuse all work until
//! it is rolled back, so that state is kept here.

use std::time::Duration;

use dolerite_node::{Limits, MemoryReservation, Session, TransactionState, timeout, yield_now};
use tokio::io::AsyncReadExt;

use super::error::{PgError, Result, Severity, code};
use super::input::{Frame, Input, tag, unexpected_message};
use super::output::Output;
use super::plan::{Plan, Planner};
use super::registry::Registry;
use super::reply;
use super::settings::Settings;
use super::startup::{Login, send};
use crate::tls::Stream;

/// How long a client that is being dropped has to take its last message.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

/// The transaction block, with the byte that stands for it in ReadyForQuery.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Block {
    None = b'I',
    Open = b'T',
    Failed = b'E',
}

pub struct Connection {
    stream: Stream,
    pub input: Input,
    pub output: Output,
    pub session: Session,
    pub settings: Settings,
    pub planner: Planner,
    pub registry: Registry,
    pub block: Block,
    pub max_message: usize,
    /// After an error in the extended protocol, messages are dropped until the next Sync.
    skipping: bool,
    input_claim: MemoryReservation,
    /// For what requests leave behind: replies, and the statement and portal that have no name.
    output_claim: MemoryReservation,
}

impl Connection {
    pub async fn serve(limits: &Limits, stream: Stream, login: Login) {
        let mut connection = Self {
            stream,
            input: Input::new(limits.max_message),
            output: Output::default(),
            session: login.session,
            settings: Settings::new(login.user),
            planner: Planner::default(),
            registry: Registry::new(limits),
            block: Block::None,
            max_message: limits.max_message,
            skipping: false,
            input_claim: limits.engine.claim(),
            output_claim: limits.engine.claim(),
        };
        connection.output.bytes = login.replies;
        let last_error = match Box::pin(connection.greet(login.settings)).await {
            Ok(()) => connection.converse().await,
            Err(error) => error.fatal(),
        };
        Box::pin(connection.close(last_error)).await;
    }

    async fn greet(&mut self, settings: Vec<(String, String)>) -> Result<()> {
        self.apply_startup_settings(settings).await?;
        self.settings.announce_all(&mut self.output.bytes);
        let key = self.session.cancel_key();
        reply::message(
            &mut self.output.bytes,
            reply::tag::BACKEND_KEY_DATA,
            |out| {
                out.extend(key.id.to_be_bytes());
                out.extend(key.secret.to_be_bytes());
            },
        );
        self.ready();
        Ok(())
    }

    /// Answers messages until one ends the connection.
    async fn converse(&mut self) -> PgError {
        loop {
            if let Err(error) = self.answer_next().await {
                if let Err(fatal) = self.report(error).await {
                    return fatal;
                }
                self.skipping = true;
            }
        }
    }

    async fn answer_next(&mut self) -> Result<()> {
        if self.output.is_full() {
            self.flush_and_yield().await?;
        }
        let frame = self.receive().await?;
        match frame.tag {
            tag::SYNC => {
                self.skipping = false;
                self.end_request(Ok(())).await?;
            }
            tag::TERMINATE => {
                self.flush().await.ok();
                return Err(PgError::disconnected());
            }
            _ if self.skipping => {}
            tag::BIND => self.bind(frame)?,
            tag::DESCRIBE => self.describe(frame).await?,
            tag::EXECUTE => self.execute(frame, false).await?,
            tag::PARSE => self.parse(frame).await?,
            tag::CLOSE => self.close_object(frame)?,
            tag::FLUSH => self.output.due = true,
            tag::QUERY => {
                let result = self.query(frame).await;
                self.end_request(result).await?;
            }
            tag::FUNCTION_CALL => {
                let error = PgError::unsupported("fast-path function calls are not supported");
                self.end_request(Err(error)).await?;
            }
            // The rest of a COPY that has already failed.
            tag::COPY_DATA | tag::COPY_DONE | tag::COPY_FAIL => {}
            other => return Err(unexpected_message(other)),
        }
        Ok(())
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
            if self.output.due {
                self.flush().await?;
            }
            if self.input.is_full() {
                yield_now().await;
            }
            self.note_memory();
            let covered = self.input_claim.cover(self.input.next_size());
            covered.map_err(|error| PgError::from(error).fatal())?;
            let read = self.stream.read(self.input.room());
            let waited = self.session.wait_for_client(read).await;
            self.session.forget_cancel();
            match waited.map_err(|stopping| PgError::from(stopping).fatal())?? {
                0 => return Err(PgError::disconnected()),
                count => self.input.received(count),
            }
        }
    }

    #[inline]
    fn note_memory(&mut self) {
        let size = self.output.bytes.len() + self.registry.unnamed_size();
        self.output_claim.note(size);
        self.registry.settle_claim();
    }

    async fn flush(&mut self) -> Result<()> {
        self.note_memory();
        if self.output.is_held() {
            let settled = self
                .session
                .wait_uninterruptibly(self.output.settle())
                .await;
            (settled.losses.iter()).for_each(|loss| self.session.note_lost_commit(loss));
            for replies in settled.withdrawn {
                // The client will take it that their Parse was skipped.
                self.registry.close_statements(replies);
            }
            settled.error.map_or(Ok(()), Err)?;
        }
        let write = send(&mut self.stream, &self.output.bytes);
        let waited = self.session.wait_for_client(write).await;
        // Part of a message may have been written, after which no other would make sense.
        waited.map_err(|_stopping| PgError::disconnected())??;
        self.output.sent();
        Ok(())
    }

    /// Sends a piece of a long reply, then lets the other clients of this core have a turn.
    pub async fn flush_and_yield(&mut self) -> Result<()> {
        self.flush().await?;
        yield_now().await;
        Ok(())
    }

    /// Ends a simple query, or answers a Sync. Fails only if the connection must end.
    async fn end_request(&mut self, mut result: Result<()>) -> Result<()> {
        if result.is_ok() {
            result = self.commit_implicit().await;
        }
        if let Err(error) = result {
            self.report(error).await?;
        }
        self.ready();
        Ok(())
    }

    fn ready(&mut self) {
        self.settings.announce_changes(&mut self.output.bytes);
        self.output.ready(self.block as u8);
    }

    /// Commits what has run outside a block.
    pub async fn commit_implicit(&mut self) -> Result<()> {
        if self.block != Block::None {
            return Ok(());
        }
        self.registry.close_portals(&mut self.session);
        if self.session.state() == TransactionState::Batch {
            let result = self.session.commit_batch().await;
            self.output.hold(self.session.take_receipt());
            result?;
        }
        self.end_settings(true).await
    }

    pub fn roll_back(&mut self) {
        self.registry.close_portals(&mut self.session);
        self.session.rollback();
        self.output.hold(self.session.take_receipt());
    }

    /// Tells the client of an error and fails its transaction. Returns one that is fatal.
    async fn report(&mut self, error: PgError) -> Result<()> {
        if error.ends_connection() {
            return Err(error);
        }
        reply::error(&mut self.output.bytes, &error);
        self.output.due = true;
        if self.block == Block::None {
            self.roll_back();
            return self.end_settings(false).await.map_err(PgError::fatal);
        }
        self.block = Block::Failed;
        // With no savepoint to return to it can only roll back, and others may want the writer.
        if !self.session.has_savepoints() {
            self.roll_back();
        }
        Ok(())
    }

    pub fn check_block(&self, plan: &Plan) -> Result<()> {
        if self.block == Block::Failed && !plan.recovers() {
            return Err(failed_block());
        }
        Ok(())
    }

    async fn close(&mut self, error: PgError) {
        self.roll_back();
        if error.0.severity == Severity::Fatal {
            let lost = self.output.settle().await.error;
            reply::error(&mut self.output.bytes, &lost.unwrap_or(error).fatal());
            timeout(FAREWELL_TIMEOUT, send(&mut self.stream, &self.output.bytes)).await;
        }
    }
}

#[cold]
pub fn failed_block() -> PgError {
    let message = "current transaction is aborted, commands ignored until end of transaction block";
    PgError::new(code::IN_FAILED_TRANSACTION, message).hint("Send ROLLBACK.")
}
