//! Counts and times the work of sessions, and logs slow statements and failed logins.
//!
//! Invariants:
//!
//! 1. Counting a statement writes only memory of its own session and its own event loop, and makes no
//!    system call. Totals are added up when somebody asks.
//! 2. Nothing is counted by database, user or statement, and only the largest databases have their sizes
//!    given, so the number of series is bounded.
//! 3. No value from a statement is logged or listed, be it a parameter or a literal.

mod activity;
mod client_address;
mod logins;
mod meter;
pub(crate) mod redact;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use crossbeam_utils::CachePadded;
use dolerite_engine::{Error, ErrorKind, Verb};
use dolerite_runtime::loop_index;
use dolerite_store::metrics::{Distribution, Histogram};
use parking_lot::Mutex;

use crate::config::Config;
pub(crate) use activity::Activity;
pub use client_address::{ClientAddress, Frontend, Hangup, Socket};
pub(crate) use meter::Meter;

/// These errors are reported even while their count is 0, so that an alert sees the first one as a rise.
const ALARMING_ERRORS: [ErrorKind; 11] = [
    ErrorKind::Conflict,
    ErrorKind::LockTimeout,
    ErrorKind::OutOfMemory,
    ErrorKind::MemoryFull,
    ErrorKind::DiskFull,
    ErrorKind::Io,
    ErrorKind::OutcomeUnknown,
    ErrorKind::Corrupt,
    ErrorKind::DamagedPage,
    ErrorKind::Unavailable,
    ErrorKind::Internal,
];

/// The kinds of work that are timed apart.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WorkKind {
    Select,
    Insert,
    Update,
    Delete,
    Transaction,
    Schema,
    Other,
    Cache,
    Jobs,
}

impl WorkKind {
    /// The labels in the metrics, in the order of the variants.
    const NAMES: [&str; 9] = [
        "select",
        "insert",
        "update",
        "delete",
        "transaction",
        "schema",
        "other",
        "cache",
        "jobs",
    ];

    #[inline]
    fn of(verb: Verb) -> Self {
        use Verb::*;
        match verb {
            Select => Self::Select,
            Insert => Self::Insert,
            Update => Self::Update,
            Delete => Self::Delete,
            Begin | Commit | Rollback | RollbackTo | Savepoint | Release => Self::Transaction,
            Create | Drop | Alter => Self::Schema,
            _ => Self::Other,
        }
    }

    fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

pub struct Monitor {
    /// Each event loop has counters of its own (invariant 1).
    loops: Box<[CachePadded<LoopCounters>]>,
    slow_statement: Option<Duration>,
    pub(crate) failed_logins: logins::FailedLogins,
    pub(crate) certificate_expiry: Mutex<Option<SystemTime>>,
}

/// The counters are atomic because a thread that has lost its event loop to another still adds to them.
#[derive(Default)]
struct LoopCounters {
    times: [Histogram; WorkKind::NAMES.len()],
    cache_commands: AtomicU64,
    slow_statements: AtomicU64,
    errors: Mutex<Vec<(ErrorKind, u64)>>,
}

impl Monitor {
    pub(crate) fn new(config: &Config) -> Self {
        let loops = (0..config.threads.get()).map(|_| CachePadded::default());
        Self {
            loops: loops.collect(),
            slow_statement: config.slow_statement,
            failed_logins: logins::FailedLogins::default(),
            certificate_expiry: Mutex::default(),
        }
    }

    #[inline]
    fn counters(&self) -> &LoopCounters {
        &self.loops[loop_index()]
    }

    #[inline]
    pub(crate) fn count_cache_commands(&self, count: usize) {
        let counter = &self.counters().cache_commands;
        counter.fetch_add(count as u64, Relaxed);
    }

    /// A session counts its own errors. A protocol calls this for a commit that fails while its reply is held back.
    #[cold]
    pub fn count_error(&self, error: &Error) {
        add_errors(&mut self.counters().errors.lock(), error.kind(), 1);
    }

    /// The TLS certificate belongs to the protocols, and can be replaced while the node runs.
    pub fn set_certificate_expiry(&self, expiry: SystemTime) {
        *self.certificate_expiry.lock() = Some(expiry);
    }

    pub(crate) fn times(&self) -> Vec<(&'static str, Distribution)> {
        let times = |kind: usize| Distribution::of(self.loops.iter().map(|one| &one.times[kind]));
        WorkKind::NAMES.into_iter().zip((0..).map(times)).collect()
    }

    pub(crate) fn errors(&self) -> Vec<(String, u64)> {
        let mut errors = Vec::from(ALARMING_ERRORS.map(|kind| (kind, 0)));
        for (kind, count) in self.loops.iter().flat_map(|one| one.errors.lock().clone()) {
            add_errors(&mut errors, kind, count);
        }
        let named = |(kind, count)| (error_name(kind), count);
        errors.into_iter().map(named).collect()
    }

    pub(crate) fn slow_statements(&self) -> u64 {
        self.sum(|counters| &counters.slow_statements)
    }

    pub(crate) fn cache_commands(&self) -> u64 {
        self.sum(|counters| &counters.cache_commands)
    }

    fn sum(&self, counter: fn(&LoopCounters) -> &AtomicU64) -> u64 {
        self.loops
            .iter()
            .map(|one| counter(one).load(Relaxed))
            .sum()
    }
}

fn add_errors(errors: &mut Vec<(ErrorKind, u64)>, kind: ErrorKind, more: u64) {
    match errors.iter_mut().find(|(one, _)| *one == kind) {
        Some((_, count)) => *count += more,
        None => errors.push((kind, more)),
    }
}

/// Spells the kind of an error as the metrics and the log do.
fn error_name(kind: ErrorKind) -> String {
    heck::AsSnakeCase(format!("{kind:?}")).to_string()
}
