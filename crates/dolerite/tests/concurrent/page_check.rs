//! When private pages may be published as they are, and the cases in which an obvious check corrupts data.

use crate::common::rows;
use crate::{assert_conflict, assert_intact, counters, two_clients};

const TABLES: &str = "CREATE TABLE a (v); CREATE TABLE b (v); CREATE TABLE c (v);
                      INSERT INTO a VALUES (0); INSERT INTO b VALUES (0); INSERT INTO c VALUES (0)";
const CONTENTS: &str =
    "SELECT (SELECT sum(v) FROM a), (SELECT sum(v) FROM b), (SELECT count(*) FROM c)";

#[test]
fn pages_apart_are_published_without_a_replay_even_if_the_file_has_grown() {
    let (server, mut a, mut b) = two_clients(TABLES);
    let mut watcher = server.connect();
    rows(&mut a, "BEGIN CONCURRENT; UPDATE a SET v = 1");
    rows(&mut b, "BEGIN CONCURRENT; UPDATE b SET v = 2");
    assert_eq!(rows(&mut a, "SELECT v FROM a"), ["1"]);
    // Neither holds up another writer, or shows it anything.
    rows(&mut watcher, "INSERT INTO c VALUES (zeroblob(50000))");
    assert_eq!(rows(&mut watcher, CONTENTS), ["0|0|2"]);
    rows(&mut b, "COMMIT");
    rows(&mut a, "COMMIT");
    assert_eq!(counters(&mut a), [2, 0, 0]);
    // The writer's connection has pages cached, and must notice both commits.
    rows(&mut watcher, "UPDATE a SET v = v + (SELECT v FROM b)");
    for client in [&mut a, &mut b, &mut watcher] {
        assert_eq!(rows(client, CONTENTS), ["3|2|2"]);
        assert_intact(client);
    }
}

#[test]
fn two_that_take_the_same_new_or_free_page_do_not_both_get_it() {
    for preparation in [
        "",
        "INSERT INTO c VALUES (zeroblob(90000)); DELETE FROM c WHERE v <> 0",
    ] {
        let (_server, mut a, mut b) = two_clients(TABLES);
        rows(&mut a, preparation);
        rows(
            &mut a,
            "BEGIN CONCURRENT; UPDATE a SET v = printf('%.9000c', 'a')",
        );
        rows(
            &mut b,
            "BEGIN CONCURRENT; UPDATE b SET v = printf('%.9000c', 'b')",
        );
        rows(&mut a, "COMMIT");
        rows(&mut b, "COMMIT");
        let tails = "SELECT substr(a.v, -2), substr(b.v, -2) FROM a, b";
        assert_eq!(rows(&mut a, tails), ["aa|bb"]);
        assert_eq!(counters(&mut a), [1, 1, 0]);
        assert_intact(&mut a);
    }
}

#[test]
fn a_page_that_the_connection_had_cached_counts_as_read() {
    let (_server, mut a, mut b) = two_clients(TABLES);
    // Without `OR IGNORE` finding the row, nothing is written to `u`; and a write cursor's pages are cached.
    rows(
        &mut a,
        "CREATE TABLE u (k INTEGER PRIMARY KEY); INSERT INTO u VALUES (1)",
    );
    rows(
        &mut a,
        "BEGIN CONCURRENT; INSERT OR IGNORE INTO u VALUES (1); ROLLBACK",
    );
    rows(
        &mut a,
        "BEGIN CONCURRENT; INSERT OR IGNORE INTO u VALUES (1); UPDATE a SET v = 1",
    );
    rows(&mut b, "DELETE FROM u");
    assert_conflict(&mut a, "COMMIT");
}

#[test]
fn the_rest_of_page_one_is_checked() {
    let (_server, mut a, mut b) = two_clients(TABLES);
    rows(&mut a, "BEGIN CONCURRENT; UPDATE a SET v = 1");
    rows(&mut b, "PRAGMA user_version = 7");
    rows(&mut a, "COMMIT");
    assert_eq!(rows(&mut a, "PRAGMA user_version"), ["7"]);

    rows(&mut a, "BEGIN CONCURRENT; PRAGMA user_version = 8");
    rows(&mut b, "UPDATE b SET v = 2");
    rows(&mut a, "COMMIT");
    assert_eq!(rows(&mut b, "PRAGMA user_version"), ["8"]);
    assert_eq!(counters(&mut a), [1, 1, 0]);
}

#[test]
fn a_client_that_was_told_the_size_of_the_file_depends_on_it() {
    let (_server, mut a, mut b) = two_clients(TABLES);
    rows(
        &mut a,
        "BEGIN CONCURRENT; PRAGMA page_count; UPDATE a SET v = 1",
    );
    rows(&mut b, "INSERT INTO c VALUES (zeroblob(50000))");
    assert_conflict(&mut a, "COMMIT");
}

#[test]
fn a_vacuum_in_between_moves_every_page() {
    let (_server, mut a, mut b) = two_clients(TABLES);
    rows(&mut a, "BEGIN CONCURRENT; UPDATE b SET v = 2");
    rows(&mut b, "PRAGMA page_size = 1024; VACUUM");
    rows(&mut a, "COMMIT");
    assert_eq!(rows(&mut b, CONTENTS), ["0|2|1"]);
    assert_eq!(counters(&mut a), [0, 1, 0]);
    assert_intact(&mut a);
}

#[test]
fn trading_one_free_page_for_another_is_a_use_of_the_free_list() {
    // Each row has one overflow page, and the free list is a trunk with one leaf.
    let (_server, mut a, mut b) = two_clients(
        "CREATE TABLE t (v); CREATE TABLE u (v); CREATE TABLE gone (v);
         INSERT INTO t VALUES (zeroblob(4500)); INSERT INTO u VALUES (zeroblob(4500));
         INSERT INTO gone VALUES (zeroblob(8600)); DELETE FROM gone",
    );
    assert_eq!(rows(&mut a, "PRAGMA freelist_count"), ["2"]);
    rows(&mut a, "BEGIN CONCURRENT; UPDATE t SET v = zeroblob(4501)");
    rows(
        &mut b,
        "UPDATE u SET v = zeroblob(8600); DELETE FROM u WHERE rowid = 1",
    );
    rows(&mut a, "COMMIT");
    assert_eq!(counters(&mut a), [0, 1, 0]);
    assert_intact(&mut a);
}

#[test]
fn every_spelling_of_commit_publishes_or_fails() {
    let (_server, mut a, mut b) = two_clients(TABLES);
    rows(&mut a, "BEGIN CONCURRENT; UPDATE a SET v = 1");
    rows(&mut a, "COMMIT \x0b");
    assert_eq!(rows(&mut b, CONTENTS), ["1|0|1"]);
    assert!(!rows(&mut a, "EXPLAIN COMMIT").is_empty());
}
