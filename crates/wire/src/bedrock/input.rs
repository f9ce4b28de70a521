//! Cuts a client's bytes into requests.

use memchr::memchr;

use super::reply::Reply;
use super::request::Request;
use crate::connection::InputBuffer;

/// The limit on the line that gives a chunk's size, or a trailer.
const LONGEST_CHUNK_LINE: usize = 1024;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A body without a length is whatever has arrived, so the first read must not be small.
const FIRST_READ_SIZE: usize = 16 << 10;
const IDLE_CAPACITY: usize = 64 << 10;

pub struct Input {
    buffer: InputBuffer,
    /// The head that is arriving does not end before this byte.
    searched: usize,
}

/// What is still to come of a request's body.
pub enum Body {
    Bytes(usize),
    /// Bedrock takes whatever has arrived, and people who type at it rely on that.
    Arrived,
    ChunkSize,
    Chunk(usize),
    Trailers,
}

fn too_large(limit: usize) -> Reply {
    let message = format!("the request is larger than {limit} bytes (--max-message)");
    Reply::error(413, "Request too large", message)
}

impl Body {
    pub fn of(request: &Request, limit: usize) -> Result<Self, Reply> {
        let length = request.number::<u64>("Content-Length");
        let length = length.map_err(|_| Reply::broken("Content-Length is not a count of bytes"))?;
        if request.get("Transfer-Encoding").is_some() {
            return match request.is("Transfer-Encoding", "chunked") {
                true => Ok(Self::ChunkSize),
                false => Err(Reply::broken("the only Transfer-Encoding is chunked")),
            };
        }
        // For any other command, what follows the head is the next request.
        let needs_body =
            || request.verb().eq_ignore_ascii_case("WriteCache") && request.get("value").is_none();
        match length {
            Some(length) if length > limit as u64 => Err(too_large(limit)),
            Some(length) => Ok(Self::Bytes(length as usize)),
            None if needs_body() => Ok(Self::Arrived),
            None => Ok(Self::Bytes(0)),
        }
    }
}

impl Default for Input {
    fn default() -> Self {
        Self {
            buffer: InputBuffer::new(FIRST_READ_SIZE, IDLE_CAPACITY),
            searched: 0,
        }
    }
}

impl Input {
    pub fn buffer(&mut self) -> &mut InputBuffer {
        &mut self.buffer
    }

    /// The next request without its body, once its head is whole.
    pub fn head(&mut self, limit: usize) -> Result<Option<Request>, Reply> {
        while let Some(length) = [&b"\r"[..], b"\n", BYTE_ORDER_MARK]
            .iter()
            .find_map(|blank| self.buffer.starts_with(blank).then_some(blank.len()))
        {
            self.buffer.consume(length);
            self.searched = 0;
        }
        while let Some(at) = memchr(b'\n', &self.buffer[self.searched..]) {
            let line_end = self.searched + at;
            let line = &self.buffer[..line_end];
            let line = line.strip_suffix(b"\r").unwrap_or(line);
            self.searched = line_end + 1;
            if line.ends_with(b"\n") && line_end <= limit {
                let request = Request::parse(line);
                self.buffer.consume(std::mem::take(&mut self.searched));
                return request.map(Some);
            }
        }
        self.searched = self.buffer.len();
        match self.buffer.len() > limit {
            true => Err(too_large(limit)),
            false => Ok(None),
        }
    }

    /// Moves what has arrived of the body to `out`. Returns whether that was all of it.
    pub fn body(
        &mut self,
        rest: &mut Body,
        out: &mut Vec<u8>,
        limit: usize,
    ) -> Result<bool, Reply> {
        loop {
            match rest {
                Body::Arrived => *rest = Body::Bytes(self.buffer.len()),
                Body::Bytes(0) => return Ok(true),
                Body::Bytes(left @ 1..) | Body::Chunk(left @ 1..) => {
                    let count = self.buffer.len().min(*left);
                    if count == 0 {
                        return Ok(false);
                    }
                    out.extend_from_slice(&self.buffer[..count]);
                    self.buffer.consume(count);
                    *left -= count;
                }
                _ => {
                    let Some(line) = self.chunk_line()? else {
                        return Ok(false);
                    };
                    *rest = after_line(rest, line.trim_ascii(), limit - out.len(), limit)?;
                }
            }
        }
    }

    fn chunk_line(&mut self) -> Result<Option<&[u8]>, Reply> {
        let reach = self.buffer.len().min(LONGEST_CHUNK_LINE + 1);
        match memchr(b'\n', &self.buffer[..reach]) {
            Some(end) => {
                let start = self.buffer.consume(end + 1);
                Ok(Some(&self.buffer.since(start)[..end]))
            }
            None if self.buffer.len() > LONGEST_CHUNK_LINE => Err(bad_chunk()),
            None => Ok(None),
        }
    }
}

fn bad_chunk() -> Reply {
    Reply::broken("a chunk is its size in hexadecimal on a line, that many bytes, and a line end")
}

fn after_line(rest: &Body, line: &[u8], room: usize, limit: usize) -> Result<Body, Reply> {
    match (rest, line) {
        (Body::Trailers, []) => Ok(Body::Bytes(0)),
        (Body::Trailers, _) => Ok(Body::Trailers),
        (Body::Chunk(_), []) => Ok(Body::ChunkSize),
        (Body::Chunk(_), _) => Err(bad_chunk()),
        _ => {
            let digits = line.split(|&byte| byte == b';').next().unwrap_or_default();
            let size = u64::from_str_radix(&String::from_utf8_lossy(digits), 16);
            match size.map_err(|_| bad_chunk())? {
                0 => Ok(Body::Trailers),
                size if size > room as u64 => Err(too_large(limit)),
                size => Ok(Body::Chunk(size as usize)),
            }
        }
    }
}
