//! Records what clients have been told, and fails as soon as any node contradicts it.

use std::collections::{BTreeMap, BTreeSet};

use dolerite_store::CopyId;

pub type Checked = Result<(), String>;

#[derive(Default)]
pub struct Checker {
    lists: BTreeMap<CopyId, List>,
    /// The items whose writers were told that they had not committed.
    refused: BTreeSet<u64>,
    /// The databases whose creation, or whose drop, was acknowledged.
    pub created: BTreeSet<String>,
    pub dropped: BTreeSet<String>,
    /// The databases whose creation was reported to have failed.
    pub never_created: BTreeSet<String>,
}

#[derive(Default)]
struct List {
    /// The longest list that any node has shown as durable.
    committed: Vec<u64>,
    /// A linearizable read that starts now must see at least this many items.
    min_length: usize,
    acknowledged: BTreeMap<usize, u64>,
}

impl Checker {
    pub fn min_length(&self, database: CopyId) -> usize {
        self.lists.get(&database).map_or(0, |list| list.min_length)
    }

    pub fn committed(&self) -> Vec<&Vec<u64>> {
        self.lists.values().map(|list| &list.committed).collect()
    }

    pub fn acknowledge(&mut self, database: CopyId, position: usize, item: u64) -> Checked {
        let list = self.lists.entry(database).or_default();
        list.min_length = list.min_length.max(position + 1);
        let rival = list.acknowledged.insert(position, item);
        match rival.or(list.committed.get(position).copied()) {
            Some(other) if other != item => {
                Err(format!("item {item} was acknowledged where {other} is"))
            }
            _ => Ok(()),
        }
    }

    pub fn refuse(&mut self, database: CopyId, item: u64) -> Checked {
        self.refused.insert(item);
        let list = self.lists.entry(database).or_default();
        match list.committed.contains(&item) || list.acknowledged.values().any(|&one| one == item) {
            true => Err(format!(
                "item {item} committed, but its writer was told that it had not"
            )),
            false => Ok(()),
        }
    }

    /// Checks a read that may be stale. Any durable list, however old, must be a prefix of every later one.
    pub fn observe(&mut self, database: CopyId, seen: &[u64]) -> Checked {
        let list = self.lists.entry(database).or_default();
        if let Some(position) = (list.committed.iter().zip(seen)).position(|(a, b)| a != b) {
            return Err(format!(
                "two nodes, or two moments, differ at item {position}"
            ));
        }
        for (position, &item) in seen.iter().enumerate().skip(list.committed.len()) {
            if self.refused.contains(&item) {
                return Err(format!(
                    "item {item} is there, but its writer was told that it was not"
                ));
            }
            if list
                .acknowledged
                .get(&position)
                .is_some_and(|&other| other != item)
            {
                return Err(format!("the acknowledged item at {position} was lost"));
            }
            list.committed.push(item);
        }
        Ok(())
    }

    /// Checks a linearizable read. `min_length` is what [`Checker::min_length`] returned when the read began.
    pub fn observe_linearizably(
        &mut self,
        database: CopyId,
        seen: &[u64],
        min_length: usize,
    ) -> Checked {
        self.observe(database, seen)?;
        let list = self.lists.entry(database).or_default();
        list.min_length = list.min_length.max(seen.len());
        match seen.len() >= min_length {
            true => Ok(()),
            false => Err(format!(
                "a stale read saw {} items of {min_length}",
                seen.len()
            )),
        }
    }
}
