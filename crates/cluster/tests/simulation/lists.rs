//! A database whose first pages hold a list of numbers. The pages after them only add bulk.

use std::sync::Arc;

use dolerite_store::{Database, Reader, Receipt, RequestId, Result, WriteSet};
use fastrand::Rng;

pub const PAGE: usize = 512;
const LIST_PAGES: u32 = 48;
const ITEMS_PER_PAGE: usize = PAGE / 8;

/// Reads the list, which ends at the first zero.
pub fn items(reader: &Reader) -> Result<Vec<u64>> {
    let mut items = Vec::new();
    for number in 1..=reader.page_count().min(LIST_PAGES) {
        items.extend(
            reader
                .page(number)?
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(u64::from_le_bytes),
        );
    }
    Ok(items.into_iter().take_while(|&item| item != 0).collect())
}

pub fn durable_items(database: &Arc<Database>) -> Result<Vec<u64>> {
    let mut reader = database.reader()?;
    reader.pin().and_then(|()| items(&reader))
}

/// The page that holds `item` at the end of the writer's list.
fn page_with(writer: &Reader, length: usize, item: u64) -> Result<(u32, Vec<u8>)> {
    let number = 1 + (length / ITEMS_PER_PAGE) as u32;
    let mut page = match number <= writer.page_count() {
        true => writer.page(number)?.to_vec(),
        false => vec![0; PAGE],
    };
    page[length % ITEMS_PER_PAGE * 8..][..8].copy_from_slice(&item.to_le_bytes());
    Ok((number, page))
}

pub fn noise(random: &mut Rng, pages: usize) -> Vec<u8> {
    let mut bytes = vec![0; pages * PAGE];
    random.fill(&mut bytes);
    bytes
}

/// Commits `item` with some random bulk, so that some commits span several entries and some shrink the file.
pub fn append(
    writer: &mut Reader,
    item: u64,
    request: Option<RequestId>,
    random: &mut Rng,
) -> Result<Receipt> {
    let mut write_set = WriteSet::new(writer, u64::MAX);
    let (number, page) = page_with(writer, items(writer)?.len(), item)?;
    write_set.write(number, &page)?;
    if random.u8(..20) == 0 {
        write_set.resize(write_set.page_count().min(LIST_PAGES + random.u32(..20)));
    }
    let count = if random.u8(..250) == 0 {
        5000
    } else {
        random.usize(..4)
    };
    let first = LIST_PAGES + random.u32(1..40);
    for (number, page) in (first..).zip(noise(random, count).chunks(PAGE)) {
        write_set.write(number, page)?;
    }
    writer.commit(write_set, request)
}

/// Appends by replacing the whole file, as VACUUM does.
pub fn append_by_install(writer: &mut Reader, item: u64, random: &mut Rng) -> Result<Receipt> {
    let staged = writer.database().stage()?;
    let list = items(writer)?.into_iter().chain([item]);
    staged
        .file()
        .write_at(&Vec::from_iter(list.flat_map(u64::to_le_bytes)), 0)?;
    let bulk = if random.u8(..4) == 0 { 4500 } else { 1 };
    staged
        .file()
        .write_at(&noise(random, bulk), u64::from(LIST_PAGES) * PAGE as u64)?;
    writer.install(staged.seal(PAGE as u32)?)
}
