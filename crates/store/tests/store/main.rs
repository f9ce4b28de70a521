//! The store through its public interface, with pages that are not SQLite's.

mod damage;
mod pages;
mod threads;
mod votes;

use std::sync::Arc;

use dolerite_seeds::seeded;
use dolerite_simdisk::{Image, SimDisk};
use dolerite_store::{Database, Export, Options, Receipt, Result, Shard, WriteSet};

const PAGE: usize = 512;

fn new_disk() -> SimDisk {
    SimDisk::new(&Image::default(), 0).unwrap()
}

fn open(disk: &SimDisk, options: Options) -> Result<Shard> {
    Shard::open(Arc::new(disk.clone()), disk.root(), 0, options)
}

/// A shard and its database `app`, which is created if need be.
fn start_with(disk: &SimDisk, options: Options) -> (Shard, Arc<Database>) {
    let shard = open(disk, options).unwrap();
    if shard.is_new() {
        shard.create_database("app", None).unwrap();
        shard.flush();
    }
    let database = shard.database("app").unwrap();
    (shard, database)
}

fn start(disk: &SimDisk) -> (Shard, Arc<Database>) {
    start_with(disk, Options::default())
}

fn commit(database: &Arc<Database>, change: impl FnOnce(&mut WriteSet)) -> Receipt {
    let mut writer = database.reader().unwrap();
    writer.pin_tip().unwrap();
    let mut write_set = WriteSet::new(&writer, u64::MAX);
    change(&mut write_set);
    writer.commit(write_set, None).unwrap()
}

/// Fills each of the pages with one byte.
fn fill(database: &Arc<Database>, pages: impl IntoIterator<Item = u32>, byte: u8) -> Receipt {
    commit(database, |write_set| {
        (pages.into_iter()).for_each(|number| write_set.write(number, &[byte; PAGE]).unwrap());
    })
}

/// The byte that each durable page is filled with.
fn fillings(database: &Arc<Database>) -> Vec<u8> {
    let mut reader = database.reader().unwrap();
    reader.pin().unwrap();
    let filling = |number| {
        let page = reader.page(number).unwrap();
        assert!(page.iter().all(|&byte| byte == page[0]), "page {number}");
        page[0]
    };
    (1..=reader.page_count()).map(filling).collect()
}
