//! A lock for each key, which takes no memory while nobody wants it.

use std::hash::Hash;
use std::sync::{Arc, Weak};

use hashbrown::HashMap;
use tokio::sync::{Mutex, OwnedMutexGuard};

#[derive(Default)]
pub(crate) struct Locks<K>(parking_lot::Mutex<HashMap<K, Weak<Mutex<()>>>>);

impl<K: Hash + Eq> Locks<K> {
    fn of(&self, key: K) -> Arc<Mutex<()>> {
        let mut all = self.0.lock();
        all.retain(|_, lock| lock.strong_count() > 0);
        let place = all.entry(key).or_default();
        let lock = place.upgrade().unwrap_or_default();
        *place = Arc::downgrade(&lock);
        lock
    }

    pub async fn lock(&self, key: K) -> OwnedMutexGuard<()> {
        self.of(key).lock_owned().await
    }

    pub fn try_lock(&self, key: K) -> Option<OwnedMutexGuard<()>> {
        self.of(key).try_lock_owned().ok()
    }
}
