//! One numbered database within one transaction: the steps that commands are made of.
//!
//! A command makes all its checks before its first change, so one that is refused has changed nothing.

use std::borrow::Cow;

use bytes::Bytes;
use dolerite_engine::{Error, Row, Session, Statement, Value};

use super::statements::Statements;
use super::{Cache, Lifetime, Refusal, Reply, is_live};
use crate::sql;

/// What each element of a reply takes in memory, besides its bytes.
const ELEMENT_SIZE: usize = size_of::<Reply>();

pub(super) enum Failure {
    Refused(Refusal),
    /// An error from the engine ends the whole transaction.
    Engine(Error),
}

pub(super) type Result<T> = std::result::Result<T, Failure>;

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

/// What the commands of a batch have added up to so far.
pub(super) struct BatchCounters {
    /// The time in milliseconds since 1970. It is read once, so that no key expires in the middle of a transaction.
    pub now: i64,
    pub bytes_written: u64,
    pub bytes_replied: usize,
}

pub(super) struct Keyspace<'a> {
    pub cache: &'a Cache,
    pub session: &'a mut Session,
    pub counters: &'a mut BatchCounters,
    pub database: u8,
    pub sql: &'static Statements,
}

/// A key's row. A hash has an empty value.
#[derive(Default)]
pub(super) struct Entry {
    pub expires_at: Option<i64>,
    pub is_hash: bool,
    pub value: Bytes,
}

/// Valid UTF-8 is stored as text, so that SQL can compare it and search it.
pub(super) fn stored(bytes: &[u8]) -> Value<'_> {
    match !bytes.contains(&0) && str::from_utf8(bytes).is_ok() {
        true => Value::Text(bytes),
        false => Value::Blob(bytes),
    }
}

/// A stored name or value as bytes. Plain SQL may have stored a number.
pub(super) fn loaded(value: Value<'_>) -> Cow<'_, [u8]> {
    match value {
        Value::Integer(integer) => integer.to_string().into_bytes().into(),
        Value::Real(real) => format!("{real:?}").into_bytes().into(),
        other => sql::bytes(other).into(),
    }
}

pub(super) fn copied(value: Value<'_>) -> Bytes {
    loaded(value).into_owned().into()
}

pub(super) fn time(value: Value<'_>) -> Option<i64> {
    match value {
        Value::Real(real) => Some(real as i64),
        other => sql::integer(other),
    }
}

pub(super) fn number(value: Value<'_>) -> i64 {
    sql::integer(value).unwrap_or_default()
}

fn nullable(time: Option<i64>) -> Value<'static> {
    time.map_or(Value::Null, Value::Integer)
}

impl Entry {
    pub fn read(row: Row<'_>) -> Self {
        Self {
            expires_at: time(row.get(0)),
            is_hash: number(row.get(1)) != 0,
            value: row.iter().nth(2).map(copied).unwrap_or_default(),
        }
    }
}

impl BatchCounters {
    /// Counts one more element of a reply. Returns whether the reply is still within `limit`.
    pub fn add_element(&mut self, length: usize, limit: usize) -> bool {
        self.bytes_replied += length + ELEMENT_SIZE;
        self.bytes_replied <= limit + ELEMENT_SIZE
    }
}

impl Keyspace<'_> {
    /// Returns how many rows it changed.
    pub async fn run(&mut self, statement: &Statement, parameters: &[Value<'_>]) -> Result<u64> {
        Ok(sql::run(self.session, statement, parameters).await?.changes)
    }

    pub async fn first<T>(
        &mut self,
        statement: &Statement,
        parameters: &[Value<'_>],
        read: impl FnOnce(Row<'_>) -> T,
    ) -> Result<Option<T>> {
        Ok(sql::first_row(self.session, statement, parameters, read).await?)
    }

    /// The key's row without its value, unless it is missing or has expired.
    pub async fn head(&mut self, key: &[u8]) -> Result<Option<Entry>> {
        self.look_up(&self.sql.head, key).await
    }

    pub async fn entry(&mut self, key: &[u8]) -> Result<Option<Entry>> {
        self.look_up(&self.sql.entry, key).await
    }

    async fn look_up(&mut self, query: &Statement, key: &[u8]) -> Result<Option<Entry>> {
        let found = self.first(query, &[stored(key)], Entry::read).await?;
        let now = self.counters.now;
        let live = found.filter(|entry| is_live(entry.expires_at, || now));
        Ok(live.inspect(|_| self.cache.recency.touch(self.hash(key))))
    }

    pub async fn string(&mut self, key: &[u8]) -> Result<Option<Entry>> {
        match self.entry(key).await? {
            Some(entry) if entry.is_hash => Err(Refusal::WrongKind.into()),
            found => Ok(found),
        }
    }

    pub fn hash(&self, key: &[u8]) -> u64 {
        self.cache.hash(self.database, key)
    }

    /// Makes `value` part of a reply, if there is room for it.
    pub fn reply(&mut self, value: Option<Bytes>) -> Result<Reply> {
        let length = value.as_ref().map_or(0, Bytes::len);
        match (self.counters).add_element(length, self.cache.options.max_message) {
            true => Ok(value.into()),
            false => Err(Refusal::LargerThanMessage.into()),
        }
    }

    pub fn check_size(&self, name: &[u8], length: usize) -> Result<()> {
        Ok(self.cache.check_size(name, length)?)
    }

    pub fn expiry_after(&self, lifetime: Lifetime, unchanged: Option<i64>) -> Option<i64> {
        match lifetime {
            Lifetime::Endless => None,
            Lifetime::Unchanged => unchanged,
            Lifetime::For(span) => Some(self.counters.now.saturating_add(span)),
            Lifetime::Until(end) => Some(end),
        }
    }

    pub fn record_write(&mut self, key: &[u8], bytes: usize) {
        let hash = self.hash(key);
        self.counters.bytes_written += bytes as u64;
        self.cache.recency.touch(hash);
        self.cache.writes.record(hash);
    }

    pub async fn put(&mut self, key: &[u8], value: &[u8], expires_at: Option<i64>) -> Result<()> {
        self.record_write(key, key.len() + value.len());
        let row = [
            stored(key),
            nullable(expires_at),
            stored(value),
            Value::Integer(0),
        ];
        if self.run(&self.sql.update, &row[..3]).await? == 0 {
            self.run(&self.sql.replace, &row).await?;
        }
        Ok(())
    }

    pub async fn put_empty_hash(&mut self, key: &[u8]) -> Result<()> {
        self.record_write(key, key.len());
        let row = [
            stored(key),
            Value::Null,
            Value::Text(b""),
            Value::Integer(1),
        ];
        self.run(&self.sql.replace, &row).await.map(drop)
    }

    /// An expiry time that has passed deletes the key.
    pub async fn set_expiry(&mut self, key: &[u8], expires_at: Option<i64>) -> Result<()> {
        if expires_at.is_some_and(|end| end <= self.counters.now) {
            return self.delete(key).await;
        }
        self.record_write(key, 0);
        let row = [stored(key), nullable(expires_at)];
        self.run(&self.sql.expire, &row).await.map(drop)
    }

    pub async fn delete(&mut self, key: &[u8]) -> Result<()> {
        self.record_write(key, 0);
        self.run(&self.sql.delete, &[stored(key)]).await.map(drop)
    }
}
