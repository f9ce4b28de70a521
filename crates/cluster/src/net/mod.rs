//! Connections between nodes: who this node is, where the others are, and who is let in.

#[cfg(any(test, fuzzing))]
pub(crate) mod checks;
mod handshake;
mod link;
pub(crate) mod outbox;
pub(crate) mod snapshots;
mod tls;
pub mod transport;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use dolerite_store::Shard;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::driver::Events;
use crate::group::Group;
use crate::identity::Identity;
use crate::{
    ClusterVersion, Config, Input, Leadership, MAX_SHARDS, Membership, NodeId, VersionGate,
    VersionRange, tagged_enum,
};
use handshake::{Credentials, Side};
pub use link::{Link, LinkReader, LinkWriter};
pub(crate) use link::{decode, invalid};
pub(crate) use tokio::net::TcpStream as Socket;

/// Short, because a new attempt gets through a healed network sooner than TCP's own retries.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Each complaint is logged once, until there have been this many different ones.
const COMPLAINTS_KEPT: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub id: NodeId,
    pub name: String,
    pub cluster: Option<u64>,
    pub address: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    /// The dialer's letters, for all shards.
    Messages,
    Snapshot {
        shard: u32,
        from: NodeId,
        to: NodeId,
        term: u64,
    },
    /// Clients' requests, which are the node's business.
    Requests,
    /// One call and its answer. It alone is open to a node that is in no cluster yet.
    Control,
}

tagged_enum! { Purpose {
    0 => Messages, since ClusterVersion::V2;
    1 => Snapshot { shard, from, to, term }, since ClusterVersion::V2;
    2 => Requests, since ClusterVersion::V2;
    3 => Control, since ClusterVersion::V2;
}}

#[derive(Debug)]
enum Refusal {
    OtherCluster,
    NotJoined,
    Removed,
}

tagged_enum! { Refusal {
    0 => OtherCluster, since ClusterVersion::V2;
    1 => NotJoined, since ClusterVersion::V2;
    2 => Removed, since ClusterVersion::V2;
}}

impl Purpose {
    /// How long the other end may leave bytes unacknowledged, or unread.
    fn patience(self) -> Duration {
        Duration::from_secs(match self {
            Self::Messages => 2,
            Self::Requests | Self::Control => 10,
            Self::Snapshot { .. } => 120,
        })
    }
}

/// What any thread can learn of a shard, whether or not this node has it.
#[derive(Default)]
pub(crate) struct Post {
    pub leadership: watch::Sender<Leadership>,
    /// An entry that it has committed.
    pub committed: AtomicU64,
}

pub(crate) struct Network {
    pub identity: Mutex<Identity>,
    /// Shard 0.
    pub shard: Arc<Shard>,
    pub groups: RwLock<BTreeMap<u32, Arc<Group>>>,
    /// Whether the node is stopping. It is read-locked while a shard is taken on or given up.
    pub closing: RwLock<bool>,
    /// By shard, for as many as there can be.
    pub posts: Box<[Post]>,
    pub shard_count: AtomicU32,
    pub gate: Arc<VersionGate>,
    pub events: Events,
    pub membership: watch::Sender<Option<Arc<Membership>>>,
    /// Where this node listens. If that is every interface, each peer is told the one that it reached.
    address: String,
    credentials: Credentials,
    /// What nodes have said of themselves, or else the roster.
    addresses: Mutex<HashMap<NodeId, String>>,
    complaints: Mutex<HashSet<String>>,
    is_removed: AtomicBool,
    /// A member of a cluster that looked for a fellow member here, and was turned away.
    pub last_caller: Mutex<Option<String>>,
}

impl Network {
    pub fn new(
        config: &Config,
        identity: Identity,
        address: String,
        shard: Arc<Shard>,
        events: Events,
    ) -> crate::Result<Self> {
        let secret = config.secret.as_deref().unwrap_or_default();
        Ok(Self {
            identity: Mutex::new(identity),
            shard,
            groups: RwLock::default(),
            closing: RwLock::new(false),
            posts: (0..MAX_SHARDS).map(|_| Post::default()).collect(),
            shard_count: AtomicU32::new(1),
            gate: Arc::new(VersionGate::new(VersionRange::held_at(config.max_version)?)),
            events,
            membership: watch::Sender::new(None),
            address,
            credentials: Credentials::new(secret, config.tls.as_deref())?,
            addresses: Mutex::default(),
            complaints: Mutex::default(),
            is_removed: AtomicBool::new(false),
            last_caller: Mutex::default(),
        })
    }

    pub fn id(&self) -> NodeId {
        self.identity.lock().id
    }

    pub fn group(&self, shard: u32) -> Option<Arc<Group>> {
        self.groups.read().get(&shard).cloned()
    }

    pub fn leadership(&self, shard: u32) -> watch::Receiver<Leadership> {
        self.posts[shard as usize].leadership.subscribe()
    }

    pub fn membership(&self) -> Option<Arc<Membership>> {
        self.membership.borrow().clone()
    }

    pub fn set_membership(&self, membership: Arc<Membership>) {
        self.shard_count.store(membership.shard_count(), SeqCst);
        let last = self.membership.send_replace(Some(membership.clone()));
        let mut addresses = self.addresses.lock();
        for member in &membership.members {
            let before = last.as_ref().and_then(|last| last.member(member.id));
            let has_moved = before.is_some_and(|before| before.address != member.address);
            if has_moved || !addresses.contains_key(&member.id) {
                addresses.insert(member.id, member.address.clone());
            }
        }
        drop(addresses);
        if membership.has_removed(self.id()) {
            self.halt_as_removed();
        }
    }

    pub fn is_removed(&self) -> bool {
        self.is_removed.load(SeqCst)
    }

    fn halt_as_removed(&self) {
        self.is_removed.store(true, SeqCst);
        (self.shard)
            .halt("it was removed from the cluster; empty its data folder to join as a new node");
    }

    pub fn complain(&self, message: String) {
        let mut complaints = self.complaints.lock();
        if complaints.len() >= COMPLAINTS_KEPT {
            complaints.clear();
        }
        if !complaints.contains(&message) {
            tracing::warn!("{message}");
            complaints.insert(message);
        }
    }

    /// `local` is this node's end of a connection.
    pub fn hello(&self, local: Option<SocketAddr>) -> Hello {
        let Identity { id, name, cluster } = self.identity.lock().clone();
        let wildcard = self
            .address
            .parse()
            .ok()
            .filter(|own: &SocketAddr| own.ip().is_unspecified());
        let reached = wildcard
            .zip(local)
            .map(|(own, local)| SocketAddr::new(local.ip().to_canonical(), own.port()).to_string());
        let address = reached.or_else(|| wildcard.and(self.addresses.lock().get(&id).cloned()));
        let address = address.unwrap_or_else(|| self.address.clone());
        Hello {
            id,
            name,
            cluster,
            address,
        }
    }

    fn learn(&self, own: Hello, peer: &Hello) {
        let mut addresses = self.addresses.lock();
        addresses.insert(peer.id, peer.address.clone());
        if peer.id != own.id {
            addresses.insert(own.id, own.address.clone());
        }
        // Until it has joined, there is no replica to listen.
        if own.cluster.is_some() && peer.id != own.id {
            let first = self.events.mailbox(0, own.id);
            first.input(Input::Address(peer.id, peer.address.clone()));
            first.input(Input::Address(own.id, own.address));
        }
    }

    pub async fn dial_node(&self, node: NodeId, purpose: Purpose) -> io::Result<Link> {
        let address = self.addresses.lock().get(&node).cloned();
        let address = address.ok_or_else(|| io::Error::other("its address is not known yet"))?;
        match self.dial(&address, purpose).await? {
            (link, peer) if peer.id == node => Ok(link),
            _ => Err(io::Error::other(format!(
                "another node now listens on {address}"
            ))),
        }
    }

    pub async fn dial(&self, address: &str, purpose: Purpose) -> io::Result<(Link, Hello)> {
        let shake_hands = async {
            self.gate.require(&purpose).map_err(io::Error::other)?;
            let socket = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
            tune(&socket, purpose)?;
            let own = self.hello(socket.local_addr().ok());
            let mut handshake = self
                .credentials
                .greet(socket, Side::Dialer, self.gate.acceptable())
                .await?;
            handshake.send(&(&own, purpose)).await?;
            let peer = handshake
                .receive::<Result<Hello, Refusal>>()
                .await?
                .map_err(|refusal| {
                    io::Error::other(match refusal {
                        Refusal::OtherCluster => "it belongs to another cluster",
                        Refusal::NotJoined => "one of the two nodes has not joined the cluster yet",
                        Refusal::Removed => {
                            self.halt_as_removed();
                            "this node was removed from the cluster"
                        }
                    })
                })?;
            self.learn(own, &peer);
            Ok((handshake.finish(), peer))
        };
        let outcome = timeout(HANDSHAKE_TIMEOUT, shake_hands)
            .await
            .map_err(io::Error::from)
            .flatten();
        outcome.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot reach {address}: {error}"))
        })
    }

    pub async fn admit(&self, socket: Socket) -> io::Result<(Link, Hello, Purpose)> {
        let shake_hands = async {
            // The purpose is not known yet. A dead dialer is found out by the keepalive.
            tune(&socket, Purpose::Requests)?;
            let own = self.hello(socket.local_addr().ok());
            let mut handshake = self
                .credentials
                .greet(socket, Side::Listener, self.gate.acceptable())
                .await?;
            let (peer, purpose): (Hello, Purpose) = handshake.receive().await?;
            let refusal = match (own.cluster, peer.cluster) {
                (Some(ours), Some(theirs)) if ours != theirs => Some(Refusal::OtherCluster),
                _ if self
                    .membership()
                    .is_some_and(|all| all.has_removed(peer.id)) =>
                {
                    Some(Refusal::Removed)
                }
                (None, _) | (_, None) if purpose != Purpose::Control => Some(Refusal::NotJoined),
                _ => None,
            };
            handshake
                .send(&refusal.as_ref().map_or(Ok(&own), Err))
                .await?;
            match refusal {
                Some(Refusal::OtherCluster) => Err(invalid("it belongs to another cluster")),
                Some(_) => {
                    if peer.cluster.is_some() {
                        *self.last_caller.lock() = Some(peer.address);
                    }
                    Err(io::ErrorKind::ConnectionRefused.into())
                }
                None => {
                    self.learn(own, &peer);
                    Ok((handshake.finish(), peer, purpose))
                }
            }
        };
        timeout(HANDSHAKE_TIMEOUT, shake_hands).await?
    }
}

fn tune(socket: &TcpStream, purpose: Purpose) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let (socket, second) = (SockRef::from(socket), Duration::from_secs(1));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(second).with_interval(second))?;
    socket.set_tcp_user_timeout(Some(purpose.patience()))
}
