//! The first start on a folder of an earlier format, when the power fails or the folder is damaged.

use std::sync::{Arc, Mutex};

use dolerite_simdisk::{Action, Image, SimDisk, Verdict};
use dolerite_store::{Options, Shard, State};

use super::*;

fn image_of(root: &Path) -> Image {
    let (mut image, mut folders) = (Image::default(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            let bytes = path.is_file().then(|| fs::read(&path).unwrap());
            image
                .0
                .insert(path.strip_prefix(root).unwrap().to_owned(), bytes);
            folders.extend(path.is_dir().then_some(path));
        }
    }
    image
}

/// Opens every shard, reads every page, and stops cleanly.
fn start_and_stop(disk: &SimDisk) -> Vec<(String, State)> {
    let first = Shard::open(Arc::new(disk.clone()), disk.root(), 0, Options::default()).unwrap();
    let others = first.data_folder().member_records().unwrap().into_keys();
    let others =
        Vec::from_iter(others.map(|number| first.data_folder().open_shard(number).unwrap()));
    let mut states = Vec::new();
    for shard in others.iter().chain([&first]) {
        for database in shard.databases() {
            states.push((
                database.name().to_owned(),
                dolerite_store::verify(&database).unwrap(),
            ));
        }
        shard.close().unwrap();
    }
    states
}

#[test]
fn a_power_cut_at_any_step_of_the_first_start_loses_nothing() {
    for fixture in [SINGLE, CLUSTER].into_iter().flat_map(Fixture::all) {
        let folder = fixture.unpack(&name(0));
        let disk = SimDisk::new(&image_of(&folder.path().join("data")), 1).unwrap();
        let (images, observed) = (Arc::new(Mutex::new(Vec::new())), disk.clone());
        let noted = images.clone();
        disk.set_hook(move |step| {
            if !matches!(step.action, Action::Read | Action::Open) {
                noted.lock().unwrap().push(observed.after_power_cut());
            }
            Verdict::Proceed
        });
        let states = start_and_stop(&disk);
        disk.set_hook(|_| Verdict::Proceed);
        let hashes = fs::read_dir(disk.root().join("shards/0/hashes")).unwrap();
        assert!(hashes.count() > 0 && states.len() > 2);

        let images = std::mem::take(&mut *images.lock().unwrap());
        println!("{} power cuts", images.len());
        for image in images {
            assert_eq!(start_and_stop(&SimDisk::new(&image, 0).unwrap()), states);
        }
    }
}

#[test]
fn a_file_that_was_damaged_before_the_upgrade_is_repaired_from_the_old_backup() {
    for fixture in Fixture::all(SINGLE) {
        let (folder, backup) = (fixture.unpack(&name(0)), fixture.unpack("backup"));
        let path = folder.path().join("data/databases/shop.db");
        let mut bytes = fs::read(&path).unwrap();
        bytes
            .iter_mut()
            .skip(2000)
            .step_by(4096)
            .for_each(|byte| *byte ^= 1);
        fs::write(path, bytes).unwrap();

        let url = backup_url(&backup);
        let server = Server::in_folder(folder, &[&["--backup", &url], &KEEP_HISTORY[..]].concat());
        verify(&server, &["--repair"]);
        fixture.check_served(&[server], &url);
    }
}
