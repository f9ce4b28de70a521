//! Checks what clients are told against the server's promises.
//!
//! Each database holds a list, to which clients append values that are never used twice. The position of a value in the
//! list is its place in the serial order, so strict serializability needs no search:
//!
//! 1. A position has one value, and a value has one position, for ever. A lost write breaks the first half, and a write
//!    that runs twice the second.
//! 2. An operation sees a list at least as long as any that a completed operation had seen or made before it began.
//! 3. A transaction's values directly follow the end of the list that it has read.
//! 4. A value that was refused with "retry" or "fix", or rolled back, is never seen.

use std::collections::{BTreeMap, BTreeSet};

pub type Checked = Result<(), String>;

/// One item of a list. Positions start at 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item {
    pub position: i64,
    pub value: i64,
}

#[derive(Default)]
pub struct History {
    value_at: BTreeMap<i64, i64>,
    position_of: BTreeMap<i64, i64>,
    /// The values that have been sent to this list, whatever became of them.
    attempted: BTreeSet<i64>,
    refused: BTreeSet<i64>,
}

impl History {
    /// The length that an operation which begins now must see at least.
    pub fn known_length(&self) -> i64 {
        self.value_at
            .last_key_value()
            .map_or(0, |(position, _)| *position)
    }

    pub fn attempt(&mut self, value: i64) {
        self.attempted.insert(value);
    }

    pub fn refuse(&mut self, value: i64) -> Checked {
        self.refused.insert(value);
        match self.position_of.get(&value) {
            Some(position) => Err(format!("refused write: {value} was seen at {position}")),
            None => Ok(()),
        }
    }

    /// Records a read of the list's last items, the newest first. `known_length` is from when the read began.
    pub fn read(&mut self, known_length: i64, items: &[Item]) -> Checked {
        let length = items.first().map_or(0, |item| item.position);
        if length < known_length {
            return Err(format!(
                "stale read: it saw {length} items, after {known_length} had been seen"
            ));
        }
        if !items
            .iter()
            .zip(0..)
            .all(|(item, age)| item.position == length - age)
        {
            return Err(format!("lost write: there is a gap in {items:?}"));
        }
        items.iter().try_for_each(|&item| self.observe(item))
    }

    /// Records an acknowledged transaction that has appended `items`, after it has `read` the list, if it has.
    pub fn commit(&mut self, known_length: i64, read: Option<&[Item]>, items: &[Item]) -> Checked {
        let Some(first) = items.first() else {
            return Ok(());
        };
        if first.position <= known_length {
            return Err(format!(
                "lost write: {first:?} was appended after {known_length} items had been seen"
            ));
        }
        let length = read.map_or(first.position - 1, |read| {
            read.first().map_or(0, |item| item.position)
        });
        if !items
            .iter()
            .zip(1..)
            .all(|(item, offset)| item.position == length + offset)
        {
            return Err(format!(
                "not serializable: a transaction read {read:?}, and appended {items:?}"
            ));
        }
        read.into_iter()
            .flatten()
            .chain(items)
            .try_for_each(|&item| self.observe(item))
    }

    fn observe(&mut self, Item { position, value }: Item) -> Checked {
        let first_value = *self.value_at.entry(position).or_insert(value);
        let first_position = *self.position_of.entry(value).or_insert(position);
        if first_value != value {
            Err(format!(
                "lost write: position {position} held {first_value}, and now {value}"
            ))
        } else if first_position != position {
            Err(format!(
                "repeated write: {value} is at {first_position} and at {position}"
            ))
        } else if self.refused.contains(&value) {
            Err(format!("refused write: {value} is at {position}"))
        } else if !self.attempted.contains(&value) {
            Err(format!(
                "misdirected write: {value} was never sent to this database"
            ))
        } else {
            Ok(())
        }
    }
}
