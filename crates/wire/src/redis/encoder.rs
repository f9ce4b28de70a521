//! Replies in RESP2 or RESP3, appended to a buffer.

use dolerite_node::cache::{Kind, Reply};

use super::error::RedisError;

pub struct Encoder<'a> {
    bytes: &'a mut Vec<u8>,
    is_resp3: bool,
}

impl<'a> Encoder<'a> {
    pub fn new(bytes: &'a mut Vec<u8>, is_resp3: bool) -> Self {
        Self { bytes, is_resp3 }
    }

    pub fn protocol_version(&self) -> i64 {
        2 + i64::from(self.is_resp3)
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

    /// The same error for each of `count` commands.
    pub fn errors(&mut self, error: &RedisError, count: usize) {
        (0..count).for_each(|_| self.error(error));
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

    /// RESP2 has one nil for strings and one for arrays, which `marker` chooses between.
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
