//! Applies committed entries in order. The leader's own are in memory already, and only need publishing.
//!
//! A snapshot may have brought a database further than the entries that follow it. So a change is passed
//! over if its database has it already, or has been dropped since. Any other that does not fit shows that
//! this replica differs (invariant 9).

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::incoming::{Arrived, Incoming};
use super::reign::{Doubt, Reign};
use crate::catalog::Catalog;
use crate::entry::{Action, Change, Payload};
use crate::log::{Entry, EntryKind};
use crate::replay::{self, Fault};
use crate::shard::Shared;
use crate::{
    CopyId, Database, Error, LogIndex, MembershipEntry, Receipt, Result, Sequential, Term,
};

/// Bytes of entries to apply in one call, so that a long backlog lets checkpoints start.
const EFFORT: usize = 4 << 20;

pub(crate) struct Applier {
    shared: Arc<Shared>,
    catalog: Arc<Catalog>,
    /// That of the last entry applied.
    term: Term,
    /// By database, the commit of which only some parts are applied.
    unfinished: BTreeMap<CopyId, Unfinished>,
    reign: Option<Reign>,
    last_reign: Term,
    doubts: Vec<Doubt>,
}

#[derive(Default)]
struct Unfinished {
    entries: Vec<LogIndex>,
    /// What they add up to. It is made again from the log after a failure, a restart or a reign.
    gathered: Option<Incoming>,
}

/// What a change comes to, once nothing more can fail.
enum Prepared {
    Own,
    PassedOver,
    Part(Incoming),
    Whole(Box<Arrived>),
}

impl Applier {
    /// Picks up after the entries that recovery `replayed`, and applies those known to be committed.
    pub fn recover(
        shared: Arc<Shared>,
        catalog: Arc<Catalog>,
        replayed: Range<LogIndex>,
    ) -> Result<Self> {
        let log = shared.log.clone();
        let mut applier = Self {
            term: log.term(replayed.end - 1).unwrap_or_default(),
            shared,
            catalog,
            unfinished: BTreeMap::new(),
            reign: None,
            last_reign: Term::MIN,
            doubts: Vec::new(),
        };
        let last_term = Some(applier.term).filter(|&term| term > Term::MIN);
        for index in replayed
            .start
            .up_to(replayed.end)
            .filter(|&index| log.term(index) == last_term)
        {
            replay::read_entry(&log, index, |change| {
                applier.note_part(index, change, None);
                Ok(())
            })?;
        }
        applier.announce(applier.shared.log_end.get() - 1);
        while applier.shared.log_end.get() <= log.committed() {
            match applier.apply(log.committed()) {
                // The cluster will have it tried again.
                Err(error) if error.is_disk_full() => break,
                applied => applied?,
            };
        }
        Ok(applier)
    }

    pub fn apply(&mut self, committed: LogIndex) -> Result<bool> {
        self.shared.replication.check_running()?;
        let mut effort = 0;
        for index in self.shared.log_end.get().up_to(committed + 1) {
            let entry = self.shared.log.read(index)?;
            let applied = self.apply_entry(&entry);
            if !applied.map_err(|fault| fault.in_entry(&self.shared.log, index))? {
                return Ok(false);
            }
            effort += entry.payload.len();
            if effort >= EFFORT {
                break;
            }
        }
        Ok(true)
    }

    fn apply_entry(&mut self, entry: &Entry) -> std::result::Result<bool, Fault> {
        if entry.term != self.term {
            self.enter_term(entry.term);
        }
        let payload = match entry.kind {
            EntryKind::Changes => Payload::decode(&entry.payload)?,
            _ => Payload::default(),
        };
        let is_in_use = |change: &Change<'_>| {
            let database = self.catalog.by_id(change.database);
            database.is_some_and(|database| !database.is_at_rest())
        };
        if self.reign.is_none() && payload.changes.iter().any(is_in_use) {
            return Ok(false);
        }
        let prepared = payload.changes.iter().map(|change| self.prepare(change));
        let prepared = prepared.collect::<std::result::Result<Vec<_>, _>>()?;

        let shared = self.shared.clone();
        let mut applying = shared.applying.lock();
        let mut receipts = Vec::new();
        for (change, prepared) in payload.changes.iter().zip(prepared) {
            receipts.extend(self.take_effect(entry, change, prepared));
        }
        match (entry.kind, &mut self.reign, &mut applying.membership) {
            (EntryKind::Changes, Some(reign), _) => reign.note_applied_entry(),
            (EntryKind::MembershipEntry, _, Some(newer)) if newer.index >= entry.index => {}
            (EntryKind::MembershipEntry, _, membership) => {
                let (index, payload) = (entry.index, Bytes::copy_from_slice(&entry.payload));
                *membership = Some(MembershipEntry { index, payload });
            }
            _ => {}
        }
        self.announce(entry.index);
        drop(applying);
        (shared.replication).note_applied(entry.index, entry.term, &payload.requests);
        receipts.iter().for_each(|receipt| receipt.settle(Ok(())));
        Ok(true)
    }

    /// What an earlier leader left unfinished or uncommitted stays so for ever.
    fn enter_term(&mut self, term: Term) {
        self.stop_leading();
        self.term = term;
        self.unfinished.clear();
        for doubt in self.doubts.extract_if(.., |doubt| doubt.term < term) {
            doubt.receipt.settle(Err(Error::NotLeader));
        }
    }

    fn announce(&self, applied: LogIndex) {
        self.shared.log_end.set(applied + 1);
        let first_parts = self.unfinished.values().map(|commit| commit.entries[0]);
        let floor = first_parts.fold(applied + 1, Ord::min);
        self.shared.unpublished_from.set(floor);
    }

    fn prepare(&mut self, change: &Change<'_>) -> std::result::Result<Prepared, Fault> {
        if self.reign.is_some() {
            return Ok(Prepared::Own);
        }
        let (shared, id, action) = (&self.shared, change.database, &change.action);
        let database = self.catalog.by_id(id);
        if self.is_passed_over(change, database.as_deref()) {
            return Ok(Prepared::PassedOver);
        }
        let mut incoming = Incoming::default();
        match self
            .unfinished
            .get_mut(&id)
            .filter(|_| action.sequence() != Some(0))
        {
            Some(Unfinished { gathered, .. }) if gathered.is_some() => {
                incoming = gathered.take().unwrap_or_default();
            }
            Some(Unfinished { entries, .. }) => {
                for &index in &*entries {
                    replay::read_entry(&shared.log, index, |part| match part.database == id {
                        true => incoming.add(shared, database.as_ref(), &part.action),
                        false => Ok(()),
                    })?;
                }
            }
            None => {}
        }
        incoming.add(shared, database.as_ref(), action)?;
        Ok(match action.is_last() {
            true => Prepared::Whole(Box::new(incoming.finish(shared, id, database, action)?)),
            false => Prepared::Part(incoming),
        })
    }

    fn is_passed_over(&self, change: &Change<'_>, database: Option<&Database>) -> bool {
        let parts = (self.unfinished.get(&change.database)).map_or(0, |one| one.entries.len());
        match (&change.action, database) {
            // Its first parts came before the snapshot, which therefore has the whole of it.
            (Action::Chunk { sequence, .. }, _) => ![0, parts].contains(&(*sequence as usize)),
            (Action::Create { name, state, .. }, _) => {
                database.is_some()
                    || self.catalog.get(name).is_some()
                    || state.page_count > 0 && parts == 0
            }
            (_, None) => true,
            (Action::Pages(part), Some(database)) => part.state.commit <= database.commit_number(),
            (Action::Install { state, .. }, Some(database)) => {
                state.commit <= database.commit_number()
            }
            (Action::Drop, Some(_)) => false,
        }
    }

    /// Returns the receipt that the change fulfils.
    fn take_effect(
        &mut self,
        entry: &Entry,
        change: &Change<'_>,
        prepared: Prepared,
    ) -> Option<Receipt> {
        let (index, id) = (entry.index, change.database);
        let (gathered, arrived) = match prepared {
            Prepared::Part(incoming) => (Some(incoming), None),
            Prepared::Whole(arrived) => (None, Some(arrived)),
            Prepared::Own | Prepared::PassedOver => (None, None),
        };
        let entries = self.note_part(index, change, gathered)?..=index;
        if let Some(reign) = &mut self.reign {
            let own = reign.take_committed(id);
            (self.catalog).publish(&own.database, &own.group, own.state, entries);
            return Some(own.group.receipt);
        }
        let commit = arrived?.publish(&self.shared, &self.catalog, entries);
        let is_it = |one: &Doubt| (one.term, one.database, one.commit) == (entry.term, id, commit);
        let position = self.doubts.iter().position(is_it)?;
        Some(self.doubts.swap_remove(position).receipt)
    }

    /// If `change` completes a commit, returns the entry in which that began.
    fn note_part(
        &mut self,
        index: LogIndex,
        change: &Change<'_>,
        gathered: Option<Incoming>,
    ) -> Option<LogIndex> {
        let sequence = change.action.sequence();
        let earlier = self
            .unfinished
            .remove(&change.database)
            .filter(|_| sequence != Some(0));
        let mut entries = earlier.unwrap_or_default().entries;
        if change.action.is_last() {
            return Some(entries.first().copied().unwrap_or(index));
        }
        if sequence == Some(entries.len() as u32) {
            entries.push(index);
            (self.unfinished).insert(change.database, Unfinished { entries, gathered });
        }
        None
    }

    /// Goes on after a snapshot that ends with this entry.
    pub fn skip_to(&mut self, index: LogIndex, term: Term) {
        self.unfinished.clear();
        self.term = term;
        self.announce(index);
    }

    /// Lets go of the databases, which are about to be replaced.
    pub fn forget_gathered(&mut self) {
        (self.unfinished.values_mut()).for_each(|commit| commit.gathered = None);
    }
}

/// Leading.
impl Applier {
    pub fn begin_leading(&mut self, term: Term) -> bool {
        let may_begin = self.term == term && self.last_reign < term;
        if may_begin {
            (self.reign, self.last_reign) = (Some(Reign::new(term)), term);
            self.pause_leading(false);
        }
        may_begin
    }

    pub fn pause_leading(&mut self, is_paused: bool) {
        let replication = &self.shared.replication;
        let is_open = !is_paused && replication.check_running().is_ok();
        replication.set_reign(
            self.reign
                .as_ref()
                .map(|reign| reign.term)
                .filter(|_| is_open),
        );
    }

    pub fn is_at_rest(&mut self) -> bool {
        (self.reign.as_mut()).is_none_or(|reign| reign.is_at_rest(&self.shared))
    }

    pub fn next_proposals(&mut self) -> Vec<Bytes> {
        let reign = self.reign.as_mut();
        reign.map_or_else(Vec::new, |reign| reign.next_proposals(&self.shared))
    }

    pub fn stop_leading(&mut self) {
        if let Some(reign) = self.reign.take() {
            self.shared.replication.set_reign(None);
            self.doubts.extend(reign.end(&self.shared, &self.catalog));
        }
    }

    pub fn give_up_doubts(&mut self, cause: Error) {
        let unknown = Error::OutcomeUnknown(Arc::new(cause));
        for doubt in self.doubts.drain(..) {
            doubt.receipt.settle(Err(unknown.clone()));
        }
    }
}
