//! Users, grants and databases, changed through one node and used through another.

use postgres::{Client, NoTls};

use crate::common::{Server, failure, rows};
use crate::hrana::Stream;
use crate::support::Trio;

fn log_in(node: &Server, login: &str, database: &str) -> Result<Client, postgres::Error> {
    Client::connect(&format!("postgres://{login}@{}/{database}", node.pg), NoTls)
}

#[test]
fn rights_given_and_taken_on_one_node_hold_on_all() {
    let trio = Trio::with(&["--admin-password", "secret"]);
    for node in [trio.leader(), trio.follower(), trio.other()] {
        assert!(log_in(node, "admin:wrong", "app").is_err());
        assert_eq!(Stream::new(node).refusal(), "401 UNAUTHORIZED");
    }
    let admin = &mut log_in(trio.follower(), "admin:secret", "app").unwrap();
    rows(
        admin,
        "CREATE DATABASE shop; CREATE USER clerk PASSWORD 'one'; GRANT READ ON DATABASE shop TO clerk",
    );
    let clerk = &mut log_in(trio.other(), "clerk:one", "shop").unwrap();
    assert_eq!(failure(clerk, "CREATE TABLE t(a)").0, "42501");
    assert_eq!(failure(clerk, "CREATE DATABASE mine").0, "42501");
    rows(admin, "GRANT WRITE ON DATABASE shop TO clerk");
    rows(clerk, "CREATE TABLE t(a)");

    let token = rows(clerk, "CREATE TOKEN").remove(0);
    let mut stream = Stream::new(trio.follower());
    stream.prefix = "/db/shop".to_owned();
    stream.headers = vec![(
        "Authorization",
        format!("Bearer {}", token.split_once('|').unwrap().1),
    )];
    assert_eq!(stream.run("INSERT INTO t VALUES (1) RETURNING a"), "1");

    rows(clerk, "BEGIN; INSERT INTO t VALUES (2)");
    rows(admin, "REVOKE WRITE ON DATABASE shop FROM clerk");
    assert_eq!(failure(clerk, "COMMIT").0, "42501");
    assert_eq!(rows(clerk, "SELECT * FROM t"), ["1"]);

    // A new leader plans from what the old one wrote.
    trio.hand_over_to(trio.other());
    assert_eq!(
        failure(admin, "CREATE USER clerk PASSWORD 'two'").0,
        "42P07"
    );
    rows(admin, "ALTER USER clerk PASSWORD 'two'");
    assert!(log_in(trio.leader(), "clerk:one", "shop").is_err());
    let on_old_leader = &mut log_in(trio.leader(), "clerk:two", "shop").unwrap();
    rows(admin, "DROP USER clerk");
    assert_eq!(failure(on_old_leader, "SELECT * FROM t").0, "28P01");
    assert_eq!(stream.refusal(), "401 UNAUTHORIZED");
}

#[test]
fn the_first_user_turns_authentication_on_everywhere() {
    let trio = Trio::start();
    let (founder, stranger) = (&mut trio.follower().connect(), &mut trio.other().connect());
    rows(founder, "CREATE USER root PASSWORD 'secret' SUPERUSER");
    assert_eq!(rows(founder, "CREATE TABLE t(a); SHOW USERS"), ["root|t"]);
    assert_eq!(failure(stranger, "INSERT INTO t VALUES (1)").0, "28P01");
    assert_eq!(failure(stranger, "SELECT * FROM t").0, "28P01");
    assert!(Client::connect(&trio.other().url("app"), NoTls).is_err());
}

#[test]
fn databases_come_and_go_through_any_node() {
    let trio = Trio::start();
    let (one, other) = (&mut trio.follower().connect(), &mut trio.other().connect());
    for _ in 0..5 {
        rows(one, "CREATE DATABASE shop");
        let visitor = &mut Client::connect(&trio.other().url("shop"), NoTls).unwrap();
        rows(visitor, "CREATE TABLE t(a)");
        assert_eq!(rows(other, "SHOW DATABASES"), ["app", "shop"]);
        assert_eq!(failure(other, "CREATE DATABASE shop").0, "42P04");
        rows(one, "DROP DATABASE shop");
        assert_eq!(failure(visitor, "INSERT INTO t VALUES (1)").0, "3D000");
        assert_eq!(failure(visitor, "SELECT * FROM t").0, "3D000");
        assert_eq!(rows(other, "SHOW DATABASES"), ["app"]);
    }
}

#[test]
fn databases_are_managed_from_the_empty_postgres_database_of_a_follower() {
    let trio = Trio::start();
    let client = &mut log_in(trio.follower(), "anyone", "postgres").unwrap();
    assert_eq!(rows(client, "SELECT count(*) FROM sqlite_schema"), ["0"]);
    assert_eq!(failure(client, "CREATE TABLE t (a)").0, "25006");
    assert_eq!(failure(client, "BEGIN IMMEDIATE").0, "25006");
    assert_eq!(failure(client, "SELECT pg_advisory_lock(1)").0, "25006");
    rows(
        client,
        "CREATE DATABASE shop TEMPLATE app; DROP DATABASE app",
    );
    let other = &mut log_in(trio.other(), "anyone", "postgres").unwrap();
    assert_eq!(rows(other, "SHOW DATABASES"), ["shop"]);
}
