//! The commands on a whole database.
//!
//! A scan's cursor is a row id, which a key keeps while it exists. Scans go from the highest row id down. New
//! rows get higher ones, so no amount of writing keeps a scan from ending.

use bytes::Bytes;
use dolerite_engine::{Error, ErrorKind, Row, Statement, Value};

use super::keyspace::{Keyspace, Result, copied, loaded, number};
use super::{Kind, Refusal, Reply, Scan, glob};
use crate::sql;

/// One reply of a scan: the next cursor, which is 0 at the end, and what was found.
pub(super) type Page = (u64, Vec<Reply>);

pub(super) fn page_reply((cursor, found): Page) -> Reply {
    let cursor = Reply::Bytes(cursor.to_string().into());
    Reply::List(vec![cursor, Reply::List(found)])
}

impl Scan {
    pub(super) const ALL: Self = Self {
        cursor: 0,
        count: i64::MAX,
        pattern: None,
    };
}

/// Runs a query that takes `first`, a row id and a limit, and gives a row id and a name. Collects
/// `columns` from the rows that match.
pub(super) async fn page(
    keyspace: &mut Keyspace<'_>,
    query: &Statement,
    first: Value<'_>,
    scan: &Scan,
    columns: &[usize],
    is_wanted: impl Fn(Row<'_>) -> bool,
) -> Result<Page> {
    let start = Some(scan.cursor.cast_signed()).filter(|&start| start != 0);
    // One more row gives the next cursor. A second is needed if that row's id is 0, which as a cursor means the end.
    let range = [start.unwrap_or(i64::MAX), scan.count.saturating_add(2)].map(Value::Integer);
    let (counters, limit) = (&mut *keyspace.counters, keyspace.cache.options.max_message);
    let (mut seen, mut next, mut found, mut fits) = (0, 0, Vec::new(), true);
    let parameters = [first, range[0], range[1]];
    let listed = sql::each_row(keyspace.session, query, &parameters, |row| {
        seen += 1;
        let matches = |pattern: &Bytes| glob::matches(pattern, &loaded(row.get(1)));
        if seen > scan.count && next == 0 {
            next = number(row.get(0)).cast_unsigned();
        }
        if next == 0 && is_wanted(row) && scan.pattern.as_ref().is_none_or(matches) {
            for part in columns.iter().rev().map(|&column| copied(row.get(column))) {
                fits = counters.add_element(part.len(), limit);
                found.push(Reply::Bytes(part));
            }
        }
        if !fits {
            return Err(Error::new(ErrorKind::TooBig, "the reply is full"));
        }
        Ok(())
    })
    .await;
    if !fits {
        return Err(Refusal::LargerThanMessage.into());
    }
    listed?;
    // Redis lists a small hash in the order of insertion.
    found.reverse();
    Ok((next, found))
}

pub(super) async fn scan(
    keyspace: &mut Keyspace<'_>,
    scan: &Scan,
    kind: Option<Kind>,
) -> Result<Page> {
    let is_wanted = |row: Row<'_>| {
        let own = match number(row.get(2)) {
            0 => Kind::String,
            _ => Kind::Hash,
        };
        number(row.get(3)) != 0 && kind.is_none_or(|wanted| wanted == own)
    };
    let now = Value::Integer(keyspace.counters.now);
    page(keyspace, &keyspace.sql.scan, now, scan, &[1], is_wanted).await
}

pub(super) async fn keys(keyspace: &mut Keyspace<'_>, pattern: &Bytes) -> Result<Reply> {
    let all = Scan {
        pattern: Some(pattern.clone()),
        ..Scan::ALL
    };
    Ok(Reply::List(scan(keyspace, &all, None).await?.1))
}

pub(super) async fn count(keyspace: &mut Keyspace<'_>) -> Result<Reply> {
    let now = [Value::Integer(keyspace.counters.now)];
    let count = keyspace.first(&keyspace.sql.count, &now, |row| number(row.get(0)));
    Ok(Reply::Integer(count.await?.unwrap_or_default()))
}

pub(super) async fn usage(keyspace: &mut Keyspace<'_>, counts_expiring: bool) -> Result<Reply> {
    let mut figures = vec![count(keyspace).await?];
    let since = [Value::Integer(if counts_expiring {
        keyspace.counters.now
    } else {
        i64::MAX
    })];
    let add = |row: Row<'_>| figures.extend(row.iter().map(number).map(Reply::Integer));
    keyspace.first(&keyspace.sql.usage, &since, add).await?;
    Ok(Reply::List(figures))
}

pub(super) async fn find_glob(keyspace: &mut Keyspace<'_>, pattern: &Bytes) -> Result<Reply> {
    let found = if pattern.iter().any(|byte| b"*?[".contains(byte)) {
        let wanted = [Value::Integer(keyspace.counters.now), Value::Text(pattern)];
        let read = |row: Row<'_>| (copied(row.get(0)), copied(row.get(1)));
        keyspace
            .first(&keyspace.sql.find_glob, &wanted, read)
            .await?
    } else {
        // SQLite compiles a `GLOB` again for each pattern.
        let string = keyspace
            .entry(pattern)
            .await?
            .filter(|entry| !entry.is_hash);
        string.map(|entry| (pattern.clone(), entry.value))
    };
    let Some((name, value)) = found else {
        return Ok(Reply::Nil);
    };
    keyspace.cache.recency.touch(keyspace.hash(&name));
    let value = keyspace.reply(Some(value))?;
    Ok(Reply::List(vec![Reply::Bytes(name), value]))
}
