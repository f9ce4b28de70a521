//! Prepared statements over the PostgreSQL protocol, with the messages that `pgbench -M prepared` sends.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Result, anyhow, bail, ensure};
use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::IsNull;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;

use crate::Conversation;

/// What one connection asks, and what it must be told.
pub trait Script {
    /// The name and text of each statement.
    fn statements(&self) -> Vec<(&'static str, String)>;
    fn next(&mut self) -> Call;
    /// Checks a value in the row that the last call returned.
    fn check(&self, column: usize, value: &[u8]) -> Result<()>;
}

/// A statement that must return or change exactly one row.
pub struct Call {
    pub statement: &'static str,
    pub parameters: Vec<String>,
    /// 0 if it returns no row.
    pub columns: usize,
}

pub struct Postgres {
    script: Box<dyn Script>,
    /// The values that the reply still owes. `None` while the session is set up.
    owed: Option<usize>,
}

impl Postgres {
    pub fn start(
        socket: &mut TcpStream,
        database: &str,
        settings: &[String],
        script: Box<dyn Script>,
    ) -> Result<Self> {
        let mut this = Self { script, owed: None };
        let mut output = BytesMut::new();
        frontend::startup_message([("user", "bench"), ("database", database)], &mut output)?;
        this.exchange(socket, &output.split())?;
        for setting in settings {
            frontend::query(&format!("SET {setting}"), &mut output)?;
            this.exchange(socket, &output.split())?;
        }
        for (name, sql) in this.script.statements() {
            frontend::parse(name, &sql, [], &mut output)?;
        }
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
        let call = self.script.next();
        self.owed = Some(call.columns);
        let as_text = |value: String, output: &mut BytesMut| {
            output.extend_from_slice(value.as_bytes());
            Ok(IsNull::No)
        };
        frontend::bind("", call.statement, [], call.parameters, as_text, [], output)
            .map_err(|_| anyhow!("cannot encode the parameters of {}", call.statement))?;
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
                    let (mut ranges, mut count) = (row.ranges(), 0);
                    while let Some(range) = ranges.next()? {
                        let value = &row.buffer()[range.unwrap_or_default()];
                        self.script.check(count, value)?;
                        count += 1;
                    }
                    let owed = self.owed.replace(0);
                    ensure!(Some(count) == owed, "got {count} values, not {owed:?}");
                }
                Some(Message::CommandComplete(done)) if self.owed.is_some() => {
                    let tag = done.tag()?;
                    ensure!(tag.ends_with(" 1"), "got {tag}, and not one row");
                }
                Some(Message::ReadyForQuery(_)) => {
                    ensure!(self.owed.unwrap_or(0) == 0, "a row is missing");
                    return Ok(true);
                }
                Some(_) => {}
                None => return Ok(false),
            }
        }
    }
}
