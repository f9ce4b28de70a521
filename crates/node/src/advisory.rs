//! Advisory locks: numbers that sessions lock to keep each other out, and that mean nothing to the server.
//!
//! A database's locks are in the memory of its shard's leader, and are good for one term. The next leader starts
//! with none, so a session that held any in an earlier term can do nothing more.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use dolerite_engine::{Error, ErrorKind, Result};
use dolerite_store::{DatabaseId, Term};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A shared lock takes one of a key's permits, and an exclusive lock takes them all.
const PERMITS: usize = 1 << 24;
const MAX_KEYS_PER_SESSION: usize = 1000;

pub(crate) const LOCKS_LOST: &str = "this session's advisory locks were on a leader that has been replaced \
                                     or cannot be reached; connect again";

/// As in PostgreSQL, a pair of numbers never names the same lock as one number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LockKey {
    One(i64),
    Pair(i32, i32),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Lock {
    pub key: LockKey,
    pub is_shared: bool,
    /// The lock lasts until its transaction ends, and cannot be released earlier.
    pub is_transactional: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum LockRequest {
    Acquire {
        lock: Lock,
        waits: bool,
    },
    Release(Lock),
    /// This leaves the transaction's locks alone.
    ReleaseAll,
}

/// The Raft term in which a node leads a database's shard. Advisory locks last no longer than that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LeaderTerm {
    pub database: DatabaseId,
    pub shard: u32,
    pub term: Term,
}

type Name = (LeaderTerm, LockKey);

/// The keys that a session of this node holds or waits for, each with the number of such sessions.
#[derive(Default)]
pub(crate) struct LockTable(Mutex<BTreeMap<Name, (Arc<Semaphore>, usize)>>);

/// Keeps a key in the table.
struct Interest {
    table: Arc<LockTable>,
    name: Name,
    semaphore: Arc<Semaphore>,
}

impl Interest {
    fn new(table: &Arc<LockTable>, name: Name) -> Self {
        let mut keys = table.0.lock();
        let unheld = || (Arc::new(Semaphore::new(PERMITS)), 0);
        let (semaphore, sessions) = keys.entry(name).or_insert_with(unheld);
        *sessions += 1;
        Self {
            table: table.clone(),
            name,
            semaphore: semaphore.clone(),
        }
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        if let Entry::Occupied(mut entry) = self.table.0.lock().entry(self.name) {
            entry.get_mut().1 -= 1;
            if entry.get().1 == 0 {
                entry.remove();
            }
        }
    }
}

/// A session's hold on one key. Each acquisition counts, and needs a release of its own.
struct Hold {
    permits: OwnedSemaphorePermit,
    /// The acquisitions, by whether they are transactional and then by whether they are shared.
    counts: [[u64; 2]; 2],
    interest: Interest,
}

impl Hold {
    fn count(&mut self, lock: Lock) -> &mut u64 {
        &mut self.counts[usize::from(lock.is_transactional)][usize::from(lock.is_shared)]
    }

    /// Gives back the permits that the counts no longer need. Returns whether any are left.
    fn settle(&mut self) -> bool {
        let is_held = |is_shared: bool| self.counts.iter().any(|it| it[usize::from(is_shared)] > 0);
        let needed = if is_held(false) {
            PERMITS
        } else {
            is_held(true).into()
        };
        drop(self.permits.split(self.permits.num_permits() - needed));
        needed > 0
    }
}

/// A lock that a session has asked for, and does not hold yet.
pub(crate) struct Claim {
    lock: Lock,
    interest: Interest,
    /// The permits that the session needs beside those that it has.
    lacking: u32,
}

impl Claim {
    pub fn try_acquire(&self) -> Option<OwnedSemaphorePermit> {
        let semaphore = self.interest.semaphore.clone();
        semaphore.try_acquire_many_owned(self.lacking).ok()
    }

    /// Waits for the permits, first come first served.
    pub async fn acquire(&self) -> OwnedSemaphorePermit {
        let permits = (self.interest.semaphore.clone()).acquire_many_owned(self.lacking);
        permits.await.expect("the semaphore is never closed")
    }
}

/// The locks of one session. Dropping it releases them.
#[derive(Default)]
pub(crate) struct HeldLocks(BTreeMap<LockKey, Hold>);

impl HeldLocks {
    /// The leadership under which the locks were granted, if there are any.
    #[inline]
    pub fn leader_term(&self) -> Option<LeaderTerm> {
        (self.0.first_key_value()).map(|(_, hold)| hold.interest.name.0)
    }

    pub fn has_any(&self, is_transactional: bool) -> bool {
        (self.0.values()).any(|hold| hold.counts[usize::from(is_transactional)] != [0, 0])
    }

    pub fn claim(
        &self,
        table: &Arc<LockTable>,
        leader_term: LeaderTerm,
        lock: Lock,
    ) -> Result<Claim> {
        let held = (self.0.get(&lock.key)).map_or(0, |hold| hold.permits.num_permits());
        if held == 0 && self.0.len() == MAX_KEYS_PER_SESSION {
            let message =
                format!("a session can hold {MAX_KEYS_PER_SESSION} advisory locks at most");
            return Err(Error::new(ErrorKind::TooBig, message));
        }
        let needed = if lock.is_shared { 1 } else { PERMITS };
        Ok(Claim {
            lock,
            interest: Interest::new(table, (leader_term, lock.key)),
            lacking: needed.saturating_sub(held) as u32,
        })
    }

    pub fn add(&mut self, claim: Claim, permits: OwnedSemaphorePermit) {
        let hold = match self.0.entry(claim.lock.key) {
            Entry::Vacant(entry) => entry.insert(Hold {
                permits,
                counts: Default::default(),
                interest: claim.interest,
            }),
            Entry::Occupied(entry) => {
                let hold = entry.into_mut();
                hold.permits.merge(permits);
                hold
            }
        };
        *hold.count(claim.lock) += 1;
    }

    /// Returns whether the session held `lock`.
    pub fn release(&mut self, lock: Lock) -> bool {
        let Some(hold) = self.0.get_mut(&lock.key) else {
            return false;
        };
        let was_held = *hold.count(lock) > 0;
        *hold.count(lock) -= u64::from(was_held);
        if !hold.settle() {
            self.0.remove(&lock.key);
        }
        was_held
    }

    pub fn release_all(&mut self, is_transactional: bool) {
        self.0.retain(|_, hold| {
            hold.counts[usize::from(is_transactional)] = [0, 0];
            hold.settle()
        });
    }
}
