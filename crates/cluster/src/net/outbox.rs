//! The messages of all shards on their way to one node. They are dropped while the node cannot be reached, since Raft
//! sends again whatever still matters.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use dolerite_platform::clock::sleep;
use futures_lite::future::or;
use tokio::sync::{mpsc, oneshot};

use super::{Link, Network, Purpose};
use crate::events::Event;
use crate::{NodeId, PeerMessage};

const CAPACITY: usize = 2048;
const WRITE_SIZE: usize = 256 << 10;
const REDIAL_DELAY: Duration = Duration::from_millis(100);

pub(crate) struct Outbox {
    queue: mpsc::Sender<PeerMessage>,
    /// Dropping this ends the task that keeps the connection.
    _stop: oneshot::Sender<()>,
}

impl Outbox {
    pub fn open(network: &Arc<Network>, to: NodeId) -> Self {
        let (queue, messages) = mpsc::channel(CAPACITY);
        let (stop, stopped) = oneshot::channel();
        let task = or(
            async { _ = stopped.await },
            keep_connected(network.clone(), to, messages),
        );
        network.executor.spawn(task);
        Self { queue, _stop: stop }
    }

    /// Returns false if the message had to be dropped.
    pub fn send(&self, message: PeerMessage) -> bool {
        self.queue.try_send(message).is_ok()
    }
}

async fn keep_connected(
    network: Arc<Network>,
    to: NodeId,
    mut messages: mpsc::Receiver<PeerMessage>,
) {
    let name = || {
        let member = network
            .state
            .membership()
            .and_then(|nodes| nodes.on_node(to).cloned());
        member.map_or_else(|| "the leader".to_owned(), |member| member.name)
    };
    let mut last_failure = None;
    while !network.state.is_halted() {
        let failure = match network.dial_node(to, Purpose::Messages).await {
            Ok(link) => {
                if last_failure.take().is_some() {
                    tracing::info!("connected to {}", name());
                }
                send_until_failure(link, &mut messages).await
            }
            Err(error) => error,
        };
        if last_failure.replace(failure.kind()) != Some(failure.kind()) {
            tracing::warn!("no connection to {}: {failure}", name());
        }
        sleep(REDIAL_DELAY).await;
        while messages.try_recv().is_ok() {}
        network.events.send(Event::Unreachable(to));
    }
}

async fn send_until_failure(link: Link, messages: &mut mpsc::Receiver<PeerMessage>) -> io::Error {
    let (mut reader, mut writer) = link.split();
    let write = async {
        while let Some(first) = messages.recv().await {
            writer.queue_message(&first);
            while writer.queued() < WRITE_SIZE
                && let Ok(next) = messages.try_recv()
            {
                writer.queue_message(&next);
            }
            writer.flush().await?;
        }
        Ok(())
    };
    // The other end sends nothing. Reading only shows at once that it has closed the connection.
    let read = async { reader.receive().await.map(drop) };
    or(write, read)
        .await
        .err()
        .unwrap_or_else(|| io::ErrorKind::BrokenPipe.into())
}
