//! The cache as protocols see it: with a user's rights, in the database that holds it, and kept tidy.

mod gathering;
mod home;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
pub use dolerite_services::cache::{
    Batch, Command, DATABASES, ExpireIf, HashAction, KeyAction, Kind, LONGEST_NAME, Lifetime,
    Outcome, Parts, Refusal, Reply, Scan, Set, SetAnswer, Watch, matches_pattern, now,
    parse_integer,
};
use dolerite_services::cache::{Cache, Options, Outlook};
use dolerite_store::Database;
use futures_timer::Delay;
use parking_lot::Mutex;

use crate::catalog::confirm_drop;
use crate::monitor;
use crate::routing::{Answer, Call, mismatch};
use crate::{Error, ErrorKind, Hangup, Identity, Node, Receipt, Result, Session, yield_now};
use dolerite_runtime::loop_index;

/// How often the leader looks for expired keys.
const TIDY_INTERVAL: Duration = Duration::from_millis(500);

/// Which database is the cache's, and what is kept for each database that has been used as such. There
/// is more than one only after a drop, or if another node has been given another name.
pub(crate) struct Home {
    choice: home::Choice,
    caches: Mutex<Vec<(Weak<Database>, Arc<Cache>)>>,
    door: gathering::Door,
}

impl Home {
    pub fn new(database: Option<&str>) -> Self {
        Self {
            choice: home::Choice::new(database),
            caches: Mutex::default(),
            door: gathering::Door::default(),
        }
    }
}

/// What the last tidying of a database came to.
#[derive(Default)]
struct Tidied {
    /// With the database's id.
    outlook: Option<(u64, Outlook)>,
    has_failed: bool,
}

/// One client's way to the cache.
pub struct CacheSession {
    session: Session,
    /// It is in `app` only for as long as the cache's tables are.
    may_leave: bool,
}

impl Node {
    pub async fn open_cache(self: &Arc<Self>, identity: &Identity) -> Result<CacheSession> {
        let database = self.cache_database().await?;
        Ok(CacheSession {
            session: self.connect(identity, database).await?,
            may_leave: self.may_cache_leave(database),
        })
    }

    fn cache_in(&self, database: &Arc<Database>) -> Arc<Cache> {
        let (mut caches, wanted) = (self.cache.caches.lock(), Arc::downgrade(database));
        if let Some((_, cache)) = caches.iter().find(|(one, _)| one.ptr_eq(&wanted)) {
            return cache.clone();
        }
        caches.retain(|(one, _)| one.upgrade().is_some_and(|one| !one.is_dropped()));
        let limits = self.limits();
        let options = Options {
            max_size: limits.cache_max,
            hot_memory: limits.cache_hot_memory,
            max_message: limits.max_message,
        };
        let cache = Arc::new(Cache::new(database, options, self.engine.lanes()));
        caches.push((wanted, cache.clone()));
        cache
    }

    /// Runs for as long as the node does.
    pub(crate) async fn tidy_cache(self: Arc<Self>) {
        let mut tidied = HashMap::new();
        loop {
            Delay::new(TIDY_INTERVAL).await;
            for name in self.possible_cache_databases() {
                self.tidy_cache_in(name, tidied.entry(name).or_default())
                    .await;
            }
        }
    }

    async fn tidy_cache_in(&self, name: &str, last: &mut Tidied) {
        let home = (self.client_database(name)).map(|placement| self.home_for(&placement, 0));
        let Ok((_, Some(engine), database)) = home else {
            return;
        };
        let leads = || engine.shard().leader_term().is_some() && database.check_ownership().is_ok();
        let is_settled = |(id, outlook): (u64, Outlook)| {
            id == database.id() && outlook.is_as_of(database.commit_number()) && !outlook.is_due()
        };
        if !leads() || last.outlook.is_some_and(is_settled) {
            return;
        }
        let outlook = self
            .tidy_cache_now(&mut engine.session_on(&database, loop_index()))
            .await;
        if let Err(error) = &outlook
            && !last.has_failed
            && leads()
        {
            tracing::warn!("cannot reclaim the cache's keys: {error}");
        }
        last.has_failed = outlook.is_err();
        last.outlook = outlook.ok().map(|outlook| (database.id(), outlook));
    }

    async fn tidy_cache_now(&self, session: &mut dolerite_engine::Session) -> Result<Outlook> {
        let lane = session.lane();
        if let Some(outlook) = Outlook::without_cache(session).await? {
            return Ok(outlook);
        }
        let cache = self.cache_in(session.database());
        // Keys that expire meanwhile wait for the next time, so that they go many to a commit.
        loop {
            let outlook = cache.outlook(session, lane).await?;
            if !outlook.is_due() {
                return Ok(outlook);
            }
            let has_more = cache.tidy(session).await?;
            if let Some(receipt) = session.take_receipt() {
                receipt.durable().await?;
            }
            if !has_more {
                return Ok(outlook);
            }
            yield_now().await;
        }
    }
}

impl Session {
    /// The cache in the session's database, and the loop whose copies the session uses.
    #[inline]
    fn cache(&mut self) -> (&Cache, usize, &mut dolerite_engine::Session) {
        if self.cache.is_none() {
            self.cache = Some(self.node().cache_in(self.engine.database()));
        }
        let cache = self.cache.as_deref().expect("it was just found");
        (cache, self.engine.lane(), &mut self.engine)
    }

    pub(crate) async fn run_cache_here(&mut self, batch: &Batch) -> Result<Outcome> {
        self.engine.database().check_ownership()?;
        let writes = batch.writes();
        if !writes {
            if batch.needs_leader() && self.engine.shard().leader_term().is_none() {
                return Err(dolerite_store::Error::NotLeader.into());
            }
            self.before_read().await?;
        }
        self.check_rights()?;
        if let Some(outcome) = self.write_in_company(batch).await {
            return outcome;
        }
        let (cache, lane, engine) = self.cache();
        let outcome = match writes {
            true => cache.write(engine, batch).await,
            false => cache.read(engine, lane, batch).await,
        };
        self.confirmed(outcome).await
    }

    async fn confirmed<T>(&mut self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(error) => Err(Box::pin(confirm_drop(self.engine.database(), error)).await),
            good => good,
        }
    }
}

impl CacheSession {
    /// For its rights and its settings.
    pub fn session(&mut self) -> &mut Session {
        &mut self.session
    }

    /// Whether the next command needs a new session.
    pub fn is_outdated(&mut self) -> bool {
        let (node, here) = (self.session.node(), self.session.engine.database().name());
        let has_left = self.may_leave && node.known_cache_database().is_some_and(|now| now != here);
        has_left || self.session.is_dropped()
    }

    /// Bounds each wait for the write lock or for a leader from now on. Zero is no bound.
    #[inline]
    pub fn limit_wait(&mut self, limit: Duration) {
        self.session.engine.settings.lock_timeout = limit;
    }

    /// Stops a long command whose client has gone.
    pub fn watch(&mut self, hangup: Hangup) {
        self.session.watch(hangup);
    }

    /// Every wait on the client's socket goes through here.
    pub async fn wait_for_client<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        self.session.wait_for_client(future).await
    }

    /// Fails as a write would, if the user may not.
    pub async fn check_may_write(&mut self) -> Result<()> {
        if self.session.check_may_write().is_ok() {
            return Ok(());
        }
        // This node may have yet to hear of the right.
        if self.session.is_stale() {
            Box::pin(self.session.pass_barrier_briefly()).await;
        }
        self.session.check_may_write()
    }

    /// Runs `batch` as one transaction, on the leader if need be. The outcome, good or bad, waits for
    /// [`Self::take_receipt`].
    pub async fn run(&mut self, batch: &Arc<Batch>) -> Result<Outcome> {
        self.session.meter.begin(monitor::WorkKind::Cache);
        let outcome = self.run_anywhere(batch).await;
        self.session.meter.end_with(&outcome);
        self.count_commands(outcome.as_ref().map_or(0, |outcome| outcome.replies.len()));
        outcome
    }

    #[inline]
    fn count_commands(&self, count: usize) {
        self.session.node().monitor.count_cache_commands(count);
    }

    /// Otherwise the nodes of a cluster would each keep a cache of their own.
    async fn check_still_here(&mut self) -> Result<()> {
        let (node, here) = (self.session.node(), self.session.engine.database().name());
        match node.cache_database().await? {
            now if now == here => Ok(()),
            now => Err(Error::new(
                ErrorKind::UnknownDatabase,
                format!("the cache is now in database \"{now}\"; send the command again"),
            )),
        }
    }

    async fn run_anywhere(&mut self, batch: &Arc<Batch>) -> Result<Outcome> {
        if self.may_leave {
            self.check_still_here().await?;
        }
        if !batch.needs_leader() {
            self.session.find_home()?;
            let outcome = self.session.run_cache_here(batch).await;
            if let Some(outcome) = self.session.unless_left(outcome)? {
                return Ok(outcome);
            }
        }
        match self.session.on_leader(Call::Cache(batch.clone())).await? {
            Answer::Cache(outcome) => Ok(outcome),
            _ => Err(mismatch()),
        }
    }

    /// Replies since the last call must stay in the server until this is durable.
    pub fn take_receipt(&mut self) -> Option<Receipt> {
        self.session.take_receipt()
    }

    /// Shows `answer` a string's value, if this core has a copy of it. Call it only when all of the
    /// session's receipts have been waited for.
    #[inline]
    pub fn get_copy<T>(
        &mut self,
        name: (u8, &[u8]),
        answer: impl FnOnce(Option<&[u8]>) -> T,
    ) -> Option<T> {
        if self.session.is_stale() || self.session.check_rights().is_err() {
            return None;
        }
        let (cache, lane, engine) = self.session.cache();
        let copy = cache.get_copy((lane, engine.database().commit_number()), name, answer);
        copy.inspect(|_| self.count_commands(1))
    }

    /// Reads a string by its database and key, and leaves a copy for [`Self::get_copy`]. Call it only when
    /// that may be called.
    pub async fn get(&mut self, name: (u8, &[u8])) -> Result<Reply> {
        if self.may_leave {
            self.check_still_here().await?;
        }
        self.session.find_home()?;
        let reply = self.get_here(name).await;
        if let Some(reply) = self.session.unless_left(reply)? {
            return Ok(reply);
        }
        let get = Batch::of(
            name.0,
            Command::OnKey(Bytes::copy_from_slice(name.1), KeyAction::Get),
        );
        Box::pin(self.run(&get.into()))
            .await?
            .replies
            .pop()
            .ok_or_else(mismatch)
    }

    async fn get_here(&mut self, name: (u8, &[u8])) -> Result<Reply> {
        let was_stale = self.session.is_stale();
        self.session.before_read().await?;
        self.session.check_rights()?;
        let copy = |value: Option<&[u8]>| value.map(Bytes::copy_from_slice).into();
        if was_stale && let Some(reply) = self.get_copy(name, copy) {
            return Ok(reply);
        }
        let (cache, lane, engine) = self.session.cache();
        let reply = cache.get(engine, lane, name).await;
        self.count_commands(1);
        self.session.confirmed(reply).await
    }

    /// Whether a key of this name, with a value of this length, may be stored.
    pub fn check_size(&mut self, name: &[u8], length: usize) -> std::result::Result<(), Refusal> {
        self.session.cache().0.check_size(name, length)
    }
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
