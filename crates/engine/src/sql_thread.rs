//! A thread that runs SQL, as seen by the watchdog that finds it stuck.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::slow_texts::SlowText;
use crate::{Error, ErrorKind, Result};

thread_local! {
    static CURRENT: Arc<SqlThread> = Arc::default();
}

/// The struct is aligned so that no two threads share a cache line.
#[derive(Default)]
#[repr(align(128))]
pub struct SqlThread {
    /// The hash of the statement that the thread is compiling or running to its first row, or else 0.
    starting: AtomicU64,
    slow_text: Mutex<Option<SlowText>>,
    is_interrupted: AtomicBool,
}

/// A guard that lives while a statement is compiled and run to its first row.
pub(crate) struct Starting;

impl SqlThread {
    pub fn current() -> Arc<Self> {
        CURRENT.with(Arc::clone)
    }

    #[inline]
    pub(crate) fn start(hash: u64) -> Starting {
        CURRENT.with(|thread| {
            thread.starting.store(hash, Relaxed);
            thread.is_interrupted.store(false, Relaxed);
        });
        Starting
    }

    /// Counts the statement that is starting as slow, until the thread ends.
    pub fn mark_slow(&self) {
        let hash = self.starting.load(Relaxed);
        *self.slow_text.lock() = (hash != 0).then(|| SlowText::new(hash));
    }

    /// Fails the running statement, because the thread has other work that no other thread can take.
    pub fn interrupt(&self) {
        self.is_interrupted.store(true, Relaxed);
    }

    pub(crate) fn check() -> Result<()> {
        if !CURRENT.with(|thread| thread.is_interrupted.swap(false, Relaxed)) {
            return Ok(());
        }
        let message = "the statement is slow, and the server cannot start a thread for it";
        Err(Error::new(ErrorKind::TooManyConnections, message))
    }
}

impl Drop for Starting {
    #[inline]
    fn drop(&mut self) {
        CURRENT.with(|thread| thread.starting.store(0, Relaxed));
    }
}
