//! The letters of all shards on their way to one node. They are dropped while it cannot be reached.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::{Link, Network, Purpose};
use crate::driver::Event;
use crate::{NodeId, PeerMessage};

const CAPACITY: usize = 2048;
const WRITE_SIZE: usize = 256 << 10;
const REDIAL_DELAY: Duration = Duration::from_millis(100);

pub(crate) struct Outbox {
    queue: mpsc::Sender<PeerMessage>,
    task: JoinHandle<()>,
}

impl Outbox {
    pub fn open(network: Arc<Network>, to: NodeId) -> Self {
        let (queue, messages) = mpsc::channel(CAPACITY);
        let task = tokio::spawn(keep_connected(network, to, messages));
        Self { queue, task }
    }

    /// Returns false if it had to be dropped.
    pub fn send(&self, letter: PeerMessage) -> bool {
        self.queue.try_send(letter).is_ok()
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn keep_connected(
    network: Arc<Network>,
    to: NodeId,
    mut messages: mpsc::Receiver<PeerMessage>,
) {
    let mut last_failure = None;
    while network.shard.check().is_ok() {
        let name = || {
            let member = network.membership().and_then(|all| all.member(to).cloned());
            member.map_or_else(|| "the leader".to_owned(), |member| member.name)
        };
        let failure = match network.dial_node(to, Purpose::Messages).await {
            Ok(link) => {
                if last_failure.take().is_some() {
                    tracing::info!("connected to {}", name());
                }
                pump(link, &mut messages).await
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

async fn pump(link: Link, messages: &mut mpsc::Receiver<PeerMessage>) -> io::Error {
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
    // Nothing ever comes this way. Reading only shows at once that the other end has gone.
    let ended = tokio::select! {
        written = write => written,
        read = reader.receive() => read.map(drop),
    };
    ended
        .err()
        .unwrap_or_else(|| io::ErrorKind::BrokenPipe.into())
}
