//! Decides where each call of one session runs, and keeps the session consistent when that place is lost.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use dolerite_cluster::PlacementEpoch;
use dolerite_engine::sql::statement::{Command, DatabaseCommand};
use dolerite_engine::{
    Cursor, Description, Error, ErrorKind, Result, Scope, SessionState, Spool, Statement,
    TransactionState, Values, Verb,
};
use dolerite_platform::clock;
use dolerite_store::DatabaseId;

use super::in_flight::Outcome;
use super::messages::{Destination, Executed, Open, TransactionStatus, cursor_closed};
use super::remote::{RemoteHandle, transaction_lost};
use super::sql::{Describe, Execute, Fetch, QuerySchema, Sql};
use super::work::{CommitTracking, RunsOn, Service, Work};
use crate::advisory::LOCKS_LOST;
use crate::local_session::{AttemptError, LocalSession};
use crate::rpc::{A_LEADER, Deadline, may_retry_elsewhere};

const TEMP_OBJECTS_MOVED: &str = "this session's temporary objects were lost when its database moved to \
                                  another shard or node; connect again";
const TEMP_OBJECTS_ON_FOLLOWER: &str = "this session cannot write: its temporary objects are on this node, which \
                                        is not the leader; connect again, and make them with \
                                        read_consistency = linearizable";
const TEMP_OBJECTS_ON_LOST_LEADER: &str = "this session's temporary objects were on a leader that has been \
                                           replaced or cannot be reached; connect again";

/// Says where a session's transaction and temporary objects are.
///
/// ```text
///           a reply says that the leader holds something
///   Local ------------------------------------------------> Remote
///     |   <------------------------------------------------   |
///     |      it holds nothing any more, or has been lost      |
///     +---------------------> Ended <-------------------------+
///                temporary objects have been lost
/// ```
enum Location {
    /// They are on this node, if there are any, so work is tried here first. A remote session that holds nothing
    /// is kept for the next write.
    Local(Option<RemoteHandle>),
    /// They are on the leader, so work goes straight there.
    Remote(RemoteHandle),
    /// Every call fails with this error until the session is reset (invariant 4).
    Ended(Error),
}

impl Location {
    fn remote(&mut self) -> Option<&mut RemoteHandle> {
        match self {
            Self::Local(remote) => remote.as_mut(),
            Self::Remote(remote) => Some(remote),
            Self::Ended(_) => None,
        }
    }

    /// Takes the variant that matches what the remote session holds now.
    fn update(&mut self) {
        *self = match std::mem::replace(self, Self::Local(None)) {
            Self::Local(Some(remote)) if remote.status().holds_anything() => Self::Remote(remote),
            Self::Remote(remote) if !remote.status().holds_anything() => Self::Local(Some(remote)),
            unchanged => unchanged,
        };
    }
}

enum Ran<T, R> {
    Here(T),
    Remotely(R, Rows),
}

/// The rows that have come with a response from the leader.
type Rows = Option<Box<Spool>>;

/// The routing state of one client's session on a node that is in a cluster.
pub(crate) struct Route {
    location: Location,
    destination: Destination,
    /// How often a node has answered that it does not serve the database. While the database moves between two
    /// shards, this makes the session ask them in turn.
    refusals: usize,
    /// The numbers of the cursors whose rows have not all arrived. Their remote session may be gone.
    incomplete_cursors: BTreeSet<usize>,
}

/// The shard and the copy that a database has during one placement epoch, which is one stay in one shard.
fn destination_at(epoch: PlacementEpoch, database: DatabaseId) -> Destination {
    Destination {
        shard: epoch.shard,
        copy: Some(epoch.copy_id(database)),
    }
}

impl Route {
    pub fn new(epoch: PlacementEpoch, database: DatabaseId) -> Self {
        Self::to(destination_at(epoch, database))
    }

    /// The route of a session that forwards nothing but changes to users and databases.
    pub fn to_system_shard() -> Self {
        Self::to(Destination {
            shard: 0,
            copy: None,
        })
    }

    fn to(destination: Destination) -> Self {
        Self {
            location: Location::Local(None),
            destination,
            refusals: 0,
            incomplete_cursors: BTreeSet::new(),
        }
    }

    /// Says what the session holds on the leader, if it holds anything there.
    #[inline]
    pub fn remote_status(&self) -> Option<&TransactionStatus> {
        match &self.location {
            Location::Remote(remote) => Some(remote.status()),
            _ => None,
        }
    }

    /// The state of the transaction, wherever it is.
    #[inline]
    pub fn state(&self, local: &LocalSession) -> TransactionState {
        match (local.engine().state(), self.remote_status()) {
            (TransactionState::Idle, Some(remote)) => remote.state,
            (state, _) => state,
        }
    }

    #[inline]
    fn check_usable(&self, local: &LocalSession) -> Result<()> {
        match &self.location {
            Location::Ended(error) => Err(error.clone()),
            _ => local.check_node_is_running(),
        }
    }

    /// Tries `work` on this node, and forwards it if it cannot run here, until one of them has taken it.
    async fn run<W: Work, S: Service<W>>(
        &mut self,
        local: &mut LocalSession,
        service: &S,
        work: &W,
    ) -> Result<Ran<S::Output, W::Response>> {
        self.check_usable(local)?;
        let runs_on = work.runs_on();
        let mut deadline = None;
        loop {
            self.follow_database(local)?;
            if runs_on == RunsOn::Origin || self.remote_status().is_none() {
                let is_idle = self.state(local) == TransactionState::Idle;
                let before = is_idle.then(|| local.engine().session_state());
                match service.run(work, local).await {
                    Ok(output) => return Ok(Ran::Here(output)),
                    Err(AttemptError::Failed(error)) => return Err(error),
                    Err(AttemptError::NotHere(_)) if runs_on == RunsOn::Schema => {}
                    Err(AttemptError::NotHere(error)) => undo_attempt(local, before, error)?,
                }
                self.check_may_leave(local)?;
            }
            let deadline =
                *deadline.get_or_insert_with(|| Deadline::for_statement(&local.engine().settings));
            if let Some((response, rows)) = Box::pin(self.forward(local, work, deadline)).await? {
                return Ok(Ran::Remotely(response, rows));
            }
            if W::ABANDON_AFTER.is_some_and(|limit| clock::since(deadline.start()) > limit)
                && local.engine().control().has_hung_up()
            {
                let message = "the client left while its write waited for a leader";
                return Err(Error::new(ErrorKind::Cancelled, message));
            }
        }
    }

    /// Runs work whose response is the same on either node.
    pub async fn call<W: Work>(
        &mut self,
        local: &mut LocalSession,
        service: &impl Service<W, Output = W::Response>,
        work: &W,
    ) -> Result<W::Response> {
        match self.run(local, service, work).await? {
            Ran::Here(response) | Ran::Remotely(response, _) => Ok(response),
        }
    }

    pub async fn execute(
        &mut self,
        local: &mut LocalSession,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor> {
        if statement.verb() == Verb::Rollback && self.state(local) != TransactionState::Idle {
            // A rollback succeeds even if the leader or the database is gone.
            self.check_usable(local)?;
            if self.remote_status().is_none() {
                return local.execute(statement, parameters, scope).await;
            }
            self.rollback(local);
            return Ok(local.engine_mut().open_remote_cursor(Arc::new([]), None, 0));
        }
        let work = Execute {
            statement: Cow::Borrowed(statement),
            parameters: Cow::Borrowed(parameters),
            scope,
        };
        let (response, rows) = match self.run(local, &Sql, &work).await? {
            Ran::Here(cursor) => return Ok(cursor),
            Ran::Remotely(response, rows) => (response, rows),
        };
        if work.commit_tracking(TransactionState::Idle) == CommitTracking::WithoutRequestId {
            // The client's next request to this node should see the change.
            Box::pin(local.try_catch_up_with_system_shard()).await;
        }
        let cursor =
            (local.engine_mut()).open_remote_cursor(response.columns, rows, response.changes);
        if let (Some(rest), Some(remote)) = (response.rest, self.location.remote()) {
            remote.add_cursor(&cursor, rest);
            self.incomplete_cursors.insert(cursor.number());
        }
        Ok(cursor)
    }

    /// Runs a command that changes users or databases on the leader of shard 0. No transaction may be open.
    pub async fn execute_change(
        &mut self,
        local: &mut LocalSession,
        statement: &Statement,
        parameters: &Values,
    ) -> Result<Cursor> {
        self.check_usable(local)?;
        self.follow_database(local)?;
        local.engine_mut().wait_for_own_commits().await?;
        local.before_write().await?;
        // Any other denial is left to the leader, which may know of a newer grant.
        if let Err(error) = local.check_rights()
            && error.kind() == ErrorKind::UnknownDatabase
        {
            return Err(error);
        }
        let mut delegate = local.delegate();
        let mut route = Self::to_system_shard();
        // A later leader finishes a move, whatever its client is told.
        let is_move = matches!(
            statement.command(),
            Ok(Some(Command::Database(DatabaseCommand::Move { .. })))
        );
        let executed = route.execute(&mut delegate, statement, parameters, Scope::Autocommit);
        let cursor = executed.await.map_err(|error| match error.kind() {
            ErrorKind::NotLeader | ErrorKind::StatementTimeout | ErrorKind::Cancelled
                if is_move =>
            {
                Error::new(ErrorKind::OutcomeUnknown, error.message())
            }
            _ => error,
        })?;
        local.set_identity(delegate.identity().clone());
        let mut rows = local.engine().spool();
        while let Some(row) = delegate.next_row(&cursor)? {
            rows.push(row)?;
        }
        let columns = delegate.engine().columns(&cursor).clone();
        Ok(local
            .engine_mut()
            .open_remote_cursor(columns, Some(rows), 0))
    }

    pub async fn describe(
        &mut self,
        local: &mut LocalSession,
        statement: &Statement,
    ) -> Result<Arc<Description>> {
        // The schema is compared again afterwards, since this node may apply a change meanwhile.
        if self.shares_remote_schema(local) {
            let described = local.describe(statement).await;
            if self.shares_remote_schema(local) {
                return described;
            }
        }
        let work = Describe(Cow::Borrowed(statement));
        let mut description = match self.run(local, &Sql, &work).await? {
            Ran::Here(description) => return Ok(description),
            Ran::Remotely(description, _) => description,
        };
        if let Some(remote) = self.location.remote() {
            let schema = &mut Arc::make_mut(&mut description).schema;
            *schema = schema.for_remote(remote.leader_key());
        }
        Ok(description)
    }

    pub async fn query_schema(
        &mut self,
        local: &mut LocalSession,
        sql: &str,
        parameters: &Values,
    ) -> Result<Vec<Values>> {
        if self.remote_status().is_some()
            && let Some(rows) = self.query_local_schema(local, sql, parameters)
        {
            return Ok(rows);
        }
        let work = QuerySchema {
            sql: sql.into(),
            parameters: Cow::Borrowed(parameters),
        };
        self.call(local, &Sql, &work).await
    }

    /// Gives `None` if only the leader has the session's schema, or the query fails.
    pub fn query_local_schema(
        &mut self,
        local: &mut LocalSession,
        sql: &str,
        parameters: &Values,
    ) -> Option<Vec<Values>> {
        self.check_usable(local).ok()?;
        self.follow_database(local).ok()?;
        let has_schema =
            |local: &mut _| self.remote_status().is_none() || self.shares_remote_schema(local);
        if !has_schema(local) {
            return None;
        }
        let rows = local.read_schema(sql, parameters);
        rows.filter(|_| has_schema(local))
    }

    /// Whether this node's copy has the schema of the transaction on the leader, which saves a round trip.
    fn shares_remote_schema(&self, local: &mut LocalSession) -> bool {
        let schema = self.remote_status().and_then(|remote| remote.schema);
        schema.is_some() && schema == local.engine_mut().durable_schema()
    }

    /// Whether the cursor's next row has to be fetched from the leader.
    #[inline]
    pub fn must_fetch(&self, local: &LocalSession, cursor: &Cursor) -> bool {
        !self.incomplete_cursors.is_empty()
            && self.incomplete_cursors.contains(&cursor.number())
            && local.engine().is_exhausted(cursor)
    }

    /// Gives the cursor its next batch of rows. An error is reported in place of its next row.
    pub async fn fetch(&mut self, local: &mut LocalSession, cursor: &Cursor) {
        let deadline = Deadline::for_statement(&local.engine().settings);
        let remote = self.location.remote();
        let fetched = match remote.and_then(|remote| remote.cursor(cursor)) {
            Some(id) => self.forward(local, &Fetch(id), deadline).await,
            None => Ok(None),
        };
        let fetched = fetched.and_then(|fetched| fetched.ok_or_else(cursor_closed));
        if !fetched.as_ref().is_ok_and(|(batch, _)| !batch.is_last) {
            self.close_cursor(cursor);
        }
        (local.engine_mut()).refill(cursor, fetched.map(|(_, rows)| rows));
    }

    #[inline]
    pub fn close_cursor(&mut self, cursor: &Cursor) {
        if self.incomplete_cursors.remove(&cursor.number())
            && let Some(remote) = self.location.remote()
        {
            remote.close_cursor(cursor);
        }
    }

    /// Rolls back the transaction, wherever it is, without waiting for the leader.
    pub fn rollback(&mut self, local: &mut LocalSession) {
        if let Location::Remote(remote) = &mut self.location
            && remote.status().state != TransactionState::Idle
        {
            let receipt = remote.rollback(&local.components().rpc);
            local.hold_replies_for(receipt);
            local.engine_mut().apply_remote_rollback();
            self.location.update();
        }
        local.engine_mut().rollback();
    }

    #[inline]
    pub fn release_transaction_locks(&mut self) {
        if let Location::Remote(remote) = &mut self.location {
            remote.release_transaction_locks();
            self.location.update();
        }
    }

    #[inline]
    pub fn keep_alive(&mut self, idle_timeout: std::time::Duration) {
        if let Location::Remote(remote) = &mut self.location {
            remote.keep_alive(idle_timeout);
        }
    }

    /// Closes the remote session, and forgets that temporary objects were lost.
    pub fn reset(&mut self) {
        self.location = Location::Local(None);
    }

    /// Moves the session to the current copy of its database, if the one that it ran on is no longer in use.
    /// Returns whether it has come to run on a copy that this node has. Fails if the database has been dropped.
    #[inline]
    pub fn follow_database(&mut self, local: &mut LocalSession) -> Result<bool> {
        if local.has_copy() || self.destination.copy.is_none() || self.remote_status().is_some() {
            return Ok(false);
        }
        self.find_database(local)
    }

    #[cold]
    fn find_database(&mut self, local: &mut LocalSession) -> Result<bool> {
        let placements = &local.components().placements;
        let old = local.engine().database();
        let placement = (placements.get(old.name())?)
            .filter(|now| now.exists() && now.database_id == old.database_id())
            .ok_or_else(|| dolerite_store::Error::Dropped(old.name().to_owned()))?;
        let copy = placements.local_copy(&placement);
        let epoch = match &copy {
            Some((epoch, ..)) => *epoch,
            None => placements.remote_candidate(&placement, self.refusals),
        };
        self.destination = destination_at(epoch, placement.database_id);
        // An open transaction goes on reading its snapshot of the old copy. If it writes, it is replayed on the new one.
        if !local.engine().can_move() || copy.is_none() && local.engine().is_without_copy() {
            return Ok(false);
        }
        self.check_may_leave(local)?;
        local.move_to(copy.as_ref().map(|(_, shard, database)| (shard, database)));
        Ok(copy.is_some())
    }

    /// Ends the session if it has temporary objects or advisory locks on this node, which cannot go along (invariant 4).
    fn check_may_leave(&mut self, local: &mut LocalSession) -> Result<()> {
        if local.locks().leader_term().is_some() {
            return Err(self.end(local, LOCKS_LOST));
        }
        match (local.engine_mut().has_temp_objects(), local.has_copy()) {
            (false, _) => Ok(()),
            (true, false) => Err(self.end(local, TEMP_OBJECTS_MOVED)),
            (true, true) => Err(self.end(local, TEMP_OBJECTS_ON_FOLLOWER)),
        }
    }

    fn end(&mut self, local: &mut LocalSession, reason: &str) -> Error {
        let error = Error::new(ErrorKind::SessionLost, reason);
        local.engine_mut().rollback();
        self.location = Location::Ended(error.clone());
        error
    }

    /// Sends `work` to the leader once. Gives `None` if nothing was done and it should be tried again, here first.
    async fn forward<W: Work>(
        &mut self,
        local: &mut LocalSession,
        work: &W,
        deadline: Deadline,
    ) -> Result<Option<(W::Response, Rows)>> {
        let state = self.state(local);
        // Work is *bound* if it needs the transaction, temporary objects, locks or cursor that the present remote
        // session holds. It cannot be repeated in another.
        let is_bound = self.remote_status().is_some() || work.runs_on() == RunsOn::Cursor;
        if !is_bound && !self.connect(local, deadline).await? {
            return Ok(None);
        }
        let commit = match work.commit_tracking(state) {
            // A query that this node could have run is forwarded only because it writes.
            CommitTracking::Query if local.has_copy() => CommitTracking::WithRequestId,
            CommitTracking::Query => CommitTracking::NoCommit,
            commit => commit,
        };
        let remote = self.location.remote().expect("it is bound or connected");
        let held = *remote.status();
        let outcome = remote.send(local, work, commit, deadline).await?;
        local.set_passed_barrier(false);
        // Without a `failure`, nothing was committed. The work is then retried, unless a transaction or temporary
        // objects bind it to that leader.
        let failure = match outcome {
            Outcome::Answered(answer) => match answer.response() {
                Err(error) if may_retry_elsewhere(&error) => None,
                response => {
                    self.adopt_remote_state(local, &answer.executed);
                    return Ok(Some((response?, answer.rows)));
                }
            },
            Outcome::NotCommitted => None,
            Outcome::Declined(error) if may_retry_elsewhere(&error) => None,
            Outcome::LeaderLost if is_bound || W::IS_HARMLESS => None,
            Outcome::LeaderLost => Some(not_resent()),
            Outcome::Declined(error) if !is_bound => {
                self.reset();
                return Err(error);
            }
            Outcome::Declined(error) | Outcome::Failed(error) => Some(error),
            Outcome::Committed => {
                let idle = TransactionState::Idle;
                let message = "the statement was committed on the leader, but its result was lost";
                let error = Error::new(ErrorKind::OutcomeUnknown, message);
                let error = self.lose_remote(local, error, idle, held);
                let response = work.response_of_commit().ok_or(error)?;
                return Ok(Some((response, None)));
            }
        };
        if failure.is_none() && !is_bound {
            self.reset();
            self.refusals += 1;
            let rpc = local.components().rpc.clone();
            let pause = rpc.pause(self.destination.shard);
            return (local.engine_mut().wait_until(pause, None).await).map(|_| None);
        }
        // A failed commit has ended its transaction, and leaves nothing to abort.
        let aborted = match work.response_of_commit() {
            Some(_) => TransactionState::Idle,
            None => state,
        };
        let error = failure.unwrap_or_else(transaction_lost);
        Err(self.lose_remote(local, error, aborted, held))
    }

    /// Returns whether the session now has a remote session on the leader.
    async fn connect(&mut self, local: &mut LocalSession, deadline: Deadline) -> Result<bool> {
        assert!(matches!(self.location, Location::Local(_)), "invariant 1");
        deadline.check(A_LEADER)?;
        if self.follow_database(local)? {
            return Ok(false);
        }
        // What the session committed while this node led must come before what it sends now.
        local.engine_mut().wait_for_own_commits().await?;
        let destination = self.destination;
        if (self.location.remote()).is_some_and(|remote| remote.serves(destination)) {
            return Ok(true);
        }
        self.reset();
        // Without a copy on this node, the remote session runs the client's reads too.
        let serves_reads = destination.copy.is_some() && !local.has_copy();
        let rpc = local.components().rpc.clone();
        // A transaction on a copy that has moved may have to continue in another shard that this node leads.
        let connect = rpc.try_connect(destination.shard, serves_reads);
        let stream = local.engine_mut().wait_until(connect, deadline.expiry());
        let Some(stream) = stream.await?.ok_or_else(|| deadline.expired(A_LEADER))? else {
            self.refusals += 1;
            return Ok(false);
        };
        let database = local.engine().database();
        let open = Open {
            identity: local.identity().clone(),
            database: database.name().to_owned(),
            database_id: database.database_id(),
            destination,
            serves_reads,
        };
        self.location = Location::Local(Some(RemoteHandle::open(stream, &open)));
        Ok(true)
    }

    /// Takes over the state in which the leader has left the session. Any transaction is now the leader's.
    fn adopt_remote_state(&mut self, local: &mut LocalSession, executed: &Executed) {
        let engine = local.engine_mut();
        engine.rollback();
        engine.restore_session_state(&executed.session_state);
        self.location.update();
        if !local.has_copy() {
            local.observe_commit(executed.applied_commit);
        }
        if let Some(identity) = &executed.identity {
            local.set_identity(identity.clone());
        }
    }

    /// Closes a remote session that cannot go on, and aborts a transaction of the kind `aborted` (invariant 4).
    /// Returns the error for the client.
    fn lose_remote(
        &mut self,
        local: &mut LocalSession,
        error: Error,
        aborted: TransactionState,
        held: TransactionStatus,
    ) -> Error {
        self.reset();
        local.engine_mut().rollback();
        local.engine_mut().apply_remote_rollback();
        if held.has_temp_objects || held.has_locks() {
            let ended = match held.has_temp_objects {
                true => self.end(local, TEMP_OBJECTS_ON_LOST_LEADER),
                false => self.end(local, LOCKS_LOST),
            };
            return match error.kind() {
                // The client must still learn that its write may have committed.
                ErrorKind::OutcomeUnknown => error,
                _ => ended,
            };
        }
        local.engine_mut().abort_with(error.clone(), aborted);
        error
    }
}

/// Prepares to forward work that this node has refused (invariant 1). `before` is the state in which an idle
/// session began the attempt. An open transaction goes along with the work, unless it has written here.
fn undo_attempt(
    local: &mut LocalSession,
    before: Option<SessionState>,
    refusal: Error,
) -> Result<()> {
    let engine = local.engine_mut();
    match before {
        Some(session_state) => {
            engine.rollback();
            // The receipt covers what the attempt saw, of which the client hears nothing.
            engine.take_receipt();
            engine.restore_session_state(&session_state);
            Ok(())
        }
        None if engine.can_transfer() => Ok(()),
        None => Err(refusal),
    }
}

fn not_resent() -> Error {
    let message = "the leader was lost while it had this request, which did not commit; it was not sent \
                   to the next leader, in case it was the cause";
    Error::new(ErrorKind::NotLeader, message)
}
