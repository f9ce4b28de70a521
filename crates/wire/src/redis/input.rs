//! Cuts a client's bytes into commands: arrays of bulk strings, or lines as typed at a terminal.
//!
//! No memory is set aside for what a length announces. The buffer grows as bytes arrive, and what has been
//! read of an unfinished command is not read again.

use std::ops::Range;

use super::arguments::Arguments;
use super::error::{RedisError, Result, error, quote};

const LONGEST_LINE: usize = 64 << 10;
/// `$`, a sign, 19 digits and the end of the line.
const LONGEST_HEADER: usize = 23;
const MOST_ARGUMENTS: usize = 1 << 20;
/// The most that a client may send at once before it has logged in.
const LONGEST_LOGIN: usize = 16 << 10;
const SMALLEST_READ: usize = 1 << 10;
const LARGEST_READ: usize = 64 << 10;

pub struct Input {
    bytes: Vec<u8>,
    /// Where the command in progress starts.
    start: usize,
    /// How far it has been read, from its start.
    position: usize,
    /// The arguments that it still lacks.
    missing: usize,
    /// Those that it has, as ranges from its start, or of `typed`.
    ranges: Vec<Range<usize>>,
    /// The words of a typed line, without their quotes.
    typed: Vec<u8>,
    is_first: bool,
    max_message: usize,
    read_size: usize,
    was_filled: bool,
}

fn broken(reason: impl std::fmt::Display) -> RedisError {
    error(format_args!("Protocol error: {reason}"))
}

impl Input {
    pub fn new(max_message: usize) -> Self {
        Self {
            bytes: Vec::new(),
            start: 0,
            position: 0,
            missing: 0,
            ranges: Vec::new(),
            typed: Vec::new(),
            is_first: true,
            max_message,
            read_size: SMALLEST_READ,
            was_filled: false,
        }
    }

    pub fn unread(&self) -> usize {
        self.bytes.len() - self.start
    }

    /// The memory that is in use.
    pub fn size(&self) -> usize {
        self.unread() + size_of_val(&self.ranges[..])
    }

    /// The buffer, with room to read into.
    pub fn room(&mut self) -> &mut Vec<u8> {
        if self.start >= self.unread() {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
        if self.bytes.is_empty() {
            self.bytes.shrink_to(2 * self.read_size);
            self.ranges.clear();
            self.ranges.shrink_to(SMALLEST_READ);
        }
        self.bytes.reserve(self.read_size);
        &mut self.bytes
    }

    pub fn received(&mut self, count: usize) {
        self.was_filled = count >= self.read_size;
        self.read_size = (2 * count).clamp(self.read_size, LARGEST_READ);
    }

    /// Whether the next read may be ready at once, and so would not let other clients run.
    pub fn was_filled(&self) -> bool {
        self.was_filled
    }

    /// The next whole command. After an error the connection must be closed.
    #[inline]
    pub fn next(&mut self, is_logged_in: bool) -> Result<Option<Arguments<'_>>> {
        while self.missing == 0 {
            self.start += std::mem::take(&mut self.position);
            self.ranges.clear();
            match self.bytes.get(self.start).copied() {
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
        let command = &self.bytes[self.start..];
        while self.missing > 0 {
            let Some((length, start)) = header(command, self.position, b'$')? else {
                return Ok(None);
            };
            let length = usize::try_from(length).map_err(|_| broken("invalid bulk length"))?;
            let end = start.saturating_add(length);
            if end > limit {
                return Err(too_long(is_logged_in, limit));
            }
            match command.get(end..end + 2) {
                None => return Ok(None),
                Some(b"\r\n") => self.ranges.push(start..end),
                Some(_) => return Err(broken("a bulk string is longer than its length says")),
            }
            (self.position, self.missing) = (end + 2, self.missing - 1);
        }
        self.is_first = false;
        let start = self.start;
        self.start += std::mem::take(&mut self.position);
        Ok(Some(Arguments::new(&self.bytes[start..], &self.ranges)))
    }

    /// Returns whether all of the array's header was there.
    fn read_count(&mut self) -> Result<bool> {
        let Some((count, end)) = header(&self.bytes[self.start..], 0, b'*')? else {
            return Ok(false);
        };
        if count > MOST_ARGUMENTS as i64 {
            return Err(broken("invalid multibulk length"));
        }
        (self.missing, self.position) = (count.max(0) as usize, end);
        Ok(true)
    }

    /// Returns whether all of the line was there.
    #[cold]
    fn read_line(&mut self) -> Result<bool> {
        let rest = &self.bytes[self.start..];
        let Some(end) = memchr::memchr(b'\n', &rest[..rest.len().min(LONGEST_LINE)]) else {
            return match rest.len() < LONGEST_LINE {
                true => Ok(false),
                false => Err(broken("too big inline request")),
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
                .ok_or_else(|| broken("unbalanced quotes in request"))?;
            self.ranges.push(start..self.typed.len());
        }
        let words = Arguments::new(&self.typed, &self.ranges);
        if is_http(words, self.is_first) {
            return Err(broken("this port speaks Redis's protocol, not HTTP"));
        }
        self.is_first &= self.ranges.is_empty();
        self.start += end + 1;
        Ok(true)
    }
}

#[cold]
fn too_long(is_logged_in: bool, limit: usize) -> RedisError {
    match is_logged_in {
        true => broken(format_args!(
            "invalid bulk length: a command may have {limit} bytes (--max-message)"
        )),
        false => broken("unauthenticated bulk length"),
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
        return Err(broken(format_args!(
            "expected '$', got '{}'",
            quote(&[first])
        )));
    }
    let invalid = || match marker {
        b'*' => broken("invalid multibulk length"),
        _ => broken("invalid bulk length"),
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
