//! After a random workload, every recorded moment must come back byte for byte.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;

use fastrand::Rng;

use crate::common::{Server, rows, seeded};
use crate::support::{
    Archive, assert_says, connect, eventually, export, fill, now, run, status, wait_until_shipped,
};

/// Snapshots and checkpoints run all the time.
pub const FREQUENT_BASE_BACKUPS: [&str; 4] = [
    "--backup-snapshot-interval",
    "300ms",
    "--checkpoint-log-size",
    "256KiB",
];

pub const CONTENTS: &str = "SELECT (SELECT group_concat(name) FROM sqlite_schema), count(*), \
                            sum(length(body)), group_concat(hex(substr(body, -4)), '') FROM t";

pub struct Moment {
    pub time: String,
    pub databases: BTreeMap<String, Recorded>,
    /// The database that the step before it changed.
    pub changed: String,
}

#[derive(Clone)]
pub struct Recorded {
    pub commit: String,
    pub contents: String,
    pub file: Arc<[u8]>,
}

fn random_change(random: &mut Rng) -> String {
    let (some, table) = (random.usize(2..6), random.usize(..3));
    let change = match random.usize(..12) {
        0 => format!("DELETE FROM t WHERE id % {some} > 0; VACUUM"),
        1 => format!("PRAGMA page_size = {}; VACUUM", 512 << random.usize(..6)),
        2 => "PRAGMA auto_vacuum = FULL; VACUUM".to_owned(),
        3 => format!("DELETE FROM t WHERE id % {some} > 0"),
        4 => format!("UPDATE t SET body = randomblob(length(body) + 1) WHERE id % {some} = 0"),
        5 => format!(
            "DROP TABLE IF EXISTS u{table}; CREATE TABLE u{table} AS SELECT * FROM t LIMIT 40"
        ),
        6 => format!("DROP INDEX IF EXISTS i; CREATE INDEX i ON t(substr(body, {some}, 20))"),
        // It takes several entries.
        7 => fill(25, 100_000),
        _ => fill(random.usize(1..200), random.usize(1..900)),
    };
    format!("{}; {change}", fill(1, 10))
}

/// Databases come and go, the server is killed now and then, and each step's outcome is recorded.
pub fn record(server: &mut Server, random: &mut Rng, steps: usize) -> Vec<Moment> {
    let (mut databases, mut moments) = (BTreeMap::new(), Vec::new());
    for step in 0..steps {
        let name = if step == 0 {
            "app"
        } else {
            ["app", "b", "c"][random.usize(..3)]
        };
        if random.usize(..15) == 0 {
            server.restart();
        }
        if name != "app" && !databases.contains_key(name) {
            run(server, &format!("CREATE DATABASE {name}"));
        } else if name != "app" && random.usize(..8) == 0 {
            run(server, &format!("DROP DATABASE {name}"));
            databases.remove(name);
            continue;
        }
        let mut client = connect(server, name);
        for statement in random_change(random).split(';') {
            rows(&mut client, statement);
        }
        let commit = rows(&mut client, "SHOW commit_number").remove(0);
        let contents = rows(&mut client, CONTENTS).remove(0);
        let file = export(server, name).into();
        databases.insert(
            name.to_owned(),
            Recorded {
                commit,
                contents,
                file,
            },
        );
        moments.push(Moment {
            time: now(),
            databases: databases.clone(),
            changed: name.to_owned(),
        });
    }
    moments
}

pub fn steps() -> usize {
    std::env::var("DOLERITE_STEPS").map_or(40, |steps| steps.parse().unwrap())
}

fn check_every_moment(archive: &Archive) {
    let mut server = archive.serve(&FREQUENT_BASE_BACKUPS);
    let moments = record(&mut server, &mut seeded(), steps());
    assert_eq!(wait_until_shipped(&server)["timeline"], 1);
    server.kill();
    for Moment {
        time,
        databases,
        changed,
    } in &moments
    {
        let restored = archive.restore(&["--time", time]);
        assert!(
            restored.names().iter().eq(databases.keys()),
            "{time}: {}",
            restored.output
        );
        for (name, recorded) in databases {
            assert!(restored.file(name) == *recorded.file, "{name} at {time}");
        }
        // The numbers of the other databases start again whenever they are made again.
        if changed == "app" {
            let Recorded { commit, file, .. } = &databases["app"];
            let restored = archive.restore(&["--database", "app", "--commit", commit]);
            assert_eq!(restored.names(), ["app"]);
            assert!(restored.file("app") == **file, "commit {commit}");
        }
    }
}

#[test]
fn every_moment_comes_back_from_a_folder() {
    check_every_moment(&Archive::in_folder());
}

#[test]
#[ignore = "needs tests/s3/run"]
fn every_moment_comes_back_from_real_s3() {
    check_every_moment(&Archive::in_real_s3());
}

#[test]
fn snapshots_made_under_writes_are_whole_from_their_first_moment() {
    let archive = Archive::in_folder();
    let server = archive.serve(&[
        "--backup-snapshot-interval",
        "100ms",
        "--checkpoint-log-size",
        "64KiB",
    ]);
    run(
        &server,
        &format!("{}; ALTER TABLE t ADD balance DEFAULT 0", fill(4000, 2000)),
    );
    let mut times = BTreeSet::new();
    thread::scope(|scope| {
        // The writers stop when this is dropped, also by a failure.
        let running = Arc::new(());
        let mut random = seeded();
        for _ in 0..3 {
            let (mut client, running) = (server.connect(), Arc::downgrade(&running));
            let mut random = random.fork();
            scope.spawn(move || {
                while running.strong_count() > 0 {
                    let (from, to) = (random.u32(1..=4000), random.u32(1..=4000));
                    let transfer = format!(
                        "UPDATE t SET balance = balance - 1, body = randomblob(2000) WHERE id = {from};
                         UPDATE t SET balance = balance + 1 WHERE id = {to}"
                    );
                    rows(&mut client, &transfer);
                }
            });
        }
        let first = status(&server)["last_snapshot"].take();
        eventually("six snapshots", || {
            let last = status(&server)["last_snapshot"].take();
            times.extend((last != first).then(|| last.as_str().unwrap().to_owned()));
            times.len() > 6
        });
        let verdict = archive.verify(Some(&server));
        assert_says(&verdict.unwrap(), "has what the server has");
    });
    for time in times.iter().skip(1) {
        let restored = archive.restore(&["--time", time]);
        assert_eq!(
            restored.read("app", "SELECT sum(balance) || ' ' || count(*) FROM t"),
            "0 4000"
        );
        assert_eq!(
            restored.read("app", "SELECT * FROM pragma_integrity_check"),
            "ok"
        );
    }
}

#[test]
#[ignore = "writes 4 GiB"]
fn a_database_past_the_lock_page_at_1_gib_comes_back() {
    let archive = Archive::in_folder();
    let mut server = archive.serve(&[]);
    for _ in 0..11 {
        run(&server, &fill(1000, 100_000));
    }
    let from_the_log = now();
    // That much log brings on a snapshot.
    let first = archive.files("snapshots").remove(0);
    eventually("a snapshot", || {
        archive.files("snapshots").last() != Some(&first)
    });
    run(&server, "UPDATE t SET body = 'last' WHERE id = 11000");
    assert!(server.stop().success());
    let original = std::fs::read(server.data().join("databases/app.db")).unwrap();
    assert!(original.len() > 1 << 30);
    assert!(archive.restore(&[]).file("app") == original);
    let earlier = archive.restore(&["--time", &from_the_log]);
    assert_eq!(
        earlier.read("app", "SELECT sum(length(body)) FROM t"),
        "1100000000"
    );
}
