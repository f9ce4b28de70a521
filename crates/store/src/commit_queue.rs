//! Where databases with new commits queue for the thread that logs them, and how that thread is woken. It is the
//! log thread on a single node, and the apply thread on a leader.

use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use dolerite_platform::thread::Condvar;
use parking_lot::Mutex;

use crate::{Database, Error, Result};

/// The longest that a commit waits for a sync when nobody asks for one.
const UNREQUESTED_DELAY: Duration = Duration::from_millis(10);

/// The databases that have commit groups to write. Waking the queue asks for a batch at once.
#[derive(Default)]
pub(crate) struct CommitQueue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    databases: Vec<Arc<Database>>,
    is_requested: bool,
    /// Whether the thread is waiting with no timeout, so that the next commit has to wake it.
    is_asleep: bool,
    is_closed: bool,
}

impl CommitQueue {
    pub fn enqueue(&self, database: Arc<Database>) -> Result<()> {
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(Error::Closed);
        }
        state.databases.push(database);
        if std::mem::take(&mut state.is_asleep) {
            self.changed.notify_one();
        }
        Ok(())
    }

    pub fn request(&self) {
        self.state.lock().is_requested = true;
        self.changed.notify_one();
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    /// Waits until a batch is due. Returns false once closed.
    pub fn wait(&self) -> bool {
        let mut state = self.state.lock();
        while !state.is_requested && !state.is_closed {
            let waited = self.changed.wait_for(&mut state, UNREQUESTED_DELAY);
            if waited.timed_out() && !state.is_requested && !state.is_closed {
                if !state.databases.is_empty() {
                    break;
                }
                state.is_asleep = true;
                self.changed.wait(&mut state);
                state.is_asleep = false;
            }
        }
        state.is_requested = false;
        !state.is_closed
    }

    pub fn take(&self) -> Vec<Arc<Database>> {
        std::mem::take(&mut self.state.lock().databases)
    }
}

impl Wake for CommitQueue {
    fn wake(self: Arc<Self>) {
        self.request();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.request();
    }
}
