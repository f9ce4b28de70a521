//! `ALTER DATABASE … SET SHARD`.

use std::time::Duration;

use crate::archive::fill;
use crate::common::cluster::eventually;
use crate::common::{Server, failure, rows, seeded, try_rows};
use crate::support::*;

#[test]
fn a_database_moves_while_every_node_writes_to_it_and_nobody_gets_an_error() {
    let cluster = start(4, &["--shards=4", "--replicas=2"]);
    run(&cluster.nodes[0], "app", "CREATE DATABASE shop");
    run(
        &cluster.nodes[0],
        "shop",
        &format!("{LEDGER}; {}", fill(400, 10_000)),
    );
    let writers = Vec::from_iter(cluster.nodes.iter().map(|node| Writer::start(node, "shop")));
    for (round, shard) in [2, 3, 0, 1, 1, 2, 0, 3].into_iter().enumerate() {
        move_to(&cluster.nodes[round % 4], "shop", shard);
        assert_eq!(placements(&cluster.nodes[(round + 1) % 4])["shop"], shard);
        writers.iter().for_each(Writer::advance);
    }
    for writer in writers {
        assert_eq!(writer.finish(&cluster.nodes[0], "shop").errors, [""; 0]);
    }
    cluster.nodes[1].run(&["verify"]);
    let left_behind = |node: &Server| {
        ["databases", "shards/1/databases", "shards/2/databases"]
            .iter()
            .any(|folder| node.data().join(folder).join("shop.db").exists())
    };
    eventually("the old copies are gone", || {
        (!cluster.nodes.iter().any(left_behind)).then_some(())
    });
}

#[test]
fn a_move_keeps_up_with_a_file_that_shrinks_grows_and_changes_its_page_size() {
    let cluster = start(2, &["--shards=3", "--replicas=1"]);
    let (mut random, client) = (seeded(), &mut cluster.nodes[0].connect());
    rows(
        client,
        &format!("PRAGMA auto_vacuum = full; {}", fill(300, 10_000)),
    );
    let mut count = 300;
    std::thread::scope(|scope| {
        let mover =
            scope.spawn(|| (1..10).for_each(|round| move_to(&cluster.nodes[1], "app", round % 3)));
        while !mover.is_finished() {
            let (sql, after) = match random.u8(..4) {
                0 => (format!("PRAGMA page_size = {}; VACUUM", 1024 << random.u8(..4)), count),
                1 => ("DELETE FROM t WHERE rowid IN (SELECT rowid FROM t LIMIT (SELECT count(*) / 2 FROM t))".to_owned(), count - count / 2),
                _ => (fill(100, 10_000), count + 100),
            };
            rows(client, &sql);
            count = after;
            std::thread::sleep(Duration::from_millis(random.u64(..150)));
        }
    });
    assert_eq!(rows(client, "SELECT count(*) FROM t"), [count.to_string()]);
    cluster.nodes[0].run(&["verify"]);
}

#[test]
fn what_a_session_has_open_when_its_database_moves() {
    let cluster = start(1, &["--shards=2"]);
    let node = &cluster.nodes[0];
    let [mut reader, mut stale, mut plain, mut temporary, mut writer] =
        [(); 5].map(|()| node.connect());
    rows(
        &mut plain,
        "CREATE TABLE t(a); CREATE TABLE other(a); INSERT INTO other VALUES (1); PRAGMA case_sensitive_like = on",
    );
    rows(&mut reader, "BEGIN; SELECT * FROM other");
    rows(&mut stale, "BEGIN; SELECT count(*) FROM t");
    rows(&mut temporary, "CREATE TEMP TABLE mine(a)");
    rows(&mut writer, "BEGIN; INSERT INTO t VALUES ('first')");
    std::thread::scope(|scope| {
        let mover = scope.spawn(|| move_to(node, "app", 1));
        // The move queues for the write lock, as any writer does.
        std::thread::sleep(Duration::from_millis(300));
        assert!(!mover.is_finished());
        rows(&mut writer, "COMMIT");
    });
    assert_eq!(
        rows(&mut reader, "SELECT count(*) FROM t WHERE a = 'none'"),
        ["0"]
    );
    rows(&mut reader, "INSERT INTO t VALUES ('second'); COMMIT");
    assert_eq!(
        failure(&mut stale, "INSERT INTO t VALUES ('lost')").0,
        "40001"
    );
    assert_eq!(
        rows(
            &mut plain,
            "SELECT last_insert_rowid(), 'a' LIKE 'A', group_concat(a) FROM t"
        ),
        ["1|f|first,second"]
    );
    // This driver may report the closed connection and not the reason.
    let error = try_rows(&mut temporary, "SELECT * FROM mine").unwrap_err();
    assert!(
        error.is_closed() || format!("{error:?}").contains("its database moved"),
        "{error:?}"
    );
}

#[test]
fn a_move_that_is_cut_short_anywhere_leaves_one_owner_and_loses_nothing() {
    let mut cluster = start(4, &["--shards=4", "--election-timeout=300ms"]);
    let mut random = seeded();
    run(&cluster.nodes[0], "app", "CREATE DATABASE shop");
    run(
        &cluster.nodes[0],
        "shop",
        &format!("{LEDGER}; {}", fill(200, 10_000)),
    );
    let began = std::time::Instant::now();
    move_to(&cluster.nodes[0], "shop", 2);
    let length = began.elapsed();
    for round in 0..6 {
        let from = placements(&cluster.nodes[0])["shop"];
        let to = from % 3 + 1;
        let victim = leader_of(&cluster.nodes[0], [0, from, to][round % 3]);
        let witness = (victim + 1) % 4;
        let (writer, mut client) = (
            Writer::start(&cluster.nodes[witness], "shop"),
            cluster.nodes[witness].connect(),
        );
        let mover = std::thread::spawn(move || {
            try_rows(&mut client, &format!("ALTER DATABASE shop SET SHARD {to}"))
        });
        std::thread::sleep(length.mul_f64(random.f64()));
        cluster.restart(victim);
        let outcome = mover.join().unwrap();
        writer.finish(&cluster.nodes[witness], "shop");
        cluster.nodes.iter().for_each(Server::wait_until_healthy);
        match outcome {
            Ok(_) => assert_eq!(placements(&cluster.nodes[victim])["shop"], to),
            Err(error) => assert_eq!(error.code().unwrap().code(), "08007", "{error:?}"),
        }
        move_to(&cluster.nodes[victim], "shop", to);
    }
    assert_eq!(
        run(&cluster.nodes[0], "shop", "SELECT count(*) FROM t"),
        ["200"]
    );
    cluster.nodes[0].run(&["verify"]);
}
