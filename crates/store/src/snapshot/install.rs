//! Replaces a shard's databases and log with a snapshot. One manifest does it all, so a crash leaves either
//! the old shard or the new.

use std::collections::{BTreeMap, BTreeSet};

use super::ReceivedSnapshot;
use crate::base_file::{BaseFile, map_with_room, staged_name};
use crate::group::Group;
use crate::manifest::{Listing, Manifest};
use crate::{Database, Error, Result, Shard};

impl Shard {
    /// Nobody may append to the log meanwhile. Returns false if it has to wait for a writer of an earlier
    /// reign. Sessions on databases that the snapshot has too carry on. After an error it can be tried
    /// again, unless the shard has halted.
    pub fn install_snapshot(&self, snapshot: &mut ReceivedSnapshot) -> Result<bool> {
        self.check()?;
        let mut checkpointer = self.checkpointer.lock();
        let mut applier = self.applier.lock();
        applier.stop_leading();
        let present = self.databases();
        if !present.iter().all(|database| database.is_at_rest()) {
            return Ok(false);
        }
        applier.forget_gathered();
        checkpointer.forget_targets();
        let shared = &self.shared;
        let (mut files, mut mappings) = (BTreeMap::new(), BTreeMap::new());
        for Listing {
            id, file, saved, ..
        } in snapshot.databases.values()
        {
            let handle = shared.staging.open(&staged_name(*file))?;
            let hashes = &snapshot.hashes[file];
            files.insert(
                *id,
                BaseFile::measured(*file, handle.inode()?, saved, hashes),
            );
            // Its connections may be open, and expect a mapping.
            if self.catalog.by_id(*id).is_some() {
                mappings.insert(*id, map_with_room(&handle, saved.file_size())?);
            }
        }

        let (index, term) = (snapshot.position.index, snapshot.position.term);
        let manifest = self.manifest_for(snapshot);
        let fresh_start = manifest.fresh_start.expect("it was just made");
        let mut applying = shared.applying.lock();
        let written = manifest.write(&shared.folder);
        if let Err(error) = written.and_then(|()| shared.log.reset(index + 1, fresh_start)) {
            applying.failed_install = Some(error.clone());
            drop((applying, applier));
            self.halt(&format!(
                "it cannot install a snapshot, so restart it: {error}"
            ));
            return Err(error);
        }

        let publish = |database: &_, group: Group, state| {
            self.catalog.publish(database, &group, state, index..=index);
            group.receipt.settle(Ok(()));
        };
        for database in present
            .iter()
            .filter(|one| !mappings.contains_key(&one.copy_id()))
        {
            let (group, state) = database.adopt_drop(true);
            publish(database, group, state);
        }
        for Listing {
            id, name, saved, ..
        } in manifest.databases
        {
            let file = files[&id].clone();
            if let Some(database) = self.catalog.by_id(id) {
                publish(
                    &database,
                    database.adopt_file(&file, saved, mappings.remove(&id)),
                    saved,
                );
            } else {
                let database = Database::new(shared, id, &name, file, saved);
                publish(&database, database.adopt_own_head(saved), saved);
            }
        }
        applying.membership = manifest.membership;
        applier.skip_to(index, term);
        drop(applying);
        applier.give_up_doubts(Error::NoMajority);
        shared.replication.give_up_requests(Error::NoMajority);
        shared.replication.note_applied(index, term, &[]);
        Ok(true)
    }

    /// The snapshot's files belong to the manifest from now on, since even a failed write may leave it.
    fn manifest_for(&self, snapshot: &mut ReceivedSnapshot) -> Manifest {
        let databases = Vec::from_iter(std::mem::take(&mut snapshot.databases).into_values());
        let (present, leftovers) = self.catalog.with_leftovers();
        let old_names = present.iter().map(|database| database.name().to_owned());
        let mut dropped: BTreeSet<String> = old_names.chain(leftovers.names).collect();
        for listing in &databases {
            dropped.remove(&listing.name);
        }
        let next_index = snapshot.position.index + 1;
        Manifest {
            needed: next_index..next_index,
            databases,
            dropped: Vec::from_iter(dropped),
            kept_from: next_index,
            membership: snapshot.position.membership.clone(),
            fresh_start: Some(self.shared.log.plan_reset(snapshot.position.term)),
        }
    }
}
