//! Advisory locks, and the other functions that act on the session.

use crate::common::Server;
use crate::common::cluster::eventually;
use crate::raw::Raw;

fn two_clients() -> (Server, Raw, Raw) {
    let server = Server::start();
    let (one, other) = (Raw::connect(&server), Raw::connect(&server));
    (server, one, other)
}

/// Whether `client` can lock `key` now. It does not keep the lock.
fn is_free(client: &mut Raw, key: &str) -> bool {
    client.rows(&format!("SELECT pg_try_advisory_xact_lock({key})")) == "(t)"
}

#[test]
fn a_sessions_lock_is_counted_and_outlasts_transactions() {
    let (server, mut one, mut other) = two_clients();
    one.set_up("BEGIN; SELECT pg_advisory_lock(1), pg_catalog.pg_advisory_lock(0 + 1); ROLLBACK");
    assert!(is_free(&mut other, "2") && is_free(&mut other, "0, 1"));
    for _ in 0..2 {
        assert!(!is_free(&mut other, "1"));
        assert_eq!(
            one.query("SELECT pg_advisory_unlock(1) AS done"),
            "[done:bool] | (t) | SELECT 1 | I"
        );
    }
    assert!(is_free(&mut other, "1"));
    assert!(
        one.query("SELECT pg_advisory_unlock(1)")
            .contains("WARNING 01000")
    );

    for release in ["SELECT pg_advisory_unlock_all()", "DISCARD ALL"] {
        one.run("SELECT pg_advisory_lock($1, $2)", &["7", "-8"])
            .sync();
        assert!(!is_free(&mut other, "7, -8"));
        one.set_up(release);
        assert!(is_free(&mut other, "7, -8"));
    }
    one.set_up("SELECT pg_advisory_lock(3); CREATE DATABASE elsewhere");
    let mut elsewhere = Raw::open(&server);
    elsewhere
        .startup(3 << 16, &[("user", "tester"), ("database", "elsewhere")])
        .replies();
    assert!(is_free(&mut elsewhere, "3"));
    drop(one);
    eventually("the lock has gone with its session", || {
        is_free(&mut other, "3").then_some(())
    });
}

#[test]
fn shared_locks_exclude_only_exclusive_ones() {
    let (_server, mut one, mut other) = two_clients();
    let share = "SELECT pg_try_advisory_xact_lock_shared(1)";
    one.set_up("SELECT pg_advisory_lock_shared(1)");
    assert_eq!(
        (other.rows(share), is_free(&mut other, "1")),
        ("(t)".into(), false)
    );
    one.set_up("SELECT pg_advisory_lock(1)");
    assert_eq!(other.rows(share), "(f)");
    one.set_up("SELECT pg_advisory_unlock(1)");
    assert_eq!(
        (other.rows(share), is_free(&mut other, "1")),
        ("(t)".into(), false)
    );
}

#[test]
fn the_next_holder_sees_what_the_last_one_committed() {
    let (_server, mut one, mut other) = two_clients();
    one.set_up("CREATE TABLE t(n); CREATE TABLE unrelated(n); INSERT INTO t VALUES (0)");
    for (round, begin) in [(1, "BEGIN"), (2, "BEGIN; SELECT * FROM unrelated")] {
        one.set_up("BEGIN; SELECT pg_advisory_xact_lock(1); UPDATE t SET n = n + 1");
        other.set_up(begin);
        other.start_query("SELECT pg_advisory_xact_lock(1)").send();
        one.set_up("COMMIT");
        assert!(other.replies().ends_with("SELECT 1 | T"));
        assert_eq!(other.rows("SELECT n FROM t"), format!("({round})"));
        assert!(!is_free(&mut one, "1"));
        assert_eq!(other.query("SELECT missing"), "ERROR 42703 | E");
        assert!(is_free(&mut one, "1"));
        other.set_up("ROLLBACK");
    }
}

#[test]
fn a_wait_has_its_limits() {
    let (_server, mut one, mut other) = two_clients();
    one.set_up("CREATE TABLE t(n); SELECT pg_advisory_lock(1)");
    let timed = "WITH s AS (SELECT set_config('lock_timeout', '20', true) AS v) SELECT pg_advisory_lock(1) FROM s";
    assert_eq!(other.query(timed), "ERROR 55P03 | I");
    assert_eq!(other.rows("SHOW lock_timeout"), "(30s)");
    // The holder may be waiting for this transaction's write lock.
    other.set_up("BEGIN; INSERT INTO t VALUES (1)");
    assert_eq!(other.query("SELECT pg_advisory_lock(1)"), "ERROR 40001 | E");

    let many = Vec::from_iter((2..=1000).map(|key| format!("pg_advisory_lock({key})")));
    one.set_up(&format!("SELECT {}", many.join(", ")));
    assert_eq!(one.query("SELECT pg_advisory_lock(0)"), "ERROR 54000 | I");
}

#[test]
fn a_call_that_would_depend_on_rows_is_refused() {
    let (_server, mut one, mut other) = two_clients();
    one.set_up("CREATE TABLE t(n); INSERT INTO t VALUES (1)");
    for sql in [
        "SELECT n FROM t WHERE pg_try_advisory_lock(n)",
        "SELECT pg_advisory_lock(n) FROM t",
        "SELECT pg_advisory_lock((SELECT n FROM t))",
        "SELECT pg_advisory_lock(1) WHERE false",
        "SELECT NOT pg_try_advisory_lock(1)",
    ] {
        assert_eq!(one.query(sql), "ERROR 0A000 | I", "{sql}");
    }
    assert!(is_free(&mut other, "1"));
}

#[test]
fn set_config_and_the_own_role_are_like_set() {
    let (_server, mut client, _) = two_clients();
    assert_eq!(
        client.rows("SELECT 1 + 1, set_config('work_mem', '8MB', false)"),
        "(2,8MB)"
    );
    client.set_up("BEGIN");
    client
        .run(
            "SELECT set_config($1, $2, $3)",
            &["work_mem", "1MB", "true"],
        )
        .sync();
    assert_eq!(
        client.rows("SHOW work_mem; COMMIT; SHOW work_mem"),
        "(1MB)(8MB)"
    );
    assert_eq!(
        client.query("SELECT set_config('search_path', 'other', false)"),
        "ERROR 22023 | I"
    );
    client.set_up("SET ROLE 'tester'; RESET ROLE; SET ROLE NONE");
    assert_eq!(client.query("SET ROLE admin"), "ERROR 42501 | I");
}

#[test]
fn a_name_gives_the_key_that_it_gives_in_postgresql() {
    let (_server, mut one, mut other) = two_clients();
    for (name, key) in [
        ("", "-1477818771"),
        ("jobs", "-1679774495"),
        ("eleven char", "2061687923"),
        ("twelve chars", "1788333767"),
        ("naïve, and longer than 24 bytes", "2007332087"),
    ] {
        one.run("SELECT pg_advisory_lock(hashtext($1))", &[name])
            .sync();
        assert!(!is_free(&mut other, key), "{name}");
    }
}
