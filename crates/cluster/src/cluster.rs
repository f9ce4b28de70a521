//! A node's membership of a cluster: its thread, its listener, and what the rest of the node asks of it.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use dolerite_store::{RepairSource, Shard};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::control::{Call, Control};
use crate::driver::{Driver, Events, Keeper};
use crate::group::Group;
use crate::identity::Identity;
use crate::joining::{Joining, Prospect};
use crate::listener::listen;
use crate::net::{Link, Network, Purpose};
use crate::repair::{NodeCheck, Peer};
use crate::{
    Error, Host, HostSettings, LeaderRequest, Leadership, Membership, NodeId, Overview,
    ReplicaReport, Result, Role, TICKS_PER_ELECTION, Tenant, VersionGate, open_stored_shards,
};

const GOOD_SECRET_LENGTH: usize = 16;
const SEARCH_INTERVAL: Duration = Duration::from_millis(500);
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Config {
    /// Kept in the data folder. The default is the address.
    pub name: Option<String>,
    /// `HOST:PORT`, which is also what other nodes are told unless there is `advertise`.
    pub listen: String,
    pub advertise: Option<String>,
    pub join: Vec<String>,
    pub secret: Option<String>,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// It joins without a vote.
    pub is_replica: bool,
    pub election_timeout: Duration,
    pub retained_log: u64,
    /// These two count only when the cluster forms. Without `replicas`, every node votes on a lone shard.
    pub shards: u32,
    pub replicas: Option<u8>,
    /// How long a node is silent before its replicas are rebuilt elsewhere.
    pub rebuild_after: Duration,
    /// Keeps the cluster version at or below this, so that the node can still be downgraded.
    pub max_version: Option<u32>,
}

pub struct Cluster {
    id: NodeId,
    name: String,
    address: SocketAddr,
    has_secret: bool,
    control: Arc<Control>,
    runtime: Handle,
    requests: tokio::sync::Mutex<mpsc::UnboundedReceiver<Link>>,
    own_requests: mpsc::UnboundedSender<Link>,
    running: Mutex<Option<Running>>,
}

struct Running {
    /// Dropping it stops the thread.
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

fn bind(config: &Config) -> Result<(std::net::TcpListener, String)> {
    let failed = |error| {
        Error::Unavailable(format!(
            "cannot listen on {}: {error}; give --peer an address of this machine whose port is free",
            config.listen
        ))
    };
    let mut addresses = Vec::from_iter(config.listen.to_socket_addrs().map_err(failed)?);
    addresses.sort_by_key(SocketAddr::is_ipv6);
    let is_exposed = addresses
        .iter()
        .any(|one| !one.ip().to_canonical().is_loopback());
    if is_exposed
        && config
            .secret
            .as_ref()
            .is_some_and(|secret| secret.len() < GOOD_SECRET_LENGTH)
    {
        tracing::warn!(
            "a --cluster-secret of under {GOOD_SECRET_LENGTH} characters can be guessed"
        );
    }
    let listener = std::net::TcpListener::bind(&addresses[..]).map_err(failed)?;
    listener.set_nonblocking(true)?;
    let host = config.listen.rsplit_once(':').map_or("", |(host, _)| host);
    let bound = format!("{host}:{}", listener.local_addr()?.port());
    Ok((listener, config.advertise.clone().unwrap_or(bound)))
}

impl Cluster {
    pub fn start_on(
        _transport: Arc<dyn crate::transport::Transport>,
        config: &Config,
        data: &Path,
        shard: Arc<Shard>,
        tenant: Arc<dyn Tenant>,
    ) -> Result<Arc<Self>> {
        Self::start(config, data, shard, tenant)
    }

    /// Starts `shard`, which is shard 0, and the others in its folder. Returns at once, and joins or forms the
    /// cluster in the background.
    pub fn start(
        config: &Config,
        data: &Path,
        shard: Arc<Shard>,
        tenant: Arc<dyn Tenant>,
    ) -> Result<Arc<Self>> {
        let (listener, advertised) = bind(config)?;
        let address = listener.local_addr()?;
        let identity = Identity::establish(data, &shard, config.name.as_deref(), &advertised)?;
        let (id, name) = (identity.id, identity.name.clone());
        let (events, inbox) = Events::channel();
        let network = Arc::new(Network::new(
            config,
            identity,
            advertised,
            shard.clone(),
            events,
        )?);
        if let Some(membership) = Membership::of(&shard)? {
            network.gate.activate(membership.version)?;
            if config.shards > membership.shard_count() {
                tracing::warn!(
                    "--shards counts only when a cluster forms; add some with `dolerite cluster shards`"
                );
            }
            network.set_membership(Arc::new(membership));
        }
        let control = Arc::new(Control {
            network: network.clone(),
            prospect: Mutex::new(Prospect::new(&shard, config)),
            obstacle: Mutex::default(),
        });
        let joining = Joining {
            control: control.clone(),
            data: data.to_owned(),
            seeds: config.join.clone(),
        };
        let keeper = Keeper {
            network,
            tenant,
            retained_log: config.retained_log,
        };
        let take_part = take_part(config, joining, keeper, inbox)?;
        let runtime = Builder::new_current_thread()
            .enable_all()
            .thread_name("raft-files")
            .build()?;
        let (forwarded, requests) = mpsc::unbounded_channel();
        let (stop, stopped) = oneshot::channel();
        let handle = runtime.handle().clone();
        let _entered = handle.enter();
        runtime.spawn(listen(
            TcpListener::from_std(listener)?,
            control.clone(),
            forwarded.clone(),
        ));

        runtime.spawn(async move {
            if let Err(error) = take_part.await {
                shard.halt(&format!("it cannot take part in the cluster: {error}"));
            }
        });
        let driving = thread::Builder::new()
            .name("raft".to_owned())
            .spawn(move || {
                let _ = runtime.block_on(stopped);
                // A snapshot's thread may be waiting for its disk.
                runtime.shutdown_background();
            })?;
        Ok(Arc::new(Self {
            id,
            name,
            address,
            has_secret: config.secret.is_some(),
            control,
            runtime: handle.clone(),
            requests: tokio::sync::Mutex::new(requests),
            own_requests: forwarded,
            running: Mutex::new(Some(Running {
                stop,
                thread: driving,
            })),
        }))
    }

    pub fn id(&self) -> NodeId {
        self.id
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where it listens for other nodes.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Of any shard below [`Cluster::shard_count`].
    pub fn leadership(&self, shard: u32) -> watch::Receiver<Leadership> {
        self.control.network.leadership(shard)
    }

    #[inline]
    pub fn shard_count(&self) -> u32 {
        self.control.network.shard_count.load(SeqCst)
    }

    /// An entry that `shard` has committed lately.
    pub fn committed(&self, shard: u32) -> u64 {
        self.control.network.posts[shard as usize]
            .committed
            .load(SeqCst)
    }

    /// Shard 0's, which has every node. `None` until this one has the cluster's data.
    pub fn membership(&self) -> watch::Receiver<Option<Arc<Membership>>> {
        self.control.network.membership.subscribe()
    }

    pub fn version_gate(&self) -> &VersionGate {
        &self.control.network.gate
    }

    /// Fails once the node has halted.
    #[inline]
    pub fn check(&self) -> dolerite_store::Result<()> {
        self.control.network.shard.check()
    }

    pub fn is_removed(&self) -> bool {
        self.control.network.is_removed()
    }

    /// Whether it has the cluster's data.
    pub fn has_joined(&self) -> bool {
        let is_in = |all: Arc<Membership>| {
            all.on_node(self.id)
                .is_some_and(|own| own.role != Role::Joining || all.is_managed())
        };
        self.control.network.membership().is_some_and(is_in)
    }

    /// What keeps it from joining, and what to do about that.
    pub fn obstacle(&self) -> Option<String> {
        self.control.obstacle()
    }

    /// Without one, whoever reaches [`Cluster::address`] can join.
    pub fn has_secret(&self) -> bool {
        self.has_secret
    }

    /// Runs `work` on the cluster's thread, whatever executor the caller has.
    async fn run<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        work: impl FnOnce(Arc<Control>) -> F,
    ) -> io::Result<T> {
        let outcome = self.runtime.spawn(work(self.control.clone())).await;
        outcome.map_err(|_| io::Error::other("the server is stopping"))
    }

    /// A connection for clients' requests, which `node` gets from [`Cluster::accept`]. That may be this one.
    pub async fn dial(&self, node: NodeId) -> io::Result<Link> {
        if node == self.id {
            let [near, far] = Link::pair();
            return self
                .own_requests
                .send(far)
                .map(|()| near)
                .map_err(|_| io::ErrorKind::BrokenPipe.into());
        }
        self.run(|control| async move { control.network.dial_node(node, Purpose::Requests).await })
            .await?
    }

    pub async fn accept(&self) -> Link {
        match self.requests.lock().await.recv().await {
            Some(link) => link,
            None => std::future::pending().await,
        }
    }

    /// Returns once it has taken effect.
    pub async fn request(&self, shard: u32, request: LeaderRequest) -> Result<()> {
        self.run(|control| async move { control.relay(shard, request).await })
            .await?
    }

    /// This node's view. With `asks_leader`, it has what shard 0's leader knows of the others if that can be had.
    pub async fn overview(&self, asks_leader: bool) -> Overview {
        let gather = move |control: Arc<Control>| async move {
            let mut overview = control.overview().await;
            let report = &mut overview.shards[0];
            if let Some(leader) = report
                .leader
                .filter(|_| asks_leader && report.peers.is_empty())
                && let Ok(Ok(leaders)) = timeout(
                    REPORT_TIMEOUT,
                    control.ask::<ReplicaReport>(leader, &Call::Report),
                )
                .await
            {
                report.peers = leaders.peers;
            }
            overview
        };
        let stopped = |_| Overview {
            shards: vec![ReplicaReport::default()],
            is_balanced: false,
        };
        self.run(gather).await.unwrap_or_else(stopped)
    }

    /// The other nodes, with the leader of `shard` first: it is up, and has every commit.
    pub fn repair_sources(&self, shard: u32) -> Vec<Box<dyn RepairSource>> {
        let (membership, leader) = (
            self.control.network.membership(),
            self.leadership(shard).borrow().leader,
        );
        let members = membership
            .iter()
            .flat_map(|membership| membership.members.clone());
        let mut others = Vec::from_iter(members.filter(|member| member.node() != self.id));
        others.sort_by_key(|member| Some(member.node()) != leader);
        let peer = |member| -> Box<dyn RepairSource> {
            let (control, runtime) = (self.control.clone(), self.runtime.clone());
            Box::new(Peer {
                control,
                runtime,
                shard,
                member,
            })
        };
        others.into_iter().map(peer).collect()
    }

    /// Has every member read all of its pages.
    pub async fn check_all(&self, repair: bool) -> Result<Vec<NodeCheck>> {
        let gather = move |control: Arc<Control>| async move {
            let membership = control.network.membership().ok_or(Error::NotLeader)?;
            let mut checks = JoinSet::new();
            for member in membership.members.clone() {
                let control = control.clone();
                checks.spawn(async move {
                    let databases = match member.node() == control.network.id() {
                        true => control.check(repair).await,
                        false => control
                            .ask(member.node(), &Call::Check(repair))
                            .await
                            .flatten(),
                    };
                    NodeCheck {
                        node: member.name,
                        databases,
                    }
                });
            }
            let mut checks = checks.join_all().await;
            checks.sort_by(|a, b| a.node.cmp(&b.node));
            Ok(checks)
        };
        self.run(gather).await?
    }

    /// Blocks until other nodes lead its shards, if they can. This node stands for no more elections.
    pub fn hand_over(&self) {
        let network = &self.control.network;
        let leave = async {
            let mut leaving = JoinSet::new();
            for shard in Vec::from_iter(network.groups.read().keys().copied()) {
                let events = network.events.clone();
                leaving.spawn(async move { (shard, events.request(shard, None).await) });
            }
            for (shard, left) in timeout(HANDOVER_TIMEOUT, leaving.join_all())
                .await
                .unwrap_or_default()
            {
                if let Err(error) = left
                    && self.check().is_ok()
                {
                    tracing::warn!("stopping without a successor in shard {shard}: {error}");
                }
            }
        };
        if self.control.has_joined() {
            self.runtime.block_on(leave);
        }
    }

    /// Closes every connection, and waits for the logs' last writes. Close the shards next.
    pub fn stop(&self) {
        if let Some(Running { stop, thread }) = self.running.lock().take() {
            drop(stop);
            thread.join().expect("the cluster's thread panicked");
        }
        let network = &self.control.network;
        *network.closing.write() = true;
        network
            .groups
            .read()
            .values()
            .for_each(|group| group.stop());
    }
}

/// Starts the shards, and returns what runs them once the node is in a cluster.
fn take_part(
    config: &Config,
    joining: Joining,
    keeper: Keeper,
    inbox: mpsc::UnboundedReceiver<crate::driver::Event>,
) -> Result<impl Future<Output = Result<()>> + use<>> {
    let network = keeper.network.clone();
    let seated = open_stored_shards(&network.shard)?;
    let mut shards = seated.values().filter_map(|(_, shard)| shard.as_ref());
    shards.try_for_each(|shard| shard.unlink_databases(&network.shard))?;
    let (mut seats, mut replicas) = (BTreeMap::new(), BTreeMap::new());
    for (number, (seat, shard)) in seated {
        seats.insert(number, seat);
        match shard {
            // Damage has taken shard 0. The others wait until it is back.
            Some(shard) if network.membership().is_none() => shard.discard(),
            Some(shard) => drop(replicas.insert(number, keeper.start(shard, seat.member)?)),
            None => {}
        }
    }
    let first = Group::start(
        network.shard.clone(),
        crate::member_of(network.id()),
        &network.events,
    )?;
    network.groups.write().insert(0, first.clone());
    let tick = config.election_timeout / TICKS_PER_ELECTION as u32;
    let settings = HostSettings {
        node: network.id(),
        rebuild_ticks: config.rebuild_after.div_duration_f64(tick) as u64,
    };
    Ok(async move {
        if !joining.control.has_joined() {
            joining.run().await?;
        }
        replicas.insert(0, first.new_replica(keeper.retained_log, &network.gate)?);
        tokio::spawn(search_for_members(joining));
        Driver::new(Host::new(settings, seats, replicas), keeper)
            .run(inbox, tick)
            .await;
        Ok(())
    })
}

/// Members that have all moved find each other again through the addresses that they were given.
async fn search_for_members(Joining { control, seeds, .. }: Joining) {
    while control.network.shard.check().is_ok() {
        if control.network.leadership(0).borrow().leader.is_none() {
            let mut greetings = JoinSet::new();
            for seed in seeds.clone() {
                let network = control.network.clone();
                greetings.spawn(async move { drop(network.dial(&seed, Purpose::Control).await) });
            }
            greetings.join_all().await;
        }
        sleep(SEARCH_INTERVAL).await;
    }
}
