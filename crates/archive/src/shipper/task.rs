//! Background work that runs on a thread of its own, in parallel with the shipping of the log.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, TryRecvError, channel};

use dolerite_platform::thread;
use parking_lot::Mutex;

use crate::error::no_thread;
use crate::{Backup, Error, Result};

/// A handle to background work. Dropping the handle cancels the work.
pub(super) struct Task<T> {
    outcome: Receiver<Result<T>>,
    control: Arc<Control>,
}

#[derive(Default)]
pub(crate) struct Control {
    is_cancelled: AtomicBool,
    error: Mutex<Option<String>>,
}

impl Control {
    pub fn proceed(&self) -> Result<()> {
        if self.is_cancelled.load(SeqCst) {
            return Err(Error::Cancelled);
        }
        Ok(())
    }

    /// Records the error that the task is retrying after, if any. Returns whether it was retrying already.
    pub fn set_error(&self, error: Option<String>) -> bool {
        std::mem::replace(&mut *self.error.lock(), error).is_some()
    }
}

impl<T: Send + 'static> Task<T> {
    /// Starts `work`, and wakes the shipper when it ends.
    pub fn spawn(
        backup: &Arc<Backup>,
        name: &str,
        work: impl FnOnce(&Backup, &Control) -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let (sender, outcome) = channel();
        let control = Arc::<Control>::default();
        let (backup, shared) = (backup.clone(), control.clone());
        let run = move || {
            let _ = sender.send(work(&backup, &shared));
            backup.wake_shipper();
        };
        thread::spawn(name, run).map_err(no_thread)?;
        Ok(Self { outcome, control })
    }

    /// Takes the outcome of the task in `slot` if it has ended, and then empties the slot.
    pub fn collect(slot: &mut Option<Self>) -> Option<Result<T>> {
        let outcome = match slot.as_ref()?.outcome.try_recv() {
            Err(TryRecvError::Empty) => return None,
            outcome => outcome.unwrap_or(Err(Error::Cancelled)),
        };
        *slot = None;
        Some(outcome)
    }

    pub fn error(&self) -> Option<String> {
        self.control.error.lock().clone()
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.control.is_cancelled.store(true, SeqCst);
    }
}
