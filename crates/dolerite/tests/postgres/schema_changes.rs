//! A plan never runs against another schema than it was translated for.
//!
//! The checks rest on `'yes'`, which is stored as it is in a text column and as 1 in a boolean one.

use std::thread;

use crate::common::Server;
use crate::common::cluster::Cluster;
use crate::raw::Raw;

const AS_TEXT: &str = "DROP TABLE IF EXISTS t; CREATE TABLE t (v text)";
const AS_BOOLEAN: &str = "DROP TABLE IF EXISTS t; CREATE TABLE t (v boolean)";
const INSERT: &str = "INSERT INTO t VALUES ('yes')";
const STORED: &str = "SELECT DISTINCT typeof(v) FROM t";

/// Inserts `'yes'` in each way that keeps a plan: cached, with lifted literals, prepared, and unnamed.
#[track_caller]
fn insert_in_every_way(client: &mut Raw) {
    for _ in 0..3 {
        client.set_up(INSERT);
    }
    let replies = [
        client.bind("", "literal", &[]).execute("", 0).sync(),
        client.bind("", "parameter", &["yes"]).execute("", 0).sync(),
        client.run("INSERT INTO t VALUES ($1)", &["yes"]).sync(),
    ];
    for reply in replies {
        assert!(reply.contains("INSERT 0 1"), "{reply}");
    }
}

fn check_plans_follow_the_schema(node: &Server, other_node: &Server) {
    let (client, other) = (&mut Raw::connect(node), &mut Raw::connect(other_node));
    other.set_up(AS_TEXT);
    client.parse("literal", INSERT);
    client
        .parse("parameter", "INSERT INTO t VALUES ($1)")
        .sync();
    let expect = |client: &mut Raw, stored: &str| {
        insert_in_every_way(client);
        assert_eq!(client.rows(STORED), stored);
    };
    expect(client, "(text)");
    other.set_up(AS_BOOLEAN);
    expect(client, "(integer)");

    for undo in ["ROLLBACK", "ROLLBACK TO before"] {
        client.set_up(&format!("BEGIN; SAVEPOINT before; {AS_TEXT}"));
        expect(client, "(text)");
        client.set_up(undo);
        expect(client, "(integer)");
    }
    client.set_up("COMMIT; CREATE TEMP TABLE t (v text)");
    expect(client, "(text)");
    client.set_up("DROP TABLE temp.t");
    expect(client, "(integer)");
}

#[test]
fn plans_follow_changes_rollbacks_and_temporary_tables() {
    let server = Server::start();
    check_plans_follow_the_schema(&server, &server);
}

#[test]
fn plans_follow_the_schema_through_a_follower() {
    let cluster = Cluster::start();
    let followers = cluster.followers();
    check_plans_follow_the_schema(&cluster.nodes[followers[0]], &cluster.nodes[followers[1]]);
}

fn check_racing_changes(node: &Server, other_node: &Server) {
    let other = &mut Raw::connect(other_node);
    other.set_up(AS_TEXT);
    thread::scope(|scope| {
        let changes = scope.spawn(|| {
            for round in 0..40 {
                let (schema, wrong) = [(AS_BOOLEAN, "text"), (AS_TEXT, "integer")][round % 2];
                other.set_up(schema);
                while other
                    .rows("SELECT count(*) > 2 FROM t")
                    .contains(['f', '0'])
                {}
                assert!(!other.rows(STORED).contains(wrong), "round {round}");
            }
        });
        let client = &mut Raw::connect(node);
        client.parse("literal", INSERT).sync();
        while !changes.is_finished() {
            client.set_up(INSERT);
            let reply = client.bind("", "literal", &[]).execute("", 0).sync();
            assert_eq!(reply, "Bound | INSERT 0 1 | I");
        }
    });
}

#[test]
fn a_change_between_planning_and_running_is_noticed() {
    let cluster = Cluster::start();
    let leader = &cluster.nodes[cluster.leader()];
    check_racing_changes(leader, leader);
    check_racing_changes(&cluster.nodes[cluster.followers()[0]], leader);
}

#[test]
fn definitions_that_race_all_succeed() {
    let server = Server::start();
    Raw::connect(&server).set_up(AS_BOOLEAN);
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                let client = &mut Raw::connect(&server);
                (0..15).for_each(|_| client.set_up("CREATE INDEX ON t (v)"));
            });
        }
    });
    let count = "SELECT count(*) FROM sqlite_schema WHERE type = 'index'";
    assert_eq!(Raw::connect(&server).rows(count), "(90)");
}

#[test]
fn a_mistake_is_judged_by_the_current_schema() {
    let server = Server::start();
    let (client, other) = (&mut Raw::connect(&server), &mut Raw::connect(&server));
    for attempt in [
        (|client| client.query("INSERT INTO t VALUES ('maybe')")) as fn(&mut Raw) -> String,
        |client| client.run("INSERT INTO t VALUES ($1)", &["maybe"]).sync(),
    ] {
        other.set_up(AS_BOOLEAN);
        for _ in 0..3 {
            assert!(attempt(client).contains("ERROR 22P02"));
        }
        other.set_up(AS_TEXT);
        assert!(attempt(client).contains("INSERT 0 1"));
    }
}

#[test]
fn a_prepared_statement_keeps_its_parameter_types() {
    let server = Server::start();
    let (client, other) = (&mut Raw::connect(&server), &mut Raw::connect(&server));
    other.set_up("CREATE TABLE t (v numeric(10, 2))");
    client
        .parse("s", "INSERT INTO t VALUES ($1)")
        .describe_statement("s")
        .sync();
    other.set_up("DROP TABLE t; CREATE TABLE t (v numeric(10, 3))");
    client.bind("", "s", &["1.2345"]).execute("", 0).sync();
    assert_eq!(other.rows("SELECT v FROM t"), "(1.235)");
    // The old type would refuse this value.
    other.set_up("DROP TABLE t; CREATE TABLE t (v numeric(14, 1))");
    client
        .bind("", "s", &["123456789012.34"])
        .execute("", 0)
        .sync();
    assert_eq!(other.rows("SELECT v FROM t"), "(123456789012.3)");
    other.set_up("DROP TABLE t; CREATE TABLE t (v bigint)");
    let refused = client.bind("", "s", &["many"]).execute("", 0).sync();
    assert_eq!(refused, "ERROR 22P02 | I");
    client.bind("", "s", &["7"]).execute("", 0).sync();
    assert_eq!(other.rows("SELECT v FROM t"), "(7)");
    assert_eq!(
        client.describe_statement("s").sync(),
        "<numeric> | NoData | I"
    );
}

#[test]
fn a_prepared_statement_follows_the_time_zone() {
    let server = Server::start();
    let client = &mut Raw::connect(&server);
    client.set_up("CREATE TABLE t (at timestamptz)");
    client
        .parse("s", "INSERT INTO t VALUES ('2026-01-01 12:00')")
        .sync();
    client.set_up("SET TIME ZONE 'Europe/Berlin'");
    client.bind("", "s", &[]).execute("", 0).sync();
    assert_eq!(client.rows("SELECT at FROM t"), "(2026-01-01 12:00:00+01)");
}

#[test]
fn a_definition_is_translated_when_it_runs() {
    let server = Server::start();
    let client = &mut Raw::connect(&server);
    client.parse("table", "CREATE TABLE t (v boolean)");
    client.parse("index", "CREATE INDEX ON t (v) WHERE v = 'yes'");
    for name in ["table", "index", "index"] {
        client.bind("", name, &[]).execute("", 0);
    }
    let replies = client.sync();
    assert!(!replies.contains("ERROR"), "{replies}");
    let indexes =
        "SELECT count(*) FROM sqlite_schema WHERE type = 'index' AND sql NOT LIKE '%yes%'";
    assert_eq!(client.rows(indexes), "(2)");
}

#[test]
fn a_replay_conflicts_only_with_a_change_to_a_table_that_it_uses() {
    let server = Server::start();
    let (client, other) = (&mut Raw::connect(&server), &mut Raw::connect(&server));
    for (change, reply) in [
        ("CREATE TABLE u (a); CREATE INDEX i ON t (v)", "COMMIT | I"),
        ("ALTER TABLE t ADD COLUMN w", "COMMIT | I"),
        (AS_BOOLEAN, "ERROR 40001 | I"),
    ] {
        other.set_up(AS_TEXT);
        client.set_up("BEGIN CONCURRENT; INSERT INTO t (v) VALUES ('yes')");
        other.set_up(change);
        assert_eq!(client.query("COMMIT"), reply, "{change}");
    }
}
