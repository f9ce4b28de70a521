//! An engine without threads: the log is written only when a test, or a statement that waits, asks for it.

#![allow(dead_code, reason = "each test program uses a part")]

use std::fmt;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use dolerite_engine::{Engine, Limits, Result, Scope, Session, Statement, Value, Values};
use dolerite_store::disk::{Disk, OsDisk};
use dolerite_store::{Export, Options, Shard};
use rusqlite::types::ValueRef;

#[derive(Clone, PartialEq)]
pub enum Cell {
    Null,
    Integer(i64),
    Real(f64),
    Text(String),
    Blob(Vec<u8>),
}

pub type Rows = Vec<Vec<Cell>>;

impl fmt::Debug for Cell {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => write!(formatter, "NULL"),
            Self::Integer(integer) => write!(formatter, "{integer}"),
            Self::Real(real) => write!(formatter, "{real:?}"),
            Self::Text(text) => write!(formatter, "{text:.80}"),
            Self::Blob(blob) => {
                let start = &blob[..blob.len().min(4)];
                write!(formatter, "{} bytes from {start:02x?}", blob.len())
            }
        }
    }
}

impl From<Value<'_>> for Cell {
    fn from(value: Value<'_>) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Integer(integer) => Self::Integer(integer),
            Value::Real(real) => Self::Real(real),
            Value::Text(text) => Self::Text(String::from_utf8_lossy(text).into()),
            Value::Blob(blob) => Self::Blob(blob.into()),
        }
    }
}

impl From<ValueRef<'_>> for Cell {
    fn from(value: ValueRef<'_>) -> Self {
        Self::from(match value {
            ValueRef::Null => Value::Null,
            ValueRef::Integer(integer) => Value::Integer(integer),
            ValueRef::Real(real) => Value::Real(real),
            ValueRef::Text(text) => Value::Text(text),
            ValueRef::Blob(blob) => Value::Blob(blob),
        })
    }
}

#[derive(Debug, PartialEq)]
pub struct Table {
    pub columns: Vec<String>,
    pub rows: Rows,
}

pub struct Server {
    pub shard: Arc<Shard>,
    pub engine: Engine,
}

impl Server {
    pub fn open(disk: Arc<dyn Disk>, data: &Path, options: Options) -> Result<Self> {
        Self::with_limits(disk, data, options, Limits::default())
    }

    pub fn with_limits(
        disk: Arc<dyn Disk>,
        data: &Path,
        options: Options,
        limits: Limits,
    ) -> Result<Self> {
        let shard = Arc::new(Shard::open(disk, data, 0, options)?);
        let engine = Engine::new(shard.clone(), limits, 2)?;
        Ok(Self { shard, engine })
    }

    /// A server on the real disk, with the database `app`.
    pub fn plain(data: &Path) -> Self {
        let server = Self::open(Arc::new(OsDisk), data, Options::default());
        server.unwrap().with_app()
    }

    pub fn with_app(self) -> Self {
        if self.shard.is_new() {
            let receipt = self.shard.create_database("app", None).unwrap();
            wait(&self.shard, receipt.durable()).unwrap();
        }
        self
    }

    pub fn connect(&self, database: &str, loop_index: usize) -> Client {
        Client {
            session: self.engine.session(database, loop_index).unwrap(),
            shard: self.shard.clone(),
        }
    }

    pub fn client(&self) -> Client {
        self.connect("app", 0)
    }
}

/// Runs `future`, writing the log whenever it waits.
pub fn wait<T>(shard: &Shard, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    for _ in 0..100 {
        match future
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            Poll::Ready(output) => return output,
            Poll::Pending => shard.flush(),
        }
    }
    panic!("it waits for something other than the log");
}

pub struct Client {
    pub session: Session,
    shard: Arc<Shard>,
}

impl Client {
    /// Runs one statement, without waiting for its commit to be durable.
    pub fn send_with(&mut self, sql: &str, parameters: &Values) -> Result<Table> {
        let (statement, session) = (Statement::new(sql), &mut self.session);
        let started = session.execute(&statement, parameters, Scope::Autocommit);
        let cursor = wait(&self.shard, started)?;
        let columns = session.columns(&cursor).iter();
        let columns = columns.map(|column| column.name.clone()).collect();
        let mut rows = Rows::new();
        let outcome = loop {
            match session.next_row(&cursor) {
                Ok(Some(row)) => rows.push(row.iter().map(Cell::from).collect()),
                Ok(None) => break Ok(Table { columns, rows }),
                Err(error) => break Err(error),
            }
        };
        session.finish(cursor);
        outcome
    }

    pub fn send(&mut self, sql: &str) -> Result<Rows> {
        Ok(self.send_with(sql, &Values::new())?.rows)
    }

    /// Waits as a server does before it lets the replies so far go.
    pub fn wait_durable(&mut self) -> Result<()> {
        wait(&self.shard, self.session.wait_until_durable())
    }

    /// Runs statements that are separated by semicolons. Returns the last one's rows, as text.
    pub fn try_run(&mut self, script: &str) -> Result<String> {
        let mut rows = Rows::new();
        for sql in dolerite_engine::sql::split(script) {
            let outcome = self.send(sql);
            self.wait_durable()?;
            rows = outcome?;
        }
        Ok(show(&rows))
    }

    #[track_caller]
    pub fn run(&mut self, script: &str) -> String {
        match self.try_run(script) {
            Ok(text) => text,
            Err(error) => panic!("{script}: {error}"),
        }
    }
}

/// Columns are separated by `|`, and rows by spaces.
pub fn show(rows: &Rows) -> String {
    let line = |row: &Vec<Cell>| {
        let cells: Vec<_> = row.iter().map(|cell| format!("{cell:?}")).collect();
        cells.join("|")
    };
    rows.iter().map(line).collect::<Vec<_>>().join(" ")
}

/// A connection of stock SQLite, on its own VFS.
pub struct Stock(pub rusqlite::Connection);

impl Stock {
    pub fn open(path: &Path) -> Self {
        Engine::initialize().unwrap();
        let connection = rusqlite::Connection::open(path).unwrap();
        let settings = "PRAGMA synchronous = off; PRAGMA foreign_keys = on";
        connection.execute_batch(settings).unwrap();
        Self(connection)
    }

    pub fn of_export(export: &Export, path: &Path) -> Self {
        let mut bytes = vec![0; export.file.size().unwrap() as usize];
        export.file.read_at(&mut bytes, 0).unwrap();
        std::fs::write(path, bytes).unwrap();
        Self::open(path)
    }

    pub fn query_with(&self, sql: &str, blob: Option<&[u8]>) -> rusqlite::Result<Table> {
        let mut statement = self.0.prepare(sql)?;
        let mut rows = Rows::new();
        let mut results = statement.query(rusqlite::params_from_iter(blob))?;
        while let Some(row) = results.next()? {
            let columns = 0..row.as_ref().column_count();
            rows.push(columns.map(|at| row.get_ref_unwrap(at).into()).collect());
        }
        drop(results);
        let columns = statement.column_names();
        let columns = columns.map(str::to_owned).collect();
        Ok(Table { columns, rows })
    }

    #[track_caller]
    pub fn query(&self, sql: &str) -> Rows {
        self.query_with(sql, None).unwrap().rows
    }
}
