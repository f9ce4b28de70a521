//! Checks that a base backup restores: in full by reading it back, or cheaply by listing its objects.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use dolerite_store::Shard;
use dolerite_store::history::{ChangedPages, DatabaseFilter, FileCopy, Rebuild};

use crate::format::{Manifest, PACKS, Uncopied, pack_name};
use crate::segments::{Entry, SegmentReader};
use crate::{Bucket, Error, Result, pages};

/// A check competes with the server's clients, so it uses fewer requests and less memory than a restore.
const REQUESTS_AT_ONCE: usize = 2;
const PAGE_MEMORY: usize = 32 << 20;

/// Restores the base backup from the bucket up to its consistent point, and returns the databases that do not match
/// their checksums. `scratch` provides disk space for the pages that replay changes. An error from `proceed` cancels
/// the check.
pub(crate) fn read_back(
    bucket: &Bucket,
    manifest: &Manifest,
    scratch: &Shard,
    proceed: &(dyn Fn() -> Result<()> + Sync),
) -> Result<Vec<Uncopied>> {
    let mut changed = ChangedPages::default();
    read_until_consistent(bucket, manifest, |entry| {
        changed.add_entry(entry.payload);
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

    let mut rebuild = manifest.rebuild::<FileCopy>(scratch, DatabaseFilter::All, None);
    rebuild.limit_memory(PAGE_MEMORY);
    for (listing, copy) in listings.iter().zip(copies) {
        rebuild.add_copy(listing.id, &listing.name, copy, listing.state);
    }
    read_until_consistent(bucket, manifest, |entry| {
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

/// Calls `on_entry` with each entry that has changes, up to the base backup's consistent point.
fn read_until_consistent(
    bucket: &Bucket,
    manifest: &Manifest,
    mut on_entry: impl FnMut(&Entry<'_>) -> Result<()>,
) -> Result<()> {
    let mut is_consistent = manifest.first_index > manifest.consistent_at;
    let segments = SegmentReader {
        bucket,
        manifest,
        // A restore reads the first segment even if it needs none of its entries.
        last: Some(if is_consistent {
            manifest.name.first_segment
        } else {
            u64::MAX
        }),
        read_ahead: REQUESTS_AT_ONCE,
        cache: &(),
    };
    let _ = segments.read(&mut manifest.start(), |entry| {
        if entry.index <= manifest.consistent_at && entry.time().is_some() {
            on_entry(entry)?;
        }
        is_consistent = entry.index >= manifest.consistent_at;
        Ok(if is_consistent {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        })
    })?;
    if !is_consistent {
        let problem = "its timeline ends before it is consistent";
        return Err(bucket.damaged(&manifest.name.object(), problem));
    }
    Ok(())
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

    /// Fails if a pack that `manifest` needs is missing or truncated.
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
