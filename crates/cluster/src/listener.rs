//! Accepts connections from other nodes, and passes each to whatever serves its [`Purpose`].

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dolerite_platform::clock::sleep;
use tokio::sync::{Semaphore, mpsc};

use crate::control::Control;
use crate::events::Event;
use crate::net::transport::{Listener, Socket};
use crate::net::{Link, Network, Purpose, snapshots};
use crate::{Membership, NodeId};

/// The most connections that have yet to prove the secret, from one address and from all. Further ones are closed.
const MAX_HANDSHAKES_PER_ADDRESS: usize = 256;
const MAX_HANDSHAKES: usize = 2048;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The addresses from which handshakes are under way.
#[derive(Default)]
struct Handshakes(Vec<(IpAddr, Weak<()>)>);

impl Handshakes {
    /// The handshake counts against the limits until the result is dropped.
    fn admit(&mut self, from: IpAddr) -> Option<Arc<()>> {
        self.0.retain(|(_, permit)| permit.strong_count() > 0);
        let from_there = self.0.iter().filter(|(address, _)| *address == from);
        if from_there.count() >= MAX_HANDSHAKES_PER_ADDRESS || self.0.len() >= MAX_HANDSHAKES {
            return None;
        }
        let permit = Arc::default();
        self.0.push((from, Arc::downgrade(&permit)));
        Some(permit)
    }
}

pub(crate) struct PeerServer {
    network: Arc<Network>,
    control: Arc<Control>,
    /// Links for clients' requests leave this crate here.
    request_links: mpsc::UnboundedSender<Link>,
    /// Only one Raft snapshot is received at a time, since each takes as much disk space as its shard.
    snapshot_slot: Arc<Semaphore>,
}

impl PeerServer {
    pub fn new(control: Arc<Control>, request_links: mpsc::UnboundedSender<Link>) -> Arc<Self> {
        Arc::new(Self {
            network: control.network.clone(),
            control,
            request_links,
            snapshot_slot: Arc::new(Semaphore::new(1)),
        })
    }

    pub async fn run(self: Arc<Self>, mut listener: Box<dyn Listener>) {
        let mut handshakes = Handshakes::default();
        loop {
            let Ok(socket) = poll_fn(|context| listener.poll_accept(context)).await else {
                // The process has most likely run out of descriptors, which closing connections will free.
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            let Ok(from) = socket.peer_addr() else {
                continue;
            };
            let Some(permit) = handshakes.admit(from.ip()) else {
                continue;
            };
            let server = self.clone();
            self.network.executor.spawn(async move {
                if let Err(error) = server.serve(socket, permit).await
                    && matches!(
                        error.kind(),
                        ErrorKind::InvalidData | ErrorKind::PermissionDenied
                    )
                {
                    let message = format!("refused a node at {}: {error}", from.ip());
                    server.network.state.warn_once(message);
                }
            });
        }
    }

    async fn serve(&self, socket: Socket, handshake_permit: Arc<()>) -> io::Result<()> {
        let (link, peer, purpose) = self.network.accept(socket).await?;
        drop(handshake_permit);
        match purpose {
            Purpose::Control => self.control.answer(link).await,
            Purpose::Requests => self
                .request_links
                .send(link)
                .map_err(|_| ErrorKind::BrokenPipe.into()),
            Purpose::Messages => self.receive_messages(link, peer.id).await,
            Purpose::Snapshot {
                shard,
                from,
                to,
                term,
            } => {
                let group = self.control.groups.get(shard);
                let group = group.filter(|group| group.mailbox.member == to);
                let slot = self.snapshot_slot.clone().try_acquire_owned().ok();
                let receiving =
                    snapshots::receive(&self.network, link, group.zip(slot), from, term);
                if let Err(error) = receiving.await {
                    let message = format!("cannot receive a snapshot: {error}");
                    self.network.state.warn_once(message);
                }
                Ok(())
            }
        }
    }

    async fn receive_messages(&self, mut link: Link, from: NodeId) -> io::Result<()> {
        let receive = async {
            loop {
                let message = link.receive().await?;
                self.network.events.send(Event::Message(from, message));
            }
        };
        let mut membership = self.network.state.watch_membership();
        let is_removed = |nodes: &Option<Arc<Membership>>| {
            nodes.as_ref().is_some_and(|nodes| nodes.has_removed(from))
        };
        tokio::select! {
            biased;
            // A node that has been removed is told so when it dials again.
            _ = membership.wait_for(is_removed) => Ok(()),
            ended = receive => ended,
        }
    }
}
