//! The commands on strings, and on keys of any kind.

use bytes::Bytes;
use dolerite_engine::{Row, Value};

use super::keyspace::{Entry, Keyspace, Result, stored};
use super::{ExpireIf, KeyAction, Kind, Lifetime, Refusal, Reply, Set, SetAnswer, parse_integer};

/// What `TTL` answers for a missing key, and for a key that does not expire.
const NO_KEY: i64 = -2;
const NO_EXPIRY: i64 = -1;

pub(super) async fn run(
    keyspace: &mut Keyspace<'_>,
    key: &[u8],
    action: &KeyAction,
) -> Result<Reply> {
    match action {
        KeyAction::Get => get_and_expire(keyspace, key, Lifetime::Unchanged).await,
        KeyAction::Set(set) => set_string(keyspace, key, set).await,
        KeyAction::GetAndDelete => get_and_expire(keyspace, key, Lifetime::For(0)).await,
        KeyAction::GetAndExpire(lifetime) => get_and_expire(keyspace, key, *lifetime).await,
        KeyAction::Length => {
            let entry = keyspace.string(key).await?.unwrap_or_default();
            Ok(Reply::Integer(entry.value.len() as i64))
        }
        KeyAction::Append(tail) => append(keyspace, key, tail).await,
        KeyAction::Add(amount) => add(keyspace, key, *amount).await,
        KeyAction::Kind => Ok(Reply::Kind(match keyspace.head(key).await? {
            None => Kind::None,
            Some(Entry { is_hash: true, .. }) => Kind::Hash,
            Some(_) => Kind::String,
        })),
        KeyAction::Expire(lifetime, condition) => {
            expire(keyspace, key, *lifetime, *condition).await
        }
        KeyAction::Persist => {
            let if_it_expires = ExpireIf {
                expires: true,
                ..ExpireIf::default()
            };
            expire(keyspace, key, Lifetime::Endless, if_it_expires).await
        }
        KeyAction::Expiry { unit, is_from_now } => {
            let start = keyspace.counters.now * i64::from(*is_from_now);
            let rounded = |end: i64| (end - start).saturating_add(unit / 2) / unit;
            let expiry = |entry: Entry| entry.expires_at.map_or(NO_EXPIRY, rounded);
            Ok(Reply::Integer(
                keyspace.head(key).await?.map_or(NO_KEY, expiry),
            ))
        }
    }
}

async fn get_and_expire(
    keyspace: &mut Keyspace<'_>,
    key: &[u8],
    lifetime: Lifetime,
) -> Result<Reply> {
    let Some(entry) = keyspace.string(key).await? else {
        return keyspace.reply(None);
    };
    let reply = keyspace.reply(Some(entry.value))?;
    let end = keyspace.expiry_after(lifetime, entry.expires_at);
    if end != entry.expires_at || lifetime == Lifetime::For(0) {
        keyspace.set_expiry(key, end).await?;
    }
    Ok(reply)
}

async fn set_string(keyspace: &mut Keyspace<'_>, key: &[u8], set: &Set) -> Result<Reply> {
    keyspace.check_size(key, set.value.len())?;
    let old = if set.answer == SetAnswer::OldValue {
        keyspace.string(key).await?
    } else if set.if_exists.is_some() || set.lifetime == Lifetime::Unchanged {
        keyspace.head(key).await?
    } else {
        None
    };
    let applies = set.if_exists.is_none_or(|wanted| wanted == old.is_some());
    let end = keyspace.expiry_after(set.lifetime, old.as_ref().and_then(|old| old.expires_at));
    let reply = match set.answer {
        SetAnswer::OkOrNil if applies => Reply::Ok,
        SetAnswer::OkOrNil => Reply::Nil,
        SetAnswer::OneOrZero => applies.into(),
        SetAnswer::OldValue => keyspace.reply(old.map(|old| old.value))?,
    };
    if applies && end.is_none_or(|end| end > keyspace.counters.now) {
        keyspace.put(key, &set.value, end).await?;
    } else if applies && keyspace.head(key).await?.is_some() {
        keyspace.delete(key).await?;
    }
    Ok(reply)
}

async fn append(keyspace: &mut Keyspace<'_>, key: &[u8], tail: &[u8]) -> Result<Reply> {
    let old = keyspace.string(key).await?.unwrap_or_default();
    keyspace.check_size(key, old.value.len() + tail.len())?;
    let value = [&old.value[..], tail].concat();
    keyspace.put(key, &value, old.expires_at).await?;
    Ok(Reply::Integer(value.len() as i64))
}

async fn add(keyspace: &mut Keyspace<'_>, key: &[u8], amount: i64) -> Result<Reply> {
    let old = keyspace.string(key).await?;
    let before = old
        .as_ref()
        .map_or(Some(0), |old| parse_integer(&old.value));
    let sum = before.ok_or(Refusal::NotAnInteger)?.checked_add(amount);
    let sum = sum.ok_or(Refusal::Overflow)?;
    let (value, end) = (sum.to_string(), old.and_then(|old| old.expires_at));
    keyspace.check_size(key, value.len())?;
    keyspace.put(key, value.as_bytes(), end).await?;
    Ok(Reply::Integer(sum))
}

async fn expire(
    keyspace: &mut Keyspace<'_>,
    key: &[u8],
    lifetime: Lifetime,
    only: ExpireIf,
) -> Result<Reply> {
    let Some(Entry { expires_at, .. }) = keyspace.head(key).await? else {
        return Ok(false.into());
    };
    let end = keyspace.expiry_after(lifetime, expires_at);
    let applies = match expires_at {
        None => !only.expires && !only.is_extended,
        Some(_) if only.is_endless => false,
        Some(_) => {
            (!only.is_extended || end > expires_at) && (!only.is_shortened || end < expires_at)
        }
    };
    if applies {
        keyspace.set_expiry(key, end).await?;
    }
    Ok(applies.into())
}

pub(super) async fn get_many(keyspace: &mut Keyspace<'_>, keys: &[Bytes]) -> Result<Reply> {
    let mut values = Vec::new();
    for key in keys {
        let string = keyspace.entry(key).await?.filter(|entry| !entry.is_hash);
        values.push(keyspace.reply(string.map(|entry| entry.value))?);
    }
    Ok(Reply::List(values))
}

pub(super) async fn set_many(
    keyspace: &mut Keyspace<'_>,
    pairs: &[(Bytes, Bytes)],
    if_absent: bool,
) -> Result<Reply> {
    for (key, value) in pairs {
        keyspace.check_size(key, value.len())?;
        if if_absent && keyspace.head(key).await?.is_some() {
            return Ok(false.into());
        }
    }
    for (key, value) in pairs {
        keyspace.put(key, value, None).await?;
    }
    Ok(if if_absent { true.into() } else { Reply::Ok })
}

/// Counts those of `keys` that exist, and deletes them if asked to.
pub(super) async fn count_existing(
    keyspace: &mut Keyspace<'_>,
    keys: &[Bytes],
    deletes: bool,
) -> Result<Reply> {
    let mut count = 0;
    for key in keys {
        let exists = keyspace.head(key).await?.is_some();
        if exists && deletes {
            keyspace.delete(key).await?;
        }
        count += i64::from(exists);
    }
    Ok(Reply::Integer(count))
}

pub(super) async fn rename(
    keyspace: &mut Keyspace<'_>,
    from: &[u8],
    to: &[u8],
    replaces: bool,
) -> Result<Reply> {
    keyspace.check_size(to, 0)?;
    let entry = keyspace.head(from).await?.ok_or(Refusal::NoSuchKey)?;
    if entry.is_hash {
        super::hashes::check_name(to)?;
    }
    let applies = from != to && (replaces || keyspace.head(to).await?.is_none());
    if applies {
        // A key that is overwritten keeps its place in a scan.
        let read = |row: Row<'_>| crate::sql::integer(row.get(0)).map(Value::Integer);
        let place = keyspace
            .first(&keyspace.sql.row_id, &[stored(to)], read)
            .await?;
        keyspace.delete(to).await?;
        keyspace.record_write(from, to.len());
        let parameters = [
            stored(from),
            stored(to),
            place.flatten().unwrap_or(Value::Null),
        ];
        keyspace.run(&keyspace.sql.rename, &parameters).await?;
    }
    Ok(if replaces { Reply::Ok } else { applies.into() })
}
