//! What a session takes along when another node runs its statements.
//!
//! A statement that needs the turn on a node that does not lead fails with [`ErrorKind::NotLeader`] and
//! leaves the session as it was. The caller can then give its [`SessionState`], and the [`Handoff`] of its open
//! transaction, to a session on the leader.
//!
//! [`ErrorKind::NotLeader`]: crate::ErrorKind::NotLeader

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::head_start::HeadStart;
use super::history::History;
use super::transactions::Transaction;
use super::{ReadConsistency, Scope, Session};
use crate::ffi::Counters;
use crate::pragmas::{ConnectionPragma, DEFER_FOREIGN_KEYS, Pragmas};
use crate::sql::quote_text;
use crate::tape::Tapes;
use crate::{Engine, Result, Statement, Value, Values, Verb};

/// Each gives 0 for a session that has nothing of its own.
const SIGNS_OF_OWN_OBJECTS: [&str; 4] = [
    "SELECT count(*) FROM temp.sqlite_schema",
    "SELECT count(*) FROM pragma_database_list WHERE seq > 1",
    "PRAGMA temp.user_version",
    "PRAGMA temp.application_id",
];

/// All that a session carries from one transaction to the next, except settings and temporary objects.
#[derive(Clone, Serialize, Deserialize)]
pub struct SessionState {
    pragmas: Pragmas,
    connection_pragmas: Vec<ConnectionPragma>,
    counters: Counters,
    reports_row_ids: bool,
    head_start: HeadStart,
    is_failed: bool,
}

/// A transaction that has not written yet.
#[derive(Serialize, Deserialize)]
pub struct Handoff {
    transaction: Transaction,
    /// The commit that it has read.
    snapshot: Option<u64>,
    history: History,
    tapes: Tapes,
}

impl Session {
    /// Whether `statement` would choose a snapshot, and not queue for the turn or keep the one it has.
    #[inline]
    pub fn would_read(&self, statement: &Statement, scope: Scope) -> bool {
        use Verb::{Begin, Commit, Rollback};
        if matches!(statement.verb(), Begin | Commit | Rollback)
            || self.doom.is_some()
            || self.is_failed
        {
            return false;
        }
        // Outside a transaction an unfinished result is closed first, and its snapshot goes with it.
        let has_snapshot = self.is_pinned() && self.transaction.is_some() || self.visit.is_some();
        let will_write = scope == Scope::Batch { writes: true };
        !has_snapshot && !self.starts_with_turn(statement, will_write)
    }

    pub fn session_state(&self) -> SessionState {
        let connection = self.connection.as_ref();
        SessionState {
            pragmas: self.pragmas,
            connection_pragmas: connection
                .map_or(&self.carried_pragmas, |one| &one.connection_pragmas)
                .clone(),
            counters: self.counters,
            reports_row_ids: self.reports_row_ids,
            head_start: self.head_start.clone(),
            is_failed: self.is_failed,
        }
    }

    pub fn restore_session_state(&mut self, session_state: &SessionState) {
        (self.pragmas, self.reports_row_ids) =
            (session_state.pragmas, session_state.reports_row_ids);
        self.is_failed = session_state.is_failed;
        self.head_start.follow(&session_state.head_start);
        if std::mem::replace(&mut self.counters, session_state.counters) != session_state.counters
            && let Some(connection) = &mut self.connection
        {
            connection.handle.set_counters(session_state.counters);
        }
        if self.connection.is_none() && self.database.store.check_ownership().is_err() {
            return self
                .carried_pragmas
                .clone_from(&session_state.connection_pragmas);
        }
        self.carried_pragmas.clear();
        for pragma in &session_state.connection_pragmas {
            if !(self.connection.as_ref())
                .is_some_and(|one| one.connection_pragmas.contains(pragma))
            {
                self.set_connection_pragma(pragma);
            }
        }
    }

    /// Goes on with another copy of its database, or with a stand-in. It must have no snapshot, and loses
    /// any temporary objects.
    pub fn move_to(&mut self, engine: &Engine, store: &Arc<dolerite_store::Database>) {
        assert!(self.can_move());
        let session_state = self.session_state();
        self.head_start.take_reserve(&self.control);
        if let Some(last) = &mut self.unconfirmed {
            last.losses = store.losses();
        }
        (self.connection, self.database) = (None, engine.open(store));
        self.restore_session_state(&session_state);
    }

    /// Whether nothing of SQLite's is open.
    pub fn can_move(&self) -> bool {
        !self.is_pinned()
            && self.visit.is_none()
            && !self
                .transaction
                .as_ref()
                .is_some_and(|open| open.is_open_in_sqlite)
    }

    /// A session on `store` that has this one's settings, and is cancelled and stopped with it.
    pub fn delegate(&self, engine: &Engine, store: &Arc<dolerite_store::Database>) -> Self {
        let mut delegate = engine.session_on(store, self.lane);
        (delegate.settings, delegate.control) = (self.settings, self.control.clone());
        delegate
    }

    /// Only for its effect on the connection. The client has been told of any error, and whatever the
    /// pragma writes to the database has been written.
    #[cold]
    fn set_connection_pragma(&mut self, (name, value): &ConnectionPragma) {
        self.start_clock();
        let statement = Statement::new(&format!("PRAGMA {name} = {}", quote_text(value)));
        if let Ok(compiled) = self.compile(&statement) {
            let connection = self.connection();
            if compiled.description.read_only {
                let _ = connection.handle.step(&compiled.key);
            }
            connection.put_away(compiled);
        }
        self.loosen();
    }

    /// Does to the luggage what a rollback on the other node does.
    pub fn apply_remote_rollback(&mut self) {
        self.pragmas.0[DEFER_FOREIGN_KEYS] = 0;
    }

    /// Whether it has temporary objects or attached databases, which cannot move.
    pub fn has_temp_objects(&mut self) -> bool {
        if !(self.connection.as_ref()).is_some_and(|one| one.has_had_objects) {
            return false;
        }
        self.start_clock();
        SIGNS_OF_OWN_OBJECTS.iter().any(|sql| {
            let sign = self.peek(sql, &Values::new());
            !sign.is_ok_and(|rows| rows[0].get(0) == Value::Integer(0))
        })
    }

    /// A session that may come to write from its temporary objects has to make them on the leader.
    #[cold]
    pub(super) fn check_home_for_objects(&mut self) -> Result<()> {
        let is_local = self.settings.read_consistency == ReadConsistency::Local;
        match self.database.check_is_leader() {
            Err(_) if is_local || !self.may_write() || self.has_temp_objects() => Ok(()),
            checked => checked,
        }
    }

    /// The cookie of the schema that the open transaction is held to. `None` if there is no such
    /// transaction, or if the schema is its own.
    pub fn pinned_schema(&self) -> Option<u32> {
        let connection = self.connection.as_ref();
        connection.filter(|one| one.is_pinned())?.shared_schema()
    }

    /// The cookie of the durable schema, for a session with no transaction.
    pub fn durable_schema(&mut self) -> Option<u32> {
        let cookie = self.pin(false).ok().and_then(|()| self.pinned_schema());
        self.loosen();
        cookie
    }

    /// Whether it is in a transaction that can go on elsewhere.
    pub fn can_hand_off(&self) -> bool {
        let has_private_writes =
            (self.connection.as_ref()).is_some_and(|one| one.view().has_private_writes());
        self.transaction.is_some() && self.turn.is_none() && !has_private_writes
    }

    /// A copy of the open transaction, if there is one. Roll back once it has been adopted.
    pub fn hand_off(&mut self) -> Result<Option<Handoff>> {
        self.spool_all_running()?;
        let connection = self.connection.as_ref();
        let pinned = connection.filter(|one| one.is_pinned());
        Ok(self.transaction.clone().map(|transaction| Handoff {
            transaction,
            snapshot: pinned.map(|one| one.view().reader().commit_number()),
            history: self.history.clone(),
            tapes: connection.map_or_else(Tapes::default, |one| one.handle.context().tapes.clone()),
        }))
    }

    /// Goes on with another node's transaction. After an error the session is doomed if that transaction
    /// cannot go on anywhere, and otherwise idle.
    pub async fn adopt(&mut self, handoff: Handoff) -> Result<()> {
        let Handoff {
            mut transaction,
            snapshot,
            history,
            tapes,
        } = handoff;
        if !std::mem::take(&mut transaction.is_open_in_sqlite) {
            self.transaction = Some(transaction);
            return Ok(());
        }
        self.start_clock();
        self.check_may_write()?;
        let turn = self.queue().await?;
        self.pin(true).inspect_err(|_| self.loosen())?;
        let tip = self.connection().view().reader().commit_number();
        let (is_implicit, has_savepoints) = (transaction.is_implicit, transaction.has_savepoints);
        self.transaction = Some(transaction);
        if snapshot.is_none_or(|snapshot| snapshot == tip) && !has_savepoints {
            self.turn = Some(turn);
            return Ok(());
        }
        let state = self.state();
        self.abort_in_sqlite(super::transactions::ended);
        // The client reads on from the other node's spools.
        let close = |session: &mut Self, _, cursor| _ = session.finish(cursor);
        let replayed = self.replay_from(turn, &history, tapes, is_implicit, close);
        replayed.inspect_err(|error| self.abort_with(error.clone(), state))
    }
}
