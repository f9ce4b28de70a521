//! Past states of databases, for `BEGIN AS OF` and for branches.
//!
//! A past state is rebuilt from a backup. Each shard has its own, so for a database that has moved, this module
//! works out which shards' backups to search, and in what order.

use std::sync::Arc;

use dolerite_archive::{
    Bucket, CopyRecord, DatabaseRef, Error as ArchiveError, HistoryReader, HistorySource, Point,
};
use dolerite_engine::{Error, ErrorKind, Result, Session};
use dolerite_platform::clock;
use dolerite_store::history::PastState;
use dolerite_store::{Database, DatabaseId, Ownership};

use crate::accounts::Accounts;
use crate::cluster_view::ClusterView;
use crate::error::{denied, from_archive, invalid, unknown_database};
use crate::identity::Identity;
use crate::placement::Placements;
use crate::tasks::run_on_thread;

/// One shard's backup, and the copy of a database to look for in it.
type Candidate = (HistorySource, DatabaseRef);

pub(crate) struct History {
    /// The backup's bucket and its reader. A server without a backup has no history.
    pub backup: Option<(Bucket, Arc<HistoryReader>)>,
    pub view: Arc<ClusterView>,
    pub placements: Arc<Placements>,
    pub accounts: Arc<Accounts>,
    /// One past state is rebuilt at a time. Sessions queue for this lock, rather than each on a thread.
    pub rebuilding: Arc<tokio::sync::Mutex<()>>,
}

impl History {
    pub fn is_kept(&self) -> bool {
        self.backup.is_some()
    }

    fn backup(&self) -> Result<&(Bucket, Arc<HistoryReader>)> {
        let message = "this server keeps no history; start it with --backup, such as \
                       --backup file:///var/backups/dolerite";
        self.backup.as_ref().ok_or_else(|| invalid(message))
    }

    /// Gives the session's database as it was at `point`. A user who is no superuser can go back only as far as their
    /// grant, since what was deleted before that was never theirs to read.
    pub async fn for_session(
        &self,
        session: &mut Session,
        identity: &Identity,
        point: Point,
    ) -> Result<Arc<PastState>> {
        let (bucket, _) = self.backup()?;
        let database = session.database().clone();
        if database.is_always_empty() {
            // The backup may have a database of that name, which is not this session's to read.
            return Err(unknown_database(database.name()));
        }
        let granted_at = self.accounts.granted_at(identity, database.database_id())?;
        let past = self.of_database(&database, point);
        let Some(granted_at) = granted_at else {
            return wait_for_history(session, past).await;
        };
        let too_early = || {
            denied(&format!(
                "read that far back: this user was granted the database at {}, at commit {}",
                granted_at.time, granted_at.commit
            ))
        };
        match point {
            Point::Time(time) if time < granted_at.time => return Err(too_early()),
            Point::Commit(commit) if commit < granted_at.commit => return Err(too_early()),
            _ => {}
        }
        let hide_bucket = |error: Error| {
            let message = error.message().replace(&bucket.url(), "(backup)");
            Error::new(error.kind(), message)
        };
        let past = wait_for_history(session, past).await.map_err(hide_bucket)?;
        if past.database().commit_number() < granted_at.commit {
            return Err(too_early());
        }
        Ok(past)
    }

    async fn of_database(&self, database: &Arc<Database>, point: Point) -> Result<Arc<PastState>> {
        let (_, reader) = self.backup()?;
        if let Some(past) = reader.cached(database.copy_id(), point)
            && past.ownership() != Ownership::Arriving
        {
            return Ok(past);
        }
        if self.view.is_sharded() {
            return self
                .of_name(database.name(), Some(database.database_id()), point)
                .await;
        }
        let present = DatabaseRef::Present(database.clone());
        let candidate = self.in_system_shard(present, point).await?;
        self.rebuild(database.name(), Vec::from_iter(candidate), point)
            .await
    }

    /// Gives the database `database_id` as it was at `point`, or without an id, whichever database had `name` then.
    pub async fn of_name(
        &self,
        name: &str,
        database_id: Option<DatabaseId>,
        point: Point,
    ) -> Result<Arc<PastState>> {
        self.backup()?;
        let mut records = self.placements.history_of(name)?;
        match (database_id, point) {
            (Some(id), _) => records.retain(|record| record.database_id == id),
            // Every database counts its commits from 1, so a number means the latest one.
            (None, Point::Commit(_)) => records.truncate(1),
            (None, _) => {}
        }
        let mut candidates = Vec::new();
        for record in &records {
            let copies = match point {
                Point::Commit(commit) => record.copy_records_with(commit),
                _ => record.copy_records().collect(),
            };
            for copy in copies {
                candidates.push(self.candidate(name, copy).await?);
            }
        }
        // No table lists the databases that were dropped before there were shards.
        if database_id.is_none() && (candidates.is_empty() || !matches!(point, Point::Commit(_))) {
            let any_of_name = DatabaseRef::Named(name.to_owned(), None);
            candidates.extend(self.in_system_shard(any_of_name, point).await?);
        }
        self.rebuild(name, candidates, point).await
    }

    /// Prefers this node's replica of the copy's shard, if that is far enough along, since its log has the entries
    /// that have yet to be shipped.
    async fn candidate(&self, name: &str, copy: CopyRecord) -> Result<Candidate> {
        let CopyRecord { shard, id, .. } = copy;
        let local = self.view.served_here(shard);
        let index = match (copy.last_index, &local) {
            (Some(index), _) => index,
            (None, Some(local)) => self.placements.local_status(local, id).await?.index,
            (None, None) => self.placements.leader_status(shard, id).await?.index,
        };
        let local = local.filter(|local| local.shard().applied_index() >= index);
        let source = match local.as_ref().and_then(|local| local.backup()) {
            Some(backup) => HistorySource::Local(backup.clone()),
            None => {
                let (bucket, _) = self.backup()?;
                HistorySource::Archive(bucket.of_shard(self.view.layout_id(), shard), index)
            }
        };
        let database = match local.and_then(|local| local.shard().database_by_id(id)) {
            Some(present) => DatabaseRef::Present(present),
            None => DatabaseRef::Named(name.to_owned(), Some(id)),
        };
        Ok((source, database))
    }

    async fn in_system_shard(
        &self,
        database: DatabaseRef,
        point: Point,
    ) -> Result<Option<Candidate>> {
        // The state is cached for all sessions, so even one that reads locally must not take it from a short log.
        if !matches!(point, Point::Commit(_)) {
            self.accounts.catch_up().await?;
        }
        let backup = self.view.shards().system().backup().cloned();
        Ok(backup.map(|backup| (HistorySource::Local(backup), database)))
    }

    /// The rebuilding goes on if the caller is dropped, so that what it has fetched is there for the next attempt.
    async fn rebuild(
        &self,
        name: &str,
        candidates: Vec<Candidate>,
        point: Point,
    ) -> Result<Arc<PastState>> {
        let reader = self.backup()?.1.clone();
        let guard = self.rebuilding.clone().lock_owned().await;
        let work = move || {
            let _guard = guard;
            first_with_point(&reader, &candidates, point).map_err(from_archive)
        };
        run_on_thread("history", work)
            .await?
            .ok_or_else(|| unknown_database(name))
    }
}

/// Rebuilds the state from the first candidate that covers `point`. If none does, this fails with the first
/// candidate's reason, and it gives `None` if there are no candidates.
fn first_with_point(
    reader: &HistoryReader,
    candidates: &[Candidate],
    point: Point,
) -> std::result::Result<Option<Arc<PastState>>, ArchiveError> {
    let mut first_failure = None;
    // Whether the copy that was tried last was still being moved into its shard at the point.
    let mut was_arriving = false;
    // Whether the history of a later copy is missing.
    let mut has_gap = false;
    for (source, database) in candidates {
        let mut state = reader.state_at(source, database, point);
        let is_absent = matches!(state, Err(ArchiveError::Absent(_)));
        if was_arriving && is_absent && matches!(point, Point::Time(_)) {
            // The shards' clocks differ: by that of the move's source, the copy had gone already.
            state = reader.state_at(source, database, Point::Latest);
        }
        was_arriving = state
            .as_ref()
            .is_ok_and(|past| past.ownership() == Ownership::Arriving);
        match state {
            Ok(_) if was_arriving => {}
            // The database went on in a shard whose history is missing, so this is not its state at the point.
            Ok(past) if has_gap && past.ownership() == Ownership::Departed => break,
            Err(error @ ArchiveError::Absent(_)) => first_failure = first_failure.or(Some(error)),
            Err(error @ (ArchiveError::NotKept(_) | ArchiveError::UnknownDatabase(_))) => {
                has_gap = true;
                first_failure = first_failure.or(Some(error));
            }
            outcome => return outcome.map(Some),
        }
    }
    match first_failure {
        Some(error) => Err(error),
        None if was_arriving => Err(ArchiveError::NotKept(
            "the database was moving between shards at that point".to_owned(),
        )),
        None => Ok(None),
    }
}

/// Waits for `work` until the session's statement is cancelled or times out.
pub(crate) async fn wait_for_history<T>(
    session: &mut Session,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let timeout = session.settings.statement_timeout;
    let deadline = clock::now()
        .checked_add(timeout)
        .filter(|_| !timeout.is_zero());
    let message = "canceling statement: it waited for the database's history (statement_timeout)";
    let outcome = session.wait_until(work, deadline).await?;
    outcome.ok_or_else(|| Error::new(ErrorKind::StatementTimeout, message))?
}
