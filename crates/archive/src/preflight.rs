//! Whether a store can hold this backup, and whether the key is the backup's.

use std::path::Path;
use std::sync::mpsc::channel;

use bytes::Bytes;

use crate::backup::START_GRACE;
use crate::bucket::Cause;
use crate::claim::IDENTITY_FILE;
use crate::error::no_thread;
use crate::format::{MANIFESTS, MARKER, MARKER_MAGIC, SEGMENTS, seal};
use crate::{Bucket, Error, Result};

impl Bucket {
    /// Fails with [`Error::Key`] unless the backup is empty, or has this key or, like this, none.
    pub fn check_key(&self) -> Result<()> {
        let name = match self.any_in(MANIFESTS)? {
            None => self.any_in(SEGMENTS)?,
            name => name,
        };
        name.map_or(Ok(()), |name| self.check_key_of(&name))
    }

    fn check_key_of(&self, name: &str) -> Result<()> {
        match self.get(name, Some(0..64)).wait() {
            Err(error @ Error::Key(_)) => Err(error),
            Err(error @ Error::Unreachable { cause, .. }) if cause != Cause::Lasting => Err(error),
            // Damage is for whoever needs the object to tell.
            _ => Ok(()),
        }
    }

    /// Writes the marker, by which the first server settles the key for all nodes and shards. Writing it twice
    /// shows whether the store can keep invariant 1.
    pub(crate) fn prepare_to_write(&self) -> Result<()> {
        let top = self.of_shard(0, 0);
        top.check_key()?;
        let marker = Bytes::from(seal(MARKER_MAGIC, &()));
        let problem = |problem| Error::Invalid(format!("{} {problem}", top.url()));
        for _ in 0..2 {
            match top.create(MARKER, marker.clone()).wait() {
                Ok(()) => {}
                Err(Error::Exists(_)) => return top.check_key_of(MARKER),
                Err(Error::Unreachable {
                    cause: Cause::NoConditionalWrite,
                    ..
                }) => {
                    return Err(problem(match self.is_folder() {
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
    pub fn check_before_serving(&self, data: &Path) -> Result<()> {
        let (bucket, (sender, outcome)) = (self.clone(), channel());
        let thread = std::thread::Builder::new().name("backup-check".to_owned());
        (thread.spawn(move || sender.send(bucket.prepare_to_write()).is_ok()))
            .map_err(no_thread)?;
        match outcome.recv_timeout(START_GRACE).unwrap_or(Ok(())) {
            Err(Error::Unreachable { cause, .. })
                if cause != Cause::Lasting || data.join(IDENTITY_FILE).exists() =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }
}
