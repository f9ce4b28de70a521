//! A node's part in a cluster: starting and stopping it, and what the rest of the node asks of it.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use dolerite_platform::clock::timeout;
use dolerite_platform::thread;
use dolerite_store::{LogIndex, RepairSource, Shard};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use crate::control::Control;
use crate::driver::Driver;
use crate::events::{Event, EventSender};
use crate::executor::{Executor, ExecutorGuard};
use crate::group::RaftGroups;
use crate::identity::Identity;
use crate::joining::Joiner;
use crate::listener::PeerServer;
use crate::net::transport::{Listener, Transport};
use crate::net::{Link, Network, Purpose};
use crate::repair::{NodeCheck, PeerPages};
use crate::state::ClusterState;
use crate::{
    Error, LeaderRequest, Leadership, Membership, MultiRaft, NodeId, NodeSettings, Overview,
    ReplicaReport, Result, Role, ShardObserver, TICKS_PER_ELECTION, VersionGate, VersionRange,
    member_of, open_stored_shards,
};

const GOOD_SECRET_LENGTH: usize = 16;
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Config {
    /// The node's name, which is kept in its data folder. The default is its address.
    pub name: Option<String>,
    /// `HOST:PORT`, which is also what other nodes are told unless there is `advertise`.
    pub listen: String,
    pub advertise: Option<String>,
    pub join: Vec<String>,
    pub secret: Option<String>,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// Whether the node joins as a read replica, which has no vote.
    pub is_replica: bool,
    pub election_timeout: Duration,
    /// Bytes of log that are kept for followers that have fallen behind.
    pub retained_log: u64,
    /// The number of shards, which counts only when the cluster forms.
    pub shards: u32,
    /// The number of voters in each shard, which counts only when the cluster forms. Without it, every node votes in a
    /// cluster of one shard.
    pub replicas: Option<u8>,
    /// How long a node is silent before its replicas are rebuilt elsewhere.
    pub rebuild_after: Duration,
    /// Keeps the cluster version at or below this, so that the node can still be downgraded.
    pub max_version: Option<u32>,
}

pub struct Cluster {
    name: String,
    address: SocketAddr,
    has_secret: bool,
    state: Arc<ClusterState>,
    network: Arc<Network>,
    control: Arc<Control>,
    request_links: tokio::sync::Mutex<mpsc::UnboundedReceiver<Link>>,
    own_request_links: mpsc::UnboundedSender<Link>,
    executor_guard: Mutex<Option<ExecutorGuard>>,
}

/// Returns the listener, and the address that other nodes are told.
fn listen(transport: &dyn Transport, config: &Config) -> Result<(Box<dyn Listener>, String)> {
    let listener = transport.listen(&config.listen).map_err(|error| {
        Error::Unavailable(format!(
            "cannot listen on {}: {error}; give --peer an address of this machine whose port is free",
            config.listen
        ))
    })?;
    let bound = listener.local_addr()?;
    let is_weak = |secret: &String| secret.len() < GOOD_SECRET_LENGTH;
    if !bound.ip().to_canonical().is_loopback() && config.secret.as_ref().is_some_and(is_weak) {
        tracing::warn!(
            "a --cluster-secret of under {GOOD_SECRET_LENGTH} characters can be guessed"
        );
    }
    let host = config.listen.rsplit_once(':').map_or("", |(host, _)| host);
    let default_address = || format!("{host}:{}", bound.port());
    let advertised = config.advertise.clone().unwrap_or_else(default_address);
    Ok((listener, advertised))
}

impl Cluster {
    /// Starts `system_shard`, which is shard 0, and the other shards in its folder. Returns at once, and joins or forms
    /// the cluster in the background.
    pub fn start(
        transport: Arc<dyn Transport>,
        config: &Config,
        data: &Path,
        system_shard: Arc<Shard>,
        observer: Arc<dyn ShardObserver>,
    ) -> Result<Arc<Self>> {
        let (executor, executor_guard) = Executor::start()?;
        let _entered = executor.enter();
        let (listener, advertised) = listen(&*transport, config)?;
        let identity =
            Identity::establish(data, &system_shard, config.name.as_deref(), &advertised)?;
        let gate = VersionGate::new(VersionRange::held_at(config.max_version)?);
        let state = Arc::new(ClusterState::new(identity.id, system_shard, gate));
        let name = identity.name.clone();
        let (events, event_queue) = EventSender::channel();
        let groups = Arc::new(RaftGroups::new(
            state.clone(),
            events.clone(),
            observer,
            config.retained_log,
        ));
        let network = Network::new(
            config,
            identity,
            advertised,
            transport,
            state.clone(),
            events,
            executor.clone(),
        );
        let network = Arc::new(network?);
        if let Some(membership) = Membership::of(&state.system_shard)? {
            state.gate.activate(membership.version)?;
            if config.shards > membership.shard_count() {
                tracing::warn!(
                    "--shards counts only when a cluster forms; add some with `dolerite cluster shards`"
                );
            }
            network.set_membership(&Arc::new(membership));
        }
        let control = Arc::new(Control {
            joiner: Arc::new(Joiner::new(network.clone(), config, data)),
            network: network.clone(),
            groups,
        });
        let (own_request_links, request_links) = mpsc::unbounded_channel();
        let server = PeerServer::new(control.clone(), own_request_links.clone());
        let cluster = Self {
            name,
            address: listener.local_addr()?,
            has_secret: config.secret.is_some(),
            state,
            network,
            control,
            request_links: request_links.into(),
            own_request_links,
            executor_guard: Mutex::new(Some(executor_guard)),
        };
        cluster.start_shards(config, event_queue)?;
        executor.spawn(server.run(listener));
        Ok(Arc::new(cluster))
    }

    /// Starts the threads of every shard in the data folder, and the driver once the node is in a cluster.
    fn start_shards(&self, config: &Config, events: mpsc::UnboundedReceiver<Event>) -> Result<()> {
        let Control {
            network,
            groups,
            joiner,
        } = Control::clone(&self.control);
        let system_shard = self.state.system_shard.clone();
        let stored = open_stored_shards(&system_shard)?;
        for shard in stored.values().filter_map(|(_, shard)| shard.as_ref()) {
            dolerite_store::unlink_databases(shard, &system_shard)?;
        }
        let (mut records, mut replicas) = (BTreeMap::new(), BTreeMap::new());
        for (number, (record, shard)) in stored {
            records.insert(number, record);
            match shard {
                // Shard 0 has been lost to damage, and the other shards cannot run until it is back.
                Some(shard) if self.state.membership().is_none() => shard.discard(),
                Some(shard) => {
                    let group = groups.start(shard, record.member.into())?;
                    replicas.insert(number, groups.open_replica(&group)?);
                }
                None => {}
            }
        }
        let first_group = groups.start(system_shard.clone(), member_of(self.id()))?;
        let tick = config.election_timeout / TICKS_PER_ELECTION as u32;
        let settings = NodeSettings {
            node: self.id(),
            rebuild_ticks: config.rebuild_after.div_duration_f64(tick) as u64,
        };
        self.network.executor.spawn(async move {
            let joined = joiner.join().await;
            match joined.and_then(|()| groups.open_replica(&first_group)) {
                Ok(replica) => replicas.insert(0, replica),
                Err(error) => {
                    return system_shard
                        .halt(&format!("it cannot take part in the cluster: {error}"));
                }
            };
            network.executor.spawn(joiner.search_for_members());
            let multi_raft = MultiRaft::new(settings, records, replicas);
            Driver::new(multi_raft, network, groups)
                .run(events, tick)
                .await;
        });
        Ok(())
    }

    pub fn id(&self) -> NodeId {
        self.state.id
    }

    pub fn version_gate(&self) -> &VersionGate {
        &self.state.gate
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The address on which this node listens for other nodes.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Who leads `shard`, which need not have a replica on this node.
    pub fn leadership(&self, shard: u32) -> watch::Receiver<Leadership> {
        self.state.leadership(shard)
    }

    #[inline]
    pub fn shard_count(&self) -> u32 {
        self.state.shard_count()
    }

    /// The index of an entry that `shard` has committed lately. It may lag behind the newest.
    pub fn committed(&self, shard: u32) -> LogIndex {
        self.state.committed(shard)
    }

    /// Shard 0's membership, which lists every node. It is `None` until a Raft snapshot has brought it to a new node.
    pub fn membership(&self) -> watch::Receiver<Option<Arc<Membership>>> {
        self.state.watch_membership()
    }

    /// Fails once the node has halted.
    #[inline]
    pub fn check(&self) -> dolerite_store::Result<()> {
        self.state.system_shard.check_running()
    }

    pub fn is_removed(&self) -> bool {
        self.state.is_removed()
    }

    /// Whether this node is a member, and has the cluster's data.
    pub fn has_joined(&self) -> bool {
        let Some(nodes) = self.state.membership() else {
            return false;
        };
        // A new node learns the membership from its first Raft snapshot, before it has installed that.
        let has_data = self.state.system_shard.applied_index() > LogIndex::MIN;
        let own = nodes.on_node(self.id());
        has_data && own.is_some_and(|own| own.role != Role::Joining || nodes.is_managed())
    }

    /// What keeps this node from joining a cluster, and what to do about that.
    pub fn obstacle(&self) -> Option<String> {
        self.control.joiner.last_error()
    }

    /// Without a secret, whoever reaches [`Cluster::address`] can join.
    pub fn has_secret(&self) -> bool {
        self.has_secret
    }

    /// Opens a link for clients' requests to `node`, which may be this one. It arrives at [`Cluster::accept`] there.
    pub async fn dial(&self, node: NodeId) -> io::Result<Link> {
        if node == self.id() {
            let [near, far] = Link::pair();
            self.own_request_links
                .send(far)
                .map_err(|_| io::ErrorKind::BrokenPipe)?;
            return Ok(near);
        }
        let network = self.network.clone();
        let dial = async move { network.dial_node(node, Purpose::Requests).await };
        self.network.executor.run(dial).await?
    }

    pub async fn accept(&self) -> Link {
        let link = self.request_links.lock().await.recv().await;
        link.expect("the cluster itself holds a sender")
    }

    /// Takes `request` to the leader of `shard`, and returns once it has taken effect.
    pub async fn request(&self, shard: u32, request: LeaderRequest) -> Result<()> {
        let control = self.control.clone();
        let relay = async move { control.relay(shard, request).await };
        self.network.executor.run(relay).await?
    }

    /// This node's view of every shard. With `asks_leader`, it includes what shard 0's leader knows of the other nodes.
    pub async fn overview(&self, asks_leader: bool) -> Overview {
        let control = self.control.clone();
        let overview = async move { control.overview(asks_leader).await };
        let overview = self.network.executor.run(overview).await;
        overview.unwrap_or_else(|_| Overview {
            shards: vec![ReplicaReport::default()],
            is_balanced: false,
        })
    }

    /// Has every node check all of its pages.
    pub async fn check_all(&self, repair: bool) -> Result<Vec<NodeCheck>> {
        let control = self.control.clone();
        let checks = async move { control.check_all(repair).await };
        self.network.executor.run(checks).await?
    }

    /// The other nodes, as sources of good pages. The leader of `shard` is first, since it is up and has every commit.
    pub fn repair_sources(&self, shard: u32) -> Vec<Box<dyn RepairSource>> {
        let leader = self.state.leader(shard);
        let nodes = self.state.membership();
        let mut others = nodes.map_or_else(Vec::new, |nodes| nodes.members.clone());
        others.retain(|member| member.node() != self.id());
        others.sort_by_key(|member| Some(member.node()) != leader);
        let source = |member| Box::new(PeerPages::new(self.network.clone(), shard, member)) as _;
        others.into_iter().map(source).collect()
    }

    /// Blocks until other nodes lead this node's shards, if they can. This node stands for no more elections.
    pub fn hand_over(&self) {
        if !self.network.has_cluster() {
            return;
        }
        let leave = async |shard: u32| {
            if let Err(error) = self.network.events.request(shard, None).await
                && self.check().is_ok()
            {
                tracing::warn!("stopping without a successor in shard {shard}: {error}");
            }
        };
        let groups = self.control.groups.all();
        let leaving = groups.iter().map(|group| leave(group.shard.number()));
        thread::block_on(timeout(HANDOVER_TIMEOUT, join_all(leaving)));
    }

    /// Closes every connection, and waits for the logs' last writes. Close the shards next.
    pub fn stop(&self) {
        let guard = self.executor_guard.lock().take();
        if let Some(guard) = guard {
            guard.stop();
        }
        self.control.groups.stop();
    }
}
