//! Damage to base files and their hashes, and its repair, which a node's own threads would drive.

use std::sync::Arc;

use dolerite_simdisk::SimDisk;
use dolerite_store::disk::Disk;
use dolerite_store::{
    Database, Error, RepairReply, RepairRequest, RepairSource, Shard, repair, verify,
};
use fastrand::Rng;

use crate::damage::{BASE_FILES, SPARED_FILE, harm_file};

/// Damages a base file or a file of hashes now. Returns what it did, unless the disk got in the way.
pub fn harm_pages(disk: &SimDisk, shard: u32, random: &mut Rng) -> Option<&'static str> {
    let own = disk.root().join("shards").join(shard.to_string());
    let (what, folder) = match (random.u8(..4), shard) {
        (0, _) => ("damaged hashes", own.join("hashes")),
        (_, 0) => ("damaged base files", disk.root().join(BASE_FILES)),
        _ => ("damaged base files", own.join(BASE_FILES)),
    };
    let mut names = disk.list(&folder).ok()?;
    names.retain(|name| name != SPARED_FILE);
    names.sort();
    harm_file(disk, &folder.join(random.choice(names)?), random).map(|_| what)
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
        let copy = self.0.database_by_id(own.id()).ok_or("it has no copy")?;
        request.answer(&copy).map_err(|error| error.to_string())
    }
}

/// Makes one attempt. Returns whether it mended any page.
pub fn repair_from(shard: &Shard, peers: &[Arc<Shard>]) -> bool {
    let before = shard.damage().pages_repaired;
    let source = |peer: &Arc<Shard>| Box::new(Peer(peer.clone())) as Box<dyn RepairSource>;
    repair(shard, false, || peers.iter().map(source).collect());
    shard.damage().pages_repaired > before
}

/// Reads every page, which lists the damaged ones for repair.
pub fn has_sound_pages(shard: &Shard) -> bool {
    let databases = shard.databases();
    let failures = databases.iter().filter_map(|one| verify(one).err());
    failures.count() == 0 && !shard.has_damage()
}

/// Until a checkpoint, a sound page in memory may lie over a damaged one, which a restart would find again.
pub fn has_saved_sound_pages(shard: &Shard) -> bool {
    let is_saved = || shard.checkpoint().is_ok() && shard.bases().1 > shard.snapshot_index();
    has_sound_pages(shard) && is_saved() && has_sound_pages(shard)
}

/// A client may be told of damage, but is never given a wrong page. `None` if it was told.
pub fn unless_damaged<T>(read: dolerite_store::Result<T>) -> Result<Option<T>, String> {
    match read {
        Err(Error::DamagedPages(_)) => Ok(None),
        read => read.map(Some).map_err(|error| error.to_string()),
    }
}
