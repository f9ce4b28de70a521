//! A statement that outlasts `--max-transaction-age` finishes beside writers, within `--max-snapshot-space`.

use std::thread;
use std::time::{Duration, Instant};

use postgres::Client;

use crate::common::{Server, rows};
use crate::raw::Raw;
use crate::support::*;

const AGE: Duration = Duration::from_secs(1);

fn start(more: &[&str]) -> (Server, Client) {
    let flags = ["--max-transaction-age=1s", "--lock-timeout=0s"];
    let server = Server::with(&[&flags, more].concat());
    let mut client = server.connect();
    run(&mut client, "CREATE TABLE t(x); INSERT INTO t VALUES (0)");
    (server, client)
}

/// Runs `work` beside a writer, with twice the size each time until it has outlasted the age.
fn outlast(server: &Server, work: impl Fn(&mut Client, u64) + Sync) {
    let (mut client, mut writer) = (server.connect(), server.connect());
    thread::scope(|scope| {
        let worker = scope.spawn(|| {
            for size in (0..).map(|doublings| 1 << doublings) {
                let began = Instant::now();
                work(&mut client, size);
                if began.elapsed() > 2 * AGE {
                    return;
                }
            }
        });
        while !worker.is_finished() {
            run(&mut writer, "UPDATE t SET x = x + 1");
            thread::sleep(Duration::from_millis(10));
        }
    });
}

#[test]
fn a_long_query_finishes() {
    let (server, _) = start(&[]);
    outlast(&server, |client, size| {
        let count = size * 1_000_000;
        let sql = format!("SELECT count(*) FROM t, {}", series(count));
        assert_eq!(one(client, &sql), count.to_string());
    });
}

#[test]
fn a_result_that_is_read_slowly_finishes() {
    let (server, mut writer) = start(&[]);
    run(&mut writer, "UPDATE t SET x = 1");
    let mut reader = Raw::connect(&server);
    reader
        .query(&format!(
            "BEGIN; DECLARE c CURSOR FOR SELECT i FROM t, {}",
            series(1 << 40)
        ))
        .succeeds();
    assert_eq!(reader.query("FETCH 10 FROM c").succeeds(), 10);
    let began = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| run(&mut writer, "UPDATE t SET x = 2"));
        while began.elapsed() < 3 * AGE {
            assert_eq!(reader.query("FETCH 10 FROM c").succeeds(), 10);
        }
    });
}

#[test]
fn a_long_index_build_commits() {
    let (server, mut client) = start(&[]);
    run(
        &mut client,
        &format!("CREATE TABLE big AS SELECT i FROM {}", series(2000)),
    );
    outlast(&server, |client, size| {
        let key = format!("length(hex(zeroblob(i + {})))", size * 20_000);
        // A migration sends the statement inside a transaction.
        for sql in [
            "BEGIN",
            &format!("CREATE INDEX i{size} ON big({key})"),
            "COMMIT",
        ] {
            run(client, sql);
        }
    });
    assert_eq!(
        rows(&mut client, "SELECT count(*) FROM big INDEXED BY i1"),
        ["2000"]
    );
}

#[test]
fn a_long_write_that_makes_progress_commits() {
    let (server, mut client) = start(&[]);
    run(&mut client, "CREATE TABLE big(x)");
    outlast(&server, |client, size| {
        let fill = format!(
            "INSERT INTO big SELECT zeroblob(100) FROM {}",
            series(size * 200_000)
        );
        run(client, &fill);
    });
}

#[test]
fn a_query_that_holds_too_much_space_is_ended() {
    let (server, mut writer) = start(&["--max-snapshot-space=2MiB"]);
    let mut running = Raw::connect(&server);
    running.send(&format!("SELECT x, ({ENDLESS}) FROM t"));
    wait_until_busy(&server);
    run(&mut writer, "UPDATE t SET x = 1");
    thread::sleep(2 * AGE);
    assert!(!running.is_answered());
    eventually("it is ended", || {
        run(&mut writer, "INSERT INTO t VALUES (randomblob(500000))");
        running.is_answered()
    });
    running.reply().fails("72000", "--max-snapshot-space");
}
