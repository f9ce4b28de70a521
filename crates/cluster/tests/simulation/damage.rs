//! Disks that return other bytes than they were given, or none: in logs, manifests and watermarks, and
//! by way of `pages` in base files and their hashes.
//!
//! One node at a time is the victim, so that a good copy of everything exists. A write that a disk loses in the
//! last second before a power cut cannot be told from a torn one, so the watermark is synced after each fault.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use dolerite_cluster::{NodeId, open_stored_shards};
use dolerite_simdisk::{Action, SimDisk, Step, Verdict};
use dolerite_store::disk::Disk;
use dolerite_store::{Options, Shard, verify};
use fastrand::Rng;
use parking_lot::Mutex;

use crate::ledger::Checked;
use crate::node::Trouble;
use crate::pages::{harm_pages, has_saved_sound_pages};

pub const BASE_FILES: &str = "databases";
/// The simulation's own stand-in for the node reads this one, and could not tell an error from an empty page.
pub const SPARED_FILE: &str = "placements.db";

/// The node that may have damage.
#[derive(Clone, Copy)]
pub struct Victim {
    pub node: NodeId,
    /// A start finds whatever damage matters and has gone unnoticed.
    pub has_restarted: bool,
    /// A node that loses its log as well cannot know how it has voted, and needs an operator.
    pub lacks_watermark: bool,
}

impl Victim {
    pub fn new(node: NodeId) -> Self {
        Self {
            node,
            has_restarted: false,
            lacks_watermark: false,
        }
    }

    /// `shards` are its own.
    pub fn is_whole<'a>(&self, mut shards: impl Iterator<Item = &'a Arc<Shard>>) -> bool {
        self.has_restarted
            && shards.all(|shard| {
                shard.log().lost().is_none()
                    && has_saved_sound_pages(shard)
                    && shard.log().sync_watermark().is_ok()
            })
    }
}

#[derive(Clone, Copy)]
pub struct Lie {
    pub writes_before: u32,
    is_to_pages: bool,
    pub verdict: Verdict,
}

impl Lie {
    pub fn concerns(&self, step: &Step) -> bool {
        let is_in = |name| {
            step.path
                .parent()
                .is_some_and(|folder| folder.ends_with(name))
        };
        step.action == Action::Write
            && !step.path.ends_with(SPARED_FILE)
            && match self.is_to_pages {
                true => is_in(BASE_FILES) || is_in("hashes"),
                false => is_in("log") || step.path.ends_with("manifest.new"),
            }
    }
}

fn folder_of(shard: u32) -> PathBuf {
    Path::new("shards").join(shard.to_string())
}

/// Damages one of a shard's files now. Returns what it did, unless the disk got in the way.
pub fn harm(disk: &SimDisk, shard: u32, random: &mut Rng) -> Option<&'static str> {
    match random.u8(..5) {
        ..3 => harm_log(disk, shard, random),
        _ => harm_pages(disk, shard, random),
    }
}

fn harm_log(disk: &SimDisk, shard: u32, random: &mut Rng) -> Option<&'static str> {
    let folder = disk.root().join(folder_of(shard));
    let mut segments = disk.list(&folder.join("log")).ok()?;
    segments.retain(|name| name.ends_with(".log"));
    segments.sort();
    let path = match random.u8(..5) {
        0 => folder.join("manifest"),
        1 | 2 => folder.join("log").join(segments.last()?),
        _ => folder.join("log").join(random.choice(&segments)?),
    };
    harm_file(disk, &path, random)
}

pub fn harm_watermark(disk: &SimDisk, shard: u32, random: &mut Rng) -> Option<&'static str> {
    let path = disk.root().join(folder_of(shard)).join("watermark");
    harm_file(disk, &path, random).map(|_| "damaged watermarks")
}

pub fn harm_file(disk: &SimDisk, path: &Path, random: &mut Rng) -> Option<&'static str> {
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
pub fn plan_lie(trouble: &Mutex<Trouble>, random: &mut Rng) -> &'static str {
    let (what, verdict) = match random.bool() {
        true => ("lost writes", Verdict::Lose),
        false => ("misdirected writes", Verdict::Misdirect),
    };
    trouble.lock().lie = Some(Lie {
        writes_before: random.u32(..6),
        is_to_pages: random.u8(..3) == 0,
        verdict,
    });
    what
}

/// Call it after the log's writer has run, and before what it reports is acted on.
pub fn follow_lie(disk: &SimDisk, trouble: &Mutex<Trouble>, shard: &Shard, random: &mut Rng) {
    if std::mem::take(&mut trouble.lock().has_lied) {
        trouble.lock().failure = None;
        shard.log().sync_watermark().unwrap();
        if random.bool() {
            disk.drop_cache().unwrap();
        }
    }
}

/// The scrub must leave nothing for a start to find. `shards` are all that the disk has, from shard 0 on.
pub fn check_disk_is_whole(disk: &SimDisk, shards: &[Arc<Shard>]) -> Checked {
    for shard in shards {
        shard.checkpoint().map_err(|error| error.to_string())?;
        (0..40 * shards.len()).for_each(|_| shard.scrub_log());
    }
    let copy = SimDisk::new(&disk.after_power_cut(), 0).unwrap();
    let damaged = |error: String| format!("damage is left on a disk: {error}");
    let first = Shard::open(Arc::new(copy.clone()), copy.root(), 0, Options::default());
    let first = Arc::new(first.map_err(|error| damaged(error.to_string()))?);
    let others = open_stored_shards(&first).map_err(|error| damaged(error.to_string()))?;
    let others = others.into_values().filter_map(|(_, shard)| shard);
    for (found, shard) in [first].into_iter().chain(others).zip(shards) {
        for database in found.databases() {
            verify(&database).map_err(|error| damaged(error.to_string()))?;
        }
        if found.log().lost().is_some() || found.log().indexes().end != shard.log().indexes().end {
            return Err(damaged(format!("shard {} lacks entries", shard.number())));
        }
    }
    Ok(())
}
