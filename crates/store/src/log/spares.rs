//! Purged segments, kept to be written over: their blocks are allocated already, so syncing them is cheap.

use std::sync::Arc;

use parking_lot::Mutex;

use super::format::segment_sequence;
use crate::folder::Folder;
use crate::{Handle, Result};

const SUFFIX: &str = ".spare";
const FRESH: &str = "fresh.spare";

pub(super) struct Spares {
    folder: Folder,
    limit: usize,
    names: Mutex<Vec<String>>,
}

impl Spares {
    pub fn open(folder: Folder, limit: usize) -> Result<Arc<Self>> {
        let mut names = folder.list()?;
        names.retain(|name| name.ends_with(SUFFIX));
        let names = Mutex::new(names);
        Ok(Arc::new(Self {
            folder,
            limit,
            names,
        }))
    }

    /// A file to make a segment of, and its name.
    pub fn take(&self) -> Result<(String, Handle)> {
        let spare = self.names.lock().pop();
        match spare {
            Some(name) => self.folder.open(&name).map(|file| (name, file)),
            None => Ok((FRESH.to_owned(), self.folder.create(FRESH)?)),
        }
    }

    pub fn clear(&self) -> Result<()> {
        let names = std::mem::take(&mut *self.names.lock());
        names.iter().try_for_each(|name| self.folder.remove(name))
    }

    /// Keeps the segments below `below_sequence` as spares, and removes those for which there is no room.
    pub fn recycle(&self, below_sequence: u64) -> Result<()> {
        let Self { folder, limit, .. } = self;
        let room = limit.saturating_sub(self.names.lock().len());
        let mut kept = Vec::new();
        for name in folder.list()? {
            if segment_sequence(&name).is_none_or(|sequence| sequence >= below_sequence) {
                continue;
            }
            if kept.len() < room {
                let spare_name = format!("{name}{SUFFIX}");
                folder.rename(&name, folder, &spare_name)?;
                kept.push(spare_name);
            } else {
                folder.remove(&name)?;
            }
        }
        if !kept.is_empty() {
            // A file must have lost its old name for good before it gets a new header.
            folder.sync()?;
            self.names.lock().append(&mut kept);
        }
        Ok(())
    }
}
