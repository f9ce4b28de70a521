//! Asking other nodes to do [chores](super::chores), outside any session.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use dolerite_store::{Handle, RequestId};

use super::chores::PIECE_SIZE;
use super::dispatch::mismatch;
use super::messages::{Message, Reply};
use super::uplink::Uplink;
use super::{A_LEADER, Chore, Fruit, Patience, is_refusal, not_leader};
use crate::{Error, ErrorKind, Node, Result, timeout};

/// How long a change waits for the nodes that are up to hear of it.
const NEWS_TIMEOUT: Duration = Duration::from_secs(1);

/// No failure takes this long to notice, so the attempt was getting on, and the wait for a leader starts afresh.
const LONG_ATTEMPT: Duration = Duration::from_secs(15);

/// A series of chores for one node, in one shard.
pub(crate) struct Errand {
    uplink: Uplink,
    shard: u32,
    number: u64,
}

impl Errand {
    fn new(uplink: Uplink, shard: u32) -> Self {
        Self {
            number: uplink.new_number(),
            uplink,
            shard,
        }
    }

    /// [`ErrorKind::NotLeader`] says that the whole series may be begun again.
    pub async fn ask(&self, chore: Chore) -> Result<Fruit> {
        let is_final = matches!(chore, Chore::FinishImport);
        let ticket = self.uplink.ticket();
        let message = Message::Chore {
            ticket: ticket.number,
            shard: self.shard,
            chore,
        };
        let is_sent = self.uplink.send(self.number, message);
        match ticket.reply().await {
            Some(Reply::Chore(Err(error))) if is_refusal(&error) => Err(not_leader()),
            // The others do no harm when they are done twice.
            Some(Reply::Chore(Err(error)))
                if error.kind() == ErrorKind::OutcomeUnknown && !is_final =>
            {
                Err(not_leader())
            }
            Some(Reply::Chore(outcome)) => outcome,
            Some(_) => Err(mismatch()),
            None if is_sent && is_final => {
                let message = "the leader stopped answering while it was finishing the import";
                Err(Error::new(ErrorKind::OutcomeUnknown, message))
            }
            None => Err(not_leader()),
        }
    }

    pub async fn send_file(&self, file: &Handle, chore: fn(Bytes) -> Chore) -> Result<()> {
        let size = file.size()?;
        for offset in (0..size).step_by(PIECE_SIZE as usize) {
            let mut piece = vec![0; (size - offset).min(PIECE_SIZE) as usize];
            file.read_at(&mut piece, offset)?;
            self.ask(chore(piece.into())).await?;
        }
        Ok(())
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        self.uplink.send(self.number, Message::Close);
    }
}

impl Node {
    /// Waits for the shard to have a leader, which may be this node.
    pub(crate) async fn start_errand(self: &Arc<Self>, shard: u32) -> Result<Errand> {
        let seek = async {
            loop {
                if let Some(uplink) = self.seek_leader(shard, true).await {
                    return Errand::new(uplink, shard);
                }
            }
        };
        Patience::of_node(self).wait(seek, A_LEADER).await
    }

    /// Runs `attempt` with each leader of the shard in turn, until one takes it.
    pub(crate) async fn run_errand<T, F: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        shard: u32,
        attempt: impl Fn(Errand) -> F,
    ) -> Result<T> {
        let mut patience = None;
        loop {
            let (errand, began) = (self.start_errand(shard).await?, Instant::now());
            match attempt(errand).await {
                Err(error) if error.kind() == ErrorKind::NotLeader => self.pause(shard).await,
                outcome => return outcome,
            }
            patience.take_if(|_| began.elapsed() > LONG_ATTEMPT);
            patience
                .get_or_insert_with(|| Patience::of_node(self))
                .check(A_LEADER)?;
        }
    }

    pub(crate) async fn ask_leader(
        self: &Arc<Self>,
        shard: u32,
        chore: impl Fn() -> Chore,
    ) -> Result<Fruit> {
        let ask = |errand: Errand| {
            let chore = chore();
            async move { errand.ask(chore).await }
        };
        self.run_errand(shard, ask).await
    }

    /// Learns from the shard's leader what became of a write that was sent after the entry `after`. It fails
    /// with [`ErrorKind::NotLeader`] once the write can never commit, and otherwise waits.
    pub(super) async fn inquire(
        self: &Arc<Self>,
        shard: u32,
        request: RequestId,
        after: u64,
    ) -> Result<()> {
        loop {
            match self
                .ask_leader(shard, || Chore::Fate { request, after })
                .await
            {
                Ok(Fruit::Fate(Some(has_committed))) => {
                    return has_committed.then_some(()).ok_or_else(not_leader);
                }
                _ => futures_timer::Delay::new(NEWS_TIMEOUT / 10).await,
            }
        }
    }

    /// Has the nodes that are up catch up with shard 0. Sessions in other shards never ask it, and would
    /// otherwise go on for a moment with a right or a database that has been taken away.
    pub(crate) async fn spread_news(self: &Arc<Self>) {
        if !self.is_sharded() {
            return;
        }
        let tell = |id| {
            let node = self.clone();
            self.start_task(async move {
                if let Some(uplink) = node.link_to(id).await {
                    let _ = Errand::new(uplink, 0).ask(Chore::CatchUp).await;
                }
            })
        };
        let peers = self
            .router()
            .cluster
            .overview(false)
            .await
            .shards
            .swap_remove(0)
            .peers;
        let telling = Vec::from_iter(
            peers
                .iter()
                .filter(|peer| peer.is_up)
                .map(|peer| tell(peer.id)),
        );
        let all_told = async {
            for task in telling {
                task.await;
            }
        };
        timeout(NEWS_TIMEOUT, all_told).await;
    }
}
