//! An object that is missing, cut or altered is named, and never restored as a success.

use std::fs;

use crate::common::{Server, seeded};
use crate::support::*;

/// Makes a backup whose only base backup has pages, followed by several segments.
fn small_backup() -> (Archive, Vec<u8>) {
    let archive = Archive::in_folder();
    let mut server = Server::start();
    run(&server, &fill(300, 1000));
    server.restart_with(&archive.flags(&[]));
    for _ in 0..3 {
        wait_until_shipped(&server);
        run(&server, &fill(5, 1000));
    }
    let file = export(&server, "app");
    assert!(server.stop().success());
    (archive, file)
}

#[test]
fn each_damaged_object_is_named() {
    let ((archive, file), mut random) = (small_backup(), seeded());
    let objects = ["log", "pages", "snapshots"].map(|part| archive.files(part));
    assert!(objects[0].len() >= 5 && objects[1].len() == 1 && objects[2].len() == 1);
    let (first_segment, closing_segment) = (&objects[0][0], objects[0].last().unwrap());
    for path in objects.iter().flatten() {
        let (name, intact) = (name_of(path), fs::read(path).unwrap());
        let mut altered = intact.clone();
        altered[random.usize(..intact.len())] ^= 1 << random.u8(..8);
        let cut = intact[..random.usize(1..intact.len())].to_vec();
        let another = fs::read(if path == first_segment {
            closing_segment
        } else {
            first_segment
        });
        for bytes in [altered, cut, Vec::new(), another.unwrap()] {
            fs::write(path, bytes).unwrap();
            assert_says(&archive.try_restore(&[]).expect_err(name), name);
        }
        fs::remove_file(path).unwrap();
        match archive.try_restore(&[]) {
            Ok(restored) => assert!(
                path == closing_segment && restored.file("app") == file,
                "{name}"
            ),
            Err(error) if *path == objects[2][0] => {
                assert_says(&error, "snapshots has no manifest")
            }
            Err(error) => assert_says(&error, &format!("{name} is missing")),
        }
        fs::write(path, intact).unwrap();
    }
    assert!(archive.restore(&[]).file("app") == file);
}

#[test]
fn what_comes_before_a_missing_segment_can_be_restored() {
    let (archive, _) = small_backup();
    let segments = archive.files("log");
    fs::remove_file(&segments[segments.len() - 2]).unwrap();
    let error = archive.try_restore(&[]).unwrap_err();
    let (_, time) = error.trim().split_once("intact up to ").expect(&error);
    assert_eq!(archive.restore(&["--time", time]).read("app", COUNT), "310");
}

#[test]
fn a_segment_of_another_backup_is_not_replayed() {
    let ((archive, _), (other, _)) = (small_backup(), small_backup());
    fs::copy(&other.files("log")[2], &archive.files("log")[2]).unwrap();
    assert_says(
        &archive.try_restore(&[]).unwrap_err(),
        "belongs to another backup",
    );
}

#[test]
fn verify_fails_on_damage_and_on_another_servers_backup() {
    let (archive, _) = small_backup();
    assert_says(&archive.verify(None).unwrap(), "The backup restores to 2");
    let stranger = Server::start();
    assert_says(
        &archive.verify(Some(&stranger)).unwrap_err(),
        "does not have what the server has: app",
    );
    let pack = archive.files("pages").remove(0);
    fs::remove_file(&pack).unwrap();
    assert_says(&archive.verify(None).unwrap_err(), name_of(&pack));
}
