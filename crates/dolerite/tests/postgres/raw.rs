//! A client that sends exactly the messages it is told to, and writes the replies as one line:
//! `[id:int8] | (1) | SELECT 1 | I` is a description, a row, a command tag and ReadyForQuery.

use std::collections::BTreeMap;
use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use postgres::types::Type;

use crate::common::Server;

/// Long enough that only a reply which never comes runs into it.
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Raw {
    stream: BufReader<TcpStream>,
    unsent: Vec<u8>,
    /// Whether the last Bind asked for binary results, which are shown in hex.
    binary: bool,
    pub cancel_key: Vec<u8>,
    /// The fields of the last error.
    pub error: BTreeMap<char, String>,
    pub copied: Vec<u8>,
}

impl Raw {
    pub fn open(server: &Server) -> Self {
        let stream = TcpStream::connect(server.pg).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self {
            stream: BufReader::new(stream),
            unsent: Vec::new(),
            binary: false,
            cancel_key: Vec::new(),
            error: BTreeMap::new(),
            copied: Vec::new(),
        }
    }

    pub fn connect(server: &Server) -> Self {
        let mut client = Self::open(server);
        let greeting = client.startup(3 << 16, &[("user", "tester")]).replies();
        assert!(greeting.ends_with("| I"), "{greeting}");
        client
    }

    pub fn startup(&mut self, version: u32, settings: &[(&str, &str)]) -> &mut Self {
        let pairs = settings
            .iter()
            .map(|(name, value)| format!("{name}\0{value}\0"));
        self.packet(version, (pairs.collect::<String>() + "\0").as_bytes())
    }

    pub fn packet(&mut self, code: u32, body: &[u8]) -> &mut Self {
        let length = body.len() as u32 + 8;
        self.bytes(&length.to_be_bytes())
            .bytes(&code.to_be_bytes())
            .bytes(body)
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.unsent.extend(bytes);
        self
    }

    pub fn message(&mut self, tag: u8, body: impl AsRef<[u8]>) -> &mut Self {
        let length = body.as_ref().len() as u32 + 4;
        self.bytes(&[tag])
            .bytes(&length.to_be_bytes())
            .bytes(body.as_ref())
    }

    pub fn parse(&mut self, name: &str, sql: &str) -> &mut Self {
        self.parse_typed(name, sql, &[])
    }

    pub fn parse_typed(&mut self, name: &str, sql: &str, oids: &[u32]) -> &mut Self {
        let mut body = format!("{name}\0{sql}\0").into_bytes();
        body.extend((oids.len() as u16).to_be_bytes());
        body.extend(oids.iter().flat_map(|oid| oid.to_be_bytes()));
        self.message(b'P', body)
    }

    pub fn bind(&mut self, portal: &str, statement: &str, values: &[&str]) -> &mut Self {
        let values: Vec<_> = values.iter().map(|value| value.as_bytes()).collect();
        self.bind_as(portal, statement, &values, [false, false])
    }

    /// `binary` is for the parameters and for the results.
    pub fn bind_as(
        &mut self,
        portal: &str,
        statement: &str,
        values: &[&[u8]],
        binary: [bool; 2],
    ) -> &mut Self {
        let mut body = format!("{portal}\0{statement}\0").into_bytes();
        body.extend([0, 1, 0, binary[0].into()]);
        body.extend((values.len() as u16).to_be_bytes());
        for value in values {
            body.extend((value.len() as u32).to_be_bytes());
            body.extend(*value);
        }
        body.extend([0, 1, 0, binary[1].into()]);
        self.binary = binary[1];
        self.message(b'B', body)
    }

    pub fn describe_statement(&mut self, name: &str) -> &mut Self {
        self.message(b'D', format!("S{name}\0"))
    }

    pub fn describe(&mut self, portal: &str) -> &mut Self {
        self.message(b'D', format!("P{portal}\0"))
    }

    pub fn execute(&mut self, portal: &str, limit: u32) -> &mut Self {
        self.message(
            b'E',
            [portal.as_bytes(), &[0], &limit.to_be_bytes()].concat(),
        )
    }

    /// Parse, Bind, Describe and Execute, as libpq sends them.
    pub fn run(&mut self, sql: &str, values: &[&str]) -> &mut Self {
        self.parse("", sql)
            .bind("", "", values)
            .describe("")
            .execute("", 0)
    }

    pub fn sync(&mut self) -> String {
        self.message(b'S', "").replies()
    }

    /// Sends Flush, and returns the next `count` replies.
    pub fn flush(&mut self, count: usize) -> String {
        self.message(b'H', "").send();
        (0..count)
            .map(|_| self.reply())
            .collect::<Vec<_>>()
            .join(" | ")
    }

    pub fn start_query(&mut self, sql: &str) -> &mut Self {
        self.binary = false;
        self.message(b'Q', format!("{sql}\0"))
    }

    pub fn query(&mut self, sql: &str) -> String {
        self.start_query(sql).replies()
    }

    /// Runs statements that are not what is being tested.
    #[track_caller]
    pub fn set_up(&mut self, sql: &str) {
        assert!(
            !self.query(sql).contains("ERROR"),
            "{sql}: {:?}",
            self.error
        );
    }

    /// The rows of a query alone.
    #[track_caller]
    pub fn rows(&mut self, sql: &str) -> String {
        let replies = self.query(sql);
        assert!(!replies.contains("ERROR"), "{sql}: {:?}", self.error);
        replies
            .split(" | ")
            .filter(|reply| reply.starts_with('('))
            .collect()
    }

    pub fn send(&mut self) -> &mut Self {
        self.stream
            .get_mut()
            .write_all(&std::mem::take(&mut self.unsent))
            .unwrap();
        self
    }

    /// Sends a byte at a time.
    pub fn trickle(&mut self) -> &mut Self {
        for byte in std::mem::take(&mut self.unsent) {
            self.bytes(&[byte]).send();
            std::thread::sleep(Duration::from_millis(1));
        }
        self
    }

    pub fn read_byte(&mut self) -> Option<u8> {
        match self.stream.by_ref().bytes().next()? {
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => None,
            byte => Some(byte.unwrap()),
        }
    }

    /// The replies until the server waits for the client, or closes the connection.
    pub fn replies(&mut self) -> String {
        self.send();
        let mut replies = Vec::new();
        loop {
            let reply = self.reply();
            let is_last = ["I", "T", "E", "CopyIn", "closed"].contains(&reply.as_str());
            replies.extend((!reply.is_empty()).then_some(reply));
            if is_last {
                return replies.join(" | ");
            }
        }
    }

    pub fn reply(&mut self) -> String {
        let Some(tag) = self.read_byte() else {
            return "closed".into();
        };
        let mut length = [0; 4];
        self.stream.read_exact(&mut length).unwrap();
        let mut message = vec![0; u32::from_be_bytes(length) as usize - 4];
        self.stream.read_exact(&mut message).unwrap();
        let body = &mut Body(&message);
        match tag {
            b'1' => "Parsed".into(),
            b'2' => "Bound".into(),
            b'3' => "Closed".into(),
            b'n' => "NoData".into(),
            b's' => "Suspended".into(),
            b'I' => "Empty".into(),
            b'G' => "CopyIn".into(),
            b'H' => "CopyOut".into(),
            b'c' => "CopyDone".into(),
            b'R' => format!("Authentication {}", body.number(4)),
            b'Z' => char::from(message[0]).into(),
            b'C' => body.string(),
            b'S' => format!("{}={}", body.string(), body.string()),
            b'v' => format!(
                "Negotiate {:#x} {} {}",
                body.number(4),
                body.number(4),
                body.string()
            ),
            b't' => format!("<{}>", body.list(|body| type_name(body.number(4)))),
            b'T' => format!("[{}]", body.list(Body::column)),
            b'D' => format!("({})", body.list(|body| body.value(self.binary))),
            b'E' | b'N' => {
                let field = || {
                    Some(body.take(1)[0])
                        .filter(|&key| key != 0)
                        .map(|key| (key.into(), body.string()))
                };
                self.error = std::iter::from_fn(field).collect();
                format!("{} {}", self.error[&'S'], self.error[&'C'])
            }
            b'K' => {
                self.cancel_key = message;
                String::new()
            }
            b'd' => {
                self.copied.extend(message);
                String::new()
            }
            _ => panic!("unknown reply {tag}"),
        }
    }
}

fn type_name(oid: u32) -> String {
    Type::from_oid(oid).map_or(oid.to_string(), |known| known.name().to_owned())
}

struct Body<'a>(&'a [u8]);

impl<'a> Body<'a> {
    fn take(&mut self, count: usize) -> &'a [u8] {
        self.0.split_off(..count).unwrap()
    }

    fn number(&mut self, size: usize) -> u32 {
        self.take(size)
            .iter()
            .fold(0, |sum, &byte| sum << 8 | u32::from(byte))
    }

    fn string(&mut self) -> String {
        let length = self.0.iter().position(|&byte| byte == 0).unwrap();
        String::from_utf8(self.take(length + 1)[..length].to_vec()).unwrap()
    }

    fn list(&mut self, mut item: impl FnMut(&mut Self) -> String) -> String {
        let items: Vec<_> = (0..self.number(2)).map(|_| item(self)).collect();
        assert!(self.0.is_empty());
        items.join(",")
    }

    fn column(&mut self) -> String {
        let (name, _, oid, _) = (self.string(), self.take(6), self.number(4), self.take(8));
        format!("{name}:{}", type_name(oid))
    }

    fn value(&mut self, binary: bool) -> String {
        match self.number(4) {
            u32::MAX => "NULL".into(),
            length if binary => self
                .take(length as usize)
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect(),
            length => String::from_utf8(self.take(length as usize).to_vec()).unwrap(),
        }
    }
}
