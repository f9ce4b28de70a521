//! Running a batch in a session's open transaction.

use std::collections::HashSet;

use dolerite_engine::{Error, ErrorKind, Result, Session, Value};

use super::keyspace::{self, BatchCounters, Failure, Keyspace};
use super::listing::page_reply;
use super::statements::Statements;
use super::tables::{self, Keys, Layout, Layouts};
use super::{Batch, Cache, Command, DATABASES, Outcome, Reply, hashes, keys, listing, now, watch};
use crate::sql;

/// A batch that is not atomic stops once its replies are this large.
const ENOUGH_REPLIES: usize = 1 << 20;

pub(super) struct Transaction<'a> {
    pub cache: &'a Cache,
    pub session: &'a mut Session,
    pub layouts: Layouts,
    pub counters: BatchCounters,
}

impl<'a> Transaction<'a> {
    /// The session must have a transaction open, and `layouts` must be for the schema that it sees.
    pub fn new(cache: &'a Cache, session: &'a mut Session, layouts: Layouts) -> Self {
        let counters = BatchCounters {
            now: now(),
            bytes_written: 0,
            bytes_replied: 0,
        };
        Self {
            cache,
            session,
            layouts,
            counters,
        }
    }

    async fn layout(&mut self, database: u8) -> Result<Layout> {
        let Some(known) = self.layouts.known.get_mut(usize::from(database)) else {
            let message = format!("the cache has no database {database}");
            return Err(Error::new(ErrorKind::Invalid, message));
        };
        match known {
            Some(layout) => Ok(*layout),
            None => Ok(*known.insert(Box::pin(tables::inspect(self.session, database)).await?)),
        }
    }

    /// Returns `None` if an application's table has the name of one of the cache's. Commands on all databases skip it.
    async fn own_layout(&mut self, database: u8) -> Result<Option<Layout>> {
        match self.layout(database).await {
            Err(error) if error.kind() == ErrorKind::DuplicateObject => Ok(None),
            layout => layout.map(Some),
        }
    }

    /// The statements of a numbered database, if all its tables, indexes and triggers exist.
    pub async fn complete(&mut self, database: u8) -> Result<Option<&'static Statements>> {
        let layout = self
            .own_layout(database)
            .await?
            .filter(|one| one.is_complete);
        Ok(layout.map(|layout| Statements::of(database, layout)))
    }

    /// The databases whose triggers an earlier release made.
    pub async fn outdated(&mut self) -> Result<Vec<u8>> {
        let mut outdated = Vec::new();
        for database in 0..DATABASES {
            if (self.own_layout(database).await?).is_some_and(|layout| layout.is_outdated) {
                outdated.push(database);
            }
        }
        Ok(outdated)
    }

    pub async fn keyspace(&mut self, database: u8) -> Result<Keyspace<'_>> {
        let sql = Statements::of(database, self.layout(database).await?);
        Ok(Keyspace {
            cache: self.cache,
            session: self.session,
            counters: &mut self.counters,
            database,
            sql,
        })
    }

    /// Creates what is missing of the tables, unless there are none and the command adds no key. Returns whether they exist.
    pub async fn prepare_to_write(&mut self, database: u8, adds_key: bool) -> Result<bool> {
        let layout = self.layout(database).await?;
        let is_needed = adds_key || layout.keys != Keys::Missing;
        if is_needed && !layout.is_complete {
            Box::pin(tables::complete(self.session, database, layout)).await?;
            self.layouts = self.layouts.at(tables::schema(self.session).await?);
        }
        Ok(is_needed)
    }

    pub async fn run(&mut self, batch: &Batch) -> Result<Outcome> {
        let is_watch_broken =
            !batch.watches.is_empty() && Box::pin(self.is_watch_broken(batch)).await?;
        let mut replies = Vec::with_capacity(batch.commands.len());
        let mut replied_before = 0;
        for (database, command) in &batch.commands {
            if is_watch_broken && batch.is_atomic || replied_before > ENOUGH_REPLIES {
                break;
            }
            let counted = self.counters.bytes_replied;
            replies.push(match self.dispatch(*database, command).await {
                Ok(reply) => reply,
                Err(Failure::Refused(refusal)) => {
                    self.counters.bytes_replied = counted;
                    Reply::Refused(refusal)
                }
                Err(Failure::Engine(error)) => return Err(error),
            });
            if !batch.is_atomic {
                replied_before += std::mem::take(&mut self.counters.bytes_replied);
            }
        }
        Ok(Outcome {
            replies,
            is_watch_broken,
        })
    }

    /// A batch that is not atomic checks only the watches on the keys that it reads.
    async fn is_watch_broken(&mut self, batch: &Batch) -> Result<bool> {
        let (mut revealed, mut reveals_all) = (HashSet::new(), HashSet::new());
        for (database, command) in &batch.commands {
            match command.revealed_keys() {
                Some(keys) => revealed.extend(keys.iter().map(|key| (*database, key))),
                None => reveals_all.extend([*database]),
            }
        }
        for watch in &batch.watches {
            if batch.is_atomic
                || reveals_all.contains(&watch.database)
                || revealed.contains(&(watch.database, &watch.key))
            {
                let mut keyspace = self.keyspace(watch.database).await?;
                if engine_error(watch::has_changed(&mut keyspace, watch).await)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    async fn dispatch(&mut self, database: u8, command: &Command) -> keyspace::Result<Reply> {
        match command {
            Command::Flush => return Ok(Box::pin(self.flush(database)).await?),
            Command::FlushAll => return Ok(Box::pin(self.flush_all()).await?),
            Command::Usage { .. } if self.own_layout(database).await?.is_none() => {
                return Ok(Reply::Nil);
            }
            _ => {}
        }
        let has_tables =
            command.writes() && (self.prepare_to_write(database, command.may_add_key())).await?;
        let keyspace = &mut self.keyspace(database).await?;
        match command {
            Command::OnKey(key, action) => keys::run(keyspace, key, action).await,
            Command::OnHash(key, action) => hashes::run(keyspace, key, action).await,
            Command::GetMany(names) => keys::get_many(keyspace, names).await,
            Command::SetMany {
                pairs,
                only_if_all_absent,
            } => keys::set_many(keyspace, pairs, *only_if_all_absent).await,
            Command::Exists(names) => keys::count_existing(keyspace, names, false).await,
            Command::Delete(names) => keys::count_existing(keyspace, names, true).await,
            Command::Watch(names) => watch::watch(keyspace, names).await,
            Command::Rename { from, to, replaces } => {
                keys::rename(keyspace, from, to, *replaces).await
            }
            Command::Keys(pattern) => listing::keys(keyspace, pattern).await,
            Command::Scan(scan, kind) => listing::scan(keyspace, scan, *kind).await.map(page_reply),
            Command::Count => listing::count(keyspace).await,
            Command::Usage { counts_expiring } => listing::usage(keyspace, *counts_expiring).await,
            Command::FindGlob(pattern) => listing::find_glob(keyspace, pattern).await,
            Command::Flush | Command::FlushAll => unreachable!("they have been run"),
            Command::DeleteGlob(_) if !has_tables => Ok(Reply::Ok),
            Command::DeleteGlob(pattern) => {
                let pattern = [Value::Text(pattern)];
                (keyspace.run(&keyspace.sql.delete_glob, &pattern).await).map(|_| Reply::Ok)
            }
        }
    }

    async fn flush(&mut self, database: u8) -> Result<Reply> {
        if self.prepare_to_write(database, false).await? {
            let layout = self.layout(database).await?;
            tables::empty(self.session, database, layout).await?;
            self.layouts = self.layouts.at(tables::schema(self.session).await?);
        }
        Ok(Reply::Ok)
    }

    async fn flush_all(&mut self) -> Result<Reply> {
        for database in 0..DATABASES {
            if self.own_layout(database).await?.is_some() {
                self.flush(database).await?;
            }
        }
        Ok(Reply::Ok)
    }

    /// Deletes up to `count` expired keys from each database, and returns the total.
    pub async fn reclaim(&mut self, count: i64) -> Result<u64> {
        let (which, mut total) = ([self.counters.now, count].map(Value::Integer), 0);
        for database in 0..DATABASES {
            if let Some(statements) = self.complete(database).await? {
                let deleted = sql::run(self.session, &statements.reclaim, &which).await?;
                total += deleted.changes;
            }
        }
        Ok(total)
    }
}

fn engine_error<T>(outcome: keyspace::Result<T>) -> Result<T> {
    outcome.map_err(|failure| match failure {
        Failure::Engine(error) => error,
        Failure::Refused(refusal) => unreachable!("only a command is refused: {refusal:?}"),
    })
}
