//! A prepared statement over the PostgreSQL protocol, with the messages that `pgbench -M prepared` sends.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Result, anyhow, bail, ensure};
use bytes::BytesMut;
use postgres_protocol::IsNull;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;

use crate::{Conversation, random_row};

const STATEMENT: &str = "s";

pub struct Postgres {
    /// Gives the next parameter, and the one value that the statement must return for it, if any.
    next: fn() -> (u64, Option<u64>),
    awaited: Option<u64>,
}

impl Postgres {
    pub fn point(socket: &mut TcpStream, database: &str) -> Result<Self> {
        Self::start(socket, database, "SELECT v FROM t WHERE id = $1", || {
            let (id, value) = random_row();
            (id, Some(value))
        })
    }

    pub fn insert(socket: &mut TcpStream, database: &str) -> Result<Self> {
        let sql = "INSERT INTO users VALUES ($1, '2026-01-01T00.00.00.000000Z', 'Hello')";
        Self::start(socket, database, sql, || {
            (fastrand::u64(10u64.pow(18)..=9 * 10u64.pow(18)), None)
        })
    }

    fn start(
        socket: &mut TcpStream,
        database: &str,
        sql: &str,
        next: fn() -> (u64, Option<u64>),
    ) -> Result<Self> {
        let awaited = None;
        let mut this = Self { next, awaited };
        let mut output = BytesMut::new();
        frontend::startup_message([("user", "bench"), ("database", database)], &mut output)?;
        this.exchange(socket, &output.split())?;
        frontend::parse(STATEMENT, sql, [], &mut output)?;
        frontend::sync(&mut output);
        this.exchange(socket, &output)?;
        Ok(this)
    }

    fn exchange(&mut self, socket: &mut TcpStream, request: &[u8]) -> Result<()> {
        socket.write_all(request)?;
        let (mut input, mut buffer) = (BytesMut::new(), [0; 1024]);
        while !self.read_reply(&mut input)? {
            let length = socket.read(&mut buffer)?;
            ensure!(length > 0, "the server closed a connection");
            input.extend_from_slice(&buffer[..length]);
        }
        Ok(())
    }
}

impl Conversation for Postgres {
    fn write_request(&mut self, output: &mut BytesMut) -> Result<()> {
        let parameter;
        (parameter, self.awaited) = (self.next)();
        let as_text = |value: u64, output: &mut BytesMut| {
            output.extend_from_slice(value.to_string().as_bytes());
            Ok(IsNull::No)
        };
        frontend::bind("", STATEMENT, [], [parameter], as_text, [], output)
            .map_err(|_| anyhow!("cannot encode {parameter}"))?;
        frontend::describe(b'P', "", output)?;
        frontend::execute("", 0, output)?;
        frontend::sync(output);
        Ok(())
    }

    fn read_reply(&mut self, input: &mut BytesMut) -> Result<bool> {
        loop {
            if let [b'E', _, _, _, _, fields @ ..] = &input[..] {
                bail!("{}", String::from_utf8_lossy(fields).replace('\0', " "));
            }
            match Message::parse(input)? {
                Some(Message::DataRow(row)) => {
                    // The row's one value follows its four bytes of length.
                    let value: u64 = str::from_utf8(&row.buffer()[4..])?.parse()?;
                    let awaited = self.awaited.take();
                    ensure!(Some(value) == awaited, "got {value}, not {awaited:?}");
                }
                Some(Message::ReadyForQuery(_)) => {
                    ensure!(self.awaited.is_none(), "a row is missing");
                    return Ok(true);
                }
                Some(_) => {}
                None => return Ok(false),
            }
        }
    }
}
