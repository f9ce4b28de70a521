//! The sessions that are open, so that one can be cancelled and all can be stopped.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dolerite_engine::Control;
use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex};

use crate::{Error, ErrorKind, Result};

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
    by_id: HashMap<u32, (u32, Arc<Control>)>,
    last_id: u32,
    is_stopping: bool,
}

impl Clients {
    pub fn add(&self, control: Arc<Control>) -> Result<CancelKey> {
        let secret =
            getrandom::u32().map_err(|e| Error::new(ErrorKind::Internal, e.to_string()))?;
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
        inner.by_id.insert(id, (secret, control));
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
        let found = self.inner.lock().by_id.get(&key.id).cloned();
        if let Some((_, control)) = found.filter(|(secret, _)| *secret == key.secret) {
            control.cancel();
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.inner.lock().is_stopping
    }

    /// Tells every session to end, and returns how many have not after `grace`.
    pub fn stop(&self, grace: Duration) -> usize {
        let deadline = Instant::now() + grace;
        let mut inner = self.inner.lock();
        inner.is_stopping = true;
        inner.by_id.values().for_each(|(_, control)| control.stop());
        while !inner.by_id.is_empty() && !self.emptied.wait_until(&mut inner, deadline).timed_out()
        {
        }
        inner.by_id.len()
    }
}
