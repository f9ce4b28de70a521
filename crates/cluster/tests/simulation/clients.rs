//! Simulated clients, which read and write on any node and report what they are told to the checker.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use dolerite_cluster::MemberId;
use dolerite_store::{
    CopyId, Database, Error, OneShot, Reader, Receipt, RequestId, RequestWatch, Shard,
};

use crate::checker::Checked;
use crate::lists;
use crate::pages::unless_damaged;
use crate::world::{InjectedBug, World};

/// The databases that exist from the start and are never dropped.
pub const PERMANENT: [&str; 2] = ["a", "b"];

#[derive(Clone, Copy)]
pub struct Append {
    database: CopyId,
    position: usize,
    item: u64,
}

pub enum Client {
    /// A writer that has pinned the tip. It commits at `until`, unless it notices first that the tip was lost.
    Writing {
        writer: Reader,
        until: u64,
        min_length: usize,
    },
    Committing(Append, Receipt),
    /// A client that has forwarded a write to the leader, and learns the outcome from its own node's log.
    Watching(Append, RequestWatch),
    /// A write that changed nothing, and waits until what it saw is confirmed.
    Confirming {
        database: CopyId,
        seen: Vec<u64>,
        min_length: usize,
        receipts: Vec<Receipt>,
    },
    Reading {
        name: &'static str,
        min_length: usize,
        caught_up: Option<OneShot>,
    },
    Creating(String, Receipt),
    Dropping(String, Receipt),
}

impl Client {
    /// A forwarded write that was refused leaves no trace in the log, so its client waits until the term ends.
    pub fn may_wait_for_ever(&self) -> bool {
        matches!(self, Self::Watching(..))
    }
}

/// Polls `receipt` as a waiting client would, which makes the shard start the work behind it.
pub fn start_waiting(wait: &OneShot) {
    let (mut waiting, mut context) = (pin!(wait.wait()), Context::from_waker(Waker::noop()));
    let _ = waiting.as_mut().poll(&mut context).is_ready() || waiting.poll(&mut context).is_ready();
}

impl World {
    fn shard(&self, node: MemberId) -> Arc<Shard> {
        self.server(node).shard.clone()
    }

    pub fn start_client(&mut self, node: MemberId) -> Checked {
        let (shard, name) = (self.shard(node), PERMANENT[self.random.usize(..2)]);
        let client = match (self.random.u8(..100), shard.database(name)) {
            (..50, Some(database)) => self.begin_write(node, &database),
            (..55, _) => self
                .random
                .choice(shard.databases())
                .and_then(|any| self.begin_write(node, &any)),
            (55, _) => self.create(&shard),
            (56, _) => self.drop_one(&shard),
            (..70, Some(database)) => {
                let seen = unless_damaged(lists::durable_items(&database))?;
                return seen.map_or(Ok(()), |seen| {
                    self.checker.observe(database.copy_id(), &seen)
                });
            }
            _ => {
                let caught_up = shard
                    .read_barrier()
                    .filter(|_| self.bug != InjectedBug::NoReadIndex);
                caught_up.iter().for_each(start_waiting);
                let min_length = self.checker.min_length(self.permanent_ids[name]);
                Some(Client::Reading {
                    name,
                    min_length,
                    caught_up,
                })
            }
        };
        self.server_mut(node).clients.extend(client);
        Ok(())
    }

    fn begin_write(&mut self, node: MemberId, database: &Arc<Database>) -> Option<Client> {
        let holds_write_lock = |client: &Client| matches!(client, Client::Writing { writer, .. } if writer.database().copy_id() == database.copy_id());
        if self.server(node).clients.iter().any(holds_write_lock) {
            return None;
        }
        let mut writer = database.reader().ok()?;
        writer.pin_tip().ok()?;
        let longest = if self.random.u8(..40) == 0 { 1500 } else { 3 };
        let until = self.now + self.random.u64(..longest);
        let min_length = self.checker.min_length(database.copy_id());
        Some(Client::Writing {
            writer,
            until,
            min_length,
        })
    }

    fn create(&mut self, shard: &Shard) -> Option<Client> {
        let name = format!("d{}", self.new_item());
        let contents = match self.random.u8(..3) {
            0 => None,
            size => {
                let staged = shard.stage().ok()?;
                let bulk = lists::noise(&mut self.random, if size == 1 { 1 } else { 2500 });
                staged
                    .file()
                    .write_at(&bulk, 60 * lists::PAGE as u64)
                    .ok()?;
                Some(staged.seal(lists::PAGE as u32).ok()?)
            }
        };
        let receipt = shard.create_database(&name, contents).ok()?;
        Some(Client::Creating(name, receipt))
    }

    fn drop_one(&mut self, shard: &Shard) -> Option<Client> {
        let mut databases = shard.databases().into_iter();
        let database = databases.find(|one| !PERMANENT.contains(&one.name()))?;
        let receipt = shard.drop_database(&database).ok()?;
        self.may_be_dropped.insert(database.name().to_owned());
        Some(Client::Dropping(database.name().to_owned(), receipt))
    }

    pub fn serve_clients(&mut self, node: MemberId) -> Checked {
        for client in std::mem::take(&mut self.server_mut(node).clients) {
            if self.server(node).has_lost_power() {
                break;
            }
            let waiting = self.serve(node, client)?;
            self.server_mut(node).clients.extend(waiting);
        }
        Ok(())
    }

    /// Advances one client, and returns it unless it has finished.
    fn serve(&mut self, node: MemberId, client: Client) -> Result<Option<Client>, String> {
        let outcome = |wait: &OneShot| wait.outcome().cloned();
        match client {
            Client::Writing {
                writer,
                until,
                min_length,
            } if until <= self.now => {
                return Ok(self.commit(node, writer, min_length));
            }
            Client::Writing { ref writer, .. }
                if writer.loss().is_some() && self.random.u8(..20) == 0 => {}
            Client::Committing(append, ref receipt) if let Some(outcome) = outcome(receipt) => {
                self.record_outcome(append, outcome)?;
            }
            Client::Watching(append, ref watch)
                if let Some(outcome) = outcome(&watch.outcome()) =>
            {
                self.count("outcomes learned by followers");
                self.record_outcome(append, outcome)?;
            }
            Client::Confirming {
                database,
                seen,
                min_length,
                receipts,
            } if receipts.iter().all(|one| outcome(one).is_some()) => {
                if receipts
                    .iter()
                    .all(|one| matches!(outcome(one), Some(Ok(()))))
                {
                    self.count("writes that changed nothing");
                    self.checker
                        .observe_linearizably(database, &seen, min_length)?;
                }
            }
            Client::Reading {
                name,
                min_length,
                ref caught_up,
            } if let Some(outcome) = caught_up.as_ref().map_or(Some(Ok(())), outcome) => {
                let database = self.shard(node).database(name);
                if outcome.is_ok() {
                    let database = database.ok_or("a stale read found no database")?;
                    let Some(seen) = unless_damaged(lists::durable_items(&database))? else {
                        self.count("reads of damaged pages");
                        return Ok(None);
                    };
                    self.count("linearizable reads");
                    self.checker
                        .observe_linearizably(database.copy_id(), &seen, min_length)?;
                }
            }
            Client::Creating(name, receipt) if let Some(outcome) = outcome(&receipt) => {
                match outcome {
                    Ok(()) => _ = self.checker.created.insert(name),
                    Err(Error::OutcomeUnknown(_)) => {}
                    Err(_) => _ = self.checker.never_created.insert(name),
                }
            }
            Client::Dropping(name, receipt) if let Some(outcome) = outcome(&receipt) => {
                self.checker.dropped.extend(outcome.ok().map(|()| name));
            }
            waiting => return Ok(Some(waiting)),
        }
        Ok(None)
    }

    fn commit(&mut self, node: MemberId, mut writer: Reader, min_length: usize) -> Option<Client> {
        let (seen, database) = (lists::items(&writer).ok()?, writer.database().copy_id());
        let append = Append {
            database,
            position: seen.len(),
            item: self.new_item(),
        };
        let receipt = match self.random.u8(..100) {
            ..10 => {
                let receipts = [writer.leadership_check(), writer.database().tip_receipt()];
                let receipts = Vec::from_iter(receipts.into_iter().flatten());
                receipts.iter().for_each(|receipt| start_waiting(receipt));
                return Some(Client::Confirming {
                    database,
                    seen,
                    min_length,
                    receipts,
                });
            }
            10..12 => lists::append_by_install(&mut writer, append.item, &mut self.random),
            choice => {
                let request = (choice < 40)
                    .then(|| self.watch_from_elsewhere(node, append))
                    .flatten();
                lists::append(&mut writer, append.item, request, &mut self.random)
            }
        };
        Some(Client::Committing(append, receipt.ok()?))
    }

    fn watch_from_elsewhere(&mut self, leader: MemberId, append: Append) -> Option<RequestId> {
        let origin = self
            .random
            .choice(self.running())
            .filter(|&origin| origin != leader)?;
        let watch = self
            .shard(origin)
            .watch_request(self.server(origin).replica.report().term);
        let id = watch.id();
        self.server_mut(origin)
            .clients
            .push(Client::Watching(append, watch));
        Some(id)
    }

    fn record_outcome(&mut self, append: Append, outcome: dolerite_store::Result<()>) -> Checked {
        match outcome {
            Ok(()) => {
                self.count("acknowledged");
                self.checker
                    .acknowledge(append.database, append.position, append.item)
            }
            Err(Error::OutcomeUnknown(_)) => {
                self.count("unknown");
                Ok(())
            }
            Err(_) => {
                self.count("refused");
                self.checker.refuse(append.database, append.item)
            }
        }
    }
}
