//! Which databases a shard has, and which files it no longer needs.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::base_file::home_name;
use crate::group::{Group, Work};
use crate::shard::Shared;
use crate::{CopyId, Database, Error, FileId, LogIndex, Receipt, Result, SealedFile, State, Term};

const MAX_NAME_LENGTH: usize = 63;

#[derive(Default)]
pub(crate) struct Catalog(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    /// Those whose creation is durable, and whose drop is not.
    databases: BTreeMap<String, Arc<Database>>,
    by_id: HashMap<CopyId, Arc<Database>>,
    being_created: BTreeMap<String, Receipt>,
    leftovers: Leftovers,
}

/// Files to remove once a manifest without them is synced (invariant 7).
#[derive(Clone, Default)]
pub(crate) struct Leftovers {
    /// Names of dropped databases.
    pub names: Vec<String>,
    /// Ids of files that may still be staged, or have a file of hashes.
    pub files: Vec<FileId>,
}

/// A name is part of a path, so it may hold nothing that a file system gives a meaning to.
pub fn check_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    let is_valid = (1..=MAX_NAME_LENGTH).contains(&name.len())
        && name.bytes().all(is_allowed)
        && !name.starts_with(['-', '.']);
    let invalid = || Error::InvalidName(name.chars().take(2 * MAX_NAME_LENGTH).collect());
    is_valid.then_some(()).ok_or_else(invalid)
}

impl Inner {
    fn insert(&mut self, database: Arc<Database>) {
        self.by_id.insert(database.copy_id(), database.clone());
        self.databases.insert(database.name().to_owned(), database);
    }
}

impl Catalog {
    pub fn new(databases: impl Iterator<Item = Arc<Database>>, leftovers: Leftovers) -> Self {
        let mut inner = Inner {
            leftovers,
            ..Inner::default()
        };
        databases.for_each(|database| inner.insert(database));
        Self(Mutex::new(inner))
    }

    pub fn by_id(&self, id: CopyId) -> Option<Arc<Database>> {
        self.0.lock().by_id.get(&id).cloned()
    }

    pub fn get(&self, name: &str) -> Option<Arc<Database>> {
        self.0.lock().databases.get(name).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Database>> {
        self.0.lock().databases.values().cloned().collect()
    }

    pub fn with_leftovers(&self) -> (Vec<Arc<Database>>, Leftovers) {
        let inner = self.0.lock();
        let databases = inner.databases.values().cloned().collect();
        (databases, inner.leftovers.clone())
    }

    pub fn has_leftovers(&self) -> bool {
        let leftovers = &self.0.lock().leftovers;
        !leftovers.names.is_empty() || !leftovers.files.is_empty()
    }

    /// Forgets what an earlier call to [`Catalog::with_leftovers`] returned.
    pub fn forget(&self, removed: &Leftovers) {
        let leftovers = &mut self.0.lock().leftovers;
        leftovers.names.drain(..removed.names.len());
        leftovers.files.drain(..removed.files.len());
    }

    /// Returns the databases that there were.
    pub fn clear(&self) -> Vec<Arc<Database>> {
        std::mem::take(&mut *self.0.lock())
            .databases
            .into_values()
            .collect()
    }

    pub fn create(
        &self,
        shared: &Arc<Shared>,
        (id, name): (CopyId, &str),
        file: SealedFile,
        term: Option<Term>,
    ) -> Result<Receipt> {
        check_name(name)?;
        let mut inner = self.0.lock();
        // Under the lock, which the end of a reign takes before it looks for what is queued.
        shared.replication.check_term(term)?;
        if inner.databases.contains_key(name) {
            return Err(Error::Exists(name.to_owned()));
        }
        if let Some(rival) = inner.being_created.get(name) {
            return Err(Error::BeingCreated(name.to_owned(), rival.clone()));
        }
        let is_leftover = inner.leftovers.names.iter().any(|dropped| dropped == name);
        let home = home_name(name);
        if !is_leftover && shared.databases.contains(&home)? {
            return Err(Error::ForeignFile(shared.databases.path_of(&home)));
        }
        let (state, mapping) = (file.state, file.map()?);
        let file = file.into_base_file();
        let database = Database::new(shared, id, name, file, state);
        let receipt = database.announce_creation(mapping)?;
        inner.being_created.insert(name.to_owned(), receipt.clone());
        Ok(receipt)
    }

    /// Shows everyone a group that `entries` have made durable. Its receipt is the caller's to settle.
    pub fn publish(
        &self,
        database: &Arc<Database>,
        group: &Group,
        state: State,
        entries: RangeInclusive<LogIndex>,
    ) {
        database.publish(group, state, *entries.start(), *entries.end());
        self.follow(database, group);
        (database.shared.bytes_committed).fetch_add(group.size(), SeqCst);
        database.prune(group);
    }

    fn follow(&self, database: &Arc<Database>, group: &Group) {
        let name = database.name();
        match group.work {
            Work::Pages { .. } => {}
            Work::Create(_) => {
                let mut inner = self.0.lock();
                inner.being_created.remove(name);
                inner.insert(database.clone());
            }
            Work::Install(_) => {
                group.parent.file.retire();
                database.shared.damage.remove(database.copy_id());
                self.0.lock().leftovers.files.push(group.parent.file.id);
            }
            Work::Drop => {
                group.parent.file.retire();
                database.shared.damage.remove(database.copy_id());
                let mut inner = self.0.lock();
                inner.databases.remove(name);
                inner.by_id.remove(&database.copy_id());
                inner.leftovers.names.push(name.to_owned());
                inner.leftovers.files.push(group.parent.file.id);
            }
        }
    }

    /// Follows a group that will never be published.
    pub fn abandon(&self, database: &Database, group: &Group) {
        if let Work::Create(_) = group.work {
            self.0.lock().being_created.remove(database.name());
        }
    }
}
