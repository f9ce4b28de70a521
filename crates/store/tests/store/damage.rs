//! Files that something else has changed are refused, by name.

use std::fs;

use dolerite_store::Error;

use super::*;

const BASE_FILE: &str = "databases/app.db";
const SEGMENT: &str = "shards/0/log/0000000000000001.log";

/// Three pages in the base file, and two more commits to the second that are only in the log.
fn crashed() -> SimDisk {
    let disk = new_disk();
    let (shard, database) = start(&disk);
    fill(&database, 1..=3, 1);
    shard.flush();
    shard.checkpoint().unwrap();
    for byte in [2, 3] {
        let mut page = [1; PAGE];
        page[0] = byte;
        commit(&database, |draft| draft.write(2, &page).unwrap());
        shard.flush();
    }
    disk
}

fn edit(disk: &SimDisk, path: &str, change: impl FnOnce(&mut Vec<u8>)) {
    let path = disk.root().join(path);
    let mut bytes = fs::read(&path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[track_caller]
fn assert_refused(disk: &SimDisk, path: &str, offset: usize) {
    let message = open(disk, Options::default()).err().unwrap().to_string();
    let expected = format!("{path} is damaged at offset {offset}:");
    assert!(message.contains(&expected), "{message}");
}

#[test]
fn damage_stops_the_start_and_loses_nothing() {
    for (path, byte, offset) in [
        (BASE_FILE, PAGE + 300, PAGE),
        ("shards/0/manifest", 20, 0),
        (SEGMENT, 20, 0),
        (SEGMENT, 3 * 4096 + 60, 3 * 4096),
    ] {
        let disk = crashed();
        edit(&disk, path, |bytes| bytes[byte] ^= 1);
        assert_refused(&disk, path, offset);

        edit(&disk, path, |bytes| bytes[byte] ^= 1);
        let mut reader = start(&disk).1.reader().unwrap();
        reader.pin().unwrap();
        assert_eq!(reader.page(2)[..2], [3, 1]);
    }
}

#[test]
fn a_base_file_that_ends_too_early_stops_the_start() {
    let disk = crashed();
    edit(&disk, BASE_FILE, |bytes| bytes.truncate(2 * PAGE));
    assert_refused(&disk, BASE_FILE, 2 * PAGE);
}

#[test]
fn a_file_that_was_changed_while_the_server_was_stopped_is_not_served() {
    let changes: [fn(&mut Vec<u8>); 2] = [|bytes| bytes[27] += 1, |bytes| bytes.extend([0; PAGE])];
    for change in changes {
        let disk = crashed();
        start(&disk).0.close().unwrap();
        edit(&disk, BASE_FILE, change);
        let refused = start(&disk).1.reader().err().unwrap();
        assert!(matches!(refused, Error::ChangedOutside(path) if path.ends_with(BASE_FILE)));
    }
}

#[test]
fn an_export_notices_damage_on_a_page_that_the_log_never_touched() {
    let disk = crashed();
    edit(&disk, BASE_FILE, |bytes| bytes[2 * PAGE] ^= 1);
    let refused = start(&disk).1.export().err().unwrap();
    assert!(matches!(refused, Error::Damaged { path, .. } if path.ends_with(BASE_FILE)));
}

#[test]
fn a_new_database_never_replaces_a_file_that_is_not_the_stores() {
    let disk = new_disk();
    let (shard, _) = start(&disk);
    fs::write(disk.root().join("databases/mine.db"), "precious").unwrap();
    let refused = shard.create_database("mine", None).err().unwrap();
    assert!(matches!(refused, Error::ForeignFile(_)));
}
