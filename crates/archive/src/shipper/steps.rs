//! The steps in a base backup's life: upload, publication and expiry. Each runs as a background task.

use std::time::Duration;

use dolerite_platform::resources::lower_thread_priority;
use dolerite_store::Error::Dropped;
use dolerite_store::history::copy_base_file;
use dolerite_store::{CopyId, LogIndex};

use super::audit::Summary;
use super::task::Control;
use crate::format::{BaseBackupName, MANIFEST_MAGIC, MANIFESTS, Manifest, SegmentHeader, seal};
use crate::pages::{self, UploadObserver, Uploaded};
use crate::retention::{self, Pruned};
use crate::{Backup, Bucket, Error, Result, catalog, check};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub(super) enum Outcome {
    /// None of the databases that the newest base backup lacks can be copied yet.
    StillUncopied,
    Uploaded(Uploaded),
    /// The upload does not restore, and has been deleted.
    Discarded(Error),
    Published(Summary),
    Pruned(Pruned),
}

/// Reports an upload's progress and failures in the backup's status.
struct Reporter<'a> {
    backup: &'a Backup,
    control: &'a Control,
}

impl UploadObserver for Reporter<'_> {
    fn advance(&self, size: u64) -> Result<()> {
        self.backup.report(|status| status.bytes_shipped += size);
        self.control.proceed()
    }

    fn back_off(&self, error: &Error, earlier_failures: u32) -> Result<()> {
        let Self { backup, control } = self;
        if !control.set_error(Some(error.to_string())) {
            tracing::error!("a snapshot's upload is held up: {error}");
        }
        backup.report(|status| status.failures += 1);
        backup.wake_shipper();
        let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(earlier_failures));
        std::thread::sleep(pause.min(LONGEST_PAUSE));
        control.proceed()
    }

    fn pack_stored(&self) {
        self.control.set_error(None);
    }
}

pub(super) fn upload(backup: &Backup, control: &Control) -> Result<Outcome> {
    // A checkpoint shortens the log that must be replayed over the copies. The store reports its failure.
    let _ = backup.shard.checkpoint();
    pages::upload(&backup.bucket, &backup.shard, &Reporter { backup, control })
        .map(Outcome::Uploaded)
}

/// Uploads a base backup only if one of `databases`, which the last one lacks, can be read again.
pub(super) fn upload_if_repaired(
    backup: &Backup,
    control: &Control,
    databases: &[CopyId],
) -> Result<Outcome> {
    let is_repaired = |&id: &CopyId| {
        backup.shard.database_by_id(id).is_none_or(|database| {
            let copied = copy_base_file(&database, |_, _| control.proceed());
            matches!(copied, Ok(_) | Err(Error::Store(Dropped(_))))
        })
    };
    if databases.iter().any(is_repaired) {
        upload(backup, control)
    } else {
        Ok(Outcome::StillUncopied)
    }
}

/// Reads the upload back, and writes a manifest of the databases that restore from it (invariant 5).
pub(super) fn publish(
    backup: &Backup,
    control: &Control,
    uploaded: &Uploaded,
    head: &SegmentHeader,
    is_urgent: bool,
) -> Result<Outcome> {
    if !is_urgent {
        lower_thread_priority();
    }
    let bucket = &backup.bucket;
    let manifest = match checked_manifest(backup, control, uploaded, head) {
        Err(error) if error.is_damage() || matches!(error, Error::Invalid(_)) => {
            // An earlier attempt whose response was lost may have published a manifest for these packs.
            if catalog::base_backups(bucket)?
                .iter()
                .all(|one| one.id != uploaded.id)
            {
                retention::delete_packs(bucket, |id| id == uploaded.id)?;
            }
            return Ok(Outcome::Discarded(error));
        }
        manifest => manifest?,
    };
    control.proceed()?;
    let bytes = seal(MANIFEST_MAGIC, &manifest).into();
    let name = manifest.name.object();
    bucket.put_unique(&name, bytes).wait()?;
    match catalog::manifest(bucket, &manifest.name) {
        Err(error) if error.is_damage() => {
            bucket.delete(MANIFESTS, [name].into_iter())?;
            Err(error)
        }
        stored => Ok(Outcome::Published(stored?.into())),
    }
}

fn checked_manifest(
    backup: &Backup,
    control: &Control,
    uploaded: &Uploaded,
    head: &SegmentHeader,
) -> Result<Manifest> {
    let Backup { bucket, shard, .. } = backup;
    let mut manifest = Manifest {
        name: BaseBackupName {
            timeline: head.timeline.number,
            time: uploaded.time,
            first_segment: segment_with(bucket, uploaded.first_index, head)?,
            id: uploaded.id,
        },
        archive: head.archive,
        timeline: head.timeline.clone(),
        first_index: uploaded.first_index,
        consistent_at: uploaded.consistent_at,
        databases: uploaded.databases.clone(),
        uncopied: uploaded.uncopied.clone(),
        is_checked: true,
    };
    for damaged in check::read_back(bucket, &manifest, shard, &|| control.proceed())? {
        manifest.databases.retain(|one| one.id != damaged.id);
        manifest.uncopied.push(damaged);
    }
    Ok(manifest)
}

/// Finds the last segment of `head`'s timeline that starts no later than the entry `index`.
fn segment_with(bucket: &Bucket, index: LogIndex, head: &SegmentHeader) -> Result<u64> {
    let mut header = head.clone();
    while header.first_index > index {
        if header.number == head.timeline.first_segment {
            let problem =
                "this node's files are older than the timeline, until its next checkpoint";
            return Err(Error::Invalid(problem.to_owned()));
        }
        header = catalog::header(bucket, header.number - 1)?;
    }
    Ok(header.number)
}

pub(super) fn prune(backup: &Backup, control: &Control) -> Result<Outcome> {
    lower_thread_priority();
    let Backup { bucket, shard, .. } = backup;
    let read_back =
        |manifest: &Manifest| check::read_back(bucket, manifest, shard, &|| control.proceed());
    retention::prune(bucket, backup.options.retention, read_back).map(Outcome::Pruned)
}
