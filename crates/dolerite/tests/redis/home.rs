//! Which database holds the cache.

use std::process::Command;

use postgres::{Client, NoTls};

use crate::client::*;
use crate::common::cluster::Cluster;
use crate::common::{BINARY, Server, rows, scratch};

const SHARED: &str = "--cache-database=app";

fn databases(server: &Server) -> Vec<String> {
    let listed = rows(&mut server.connect(), "SHOW DATABASES");
    let name = |row: &String| row.split('|').next().unwrap().to_owned();
    listed.iter().map(name).collect()
}

#[test]
fn a_key_can_be_deleted_while_the_application_has_a_transaction_open() {
    let (mut server, mut redis) = start(&[]);
    let sql = &mut server.connect();
    rows(sql, "CREATE TABLE t(x); INSERT INTO t VALUES (1)");
    rows(sql, "BEGIN; UPDATE t SET x = 2");
    assert_eq!(redis.pipeline(&["MSET a 1 b 2", "DEL a"]), ["OK", "1"]);
    let left = "COMMIT; SELECT x FROM t; SELECT name FROM sqlite_schema";
    assert_eq!(rows(sql, left), ["2", "t"]);
    assert_eq!(databases(&server), ["app", "cache"]);

    // Tables that come to `app` later do not take the cache's place.
    server.restart_with(&[SHARED]);
    Redis::new(&server).run(["SET b other"]);
    server.restart_with(&[]);
    let mut redis = Redis::new(&server);
    assert_eq!(redis.ask("GET b"), "2");

    rows(&mut server.connect(), "DROP DATABASE cache");
    redis.fails("SET c 1", "ERR", "cache");
    assert_eq!(redis.ask("GET b"), "other");
}

#[test]
fn a_cache_in_app_shares_its_transactions_and_stays_there() {
    let folder = scratch();
    let backup = format!("file://{}/backup", folder.path().display());
    let (mut server, mut redis) = start(&[SHARED, "--backup", &backup]);
    redis.run(["SELECT 3", "MSET a 1 b 2"]);
    let sql = &mut server.connect();
    rows(sql, "CREATE DATABASE cache");
    rows(
        sql,
        "BEGIN; CREATE TABLE t(x); DELETE FROM cache_3 WHERE name = 'a'; COMMIT",
    );
    assert!(server.stop().success());

    let mut restore = Command::new(BINARY);
    restore.args(["restore", "--from", &backup, "--data"]);
    let restored = restore.arg(folder.path().join("data")).output().unwrap();
    assert!(restored.status.success(), "{restored:?}");
    server.restart_with(&[]);
    for server in [server, Server::in_folder(folder, &[])] {
        let replies = Redis::new(&server).pipeline(&["SELECT 3", "MGET a b", "INCR b"]);
        assert_eq!(replies, ["OK", "[nil 2]", "3"]);
        assert_eq!(
            rows(&mut server.connect(), "SELECT value + 0 FROM cache_3"),
            ["3"]
        );
    }
}

#[test]
fn rights_on_the_cache_are_granted_before_its_first_use_and_apart_from_the_applications() {
    let (server, mut redis) = start(&["--admin-password=secret"]);
    let log_in = |login| Client::connect(&format!("postgres://{login}@{}/app", server.pg), NoTls);
    let admin = &mut log_in("admin:secret").unwrap();
    rows(admin, "CREATE USER web PASSWORD 'pw'");
    rows(admin, "GRANT ALL ON DATABASE cache TO web");
    redis.run(["AUTH web pw", "SET k 1"]);
    assert!(log_in("web:pw").is_err());

    rows(admin, "CREATE USER report PASSWORD 'pw'");
    rows(admin, "GRANT ALL ON DATABASE app TO report");
    redis.run(["AUTH report pw"]);
    redis.fails(
        "GET k",
        "ERR",
        "\"cache\" does not exist, or has not been granted",
    );
}

#[test]
fn all_nodes_find_one_cache_even_if_they_lack_its_database() {
    for is_in_app in [false, true] {
        let cluster = Cluster::with(2, &["--threads=1", "--shards=2", "--replicas=1"]);
        let sql = &mut cluster.nodes[0].connect();
        if is_in_app {
            rows(sql, crate::tables::BEDROCKS);
        }
        rows(sql, "ALTER DATABASE app SET SHARD 1");
        let mut clients = Vec::from_iter(cluster.nodes.iter().cycle().take(4).map(Redis::new));
        clients.iter_mut().for_each(|one| one.send("INCR n\r\n"));
        let mut counts = Vec::from_iter(clients.iter_mut().map(Redis::read));
        counts.sort();
        assert_eq!(counts, ["1", "2", "3", "4"]);
        let (expected, old) = match is_in_app {
            true => (&["app"][..], "old"),
            false => (&["app", "cache"][..], "nil"),
        };
        assert_eq!(databases(&cluster.nodes[1]), expected);
        assert_eq!(clients[1].ask("GET report/1"), old);
    }
}

#[test]
fn the_nodes_leave_app_together_once_its_cache_is_gone() {
    let cluster = Cluster::with(2, &[]);
    let sql = &mut cluster.nodes[0].connect();
    rows(sql, crate::tables::BEDROCKS);
    let mut early = Redis::new(&cluster.nodes[0]);
    assert_eq!(early.ask("GET report/1"), "old");
    let tables = rows(
        sql,
        "SELECT name FROM sqlite_schema WHERE type = 'table' AND name LIKE '%cache%'",
    );
    tables
        .iter()
        .for_each(|table| drop(rows(sql, &format!("DROP TABLE {table}"))));

    assert_eq!(Redis::new(&cluster.nodes[1]).ask("INCR n"), "1");
    assert_eq!(databases(&cluster.nodes[0]), ["app", "cache"]);
    assert!(
        early
            .ask("INCR n")
            .contains("the cache is now in database \"cache\"")
    );
    assert_eq!(early.ask("INCR n"), "2");
}

#[test]
fn a_follower_that_has_not_heard_of_the_new_database_leaves_app_alone() {
    let cluster = Cluster::start();
    let sql = &mut cluster.nodes[cluster.leader()].connect();
    rows(sql, crate::tables::BEDROCKS);
    let mut early = Redis::new(&cluster.nodes[cluster.followers()[0]]);
    assert_eq!(early.ask("INCR n"), "1");
    let list = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name LIKE '%cache%'";
    for table in rows(sql, list) {
        rows(sql, &format!("DROP TABLE {table}"));
    }

    // From now on any other node that looks for the cache creates the database `cache`.
    early.fails("INCR n", "ERR", "the cache is now in database \"cache\"");
    assert_eq!(rows(sql, list), [""; 0]);
    assert_eq!(early.ask("INCR n"), "1");
    assert_eq!(
        Redis::new(&cluster.nodes[cluster.leader()]).ask("INCR n"),
        "2"
    );
}
