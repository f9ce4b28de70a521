//! From a point in history to the way there: which snapshot to start from, and where replay ends.

use std::ops::ControlFlow;
use std::sync::Arc;

use dolerite_store::history::{Event, Outline, Rebuild, Replica, Wanted};
use dolerite_store::{CommitNumber, Shard};

use crate::format::{MANIFESTS, Manifest, Origin, SnapshotName, Timeline, packs_of, segment_name};
use crate::segments::{Cursor, Entry};
use crate::{Bucket, Error, Result, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// The newest that there is. For a dropped database, its last state.
    Latest,
    Time(Time),
    /// One database's commit number.
    Commit(CommitNumber),
}

pub(crate) type Visit<'a> = dyn FnMut(&Entry<'_>) -> Result<ControlFlow<()>> + 'a;

/// Where manifests and entries are read: the archive alone, or with a cache and the local log in front.
pub(crate) trait Source {
    fn bucket(&self) -> &Bucket;
    /// Oldest first.
    fn snapshots(&self) -> &[SnapshotName];
    fn manifest(&self, snapshot: &SnapshotName) -> Result<Arc<Manifest>>;
    /// That of the last segment, which may have no snapshot yet.
    fn last_timeline(&self) -> Result<Option<Timeline>>;
    /// Moves `cursor` through the manifest's timeline, until `visit` breaks or there is no more.
    fn read(&self, manifest: &Manifest, cursor: &mut Cursor, visit: &mut Visit<'_>) -> Result<()>;
}

#[derive(Clone, Copy)]
pub(crate) enum Stop {
    AtEnd,
    At(Time),
    /// `last_index` is where a later timeline branched off, after which the numbers mean other commits.
    AtCommit {
        database: u64,
        commit: u64,
        last_index: u64,
    },
}

pub(crate) struct Route {
    pub manifest: Arc<Manifest>,
    pub stop: Stop,
}

/// How far replay has come: the time of its last change, and its next entry.
#[derive(Clone, Copy)]
pub(crate) struct Reached {
    pub time: Option<Time>,
    pub cursor: Cursor,
}

/// A database, and the newest snapshot from before its end.
#[derive(Clone, Copy)]
pub(crate) struct Found {
    pub id: u64,
    pub last_commit: u64,
    pub snapshot: SnapshotName,
}

impl Manifest {
    pub fn start(&self) -> Cursor {
        Cursor {
            segment: self.name.first_segment,
            index: self.first_index,
        }
    }

    /// One that has no copies yet.
    pub fn rebuild<R: Replica>(
        &self,
        scratch: &Shard,
        wanted: Wanted,
        limit: Option<(u64, u64)>,
    ) -> Rebuild<R> {
        let mut rebuild = Rebuild::new(scratch, wanted, self.whole_at, limit);
        (self.uncopied.iter()).for_each(|one| rebuild.pass_over(one.id));
        rebuild
    }
}

/// If `error` names an object of one of `snapshots`, and an earlier one leads to the same points, removes that
/// snapshot and returns true.
pub(crate) fn give_up_snapshot(
    bucket: &Bucket,
    snapshots: &mut Vec<SnapshotName>,
    error: &Error,
) -> bool {
    let (Error::Missing(object) | Error::Damaged { object, .. }) = error else {
        return false;
    };
    let is_named = |one: &SnapshotName| {
        let names = [one.object(), packs_of(one.id)];
        (names.iter()).any(|name| object.starts_with(&bucket.url_of(name)))
    };
    let mut pairs = snapshots.windows(2);
    let earlier = pairs.position(|pair| pair[0].timeline == pair[1].timeline && is_named(&pair[1]));
    earlier
        .map(|earlier| snapshots.remove(earlier + 1))
        .is_some()
}

pub(crate) fn nothing_kept(bucket: &Bucket) -> Error {
    let url = bucket.url();
    Error::NotKept(match bucket.segments_from(0) {
        Err(error) => return error,
        Ok(segments) if segments.is_empty() => format!("there is no backup at {url}"),
        Ok(_) => format!(
            "{url}/{MANIFESTS} has no manifest: the first snapshot was not finished, or is missing"
        ),
    })
}

pub(crate) fn to_latest(source: &dyn Source) -> Result<Route> {
    let newest = source
        .snapshots()
        .last()
        .ok_or_else(|| nothing_kept(source.bucket()))?;
    Ok(Route {
        manifest: source.manifest(newest)?,
        stop: Stop::AtEnd,
    })
}

/// To the end, by a way that passes the entry `index` if there is one.
pub(crate) fn to_latest_by(source: &dyn Source, index: u64) -> Result<Route> {
    let newest = to_latest(source)?;
    let timeline = newest.manifest.name.timeline;
    let earlier = source.snapshots().iter().rev();
    for snapshot in earlier.take_while(|one| one.timeline == timeline) {
        let manifest = source.manifest(snapshot)?;
        if manifest.whole_at <= index {
            return Ok(Route { manifest, ..newest });
        }
    }
    Ok(newest)
}

pub(crate) fn to_time(source: &dyn Source, time: Time) -> Result<Route> {
    let snapshots = source.snapshots();
    let position = snapshots.iter().rposition(|one| one.time <= time);
    match position.filter(|_| time <= Time::now()) {
        Some(position) if end_of(source, position)?.is_none_or(|end| time <= end) => {
            let manifest = source.manifest(&snapshots[position])?;
            Ok(Route {
                manifest,
                stop: Stop::At(time),
            })
        }
        _ => Err(Error::NotKept(format!(
            "{time} is outside the backup, which holds {}",
            kept_times(source)?
        ))),
    }
}

/// Where the timeline ends, if the snapshot at `position` is its last and another timeline follows.
fn end_of(source: &dyn Source, position: usize) -> Result<Option<Time>> {
    let (snapshots, bucket) = (source.snapshots(), source.bucket());
    let snapshot = snapshots[position];
    let mut next = match snapshots.get(position + 1) {
        Some(next) if next.timeline == snapshot.timeline => return Ok(None),
        Some(next) => source.manifest(next)?.timeline.clone(),
        None => match source.last_timeline()? {
            Some(last) if last.number > snapshot.timeline => last,
            _ => return Ok(None),
        },
    };
    // Those in between have no snapshot.
    while next.number > snapshot.timeline + 1 {
        next = bucket.timeline_before(&next)?;
    }
    Ok(Some(match next.origin {
        Origin::Gap { after } => after.max(snapshot.time),
        Origin::New | Origin::Restore { .. } => next.began,
    }))
}

/// In words.
pub(crate) fn kept_times(source: &dyn Source) -> Result<String> {
    let (snapshots, bucket) = (source.snapshots(), source.bucket());
    let (mut ranges, mut count) = (Vec::new(), 0);
    for timeline in snapshots.chunk_by(|a, b| a.timeline == b.timeline) {
        count += timeline.len();
        let (first, last) = (timeline[0], timeline[timeline.len() - 1]);
        let end = match end_of(source, count - 1)? {
            Some(end) => end,
            None => {
                let change = bucket
                    .head(last.first_segment)?
                    .and_then(|head| head.last_change);
                change.map_or(last.time, |mark| mark.time.max(last.time))
            }
        };
        ranges.push(format!("{} to {end}", first.time));
    }
    match ranges.is_empty() {
        true => Err(nothing_kept(bucket)),
        false => Ok(ranges.join(", and ")),
    }
}

/// Calls `visit` with the manifests that lead to the newest state, newest first, until it has an answer. Each
/// comes with the last entry of its timeline that is on the way.
fn search_back<T>(
    source: &dyn Source,
    from: Option<SnapshotName>,
    mut visit: impl FnMut(&Arc<Manifest>, u64) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let (mut timeline, mut last_index) = (u64::MAX, u64::MAX);
    for snapshot in source.snapshots().iter().rev() {
        if snapshot.timeline > timeline {
            continue;
        }
        let manifest = source.manifest(snapshot)?;
        let is_on_the_way =
            manifest.whole_at <= last_index && from.is_none_or(|from| *snapshot <= from);
        if is_on_the_way && let Some(answer) = visit(&manifest, last_index)? {
            return Ok(Some(answer));
        }
        let is_first = source
            .snapshots()
            .iter()
            .find(|one| one.timeline == snapshot.timeline)
            == Some(snapshot);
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

/// The id and the last commit of the last database to have `name`, and `wanted` for its id if that is given,
/// from the snapshot to an entry and a time.
pub(crate) fn holder_of(
    source: &dyn Source,
    manifest: &Manifest,
    (name, wanted): (&str, Option<u64>),
    last_index: u64,
    time: Time,
) -> Result<Option<(u64, u64)>> {
    let is_wanted = |id| wanted.is_none_or(|wanted| wanted == id);
    let listed = manifest
        .databases
        .iter()
        .find(|one| one.name == name && is_wanted(one.id));
    let uncopied = (manifest.uncopied.iter()).find(|one| one.name == name && is_wanted(one.id));
    let listed = listed.map(|one| (one.id, one.state.commit));
    let mut found = listed.or(uncopied.map(|one| (one.id, one.commit)));
    source.read(manifest, &mut manifest.start(), &mut |entry| {
        if entry.index > last_index || entry.index > manifest.whole_at && entry.time() > Some(time)
        {
            return Ok(ControlFlow::Break(()));
        }
        for (id, event) in Outline::of(entry.payload)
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

/// The last database that had this name, and this id if one is given. It reads the log back to that database's
/// last snapshot.
pub(crate) fn find(source: &dyn Source, name: &str, id: Option<u64>) -> Result<Found> {
    let mut seen: Option<(u64, u64)> = None;
    let found = search_back(source, None, |manifest, last_index| {
        let timeline = manifest.timeline.number;
        let later = seen
            .replace((timeline, manifest.whole_at))
            .filter(|later| later.0 == timeline);
        let last_index = later.map_or(last_index, |(_, whole_at)| whole_at);
        let found = holder_of(source, manifest, (name, id), last_index, Time(u64::MAX))?;
        let snapshot = manifest.name;
        Ok(found.map(|(id, last_commit)| Found {
            id,
            last_commit,
            snapshot,
        }))
    })?;
    found.ok_or_else(|| match source.snapshots() {
        [] => nothing_kept(source.bucket()),
        _ => Error::UnknownDatabase(format!("the backup holds no database \"{name:.128}\"")),
    })
}

pub(crate) fn to_commit(
    source: &dyn Source,
    name: &str,
    found: Found,
    commit: u64,
) -> Result<Route> {
    let Found {
        id,
        last_commit,
        snapshot,
    } = found;
    if commit > last_commit {
        let message =
            format!("database \"{name}\" has no commit {commit}: its last is {last_commit}");
        return Err(Error::NotKept(message));
    }
    let mut oldest = last_commit;
    let route = search_back(source, Some(snapshot), |manifest, last_index| {
        // One that does not list it is from before its creation.
        match manifest.databases.iter().find(|one| one.id == id) {
            None if manifest.lacks(id) => Ok(None),
            Some(listing) if listing.whole_at_commit > commit => {
                oldest = listing.whole_at_commit;
                Ok(None)
            }
            _ => {
                let (manifest, stop) = (
                    manifest.clone(),
                    Stop::AtCommit {
                        database: id,
                        commit,
                        last_index,
                    },
                );
                Ok(Some(Route { manifest, stop }))
            }
        }
    })?;
    route.ok_or_else(|| {
        Error::NotKept(format!(
            "commit {commit} of database \"{name}\" is outside the backup, which holds commits {oldest} to \
             {last_commit}"
        ))
    })
}

impl Route {
    /// To the same point, from the last snapshot of the timeline that does not lack `database`.
    pub fn with_copy_of(&self, source: &dyn Source, database: u64) -> Result<Option<Self>> {
        let from = self.manifest.name;
        let earlier = source.snapshots().iter().rev();
        for snapshot in earlier.filter(|one| **one <= from && one.timeline == from.timeline) {
            let (manifest, stop) = (source.manifest(snapshot)?, self.stop);
            if !manifest.lacks(database) {
                return Ok(Some(Self { manifest, stop }));
            }
        }
        Ok(None)
    }

    pub fn limit(&self) -> Option<(u64, u64)> {
        match self.stop {
            Stop::AtCommit {
                database, commit, ..
            } => Some((database, commit)),
            _ => None,
        }
    }

    /// Replays from `reached` to the stop, calling `after_entry` each time that it has moved.
    pub fn follow<R: Replica>(
        &self,
        source: &dyn Source,
        rebuild: &mut Rebuild<R>,
        mut reached: Reached,
        mut after_entry: impl FnMut(&Entry<'_>),
    ) -> Result<Reached> {
        let (manifest, mut cursor) = (&*self.manifest, reached.cursor);
        let has_arrived = |rebuild: &Rebuild<R>, reached: &Reached| match self.stop {
            _ if reached.cursor.index <= manifest.whole_at => false,
            Stop::AtEnd => false,
            Stop::At(time) => reached.time >= Some(time),
            Stop::AtCommit {
                database, commit, ..
            } => (rebuild.databases().get(&database)).is_some_and(|one| one.state.commit == commit),
        };
        if has_arrived(rebuild, &reached) {
            return Ok(reached);
        }
        let read = source.read(manifest, &mut cursor, &mut |entry| {
            let is_past = match self.stop {
                Stop::At(time) => entry.index > manifest.whole_at && entry.time() > Some(time),
                Stop::AtCommit { last_index, .. } => entry.index > last_index,
                Stop::AtEnd => false,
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
        let is_whole = reached.cursor.index > manifest.whole_at;
        let intact_to = manifest.name.time.max(reached.time.unwrap_or_default());
        match read {
            Err(Error::Missing(_) | Error::Damaged { .. })
                if is_whole && matches!(self.stop, Stop::At(time) if time <= intact_to) =>
            {
                Ok(reached)
            }
            Err(cause @ (Error::Missing(_) | Error::Damaged { .. })) if is_whole => {
                Err(Error::Broken {
                    cause: cause.into(),
                    reached: intact_to,
                })
            }
            Err(error) => Err(error),
            Ok(()) if !is_whole => {
                let has_begun = reached.cursor.index > manifest.first_index;
                let next = segment_name(cursor.segment + u64::from(has_begun));
                Err(Error::Missing(source.bucket().url_of(&next)))
            }
            Ok(()) => match self.stop {
                Stop::AtCommit { commit, .. } if !has_arrived(rebuild, &reached) => {
                    Err(Error::NotKept(format!(
                        "commit {commit} fell in a gap of the backup, which holds {}",
                        kept_times(source)?
                    )))
                }
                _ => Ok(reached),
            },
        }
    }
}
