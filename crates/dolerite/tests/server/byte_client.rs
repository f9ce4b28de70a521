//! A client of any of the protocols that sends bytes as they are given, and does not mind being hung up on.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::common::Server;
use crate::support::TIMEOUT;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Postgres,
    Http,
    Redis,
    Bedrock,
}

impl Protocol {
    pub const ALL: [Self; 4] = [Self::Postgres, Self::Http, Self::Redis, Self::Bedrock];

    pub fn address(self, server: &Server) -> SocketAddr {
        [server.pg, server.http, server.redis, server.bedrock][self as usize]
    }

    /// What a client says before its first request.
    pub fn greeting(self) -> &'static [u8] {
        match self {
            Self::Postgres => b"\0\0\0\x1d\0\x03\0\0user\0a\0database\0app\0\0",
            _ => b"",
        }
    }

    /// A request that runs `sql`, or for Redis echoes it.
    pub fn request(self, sql: &str) -> Vec<u8> {
        let length = sql.len();
        match self {
            Self::Postgres => {
                let length = (length as u32 + 5).to_be_bytes();
                [b"Q", &length[..], sql.as_bytes(), b"\0"].concat()
            }
            Self::Http => {
                let body =
                    format!(r#"{{"requests":[{{"type":"execute","stmt":{{"sql":"{sql}"}}}}]}}"#);
                let head = "POST /v2/pipeline HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json";
                format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).into()
            }
            Self::Redis => format!("*2\r\n$4\r\nECHO\r\n${length}\r\n{sql}\r\n").into(),
            Self::Bedrock => format!("Query\nformat: json\nquery: {sql};\n\n").into(),
        }
    }
}

pub struct ByteClient(TcpStream);

impl ByteClient {
    pub fn open(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        Self(stream)
    }

    /// A client that may send requests, to a server without users.
    pub fn admitted(server: &Server, protocol: Protocol) -> Self {
        let mut peer = Self::open(protocol.address(server));
        if protocol == Protocol::Postgres {
            assert!(peer.send(protocol.greeting()).receives("Z\0\0\0\x05I"));
        }
        peer
    }

    /// Returns whether the server took it all.
    pub fn offer(&mut self, bytes: &[u8]) -> bool {
        let sent = self.0.write_all(bytes).map_err(|error| error.kind());
        assert_ne!(sent, Err(ErrorKind::WouldBlock), "the server is stuck");
        sent.is_ok()
    }

    pub fn send(&mut self, bytes: &[u8]) -> &mut Self {
        self.offer(bytes);
        self
    }

    /// The next bytes, which are none if the server has closed the connection.
    pub fn receive(&mut self) -> String {
        let mut bytes = [0; 4096];
        let count = self.0.read(&mut bytes).map_err(|error| error.kind());
        assert_ne!(count, Err(ErrorKind::WouldBlock), "the server is silent");
        String::from_utf8_lossy(&bytes[..count.unwrap_or(0)]).into_owned()
    }

    /// Reads until `words` have come, or the end.
    pub fn receives(&mut self, words: &str) -> bool {
        let mut received = String::new();
        while !received.contains(words) {
            match self.receive() {
                more if more.is_empty() => return false,
                more => received.push_str(&more),
            }
        }
        true
    }
}
