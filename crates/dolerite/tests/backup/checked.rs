//! Only what restores is published, kept in place of older snapshots, or called `shipping`.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::common::{Server, rows};
use crate::mock_s3::{Fault, MockS3};
use crate::support::*;

const HASTY: [&str; 2] = [
    "--backup-retention=500ms",
    "--backup-snapshot-interval=100ms",
];
const BALANCE: &str = "SELECT note FROM account";

/// Makes a database `bank`, whose file then holds the text `balance=1000`.
fn open_bank(server: &Server) {
    run(server, "CREATE DATABASE bank");
    let sql = "CREATE TABLE account(note); INSERT INTO account VALUES ('balance=1000')";
    rows(&mut connect(server, "bank"), sql);
}

fn rot(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    let at = bytes.windows(12).position(|text| text == b"balance=1000");
    bytes[at.unwrap() + "balance=".len()] = b'9';
    fs::write(file, bytes).unwrap();
}

fn edit_with_sqlite(file: &Path) {
    let connection = rusqlite::Connection::open(file).unwrap();
    let sql = "UPDATE account SET note = 'balance=9000'";
    connection.execute_batch(sql).unwrap();
}

/// Writes until there have been `count` more snapshots.
fn outlast_snapshots(server: &Server, count: usize) {
    for _ in 0..count {
        let last = status(server)["last_snapshot"].take();
        eventually("another snapshot", || {
            run(server, &fill(1, 10));
            status(server)["last_snapshot"] != last
        });
    }
}

#[test]
fn a_snapshot_that_the_store_altered_is_not_published() {
    for part in ["/pages/", "/snapshots/"] {
        let s3 = MockS3::start();
        let mut server = Server::start();
        run(&server, &fill(300, 1000));
        s3.fail(move |method, key| (method == "PUT" && key.contains(part)).then_some(Fault::Alter));
        server.restart_with(&s3.archive.flags(&[]));
        let status = wait_for_status(&server, |status| status["state"] == "failing");
        assert_says(status["error"].as_str().unwrap(), part);
        assert!(status["last_snapshot"].is_null() && status["last_checked_snapshot"].is_null());
        eventually("no manifest is left", || s3.count("/snapshots/") == 0);

        s3.heal();
        let status = wait_until_shipped(&server);
        assert_eq!(status["last_checked_snapshot"], status["last_snapshot"]);
        assert_eq!(s3.archive.restore(&[]).read("app", COUNT), "300");
    }
}

#[test]
fn a_database_that_is_damaged_on_disk_keeps_its_last_good_copy() {
    for harm in [rot, edit_with_sqlite] {
        let s3 = MockS3::start();
        let mut server = Server::start();
        open_bank(&server);
        server.restart_with(&s3.archive.flags(&[]));
        wait_until_shipped(&server);
        let mut bank = connect(&server, "bank");
        rows(
            &mut bank,
            "CREATE TABLE later(a); INSERT INTO later VALUES (7)",
        );
        assert!(server.stop().success());
        harm(&server.data().join("databases/bank.db"));

        // Otherwise the server would repair the file from the backup.
        let good_pack = s3.keys("/pages/").remove(0);
        s3.fail(move |method, key| (method == "GET" && key == good_pack).then_some(Fault::Refuse));
        server.restart_with(&s3.archive.flags(&HASTY));
        outlast_snapshots(&server, 12);
        let status = wait_for_status(&server, |status| status["lag_entries"] == 0);
        assert_eq!(status["state"], "failing");
        assert_eq!(status["missing_databases"], json!(["bank"]));
        let count = run(&server, COUNT).remove(0);
        server.kill();
        s3.heal();

        let restored = s3.archive.restore(&[]);
        assert_eq!(restored.read("bank", BALANCE), "balance=1000");
        assert_eq!(restored.read("bank", "SELECT a FROM later"), "7");
        assert_eq!(restored.read("app", COUNT), count);
        let restored = s3.archive.restore(&["--database=bank", "--commit=1"]);
        assert_eq!(restored.read("bank", BALANCE), "balance=1000");
    }
}

#[test]
fn a_database_with_no_good_copy_is_named_and_the_others_are_backed_up() {
    let archive = Archive::in_folder();
    let mut server = Server::start();
    open_bank(&server);
    assert!(server.stop().success());
    rot(&server.data().join("databases/bank.db"));
    server.restart_with(&archive.flags(&HASTY));
    eventually("the first segment expires", || {
        run(&server, &fill(1, 10));
        (archive.files("log").first()).is_some_and(|first| !name_of(first).ends_with("0001"))
    });
    server.restart_with(&archive.flags(&[]));
    let status = wait_for_status(&server, |status| {
        status["lag_entries"] == 0 && status["missing_databases"] == json!(["bank"])
    });
    assert_eq!(status["state"], "failing");
    assert_says(
        status["error"].as_str().unwrap(),
        "\"bank\" cannot be copied",
    );

    let count = run(&server, COUNT).remove(0);
    let restored = archive.restore(&["--database", "app"]);
    assert_eq!(restored.read("app", COUNT), count);
    let refusal = archive.try_restore(&["--database", "bank"]).unwrap_err();
    assert_says(&refusal, "no good copy of database \"bank\"");
    assert_says(&archive.verify(None).unwrap_err(), "bank: ");
    let folder = scratch();
    let whole = outcome(&mut archive.restore_command(&folder.path().join("data"), &[]));
    assert_says(&whole.unwrap_err(), "the others are whole:\n  bank: ");
    assert_eq!(run(&Server::in_folder(folder, &[]), COUNT), [count]);

    run(&server, "DROP DATABASE bank");
    assert_eq!(wait_until_shipped(&server)["missing_databases"], json!([]));
    assert_eq!(archive.restore(&[]).names(), ["app"]);
}

#[test]
fn retention_does_not_pass_a_snapshot_that_no_longer_restores() {
    let s3 = MockS3::start();
    let mut server = Server::start();
    run(&server, &fill(100, 1000));
    server.restart_with(&s3.archive.flags(&["--backup-snapshot-interval=100ms"]));
    wait_until_shipped(&server);
    outlast_snapshots(&server, 2);
    let count = run(&server, COUNT).remove(0);
    assert!(server.stop().success());
    let first = s3.keys("/snapshots/").remove(0);
    for pack in &s3.keys("/pages/")[1..] {
        s3.state().objects.get_mut(pack).unwrap()[500] ^= 1;
    }
    let restored = s3.archive.restore(&[]);
    assert_says(&restored.output, "an earlier snapshot was used");
    assert_eq!(restored.read("app", COUNT), count);
    assert_says(&s3.archive.verify(None).unwrap_err(), "/pages/");

    // Each new snapshot passes its first check, and then rots too.
    let (old, mut checked) = (s3.keys("/pages/"), HashSet::new());
    s3.fail(move |method, key| {
        let is_new = key.contains("/pages/") && !old.iter().any(|pack| pack == key);
        (method == "GET" && is_new && !checked.insert(key.to_owned())).then_some(Fault::Alter)
    });
    let log = server.divert_log();
    server.restart_with(&s3.archive.flags(&HASTY));
    eventually("the damage is found", || {
        run(&server, &fill(1, 10));
        (fs::read_to_string(&log).unwrap()).contains("no longer restores")
    });
    outlast_snapshots(&server, 8);
    assert_eq!(s3.keys("/snapshots/")[0], first);
    s3.heal();
    eventually("a good snapshot replaces it", || {
        run(&server, &fill(1, 10));
        s3.keys("/snapshots/")[0] != first
    });
}

#[test]
fn an_upgraded_server_takes_a_checked_snapshot() {
    let release = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/releases/0.1.0/single");
    let (archive, folder) = (Archive::in_folder(), scratch());
    for name in ["n0.tar.gz", "backup.tar.gz"] {
        let mut tar = Command::new("tar");
        tar.arg("-xzf").arg(release.join(name));
        outcome(tar.arg("-C").arg(folder.path())).unwrap();
    }
    fs::rename(folder.path().join("backup"), archive.folder()).unwrap();
    let checked = || {
        let snapshots = archive.list()["shards"][0]["ranges"][0]["snapshots"].take();
        let snapshots = snapshots.as_array().unwrap().iter();
        Vec::from_iter(snapshots.map(|one| one["checked"] == true))
    };
    let old = checked();
    assert!(!old.is_empty() && !old.contains(&true));

    // Nothing is written.
    let flags = archive.flags(&["--backup-retention=200years"]);
    let _server = Server::in_folder(folder, &flags);
    eventually("a checked snapshot", || checked().last() == Some(&true));
    assert_eq!(checked().len(), old.len() + 1);
    archive.verify(None).unwrap();
}

/// The server must notice what `lose` does, say so, and mend the backup. Returns its status then.
fn check_loss(archive: &Archive, lose: impl FnOnce()) -> serde_json::Value {
    let mut server = Server::start();
    run(&server, &fill(100, 1000));
    let log = server.divert_log();
    server.restart_with(&archive.flags(&[]));
    for _ in 0..3 {
        run(&server, &fill(1, 10));
        wait_until_shipped(&server);
    }
    let before = status(&server)["last_checked_snapshot"].take();
    lose();
    run(&server, &fill(1, 10));
    wait_for_status(&server, |status| status["last_checked_snapshot"] != before);
    let status = wait_until_shipped(&server);
    assert!(status["failures"].as_u64() > Some(0), "{status}");
    assert_says(&fs::read_to_string(log).unwrap(), "has lost objects");
    assert_says(
        &archive.verify(Some(&server)).unwrap(),
        "has what the server has",
    );
    status
}

#[test]
fn a_folder_that_is_moved_away_is_begun_again() {
    let archive = Archive::in_folder();
    let folder = archive.folder();
    let status = check_loss(&archive, || {
        fs::rename(&folder, folder.with_file_name("elsewhere")).unwrap();
    });
    assert_eq!(status["gap"]["before"], status["last_snapshot"]);
}

#[test]
fn a_bucket_that_is_emptied_is_begun_again() {
    let s3 = MockS3::start();
    let status = check_loss(&s3.archive, || s3.state().objects.clear());
    assert_eq!(status["gap"]["before"], status["last_snapshot"]);
}

#[test]
fn the_loss_of_any_object_is_repaired() {
    for part in ["log", "pages", "snapshots"] {
        let archive = Archive::in_folder();
        let status = check_loss(&archive, || {
            let files = archive.files(part);
            fs::remove_file(&files[files.len().saturating_sub(2)]).unwrap();
        });
        assert_eq!(status["gap"].is_object(), part == "log", "{part}: {status}");
    }
}

#[test]
fn the_state_is_failing_until_a_loss_is_repaired() {
    let s3 = MockS3::start();
    let server = s3.archive.serve(&[]);
    s3.fail(|method, key| (method == "PUT" && key.contains("/snapshots/")).then_some(Fault::Hang));
    s3.state().objects.clear();
    run(&server, &fill(1, 10));
    wait_for_status(&server, |status| status["gap"].is_object());
    run(&server, &fill(1, 10));
    let status = wait_for_status(&server, |status| status["lag_entries"] == 0);
    assert_eq!(status["state"], "failing");
    assert_says(status["error"].as_str().unwrap(), "cannot be restored");
}
