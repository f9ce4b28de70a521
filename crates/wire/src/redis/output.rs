//! Replies that wait to be sent, and the commits that they wait for.
//!
//! A write is answered at once, into this buffer, and the connection goes on with what it has received. No
//! byte leaves before every commit ahead of it is durable. If one is lost, each reply that rested on it
//! becomes the error that says so.

use std::ops::Range;

use dolerite_node::cache::{Kind, Reply};
use dolerite_node::{Node, Receipt};

use super::error::RedisError;

/// The most that a connection keeps while its client is silent.
const IDLE_SIZE: usize = 16 << 10;

#[derive(Default)]
pub struct Output {
    pub is_resp3: bool,
    bytes: Vec<u8>,
    sent: usize,
    held: Vec<Held>,
}

struct Held {
    receipt: Receipt,
    bytes: Range<usize>,
    replies: usize,
}

impl Output {
    /// Marks the start of the next reply, until more is sent or settled.
    pub fn position(&self) -> usize {
        self.bytes.len()
    }

    /// Holds back the `replies` that have been added since `start`.
    pub fn hold(&mut self, receipt: Option<Receipt>, start: usize, replies: usize) {
        self.held.extend(receipt.map(|receipt| Held {
            receipt,
            bytes: start..self.bytes.len(),
            replies,
        }));
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        !self.held.is_empty()
    }

    /// Waits for the disk. After this, all that is here may be sent.
    pub async fn settle(&mut self, node: &Node) {
        // From the last, so that a replacement moves nothing that is still to be looked at.
        while let Some(held) = self.held.pop() {
            if let Err(lost) = held.receipt.durable().await {
                node.note_lost_commit(&lost);
                let (mut errors, error) = (Self::default(), lost.into());
                (0..held.replies).for_each(|_| errors.error(&error));
                self.bytes.splice(held.bytes, errors.bytes);
            }
        }
    }

    pub fn unsent(&self) -> &[u8] {
        &self.bytes[self.sent..]
    }

    pub fn note_sent(&mut self, count: usize) {
        debug_assert!(!self.is_held());
        self.sent += count;
        if self.sent >= self.bytes.len() - self.sent {
            self.bytes.drain(..std::mem::take(&mut self.sent));
        }
        if self.bytes.is_empty() {
            self.bytes.shrink_to(IDLE_SIZE);
        }
    }

    #[inline]
    fn line(&mut self, marker: u8, text: &[u8]) {
        self.bytes.push(marker);
        self.bytes.extend_from_slice(text);
        self.bytes.extend_from_slice(b"\r\n");
    }

    #[inline]
    fn number(&mut self, marker: u8, number: impl itoa::Integer) {
        self.line(marker, itoa::Buffer::new().format(number).as_bytes());
    }

    pub fn status(&mut self, text: &str) {
        self.line(b'+', text.as_bytes());
    }

    pub fn ok(&mut self) {
        self.status("OK");
    }

    /// An error may quote a client's text, where the end of a line would start another reply.
    pub fn error(&mut self, error: &RedisError) {
        self.line(b'-', error.0.replace(['\r', '\n'], " ").as_bytes());
    }

    pub fn integer(&mut self, integer: i64) {
        self.number(b':', integer);
    }

    #[inline]
    pub fn bulk(&mut self, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        self.number(b'$', bytes.len());
        self.bytes.extend_from_slice(bytes);
        self.bytes.extend_from_slice(b"\r\n");
    }

    #[inline]
    pub fn bulk_or_nil(&mut self, bytes: Option<&[u8]>) {
        match bytes {
            Some(bytes) => self.bulk(bytes),
            None => self.nil(b'$'),
        }
    }

    /// RESP2 has a nil for each `marker`.
    pub fn nil(&mut self, marker: u8) {
        match self.is_resp3 {
            true => self.line(b'_', b""),
            false => self.line(marker, b"-1"),
        }
    }

    pub fn array(&mut self, length: usize) {
        self.number(b'*', length);
    }

    pub fn map(&mut self, pairs: usize) {
        match self.is_resp3 {
            true => self.number(b'%', pairs),
            false => self.array(2 * pairs),
        }
    }

    /// Text for people, which RESP3 marks as such.
    pub fn text(&mut self, text: &str) {
        if !self.is_resp3 {
            return self.bulk(text);
        }
        let text = format!("txt:{text}");
        self.number(b'=', text.len());
        self.bytes.extend_from_slice(text.as_bytes());
        self.bytes.extend_from_slice(b"\r\n");
    }

    pub fn reply(&mut self, reply: &Reply) {
        match reply {
            Reply::Ok | Reply::Watches(_) => self.ok(),
            Reply::Nil => self.nil(b'$'),
            Reply::Integer(integer) => self.integer(*integer),
            Reply::Bytes(bytes) => self.bulk(bytes),
            Reply::Kind(Kind::None) => self.status("none"),
            Reply::Kind(Kind::String) => self.status("string"),
            Reply::Kind(Kind::Hash) => self.status("hash"),
            Reply::List(elements) => {
                self.array(elements.len());
                elements.iter().for_each(|element| self.reply(element));
            }
            Reply::Map(elements) => {
                self.map(elements.len() / 2);
                elements.iter().for_each(|element| self.reply(element));
            }
            Reply::Refused(refusal) => self.error(&(*refusal).into()),
        }
    }
}
