//! Plans the replay to a point in history: which base backup to start from, and where to stop.

use std::ops::ControlFlow;
use std::sync::Arc;

use dolerite_store::history::{EntrySummary, Event, Rebuild, RebuildTarget};
use dolerite_store::{CommitNumber, CopyId, LogIndex};

use crate::format::{
    BaseBackupName, MANIFESTS, Manifest, Origin, Timeline, packs_of, segment_name,
};
use crate::segments::{Cursor, Entry};
use crate::{Bucket, Error, Result, Time, catalog};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// The newest state in the archive. For a dropped database, that is its last state.
    Latest,
    Time(Time),
    /// One database's commit number.
    Commit(CommitNumber),
}

pub(crate) type OnEntry<'a> = dyn FnMut(&Entry<'_>) -> Result<ControlFlow<()>> + 'a;

/// Where manifests and entries are read: the archive alone, or with a cache and the local log in front.
pub(crate) trait ArchiveView {
    fn bucket(&self) -> &Bucket;
    /// The base backups that replay may start from, oldest first.
    fn base_backups(&self) -> &[BaseBackupName];
    fn manifest(&self, base_backup: &BaseBackupName) -> Result<Arc<Manifest>>;
    /// The timeline of the last segment, which may have no base backup yet.
    fn last_timeline(&self) -> Result<Option<Timeline>>;
    /// Moves `cursor` through the manifest's timeline, until `on_entry` breaks or there is no more.
    fn read(
        &self,
        manifest: &Manifest,
        cursor: &mut Cursor,
        on_entry: &mut OnEntry<'_>,
    ) -> Result<()>;
}

#[derive(Clone, Copy)]
pub(crate) enum Target {
    AtEnd,
    At(Time),
    /// Stops at one database's commit. `last_index` is where a later timeline branched off, after which the same
    /// numbers mean other commits.
    AtCommit {
        database: CopyId,
        commit: CommitNumber,
        last_index: LogIndex,
    },
}

pub(crate) struct ReplayPlan {
    pub manifest: Arc<Manifest>,
    pub target: Target,
}

/// How far replay has come: the time of its last change, and its next entry.
#[derive(Clone, Copy)]
pub(crate) struct ReplayPosition {
    pub time: Option<Time>,
    pub cursor: Cursor,
}

/// A database that was found by name, and the newest base backup from before its last commit.
#[derive(Clone, Copy)]
pub(crate) struct FoundDatabase {
    pub id: CopyId,
    pub last_commit: CommitNumber,
    pub base_backup: BaseBackupName,
}

/// If `error` names an object of one of `base_backups`, and an earlier one leads to the same points, removes that
/// base backup and returns true.
pub(crate) fn exclude_base_backup(
    bucket: &Bucket,
    base_backups: &mut Vec<BaseBackupName>,
    error: &Error,
) -> bool {
    let (Error::Missing(object) | Error::Damaged { object, .. }) = error else {
        return false;
    };
    let is_named = |one: &BaseBackupName| {
        let names = [one.object(), packs_of(one.id)];
        (names.iter()).any(|name| object.starts_with(&bucket.url_of(name)))
    };
    let mut pairs = base_backups.windows(2);
    let earlier = pairs.position(|pair| pair[0].timeline == pair[1].timeline && is_named(&pair[1]));
    earlier
        .map(|earlier| base_backups.remove(earlier + 1))
        .is_some()
}

pub(crate) fn empty_archive_error(bucket: &Bucket) -> Error {
    let url = bucket.url();
    Error::NotKept(match catalog::segments_from(bucket, 0) {
        Err(error) => return error,
        Ok(segments) if segments.is_empty() => format!("there is no backup at {url}"),
        Ok(_) => format!(
            "{url}/{MANIFESTS} has no manifest: the first snapshot was not finished, or is missing"
        ),
    })
}

pub(crate) fn to_latest(source: &dyn ArchiveView) -> Result<ReplayPlan> {
    let newest = source
        .base_backups()
        .last()
        .ok_or_else(|| empty_archive_error(source.bucket()))?;
    Ok(ReplayPlan {
        manifest: source.manifest(newest)?,
        target: Target::AtEnd,
    })
}

/// Plans a replay to the newest state that includes the entry `index`, if a base backup is old enough for that.
pub(crate) fn to_latest_through(source: &dyn ArchiveView, index: LogIndex) -> Result<ReplayPlan> {
    let newest = to_latest(source)?;
    let timeline = newest.manifest.name.timeline;
    let earlier = source.base_backups().iter().rev();
    for base_backup in earlier.take_while(|one| one.timeline == timeline) {
        let manifest = source.manifest(base_backup)?;
        if manifest.consistent_at <= index {
            return Ok(ReplayPlan { manifest, ..newest });
        }
    }
    Ok(newest)
}

pub(crate) fn to_time(source: &dyn ArchiveView, time: Time) -> Result<ReplayPlan> {
    let base_backups = source.base_backups();
    let position = base_backups.iter().rposition(|one| one.time <= time);
    match position.filter(|_| time <= Time::now()) {
        Some(position) if timeline_end(source, position)?.is_none_or(|end| time <= end) => {
            let manifest = source.manifest(&base_backups[position])?;
            Ok(ReplayPlan {
                manifest,
                target: Target::At(time),
            })
        }
        _ => Err(Error::NotKept(format!(
            "{time} is outside the backup, which holds {}",
            describe_restorable_times(source)?
        ))),
    }
}

/// Where the timeline ends, if the base backup at `position` is its last and another timeline follows.
fn timeline_end(source: &dyn ArchiveView, position: usize) -> Result<Option<Time>> {
    let (base_backups, bucket) = (source.base_backups(), source.bucket());
    let base_backup = base_backups[position];
    let mut next = match base_backups.get(position + 1) {
        Some(next) if next.timeline == base_backup.timeline => return Ok(None),
        Some(next) => source.manifest(next)?.timeline.clone(),
        None => match source.last_timeline()? {
            Some(last) if last.number > base_backup.timeline => last,
            _ => return Ok(None),
        },
    };
    // The timelines in between have no base backup.
    while next.number > base_backup.timeline + 1 {
        next = catalog::timeline_before(bucket, &next)?;
    }
    Ok(Some(match next.origin {
        Origin::Gap { after } => after.max(base_backup.time),
        Origin::New | Origin::Restore { .. } => next.began,
    }))
}

/// Describes the periods that can be restored, for an error message.
pub(crate) fn describe_restorable_times(source: &dyn ArchiveView) -> Result<String> {
    let (base_backups, bucket) = (source.base_backups(), source.bucket());
    let (mut ranges, mut count) = (Vec::new(), 0);
    for timeline in base_backups.chunk_by(|a, b| a.timeline == b.timeline) {
        count += timeline.len();
        let (first, last) = (timeline[0], timeline[timeline.len() - 1]);
        let end = match timeline_end(source, count - 1)? {
            Some(end) => end,
            None => {
                let change =
                    catalog::head(bucket, last.first_segment)?.and_then(|head| head.last_change);
                change.map_or(last.time, |mark| mark.time.max(last.time))
            }
        };
        ranges.push(format!("{} to {end}", first.time));
    }
    if ranges.is_empty() {
        Err(empty_archive_error(bucket))
    } else {
        Ok(ranges.join(", and "))
    }
}

/// Calls `inspect` with the manifests that lead to the newest state, newest first, until it has an answer. Each
/// comes with the last entry of its timeline that is on the way.
fn search_back<T>(
    source: &dyn ArchiveView,
    from: Option<BaseBackupName>,
    mut inspect: impl FnMut(&Arc<Manifest>, LogIndex) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let mut timeline = u64::MAX;
    let mut last_index = LogIndex::MAX;
    for base_backup in source.base_backups().iter().rev() {
        if base_backup.timeline > timeline {
            continue;
        }
        let manifest = source.manifest(base_backup)?;
        let is_on_the_way =
            manifest.consistent_at <= last_index && from.is_none_or(|from| *base_backup <= from);
        if is_on_the_way && let Some(answer) = inspect(&manifest, last_index)? {
            return Ok(Some(answer));
        }
        let is_first = source
            .base_backups()
            .iter()
            .find(|one| one.timeline == base_backup.timeline)
            == Some(base_backup);
        match manifest.timeline.origin {
            Origin::New if is_first => break,
            Origin::Restore {
                timeline: parent,
                index,
            } if is_first => {
                (timeline, last_index) = (parent, last_index.min(index));
            }
            _ => {}
        }
    }
    Ok(None)
}

/// Finds the id and the last commit of the last database called `name`, reading from the base backup up to `last_index`
/// and `time`. If `wanted` is given, only that id matches.
pub(crate) fn find_from(
    source: &dyn ArchiveView,
    manifest: &Manifest,
    name: &str,
    wanted: Option<CopyId>,
    last_index: LogIndex,
    time: Time,
) -> Result<Option<(CopyId, CommitNumber)>> {
    let is_wanted = |id| wanted.is_none_or(|wanted| wanted == id);
    let listed = manifest
        .databases
        .iter()
        .find(|one| one.name == name && is_wanted(one.id));
    let uncopied = (manifest.uncopied.iter()).find(|one| one.name == name && is_wanted(one.id));
    let listed = listed.map(|one| (one.id, one.state.commit));
    let mut found = listed.or(uncopied.map(|one| (one.id, one.commit)));
    source.read(manifest, &mut manifest.start(), &mut |entry| {
        if entry.index > last_index
            || entry.index > manifest.consistent_at && entry.time() > Some(time)
        {
            return Ok(ControlFlow::Break(()));
        }
        for (id, event) in EntrySummary::of(entry.payload)
            .into_iter()
            .flat_map(|one| one.events)
        {
            if let Event::Commit { state, creates, .. } = event
                && (creates == Some(name) && is_wanted(id)
                    || found.is_some_and(|(known, _)| known == id))
            {
                found = Some((id, state.commit));
            }
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(found)
}

pub(crate) fn absent(name: &str, point: Point) -> Error {
    Error::Absent(match point {
        Point::Time(time) => format!("database \"{name:.128}\" did not exist at {time}"),
        _ => format!("the backup lacks that state of database \"{name:.128}\""),
    })
}

/// Finds the last database that had this name, and this id if one is given. This reads the log back to that database's
/// last base backup.
pub(crate) fn find(
    source: &dyn ArchiveView,
    name: &str,
    id: Option<CopyId>,
) -> Result<FoundDatabase> {
    let mut seen: Option<(u64, LogIndex)> = None;
    let found = search_back(source, None, |manifest, last_index| {
        let timeline = manifest.timeline.number;
        let later = seen
            .replace((timeline, manifest.consistent_at))
            .filter(|later| later.0 == timeline);
        let last_index = later.map_or(last_index, |(_, consistent_at)| consistent_at);
        let found = find_from(source, manifest, name, id, last_index, Time(u64::MAX))?;
        let base_backup = manifest.name;
        Ok(found.map(|(id, last_commit)| FoundDatabase {
            id,
            last_commit,
            base_backup,
        }))
    })?;
    found.ok_or_else(|| match source.base_backups() {
        [] => empty_archive_error(source.bucket()),
        _ => Error::UnknownDatabase(format!("the backup holds no database \"{name:.128}\"")),
    })
}

pub(crate) fn to_commit(
    source: &dyn ArchiveView,
    name: &str,
    found: FoundDatabase,
    commit: CommitNumber,
) -> Result<ReplayPlan> {
    let FoundDatabase {
        id,
        last_commit,
        base_backup,
    } = found;
    if commit > last_commit {
        let message =
            format!("database \"{name}\" has no commit {commit}: its last is {last_commit}");
        return Err(Error::NotKept(message));
    }
    let mut oldest = last_commit;
    let plan = search_back(source, Some(base_backup), |manifest, last_index| {
        // A base backup that does not list the database is from before its creation.
        match manifest.databases.iter().find(|one| one.id == id) {
            None if manifest.lacks(id) => Ok(None),
            Some(listing) if listing.consistent_at_commit > commit => {
                oldest = listing.consistent_at_commit;
                Ok(None)
            }
            _ => {
                let target = Target::AtCommit {
                    database: id,
                    commit,
                    last_index,
                };
                Ok(Some(ReplayPlan {
                    manifest: manifest.clone(),
                    target,
                }))
            }
        }
    })?;
    plan.ok_or_else(|| {
        Error::NotKept(format!(
            "commit {commit} of database \"{name}\" is outside the backup, which holds commits {oldest} to \
             {last_commit}"
        ))
    })
}

impl ReplayPlan {
    /// Plans a replay to the same point, from the timeline's last base backup that does not lack `database`.
    pub fn with_copy_of(&self, source: &dyn ArchiveView, database: CopyId) -> Result<Option<Self>> {
        let from = self.manifest.name;
        let earlier = source.base_backups().iter().rev();
        for base_backup in earlier.filter(|one| **one <= from && one.timeline == from.timeline) {
            let (manifest, target) = (source.manifest(base_backup)?, self.target);
            if !manifest.lacks(database) {
                return Ok(Some(Self { manifest, target }));
            }
        }
        Ok(None)
    }

    pub fn limit(&self) -> Option<(CopyId, CommitNumber)> {
        match self.target {
            Target::AtCommit {
                database, commit, ..
            } => Some((database, commit)),
            _ => None,
        }
    }

    /// Replays from `reached` to the target, and calls `after_entry` with each entry.
    pub fn replay<R: RebuildTarget>(
        &self,
        source: &dyn ArchiveView,
        rebuild: &mut Rebuild<R>,
        mut reached: ReplayPosition,
        mut after_entry: impl FnMut(&Entry<'_>),
    ) -> Result<ReplayPosition> {
        let (manifest, mut cursor) = (&*self.manifest, reached.cursor);
        let has_arrived = |rebuild: &Rebuild<R>, reached: &ReplayPosition| match self.target {
            _ if reached.cursor.index <= manifest.consistent_at => false,
            Target::AtEnd => false,
            Target::At(time) => reached.time >= Some(time),
            Target::AtCommit {
                database, commit, ..
            } => (rebuild.databases().get(&database)).is_some_and(|one| one.state.commit == commit),
        };
        if has_arrived(rebuild, &reached) {
            return Ok(reached);
        }
        let read = source.read(manifest, &mut cursor, &mut |entry| {
            let is_past = match self.target {
                Target::At(time) => {
                    entry.index > manifest.consistent_at && entry.time() > Some(time)
                }
                Target::AtCommit { last_index, .. } => entry.index > last_index,
                Target::AtEnd => false,
            };
            if is_past {
                return Ok(ControlFlow::Break(()));
            }
            if entry.time().is_some() {
                rebuild.apply(entry.index, entry.payload, entry.source)?;
                reached.time = entry.time();
            }
            reached.cursor.index = entry.index + 1;
            after_entry(entry);
            Ok(if has_arrived(rebuild, &reached) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        });
        reached.cursor.segment = cursor.segment;
        let is_consistent = reached.cursor.index > manifest.consistent_at;
        let intact_to = manifest.name.time.max(reached.time.unwrap_or_default());
        match read {
            Err(Error::Missing(_) | Error::Damaged { .. })
                if is_consistent
                    && matches!(self.target, Target::At(time) if time <= intact_to) =>
            {
                Ok(reached)
            }
            Err(cause @ (Error::Missing(_) | Error::Damaged { .. })) if is_consistent => {
                Err(Error::Broken {
                    cause: cause.into(),
                    reached: intact_to,
                })
            }
            Err(error) => Err(error),
            Ok(()) if !is_consistent => {
                let has_begun = reached.cursor.index > manifest.first_index;
                let next = segment_name(cursor.segment + u64::from(has_begun));
                Err(Error::Missing(source.bucket().url_of(&next)))
            }
            Ok(()) => match self.target {
                Target::AtCommit { commit, .. } if !has_arrived(rebuild, &reached) => {
                    Err(Error::NotKept(format!(
                        "commit {commit} fell in a gap of the backup, which holds {}",
                        describe_restorable_times(source)?
                    )))
                }
                _ => Ok(reached),
            },
        }
    }
}
