//! A PostgreSQL client that can send without waiting, stop reading, and vanish.

use std::io::{BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use crate::common::Server;
use crate::support::{TIMEOUT, eventually};

const PROTOCOL_VERSION: u32 = 3 << 16;
const CANCEL_REQUEST: u32 = 1234 << 16 | 5678;

pub struct Raw {
    stream: BufReader<TcpStream>,
    address: SocketAddr,
    cancel_key: Vec<u8>,
}

/// What came before a ReadyForQuery, or before the connection closed.
#[derive(Debug, Default)]
pub struct Reply {
    pub row_count: u64,
    /// The SQLSTATE and the message.
    pub error: Option<(String, String)>,
}

impl Reply {
    #[track_caller]
    pub fn succeeds(&self) -> u64 {
        assert_eq!(self.error, None);
        self.row_count
    }

    #[track_caller]
    pub fn fails(&self, sqlstate: &str, words: &str) {
        let is_expected =
            |(code, text): &(String, String)| code == sqlstate && text.contains(words);
        let has_failed = self.error.as_ref().is_some_and(is_expected);
        assert!(has_failed, "wanted {sqlstate} {words:?}, got {self:?}");
    }
}

fn with_length(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

impl Raw {
    pub fn connect(server: &Server) -> Self {
        let stream = TcpStream::connect(server.pg).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut raw = Self {
            stream: BufReader::new(stream),
            address: server.pg,
            cancel_key: Vec::new(),
        };
        let parameters = b"user\0tester\0database\0app\0\0";
        raw.write(&with_length(
            &[&PROTOCOL_VERSION.to_be_bytes()[..], parameters].concat(),
        ));
        raw.reply().succeeds();
        raw
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.stream.get_mut().write_all(bytes).unwrap();
    }

    pub fn message(&mut self, tag: u8, body: &[u8]) {
        self.write(&[&[tag], &with_length(body)[..]].concat());
    }

    pub fn send(&mut self, sql: &str) {
        self.message(b'Q', format!("{sql}\0").as_bytes());
    }

    pub fn query(&mut self, sql: &str) -> Reply {
        self.send(sql);
        self.reply()
    }

    /// `None` once the server has closed the connection.
    pub fn next_message(&mut self) -> Option<(u8, Vec<u8>)> {
        let mut header = [0; 5];
        match self.stream.read_exact(&mut header).map_err(|e| e.kind()) {
            Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => return None,
            read => read.expect("the server does not answer"),
        }
        let [tag, length @ ..] = header;
        let mut body = vec![0; u32::from_be_bytes(length) as usize - 4];
        self.stream.read_exact(&mut body).unwrap();
        Some((tag, body))
    }

    pub fn reply(&mut self) -> Reply {
        let mut reply = Reply::default();
        loop {
            match self.next_message() {
                Some((b'Z', _)) => return reply,
                Some((b'D', _)) => reply.row_count += 1,
                Some((b'K', key)) => self.cancel_key = key,
                Some((b'E', body)) => {
                    let body = String::from_utf8(body).unwrap();
                    let field = |tag| body.split('\0').find_map(|field| field.strip_prefix(tag));
                    reply.error = Some((field('C').unwrap().into(), field('M').unwrap().into()));
                }
                Some(_) => {}
                None => {
                    assert!(reply.error.is_some(), "the server closed without a word");
                    return reply;
                }
            }
        }
    }

    pub fn is_answered(&self) -> bool {
        let stream = self.stream.get_ref();
        stream
            .set_read_timeout(Some(Duration::from_millis(20)))
            .unwrap();
        let has_input = !self.stream.buffer().is_empty() || stream.peek(&mut [0]).is_ok();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        has_input
    }

    /// Returns once the server has acted on the request.
    pub fn request_cancel(&self) {
        let request = [&CANCEL_REQUEST.to_be_bytes()[..], &self.cancel_key].concat();
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.write_all(&with_length(&request)).unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
    }

    /// A request that overtakes its statement does nothing, so this asks until there is an answer.
    pub fn cancel(&mut self) -> Reply {
        eventually("the statement is cancelled", || {
            self.request_cancel();
            self.is_answered()
        });
        self.reply()
    }
}
