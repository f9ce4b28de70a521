//! The archive's objects: their names, and their bytes.
//!
//! ```text
//! segment:   sealed SegmentHeader | one Zstandard frame of (length u32 | payload) for each entry
//! manifest:  sealed Manifest
//! marker:    sealed, with an empty body
//! pack:      Zstandard frames, which the manifest finds and checks
//! ```
//!
//! A [`sealed`] body is in postcard's encoding. With a key, [`crate::Bucket`] encrypts each object.

use dolerite_store::history::{DatabaseFilter, Rebuild, RebuildTarget};
use dolerite_store::{
    COUNT_LIMIT, CommitId, CommitNumber, CopyId, FileId, LogIndex, Ownership, Shard, State, sealed,
};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::segments::Cursor;
use crate::{Bucket, Error, Result, Time};

pub(crate) const VERSION: u32 = 2;
pub(crate) const SEGMENT_MAGIC: &[u8; 8] = b"DOLERSEG";
pub(crate) const MANIFEST_MAGIC: &[u8; 8] = b"DOLERSNP";
pub(crate) const MARKER_MAGIC: &[u8; 8] = b"DOLERBAK";
pub(crate) const MAGICS: [&[u8; 8]; 3] = [SEGMENT_MAGIC, MANIFEST_MAGIC, MARKER_MAGIC];

pub(crate) const MARKER: &str = "dolerite-backup";
pub(crate) const SEGMENTS: &str = "log";
pub(crate) const MANIFESTS: &str = "snapshots";
pub(crate) const PACKS: &str = "pages";

pub(crate) const PAGES_LEVEL: i32 = 1;
/// The log's compression level is low because every write pays for it. On inserts it takes 40% of the time of level 1,
/// and stores half as much again.
pub(crate) const LOG_LEVEL: i32 = -8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Timeline {
    pub number: u64,
    pub first_segment: u64,
    pub began: Time,
    /// Entries up to this one may name files that the log does not hold. Every base backup of the timeline includes
    /// those files.
    pub begun_at_index: LogIndex,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Origin {
    /// The timeline has nothing in common with earlier ones.
    New,
    /// The previous timeline ends with an entry of this time, and those that followed were not shipped.
    Gap { after: Time },
    /// The timeline's server started from a folder that was restored to this entry.
    Restore { timeline: u64, index: LogIndex },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SegmentHeader {
    /// A random id, which is the same in every segment of one archive.
    pub archive: u64,
    /// The id of the data folder or the cluster that wrote the segment.
    pub owner: u64,
    pub number: u64,
    pub timeline: Timeline,
    pub first_index: LogIndex,
    pub next_index: LogIndex,
    /// The timeline's newest entry with changes so far.
    pub last_change: Option<EntryMark>,
    /// Files of which the timeline has chunks, but not yet the commit.
    pub arriving_files: Vec<FileId>,
    /// Whether the server stopped cleanly after this segment.
    pub is_closing: bool,
    pub raw_size: u32,
    /// The checksum of the compressed entries.
    pub checksum: u64,
}

impl SegmentHeader {
    /// The latest time that the timeline covers, up to and including this segment.
    pub fn end_time(&self) -> Time {
        let began = self.timeline.began;
        self.last_change.map_or(began, |mark| mark.time.max(began))
    }

    pub fn has_possible_numbers(&self) -> bool {
        let changed = self.last_change.map_or(0, |mark| mark.index.into());
        are_possible(
            self.next_index,
            [self.number, self.timeline.number, changed],
        )
    }
}

/// Readers subtract from `index` and add to all these numbers, so none may be close to overflowing.
fn are_possible(index: LogIndex, counts: [u64; 3]) -> bool {
    (1..COUNT_LIMIT).contains(&u64::from(index)) && counts.iter().all(|&count| count < COUNT_LIMIT)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct EntryMark {
    pub index: LogIndex,
    pub time: Time,
    /// The checksum of the entry's payload. A payload has random commit ids in it, so this identifies the log that it came
    /// from.
    pub checksum: u64,
}

/// What a manifest's name says, so that a listing is enough to choose and to expire base backups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct BaseBackupName {
    pub timeline: u64,
    /// The earliest moment that can be restored from it.
    pub time: Time,
    /// Replay starts here.
    pub first_segment: u64,
    /// When the copying began, which also names the packs.
    pub id: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub name: BaseBackupName,
    pub archive: u64,
    pub timeline: Timeline,
    /// The copies are consistent once the entries from `first_index` to `consistent_at` have been replayed.
    pub first_index: LogIndex,
    pub consistent_at: LogIndex,
    pub databases: Vec<Listing>,
    pub uncopied: Vec<Uncopied>,
    /// Whether the base backup was read back before it was published, as all are from version 2 on.
    #[serde(skip)]
    pub is_checked: bool,
}

/// A database that a base backup lacks, although it existed.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Uncopied {
    pub id: CopyId,
    pub name: String,
    /// A commit that the database had reached by the time the base backup was consistent.
    pub commit: CommitNumber,
    pub problem: String,
}

impl std::fmt::Display for Uncopied {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, problem, .. } = self;
        write!(formatter, "database \"{name}\" cannot be copied: {problem}")
    }
}

/// The total size of the databases' files.
pub(crate) fn size_of(databases: &[Listing]) -> u64 {
    let sizes = databases.iter().map(|one| one.state.file_size());
    sizes.fold(0, u64::saturating_add)
}

impl Manifest {
    /// Returns `None` if `body` is not a manifest of this version.
    pub fn decode(version: u32, body: &[u8]) -> Option<Self> {
        let is_checked = version >= 2;
        let manifest: Self = match is_checked {
            true => postcard::from_bytes(body).ok()?,
            // Version 1 ends before the last list, and a zero is an empty one.
            false => postcard::from_bytes(&[body, &[0]].concat()).ok()?,
        };
        Some(Self {
            is_checked,
            ..manifest
        })
    }

    pub fn start(&self) -> Cursor {
        Cursor {
            segment: self.name.first_segment,
            index: self.first_index,
        }
    }

    /// Starts an empty rebuild from this base backup, to which the caller adds the copies.
    pub fn rebuild<R: RebuildTarget>(
        &self,
        scratch: &Shard,
        wanted: DatabaseFilter,
        limit: Option<(CopyId, CommitNumber)>,
    ) -> Rebuild<R> {
        let mut rebuild = Rebuild::new(scratch, wanted, self.consistent_at, limit);
        for database in &self.uncopied {
            rebuild.skip(database.id);
        }
        rebuild
    }

    pub fn lacks(&self, database: CopyId) -> bool {
        self.uncopied.iter().any(|one| one.id == database)
    }

    pub fn size(&self) -> u64 {
        size_of(&self.databases)
    }

    pub fn has_possible_numbers(&self) -> bool {
        let counts = [
            self.name.first_segment,
            self.timeline.number,
            self.consistent_at.into(),
        ];
        are_possible(self.first_index, counts)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub id: CopyId,
    pub name: String,
    #[serde(with = "StoredState")]
    pub state: State,
    /// The copy is consistent once replay reaches this commit.
    pub consistent_at_commit: CommitNumber,
    /// The frames that make up the file, in order.
    pub frames: Vec<Frame>,
}

impl Listing {
    /// The database's name becomes a path, so it is checked like one from a client.
    pub fn is_valid(&self) -> bool {
        let has_end = |frame: &Frame| frame.offset.checked_add(frame.size).is_some();
        dolerite_store::check_name(&self.name).is_ok()
            && self.state.is_valid()
            && self.frames.iter().all(has_end)
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Frame {
    pub pack: u32,
    pub offset: u32,
    pub size: u32,
    pub raw_size: u32,
    /// The checksum of the compressed bytes.
    pub checksum: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "State")]
struct StoredState {
    commit: CommitNumber,
    commit_id: CommitId,
    page_size: u32,
    page_count: u32,
    checksum: u64,
    first_page_hash: u64,
    placement_epoch: u32,
    ownership: Ownership,
}

pub(crate) fn segment_name(number: u64) -> String {
    format!("{SEGMENTS}/{number:016x}")
}

pub(crate) fn pack_name(base_backup: u64, pack: u32) -> String {
    format!("{}{pack:016x}", packs_of(base_backup))
}

/// The prefix of the names of a base backup's packs.
pub(crate) fn packs_of(base_backup: u64) -> String {
    format!("{PACKS}/{base_backup:016x}-")
}

/// Parses the numbers in an object's name. Returns `None` for an object that is not part of an archive.
pub(crate) fn numbers_in<const COUNT: usize>(name: &str) -> Option<[u64; COUNT]> {
    let parse = |hex: &str| {
        u64::from_str_radix(hex, 16)
            .ok()
            .filter(|_| hex.len() == 16)
    };
    let numbers: Option<Vec<u64>> = name.split_once('/')?.1.split('-').map(parse).collect();
    numbers?.try_into().ok()
}

impl BaseBackupName {
    pub fn parse(name: &str) -> Option<Self> {
        let [timeline, time, first_segment, id] = numbers_in(name)?;
        Some(Self {
            timeline,
            time: Time(time),
            first_segment,
            id,
        })
    }

    pub fn object(&self) -> String {
        let Self {
            timeline,
            time: Time(time),
            first_segment,
            id,
        } = self;
        format!("{MANIFESTS}/{timeline:016x}-{time:016x}-{first_segment:016x}-{id:016x}")
    }
}

pub(crate) fn checksum(bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot(bytes)
}

pub(crate) fn seal(magic: &[u8; 8], value: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(value).expect("it is plain data");
    sealed::seal(magic, VERSION, &body)
}

/// Verifies and decodes the sealed value at the start of the object `name`, and also returns the bytes after it.
pub(crate) fn unseal<'a, T>(
    bucket: &Bucket,
    name: &str,
    magic: &[u8; 8],
    bytes: &'a [u8],
    decode: impl FnOnce(u32, &[u8]) -> Option<T>,
) -> Result<(T, &'a [u8])> {
    let damaged = || bucket.damaged(name, "it is cut short, or its checksum is wrong");
    let (version, body, rest) = sealed::open(magic, bytes).ok_or_else(damaged)?;
    if version > VERSION {
        let object = bucket.url_of(name);
        return Err(Error::NewerFormat { object, version });
    }
    Ok((decode(version, body).ok_or_else(damaged)?, rest))
}

#[derive(Default)]
pub(crate) struct Compressor {
    context: zstd::bulk::Compressor<'static>,
    output: Vec<u8>,
}

impl Compressor {
    pub fn compress(&mut self, bytes: &[u8], level: i32) -> &[u8] {
        self.output.clear();
        self.output
            .reserve(zstd::zstd_safe::compress_bound(bytes.len()));
        let context = self.context.context_mut();
        (context.compress(&mut self.output, bytes, level)).expect("there is room for it");
        &self.output
    }
}

#[derive(Default)]
pub(crate) struct Decompressor {
    context: zstd::bulk::Decompressor<'static>,
    output: Vec<u8>,
}

impl Decompressor {
    /// Returns `None` unless `frame` has the `expected` checksum and decompresses to `raw_size` bytes.
    pub fn decompress(&mut self, frame: &[u8], expected: u64, raw_size: u32) -> Option<&[u8]> {
        let own_size = zstd::zstd_safe::get_frame_content_size(frame).ok()?;
        if checksum(frame) != expected || own_size != Some(raw_size.into()) {
            return None;
        }
        self.output.clear();
        self.output.reserve(raw_size as usize);
        let size = self
            .context
            .decompress_to_buffer(frame, &mut self.output)
            .ok()?;
        (size == raw_size as usize).then_some(&self.output)
    }
}
