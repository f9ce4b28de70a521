//! `--max-offline-time`. A node that is cut off does not hear that a user has been dropped, so it goes by its copy of
//! the accounts for a limited time only.

use std::fs;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use dolerite_archive::Time;
use futures_timer::Delay;

use crate::node::no_thread;
use crate::{Node, Result};

/// In the data folder. It has [`Contact::last`], so that the time for which a node was down counts.
const FILE: &str = "last-contact";
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Contact {
    /// Not set on a single node, or without a limit.
    limit: OnceLock<Duration>,
    /// A [`Time`] at which the copy had every change.
    last: AtomicU64,
}

impl Contact {
    /// `None` once it has run out. So it has if the clock has been set back, which hides how long ago that was.
    fn time_left(&self) -> Option<Duration> {
        let Some(limit) = self.limit.get() else {
            return Some(Duration::MAX);
        };
        let last = self.last.load(SeqCst);
        limit.checked_sub(Duration::from_micros(Time::now().0.checked_sub(last)?))
    }

    pub fn is_recent(&self) -> bool {
        self.time_left().is_some()
    }
}

impl Node {
    /// From now on a node of a cluster refuses every use of a database, once it has been out of touch for `limit`.
    pub fn limit_offline_time(self: &Arc<Self>, limit: Duration, data: &Path) -> Result<()> {
        let (contact, path) = (&self.accounts.contact, data.join(FILE));
        if self.router.is_none() {
            return Ok(());
        }
        // A file that is missing or torn errs on the safe side.
        let saved = fs::read_to_string(&path).ok();
        let saved = saved.and_then(|text| text.trim().parse().ok());
        contact.last.store(saved.unwrap_or(0), SeqCst);
        contact.limit.get_or_init(|| limit);
        self.review_contact();

        // The disk may hang, which a loop must not.
        let (sender, times) = mpsc::sync_channel(1);
        let save = move |Time(micros)| drop(fs::write(&path, format!("{micros}\n")));
        let thread = std::thread::Builder::new().name("contact".to_owned());
        (thread.spawn(|| times.into_iter().for_each(save))).map_err(no_thread)?;
        let interval = LONGEST_INTERVAL.min(limit / 10);
        self.spawn(self.clone().keep_in_touch(interval, sender));
        self.spawn(self.clone().watch_contact(interval));
        Ok(())
    }

    async fn keep_in_touch(self: Arc<Self>, interval: Duration, saver: mpsc::SyncSender<Time>) {
        loop {
            let asked = Time::now();
            if self.catch_up().await.is_err() {
                Delay::new(RETRY_DELAY).await;
                continue;
            }
            self.note_contact(asked);
            let _ = saver.try_send(asked);
            Delay::new(interval.saturating_sub(asked.age())).await;
        }
    }

    async fn watch_contact(self: Arc<Self>, interval: Duration) {
        loop {
            let left = self.accounts.contact.time_left();
            Delay::new(left.map_or(interval, |left| left.min(interval))).await;
            self.review_contact();
        }
    }

    /// The node has passed a barrier of shard 0 that was taken after `asked`.
    pub(super) fn note_contact(&self, asked: Time) {
        let is_behind = |last| (last < asked.0 || last > Time::now().0).then_some(asked.0);
        let _ = (self.accounts.contact.last).fetch_update(SeqCst, SeqCst, is_behind);
        self.review_contact();
    }

    pub(super) fn review_contact(&self) {
        let (accounts, contact) = (&self.accounts, &self.accounts.contact);
        let offline_for = || {
            contact
                .limit
                .get()
                .copied()
                .filter(|_| !contact.is_recent())
        };
        if accounts.directory().offline_for != offline_for() {
            let mut directory = accounts.directory.write();
            directory.offline_for = offline_for();
            accounts.announce_change();
        }
    }
}
