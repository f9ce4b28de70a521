//! Deletes what no moment within the retention period needs, once the snapshot that would then be the oldest is known
//! to restore (invariant 5).

use std::time::Duration;

use crate::format::{
    MANIFESTS, Manifest, PACKS, SEGMENTS, SnapshotName, Uncopied, numbers_in, segment_name,
};
use crate::{Bucket, Result};

/// How many of `snapshots` are followed by one that is itself old enough to restore the period's start.
pub(crate) fn expired_count(snapshots: &[SnapshotName], retention: Duration) -> usize {
    let old = snapshots
        .iter()
        .take_while(|one| one.time.age() >= retention);
    old.count().saturating_sub(1)
}

pub(crate) struct Pruned {
    pub kept: Vec<SnapshotName>,
    /// Those that turned out not to restore, each with the cause.
    pub broken: Vec<(SnapshotName, String)>,
}

/// Also removes the packs of snapshots that were never finished. It can be cut short at any point. `read_back`
/// restores a snapshot, and returns the databases that are damaged in it.
pub(crate) fn prune(
    bucket: &Bucket,
    retention: Duration,
    read_back: impl Fn(&Manifest) -> Result<Vec<Uncopied>>,
) -> Result<Pruned> {
    let (snapshots, mut broken) = (bucket.snapshots()?, Vec::new());
    let mut count = expired_count(&snapshots, retention);
    while count > 0 {
        let oldest = snapshots[count];
        match can_replace(bucket, &oldest, &snapshots[..count], &read_back) {
            Ok(true) => break,
            Ok(false) => {}
            Err(error) if error.is_damage() => broken.push((oldest, error.to_string())),
            Err(error) => return Err(error),
        }
        count -= 1;
    }
    let (expired, kept) = snapshots.split_at(count);
    delete(bucket, expired, kept)?;
    let kept = kept.to_vec();
    Ok(Pruned { kept, broken })
}

fn can_replace(
    bucket: &Bucket,
    snapshot: &SnapshotName,
    earlier: &[SnapshotName],
    read_back: impl Fn(&Manifest) -> Result<Vec<Uncopied>>,
) -> Result<bool> {
    let manifest = bucket.manifest(snapshot)?;
    if !manifest.is_checked {
        return Ok(false);
    }
    // An earlier one, or the log after it, may hold the last good copy of what this one lacks.
    for other in earlier.iter().filter(|_| !manifest.uncopied.is_empty()) {
        let other = match bucket.manifest(other) {
            Err(error) if error.is_damage() => return Ok(false),
            other => other?,
        };
        if !manifest.uncopied.iter().all(|one| other.lacks(one.id)) {
            return Ok(false);
        }
    }
    match read_back(&manifest)?.first() {
        Some(damaged) => Err(bucket.damaged(&snapshot.object(), &damaged.to_string())),
        None => Ok(true),
    }
}

fn delete(bucket: &Bucket, expired: &[SnapshotName], kept: &[SnapshotName]) -> Result<()> {
    let (Some(newest), Some(needed)) =
        (kept.last(), kept.iter().map(|one| one.first_segment).min())
    else {
        return Ok(());
    };
    // Invariant 3.
    bucket.delete(MANIFESTS, expired.iter().map(SnapshotName::object))?;
    delete_packs(bucket, |id| {
        id < newest.id && kept.iter().all(|one| one.id != id)
    })?;
    if expired.is_empty() {
        return Ok(());
    }
    let numbers = bucket
        .segments_from(0)?
        .into_iter()
        .map(|(number, _)| number);
    let unused = numbers.take_while(|&number| number < needed);
    bucket.delete(SEGMENTS, unused.map(segment_name))
}

/// Those of the snapshots whose ids are `unused`.
pub(crate) fn delete_packs(bucket: &Bucket, is_unused: impl Fn(u64) -> bool) -> Result<()> {
    let packs = bucket.list(PACKS, None)?.into_iter().map(|(name, _)| name);
    let unused = packs.filter(|name| numbers_in(name).is_some_and(|[id, _]| is_unused(id)));
    bucket.delete(PACKS, unused)
}
