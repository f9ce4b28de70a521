//! Each kind of request.

use serde_json::{Value, json};

use crate::client::{Stream, assert_mentions, brief, execute, raw, sequence, step, step_if};
use crate::common::Server;
use crate::common::faulty_sync::{FaultySync, SyncFault};

#[test]
fn every_request_of_a_pipeline_runs_and_errors_have_codes() {
    let server = Server::start();
    let mut stream = Stream::new(&server);
    stream.set_up("CREATE TABLE kv(key TEXT UNIQUE, asc INT); INSERT INTO kv VALUES ('a', 1)");
    for (sql, expected) in [
        ("SELEC 1", "SQL_PARSE_ERROR"),
        (" -- nothing", "SQL_NO_STATEMENT"),
        ("DELETE FROM kv; SELECT 1", "SQL_MANY_STATEMENTS"),
        ("SELECT * FROM missing", "SQLITE_ERROR"),
        ("INSERT INTO kv VALUES ('a', 0)", "SQLITE_CONSTRAINT"),
        ("ATTACH 'side.db' AS side", "SQLITE_AUTH"),
        (
            "UPDATE kv SET asc = asc + 1 RETURNING key, asc; -- end",
            "a|2",
        ),
        ("PRAGMA main.index_info('sqlite_autoindex_kv_1')", "0|0|key"),
    ] {
        assert_eq!(
            stream.run_all(&[sql, "SELECT count(*) FROM kv"]),
            [expected, "1"],
            "{sql}"
        );
    }
}

#[test]
fn a_write_reports_its_rows_and_row_id() {
    let server = Server::start();
    let mut stream = Stream::new(&server);
    stream.set_up("CREATE TABLE t(id INTEGER PRIMARY KEY)");
    let sql = "INSERT INTO t VALUES (1), (9007199254740993) RETURNING id";
    let reply = stream.one(json!({"type": "execute", "stmt": {"sql": sql, "want_rows": false}}));
    let result = &reply["response"]["result"];
    assert_eq!(result["affected_row_count"], 2);
    assert_eq!(result["last_insert_rowid"], "9007199254740993");
    assert_eq!(result["rows"], json!([]));
}

#[test]
fn a_batch_follows_its_conditions() {
    let server = Server::start();
    let when = |condition: Value| json!({"condition": condition, "stmt": {"sql": "SELECT 'ran'"}});
    let (yes, no) = (
        json!({"type": "ok", "step": 0}),
        json!({"type": "ok", "step": 1}),
    );
    let outcomes = Stream::new(&server).batch(json!([
        step("CREATE TABLE t(x)"),
        step_if("ok", 0, "SELECT * FROM missing"),
        step_if("ok", 1, "SELECT 2"),
        step_if("error", 1, "SELECT 3"),
        step_if("error", 2, "SELECT 4"),
        when(json!({"type": "and", "conds": [yes, no]})),
        when(json!({"type": "or", "conds": [yes, no]})),
        step("BEGIN"),
        when(json!({"type": "not", "cond": {"type": "is_autocommit"}})),
    ]));
    let expected = [
        "",
        "SQLITE_ERROR",
        "skipped",
        "3",
        "skipped",
        "skipped",
        "ran",
        "",
        "ran",
    ];
    assert_eq!(outcomes, expected);
}

#[test]
fn a_batch_that_looks_ahead_runs_nothing() {
    let server = Server::start();
    let mut stream = Stream::new(&server);
    let steps = json!([step("CREATE TABLE t(x)"), step_if("ok", 1, "SELECT 1")]);
    let reply = stream.one(json!({"type": "batch", "batch": {"steps": steps}}));
    assert_mentions(&reply["error"], "step 1");
    assert_eq!(stream.run("SELECT count(*) FROM sqlite_schema"), "0");
}

#[test]
fn a_script_runs_up_to_its_first_error_and_says_what_stands() {
    let server = Server::start();
    let mut stream = Stream::new(&server);
    stream.set_up(
        "CREATE TABLE g(x UNIQUE); CREATE TRIGGER r AFTER DELETE ON g BEGIN SELECT 1; END;
         INSERT INTO g VALUES (1); INSERT INTO g VALUES (2); -- end",
    );
    let script = "INSERT INTO g VALUES (3); INSERT INTO g VALUES (1); INSERT INTO g VALUES (4)";
    let error = &stream.one(sequence(script))["error"];
    assert_mentions(error, "statement 2 of the script");
    assert_eq!(error["advice"], "unknown");
    assert_eq!(stream.run("SELECT x FROM g"), "1, 2, 3");
}

#[test]
fn describe_runs_nothing() {
    let server = Server::start();
    let mut stream = Stream::new(&server);
    stream.set_up("CREATE TABLE t(a INT, b)");
    let reply =
        stream.one(json!({"type": "describe", "sql": "INSERT INTO t VALUES (?, :b) RETURNING a"}));
    let result = &reply["response"]["result"];
    assert_eq!(result["params"], json!([{"name": null}, {"name": ":b"}]));
    assert_eq!(result["cols"][0]["name"], "a");
    assert_eq!(
        (&result["is_readonly"], &result["is_explain"]),
        (&json!(false), &json!(false))
    );
    assert_eq!(stream.run("SELECT count(*) FROM t"), "0");
}

#[test]
fn stored_sql_belongs_to_its_stream_and_has_a_limit() {
    let server = Server::with(&["--max-prepared", "1"]);
    let mut stream = Stream::new(&server);
    let store = |id: i32| json!({"type": "store_sql", "sql_id": id, "sql": "SELECT 7"});
    let use_it = json!({"type": "execute", "stmt": {"sql_id": 1}});
    assert_eq!(stream.one(store(1))["type"], "ok");
    assert_eq!(brief(&stream.one(use_it.clone())), "7");
    assert_eq!(
        brief(&Stream::new(&server).one(use_it.clone())),
        "PROTOCOL_ERROR"
    );
    assert_mentions(&stream.one(store(1))["error"], "already stored");
    assert_mentions(&stream.one(store(2))["error"], "--max-prepared");
    stream.one(json!({"type": "close_sql", "sql_id": 1}));
    assert_eq!(brief(&stream.one(use_it)), "PROTOCOL_ERROR");
    assert_eq!(stream.one(store(2))["type"], "ok");
}

#[test]
fn a_cursor_gives_a_line_for_each_entry() {
    let server = Server::start();
    let mut stream = Stream::new(&server);
    stream.set_up("CREATE TABLE t(x)");
    let steps = json!([
        step("INSERT INTO t VALUES ('a') RETURNING x"),
        step_if("error", 0, "SELECT 1"),
        step("SELEC"),
    ]);
    let lines: Vec<Value> = stream.cursor(steps).collect();
    let expected = [
        json!({"type": "step_begin", "step": 0, "cols": [{"name": "x", "decltype": null}]}),
        json!({"type": "row", "row": [{"type": "text", "value": "a"}]}),
        json!({"type": "step_end", "affected_row_count": 1, "last_insert_rowid": "1", "last_inserted_rowid": "1"}),
    ];
    assert_eq!(lines[..3], expected);
    assert_eq!(
        (lines.len(), &lines[3]["type"], &lines[3]["step"]),
        (4, &json!("step_error"), &json!(2))
    );
    assert_eq!(stream.run("SELECT last_insert_rowid()"), "1");
}

#[test]
fn the_path_chooses_the_database() {
    let server = Server::start();
    let (mut app, mut other) = (Stream::new(&server), Stream::new(&server));
    other.prefix = "/db/other".to_owned();
    let (status, error) = other.try_send(json!([execute("SELECT 1")])).unwrap_err();
    assert_eq!(status, 404);
    assert_mentions(&error, "CREATE DATABASE");
    app.set_up("CREATE DATABASE other");
    other.set_up("CREATE TABLE t(x)");
    assert_eq!(app.run("SELECT count(*) FROM sqlite_schema"), "0");
    other.prefix = "/db/..%2Fapp".to_owned();
    other.baton = Value::Null;
    assert_eq!(other.refusal(), "404 DATABASE_NOT_FOUND");
}

#[test]
fn probes_and_status_are_answered() {
    let server = Server::start();
    let get = |path: &str| raw(&server, &format!("GET {path} HTTP/1.0\r\n\r\n"));
    for (path, status) in [
        ("/health", "200"),
        ("/v2", "200"),
        ("/db/app/v3", "200"),
        ("/v3-protobuf", "404"),
        ("/v2/pipeline", "405"),
    ] {
        assert_eq!(&get(path)[9..12], status, "{path}");
    }
    let status = || {
        serde_json::from_str::<Value>(get("/v1/status").split("\r\n\r\n").nth(1).unwrap()).unwrap()
    };
    let before = status();
    Stream::new(&server).set_up("CREATE DATABASE other");
    let after = status();
    assert_eq!(
        (&before["database_count"], &after["database_count"]),
        (&json!(1), &json!(2))
    );
    let shard = &after["shards"][0];
    assert_eq!(
        (&shard["leader"], &shard["voters"]),
        (&after["node"], &json!([after["node"]]))
    );
    assert!(shard["commit"].as_u64().unwrap() > before["shards"][0]["commit"].as_u64().unwrap());
}

#[test]
fn steps_that_depend_on_one_durable_step_share_a_sync() {
    const INSERT: &str = "INSERT INTO t VALUES (1)";
    let (server, syncs) = FaultySync::serve(&[]);
    let mut stream = Stream::new(&server);
    stream.set_up("CREATE TABLE t(x)");
    let sync_count = || server.metrics().sum("log_sync_duration_seconds_count");
    let before = sync_count();
    syncs.inject(SyncFault::Slow);
    let mut steps = vec![step(INSERT)];
    steps.resize(9, step_if("ok", 0, INSERT));
    assert_eq!(stream.batch(steps.into()), [""; 9]);
    let used = sync_count() - before;
    assert!(used <= 4.0, "the batch took {used} syncs");
}
