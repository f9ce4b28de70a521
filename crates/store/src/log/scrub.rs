//! Looks for damage to the log and the manifest while the server runs, when memory can still make up for it.
//!
//! A damaged segment is not mended. The log goes on in a new one, and a checkpoint makes the old one needless.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;

use super::format::{BLOCK, Batch, BatchHeader, SegmentHeader, padded_size, segment_name};
use super::{Log, is_damage};
use crate::folder::{Folder, failed};
use crate::manifest::{self, Manifest};
use crate::{Error, Result, Shard};

/// Bytes of log that one step reads, which a node's shards share.
const STEP_SIZE: u64 = 1 << 20;
const LEAST_STEP_SIZE: u64 = 16 * BLOCK;
/// The manifest is read, and a finished pass over the log begun again, on one step in this many.
const STEPS_PER_ROUND: u64 = 4;

pub(super) struct Scrub {
    steps: u64,
    /// The segment and the offset that the pass under way has come to.
    cursor: Option<(u64, u64)>,
    has_seen_manifest: bool,
    is_failing: bool,
}

impl Scrub {
    /// `folder` is the shard's.
    pub fn new(folder: &Folder) -> Result<Self> {
        Ok(Self {
            steps: 0,
            cursor: None,
            has_seen_manifest: folder.contains(manifest::NAME)?,
            is_failing: false,
        })
    }
}

impl Shard {
    /// Call it about once a second. It syncs the watermark, sees that the manifest and each segment are there,
    /// reads some of them back, and does away with the need for any that is damaged.
    pub fn scrub_log(&self) {
        let scrub = &mut *self.log().scrub.lock();
        // Neither may keep the other from its work.
        let outcome = self.log().refresh_watermark().and(self.scrub_files(scrub));
        let was_failing = std::mem::replace(&mut scrub.is_failing, outcome.is_err());
        if let Some(error) = outcome.err().filter(|_| !was_failing) {
            tracing::warn!("the log cannot be checked or repaired for now: {error}");
        }
    }

    fn scrub_files(&self, scrub: &mut Scrub) -> Result<()> {
        let (shared, log) = (&self.shared, self.log());
        // No segment is purged, and no manifest written, while this is held.
        let checkpointer = self.checkpointer.lock();
        if self.check().is_err() || self.is_new() {
            return Ok(());
        }
        let begins_round = scrub.steps.is_multiple_of(STEPS_PER_ROUND);
        scrub.steps += 1;
        let shards = shared.frames.sharers.load(SeqCst).max(1) as u64;
        let cursor = scrub.cursor.take().or(begins_round.then_some((0, 0)));
        scrub.cursor = log.check_segments(cursor, LEAST_STEP_SIZE.max(STEP_SIZE / shards))?;
        let is_log_damaged = log.leave_damaged_segment()?;
        match check_manifest(&shared.folder, begins_round) {
            Ok(()) => scrub.has_seen_manifest = true,
            Err(error) if is_damage(&error) => {
                checkpointer.record()?;
                // A new shard has had none yet.
                if scrub.has_seen_manifest {
                    tracing::warn!("{error}; it was written from memory, and is sound again");
                }
            }
            Err(error) => return Err(error),
        }
        drop(checkpointer);
        match log.lost() {
            _ if is_log_damaged => self.checkpoint(),
            None => self.remove_replaced_files(),
            Some(_) => Ok(()),
        }
    }
}

fn check_manifest(folder: &Folder, reads_it: bool) -> Result<()> {
    if !folder.contains(manifest::NAME)? {
        return Err(Manifest::missing(folder));
    }
    if reads_it {
        let file = folder.open(manifest::NAME)?;
        let bytes = read_from_disk(folder, manifest::NAME, 0..file.size()?)?;
        Manifest::unseal(&file, &bytes)?;
    }
    Ok(())
}

/// Reads past the kernel's cache, which would hide what a restart will find. `range` starts on a block.
fn read_from_disk(folder: &Folder, name: &str, range: Range<u64>) -> Result<Bytes> {
    let path = folder.path_of(name);
    let file = folder.disk().open(&path).map_err(failed("open", &path))?;
    file.bypass_cache();
    let (size, block) = ((range.end - range.start) as usize, BLOCK as usize);
    let mut buffer = vec![0; size.next_multiple_of(block) + block];
    let start = buffer.as_ptr().align_offset(block);
    let aligned = &mut buffer[start..][..size.next_multiple_of(block)];
    let mut count = 0;
    while count < size {
        count += match file.read_at(&mut aligned[count..], range.start + count as u64) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            read => read,
        }
        .map_err(failed("read", &path))?;
    }
    Ok(Bytes::from(buffer).slice(start..start + size))
}

impl Log {
    /// Sees that each segment is there in full, and reads about `effort` bytes from `cursor` on. Returns where to
    /// go on, unless that was the end.
    fn check_segments(
        &self,
        mut cursor: Option<(u64, u64)>,
        mut effort: u64,
    ) -> Result<Option<(u64, u64)>> {
        let segments = self.contents.lock().sound_segments();
        for (header, batches) in segments {
            let (sequence, name) = (header.sequence, segment_name(header.sequence));
            let mut check = || {
                let file = self.open_segment(sequence)?;
                if file.size()? < batches.end {
                    return Err(file.damaged(file.size()?, "it has been cut short"));
                }
                let Some(at) = cursor.filter(|at| effort > 0 && at.0 <= sequence) else {
                    return Ok(());
                };
                let mut offset = if at.0 == sequence { at.1 } else { 0 };
                if offset == 0 {
                    let block = read_from_disk(&self.folder, &name, 0..BLOCK)?;
                    SegmentHeader::decode(&file, &block, sequence)?;
                }
                offset = offset.max(batches.start);
                let end = batches.end.min(offset + effort.next_multiple_of(BLOCK));
                effort = effort.saturating_sub(end - offset + BLOCK);
                offset = self.check_batches(header, offset..end)?;
                cursor = Some(match offset < batches.end {
                    true => (sequence, offset),
                    false => (sequence + 1, 0),
                });
                Ok(())
            };
            match check() {
                Err(error) if is_damage(&error) => self.note_damage(sequence, None, &error),
                checked => checked?,
            }
        }
        Ok(cursor.filter(|_| effort == 0))
    }

    /// Checks the batches that start within `range`, and returns where the last ends.
    fn check_batches(&self, header: SegmentHeader, range: Range<u64>) -> Result<u64> {
        let name = segment_name(header.sequence);
        let (bytes, mut offset) = (
            read_from_disk(&self.folder, &name, range.clone())?,
            range.start,
        );
        while offset < range.end {
            let wrong = |_| Error::Damaged {
                path: self.folder.path_of(&name),
                offset,
                problem: "a batch's checksum is wrong".to_owned(),
            };
            let mut rest = bytes.slice((offset - range.start) as usize..);
            let batch = BatchHeader::decode(&rest, header.salt).map_err(wrong)?;
            let end = offset + padded_size(batch.records_size);
            if end > range.end {
                rest = read_from_disk(&self.folder, &name, offset..end)?;
            }
            Batch::decode(&rest, offset, header.salt).map_err(wrong)?;
            offset = end;
        }
        Ok(offset)
    }

    /// Starts a new segment if the newest is damaged. Returns whether recovery still needs a damaged one.
    fn leave_damaged_segment(&self) -> Result<bool> {
        if self.contents.lock().damaged.is_none() {
            return Ok(false);
        }
        let writer = &mut *self.writer.lock();
        let is_newest = self.contents.lock().end_of_damage().is_none();
        if is_newest && !writer.is_truncating {
            // The folder may be gone too, with the spares in it.
            self.shard_folder.child("log")?;
            self.spares.clear()?;
            self.continue_from(writer, self.indexes().end)?;
        }
        Ok(true)
    }
}
