//! Which databases a shard has, and which files it no longer needs.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::base_file::database_file_name;
use crate::commit_group::{CommitGroup, Operation};
use crate::shard::Shared;
use crate::{CopyId, Database, Error, FileId, LogIndex, Receipt, Result, SealedFile, State, Term};

const MAX_NAME_LENGTH: usize = 63;

#[derive(Default)]
pub(crate) struct DatabaseList(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    /// The databases whose creation is durable, and whose drop is not.
    databases: BTreeMap<String, Arc<Database>>,
    by_id: HashMap<CopyId, Arc<Database>>,
    being_created: BTreeMap<String, Receipt>,
    obsolete: ObsoleteFiles,
}

/// Files to remove once a manifest without them is synced (invariant 7).
#[derive(Clone, Default)]
pub(crate) struct ObsoleteFiles {
    /// The names of dropped databases.
    pub names: Vec<String>,
    /// The base files that may still be in `staging/`, or may still have a file of page hashes.
    pub files: Vec<FileId>,
}

/// A name is part of a path, so it may hold nothing that a file system gives a meaning to.
pub fn check_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    let is_valid = (1..=MAX_NAME_LENGTH).contains(&name.len())
        && name.bytes().all(is_allowed)
        && !name.starts_with(['-', '.']);
    if !is_valid {
        let shown = name.chars().take(2 * MAX_NAME_LENGTH).collect();
        return Err(Error::InvalidName(shown));
    }
    Ok(())
}

impl Inner {
    fn insert(&mut self, database: Arc<Database>) {
        self.by_id.insert(database.copy_id(), database.clone());
        self.databases.insert(database.name().to_owned(), database);
    }
}

impl DatabaseList {
    pub fn new(databases: impl Iterator<Item = Arc<Database>>, obsolete: ObsoleteFiles) -> Self {
        let mut inner = Inner {
            obsolete,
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

    /// Counts the databases with commits that their base files lack.
    pub fn count_unsaved(&self) -> usize {
        let progress = self.all().into_iter().map(|database| database.progress());
        progress
            .filter(|it| it.uncheckpointed_from.is_some())
            .count()
    }

    pub fn with_obsolete_files(&self) -> (Vec<Arc<Database>>, ObsoleteFiles) {
        let inner = self.0.lock();
        let databases = inner.databases.values().cloned().collect();
        (databases, inner.obsolete.clone())
    }

    pub fn has_obsolete_files(&self) -> bool {
        let obsolete = &self.0.lock().obsolete;
        !obsolete.names.is_empty() || !obsolete.files.is_empty()
    }

    /// Forgets what an earlier call to [`DatabaseList::with_obsolete_files`] returned.
    pub fn forget(&self, removed: &ObsoleteFiles) {
        let obsolete = &mut self.0.lock().obsolete;
        obsolete.names.drain(..removed.names.len());
        obsolete.files.drain(..removed.files.len());
    }

    /// Empties the list of databases, and returns the databases that it had.
    pub fn clear(&self) -> Vec<Arc<Database>> {
        let inner = std::mem::take(&mut *self.0.lock());
        inner.databases.into_values().collect()
    }

    pub fn create(
        &self,
        shared: &Arc<Shared>,
        id: CopyId,
        name: &str,
        file: SealedFile,
        term: Option<Term>,
    ) -> Result<Receipt> {
        check_name(name)?;
        let mut inner = self.0.lock();
        // The term is checked under the lock, which a leader takes when it steps down before it discards what is
        // queued.
        shared.replication.check_term(term)?;
        if inner.databases.contains_key(name) {
            return Err(Error::Exists(name.to_owned()));
        }
        if let Some(rival) = inner.being_created.get(name) {
            return Err(Error::BeingCreated(name.to_owned(), rival.clone()));
        }
        let is_obsolete = inner.obsolete.names.iter().any(|dropped| dropped == name);
        let file_name = database_file_name(name);
        if !is_obsolete && shared.databases.contains(&file_name)? {
            return Err(Error::ForeignFile(shared.databases.path_of(&file_name)));
        }
        let mapping = file.map()?;
        let database = Database::new(file.base_file(id, name), file.state);
        file.keep();
        let receipt = database.writer().create_database(mapping)?;
        inner.being_created.insert(name.to_owned(), receipt.clone());
        Ok(receipt)
    }

    /// Shows readers a commit group that `entries` have made durable. The caller resolves its receipt afterwards.
    pub fn publish(
        &self,
        database: &Arc<Database>,
        group: &CommitGroup,
        state: State,
        entries: RangeInclusive<LogIndex>,
    ) {
        database.publisher().publish(group, state, entries);
        self.update(database, group);
        (database.shared.bytes_committed).fetch_add(group.size(), SeqCst);
        database.publisher().prune(group);
    }

    fn update(&self, database: &Arc<Database>, group: &CommitGroup) {
        let name = database.name();
        match group.operation {
            Operation::Pages { .. } => {}
            Operation::Create(_) => {
                let mut inner = self.0.lock();
                inner.being_created.remove(name);
                inner.insert(database.clone());
            }
            Operation::Install(_) | Operation::Drop => {
                group.parent.file.retire();
                database.shared.repairs.remove(database.copy_id());
                let mut inner = self.0.lock();
                inner.obsolete.files.push(group.parent.file.id);
                if group.view.is_dropped {
                    inner.databases.remove(name);
                    inner.by_id.remove(&database.copy_id());
                    inner.obsolete.names.push(name.to_owned());
                }
            }
        }
    }

    /// Frees the name that a commit group had reserved, if the group was a creation and will never be published.
    pub fn abandon(&self, database: &Database, group: &CommitGroup) {
        if let Operation::Create(_) = group.operation {
            self.0.lock().being_created.remove(database.name());
        }
    }
}
