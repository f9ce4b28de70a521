//! The steps of making and expiring snapshots, each of which runs as a task.

use std::time::Duration;

use dolerite_store::Error::Dropped;

use super::chain::lower_priority;
use super::task::Control;
use super::watch::Standing;
use crate::format::{MANIFEST_MAGIC, MANIFESTS, Manifest, SegmentHeader, SnapshotName, seal};
use crate::pages::{self, Uploaded, Uploading};
use crate::retention::{self, Pruned};
use crate::{Backup, Bucket, Error, Result, check};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub(super) enum Done {
    /// None of the databases that the newest snapshot lacks can be copied yet.
    StillUncopied,
    Uploaded(Uploaded),
    /// The upload does not restore, and has been deleted.
    Discarded(Error),
    Published(Standing),
    Pruned(Pruned),
}

impl Uploading for (&Backup, &Control) {
    fn advance(&self, size: u64) -> Result<()> {
        self.0.report(|status| status.bytes_shipped += size);
        self.1.proceed()
    }

    fn wait_out(&self, error: &Error, earlier_failures: u32) -> Result<()> {
        let (backup, control) = self;
        if !control.set_trouble(Some(error.to_string())) {
            tracing::error!("a snapshot's upload is held up: {error}");
        }
        backup.report(|status| status.failures += 1);
        backup.wake.notify_one();
        let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(earlier_failures));
        std::thread::sleep(pause.min(LONGEST_PAUSE));
        control.proceed()
    }

    fn note_stored(&self) {
        self.1.set_trouble(None);
    }
}

pub(super) fn upload(backup: &Backup, control: &Control) -> Result<Done> {
    // It shortens the replay that the copies need. If it fails, the store says so.
    let _ = backup.shard.checkpoint();
    pages::upload(&backup.bucket, &backup.shard, &(backup, control)).map(Done::Uploaded)
}

/// Reading only these `databases` spares an upload that would lack them all again.
pub(super) fn upload_if_mended(
    backup: &Backup,
    control: &Control,
    databases: &[u64],
) -> Result<Done> {
    let is_mended = |&id: &u64| {
        backup.shard.database_by_id(id).is_none_or(|database| {
            let copied = database.copy_base(|_, _| control.proceed());
            matches!(copied, Ok(_) | Err(Error::Store(Dropped(_))))
        })
    };
    match databases.iter().any(is_mended) {
        true => upload(backup, control),
        false => Ok(Done::StillUncopied),
    }
}

/// Reads the upload back, and writes a manifest of the databases that restore from it (invariant 5).
pub(super) fn publish(
    backup: &Backup,
    control: &Control,
    uploaded: &Uploaded,
    head: &SegmentHeader,
    is_urgent: bool,
) -> Result<Done> {
    if !is_urgent {
        lower_priority();
    }
    let bucket = &backup.bucket;
    let manifest = match checked_manifest(backup, control, uploaded, head) {
        Err(error) if error.is_damage() || matches!(error, Error::Invalid(_)) => {
            // An earlier try whose reply was lost may have published it.
            if bucket.snapshots()?.iter().all(|one| one.id != uploaded.id) {
                retention::delete_packs(bucket, |id| id == uploaded.id)?;
            }
            return Ok(Done::Discarded(error));
        }
        manifest => manifest?,
    };
    control.proceed()?;
    let bytes = seal(MANIFEST_MAGIC, &manifest).into();
    let name = manifest.name.object();
    bucket.put_own(&name, bytes).wait()?;
    match bucket.manifest(&manifest.name) {
        Err(error) if error.is_damage() => {
            bucket.delete(MANIFESTS, [name].into_iter())?;
            Err(error)
        }
        stored => Ok(Done::Published(stored?.into())),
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
        name: SnapshotName {
            timeline: head.timeline.number,
            time: uploaded.time,
            first_segment: segment_with(bucket, uploaded.first_index, head)?,
            id: uploaded.id,
        },
        archive: head.archive,
        timeline: head.timeline.clone(),
        first_index: uploaded.first_index,
        whole_at: uploaded.whole_at,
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

/// The last segment of `head`'s timeline that starts no later than the entry `index`.
fn segment_with(bucket: &Bucket, index: u64, head: &SegmentHeader) -> Result<u64> {
    let mut header = head.clone();
    while header.first_index > index {
        if header.number == head.timeline.first_segment {
            let problem =
                "this node's files are older than the timeline, until its next checkpoint";
            return Err(Error::Invalid(problem.to_owned()));
        }
        header = bucket.header(header.number - 1)?;
    }
    Ok(header.number)
}

pub(super) fn prune(backup: &Backup, control: &Control) -> Result<Done> {
    lower_priority();
    let Backup { bucket, shard, .. } = backup;
    let read_back =
        |manifest: &Manifest| check::read_back(bucket, manifest, shard, &|| control.proceed());
    retention::prune(bucket, backup.options.retention, read_back).map(Done::Pruned)
}
