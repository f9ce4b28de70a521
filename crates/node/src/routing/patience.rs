//! How long one request waits for the cluster.

use std::time::{Duration, Instant};

use dolerite_engine::Settings;
use humantime::format_duration;

use crate::{Error, ErrorKind, Node, Result};

#[derive(Clone, Copy)]
pub(crate) struct Patience {
    pub(super) since: Instant,
    statement_timeout: Duration,
    lock_timeout: Duration,
}

impl Patience {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            since: Instant::now(),
            statement_timeout: settings.statement_timeout,
            lock_timeout: settings.lock_timeout,
        }
    }

    /// For what no session asks.
    pub fn of_node(node: &Node) -> Self {
        Self {
            since: Instant::now(),
            statement_timeout: Duration::ZERO,
            lock_timeout: node.limits().engine.lock_timeout,
        }
    }

    fn timeout(&self) -> Option<Duration> {
        let both = [self.statement_timeout, self.lock_timeout].into_iter();
        both.filter(|timeout| !timeout.is_zero()).min()
    }

    pub(super) fn limit(&self) -> Option<Instant> {
        self.since.checked_add(self.timeout()?)
    }

    pub(super) fn statement_limit(&self) -> Option<Instant> {
        (!self.statement_timeout.is_zero()).then(|| self.since + self.statement_timeout)
    }

    pub(super) fn is_over(&self) -> bool {
        self.limit().is_some_and(|limit| limit <= Instant::now())
    }

    pub fn check(&self, waits_for: &str) -> Result<()> {
        if self.is_over() {
            Err(self.exhausted(waits_for))
        } else {
            Ok(())
        }
    }

    /// For waits outside a session.
    pub async fn wait<T>(&self, future: impl Future<Output = T>, for_what: &str) -> Result<T> {
        let Some(limit) = self.limit() else {
            return Ok(future.await);
        };
        let left = limit.saturating_duration_since(Instant::now());
        (crate::timeout(left, future).await).ok_or_else(|| self.exhausted(for_what))
    }

    pub(super) fn exhausted(&self, for_what: &str) -> Error {
        let timeout = self.timeout().unwrap_or_default();
        let waited = format!("it waited {} for {for_what}", format_duration(timeout));
        let (kind, setting) = match timeout == self.statement_timeout {
            true => (ErrorKind::StatementTimeout, "statement timeout"),
            false => (ErrorKind::NotLeader, "lock_timeout"),
        };
        Error::new(
            kind,
            format!("canceling statement due to {setting}: {waited}"),
        )
    }
}
