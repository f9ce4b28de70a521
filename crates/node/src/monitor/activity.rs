//! What a session is doing, where other sessions can see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dolerite_engine::Statement;
use dolerite_platform::clock;
use parking_lot::Mutex;

use super::ClientAddress;
use super::redact::redact;
use crate::identity::Identity;

/// Only the session's own [`Meter`](super::Meter) writes this. A reader may see the fields as of moments that are a
/// statement apart.
pub(crate) struct Activity {
    pub identity: Identity,
    pub database: Arc<str>,
    opened: Instant,
    /// A session that runs work forwarded by another node has no origin.
    pub(super) origin: Mutex<Option<ClientAddress>>,
    /// The statement that is running, or else the last one.
    pub(super) statement: Mutex<Option<Statement>>,
    pub(super) is_in_transaction: AtomicBool,
    is_active: AtomicBool,
    /// When `is_active` last changed, in nanoseconds after `opened`.
    changed: AtomicU64,
}

impl Activity {
    pub(super) fn new(identity: &Identity, database: &str) -> Self {
        Self {
            identity: identity.clone(),
            database: database.into(),
            opened: clock::now(),
            origin: Mutex::default(),
            statement: Mutex::default(),
            is_active: AtomicBool::new(false),
            is_in_transaction: AtomicBool::new(false),
            changed: AtomicU64::new(0),
        }
    }

    #[inline]
    pub(super) fn set_active(&self, is_active: bool, since: Instant) {
        self.changed
            .store((since - self.opened).as_nanos() as u64, Relaxed);
        self.is_active.store(is_active, Relaxed);
    }

    pub fn age(&self) -> Duration {
        clock::since(self.opened)
    }

    pub fn protocol(&self) -> &'static str {
        self.origin
            .lock()
            .map_or("peer", |origin| origin.frontend.name())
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
        self.age().saturating_sub(changed)
    }

    /// Gives the current or the last statement without its values (invariant 3).
    pub fn statement(&self) -> Option<String> {
        let statement = self.statement.lock().clone();
        statement.map(|statement| redact(statement.sql()))
    }
}
