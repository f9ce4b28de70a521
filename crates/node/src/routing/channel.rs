//! Messages of any size over one link, for many sessions at once.
//!
//! Each message is its length and its bytes. That stream is cut into frames without regard to messages, so
//! that many small ones share a write and a large one fits. An empty message shows that the sender lives.

use std::future::poll_fn;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use atomic_waker::AtomicWaker;
use bytes::{Buf, BytesMut};
use dolerite_cluster::{Link, LinkReader, LinkWriter};
use futures_lite::FutureExt;
use futures_timer::Delay;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::yield_now;

pub(super) const TICK: Duration = Duration::from_millis(100);
/// A link that has brought nothing for this long is given up. Each end sends something at every tick.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
const FRAME_SIZE: usize = 1 << 20;
/// The most room that an empty buffer keeps.
const KEPT_SIZE: usize = 128 << 10;
const LENGTH_SIZE: usize = size_of::<u64>();

#[derive(Default)]
pub(super) struct Outbox {
    queue: Mutex<Queue>,
    writer: AtomicWaker,
    silent_ticks: AtomicU32,
}

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    is_closed: bool,
}

impl Outbox {
    /// Returns `false` if the message is certain not to arrive.
    pub fn send(&self, message: &impl Serialize) -> bool {
        let mut queue = self.queue.lock();
        if queue.is_closed {
            return false;
        }
        let start = queue.bytes.len();
        queue.bytes.extend([0; LENGTH_SIZE]);
        postcard::to_io(message, &mut queue.bytes).expect("memory takes any write");
        let length = (queue.bytes.len() - start - LENGTH_SIZE) as u64;
        queue.bytes[start..][..LENGTH_SIZE].copy_from_slice(&length.to_le_bytes());
        drop(queue);
        self.writer.wake();
        true
    }

    /// The link ends once what is queued has been written.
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

    async fn write_to(&self, mut writer: LinkWriter) -> io::Result<()> {
        let mut bytes = Vec::new();
        loop {
            let has_any = poll_fn(|context| {
                self.writer.register(context.waker());
                let queue = self.queue.lock();
                match (queue.bytes.is_empty(), queue.is_closed) {
                    (true, false) => Poll::Pending,
                    (is_empty, _) => Poll::Ready(!is_empty),
                }
            });
            if !has_any.await {
                return Ok(());
            }
            // The loop's other sessions are about to send too.
            yield_now().await;
            std::mem::swap(&mut bytes, &mut self.queue.lock().bytes);
            for frame in bytes.chunks(FRAME_SIZE) {
                writer.queue(frame);
                writer.flush().await?;
            }
            bytes.clear();
            bytes.shrink_to(KEPT_SIZE);
        }
    }

    /// Runs the link until it breaks, falls silent, is closed, or `keep`, asked at each tick, says no.
    pub async fn run<M: DeserializeOwned>(
        &self,
        link: Link,
        receive: impl FnMut(M),
        keep: impl FnMut() -> bool,
    ) {
        let (reader, writer) = link.split();
        let reading = read_from(reader, &self.silent_ticks, receive);
        let ended = reading.or(self.write_to(writer)).or(self.tick(keep));
        if let Err(error) = ended.await {
            tracing::debug!("a link for forwarded requests has ended: {error}");
        }
        *self.queue.lock() = Queue {
            bytes: Vec::new(),
            is_closed: true,
        };
    }

    async fn tick(&self, mut keep: impl FnMut() -> bool) -> io::Result<()> {
        while self.silence() < LONGEST_SILENCE {
            Delay::new(TICK).await;
            self.silent_ticks.fetch_add(1, Relaxed);
            if !keep() {
                return Ok(());
            }
            self.send(&());
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

async fn read_from<M: DeserializeOwned>(
    mut reader: LinkReader,
    silent_ticks: &AtomicU32,
    mut receive: impl FnMut(M),
) -> io::Result<()> {
    let mut bytes = BytesMut::new();
    loop {
        bytes.extend_from_slice(&reader.receive().await?);
        silent_ticks.store(0, Relaxed);
        while let Some((length, rest)) = bytes.split_first_chunk::<LENGTH_SIZE>()
            && let Some(message) = rest.get(..u64::from_le_bytes(*length) as usize)
        {
            let length = message.len();
            if length > 0 {
                receive(postcard::from_bytes(message).map_err(io::Error::other)?);
            }
            bytes.advance(LENGTH_SIZE + length);
        }
        if bytes.is_empty() && bytes.try_reclaim(KEPT_SIZE + 1) {
            bytes = BytesMut::new();
        }
    }
}
