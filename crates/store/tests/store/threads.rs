//! The store with its own threads running.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{fs, thread};

use futures_lite::future::block_on;

use super::*;

const MOST_PAGES: u32 = 60;

/// Page 1 lists the stamp that each other page is filled with, so any mix of two commits shows.
fn write_stamps(database: &Arc<Database>, random: &mut fastrand::Rng, stamp: u64) -> Receipt {
    let mut writer = database.reader().unwrap();
    writer.pin_tip().unwrap();
    let mut write_set = WriteSet::new(&writer, u64::MAX);
    let mut list = match writer.page_count() {
        0 => vec![0; PAGE],
        _ => writer.page(1).unwrap().to_vec(),
    };
    if random.u32(..20) == 0 {
        let count = random.u32(1..MOST_PAGES).min(write_set.page_count());
        write_set.resize(count);
        list[8 * (count as usize + 1)..].fill(0);
    }
    for _ in 0..random.u32(1..6) {
        let (number, stamp) = (random.u32(2..=MOST_PAGES), stamp.to_le_bytes());
        write_set.write(number, &stamp.repeat(PAGE / 8)).unwrap();
        list[8 * number as usize..][..8].copy_from_slice(&stamp);
    }
    write_set.write(1, &list).unwrap();
    writer.commit(write_set, None).unwrap()
}

/// Returns how many different commits it saw.
fn check_stamps(database: &Arc<Database>, is_done: &AtomicBool, hold: Duration) -> usize {
    let (mut reader, mut latest, mut seen) = (database.reader().unwrap(), 0, 0);
    while !is_done.load(SeqCst) {
        reader.pin().unwrap();
        assert!(u64::from(reader.commit_number()) >= latest);
        seen += usize::from(u64::from(reader.commit_number()) > latest);
        latest = u64::from(reader.commit_number());
        let pages: Vec<_> = (1..=reader.page_count())
            .map(|n| reader.page(n).unwrap())
            .collect();
        // A page must stay as it is for as long as the pin, and so must the answer to asking again.
        thread::sleep(hold);
        for (page, number) in pages.iter().zip(1..).skip(1) {
            let expected = pages[0][8 * number as usize..][..8].repeat(PAGE / 8);
            assert!(*page == expected && reader.page(number).unwrap() == expected);
        }
    }
    seen
}

#[test]
fn readers_see_whole_commits_while_versions_are_pruned_spilled_and_checkpointed() {
    let (disk, mut random) = (new_disk(), seeded());
    let options = Options {
        page_memory: 80 * PAGE,
        checkpoint_log_size: 64 << 10,
        segment_size: 32 << 10,
        seed: None,
    };
    let (shard, database) = start_with(&disk, options);
    let (shard, is_done) = (Arc::new(shard), AtomicBool::new(false));
    shard.start().unwrap();
    thread::scope(|scope| {
        let (database, is_done) = (&database, &is_done);
        let readers = [0, 20, 2000].map(|micros| {
            scope.spawn(move || check_stamps(database, is_done, Duration::from_micros(micros)))
        });
        let writer = scope.spawn(|| {
            for stamp in 1..6000 {
                let receipt = write_stamps(database, &mut random, stamp);
                if stamp % 3 == 0 {
                    block_on(receipt.durable()).unwrap();
                }
            }
        });
        let written = writer.join();
        is_done.store(true, SeqCst);
        written.unwrap();
        assert!(readers.into_iter().all(|one| one.join().unwrap() > 1));
    });
    let base_file = fs::metadata(disk.root().join("databases/app.db"));
    assert!(base_file.unwrap().len() > 0, "no checkpoint ran");
    shard.close().unwrap();
    assert_eq!(
        Export::new(&start(&disk).1).unwrap().state,
        database.state()
    );
}

#[test]
#[cfg(target_os = "linux")]
fn an_idle_database_holds_no_descriptor_and_only_the_mapping_that_locks_it() {
    let disk = new_disk();
    let (shard, database) = start(&disk);
    fill(&database, 1..=3, 1);
    shard.flush();
    shard.checkpoint().unwrap();
    let path = disk.root().canonicalize().unwrap().join("databases/app.db");
    let is_mapped = || {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        maps.matches(path.to_str().unwrap()).count() > 1
    };
    assert!(is_mapped());

    let shard = Arc::new(shard);
    shard.start().unwrap();
    let is_let_go = (0..600).any(|_| {
        thread::sleep(Duration::from_millis(100));
        !is_mapped()
    });
    assert!(is_let_go);
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let mut files = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok());
    assert!(!files.any(|file| file == path));
    assert_eq!(fillings(&database), [1; 3]);
    shard.close().unwrap();
}
