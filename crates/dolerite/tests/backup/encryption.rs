//! With `--backup-key-file`, nothing in the backup can be read or altered without the key.

use std::fs;

use crate::common::cluster::Cluster;
use crate::common::{Server, seeded, serve_command};
use crate::mock_s3::{Fault, MockS3};
use crate::support::*;

const KEY: &str = "8f3c2a1be4d5960718293a4b5c6d7e8f90a1b2c3d4e5f60718293a4b5c6d7eff";
const OTHER_KEY: &str = "0f3c2a1be4d5960718293a4b5c6d7e8f90a1b2c3d4e5f60718293a4b5c6d7eff";
const SECRET: &str = "a-secret-that-must-not-show";

#[test]
fn an_encrypted_backup_shows_nothing_and_restores_all() {
    let mut s3 = MockS3::start();
    s3.archive.use_key(Some(KEY.as_bytes()));
    let mut server = Server::start();
    run(&server, &format!("CREATE DATABASE \"{SECRET}\""));
    run(&server, &fill(30, 100_000));
    run(&server, "CREATE DATABASE small");
    crate::common::rows(&mut connect(&server, "small"), &fill(3, 10));
    server.restart_with(&s3.archive.flags(&[]));
    wait_until_shipped(&server);
    // The second try is encrypted anew, and finds the first.
    let mut is_first = true;
    s3.fail(move |method, _| {
        (method == "PUT" && std::mem::take(&mut is_first)).then_some(Fault::LoseReply)
    });
    run(&server, &format!("INSERT INTO t(body) VALUES ('{SECRET}')"));
    assert_says(
        &s3.archive.verify(Some(&server)).unwrap(),
        "has what the server has",
    );
    assert_eq!(s3.state().faults, 1);
    for (name, bytes) in &s3.state().objects {
        let shows = |text: &[u8]| bytes.windows(text.len()).any(|found| found == text);
        let is_hidden = !shows(SECRET.as_bytes()) && !shows(b"SQLite format");
        assert!(bytes.starts_with(b"DOLERENC") && is_hidden, "{name}");
    }
    let past = format!("BEGIN AS OF COMMIT 1; {COUNT}; COMMIT");
    assert_eq!(run(&server, &past), ["30"]);
    assert!(s3.archive.restore(&[]).file("app") == export(&server, "app"));
    assert_eq!(s3.archive.list()["encrypted"], true);

    s3.state().bytes_served = 0;
    let restored = s3.archive.restore(&["--database", "small"]);
    assert_eq!(restored.read("small", COUNT), "3");
    assert!(s3.state().bytes_served < 200_000, "the whole pack was read");
}

#[test]
fn a_key_that_is_wrong_missing_or_needless_is_refused_by_name() {
    let (key, other) = (Some(KEY.as_bytes()), Some(OTHER_KEY.as_bytes()));
    for (written, given, cause) in [
        (key, other, "another key than the one in --backup-key-file"),
        (
            key,
            None,
            "is encrypted; give its key with --backup-key-file",
        ),
        (
            None,
            key,
            "is not encrypted, but --backup-key-file was given",
        ),
    ] {
        let mut archive = Archive::in_folder();
        archive.use_key(written);
        let mut server = archive.serve(&[]);
        assert!(server.stop().success());
        let before = archive.files("log");
        archive.use_key(given);
        for mut command in archive.every_command(&server.data()) {
            assert_says(&mistake(&mut command), cause);
        }
        let mut take_over = serve_command(&server.data());
        take_over.args(archive.flags(&["--backup-take-over"]));
        assert_says(&mistake(&mut take_over), cause);
        assert_eq!(archive.files("log"), before);
    }
}

#[test]
fn a_node_with_another_key_than_its_cluster_does_not_start() {
    let mut archive = Archive::in_folder();
    archive.use_key(Some(KEY.as_bytes()));
    let cluster = Cluster::with(1, &archive.flags(&["--shards=2"]));
    run(&cluster.nodes[0], &fill(5, 10));
    run(&cluster.nodes[0], "ALTER DATABASE app SET SHARD 1");
    archive.verify(Some(&cluster.nodes[0])).unwrap();
    drop(cluster);
    assert_eq!(archive.restore(&[]).read("app", COUNT), "5");

    // As when no leader of shard 0 has shipped anything yet.
    for part in ["log", "snapshots"] {
        fs::remove_dir_all(archive.folder().join(part)).unwrap();
    }
    archive.use_key(None);
    let folder = scratch();
    let mut node = serve_command(folder.path());
    node.args(archive.flags(&["--peer", "127.0.0.1:0"]));
    assert_says(&mistake(&mut node), "is encrypted");
}

#[test]
fn a_key_file_is_read_as_people_save_it() {
    let mut archive = Archive::in_folder();
    archive.use_key(Some(KEY.as_bytes()));
    drop(archive.serve(&[]));
    let text = format!("\u{feff}{KEY}\r\n");
    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let byte = |at: usize| u8::from_str_radix(&KEY[2 * at..][..2], 16).unwrap();
    let raw = Vec::from_iter((0..32).map(byte));
    let base64 = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, &raw) + "\n";
    let texts = [
        format!("{KEY}\n"),
        format!(" {}\r\n\r\n", KEY.to_uppercase()),
        text,
        base64,
    ];
    for contents in texts
        .map(String::into_bytes)
        .into_iter()
        .chain([utf16, raw])
    {
        archive.use_key(Some(&contents));
        archive.restore(&[]);
    }
    for contents in [
        "",
        "\n",
        "correct horse battery staple",
        &KEY[..32],
        &KEY[1..],
    ] {
        archive.use_key(Some(contents.as_bytes()));
        for mut command in archive.every_command(&archive.folder().with_file_name("data")) {
            let refusal = mistake(&mut command);
            assert_says(&refusal, "does not hold a key");
            assert!(!refusal.contains(&KEY[1..32]));
        }
    }
    let folder = scratch();
    for (flags, cause) in [
        (&["--backup", &archive.url][..], "cannot read"),
        (&[], "there is no --backup"),
    ] {
        let mut serve = serve_command(folder.path());
        serve.args(flags).arg("--backup-key-file");
        assert_says(&mistake(serve.arg(folder.path().join("none"))), cause);
    }
}

#[test]
fn an_object_that_is_altered_renamed_or_replaced_by_a_plain_one_is_named() {
    let (mut archive, plain, mut random) = (Archive::in_folder(), Archive::in_folder(), seeded());
    archive.use_key(Some(KEY.as_bytes()));
    for archive in [&archive, &plain] {
        let mut server = Server::start();
        run(&server, &fill(100, 1000));
        server.restart_with(&archive.flags(&[]));
        wait_until_shipped(&server);
        run(&server, &fill(50, 1000));
        assert!(server.stop().success());
    }
    for (part, position) in [("log", 1), ("pages", 0), ("snapshots", 0)] {
        let path = &archive.files(part)[position];
        let intact = fs::read(path).unwrap();
        let mut altered = intact.clone();
        altered[random.usize(..intact.len())] ^= 1 << random.u8(..8);
        let cut = intact[..random.usize(1..intact.len())].to_vec();
        let others = [&archive.files("log")[0], &plain.files(part)[position]];
        for bytes in others
            .map(|path| fs::read(path).unwrap())
            .into_iter()
            .chain([altered, cut])
        {
            fs::write(path, bytes).unwrap();
            assert_says(&archive.try_restore(&[]).unwrap_err(), name_of(path));
        }
        fs::write(path, intact).unwrap();
    }
    assert_eq!(archive.restore(&[]).read("app", COUNT), "150");
}

#[test]
fn a_deployment_starts_encrypting_in_a_new_place() {
    let (plain, mut encrypted) = (Archive::in_folder(), Archive::in_folder());
    encrypted.use_key(Some(KEY.as_bytes()));
    let mut server = plain.serve(&[]);
    run(&server, &fill(1, 10));
    assert!(server.stop().success());
    server.restart_with(&encrypted.flags(&[]));
    run(&server, &fill(1, 10));
    wait_until_shipped(&server);
    assert_eq!(plain.restore(&[]).read("app", COUNT), "1");

    // The names that are bound are those within the backup.
    server.kill();
    let moved = encrypted.folder().with_file_name("moved");
    fs::rename(encrypted.folder(), &moved).unwrap();
    encrypted.url = format!("file://{}", moved.display());
    assert_eq!(encrypted.restore(&[]).read("app", COUNT), "2");
}

#[test]
#[ignore = "needs tests/s3/run"]
fn encryption_works_in_real_s3() {
    let mut archive = Archive::in_real_s3();
    archive.use_key(Some(KEY.as_bytes()));
    let mut server = Server::start();
    run(&server, &fill(100, 100_000));
    server.restart_with(&archive.flags(&[]));
    run(&server, &fill(1, 10));
    wait_until_shipped(&server);
    assert!(archive.restore(&[]).file("app") == export(&server, "app"));
    assert_eq!(archive.list()["shards"][0]["ranges"][0]["timeline"], 1);
}
