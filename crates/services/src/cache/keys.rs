//! The commands on strings, and on keys of any kind.

use bytes::Bytes;
use dolerite_engine::{Row, Value};

use super::keyspace::{Entry, Keyspace, Result, stored};
use super::{ExpireIf, KeyAction, Kind, Lifetime, Refusal, Reply, Set, SetAnswer, parse_integer};

/// What asking for the expiry gives when there is no key, and when it has none.
const NO_KEY: i64 = -2;
const NO_EXPIRY: i64 = -1;

impl Keyspace<'_> {
    pub async fn on_key(&mut self, key: &[u8], action: &KeyAction) -> Result<Reply> {
        match action {
            KeyAction::Get => self.get_and_expire(key, Lifetime::Unchanged).await,
            KeyAction::Set(set) => self.set(key, set).await,
            KeyAction::GetAndDelete => self.get_and_expire(key, Lifetime::For(0)).await,
            KeyAction::GetAndExpire(lifetime) => self.get_and_expire(key, *lifetime).await,
            KeyAction::Length => {
                let entry = self.string(key).await?.unwrap_or_default();
                Ok(Reply::Integer(entry.value.len() as i64))
            }
            KeyAction::Append(tail) => self.append(key, tail).await,
            KeyAction::Add(amount) => self.add(key, *amount).await,
            KeyAction::Kind => Ok(Reply::Kind(match self.head(key).await? {
                None => Kind::None,
                Some(Entry { is_hash: true, .. }) => Kind::Hash,
                Some(_) => Kind::String,
            })),
            KeyAction::Expire(lifetime, condition) => self.expire(key, *lifetime, *condition).await,
            KeyAction::Persist => {
                let if_it_expires = ExpireIf {
                    expires: true,
                    ..ExpireIf::default()
                };
                self.expire(key, Lifetime::Endless, if_it_expires).await
            }
            KeyAction::Expiry { unit, is_from_now } => {
                let start = self.tally.now * i64::from(*is_from_now);
                let rounded = |end: i64| (end - start).saturating_add(unit / 2) / unit;
                let expiry = |entry: Entry| entry.expires_at.map_or(NO_EXPIRY, rounded);
                Ok(Reply::Integer(self.head(key).await?.map_or(NO_KEY, expiry)))
            }
        }
    }

    async fn get_and_expire(&mut self, key: &[u8], lifetime: Lifetime) -> Result<Reply> {
        let Some(entry) = self.string(key).await? else {
            return self.reply(None);
        };
        let reply = self.reply(Some(entry.value))?;
        let end = self.end_of(lifetime, entry.expires_at);
        if end != entry.expires_at || lifetime == Lifetime::For(0) {
            self.set_end(key, end).await?;
        }
        Ok(reply)
    }

    async fn set(&mut self, key: &[u8], set: &Set) -> Result<Reply> {
        self.check_size(key, set.value.len())?;
        let old = if set.answer == SetAnswer::OldValue {
            self.string(key).await?
        } else if set.if_exists.is_some() || set.lifetime == Lifetime::Unchanged {
            self.head(key).await?
        } else {
            None
        };
        let applies = set.if_exists.is_none_or(|wanted| wanted == old.is_some());
        let end = self.end_of(set.lifetime, old.as_ref().and_then(|old| old.expires_at));
        let reply = match set.answer {
            SetAnswer::OkOrNil if applies => Reply::Ok,
            SetAnswer::OkOrNil => Reply::Nil,
            SetAnswer::OneOrZero => applies.into(),
            SetAnswer::OldValue => self.reply(old.map(|old| old.value))?,
        };
        if applies && end.is_none_or(|end| end > self.tally.now) {
            self.put(key, &set.value, end).await?;
        } else if applies && self.head(key).await?.is_some() {
            self.delete(key).await?;
        }
        Ok(reply)
    }

    async fn append(&mut self, key: &[u8], tail: &[u8]) -> Result<Reply> {
        let old = self.string(key).await?.unwrap_or_default();
        self.check_size(key, old.value.len() + tail.len())?;
        let value = [&old.value[..], tail].concat();
        self.put(key, &value, old.expires_at).await?;
        Ok(Reply::Integer(value.len() as i64))
    }

    async fn add(&mut self, key: &[u8], amount: i64) -> Result<Reply> {
        let old = self.string(key).await?;
        let before = old
            .as_ref()
            .map_or(Some(0), |old| parse_integer(&old.value));
        let sum = before.ok_or(Refusal::NotAnInteger)?.checked_add(amount);
        let sum = sum.ok_or(Refusal::Overflow)?;
        let (value, end) = (sum.to_string(), old.and_then(|old| old.expires_at));
        self.check_size(key, value.len())?;
        self.put(key, value.as_bytes(), end).await?;
        Ok(Reply::Integer(sum))
    }

    async fn expire(&mut self, key: &[u8], lifetime: Lifetime, only: ExpireIf) -> Result<Reply> {
        let Some(Entry { expires_at, .. }) = self.head(key).await? else {
            return Ok(false.into());
        };
        let end = self.end_of(lifetime, expires_at);
        let applies = match expires_at {
            None => !only.expires && !only.is_extended,
            Some(_) if only.is_endless => false,
            Some(_) => {
                (!only.is_extended || end > expires_at) && (!only.is_shortened || end < expires_at)
            }
        };
        if applies {
            self.set_end(key, end).await?;
        }
        Ok(applies.into())
    }

    pub async fn get_many(&mut self, keys: &[Bytes]) -> Result<Reply> {
        let mut values = Vec::new();
        for key in keys {
            let string = self.entry(key).await?.filter(|entry| !entry.is_hash);
            values.push(self.reply(string.map(|entry| entry.value))?);
        }
        Ok(Reply::List(values))
    }

    pub async fn set_many(&mut self, pairs: &[(Bytes, Bytes)], if_absent: bool) -> Result<Reply> {
        for (key, value) in pairs {
            self.check_size(key, value.len())?;
            if if_absent && self.head(key).await?.is_some() {
                return Ok(false.into());
            }
        }
        for (key, value) in pairs {
            self.put(key, value, None).await?;
        }
        Ok(if if_absent { true.into() } else { Reply::Ok })
    }

    /// Counts those of `keys` that exist.
    pub async fn visit(&mut self, keys: &[Bytes], deletes: bool) -> Result<Reply> {
        let mut count = 0;
        for key in keys {
            let exists = self.head(key).await?.is_some();
            if exists && deletes {
                self.delete(key).await?;
            }
            count += i64::from(exists);
        }
        Ok(Reply::Integer(count))
    }

    pub async fn rename(&mut self, from: &[u8], to: &[u8], replaces: bool) -> Result<Reply> {
        self.check_size(to, 0)?;
        if self.head(from).await?.ok_or(Refusal::NoSuchKey)?.is_hash {
            super::hashes::check_name(to)?;
        }
        let applies = from != to && (replaces || self.head(to).await?.is_none());
        if applies {
            // A key that is overwritten keeps its place in a scan.
            let read = |row: Row<'_>| crate::sql::integer(row.get(0)).map(Value::Integer);
            let place = self.first(&self.sql.row_id, &[stored(to)], read).await?;
            self.delete(to).await?;
            self.note_write(from, to.len());
            let parameters = [
                stored(from),
                stored(to),
                place.flatten().unwrap_or(Value::Null),
            ];
            self.run(&self.sql.rename, &parameters).await?;
        }
        Ok(if replaces { Reply::Ok } else { applies.into() })
    }
}
