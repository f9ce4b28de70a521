//! What an operator sees of a running node: counts, times, sessions, slow statements and failed logins.
//!
//! Invariants:
//!
//! 1. Counting a statement writes only memory of its own session and its own event loop, and makes no
//!    system call. Totals are added up when somebody asks.
//! 2. Nothing is counted by database, user or statement, and only the largest databases have their sizes
//!    given, so the number of figures is bounded.
//! 3. No value from a statement is logged or listed, be it a parameter or a literal.

mod activity;
mod faults;
mod figures;
mod logins;
mod meter;
mod origin;
pub(crate) mod redact;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use crossbeam_utils::CachePadded;
use dolerite_store::meters::Histogram;
use parking_lot::Mutex;

use crate::runtime::current_lane;
use crate::{Config, Error, ErrorKind, Node, Session, Verb};
pub(crate) use activity::Activity;
pub use faults::{Fault, Severity};
pub(crate) use faults::{log_faults, without_paths};
pub use figures::{Figures, FrontendFigures, ShardFigures};
pub(crate) use meter::Meter;
pub use origin::{Frontend, Origin};

/// The kinds of work that are timed apart.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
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

impl Kind {
    /// In the order of the variants.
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

pub(crate) struct Monitor {
    lanes: Box<[CachePadded<Lane>]>,
    slow_statement: Option<Duration>,
    failed_logins: logins::FailedLogins,
    certificate_expiry: Mutex<Option<SystemTime>>,
}

/// One event loop's counts. They are atomic because a thread that has lost the loop still adds to them.
#[derive(Default)]
struct Lane {
    times: [Histogram; Kind::NAMES.len()],
    cache_commands: AtomicU64,
    slow_statements: AtomicU64,
    errors: Mutex<Vec<(ErrorKind, u64)>>,
}

impl Monitor {
    pub fn new(config: &Config) -> Self {
        let lanes = (0..config.threads.get()).map(|_| CachePadded::default());
        Self {
            lanes: lanes.collect(),
            slow_statement: config.slow_statement,
            failed_logins: logins::FailedLogins::default(),
            certificate_expiry: Mutex::default(),
        }
    }

    #[inline]
    fn lane(&self) -> &Lane {
        &self.lanes[current_lane()]
    }

    #[inline]
    pub fn count_cache_commands(&self, count: usize) {
        (self.lane().cache_commands).fetch_add(count as u64, Relaxed);
    }

    #[cold]
    fn count_error(&self, error: &Error) {
        add_errors(&mut self.lane().errors.lock(), error.kind(), 1);
    }
}

impl Node {
    /// For the metrics. The certificate belongs to the protocols, and can be replaced while the node runs.
    pub fn set_certificate_expiry(&self, expiry: SystemTime) {
        *self.monitor.certificate_expiry.lock() = Some(expiry);
    }

    /// Counts a receipt that has failed. A session cannot, since it is the protocol that waits for them.
    #[cold]
    pub fn note_lost_commit(&self, error: &Error) {
        self.monitor.count_error(error);
    }
}

impl Session {
    /// As [`Node::note_lost_commit`].
    #[cold]
    pub fn note_lost_commit(&self, error: &Error) {
        self.node().note_lost_commit(error);
    }
}

fn add_errors(errors: &mut Vec<(ErrorKind, u64)>, kind: ErrorKind, more: u64) {
    match errors.iter_mut().find(|(one, _)| *one == kind) {
        Some((_, count)) => *count += more,
        None => errors.push((kind, more)),
    }
}

/// As metrics and logs spell it.
fn error_name(kind: ErrorKind) -> String {
    heck::AsSnakeCase(format!("{kind:?}")).to_string()
}
