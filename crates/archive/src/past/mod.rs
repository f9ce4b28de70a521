//! Builds past states of a running server's databases, for `BEGIN AS OF`, branches and repair.
//!
//! A state is a base backup's copy of one database, which is fetched once, overlaid with the pages that have changed
//! since. Replay starts from the nearest earlier state in the cache. It reads the local log as far back as that goes,
//! and otherwise segments, which are cached too.

mod cache;
mod source;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dolerite_store::disk::OsDisk;
use dolerite_store::history::{DatabaseFilter, Overlay, PastState};
use dolerite_store::{CopyId, Database, LogIndex, Shard};
use parking_lot::Mutex;

use crate::error::failed;
use crate::pages::{self, DOWNLOADS_AT_ONCE};
use crate::plan::{self, ArchiveView, FoundDatabase, ReplayPlan, ReplayPosition};
use crate::{Backup, Bucket, Error, Options, Point, Result};
use cache::{Cache, Cached};
use source::{CachedArchive, SegmentFiles};

const FOLDER: &str = "history";
/// The memory for the changed pages of all cached states. Pages beyond it are spilled to disk.
const PAGE_MEMORY: usize = 64 << 20;
/// Segments get one part in this many of the cache.
const SEGMENTS_SHARE: u64 = 4;

pub enum DatabaseRef {
    /// This database, and no other that has had its name.
    Present(Arc<Database>),
    /// The database that had this name at the requested time, or else the last that had it. An id narrows the choice.
    Named(String, Option<CopyId>),
}

/// Where one shard's history is read.
pub enum HistorySource {
    /// This node has the shard, whose log continues where the archive ends.
    Local(Arc<Backup>),
    /// This node lacks the shard, so it reads only the archive, after waiting for this entry to be shipped.
    Archive(Bucket, LogIndex),
}

pub struct HistoryReader {
    folder: PathBuf,
    cache_size: u64,
    cache: Mutex<Cache>,
    /// The scratch space is opened on first use, and its lock lets one state be built at a time.
    scratch: Mutex<Option<Scratch>>,
}

struct Scratch {
    shard: Shard,
    segments: SegmentFiles,
}

impl HistoryReader {
    /// Removes what an earlier run has cached.
    pub fn new(data: &Path, options: &Options) -> Self {
        let (folder, size) = (data.join(FOLDER), options.cache_size);
        // Files that cannot be removed are overwritten later.
        let _ = fs::remove_dir_all(&folder);
        Self {
            folder,
            cache_size: size,
            cache: Mutex::new(Cache::new(size - size / SEGMENTS_SHARE)),
            scratch: Mutex::default(),
        }
    }

    /// Returns a state if it is cached, without blocking.
    pub fn cached(&self, database: CopyId, point: Point) -> Option<Arc<PastState>> {
        self.cache.lock().find(database, point)
    }

    /// Builds a database's state at `point`. This blocks while it fetches and replays, and while other callers do.
    pub fn state_at(
        &self,
        history: &HistorySource,
        database_ref: &DatabaseRef,
        point: Point,
    ) -> Result<Arc<PastState>> {
        let mut scratch = self.scratch.lock();
        let scratch = match &mut *scratch {
            Some(scratch) => scratch,
            none => none.insert(self.open_scratch()?),
        };
        let mut source = CachedArchive::new(history, &scratch.segments)?;
        loop {
            match self.state_from(&source, &scratch.shard, database_ref, point) {
                Err(error) if source.exclude_base_backup(&error) => {}
                outcome => return outcome,
            }
        }
    }

    fn state_from(
        &self,
        source: &CachedArchive<'_>,
        scratch: &Shard,
        database_ref: &DatabaseRef,
        point: Point,
    ) -> Result<Arc<PastState>> {
        let (id, name, plan) = locate(source, database_ref, point)?;
        if let Some(past) = self.cache.lock().find(id, point) {
            return Ok(past);
        }
        let plan = plan.with_copy_of(source, id)?.ok_or_else(|| {
            let problem = format!("the backup has no good copy of database \"{name}\" from then");
            Error::NotKept(problem)
        })?;
        let built = self.build(source, scratch, id, point, &plan)?;
        built.ok_or_else(|| plan::absent(name, point))
    }

    fn open_scratch(&self) -> Result<Scratch> {
        let segments = self.folder.join("segments");
        fs::create_dir_all(&segments).map_err(failed("create", &segments))?;
        let options = dolerite_store::Options {
            page_memory: PAGE_MEMORY,
            ..Default::default()
        };
        Ok(Scratch {
            shard: Shard::open(Arc::new(OsDisk), &self.folder, 0, options)?,
            segments: SegmentFiles::new(segments, self.cache_size / SEGMENTS_SHARE),
        })
    }

    /// Returns `None` if the database did not exist at the plan's target.
    fn build(
        &self,
        source: &CachedArchive<'_>,
        scratch: &Shard,
        id: CopyId,
        point: Point,
        plan: &ReplayPlan,
    ) -> Result<Option<Arc<PastState>>> {
        let manifest = &*plan.manifest;
        let mut rebuild =
            manifest.rebuild::<Overlay>(scratch, DatabaseFilter::Id(id), plan.limit());
        let mut start = ReplayPosition {
            time: None,
            cursor: manifest.start(),
        };
        self.cache.lock().check_room()?;
        let earlier = self.cache.lock().nearest_before(id, plan);
        if let Some((past, reached)) = earlier {
            rebuild.resume(id, &past)?;
            start = reached;
        } else if let Some(listing) = manifest.databases.iter().find(|one| one.id == id) {
            let cached = self.cache.lock().base(manifest.name, id);
            let file = match cached {
                Some(file) => file,
                None => {
                    let (file, base_backup) = (Arc::new(scratch.stage()?), manifest.name.id);
                    pages::download(
                        source.bucket(),
                        base_backup,
                        &[listing],
                        DOWNLOADS_AT_ONCE,
                        &|piece| Ok(file.file().write_at(piece.bytes, piece.offset)?),
                    )?;
                    self.cache
                        .lock()
                        .add_base(manifest.name, id, &file, listing.state.file_size());
                    file
                }
            };
            rebuild.add(id, &listing.name, file, listing.state)?;
        }
        let reached = plan.replay(source, &mut rebuild, start, |_| {})?;
        // Replay cannot resume if it has skipped commits, or parts of one, that a later state would need.
        let can_resume =
            reached.cursor.index > manifest.consistent_at + 1 && !rebuild.has_unfinished();
        let Some(past) = rebuild.into_past(id)?.map(Arc::new) else {
            return Ok(None);
        };
        self.cache.lock().add(Cached {
            past: past.clone(),
            database: id,
            point,
            base_backup: manifest.name,
            reached: can_resume.then_some(reached),
        });
        Ok(Some(past))
    }
}

fn locate<'a>(
    source: &dyn ArchiveView,
    database_ref: &'a DatabaseRef,
    point: Point,
) -> Result<(CopyId, &'a str, ReplayPlan)> {
    let name = match database_ref {
        DatabaseRef::Present(database) => database.name(),
        DatabaseRef::Named(name, _) => name,
    };
    if let Point::Time(time) = point {
        let plan = plan::to_time(source, time)?;
        let id = match database_ref {
            DatabaseRef::Present(database) => Some(database.copy_id()),
            DatabaseRef::Named(_, id @ Some(_)) => *id,
            DatabaseRef::Named(name, None) => {
                plan::find_from(source, &plan.manifest, name, None, LogIndex::MAX, time)?
                    .map(|(id, _)| id)
            }
        };
        return Ok((id.ok_or_else(|| plan::absent(name, point))?, name, plan));
    }
    let found = match database_ref {
        DatabaseRef::Present(database) => FoundDatabase {
            id: database.copy_id(),
            last_commit: database.commit_number(),
            base_backup: plan::to_latest(source)?.manifest.name,
        },
        DatabaseRef::Named(name, id) => plan::find(source, name, *id)?,
    };
    let commit = match point {
        Point::Commit(commit) => commit,
        _ => found.last_commit,
    };
    Ok((
        found.id,
        name,
        plan::to_commit(source, name, found, commit)?,
    ))
}
