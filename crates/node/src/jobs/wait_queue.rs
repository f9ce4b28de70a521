//! Queues the workers on this node that wait for the same jobs, so that only the first of them is awake.

use std::sync::Arc;

use dolerite_services::jobs::Selector;
use hashbrown::HashMap;
use parking_lot::Mutex;

/// Tokio's mutex is fair, so it is handed to the workers in the order in which they came.
type WaitQueue = Arc<tokio::sync::Mutex<()>>;

/// Holds a queue, with its length, for each selector that has waiting workers.
#[derive(Default)]
pub(super) struct WaitQueues(Mutex<HashMap<Selector, (WaitQueue, usize)>>);

pub(super) struct Waiter<'a> {
    queues: &'a WaitQueues,
    selector: &'a Selector,
    queue: WaitQueue,
}

impl WaitQueues {
    pub fn join<'a>(&'a self, selector: &'a Selector) -> Waiter<'a> {
        let mut queues = self.0.lock();
        let (queue, length) = queues.entry(selector.clone()).or_default();
        *length += 1;
        Waiter {
            queues: self,
            selector,
            queue: queue.clone(),
        }
    }
}

impl Waiter<'_> {
    /// The worker stays first until it drops the guard.
    pub async fn become_first(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.queue.lock().await
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut queues = self.queues.0.lock();
        let (_, length) = queues
            .get_mut(self.selector)
            .expect("the waiter has joined");
        *length -= 1;
        if *length == 0 {
            queues.remove(self.selector);
        }
    }
}
