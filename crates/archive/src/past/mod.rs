//! Past states of a running server's databases.
//!
//! A state is a snapshot's copy of one database, which is fetched once, under the pages that have changed
//! since. Those are replayed from the nearest earlier state in the cache, out of segments that are cached
//! too, or straight from the local log for as far back as that goes.

mod cache;
mod source;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dolerite_store::disk::OsDisk;
use dolerite_store::history::{Overlay, Past, Wanted};
use dolerite_store::{CopyId, Database, LogIndex, Shard};
use parking_lot::Mutex;

use crate::error::failed;
use crate::pages::{self, DOWNLOADS_AT_ONCE};
use crate::route::{self, Found, Reached, Route, Source};
use crate::{Backup, Bucket, Error, Options, Point, Result};
use cache::{Cache, Cached};
use source::{Nearby, Segments};

const FOLDER: &str = "history";
/// For the changed pages of all cached states. More are spilled to disk.
const PAGE_MEMORY: usize = 64 << 20;
/// The share of the cache that segments get.
const SEGMENTS_SHARE: u64 = 4;

pub enum DatabaseRef {
    /// This database, and no other that has had its name.
    Present(Arc<Database>),
    /// The one that had the name at the time asked for, or else the last that had it. An id narrows that down.
    Named(String, Option<CopyId>),
}

/// Where one shard's history is read.
pub enum HistorySource {
    /// This node has the shard, whose log goes on where the archive ends.
    Local(Arc<Backup>),
    /// The archive alone, once it has this entry.
    Archive(Bucket, LogIndex),
}

pub struct HistoryReader {
    folder: PathBuf,
    cache_size: u64,
    cache: Mutex<Cache>,
    /// Made on first use, and held while a state is made.
    workshop: Mutex<Option<Workshop>>,
}

struct Workshop {
    scratch: Shard,
    segments: Segments,
}

impl HistoryReader {
    /// Removes what an earlier run has cached.
    pub fn new(data: &Path, options: &Options) -> Self {
        let (folder, size) = (data.join(FOLDER), options.cache_size);
        // What stays behind is written over.
        let _ = fs::remove_dir_all(&folder);
        Self {
            folder,
            cache_size: size,
            cache: Mutex::new(Cache::new(size - size / SEGMENTS_SHARE)),
            workshop: Mutex::default(),
        }
    }

    /// Never blocks.
    pub fn cached(&self, database: CopyId, point: Point) -> Option<Arc<Past>> {
        self.cache.lock().find(database, point)
    }

    /// Blocks for as long as fetching and replaying take, and for other callers.
    pub fn state_at(
        &self,
        history: &HistorySource,
        subject: &DatabaseRef,
        point: Point,
    ) -> Result<Arc<Past>> {
        let mut workshop = self.workshop.lock();
        let workshop = match &mut *workshop {
            Some(workshop) => workshop,
            none => none.insert(self.open_workshop()?),
        };
        let mut source = Nearby::new(history, &workshop.segments)?;
        loop {
            match self.state_from(&source, &workshop.scratch, subject, point) {
                Err(error) if source.give_up_snapshot(&error) => {}
                outcome => return outcome,
            }
        }
    }

    fn state_from(
        &self,
        source: &Nearby<'_>,
        scratch: &Shard,
        subject: &DatabaseRef,
        point: Point,
    ) -> Result<Arc<Past>> {
        let (id, name, route) = locate(source, subject, point)?;
        if let Some(past) = self.cache.lock().find(id, point) {
            return Ok(past);
        }
        let route = route.with_copy_of(source, id)?.ok_or_else(|| {
            let problem = format!("the backup has no good copy of database \"{name}\" from then");
            Error::NotKept(problem)
        })?;
        let built = self.build(source, scratch, id, point, &route)?;
        built.ok_or_else(|| route::absent(name, point))
    }

    fn open_workshop(&self) -> Result<Workshop> {
        let segments = self.folder.join("segments");
        fs::create_dir_all(&segments).map_err(failed("create", &segments))?;
        let options = dolerite_store::Options {
            page_memory: PAGE_MEMORY,
            ..Default::default()
        };
        Ok(Workshop {
            scratch: Shard::open(Arc::new(OsDisk), &self.folder, 0, options)?,
            segments: Segments::new(segments, self.cache_size / SEGMENTS_SHARE),
        })
    }

    /// `None` if the database does not exist there.
    fn build(
        &self,
        source: &Nearby<'_>,
        scratch: &Shard,
        id: u64,
        point: Point,
        route: &Route,
    ) -> Result<Option<Arc<Past>>> {
        let manifest = &*route.manifest;
        let mut rebuild = manifest.rebuild::<Overlay>(scratch, Wanted::Id(id), route.limit());
        let mut start = Reached {
            time: None,
            cursor: manifest.start(),
        };
        self.cache.lock().check_room()?;
        let earlier = self.cache.lock().nearest_before(id, route);
        if let Some((past, reached)) = earlier {
            rebuild.resume(id, &past)?;
            start = reached;
        } else if let Some(listing) = manifest.databases.iter().find(|one| one.id == id) {
            let cached = self.cache.lock().base(manifest.name, id);
            let file = match cached {
                Some(file) => file,
                None => {
                    let (file, snapshot) = (Arc::new(scratch.stage()?), manifest.name.id);
                    pages::download(
                        source.bucket(),
                        snapshot,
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
        let reached = route.follow(source, &mut rebuild, start, |_| {})?;
        // Otherwise it has passed over commits, or parts of one, that a later state would need.
        let can_resume = reached.cursor.index > manifest.whole_at + 1 && !rebuild.has_unfinished();
        let Some(past) = rebuild.into_past(id)?.map(Arc::new) else {
            return Ok(None);
        };
        self.cache.lock().add(Cached {
            past: past.clone(),
            database: id,
            point,
            snapshot: manifest.name,
            reached: can_resume.then_some(reached),
        });
        Ok(Some(past))
    }
}

fn locate<'a>(
    source: &dyn Source,
    subject: &'a DatabaseRef,
    point: Point,
) -> Result<(u64, &'a str, Route)> {
    let name = match subject {
        DatabaseRef::Present(database) => database.name(),
        DatabaseRef::Named(name, _) => name,
    };
    if let Point::Time(time) = point {
        let route = route::to_time(source, time)?;
        let id = match subject {
            DatabaseRef::Present(database) => Some(database.id()),
            DatabaseRef::Named(_, id @ Some(_)) => *id,
            DatabaseRef::Named(name, None) => {
                route::holder_of(source, &route.manifest, (name, None), u64::MAX, time)?
                    .map(|(id, _)| id)
            }
        };
        return Ok((id.ok_or_else(|| route::absent(name, point))?, name, route));
    }
    let found = match subject {
        DatabaseRef::Present(database) => Found {
            id: database.id(),
            last_commit: database.commit_number(),
            snapshot: route::to_latest(source)?.manifest.name,
        },
        DatabaseRef::Named(name, id) => route::find(source, name, *id)?,
    };
    let commit = match point {
        Point::Commit(commit) => commit,
        _ => found.last_commit,
    };
    Ok((
        found.id,
        name,
        route::to_commit(source, name, found, commit)?,
    ))
}
