//! A session on a follower behaves as it does on a single node.

use std::io::Write;
use std::thread;
use std::time::Duration;

use postgres::NoTls;
use postgres::error::SqlState;

use crate::common::{failure, rows, try_rows};
use crate::hrana::{Stream, assert_mentions, execute};
use crate::support::{ENDLESS, Trio};

#[test]
fn pragmas_and_counters_belong_to_the_session() {
    let trio = Trio::start();
    let [mut strict, mut lax] = [(); 2].map(|()| trio.follower().connect());
    let tables = "CREATE TABLE owner(id INTEGER PRIMARY KEY);
                  CREATE TABLE pet(id INTEGER PRIMARY KEY, owner REFERENCES owner)";
    rows(&mut strict, tables);
    rows(&mut lax, "PRAGMA foreign_keys = OFF");
    let orphan = "INSERT INTO pet(owner) VALUES (9)";
    assert_eq!(failure(&mut strict, orphan).0, "23503");
    rows(&mut lax, orphan);
    rows(&mut strict, "INSERT INTO owner VALUES (40), (41), (42)");
    rows(&mut lax, orphan);

    let counters = "SELECT last_insert_rowid(), changes(), total_changes()";
    assert_eq!(rows(&mut strict, counters), ["42|3|3"]);
    assert_eq!(rows(&mut lax, counters), ["2|1|2"]);
    let adopted = "INSERT INTO pet(owner) VALUES (last_insert_rowid()) RETURNING owner";
    assert_eq!(rows(&mut strict, adopted), ["42"]);

    // These pragmas are set on the leader, and then used on the follower.
    rows(&mut lax, "BEGIN IMMEDIATE");
    rows(
        &mut lax,
        "PRAGMA case_sensitive_like = ON; PRAGMA defer_foreign_keys = ON",
    );
    rows(&mut lax, "ROLLBACK");
    assert_eq!(rows(&mut lax, "SELECT 'a' LIKE 'A'"), ["f"]);
    assert_eq!(rows(&mut lax, "PRAGMA defer_foreign_keys"), ["0"]);

    rows(&mut lax, "PRAGMA user_version = 7");
    assert_eq!(rows(&mut strict, "PRAGMA user_version"), ["7"]);
    rows(&mut lax, "PRAGMA query_only = ON");
    assert_eq!(failure(&mut lax, orphan).0, "25006");
}

#[test]
fn habitual_pragmas_act_on_the_leader_and_outlast_it() {
    let trio = Trio::start();
    let client = &mut trio.follower().connect();
    rows(client, "CREATE TABLE t(a)");
    for pragma in [
        "journal_mode = WAL",
        "page_size = 8192",
        "max_page_count = 20",
        "data_version",
    ] {
        rows(client, &format!("PRAGMA {pragma}"));
    }
    rows(client, "VACUUM");
    assert_eq!(
        rows(&mut trio.leader().connect(), "PRAGMA page_size"),
        ["8192"]
    );
    trio.hand_over_to(trio.other());
    rows(client, "INSERT INTO t VALUES (1)");
    assert_eq!(
        failure(client, "INSERT INTO t VALUES (zeroblob(1000000))").0,
        "54000"
    );
    assert_eq!(rows(client, "SELECT count(*) FROM t"), ["1"]);
}

#[test]
fn temporary_tables_feed_writes_until_their_leader_is_replaced() {
    let trio = Trio::start();
    let [mut client, mut tidy, mut reporter] = [(); 3].map(|()| trio.follower().connect());
    rows(&mut client, "CREATE TABLE t(a INTEGER)");
    rows(&mut client, "CREATE TEMP TABLE staging(a INTEGER)");
    let insert = client.prepare("INSERT INTO staging VALUES ($1)").unwrap();
    for value in [1_i64, 2] {
        client.execute(&insert, &[&value]).unwrap();
    }
    rows(&mut client, "INSERT INTO t SELECT * FROM staging");
    rows(&mut trio.other().connect(), "INSERT INTO t VALUES (3)");
    assert_eq!(
        rows(&mut client, "SELECT * FROM t EXCEPT SELECT * FROM staging"),
        ["3"]
    );

    for step in ["BEGIN", "DROP TABLE staging", "ROLLBACK"] {
        rows(&mut client, step);
    }
    assert_eq!(rows(&mut client, "SELECT count(*) FROM staging"), ["2"]);

    rows(&mut tidy, "CREATE TEMP TABLE brief(a); DROP TABLE brief");
    rows(&mut reporter, "SET read_consistency = local");
    rows(
        &mut reporter,
        "CREATE TEMP TABLE report(a); INSERT INTO report VALUES (5)",
    );

    let mut stream = Stream::new(trio.follower());
    stream.set_up("CREATE TEMP TABLE staging(a)");

    trio.hand_over_to(trio.other());
    let is_ended = |client: &mut postgres::Client, sql| {
        // This driver may report the closed connection and not the reason.
        let error = try_rows(client, sql).unwrap_err();
        error.is_closed() || error.code() == Some(&SqlState::CONNECTION_FAILURE)
    };
    assert!(is_ended(&mut client, "INSERT INTO t SELECT * FROM staging"));
    for sql in ["SELECT * FROM staging", "INSERT INTO t VALUES (100)"] {
        let error = &stream.one(execute(sql))["error"];
        assert_eq!(error["code"], "STREAM_EXPIRED");
        assert_mentions(error, "temporary objects");
    }

    rows(&mut tidy, "INSERT INTO t VALUES (4)");
    assert_eq!(rows(&mut reporter, "SELECT * FROM report"), ["5"]);
    assert!(is_ended(
        &mut reporter,
        "INSERT INTO t SELECT * FROM report"
    ));
    assert_eq!(rows(&mut tidy, "SELECT sum(a) FROM t"), ["10"]);
}

#[test]
fn large_values_results_and_copies_pass_through() {
    let trio = Trio::start();
    let client = &mut trio.follower().connect();
    rows(
        &mut trio.leader().connect(),
        "CREATE TABLE t(id INTEGER PRIMARY KEY, body BLOB)",
    );
    let mut copy = client.copy_in("COPY t FROM STDIN").unwrap();
    for id in 1..=30_000 {
        writeln!(copy, "{id}\t{id:0100}").unwrap();
    }
    assert_eq!(copy.finish().unwrap(), 30_000);

    let returned = client
        .query("UPDATE t SET body = body RETURNING id, body", &[])
        .unwrap();
    assert_eq!(returned.len(), 30_000);
    let is_intact = |row: &postgres::Row| {
        row.get::<_, &[u8]>(1) == format!("{:0100}", row.get::<_, i64>(0)).as_bytes()
    };
    assert!(returned.iter().all(is_intact));

    let large: Vec<u8> = (0..5_000_000_u32)
        .map(|index| (index % 251) as u8)
        .collect();
    let mut transaction = client.transaction().unwrap();
    transaction
        .execute("INSERT INTO t VALUES (0, $1)", &[&large])
        .unwrap();
    let all = transaction
        .query("SELECT body FROM t ORDER BY id", &[])
        .unwrap();
    assert_eq!(all.len(), 30_001);
    assert!(all[0].get::<_, &[u8]>(0) == large);
    transaction.rollback().unwrap();

    let mut copy = client.copy_in("COPY t FROM STDIN").unwrap();
    copy.write_all(b"40000\ta\n7\tb\n").unwrap();
    let error = copy.finish().unwrap_err();
    assert_eq!(
        error.as_db_error().unwrap().where_(),
        Some("COPY t, line 2")
    );
    assert_eq!(rows(client, "SELECT count(*) FROM t"), ["30000"]);
}

#[test]
fn cancels_timeouts_and_hangups_reach_the_leader() {
    let trio = Trio::with(&["--idle-writer-timeout", "1s"]);
    let [mut client, mut rival] = [(); 2].map(|()| trio.follower().connect());
    rows(&mut client, "CREATE TABLE t(a)");
    let endless = format!("INSERT INTO t {ENDLESS}");

    let token = client.cancel_token();
    thread::scope(|scope| {
        let running = scope.spawn(|| failure(&mut client, &endless));
        while !running.is_finished() {
            token.cancel_query(NoTls).unwrap();
            thread::sleep(Duration::from_millis(50));
        }
        assert!(running.join().unwrap().1.contains("user request"));
    });
    rows(&mut rival, "SET statement_timeout = 100");
    assert!(
        failure(&mut rival, &endless)
            .1
            .contains("statement timeout")
    );
    rows(&mut rival, "RESET statement_timeout; SET lock_timeout = 50");

    rows(&mut client, "BEGIN; INSERT INTO t VALUES ('idle')");
    assert_eq!(
        failure(&mut rival, "INSERT INTO t VALUES ('impatient')").0,
        "55P03"
    );
    rows(&mut rival, "RESET lock_timeout");
    rows(&mut rival, "INSERT INTO t VALUES ('patient')");
    assert_eq!(failure(&mut client, "COMMIT").0, "25P03");

    let body = serde_json::json!({"requests": [execute(&endless)]}).to_string();
    let request = format!(
        "POST /v3/pipeline HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let socket = crate::hrana::send_raw(trio.follower(), &request);
    rows(&mut rival, "SET lock_timeout = 50");
    while try_rows(&mut rival, "DELETE FROM t WHERE 0").is_ok() {}
    drop(socket);
    assert_eq!(
        rows(
            &mut client,
            "INSERT INTO t VALUES ('last'); SELECT * FROM t"
        ),
        ["patient", "last"]
    );
}

#[test]
fn hrana_streams_write_through_a_follower() {
    let trio = Trio::start();
    let mut stream = Stream::new(trio.follower());
    stream.set_up("CREATE TABLE t(id INTEGER PRIMARY KEY, name UNIQUE)");
    let result = stream.one(execute("INSERT INTO t VALUES (7, 'a'), (8, 'b')"));
    assert_eq!(result["response"]["result"]["last_insert_rowid"], "8");
    assert_eq!(result["response"]["result"]["affected_row_count"], 2);

    stream.run_all(&[
        "BEGIN",
        "SELECT * FROM t",
        "INSERT INTO t(name) VALUES ('c')",
    ]);
    // Only the statement fails.
    assert_eq!(
        stream.run("INSERT INTO t(name) VALUES ('a')"),
        "SQLITE_CONSTRAINT"
    );
    let mut other = Stream::new(trio.other());
    assert_eq!(other.run("SELECT count(*) FROM t"), "2");
    assert_eq!(
        stream.run_all(&["COMMIT", "SELECT max(id) FROM t"]),
        ["", "9"]
    );
    assert_eq!(other.run("SELECT count(*) FROM t"), "3");
}

#[test]
fn a_rollback_undoes_set() {
    let trio = Trio::start();
    rows(&mut trio.leader().connect(), "CREATE TABLE t(a)");
    // Each step is followed by the values of synchronous_commit and lock_timeout that it must leave.
    let steps = [
        ("SET lock_timeout = '1s'", "on 1s"),
        ("BEGIN; INSERT INTO t VALUES (1); SAVEPOINT old", "on 1s"),
        ("SET synchronous_commit = off", "off 1s"),
        ("ROLLBACK TO old", "on 1s"),
        ("SET lock_timeout = '2s'; SAVEPOINT a", "on 2s"),
        ("SET LOCAL synchronous_commit = off; SAVEPOINT b", "off 2s"),
        ("SET lock_timeout = '3s'; RELEASE b", "off 3s"),
        ("ROLLBACK TO SAVEPOINT \"A\"", "on 2s"),
        ("SET LOCAL lock_timeout = '4s'", "on 4s"),
        ("COMMIT", "on 2s"),
        (
            "BEGIN; SET synchronous_commit = off; RESET lock_timeout; ROLLBACK",
            "on 2s",
        ),
        (
            "SAVEPOINT outermost; SET lock_timeout = '5s'; RELEASE outermost",
            "on 5s",
        ),
        ("INSERT INTO t VALUES (2); SET lock_timeout = '6s'", "on 6s"),
    ];
    let show = |client: &mut postgres::Client| {
        rows(client, "SHOW synchronous_commit; SHOW lock_timeout").join(" ")
    };
    for node in [trio.leader(), trio.follower()] {
        let client = &mut node.connect();
        for (sql, expected) in steps {
            rows(client, sql);
            assert_eq!(show(client), expected, "{sql}");
        }
        rows(
            client,
            "BEGIN; SAVEPOINT a; SET application_name = undone; ROLLBACK TO a; COMMIT",
        );
        assert_eq!(rows(client, "SHOW application_name"), [""]);
        failure(
            client,
            "BEGIN; SET synchronous_commit = off; SELECT missing",
        );
        rows(client, "COMMIT");
        assert_eq!(show(client), "on 6s");
        failure(
            client,
            "DELETE FROM t; SET synchronous_commit = off; SELECT missing",
        );
        assert_eq!(show(client), "on 6s");
    }
}

#[test]
fn a_temporary_table_never_comes_to_mean_the_main_table_of_its_name() {
    let trio = Trio::start();
    let observer = &mut trio.other().connect();
    rows(
        observer,
        "CREATE TABLE t(a); INSERT INTO t VALUES ('main'); CREATE TABLE log(a)",
    );
    let with_temp_table = |node, consistency| {
        let mut stream = Stream::new(node);
        stream.run("SELECT * FROM t");
        stream.run(&format!("SET read_consistency = {consistency}"));
        stream.run_all(&["CREATE TEMP TABLE t(a)", "INSERT INTO t VALUES ('temp')"]);
        assert_eq!(stream.run("SELECT * FROM t"), "temp");
        stream
    };
    let assert_ends = |stream: &mut Stream, sql| {
        let error = &stream.one(execute(sql))["error"];
        assert_eq!(error["code"], "STREAM_EXPIRED", "{sql}");
        assert_mentions(error, "temporary objects");
    };

    // The leader would replay this transaction without the temporary table, since the database has changed.
    let mut dropper = with_temp_table(trio.follower(), "local");
    dropper.run_all(&["BEGIN", "SELECT * FROM log WHERE 0", "DROP TABLE t"]);
    rows(observer, "INSERT INTO log VALUES (1)");
    assert_ends(&mut dropper, "INSERT INTO log VALUES (2)");

    let [mut reader, mut writer] =
        [(); 2].map(|()| with_temp_table(trio.follower(), "linearizable"));
    let mut on_old_leader = with_temp_table(trio.leader(), "linearizable");
    trio.hand_over_to(trio.other());
    for _ in 0..2 {
        assert_ends(&mut reader, "SELECT * FROM t");
        assert_ends(&mut writer, "DELETE FROM t");
    }
    assert_eq!(on_old_leader.run("SELECT * FROM t"), "temp");
    assert_ends(&mut on_old_leader, "INSERT INTO log SELECT * FROM t");
    assert_ends(&mut on_old_leader, "DELETE FROM t");
    assert_eq!(
        rows(observer, "SELECT * FROM t; SELECT * FROM log"),
        ["main", "1"]
    );
}
