//! Finding out whether a snapshot restores: in full by reading it back, or cheaply by listing its objects.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use dolerite_store::Shard;
use dolerite_store::history::{ChangedPages, FileCopy, Rebuild, Wanted};

use crate::format::{Manifest, PACKS, Uncopied, pack_name};
use crate::segments::{Entry, Segments};
use crate::{Bucket, Error, Result, pages};

/// A check runs beside a server's clients, so it takes far less than a restore.
const REQUESTS_AT_ONCE: usize = 2;
const PAGE_MEMORY: usize = 32 << 20;

/// Restores the snapshot from what the bucket holds, as far as it takes to be whole, and returns the databases that
/// do not add up to their checksums. `scratch` lends disk space for the pages that this replay changes. An error
/// from `proceed` ends it.
pub(crate) fn read_back(
    bucket: &Bucket,
    manifest: &Manifest,
    scratch: &Shard,
    proceed: &(dyn Fn() -> Result<()> + Sync),
) -> Result<Vec<Uncopied>> {
    let mut changed = ChangedPages::default();
    read_until_whole(bucket, manifest, |entry| {
        changed.note(entry.payload);
        proceed()
    })?;

    let listings = Vec::from_iter(&manifest.databases);
    let copies = (listings.iter())
        .map(|one| Ok(FileCopy::sparse(scratch, &one.state, one.id, &mut changed)?));
    let copies: Vec<FileCopy> = copies.collect::<Result<_>>()?;
    let id = manifest.name.id;
    pages::download(bucket, id, &listings, REQUESTS_AT_ONCE, &|piece| {
        copies[piece.database].fill(piece.bytes, piece.offset)?;
        proceed()
    })?;

    let mut rebuild = manifest.rebuild::<FileCopy>(scratch, Wanted::All, None);
    rebuild.limit_memory(PAGE_MEMORY);
    for (listing, copy) in listings.iter().zip(copies) {
        rebuild.add_copy(listing.id, &listing.name, copy, listing.state);
    }
    read_until_whole(bucket, manifest, |entry| {
        rebuild.apply(entry.index, entry.payload, entry.source)?;
        proceed()
    })?;
    damaged_in(&mut rebuild)
}

fn damaged_in(rebuild: &mut Rebuild<FileCopy>) -> Result<Vec<Uncopied>> {
    let damaged = rebuild.find_damaged()?.into_iter().map(|id| {
        let database = &rebuild.databases()[&id];
        Uncopied {
            id,
            name: database.name.clone(),
            commit: database.state.commit,
            problem: "its pages do not add up to the recorded checksum".to_owned(),
        }
    });
    Ok(damaged.collect())
}

/// Visits the entries with changes.
fn read_until_whole(
    bucket: &Bucket,
    manifest: &Manifest,
    mut visit: impl FnMut(&Entry<'_>) -> Result<()>,
) -> Result<()> {
    let mut is_whole = manifest.first_index > manifest.whole_at;
    let segments = Segments {
        bucket,
        manifest,
        // A restore reads the first even if it needs none of its entries.
        last: Some(match is_whole {
            true => manifest.name.first_segment,
            false => u64::MAX,
        }),
        read_ahead: REQUESTS_AT_ONCE,
        shelf: &(),
    };
    let _ = segments.read(&mut manifest.start(), |entry| {
        if entry.index <= manifest.whole_at && entry.time().is_some() {
            visit(entry)?;
        }
        is_whole = entry.index >= manifest.whole_at;
        Ok(match is_whole {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        })
    })?;
    let problem = "its timeline ends before it is whole";
    is_whole
        .then_some(())
        .ok_or_else(|| bucket.damaged(&manifest.name.object(), problem))
}

/// The stored size of each pack.
pub(crate) struct Packs(BTreeMap<String, u64>);

impl Packs {
    pub fn list(bucket: &Bucket) -> Result<Self> {
        Ok(Self(bucket.list(PACKS, None)?.into_iter().collect()))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Fails if one that `manifest` needs is missing or cut short.
    pub fn check(&self, bucket: &Bucket, manifest: &Manifest) -> Result<()> {
        let mut ends = BTreeMap::<u32, u32>::new();
        for frame in manifest.databases.iter().flat_map(|one| &one.frames) {
            let end = ends.entry(frame.pack).or_default();
            *end = (frame.offset + frame.size).max(*end);
        }
        for (pack, end) in ends {
            let name = pack_name(manifest.name.id, pack);
            match self.0.get(&name) {
                None => return Err(Error::Missing(bucket.url_of(&name))),
                Some(&size) if size < bucket.stored_size(end.into()) => {
                    return Err(bucket.damaged(&name, "it is cut short"));
                }
                Some(_) => {}
            }
        }
        Ok(())
    }
}
