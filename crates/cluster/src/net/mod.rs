//! Connections between nodes: who this node is, where the others are, and who is let in.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod handshake;
mod link;
pub(crate) mod outbox;
pub(crate) mod snapshots;
mod tls;
pub mod transport;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use dolerite_platform::clock::timeout;
use dolerite_store::Term;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::events::EventSender;
use crate::executor::Executor;
use crate::identity::Identity;
use crate::state::ClusterState;
use crate::{ClusterVersion, Config, Input, MemberId, Membership, NodeId, member_of, tagged_enum};
use handshake::{Credentials, Side};
#[cfg(any(test, fuzzing))]
pub(crate) use link::decode;
use link::invalid;
pub use link::{Link, LinkReader, LinkWriter};
use transport::{Socket, Transport};

/// This is short because a new attempt gets through a healed network sooner than TCP's own retries.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// How a node introduces itself on a new connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub id: NodeId,
    pub name: String,
    pub cluster: Option<u64>,
    pub address: String,
}

/// What a connection carries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// The dialer's Raft messages and heartbeats, for all shards.
    Messages,
    /// One Raft snapshot.
    Snapshot {
        shard: u32,
        from: MemberId,
        to: MemberId,
        term: Term,
    },
    /// Clients' requests, which this crate does not read.
    Requests,
    /// One [`Call`](crate::control::Call) and its reply. This is the only purpose open to a node in no cluster.
    Control,
}

tagged_enum! { Purpose {
    0 => Messages, since ClusterVersion::V2;
    1 => Snapshot { shard, from, to, term }, since ClusterVersion::V2;
    2 => Requests, since ClusterVersion::V2;
    3 => Control, since ClusterVersion::V2;
}}

impl Purpose {
    /// How long the other end may leave bytes unacknowledged, or unread.
    fn peer_timeout(self) -> Duration {
        Duration::from_secs(match self {
            Self::Messages => 2,
            Self::Requests | Self::Control => 10,
            Self::Snapshot { .. } => 120,
        })
    }
}

/// Why a listener turns a dialer away in the handshake.
#[derive(Debug)]
pub enum Refusal {
    OtherCluster,
    NotJoined,
    Removed,
}

tagged_enum! { Refusal {
    0 => OtherCluster, since ClusterVersion::V2;
    1 => NotJoined, since ClusterVersion::V2;
    2 => Removed, since ClusterVersion::V2;
}}

pub(crate) struct Network {
    pub state: Arc<ClusterState>,
    pub events: EventSender,
    pub executor: Executor,
    transport: Arc<dyn Transport>,
    credentials: Credentials,
    identity: Mutex<Identity>,
    /// Where this node listens. If that is every interface, each peer is told the address at which it reached this node.
    address: String,
    /// The address that each node has last given for itself, or else the one in the membership.
    addresses: Mutex<HashMap<NodeId, String>>,
    last_refused_member: Mutex<Option<String>>,
}

impl Network {
    pub fn new(
        config: &Config,
        identity: Identity,
        address: String,
        transport: Arc<dyn Transport>,
        state: Arc<ClusterState>,
        events: EventSender,
        executor: Executor,
    ) -> io::Result<Self> {
        let secret = config.secret.as_deref().unwrap_or_default();
        Ok(Self {
            state,
            events,
            executor,
            transport,
            credentials: Credentials::new(secret, config.tls.as_deref())?,
            identity: Mutex::new(identity),
            address,
            addresses: Mutex::default(),
            last_refused_member: Mutex::default(),
        })
    }

    pub fn identity(&self) -> Identity {
        self.identity.lock().clone()
    }

    pub fn set_identity(&self, identity: Identity) {
        *self.identity.lock() = identity;
    }

    /// Whether this node has been let into a cluster. It may not have the cluster's data yet.
    pub fn has_cluster(&self) -> bool {
        self.identity.lock().cluster.is_some()
    }

    /// The address of the last member of a cluster that was refused here. A node that has lost its disk finds its
    /// cluster again that way.
    pub fn last_refused_member(&self) -> Option<String> {
        self.last_refused_member.lock().clone()
    }

    /// Publishes shard 0's membership, and adopts the addresses in it that are new or have changed.
    pub fn set_membership(&self, membership: &Arc<Membership>) {
        let mut addresses = self.addresses.lock();
        let previous = self.state.set_membership(membership.clone());
        for member in &membership.members {
            let before = previous
                .as_ref()
                .and_then(|previous| previous.member(member.id));
            let has_moved = before.is_some_and(|before| before.address != member.address);
            if has_moved || !addresses.contains_key(&member.node()) {
                addresses.insert(member.node(), member.address.clone());
            }
        }
    }

    /// `local` is this node's end of the connection on which the hello will be sent.
    pub fn hello(&self, local: Option<SocketAddr>) -> Hello {
        let Identity { id, name, cluster } = self.identity();
        let wildcard = self
            .address
            .parse::<SocketAddr>()
            .ok()
            .filter(|own| own.ip().is_unspecified());
        let reached_at = match (wildcard, local) {
            (Some(own), Some(local)) => {
                Some(SocketAddr::new(local.ip().to_canonical(), own.port()).to_string())
            }
            (Some(_), None) => self.addresses.lock().get(&id).cloned(),
            (None, _) => None,
        };
        let address = reached_at.unwrap_or_else(|| self.address.clone());
        Hello {
            id,
            name,
            cluster,
            address,
        }
    }

    /// Records the addresses that a handshake has shown, and passes them to shard 0, whose membership stores them.
    fn record_addresses(&self, own: Hello, peer: &Hello) {
        let mut addresses = self.addresses.lock();
        addresses.insert(peer.id, peer.address.clone());
        if peer.id == own.id {
            return;
        }
        addresses.insert(own.id, own.address.clone());
        // Until this node has joined, it has no replica to take the inputs.
        if own.cluster.is_some() {
            let mailbox = self.events.mailbox(0, member_of(own.id));
            mailbox.send(Input::Address(peer.id, peer.address.clone()));
            mailbox.send(Input::Address(own.id, own.address));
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
            let gate = &self.state.gate;
            gate.require(&purpose).map_err(io::Error::other)?;
            let socket = within(CONNECT_TIMEOUT, self.transport.connect(address)).await?;
            socket.set_peer_timeout(purpose.peer_timeout())?;
            let own = self.hello(socket.local_addr().ok());
            let mut handshake = self
                .credentials
                .greet(socket, Side::Dialer, gate.acceptable())
                .await?;
            handshake.send(&(&own, purpose)).await?;
            let reason = match handshake.receive().await? {
                Ok(peer) => {
                    self.record_addresses(own, &peer);
                    return Ok((handshake.finish(), peer));
                }
                Err(Refusal::OtherCluster) => "it belongs to another cluster",
                Err(Refusal::NotJoined) => "one of the two nodes has not joined the cluster yet",
                Err(Refusal::Removed) => {
                    self.state.halt_as_removed();
                    "this node was removed from the cluster"
                }
            };
            Err(io::Error::other(reason))
        };
        let outcome = within(HANDSHAKE_TIMEOUT, shake_hands).await;
        outcome.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot reach {address}: {error}"))
        })
    }

    pub async fn accept(&self, socket: Socket) -> io::Result<(Link, Hello, Purpose)> {
        let shake_hands = async {
            // The purpose is not known yet. On this side the timeout only has to find a dialer that has died.
            socket.set_peer_timeout(Purpose::Requests.peer_timeout())?;
            let own = self.hello(socket.local_addr().ok());
            let versions = self.state.gate.acceptable();
            let mut handshake = self
                .credentials
                .greet(socket, Side::Listener, versions)
                .await?;
            let (peer, purpose): (Hello, Purpose) = handshake.receive().await?;
            let refusal = self.refusal(&own, &peer, purpose);
            handshake
                .send(&refusal.as_ref().map_or(Ok(&own), Err))
                .await?;
            match refusal {
                Some(Refusal::OtherCluster) => Err(invalid("it belongs to another cluster")),
                Some(_) => {
                    if peer.cluster.is_some() {
                        *self.last_refused_member.lock() = Some(peer.address);
                    }
                    Err(io::ErrorKind::ConnectionRefused.into())
                }
                None => {
                    self.record_addresses(own, &peer);
                    Ok((handshake.finish(), peer, purpose))
                }
            }
        };
        within(HANDSHAKE_TIMEOUT, shake_hands).await
    }

    fn refusal(&self, own: &Hello, peer: &Hello, purpose: Purpose) -> Option<Refusal> {
        let is_removed = self
            .state
            .membership()
            .is_some_and(|nodes| nodes.has_removed(peer.id));
        match (own.cluster, peer.cluster) {
            (Some(ours), Some(theirs)) if ours != theirs => Some(Refusal::OtherCluster),
            _ if is_removed => Some(Refusal::Removed),
            (None, _) | (_, None) if purpose != Purpose::Control => Some(Refusal::NotJoined),
            _ => None,
        }
    }
}

async fn within<T>(limit: Duration, future: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limit, future)
        .await
        .ok_or(io::ErrorKind::TimedOut)?
}
