//! Cuts a client's bytes into commands: arrays of bulk strings, or lines as typed at a terminal.
//!
//! What has been parsed of an unfinished command is not parsed again when more of it arrives.

use std::ops::Range;

use super::arguments::Arguments;
use super::error::{RedisError, Result, error, quote};
use crate::connection::InputBuffer;

const LONGEST_LINE: usize = 64 << 10;
/// The longest header has `$`, a sign, 19 digits and the end of the line.
const LONGEST_HEADER: usize = 23;
const MOST_ARGUMENTS: usize = 1 << 20;
/// The most that a client may send at once before it has logged in.
const LONGEST_LOGIN: usize = 16 << 10;
const FIRST_READ_SIZE: usize = 1 << 10;
/// Values are often tens of kilobytes, and each should arrive in one read.
const IDLE_CAPACITY: usize = 128 << 10;
const IDLE_ARGUMENTS: usize = 1 << 10;

pub struct Input {
    /// The buffer starts with the command in progress.
    buffer: InputBuffer,
    /// How many bytes of that command have been parsed.
    position: usize,
    /// How many arguments the command still lacks.
    missing: usize,
    /// The arguments parsed so far, as ranges within the command, or within `typed` for a typed line.
    ranges: Vec<Range<usize>>,
    /// The words of a typed line, without their quotes.
    typed: Vec<u8>,
    is_first: bool,
    max_message: usize,
}

fn protocol_error(reason: impl std::fmt::Display) -> RedisError {
    error(format_args!("Protocol error: {reason}"))
}

impl Input {
    pub fn new(max_message: usize) -> Self {
        Self {
            buffer: InputBuffer::new(FIRST_READ_SIZE, IDLE_CAPACITY),
            position: 0,
            missing: 0,
            ranges: Vec::new(),
            typed: Vec::new(),
            is_first: true,
            max_message,
        }
    }

    /// The memory that locates the arguments of the command in progress.
    pub fn index_size(&self) -> usize {
        size_of_val(&self.ranges[..])
    }

    /// The buffer to receive into.
    pub fn buffer(&mut self) -> &mut InputBuffer {
        if self.buffer.is_empty() {
            self.ranges.clear();
            self.ranges.shrink_to(IDLE_ARGUMENTS);
        }
        &mut self.buffer
    }

    /// The next whole command. After an error the connection must be closed.
    #[inline]
    pub fn next(&mut self, is_logged_in: bool) -> Result<Option<Arguments<'_>>> {
        while self.missing == 0 {
            self.buffer.consume(std::mem::take(&mut self.position));
            self.ranges.clear();
            match self.buffer.first().copied() {
                None => return Ok(None),
                Some(b'*') if self.read_count()? => {}
                Some(b'*') => return Ok(None),
                Some(_) if !self.read_line()? => return Ok(None),
                Some(_) if self.ranges.is_empty() => {}
                Some(_) => return Ok(Some(Arguments::new(&self.typed, &self.ranges))),
            }
        }
        let limit = if is_logged_in {
            self.max_message
        } else {
            LONGEST_LOGIN
        };
        let command = &self.buffer[..];
        while self.missing > 0 {
            let Some((length, start)) = header(command, self.position, b'$')? else {
                return Ok(None);
            };
            let length =
                usize::try_from(length).map_err(|_| protocol_error("invalid bulk length"))?;
            let end = start.saturating_add(length);
            if end > limit {
                return Err(too_long(is_logged_in, limit));
            }
            match command.get(end..end + 2) {
                None => return Ok(None),
                Some(b"\r\n") => self.ranges.push(start..end),
                Some(_) => {
                    return Err(protocol_error(
                        "a bulk string is longer than its length says",
                    ));
                }
            }
            self.position = end + 2;
            self.missing -= 1;
        }
        self.is_first = false;
        let start = self.buffer.consume(std::mem::take(&mut self.position));
        Ok(Some(Arguments::new(self.buffer.since(start), &self.ranges)))
    }

    /// Returns whether all of the array's header was there.
    fn read_count(&mut self) -> Result<bool> {
        let Some((count, end)) = header(&self.buffer[..], 0, b'*')? else {
            return Ok(false);
        };
        if count > MOST_ARGUMENTS as i64 {
            return Err(protocol_error("invalid multibulk length"));
        }
        self.missing = count.max(0) as usize;
        self.position = end;
        Ok(true)
    }

    /// Returns whether all of the line was there.
    #[cold]
    fn read_line(&mut self) -> Result<bool> {
        let rest = &self.buffer[..];
        let Some(end) = memchr::memchr(b'\n', &rest[..rest.len().min(LONGEST_LINE)]) else {
            return match rest.len() < LONGEST_LINE {
                true => Ok(false),
                false => Err(protocol_error("too big inline request")),
            };
        };
        self.typed.clear();
        let mut line = &rest[..end];
        if self.is_first {
            line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        }
        while let word @ [_, ..] = line.trim_ascii_start() {
            let start = self.typed.len();
            line = unquote(word, &mut self.typed)
                .ok_or_else(|| protocol_error("unbalanced quotes in request"))?;
            self.ranges.push(start..self.typed.len());
        }
        let words = Arguments::new(&self.typed, &self.ranges);
        if is_http(words, self.is_first) {
            return Err(protocol_error(
                "this port speaks Redis's protocol, not HTTP",
            ));
        }
        self.is_first &= self.ranges.is_empty();
        self.buffer.consume(end + 1);
        Ok(true)
    }
}

#[cold]
fn too_long(is_logged_in: bool, limit: usize) -> RedisError {
    match is_logged_in {
        true => protocol_error(format_args!(
            "invalid bulk length: a command may have {limit} bytes (--max-message)"
        )),
        false => protocol_error("unauthenticated bulk length"),
    }
}

/// A web page can make a browser send a request with any method, and with lines of the page's choosing.
fn is_http(mut words: Arguments<'_>, is_first_line: bool) -> bool {
    let is_request_line = is_first_line && words.len() == 3;
    words
        .next()
        .is_some_and(|first| first.eq_ignore_ascii_case(b"Host:"))
        || is_request_line && words.last().is_some_and(|last| last.starts_with(b"HTTP/"))
}

/// Reads `marker` and a number at `position`. Gives the number, and where the next line starts.
#[inline]
fn header(bytes: &[u8], position: usize, marker: u8) -> Result<Option<(i64, usize)>> {
    let Some((&first, rest)) = bytes[position..].split_first() else {
        return Ok(None);
    };
    if first != marker {
        return Err(protocol_error(format_args!(
            "expected '$', got '{}'",
            quote(&[first])
        )));
    }
    let invalid = || match marker {
        b'*' => protocol_error("invalid multibulk length"),
        _ => protocol_error("invalid bulk length"),
    };
    let is_negative = rest.first() == Some(&b'-');
    let (mut number, mut length) = (0_i64, usize::from(is_negative));
    loop {
        match rest[length..] {
            [] | [b'\r'] => return Ok(None),
            [digit @ b'0'..=b'9', ..] if length < LONGEST_HEADER => {
                number = number
                    .saturating_mul(10)
                    .saturating_add((digit - b'0').into());
                length += 1;
            }
            [b'\r', b'\n', ..] if length > usize::from(is_negative) => {
                return Ok(Some((
                    if is_negative { -number } else { number },
                    position + length + 3,
                )));
            }
            _ => return Err(invalid()),
        }
    }
}

/// Adds the first word of `line` to `word`, and returns the rest. The quoting is `redis-cli`'s.
fn unquote<'a>(mut line: &'a [u8], word: &mut Vec<u8>) -> Option<&'a [u8]> {
    let mut quote = None;
    loop {
        let mut hex = [0];
        let (byte, rest) = match (quote, line) {
            (None, []) => return Some(line),
            (None, [space, ..]) if space.is_ascii_whitespace() => return Some(line),
            (None, [mark @ (b'"' | b'\''), rest @ ..]) => {
                (quote, line) = (Some(*mark), rest);
                continue;
            }
            (Some(b'"'), [b'\\', b'x', high, low, rest @ ..])
                if hex::decode_to_slice([*high, *low], &mut hex).is_ok() =>
            {
                (hex[0], rest)
            }
            (Some(b'"'), [b'\\', letter, rest @ ..]) => (escaped(*letter), rest),
            (Some(b'\''), [b'\\', b'\'', rest @ ..]) => (b'\'', rest),
            (Some(mark), [byte, rest @ ..]) if *byte == mark => {
                return rest
                    .first()
                    .is_none_or(u8::is_ascii_whitespace)
                    .then_some(rest);
            }
            (_, [byte, rest @ ..]) => (*byte, rest),
            (Some(_), []) => return None,
        };
        word.push(byte);
        line = rest;
    }
}

fn escaped(letter: u8) -> u8 {
    match letter {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 8,
        b'a' => 7,
        other => other,
    }
}
