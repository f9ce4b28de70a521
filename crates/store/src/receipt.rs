//! A future that tells whether a commit has become durable. Replies to clients are held until it does.
//!
//! The same type stands for the store's other waits: for a read index, the next applied entry or a repair attempt.

use std::fmt;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use slab::Slab;

use crate::Result;

/// A receipt is shared by every transaction of one commit group, or by every read that waits for one read index.
#[derive(Clone)]
pub struct Receipt(Arc<Inner>);

struct Inner {
    outcome: OnceLock<Result<()>>,
    waiting: Mutex<Slab<Waker>>,
    is_requested: AtomicBool,
    /// This wakes the thread that will resolve the receipt, when somebody starts to wait for it.
    resolver: Waker,
}

/// One waiter's slot among the wakers. Some receipts are never resolved, so a wait that is dropped frees its slot.
struct WakerSlot<'a> {
    receipt: &'a Inner,
    key: Option<usize>,
}

impl WakerSlot<'_> {
    fn take(&mut self, waker: &Waker) {
        let mut waiting = self.receipt.waiting.lock();
        // The outcome is checked under the lock, which `resolve` takes after it sets the outcome.
        if self.receipt.outcome.get().is_none() {
            match self.key {
                Some(key) => waiting[key].clone_from(waker),
                None => self.key = Some(waiting.insert(waker.clone())),
            }
        }
    }
}

impl Drop for WakerSlot<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.key.filter(|_| self.receipt.outcome.get().is_none()) {
            // The waker is dropped outside the lock, since it may be the last reference to a task.
            let _waker = self.receipt.waiting.lock().try_remove(key);
        }
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Receipt({:?})", self.outcome())
    }
}

impl Receipt {
    pub(crate) fn new(resolver: Waker) -> Self {
        Self(Arc::new(Inner {
            outcome: OnceLock::new(),
            waiting: Mutex::default(),
            is_requested: AtomicBool::new(false),
            resolver,
        }))
    }

    /// Makes a receipt that will be resolved whether or not anybody waits for it.
    pub(crate) fn already_requested() -> Self {
        let receipt = Self::new(Waker::noop().clone());
        receipt.mark_requested();
        receipt
    }

    pub(crate) fn resolved(outcome: Result<()>) -> Self {
        let receipt = Self::already_requested();
        receipt.resolve(outcome);
        receipt
    }

    /// Returns `None` until the outcome of the commit is known.
    pub fn outcome(&self) -> Option<&Result<()>> {
        self.0.outcome.get()
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Asks for the commit to be synced now, and waits until it is.
    pub async fn durable(&self) -> Result<()> {
        if self.outcome().is_none() && !self.0.is_requested.load(Relaxed) {
            // Others on this thread are about to commit too. Letting them go first makes one large group
            // where there would be a group of one and then another.
            futures_lite::future::yield_now().await;
            self.request();
        }
        let mut slot = WakerSlot {
            receipt: &self.0,
            key: None,
        };
        poll_fn(|context| {
            if self.outcome().is_none() {
                slot.take(context.waker());
            }
            self.outcome().cloned().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    fn request(&self) {
        if !self.0.is_requested.swap(true, Relaxed) {
            self.0.resolver.wake_by_ref();
        }
    }

    pub(crate) fn is_requested(&self) -> bool {
        self.0.is_requested.load(Relaxed)
    }

    /// Records that the commit group is on its way to the disk, so that no waiter needs to ask for a sync.
    pub(crate) fn mark_requested(&self) {
        self.0.is_requested.store(true, Relaxed);
    }

    pub(crate) fn resolve(&self, outcome: Result<()>) {
        assert!(self.0.outcome.set(outcome).is_ok(), "resolved twice");
        let waiting = std::mem::take(&mut *self.0.waiting.lock());
        waiting.into_iter().for_each(|(_, waker)| waker.wake());
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn a_wait_that_is_given_up_leaves_nothing_behind() {
        let receipt = Receipt::already_requested();
        let mut wait = Box::pin(receipt.durable());
        for _ in 0..3 {
            assert!(block_on(poll_once(&mut wait)).is_none());
        }
        assert_eq!(receipt.0.waiting.lock().len(), 1);
        drop(wait);
        assert!(receipt.0.waiting.lock().is_empty());
    }
}
