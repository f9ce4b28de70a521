//! Rebuilds databases from one shard's archive at one point, each in a file of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use dolerite_store::history::{DatabaseFilter, EntrySummary, Event, FileCopy, Rebuild};
use dolerite_store::{CommitNumber, CopyId, DatabaseId, LogIndex, Ownership, Shard};

use super::Progress;
use crate::format::{BaseBackupName, Listing, Manifest, Timeline, Uncopied};
use crate::pages::{self, DOWNLOADS_AT_ONCE};
use crate::plan::{self, ArchiveView, OnEntry, ReplayPlan, ReplayPosition, Target};
use crate::segments::{Cursor, READ_AHEAD, SegmentCache, SegmentReader};
use crate::{Bucket, Error, Result, Time, catalog};

#[derive(Clone, Copy)]
pub(super) enum Goal<'a> {
    /// The newest state, by a replay that includes this entry if one is given.
    Latest(Option<LogIndex>),
    Time(Time),
    /// A commit of the last database with this name, and this id if one is given. With no number, its last commit.
    Commit(&'a str, Option<CopyId>, Option<CommitNumber>),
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
    pub index: LogIndex,
    pub time: Time,
    pub unfinished_timeline: Option<Time>,
    /// With several shards, the moment that each has reached.
    pub shards: BTreeMap<u32, Time>,
    /// When the timeline began.
    pub began: Time,
    /// Databases that existed, but of which the archive has no copy.
    pub uncopied: Vec<Uncopied>,
    /// What was wrong with the base backups that were passed over for earlier ones.
    pub damage: Vec<String>,
}

impl Fetched {
    pub fn absorb(&mut self, shard: u32, other: Self) -> Result<()> {
        self.shards.insert(shard, other.time);
        self.time = self.time.max(other.time);
        self.uncopied.extend(other.uncopied);
        self.damage.extend(other.damage);
        self.unfinished_timeline = self.unfinished_timeline.or(other.unfinished_timeline);
        Ok(self.rebuild.merge(other.rebuild)?)
    }

    /// Maps each database to its latest copy that was ever owned.
    pub fn best_copies(&self) -> BTreeMap<DatabaseId, CopyId> {
        let mut copies = Vec::from_iter(self.rebuild.databases().iter());
        copies.retain(|(_, copy)| copy.state.ownership != Ownership::Arriving);
        copies.sort_by_key(|(_, copy)| copy.state.placement_epoch);
        copies
            .into_iter()
            .map(|(&id, copy)| (copy.state.database_id(id), id))
            .collect()
    }
}

struct Archive<'a> {
    bucket: &'a Bucket,
    base_backups: Vec<BaseBackupName>,
    last_segment: u64,
    /// The newest base backup's first segment, and the number and size of each from there on.
    newest_segments: (u64, Vec<(u64, u64)>),
    progress: &'a dyn Progress,
}

impl SegmentCache for Archive<'_> {
    fn insert(&self, _: u64, bytes: &Bytes) {
        self.progress.advance(bytes.len() as u64);
    }
}

impl ArchiveView for Archive<'_> {
    fn bucket(&self) -> &Bucket {
        self.bucket
    }

    fn base_backups(&self) -> &[BaseBackupName] {
        &self.base_backups
    }

    fn manifest(&self, base_backup: &BaseBackupName) -> Result<Arc<Manifest>> {
        catalog::manifest(self.bucket, base_backup).map(Arc::new)
    }

    fn last_timeline(&self) -> Result<Option<Timeline>> {
        match catalog::header(self.bucket, self.last_segment) {
            // Replay reports the damage if it needs that segment.
            Err(Error::Damaged { .. } | Error::Missing(_)) => Ok(None),
            header => Ok(Some(header?.timeline)),
        }
    }

    fn read(
        &self,
        manifest: &Manifest,
        cursor: &mut Cursor,
        on_entry: &mut OnEntry<'_>,
    ) -> Result<()> {
        let (bucket, last) = (self.bucket, Some(self.last_segment.max(cursor.segment)));
        let segments = SegmentReader {
            bucket,
            manifest,
            last,
            read_ahead: READ_AHEAD,
            cache: self,
        };
        segments.read(cursor, on_entry).map(drop)
    }
}

impl Archive<'_> {
    /// The total size of the segments from `base_backup` to the next base backup.
    fn log_size(&self, base_backup: &BaseBackupName) -> Result<u64> {
        let segments = match &self.newest_segments {
            (first, segments) if *first == base_backup.first_segment => segments,
            _ => &catalog::segments_from(self.bucket, base_backup.first_segment)?,
        };
        let next = self.base_backups.iter().find(|one| *one > base_backup);
        let is_before =
            |(number, _): &&(u64, u64)| next.is_none_or(|it| *number <= it.first_segment);
        Ok(segments
            .iter()
            .filter(is_before)
            .map(|(_, size)| size)
            .sum())
    }

    fn plan_to(&self, goal: Goal<'_>) -> Result<ReplayPlan> {
        match goal {
            Goal::Latest(Some(index)) => plan::to_latest_through(self, index),
            Goal::Latest(None) => plan::to_latest(self),
            Goal::Time(time) => plan::to_time(self, time),
            Goal::Commit(name, id, commit) => {
                let found = plan::find(self, name, id)?;
                plan::to_commit(self, name, found, commit.unwrap_or(found.last_commit))
            }
        }
    }
}

impl Fetcher<'_> {
    pub fn fetch(
        &self,
        bucket: &Bucket,
        goal: Goal<'_>,
        wanted: DatabaseFilter,
    ) -> Result<Fetched> {
        let base_backups = catalog::base_backups(bucket)?;
        let newest = base_backups.last().map_or(0, |newest| newest.first_segment);
        let segments = catalog::segments_from(bucket, newest)?;
        let mut archive = Archive {
            bucket,
            base_backups,
            last_segment: segments.last().map_or(newest, |&(number, _)| number),
            newest_segments: (newest, segments),
            progress: self.progress,
        };
        let mut damage = Vec::new();
        loop {
            match self.fetch_from(&archive, goal, &wanted) {
                Err(error)
                    if plan::exclude_base_backup(bucket, &mut archive.base_backups, &error) =>
                {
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
        wanted: &DatabaseFilter,
    ) -> Result<Fetched> {
        let plan = archive.plan_to(goal)?;
        let mut fetched = self.replay(archive, &plan, wanted.clone())?;
        for lacking in std::mem::take(&mut fetched.uncopied) {
            let Some(mut earlier) = plan.with_copy_of(archive, lacking.id)? else {
                fetched.uncopied.push(lacking);
                continue;
            };
            // Another database's commit is never reached by a replay of this one alone.
            if earlier.limit().is_some() {
                earlier.target = Target::At(fetched.time);
            }
            let replayed = self.replay(archive, &earlier, DatabaseFilter::Id(lacking.id));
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

    fn replay(
        &self,
        archive: &Archive<'_>,
        plan: &ReplayPlan,
        wanted: DatabaseFilter,
    ) -> Result<Fetched> {
        let (manifest, progress) = (&*plan.manifest, self.progress);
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
        let mut rebuild = manifest.rebuild(self.scratch, wanted, plan.limit());
        for (listing, copy) in listings.iter().zip(copies) {
            progress.pass(listing.id, &listing.state);
            rebuild.add_copy(listing.id, &listing.name, copy, listing.state);
        }
        let start = ReplayPosition {
            time: None,
            cursor: manifest.start(),
        };
        let reached = plan.replay(archive, &mut rebuild, start, |entry| {
            let events = EntrySummary::of(entry.payload).map_or(Vec::new(), |one| one.events);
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
