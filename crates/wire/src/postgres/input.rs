//! What the client has sent: one buffer, cut into messages that are decoded where they lie.
//!
//! A length in a header is a claim, and allocates nothing. The buffer grows only when bytes that
//! really arrived have filled it, and shrinks again when they have been used.

use super::error::{PgError, Result, code};

const HEADER: usize = 5;
const FIRST_SIZE: usize = 1 << 10;
/// The most that a connection keeps while its client is silent.
const IDLE_SIZE: usize = 16 << 10;
/// The most that is read in one go, unless a single message is larger.
const BATCH_SIZE: usize = 128 << 10;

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

/// A whole message in the buffer. It is valid until the next [`Input::room`].
#[derive(Clone, Copy)]
pub struct Frame {
    pub tag: u8,
    start: usize,
    end: usize,
}

pub struct Input {
    buffer: Vec<u8>,
    /// `buffer[start..end]` has been received and not yet taken.
    start: usize,
    end: usize,
    max_message: usize,
}

impl Input {
    pub fn new(max_message: usize) -> Self {
        Self {
            buffer: vec![0; FIRST_SIZE],
            start: 0,
            end: 0,
            max_message,
        }
    }

    /// The next message, if all of it has arrived.
    pub fn peek(&self) -> Result<Option<Frame>> {
        let Some((tag, length)) = self.header_at(self.start) else {
            return Ok(None);
        };
        if length < 4 || length > self.max_message {
            return Err(self.bad_length(length));
        }
        if !tag.is_ascii_alphabetic() {
            return Err(unexpected_message(tag));
        }
        Ok(self.frame_at(self.start))
    }

    pub fn take(&mut self, next: Frame) {
        self.start = next.end;
    }

    /// The whole messages that follow, without taking them.
    pub fn ahead(&self) -> impl Iterator<Item = Frame> {
        std::iter::successors(self.frame_at(self.start), |frame| self.frame_at(frame.end))
    }

    /// The tag of the next message, if its first byte has arrived.
    pub fn next_tag(&self) -> Option<u8> {
        self.buffer[self.start..self.end].first().copied()
    }

    pub fn body(&self, frame: Frame) -> Body<'_> {
        Body(&self.buffer[frame.start..frame.end])
    }

    /// Whether the last read filled the buffer, so that more is probably waiting.
    pub fn is_full(&self) -> bool {
        self.end == self.buffer.len()
    }

    /// Where to read to, once `peek` has found no whole message. Never empty.
    pub fn room(&mut self) -> &mut [u8] {
        let size = self.next_size();
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        if size != self.buffer.len() {
            self.buffer
                .reserve_exact(size.saturating_sub(self.buffer.len()));
            self.buffer.resize(size, 0);
            self.buffer.shrink_to_fit();
        }
        &mut self.buffer[self.end..]
    }

    pub fn received(&mut self, count: usize) {
        self.end += count;
    }

    /// The size that [`Input::room`] will give the buffer.
    pub fn next_size(&self) -> usize {
        let size = self.buffer.len();
        let unfinished = self
            .header_at(self.start)
            .map_or(0, |(_, length)| length + 1);
        let ceiling = match (unfinished, self.is_full() && size <= BATCH_SIZE) {
            (0, false) => IDLE_SIZE,
            _ => unfinished.max(BATCH_SIZE),
        };
        ceiling.min(if self.is_full() { size * 2 } else { size })
    }

    fn header_at(&self, at: usize) -> Option<(u8, usize)> {
        let [tag, length @ ..] = *self.buffer[at..self.end].first_chunk::<HEADER>()?;
        Some((tag, u32::from_be_bytes(length) as usize))
    }

    fn frame_at(&self, at: usize) -> Option<Frame> {
        let (tag, length) = self.header_at(at)?;
        let (start, end) = (at + HEADER, at + 1 + length);
        (start <= end && end <= self.end).then_some(Frame { tag, start, end })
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
    fn feed(input: &mut Input, mut bytes: &[u8]) -> Vec<usize> {
        let mut lengths = Vec::new();
        while !bytes.is_empty() {
            let count = std::io::Read::read(&mut bytes, input.room()).unwrap();
            assert!(count > 0);
            input.received(count);
            while let Some(frame) = input.peek().unwrap() {
                input.take(frame);
                lengths.push(input.body(frame).0.len());
            }
        }
        lengths
    }

    #[test]
    fn the_buffer_follows_what_has_arrived() {
        let mut input = Input::new(64 << 20);
        let large = message(8 << 20);
        assert!(feed(&mut input, &large[..3000]).is_empty());
        input.room();
        assert!(input.buffer.capacity() <= 6000);
        assert_eq!(feed(&mut input, &large[3000..]), [8 << 20]);
        input.room();
        assert!(input.buffer.capacity() <= IDLE_SIZE);
    }

    #[test]
    fn messages_survive_any_cut() {
        let lengths = [0, 1, 1019, 70_000, 3, 300_000, 0, BATCH_SIZE - HEADER, 9];
        let stream: Vec<u8> = lengths.into_iter().flat_map(message).collect();
        for piece in [1, 2, 7, 1024, 50_000, stream.len()] {
            let mut input = Input::new(1 << 20);
            let pieces = stream.chunks(piece);
            let seen: Vec<usize> = pieces.flat_map(|bytes| feed(&mut input, bytes)).collect();
            assert_eq!(seen, lengths, "in pieces of {piece}");
        }
    }
}
