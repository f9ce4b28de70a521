//! Room for page versions: memory up to a budget, then scratch files.
//!
//! A spilled frame is written with `pwrite` and read through a mapping, so to a reader it is an address
//! like any other.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{ptr, slice};

use parking_lot::Mutex;

use super::{Mapping, OVERREAD};
use crate::folder::{Folder, failed};
use crate::{Handle, Result};

/// Memory is mapped one huge page at a time.
const MEMORY_CHUNK: usize = 2 << 20;
const SPILL_CHUNK: usize = 64 << 20;
const PAGE_SIZES: usize = 8;

pub(crate) struct Frames {
    budget: usize,
    scratch: Folder,
    /// The bytes in frames, including spilled ones.
    used: AtomicUsize,
    /// How many shards draw on the budget.
    shard_count: AtomicUsize,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    chunks: slab::Slab<Chunk>,
    /// The chunks that have a free frame, by class.
    open: [Vec<usize>; 2 * PAGE_SIZES],
    used_in_memory: usize,
    mapped_memory: usize,
    /// Whether a frame has been taken since the last trim.
    is_busy: bool,
}

struct Chunk {
    mapping: Mapping,
    spill: Option<Arc<Handle>>,
    class: usize,
    capacity: usize,
    /// Offsets of the free frames.
    free: Vec<u32>,
}

/// One page's bytes, given back to the pool when dropped.
pub(crate) struct Frame {
    frames: Arc<Frames>,
    address: *mut u8,
    chunk: u32,
    offset: u32,
    size: u32,
    is_spilled: bool,
}

// SAFETY: a frame owns its range of the chunk, and changes it only through `&mut self`.
unsafe impl Send for Frame {}
// SAFETY: as above.
unsafe impl Sync for Frame {}

fn class_of(size: usize, is_spilled: bool) -> usize {
    (size / 512).ilog2() as usize + PAGE_SIZES * usize::from(is_spilled)
}

impl Frames {
    pub fn new(budget: usize, scratch: Folder) -> Arc<Self> {
        Arc::new(Self {
            budget,
            scratch,
            used: AtomicUsize::new(0),
            shard_count: AtomicUsize::new(0),
            pool: Mutex::default(),
        })
    }

    pub fn add_shard(&self) {
        self.shard_count.fetch_add(1, Relaxed);
    }

    pub fn remove_shard(&self) {
        self.shard_count.fetch_sub(1, Relaxed);
    }

    /// The number by which to divide a limit of the node to get one shard's share. It is never 0.
    pub fn shard_count(&self) -> u64 {
        self.shard_count.load(Relaxed).max(1) as u64
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn copy_of(self: &Arc<Self>, page: &[u8]) -> Result<Frame> {
        let mut frame = self.allocate(page.len())?;
        frame.overwrite(page)?;
        Ok(frame)
    }

    fn allocate(self: &Arc<Self>, size: usize) -> Result<Frame> {
        let mut guard = self.pool.lock();
        let pool = &mut *guard;
        pool.is_busy = true;
        // Chunks of other page sizes may hold the budget though their frames are free.
        let has_room = !pool.open[class_of(size, false)].is_empty()
            || pool.mapped_memory < self.budget + PAGE_SIZES * MEMORY_CHUNK;
        let is_spilled = !has_room || pool.used_in_memory + size > self.budget;
        let class = class_of(size, is_spilled);
        if pool.open[class].is_empty() {
            let chunk = self.new_chunk(size, is_spilled)?;
            pool.mapped_memory += if is_spilled { 0 } else { MEMORY_CHUNK };
            pool.open[class].push(pool.chunks.insert(chunk));
        }
        let key = *pool.open[class].last().expect("one was just added");
        let chunk = &mut pool.chunks[key];
        let offset = chunk.free.pop().expect("an open chunk has a free frame");
        if chunk.free.is_empty() {
            pool.open[class].pop();
        }
        pool.used_in_memory += if is_spilled { 0 } else { size };
        self.used.store(self.used() + size, Relaxed);
        Ok(Frame {
            frames: self.clone(),
            address: chunk.mapping.address(offset as usize, size + OVERREAD),
            chunk: key as u32,
            offset,
            size: size as u32,
            is_spilled,
        })
    }

    fn new_chunk(&self, size: usize, is_spilled: bool) -> Result<Chunk> {
        let (mapping, spill) = if is_spilled {
            let file = self.scratch.scratch()?;
            file.resize(SPILL_CHUNK as u64)?;
            (file.map(SPILL_CHUNK)?, Some(Arc::new(file)))
        } else {
            let mapping = Mapping::anonymous(MEMORY_CHUNK);
            (mapping.map_err(failed("map", Path::new("memory")))?, None)
        };
        let capacity = (mapping.capacity() - OVERREAD) / size;
        Ok(Chunk {
            mapping,
            spill,
            class: class_of(size, is_spilled),
            capacity,
            free: (0..capacity).rev().map(|n| (n * size) as u32).collect(),
        })
    }

    /// Gives empty chunks back to the system. While there are writes, memory within the budget is kept, since
    /// faulting it in again would cost more than the writes that fill it.
    pub fn trim(&self) {
        let mut guard = self.pool.lock();
        let pool = &mut *guard;
        let keep_memory = std::mem::take(&mut pool.is_busy)
            && pool.mapped_memory <= self.budget + 2 * MEMORY_CHUNK;
        let is_surplus = |chunk: &Chunk| {
            chunk.free.len() == chunk.capacity && (chunk.spill.is_some() || !keep_memory)
        };
        let mut surplus = Vec::new();
        for open in &mut pool.open {
            let keys = open.extract_if(.., |key| is_surplus(&pool.chunks[*key]));
            let keys: Vec<usize> = keys.collect();
            surplus.extend(keys.into_iter().map(|key| pool.chunks.remove(key)));
        }
        let in_memory = surplus.iter().filter(|chunk| chunk.spill.is_none());
        pool.mapped_memory -= in_memory.count() * MEMORY_CHUNK;
        // Unmapping is slow, so it happens outside the lock.
        drop(guard);
    }
}

impl Frame {
    pub fn is_spilled(&self) -> bool {
        self.is_spilled
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the chunk stays mapped while it has a frame in use, and this frame owns the range.
        unsafe { slice::from_raw_parts(self.address, self.size as usize) }
    }

    pub fn overwrite(&mut self, page: &[u8]) -> Result<()> {
        assert_eq!(page.len(), self.size as usize);
        if self.is_spilled {
            let pool = &self.frames.pool;
            let file = pool.lock().chunks[self.chunk as usize].spill.clone();
            let file = file.expect("a spilled chunk has a file");
            return file.write_at(page, self.offset.into());
        }
        // SAFETY: the range is writable memory of `page`'s length that only this frame refers to.
        unsafe { ptr::copy_nonoverlapping(page.as_ptr(), self.address, page.len()) };
        Ok(())
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        let frames = &self.frames;
        let size = self.size as usize;
        let pool = &mut *frames.pool.lock();
        let chunk = &mut pool.chunks[self.chunk as usize];
        if chunk.free.is_empty() {
            pool.open[chunk.class].push(self.chunk as usize);
        }
        chunk.free.push(self.offset);
        pool.used_in_memory -= if self.is_spilled { 0 } else { size };
        frames.used.store(frames.used() - size, Relaxed);
    }
}
