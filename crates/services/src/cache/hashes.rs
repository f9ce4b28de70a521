//! The commands on hashes. A hash is a key's row and a row for each field, and is deleted with its last field.

use bytes::Bytes;
use dolerite_engine::Value;

use super::keyspace::{Keyspace, Result, copied, loaded, number, stored};
use super::listing::{Page, page, page_reply};
use super::{HashAction, Parts, Refusal, Reply, Scan, parse_integer};
use crate::sql;

/// A scan gives at least this many fields, so that a small hash comes whole, as it does from Redis.
const MIN_SCAN_COUNT: i64 = 128;

/// The hash that a command names. One that has expired does not exist, though its fields may still be in the table.
#[derive(Clone, Copy)]
struct Hash<'a> {
    key: &'a [u8],
    exists: bool,
}

pub(super) async fn run(
    keyspace: &mut Keyspace<'_>,
    key: &[u8],
    action: &HashAction,
) -> Result<Reply> {
    let exists = match keyspace.head(key).await? {
        Some(entry) if !entry.is_hash => return Err(Refusal::WrongKind.into()),
        found => found.is_some(),
    };
    let hash = Hash { key, exists };
    match action {
        HashAction::Get(field) => {
            let value = read_field(keyspace, hash, field).await?;
            keyspace.reply(value)
        }
        HashAction::GetMany(fields) => {
            let mut values = Vec::new();
            for field in fields {
                let value = read_field(keyspace, hash, field).await?;
                values.push(keyspace.reply(value)?);
            }
            Ok(Reply::List(values))
        }
        HashAction::Has(field) => Ok(read_field(keyspace, hash, field).await?.is_some().into()),
        HashAction::Length(field) => {
            let value = read_field(keyspace, hash, field).await?.unwrap_or_default();
            Ok(Reply::Integer(value.len() as i64))
        }
        HashAction::Count if !exists => Ok(Reply::Integer(0)),
        HashAction::Count => {
            let (query, name) = (&keyspace.sql.field_count, [stored(key)]);
            let count = keyspace
                .first(query, &name, |row| number(row.get(0)))
                .await?;
            Ok(Reply::Integer(count.unwrap_or_default()))
        }
        HashAction::List(parts) => match (list(keyspace, hash, &Scan::ALL, *parts).await?, parts) {
            ((_, list), Parts::Both) => Ok(Reply::Map(list)),
            ((_, list), _) => Ok(Reply::List(list)),
        },
        HashAction::Scan(scan, parts) => {
            let mut scan = scan.clone();
            scan.count = scan.count.max(MIN_SCAN_COUNT);
            list(keyspace, hash, &scan, *parts).await.map(page_reply)
        }
        HashAction::Set { pairs, counts_new } => {
            let new = set_fields(keyspace, hash, pairs).await?;
            Ok(if *counts_new {
                Reply::Integer(new)
            } else {
                Reply::Ok
            })
        }
        HashAction::SetIfAbsent(field, _) if read_field(keyspace, hash, field).await?.is_some() => {
            Ok(false.into())
        }
        HashAction::SetIfAbsent(field, value) => {
            let pair = [(field.clone(), value.clone())];
            set_fields(keyspace, hash, &pair).await.map(Reply::Integer)
        }
        HashAction::Add(field, amount) => add_to_field(keyspace, hash, field, *amount).await,
        HashAction::Delete(fields) => delete_fields(keyspace, hash, fields).await,
    }
}

async fn read_field(
    keyspace: &mut Keyspace<'_>,
    hash: Hash<'_>,
    field: &[u8],
) -> Result<Option<Bytes>> {
    if !hash.exists {
        return Ok(None);
    }
    let names = [stored(hash.key), stored(field)];
    (keyspace.first(&keyspace.sql.field, &names, |row| copied(row.get(0)))).await
}

async fn list(
    keyspace: &mut Keyspace<'_>,
    hash: Hash<'_>,
    scan: &Scan,
    parts: Parts,
) -> Result<Page> {
    if !hash.exists {
        return Ok(Page::default());
    }
    let columns: &[usize] = match parts {
        Parts::Fields => &[1],
        Parts::Values => &[2],
        Parts::Both => &[1, 2],
    };
    let query = &keyspace.sql.fields;
    page(keyspace, query, stored(hash.key), scan, columns, |_| true).await
}

/// Returns how many of the fields are new.
async fn set_fields(
    keyspace: &mut Keyspace<'_>,
    hash: Hash<'_>,
    pairs: &[(Bytes, Bytes)],
) -> Result<i64> {
    check_name(hash.key)?;
    for (field, value) in pairs {
        keyspace.check_size(field, value.len())?;
    }
    if !hash.exists {
        keyspace.put_empty_hash(hash.key).await?;
    }
    let mut new = 0;
    for (field, value) in pairs {
        keyspace.record_write(hash.key, field.len() + value.len());
        let row = [stored(hash.key), stored(field), stored(value)];
        if keyspace.run(&keyspace.sql.update_field, &row).await? == 0 {
            keyspace.run(&keyspace.sql.insert_field, &row).await?;
            new += 1;
        }
    }
    Ok(new)
}

async fn add_to_field(
    keyspace: &mut Keyspace<'_>,
    hash: Hash<'_>,
    field: &Bytes,
    amount: i64,
) -> Result<Reply> {
    let old = read_field(keyspace, hash, field).await?;
    let before = old.map_or(Some(0), |old| parse_integer(&old));
    let sum = before
        .ok_or(Refusal::FieldNotAnInteger)?
        .checked_add(amount);
    let sum = sum.ok_or(Refusal::Overflow)?;
    let pair = [(field.clone(), sum.to_string().into())];
    set_fields(keyspace, hash, &pair).await?;
    Ok(Reply::Integer(sum))
}

async fn delete_fields(
    keyspace: &mut Keyspace<'_>,
    hash: Hash<'_>,
    fields: &[Bytes],
) -> Result<Reply> {
    let (name, mut count) = (stored(hash.key), 0);
    for field in fields.iter().filter(|_| hash.exists) {
        count += (keyspace.run(&keyspace.sql.delete_field, &[name, stored(field)])).await?;
    }
    if count > 0 {
        keyspace.record_write(hash.key, 0);
        if !sql::exists(keyspace.session, &keyspace.sql.any_field, &[name]).await? {
            keyspace.delete(hash.key).await?;
        }
    }
    Ok(Reply::Integer(count as i64))
}

/// Calls `visit` with the name and then the value of each field.
pub(super) async fn each_field(
    keyspace: &mut Keyspace<'_>,
    key: &[u8],
    mut visit: impl FnMut(&[u8]),
) -> Result<()> {
    let all = [stored(key), Value::Integer(i64::MAX), Value::Integer(-1)];
    sql::each_row(keyspace.session, &keyspace.sql.fields, &all, |row| {
        row.iter().skip(1).for_each(|part| visit(&loaded(part)));
        Ok(())
    })
    .await?;
    Ok(())
}

/// A hash's name has a lower limit than other keys' because every field stores it three times,
/// which `--cache-max` does not count.
pub(super) fn check_name(name: &[u8]) -> Result<()> {
    const MAX_LENGTH: usize = 1024;
    if name.len() > MAX_LENGTH {
        return Err(Refusal::HashNameTooLong.into());
    }
    Ok(())
}
