//! Past states and branches. The work runs on a thread of its own, so that a session can stop waiting for it.

use std::sync::Arc;
use std::time::Instant;

use dolerite_archive::{CopyRecord, Error as Archive, Point, Provenance, Subject};
use dolerite_store::Ownership;
use dolerite_store::history::Past;

use super::{History, from_archive};
use crate::accounts::denied;
use crate::databases::{is_reserved, unknown_database};
use crate::node::no_thread;
use crate::transfer::Original;
use crate::{Error, ErrorKind, Node, Result, Session};

/// One shard's history, and what to look for in it.
type Lead = (Provenance, Subject);

impl Node {
    fn history(&self) -> Result<&History> {
        let message = "this server keeps no history; start it with --backup, such as \
                       --backup file:///var/backups/dolerite";
        (self.history.as_deref()).ok_or_else(|| Error::new(ErrorKind::Invalid, message))
    }

    /// Where to look for a point of the database `database_id`, or of whichever had the name, in order.
    async fn leads_to(
        self: &Arc<Self>,
        name: &str,
        database_id: Option<u64>,
        point: Point,
    ) -> Result<Vec<Lead>> {
        let history = self.history()?;
        let mut databases = self.databases(name)?;
        match (database_id, point) {
            (Some(database_id), _) => databases.retain(|one| one.database_id == database_id),
            (None, Point::Commit(_)) => databases.truncate(1),
            (None, _) => {}
        }
        let mut leads = Vec::new();
        for resident in &databases {
            let copy_records = match point {
                Point::Commit(commit) => resident.copy_records_with(commit),
                _ => resident.copy_records().collect(),
            };
            for CopyRecord {
                shard,
                id,
                last_index,
                ..
            } in copy_records
            {
                let mut held = self.served_here(shard);
                let index = match (last_index, &held) {
                    (Some(index), _) => index,
                    (None, Some(held)) => self.look(held, id).await?.index,
                    (None, None) => self.look_elsewhere(shard, id).await?.index,
                };
                held = held.filter(|held| held.shard().commit_index() >= index);
                let present = held
                    .as_ref()
                    .and_then(|held| held.shard().database_by_id(id));
                let archive = || {
                    Provenance::Archive(
                        history.backup.bucket.of_shard(self.layout_id(), shard),
                        index,
                    )
                };
                leads.push((
                    held.and_then(|held| held.backup)
                        .map_or_else(archive, Provenance::Here),
                    present.map_or_else(
                        || Subject::Named(name.to_owned(), Some(id)),
                        Subject::Present,
                    ),
                ));
            }
        }
        // No table lists what was dropped before there were shards.
        if database_id.is_none() && (leads.is_empty() || !matches!(point, Point::Commit(_))) {
            let subject = Subject::Named(name.to_owned(), None);
            leads.extend(self.lead_in_first_shard(subject, point).await?);
        }
        Ok(leads)
    }

    async fn lead_in_first_shard(&self, subject: Subject, point: Point) -> Result<Option<Lead>> {
        // The state is cached for all sessions, so even one that reads locally must not take it from a short log.
        if !matches!(point, Point::Commit(_)) {
            self.catch_up().await?;
        }
        let backup = self.shards.first.backup.clone();
        Ok(backup.map(|backup| (Provenance::Here(backup), subject)))
    }

    /// Sessions queue here rather than each on a thread.
    async fn visit(
        self: Arc<Self>,
        name: &str,
        leads: Vec<Lead>,
        point: Point,
    ) -> Result<Arc<Past>> {
        let turn = self.history()?.turn.clone().lock_owned().await;
        let unknown = unknown_database(name);
        on_a_thread(move || {
            let _turn = turn;
            self.history()?
                .follow(&leads, point)
                .map_err(|error| error.map_or(unknown, from_archive))
        })
        .await
    }
}

impl History {
    /// The first of `leads` that has the point. Fails with why the first did not, if there is one.
    fn follow(
        &self,
        leads: &[Lead],
        point: Point,
    ) -> std::result::Result<Arc<Past>, Option<Archive>> {
        let (mut failure, mut was_arriving, mut has_gap) = (None, false, false);
        for (provenance, subject) in leads {
            let mut visited = self.time_machine.visit(provenance, subject, point);
            if let (Err(Archive::Absent(_)), Point::Time(_), true) = (&visited, point, was_arriving)
            {
                // By the clock of the shard that it left, it had gone already.
                visited = self.time_machine.visit(provenance, subject, Point::Latest);
            }
            was_arriving = visited
                .as_ref()
                .is_ok_and(|past| past.ownership() == Ownership::Arriving);
            match visited {
                Ok(_) if was_arriving => {}
                // It went on in a shard whose history is missing, so this is not its state at that point.
                Ok(past) if has_gap && past.ownership() == Ownership::Departed => break,
                Err(
                    error
                    @ (Archive::NotKept(_) | Archive::Absent(_) | Archive::UnknownDatabase(_)),
                ) => {
                    has_gap |= !matches!(error, Archive::Absent(_));
                    failure = failure.or(Some(error));
                }
                outcome => return outcome.map_err(Some),
            }
        }
        let skipped =
            || Archive::NotKept("the database was moving between shards at that point".to_owned());
        Err(failure.or_else(|| was_arriving.then(skipped)))
    }
}

/// It goes on if the caller is dropped, so that what it fetches is there for the next try.
async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, outcome) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().name("history".to_owned());
    thread
        .spawn(|| drop(sender.send(work())))
        .map_err(no_thread)?;
    outcome.await.expect("a panic stops the process")
}

impl Session {
    /// Ends on a cancel and at the statement's time limit.
    async fn wait_for_history<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let timeout = self.engine.settings.statement_timeout;
        let limit = Instant::now()
            .checked_add(timeout)
            .filter(|_| !timeout.is_zero());
        let too_late = || {
            let message =
                "canceling statement: it waited for the database's history (statement_timeout)";
            Error::new(ErrorKind::StatementTimeout, message)
        };
        self.engine
            .wait_until(work, limit)
            .await?
            .ok_or_else(too_late)?
    }

    /// What was deleted before the user was granted the database was never theirs to read.
    pub(crate) async fn own_past(&mut self, point: Point) -> Result<Arc<Past>> {
        let (node, database_id) = (self.node().clone(), self.engine.database().database_id());
        let history = node.history()?;
        let since = (node.accounts.directory()).start_of_past(&self.identity, database_id)?;
        let Some(since) = since else {
            return self.any_past(point).await;
        };
        let too_early = || {
            denied(&format!(
                "read that far back: this user was granted the database at {}, at commit {}",
                since.time, since.commit
            ))
        };
        match point {
            Point::Time(time) if time < since.time => return Err(too_early()),
            Point::Commit(commit) if commit < since.commit => return Err(too_early()),
            _ => {}
        }
        let past = self.any_past(point).await.map_err(|error| {
            let message = error
                .message()
                .replace(&history.backup.bucket.url(), "(backup)");
            Error::new(error.kind(), message)
        })?;
        (past.database().commit_number() >= since.commit)
            .then_some(past)
            .ok_or_else(too_early)
    }

    async fn any_past(&mut self, point: Point) -> Result<Arc<Past>> {
        let (node, database) = (self.node().clone(), self.engine.database().clone());
        let cached = node.history()?.time_machine.cached(database.id(), point);
        if let Some(past) = cached.filter(|past| past.ownership() != Ownership::Arriving) {
            return Ok(past);
        }
        let visit = async {
            let (name, subject) = (database.name(), Subject::Present(database.clone()));
            let leads = match node.is_sharded() {
                true => {
                    node.leads_to(name, Some(database.database_id()), point)
                        .await?
                }
                false => Vec::from_iter(node.lead_in_first_shard(subject, point).await?),
            };
            node.clone().visit(name, leads, point).await
        };
        self.wait_for_history(visit).await
    }

    /// Creates `name` as a copy of `source`, which may have been dropped if there is a backup.
    pub(crate) async fn branch(
        &mut self,
        name: &str,
        source: &str,
        point: Option<Point>,
    ) -> Result<()> {
        let node = self.node().clone();
        node.check_may_create(&self.identity, name)?;
        dolerite_store::check_name(name)?;
        let present = node.placement(source)?;
        if present
            .as_ref()
            .is_some_and(|placement| !placement.exists())
        {
            let message = format!("database \"{source}\" is being created or dropped");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        if is_reserved(source) || present.is_none() && point.is_none() && node.history.is_none() {
            return Err(unknown_database(source));
        }
        let (place, shard) = (node.place_for_transfer()?, node.engine.shard().clone());
        self.engine.pass_read_barrier().await?;
        let copy = async {
            let database_id = match (present, point) {
                (Some(placement), None) => {
                    return match node.find_original(&placement).await? {
                        Original::Here(database) => {
                            on_a_thread(move || Ok((database.stage_copy()?, place))).await
                        }
                        Original::Elsewhere(placement_epoch, id) => {
                            let staged = shard.stage()?;
                            let page_size =
                                node.fetch_copy(placement_epoch, id, staged.file()).await?;
                            on_a_thread(move || Ok((staged.seal(page_size)?, place))).await
                        }
                    };
                }
                (Some(placement), Some(Point::Commit(_))) => Some(placement.database_id),
                _ => None,
            };
            let point = point.unwrap_or(Point::Latest);
            let leads = node.leads_to(source, database_id, point).await?;
            let past = node.clone().visit(source, leads, point).await?;
            on_a_thread(move || Ok((past.stage_in(&shard)?, place))).await
        };
        let (file, _place) = self.wait_for_history(copy).await?;
        node.create_database(&self.identity, name, Some(file)).await
    }
}
