//! A temporary file that stays in memory while it is small: journals, sorts, temporary tables, spools.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytesize::ByteSize;
use dolerite_store::{Database, Handle};

use crate::{Error, ErrorKind, Result};

const WINDOW_SIZE: usize = 1 << 20;
/// Enough for the journal of a transaction that changes a few pages.
const FIRST_CAPACITY: usize = 32 << 10;

static OPEN_FILES: AtomicUsize = AtomicUsize::new(0);
static MAX_OPEN_FILES: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Bounds the descriptors of all the process's temporary files. Half of them are kept for writers.
pub fn limit_temp_files(count: usize) {
    MAX_OPEN_FILES.store(count, Relaxed);
}

/// A file that counts against [`limit_temp_files`].
struct CountedFile(Handle);

impl CountedFile {
    fn open(database: &Database, is_for_writer: bool) -> Result<Self> {
        let limit = MAX_OPEN_FILES.load(Relaxed) / if is_for_writer { 1 } else { 2 };
        let file = Self(database.scratch_file()?);
        if OPEN_FILES.fetch_add(1, Relaxed) >= limit {
            let message = format!(
                "too many temporary files are open: the server's limit on open files (ulimit -n) \
                 leaves room for {limit}"
            );
            return Err(Error::new(ErrorKind::TooManyConnections, message));
        }
        Ok(file)
    }
}

impl Drop for CountedFile {
    fn drop(&mut self) {
        OPEN_FILES.fetch_sub(1, Relaxed);
    }
}

/// The bytes from `window_start` on are in `window`, and those before it in `file`.
pub(crate) struct Scratch {
    database: Arc<Database>,
    limit: u64,
    pub is_for_writer: bool,
    file: Option<CountedFile>,
    window_start: u64,
    window: Vec<u8>,
}

impl Scratch {
    pub fn new(database: Arc<Database>, limit: u64) -> Self {
        Self {
            database,
            limit,
            is_for_writer: false,
            file: None,
            window_start: 0,
            window: Vec::new(),
        }
    }

    pub fn size(&self) -> u64 {
        self.window_start + self.window.len() as u64
    }

    pub fn memory(&self) -> usize {
        self.window.capacity()
    }

    /// How many of `length` bytes at `offset` lie before the window.
    fn in_file(&self, offset: u64, length: usize) -> usize {
        self.window_start.saturating_sub(offset).min(length as u64) as usize
    }

    /// Fills `buffer`, with zeros for what lies past the end.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let (head, tail) = buffer.split_at_mut(self.in_file(offset, buffer.len()));
        if let Some(CountedFile(file)) = &self.file {
            file.read_at(head, offset)?;
        }
        let start = offset.saturating_sub(self.window_start) as usize;
        let held = self.window.get(start..).unwrap_or_default();
        let count = held.len().min(tail.len());
        tail[..count].copy_from_slice(&held[..count]);
        tail[count..].fill(0);
        Ok(())
    }

    pub fn write_at(&mut self, bytes: &[u8], offset: u64) -> Result<()> {
        let end = offset + bytes.len() as u64;
        if end > self.limit {
            let limit = ByteSize(self.limit);
            let message = format!("a temporary file would grow past {limit} (--max-temp-size)");
            return Err(Error::new(ErrorKind::TooBig, message));
        }
        if end > self.window_start + WINDOW_SIZE as u64 {
            self.move_window(end)?;
        }
        let (head, tail) = bytes.split_at(self.in_file(offset, bytes.len()));
        if let Some(CountedFile(file)) = self.file.as_ref().filter(|_| !head.is_empty()) {
            file.write_at(head, offset)?;
        }
        if !tail.is_empty() {
            let start = offset.saturating_sub(self.window_start) as usize;
            if self.window.capacity() == 0 {
                self.window.reserve(FIRST_CAPACITY);
            }
            self.window.resize(self.window.len().max(start), 0);
            let (over, beyond) = tail.split_at(tail.len().min(self.window.len() - start));
            self.window[start..start + over.len()].copy_from_slice(over);
            self.window.extend_from_slice(beyond);
        }
        Ok(())
    }

    /// Writes the window out, and starts an empty one at `start`.
    fn move_window(&mut self, start: u64) -> Result<()> {
        let CountedFile(file) = match &mut self.file {
            Some(file) => file,
            none => none.insert(CountedFile::open(&self.database, self.is_for_writer)?),
        };
        file.write_at(&self.window, self.window_start)?;
        self.window.clear();
        self.window_start = start;
        Ok(())
    }

    pub fn truncate(&mut self, size: u64) -> Result<()> {
        if let Some(CountedFile(file)) = self.file.as_ref().filter(|_| size < self.window_start) {
            file.resize(size)?;
            self.window_start = size;
        }
        self.window.truncate((size - self.window_start) as usize);
        Ok(())
    }
}
