//! Starting and stopping a node, and what protocols ask of it.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_task::Task;
use dolerite_cluster::{Cluster, Placement};
use dolerite_engine::{Engine, Statistics};
use futures_timer::Delay;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::accounts::Accounts;
use crate::clients::Clients;
use crate::folder::lock_folder;
use crate::history::{History, from_archive};
use crate::membership::start_shards;
use crate::monitor::{Frontend, Monitor, log_faults};
use crate::placement::Placements;
use crate::repair;
use crate::routing::Router;
use crate::runtime::{Admission, Listener, Runtime, current_lane};
use crate::shards::Shards;
use crate::{CancelKey, Config, Error, ErrorKind, Identity, Limits, Result, Session, Socket};

/// A data folder that has no database is given this one.
pub const FIRST_DATABASE: &str = "app";
/// A connection to SQLite is closed after between one and two of these without use.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// How long sessions have to end when the node stops.
const STOP_GRACE: Duration = Duration::from_secs(5);

pub struct Node {
    /// Shard 0's.
    pub(crate) engine: Arc<Engine>,
    pub(crate) shards: Arc<Shards>,
    pub(crate) placements: Placements,
    pub(crate) cluster: Option<Arc<Cluster>>,
    pub(crate) view: Arc<crate::cluster_view::ClusterView>,
    pub(crate) accounts: Accounts,
    pub(crate) clients: Arc<Clients>,
    pub(crate) rpc: Arc<crate::rpc::Rpc>,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) cache: crate::cache::Home,
    pub(crate) jobs: crate::jobs::Queue,
    /// `None` on a single node.
    pub(crate) router: Option<Router>,
    pub(crate) history: Option<Arc<History>>,
    /// Places for imports and exports.
    pub(crate) transfers: Arc<Semaphore>,
    limits: Limits,
    runtime: Arc<Runtime>,
    pub(crate) admission: Arc<Admission>,
    /// Listeners and chores.
    tasks: Mutex<Vec<Task<()>>>,
    _folder_lock: File,
}

impl Node {
    /// Opens the data folder, making it if need be, and recovers what it holds.
    pub fn start(config: &Config) -> Result<Arc<Self>> {
        let Config { data, limits, .. } = config;
        let folder_lock = lock_folder(data)?;
        dolerite_archive::check_not_restoring(data).map_err(from_archive)?;
        let shards = Arc::new(Shards::open(config)?);
        let history = History::new(config).map(Arc::new);
        let cluster = start_shards(config, &shards)?;
        repair::start(config, &shards, cluster.clone(), history.clone())?;
        let (threads, engine) = (config.threads.get(), shards.first.engine.clone());
        let view = Arc::new(crate::cluster_view::ClusterView::new(
            cluster.clone(),
            shards.clone(),
        ));
        let clients = Arc::<Clients>::default();
        let runtime = Arc::new(Runtime::start(threads, &limits.engine).map_err(no_thread)?);
        let rpc = crate::rpc::Rpc::new(
            view.clone(),
            shards.clone(),
            clients.clone(),
            runtime.clone(),
            limits.engine.lock_timeout,
        );
        let node = Arc::new(Self {
            accounts: repair::once_repaired(config, || Accounts::load(&engine))?,
            engine,
            view,
            rpc,
            shards,
            placements: Placements::default(),
            clients,
            monitor: Arc::new(Monitor::new(config)),
            cache: crate::cache::Home::new(config.cache_database.as_deref()),
            jobs: crate::jobs::Queue::new(&config.jobs_database),
            router: (cluster.clone()).map(Router::new),
            history,
            transfers: Arc::new(Semaphore::new(limits.max_transfers.into())),
            limits: *limits,
            runtime,
            admission: Admission::new(limits.max_connections),
            tasks: Mutex::default(),
            _folder_lock: folder_lock,
            cluster,
        });
        let sweeper = node.runtime.spawn(node.clone().sweep());
        node.tasks.lock().push(sweeper);
        let tidier = node.runtime.spawn(node.clone().tidy_cache());
        node.tasks.lock().push(tidier);
        // Not among the tasks, since a disk can also hang during a stop.
        node.spawn(log_faults(Arc::downgrade(&node)));
        node.start_routing();
        Ok(node)
    }

    async fn sweep(self: Arc<Self>) {
        loop {
            Delay::new(SWEEP_INTERVAL).await;
            self.shards
                .all()
                .iter()
                .for_each(|held| held.engine.sweep());
            self.shards.stand_ins.sweep();
        }
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn statistics(&self) -> &Statistics {
        self.engine.statistics()
    }

    /// The index of the newest durable entry in shard 0's log.
    pub fn commit_index(&self) -> u64 {
        self.engine.shard().commit_index()
    }

    /// Runs `future` as a task on the caller's loop.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(future).detach();
    }

    /// Dropping the task cancels it.
    pub(crate) fn start_task(&self, future: impl Future<Output = ()> + Send + 'static) -> Task<()> {
        self.runtime.spawn(future)
    }

    pub fn is_serving(&self) -> bool {
        !self.clients.is_stopping()
    }

    /// Runs `serve` for each connection to `address`, as a task on one of the loops. Returns the address
    /// that was bound.
    pub fn listen<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        frontend: Frontend,
        address: SocketAddr,
        serve: impl Fn(Arc<Node>, Socket) -> F + Send + Sync + 'static,
    ) -> io::Result<SocketAddr> {
        let listener = Listener::bind(&self.runtime, frontend, address)?;
        let (address, node) = (listener.address()?, self.clone());
        let task = self.runtime.spawn(async move {
            let serve = |socket| serve(node.clone(), socket);
            listener.run(&node.runtime, &node.admission, serve).await;
        });
        self.tasks.lock().push(task);
        Ok(address)
    }

    /// A database that `identity` may not read gives the same error as one that does not exist.
    pub async fn connect(self: &Arc<Self>, identity: &Identity, database: &str) -> Result<Session> {
        (self.check_not_halted()).map_err(|error| self.for_anyone(error))?;
        // The other shards do without shard 0. Whoever takes a database or a right away waits for the nodes.
        let is_elsewhere = |(placement, _): &(Placement, _)| placement.home.shard != 0;
        let is_current = |cluster: &Arc<Cluster>| self.commit_index() >= cluster.committed(0);
        let known = (self.is_sharded() && self.cluster.as_ref().is_some_and(is_current))
            .then(|| self.find_database(identity, database).ok());
        let (placement, has_caught_up) = match known.flatten().filter(is_elsewhere) {
            Some((placement, _)) => (placement, false),
            None => {
                let has_caught_up = self.catch_up_briefly().await;
                if !has_caught_up {
                    self.check_has_joined()?;
                }
                (self.find_database(identity, database)?.0, has_caught_up)
            }
        };
        let (placement_epoch, engine, store) = self.home_for(&placement, 0);
        let engine = engine
            .as_deref()
            .unwrap_or(&self.shards.stand_ins)
            .session_on(&store, current_lane());
        let mut session = Session::new(self.clone(), identity.clone(), engine)?;
        session.begin_at(placement_epoch, has_caught_up);
        Ok(session)
    }

    /// Runs `work` as a task of its own, which goes on if the caller is dropped.
    pub(crate) async fn run_to_the_end<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let (sender, outcome) = tokio::sync::oneshot::channel();
        let task = self.runtime.spawn(async { drop(sender.send(work.await)) });
        task.detach();
        outcome.await.expect("the loops run until the process ends")
    }

    /// A key that is wrong or out of date does nothing.
    pub fn cancel(&self, key: CancelKey) {
        self.clients.cancel(key);
    }

    /// The names of those that await repair.
    pub fn damaged_databases(&self) -> Vec<String> {
        let all = self.shards.all().into_iter();
        let databases = all.flat_map(|held| held.shard().damage().databases);
        databases.map(|(name, _)| name).collect()
    }

    /// Hands leadership over, ends every session, and leaves each database as one complete SQLite file.
    pub fn stop(&self) -> Result<()> {
        let (began, sessions) = (Instant::now(), self.clients.session_count());
        self.cluster.iter().for_each(|cluster| cluster.hand_over());
        self.tasks.lock().clear();
        let stragglers = self.clients.stop(STOP_GRACE);
        if stragglers > 0 {
            tracing::warn!("stopping without {stragglers} sessions that did not end in time");
        }
        self.cluster.iter().for_each(|cluster| cluster.stop());
        let page_bytes = self.engine.shard().page_bytes();
        tracing::info!(
            sessions,
            page_bytes,
            "the sessions have ended; writing the last checkpoint"
        );
        self.shards.close()?;
        tracing::info!(duration_ms = began.elapsed().as_millis() as u64, "stopped");
        Ok(())
    }
}

pub(crate) fn no_thread(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot start a thread: {error}"))
}
