//! Point reads as a libSQL client sends them: a pipeline of `execute` and `close` on a kept-alive connection.

use std::fmt::Write;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use bytes::BytesMut;
use httparse::{EMPTY_HEADER, Response, Status};
use memchr::memmem::find;

use crate::{Conversation, random_row};

const BEFORE_ID: &str = r#"{"requests":[{"type":"execute","stmt":{"sql":"SELECT v FROM t WHERE id = ?","args":[{"type":"integer","value":""#;
const AFTER_ID: &str = r#""}],"want_rows":true}},{"type":"close"}]}"#;
const LAST_CHUNK: &[u8] = b"\r\n0\r\n\r\n";

pub struct Point {
    head: String,
    /// What the reply must contain.
    awaited: String,
}

impl Point {
    pub fn new(address: SocketAddr, database: &str) -> Self {
        let prefix = match database {
            "app" => String::new(),
            other => format!("/db/{other}"),
        };
        let headers = format!("host: {address}\r\ncontent-type: application/json\r\n");
        Self {
            head: format!("POST {prefix}/v2/pipeline HTTP/1.1\r\n{headers}"),
            awaited: String::new(),
        }
    }
}

impl Conversation for Point {
    fn write_request(&mut self, output: &mut BytesMut) -> Result<()> {
        let (id, value) = random_row();
        self.awaited = format!(r#""value":"{value}""#);
        let body = format!("{BEFORE_ID}{id}{AFTER_ID}");
        let (head, length) = (&self.head, body.len());
        write!(output, "{head}content-length: {length}\r\n\r\n{body}")?;
        Ok(())
    }

    fn read_reply(&mut self, input: &mut BytesMut) -> Result<bool> {
        let mut headers = [EMPTY_HEADER; 16];
        let mut response = Response::new(&mut headers);
        let Status::Complete(head_length) = response.parse(input)? else {
            return Ok(false);
        };
        let body = &input[head_length..];
        let mut headers = response.headers.iter();
        let is_whole = match headers.find(|one| one.name.eq_ignore_ascii_case("content-length")) {
            Some(length) => body.len() >= str::from_utf8(length.value)?.parse()?,
            None => body.ends_with(LAST_CHUNK),
        };
        if is_whole {
            let has = |text: &str| find(body, text.as_bytes()).is_some();
            let is_right = response.code == Some(200) && has(&self.awaited) && !has(r#""error""#);
            let reply = || String::from_utf8_lossy(input);
            ensure!(is_right, "expected {} in {}", self.awaited, reply());
            input.clear();
        }
        Ok(is_whole)
    }
}
