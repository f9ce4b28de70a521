//! The sessions that are open, so that they can be listed, cancelled and stopped.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dolerite_engine::Control;
use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex};

use crate::Result;
use crate::monitor::Activity;
use crate::random::random;

/// Each run of a node counts its sessions from a random place in this range, so that an id from another run
/// or node names no session here. A stored counter would repeat on a restored folder, and a clock can go
/// back. What is left below 2^53, where JavaScript's numbers stop being exact, is more than a run can use.
const FIRST_IDS: Range<u64> = 1_000_000_000_000_000..8_000_000_000_000_000;

/// Lets a client cancel its session's statement from another connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CancelKey {
    /// Clients take it for a process id, so it has only the last 31 bits of the session's id.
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
    by_key: HashMap<u32, Entry>,
    last_id: Option<u64>,
    is_stopping: bool,
}

impl Inner {
    /// A session's id, and that of its [`CancelKey`], which is positive and not in use.
    fn next_ids(&mut self) -> Result<(u64, u32)> {
        let span = FIRST_IDS.end - FIRST_IDS.start;
        let mut id = match self.last_id {
            Some(id) => id,
            None => FIRST_IDS.start + u64::from_le_bytes(random()?) % span,
        };
        loop {
            id += 1;
            let short = id as u32 & i32::MAX as u32;
            if short != 0 && !self.by_key.contains_key(&short) {
                self.last_id = Some(id);
                return Ok((id, short));
            }
        }
    }
}

struct Entry {
    id: u64,
    secret: u32,
    control: Arc<Control>,
    activity: Option<Arc<Activity>>,
}

/// A session, as others see it.
pub(crate) struct Client {
    pub id: u64,
    pub control: Arc<Control>,
    pub activity: Arc<Activity>,
}

impl Clients {
    /// Something that is no session, but that a stop must wait for.
    pub fn add(&self, control: Arc<Control>) -> Result<CancelKey> {
        self.insert(control, None).map(|(_, key)| key)
    }

    /// Returns the session's id too.
    pub fn add_session(
        &self,
        control: Arc<Control>,
        activity: Arc<Activity>,
    ) -> Result<(u64, CancelKey)> {
        self.insert(control, Some(activity))
    }

    fn insert(
        &self,
        control: Arc<Control>,
        activity: Option<Arc<Activity>>,
    ) -> Result<(u64, CancelKey)> {
        let secret = u32::from_le_bytes(random()?);
        let mut inner = self.inner.lock();
        if inner.is_stopping {
            return Err(dolerite_store::Error::Closed.into());
        }
        let (id, short) = inner.next_ids()?;
        inner.by_key.insert(
            short,
            Entry {
                id,
                secret,
                control,
                activity,
            },
        );
        Ok((id, CancelKey { id: short, secret }))
    }

    pub fn remove(&self, key: CancelKey) {
        let mut inner = self.inner.lock();
        inner.by_key.remove(&key.id);
        if inner.by_key.is_empty() {
            self.emptied.notify_all();
        }
    }

    pub fn cancel(&self, key: CancelKey) {
        let control = |entry: &Entry| (entry.secret == key.secret).then(|| entry.control.clone());
        let found = self.inner.lock().by_key.get(&key.id).and_then(control);
        if let Some(control) = found {
            control.cancel();
        }
    }

    /// In the order of their ids.
    pub fn sessions(&self) -> Vec<Client> {
        let client = |entry: &Entry| {
            let (control, activity) = (entry.control.clone(), entry.activity.clone()?);
            Some(Client {
                id: entry.id,
                control,
                activity,
            })
        };
        let mut all: Vec<_> = self
            .inner
            .lock()
            .by_key
            .values()
            .filter_map(client)
            .collect();
        all.sort_unstable_by_key(|client| client.id);
        all
    }

    pub fn session_count(&self) -> usize {
        let is_session = |entry: &&Entry| entry.activity.is_some();
        self.inner.lock().by_key.values().filter(is_session).count()
    }

    pub fn is_stopping(&self) -> bool {
        self.inner.lock().is_stopping
    }

    /// Tells every session to end, and returns how many have not after `grace`.
    pub fn stop(&self, grace: Duration) -> usize {
        let deadline = Instant::now() + grace;
        let mut inner = self.inner.lock();
        inner.is_stopping = true;
        inner.by_key.values().for_each(|entry| entry.control.stop());
        while !inner.by_key.is_empty() && !self.emptied.wait_until(&mut inner, deadline).timed_out()
        {
        }
        inner.by_key.len()
    }
}
