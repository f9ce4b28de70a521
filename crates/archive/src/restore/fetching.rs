//! Brings databases of one shard's archive to one point, in files of their own.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use dolerite_store::Shard;
use dolerite_store::history::{Event, FileCopy, Outline, Rebuild, Wanted};

use super::Progress;
use crate::format::{Listing, Manifest, SnapshotName, Timeline};
use crate::route::{self, Reached, Route, Source, Visit};
use crate::segments::{Cursor, Segments, Shelf};
use crate::{Bucket, Error, Result, Time, pages};

#[derive(Clone, Copy)]
pub(super) enum Goal<'a> {
    /// By a way that passes this entry, if one is given.
    Latest(Option<u64>),
    Time(Time),
    /// Of the last database with this name, and this id if one is given. With no number, its last commit.
    Commit(&'a str, Option<u64>, Option<u64>),
}

pub(super) struct Fetcher<'a> {
    pub scratch: &'a Shard,
    pub progress: &'a dyn Progress,
}

pub(super) struct Fetched {
    pub rebuild: Rebuild<FileCopy>,
    pub archive: u64,
    pub last_segment: u64,
    pub timeline: u64,
    pub index: u64,
    pub time: Time,
    pub unfinished_timeline: Option<Time>,
    /// With several shards, the moment that each has reached.
    pub shards: BTreeMap<u32, Time>,
}

struct Archive<'a> {
    bucket: &'a Bucket,
    snapshots: Vec<SnapshotName>,
    last_segment: u64,
    progress: &'a dyn Progress,
}

impl Shelf for Archive<'_> {
    fn note(&self, _: u64, bytes: &Bytes) {
        self.progress.advance(bytes.len() as u64);
    }
}

impl Source for Archive<'_> {
    fn bucket(&self) -> &Bucket {
        self.bucket
    }

    fn snapshots(&self) -> &[SnapshotName] {
        &self.snapshots
    }

    fn manifest(&self, snapshot: &SnapshotName) -> Result<Arc<Manifest>> {
        self.bucket.manifest(snapshot).map(Arc::new)
    }

    fn last_timeline(&self) -> Result<Option<Timeline>> {
        match self.bucket.header(self.last_segment) {
            // Replay says so if it needs that segment.
            Err(Error::Damaged { .. } | Error::Missing(_)) => Ok(None),
            header => Ok(Some(header?.timeline)),
        }
    }

    fn read(&self, manifest: &Manifest, cursor: &mut Cursor, visit: &mut Visit<'_>) -> Result<()> {
        let (bucket, last) = (self.bucket, Some(self.last_segment.max(cursor.segment)));
        let segments = Segments {
            bucket,
            manifest,
            last,
            shelf: self,
        };
        segments.read(cursor, visit).map(drop)
    }
}

impl Archive<'_> {
    fn route_to(&self, goal: Goal<'_>) -> Result<Route> {
        match goal {
            Goal::Latest(Some(index)) => route::to_latest_by(self, index),
            Goal::Latest(None) => route::to_latest(self),
            Goal::Time(time) => route::to_time(self, time),
            Goal::Commit(name, id, commit) => {
                let found = route::find(self, name, id)?;
                route::to_commit(self, name, found, commit.unwrap_or(found.last_commit))
            }
        }
    }
}

impl Fetcher<'_> {
    pub fn fetch(&self, bucket: &Bucket, goal: Goal<'_>, wanted: Wanted) -> Result<Fetched> {
        let (snapshots, progress) = (bucket.snapshots()?, self.progress);
        let newest = snapshots.last().map_or(0, |newest| newest.first_segment);
        let mut segments = bucket.segments_from(newest)?;
        let last_segment = segments.last().map_or(newest, |&(number, _)| number);
        let archive = Archive {
            bucket,
            snapshots,
            last_segment,
            progress,
        };
        let route = archive.route_to(goal)?;
        let manifest = &*route.manifest;
        if manifest.name.first_segment < newest {
            segments = bucket.segments_from(manifest.name.first_segment)?;
            let next = archive.snapshots.iter().find(|one| **one > manifest.name);
            segments.retain(|&(number, _)| next.is_none_or(|next| number <= next.first_segment));
        }
        let is_wanted = |listing: &&Listing| wanted.includes(listing.id, &listing.name);
        let listings: Vec<&Listing> = manifest.databases.iter().filter(is_wanted).collect();
        let frames = listings.iter().flat_map(|listing| &listing.frames);
        let sizes = frames
            .map(|frame| frame.size.into())
            .chain(segments.iter().map(|&(_, size)| size));
        progress.expect(sizes.sum());

        let mut rebuild =
            Rebuild::<FileCopy>::new(self.scratch, wanted, manifest.whole_at, route.limit());
        let advance = |size| progress.advance(size);
        let files = pages::download(bucket, manifest.name.id, &listings, self.scratch, &advance)?;
        for (listing, file) in listings.iter().zip(files) {
            progress.pass(listing.id, &listing.state);
            rebuild.add(listing.id, &listing.name, file.into(), listing.state)?;
        }
        let start = Reached {
            time: None,
            cursor: manifest.start(),
        };
        let reached = route.follow(&archive, &mut rebuild, start, |entry| {
            for (database, event) in Outline::of(entry.payload)
                .into_iter()
                .flat_map(|one| one.events)
            {
                if let Event::Commit { state, .. } = event {
                    progress.pass(database, &state);
                }
            }
        })?;
        let timeline = manifest.timeline.number;
        let last = match goal {
            Goal::Latest(_) => archive.last_timeline()?,
            _ => None,
        };
        Ok(Fetched {
            rebuild,
            shards: BTreeMap::new(),
            archive: manifest.archive,
            last_segment,
            timeline,
            index: reached.cursor.index - 1,
            time: manifest.name.time.max(reached.time.unwrap_or_default()),
            unfinished_timeline: last
                .filter(|last| last.number > timeline)
                .map(|last| last.began),
        })
    }
}
