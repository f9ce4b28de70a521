//! A commit is answered before it is durable, and the answer held back. If the commit is lost, the
//! client sees an error in its place, and nothing of what the answer would have revealed.

use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use crate::common::Server;
use crate::raw::Raw;

/// The log cannot even be written to take the commit back, so its outcome is unknown.
const LOST: &str = "ERROR 08007";

/// A server that can write to no file, and a client with one row and a statement that adds another.
fn with_full_disk() -> (Server, Raw) {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.set_up("CREATE TABLE t(id INTEGER PRIMARY KEY); INSERT INTO t VALUES (1)");
    client
        .parse("add", "INSERT INTO t VALUES (NULL) RETURNING id")
        .sync();
    limit_file_size(&server, Some(0));
    (server, client)
}

fn limit_file_size(server: &Server, current: Option<u64>) {
    let limit = Rlimit {
        current,
        ..getrlimit(Resource::Fsize)
    };
    prlimit(Some(server.pid()), Resource::Fsize, limit).unwrap();
}

#[test]
fn each_request_of_a_pipeline_gets_its_own_answer() {
    let (server, mut client) = with_full_disk();
    client.bind("", "add", &[]).execute("", 0).message(b'S', "");
    client.start_query("SELECT id FROM t");
    assert_eq!(client.replies(), format!("Bound | {LOST} | I"));
    assert_eq!(client.replies(), "[id:int8] | (1) | SELECT 1 | I");

    limit_file_size(&server, getrlimit(Resource::Fsize).current);
    let replies = client.bind("", "add", &[]).execute("", 0).sync();
    assert_eq!(replies, "Bound | (2) | INSERT 0 1 | I");
}

#[test]
fn a_batch_loses_all_its_replies_and_the_statements_that_they_announced() {
    let (_server, mut client) = with_full_disk();
    client
        .bind("", "add", &[])
        .execute("", 0)
        .parse("later", "SELECT id FROM t");
    assert_eq!(
        client.bind("", "later", &[]).execute("", 0).sync(),
        format!("Bound | {LOST} | I")
    );
    assert_eq!(client.parse("later", "SELECT 1").sync(), "Parsed | I");
}

#[test]
fn a_block_loses_only_its_commit() {
    let (_server, mut client) = with_full_disk();
    let replies = client.query("BEGIN; INSERT INTO t VALUES (2); COMMIT");
    assert_eq!(replies, format!("BEGIN | INSERT 0 1 | {LOST} | I"));
    assert_eq!(client.rows("SELECT id FROM t"), "(1)");
}

#[test]
fn a_flush_reports_the_loss_and_the_rest_is_skipped() {
    let (_server, mut client) = with_full_disk();
    client.set_up("BEGIN; INSERT INTO t VALUES (2)");
    client.parse("", "COMMIT").bind("", "", &[]).execute("", 0);
    assert_eq!(client.flush(3), format!("Parsed | Bound | {LOST}"));
    assert_eq!(client.run("SELECT 1", &[]).sync(), "I");
}

#[test]
fn a_request_that_went_on_past_a_lost_commit_ends_the_connection() {
    let (_server, mut client) = with_full_disk();
    let replies =
        client.query("BEGIN; INSERT INTO t VALUES (2); COMMIT; SET application_name = 'on'");
    assert_eq!(replies, "BEGIN | INSERT 0 1 | FATAL 08007 | closed");
}
