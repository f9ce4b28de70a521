//! A lock for each key, which takes no memory while nobody wants it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OwnedMutexGuard};

#[derive(Default)]
pub(super) struct Locks<K>(parking_lot::Mutex<BTreeMap<K, Weak<Mutex<()>>>>);

impl<K: Ord> Locks<K> {
    fn mutex(&self, key: K) -> Arc<Mutex<()>> {
        let mut all = self.0.lock();
        all.retain(|_, mutex| mutex.strong_count() > 0);
        let entry = all.entry(key).or_default();
        let mutex = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&mutex);
        mutex
    }

    pub async fn lock(&self, key: K) -> OwnedMutexGuard<()> {
        self.mutex(key).lock_owned().await
    }

    pub fn try_lock(&self, key: K) -> Option<OwnedMutexGuard<()>> {
        self.mutex(key).try_lock_owned().ok()
    }
}
