//! Keeping the cache within its size. A write makes room in its own transaction, so writes cannot outrun eviction.
//!
//! Expired keys go first. Then, as in the CLOCK algorithm, a hand moves through the rows of all databases in order, and evicts the keys
//! that were among the oldest quarter on its last round. If it meets none of those for a while, it takes
//! the oldest that it has met, so that no write waits long.

use std::collections::BTreeMap;

use dolerite_engine::{Result, Value};

use super::DATABASES;
use super::keyspace::{loaded, number};
use super::recency::Tick;
use super::transaction::Transaction;
use crate::{sql, statement};

/// The rows that the hand reads at a time.
const STRIDE: i64 = 64;
/// The most rows that the hand passes without evicting one.
const MAX_ROWS_PER_SEARCH: usize = 1024;
const OLDEST_SHARE: u64 = 4;
/// The most bytes that are written between two checks of the size, which plain SQL may be raising meanwhile.
const MAX_UNCHECKED_BYTES: u64 = 1 << 20;

pub(super) struct Evictor {
    /// The bytes that can be written before the size must be checked again.
    room: u64,
    /// The database and row id that the hand reads next.
    hand: (u8, i64),
    /// Keys last used at this time or before are evicted.
    cutoff: Tick,
    /// How many of the keys passed on this round were last used at each time.
    passed: BTreeMap<Tick, u64>,
    /// Keys that the hand has picked out, oldest last.
    picked: Vec<Candidate>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    last_use: Tick,
    database: u8,
    row_id: i64,
    hash: u64,
}

impl Default for Evictor {
    fn default() -> Self {
        Self {
            room: 0,
            hand: (0, i64::MIN),
            cutoff: 0,
            passed: BTreeMap::new(),
            picked: Vec::new(),
        }
    }
}

impl Evictor {
    /// Counts `bytes` as written, and returns whether the size must now be checked.
    pub fn is_due(&mut self, bytes: u64) -> bool {
        let left = self.room.checked_sub(bytes);
        self.room = left.unwrap_or_default();
        left.is_none()
    }

    /// Evicts until the cache fits, or until `enough` bytes have gone. Returns whether it stopped short of
    /// that, after `max_steps`.
    pub async fn make_room(
        &mut self,
        transaction: &mut Transaction<'_>,
        enough: u64,
        max_steps: usize,
    ) -> Result<bool> {
        let limit = transaction.cache.options.max_size;
        let mut size = measure(transaction).await?;
        let goal = limit.max(size.saturating_sub(enough));
        let (mut steps, mut may_have_expired) = (0, true);
        while size > goal && steps < max_steps {
            may_have_expired = may_have_expired && transaction.reclaim(STRIDE).await? > 0;
            if !may_have_expired && !self.evict_one(transaction).await? {
                // The totals have been changed by hand, or an application's trigger keeps the rows.
                break;
            }
            (size, steps) = (measure(transaction).await?, steps + 1);
        }
        let next_mark = if size > limit / 2 { limit } else { limit / 2 };
        self.room = next_mark.saturating_sub(size).min(MAX_UNCHECKED_BYTES);
        Ok(steps == max_steps)
    }

    /// Returns whether a key was evicted.
    async fn evict_one(&mut self, transaction: &mut Transaction<'_>) -> Result<bool> {
        loop {
            if self.picked.is_empty() {
                self.pick(transaction).await?;
                if self.picked.is_empty() {
                    return Ok(false);
                }
            } else if self.drop_if_stale(transaction).await? {
                continue;
            }
            let victim = self.picked.pop().expect("there is one");
            let Some(statements) = transaction.complete(victim.database).await? else {
                continue;
            };
            let row_id = [Value::Integer(victim.row_id)];
            let deleted = sql::run(transaction.session, &statements.evict, &row_id).await?;
            return Ok(deleted.changes > 0);
        }
    }

    /// A key that was picked earlier may have been used since, or its row id given to another.
    async fn drop_if_stale(&mut self, transaction: &mut Transaction<'_>) -> Result<bool> {
        let next = *self.picked.last().expect("there is one");
        let is_stale = candidates(transaction, (next.database, next.row_id), 1).await? != [next];
        Ok(self.picked.pop_if(|_| is_stale).is_some())
    }

    /// Moves the hand until it has found something, unless the cache is empty.
    async fn pick(&mut self, transaction: &mut Transaction<'_>) -> Result<()> {
        let (mut oldest, mut seen, mut databases_ended) = (None::<Candidate>, 0, 0);
        while self.picked.is_empty() && seen < MAX_ROWS_PER_SEARCH && databases_ended <= DATABASES {
            let found = candidates(transaction, self.hand, STRIDE).await?;
            seen += found.len();
            oldest = oldest.iter().chain(&found).min().copied();
            for &candidate in &found {
                match candidate.last_use <= self.cutoff {
                    true => self.picked.push(candidate),
                    false => *self.passed.entry(candidate.last_use).or_default() += 1,
                }
            }
            match found.last().and_then(|last| last.row_id.checked_add(1)) {
                Some(next) if found.len() as i64 == STRIDE => self.hand.1 = next,
                _ => {
                    databases_ended += 1;
                    self.enter_next_database();
                }
            }
        }
        self.picked
            .extend(oldest.filter(|_| self.picked.is_empty()));
        self.picked.sort_unstable_by(|a, b| b.cmp(a));
        Ok(())
    }

    fn enter_next_database(&mut self) {
        self.hand = ((self.hand.0 + 1) % DATABASES, i64::MIN);
        if self.hand.0 != 0 {
            return;
        }
        let passed = std::mem::take(&mut self.passed);
        let share = passed.values().sum::<u64>().div_ceil(OLDEST_SHARE);
        let mut older = 0;
        for (last_use, count) in passed {
            // The oldest time goes even if it is more than the share.
            if older > 0 && older + count > share {
                break;
            }
            (older, self.cutoff) = (older + count, last_use);
        }
    }
}

/// The bytes in all databases but those whose tables were dropped. Past half of the limit, this also starts
/// tracking when keys are used.
pub(super) async fn measure(transaction: &mut Transaction<'_>) -> Result<u64> {
    let query = statement!(
        "SELECT db, max(keys, 0), max(bytes, 0) FROM cache_usage WHERE db BETWEEN 0 AND ?1"
    );
    let (last, mut rows) = ([Value::Integer(i64::from(DATABASES) - 1)], Vec::new());
    sql::each_row(transaction.session, query, &last, |row| {
        rows.push([0, 1, 2].map(|column| number(row.get(column)) as u64));
        Ok(())
    })
    .await?;
    let (mut count, mut size) = (0_u64, 0_u64);
    for [database, keys, bytes] in rows {
        if transaction.complete(database as u8).await?.is_some() {
            (count, size) = (count.saturating_add(keys), size.saturating_add(bytes));
        }
    }
    if size > transaction.cache.options.max_size / 2 {
        transaction.cache.recency.start(count);
    }
    Ok(size)
}

async fn candidates(
    transaction: &mut Transaction<'_>,
    (database, start): (u8, i64),
    count: i64,
) -> Result<Vec<Candidate>> {
    let (cache, mut found) = (transaction.cache, Vec::new());
    if let Some(statements) = transaction.complete(database).await? {
        let range = [start, count].map(Value::Integer);
        sql::each_row(transaction.session, &statements.candidates, &range, |row| {
            let hash = cache.hash(database, &loaded(row.get(1)));
            found.push(Candidate {
                last_use: cache.recency.last_use(hash),
                database,
                row_id: number(row.get(0)),
                hash,
            });
            Ok(())
        })
        .await?;
    }
    Ok(found)
}
