//! `BEGIN CONCURRENT`, and the replay that it shares with plain `BEGIN`.

mod anomalies;
#[path = "../common/mod.rs"]
mod common;
mod crowds;
mod followers;
#[path = "../hrana/client.rs"]
#[allow(dead_code, reason = "the Hrana tests use the rest")]
mod hrana;
mod interleavings;
mod page_check;
mod replay;
mod row_locks;

use common::{Server, failure, rows};
use postgres::Client;

const CONFLICT: &str = "40001";

/// A server with `schema` loaded, and two clients.
fn two_clients(schema: &str) -> (Server, Client, Client) {
    let server = Server::start();
    let (mut a, b) = (server.connect(), server.connect());
    rows(&mut a, schema);
    (server, a, b)
}

/// Commits by the page check, commits by replay, and conflicts.
fn counters(client: &mut Client) -> [u64; 3] {
    let row = rows(client, "SHOW transaction_counters").remove(0);
    let counts: Vec<u64> = row.split('|').map(|n| n.parse().unwrap()).collect();
    counts.try_into().unwrap()
}

#[track_caller]
fn assert_conflict(client: &mut Client, sql: &str) {
    let (code, message) = failure(client, sql);
    assert_eq!(code, CONFLICT, "{message}");
    rows(client, "ROLLBACK");
}

#[track_caller]
fn assert_intact(client: &mut Client) {
    assert_eq!(rows(client, "PRAGMA integrity_check"), ["ok"]);
}
