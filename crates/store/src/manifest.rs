//! The file that says what the base files hold, and which part of the log recovery needs.

use std::ops::Range;

use bytes::{Buf, BufMut};

use crate::codec::{Decoded, put_name, seal, take_name, unseal};
use crate::folder::Folder;
use crate::{Result, State};

const MAGIC: &[u8; 8] = b"DOLERMAN";
const NAME: &str = "manifest";
const DRAFT_NAME: &str = "manifest.new";

pub(crate) struct Manifest {
    /// Replay starts at the first of these entries. It must reach the last, since a checkpoint may have
    /// begun to write what they hold.
    pub needed: Range<u64>,
    pub databases: Vec<Listing>,
    /// Dropped databases whose files may still be there.
    pub dropped: Vec<String>,
}

pub(crate) struct Listing {
    pub id: u64,
    pub name: String,
    pub file: u64,
    pub saved: State,
}

impl Manifest {
    /// A folder without one is new, and has never purged its log.
    pub fn read(folder: &Folder) -> Result<Self> {
        if !folder.contains(NAME)? {
            return Ok(Self {
                needed: 1..1,
                databases: Vec::new(),
                dropped: Vec::new(),
            });
        }
        let file = folder.open(NAME)?;
        unseal(&file, MAGIC, &file.read_all()?, Self::decode)
    }

    fn decode(input: &mut &[u8]) -> Decoded<Self> {
        let needed = input.try_get_u64_le()?..input.try_get_u64_le()?;
        let mut databases = Vec::new();
        for _ in 0..input.try_get_u32_le()? {
            databases.push(Listing {
                id: input.try_get_u64_le()?,
                name: take_name(input)?.to_owned(),
                file: input.try_get_u64_le()?,
                saved: State::decode(input)?,
            });
        }
        let dropped = (0..input.try_get_u32_le()?)
            .map(|_| take_name(input).map(str::to_owned))
            .collect::<Decoded<_>>()?;
        Ok(Self {
            needed,
            databases,
            dropped,
        })
    }

    /// Replaces the folder's manifest atomically and durably.
    pub fn write(&self, folder: &Folder) -> Result<()> {
        let mut body = Vec::new();
        body.put_u64_le(self.needed.start);
        body.put_u64_le(self.needed.end);
        body.put_u32_le(self.databases.len() as u32);
        for listing in &self.databases {
            body.put_u64_le(listing.id);
            put_name(&mut body, &listing.name);
            body.put_u64_le(listing.file);
            listing.saved.encode(&mut body);
        }
        body.put_u32_le(self.dropped.len() as u32);
        for name in &self.dropped {
            put_name(&mut body, name);
        }
        let file = folder.create(DRAFT_NAME)?;
        file.write_at(&seal(MAGIC, &body), 0)?;
        file.sync()?;
        folder.rename(DRAFT_NAME, folder, NAME)?;
        folder.sync()
    }
}
