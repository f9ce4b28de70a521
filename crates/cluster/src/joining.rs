//! How a node that is in no cluster gets into one.
//!
//! The node probes every address that it was given. If one is in a cluster, it joins that. A new cluster forms only
//! when all of them answer, none is in one, and all were given the same nodes. An empty node that knows of no
//! other needs `dolerite cluster init` as well. So a node that has lost its disk never starts a second cluster
//! while the first is merely out of reach.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use dolerite_platform::clock::{self, sleep};
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::control::Call;
use crate::error::refused;
use crate::executor::unblock;
use crate::identity::{forbid_founding, is_founding_allowed};
use crate::ids::new_id;
use crate::net::{Hello, Network, Purpose};
use crate::{
    Config, Error, LeaderRequest, Member, Membership, MembershipChange, NodeId, Result, Role,
    found, member_of,
};

/// How long empty nodes wait before they start a cluster. If they once belonged to one, any other members that
/// are up will have called by then.
const LISTENING_TIME: Duration = Duration::from_millis(500);
/// How long nodes may disagree about the founders before that is reported. They all need a moment to probe each other.
const AGREEMENT_TIME: Duration = Duration::from_secs(5);
const SEARCH_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_millis(100);
const NO_KNOWN_NODE: &str = "its data folder is empty, and it knows of no other node. To join a cluster, start a \
                        member that knows this address, or pass --join with a member's. To start a new cluster, \
                        run `dolerite cluster init --data DIR` with this node's folder";

/// What a node tells another that is looking for a cluster.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ProbeReply {
    /// Shard 0's membership, if the node is serving in a cluster.
    membership: Option<Membership>,
    has_data: bool,
    is_replica: bool,
    /// The node's `--shards` and `--replicas`.
    size: (u32, Option<u8>),
    /// The nodes with which it would form a cluster, itself included, once it has reached them all.
    founders: Vec<NodeId>,
}

/// A node that has answered a probe, or this node itself.
#[derive(Clone)]
struct ProbedNode {
    hello: Hello,
    reply: ProbeReply,
}

type ProbedNodes = BTreeMap<NodeId, ProbedNode>;

impl ProbedNode {
    /// The node as a member of shard 0. It gets `role` unless it is a read replica.
    fn member(&self, role: Role) -> Member {
        let role = if self.reply.is_replica {
            Role::Replica
        } else {
            role
        };
        Member {
            name: self.hello.name.clone(),
            address: self.hello.address.clone(),
            ..Member::new(member_of(self.hello.id), role)
        }
    }
}

pub(crate) struct Joiner {
    network: Arc<Network>,
    data: PathBuf,
    /// The addresses from `--join`.
    seeds: Vec<String>,
    own_reply: Mutex<ProbeReply>,
    last_error: Mutex<Option<String>>,
}

impl Joiner {
    pub fn new(network: Arc<Network>, config: &Config, data: &Path) -> Self {
        let databases = network.state.system_shard.databases();
        let own_reply = ProbeReply {
            // Every new folder is given one empty database.
            has_data: databases.len() > 1
                || databases
                    .iter()
                    .any(|database| database.state().page_count > 0),
            is_replica: config.is_replica,
            size: (config.shards, config.replicas),
            ..ProbeReply::default()
        };
        Self {
            network,
            data: data.to_owned(),
            seeds: config.join.clone(),
            own_reply: Mutex::new(own_reply),
            last_error: Mutex::default(),
        }
    }

    pub fn probe_reply(&self) -> ProbeReply {
        let state = &self.network.state;
        let membership = state.membership().filter(|_| !state.is_halted());
        ProbeReply {
            membership: membership.as_deref().cloned(),
            ..self.own_reply.lock().clone()
        }
    }

    /// Why the last attempt to join failed, for as long as the node has not joined.
    pub fn last_error(&self) -> Option<String> {
        self.last_error
            .lock()
            .clone()
            .filter(|_| !self.network.has_cluster())
    }

    /// Returns once the node is in a cluster. Fails only if trying again cannot help.
    pub async fn join(&self) -> Result<()> {
        let state = &self.network.state;
        let began = clock::now();
        while !self.network.has_cluster() {
            state.system_shard.check_running()?;
            match self.attempt(clock::since(began)).await {
                Ok(Some(cluster)) => {
                    let mut identity = self.network.identity();
                    identity.cluster = Some(cluster);
                    identity.write(&self.data, &state.system_shard)?;
                    self.network.set_identity(identity);
                    return forbid_founding(&self.data);
                }
                Ok(None) => {}
                Err(error @ Error::Refused(_)) => return Err(error),
                Err(error) => {
                    state.warn_once(format!("waiting to join a cluster: {error}"));
                    *self.last_error.lock() = Some(error.to_string());
                }
            }
            sleep(RETRY_DELAY).await;
        }
        Ok(())
    }

    /// Dials the seeds whenever shard 0 has no leader. A handshake exchanges addresses, so members that have all moved
    /// find each other again.
    pub async fn search_for_members(self: Arc<Self>) {
        let state = &self.network.state;
        while !state.is_halted() {
            if state.leader(0).is_none() {
                let dials = self
                    .seeds
                    .iter()
                    .map(|seed| self.network.dial(seed, Purpose::Control));
                join_all(Vec::from_iter(dials)).await;
            }
            sleep(SEARCH_INTERVAL).await;
        }
    }

    /// Returns the cluster's id, or `None` if this node has to wait for another to act.
    async fn attempt(&self, waited: Duration) -> Result<Option<u64>> {
        let (mut nodes, failure) = self.probe_all().await;
        let own = ProbedNode {
            hello: self.network.hello(None),
            reply: self.own_reply.lock().clone(),
        };
        // The member is chosen at random, because any one of them may be cut off from its leader.
        let members = nodes
            .values()
            .filter_map(|node| Some((&node.hello, node.reply.membership.as_ref()?)));
        if let Some((via, membership)) = fastrand::choice(Vec::from_iter(members)) {
            return self.join_through(&own, via, membership).await.map(Some);
        }
        if let Some(failure) = failure {
            return Err(Error::Unavailable(format!(
                "{failure}; start a member of the cluster, or for a new one every node in --join"
            )));
        }
        nodes.insert(own.hello.id, own.clone());
        let founders = Vec::from_iter(nodes.keys().copied());
        self.own_reply.lock().founders.clone_from(&founders);
        let agrees = |node: &ProbedNode| {
            node.hello.cluster.is_none()
                && (node.hello.id == own.hello.id || node.reply.founders == founders)
        };
        if let Some(ProbedNode { hello, reply }) = nodes.values().find(|node| !agrees(node)) {
            let problem = match hello.cluster {
                _ if waited < AGREEMENT_TIME => return Ok(None),
                Some(_) => "is in a cluster, but has stopped serving or has never had its data",
                None if reply.founders.is_empty() => "has not reached all of its --join addresses",
                None => "has been given other nodes to form one with (--join)",
            };
            return Err(Error::Unavailable(format!("{} {problem}", hello.name)));
        }
        let differs = |node: &&ProbedNode| {
            !own.reply.is_replica && !node.reply.is_replica && node.reply.size != own.reply.size
        };
        if let Some(node) = nodes.values().find(differs) {
            let problem = "has been given other --shards or --replicas";
            return Err(Error::Unavailable(format!("{} {problem}", node.hello.name)));
        }
        let is_intended = own.reply.has_data || is_founding_allowed(&self.data);
        if founder_among(&nodes)? != own.hello.id || !is_intended && waited < LISTENING_TIME {
            return Ok(None);
        }
        if !is_intended && founders.len() == 1 {
            return Err(Error::Unavailable(NO_KNOWN_NODE.into()));
        }
        self.found(&nodes).await.map(Some)
    }

    /// Returns the nodes that answered, and the error of one that did not.
    async fn probe_all(&self) -> (ProbedNodes, Option<Error>) {
        let last_refused = self.network.last_refused_member();
        let addresses = self.seeds.iter().cloned().chain(last_refused);
        let mut nodes = ProbedNodes::new();
        let mut failure = None;
        for probed in join_all(addresses.map(|address| self.probe(address))).await {
            match probed {
                Ok(node) => _ = nodes.insert(node.hello.id, node),
                Err(error) => failure = Some(error),
            }
        }
        (nodes, failure)
    }

    async fn probe(&self, address: String) -> Result<ProbedNode> {
        let (link, hello) = self.network.dial(&address, Purpose::Control).await?;
        let reply = Call::Probe.send_on(&self.network, link).await?;
        Ok(ProbedNode { hello, reply })
    }

    async fn join_through(
        &self,
        own: &ProbedNode,
        via: &Hello,
        membership: &Membership,
    ) -> Result<u64> {
        if own.reply.has_data {
            return refused(format!(
                "it has databases of its own, which joining the cluster of {} would replace; start it \
                 with an empty data folder, and import them",
                via.name
            ));
        }
        if membership.on_node(own.hello.id).is_none() {
            let newest = self.network.state.gate.supported().newest;
            let change = MembershipChange::Join(own.member(Role::Joining), newest);
            let call = Call::Relay(LeaderRequest::Change(change));
            match call.send::<Result<()>>(&self.network, via.id).await? {
                Err(Error::Unavailable(cause)) => {
                    return Err(Error::Unavailable(format!(
                        "the cluster of {} cannot take it in yet: {cause}. If a majority of that is lost \
                         for good, see `dolerite cluster recover --help`",
                        via.name
                    )));
                }
                outcome => outcome?,
            }
        }
        // The entries that this node wrote on its own must not pass for the cluster's.
        let shard = self.network.state.system_shard.clone();
        let clear = move || {
            let state_machine = shard.state_machine();
            state_machine.install_snapshot(&mut state_machine.empty_snapshot())
        };
        match unblock(clear).await?? {
            true => Ok(membership.cluster),
            false => Err(Error::Unavailable("its databases are in use".into())),
        }
    }

    async fn found(&self, nodes: &ProbedNodes) -> Result<u64> {
        let state = &self.network.state;
        let mut members = Vec::from_iter(nodes.values().map(|node| node.member(Role::Voter)));
        members.sort_by_key(|member| (member.node() != state.id, member.name.clone()));
        let names = Vec::from_iter(members.iter().map(|member| &*member.name));
        let mut seen = BTreeSet::new();
        if let Some(name) = names.iter().find(|&name| !seen.insert(name)) {
            return refused(format!("two nodes are named \"{name}\" (--node)"));
        }
        tracing::info!("forming a cluster of {}", names.join(", "));
        let cluster = new_id()?;
        let (shards, replicas) = self.own_reply.lock().size;
        let membership = Membership::for_new_cluster(cluster, members, shards, replicas)?;
        let shard = state.system_shard.clone();
        match unblock(move || found(&shard, membership)).await? {
            Ok(()) => Ok(cluster),
            // The log may hold the membership although writing it failed, so there must be no second attempt.
            Err(error) => refused(error.to_string()),
        }
    }
}

/// The founder is the node that has data, or else the voter with the lowest id, on which all nodes agree.
fn founder_among(nodes: &ProbedNodes) -> Result<NodeId> {
    let with_data = Vec::from_iter(nodes.values().filter(|node| node.reply.has_data));
    let first_voter = nodes.values().find(|node| !node.reply.is_replica);
    match (&with_data[..], first_voter) {
        ([first, second, ..], _) => refused(format!(
            "both {} and {} have databases, and a cluster can start from only one data folder",
            first.hello.name, second.hello.name
        )),
        ([node], _) if !node.reply.is_replica => Ok(node.hello.id),
        ([], Some(node)) => Ok(node.hello.id),
        _ => {
            refused("a read replica cannot start a cluster; give it --join with a voter's address")
        }
    }
}
