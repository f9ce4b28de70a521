//! Appends segments to the archive's chain.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use dolerite_platform::clock;
use dolerite_platform::resources::lower_thread_priority;
use dolerite_store::LogIndex;
use dolerite_store::history::{EntrySummary, Event, start_base_backup};
use dolerite_store::log::EntryKind;

use crate::format::{
    Compressor, EntryMark, LOG_LEVEL, Origin, SEGMENT_MAGIC, SegmentHeader, Timeline, checksum,
    seal, segment_name,
};
use crate::owner::random_id;
use crate::{Backup, Error, Result, Time};

/// A segment is closed once its entries have this many bytes.
const SEGMENT_SIZE: usize = 12 << 20;
/// After this long without a write, the last segment must be confirmed to exist before the next is added.
const TRUSTED_FOR: Duration = Duration::from_secs(60);

pub(super) struct Chain {
    backup: Arc<Backup>,
    head: SegmentHeader,
    /// When the last segment was built, or was found in the archive.
    cut_at: Instant,
    was_full: bool,
    entries: Vec<u8>,
    compressor: Compressor,
}

pub(super) enum Shipped {
    Entries {
        raw_size: u64,
    },
    /// The next entry has been purged, or names a file that the log does not hold.
    Nothing,
}

impl Chain {
    fn new(backup: Arc<Backup>, head: SegmentHeader) -> Self {
        backup.record_head(&head);
        Self {
            backup,
            head,
            cut_at: clock::now(),
            was_full: true,
            entries: Vec::new(),
            compressor: Compressor::default(),
        }
    }

    /// Continues the chain after `head`. An empty segment records a change of owner, or a start after a clean stop.
    pub fn resume(backup: Arc<Backup>, head: SegmentHeader, owner: u64) -> Result<Self> {
        let is_open = head.owner == owner && !head.is_closing;
        let mut chain = Self::new(backup, SegmentHeader { owner, ..head });
        if !is_open {
            chain.append(chain.next_header())?;
        }
        Ok(chain)
    }

    /// Begins a timeline with an empty segment. The log is then shipped from the first entry that a base backup needs.
    pub fn begin(
        backup: Arc<Backup>,
        previous: Option<&SegmentHeader>,
        origin: Origin,
        owner: u64,
    ) -> Result<Self> {
        backup.retain_log_from(LogIndex::MIN);
        // A checkpoint shortens the log that must be shipped. The store reports its failure.
        let _ = backup.shard.checkpoint();
        let (_, first_index) = start_base_backup(&backup.shard);
        let number = previous.map_or(1, |head| head.number + 1);
        let header = SegmentHeader {
            archive: previous.map_or_else(random_id, |head| head.archive),
            owner,
            number,
            timeline: Timeline {
                number: previous.map_or(1, |head| head.timeline.number + 1),
                first_segment: number,
                began: Time::now(),
                begun_at_index: backup.shard.applied_index(),
                origin,
            },
            first_index,
            next_index: first_index,
            last_change: None,
            arriving_files: Vec::new(),
            is_closing: false,
            raw_size: 0,
            checksum: 0,
        };
        let mut chain = Self::new(backup, header.clone());
        chain.append(header).map(|()| chain)
    }

    pub fn head(&self) -> &SegmentHeader {
        &self.head
    }

    pub fn since_last_segment(&self) -> Duration {
        clock::since(self.cut_at)
    }

    /// Whether the next segment should not wait for the interval.
    pub fn is_far_behind(&self) -> bool {
        self.was_full
    }

    /// Frees the buffers of an idle shard, which would otherwise stay as large as its largest segment. A busy shard
    /// keeps them to avoid page faults.
    pub fn release_buffers(&mut self) {
        self.entries = Vec::new();
        self.compressor = Compressor::default();
    }

    fn next_header(&self) -> SegmentHeader {
        SegmentHeader {
            number: self.head.number + 1,
            first_index: self.head.next_index,
            is_closing: false,
            ..self.head.clone()
        }
    }

    /// Ships one segment. After an error the chain must be dropped, since the segment may or may not be stored.
    pub fn ship(&mut self) -> Result<Shipped> {
        let backup = self.backup.clone();
        // If another server took over long ago, its retention may have deleted the next number, and the write would not
        // collide. In a folder that has been moved away, the write would create a new one.
        let is_stale = self.since_last_segment() >= TRUSTED_FOR.min(backup.options.retention);
        if is_stale || backup.bucket.is_folder() {
            backup.bucket.probe(&segment_name(self.head.number))?;
        }
        let mut header = self.next_header();
        self.cut_at = clock::now();
        let mut last_change = None;
        // Only committed entries are shipped (invariant 2).
        for index in header.first_index.up_to(backup.shard.applied_index() + 1) {
            let entry = match backup.shard.log().read(index) {
                Err(dolerite_store::Error::NotInLog(_)) => break,
                entry => entry?,
            };
            let has_changes = entry.kind == EntryKind::Changes;
            let payload = if has_changes { &entry.payload[..] } else { &[] };
            if has_changes {
                let summary = summarize(index, payload)?;
                if !track_files(&mut header, index, &summary) {
                    break;
                }
                last_change = Some((index, Time(summary.unix_micros), entry.payload.clone()));
            }
            self.entries.put_u32_le(payload.len() as u32);
            self.entries.put_slice(payload);
            header.next_index = index + 1;
            if self.entries.len() >= SEGMENT_SIZE {
                break;
            }
        }
        if header.next_index == header.first_index {
            return Ok(Shipped::Nothing);
        }
        if let Some((index, time, payload)) = last_change {
            let checksum = checksum(&payload);
            header.last_change = Some(EntryMark {
                index,
                time,
                checksum,
            });
        }
        let raw_size = self.entries.len() as u64;
        self.was_full = self.entries.len() >= SEGMENT_SIZE;
        self.append(header)?;
        Ok(Shipped::Entries { raw_size })
    }

    /// Appends a segment which records that this server stopped cleanly.
    pub fn close(mut self) -> Result<()> {
        self.append(SegmentHeader {
            is_closing: true,
            ..self.next_header()
        })
    }

    fn append(&mut self, mut header: SegmentHeader) -> Result<()> {
        let is_keeping_up = header
            .last_change
            .is_some_and(|mark| mark.time.age() < 2 * self.backup.options.interval);
        let (compressor, entries) = (&mut self.compressor, &self.entries);
        let frame = if is_keeping_up {
            at_low_priority(move || compressor.compress(entries, LOG_LEVEL))?
        } else {
            compressor.compress(entries, LOG_LEVEL)
        };
        header.raw_size = self.entries.len() as u32;
        header.checksum = checksum(frame);
        self.entries.clear();
        let bytes = Bytes::from([&seal(SEGMENT_MAGIC, &header), frame].concat());
        let backup = &self.backup;
        backup
            .bucket
            .create(&segment_name(header.number), bytes.clone())
            .wait()?;
        backup.record_head(&header);
        backup.report(|status| status.bytes_shipped += bytes.len() as u64);
        self.head = header;
        Ok(())
    }
}

/// Runs `work` on a new thread of low priority, so that it takes the time in which writers wait for syncs.
fn at_low_priority<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    let run = || {
        lower_thread_priority();
        work()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("backup-zstd".to_owned());
        let running = thread
            .spawn_scoped(scope, run)
            .map_err(crate::error::no_thread)?;
        Ok(running.join().expect("compressing panicked"))
    })
}

fn summarize(index: LogIndex, payload: &[u8]) -> Result<EntrySummary<'_>> {
    EntrySummary::of(payload).ok_or_else(|| Error::Damaged {
        object: format!("entry {index} of the log"),
        problem: "it cannot be decoded".to_owned(),
    })
}

/// Tracks the files whose chunks have been shipped. Returns false if the entry could not be replayed, because it
/// commits a file that was not logged, as happens while a server runs without a backup.
fn track_files(header: &mut SegmentHeader, index: LogIndex, summary: &EntrySummary<'_>) -> bool {
    let arriving = &mut header.arriving_files;
    for (_, event) in &summary.events {
        match *event {
            Event::Chunk { file } if !arriving.contains(&file) => arriving.push(file),
            Event::Commit {
                file: Some(file), ..
            } => {
                if !arriving.contains(&file) && index > header.timeline.begun_at_index {
                    return false;
                }
                arriving.retain(|&other| other != file);
            }
            _ => {}
        }
    }
    true
}
