//! What migration tools and drivers send, on the leader and through a follower, over both SQL protocols.

use postgres::Client;

use crate::common::cluster::eventually;
use crate::common::{Server, failure, rows, scratch, try_rows};
use crate::hrana::{Stream, assert_mentions, execute};
use crate::support::Trio;

const FAMILY: &str = "
    DROP TABLE IF EXISTS child; DROP TABLE IF EXISTS parent;
    CREATE TABLE parent(id INTEGER PRIMARY KEY); INSERT INTO parent VALUES (0), (1), (2);
    CREATE TABLE child(parent INTEGER DEFAULT 0 REFERENCES Parent ON DELETE {action});
    INSERT INTO child VALUES (1), (2), (NULL)";
const REBUILD: [&str; 4] = [
    "CREATE TABLE new(id INTEGER PRIMARY KEY, note TEXT)",
    "INSERT INTO new(id) SELECT id FROM parent",
    "DROP TABLE parent",
    "ALTER TABLE new RENAME TO parent",
];
const CHILDREN: &str = "SELECT group_concat(ifnull(parent, '-')) FROM child";
const ORPHANS: &str = "rows of \"child\" refer to";

fn family(action: &str) -> String {
    FAMILY.replace("{action}", action)
}

fn on_leader_and_follower(trio: &Trio, check: impl Fn(&Server, &mut Client)) {
    for node in [trio.leader(), trio.follower()] {
        check(node, &mut node.connect());
    }
}

#[track_caller]
fn assert_fails(client: &mut Client, sql: &str, code: &str, words: &str) {
    let (found, message) = failure(client, sql);
    assert!(
        found == code && message.contains(words),
        "{sql}: {found} {message}"
    );
}

#[test]
fn dropping_a_table_never_changes_its_children() {
    on_leader_and_follower(&Trio::start(), |node, client| {
        for action in [
            "CASCADE",
            "SET NULL",
            "SET DEFAULT",
            "RESTRICT",
            "NO ACTION",
        ] {
            rows(client, &family(action));
            assert_fails(client, "DROP TABLE parent", "23503", ORPHANS);
            assert_fails(
                client,
                "DROP TABLE parent; SELECT 1; COMMIT",
                "23503",
                ORPHANS,
            );
            for (begin, end) in [
                ("BEGIN", "COMMIT"),
                ("BEGIN CONCURRENT", "COMMIT"),
                ("SAVEPOINT a", "RELEASE \"A\""),
            ] {
                let lossy = REBUILD
                    .join(";")
                    .replace("FROM parent", "FROM parent WHERE id < 2");
                rows(client, &format!("{begin}; SELECT * FROM child; {lossy}"));
                assert_fails(client, end, "23503", ORPHANS);
                rows(client, "ROLLBACK");

                for sql in [begin].iter().chain(&REBUILD).chain([&end]) {
                    rows(client, sql);
                }
                assert_eq!(rows(client, CHILDREN), ["1,2,-"], "{action}, {begin}");
            }
            assert_fails(
                client,
                "INSERT INTO child VALUES (9)",
                "23503",
                "FOREIGN KEY",
            );
        }

        rows(client, &family("CASCADE"));
        let stream = &mut Stream::new(node);
        assert_mentions(&stream.one(execute("DROP TABLE parent"))["error"], ORPHANS);
        stream.set_up(&format!("BEGIN; {}", REBUILD[..3].join(";")));
        assert_mentions(&stream.one(execute("COMMIT"))["error"], ORPHANS);
        stream.set_up(&format!("{}; COMMIT", REBUILD[3]));
        assert_eq!(stream.run(CHILDREN), "1,2,-");
        stream.set_up("DELETE FROM parent WHERE id = 1");
        assert_eq!(stream.run(CHILDREN), "2,-");
    });
}

#[test]
fn only_new_orphans_hold_a_drop_up() {
    let server = Server::start();
    let client = &mut server.connect();
    let with_an_orphan = format!(
        "{}; PRAGMA foreign_keys = OFF; INSERT INTO child VALUES (9); PRAGMA foreign_keys = ON",
        family("CASCADE")
    );
    rows(client, &with_an_orphan);
    rows(client, &REBUILD.join(";"));
    assert_eq!(rows(client, CHILDREN), ["1,2,-,9"]);
    let renamed = "ALTER TABLE child RENAME TO kid";
    let lossy = format!("DROP TABLE parent; {renamed}");
    assert_fails(client, &lossy, "23503", "rows of \"kid\"");
    rows(client, "DELETE FROM child WHERE parent < 9");
    rows(client, "DROP TABLE parent");
    assert_eq!(rows(client, CHILDREN), ["-,9"]);

    rows(client, &family("CASCADE"));
    rows(client, "DROP TABLE parent; DROP TABLE child");
    rows(client, &family("CASCADE").replace("CREATE", "CREATE TEMP"));
    assert_fails(client, "DROP TABLE parent", "23503", ORPHANS);

    // The copy of a tree refers to the original until it takes its name.
    let columns = "(id INTEGER PRIMARY KEY, up REFERENCES tree ON DELETE CASCADE)";
    let tree = format!("CREATE TABLE tree{columns}; INSERT INTO tree VALUES (1, NULL), (2, 1)");
    rows(client, &tree);
    let rebuild = format!(
        "CREATE TABLE new{columns}; INSERT INTO new SELECT * FROM tree; DROP TABLE tree;
         ALTER TABLE new RENAME TO tree; SELECT count(*) FROM tree"
    );
    assert_eq!(rows(client, &rebuild), ["2"]);
    rows(client, "DROP TABLE tree");
}

#[test]
fn a_rebuild_hides_no_other_violation() {
    let server = Server::start();
    let client = &mut server.connect();
    rows(client, &family("CASCADE"));
    rows(
        client,
        "CREATE TABLE other (id INTEGER PRIMARY KEY); CREATE TABLE late (x REFERENCES other DEFERRABLE INITIALLY DEFERRED)",
    );
    let (orphan, drop) = ("INSERT INTO late VALUES (99)", "DROP TABLE parent");
    let refill = "CREATE TABLE parent (id INTEGER PRIMARY KEY); INSERT INTO parent VALUES (1), (2)";
    for steps in [[orphan, drop, refill], [drop, orphan, refill]] {
        assert_fails(client, &steps.join(";"), "23503", "rows of \"late\"");
    }
    let renamed = "DROP TABLE parent; DROP TABLE late; ALTER TABLE child RENAME TO late";
    assert_fails(client, renamed, "23503", "rows of \"late\"");
    assert_eq!(rows(client, CHILDREN), ["1,2,-"]);
}

#[test]
fn foreign_keys_are_switched_inside_a_transaction_without_committing_it() {
    on_leader_and_follower(&Trio::start(), |node, client| {
        rows(client, &family("CASCADE"));
        let failing = "DELETE FROM child; PRAGMA foreign_keys = ON; SELECT * FROM missing";
        assert_fails(client, failing, "42P01", "missing");
        for sql in [
            "BEGIN",
            "PRAGMA foreign_keys = OFF",
            "DELETE FROM parent WHERE id = 1",
        ] {
            rows(client, sql);
        }
        rows(
            client,
            "PRAGMA foreign_keys = 1; DELETE FROM parent WHERE id = 2; COMMIT",
        );
        assert_eq!(rows(client, CHILDREN), ["1,-"]);

        let stream = &mut Stream::new(node);
        stream.set_up("BEGIN; INSERT INTO child VALUES (0); PRAGMA foreign_keys = OFF");
        stream.set_up("DELETE FROM parent; COMMIT");
        assert_eq!(
            stream.run_all(&[CHILDREN, "PRAGMA foreign_keys"]),
            ["1,-,0", "0"]
        );
        assert_eq!(rows(client, "PRAGMA foreign_keys"), ["1"]);
    });
}

#[test]
fn what_cannot_be_part_of_a_transaction_commits_no_writes_before_it() {
    on_leader_and_follower(&Trio::start(), |_, client| {
        rows(client, &family("CASCADE"));
        for rest in [
            "VACUUM; SELECT * FROM missing",
            "VACUUM missing",
            "DETACH missing",
            "DROP DATABASE missing",
            "BEGIN AS OF COMMIT 1",
        ] {
            let sql = format!("DELETE FROM child; {rest}");
            assert_fails(client, &sql, "25001", "put COMMIT before it");
            assert_eq!(rows(client, CHILDREN), ["1,2,-"], "{rest}");
        }
        rows(
            client,
            "SELECT * FROM child; VACUUM; DELETE FROM child WHERE parent = 1; VACUUM",
        );
        assert_eq!(rows(client, CHILDREN), ["2,-"]);
    });
}

#[test]
fn a_begin_after_the_drivers_own_takes_effect_or_fails() {
    let backup = scratch();
    let trio = Trio::with(&["--backup", &format!("file://{}", backup.path().display())]);
    let rival = &mut trio.other().connect();
    rows(rival, "CREATE TABLE t(n INTEGER); INSERT INTO t VALUES (1)");
    let as_of = format!(
        "BEGIN AS OF COMMIT {}",
        rows(rival, "SHOW commit_number")[0]
    );
    rows(rival, "INSERT INTO t VALUES (2)");
    let (count, write) = ("SELECT count(*) FROM t", "UPDATE t SET n = n");
    on_leader_and_follower(&trio, |node, client| {
        let rival = &mut trio.other().connect();
        rows(rival, "SET lock_timeout = '300ms'");
        eventually("the backup has the commit", || {
            try_rows(client, &format!("{as_of}; COMMIT")).ok()
        });
        for sql in ["BEGIN", &as_of] {
            rows(client, sql);
        }
        assert_eq!(rows(client, count), ["1"]);
        assert_fails(client, "DELETE FROM t", "25006", "read-only");

        rows(client, "ROLLBACK; BEGIN; BEGIN IMMEDIATE");
        assert_fails(rival, write, "55P03", "lock_timeout");
        rows(
            client,
            &format!("ROLLBACK; BEGIN; BEGIN CONCURRENT; {write}"),
        );
        rows(rival, &format!("RESET lock_timeout; {write}"));
        rows(client, "COMMIT; BEGIN READ ONLY");
        assert_fails(client, "BEGIN IMMEDIATE", "25006", "read-only");
        rows(client, "ROLLBACK");

        let stream = &mut Stream::new(node);
        let replies = stream.run_all(&["BEGIN", &as_of, count, "DELETE FROM t", "ROLLBACK"]);
        assert_eq!(replies, ["", "", "1", "SQLITE_READONLY", ""]);
        for begin in [
            &as_of,
            "BEGIN IMMEDIATE",
            "BEGIN CONCURRENT",
            "BEGIN READ ONLY",
        ] {
            for first in [count, write] {
                rows(client, &format!("BEGIN; {first}"));
                assert_fails(client, begin, "25001", "first statement");
                rows(client, "ROLLBACK");
                stream.set_up(&format!("BEGIN; {first}"));
                assert_mentions(&stream.one(execute(begin))["error"], "first statement");
                stream.set_up("ROLLBACK");
            }
        }
        assert_eq!(rows(client, count), ["2"]);
    });
}

#[test]
fn edits_of_the_schema_and_its_statistics_reach_every_node() {
    let trio = Trio::start();
    let (client, reader) = (&mut trio.follower().connect(), &mut trio.other().connect());
    rows(
        client,
        "CREATE TABLE t(a, b); CREATE INDEX by_a ON t(a); CREATE INDEX by_b ON t(b)",
    );
    let numbers = "WITH n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n LIMIT 500)";
    for (values, index) in [("i, 1", "by_a"), ("1, i", "by_b"), ("i, 1", "by_a")] {
        rows(
            client,
            &format!("DELETE FROM t; {numbers} INSERT INTO t SELECT {values} FROM n"),
        );
        rows(client, "ANALYZE");
        let plan = rows(
            reader,
            "EXPLAIN QUERY PLAN SELECT * FROM t WHERE a = 1 AND b = 1",
        );
        assert!(plan[0].contains(index), "{plan:?}");
    }
    rows(
        client,
        "PRAGMA writable_schema = ON;
         UPDATE sqlite_schema SET sql = 'CREATE TABLE t(a, b CHECK (b > 0))' WHERE name = 't';
         PRAGMA writable_schema = OFF",
    );
    assert_fails(reader, "INSERT INTO t VALUES (1, 0)", "23514", "CHECK");

    rows(client, "PRAGMA temp.user_version = 7");
    assert_eq!(
        rows(client, "DELETE FROM t; PRAGMA temp.user_version"),
        ["7"]
    );
    for node in [trio.leader(), trio.follower()] {
        assert_eq!(rows(&mut node.connect(), "PRAGMA temp.user_version"), ["0"]);
    }
}

#[test]
fn advice_over_http_is_a_field_and_no_part_of_the_message() {
    let server = Server::start();
    let error = &Stream::new(&server).one(execute("SELECT * FROM missing"))["error"];
    assert_eq!(error["message"], "no such table: missing");
    assert_eq!(error["advice"], "fix");
}

#[test]
fn alter_column_keeps_the_children_over_both_protocols() {
    let trio = Trio::start();
    on_leader_and_follower(&trio, |node, client| {
        rows(client, &family("CASCADE"));
        rows(client, "BEGIN; SELECT * FROM parent");
        rows(
            client,
            "ALTER TABLE parent ADD n text DEFAULT '7'; ALTER TABLE parent ALTER n TYPE int; COMMIT",
        );
        let mut stream = Stream::new(node);
        let replies = stream.run_all(&[
            "BEGIN",
            "ALTER TABLE parent ALTER COLUMN n TO n real NOT NULL",
            "ALTER TABLE child ALTER COLUMN parent TO parent INTEGER NOT NULL",
            "COMMIT",
        ]);
        assert_eq!(replies, ["", "", "SQLITE_CONSTRAINT", ""]);
        assert_eq!(
            rows(client, "SELECT DISTINCT typeof(n) FROM parent"),
            ["real"]
        );
        assert_eq!(rows(client, CHILDREN), ["1,2,-"]);
        assert_fails(client, "TRUNCATE parent", "0A000", "child");
    });
}
