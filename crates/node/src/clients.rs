//! The registry of open sessions, through which they are listed, cancelled and stopped.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use dolerite_engine::{Control, Result};
use dolerite_platform::clock;
use dolerite_platform::thread::Condvar;
use parking_lot::Mutex;

use crate::monitor::Activity;
use crate::random::random;

/// Each run of a node counts its sessions from a random place in this range, so that an id from another run
/// or node names no session here. A stored counter would repeat on a restored folder, and a clock can go
/// back. What is left below 2^53, where JavaScript's numbers stop being exact, is more than a run can use.
const FIRST_IDS: Range<u64> = 1_000_000_000_000_000..8_000_000_000_000_000;

/// Lets a client cancel its session's statement from another connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CancelKey {
    /// PostgreSQL's clients take this for a process id, so it has only the last 31 bits of the session's id.
    pub id: u32,
    pub secret: u32,
}

#[derive(Default)]
pub(crate) struct Clients {
    registry: Mutex<Registry>,
    emptied: Condvar,
}

#[derive(Default)]
struct Registry {
    /// The key is [`CancelKey::id`].
    entries: BTreeMap<u32, Entry>,
    last_id: Option<u64>,
    is_stopping: bool,
}

struct Entry {
    id: u64,
    secret: u32,
    control: Arc<Control>,
    /// Only sessions have an activity, and only they are listed.
    activity: Option<Arc<Activity>>,
}

/// A session as other sessions see it.
pub(crate) struct Client {
    pub id: u64,
    pub control: Arc<Control>,
    pub activity: Arc<Activity>,
}

impl Registry {
    /// Gives a new session id, and with it an id for the cancel key that is positive and not in use.
    fn next_ids(&mut self) -> Result<(u64, u32)> {
        let span = FIRST_IDS.end - FIRST_IDS.start;
        let mut id = match self.last_id {
            Some(id) => id,
            None => FIRST_IDS.start + u64::from_le_bytes(random()?) % span,
        };
        loop {
            id += 1;
            let key_id = id as u32 & i32::MAX as u32;
            if key_id != 0 && !self.entries.contains_key(&key_id) {
                self.last_id = Some(id);
                return Ok((id, key_id));
            }
        }
    }
}

impl Clients {
    /// Returns the client's id and its cancel key. Work without an `activity` is not listed as a session, but a
    /// stopping node interrupts it and waits for it too.
    pub fn add(
        &self,
        control: Arc<Control>,
        activity: Option<Arc<Activity>>,
    ) -> Result<(u64, CancelKey)> {
        let secret = u32::from_le_bytes(random()?);
        let mut registry = self.registry.lock();
        if registry.is_stopping {
            return Err(dolerite_store::Error::Closed.into());
        }
        let (id, key_id) = registry.next_ids()?;
        let entry = Entry {
            id,
            secret,
            control,
            activity,
        };
        registry.entries.insert(key_id, entry);
        Ok((id, CancelKey { id: key_id, secret }))
    }

    pub fn remove(&self, key: CancelKey) {
        let mut registry = self.registry.lock();
        registry.entries.remove(&key.id);
        if registry.entries.is_empty() {
            self.emptied.notify_all();
        }
    }

    pub fn cancel(&self, key: CancelKey) {
        let control = |entry: &Entry| (entry.secret == key.secret).then(|| entry.control.clone());
        let found = self.registry.lock().entries.get(&key.id).and_then(control);
        if let Some(control) = found {
            control.cancel();
        }
    }

    /// Lists the sessions in the order of their ids.
    pub fn sessions(&self) -> Vec<Client> {
        let client = |entry: &Entry| {
            Some(Client {
                id: entry.id,
                control: entry.control.clone(),
                activity: entry.activity.clone()?,
            })
        };
        let mut all = Vec::from_iter(self.registry.lock().entries.values().filter_map(client));
        all.sort_unstable_by_key(|client| client.id);
        all
    }

    pub fn session_count(&self) -> usize {
        let registry = self.registry.lock();
        let is_session = |entry: &&Entry| entry.activity.is_some();
        registry.entries.values().filter(is_session).count()
    }

    pub fn is_stopping(&self) -> bool {
        self.registry.lock().is_stopping
    }

    /// Tells every session to end, and returns how many are still open after `grace`.
    pub fn stop(&self, grace: Duration) -> usize {
        let deadline = clock::now() + grace;
        let mut registry = self.registry.lock();
        registry.is_stopping = true;
        for entry in registry.entries.values() {
            entry.control.stop();
        }
        while !registry.entries.is_empty() && clock::now() < deadline {
            self.emptied.wait_until(&mut registry, deadline);
        }
        registry.entries.len()
    }
}
