//! A commit that does not reach the disk becomes the error of its own step.

use rustix::process::{Resource, Rlimit, getrlimit, prlimit};
use serde_json::{Value, json};

use crate::client::{Stream, brief, execute, sequence, step, step_if};
use crate::common::Server;

/// The log cannot even be written to take the commit back.
const LOST: &str = "OUTCOME_UNKNOWN";
const INSERT: &str = "INSERT INTO t VALUES (NULL) RETURNING id";

fn with_full_disk() -> (Server, Stream) {
    let server = Server::start();
    let mut stream = Stream::new(&server);
    stream.set_up("CREATE TABLE t(id INTEGER PRIMARY KEY); INSERT INTO t VALUES (1)");
    let limit = Rlimit {
        current: Some(0),
        ..getrlimit(Resource::Fsize)
    };
    prlimit(Some(server.pid()), Resource::Fsize, limit).unwrap();
    (server, stream)
}

#[test]
fn in_a_pipeline_neither_rows_nor_constraints_reveal_it() {
    let (_server, mut stream) = with_full_disk();
    let clash = "INSERT INTO t VALUES (2)";
    let results = stream.run_all(&["SELECT 'a'", INSERT, clash, "SELECT id FROM t"]);
    assert_eq!([&results[0], &results[1], &results[3]], ["a", LOST, "1"]);
    assert!([LOST, "SQLITE_FULL"].contains(&&*results[2]), "{results:?}");
}

#[test]
fn conditions_see_it_as_an_error() {
    let (_server, mut stream) = with_full_disk();
    let outcomes = stream.batch(json!([
        step("BEGIN"),
        step_if("ok", 0, INSERT),
        step_if("ok", 1, "COMMIT"),
        step_if("ok", 2, "SELECT 'committed'"),
        step_if("error", 2, "SELECT 'failed'"),
    ]));
    assert_eq!(outcomes, ["", "2", LOST, "skipped", "failed"]);
}

#[test]
fn a_cursor_sends_none_of_its_rows() {
    let (_server, mut stream) = with_full_disk();
    let many = "WITH n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n LIMIT 5000)
                INSERT INTO t SELECT i FROM n RETURNING id";
    let lines: Vec<Value> = stream.cursor(json!([step(many), step(INSERT)])).collect();
    let kinds: Vec<&Value> = lines.iter().map(|line| &line["type"]).collect();
    assert_eq!(kinds, ["step_error"; 2]);
}

#[test]
fn a_script_stops_at_it() {
    let (_server, mut stream) = with_full_disk();
    let script = sequence("INSERT INTO t VALUES (2); PRAGMA foreign_keys = OFF");
    let results = stream.send(json!([script, execute("PRAGMA foreign_keys")]));
    assert_eq!([brief(&results[0]), brief(&results[1])], [LOST, "1"]);
    assert_eq!(results[0]["error"]["advice"], "unknown");
}
