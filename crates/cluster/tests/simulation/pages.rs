//! Damages base files and their hashes, and repairs them as a real node's background thread would.

use std::sync::Arc;

use dolerite_simdisk::SimDisk;
use dolerite_store::disk::Disk;
use dolerite_store::history::start_base_backup;
use dolerite_store::{
    Database, Error, RepairReply, RepairRequest, RepairSource, Shard, repair, verify,
};
use fastrand::Rng;

use crate::damage::{BASE_FILES, SHARD_FOLDER, damage_file};

/// Damages a base file or a file of hashes. Returns the kind of damage, or `None` if another fault prevented it.
pub fn damage_pages(disk: &SimDisk, random: &mut Rng) -> Option<&'static str> {
    let (what, folder) = match random.u8(..4) {
        0 => (
            "damaged hashes",
            disk.root().join(SHARD_FOLDER).join("hashes"),
        ),
        _ => ("damaged base files", disk.root().join(BASE_FILES)),
    };
    let mut names = disk.list(&folder).ok()?;
    names.sort();
    damage_file(disk, &folder.join(random.choice(names)?), random).map(|_| what)
}

struct Peer(Arc<Shard>);

impl RepairSource for Peer {
    fn name(&self) -> String {
        "a peer".to_owned()
    }

    fn fetch(
        &mut self,
        own: &Arc<Database>,
        request: &RepairRequest,
    ) -> Result<RepairReply, String> {
        let copy = self
            .0
            .database_by_id(own.copy_id())
            .ok_or("it has no copy")?;
        request.answer(&copy).map_err(|error| error.to_string())
    }
}

/// Makes one attempt at repair, and returns whether any page was repaired.
pub fn repair_from(shard: &Shard, peers: &[Arc<Shard>]) -> bool {
    let before = shard.repairs().report().pages_repaired;
    let source = |peer: &Arc<Shard>| Box::new(Peer(peer.clone())) as Box<dyn RepairSource>;
    repair(shard, false, || peers.iter().map(source).collect());
    shard.repairs().report().pages_repaired > before
}

/// Reads every page, which lists the damaged ones for repair.
pub fn has_sound_pages(shard: &Shard) -> bool {
    let databases = shard.databases();
    let failures = databases.iter().filter_map(|one| verify(one).err());
    failures.count() == 0 && !shard.repairs().has_damage()
}

/// Whether the pages on disk are sound too. Until a checkpoint, a sound page in memory may hide a damaged one.
pub fn has_saved_sound_pages(shard: &Shard) -> bool {
    let is_saved = || {
        shard.checkpoint().is_ok()
            && start_base_backup(shard).1 > shard.state_machine().snapshot_index()
    };
    has_sound_pages(shard) && is_saved() && has_sound_pages(shard)
}

/// Returns `None` if the read reported damaged pages, which is allowed. Any other error fails the simulation.
pub fn unless_damaged<T>(read: dolerite_store::Result<T>) -> Result<Option<T>, String> {
    match read {
        Err(Error::DamagedPages(_)) => Ok(None),
        read => read.map(Some).map_err(|error| error.to_string()),
    }
}
