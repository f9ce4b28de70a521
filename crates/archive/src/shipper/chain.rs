//! The end of the archive's chain of segments, and adding to it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use dolerite_store::history::{Event, Outline};
use dolerite_store::log::EntryKind;

use crate::claim::random_id;
use crate::format::{
    Compressor, LOG_LEVEL, Mark, Origin, SEGMENT_MAGIC, SegmentHeader, Timeline, checksum, seal,
    segment_name,
};
use crate::{Backup, Error, Result, Time};

/// A segment is closed once its entries have this many bytes.
const SEGMENT_SIZE: usize = 12 << 20;
/// After this long without a write, the last segment is looked for before the next is added.
const TRUSTED_FOR: Duration = Duration::from_secs(60);

pub(super) struct Chain {
    backup: Arc<Backup>,
    head: SegmentHeader,
    /// When the last segment was cut, or found.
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
        backup.follow(&head);
        Self {
            backup,
            head,
            cut_at: Instant::now(),
            was_full: true,
            entries: Vec::new(),
            compressor: Compressor::default(),
        }
    }

    pub fn go_on(backup: Arc<Backup>, head: SegmentHeader, owner: u64) -> Result<Self> {
        let is_claimed = head.owner == owner && !head.is_closing;
        let mut chain = Self::new(backup, SegmentHeader { owner, ..head });
        if !is_claimed {
            chain.append(chain.next_header())?;
        }
        Ok(chain)
    }

    /// Writes an empty segment, after which the log is shipped from where a snapshot would need it.
    pub fn begin(
        backup: Arc<Backup>,
        previous: Option<&SegmentHeader>,
        origin: Origin,
        owner: u64,
    ) -> Result<Self> {
        backup.need_from(0);
        // It shortens the log to ship. If it fails, the store says so.
        let _ = backup.shard.checkpoint();
        let (_, first_index) = backup.shard.bases();
        let number = previous.map_or(1, |head| head.number + 1);
        let header = SegmentHeader {
            archive: previous.map_or_else(random_id, |head| head.archive),
            owner,
            number,
            timeline: Timeline {
                number: previous.map_or(1, |head| head.timeline.number + 1),
                first_segment: number,
                began: Time::now(),
                begun_at_index: backup.shard.commit_index(),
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
        self.cut_at.elapsed()
    }

    /// Whether the next segment should not wait for the interval.
    pub fn is_far_behind(&self) -> bool {
        self.was_full
    }

    /// Or each shard would keep the room of its longest segment. A busy one is spared the page faults.
    pub fn release_buffers(&mut self) {
        (self.entries, self.compressor) = Default::default();
    }

    fn next_header(&self) -> SegmentHeader {
        SegmentHeader {
            number: self.head.number + 1,
            first_index: self.head.next_index,
            is_closing: false,
            ..self.head.clone()
        }
    }

    /// Ships one segment. After an error the chain is of no use.
    pub fn ship(&mut self) -> Result<Shipped> {
        let backup = self.backup.clone();
        // Had another server taken over long ago, its retention might have freed the next number. A folder that
        // has been moved away would be made anew by the write.
        let is_stale = self.since_last_segment() >= TRUSTED_FOR.min(backup.options.retention);
        if is_stale || backup.bucket.is_folder() {
            backup.bucket.look_for(&segment_name(self.head.number))?;
        }
        let mut header = self.next_header();
        self.cut_at = Instant::now();
        let mut last_change = None;
        // Invariant 2.
        for index in header.first_index..=backup.shard.commit_index() {
            let entry = match backup.shard.log().read(index) {
                Err(dolerite_store::Error::NotInLog(_)) => break,
                entry => entry?,
            };
            let has_changes = entry.kind == EntryKind::Changes;
            let payload = if has_changes { &entry.payload[..] } else { &[] };
            if has_changes {
                let outline = outline_of(index, payload)?;
                if !follow_files(&mut header, index, &outline) {
                    break;
                }
                last_change = Some((index, Time(outline.unix_micros), entry.payload.clone()));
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
            header.last_change = Some(Mark {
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

    /// Records that this server has stopped, so that a restored folder may go on from here.
    pub fn close(mut self) -> Result<()> {
        let is_closing = true;
        self.append(SegmentHeader {
            is_closing,
            ..self.next_header()
        })
    }

    fn append(&mut self, mut header: SegmentHeader) -> Result<()> {
        let is_in_time = header
            .last_change
            .is_some_and(|mark| mark.time.age() < 2 * self.backup.options.interval);
        let (compressor, entries) = (&mut self.compressor, &self.entries);
        let frame = match is_in_time {
            true => in_spare_time(move || compressor.compress(entries, LOG_LEVEL))?,
            false => compressor.compress(entries, LOG_LEVEL),
        };
        (header.raw_size, header.checksum) = (self.entries.len() as u32, checksum(frame));
        self.entries.clear();
        let bytes = Bytes::from([&seal(SEGMENT_MAGIC, &header), frame].concat());
        let backup = &self.backup;
        backup
            .bucket
            .create(&segment_name(header.number), bytes.clone())
            .wait()?;
        backup.follow(&header);
        backup.report(|status| status.bytes_shipped += bytes.len() as u64);
        self.head = header;
        Ok(())
    }
}

/// On a core that is never idle, this still gets a tenth of it.
const NICENESS: i32 = 10;

/// Of this thread and those that it starts. It cannot get its priority back, so it must be made for the purpose.
pub(super) fn lower_priority() {
    let _ = rustix::process::nice(NICENESS);
}

/// Runs `work` at a low priority. A writer's core is idle for part of each sync, and that is mostly enough.
fn in_spare_time<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    let run = || {
        lower_priority();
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

fn outline_of(index: u64, payload: &[u8]) -> Result<Outline<'_>> {
    Outline::of(payload).ok_or_else(|| Error::Damaged {
        object: format!("entry {index} of the log"),
        problem: "it cannot be decoded".to_owned(),
    })
}

/// Returns false if the entry could not be replayed: a server without a backup logs no file's contents.
fn follow_files(header: &mut SegmentHeader, index: u64, outline: &Outline<'_>) -> bool {
    let arriving = &mut header.arriving_files;
    for (_, event) in &outline.events {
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
