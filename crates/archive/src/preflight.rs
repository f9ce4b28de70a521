//! Checks that a store can hold this backup, and that the encryption key is the backup's.

use std::path::Path;
use std::sync::mpsc::channel;

use bytes::Bytes;
use dolerite_platform::thread;

use crate::backup::START_GRACE;
use crate::bucket::Cause;
use crate::error::no_thread;
use crate::format::{MANIFESTS, MARKER, MARKER_MAGIC, SEGMENTS, seal};
use crate::owner::IDENTITY_FILE;
use crate::{Bucket, Error, Result};

/// Fails with [`Error::Key`] unless the backup is empty or was written with the bucket's key, or lack of one.
pub fn check_key(bucket: &Bucket) -> Result<()> {
    let name = match bucket.any_in(MANIFESTS)? {
        None => bucket.any_in(SEGMENTS)?,
        name => name,
    };
    name.map_or(Ok(()), |name| check_key_of(bucket, &name))
}

fn check_key_of(bucket: &Bucket, name: &str) -> Result<()> {
    match bucket.get(name, Some(0..64)).wait() {
        Err(error @ Error::Key(_)) => Err(error),
        Err(error @ Error::Unreachable { cause, .. }) if cause != Cause::Permanent => Err(error),
        // Damage is reported later, by the reader that needs the object.
        _ => Ok(()),
    }
}

/// Writes the marker object, whose encryption fixes the key for all nodes and shards. Writing it twice shows
/// whether the store refuses to overwrite (invariant 1).
pub(crate) fn prepare_to_write(bucket: &Bucket) -> Result<()> {
    let top = bucket.of_shard(0, 0);
    check_key(&top)?;
    let marker = Bytes::from(seal(MARKER_MAGIC, &()));
    let problem = |problem| Error::Invalid(format!("{} {problem}", top.url()));
    for _ in 0..2 {
        match top.create(MARKER, marker.clone()).wait() {
            Ok(()) => {}
            Err(Error::Exists(_)) => return check_key_of(&top, MARKER),
            Err(Error::Unreachable {
                cause: Cause::NoConditionalWrite,
                ..
            }) => {
                return Err(problem(match bucket.is_folder() {
                    true => {
                        "is on a file system without hard links, which the backup needs so that it never \
                             overwrites an object; choose another for --backup"
                    }
                    false => {
                        "does not support conditional writes (If-None-Match), which the backup needs so \
                             that it never overwrites an object; upgrade the store, or choose another for --backup"
                    }
                }));
            }
            Err(error) => return Err(error),
        }
    }
    Err(problem(
        "ignores If-None-Match, so two servers could overwrite each other's objects; upgrade the store, \
             or choose another for --backup",
    ))
}

/// Fails if a server on the folder `data` should not start with this backup. An outage does not keep it from
/// serving, and nor does a denied request once the folder has had a backup.
pub fn check_before_serving(bucket: &Bucket, data: &Path) -> Result<()> {
    let bucket = bucket.clone();
    let (sender, outcome) = channel();
    let check = move || _ = sender.send(prepare_to_write(&bucket));
    thread::spawn("backup-check", check).map_err(no_thread)?;
    match outcome.recv_timeout(START_GRACE).unwrap_or(Ok(())) {
        Err(Error::Unreachable { cause, .. })
            if cause != Cause::Permanent || data.join(IDENTITY_FILE).exists() =>
        {
            Ok(())
        }
        outcome => outcome,
    }
}
