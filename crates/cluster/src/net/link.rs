//! A connection between two nodes that carries frames: a length `u32`, little-endian, and that many bytes.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::transport::{ReadHalf, WriteHalf};

const MAX_FRAME: usize = 256 << 20;
const READ_SIZE: usize = 64 << 10;
/// The most room that an empty buffer keeps. A node has links for each of its loops to each other node.
const KEPT_SIZE: usize = 256 << 10;

/// A link can be used from any executor, since the cluster's own thread watches its socket.
pub struct Link {
    pub(crate) reader: LinkReader,
    pub(crate) writer: LinkWriter,
}

pub struct LinkReader {
    stream: ReadHalf,
    buffer: BytesMut,
    max_frame: usize,
}

pub struct LinkWriter {
    stream: WriteHalf,
    buffer: Vec<u8>,
    sent: usize,
}

pub(crate) fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

pub(crate) fn decode<T: DeserializeOwned>(frame: &[u8]) -> io::Result<T> {
    postcard::from_bytes(frame).map_err(|_| invalid("a message cannot be decoded"))
}

impl Link {
    /// Frames are limited to `max_frame` bytes until [`Link::trust`] is called.
    pub(super) fn new(reader: ReadHalf, writer: WriteHalf, max_frame: usize) -> Self {
        Self {
            reader: LinkReader {
                stream: reader,
                buffer: BytesMut::new(),
                max_frame,
            },
            writer: LinkWriter {
                stream: writer,
                buffer: Vec::new(),
                sent: 0,
            },
        }
    }

    /// Returns the two ends of a link within this process.
    pub(crate) fn pair() -> [Self; 2] {
        let (one, other) = tokio::io::duplex(KEPT_SIZE);
        [one, other]
            .map(tokio::io::split)
            .map(|(reader, writer)| Self::new(Box::new(reader), Box::new(writer), MAX_FRAME))
    }

    pub(super) fn trust(&mut self) {
        self.reader.max_frame = MAX_FRAME;
    }

    pub fn split(self) -> (LinkReader, LinkWriter) {
        (self.reader, self.writer)
    }

    pub(crate) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.writer.queue_message(message);
        self.writer.flush().await
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        decode(&self.reader.receive().await?)
    }
}

impl LinkReader {
    /// Nothing is lost if the future is dropped.
    pub async fn receive(&mut self) -> io::Result<Bytes> {
        loop {
            let length = self
                .buffer
                .first_chunk()
                .map(|&bytes| u32::from_le_bytes(bytes) as usize);
            match length {
                Some(length) if length > self.max_frame => {
                    return Err(invalid(
                        "this is not Dolerite's peer protocol, or a frame is too large",
                    ));
                }
                Some(length) if self.buffer.len() >= 4 + length => {
                    self.buffer.advance(4);
                    return Ok(self.buffer.split_to(length).freeze());
                }
                _ => {}
            }
            if self.buffer.is_empty() && self.buffer.try_reclaim(KEPT_SIZE + 1) {
                self.buffer = BytesMut::new();
            }
            let missing = (4 + length.unwrap_or(0)).saturating_sub(self.buffer.len());
            if self.buffer.capacity() - self.buffer.len() < missing.max(READ_SIZE / 16) {
                self.buffer.reserve(missing.max(READ_SIZE));
            }
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                let message = "the other node closed the connection";
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
            }
        }
    }
}

impl LinkWriter {
    pub fn queue(&mut self, frame: &[u8]) {
        self.buffer.extend((frame.len() as u32).to_le_bytes());
        self.buffer.extend(frame);
    }

    pub fn queue_message(&mut self, message: &impl Serialize) {
        let start = self.buffer.len();
        self.buffer.extend([0; 4]);
        postcard::to_io(message, &mut self.buffer).expect("a vector takes anything");
        let length = (self.buffer.len() - start - 4) as u32;
        self.buffer[start..start + 4].copy_from_slice(&length.to_le_bytes());
    }

    /// The number of bytes that wait for a flush.
    pub fn queued(&self) -> usize {
        self.buffer.len() - self.sent
    }

    /// Nothing is lost or repeated if the future is dropped.
    pub async fn flush(&mut self) -> io::Result<()> {
        while self.queued() > 0 {
            match self.stream.write(&self.buffer[self.sent..]).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                count => self.sent += count,
            }
        }
        self.buffer.clear();
        self.buffer.shrink_to(KEPT_SIZE);
        self.sent = 0;
        self.stream.flush().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_frame_leaves_no_large_buffer() {
        let [mut sender, mut receiver] = Link::pair();
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        let runtime = runtime.unwrap();
        for message in ["x".repeat(8 * KEPT_SIZE), "y".to_owned()] {
            let expected = message.clone();
            let sending = runtime.spawn(async move {
                sender.send(&message).await.unwrap();
                sender
            });
            assert!(runtime.block_on(receiver.receive::<String>()).unwrap() == expected);
            sender = runtime.block_on(sending).unwrap();
        }
        assert!(sender.writer.buffer.capacity() <= KEPT_SIZE);
        assert!(!receiver.reader.buffer.try_reclaim(KEPT_SIZE + 1));
    }
}
