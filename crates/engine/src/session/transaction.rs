//! The state of a session's transaction. Each state owns what exists only while the session is in it.
//!
//! ```text
//!        .-------------------- Idle ---- enter_past ----> Past
//!        |                    |    |
//!        | begin        begin |    | acquire
//!        v                    v    '------------.
//!   Concurrent <-- begin -- Reading             v
//!        |                    |            Autocommit
//!        | acquire    acquire |                 |
//!        |                    v                 | begin
//!        '---------------> Writing <------------'
//!
//!   any state but Aborted --end--> Idle --abort--> Aborted --clear_abort--> Idle
//! ```
//!
//! | State        | Reads                  | Writes to     | Owns                                       |
//! |--------------|------------------------|---------------|--------------------------------------------|
//! | `Idle`       | a snapshot per query   |               |                                            |
//! | `Autocommit` | the tip                | the tip       | the write lock                             |
//! | `Reading`    | one snapshot           |               | a history, in case it must be replayed     |
//! | `Concurrent` | one snapshot           | private pages | a history                                  |
//! | `Writing`    | the tip                | the tip       | the write lock                             |
//! | `Past`       | a state from a backup  |               | that state, and the connection set aside   |
//! | `Aborted`    |                        |               | the error for the client                   |
//!
//! A replay is `end`, then `acquire` and `begin`: the transaction starts again on the tip.
//!
//! Invariants:
//!
//! 1. A session has the write lock only in `Autocommit` and `Writing`, so ending a transaction cannot leak it.
//! 2. A transaction that the server rolls back between statements stays `Aborted` until its client ends it.
//!    Otherwise its remaining statements would each commit on their own.
//! 3. A *failed* transaction (PostgreSQL's term) accepts only `ROLLBACK` and `ROLLBACK TO`. It is `Aborted` unless it
//!    has a savepoint to return to.

use std::sync::Arc;

use dolerite_store::history::PastState;
use serde::{Deserialize, Serialize};

use super::block::Block;
use super::history::History;
use crate::connection::Connection;
use crate::database::WriteLock;
use crate::sql::statement::Begin;
use crate::view::Pin;
use crate::{Error, ErrorKind, Result, Statement, Statistics, Verb};

/// What a statement belongs to when no transaction is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// The statement is a transaction of its own.
    Autocommit,
    /// The statement opens an implicit transaction, which lasts until [`commit_implicit`](super::Session::commit_implicit). With `writes`, a
    /// later statement is known to write, so the session takes the write lock now and cannot meet a conflict.
    Implicit { writes: bool },
}

/// The kind of transaction that the client believes it is in. An aborted one keeps its kind until the client ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransactionState {
    Idle,
    /// The implicit transaction of a [`Scope::Implicit`].
    Implicit,
    Explicit,
}

#[derive(Default)]
pub(super) struct Transaction {
    state: State,
    /// The last history's buffers, so that a short transaction allocates none.
    spare_history: Option<Box<History>>,
}

#[derive(Default)]
enum State {
    #[default]
    Idle,
    Autocommit(WriteLock),
    /// There is no history before the first statement, nor in a transaction that may not write.
    Reading(Block, Option<Box<History>>),
    Concurrent(Block, Option<Box<History>>),
    Writing(Block, WriteLock, Validation),
    Past(Block, PastView),
    Aborted(Abort),
}

/// How a writer's earlier reads were found to hold on the tip.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Validation {
    /// The transaction has read nothing but the tip.
    NotNeeded,
    PageCheck,
    Replay,
}

impl Validation {
    #[inline]
    pub fn count_commit(self, statistics: &Statistics) {
        match self {
            Self::NotNeeded => {}
            Self::PageCheck => statistics.page_check_commits.increment(),
            Self::Replay => statistics.replayed_commits.increment(),
        }
    }
}

pub(super) struct PastView {
    pub past: Arc<PastState>,
    /// The dedicated connection, which the session gets back when the transaction ends.
    pub set_aside: Option<Box<Connection>>,
}

/// Why a transaction's statements are refused.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Abort {
    /// `None` if the transaction has only failed, with an error that its client has seen.
    reason: Option<Error>,
    is_implicit: bool,
    is_failed: bool,
}

impl Abort {
    const FAILED: Self = Self {
        reason: None,
        is_implicit: false,
        is_failed: true,
    };
}

/// The transitions of the diagram.
impl Transaction {
    /// Opens a transaction, or changes the kind of one whose client may still choose it.
    #[inline]
    pub fn begin(&mut self, block: Block, is_concurrent: bool) {
        let history = self.take_history();
        self.state = match std::mem::take(&mut self.state) {
            State::Idle | State::Reading(..) if is_concurrent => State::Concurrent(block, history),
            State::Idle | State::Reading(..) => State::Reading(block, history),
            State::Autocommit(lock) => State::Writing(block, lock, Validation::NotNeeded),
            State::Writing(_, lock, validation) => State::Writing(block, lock, validation),
            state => state.forbid("begin"),
        };
    }

    /// Follows a client's `BEGIN`, which takes over an implicit transaction.
    pub fn begin_explicit(&mut self, begin: Begin, is_concurrent: bool) {
        let mut block = self.block().cloned().unwrap_or_default();
        block.is_implicit = false;
        block.is_read_only |= begin.is_read_only();
        self.begin(block, is_concurrent);
    }

    /// Takes the write lock. The connection must be on the tip already.
    #[inline]
    pub fn acquire(&mut self, lock: WriteLock) {
        self.end_history();
        self.state = match std::mem::take(&mut self.state) {
            State::Idle => State::Autocommit(lock),
            State::Reading(block, _) => State::Writing(block, lock, Validation::NotNeeded),
            State::Concurrent(block, _) => State::Writing(block, lock, Validation::PageCheck),
            state => state.forbid("acquire"),
        };
    }

    pub fn enter_past(&mut self, view: PastView) {
        self.state = match &self.state {
            State::Idle => State::Past(Block::read_only(), view),
            state => state.forbid("enter_past"),
        };
    }

    /// Drops the write lock, so the connection must have left the tip. An aborted transaction stays aborted.
    #[inline]
    pub fn end(&mut self) -> Option<PastView> {
        if matches!(self.state, State::Idle | State::Aborted(_)) {
            return None;
        }
        self.end_history();
        match std::mem::take(&mut self.state) {
            State::Past(_, view) => Some(view),
            _ => None,
        }
    }

    /// Refuses the remaining statements of a transaction of this `kind`, which has just been rolled back.
    pub fn abort(&mut self, reason: Error, kind: TransactionState, is_failed: bool) {
        self.clear_abort();
        if !matches!(self.state, State::Idle) {
            self.state.forbid("abort");
        }
        if kind != TransactionState::Idle {
            self.state = State::Aborted(Abort {
                reason: Some(reason),
                is_implicit: kind == TransactionState::Implicit,
                is_failed,
            });
        }
    }

    pub fn clear_abort(&mut self) {
        if let State::Aborted(_) = self.state {
            self.state = State::Idle;
        }
    }

    /// Invariant 3.
    pub fn fail(&mut self) {
        self.restore_abort(Some(Abort::FAILED));
    }

    /// What another node must know to refuse this transaction's statements too.
    pub fn current_abort(&self) -> Option<Abort> {
        match &self.state {
            State::Aborted(abort) => Some(abort.clone()),
            _ => self.is_failed().then_some(Abort::FAILED),
        }
    }

    /// Takes over another node's [`Transaction::current_abort`]. An abort that this node has yet to report stays.
    pub fn restore_abort(&mut self, abort: Option<Abort>) {
        let is_failed = abort.as_ref().is_some_and(|abort| abort.is_failed);
        match &mut self.state {
            State::Idle | State::Aborted(Abort { reason: None, .. }) => {
                self.state = abort.map_or(State::Idle, State::Aborted);
            }
            State::Aborted(own) => own.is_failed = is_failed,
            _ => self.block_mut().expect("no statement is running").is_failed = is_failed,
        }
    }

    /// Marks the end of a replay, which has opened a block of its own in place of `original`.
    pub fn finish_replay(&mut self, original: &Block) {
        let State::Writing(block, _, validation) = &mut self.state else {
            self.state.forbid("finish_replay");
        };
        block.is_implicit = original.is_implicit;
        block.is_failed = original.is_failed;
        *validation = Validation::Replay;
    }
}

impl State {
    #[cold]
    fn forbid(&self, transition: &str) -> ! {
        let name = match self {
            Self::Idle => "Idle",
            Self::Autocommit(_) => "Autocommit",
            Self::Reading(..) => "Reading",
            Self::Concurrent(..) => "Concurrent",
            Self::Writing(..) => "Writing",
            Self::Past(..) => "Past",
            Self::Aborted(_) => "Aborted",
        };
        panic!("a transaction has no transition {transition} from {name}");
    }
}

impl Transaction {
    #[inline]
    pub fn kind(&self) -> TransactionState {
        let is_implicit = match (&self.state, self.block()) {
            (State::Aborted(abort), _) => abort.is_implicit,
            (_, Some(block)) => block.is_implicit,
            (_, None) => return TransactionState::Idle,
        };
        if is_implicit {
            TransactionState::Implicit
        } else {
            TransactionState::Explicit
        }
    }

    /// The open transaction, if there is one.
    #[inline]
    pub fn block(&self) -> Option<&Block> {
        match &self.state {
            State::Reading(block, _)
            | State::Concurrent(block, _)
            | State::Writing(block, _, _)
            | State::Past(block, _) => Some(block),
            State::Idle | State::Autocommit(_) | State::Aborted(_) => None,
        }
    }

    #[inline]
    pub fn block_mut(&mut self) -> Option<&mut Block> {
        match &mut self.state {
            State::Reading(block, _)
            | State::Concurrent(block, _)
            | State::Writing(block, _, _)
            | State::Past(block, _) => Some(block),
            State::Idle | State::Autocommit(_) | State::Aborted(_) => None,
        }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.block().is_some()
    }

    #[inline]
    pub fn is_open_in_sqlite(&self) -> bool {
        self.block().is_some_and(|block| block.is_open_in_sqlite)
    }

    #[inline]
    pub fn is_concurrent(&self) -> bool {
        matches!(self.state, State::Concurrent(..))
    }

    #[inline]
    pub fn holds_lock(&self) -> bool {
        matches!(self.state, State::Autocommit(_) | State::Writing(..))
    }

    #[inline]
    pub fn is_failed(&self) -> bool {
        match &self.state {
            State::Aborted(abort) => abort.is_failed,
            _ => self.block().is_some_and(|block| block.is_failed),
        }
    }

    /// Whether `statement` would be the first of a transaction.
    #[inline]
    pub fn starts_with(&self, statement: &Statement) -> bool {
        match self.block() {
            Some(block) => !block.is_open_in_sqlite,
            None => statement.verb() == Verb::Savepoint,
        }
    }

    /// What a statement pins if its connection has no pin yet.
    #[inline]
    pub fn pin(&self) -> Pin {
        if self.is_concurrent() {
            Pin::Private
        } else {
            Pin::Snapshot
        }
    }

    pub fn validation(&self) -> Validation {
        match self.state {
            State::Writing(_, _, validation) => validation,
            _ => Validation::NotNeeded,
        }
    }

    pub fn past(&self) -> Option<&PastState> {
        match &self.state {
            State::Past(_, view) => Some(&view.past),
            _ => None,
        }
    }

    /// Invariants 2 and 3.
    #[inline]
    pub fn check_not_aborted(&self) -> Result<()> {
        match &self.state {
            State::Aborted(Abort {
                reason: Some(reason),
                ..
            }) => Err(reason.clone()),
            _ if self.is_failed() => {
                let message = "current transaction is aborted, commands ignored until end of transaction block";
                Err(Error::new(ErrorKind::InTransaction, message))
            }
            _ => Ok(()),
        }
    }

    /// Like [`Transaction::check_not_aborted`], but lets a failed transaction return to a savepoint.
    #[inline]
    pub fn check_accepts(&self, statement: &Statement) -> Result<()> {
        match (&self.state, statement.verb()) {
            (State::Aborted(Abort { reason: None, .. }), Verb::RollbackTo) => {
                let message = format!("no such savepoint: {}", statement.savepoint());
                Err(Error::new(ErrorKind::NoSuchSavepoint, message))
            }
            (_, Verb::RollbackTo) if self.is_open() => Ok(()),
            _ => self.check_not_aborted(),
        }
    }

    /// Fails if it is too late for a `BEGIN` to choose another kind of transaction.
    pub fn check_may_begin(&self) -> Result<()> {
        self.check_not_aborted()?;
        let is_unused = matches!(&self.state, State::Reading(block, _) if !block.is_open_in_sqlite);
        if self.kind() == TransactionState::Explicit && !is_unused {
            let message = "cannot start a transaction within a transaction; this kind of BEGIN must be the \
                           transaction's first statement, so commit or roll back before it";
            return Err(Error::new(ErrorKind::InTransaction, message));
        }
        Ok(())
    }

    /// Inside an explicit transaction, a `BEGIN` is accepted only if it chooses the transaction's kind.
    pub fn check_accepts_begin(&self, begin: Begin) -> Result<()> {
        if self.kind() != TransactionState::Explicit {
            return Ok(());
        }
        if begin.is_plain() {
            let message = "cannot start a transaction within a transaction";
            return Err(Error::new(ErrorKind::InTransaction, message));
        }
        self.check_may_begin()
    }

    /// The history, while calls are still being added to it.
    #[inline]
    pub fn recording(&mut self) -> Option<&mut History> {
        let history = self.history_slot()?.as_deref_mut();
        history.filter(|history| history.is_recording())
    }

    /// Gives a transaction on a snapshot an empty history, for the caller to start.
    pub fn new_history(&mut self) -> &mut History {
        self.end_history();
        let history = self.spare_history.take().unwrap_or_default();
        let slot = self.history_slot();
        slot.expect("the transaction is on a snapshot")
            .insert(history)
    }

    pub fn clone_history(&mut self) -> Option<Box<History>> {
        self.history_slot()?.clone()
    }

    #[inline]
    pub fn take_history(&mut self) -> Option<Box<History>> {
        self.history_slot()?.take()
    }

    #[inline]
    fn end_history(&mut self) {
        if let Some(mut history) = self.take_history() {
            history.clear();
            self.spare_history = Some(history);
        }
    }

    #[inline]
    fn history_slot(&mut self) -> Option<&mut Option<Box<History>>> {
        match &mut self.state {
            State::Reading(_, history) | State::Concurrent(_, history) => Some(history),
            _ => None,
        }
    }
}
