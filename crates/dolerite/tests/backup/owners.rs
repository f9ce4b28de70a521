//! Ownership of a backup: second servers, restored ones, takeovers and timelines.

use std::process::Command;

use crate::common::Server;
use crate::mock_s3::MockS3;
use crate::support::*;

fn check_second_servers(archive: &Archive) {
    let server = archive.serve(&[]);
    run(&server, &fill(1, 10));
    wait_until_shipped(&server);
    assert_says(
        &archive.refusal(scratch().path()),
        "belongs to another server",
    );

    let restored = archive.restore(&[]);
    run(&server, &fill(1, 10));
    wait_until_shipped(&server);
    assert_says(&archive.refusal(&restored.data()), "running");

    run(&server, &fill(1, 10));
    assert_eq!(wait_until_shipped(&server)["timeline"], 1);
    assert_eq!(archive.restore(&[]).read("app", COUNT), "3");
}

fn check_timelines(archive: &Archive) {
    let mut first = archive.serve(&[]);
    run(&first, &fill(1, 10));
    let early = now();
    run(&first, &fill(10, 10));
    let late = now();
    wait_until_shipped(&first);
    first.kill();

    let mut second = archive
        .restore(&["--time", &early])
        .serve(&archive.flags(&["--backup-take-over"]));
    run(&second, &fill(100, 10));
    assert_eq!(wait_until_shipped(&second)["timeline"], 2);
    // It is restored while the other still writes, and started once that has stopped.
    let restored = archive.restore(&[]);
    run(&second, &fill(1000, 10));
    assert!(second.stop().success());
    let mut third = restored.serve(&archive.flags(&["--backup-take-over"]));
    run(&third, &fill(10_000, 10));
    assert_eq!(wait_until_shipped(&third)["timeline"], 3);
    assert!(third.stop().success());

    assert_eq!(archive.restore(&[]).read("app", COUNT), "10101");
    assert_eq!(archive.restore(&["--time", &late]).read("app", COUNT), "11");
    // A number means the commit that the newest timeline descends from.
    for (commit, count) in [("1", "1"), ("2", "101"), ("3", "10101")] {
        let restored = archive.restore(&["--database", "app", "--commit", commit]);
        assert_eq!(restored.read("app", COUNT), count);
    }
    for superseded in [first, second] {
        assert_says(
            &archive.refusal(&superseded.data()),
            "belongs to another server",
        );
    }
}

#[test]
fn a_second_server_is_refused() {
    check_second_servers(&Archive::in_folder());
    check_second_servers(&MockS3::start().archive);
}

#[test]
fn a_restored_copy_leaves_the_backup_to_an_idle_or_stopped_original() {
    let s3 = MockS3::start();
    for archive in [&Archive::in_folder(), &s3.archive] {
        let mut original = archive.serve(&[]);
        run(&original, &fill(1, 10));
        wait_until_shipped(&original);
        for is_stopped in [false, true] {
            assert!(!is_stopped || original.stop().success());
            for flags in [&[][..], &["--database", "app"]] {
                let copy = archive.restore(flags);
                assert_says(&archive.refusal(&copy.data()), "a --backup of its own");
            }
        }
        original.restart();
        run(&original, &fill(1, 10));
        assert_eq!(wait_until_shipped(&original)["timeline"], 1);
        assert_eq!(archive.restore(&[]).read("app", COUNT), "2");
    }
}

#[test]
fn restored_servers_start_timelines() {
    check_timelines(&Archive::in_folder());
}

#[test]
#[ignore = "needs tests/s3/run"]
fn owners_are_told_apart_in_real_s3() {
    check_second_servers(&Archive::in_real_s3());
    check_timelines(&Archive::in_real_s3());
    check_take_over(&Archive::in_real_s3());
}

fn check_take_over(archive: &Archive) {
    let old = archive.serve(&[]);
    run(&old, &fill(1, 10));
    wait_until_shipped(&old);
    let new = archive.serve(&["--backup-take-over"]);
    run(&old, &fill(1, 10));
    let status = wait_for_status(&old, |status| status["state"] == "refused");
    assert_says(
        status["error"].as_str().unwrap(),
        "belongs to another server",
    );
    run(&old, &fill(1, 10));
    run(&new, &fill(50, 10));
    wait_until_shipped(&new);
    assert_eq!(archive.restore(&[]).read("app", COUNT), "50");
}

#[test]
fn a_server_whose_backup_is_taken_over_says_so_and_serves_on() {
    check_take_over(&MockS3::start().archive);
}

#[test]
fn a_take_over_flag_that_is_left_in_place_acts_once() {
    const TAKE_OVER: &[&str] = &["--backup-take-over"];
    let archive = Archive::in_folder();
    let mut first = archive.serve(TAKE_OVER);
    run(&first, &fill(1, 10));
    assert!(first.stop().success());
    let mut second = archive.serve(TAKE_OVER);
    run(&second, &fill(50, 10));
    assert!(second.stop().success());

    assert_says(
        &archive.refusal_with(&first.data(), TAKE_OVER),
        "has already been used",
    );
    second.restart();
    assert_eq!(wait_until_shipped(&second)["timeline"], 2);
    assert!(second.stop().success());
    assert_eq!(archive.restore(&[]).read("app", COUNT), "50");

    // A start without the flag, although it is refused, lets the flag act again.
    assert_says(
        &archive.refusal(&first.data()),
        "start once with --backup-take-over",
    );
    first.restart();
    assert_eq!(wait_until_shipped(&first)["timeline"], 3);
    assert_eq!(archive.restore(&[]).read("app", COUNT), "1");
}

#[test]
fn an_old_copy_of_the_data_folder_is_refused() {
    let (archive, copy) = (Archive::in_folder(), scratch());
    let mut server = archive.serve(&[]);
    run(&server, &fill(1, 10));
    assert!(server.stop().success());
    outcome(
        Command::new("cp")
            .arg("-R")
            .arg(server.data())
            .arg(copy.path()),
    )
    .unwrap();
    server.restart();
    run(&server, &fill(1, 10));
    assert!(server.stop().success());
    assert_says(&archive.refusal(&copy.path().join("data")), "an old copy");

    // Also once it has as many entries, which are other ones.
    let mut copy = Server::in_folder(copy, &[]);
    run(&copy, &fill(5, 10));
    run(&copy, &fill(5, 10));
    copy.kill();
    assert_says(&archive.refusal(&copy.data()), "an old copy");
}

#[test]
fn a_backup_that_was_emptied_is_started_again() {
    let s3 = MockS3::start();
    let server = s3.archive.serve(&["--backup-retention", "100ms"]);
    run(&server, &fill(1, 10));
    wait_until_shipped(&server);
    s3.state().objects.clear();
    eventually("it can be restored", || {
        run(&server, &fill(1, 10));
        wait_until_shipped(&server);
        s3.archive
            .try_restore(&[])
            .is_ok_and(|restored| restored.file("app") == export(&server, "app"))
    });
}
