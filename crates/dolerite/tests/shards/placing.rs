//! Creating and dropping databases, and what each node keeps of them.

use std::collections::BTreeSet;

use rusqlite::Connection;

use crate::archive::{assert_says, outcome};
use crate::common::cluster::Cluster;
use crate::common::{Server, failure, rows, serve_command, try_rows};
use crate::support::*;

#[test]
fn databases_spread_over_the_shards_and_a_node_keeps_only_its_own() {
    let mut cluster = start(4, &["--shards=5", "--replicas=2"]);
    for number in 0..8 {
        run(
            &cluster.nodes[number % 4],
            "app",
            &format!("CREATE DATABASE d{number}"),
        );
        let sql = format!("CREATE TABLE t(a); INSERT INTO t VALUES ({number})");
        run(
            &cluster.nodes[(number + 1) % 4],
            &format!("d{number}"),
            &sql,
        );
    }
    let (status, homes) = (
        cluster.nodes[0].cluster_status(),
        placements(&cluster.nodes[3]),
    );
    let counts = Vec::from_iter(
        shards(&status)
            .iter()
            .map(|shard| shard["database_count"].as_u64().unwrap()),
    );
    assert_eq!(
        (counts, &status["database_count"]),
        (vec![1, 2, 2, 2, 2], &9.into())
    );
    assert_says(
        &cluster.nodes[1].run(&["status"]),
        "SHARD  DATABASES  LEADER",
    );
    assert_says(
        &cluster.nodes[2].run(&["verify"]),
        "Databases checked: 9, on n0, n1, n2, n3",
    );

    // The nodes stop all at once, so that none takes over from another.
    std::thread::scope(|scope| {
        cluster
            .nodes
            .iter_mut()
            .for_each(|node| drop(scope.spawn(|| assert!(node.stop().success()))))
    });
    for number in 0..8 {
        let (name, mut holders) = (format!("d{number}"), BTreeSet::new());
        for (node, server) in cluster.nodes.iter().enumerate() {
            let path = server.data().join(format!("databases/{name}.db"));
            if path.exists() {
                let value: usize = Connection::open(path)
                    .unwrap()
                    .query_row("SELECT a FROM t", [], |row| row.get::<_, u32>(0))
                    .unwrap() as usize;
                assert_eq!(value, number);
                holders.insert(node);
            }
        }
        assert_eq!(holders, voters(&status["shards"][homes[&name]]));
        assert_eq!(holders.len(), 2);
    }

    // The hard link becomes a file of its own, as it would in a copy of the folder.
    for path in cluster
        .nodes
        .iter()
        .map(|node| node.data().join("databases/d5.db"))
        .filter(|path| path.exists())
    {
        let bytes = std::fs::read(&path).unwrap();
        std::fs::remove_file(&path)
            .and_then(|()| std::fs::write(&path, bytes))
            .unwrap();
    }
    (0..4).for_each(|node| cluster.restart(node));
    cluster.nodes.iter().for_each(Server::wait_until_healthy);
    assert_eq!(placements(&cluster.nodes[0]), homes);
    // The start has removed that file again, or it would be in the way of a move to shard 0.
    move_to(&cluster.nodes[0], "d5", 0);
    assert_eq!(run(&cluster.nodes[2], "d5", "SELECT a FROM t"), ["5"]);
}

#[test]
fn a_name_is_given_once_and_is_free_again_after_a_drop() {
    let cluster = start(3, &["--shards=3", "--replicas=1"]);
    let create = |node: &Server| {
        try_rows(&mut node.connect(), "CREATE DATABASE shop")
            .map_err(|error| error.code().unwrap().code().to_owned())
    };
    let mut outcomes = std::thread::scope(|scope| {
        let racers = Vec::from_iter(
            cluster
                .nodes
                .iter()
                .map(|node| scope.spawn(move || create(node))),
        );
        Vec::from_iter(racers.into_iter().map(|racer| racer.join().unwrap()))
    });
    outcomes.sort();
    assert_eq!(
        outcomes,
        [Ok(vec![]), Err("42P04".to_owned()), Err("42P04".to_owned())]
    );

    let mut sessions = Vec::from_iter(cluster.nodes.iter().map(|node| connect(node, "shop")));
    rows(&mut sessions[0], "CREATE TABLE t(a)");
    sessions
        .iter_mut()
        .for_each(|session| drop(rows(session, "INSERT INTO t VALUES (1)")));
    assert_eq!(
        rows(&mut sessions[1], "CREATE DATABASE other; SHOW DATABASES").len(),
        3
    );
    assert_says(
        &failure(&mut sessions[1], "DROP DATABASE shop").1,
        "while using it",
    );
    run(
        &cluster.nodes[1],
        "other",
        "DROP DATABASE shop; CREATE DATABASE shop",
    );
    for (node, session) in cluster.nodes.iter().zip(&mut sessions) {
        assert_eq!(failure(session, "SELECT * FROM t").0, "3D000");
        assert_eq!(
            run(node, "shop", "SELECT count(*) FROM sqlite_schema"),
            ["0"]
        );
    }

    let client = &mut cluster.nodes[0].connect();
    for (sql, words) in [
        (
            "ALTER DATABASE shop SET SHARD 3",
            "there is no shard 3: the last is 2",
        ),
        (
            "ALTER DATABASE shop SET SHARD 1.5",
            "not the number of a shard",
        ),
        (
            "ALTER DATABASE shop SET SHARD -1",
            "expected the number of a shard",
        ),
        ("ALTER DATABASE nowhere SET SHARD 1", "does not exist"),
        ("ALTER DATABASE _placement SET SHARD 1", "does not exist"),
        ("CREATE DATABASE _placement", "reserved"),
        ("CREATE DATABASE copy FROM _placement", "does not exist"),
        ("CREATE DATABASE \"../up\"", "not a database name"),
        (
            "BEGIN; ALTER DATABASE shop SET SHARD 1",
            "inside a transaction",
        ),
    ] {
        assert_says(&failure(client, sql).1, words);
    }
}

#[test]
fn a_running_cluster_gets_more_shards() {
    let cluster = Cluster::start();
    run(
        &cluster.nodes[0],
        "app",
        &format!("CREATE DATABASE old; {LEDGER}"),
    );
    let writer = Writer::start(&cluster.nodes[1], "app");
    assert_eq!(
        run(&cluster.nodes[0], "app", "SHOW DATABASES"),
        ["app", "old"]
    );
    cluster.nodes[2].run(&["cluster", "shards", "3"]);
    for name in ["a", "b", "c", "d"] {
        run(&cluster.nodes[0], "app", &format!("CREATE DATABASE {name}"));
    }
    let homes = placements(&cluster.nodes[1]);
    assert_eq!(Vec::from_iter(homes.into_values()), [1, 0, 2, 1, 2, 0]);
    let status = balanced(&cluster, &[0, 1, 2]);
    assert_eq!(
        BTreeSet::from_iter(
            shards(&status)
                .iter()
                .map(|shard| node_number(&shard["leader"]))
        )
        .len(),
        3
    );
    run(
        &cluster.nodes[0],
        "a",
        "DROP DATABASE old; ALTER DATABASE app SET SHARD 2",
    );
    assert_eq!(writer.finish(&cluster.nodes[2], "app").errors, [""; 0]);

    let fewer = cluster.nodes[0].command(&["cluster", "shards", "2"]);
    assert_says(
        &String::from_utf8_lossy(&fewer.stderr),
        "can be added, but not taken away",
    );
    let alone = outcome(serve_command(&cluster.nodes[0].scratch().join("alone")).arg("--shards=2"));
    assert_says(&alone.unwrap_err(), "--peer");
}
