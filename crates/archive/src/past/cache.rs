//! An LRU cache of past states, and of the base backups' copies that they are built on.

use std::collections::HashMap;
use std::sync::Arc;

use dolerite_store::history::PastState;
use dolerite_store::{CopyId, StagedFile};

use crate::format::BaseBackupName;
use crate::plan::{ReplayPlan, ReplayPosition, Target};
use crate::{Error, Point, Result};

/// The number of items is limited because each keeps a file open or mapped, however small it is.
const MAX_ITEMS: usize = 64;

pub(super) struct Cached {
    pub past: Arc<PastState>,
    pub database: CopyId,
    /// The point that was requested.
    pub point: Point,
    pub base_backup: BaseBackupName,
    /// The position from which replay can continue to a later state, if it can.
    pub reached: Option<ReplayPosition>,
}

enum Item {
    Base {
        base_backup: BaseBackupName,
        database: CopyId,
        file: Arc<StagedFile>,
        size: u64,
    },
    State(Cached),
}

impl Item {
    fn is_in_use(&self) -> bool {
        matches!(self, Self::State(cached) if Arc::strong_count(&cached.past) > 1)
    }
}

pub(super) struct Cache {
    limit: u64,
    /// The items, least recently used first.
    items: Vec<Item>,
}

/// A file counts once, however many items share it.
fn size_of<'a>(items: impl Iterator<Item = &'a Item>) -> u64 {
    let (mut files, mut changed) = (HashMap::new(), 0);
    for item in items {
        let (file, size) = match item {
            Item::Base { file, size, .. } => (file, *size),
            Item::State(Cached { past, .. }) => {
                changed += past.size();
                past.file()
            }
        };
        files.insert(Arc::as_ptr(file), size);
    }
    changed + files.values().sum::<u64>()
}

impl Cache {
    pub fn new(limit: u64) -> Self {
        Self {
            limit,
            items: Vec::new(),
        }
    }

    /// Finds the most recent item that `select` accepts, and marks it as used.
    fn touch<T>(&mut self, select: impl Fn(&Item) -> Option<T>) -> Option<T> {
        let mut items = self.items.iter().enumerate().rev();
        let (position, answer) =
            items.find_map(|(position, item)| Some((position, select(item)?)))?;
        self.items[position..].rotate_left(1);
        Some(answer)
    }

    pub fn find(&mut self, database: CopyId, point: Point) -> Option<Arc<PastState>> {
        self.touch(|item| match item {
            Item::State(one) if (one.database, one.point) == (database, point) => {
                Some(one.past.clone())
            }
            _ => None,
        })
    }

    pub fn base(&mut self, wanted: BaseBackupName, id: CopyId) -> Option<Arc<StagedFile>> {
        self.touch(|item| match item {
            Item::Base {
                base_backup,
                database,
                file,
                ..
            } if (*base_backup, *database) == (wanted, id) => Some(file.clone()),
            _ => None,
        })
    }

    /// Finds the cached state from which `plan` has the least left to replay.
    pub fn nearest_before(
        &mut self,
        database: CopyId,
        plan: &ReplayPlan,
    ) -> Option<(Arc<PastState>, ReplayPosition)> {
        // Earlier states would be built from the base backup's copy, so it is kept as long as the states are.
        self.base(plan.manifest.name, database);
        let on_the_way = self.items.iter().filter_map(|item| {
            let Item::State(one) = item else { return None };
            let reached = one.reached?;
            let is_before = match plan.target {
                Target::AtEnd => true,
                Target::At(time) => reached.time <= Some(time),
                Target::AtCommit {
                    commit, last_index, ..
                } => {
                    one.past.database().commit_number() <= commit
                        && reached.cursor.index - 1 <= last_index
                }
            };
            let is_same = (one.database, one.base_backup) == (database, plan.manifest.name);
            (is_same && is_before).then(|| (one.past.clone(), reached))
        });
        on_the_way.max_by_key(|(_, reached)| reached.cursor.index)
    }

    /// Fails if the states in use fill the cache. A single state is always allowed, whatever its size.
    pub fn check_room(&self) -> Result<()> {
        if size_of(self.items.iter().filter(|item| item.is_in_use())) < self.limit {
            Ok(())
        } else {
            Err(Error::CacheFull)
        }
    }

    pub fn add_base(
        &mut self,
        base_backup: BaseBackupName,
        database: CopyId,
        file: &Arc<StagedFile>,
        size: u64,
    ) {
        let file = file.clone();
        self.items.push(Item::Base {
            base_backup,
            database,
            file,
            size,
        });
        self.trim(1);
    }

    pub fn add(&mut self, cached: Cached) {
        let has_base = self.base(cached.base_backup, cached.database).is_some();
        self.items.push(Item::State(cached));
        self.trim(1 + usize::from(has_base));
    }

    /// Evicts items until the cache is within its limits, except those in use and the `newest` most recent.
    fn trim(&mut self, newest: usize) {
        while self.items.len() > MAX_ITEMS || size_of(self.items.iter()) > self.limit {
            let older = &self.items[..self.items.len() - newest];
            let Some(position) = older.iter().position(|item| !item.is_in_use()) else {
                break;
            };
            self.items.remove(position);
        }
    }
}
