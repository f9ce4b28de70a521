//! Versions, holes, groups and lost tips.

use std::fs;
use std::sync::mpsc;

use dolerite_simdisk::Action;
use dolerite_store::{Error, Reader};

use super::*;

#[test]
fn holes_are_zero_in_reads_checksums_recovery_and_checkpoints() {
    let disk = new_disk();
    let (shard, database) = start(&disk);
    fill(&database, 1..=5, 7);
    shard.flush();
    shard.checkpoint().unwrap();
    commit(&database, |write_set| write_set.resize(1));
    fill(&database, [4], 9);
    shard.flush();
    assert_eq!(fillings(&database), [7, 0, 0, 9]);
    // An export adds up the pages of its copy, and compares the sum.
    assert_eq!(Export::new(&database).unwrap().state, database.state());

    drop((shard, database));
    let (shard, database) = start(&disk);
    assert_eq!(fillings(&database), [7, 0, 0, 9]);
    shard.close().unwrap();
    let file = fs::read(disk.root().join("databases/app.db")).unwrap();
    assert_eq!(file, [7, 0, 0, 9].map(|byte| [byte; PAGE]).concat());
}

fn pages_of(reader: &Reader) -> Vec<Vec<u8>> {
    let numbers = 1..=reader.page_count();
    numbers
        .map(|number| reader.page(number).unwrap().to_vec())
        .collect()
}

fn change_at_random(
    write_set: &mut WriteSet,
    model: &mut Vec<Vec<u8>>,
    random: &mut fastrand::Rng,
) {
    for _ in 0..random.u32(1..4) {
        if random.u32(..4) == 0 {
            model.truncate(random.usize(..=model.len()));
            write_set.resize(model.len() as u32);
        }
        let size = model.first().map_or(PAGE << random.u32(..3), Vec::len);
        let index = random.usize(..6);
        model.resize(model.len().max(index + 1), vec![0; size]);
        let start = random.usize(..size);
        random.fill(&mut model[index][start..size.min(start + 100)]);
        write_set.write(index as u32 + 1, &model[index]).unwrap();
    }
}

#[test]
fn random_growth_truncation_and_page_sizes_match_a_model() {
    let (disk, mut random) = (new_disk(), seeded());
    let options = Options {
        segment_size: 64 << 10,
        ..Options::default()
    };
    let mut model = Vec::new();
    for _ in 0..30 {
        let (shard, database) = start_with(&disk, options);
        let mut snapshots = Vec::new();
        for _ in 0..random.u32(1..30) {
            let mut reader = database.reader().unwrap();
            reader.pin().unwrap();
            snapshots.push((reader, model.clone()));
            for _ in 0..random.u32(1..4) {
                commit(&database, |write_set| {
                    change_at_random(write_set, &mut model, &mut random)
                });
            }
            shard.flush();
            if random.u32(..3) == 0 {
                shard.checkpoint().unwrap();
                assert_eq!(Export::new(&database).unwrap().state, database.state());
            }
            snapshots.retain(|(reader, expected)| {
                assert!(pages_of(reader) == *expected);
                random.bool()
            });
        }
    }
}

#[test]
fn a_group_can_change_the_page_size_and_keep_the_page_count() {
    let (shard, database) = start(&new_disk());
    fill(&database, [1], 1);
    commit(&database, |write_set| {
        write_set.resize(0);
        write_set.write(1, &[2; 2 * PAGE]).unwrap();
    });
    shard.flush();
    assert_eq!(database.state().file_size(), 2 * PAGE as u64);
}

#[test]
fn a_long_reader_keeps_one_old_version_of_each_page() {
    let (shard, database) = start(&new_disk());
    fill(&database, 1..=10, 1);
    shard.flush();
    let mut reader = database.reader().unwrap();
    reader.pin().unwrap();
    for byte in 2..200 {
        fill(&database, 1..=10, byte);
        shard.flush();
        assert_eq!(shard.page_bytes(), 2 * 10 * PAGE);
    }
    shard.checkpoint().unwrap();
    assert_eq!(reader.page(10).unwrap(), [1; PAGE]);
    drop(reader);
    shard.checkpoint().unwrap();
    assert_eq!(shard.page_bytes(), 0);
    assert_eq!(fillings(&database), [199; 10]);
}

#[test]
fn listeners_hear_of_each_durable_group_once() {
    let disk = new_disk();
    let (shard, database) = start(&disk);
    let (sender, heard) = mpsc::channel();
    database.listen(move |applied| {
        let pages = applied.pages.map(<[u32]>::to_vec);
        sender.send((u64::from(applied.commit), pages)).unwrap();
    });
    fill(&database, [1, 2], 1);
    fill(&database, [2, 3], 2);
    assert!(heard.try_recv().is_err());
    shard.flush();

    disk.fail_when(|step| step.is(Action::Sync, ".log"));
    fill(&database, [1], 3);
    shard.flush();
    disk.fail_when(|_| false);

    let mut writer = database.reader().unwrap();
    writer.pin_tip().unwrap();
    (writer.install(database.stage().unwrap().seal(0).unwrap())).unwrap();
    shard.flush();
    let heard: Vec<_> = heard.try_iter().collect();
    assert_eq!(heard, [(1, Some(vec![1, 2, 3])), (2, None)]);
}

#[test]
fn a_commit_that_spans_entries_applies_only_at_the_last() {
    let disk = new_disk();
    let (shard, database) = start(&disk);
    fill(&database, [1], 1);
    shard.flush();
    let receipt = fill(&database, 1..=6000, 2);
    let mut parts = 1;
    while shard.write_batch() {
        parts += 1;
        shard.checkpoint().unwrap();
        assert!(receipt.outcome().is_none());
        assert_eq!(fillings(&database), [1]);

        // Nor do its parts join those of the next large commit.
        let disk = SimDisk::new(&disk.after_power_cut(), 0).unwrap();
        let (shard, database) = start(&disk);
        assert_eq!(fillings(&database), [1]);
        fill(&database, 2..=3000, 3);
        shard.flush();
        drop((shard, database));
        assert_eq!(fillings(&start(&disk).1), [&[1][..], &[3; 2999]].concat());
    }
    assert!(parts > 2);
    let disk = SimDisk::new(&disk.after_power_cut(), 0).unwrap();
    assert_eq!(fillings(&start(&disk).1), [2; 6000]);
}

#[test]
fn what_a_writer_read_from_a_lost_tip_is_void_however_late_it_looks() {
    let disk = new_disk();
    let (shard, database) = start(&disk);
    let receipt = fill(&database, [1], 1);
    let mut writer = database.reader().unwrap();
    writer.pin_tip().unwrap();
    disk.fail_when(|step| step.is(Action::Sync, ".log"));
    shard.flush();
    assert!(matches!(receipt.outcome(), Some(Err(Error::Io { .. }))));

    let losses = database.losses();
    assert_eq!(writer.page(1).unwrap(), [1; PAGE]);
    let write_set = WriteSet::new(&writer, u64::MAX);
    assert!(writer.commit(write_set, None).is_err());
    writer.pin_tip().unwrap();
    assert_eq!(writer.page_count(), 0);
    assert_ne!(database.losses(), losses);
}
