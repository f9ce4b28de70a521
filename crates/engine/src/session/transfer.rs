//! What a session sends to another node, so that a session there can go on in its place.

use dolerite_store::CommitNumber;
use serde::{Deserialize, Serialize};

use super::borrowed::{BorrowedConnection, Variables};
use super::client::Client;
use super::replay::Recording;
use super::reservation::{Attempts, LockReservation};
use super::transaction::{Abort, Transaction};
use crate::connection::{Connection, TransactionCommand};
use crate::pragmas::ConnectionPragma;
use crate::view::Pin;
use crate::{Result, Statement};

/// All that a session carries from one statement to the next, except its settings, its temporary objects and an
/// open transaction.
#[derive(Clone, Serialize, Deserialize)]
pub struct SessionState {
    variables: Variables,
    connection_pragmas: Vec<ConnectionPragma>,
    reports_row_ids: bool,
    names_violations: bool,
    attempts: Attempts,
    abort: Option<Abort>,
}

impl SessionState {
    pub(super) fn capture(
        client: &Client,
        transaction: &Transaction,
        borrowed: &BorrowedConnection,
        reservation: &LockReservation,
    ) -> Self {
        Self {
            variables: borrowed.variables(),
            connection_pragmas: borrowed.connection_pragmas().to_vec(),
            reports_row_ids: client.reports_row_ids(),
            names_violations: client.names_violations(),
            attempts: reservation.attempts,
            abort: transaction.current_abort(),
        }
    }

    /// Returns the pragmas that are left to [repeat](repeat_pragma).
    #[must_use]
    pub(super) fn restore(
        &self,
        client: &mut Client,
        transaction: &mut Transaction,
        borrowed: &mut BorrowedConnection,
        reservation: &mut LockReservation,
    ) -> Vec<Statement> {
        client.report_row_ids(self.reports_row_ids);
        client.name_violations(self.names_violations);
        reservation.attempts = self.attempts;
        transaction.restore_abort(self.abort.clone());
        borrowed.set_variables(self.variables);
        borrowed.adopt_connection_pragmas(&self.connection_pragmas)
    }
}

/// The client has seen any error of this pragma, and whatever it writes to the database has been written.
pub(super) fn repeat_pragma(connection: &mut Connection, pragma: &Statement) {
    if let Ok(compiled) = connection.compile(pragma) {
        if compiled.description.read_only {
            let _ = connection.handle.step(&compiled.key);
        }
        connection.recycle(compiled);
    }
}

/// A transaction that has not written yet, on its way to another node.
#[derive(Serialize, Deserialize)]
pub struct TransactionTransfer {
    recording: Recording,
    is_concurrent: bool,
    /// The commit that the transaction has read.
    snapshot: Option<CommitNumber>,
}

impl TransactionTransfer {
    /// A copy of the open transaction, if there is one.
    pub(super) fn capture(
        transaction: &mut Transaction,
        borrowed: &mut BorrowedConnection,
    ) -> Option<Self> {
        Some(Self {
            recording: Recording::copy(transaction, borrowed)?,
            is_concurrent: transaction.is_concurrent(),
            snapshot: borrowed.pinned_commit(),
        })
    }

    /// A transaction that has read no table needs no write lock to go on.
    pub(super) fn needs_lock(&self) -> bool {
        let block = &self.recording.block;
        block.is_open_in_sqlite && (self.snapshot.is_some() || block.has_savepoints)
    }

    /// Opens the transaction in a session that has nothing open. It keeps its history and its `now()`.
    pub(super) fn resume_without_lock(
        self,
        transaction: &mut Transaction,
        borrowed: &mut BorrowedConnection,
    ) -> Result<()> {
        let Recording {
            block,
            history,
            inputs,
        } = self.recording;
        if !block.is_open_in_sqlite {
            transaction.begin(block, self.is_concurrent);
            return Ok(());
        }
        let begun = borrowed
            .prepare(Pin::Snapshot, None)
            .and_then(|connection| {
                connection.run_command(TransactionCommand::Begin)?;
                *connection.inputs() = inputs;
                Ok(())
            });
        borrowed.release_unused();
        begun?;
        transaction.begin(block, self.is_concurrent);
        if let Some(history) = history {
            *transaction.new_history() = *history;
        }
        Ok(())
    }

    /// Opens the transaction in a session that has pinned the tip, where none of its statements has run.
    pub(super) fn begin_on_tip(&self, transaction: &mut Transaction) {
        let mut block = self.recording.block.clone();
        block.is_open_in_sqlite = false;
        transaction.begin(block, false);
    }

    /// Whether the transaction has read another commit than `tip`, or has savepoints that SQLite must make again.
    pub(super) fn needs_replay(&self, tip: Option<CommitNumber>) -> bool {
        self.snapshot != tip || self.recording.block.has_savepoints
    }

    /// Gives `connection` the transaction's `now()`.
    pub(super) fn resume_without_replay(mut self, connection: &mut Connection) {
        self.recording.inputs.finish_replay();
        *connection.inputs() = self.recording.inputs;
    }

    pub(super) fn into_recording(self) -> Recording {
        self.recording
    }
}
