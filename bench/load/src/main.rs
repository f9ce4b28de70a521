//! A load generator for what pgbench cannot do: speak Hrana or Bedrock's protocol, make up text, or give each
//! connection its own database and server.
//!
//! One thread keeps one request in flight on each connection, and checks every reply; a wrong one ends
//! the run. Its options and output are a subset of pgbench's, so the benchmark reads both alike.
//!
//! It also holds the other end of the scale, a server that does nothing.

mod bedrock;
mod hrana;
mod nothing;
mod postgres;
mod scripts;
mod tally;
mod ycsb;

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytes::BytesMut;
use clap::{Parser, ValueEnum};
use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

use crate::postgres::{Postgres, Script};
use crate::tally::Tally;

/// The rows of table `t` in `workloads/schema.sql`.
const ROWS: u64 = 1_000_000;
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Parser)]
enum Command {
    /// Put a load on a server.
    Run(Arguments),
    /// Answer pgbench's prepared statements without running them.
    ServeNothing { address: SocketAddr },
}

#[derive(clap::Args)]
struct Arguments {
    workload: Workload,
    /// HOST:PORT/DATABASE, or for jobs HOST:PORT/NAME. They are dealt out to the connections.
    #[arg(required = true)]
    targets: Vec<Target>,
    /// A setting for each PostgreSQL session.
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
    /// The rows of each database's `usertable`.
    #[arg(long, default_value = "1000")]
    records: NonZeroU32,
    #[arg(long)]
    clients: usize,
    /// Seconds to run for.
    #[arg(long)]
    time: u64,
    /// Write latencies to LOG_PREFIX.PID.
    #[arg(long)]
    log: bool,
    #[arg(long, default_value = "latency")]
    log_prefix: PathBuf,
    /// The share of requests to log.
    #[arg(long, default_value_t = 1.0)]
    sampling_rate: f64,
}

#[derive(Clone)]
struct Target {
    address: SocketAddr,
    name: String,
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (address, name) = text.split_once('/').context("give HOST:PORT/NAME")?;
        Ok(Self {
            address: address.parse()?,
            name: name.to_owned(),
        })
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    /// `workloads/point.sql` over the PostgreSQL protocol.
    Point,
    /// `workloads/insert.sql` over the PostgreSQL protocol.
    Insert,
    /// The same, with a random UUID for a key.
    UuidInsert,
    /// Half reads of a row and half updates of one field, on zipfian keys.
    YcsbA,
    /// `workloads/point.sql` over Hrana.
    HranaPoint,
    /// Create, take and finish a job, which counts as one transaction.
    JobCycle,
    /// Take a job.
    JobTake,
}

/// One connection's side of a protocol.
trait Conversation {
    fn write_request(&mut self, output: &mut BytesMut) -> Result<()>;
    /// Takes what it can from `input`, and says whether the reply is complete. A wrong reply is an error.
    fn read_reply(&mut self, input: &mut BytesMut) -> Result<bool>;
    /// Whether the transaction needs another request.
    fn is_halfway(&self) -> bool {
        false
    }
}

/// A random id of table `t`, and the `v` that `workloads/schema.sql` gives it.
fn random_row() -> (u64, u64) {
    let id = fastrand::u64(1..=ROWS);
    (id, id * 40503 % 65536)
}

struct Connection {
    socket: TcpStream,
    conversation: Box<dyn Conversation>,
    input: BytesMut,
    sent_at: Instant,
}

impl Connection {
    fn open(arguments: &Arguments, Target { address, name }: &Target) -> Result<Self> {
        let mut socket = std::net::TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(REPLY_TIMEOUT))?;
        let mut postgres = |script: Box<dyn Script>| {
            Postgres::start(&mut socket, name, &arguments.set, script).map(Box::new)
        };
        let conversation: Box<dyn Conversation> = match arguments.workload {
            Workload::Point => postgres(Box::<scripts::Point>::default())?,
            Workload::Insert => postgres(Box::new(scripts::Insert::Number))?,
            Workload::UuidInsert => postgres(Box::new(scripts::Insert::Uuid))?,
            Workload::YcsbA => postgres(Box::new(ycsb::MixA::new(arguments.records)))?,
            Workload::HranaPoint => Box::new(hrana::Point::new(*address, name)),
            Workload::JobCycle => Box::new(bedrock::Jobs::cycle(name)),
            Workload::JobTake => Box::new(bedrock::Jobs::take(name)),
        };
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket: TcpStream::from_std(socket),
            conversation,
            input: BytesMut::new(),
            sent_at: Instant::now(),
        })
    }

    fn send(&mut self, output: &mut BytesMut) -> Result<()> {
        output.clear();
        let is_start = !self.conversation.is_halfway();
        self.conversation.write_request(output)?;
        if is_start {
            self.sent_at = Instant::now();
        }
        // One small request always fits in the socket's buffer.
        Ok(self.socket.write_all(output)?)
    }

    /// Returns whether the reply is complete.
    fn receive(&mut self, buffer: &mut [u8]) -> Result<bool> {
        loop {
            match self.socket.read(buffer) {
                Ok(0) => bail!("the server closed a connection"),
                Ok(length) => self.input.extend_from_slice(&buffer[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error.into()),
            }
            if self.conversation.read_reply(&mut self.input)? {
                return Ok(true);
            }
        }
    }
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Run(arguments) => run(&arguments),
        Command::ServeNothing { address } => nothing::serve(address),
    }
}

fn run(arguments: &Arguments) -> Result<()> {
    let end = Instant::now() + Duration::from_secs(arguments.time);
    let log_prefix = arguments.log.then_some(arguments.log_prefix.as_path());
    let mut tally = Tally::new(log_prefix, arguments.sampling_rate)?;
    let mut poll = Poll::new()?;
    let mut connections = Vec::new();
    for (client, target) in (0..arguments.clients).zip(arguments.targets.iter().cycle()) {
        let mut connection = Connection::open(arguments, target)?;
        let registry = poll.registry();
        registry.register(&mut connection.socket, Token(client), Interest::READABLE)?;
        connections.push(connection);
    }

    let (mut output, mut buffer) = (BytesMut::new(), vec![0; 16 << 10]);
    for connection in &mut connections {
        connection.send(&mut output)?;
    }
    let mut in_flight = connections.len();
    let mut events = Events::with_capacity(connections.len());
    while in_flight > 0 {
        poll.poll(&mut events, Some(REPLY_TIMEOUT))?;
        ensure!(!events.is_empty(), "no reply in {REPLY_TIMEOUT:?}");
        for Token(client) in events.iter().map(|event| event.token()) {
            let connection = &mut connections[client];
            if !connection.receive(&mut buffer)? {
                continue;
            }
            if connection.conversation.is_halfway() {
                connection.send(&mut output)?;
                continue;
            }
            let now = Instant::now();
            tally.count(client, connection.sent_at, now)?;
            if now < end {
                connection.send(&mut output)?;
            } else {
                in_flight -= 1;
            }
        }
    }
    tally.finish()
}
