//! Whether a shard's log and checkpoints work. Asking never waits for the disk.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Health {
    report: Mutex<HealthReport>,
    is_log_probe_requested: AtomicBool,
    is_checkpoint_requested: AtomicBool,
}

/// A shard's health, with counts since the shard was opened.
#[derive(Clone, Default)]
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
    pub fn report(&self) -> HealthReport {
        self.report.lock().clone()
    }

    pub fn set_log_size(&self, size: u64) {
        self.report.lock().log_size = size;
    }

    /// Records why the last batch failed, or that it succeeded. Returns whether the one before had failed.
    pub fn set_log_fault(&self, fault: Option<Error>) -> bool {
        std::mem::replace(&mut self.report.lock().log_fault, fault).is_some()
    }

    /// If the log has failed, asks the committer to try it even though nobody commits, and returns true.
    pub fn request_log_probe(&self) -> bool {
        let has_failed = self.report.lock().log_fault.is_some();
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

    pub fn record_checkpoint(&self, outcome: Result<()>) {
        let mut report = self.report.lock();
        match outcome {
            Ok(()) => report.checkpoints += 1,
            Err(_) => report.failed_checkpoints += 1,
        }
        let earlier_fault = std::mem::replace(&mut report.checkpoint_fault, outcome.clone().err());
        drop(report);
        match (outcome, earlier_fault) {
            (Err(error), None) => tracing::error!("checkpoints fail for now: {error}"),
            (Ok(()), Some(_)) => tracing::info!("checkpoints work again"),
            _ => {}
        }
    }
}
