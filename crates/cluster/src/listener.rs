//! Takes connections from other nodes, and gives each to whoever serves its purpose.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::sleep;

use crate::control::Control;
use crate::driver::{Event, Events};
use crate::net::{Link, Purpose, decode, snapshots};
use crate::{Membership, NodeId};

/// Connections that have yet to prove the secret, from one address and from all. Further ones are closed.
const MAX_HANDSHAKES_EACH: usize = 256;
const MAX_HANDSHAKES: usize = 2048;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Where the handshakes under way come from.
#[derive(Default)]
struct Handshakes(Vec<(IpAddr, Weak<()>)>);

impl Handshakes {
    /// The place is taken until it is dropped.
    fn admit(&mut self, from: IpAddr) -> Option<Arc<()>> {
        self.0.retain(|(_, place)| place.strong_count() > 0);
        let from_there = self
            .0
            .iter()
            .filter(|(address, _)| *address == from)
            .count();
        let place = (from_there < MAX_HANDSHAKES_EACH && self.0.len() < MAX_HANDSHAKES)
            .then(Arc::default)?;
        self.0.push((from, Arc::downgrade(&place)));
        Some(place)
    }
}

pub(crate) async fn listen(
    listener: TcpListener,
    control: Arc<Control>,
    forwarded: mpsc::UnboundedSender<Link>,
) {
    let (mut handshakes, snapshot_place) = (Handshakes::default(), Arc::new(Semaphore::new(1)));
    loop {
        let Ok((socket, from)) = listener.accept().await else {
            // Most likely out of descriptors, which closing connections will free.
            sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let Some(place) = handshakes.admit(from.ip()) else {
            continue;
        };
        let (control, forwarded, snapshot_place) =
            (control.clone(), forwarded.clone(), snapshot_place.clone());
        tokio::spawn(async move {
            let served = serve(socket, place, &control, &forwarded, snapshot_place).await;
            let is_worth_telling = |error: &io::Error| {
                matches!(
                    error.kind(),
                    io::ErrorKind::InvalidData | io::ErrorKind::PermissionDenied
                )
            };
            if let Some(error) = served.err().filter(is_worth_telling) {
                (control.network).complain(format!("refused a node at {}: {error}", from.ip()));
            }
        });
    }
}

async fn serve(
    socket: TcpStream,
    handshake_place: Arc<()>,
    control: &Control,
    forwarded: &mpsc::UnboundedSender<Link>,
    snapshot_place: Arc<Semaphore>,
) -> io::Result<()> {
    let network = &control.network;
    let (link, peer, purpose) = network.admit(socket).await?;
    drop(handshake_place);
    match purpose {
        Purpose::Control => control.answer(link).await,
        Purpose::Requests => forwarded
            .send(link)
            .map_err(|_| io::ErrorKind::BrokenPipe.into()),
        Purpose::Snapshot {
            shard,
            from,
            to,
            term,
        } => {
            if let Err(error) =
                snapshots::receive(network, snapshot_place, link, shard, (from, to), term).await
            {
                network.complain(format!("cannot receive a snapshot: {error}"));
            }
            Ok(())
        }
        Purpose::Messages => {
            let mut membership = network.membership.subscribe();
            let is_removed = |all: &Option<Arc<Membership>>| {
                all.as_ref().is_some_and(|all| all.has_removed(peer.id))
            };
            tokio::select! {
                ended = take_letters(link, peer.id, &network.events) => ended,
                // It is told so when it dials again.
                _ = membership.wait_for(is_removed) => Ok(()),
            }
        }
    }
}

async fn take_letters(mut link: Link, from: NodeId, events: &Events) -> io::Result<()> {
    loop {
        events.send(Event::Letter(from, decode(&link.reader.receive().await?)?));
    }
}
