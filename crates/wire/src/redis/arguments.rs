//! The words of one command, taken from the front.

use std::ops::Range;

use bytes::Bytes;
use dolerite_node::cache::parse_integer;

use super::error::{NOT_AN_INTEGER, Result, SYNTAX};

/// No command or option has a longer name.
const LONGEST_KEYWORD: usize = 16;

#[derive(Clone)]
pub struct Arguments<'a> {
    bytes: &'a [u8],
    ranges: &'a [Range<usize>],
}

/// A word in lower case, or empty if it is too long to be a keyword.
pub struct Keyword([u8; LONGEST_KEYWORD], usize);

impl Keyword {
    #[inline]
    pub fn new(word: &[u8]) -> Self {
        let word = if word.len() <= LONGEST_KEYWORD {
            word
        } else {
            &[]
        };
        let mut letters = [0; LONGEST_KEYWORD];
        letters[..word.len()].copy_from_slice(word);
        letters.make_ascii_lowercase();
        Self(letters, word.len())
    }

    pub fn letters(&self) -> &[u8] {
        &self.0[..self.1]
    }
}

impl<'a> Iterator for Arguments<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        Some(&self.bytes[self.ranges.split_off_first()?.clone()])
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.ranges.len(), Some(self.ranges.len()))
    }
}

impl ExactSizeIterator for Arguments<'_> {}

impl<'a> Arguments<'a> {
    pub fn new(bytes: &'a [u8], ranges: &'a [Range<usize>]) -> Self {
        Self { bytes, ranges }
    }

    /// Roughly the memory that a copy of the arguments takes.
    pub fn size(&self) -> usize {
        let size = |range: &Range<usize>| range.len() + size_of::<Bytes>();
        self.ranges.iter().map(size).sum()
    }

    pub fn word(&mut self) -> Result<&'a [u8]> {
        self.next().ok_or(SYNTAX)
    }

    pub fn keyword(&mut self) -> Option<Keyword> {
        self.next().map(Keyword::new)
    }

    pub fn bytes(&mut self) -> Result<Bytes> {
        self.word().map(Bytes::copy_from_slice)
    }

    pub fn integer(&mut self) -> Result<i64> {
        parse_integer(self.word()?).ok_or(NOT_AN_INTEGER)
    }

    pub fn rest(&mut self) -> Vec<Bytes> {
        self.map(Bytes::copy_from_slice).collect()
    }
}
