//! Valid SQLite gives the result that it gives in process, and nothing reaches the host.

use crate::common::{Server, rows, try_rows};
use crate::support::*;

/// Runs each line on the server and in process, and compares rows and error messages. A line that starts
/// with `!` must fail. Between lines, another session uses the same SQLite connections in its own way.
#[track_caller]
fn same_as_in_process(script: &str) {
    let server = Server::with(&["--threads=1"]);
    let (mut client, mut neighbour) = (server.connect(), server.connect());
    let sqlite = rusqlite::Connection::open(server.scratch().join("reference.db")).unwrap();
    sqlite.execute_batch("PRAGMA synchronous = OFF").unwrap();
    run(
        &mut neighbour,
        "PRAGMA foreign_keys = OFF; PRAGMA recursive_triggers = ON; PRAGMA query_only = ON;
         PRAGMA case_sensitive_like = ON; PRAGMA reverse_unordered_selects = ON",
    );
    for line in script
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty())
    {
        let sql = line.trim_start_matches('!');
        match (try_rows(&mut client, sql), sqlite_rows(&sqlite, sql)) {
            (Ok(found), Ok(expected)) if sql == line => assert_eq!(found, expected, "{sql}"),
            (Err(found), Err(expected)) if sql != line => {
                let found = found.as_db_error().unwrap().message();
                assert!(
                    expected.to_string().starts_with(found),
                    "{found} / {expected}"
                );
            }
            outcomes => panic!("{line}: {outcomes:?}"),
        }
        run(&mut neighbour, "SELECT count(*) FROM sqlite_schema");
    }
    assert_eq!(one(&mut neighbour, "PRAGMA integrity_check"), "ok");
}

#[test]
fn triggers_views_and_foreign_keys() {
    same_as_in_process(
        "CREATE TABLE item(id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, twice AS (id * 2))
         CREATE TABLE audit(what TEXT, item INTEGER REFERENCES item ON DELETE CASCADE)
         CREATE TRIGGER a AFTER INSERT ON item BEGIN INSERT INTO audit VALUES ('a;b', new.id); INSERT INTO audit VALUES (changes(), new.id); END
         CREATE TRIGGER b BEFORE UPDATE ON item BEGIN SELECT CASE WHEN new.name = '' THEN raise(ABORT, 'no name') END; END
         CREATE VIEW names AS SELECT name FROM item
         CREATE TRIGGER c INSTEAD OF INSERT ON names BEGIN INSERT INTO item(name) VALUES (upper(new.name)); END
         INSERT INTO item(name) VALUES ('one'), ('two') RETURNING id, twice
         SELECT last_insert_rowid(), changes(), total_changes()
         INSERT INTO names VALUES ('three')
         SELECT last_insert_rowid(), changes(), total_changes()
         !UPDATE item SET name = ''
         !INSERT INTO audit VALUES ('orphan', 99)
         SELECT last_insert_rowid(), changes(), total_changes()
         DELETE FROM item WHERE name LIKE 'TWO'
         SELECT last_insert_rowid(), changes(), total_changes()
         UPDATE item SET name = 'none' WHERE id = 99
         SELECT changes()
         INSERT INTO item(id, name) VALUES (1, 'uno') ON CONFLICT DO UPDATE SET name = excluded.name
         !ALTER TABLE item RENAME COLUMN name TO title
         ALTER TABLE audit RENAME COLUMN what TO event
         SELECT * FROM item
         SELECT * FROM audit
         SELECT * FROM sqlite_sequence
         SELECT sql FROM sqlite_schema",
    );
}

#[test]
fn full_text_search_and_r_trees() {
    same_as_in_process(
        "CREATE VIRTUAL TABLE doc USING fts5(body, tokenize = 'porter')
         INSERT INTO doc VALUES ('running late'), ('a quiet walk')
         SELECT last_insert_rowid(), changes()
         SELECT highlight(doc, 0, '[', ']') FROM doc WHERE doc MATCH 'run'
         INSERT INTO doc VALUES ('she runs and runs')
         SELECT rowid FROM doc WHERE doc MATCH 'run' ORDER BY rank
         BEGIN
         DELETE FROM doc WHERE rowid = 1
         SELECT rowid FROM doc('run')
         ROLLBACK
         INSERT INTO doc(doc) VALUES ('optimize')
         SELECT rowid FROM doc('run')
         !SELECT * FROM doc('\"open')
         CREATE VIRTUAL TABLE old USING fts4(body)
         INSERT INTO old VALUES ('one two')
         INSERT INTO old VALUES ('two three')
         SELECT optimize(old) FROM old LIMIT 1
         SELECT docid FROM old WHERE old MATCH 'two'
         CREATE VIRTUAL TABLE box USING rtree(id, x0, x1, y0, y1)
         INSERT INTO box SELECT value, value, value + 2, 0, 1 FROM json_each('[1, 5, 9]')
         SELECT id FROM box WHERE x1 >= 6 AND x0 <= 9 ORDER BY id
         UPDATE box SET x1 = 20 WHERE id = 1
         VACUUM
         SELECT id FROM box WHERE x1 >= 12
         SELECT rtreecheck('box')
         SELECT rowid FROM doc('walk')",
    );
}

#[test]
fn json_windows_and_dates() {
    same_as_in_process(
        r#"CREATE TABLE j(doc BLOB, n INTEGER AS (doc ->> '$.n'))
         CREATE INDEX by_n ON j(n)
         INSERT INTO j VALUES (jsonb('{"n": 2, "tags": ["a", "b"]}')), (jsonb('{n: 1}'))
         UPDATE j SET doc = jsonb_set(doc, '$.big', 9007199254740993) WHERE n = 1
         SELECT json(doc), doc ->> 'big' FROM j ORDER BY n
         SELECT fullkey, atom FROM j, json_tree(j.doc) WHERE atom IS NOT NULL
         SELECT n, sum(n) OVER (ORDER BY n), json_group_array(n) OVER () FROM j
         SELECT json_array(2e400, -2e400), strftime('%Y %j', '2024-02-29', '+1 year')
         !SELECT json('{')"#,
    );
}

#[test]
fn temporary_objects_and_databases_in_memory() {
    same_as_in_process(
        "CREATE TABLE t(x INTEGER)
         CREATE TEMP TABLE seen(x INTEGER)
         CREATE TEMP TRIGGER note AFTER INSERT ON main.t BEGIN INSERT INTO seen VALUES (new.x); END
         INSERT INTO t VALUES (1), (2)
         BEGIN
         INSERT INTO seen VALUES (3)
         INSERT INTO t VALUES (4)
         ROLLBACK
         SELECT * FROM seen
         CREATE TABLE temp.t(y TEXT)
         INSERT INTO t VALUES ('shadow')
         SELECT * FROM t, main.t
         ATTACH ':memory:' AS side
         CREATE TABLE side.s AS SELECT * FROM main.t
         BEGIN
         UPDATE side.s SET x = x * 10
         INSERT INTO main.t SELECT * FROM side.s
         COMMIT
         VACUUM
         DETACH side
         SELECT * FROM seen
         DROP TABLE t
         SELECT * FROM t
         SELECT last_insert_rowid(), changes(), total_changes()",
    );
}

#[test]
fn savepoints() {
    same_as_in_process(
        "CREATE TABLE t(x INTEGER)
         SAVEPOINT outermost
         INSERT INTO t VALUES (1)
         SAVEPOINT middle
         CREATE TABLE u(y INTEGER)
         INSERT INTO t VALUES (2)
         ROLLBACK TO middle
         CREATE TABLE u(z TEXT, w TEXT)
         INSERT INTO u VALUES ('z', 'w')
         RELEASE outermost
         SELECT * FROM t, u
         BEGIN
         SAVEPOINT a
         DELETE FROM t
         SAVEPOINT a
         DROP TABLE u
         ROLLBACK TO a
         RELEASE a
         SELECT count(*) FROM t
         ROLLBACK TO a
         COMMIT
         SELECT * FROM t, u
         !RELEASE a",
    );
}

#[test]
fn pragmas_that_migration_tools_need() {
    same_as_in_process(
        "CREATE TABLE u(e TEXT UNIQUE)
         CREATE TABLE child(e TEXT REFERENCES u(e))
         PRAGMA main.index_info('sqlite_autoindex_u_1')
         PRAGMA table_xinfo(u)
         SELECT name FROM pragma_table_list WHERE schema = 'main' ORDER BY name
         PRAGMA foreign_key_list(child)
         PRAGMA legacy_alter_table = ON
         PRAGMA legacy_alter_table
         PRAGMA foreign_keys
         BEGIN
         PRAGMA defer_foreign_keys = ON
         INSERT INTO child VALUES ('late')
         INSERT INTO u VALUES ('late')
         PRAGMA user_version = 3
         COMMIT
         PRAGMA defer_foreign_keys
         !INSERT INTO child VALUES ('orphan')
         PRAGMA foreign_keys = OFF
         INSERT INTO child VALUES ('orphan')
         PRAGMA foreign_key_check
         PRAGMA application_id = 42
         SELECT * FROM pragma_user_version, pragma_application_id, pragma_foreign_keys
         SELECT count(*) FROM pragma_journal_mode, pragma_synchronous
         ANALYZE
         PRAGMA optimize
         SELECT * FROM sqlite_stat1 ORDER BY tbl
         PRAGMA page_size = 8192
         PRAGMA auto_vacuum = INCREMENTAL
         VACUUM
         SELECT * FROM pragma_page_size, pragma_auto_vacuum, pragma_page_count
         PRAGMA max_page_count = 10
         !INSERT INTO u VALUES (zeroblob(100000))
         SELECT * FROM u",
    );
}

#[test]
fn every_spelling_of_a_switch_means_what_it_does_in_process() {
    let values = "yes 0 'ON' off 2 256 TRUE -1 +1 full 0x10 0x100 1.5 99999999999 '7up' ''";
    let script = |value| format!("PRAGMA foreign_keys = {value}\nPRAGMA foreign_keys\n");
    same_as_in_process(&String::from_iter(values.split(' ').map(script)));
}

#[test]
fn data_version_as_a_table_moves_only_with_other_sessions_commits() {
    let server = Server::with(&["--threads=1"]);
    let (mut client, mut other) = (server.connect(), server.connect());
    let version = "SELECT * FROM pragma_data_version";
    run(&mut client, "CREATE TABLE t(x)");
    let before = one(&mut client, version);
    run(&mut client, "INSERT INTO t VALUES (1)");
    assert_eq!(one(&mut client, version), before);
    run(&mut other, "INSERT INTO t VALUES (2)");
    assert_ne!(one(&mut client, version), before);
}

#[test]
fn what_would_reach_the_host_is_refused_by_name() {
    let server = Server::start();
    let mut client = server.connect();
    run(&mut client, "CREATE TABLE t(x)");
    let target = server.scratch().join("side.db");
    let (path, folder) = (target.display(), server.scratch().display());
    for (sql, name) in [
        (format!("ATTACH '{path}' AS side"), "ATTACH"),
        (format!("ATTACH '' || '{path}' AS side"), "ATTACH"),
        (format!("ATTACH 'file:{path}?vfs=unix' AS side"), "ATTACH"),
        (format!("VACUUM INTO '{path}'"), "VACUUM INTO"),
        (
            format!("VACUUM main INTO 'file:{path}?vfs=unix'"),
            "VACUUM INTO",
        ),
        (format!("ATTACH '{path}' AS side"), "ATTACH"),
        (format!("SELECT load_extension('{path}')"), "load_extension"),
        (
            format!("SELECT LOAD_EXTENSION('{path}', 'f')"),
            "load_extension",
        ),
        (
            "SELECT fts3_tokenizer('simple')".to_owned(),
            "fts3_tokenizer",
        ),
        (
            format!("PRAGMA temp_store_directory = '{folder}'"),
            "temp_store_directory",
        ),
    ] {
        assert_eq!(fails(&mut client, &sql, "42501", name), "");
        assert!(!target.exists(), "{sql}");
    }
    run(&mut client, "VACUUM");
    let error = client
        .prepare(&format!("ATTACH '{path}' AS side"))
        .unwrap_err();
    assert!(
        error.as_db_error().unwrap().message().starts_with("ATTACH"),
        "{error:?}"
    );
}

#[test]
fn storage_pragmas_are_accepted_and_change_nothing() {
    let mut server = Server::start();
    let mut client = server.connect();
    let settings = "PRAGMA journal_mode; PRAGMA synchronous; PRAGMA mmap_size; PRAGMA locking_mode";
    let before = rows(&mut client, settings);
    assert_eq!(one(&mut client, "PRAGMA journal_mode = WAL"), "wal");
    run(
        &mut client,
        "PRAGMA main.journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA mmap_size = 0;
         PRAGMA locking_mode = EXCLUSIVE; PRAGMA cache_size = 1; PRAGMA busy_timeout = 5000;
         PRAGMA temp_store = MEMORY; PRAGMA hard_heap_limit = 1; PRAGMA wal_checkpoint(TRUNCATE);
         CREATE TABLE t(x)",
    );
    assert_eq!(rows(&mut client, settings), before);
    run(
        &mut client,
        "BEGIN; INSERT INTO t VALUES ('undone'); ROLLBACK",
    );
    run(&mut server.connect(), "INSERT INTO t VALUES ('other')");
    run(&mut client, "INSERT INTO t VALUES ('own')");
    server.restart();
    assert_eq!(
        rows(&mut server.connect(), "SELECT x FROM t"),
        ["other", "own"]
    );
}

#[test]
fn what_a_transaction_would_break_is_never_wrapped_in_an_implicit_one() {
    let server = Server::start();
    let mut client = server.connect();
    let script = "PRAGMA page_size = 1024; PRAGMA auto_vacuum = FULL;
         CREATE TABLE parent(id INTEGER PRIMARY KEY); CREATE TABLE child(id REFERENCES parent);
         PRAGMA page_size; PRAGMA auto_vacuum;
         PRAGMA foreign_keys = OFF; INSERT INTO child VALUES (1); PRAGMA foreign_keys = ON;
         COMMIT; PRAGMA page_size = 2048; VACUUM; PRAGMA page_size;
         ATTACH ':memory:' AS side; CREATE TABLE side.s(x); DETACH side;
         PRAGMA foreign_keys; SELECT count(*) FROM child";
    assert_eq!(rows(&mut client, script), ["1024", "1", "2048", "1", "1"]);

    client.execute("VACUUM", &[]).unwrap();
    client.execute("PRAGMA foreign_keys = OFF", &[]).unwrap();
    client.execute("INSERT INTO child VALUES (2)", &[]).unwrap();
    fails(
        &mut client,
        "BEGIN; VACUUM",
        "25001",
        "within a transaction",
    );
}
