//! Bounds how long one request waits for the cluster, over all of its attempts.

use std::time::{Duration, Instant};

use dolerite_engine::{Error, ErrorKind, Result, Settings};
use dolerite_platform::clock;
use humantime::format_duration;

/// Expires after the shorter of two timeouts, of which zero means none. The methods take a description of
/// what is awaited, for the error message.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    statement_timeout: Duration,
    lock_timeout: Duration,
}

impl Deadline {
    pub fn for_statement(settings: &Settings) -> Self {
        Self {
            statement_timeout: settings.statement_timeout,
            ..Self::after(settings.lock_timeout)
        }
    }

    pub(super) fn after(lock_timeout: Duration) -> Self {
        Self {
            start: clock::now(),
            statement_timeout: Duration::ZERO,
            lock_timeout,
        }
    }

    pub fn start(&self) -> Instant {
        self.start
    }

    fn timeout(&self) -> Option<Duration> {
        let both = [self.statement_timeout, self.lock_timeout].into_iter();
        both.filter(|timeout| !timeout.is_zero()).min()
    }

    pub fn expiry(&self) -> Option<Instant> {
        self.start.checked_add(self.timeout()?)
    }

    /// When the statement timeout alone expires. Only that one bounds a statement that is running.
    pub fn statement_expiry(&self) -> Option<Instant> {
        (!self.statement_timeout.is_zero()).then(|| self.start + self.statement_timeout)
    }

    pub fn check(&self, awaited: &str) -> Result<()> {
        match self.expiry() {
            Some(expiry) if expiry <= clock::now() => Err(self.expired(awaited)),
            _ => Ok(()),
        }
    }

    pub async fn wait<T>(&self, future: impl Future<Output = T>, awaited: &str) -> Result<T> {
        let Some(expiry) = self.expiry() else {
            return Ok(future.await);
        };
        let left = expiry.saturating_duration_since(clock::now());
        let output = clock::timeout(left, future).await;
        output.ok_or_else(|| self.expired(awaited))
    }

    pub fn expired(&self, awaited: &str) -> Error {
        let timeout = self.timeout().unwrap_or_default();
        let (kind, setting) = match timeout == self.statement_timeout {
            true => (ErrorKind::StatementTimeout, "statement timeout"),
            false => (ErrorKind::NotLeader, "lock_timeout"),
        };
        let waited = format_duration(timeout);
        let message =
            format!("canceling statement due to {setting}: it waited {waited} for {awaited}");
        Error::new(kind, message)
    }
}
