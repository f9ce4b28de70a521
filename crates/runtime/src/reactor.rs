//! Readiness of sockets, by edge-triggered `epoll` or `kqueue`.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll};
use std::time::Duration;

use atomic_waker::AtomicWaker;
use hashbrown::HashMap;
use mio::{Events, Interest, Registry, Token};
use parking_lot::Mutex;

const WAKE: Token = Token(0);
const EVENTS_PER_POLL: usize = 256;

pub(crate) struct Reactor {
    poller: Mutex<(mio::Poll, Events)>,
    registry: Registry,
    waker: mio::Waker,
    sources: Mutex<Sources>,
}

#[derive(Default)]
struct Sources {
    by_token: HashMap<Token, Arc<Readiness>>,
    /// Tokens are not reused, so a late event never reaches the wrong socket.
    last_token: usize,
}

#[derive(Default)]
pub(crate) struct Readiness {
    pub read: Edge,
    pub write: Edge,
    pub hangup: Arc<AtomicBool>,
}

/// Remembers that a socket may have become ready since it was last tried.
#[derive(Default)]
pub(crate) struct Edge {
    is_set: AtomicBool,
    waker: AtomicWaker,
}

impl Edge {
    pub fn set(&self) {
        self.is_set.store(true, SeqCst);
    }

    fn fire(&self) {
        self.set();
        self.waker.wake();
    }

    /// Clears the edge. Doing so before the system call, not after, means that none is missed.
    pub fn poll_take(&self, context: &Context<'_>) -> Poll<()> {
        if !self.is_set.load(SeqCst) {
            self.waker.register(context.waker());
        }
        match self.is_set.swap(false, SeqCst) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }
}

impl Reactor {
    pub fn new() -> io::Result<Self> {
        let poll = mio::Poll::new()?;
        Ok(Self {
            registry: poll.registry().try_clone()?,
            waker: mio::Waker::new(poll.registry(), WAKE)?,
            poller: Mutex::new((poll, Events::with_capacity(EVENTS_PER_POLL))),
            sources: Mutex::default(),
        })
    }

    pub fn register(
        &self,
        source: &mut impl mio::event::Source,
    ) -> io::Result<(Token, Arc<Readiness>)> {
        let readiness = Arc::new(Readiness::default());
        let mut sources = self.sources.lock();
        sources.last_token += 1;
        let token = Token(sources.last_token);
        (self.registry).register(source, token, Interest::READABLE | Interest::WRITABLE)?;
        sources.by_token.insert(token, readiness.clone());
        Ok((token, readiness))
    }

    /// Needs no system call, since closing the socket takes it out of the kernel's set.
    pub fn deregister(&self, token: Token) {
        self.sources.lock().by_token.remove(&token);
    }

    pub fn wake(&self) {
        self.waker.wake().expect("a poller can always be woken");
    }

    /// Waits for events, calls `on_waking`, then wakes the tasks that were waiting for them.
    pub fn poll(&self, timeout: Option<Duration>, on_waking: impl FnOnce()) {
        let (poll, events) = &mut *self.poller.lock();
        match poll.poll(events, timeout) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                panic!("cannot poll sockets: {error}")
            }
            _ => on_waking(),
        }
        let sources = self.sources.lock();
        for event in events.iter() {
            let Some(readiness) = sources.by_token.get(&event.token()) else {
                continue;
            };
            let has_ended = event.is_read_closed() || event.is_error();
            if has_ended {
                readiness.hangup.store(true, SeqCst);
            }
            if event.is_readable() || has_ended {
                readiness.read.fire();
            }
            if event.is_writable() || has_ended {
                readiness.write.fire();
            }
        }
    }
}
