//! Brings databases of one shard's archive to one point, in files of their own.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use dolerite_store::Shard;
use dolerite_store::history::{Event, FileCopy, Outline, Rebuild, Wanted};

use super::Progress;
use crate::format::{Listing, Manifest, SnapshotName, Timeline, Uncopied};
use crate::pages::{self, DOWNLOADS_AT_ONCE};
use crate::route::{self, Reached, Route, Source, Stop, Visit};
use crate::segments::{Cursor, READ_AHEAD, Segments, Shelf};
use crate::{Bucket, Error, Result, Time};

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
    /// When the timeline began.
    pub began: Time,
    /// Databases that existed, but of which the archive has no copy.
    pub uncopied: Vec<Uncopied>,
    /// What was wrong with the snapshots that were passed over for earlier ones.
    pub damage: Vec<String>,
}

struct Archive<'a> {
    bucket: &'a Bucket,
    snapshots: Vec<SnapshotName>,
    last_segment: u64,
    /// The newest snapshot's first segment, and the number and size of each from there on.
    newest_segments: (u64, Vec<(u64, u64)>),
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
            read_ahead: READ_AHEAD,
            shelf: self,
        };
        segments.read(cursor, visit).map(drop)
    }
}

impl Archive<'_> {
    /// That of the segments from `snapshot` to the next.
    fn log_size(&self, snapshot: &SnapshotName) -> Result<u64> {
        let segments = match &self.newest_segments {
            (first, segments) if *first == snapshot.first_segment => segments,
            _ => &self.bucket.segments_from(snapshot.first_segment)?,
        };
        let next = self.snapshots.iter().find(|one| *one > snapshot);
        let is_before =
            |(number, _): &&(u64, u64)| next.is_none_or(|it| *number <= it.first_segment);
        Ok(segments
            .iter()
            .filter(is_before)
            .map(|(_, size)| size)
            .sum())
    }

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
        let snapshots = bucket.snapshots()?;
        let newest = snapshots.last().map_or(0, |newest| newest.first_segment);
        let segments = bucket.segments_from(newest)?;
        let mut archive = Archive {
            bucket,
            snapshots,
            last_segment: segments.last().map_or(newest, |&(number, _)| number),
            newest_segments: (newest, segments),
            progress: self.progress,
        };
        let mut damage = Vec::new();
        loop {
            match self.fetch_from(&archive, goal, &wanted) {
                Err(error) if route::give_up_snapshot(bucket, &mut archive.snapshots, &error) => {
                    damage.push(error.to_string());
                }
                outcome => return outcome.map(|fetched| Fetched { damage, ..fetched }),
            }
        }
    }

    fn fetch_from(
        &self,
        archive: &Archive<'_>,
        goal: Goal<'_>,
        wanted: &Wanted,
    ) -> Result<Fetched> {
        let route = archive.route_to(goal)?;
        let mut fetched = self.replay(archive, &route, wanted.clone())?;
        for lacking in std::mem::take(&mut fetched.uncopied) {
            let Some(mut earlier) = route.with_copy_of(archive, lacking.id)? else {
                fetched.uncopied.push(lacking);
                continue;
            };
            // Another database's commit is never reached by a replay of this one alone.
            if earlier.limit().is_some() {
                earlier.stop = Stop::At(fetched.time);
            }
            let replayed = self.replay(archive, &earlier, Wanted::Id(lacking.id));
            // The earlier copy may be unchecked, and must not fail the other databases.
            let checked =
                replayed.and_then(|mut one| Ok((one.rebuild.find_damaged()?, one.rebuild)));
            match checked {
                Ok((damaged, rebuild)) if damaged.is_empty() => fetched.rebuild.merge(rebuild)?,
                Err(error) if !error.is_damage() && !matches!(error, Error::Broken { .. }) => {
                    return Err(error);
                }
                _ => fetched.uncopied.push(lacking),
            }
        }
        if let Goal::Latest(_) = goal {
            let last = archive.last_timeline()?;
            let unfinished = last.filter(|last| last.number > fetched.timeline);
            fetched.unfinished_timeline = unfinished.map(|last| last.began);
        }
        Ok(fetched)
    }

    fn replay(&self, archive: &Archive<'_>, route: &Route, wanted: Wanted) -> Result<Fetched> {
        let (manifest, progress) = (&*route.manifest, self.progress);
        let is_wanted = |listing: &&Listing| wanted.includes(listing.id, &listing.name);
        let listings: Vec<&Listing> = manifest.databases.iter().filter(is_wanted).collect();
        let mut uncopied = manifest.uncopied.clone();
        uncopied.retain(|one| wanted.includes(one.id, &one.name));
        let frames = listings.iter().flat_map(|listing| &listing.frames);
        let pages_size: u64 = frames.map(|frame| u64::from(frame.size)).sum();
        progress.expect(pages_size + archive.log_size(&manifest.name)?);

        let copies = (listings.iter()).map(|one| Ok(FileCopy::new(self.scratch, &one.state)?));
        let copies: Vec<FileCopy> = copies.collect::<Result<_>>()?;
        let id = manifest.name.id;
        pages::download(archive.bucket, id, &listings, DOWNLOADS_AT_ONCE, &|piece| {
            progress.advance(piece.compressed_size);
            Ok(copies[piece.database].fill(piece.bytes, piece.offset)?)
        })?;
        let mut rebuild = manifest.rebuild(self.scratch, wanted, route.limit());
        for (listing, copy) in listings.iter().zip(copies) {
            progress.pass(listing.id, &listing.state);
            rebuild.add_copy(listing.id, &listing.name, copy, listing.state);
        }
        let start = Reached {
            time: None,
            cursor: manifest.start(),
        };
        let reached = route.follow(archive, &mut rebuild, start, |entry| {
            let events = Outline::of(entry.payload).map_or(Vec::new(), |one| one.events);
            for (database, event) in events {
                match event {
                    Event::Commit { state, .. } => progress.pass(database, &state),
                    Event::Drop => uncopied.retain(|one| one.id != database),
                    Event::Chunk { .. } => {}
                }
            }
        })?;
        Ok(Fetched {
            rebuild,
            shards: BTreeMap::new(),
            archive: manifest.archive,
            last_segment: archive.last_segment,
            timeline: manifest.timeline.number,
            began: manifest.timeline.began,
            index: reached.cursor.index - 1,
            time: manifest.name.time.max(reached.time.unwrap_or_default()),
            unfinished_timeline: None,
            uncopied,
            damage: Vec::new(),
        })
    }
}
