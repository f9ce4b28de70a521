//! Disks that return other bytes than they were given, or none. This module damages logs, manifests and watermarks,
//! and `pages` damages base files and their hashes.
//!
//! One node at a time is the victim, so that a good copy of everything exists. A write that a disk loses in the
//! last second before a power cut cannot be told from a torn one, so the watermark is synced after each fault.

use std::path::Path;
use std::sync::Arc;

use dolerite_cluster::MemberId;
use dolerite_simdisk::{Action, SimDisk, Step, Verdict};
use dolerite_store::disk::Disk;
use dolerite_store::{Options, Shard, verify};
use fastrand::Rng;
use parking_lot::Mutex;

use crate::checker::Checked;
use crate::node::DiskFaults;
use crate::pages::{damage_pages, has_saved_sound_pages};

pub const SHARD_FOLDER: &str = "shards/0";
pub const BASE_FILES: &str = "databases";

/// The node that may have damage.
#[derive(Clone, Copy)]
pub struct Victim {
    pub node: MemberId,
    /// The node has restarted since it was last damaged, and so has found any damage that matters.
    pub has_restarted: bool,
    /// The node's watermark is damaged. If it lost its log as well, it could not know how it has voted, and would
    /// need an operator.
    pub lacks_watermark: bool,
}

impl Victim {
    pub fn new(node: MemberId) -> Self {
        Self {
            node,
            has_restarted: false,
            lacks_watermark: false,
        }
    }

    /// Whether the victim, whose shard this is, has repaired all of its damage.
    pub fn has_recovered(&self, shard: &Shard) -> bool {
        self.has_restarted
            && shard.log().lost().is_none()
            && has_saved_sound_pages(shard)
            && shard.log().sync_watermark().is_ok()
    }
}

/// A write that the disk will report as done, although it loses it or puts it in the wrong place.
#[derive(Clone, Copy)]
pub struct SilentFailure {
    pub writes_before: u32,
    is_to_pages: bool,
    pub verdict: Verdict,
}

impl SilentFailure {
    pub fn concerns(&self, step: &Step) -> bool {
        let is_in = |name| {
            step.path
                .parent()
                .is_some_and(|folder| folder.ends_with(name))
        };
        step.action == Action::Write
            && match self.is_to_pages {
                true => is_in(BASE_FILES) || is_in("hashes"),
                false => is_in("log") || step.path.ends_with("manifest.new"),
            }
    }
}

/// Damages one of the shard's files. Returns the kind of damage, or `None` if another disk fault prevented it.
pub fn damage_shard(disk: &SimDisk, random: &mut Rng) -> Option<&'static str> {
    match random.u8(..5) {
        ..3 => damage_log(disk, random),
        _ => damage_pages(disk, random),
    }
}

fn damage_log(disk: &SimDisk, random: &mut Rng) -> Option<&'static str> {
    let folder = disk.root().join(SHARD_FOLDER);
    let mut segments = disk.list(&folder.join("log")).ok()?;
    segments.retain(|name| name.ends_with(".log"));
    segments.sort();
    let path = match random.u8(..5) {
        0 => folder.join("manifest"),
        1 | 2 => folder.join("log").join(segments.last()?),
        _ => folder.join("log").join(random.choice(&segments)?),
    };
    damage_file(disk, &path, random)
}

pub fn damage_watermark(disk: &SimDisk, random: &mut Rng) -> Option<&'static str> {
    let path = disk.root().join(SHARD_FOLDER).join("watermark");
    damage_file(disk, &path, random).map(|_| "damaged watermarks")
}

pub fn damage_file(disk: &SimDisk, path: &Path, random: &mut Rng) -> Option<&'static str> {
    let bytes = std::fs::read(path).ok()?;
    // Most of a segment is padding.
    let start = random.usize(..=bytes.iter().rposition(|&byte| byte != 0)?);
    let offset = (start + bytes[start..].iter().position(|&byte| byte != 0)?) as u64;
    let (what, done) = match random.u8(..6) {
        0 | 1 => ("rotten bits", disk.rot(path, offset)),
        2 => ("unreadable sectors", disk.make_unreadable(path, offset)),
        3 => {
            let block = random.choice(Vec::from_iter(bytes.chunks(4096)))?;
            (
                "misplaced blocks",
                disk.overwrite(path, offset / 4096 * 4096, block),
            )
        }
        4 => {
            let cut =
                (disk.open(path)).and_then(|file| file.resize(offset).and_then(|()| file.sync()));
            ("cut files", cut)
        }
        _ => {
            let removed =
                (disk.remove(path)).and_then(|()| disk.sync_folder(path.parent().unwrap()));
            ("removed files", removed)
        }
    };
    done.ok().map(|()| what)
}

/// Has the disk lose or misdirect one of its next writes to a log or a manifest, or else to pages or hashes.
pub fn plan_silent_failure(disk_faults: &Mutex<DiskFaults>, random: &mut Rng) -> &'static str {
    let (what, verdict) = match random.bool() {
        true => ("lost writes", Verdict::Lose),
        false => ("misdirected writes", Verdict::Misdirect),
    };
    disk_faults.lock().silent_failure = Some(SilentFailure {
        writes_before: random.u32(..6),
        is_to_pages: random.u8(..3) == 0,
        verdict,
    });
    what
}

/// Syncs the watermark if a write has just failed silently. Call this after the log writer's step, and before its
/// report reaches the replica.
pub fn after_silent_failure(
    disk: &SimDisk,
    disk_faults: &Mutex<DiskFaults>,
    shard: &Shard,
    random: &mut Rng,
) {
    if std::mem::take(&mut disk_faults.lock().has_failed_silently) {
        disk_faults.lock().failure = None;
        shard.log().sync_watermark().unwrap();
        if random.bool() {
            disk.drop_cache().unwrap();
        }
    }
}

/// Checks that after a checkpoint and a scrub, a restart from `disk` finds no damage.
pub fn check_disk_is_whole(disk: &SimDisk, shard: &Shard) -> Checked {
    shard.checkpoint().map_err(|error| error.to_string())?;
    (0..40).for_each(|_| shard.scrub_log());
    let copy = SimDisk::new(&disk.after_power_cut(), 0).unwrap();
    let damaged = |error| format!("damage is left on a disk: {error}");
    let found = Shard::open(Arc::new(copy.clone()), copy.root(), 0, Options::default());
    let found = found.map_err(damaged)?;
    for database in found.databases() {
        verify(&database).map_err(damaged)?;
    }
    if found.log().lost().is_some() || found.log().indexes().end != shard.log().indexes().end {
        return Err("a disk lacks entries".into());
    }
    Ok(())
}
