//! One connection's compiled statements, by their text.

use std::sync::Arc;

use hashbrown::HashTable;

use crate::authorizer::Precondition;
use crate::ffi::Key;
use crate::{Description, Statement};

const CAPACITY: usize = 128;
const LONGEST_TEXT: usize = 64 << 10;
const BUCKETS: usize = 64;
const TEXTS_PER_BUCKET: usize = 4;

pub(crate) struct Compiled {
    pub key: Key,
    pub statement: Statement,
    pub description: Arc<Description>,
    pub is_cacheable: bool,
    /// The index of the session's pragma that the statement sets.
    pub session_pragma: Option<usize>,
    pub precondition: Option<Box<Precondition>>,
}

/// A statement leaves the cache while it runs, so two cursors never share one.
pub(crate) struct StatementCache {
    entries: HashTable<(u64, Compiled)>,
    clock: u64,
    /// Parts of the hashes of texts seen lately. With one to a bucket, two texts that alternate could keep
    /// each other out for ever.
    recent: [[u32; TEXTS_PER_BUCKET]; BUCKETS],
}

impl StatementCache {
    pub fn new() -> Self {
        Self {
            entries: HashTable::new(),
            clock: 0,
            recent: [[0; TEXTS_PER_BUCKET]; BUCKETS],
        }
    }

    /// A text is cached only when it comes a second time, so that texts with literals in them evict nothing.
    pub fn admits(&mut self, statement: &Statement) -> bool {
        let (hash, tag) = (statement.hash(), (statement.hash() >> 32) as u32);
        let bucket = &mut self.recent[hash as usize % BUCKETS];
        let was_seen = bucket.contains(&tag);
        if !was_seen {
            bucket.rotate_right(1);
            bucket[0] = tag;
        }
        was_seen && statement.sql().len() <= LONGEST_TEXT
    }

    #[inline]
    pub fn take(&mut self, statement: &Statement) -> Option<Compiled> {
        let is_it = |(_, compiled): &(u64, Compiled)| compiled.statement == *statement;
        let entry = self.entries.find_entry(statement.hash(), is_it).ok()?;
        Some(entry.remove().0.1)
    }

    /// Returns the statement that has to make room, if any.
    #[inline]
    pub fn put(&mut self, compiled: Compiled) -> Option<Compiled> {
        self.clock += 1;
        let hash = |(_, compiled): &(u64, Compiled)| compiled.statement.hash();
        let entry = (self.clock, compiled);
        self.entries.insert_unique(hash(&entry), entry, hash);
        if self.entries.len() <= CAPACITY {
            return None;
        }
        let oldest = self.entries.iter().map(|(used_at, _)| *used_at).min()?;
        let mut evicted = self.entries.extract_if(|(used_at, _)| *used_at == oldest);
        evicted.next().map(|(_, compiled)| compiled)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Compiled> {
        self.entries.drain().map(|(_, compiled)| compiled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_two_texts_that_alternate_are_admitted() {
        let first = Statement::new("SELECT 'first'");
        for number in 0..2000 {
            let second = Statement::new(&format!("SELECT {number}"));
            let mut cache = StatementCache::new();
            let admitted = [&first, &second, &first, &second].map(|text| cache.admits(text));
            assert_eq!(admitted, [false, false, true, true], "{number}");
        }
    }
}
