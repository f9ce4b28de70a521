//! The bytes that a client has sent and that its protocol has not consumed yet.
//!
//! The buffer grows only as bytes arrive, never for a length that a header announces, and shrinks when they
//! have been consumed.

use std::ops::Deref;

const LARGEST_READ: usize = 64 << 10;

/// Dereferences to the unconsumed bytes.
pub struct InputBuffer {
    bytes: Vec<u8>,
    consumed: usize,
    /// The least room that the next read gets. It grows with the client's messages.
    read_size: usize,
    idle_capacity: usize,
    was_filled: bool,
}

impl InputBuffer {
    /// `idle_capacity` is the most memory that the buffer keeps while the client is silent.
    pub fn new(first_read_size: usize, idle_capacity: usize) -> Self {
        Self {
            bytes: Vec::new(),
            consumed: 0,
            read_size: first_read_size,
            idle_capacity,
            was_filled: false,
        }
    }

    /// Consumes `count` bytes, and returns the position at which [`Self::since`] finds them.
    #[inline]
    pub fn consume(&mut self, count: usize) -> usize {
        let position = self.consumed;
        self.consumed += count;
        position
    }

    /// The position of the first unconsumed byte. Positions are valid until the next read.
    #[inline]
    pub fn position(&self) -> usize {
        self.consumed
    }

    /// The bytes from `position` on, whether they have been consumed or not.
    #[inline]
    pub fn since(&self, position: usize) -> &[u8] {
        &self.bytes[position..]
    }

    /// Whether the last read used all its room, so that the next may be ready at once.
    pub(super) fn was_filled(&self) -> bool {
        self.was_filled
    }

    /// The buffer, with spare capacity to read into.
    pub(super) fn room(&mut self) -> &mut Vec<u8> {
        if self.consumed >= self.len() {
            self.bytes.drain(..std::mem::take(&mut self.consumed));
        }
        if self.bytes.is_empty() && self.was_filled {
            self.bytes.shrink_to(2 * LARGEST_READ);
        } else if self.bytes.is_empty() {
            self.read_size = self.read_size.min(self.idle_capacity);
            self.bytes.shrink_to(self.idle_capacity);
        }
        self.bytes.reserve(self.read_size);
        &mut self.bytes
    }

    pub(super) fn record_read(&mut self, count: usize) {
        self.was_filled = count >= self.read_size;
        self.read_size = (2 * count).clamp(self.read_size, LARGEST_READ);
    }

    /// Adds `piece` as a read from a socket would.
    #[cfg(any(test, fuzzing))]
    pub fn feed(&mut self, piece: &[u8]) {
        self.room().extend_from_slice(piece);
        self.record_read(piece.len());
    }
}

impl Deref for InputBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[self.consumed..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_capacity_follows_what_has_arrived() {
        let mut input = InputBuffer::new(1 << 10, 16 << 10);
        input.feed(&[0; 1000]);
        assert!(input.room().capacity() <= 4000);
        input.feed(&vec![0; 8 << 20]);
        input.feed(&[0; 10]);
        input.consume(input.len());
        assert!(input.room().capacity() <= 16 << 10);
    }
}
