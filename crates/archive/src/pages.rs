//! Uploads and downloads a base backup's pages. Database files are cut into compressed frames, and frames are
//! concatenated into packs, so many small databases share one request and each can still be fetched alone.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io, thread};

use bytes::Bytes;
use dolerite_store::Error::{Closed, Dropped, Halted};
use dolerite_store::history::{copy_base_file, start_base_backup};
use dolerite_store::{Database, LogIndex, Shard};

use crate::bucket::Pending;
use crate::error::no_thread;
use crate::format::{
    Compressor, Decompressor, Frame, Listing, PACKS, PAGES_LEVEL, Uncopied, checksum, pack_name,
    size_of,
};
use crate::{Bucket, Cause, Error, Result, Time};

const PACK_SIZE: usize = 8 << 20;
const UPLOADS_AT_ONCE: usize = 3;
/// How many requests run at once when a user is waiting for the result.
pub(crate) const DOWNLOADS_AT_ONCE: usize = 6;

/// Pages that are in the archive, but in no manifest yet.
pub(crate) struct Uploaded {
    pub id: u64,
    pub time: Time,
    pub first_index: LogIndex,
    pub consistent_at: LogIndex,
    pub databases: Vec<Listing>,
    pub uncopied: Vec<Uncopied>,
}

impl Uploaded {
    pub fn size(&self) -> u64 {
        size_of(&self.databases)
    }
}

/// Observes an upload. Returning an error from a method cancels the upload.
pub(crate) trait UploadObserver {
    /// Is called with the compressed size of each frame.
    fn advance(&self, size: u64) -> Result<()>;
    /// Waits after a pack's upload has failed. The pack is then sent again, so that an outage does not undo the rest.
    fn back_off(&self, error: &Error, earlier_failures: u32) -> Result<()>;
    fn pack_stored(&self);
}

struct Packer<'a> {
    bucket: &'a Bucket,
    id: u64,
    number: u32,
    pack: Vec<u8>,
    compressor: Compressor,
    uploads: VecDeque<(String, Bytes, Pending<()>)>,
    observer: &'a dyn UploadObserver,
}

impl Packer<'_> {
    fn add(&mut self, bytes: &[u8]) -> Result<Frame> {
        if self.pack.len() >= PACK_SIZE {
            self.send(UPLOADS_AT_ONCE - 1)?;
        }
        let compressed = self.compressor.compress(bytes, PAGES_LEVEL);
        let frame = Frame {
            pack: self.number,
            offset: self.pack.len() as u32,
            size: compressed.len() as u32,
            raw_size: bytes.len() as u32,
            checksum: checksum(compressed),
        };
        self.pack.extend_from_slice(compressed);
        Ok(frame)
    }

    /// Sends the pack, and waits until only `unfinished` uploads are left.
    fn send(&mut self, unfinished: usize) -> Result<()> {
        if !self.pack.is_empty() {
            let name = pack_name(self.id, self.number);
            let pack = Bytes::from(std::mem::take(&mut self.pack));
            let pending = self.bucket.put_unique(&name, pack.clone());
            self.uploads.push_back((name, pack, pending));
            self.number += 1;
        }
        let finished = self.uploads.len().saturating_sub(unfinished);
        for (name, pack, mut pending) in self.uploads.drain(..finished) {
            let mut failures = 0;
            while let Err(error) = pending.wait() {
                self.observer.back_off(&error, failures)?;
                pending = self.bucket.put_unique(&name, pack.clone());
                failures += 1;
            }
            self.observer.pack_stored();
        }
        Ok(())
    }

    /// Copies each of `databases` that can be read and adds it to `listings`. Returns the others, each with the cause.
    fn copy(
        &mut self,
        databases: Vec<Arc<Database>>,
        listings: &mut Vec<Listing>,
    ) -> Result<Vec<(Arc<Database>, String)>> {
        let mut failed = Vec::new();
        for database in databases {
            let mut frames = Vec::new();
            let copied = copy_base_file(&database, |bytes, _| {
                let frame = self.add(bytes)?;
                frames.push(frame);
                self.observer.advance(frame.size.into())
            });
            match copied {
                Ok(state) => listings.push(Listing {
                    id: database.copy_id(),
                    name: database.name().to_owned(),
                    state,
                    consistent_at_commit: database.commit_number(),
                    frames,
                }),
                Err(Error::Store(Dropped(_))) => {}
                Err(Error::Store(error)) if !matches!(error, Closed | Halted(_)) => {
                    failed.push((database, error.to_string()));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(failed)
    }
}

/// Copies every base file that can be read.
pub(crate) fn upload(
    bucket: &Bucket,
    shard: &Shard,
    observer: &dyn UploadObserver,
) -> Result<Uploaded> {
    let mut packer = Packer {
        bucket,
        id: Time::now().0,
        number: 0,
        pack: Vec::new(),
        compressor: Compressor::default(),
        uploads: VecDeque::new(),
        observer,
    };
    let (present, first_index) = start_base_backup(shard);
    let mut databases = Vec::new();
    let failed = packer.copy(present, &mut databases)?;
    // The databases that failed may have been repaired while the others were copied.
    let (repaired, mut failed): (Vec<_>, Vec<_>) = (failed.into_iter())
        .partition(|(database, _)| copy_base_file(database, |_, _| observer.advance(0)).is_ok());
    let repaired = repaired.into_iter().map(|(database, _)| database);
    failed.extend(packer.copy(repaired.collect(), &mut databases)?);
    let uncopied = failed.into_iter().map(|(database, problem)| Uncopied {
        id: database.copy_id(),
        name: database.name().to_owned(),
        commit: database.commit_number(),
        problem,
    });
    let uncopied = uncopied.collect();
    let (consistent_at, time) = (shard.applied_index(), Time::now());
    packer.send(0)?;
    Ok(Uploaded {
        id: packer.id,
        time,
        first_index,
        consistent_at,
        databases,
        uncopied,
    })
}

/// A frame, and the file position at which its bytes belong.
struct PlacedFrame {
    frame: Frame,
    database: usize,
    offset: u64,
}

/// A frame's decompressed bytes.
pub(crate) struct Piece<'a> {
    /// The index of the frame's database among those that were requested.
    pub database: usize,
    pub offset: u64,
    pub bytes: &'a [u8],
    pub compressed_size: u64,
}

type Take<'a> = dyn Fn(&Piece<'_>) -> Result<()> + Sync + 'a;

/// Calls `take` with each piece of `databases`, on `at_once` threads.
pub(crate) fn download(
    bucket: &Bucket,
    base_backup: u64,
    databases: &[&Listing],
    at_once: usize,
    take: &Take<'_>,
) -> Result<()> {
    let mut places = Vec::new();
    for (database, listing) in databases.iter().enumerate() {
        let mut offset = 0;
        for &frame in &listing.frames {
            places.push(PlacedFrame {
                frame,
                database,
                offset,
            });
            offset += u64::from(frame.raw_size);
        }
    }
    let is_next = |a: &PlacedFrame, b: &PlacedFrame| {
        (a.frame.pack, a.frame.offset + a.frame.size) == (b.frame.pack, b.frame.offset)
    };
    let requests: Vec<&[PlacedFrame]> = places.chunk_by(is_next).collect();
    let next = AtomicUsize::new(0);
    let work = || {
        let mut decompressor = Decompressor::default();
        while let Some(places) = requests.get(next.fetch_add(1, Relaxed)) {
            fetch(bucket, base_backup, places, &mut decompressor, take)
                .inspect_err(|_| next.store(requests.len(), Relaxed))?;
        }
        Ok::<_, Error>(())
    };
    thread::scope(|scope| {
        let start = |_| thread::Builder::new().spawn_scoped(scope, work);
        let workers = (0..at_once.min(requests.len())).map(start);
        let workers: Vec<_> = workers.collect::<io::Result<_>>().map_err(no_thread)?;
        (workers.into_iter()).try_for_each(|worker| worker.join().expect("a download panicked"))
    })
}

/// Fetches `places`, which must be adjacent in one pack, with a single request.
fn fetch(
    bucket: &Bucket,
    base_backup: u64,
    places: &[PlacedFrame],
    decompressor: &mut Decompressor,
    take: &Take<'_>,
) -> Result<()> {
    let (first, last) = (places[0].frame, places[places.len() - 1].frame);
    let name = pack_name(base_backup, first.pack);
    let damaged = || bucket.damaged(&name, "it is cut short, or its checksum is wrong");
    let end = u64::from(last.offset + last.size);
    let bytes = match bucket.get(&name, Some(first.offset.into()..end)).wait() {
        // A range that starts past the end is refused in each store's own way.
        Err(Error::Unreachable {
            cause: Cause::Permanent,
            ..
        }) if is_shorter(bucket, &name, end) => return Err(damaged()),
        bytes => bytes?,
    };
    let mut rest = &bytes[..];
    for &PlacedFrame {
        frame,
        database,
        offset,
    } in places
    {
        let compressed = rest.split_off(..frame.size as usize).unwrap_or_default();
        let pages = decompressor.decompress(compressed, frame.checksum, frame.raw_size);
        take(&Piece {
            database,
            offset,
            bytes: pages.ok_or_else(damaged)?,
            compressed_size: frame.size.into(),
        })?;
    }
    Ok(())
}

fn is_shorter(bucket: &Bucket, pack: &str, size: u64) -> bool {
    let packs = bucket.list(PACKS, None).unwrap_or_default();
    (packs.iter()).any(|(name, stored)| name == pack && *stored < bucket.stored_size(size))
}
