//! The store's waits: an outcome that is set once, and awaited by any number of tasks.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;

use tokio::sync::SetOnce;

use crate::Result;

/// Succeeds when a commit has become durable, and fails if the commit is lost. Replies to clients are held until then.
/// Every transaction of one commit group gets the same receipt.
#[derive(Clone, Debug)]
pub struct Receipt(pub(crate) OneShot);

impl Receipt {
    /// Asks for the commit to be synced now, and waits until it is.
    pub fn durable(&self) -> impl Future<Output = Result<()>> {
        self.0.wait()
    }
}

impl Deref for Receipt {
    type Target = OneShot;

    fn deref(&self) -> &OneShot {
        &self.0
    }
}

/// An outcome that is set once, such as that of a read index or a repair attempt. Its clones share it.
#[derive(Clone)]
pub struct OneShot(Arc<Inner>);

struct Inner {
    outcome: SetOnce<Result<()>>,
    is_requested: AtomicBool,
    /// This wakes the thread that will set the outcome, when somebody starts to wait for it.
    resolver: Waker,
}

impl fmt::Debug for OneShot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "OneShot({:?})", self.outcome())
    }
}

impl OneShot {
    pub(crate) fn new(resolver: Waker) -> Self {
        Self(Arc::new(Inner {
            outcome: SetOnce::new(),
            is_requested: AtomicBool::new(false),
            resolver,
        }))
    }

    /// Makes one that will be resolved whether or not anybody waits for it.
    pub(crate) fn already_requested() -> Self {
        let one_shot = Self::new(Waker::noop().clone());
        one_shot.mark_requested();
        one_shot
    }

    pub(crate) fn resolved(outcome: Result<()>) -> Self {
        let one_shot = Self::already_requested();
        one_shot.resolve(outcome);
        one_shot
    }

    /// Returns `None` until the outcome is known.
    pub fn outcome(&self) -> Option<&Result<()>> {
        self.0.outcome.get()
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Asks for the work to be done now, and waits for its outcome.
    pub async fn wait(&self) -> Result<()> {
        if self.outcome().is_none() && !self.0.is_requested.load(Relaxed) {
            // Others on this thread are about to commit or read too. Letting them go first makes one large batch
            // where there would be a batch of one and then another.
            futures_lite::future::yield_now().await;
            self.request();
        }
        self.0.outcome.wait().await.clone()
    }

    fn request(&self) {
        if !self.0.is_requested.swap(true, Relaxed) {
            self.0.resolver.wake_by_ref();
        }
    }

    pub(crate) fn is_requested(&self) -> bool {
        self.0.is_requested.load(Relaxed)
    }

    /// Records that the work is under way, so that no waiter needs to ask for it.
    pub(crate) fn mark_requested(&self) {
        self.0.is_requested.store(true, Relaxed);
    }

    pub(crate) fn resolve(&self, outcome: Result<()>) {
        assert!(self.0.outcome.set(outcome).is_ok(), "resolved twice");
    }
}

#[cfg(test)]
mod tests {
    use std::task::Context;

    use super::*;
    use crate::commit_queue::CommitQueue;

    /// Some outcomes are never set, so the wakers of abandoned waits would pile up.
    #[test]
    fn a_wait_that_is_given_up_leaves_nothing_behind() {
        let (one_shot, task) = (OneShot::already_requested(), Arc::<CommitQueue>::default());
        let mut wait = Box::pin(one_shot.wait());
        for _ in 0..3 {
            let waker = Waker::from(task.clone());
            assert!(
                wait.as_mut()
                    .poll(&mut Context::from_waker(&waker))
                    .is_pending()
            );
        }
        assert_eq!(Arc::strong_count(&task), 2);
        drop(wait);
        assert_eq!(Arc::strong_count(&task), 1);
    }
}
