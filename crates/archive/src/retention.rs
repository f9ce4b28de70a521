//! Deletes what no moment within the retention period needs, once the base backup that would then be the oldest is
//! known to restore (invariant 5).

use std::time::Duration;

use crate::format::{
    BaseBackupName, MANIFESTS, Manifest, PACKS, SEGMENTS, Uncopied, numbers_in, segment_name,
};
use crate::{Bucket, Result, catalog};

/// How many of `base_backups` are followed by one that is itself old enough to restore the period's start.
pub(crate) fn expired_count(base_backups: &[BaseBackupName], retention: Duration) -> usize {
    let old = base_backups
        .iter()
        .take_while(|one| one.time.age() >= retention);
    old.count().saturating_sub(1)
}

pub(crate) struct Pruned {
    pub kept: Vec<BaseBackupName>,
    /// The base backups that turned out not to restore, each with the cause.
    pub broken: Vec<(BaseBackupName, String)>,
}

/// Deletes expired base backups, the log before the oldest that is kept, and the packs of unfinished uploads. It is
/// safe to interrupt at any point. `read_back` restores a base backup and returns its damaged databases.
pub(crate) fn prune(
    bucket: &Bucket,
    retention: Duration,
    read_back: impl Fn(&Manifest) -> Result<Vec<Uncopied>>,
) -> Result<Pruned> {
    let (base_backups, mut broken) = (catalog::base_backups(bucket)?, Vec::new());
    let mut count = expired_count(&base_backups, retention);
    while count > 0 {
        let oldest = base_backups[count];
        match can_replace(bucket, &oldest, &base_backups[..count], &read_back) {
            Ok(true) => break,
            Ok(false) => {}
            Err(error) if error.is_damage() => broken.push((oldest, error.to_string())),
            Err(error) => return Err(error),
        }
        count -= 1;
    }
    let (expired, kept) = base_backups.split_at(count);
    delete(bucket, expired, kept)?;
    let kept = kept.to_vec();
    Ok(Pruned { kept, broken })
}

fn can_replace(
    bucket: &Bucket,
    base_backup: &BaseBackupName,
    earlier: &[BaseBackupName],
    read_back: impl Fn(&Manifest) -> Result<Vec<Uncopied>>,
) -> Result<bool> {
    let manifest = catalog::manifest(bucket, base_backup)?;
    if !manifest.is_checked {
        return Ok(false);
    }
    // An earlier base backup, or the log after it, may hold the last good copy of a database that this one lacks.
    for other in earlier.iter().filter(|_| !manifest.uncopied.is_empty()) {
        let other = match catalog::manifest(bucket, other) {
            Err(error) if error.is_damage() => return Ok(false),
            other => other?,
        };
        if !manifest.uncopied.iter().all(|one| other.lacks(one.id)) {
            return Ok(false);
        }
    }
    match read_back(&manifest)?.first() {
        Some(damaged) => Err(bucket.damaged(&base_backup.object(), &damaged.to_string())),
        None => Ok(true),
    }
}

fn delete(bucket: &Bucket, expired: &[BaseBackupName], kept: &[BaseBackupName]) -> Result<()> {
    let (Some(newest), Some(needed)) =
        (kept.last(), kept.iter().map(|one| one.first_segment).min())
    else {
        return Ok(());
    };
    // Manifests are deleted before their packs (invariant 3).
    bucket.delete(MANIFESTS, expired.iter().map(BaseBackupName::object))?;
    delete_packs(bucket, |id| {
        id < newest.id && kept.iter().all(|one| one.id != id)
    })?;
    if expired.is_empty() {
        return Ok(());
    }
    let numbers = catalog::segments_from(bucket, 0)?
        .into_iter()
        .map(|(number, _)| number);
    let unused = numbers.take_while(|&number| number < needed);
    bucket.delete(SEGMENTS, unused.map(segment_name))
}

/// Deletes the packs of the base backups whose ids satisfy `is_unused`.
pub(crate) fn delete_packs(bucket: &Bucket, is_unused: impl Fn(u64) -> bool) -> Result<()> {
    let packs = bucket.list(PACKS, None)?.into_iter().map(|(name, _)| name);
    let unused = packs.filter(|name| numbers_in(name).is_some_and(|[id, _]| is_unused(id)));
    bucket.delete(PACKS, unused)
}
