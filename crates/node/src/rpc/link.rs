//! Carries messages of any size over one connection between two nodes.
//!
//! A message is its length, a header and a body. The resulting byte stream is cut into frames without regard
//! to message boundaries, so that many small messages share one write and a large one still fits. An empty
//! message is a heartbeat.

use std::future::poll_fn;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use atomic_waker::AtomicWaker;
use bytes::{Buf, Bytes, BytesMut};
use dolerite_cluster::{Link, LinkReader, LinkWriter};
use dolerite_engine::{Error, ErrorKind, Result};
use dolerite_platform::clock;
use futures_lite::FutureExt;
use futures_lite::future::yield_now;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Each end of a link sends a heartbeat this often.
pub(super) const TICK: Duration = Duration::from_millis(100);
/// A link on which nothing has arrived for this long is closed.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
const FRAME_SIZE: usize = 1 << 20;
/// An empty buffer keeps at most this capacity, so that one large message does not hold memory for good.
const IDLE_CAPACITY: usize = 128 << 10;
const LENGTH_SIZE: usize = size_of::<u64>();

/// Pairs the replies to a message with that message. The client numbers them for each link.
pub(super) type MessageId = u64;
/// Names a series of messages that the server handles in order. The client numbers them for each link.
pub(super) type StreamId = u64;

/// The header of a message from the node that dialled.
#[derive(Serialize, Deserialize)]
pub(crate) enum ToServer<'a> {
    /// The first message on a stream opens it. A message without an `id` wants no reply.
    Message {
        stream: StreamId,
        tag: &'a str,
        id: Option<MessageId>,
    },
    Close(StreamId),
}

/// The header of a message from the node that accepted.
#[derive(Serialize, Deserialize)]
pub(crate) enum ToClient {
    Reply(MessageId),
    /// The server has not acted on the message, and never will.
    Declined(MessageId, Error),
    /// The server is shutting down cleanly, and has replied to every message that it has acted on.
    ShuttingDown,
}

/// Decodes the value at the start of `bytes`, and returns it with the bytes that follow.
pub(crate) fn decode<'a, T: Deserialize<'a>>(bytes: &'a Bytes) -> Result<(T, Bytes)> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, rest)) => Ok((value, bytes.slice_ref(rest))),
        Err(error) => {
            let message = format!("cannot decode a message from another node: {error}");
            Err(Error::new(ErrorKind::Internal, message))
        }
    }
}

/// One end of a link. Any task may send on it, while one task [runs](Endpoint::run) it.
#[derive(Default)]
pub(super) struct Endpoint {
    queue: Mutex<SendQueue>,
    writer: AtomicWaker,
    silent_ticks: AtomicU32,
}

#[derive(Default)]
struct SendQueue {
    bytes: Vec<u8>,
    is_closed: bool,
}

impl Endpoint {
    /// Queues a message. Returns `false` if the link is closed, so that the message is certain not to arrive.
    pub fn send(&self, header: &impl Serialize, body: &impl Serialize) -> bool {
        let mut queue = self.queue.lock();
        if queue.is_closed {
            return false;
        }
        let start = queue.bytes.len();
        queue.bytes.extend([0; LENGTH_SIZE]);
        postcard::to_io(&(header, body), &mut queue.bytes).expect("a vector takes any write");
        let length = (queue.bytes.len() - start - LENGTH_SIZE) as u64;
        queue.bytes[start..][..LENGTH_SIZE].copy_from_slice(&length.to_le_bytes());
        drop(queue);
        self.writer.wake();
        true
    }

    /// Ends the link once the queued messages have been written.
    pub fn close(&self) {
        self.queue.lock().is_closed = true;
        self.writer.wake();
    }

    pub fn is_closed(&self) -> bool {
        self.queue.lock().is_closed
    }

    /// How long the other end has sent nothing, rounded up to a tick.
    pub fn silence(&self) -> Duration {
        TICK * self.silent_ticks.load(Relaxed)
    }

    /// Moves messages in both directions until the link breaks, falls silent or is closed, or `receive` fails.
    pub async fn run(
        &self,
        link: Link,
        receive: impl FnMut(Bytes) -> Result<()>,
        on_tick: impl FnMut(),
    ) {
        let (reader, writer) = link.split();
        let reading = self.read(reader, receive);
        if let Err(error) = reading.or(self.write(writer)).or(self.tick(on_tick)).await {
            tracing::debug!("a link for requests between nodes has ended: {error}");
        }
        *self.queue.lock() = SendQueue {
            bytes: Vec::new(),
            is_closed: true,
        };
    }

    async fn read(
        &self,
        mut reader: LinkReader,
        mut receive: impl FnMut(Bytes) -> Result<()>,
    ) -> io::Result<()> {
        let mut buffer = BytesMut::new();
        loop {
            buffer.extend_from_slice(&reader.receive().await?);
            self.silent_ticks.store(0, Relaxed);
            while let Some((length, rest)) = buffer.split_first_chunk::<LENGTH_SIZE>()
                && let length = u64::from_le_bytes(*length) as usize
                && length <= rest.len()
            {
                buffer.advance(LENGTH_SIZE);
                if length > 0 {
                    receive(buffer.split_to(length).freeze()).map_err(io::Error::other)?;
                }
            }
            if buffer.is_empty() && buffer.try_reclaim(IDLE_CAPACITY + 1) {
                buffer = BytesMut::new();
            }
        }
    }

    async fn write(&self, mut writer: LinkWriter) -> io::Result<()> {
        let mut bytes = Vec::new();
        while self.wait_for_messages().await {
            // The event loop's other sessions may be about to send too, and can then share this write.
            yield_now().await;
            std::mem::swap(&mut bytes, &mut self.queue.lock().bytes);
            for frame in bytes.chunks(FRAME_SIZE) {
                writer.queue(frame);
                writer.flush().await?;
            }
            bytes.clear();
            bytes.shrink_to(IDLE_CAPACITY);
        }
        Ok(())
    }

    /// Returns `false` once the link is closed and its queue is empty.
    async fn wait_for_messages(&self) -> bool {
        poll_fn(|context| {
            self.writer.register(context.waker());
            let queue = self.queue.lock();
            match (queue.bytes.is_empty(), queue.is_closed) {
                (true, false) => Poll::Pending,
                (is_empty, _) => Poll::Ready(!is_empty),
            }
        })
        .await
    }

    async fn tick(&self, mut on_tick: impl FnMut()) -> io::Result<()> {
        while self.silence() < SILENCE_TIMEOUT {
            clock::sleep(TICK).await;
            self.silent_ticks.fetch_add(1, Relaxed);
            on_tick();
            self.send(&(), &());
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}
