//! What the client has sent: one buffer, cut into messages that are decoded where they lie.

use super::error::{PgError, Result, code};
use crate::connection::InputBuffer;

const HEADER: usize = 5;
const FIRST_READ_SIZE: usize = 1 << 10;
const IDLE_CAPACITY: usize = 16 << 10;

pub mod tag {
    pub const BIND: u8 = b'B';
    pub const CLOSE: u8 = b'C';
    pub const COPY_DATA: u8 = b'd';
    pub const COPY_DONE: u8 = b'c';
    pub const COPY_FAIL: u8 = b'f';
    pub const DESCRIBE: u8 = b'D';
    pub const EXECUTE: u8 = b'E';
    pub const FLUSH: u8 = b'H';
    pub const FUNCTION_CALL: u8 = b'F';
    pub const PARSE: u8 = b'P';
    pub const QUERY: u8 = b'Q';
    pub const SYNC: u8 = b'S';
    pub const TERMINATE: u8 = b'X';
}

/// A whole message in the buffer. It is valid until the next read.
#[derive(Clone, Copy)]
pub struct Frame {
    pub tag: u8,
    start: usize,
    end: usize,
}

pub struct Input {
    buffer: InputBuffer,
    max_message: usize,
}

impl Input {
    pub fn new(max_message: usize) -> Self {
        Self {
            buffer: InputBuffer::new(FIRST_READ_SIZE, IDLE_CAPACITY),
            max_message,
        }
    }

    /// The next message, if all of it has arrived.
    pub fn peek(&self) -> Result<Option<Frame>> {
        let Some((tag, length)) = self.header() else {
            return Ok(None);
        };
        if length < 4 || length > self.max_message {
            return Err(self.bad_length(length));
        }
        if !tag.is_ascii_alphabetic() {
            return Err(unexpected_message(tag));
        }
        Ok(self.frame_at(self.buffer.position()))
    }

    pub fn take(&mut self, next: Frame) {
        self.buffer.consume(next.end - self.buffer.position());
    }

    /// The whole messages that follow, without taking them.
    pub fn ahead(&self) -> impl Iterator<Item = Frame> {
        std::iter::successors(self.frame_at(self.buffer.position()), |frame| {
            self.frame_at(frame.end)
        })
    }

    /// The tag of the next message, if its first byte has arrived.
    pub fn next_tag(&self) -> Option<u8> {
        self.buffer.first().copied()
    }

    pub fn body(&self, frame: Frame) -> Body<'_> {
        Body(&self.buffer.since(frame.start)[..frame.end - frame.start])
    }

    /// The buffer to receive into.
    pub fn buffer(&mut self) -> &mut InputBuffer {
        &mut self.buffer
    }

    pub fn max_message(&self) -> usize {
        self.max_message
    }

    /// The tag and the length of the next message, whatever they are, if they have arrived.
    pub fn header(&self) -> Option<(u8, usize)> {
        self.header_at(self.buffer.position())
    }

    fn header_at(&self, at: usize) -> Option<(u8, usize)> {
        let [tag, length @ ..] = *self.buffer.since(at).first_chunk::<HEADER>()?;
        Some((tag, u32::from_be_bytes(length) as usize))
    }

    fn frame_at(&self, at: usize) -> Option<Frame> {
        let (tag, length) = self.header_at(at)?;
        let (start, end) = (at + HEADER, at + 1 + length);
        (start <= end && end <= self.buffer.position() + self.buffer.len()).then_some(Frame {
            tag,
            start,
            end,
        })
    }

    #[cold]
    fn bad_length(&self, length: usize) -> PgError {
        if length < 4 {
            return PgError::protocol(format!("invalid message length {length}")).fatal();
        }
        let limit = self.max_message;
        let message =
            format!("a message of {length} bytes is over the limit of {limit} (--max-message)");
        PgError::new(code::LIMIT_EXCEEDED, message).fatal()
    }
}

#[cold]
pub fn unexpected_message(tag: u8) -> PgError {
    PgError::protocol(format!("unexpected message type 0x{tag:02x}")).fatal()
}

/// The fields of a message that have not been read yet.
#[derive(Clone, Copy)]
pub struct Body<'a>(pub &'a [u8]);

impl<'a> Body<'a> {
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(malformed)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or_else(malformed)?;
        self.0 = rest;
        Ok(*array)
    }

    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    /// A string that ends in a zero byte.
    pub fn string(&mut self) -> Result<&'a [u8]> {
        // Most are names of a few bytes, for which a loop beats `memchr`.
        let length = self.0.iter().position(|&byte| byte == 0);
        let string = self.bytes(length.ok_or_else(malformed)?)?;
        self.0 = &self.0[1..];
        Ok(string)
    }

    /// A value behind its length, or `None` for NULL.
    pub fn value(&mut self) -> Result<Option<&'a [u8]>> {
        match self.u32()? {
            u32::MAX => Ok(None),
            length => self.bytes(length as usize).map(Some),
        }
    }

    pub fn end(self) -> Result<()> {
        if self.0.is_empty() {
            Ok(())
        } else {
            Err(malformed())
        }
    }
}

#[cold]
fn malformed() -> PgError {
    PgError::protocol("invalid message format: its fields do not add up to its length")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(length: usize) -> Vec<u8> {
        let mut bytes = vec![tag::QUERY];
        bytes.extend((length as u32 + 4).to_be_bytes());
        bytes.resize(HEADER + length, b'x');
        bytes
    }

    /// Returns the lengths of the messages that `bytes` completes.
    fn feed(input: &mut Input, bytes: &[u8]) -> Vec<usize> {
        let mut lengths = Vec::new();
        input.buffer().feed(bytes);
        while let Some(frame) = input.peek().unwrap() {
            input.take(frame);
            lengths.push(input.body(frame).0.len());
        }
        lengths
    }

    #[test]
    fn messages_survive_any_cut() {
        let lengths = [0, 1, 1019, 70_000, 3, 300_000, 0, (128 << 10) - HEADER, 9];
        let stream: Vec<u8> = lengths.into_iter().flat_map(message).collect();
        for piece in [1, 2, 7, 1024, 50_000, stream.len()] {
            let mut input = Input::new(1 << 20);
            let pieces = stream.chunks(piece);
            let seen: Vec<usize> = pieces.flat_map(|bytes| feed(&mut input, bytes)).collect();
            assert_eq!(seen, lengths, "in pieces of {piece}");
        }
    }
}
