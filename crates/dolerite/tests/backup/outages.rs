//! A store that fails, hangs or loses replies, and a server that is killed while it uploads.

use std::thread::sleep;
use std::time::Duration;

use crate::common::{Server, seeded};
use crate::mock_s3::{Fault, MockS3};
use crate::support::*;

fn log_size(server: &Server) -> u64 {
    let files = std::fs::read_dir(server.data().join("shards/0/log")).unwrap();
    files
        .filter_map(|file| Some(file.ok()?.metadata().ok()?.len()))
        .sum()
}

#[test]
fn each_upload_is_one_write_and_an_idle_server_falls_silent() {
    let s3 = MockS3::start();
    let server = s3.archive.serve(&[]);
    s3.state().requests.clear();
    for _ in 0..5 {
        run(&server, &fill(1, 10));
        wait_until_shipped(&server);
    }
    let requests = std::mem::take(&mut s3.state().requests);
    let writes = requests.iter().filter(|(method, _)| method != "GET");
    assert_eq!(writes.count(), 5, "{requests:?}");
    eventually("the requests end", || {
        run(&server, COUNT);
        sleep(Duration::from_secs(4));
        std::mem::take(&mut s3.state().requests).is_empty()
    });
    assert_eq!(s3.archive.restore(&[]).read("app", COUNT), "5");
}

#[test]
fn uploads_that_fail_or_lose_their_reply_are_retried() {
    let (s3, mut random) = (MockS3::start(), seeded());
    let server = s3.archive.serve(&["--backup-snapshot-interval", "100ms"]);
    let mut faults = [Fault::Refuse, Fault::LoseReply].repeat(3);
    random.shuffle(&mut faults);
    s3.fail(move |method, _| faults.pop_if(|_| method == "PUT" && random.usize(..3) == 0));
    eventually("six faults", || {
        run(&server, &fill(3, 500));
        s3.state().faults == 6
    });
    let status = wait_until_shipped(&server);
    assert!(
        status["timeline"] == 1 && status["failures"].as_u64() > Some(0),
        "{status}"
    );
    assert!(s3.archive.restore(&[]).file("app") == export(&server, "app"));
}

#[test]
fn lag_shows_while_the_store_is_down_and_a_restart_loses_none_of_it() {
    let s3 = MockS3::start();
    let mut server = s3.archive.serve(&["--checkpoint-log-size", "64KiB"]);
    s3.fail(|_, _| Some(Fault::Refuse));
    run(&server, &fill(1, 10));
    let during = now();
    for _ in 0..20 {
        run(&server, &fill(50, 1000));
    }
    let status = wait_for_status(&server, |status| status["state"] == "failing");
    assert!(
        status["lag_entries"] == 21 && status["lag_seconds"].as_f64() > Some(0.0),
        "{status}"
    );
    assert_says(status["error"].as_str().unwrap(), "403");
    assert!(server.stop().success());
    server.restart();
    run(&server, &fill(1, 10));
    s3.heal();
    let status = wait_until_shipped(&server);
    assert!(
        status["timeline"] == 1 && status["error"].is_null(),
        "{status}"
    );
    assert_eq!(
        s3.archive.restore(&["--time", &during]).read("app", COUNT),
        "1"
    );
    assert_eq!(s3.archive.restore(&[]).read("app", COUNT), "1002");
}

#[test]
fn metrics_show_lag_rising_during_an_outage_and_gone_after_it() {
    let s3 = MockS3::start();
    let server = s3.archive.serve(&[]);
    let backup = |name: &str| server.metrics().sum(&format!("backup_{name}"));
    let standing = || ["lag_entries", "lag_seconds", "failing"].map(backup);
    run(&server, &fill(1, 10));
    wait_until_shipped(&server);
    assert_eq!((standing(), backup("failures_total")), ([0.0; 3], 0.0));
    let shipped = backup("shipped_bytes_total");

    s3.fail(|_, _| Some(Fault::Refuse));
    run(&server, &fill(1, 10));
    eventually("a failure", || backup("failing") == 1.0);
    let [entries, seconds, _] = standing();
    assert!(entries == 1.0 && seconds > 0.0 && backup("failures_total") >= 1.0);
    run(&server, &fill(1, 10));
    sleep(Duration::from_millis(300));
    assert!(backup("lag_entries") == 2.0 && backup("lag_seconds") >= seconds + 0.25);
    assert_eq!(backup("shipped_bytes_total"), shipped);

    s3.heal();
    eventually("no lag", || standing() == [0.0; 3]);
    assert!(backup("shipped_bytes_total") > shipped);
}

#[test]
fn a_long_outage_does_not_fill_the_disk_and_leaves_a_named_gap() {
    let s3 = MockS3::start();
    let limits = [
        "--checkpoint-log-size",
        "256KiB",
        "--max-backup-backlog",
        "1MiB",
    ];
    let mut server = s3.archive.serve(&limits);
    run(&server, &fill(1, 10));
    wait_until_shipped(&server);
    s3.fail(|_, _| Some(Fault::Hang));
    run(&server, &fill(1, 10));
    let in_the_gap = now();
    for _ in 0..200 {
        run(&server, &fill(1, 100_000));
    }
    eventually("the log shrinks", || {
        run(
            &server,
            "UPDATE t SET body = randomblob(20000) WHERE id = 1",
        );
        log_size(&server) < 4 << 20
    });

    // The log is taken, but no snapshot: the old timeline is all that can be restored.
    s3.fail(|method, key| (method == "PUT" && key.contains("/pages/")).then_some(Fault::Refuse));
    server.restart();
    wait_for_status(&server, |status| {
        status["gap"].is_object() && status["state"] == "failing"
    });
    let restored = s3.archive.restore(&[]);
    assert_says(&restored.output, "has no complete snapshot");
    assert_eq!(restored.read("app", COUNT), "1");

    s3.heal();
    let gap = wait_until_shipped(&server)["gap"].take();
    let [after, before] = ["after", "before"].map(|end| gap[end].as_str().unwrap());
    let refusal = s3
        .archive
        .try_restore(&["--time", &in_the_gap])
        .unwrap_err();
    assert_says(&refusal, &format!("to {after}, and {before} to"));
    assert_eq!(
        s3.archive.restore(&["--time", after]).read("app", COUNT),
        "1"
    );
    assert!(s3.archive.restore(&[]).file("app") == export(&server, "app"));
}

#[test]
fn a_kill_in_mid_upload_leaves_the_last_complete_point() {
    for part in ["/log/", "/pages/", "/snapshots/"] {
        let s3 = MockS3::start();
        let mut server = s3.archive.serve(&["--backup-snapshot-interval", "100ms"]);
        run(&server, &fill(100, 1000));
        wait_until_shipped(&server);
        s3.fail(move |method, key| (method == "PUT" && key.contains(part)).then_some(Fault::Hang));
        eventually("an upload hangs", || {
            run(&server, &fill(1, 1000));
            s3.state().faults > 0
        });
        let written: u32 = run(&server, COUNT)[0].parse().unwrap();
        server.kill();
        s3.heal();
        let restored = s3.archive.restore(&[]);
        let count: u32 = restored.read("app", COUNT).parse().unwrap();
        assert!(
            (100..=written).contains(&count),
            "{part}: {count} of {written}"
        );
        assert_says(&restored.output, &format!("app: commit {}", count - 99));

        let snapshots = s3.count("/snapshots/");
        server.restart();
        eventually("packs without a manifest are removed", || {
            run(&server, &fill(1, 1000));
            // The first snapshot has no pages.
            s3.count("/snapshots/") > snapshots + 1 && s3.count("/pages/") < s3.count("/snapshots/")
        });
        wait_until_shipped(&server);
        assert!(s3.archive.restore(&[]).file("app") == export(&server, "app"));
    }
}

fn check_random_kills(archive: &Archive) {
    let (mut server, mut random) = (
        archive.serve(&crate::workload::FREQUENT_BASE_BACKUPS),
        seeded(),
    );
    let mut shipped = 0;
    for _ in 0..6 {
        for _ in 0..random.usize(1..4) {
            run(&server, &fill(10, random.usize(1..200_000)));
        }
        sleep(Duration::from_millis(random.u64(..30)));
        let written: u32 = run(&server, COUNT)[0].parse().unwrap();
        server.kill();
        let restored = archive.restore(&[]);
        if !restored.file("app").is_empty() || shipped > 0 {
            let count: u32 = restored.read("app", COUNT).parse().unwrap();
            assert!((shipped..=written).contains(&count) && count.is_multiple_of(10));
        }
        server.restart();
        assert_eq!(wait_until_shipped(&server)["timeline"], 1);
        shipped = written;
    }
    assert!(archive.restore(&[]).file("app") == export(&server, "app"));
}

#[test]
fn kills_at_random_moments_leave_a_folder_whole() {
    check_random_kills(&Archive::in_folder());
}

#[test]
#[ignore = "needs tests/s3/run"]
fn kills_at_random_moments_leave_real_s3_whole() {
    check_random_kills(&Archive::in_real_s3());
}
