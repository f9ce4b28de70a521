//! Looks for damage to the log and the manifest while the server runs, when memory can still make up for it.
//!
//! A damaged segment is not repaired. The log goes on in a new one, and a checkpoint makes the old one obsolete.

use std::ops::Range;

use parking_lot::Mutex;

use super::format::{BLOCK, Batch, BatchHeader, SegmentHeader, padded_size};
use super::salvage::remove_replaced_files;
use super::{Log, is_damage};
use crate::checkpoint::Checkpointer;
use crate::folder::Folder;
use crate::manifest::{self, Manifest};
use crate::shard::Shared;
use crate::{Handle, Result};

/// One step reads this many bytes of log, divided among the node's shards.
const STEP_SIZE: u64 = 1 << 20;
const MIN_STEP_SIZE: u64 = 16 * BLOCK;
/// The manifest is read, and a finished pass over the log begun again, on one step in this many.
const STEPS_PER_ROUND: u64 = 4;

pub(crate) struct LogScrub {
    steps: u64,
    /// The segment and the offset that the pass under way has come to.
    cursor: Option<(u64, u64)>,
    has_seen_manifest: bool,
    is_failing: bool,
}

impl LogScrub {
    /// `folder` is the shard's own, which has its manifest.
    pub fn new(folder: &Folder) -> Result<Self> {
        Ok(Self {
            steps: 0,
            cursor: None,
            has_seen_manifest: folder.contains(manifest::NAME)?,
            is_failing: false,
        })
    }

    /// Call this about once a second. It syncs the watermark, checks that the manifest and each segment are there,
    /// reads some of them back, and makes any damaged one obsolete.
    pub fn step(&mut self, shared: &Shared, checkpointer: &Mutex<Checkpointer>) {
        // Both are tried, so that the failure of one does not keep the other from its work.
        let refreshed = shared.log.refresh_watermark();
        let outcome = refreshed.and(self.scrub_files(shared, checkpointer));
        let was_failing = std::mem::replace(&mut self.is_failing, outcome.is_err());
        if let (Err(error), false) = (outcome, was_failing) {
            tracing::warn!("the log cannot be checked or repaired for now: {error}");
        }
    }

    fn scrub_files(&mut self, shared: &Shared, checkpointer: &Mutex<Checkpointer>) -> Result<()> {
        let log = &shared.log;
        // No segment is purged, and no manifest written, while the checkpointer is locked.
        let mut checkpointer = checkpointer.lock();
        if shared.replication.check_running().is_err() || shared.is_new() {
            return Ok(());
        }
        let begins_round = self.steps.is_multiple_of(STEPS_PER_ROUND);
        self.steps += 1;
        let shards = shared.frames.shard_count();
        let cursor = self.cursor.take().or(begins_round.then_some((0, 0)));
        self.cursor = check_segments(log, cursor, MIN_STEP_SIZE.max(STEP_SIZE / shards))?;
        let is_log_damaged = log.leave_damaged_segment()?;
        match check_manifest(&shared.folder, begins_round) {
            Ok(()) => self.has_seen_manifest = true,
            Err(error) if is_damage(&error) => {
                checkpointer.write_manifest()?;
                // A new shard has not had a manifest yet, so nothing is wrong.
                if self.has_seen_manifest {
                    tracing::warn!("{error}; it was written from memory, and is sound again");
                }
            }
            Err(error) => return Err(error),
        }
        if is_log_damaged {
            checkpointer.pick_targets();
            checkpointer.save_targets(false)
        } else if log.lost().is_none() {
            remove_replaced_files(shared)
        } else {
            Ok(())
        }
    }
}

fn check_manifest(folder: &Folder, reads_it: bool) -> Result<()> {
    if !folder.contains(manifest::NAME)? {
        return Err(Manifest::missing(folder));
    }
    if reads_it {
        let file = folder.open(manifest::NAME)?;
        let bytes = file.read_uncached(0..file.size()?)?;
        Manifest::unseal(&file, &bytes)?;
    }
    Ok(())
}

/// Checks that each segment is there in full, and reads about `effort` bytes from `cursor` on. Returns where to go on,
/// unless that was the end.
fn check_segments(
    log: &Log,
    mut cursor: Option<(u64, u64)>,
    mut effort: u64,
) -> Result<Option<(u64, u64)>> {
    let segments = log.contents.lock().sound_segments();
    for (header, batches) in segments {
        let sequence = header.sequence;
        let mut check = || {
            let file = log.open_segment(sequence)?;
            if file.size()? < batches.end {
                return Err(file.damaged(file.size()?, "it has been cut short"));
            }
            let Some(at) = cursor.filter(|at| effort > 0 && at.0 <= sequence) else {
                return Ok(());
            };
            let mut offset = if at.0 == sequence { at.1 } else { 0 };
            if offset == 0 {
                let block = file.read_uncached(0..BLOCK)?;
                SegmentHeader::decode(&file, &block, sequence)?;
            }
            offset = offset.max(batches.start);
            let end = batches.end.min(offset + effort.next_multiple_of(BLOCK));
            effort = effort.saturating_sub(end - offset + BLOCK);
            offset = check_batches(&file, header, offset..end)?;
            cursor = Some(match offset < batches.end {
                true => (sequence, offset),
                false => (sequence + 1, 0),
            });
            Ok(())
        };
        match check() {
            Err(error) if is_damage(&error) => log.record_damage(sequence, None, &error),
            checked => checked?,
        }
    }
    Ok(cursor.filter(|_| effort == 0))
}

/// Checks the batches that start within `range`, and returns where the last ends.
fn check_batches(file: &Handle, header: SegmentHeader, range: Range<u64>) -> Result<u64> {
    let bytes = file.read_uncached(range.clone())?;
    let mut offset = range.start;
    while offset < range.end {
        let wrong = |_| file.damaged(offset, "a batch's checksum is wrong");
        let mut rest = bytes.slice((offset - range.start) as usize..);
        let batch = BatchHeader::decode(&rest, header.salt).map_err(wrong)?;
        let end = offset + padded_size(batch.records_size);
        if end > range.end {
            rest = file.read_uncached(offset..end)?;
        }
        Batch::decode(&rest, offset, header.salt).map_err(wrong)?;
        offset = end;
    }
    Ok(offset)
}
