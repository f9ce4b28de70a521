//! A client that shows each reply as a line of text.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::common::Server;

/// Only a test that has failed waits this long.
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Redis<S = TcpStream>(pub BufReader<S>);

pub fn encode<'a>(words: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let bulk = |word: &[u8]| [format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat();
    let words: Vec<Vec<u8>> = words.into_iter().map(bulk).collect();
    [format!("*{}\r\n", words.len()).into_bytes(), words.concat()].concat()
}

pub fn socket(address: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_nodelay(true).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.set_write_timeout(Some(TIMEOUT)).unwrap();
    socket
}

impl Redis {
    pub fn new(server: &Server) -> Self {
        Self(BufReader::new(socket(server.redis)))
    }
}

impl<S: Read + Write> Redis<S> {
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    /// An error keeps its `-`, and an array has its elements between brackets.
    pub fn try_read(&mut self) -> Option<String> {
        let mut line = String::new();
        self.0.read_line(&mut line).ok()?;
        let line = line.strip_suffix("\r\n")?;
        Some(match line.split_at(1) {
            ("$" | "*", "-1") | ("_", _) => "nil".to_owned(),
            ("$" | "=", length) => {
                let mut bytes = vec![0; length.parse::<usize>().unwrap() + 2];
                self.0.read_exact(&mut bytes).ok()?;
                String::from_utf8_lossy(&bytes[..bytes.len() - 2]).into_owned()
            }
            (marker @ ("*" | "%"), count) => {
                let count = count.parse::<usize>().unwrap() * (1 + usize::from(marker == "%"));
                let elements: Option<Vec<_>> = (0..count).map(|_| self.try_read()).collect();
                format!("[{}]", elements?.join(" "))
            }
            ("-", _) => line.to_owned(),
            (_, text) => text.to_owned(),
        })
    }

    #[track_caller]
    pub fn read(&mut self) -> String {
        self.try_read().expect("a reply")
    }

    /// Sends the commands at once. The words of each are separated by spaces.
    #[track_caller]
    pub fn pipeline(&mut self, commands: &[impl AsRef<str>]) -> Vec<String> {
        let encoded =
            (commands.iter()).map(|one| encode(one.as_ref().split(' ').map(str::as_bytes)));
        self.send(encoded.collect::<Vec<_>>().concat());
        commands.iter().map(|_| self.read()).collect()
    }

    #[track_caller]
    pub fn ask(&mut self, command: &str) -> String {
        self.pipeline(&[command]).remove(0)
    }

    /// Runs commands that must not fail.
    #[track_caller]
    pub fn run(&mut self, commands: impl IntoIterator<Item = impl AsRef<str>>) {
        let replies = self.pipeline(&commands.into_iter().collect::<Vec<_>>());
        assert_eq!(replies.iter().find(|reply| reply.starts_with('-')), None);
    }

    #[track_caller]
    pub fn fails(&mut self, command: &str, kind: &str, words: &str) {
        is_error(&self.ask(command), kind, words);
    }
}

#[track_caller]
pub fn is_error(reply: &str, kind: &str, words: &str) {
    let is_expected = reply.starts_with(&format!("-{kind} ")) && reply.contains(words);
    assert!(is_expected, "wanted {kind} {words:?}, got {reply:.300}");
}

pub fn start(flags: &[&str]) -> (Server, Redis) {
    let server = Server::with(flags);
    let redis = Redis::new(&server);
    (server, redis)
}

#[track_caller]
pub fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_happened() {
        assert!(start.elapsed() < TIMEOUT, "it never happened that {what}");
        sleep(Duration::from_millis(10));
    }
}

/// A SQL session on the database that a new folder keeps its cache in.
pub fn cache_sql(server: &Server) -> postgres::Client {
    Redis::new(server).run(["EXISTS none"]);
    postgres::Client::connect(&server.url("cache"), postgres::NoTls).unwrap()
}
