//! Replaces a shard's databases and log with a Raft snapshot. One manifest does it all, so a crash leaves either
//! the old shard or the new.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::ReceivedRaftSnapshot;
use crate::base_file::{BaseFile, map_with_room, staged_name};
use crate::catalog::Catalog;
use crate::manifest::Manifest;
use crate::shard::Shared;
use crate::{CopyId, Database, Mapping, Result};

/// An install takes three steps. Only a failure of the second, [`Install::persist`], leaves the shard unusable.
pub(crate) struct Install<'a> {
    shared: &'a Arc<Shared>,
    catalog: &'a Catalog,
    manifest: Manifest,
    files: BTreeMap<CopyId, Arc<BaseFile>>,
    /// A mapping for each database that the shard has already, whose open connections expect one.
    mappings: BTreeMap<CopyId, Arc<Mapping>>,
}

impl<'a> Install<'a> {
    /// Opens the snapshot's files. On success they belong to the install, since even a failed write may leave a
    /// manifest that names them.
    pub fn prepare(
        shared: &'a Arc<Shared>,
        catalog: &'a Catalog,
        snapshot: &mut ReceivedRaftSnapshot,
    ) -> Result<Self> {
        let mut files = BTreeMap::new();
        let mut mappings = BTreeMap::new();
        for (&id, record) in &snapshot.databases {
            let handle = shared.staging.open(&staged_name(record.file))?;
            let hashes = &snapshot.hashes[&record.file];
            files.insert(
                id,
                BaseFile::measured(record.file, handle.inode()?, &record.saved, hashes),
            );
            if catalog.by_id(id).is_some() {
                mappings.insert(id, map_with_room(&handle, record.saved.file_size())?);
            }
        }

        let databases = Vec::from_iter(std::mem::take(&mut snapshot.databases).into_values());
        let (present, obsolete) = catalog.with_obsolete_files();
        let old_names = present.iter().map(|database| database.name().to_owned());
        let mut dropped: BTreeSet<String> = old_names.chain(obsolete.names).collect();
        for record in &databases {
            dropped.remove(&record.name);
        }
        let next_index = snapshot.position.index + 1;
        let manifest = Manifest {
            needed: next_index..next_index,
            databases,
            dropped: Vec::from_iter(dropped),
            kept_from: next_index,
            membership: snapshot.position.membership.clone(),
            log_reset: Some(shared.log.plan_reset(snapshot.position.term)),
        };
        Ok(Self {
            shared,
            catalog,
            manifest,
            files,
            mappings,
        })
    }

    /// Syncs the manifest, and only then empties the log (invariant 7).
    pub fn persist(&self) -> Result<()> {
        self.manifest.write(&self.shared.folder)?;
        let reset = self.manifest.log_reset.expect("`prepare` has planned it");
        self.shared.log.reset(self.manifest.needed.start, reset)
    }

    /// Shows readers the snapshot's databases. Sessions on a database that the shard had before carry on.
    pub fn publish(mut self) {
        let index = self.manifest.needed.start - 1;
        for database in self.catalog.all() {
            if !self.files.contains_key(&database.copy_id()) {
                self.catalog.publish_drop(&database, true, index..=index);
            }
        }
        for record in self.manifest.databases {
            let file = self.files[&record.id].clone();
            if let Some(database) = self.catalog.by_id(record.id) {
                let mapping = self.mappings.remove(&record.id);
                self.catalog.publish_install(
                    &database,
                    &file,
                    record.saved,
                    mapping,
                    index..=index,
                );
            } else {
                let database =
                    Database::new(self.shared, record.id, &record.name, file, record.saved);
                self.catalog.publish_creation(&database, index..=index);
            }
        }
    }
}
