//! Makes `--backup-take-over` act once, even if it is left in a configuration file or the environment. Otherwise two
//! servers that both have the flag would take one backup from each other at every start.
//!
//! The flag is spent as soon as the archive is found to be this server's, whether or not it had to be taken over. A
//! marker file records that, and a start without the flag removes the marker. Each shard has an archive of its own, and
//! so a marker in its own folder.

use std::path::{Path, PathBuf};
use std::{fs, io};

use dolerite_store::replace_file;

use crate::Result;
use crate::error::failed;
use crate::owner::IDENTITY_FILE;

const MARKER_FILE: &str = "backup-taken-over";

/// Copies shard 0's marker to the `folder` of a replica that is new, which it is until it has an identity. An older
/// replica keeps its own state, because it may not have had the chance to take its archive over yet.
pub(crate) fn inherit(folder: &Path, system_shard_folder: &Path) -> Result<()> {
    if !exists(&folder.join(IDENTITY_FILE))? && exists(&system_shard_folder.join(MARKER_FILE))? {
        replace_file(folder, MARKER_FILE, &[])?;
    }
    Ok(())
}

fn exists(path: &Path) -> Result<bool> {
    path.try_exists().map_err(failed("read", path))
}

pub(crate) enum Takeover {
    NotRequested,
    Allowed { data: PathBuf },
    Spent,
}

impl Takeover {
    pub fn load(data: &Path, is_requested: bool) -> Result<Self> {
        let marker = data.join(MARKER_FILE);
        if !is_requested {
            return match fs::remove_file(&marker) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    Err(failed("remove", &marker)(error))
                }
                _ => Ok(Self::NotRequested),
            };
        }
        if exists(&marker)? {
            return Ok(Self::Spent);
        }
        Ok(Self::Allowed {
            data: data.to_owned(),
        })
    }

    pub fn is_allowed(&self) -> bool {
        matches!(self, Self::Allowed { .. })
    }

    /// A failure to write the marker is only logged, because a full disk must not stop the log from being shipped.
    pub fn spend(&mut self) {
        if let Self::Allowed { data } = self {
            if let Err(error) = replace_file(data, MARKER_FILE, &[]) {
                tracing::warn!(
                    "remove --backup-take-over, or it will act again at the next start: {error}"
                );
            }
            *self = Self::Spent;
        }
    }

    /// Tells the operator of a refused server how to take the backup over.
    pub fn advice(&self) -> &'static str {
        match self {
            Self::Spent => {
                "start once without --backup-take-over, which has already been used, and then once with it"
            }
            _ => "start once with --backup-take-over",
        }
    }
}
