//! Behaviour of SQLite that a page store or a pool of connections can easily get wrong.

mod common;

use std::sync::Arc;
use std::time::Duration;

use common::{Client, Server, Stock, show};
use dolerite_engine::{Advice, ErrorKind, Limits, Values};
use dolerite_simdisk::{Action, Image, SimDisk};
use dolerite_store::{Export, Options};

const NUMBERS: &str = "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s)";

fn start_with(limits: Limits) -> (SimDisk, Server) {
    let disk = SimDisk::new(&Image::default(), 0).unwrap();
    let options = Options {
        segment_size: 64 << 10,
        ..Options::default()
    };
    let server = Server::with_limits(Arc::new(disk.clone()), disk.root(), options, limits);
    (disk, server.unwrap().with_app())
}

fn start() -> (SimDisk, Server) {
    start_with(Limits::default())
}

fn add_blobs(client: &mut Client, count: u32, size: u32) {
    client.run(&format!(
        "CREATE TABLE IF NOT EXISTS blobs(b);
         INSERT INTO blobs {NUMBERS} SELECT randomblob({size}) FROM s LIMIT {count}"
    ));
}

#[track_caller]
fn failure(client: &mut Client, sql: &str) -> ErrorKind {
    client.send(sql).unwrap_err().kind()
}

fn file_after_stop(disk: &SimDisk, server: Server) -> Stock {
    server.shard.close().unwrap();
    let stock = Stock::open(&disk.root().join("databases/app.db"));
    assert_eq!(show(&stock.query("PRAGMA integrity_check")), "ok");
    stock
}

#[test]
fn pages_that_sqlite_adds_but_never_writes_are_zero() {
    let (disk, server) = start();
    let mut client = server.client();
    // SQLite does not write a page that it has allocated and freed within one transaction.
    client.run("PRAGMA secure_delete = off; BEGIN");
    add_blobs(&mut client, 20, 10_000);
    client.run("CREATE TABLE last(x); DELETE FROM blobs; COMMIT");
    Export::new(client.session.database()).unwrap();
    file_after_stop(&disk, server);
    let file = std::fs::read(disk.root().join("databases/app.db")).unwrap();
    assert!(file.chunks(4096).any(|page| page == [0; 4096]));
}

#[test]
fn vacuum_changes_the_page_size_of_a_database_larger_than_every_limit() {
    let (disk, server) = start_with(Limits {
        max_transaction_size: 2 << 20,
        max_statement_memory: 10 << 20,
        max_temp_size: 2 << 20,
        ..Limits::default()
    });
    let (mut writer, mut reader) = (server.client(), server.client());
    (0..16).for_each(|_| add_blobs(&mut writer, 10, 100_000));
    let summary = "SELECT count(*), max(hex(substr(b, -8))) FROM blobs";
    let expected = reader.run(summary);
    for size in ["8192", "512"] {
        writer.run(&format!("PRAGMA page_size = {size}; VACUUM"));
        assert_eq!(reader.run("PRAGMA page_size"), size);
        assert_eq!(reader.run(summary), expected);
    }
    assert_eq!(
        show(&file_after_stop(&disk, server).query(summary)),
        expected
    );
}

#[test]
fn a_count_can_be_stopped_although_it_never_calls_the_progress_handler() {
    let (_disk, server) = start();
    let mut client = server.client();
    add_blobs(&mut client, 200, 1000);
    client.session.settings.statement_timeout = Duration::from_nanos(1);
    let stopped = failure(&mut client, "SELECT count(*) FROM blobs");
    assert_eq!(stopped, ErrorKind::StatementTimeout);
    client.session.settings.statement_timeout = Duration::ZERO;
    assert_eq!(client.run("SELECT count(*) FROM blobs"), "200");
}

#[test]
fn one_clients_rollback_never_undoes_the_others_in_its_group() {
    let (_disk, server) = start();
    let (mut careful, mut careless) = (server.client(), server.client());
    careful.run(
        "CREATE TABLE t(id INTEGER PRIMARY KEY, up REFERENCES t DEFERRABLE INITIALLY DEFERRED)",
    );
    let before = careful.session.database().commit_number();

    careful.send("INSERT INTO t(id) VALUES (1)").unwrap();
    let duplicate = failure(
        &mut careless,
        "INSERT OR ROLLBACK INTO t(id) VALUES (7), (1)",
    );
    assert_eq!(duplicate, ErrorKind::UniqueViolation);
    careful.send("INSERT INTO t(id) VALUES (2)").unwrap();
    let orphan = failure(&mut careless, "INSERT INTO t VALUES (8, 99)");
    assert_eq!(orphan, ErrorKind::ForeignKeyViolation);
    careless.session.settings.statement_timeout = Duration::from_millis(1);
    let endless = format!("INSERT INTO t(id) {NUMBERS} SELECT n + 10 FROM s");
    assert_eq!(
        failure(&mut careless, &endless),
        ErrorKind::StatementTimeout
    );
    careless.session.settings.statement_timeout = Duration::ZERO;
    // An error does not mean that there is nothing to commit.
    failure(&mut careless, "INSERT OR FAIL INTO t(id) VALUES (3), (1)");

    assert_eq!(server.client().run("SELECT id FROM t"), "");
    careless.wait_durable().unwrap();
    assert_eq!(server.client().run("SELECT id FROM t"), "1 2 3");
    assert_eq!(careful.session.database().commit_number(), before + 1);
}

#[test]
fn a_connection_that_saw_a_lost_tip_forgets_it_although_the_counters_repeat() {
    let (disk, server) = start();
    let (mut witness, mut other) = (server.client(), server.client());
    // The temporary table makes the session keep its connection.
    witness.run("CREATE TEMP TABLE mine(x); CREATE TABLE t(a); INSERT INTO t VALUES ('kept')");
    disk.fail_when(|step| step.is(Action::Sync, ".log"));
    for sql in [
        "BEGIN",
        "ALTER TABLE t ADD lost",
        "UPDATE t SET a = 'lost'",
        "COMMIT",
    ] {
        witness.send(sql).unwrap();
    }
    assert_eq!(witness.wait_durable().unwrap_err().advice(), Advice::Retry);

    disk.fail_when(|_| false);
    other.run("BEGIN; ALTER TABLE t ADD real; UPDATE t SET a = 'real'; COMMIT");
    let table = witness
        .send_with("SELECT * FROM t", &Values::new())
        .unwrap();
    assert_eq!(table.columns, ["a", "real"]);
    assert_eq!(show(&table.rows), "real|NULL");
}

#[test]
fn an_error_that_reveals_a_commit_waits_for_it() {
    let (disk, server) = start();
    let (mut first, mut second) = (server.client(), server.client());
    first.run("CREATE TABLE t(a UNIQUE)");
    disk.fail_when(|step| step.is(Action::Sync, ".log"));
    first.send("INSERT INTO t VALUES (1)").unwrap();
    failure(&mut second, "INSERT INTO t VALUES (1)");
    assert_eq!(second.wait_durable().unwrap_err().kind(), ErrorKind::Io);
}

#[test]
fn a_transaction_that_has_read_never_writes_over_a_later_commit() {
    for is_durable in [false, true] {
        let (_disk, server) = start();
        let (mut slow, mut quick) = (server.client(), server.client());
        slow.run("CREATE TABLE t(a); INSERT INTO t VALUES (1); BEGIN; SELECT * FROM t");
        quick.send("UPDATE t SET a = a + 10").unwrap();
        if is_durable {
            quick.wait_durable().unwrap();
        }
        let conflict = failure(&mut slow, "UPDATE t SET a = a + 1");
        assert_eq!(conflict, ErrorKind::Conflict);
        slow.session.rollback();
        assert_eq!(slow.run("SELECT a FROM t"), "11");
    }
}

#[test]
fn a_full_disk_fails_writes_but_not_reads_and_needs_no_restart() {
    let (disk, server) = start();
    let mut client = server.client();
    add_blobs(&mut client, 1, 10);
    disk.set_full(true);
    for sql in ["INSERT INTO blobs VALUES (randomblob(200000))", "VACUUM"] {
        assert_eq!(client.try_run(sql).unwrap_err().kind(), ErrorKind::DiskFull);
    }
    assert!(server.shard.checkpoint().unwrap_err().is_disk_full());
    assert_eq!(client.run("SELECT count(*) FROM blobs"), "1");
    disk.set_full(false);
    add_blobs(&mut client, 1, 200_000);
    let stock = file_after_stop(&disk, server);
    assert_eq!(
        show(&stock.query("SELECT length(b) FROM blobs")),
        "10 200000"
    );
}

#[test]
fn a_change_to_the_schema_within_a_group_is_seen() {
    let (_disk, server) = start();
    let (mut dedicated, mut pooled) = (server.client(), server.client());
    dedicated.run("CREATE TEMP TABLE mine(x); CREATE TABLE t(a)");
    let mut insert = || pooled.send_with("INSERT INTO t(a) VALUES (1) RETURNING *", &Values::new());
    (0..3).for_each(|_| drop(insert().unwrap()));
    dedicated.send("ALTER TABLE t ADD b").unwrap();
    assert_eq!(insert().unwrap().columns, ["a", "b"]);
}

#[test]
fn a_failed_write_to_an_rtree_leaves_no_transaction_open() {
    let (_disk, server) = start();
    let (mut first, mut second) = (server.client(), server.client());
    first.run("CREATE TEMP TABLE mine(x); CREATE VIRTUAL TABLE box USING rtree(id, x0, x1)");
    first.run("INSERT INTO box VALUES (1, 0, 1)");
    failure(&mut first, "INSERT INTO box VALUES (2, 0, 1), (1, 0, 1)");
    second.run("INSERT INTO box VALUES (3, 0, 1)");
    assert_eq!(first.run("SELECT id FROM box ORDER BY id"), "1 3");
}

#[test]
fn integrity_check_does_not_trust_what_fts5_has_cached() {
    let (_disk, server) = start();
    let mut client = server.client();
    client.run("CREATE VIRTUAL TABLE doc USING fts5(body); INSERT INTO doc VALUES ('one')");
    client.run("SELECT * FROM doc('one'); INSERT INTO doc VALUES ('two')");
    assert_eq!(client.run("PRAGMA integrity_check"), "ok");
}
