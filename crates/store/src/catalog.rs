//! Which databases a shard has, and which files it no longer needs.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::base_file::{BaseFile, database_file_name};
use crate::commit_group::{CommitGroup, Operation};
use crate::database::Head;
use crate::shard::Shared;
use crate::{
    CommitNumber, CopyId, Database, Error, FileId, LogIndex, Mapping, Ownership, Receipt, Result,
    SealedFile, State, Term,
};

const MAX_NAME_LENGTH: usize = 63;

#[derive(Default)]
pub(crate) struct Catalog(Mutex<Inner>);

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
        return Err(Error::InvalidName(
            name.chars().take(2 * MAX_NAME_LENGTH).collect(),
        ));
    }
    Ok(())
}

impl Inner {
    fn insert(&mut self, database: Arc<Database>) {
        self.by_id.insert(database.copy_id(), database.clone());
        self.databases.insert(database.name().to_owned(), database);
    }
}

impl Catalog {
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

    pub fn with_obsolete_files(&self) -> (Vec<Arc<Database>>, ObsoleteFiles) {
        let inner = self.0.lock();
        let databases = inner.databases.values().cloned().collect();
        (databases, inner.obsolete.clone())
    }

    pub fn has_obsolete_files(&self) -> bool {
        let obsolete = &self.0.lock().obsolete;
        !obsolete.names.is_empty() || !obsolete.files.is_empty()
    }

    /// Forgets what an earlier call to [`Catalog::with_obsolete_files`] returned.
    pub fn forget(&self, removed: &ObsoleteFiles) {
        let obsolete = &mut self.0.lock().obsolete;
        obsolete.names.drain(..removed.names.len());
        obsolete.files.drain(..removed.files.len());
    }

    /// Empties the catalog, and returns the databases that it had.
    pub fn clear(&self) -> Vec<Arc<Database>> {
        std::mem::take(&mut *self.0.lock())
            .databases
            .into_values()
            .collect()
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
        let home = database_file_name(name);
        if !is_obsolete && shared.databases.contains(&home)? {
            return Err(Error::ForeignFile(shared.databases.path_of(&home)));
        }
        let (state, mapping) = (file.state, file.map()?);
        let file = file.into_base_file();
        let database = Database::new(shared, id, name, file, state);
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

    /// Publishes the creation of a new `database` that came from another node.
    pub fn publish_creation(&self, database: &Arc<Database>, entries: RangeInclusive<LogIndex>) {
        let state = database.state();
        let group = database.publisher().adopt(
            Head::clone(&database.durable_head()),
            Operation::Create(state),
        );
        self.publish_adopted(database, &group, state, entries);
    }

    /// Publishes a new base file that came from another node.
    pub fn publish_install(
        &self,
        database: &Arc<Database>,
        file: &Arc<BaseFile>,
        state: State,
        mapping: Option<Arc<Mapping>>,
        entries: RangeInclusive<LogIndex>,
    ) {
        let head = Head {
            mapping,
            ..Head::of_file(file, &state, &database.pins)
        };
        let group = database.publisher().adopt(head, Operation::Install(state));
        self.publish_adopted(database, &group, state, entries);
    }

    /// Publishes a drop that came from another node, and returns its commit number. With `may_have_moved`, the
    /// database's sessions are sent to look for it elsewhere.
    pub fn publish_drop(
        &self,
        database: &Arc<Database>,
        may_have_moved: bool,
        entries: RangeInclusive<LogIndex>,
    ) -> CommitNumber {
        let mut head = database.durable_head().after_drop(&database.pins);
        if may_have_moved {
            head.ownership = Ownership::Departed;
        }
        let state = State {
            commit: head.commit,
            ..database.state()
        };
        let group = database.publisher().adopt(head, Operation::Drop);
        self.publish_adopted(database, &group, state, entries);
        state.commit
    }

    fn publish_adopted(
        &self,
        database: &Arc<Database>,
        group: &CommitGroup,
        state: State,
        entries: RangeInclusive<LogIndex>,
    ) {
        self.publish(database, group, state, entries);
        group.receipt.resolve(Ok(()));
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
            Operation::Install(_) => {
                group.parent.file.retire();
                database.shared.repairs.remove(database.copy_id());
                self.0.lock().obsolete.files.push(group.parent.file.id);
            }
            Operation::Drop => {
                group.parent.file.retire();
                database.shared.repairs.remove(database.copy_id());
                let mut inner = self.0.lock();
                inner.databases.remove(name);
                inner.by_id.remove(&database.copy_id());
                inner.obsolete.names.push(name.to_owned());
                inner.obsolete.files.push(group.parent.file.id);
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
