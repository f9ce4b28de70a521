//! Makes `--backup-take-over` act once, even if it is left in a configuration file or the environment. Otherwise two
//! servers that both have the flag would take one backup from each other at every start.
//!
//! The flag is spent as soon as the archive is found to be this server's, whether or not it had to be taken over. A
//! marker file in the data folder records that, and a start without the flag removes the marker.

use std::path::{Path, PathBuf};
use std::{fs, io};

use dolerite_store::replace_file;

use crate::Result;
use crate::error::failed;

const MARKER_FILE: &str = "backup-taken-over";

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
        if marker.try_exists().map_err(failed("read", &marker))? {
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
