//! What a session takes to another node and back. Here both sessions are on one engine.

mod common;

use common::{Client, Server, wait};
use dolerite_engine::{Error, ErrorKind, Scope, Statement, TransactionState, Values};

const TABLE: &str = "CREATE TABLE t(n); INSERT INTO t VALUES (1), (2)";

/// Describes a statement on `remote`, with the steps that a node takes when it forwards a request.
fn forward_describe(server: &Server, origin: &mut Client, remote: &mut Client) {
    let (origin, remote) = (&mut origin.session, &mut remote.session);
    remote.restore_session_state(&origin.session_state());
    let statement = Statement::new("SELECT n FROM t");
    wait(&server.shard, remote.describe(&statement)).unwrap();
    origin.rollback();
    origin.restore_session_state(&remote.session_state());
}

#[test]
fn an_abort_that_only_the_origin_knows_survives_a_forwarded_describe() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::plain(folder.path());
    let (mut origin, mut remote) = (server.client(), server.client());
    origin.run(TABLE);
    origin.run("BEGIN; DELETE FROM t");
    let reason = Error::new(ErrorKind::Conflict, "aborted by the test");
    origin
        .session
        .abort_with(reason, TransactionState::Explicit);

    forward_describe(&server, &mut origin, &mut remote);
    for client in [&mut origin, &mut remote] {
        assert_eq!(client.session.state(), TransactionState::Explicit);
        for sql in ["DELETE FROM t", "COMMIT"] {
            let error = client.send(sql).unwrap_err();
            assert_eq!(error.message(), "aborted by the test", "{sql}");
        }
        assert_eq!(client.run("SELECT n FROM t"), "1 2");
    }
}

#[test]
fn an_adopted_transaction_does_not_read_the_snapshot_of_an_unfinished_result() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::plain(folder.path());
    let (mut origin, mut remote) = (server.client(), server.client());
    origin.run(TABLE);
    let (query, parameters) = (Statement::new("SELECT n FROM t"), Values::new());
    let started = remote
        .session
        .execute(&query, &parameters, Scope::Autocommit);
    let unfinished = wait(&server.shard, started).unwrap();

    origin.run("INSERT INTO t VALUES (3); BEGIN");
    let transfer = origin.session.transfer().unwrap().unwrap();
    wait(&server.shard, remote.session.adopt(transfer, None)).unwrap();
    assert_eq!(remote.run("SELECT n FROM t"), "1 2 3");
    remote.session.finish(unfinished);
}
