//! Makes segment files, and appends batches to the newest.

use std::sync::Arc;

use super::contents::{Location, Segment};
use super::format::{self, BLOCK, SegmentHeader, segment_name};
use super::spares::Spares;
use super::{BatchMetadata, Entry, KEPT_BUFFER, LogOptions, Vote};
use crate::folder::Folder;
use crate::state::ZEROS;
use crate::{Handle, LogIndex, Result, Term};

/// How far ahead a segment is filled with zeros. Syncing within that changes no file metadata.
const FILL_AHEAD: u64 = 1 << 20;

pub(super) struct SegmentWriter {
    folder: Folder,
    /// Purged segment files, which are kept to be written over.
    spares: Arc<Spares>,
    segment_size: u64,
    /// Each segment's checksums have a random salt, so that what a reused file held before is never taken for valid.
    salts: fastrand::Rng,
    pub next_sequence: u64,
    /// The last segment, for as long as it may be appended to.
    active: Option<ActiveSegment>,
    /// Whether recovery might still find a batch whose write or sync has failed.
    pub has_batch_in_doubt: bool,
    buffer: Vec<u8>,
}

struct ActiveSegment {
    file: Handle,
    salt: u64,
    /// The offsets at which the synced batches end, and at which the file's allocated blocks do.
    end: u64,
    filled: u64,
}

impl SegmentWriter {
    pub fn new(
        folder: Folder,
        spares: Arc<Spares>,
        options: LogOptions,
        next_sequence: u64,
    ) -> Self {
        Self {
            folder,
            spares,
            segment_size: options.segment_size,
            salts: fastrand::Rng::with_seed(options.seed),
            next_sequence,
            active: None,
            has_batch_in_doubt: false,
            buffer: Vec::new(),
        }
    }

    /// Whether a batch of `size` bytes can go in the active segment. One that is larger than a segment gets an empty
    /// one to itself.
    pub fn has_room(&self, size: u64) -> bool {
        self.active
            .as_ref()
            .is_some_and(|active| active.end == BLOCK || active.end + size <= self.segment_size)
    }

    /// Durably starts a segment, which voids whatever earlier ones hold from `first_index` on.
    pub fn start_segment(
        &mut self,
        first_index: LogIndex,
        previous_term: Term,
        vote: Vote,
    ) -> Result<Segment> {
        self.active = None;
        let header = SegmentHeader {
            sequence: self.next_sequence,
            salt: self.salts.u64(..),
            first_index,
            previous_term,
            vote,
        };
        self.next_sequence += 1;
        // The segment gets its name only once its header is on disk.
        let (temporary_name, file) = self.spares.take()?;
        file.write_at(&header.encode(), 0)?;
        file.sync()?;
        let name = segment_name(header.sequence);
        self.folder.rename(&temporary_name, &self.folder, &name)?;
        self.folder.sync()?;
        let file = self.folder.open(&name)?;
        self.active = Some(ActiveSegment {
            salt: header.salt,
            end: BLOCK,
            filled: file.size()?,
            file,
        });
        self.has_batch_in_doubt = false;
        Ok(Segment::new(header))
    }

    /// Allocates disk space for a batch of `size` bytes, so that a full disk fails before any of it is written.
    pub fn allocate(&mut self, size: u64, fills_ahead: bool) -> Result<()> {
        let active = self.active.as_mut().expect("a segment has been started");
        let end = active.end + size;
        if end <= active.filled {
            return Ok(());
        }
        let ahead = self.segment_size.min(end.next_multiple_of(FILL_AHEAD));
        let goal = if fills_ahead { end.max(ahead) } else { end };
        while active.filled < goal {
            let zeros = &ZEROS[..(goal - active.filled).min(16 * BLOCK) as usize];
            match active.file.write_at(zeros, active.filled) {
                Ok(()) => active.filled += zeros.len() as u64,
                Err(error) if error.is_disk_full() && end <= active.filled => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Writes and syncs a batch. Returns where each entry is, and where the batch ends. After a failure the batch is
    /// in doubt until a new segment voids it.
    pub fn append(
        &mut self,
        entries: &[Entry],
        metadata: BatchMetadata,
    ) -> Result<(Vec<Location>, u64)> {
        assert!(
            !self.has_batch_in_doubt,
            "invariant 8: a segment is abandoned after a failed sync"
        );
        let active = self.active.as_mut().expect("a segment has been started");
        let locations =
            format::encode_batch(&mut self.buffer, active.salt, active.end, entries, metadata);
        let end = active.end + self.buffer.len() as u64;
        let written = active.file.write_at(&self.buffer, active.end);
        self.buffer.clear();
        self.buffer.shrink_to(KEPT_BUFFER);
        if let Err(error) = written.and_then(|()| active.file.sync()) {
            self.active = None;
            self.has_batch_in_doubt = true;
            return Err(error);
        }
        active.end = end;
        Ok((locations, end))
    }

    /// Cuts the zeros off the active segment, after which nothing more is appended to it.
    pub fn finish_segment(&mut self) -> Result<()> {
        self.active
            .take()
            .map_or(Ok(()), |active| active.file.resize(active.end))
    }
}
