//! Replaces a shard's databases and log with a Raft snapshot. One manifest does it all, so a crash leaves either
//! the old shard or the new.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::ReceivedRaftSnapshot;
use crate::Result;
use crate::base_file::{BaseFile, map_with_room, staged_name};
use crate::database_list::DatabaseList;
use crate::manifest::Manifest;
use crate::replication::ReplicatedCommit;
use crate::shard::Shared;

/// An install takes three steps. Only a failure of the second, [`Install::persist`], leaves the shard unusable.
pub(crate) struct Install<'a> {
    shared: &'a Arc<Shared>,
    database_list: &'a DatabaseList,
    manifest: Manifest,
    commits: Vec<ReplicatedCommit>,
}

impl<'a> Install<'a> {
    /// Opens the snapshot's files. On success they belong to the install, since even a failed write may leave a
    /// manifest that names them.
    pub fn prepare(
        shared: &'a Arc<Shared>,
        database_list: &'a DatabaseList,
        snapshot: &mut ReceivedRaftSnapshot,
    ) -> Result<Self> {
        // Drops come first, since a new database may have the name of one that is gone.
        let (present, obsolete) = database_list.with_obsolete_files();
        let mut commits = Vec::new();
        for database in &present {
            if !snapshot.databases.contains_key(&database.copy_id()) {
                commits.push(ReplicatedCommit::drop(database.clone(), true));
            }
        }
        for record in snapshot.databases.values() {
            let handle = shared.staging.open(&staged_name(record.file))?;
            let hashes = &snapshot.hashes[&record.file];
            let file = BaseFile::measured(shared, record, handle.inode()?, hashes);
            commits.push(match database_list.by_id(record.id) {
                Some(database) => {
                    // The database's sessions carry on, and expect a mapping.
                    let mapping = map_with_room(&handle, record.checkpointed.file_size())?;
                    ReplicatedCommit::install(database, &file, mapping, record.checkpointed)
                }
                None => ReplicatedCommit::creation(file, record.checkpointed),
            });
        }

        let databases = Vec::from_iter(std::mem::take(&mut snapshot.databases).into_values());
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
            database_list,
            manifest,
            commits,
        })
    }

    /// Syncs the manifest, and only then empties the log (invariant 7).
    pub fn persist(&self) -> Result<()> {
        self.manifest.write(&self.shared.folder)?;
        let reset = self.manifest.log_reset.expect("`prepare` has planned it");
        self.shared.log.reset(self.manifest.needed.start, reset)
    }

    /// Shows readers the snapshot's databases.
    pub fn publish(self) {
        let index = self.manifest.needed.start - 1;
        for commit in self.commits {
            commit.publish(self.database_list, index..=index);
        }
    }
}
