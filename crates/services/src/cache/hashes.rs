//! The commands on hashes. A hash is a key's row and a row for each field, and goes with its last field.

use bytes::Bytes;
use dolerite_engine::Value;

use super::keyspace::{Keyspace, Result, copied, loaded, number, stored};
use super::listing::{Page, page_reply};
use super::{HashAction, Parts, Refusal, Reply, Scan, parse_integer};

/// A scan gives at least this many fields, so that a small hash comes whole, as it does from Redis.
const LEAST_SCAN: i64 = 128;

/// A key that is not a string. If it has expired, its fields may still be in the table.
#[derive(Clone, Copy)]
struct Hash<'a> {
    key: &'a [u8],
    exists: bool,
}

impl Keyspace<'_> {
    pub async fn on_hash(&mut self, key: &[u8], action: &HashAction) -> Result<Reply> {
        let exists = match self.head(key).await? {
            Some(entry) if !entry.is_hash => return Err(Refusal::WrongKind.into()),
            found => found.is_some(),
        };
        let hash = Hash { key, exists };
        match action {
            HashAction::Get(field) => {
                let value = self.field(hash, field).await?;
                self.reply(value)
            }
            HashAction::GetMany(fields) => {
                let mut values = Vec::new();
                for field in fields {
                    let value = self.field(hash, field).await?;
                    values.push(self.reply(value)?);
                }
                Ok(Reply::List(values))
            }
            HashAction::Has(field) => Ok(self.field(hash, field).await?.is_some().into()),
            HashAction::Length(field) => {
                let value = self.field(hash, field).await?.unwrap_or_default();
                Ok(Reply::Integer(value.len() as i64))
            }
            HashAction::Count if !exists => Ok(Reply::Integer(0)),
            HashAction::Count => {
                let (query, name) = (&self.sql.field_count, [stored(key)]);
                let count = self.first(query, &name, |row| number(row.get(0))).await?;
                Ok(Reply::Integer(count.unwrap_or_default()))
            }
            HashAction::List(parts) => match (self.list(hash, &Scan::ALL, *parts).await?, parts) {
                ((_, list), Parts::Both) => Ok(Reply::Map(list)),
                ((_, list), _) => Ok(Reply::List(list)),
            },
            HashAction::Scan(scan, parts) => {
                let mut scan = scan.clone();
                scan.count = scan.count.max(LEAST_SCAN);
                self.list(hash, &scan, *parts).await.map(page_reply)
            }
            HashAction::Set { pairs, counts_new } => {
                let new = self.set_fields(hash, pairs).await?;
                Ok(if *counts_new {
                    Reply::Integer(new)
                } else {
                    Reply::Ok
                })
            }
            HashAction::SetIfAbsent(field, _) if self.field(hash, field).await?.is_some() => {
                Ok(false.into())
            }
            HashAction::SetIfAbsent(field, value) => {
                let pair = [(field.clone(), value.clone())];
                self.set_fields(hash, &pair).await.map(Reply::Integer)
            }
            HashAction::Add(field, amount) => self.add_to_field(hash, field, *amount).await,
            HashAction::Delete(fields) => self.delete_fields(hash, fields).await,
        }
    }

    async fn field(&mut self, hash: Hash<'_>, field: &[u8]) -> Result<Option<Bytes>> {
        if !hash.exists {
            return Ok(None);
        }
        let names = [stored(hash.key), stored(field)];
        (self.first(&self.sql.field, &names, |row| copied(row.get(0)))).await
    }

    async fn list(&mut self, hash: Hash<'_>, scan: &Scan, parts: Parts) -> Result<Page> {
        if !hash.exists {
            return Ok(Page::default());
        }
        let columns: &[usize] = match parts {
            Parts::Fields => &[1],
            Parts::Values => &[2],
            Parts::Both => &[1, 2],
        };
        (self.page(&self.sql.fields, stored(hash.key), scan, columns, |_| true)).await
    }

    /// Returns how many of the fields are new.
    async fn set_fields(&mut self, hash: Hash<'_>, pairs: &[(Bytes, Bytes)]) -> Result<i64> {
        check_name(hash.key)?;
        for (field, value) in pairs {
            self.check_size(field, value.len())?;
        }
        if !hash.exists {
            self.put_empty_hash(hash.key).await?;
        }
        let mut new = 0;
        for (field, value) in pairs {
            self.note_write(hash.key, field.len() + value.len());
            let row = [stored(hash.key), stored(field), stored(value)];
            if self.run(&self.sql.update_field, &row).await? == 0 {
                self.run(&self.sql.insert_field, &row).await?;
                new += 1;
            }
        }
        Ok(new)
    }

    async fn add_to_field(&mut self, hash: Hash<'_>, field: &Bytes, amount: i64) -> Result<Reply> {
        let old = self.field(hash, field).await?;
        let before = old.map_or(Some(0), |old| parse_integer(&old));
        let sum = before
            .ok_or(Refusal::FieldNotAnInteger)?
            .checked_add(amount);
        let sum = sum.ok_or(Refusal::Overflow)?;
        let pair = [(field.clone(), sum.to_string().into())];
        self.set_fields(hash, &pair).await?;
        Ok(Reply::Integer(sum))
    }

    async fn delete_fields(&mut self, hash: Hash<'_>, fields: &[Bytes]) -> Result<Reply> {
        let (name, mut count) = (stored(hash.key), 0);
        for field in fields.iter().filter(|_| hash.exists) {
            count += (self.run(&self.sql.delete_field, &[name, stored(field)])).await?;
        }
        if count > 0 {
            self.note_write(hash.key, 0);
            if (self.first(&self.sql.any_field, &[name], |_| ()).await?).is_none() {
                self.delete(hash.key).await?;
            }
        }
        Ok(Reply::Integer(count as i64))
    }

    /// Shows `visit` the name and then the value of each field.
    pub async fn each_field(&mut self, key: &[u8], mut visit: impl FnMut(&[u8])) -> Result<()> {
        let all = [stored(key), Value::Integer(i64::MAX), Value::Integer(-1)];
        crate::sql::each_row(self.session, &self.sql.fields, &all, |row| {
            row.iter().skip(1).for_each(|part| visit(&loaded(part)));
            Ok(())
        })
        .await?;
        Ok(())
    }
}

/// Every field stores its hash's name three times, which `--cache-max` does not count.
pub(super) fn check_name(name: &[u8]) -> Result<()> {
    const LONGEST: usize = 1024;
    Ok((name.len() <= LONGEST)
        .then_some(())
        .ok_or(Refusal::HashNameTooLong)?)
}
