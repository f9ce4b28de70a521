//! The sessions that are open, so that they can be listed, cancelled and stopped.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dolerite_engine::Control;
use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex};

use crate::Result;
use crate::monitor::Activity;
use crate::random::random;

/// Lets a client cancel its session's statement from another connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CancelKey {
    pub id: u32,
    pub secret: u32,
}

#[derive(Default)]
pub(crate) struct Clients {
    inner: Mutex<Inner>,
    emptied: Condvar,
}

#[derive(Default)]
struct Inner {
    by_id: HashMap<u32, Entry>,
    last_id: u32,
    is_stopping: bool,
}

struct Entry {
    secret: u32,
    control: Arc<Control>,
    activity: Option<Arc<Activity>>,
}

/// A session, as others see it.
pub(crate) struct Client {
    pub id: u32,
    pub control: Arc<Control>,
    pub activity: Arc<Activity>,
}

impl Clients {
    /// Something that is no session, but that a stop must wait for.
    pub fn add(&self, control: Arc<Control>) -> Result<CancelKey> {
        self.insert(control, None)
    }

    pub fn add_session(&self, control: Arc<Control>, activity: Arc<Activity>) -> Result<CancelKey> {
        self.insert(control, Some(activity))
    }

    fn insert(&self, control: Arc<Control>, activity: Option<Arc<Activity>>) -> Result<CancelKey> {
        let secret = u32::from_le_bytes(random()?);
        let mut inner = self.inner.lock();
        if inner.is_stopping {
            return Err(dolerite_store::Error::Closed.into());
        }
        // Clients take an id for a process id, which is positive and has 31 bits.
        let mut id = inner.last_id;
        while id == inner.last_id || inner.by_id.contains_key(&id) {
            id = id % i32::MAX as u32 + 1;
        }
        inner.last_id = id;
        inner.by_id.insert(
            id,
            Entry {
                secret,
                control,
                activity,
            },
        );
        Ok(CancelKey { id, secret })
    }

    pub fn remove(&self, key: CancelKey) {
        let mut inner = self.inner.lock();
        inner.by_id.remove(&key.id);
        if inner.by_id.is_empty() {
            self.emptied.notify_all();
        }
    }

    pub fn cancel(&self, key: CancelKey) {
        let control = |entry: &Entry| (entry.secret == key.secret).then(|| entry.control.clone());
        let found = self.inner.lock().by_id.get(&key.id).and_then(control);
        if let Some(control) = found {
            control.cancel();
        }
    }

    /// In the order of their ids.
    pub fn sessions(&self) -> Vec<Client> {
        let client = |(&id, entry): (&u32, &Entry)| {
            let (control, activity) = (entry.control.clone(), entry.activity.clone()?);
            Some(Client {
                id,
                control,
                activity,
            })
        };
        let mut all: Vec<_> = self.inner.lock().by_id.iter().filter_map(client).collect();
        all.sort_unstable_by_key(|client| client.id);
        all
    }

    pub fn session_count(&self) -> usize {
        let is_session = |entry: &&Entry| entry.activity.is_some();
        self.inner.lock().by_id.values().filter(is_session).count()
    }

    pub fn is_stopping(&self) -> bool {
        self.inner.lock().is_stopping
    }

    /// Tells every session to end, and returns how many have not after `grace`.
    pub fn stop(&self, grace: Duration) -> usize {
        let deadline = Instant::now() + grace;
        let mut inner = self.inner.lock();
        inner.is_stopping = true;
        inner.by_id.values().for_each(|entry| entry.control.stop());
        while !inner.by_id.is_empty() && !self.emptied.wait_until(&mut inner, deadline).timed_out()
        {
        }
        inner.by_id.len()
    }
}
