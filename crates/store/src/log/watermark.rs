//! The *watermark* is a small file beside the log, with a second record of the log's last entry and of the vote. A log
//! cannot show that its own end is gone, so recovery compares the two to tell lost entries from a torn write.
//!
//! It is written after each batch is synced and before that is acknowledged, so it never says too much. It is
//! synced at once for a vote and whenever the log is cut short or replaced, and otherwise in the background.
//! So it is exact after the death of a process, and may
//! be a second behind after a power cut.

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use bytes::Buf;

use super::{EntryId, Peers, Vote, is_damage};
use crate::codec::{checksum, seal, take_count, take_number, unseal};
use crate::folder::Folder;
use crate::{Handle, LogIndex, Result};

const MAGIC: &[u8; 8] = b"DOLERWAT";
pub(super) const NAME: &str = "watermark";
/// This value takes the place of the boot id after a clean stop.
const CLOSED: u64 = 0;
const UNKNOWN_BOOT: u64 = 1;
const SECTOR: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Watermark {
    /// The newest segment, and where its last batch ends.
    pub sequence: u64,
    pub offset: u64,
    pub last: EntryId,
    pub committed: LogIndex,
    pub vote: Vote,
    /// See [`super::Log::lost`].
    pub lost: Option<EntryId>,
    pub peers: Peers,
    /// Whether nothing can have been acknowledged since it was written.
    pub is_exact: bool,
}

pub(super) struct WatermarkFile {
    folder: Folder,
    /// The boot id stays the same for as long as the kernel's cache of the file does.
    boot: u64,
    /// The file is kept open only once this process has synced it, and until a write to it fails.
    file: Option<Arc<Handle>>,
    written: Option<Watermark>,
    is_synced: bool,
}

impl WatermarkFile {
    pub fn new(folder: Folder) -> Self {
        let of_folder = checksum(0, folder.path().as_os_str().as_bytes());
        let boot = dolerite_platform::files::boot_id();
        Self {
            boot: boot.map_or(UNKNOWN_BOOT, |id| checksum(of_folder, &id)),
            folder,
            file: None,
            written: None,
            is_synced: true,
        }
    }

    /// Returns `None` if the watermark is missing or damaged, in which case the segments alone say where the log ends.
    pub fn read(&self) -> Result<Option<Watermark>> {
        if !self.folder.contains(NAME)? {
            return Ok(None);
        }
        let file = self.folder.open(NAME)?;
        match file.read_all().and_then(|bytes| self.decode(&file, &bytes)) {
            Err(error) if is_damage(&error) => {
                tracing::warn!("{error}; it will be written again");
                Ok(None)
            }
            read => read.map(Some),
        }
    }

    fn decode(&self, file: &Handle, bytes: &[u8]) -> Result<Watermark> {
        unseal(file, MAGIC, bytes, |input| {
            let boot = input.try_get_u64_le()?;
            Ok(Watermark {
                is_exact: boot == CLOSED || boot == self.boot && boot != UNKNOWN_BOOT,
                sequence: take_count(input)?,
                offset: take_count(input)?,
                last: EntryId {
                    term: take_count(input)?,
                    index: take_count(input)?,
                },
                committed: take_count(input)?,
                vote: Vote::decode(input)?,
                lost: Some(EntryId {
                    term: take_count(input)?,
                    index: take_number(input)?,
                })
                .filter(|lost| lost.index > LogIndex::MIN),
                peers: Peers::decode(input)?,
            })
        })
    }

    /// The watermark fits in one sector, which a disk writes wholly or not at all.
    fn encode(mark: &Watermark, boot: u64) -> Vec<u8> {
        let lost = mark.lost.unwrap_or_default();
        let fields = [
            if mark.is_exact { boot } else { UNKNOWN_BOOT },
            mark.sequence,
            mark.offset,
            mark.last.term.into(),
            mark.last.index.into(),
            mark.committed.into(),
            mark.vote.term.into(),
            mark.vote.candidate,
            lost.term.into(),
            lost.index.into(),
        ];
        let mut body = Vec::with_capacity(SECTOR);
        for field in fields.into_iter().chain(mark.peers.fields()) {
            body.extend_from_slice(&field.to_le_bytes());
        }
        let sealed = seal(MAGIC, &body);
        debug_assert!(sealed.len() <= SECTOR);
        sealed
    }

    /// Whether the next write has to be [`WatermarkFile::write_durably`].
    pub fn needs_sync(&self) -> bool {
        self.file.is_none()
    }

    pub fn require_sync(&mut self) {
        self.file = None;
    }

    /// Writes the watermark without a sync, unless the write fails.
    pub fn write(&mut self, mark: Watermark) {
        let bytes = Self::encode(&mark, self.boot);
        (self.file).take_if(|file| file.write_at(&bytes, 0).is_err());
        self.written = Some(mark);
        self.is_synced = false;
        if self.needs_sync() {
            // The batch is durable whatever happens here, and the next one fails unless this succeeds by then.
            let _ = self.write_durably(mark);
        }
    }

    pub fn write_durably(&mut self, mark: Watermark) -> Result<()> {
        self.file = Some(Arc::new(self.store(&Self::encode(&mark, self.boot))?));
        self.written = Some(mark);
        self.is_synced = true;
        Ok(())
    }

    /// Records that nothing follows `mark`, which a start can trust even after a power cut.
    pub fn close(&mut self, mark: Watermark) -> Result<()> {
        self.store(&Self::encode(&mark, CLOSED)).map(drop)
    }

    fn store(&mut self, bytes: &[u8]) -> Result<Handle> {
        self.file = None;
        // Writing in place needs no room on a full disk.
        let is_there = self.folder.contains(NAME)?;
        let file = match is_there {
            true => self.folder.open(NAME)?,
            false => self.folder.create(NAME)?,
        };
        file.write_at(bytes, 0)?;
        if file.size()? > bytes.len() as u64 {
            file.resize(bytes.len() as u64)?;
        }
        file.sync()?;
        if !is_there || self.written.is_none() {
            self.written = None;
            self.folder.sync()?;
        }
        Ok(file)
    }

    /// Brings the file up to `mark`, whatever has become of it. Returns it if the caller has yet to sync it,
    /// which must not hold up the next batch.
    pub fn refresh(&mut self, mark: Watermark) -> Result<Option<Arc<Handle>>> {
        let found = self.read()?.map(|found| Watermark {
            is_exact: true,
            ..found
        });
        if self.needs_sync() || found != self.written {
            return self.write_durably(mark).map(|()| None);
        }
        if self.written != Some(mark) {
            self.write(mark);
        }
        let was_synced = std::mem::replace(&mut self.is_synced, true);
        Ok(self.file.clone().filter(|_| !was_synced))
    }
}
