//! Stores that are busy, stall or lack what the backup needs, and mistakes in naming one.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::common::{BINARY, Server, rows, serve_command};
use crate::mock_s3::{Conditions, Fault, MockS3};
use crate::support::*;

fn filled_bucket() -> MockS3 {
    let s3 = MockS3::start();
    let mut server = Server::start();
    run(&server, &fill(100, 1000));
    server.restart_with(&s3.archive.flags(&[]));
    wait_until_shipped(&server);
    run(&server, &fill(1, 10));
    assert!(server.stop().success());
    s3
}

#[test]
fn a_restore_outlasts_a_busy_store() {
    let s3 = filled_bucket();
    // Listings have no key.
    for part in ["", "/snapshots/", "/pages/", "/log/"] {
        let mut since = None;
        s3.fail(move |_, key| {
            let is_hit = key.contains(part)
                && since.get_or_insert_with(Instant::now).elapsed() < Duration::from_secs(2);
            is_hit.then_some(Fault::Busy)
        });
        assert_eq!(s3.archive.restore(&[]).read("app", COUNT), "101", "{part}");
        assert!(s3.state().faults > 0);
    }
}

#[test]
fn a_restore_outlasts_replies_that_stall() {
    let (s3, mut faults) = (filled_bucket(), vec![Fault::Stall, Fault::Hang]);
    s3.fail(move |_, key| faults.pop_if(|_| key.contains("/pages/")));
    assert_eq!(s3.archive.restore(&[]).read("app", COUNT), "101");
    assert_eq!(s3.state().faults, 2);
}

#[test]
fn an_upload_goes_on_where_an_outage_stopped_it() {
    let s3 = MockS3::start();
    let mut server = Server::start();
    run(&server, &fill(20, 1_000_000));
    let is_second_pack = |key: &str| key.contains("/pages/") && key.ends_with("01");
    s3.fail(move |_, key| is_second_pack(key).then_some(Fault::Busy));
    server.restart_with(&s3.archive.flags(&[]));
    let status = wait_for_status(&server, |status| status["state"] == "failing");
    assert_says(status["error"].as_str().unwrap(), "503");
    s3.fail(|method, key| (method == "GET" && key.contains("/pages/")).then_some(Fault::Refuse));
    eventually("the check fails too", || s3.state().faults > 0);
    s3.heal();
    wait_until_shipped(&server);
    let requests = s3.state().requests.clone();
    let others = requests
        .iter()
        .filter(|(method, key)| method == "PUT" && key.contains("/pages/") && !is_second_pack(key));
    assert_eq!(others.count(), s3.count("/pages/") - 1);
    assert!(s3.archive.restore(&[]).file("app") == export(&server, "app"));
}

#[test]
fn a_store_without_conditional_writes_is_refused() {
    for (conditions, cause) in [
        (Conditions::Unknown, "does not support conditional writes"),
        (Conditions::Ignored, "ignores If-None-Match"),
    ] {
        let (s3, folder) = (MockS3::start(), scratch());
        s3.state().conditions = conditions;
        let data = folder.path().join("data");
        assert_says(
            &mistake(serve_command(&data).args(s3.archive.flags(&[]))),
            cause,
        );
        assert!(!data.exists() && s3.count("/log/") == 0);
    }
}

#[test]
fn a_folder_without_hard_links_is_refused() {
    let (archive, folder) = (Archive::in_folder(), scratch());
    let (source, library) = (folder.path().join("fat.c"), folder.path().join("fat.so"));
    // What Linux answers on FAT and exFAT.
    let code = "#include <errno.h>\nint linkat() { errno = EPERM; return -1; }\n";
    fs::write(&source, code).unwrap();
    let mut compile = Command::new("cc");
    outcome(
        compile
            .args(["-shared", "-fPIC", "-o"])
            .arg(&library)
            .arg(source),
    )
    .unwrap();
    let mut serve = serve_command(&folder.path().join("data"));
    serve.args(archive.flags(&[])).env("LD_PRELOAD", library);
    assert_says(&mistake(&mut serve), "without hard links");
}

#[test]
fn a_first_start_is_refused_if_the_store_denies_it() {
    let (s3, folder) = (MockS3::start(), scratch());
    s3.fail(|method, _| (method == "PUT").then_some(Fault::Refuse));
    let mut serve = serve_command(folder.path());
    assert_says(&mistake(serve.args(s3.archive.flags(&[]))), "403");

    s3.fail(|_, _| Some(Fault::Busy));
    let server = Server::with(&s3.archive.flags(&[]));
    run(&server, &fill(1, 10));
    s3.heal();
    wait_until_shipped(&server);
    assert_eq!(s3.archive.restore(&[]).read("app", COUNT), "1");
}

#[test]
fn only_https_needs_the_systems_certificates() {
    let (s3, folder) = (filled_bucket(), scratch());
    let (file, empty) = (folder.path().join("none.pem"), scratch());
    fs::write(&file, "").unwrap();
    let none = [("SSL_CERT_FILE", &*file), ("SSL_CERT_DIR", empty.path())];
    let data = folder.path().join("data");
    outcome(s3.archive.restore_command(&data, &[]).envs(none)).unwrap();

    let archive = Archive::in_bucket(&s3.archive.s3_flags()[1].replace("http:", "https:"));
    for mut command in archive.every_command(&data) {
        assert_says(
            &mistake(command.envs(none)),
            "install the package ca-certificates",
        );
    }
}

#[test]
fn variables_are_trimmed_and_impossible_ones_are_named() {
    let (s3, folder) = (filled_bucket(), scratch());
    let endpoint = format!(" {}/\r\n", s3.archive.s3_flags()[1]);
    let list = |wrong: Option<(&str, &str)>| {
        let mut command = Command::new(BINARY);
        command.env_clear().current_dir(folder.path());
        command.args(["backups", "--from", &s3.archive.url]).envs([
            ("AWS_REGION", "eu-west-1\n"),
            ("AWS_DEFAULT_REGION", ""),
            ("AWS_ACCESS_KEY_ID", "tester\r\n"),
            ("AWS_SECRET_ACCESS_KEY", "tester-secret\n"),
            ("AWS_SESSION_TOKEN", "token\n"),
            ("AWS_ENDPOINT_URL", &endpoint),
            ("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "false\n"),
            ("DOLERITE_S3_REGION", "\n"),
        ]);
        command.envs(wrong);
        command
    };
    assert_says(&outcome(&mut list(None)).unwrap(), "TIMELINE");
    let with_login = endpoint.replace("//", "//user:secret@");
    for (name, value) in [
        ("AWS_REGION", "\"eu-west-1\""),
        ("AWS_REGION", "eu\nwest"),
        ("AWS_DEFAULT_REGION", "eu west"),
        ("AWS_ACCESS_KEY_ID", "tést"),
        ("AWS_SESSION_TOKEN", "secret\nsecret"),
        (
            "AWS_ENDPOINT_URL",
            endpoint.trim().trim_start_matches("http://"),
        ),
        ("AWS_ENDPOINT_URL", &with_login),
    ] {
        let refusal = mistake(&mut list(Some((name, value))));
        assert!(
            refusal.contains(name) && !refusal.contains("secret"),
            "{refusal}"
        );
    }
}

#[test]
fn a_restore_needs_fewer_open_files_than_there_are_databases() {
    const COUNT_OF_DATABASES: usize = 150;
    let archive = Archive::in_folder();
    let mut server = Server::start();
    let names = Vec::from_iter((0..COUNT_OF_DATABASES).map(|number| format!("d{number}")));
    let add = |server: &Server, names: &[String]| {
        for name in names {
            run(server, &format!("CREATE DATABASE {name}"));
            rows(&mut connect(server, name), &fill(1, 10));
        }
    };
    // Some are in the snapshot and some only in the log, and replay reads from all.
    let (early, late) = names.split_at(COUNT_OF_DATABASES / 2);
    add(&server, early);
    server.restart_with(&archive.flags(&[]));
    wait_until_shipped(&server);
    add(&server, late);
    for name in &names {
        rows(&mut connect(&server, name), &fill(1, 10));
    }
    assert!(server.stop().success());

    let folder = scratch();
    let restore = archive.restore_command(&folder.path().join("data"), &[]);
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 72 && exec \"$0\" \"$@\"", BINARY]);
    outcome(limited.args(restore.get_args())).unwrap();
    let server = Server::in_folder(folder, &[]);
    for name in &names {
        assert_eq!(rows(&mut connect(&server, name), COUNT), ["2"]);
    }
}
