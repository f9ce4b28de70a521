//! Files that the disk or another program has changed.

use std::fs;

use dolerite_simdisk::{Action, Verdict};
use dolerite_store::{Check, Error, RepairReply, RepairRequest, RepairSource, repair, verify};

use super::*;

const BASE_FILE: &str = "databases/app.db";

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
        commit(&database, |write_set| write_set.write(2, &page).unwrap());
        shard.flush();
    }
    disk
}

/// 200 pages in the base file, each filled with its number.
fn checkpointed() -> (SimDisk, Shard, Arc<Database>) {
    let disk = new_disk();
    let (shard, database) = start(&disk);
    (1..=200).for_each(|number| drop(fill(&database, [number], number as u8)));
    shard.flush();
    shard.checkpoint().unwrap();
    (disk, shard, database)
}

fn edit(disk: &SimDisk, path: &str, change: impl FnOnce(&mut Vec<u8>)) {
    let path = disk.root().join(path);
    let mut bytes = fs::read(&path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

fn rot(disk: &SimDisk, page: u64) {
    (disk.rot(BASE_FILE.as_ref(), (page - 1) * PAGE as u64 + 300)).unwrap();
}

fn hashes_file(disk: &SimDisk) -> String {
    let mut files = fs::read_dir(disk.root().join("shards/0/hashes")).unwrap();
    let name = files.next().unwrap().unwrap().file_name();
    format!("shards/0/hashes/{}", name.display())
}

/// The pages that `verify` names. `None` if it cannot tell which.
fn damaged(database: &Arc<Database>) -> Option<Vec<u32>> {
    match verify(database) {
        Ok(_) => Some(Vec::new()),
        Err(Error::DamagedPages(damage)) => damage.pages.clone(),
        Err(error) => panic!("{error}"),
    }
}

fn read(database: &Arc<Database>, number: u32) -> Result<Vec<u8>> {
    let mut reader = database.reader()?;
    reader.pin()?;
    reader.page(number).map(<[u8]>::to_vec)
}

struct Copy(Arc<Database>);

impl RepairSource for Copy {
    fn name(&self) -> String {
        "a copy".to_owned()
    }

    fn fetch(
        &mut self,
        _: &Arc<Database>,
        request: &RepairRequest,
    ) -> std::result::Result<RepairReply, String> {
        request.answer(&self.0).map_err(|error| error.to_string())
    }
}

fn repair_from(shard: &Shard, copies: &[&Arc<Database>]) {
    let source = |copy: &&Arc<Database>| Box::new(Copy(Arc::clone(copy))) as Box<dyn RepairSource>;
    repair(shard, false, || copies.iter().map(source).collect());
}

#[test]
fn a_damaged_page_is_refused_by_name_and_the_others_are_served() {
    let (disk, shard, database) = checkpointed();
    let mut reader = database.reader().unwrap();
    reader.pin().unwrap();
    reader.page_checked(7, Check::Recently).unwrap();
    rot(&disk, 7);
    assert!(reader.padded_page(7, Check::Recently).is_none());
    let message = reader.page(7).unwrap_err().to_string();
    let path = disk.root().join(BASE_FILE);
    assert_eq!(message, format!("page 7 of {} is damaged", path.display()));
    assert_eq!(reader.page(8).unwrap(), [8; PAGE]);
    assert!(shard.repairs().has_damage());
    assert!(matches!(
        Export::new(&database),
        Err(Error::DamagedPages(_))
    ));
}

#[test]
fn each_page_comes_from_whichever_copy_has_it_good() {
    let [
        (disk, shard, database),
        (second_disk, _second_shard, second),
        (third_disk, _third_shard, third),
    ] = [(); 3].map(|()| checkpointed());
    [3, 4, 5].into_iter().for_each(|page| rot(&disk, page));
    [3, 5].into_iter().for_each(|page| rot(&second_disk, page));
    [4, 5].into_iter().for_each(|page| rot(&third_disk, page));
    assert_eq!(damaged(&database).unwrap(), [3, 4, 5]);
    repair_from(&shard, &[&second, &third]);
    assert_eq!(damaged(&database).unwrap(), [5]);
    let report = shard.repairs().report();
    assert_eq!((report.pages_found, report.pages_repaired), (3, 2));
    assert_eq!(report.databases, [("app".to_owned(), 1)]);

    repair_from(&shard, &[&checkpointed().2]);
    assert!(!shard.repairs().has_damage());
    let restarted = SimDisk::new(&disk.after_power_cut(), 0).unwrap();
    assert_eq!(fillings(&start(&restarted).1), Vec::from_iter(1..=200));
}

#[test]
fn a_commit_over_a_damaged_page_does_not_depend_on_it() {
    let (disk, shard, database) = checkpointed();
    let good = fs::read(disk.root().join(BASE_FILE)).unwrap();
    let (offset, mut page) = (6 * PAGE as u64, [7; PAGE]);
    page[0] = 9;
    disk.overwrite(BASE_FILE.as_ref(), offset, &[9]).unwrap();
    commit(&database, |write_set| write_set.write(7, &page).unwrap());
    shard.flush();
    drop((shard, database));
    // As a replica would replay it.
    fs::write(disk.root().join(BASE_FILE), good).unwrap();
    let (_shard, database) = start(&disk);
    assert_eq!(read(&database, 7).unwrap(), page);
    verify(&database).unwrap();
}

#[test]
fn damage_under_a_logged_write_fails_only_that_page_and_loses_nothing() {
    let disk = crashed();
    let good = fs::read(disk.root().join(BASE_FILE)).unwrap();
    rot(&disk, 2);
    let (shard, database) = start(&disk);
    assert_eq!(damaged(&database).unwrap(), [2]);
    assert_eq!(read(&database, 3).unwrap(), [1; PAGE]);
    shard.close().unwrap();
    drop((shard, database));

    fs::write(disk.root().join(BASE_FILE), good).unwrap();
    assert_eq!(read(&start(&disk).1, 2).unwrap()[..2], [3, 1]);
}

#[test]
fn a_missing_file_that_is_put_back_is_brought_up_to_date() {
    let disk = crashed();
    let (original, away) = (disk.root().join(BASE_FILE), disk.root().join("away"));
    fs::rename(&original, &away).unwrap();
    let shard = Shard::open(
        Arc::new(dolerite_store::disk::OsDisk),
        disk.root(),
        0,
        Options::default(),
    )
    .unwrap();
    let database = shard.database("app").unwrap();
    shard.checkpoint().unwrap();
    assert_eq!(damaged(&database).unwrap(), [1, 2, 3]);
    fs::rename(&away, &original).unwrap();
    repair_from(&shard, &[]);
    verify(&database).unwrap();
    assert_eq!(read(&database, 2).unwrap()[..2], [3, 1]);
}

#[test]
fn a_file_that_is_cut_short_under_a_reader_fails_its_reads() {
    let (disk, shard, database) = checkpointed();
    let mut reader = database.reader().unwrap();
    reader.pin().unwrap();
    let page = reader.page(150).unwrap();
    let file = fs::File::options()
        .write(true)
        .open(disk.root().join(BASE_FILE));
    file.unwrap().set_len(96 * PAGE as u64).unwrap();
    assert_eq!(std::hint::black_box(page)[0], 0);
    assert!(reader.check_faults().is_err());
    assert_eq!(damaged(&database).unwrap(), Vec::from_iter(97..=200));

    repair_from(&shard, &[&checkpointed().2]);
    reader.pin().unwrap();
    assert_eq!(reader.page(150).unwrap(), [150; PAGE]);
    reader.check_faults().unwrap();
}

#[test]
fn an_unreadable_sector_is_written_again() {
    let (disk, shard, database) = checkpointed();
    disk.make_unreadable(BASE_FILE.as_ref(), 10 * PAGE as u64)
        .unwrap();
    assert!(damaged(&database).unwrap().contains(&11));
    repair_from(&shard, &[&checkpointed().2]);
    verify(&database).unwrap();
}

#[test]
fn damaged_hashes_are_worked_out_again() {
    let changes: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes[600] ^= 1,
        |bytes| bytes.copy_within(..512, 512),
        |bytes| bytes.truncate(700),
    ];
    for change in changes {
        let (disk, ..) = checkpointed();
        let path = hashes_file(&disk);
        let good = fs::read(disk.root().join(&path)).unwrap();
        edit(&disk, &path, change);
        // This page's hash is in the first sector, which is intact.
        rot(&disk, 5);
        let (shard, database) = start(&disk);
        assert_eq!(damaged(&database).unwrap(), [5]);
        shard.checkpoint().unwrap();
        assert_eq!(fs::read(disk.root().join(&path)).unwrap(), good);
    }
}

#[test]
fn lost_writes_to_both_a_page_and_its_hash_are_noticed() {
    let (disk, shard, database) = checkpointed();
    fill(&database, [9], 99);
    shard.flush();
    disk.set_hook(|step| {
        let is_hashes = step.action == Action::Write && step.path.starts_with("shards/0/hashes");
        match is_hashes || step.is(Action::Write, "app.db") {
            true => Verdict::Lose,
            false => Verdict::Proceed,
        }
    });
    shard.checkpoint().unwrap();
    let disk = SimDisk::new(&disk.after_power_cut(), 0).unwrap();
    let (restarted, copy) = start(&disk);
    assert_eq!(damaged(&copy), None);
    assert!(read(&copy, 1).is_err() && copy.reader().unwrap().pin_tip().is_err());

    repair_from(&restarted, &[&database]);
    assert_eq!(restarted.repairs().report().pages_repaired, 1);
    assert_eq!(read(&copy, 9).unwrap(), [99; PAGE]);
}

#[test]
fn a_damaged_database_can_be_dropped() {
    let (disk, ..) = checkpointed();
    rot(&disk, 1);
    let disk = {
        let mut image = disk.after_power_cut();
        image
            .0
            .retain(|path, bytes| bytes.is_none() || !path.starts_with("shards/0/hashes"));
        SimDisk::new(&image, 0).unwrap()
    };
    let (shard, database) = start(&disk);
    assert!(shard.repairs().has_damage());
    shard.drop_database(&database).unwrap();
    shard.flush();
    shard.checkpoint().unwrap();
    repair_from(&shard, &[]);
    assert!(!shard.repairs().has_damage() && !disk.root().join(BASE_FILE).exists());
}

#[test]
fn a_damaged_log_or_manifest_stops_the_start_and_loses_nothing() {
    const SEGMENT: &str = "shards/0/log/0000000000000001.log";
    for (path, byte, offset) in [
        ("shards/0/manifest", 20, 0),
        (SEGMENT, 20, 0),
        (SEGMENT, 3 * 4096 + 60, 3 * 4096),
    ] {
        let disk = crashed();
        edit(&disk, path, |bytes| bytes[byte] ^= 1);
        let message = open(&disk, Options::default()).err().unwrap().to_string();
        let expected = format!("{path} is damaged at offset {offset}:");
        assert!(message.contains(&expected), "{message}");

        edit(&disk, path, |bytes| bytes[byte] ^= 1);
        assert_eq!(read(&start(&disk).1, 2).unwrap()[..2], [3, 1]);
    }
}

#[test]
fn a_new_database_never_replaces_a_file_that_is_not_the_stores() {
    let disk = new_disk();
    let (shard, _) = start(&disk);
    fs::write(disk.root().join("databases/mine.db"), "precious").unwrap();
    let refused = shard.create_database("mine", None).err().unwrap();
    assert!(matches!(refused, Error::ForeignFile(_)));
}
