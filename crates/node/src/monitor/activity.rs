//! What a session is doing, where other sessions can see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Origin;
use super::redact::redact;
use crate::{Identity, Statement};

/// Only its own session writes it. A reader may see the fields as of moments a statement apart.
pub(crate) struct Activity {
    pub identity: Identity,
    pub database: Arc<str>,
    pub opened: Instant,
    /// `None` if another node forwards the session's work.
    pub origin: Mutex<Option<Origin>>,
    /// The one that is running, or else the last.
    pub(super) statement: Mutex<Option<Statement>>,
    pub(super) is_active: AtomicBool,
    pub(super) is_in_transaction: AtomicBool,
    /// When `is_active` last changed, in nanoseconds after `opened`.
    pub(super) changed: AtomicU64,
}

impl Activity {
    pub(super) fn new(identity: &Identity, database: &str) -> Self {
        Self {
            identity: identity.clone(),
            database: database.into(),
            opened: Instant::now(),
            origin: Mutex::default(),
            statement: Mutex::default(),
            is_active: AtomicBool::new(false),
            is_in_transaction: AtomicBool::new(false),
            changed: AtomicU64::new(0),
        }
    }

    pub fn protocol(&self) -> &'static str {
        (self.origin.lock()).map_or("peer", |origin| origin.frontend.name())
    }

    pub fn client(&self) -> Option<String> {
        self.origin.lock().map(|origin| origin.address.to_string())
    }

    pub fn state(&self) -> &'static str {
        let is_in_transaction = self.is_in_transaction.load(Relaxed);
        match self.is_active.load(Relaxed) {
            true => "active",
            false if is_in_transaction => "idle in transaction",
            false => "idle",
        }
    }

    pub fn time_in_state(&self) -> Duration {
        let changed = Duration::from_nanos(self.changed.load(Relaxed));
        self.opened.elapsed().saturating_sub(changed)
    }

    /// Without its values (invariant 3).
    pub fn statement(&self) -> Option<String> {
        let statement = self.statement.lock().clone();
        statement.map(|statement| redact(statement.sql()))
    }
}
