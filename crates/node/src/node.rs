//! Builds a node from its components, hands them out to the protocols, and stops it.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use dolerite_archive::HistoryReader;
use dolerite_cluster::Cluster;
use dolerite_cluster::transport::{Tcp, Transport};
use dolerite_engine::{Result, Statistics};
use dolerite_platform::{clock, thread};
use dolerite_runtime::{Admission, Listener, Runtime, Task};
use dolerite_store::Shard;
use dolerite_store::disk::{Disk, OsDisk};
use parking_lot::Mutex;

use crate::accounts::{AccountManager, Accounts, Authenticator, NEEDS_SECRET, read_directory};
use crate::admin::ClusterAdmin;
use crate::cache::{CacheLocation, CacheService};
use crate::catalog::Catalog;
use crate::clients::{CancelKey, Clients};
use crate::cluster_view::ClusterView;
use crate::commands::Commands;
use crate::config::{BackupConfig, Config, FIRST_DATABASE, Limits, is_reserved};
use crate::error::{cluster_error, from_archive, invalid, no_thread};
use crate::folder::lock_folder;
use crate::history::History;
use crate::identity::Identity;
use crate::jobs::Jobs;
use crate::local_session::Components;
use crate::monitor::{ClientAddress, Frontend, Monitor, Socket};
use crate::placement::{Coordinator, Placements, Reconciler};
use crate::repair;
use crate::rpc::Rpc;
use crate::session::{Session, Sessions};
use crate::shards::{Shards, backup_owner};
use crate::status::{MetricsCollector, Status, log_faults};
use crate::transfer::Transfers;
use crate::verify::Verifier;

/// An idle connection to SQLite is closed after between one and two of these intervals.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// How long sessions have to end when the node stops.
const STOP_GRACE: Duration = Duration::from_secs(5);

/// The disk and the network that a node runs on. Time, threads and random numbers come from [`dolerite_platform`],
/// where a simulation can replace them too.
pub struct Environment {
    pub disk: Arc<dyn Disk>,
    pub transport: Arc<dyn Transport>,
}

pub struct Node {
    limits: Limits,
    runtime: Arc<Runtime>,
    admission: Arc<Admission>,
    view: Arc<ClusterView>,
    clients: Arc<Clients>,
    monitor: Arc<Monitor>,
    sessions: Arc<Sessions>,
    cache: Arc<CacheService>,
    jobs: Arc<Jobs>,
    authenticator: Arc<Authenticator>,
    catalog: Arc<Catalog>,
    transfers: Arc<Transfers>,
    verifier: Arc<Verifier>,
    admin: ClusterAdmin,
    status: Arc<Status>,
    metrics: MetricsCollector,
    /// The listeners and the periodic tasks, which a stop cancels by dropping them.
    tasks: Mutex<Vec<Task<()>>>,
    /// Only other nodes call the reconciler, and the RPC layer holds its handlers weakly.
    _reconciler: Arc<Reconciler>,
    _folder_lock: File,
}

impl Node {
    /// Opens the data folder, creating it if need be, and recovers what it holds.
    pub fn start(config: &Config) -> Result<Arc<Self>> {
        let environment = Environment {
            disk: Arc::new(OsDisk),
            transport: Arc::new(Tcp),
        };
        Self::start_on(config, environment)
    }

    /// Starts a node on another disk and network than the machine's, as a simulation does. The components are
    /// created from the lowest layer up, and each is given only those that it uses.
    pub fn start_on(config: &Config, environment: Environment) -> Result<Arc<Self>> {
        let Config { limits, backup, .. } = config;
        let loop_count = config.threads.get();
        let folder_lock = lock_folder(&config.data)?;
        dolerite_archive::check_not_restoring(&config.data).map_err(from_archive)?;
        let shards = Arc::new(Shards::open(config, environment.disk)?);
        let new_reader =
            |backup: &BackupConfig| Arc::new(HistoryReader::new(&config.data, &backup.options));
        let backup_reader = backup.as_ref().map(new_reader);
        let cluster = start_shards(config, &shards, environment.transport)?;
        let sources = repair::Sources {
            cluster: cluster.clone(),
            backup_reader: backup_reader.clone(),
        };
        repair::start(&shards, sources, config.scrub)?;

        let view = Arc::new(ClusterView::new(cluster, shards.clone()));
        let runtime = Arc::new(Runtime::start(loop_count, &limits.engine).map_err(no_thread)?);
        let clients = Arc::new(Clients::default());
        let monitor = Arc::new(Monitor::new(config));
        let rpc = Rpc::new(
            view.clone(),
            clients.clone(),
            runtime.clone(),
            limits.engine.lock_timeout,
        );
        let placements = Placements::new(view.clone(), rpc.clone());
        let accounts = Accounts::start(config, view.clone(), rpc.clone(), runtime.clone())?;
        let bucket = backup.as_ref().map(|backup| backup.bucket.clone());
        let history = Arc::new(History {
            backup: bucket.zip(backup_reader),
            view: view.clone(),
            placements: placements.clone(),
            accounts: accounts.clone(),
            rebuilding: Arc::default(),
        });
        let history_retention = backup.as_ref().map(BackupConfig::longest_history);
        let catalog = Arc::new(Catalog {
            view: view.clone(),
            runtime: runtime.clone(),
            placements: placements.clone(),
            coordinator: Coordinator::start(placements.clone(), history_retention),
            accounts: accounts.clone(),
            jobs_database: config.jobs_database.clone(),
        });
        let transfers =
            Transfers::start(&catalog, rpc.clone(), history.clone(), limits.max_transfers);
        let cache_location = CacheLocation::start(
            config.cache_database.clone(),
            view.clone(),
            rpc.clone(),
            placements.clone(),
            catalog.clone(),
        );

        let commands = Commands {
            view: view.clone(),
            clients: clients.clone(),
            accounts: accounts.clone(),
            account_manager: AccountManager {
                accounts: accounts.clone(),
                placements: placements.clone(),
                max_tokens: limits.max_tokens,
            },
            history,
            catalog: catalog.clone(),
            transfers: transfers.clone(),
            before_grant: cache_location.clone(),
        };
        let components = Components {
            locks: Arc::default(),
            view: view.clone(),
            rpc: rpc.clone(),
            clients: clients.clone(),
            monitor: monitor.clone(),
            placements: placements.clone(),
            accounts: accounts.clone(),
            commands,
        };
        let idle_timeout = limits.engine.idle_writer_timeout;
        let sessions = Sessions::start(components, catalog.clone(), idle_timeout);
        let cache = CacheService::start(sessions.clone(), cache_location, limits, loop_count);

        let admission = Admission::new(limits.max_connections, Frontend::ALL.len());
        let authenticator = Arc::new(Authenticator::new(accounts.clone(), monitor.clone()));
        let status = Arc::new(Status {
            view: view.clone(),
            clients: clients.clone(),
            placements: placements.clone(),
            accounts: accounts.clone(),
            authenticator: authenticator.clone(),
            catalog: catalog.clone(),
        });
        // A stop does not cancel this task, since a disk can also hang during a stop.
        rpc.spawn(log_faults(Arc::downgrade(shards.volume())));
        let tasks = vec![
            runtime.spawn(cache.clone().maintain(placements.clone())),
            runtime.spawn(close_idle_connections(shards)),
        ];
        let node = Self {
            jobs: Jobs::start(sessions.clone(), config.jobs_database.clone()),
            admin: ClusterAdmin {
                view: view.clone(),
                accounts: accounts.clone(),
            },
            metrics: MetricsCollector {
                status: status.clone(),
                monitor: monitor.clone(),
                admission: admission.clone(),
            },
            _reconciler: Reconciler::start(placements.clone()),
            verifier: Verifier::start(view.clone(), rpc.clone(), placements, accounts),
            limits: *limits,
            sessions,
            cache,
            runtime,
            admission,
            view,
            clients,
            monitor,
            authenticator,
            catalog,
            transfers,
            status,
            tasks: Mutex::new(tasks),
            _folder_lock: folder_lock,
        };
        // Other nodes are served only now that every handler is registered.
        rpc.start();
        Ok(Arc::new(node))
    }

    pub fn authenticator(&self) -> &Authenticator {
        &self.authenticator
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn cache(&self) -> &Arc<CacheService> {
        &self.cache
    }

    pub fn jobs(&self) -> &Arc<Jobs> {
        &self.jobs
    }

    pub fn transfers(&self) -> &Arc<Transfers> {
        &self.transfers
    }

    pub fn verifier(&self) -> &Verifier {
        &self.verifier
    }

    pub fn admin(&self) -> &ClusterAdmin {
        &self.admin
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    pub fn metrics(&self) -> &MetricsCollector {
        &self.metrics
    }

    pub fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn statistics(&self) -> &Statistics {
        self.view.shards().system().engine().statistics()
    }

    pub fn name(&self) -> &str {
        self.view.name()
    }

    /// Where the node listens for other nodes, if it is in a cluster.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.view.cluster().map(|cluster| cluster.address())
    }

    /// Lists the shards of which this node has a replica.
    pub fn shards(&self) -> Vec<Arc<Shard>> {
        let all = self.view.shards().all();
        all.iter().map(|local| local.shard().clone()).collect()
    }

    /// Runs `future` as a task on the caller's event loop.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(future).detach();
    }

    /// Runs `serve` for each connection to `address`, as a task on one of the event loops. Returns the address
    /// that was bound.
    pub fn listen<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        frontend: Frontend,
        address: SocketAddr,
        serve: impl Fn(Arc<Node>, Socket) -> F + Send + Sync + 'static,
    ) -> io::Result<SocketAddr> {
        let listener = Listener::bind(&self.runtime, frontend as usize, address)?;
        let bound = listener.address()?;
        let node = self.clone();
        let task = self.runtime.spawn(async move {
            let origin = |address| ClientAddress { frontend, address };
            let serve = |socket| serve(node.clone(), socket);
            listener
                .run(&node.runtime, &node.admission, origin, serve)
                .await;
        });
        self.tasks.lock().push(task);
        Ok(bound)
    }

    /// Opens a session. A database that `identity` may not read gives the same error as one that does not exist.
    pub async fn connect(&self, identity: &Identity, database: &str) -> Result<Session> {
        self.sessions.connect(identity, database).await
    }

    /// Opens a session on an empty database that cannot be written, from which databases and users can be managed.
    pub fn connect_to_empty(&self, identity: &Identity, name: &str) -> Result<Session> {
        self.sessions.connect_to_empty(identity, name)
    }

    /// Cancels the statement of another session. A key that is wrong or out of date does nothing.
    pub fn cancel(&self, key: CancelKey) {
        self.clients.cancel(key);
    }

    /// Hands leadership over, ends every session, and leaves each database as one complete SQLite file.
    pub fn stop(&self) -> Result<()> {
        let began = clock::now();
        let sessions = self.clients.session_count();
        if let Some(cluster) = self.view.cluster() {
            cluster.hand_over();
        }
        self.tasks.lock().clear();
        let stragglers = self.clients.stop(STOP_GRACE);
        if stragglers > 0 {
            tracing::warn!("stopping without {stragglers} sessions that did not end in time");
        }
        if let Some(cluster) = self.view.cluster() {
            cluster.stop();
        }
        let page_bytes = self.view.system_shard().page_bytes();
        tracing::info!(
            sessions,
            page_bytes,
            "the sessions have ended; writing the last checkpoint"
        );
        self.view.shards().close()?;
        tracing::info!(
            duration_ms = clock::since(began).as_millis() as u64,
            "stopped"
        );
        Ok(())
    }
}

/// Gives a new folder its first database, and then starts it. Returns the cluster, if the node is in one.
fn start_shards(
    config: &Config,
    shards: &Arc<Shards>,
    transport: Arc<dyn Transport>,
) -> Result<Option<Arc<Cluster>>> {
    let first = shards.system();
    let shard = first.shard();
    let is_member = dolerite_cluster::is_member(&config.data, shard).map_err(cluster_error)?;
    if !is_member && shard.databases().iter().all(|one| is_reserved(one.name())) {
        let created = shard.create_database(FIRST_DATABASE, None)?;
        shard.flush();
        thread::block_on(created.durable())?;
    }
    let Some(cluster) = &config.cluster else {
        if is_member {
            return Err(invalid(format!(
                "{} belongs to a cluster; pass --peer, or see `dolerite cluster recover --help`",
                config.data.display()
            )));
        }
        shard.start().map_err(no_thread)?;
        if let Some(backup) = first.backup() {
            backup.start().map_err(from_archive)?;
        }
        return Ok(None);
    };
    if cluster.secret.is_none() && read_directory(first.engine()).is_ok_and(|it| it.has_users()) {
        return Err(invalid(format!(
            "this server has users, but {NEEDS_SECRET}"
        )));
    }
    let cluster = Cluster::start(
        transport,
        cluster,
        &config.data,
        shard.clone(),
        shards.clone(),
    );
    let cluster = cluster.map_err(cluster_error)?;
    if let Some(backup) = first.backup() {
        backup
            .start_in_cluster(backup_owner)
            .map_err(from_archive)?;
    }
    Ok(Some(cluster))
}

async fn close_idle_connections(shards: Arc<Shards>) {
    loop {
        clock::sleep(SWEEP_INTERVAL).await;
        for local in shards.all() {
            local.engine().sweep();
        }
    }
}
