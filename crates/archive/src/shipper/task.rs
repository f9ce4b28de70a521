//! Work that runs beside the shipping of the log, on a thread of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, TryRecvError, channel};

use parking_lot::Mutex;

use crate::error::no_thread;
use crate::{Backup, Error, Result};

/// Dropping it cancels it.
pub(super) struct Task<T> {
    outcome: Receiver<Result<T>>,
    control: Arc<Control>,
}

#[derive(Default)]
pub(crate) struct Control {
    is_cancelled: AtomicBool,
    trouble: Mutex<Option<String>>,
}

impl Control {
    pub fn proceed(&self) -> Result<()> {
        match self.is_cancelled.load(SeqCst) {
            true => Err(Error::Cancelled),
            false => Ok(()),
        }
    }

    /// Says what the task is waiting out, if anything. Returns whether it was waiting already.
    pub fn set_trouble(&self, trouble: Option<String>) -> bool {
        std::mem::replace(&mut *self.trouble.lock(), trouble).is_some()
    }
}

impl<T: Send + 'static> Task<T> {
    /// The shipper is woken when it ends.
    pub fn spawn(
        backup: &Arc<Backup>,
        name: &str,
        work: impl FnOnce(&Backup, &Control) -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let ((sender, outcome), control) = (channel(), Arc::<Control>::default());
        let (backup, shared) = (backup.clone(), control.clone());
        let run = move || {
            let _ = sender.send(work(&backup, &shared));
            backup.wake.notify_one();
        };
        let thread = std::thread::Builder::new().name(name.to_owned());
        thread.spawn(run).map_err(no_thread)?;
        Ok(Self { outcome, control })
    }

    /// Empties `slot` if its task has ended.
    pub fn collect(slot: &mut Option<Self>) -> Option<Result<T>> {
        let outcome = match slot.as_ref()?.outcome.try_recv() {
            Err(TryRecvError::Empty) => return None,
            outcome => outcome.unwrap_or(Err(Error::Cancelled)),
        };
        *slot = None;
        Some(outcome)
    }

    pub fn trouble(&self) -> Option<String> {
        self.control.trouble.lock().clone()
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.control.is_cancelled.store(true, SeqCst);
    }
}
