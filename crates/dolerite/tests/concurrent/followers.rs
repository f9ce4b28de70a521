//! Conflicts of transactions that begin on a follower.

use serde_json::json;

use crate::common::cluster::Cluster;
use crate::common::rows;
use crate::hrana::Stream;

#[test]
fn an_aborted_transaction_stays_aborted_through_a_forwarded_describe() {
    const CONFLICT: &str = "SQLITE_BUSY_SNAPSHOT";
    let cluster = Cluster::start();
    let rival = &mut cluster.nodes[cluster.leader()].connect();
    rows(rival, "CREATE TABLE t(n); INSERT INTO t VALUES (1)");
    let mut stream = Stream::new(&cluster.nodes[cluster.followers()[0]]);
    assert_eq!(stream.run_all(&["BEGIN", "SELECT n FROM t"]), ["", "1"]);
    rows(rival, "UPDATE t SET n = 2");
    assert_eq!(stream.run("DELETE FROM t"), CONFLICT);

    // The transaction is now the leader's and has no snapshot, so only the leader can describe for it.
    let reply = stream.one(json!({"type": "describe", "sql": "SELECT n FROM t"}));
    assert_eq!(reply["response"]["result"]["cols"][0]["name"], "n");
    assert_eq!(stream.run_all(&["DELETE FROM t", "COMMIT"]), [CONFLICT; 2]);
    assert_eq!(stream.run("SELECT n FROM t"), "2");
}
