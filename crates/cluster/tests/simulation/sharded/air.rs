//! What tasks see of the world. A task is a future on one node, which is polled each millisecond that the node
//! runs, and is dropped when it loses power.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use dolerite_cluster::{Leadership, NodeId, PeerMessage};
use dolerite_store::{Receipt, Shard};
use fastrand::Rng;

use crate::clients::ask_for;
use crate::ledger::{Checked, Ledger};
use crate::network::Network;
use crate::world::Flaw;

const CALL_TIMEOUT: u64 = 1500;

pub type Task = Pin<Box<dyn Future<Output = ()>>>;

/// A task on its way to another node.
pub struct Call {
    pub at: u64,
    pub path: (NodeId, NodeId),
    pub start: Box<dyn FnOnce(Place) -> Task>,
}

pub struct Shared {
    pub now: u64,
    pub random: Rng,
    pub flaw: Flaw,
    pub network: Network<(NodeId, NodeId, PeerMessage)>,
    pub calls: Vec<Call>,
    pub ledger: Ledger,
    /// By lineage, the highest commit number that a client has been shown.
    pub commits: BTreeMap<u64, u64>,
    /// The lineages that were said to have been created, and that nobody has tried to drop.
    pub living: BTreeSet<u64>,
    pub counts: BTreeMap<&'static str, u64>,
    pub verdict: Checked,
}

#[derive(Clone)]
pub struct Air(pub Rc<RefCell<Shared>>);

/// What one run of a server has in memory.
#[derive(Default)]
pub struct Memory {
    pub shards: BTreeMap<u32, Arc<Shard>>,
    pub leaderships: BTreeMap<u32, Leadership>,
    pub locks: BTreeSet<(&'static str, u64)>,
}

/// Where a task runs.
#[derive(Clone)]
pub struct Place {
    pub node: NodeId,
    pub air: Air,
    pub memory: Rc<RefCell<Memory>>,
}

pub struct Lock(Rc<RefCell<Memory>>, (&'static str, u64));

impl Drop for Lock {
    fn drop(&mut self) {
        self.0.borrow_mut().locks.remove(&self.1);
    }
}

pub async fn until<T>(mut look: impl FnMut() -> Option<T>) -> T {
    poll_fn(|_| look().map_or(Poll::Pending, Poll::Ready)).await
}

pub async fn outcome(receipt: Receipt) -> dolerite_store::Result<()> {
    ask_for(&receipt);
    until(|| receipt.outcome().cloned()).await
}

impl Air {
    pub fn with<T>(&self, action: impl FnOnce(&mut Shared) -> T) -> T {
        action(&mut self.0.borrow_mut())
    }

    pub fn now(&self) -> u64 {
        self.0.borrow().now
    }

    pub fn random(&self) -> Rng {
        self.with(|all| all.random.fork())
    }

    pub fn count(&self, what: &'static str) {
        self.with(|all| *all.counts.entry(what).or_default() += 1);
    }

    /// Keeps the first failure.
    pub fn judge(&self, check: impl FnOnce(&mut Shared) -> Checked) {
        self.with(|all| all.verdict = all.verdict.clone().and_then(|()| check(all)));
    }

    pub async fn sleep(&self, longest: u64) {
        let end = self.now() + self.random().u64(..=longest);
        until(|| (self.now() >= end).then_some(())).await;
    }
}

impl Place {
    pub fn shard(&self, number: u32) -> Option<Arc<Shard>> {
        self.memory.borrow().shards.get(&number).cloned()
    }

    pub fn try_lock(&self, kind: &'static str, key: u64) -> Option<Lock> {
        let is_taken = self.memory.borrow_mut().locks.insert((kind, key));
        is_taken.then(|| Lock(self.memory.clone(), (kind, key)))
    }

    pub async fn lock(&self, kind: &'static str, key: u64) -> Lock {
        until(|| self.try_lock(kind, key)).await
    }

    pub fn leader_of(&self, shard: u32) -> Option<NodeId> {
        self.memory.borrow().leaderships.get(&shard)?.leader
    }

    /// Runs `work` on `node`. It may arrive long after the caller has given up.
    pub async fn call<T: 'static>(
        &self,
        node: NodeId,
        work: impl AsyncFnOnce(Place) -> Option<T> + 'static,
    ) -> Option<T> {
        let (answer, caller) = (Rc::new(RefCell::new(None)), self.node);
        let reply = answer.clone();
        let start = move |there: Place| -> Task {
            Box::pin(async move {
                let air = there.air.clone();
                let outcome = work(there).await;
                air.sleep(3).await;
                if air.with(|all| all.network.is_open(node, caller)) {
                    *reply.borrow_mut() = Some(outcome);
                }
            })
        };
        self.air.with(|all| {
            let longest = if all.random.u32(..1000) < all.network.unreliability {
                4 * CALL_TIMEOUT
            } else {
                4
            };
            all.calls.push(Call {
                at: all.now + all.random.u64(..longest),
                path: (caller, node),
                start: Box::new(start),
            });
        });
        let deadline = self.air.now() + CALL_TIMEOUT;
        until(|| {
            answer
                .take()
                .or((self.air.now() >= deadline).then_some(None))
        })
        .await
    }
}
