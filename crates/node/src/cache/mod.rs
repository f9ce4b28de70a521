//! The cache as the protocols see it: with a user's rights, in the database that holds it, and on the right node.
//! [`dolerite_services::cache`] has the commands themselves.

mod databases;
pub(crate) mod location;
mod write_batch;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dolerite_cluster::ClusterVersion;
use dolerite_engine::{Error, ErrorKind, Result, TransactionState};
use dolerite_services::cache::Options;
pub use dolerite_services::cache::{
    Batch, Command, DATABASES, ExpireIf, HashAction, KeyAction, Kind, LONGEST_NAME, Lifetime,
    Outcome, Parts, Refusal, Reply, Scan, Set, SetAnswer, Watch, matches_pattern, now,
    parse_integer,
};
use serde::{Deserialize, Serialize};

use crate::config::Limits;
use crate::identity::Identity;
use crate::local_session::{Attempt, AttemptError, LocalSession};
use crate::monitor::WorkKind;
use crate::placement::Placements;
use crate::routing::{CommitTracking, Service, Work};
use crate::session::{Session, Sessions};
use databases::{DatabaseCache, DatabaseCaches};
pub(crate) use location::CacheLocation;
use write_batch::{WriteBatcher, single_set};

pub struct CacheService {
    sessions: Arc<Sessions>,
    location: Arc<CacheLocation>,
    databases: DatabaseCaches,
    batcher: WriteBatcher,
}

impl CacheService {
    pub(crate) fn start(
        sessions: Arc<Sessions>,
        location: Arc<CacheLocation>,
        limits: &Limits,
        loop_count: usize,
    ) -> Arc<Self> {
        let options = Options {
            max_size: limits.cache_max,
            hot_memory: limits.cache_hot_memory,
            max_message: limits.max_message,
        };
        let service = Arc::new(Self {
            sessions,
            location,
            databases: DatabaseCaches::new(options, loop_count),
            batcher: WriteBatcher::default(),
        });
        service.sessions.server().register::<RunBatch<'_>>(&service);
        service
    }

    /// Deletes expired and evicted keys until the task is cancelled.
    pub(crate) async fn maintain(self: Arc<Self>, placements: Arc<Placements>) {
        self.databases.maintain(&self.location, &placements).await;
    }

    pub async fn open(self: &Arc<Self>, identity: &Identity) -> Result<CacheSession> {
        let database = self.location.find().await?;
        Ok(CacheSession {
            session: self.sessions.connect(identity, database).await?,
            needs_tables: self.location.depends_on_tables(database),
            service: self.clone(),
        })
    }

    #[inline]
    fn cache_of<'a>(
        &self,
        session: &'a mut LocalSession,
    ) -> (&'a DatabaseCache, &'a mut dolerite_engine::Session) {
        session.attachment(|database| self.databases.of(database))
    }

    async fn write(&self, work: &RunBatch<'_>, session: &mut LocalSession) -> Result<Response> {
        // A forwarded write needs a commit of its own, which carries its request id.
        if let Some(command) = single_set(&work.batch)
            && session.engine().request.is_none()
            && session.check_may_write().is_ok()
        {
            let (cache, engine) = self.cache_of(session);
            let shared = self
                .batcher
                .write(cache, engine, command, work.needs_tables);
            if let Some(share) = shared.await {
                if let Some(receipt) = share.receipt {
                    engine.read_after(&receipt);
                    session.hold_replies_for(receipt);
                }
                return share.outcome.map(Some);
            }
        }
        let (cache, engine) = self.cache_of(session);
        cache.write(engine, &work.batch, work.needs_tables).await
    }

    async fn read(&self, work: &RunBatch<'_>, session: &mut LocalSession) -> Result<Response> {
        let (cache, engine) = self.cache_of(session);
        if work.needs_tables && !Box::pin(cache.has_tables(engine)).await? {
            return Ok(None);
        }
        let loop_index = engine.loop_index();
        let outcome = cache.keys.read(engine, loop_index, &work.batch);
        outcome.await.map(Some)
    }
}

/// The response to a batch is `None` if the cache has left the session's database.
type Response = Option<Outcome>;

/// Runs commands as one transaction.
#[derive(Serialize, Deserialize)]
pub(crate) struct RunBatch<'a> {
    batch: Cow<'a, Batch>,
    /// The cache was found in this database by its tables. Once those are gone other nodes use another database,
    /// so creating them again would split the cache in two.
    needs_tables: bool,
}

impl Work for RunBatch<'_> {
    type Response = Response;
    const TAG: &'static str = "cache.run";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    /// A client that leaves sooner may just not want the reply.
    const ABANDON_AFTER: Option<Duration> = Some(Duration::from_millis(500));

    fn commit_tracking(&self, _: TransactionState) -> CommitTracking {
        CommitTracking::only_if(self.batch.writes())
    }
}

impl Service<RunBatch<'_>> for CacheService {
    type Output = Response;

    async fn run(&self, work: &RunBatch<'_>, session: &mut LocalSession) -> Attempt<Response> {
        let writes = work.batch.writes();
        if writes {
            session.before_write().await?;
            session.check_ownership()?;
        } else {
            if work.batch.needs_leader() {
                session.check_is_leader()?;
            }
            session.before_read().await?;
        }
        session.check_rights()?;
        let outcome = match writes {
            true => self.write(work, session).await,
            false => self.read(work, session).await,
        };
        Ok(session.confirm_drop(outcome).await?)
    }
}

/// One client's session on the cache.
pub struct CacheSession {
    session: Session,
    service: Arc<CacheService>,
    /// The cache is in the session's database only for as long as its tables are.
    needs_tables: bool,
}

impl AsRef<Session> for CacheSession {
    fn as_ref(&self) -> &Session {
        &self.session
    }
}

impl AsMut<Session> for CacheSession {
    fn as_mut(&mut self) -> &mut Session {
        &mut self.session
    }
}

impl CacheSession {
    /// Whether the next command needs a new session, because the cache is now in another database.
    pub fn is_outdated(&mut self) -> bool {
        let known = || self.service.location.known();
        let has_moved =
            self.needs_tables && known().is_some_and(|now| now != self.session.database());
        has_moved || self.session.is_dropped()
    }

    /// Bounds each wait for the write lock or for a leader from now on. Zero is no bound.
    #[inline]
    pub fn limit_wait(&mut self, limit: Duration) {
        self.session.local().engine_mut().settings.lock_timeout = limit;
    }

    /// Fails as a write would, if the user may not write.
    pub async fn check_may_write(&mut self) -> Result<()> {
        let local = self.session.local();
        if local.check_may_write().is_err() {
            local.before_write().await?;
        }
        local.check_may_write()
    }

    /// Checks whether a key of this name, with a value of this length, may be stored.
    pub fn check_size(&mut self, name: &[u8], length: usize) -> std::result::Result<(), Refusal> {
        let (cache, _) = self.service.cache_of(self.session.local());
        cache.keys.check_size(name, length)
    }

    /// Runs `batch` as one transaction, on the leader if need be. The result, good or bad, must wait for
    /// [`Session::take_receipt`].
    pub async fn run(&mut self, batch: &Batch) -> Result<Outcome> {
        self.session.local().meter().begin(WorkKind::Cache);
        let outcome = self.run_unmetered(batch).await;
        self.session.local().meter().end_with(&outcome);
        self.count_commands(outcome.as_ref().map_or(0, |outcome| outcome.replies.len()));
        outcome
    }

    async fn run_unmetered(&mut self, batch: &Batch) -> Result<Outcome> {
        if self.needs_tables {
            self.check_location().await?;
        }
        let work = RunBatch {
            batch: Cow::Borrowed(batch),
            needs_tables: self.needs_tables,
        };
        if let Some(outcome) = self.session.call(&*self.service, &work).await? {
            return Ok(outcome);
        }
        self.service.location.forget();
        Err(cache_moved(self.service.location.find().await?))
    }

    async fn check_location(&mut self) -> Result<()> {
        match self.service.location.find().await? {
            now if now == self.session.database() => Ok(()),
            now => Err(cache_moved(now)),
        }
    }

    #[inline]
    fn count_commands(&mut self, count: usize) {
        let monitor = &self.session.local().components().monitor;
        monitor.count_cache_commands(count);
    }

    /// Passes a string's value to `answer`, if this event loop has a current copy of it in memory. Call it only
    /// when all of the session's receipts have been waited for.
    #[inline]
    pub fn get_copy<T>(
        &mut self,
        name: (u8, &[u8]),
        answer: impl FnOnce(Option<&[u8]>) -> T,
    ) -> Option<T> {
        let local = self.session.local();
        if local.needs_barrier() || local.check_rights().is_err() {
            return None;
        }
        let (cache, engine) = self.service.cache_of(local);
        let snapshot = (engine.loop_index(), engine.database().commit_number());
        let copy = cache.keys.get_copy(snapshot, name, answer);
        copy.inspect(|_| self.count_commands(1))
    }

    /// Reads a string by its numbered database and key, and leaves a copy for [`Self::get_copy`]. Call it only when
    /// that may be called.
    pub async fn get(&mut self, name: (u8, &[u8])) -> Result<Reply> {
        if self.needs_tables {
            self.check_location().await?;
        }
        self.session.follow_database()?;
        match self.get_here(name).await {
            Ok(Some(reply)) => return Ok(reply),
            Err(AttemptError::Failed(error)) => return Err(error),
            Ok(None) | Err(AttemptError::NotHere(_)) => {}
        }
        let key = Bytes::copy_from_slice(name.1);
        let get = Batch::of(name.0, Command::OnKey(key, KeyAction::Get));
        let mut outcome = Box::pin(self.run(&get)).await?;
        let no_reply = || Error::new(ErrorKind::Internal, "the leader sent no reply to GET");
        outcome.replies.pop().ok_or_else(no_reply)
    }

    /// Gives `None` if the cache has left the session's database.
    async fn get_here(&mut self, name: (u8, &[u8])) -> Attempt<Option<Reply>> {
        let local = self.session.local();
        let could_not_use_copy = local.needs_barrier();
        local.before_read().await?;
        local.check_rights()?;
        let copy = |value: Option<&[u8]>| value.map(Bytes::copy_from_slice).into();
        if could_not_use_copy && let Some(reply) = self.get_copy(name, copy) {
            return Ok(Some(reply));
        }
        let (cache, engine) = self.service.cache_of(self.session.local());
        if self.needs_tables && !Box::pin(cache.has_tables(engine)).await? {
            return Ok(None);
        }
        let loop_index = engine.loop_index();
        let reply = cache.keys.get(engine, loop_index, name).await;
        self.count_commands(1);
        Ok(Some(self.session.local().confirm_drop(reply).await?))
    }
}

fn cache_moved(database: &str) -> Error {
    let message = format!("the cache is now in database \"{database}\"; send the command again");
    Error::new(ErrorKind::UnknownDatabase, message)
}
