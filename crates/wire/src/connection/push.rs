//! Messages that a client has not asked for, on their way from any task to its connection.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use dolerite_node::{Error, ErrorKind, Limits, MemoryReservation, ReceiptSet};
use parking_lot::Mutex;

pub(super) enum Push {
    /// An encoded message, and the receipts of the commits that it reveals.
    Message(Bytes, Vec<ReceiptSet>),
    /// The reason why the connection ends.
    Close(Error),
}

/// The connection has ended or is about to, so its [`Pusher`] can be dropped.
#[derive(Debug, PartialEq)]
pub struct QueueClosed;

/// Hands messages to one connection, which sends them in order while it waits for its client.
///
/// A sender never waits. A client that falls `--max-message` bytes behind loses its connection instead.
#[derive(Clone)]
pub struct Pusher(Arc<Mutex<Queue>>);

struct Queue {
    pushes: VecDeque<Push>,
    size: usize,
    max_size: usize,
    memory: MemoryReservation,
    is_closed: bool,
    receiver: Waker,
}

impl Pusher {
    /// Queues `message`, which is sent once all of `reveals` are durable, and dropped if one of them is lost.
    pub fn push(&self, message: Bytes, reveals: Vec<ReceiptSet>) -> Result<(), QueueClosed> {
        let mut queue = self.0.lock();
        if queue.is_closed {
            return Err(QueueClosed);
        }
        if let Err(refusal) = queue.reserve(size_in_queue(&message)) {
            queue.clear();
            queue.add(Push::Close(refusal));
            return Err(QueueClosed);
        }
        queue.add(Push::Message(message, reveals));
        Ok(())
    }

    /// Ends the connection with `reason`, after the messages that are queued.
    pub fn close(&self, reason: Error) {
        let mut queue = self.0.lock();
        if !queue.is_closed {
            queue.add(Push::Close(reason));
        }
    }
}

fn size_in_queue(message: &Bytes) -> usize {
    message.len() + size_of::<Push>()
}

impl Queue {
    fn reserve(&mut self, bytes: usize) -> Result<(), Error> {
        self.size += bytes;
        if self.size > self.max_size {
            let message = format!(
                "the client left more than {} bytes of pushed messages unread (--max-message)",
                self.max_size
            );
            return Err(Error::new(ErrorKind::TooBig, message));
        }
        self.memory.try_resize(self.size)
    }

    fn add(&mut self, push: Push) {
        self.is_closed = matches!(push, Push::Close(_));
        self.pushes.push_back(push);
        self.receiver.wake_by_ref();
    }

    fn clear(&mut self) {
        self.pushes = VecDeque::new();
        self.size = 0;
        self.memory.resize(0);
    }
}

/// The connection's end of the queue. The queue is made when it is first needed, so that a connection to which
/// nothing is pushed takes no lock for it.
#[derive(Default)]
pub(super) struct PushReceiver(Option<Pusher>);

impl PushReceiver {
    pub fn pusher(&mut self, limits: &Limits) -> &Pusher {
        self.0.get_or_insert_with(|| {
            Pusher(Arc::new(Mutex::new(Queue {
                pushes: VecDeque::new(),
                size: 0,
                max_size: limits.max_message,
                memory: limits.engine.memory_reservation(),
                is_closed: false,
                receiver: Waker::noop().clone(),
            })))
        })
    }

    /// Ready when there is something to pop.
    #[inline]
    pub fn poll_ready(&self, context: &Context<'_>) -> Poll<()> {
        let Some(Pusher(queue)) = &self.0 else {
            return Poll::Pending;
        };
        let mut queue = queue.lock();
        queue.receiver.clone_from(context.waker());
        match queue.pushes.is_empty() {
            true => Poll::Pending,
            false => Poll::Ready(()),
        }
    }

    pub fn pop(&self) -> Option<Push> {
        let queue = &mut *self.0.as_ref()?.0.lock();
        let push = queue.pushes.pop_front()?;
        if let Push::Message(message, _) = &push {
            queue.size -= size_in_queue(message);
            queue.memory.resize(queue.size);
        }
        Some(push)
    }
}

impl Drop for PushReceiver {
    fn drop(&mut self) {
        if let Some(Pusher(queue)) = &self.0 {
            let mut queue = queue.lock();
            queue.clear();
            queue.is_closed = true;
        }
    }
}
