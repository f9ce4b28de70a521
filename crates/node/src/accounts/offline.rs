//! `--max-offline-time`. A node that is cut off does not hear that a user has been dropped, so it trusts its
//! directory for a limited time only.

use std::fs;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dolerite_archive::Time;
use dolerite_engine::Result;
use dolerite_platform::{clock, thread};
use tokio::sync::mpsc;

use super::Accounts;
use crate::error::no_thread;

/// The file in the data folder that keeps the time of the last contact, so that downtime counts as offline.
const FILE: &str = "last-contact";
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(100);

pub(super) struct OfflineLimit {
    accounts: Arc<Accounts>,
    /// This stays empty on a single node, and when the limit is off.
    limit: OnceLock<Duration>,
    /// The latest [`Time`] at which the directory is known to have had every change.
    last_contact: AtomicU64,
}

impl OfflineLimit {
    pub fn new(accounts: Arc<Accounts>) -> Self {
        Self {
            accounts,
            limit: OnceLock::new(),
            last_contact: AtomicU64::new(0),
        }
    }

    pub fn start(self: &Arc<Self>, limit: Duration, data: &Path) -> Result<()> {
        if !self.accounts.view.is_clustered() {
            return Ok(());
        }
        // A file that is missing or torn counts as a contact long ago, which is the safe side.
        let path = data.join(FILE);
        let saved = fs::read_to_string(&path).ok();
        let saved = saved.and_then(|text| text.trim().parse().ok());
        self.last_contact.store(saved.unwrap_or(0), SeqCst);
        self.limit.get_or_init(|| limit);
        self.enforce();

        // The file has a thread of its own, since a disk may hang and an event loop must not.
        let (sender, mut contacts) = mpsc::channel(1);
        let save = move || {
            while let Some(Time(micros)) = thread::block_on(contacts.recv()) {
                let _ = fs::write(&path, format!("{micros}\n"));
            }
        };
        thread::spawn("contact", save).map_err(no_thread)?;
        let interval = LONGEST_INTERVAL.min(limit / 10);
        let rpc = &self.accounts.rpc;
        rpc.spawn(self.clone().keep_contact(interval, sender));
        rpc.spawn(self.clone().keep_enforcing(interval));
        Ok(())
    }

    pub fn is_exceeded(&self) -> bool {
        self.time_left().is_none()
    }

    /// Gives `None` once the time has run out, and also if the clock has been set back, which hides how much has passed.
    fn time_left(&self) -> Option<Duration> {
        let Some(limit) = self.limit.get() else {
            return Some(Duration::MAX);
        };
        let last_contact = self.last_contact.load(SeqCst);
        let offline = Time::now().0.checked_sub(last_contact)?;
        limit.checked_sub(Duration::from_micros(offline))
    }

    /// Brings the directory up to date, if the cluster can be reached at once. Returns whether it could.
    pub async fn refresh(&self) -> bool {
        let asked = Time::now();
        let has_caught_up = self.accounts.catch_up_briefly().await;
        match has_caught_up {
            true => self.record_contact(asked),
            false => self.enforce(),
        }
        has_caught_up
    }

    async fn keep_contact(self: Arc<Self>, interval: Duration, saver: mpsc::Sender<Time>) {
        loop {
            let asked = Time::now();
            if self.accounts.catch_up().await.is_err() {
                clock::sleep(RETRY_DELAY).await;
                continue;
            }
            self.record_contact(asked);
            let _ = saver.try_send(asked);
            clock::sleep(interval.saturating_sub(asked.age())).await;
        }
    }

    async fn keep_enforcing(self: Arc<Self>, interval: Duration) {
        loop {
            clock::sleep(self.time_left().map_or(interval, |left| left.min(interval))).await;
            self.enforce();
        }
    }

    /// Records that the node has passed a read barrier of shard 0 that was requested after `asked`.
    fn record_contact(&self, asked: Time) {
        let newer = |last| (last < asked.0 || last > Time::now().0).then_some(asked.0);
        let _ = self.last_contact.fetch_update(SeqCst, SeqCst, newer);
        self.enforce();
    }

    /// Tells the directory, and through it the open sessions, whether the limit is exceeded.
    fn enforce(&self) {
        let exceeded = || self.limit.get().copied().filter(|_| self.is_exceeded());
        if self.accounts.directory().exceeded_offline_limit != exceeded() {
            // The clock is read again under the lock, so that an older verdict cannot replace a newer one.
            let mut directory = self.accounts.directory.write();
            directory.exceeded_offline_limit = exceeded();
            self.accounts.invalidate_rights();
        }
    }
}
