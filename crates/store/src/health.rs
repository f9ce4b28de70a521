//! Whether a shard's log and checkpoints work. Asking never waits for the disk.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Health {
    log_fault: Mutex<Option<Error>>,
    checkpoint_fault: Mutex<Option<Error>>,
    checkpoints: AtomicU64,
    failed_checkpoints: AtomicU64,
    is_log_probe_requested: AtomicBool,
    is_checkpoint_requested: AtomicBool,
}

/// A shard's health, with counts since the shard was opened.
pub struct HealthReport {
    /// Why a single node cannot write its log. In a cluster, the Raft replica keeps track of that.
    pub log_fault: Option<Error>,
    /// Why the last checkpoint failed.
    pub checkpoint_fault: Option<Error>,
    pub checkpoints: u64,
    pub failed_checkpoints: u64,
    /// The bytes in the log's files, including those that are kept for reuse.
    pub log_size: u64,
}

impl Health {
    pub fn report(&self, log_size: u64) -> HealthReport {
        HealthReport {
            log_fault: self.log_fault.lock().clone(),
            checkpoint_fault: self.checkpoint_fault.lock().clone(),
            checkpoints: self.checkpoints.load(Relaxed),
            failed_checkpoints: self.failed_checkpoints.load(Relaxed),
            log_size,
        }
    }

    /// Records why the last batch failed, or that it succeeded. Returns whether the one before had failed.
    pub fn set_log_fault(&self, fault: Option<Error>) -> bool {
        std::mem::replace(&mut *self.log_fault.lock(), fault).is_some()
    }

    /// If the log has failed, asks the committer to try it even though nobody commits, and returns true.
    pub fn request_log_probe(&self) -> bool {
        let has_failed = self.log_fault.lock().is_some();
        self.is_log_probe_requested.fetch_or(has_failed, SeqCst);
        has_failed
    }

    pub fn take_log_probe_request(&self) -> bool {
        self.is_log_probe_requested.swap(false, SeqCst)
    }

    pub fn request_checkpoint(&self) {
        self.is_checkpoint_requested.store(true, SeqCst);
    }

    pub fn take_checkpoint_request(&self) -> bool {
        self.is_checkpoint_requested.swap(false, SeqCst)
    }

    pub fn has_checkpoint_fault(&self) -> bool {
        self.checkpoint_fault.lock().is_some()
    }

    pub fn checkpoint_attempts(&self) -> u64 {
        self.checkpoints.load(Relaxed) + self.failed_checkpoints.load(Relaxed)
    }

    pub fn record_checkpoint(&self, outcome: Result<()>) {
        let count = if outcome.is_ok() {
            &self.checkpoints
        } else {
            &self.failed_checkpoints
        };
        count.fetch_add(1, Relaxed);
        let earlier_fault =
            std::mem::replace(&mut *self.checkpoint_fault.lock(), outcome.clone().err());
        match (outcome, earlier_fault) {
            (Err(error), None) => tracing::error!("checkpoints fail for now: {error}"),
            (Ok(()), Some(_)) => tracing::info!("checkpoints work again"),
            _ => {}
        }
    }
}
