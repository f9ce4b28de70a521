//! `SHOW SESSIONS` and `KILL SESSION`.

use std::collections::HashSet;
use std::thread;

use postgres::Client;

use crate::accounts::{assert_fails, guarded, member};
use crate::common::cluster::{Cluster, eventually};
use crate::common::{Server, rows, try_rows};
use crate::redis::Redis;
use crate::{ENDLESS, bedrock, hrana};

/// Each session's id, and `user|protocol|state|statement`.
fn sessions(client: &mut Client) -> Vec<(i64, String)> {
    let brief = |row: &postgres::Row| {
        let text = |column| row.get::<_, Option<&str>>(column).unwrap_or("NULL");
        let described = ["user", "protocol", "state", "statement"].map(text);
        (row.get("id"), described.join("|"))
    };
    Vec::from_iter(
        client
            .query("SHOW SESSIONS", &[])
            .unwrap()
            .iter()
            .map(brief),
    )
}

#[track_caller]
fn find(client: &mut Client, part: &str) -> i64 {
    eventually(&format!("a session shows {part}"), || {
        let mut all = sessions(client).into_iter();
        all.find_map(|(id, brief)| brief.contains(part).then_some(id))
    })
}

/// Returns once the session has gone.
#[track_caller]
fn kill(client: &mut Client, part: &str) {
    let id = find(client, part);
    rows(client, &format!("KILL SESSION {id}"));
    eventually("the session has gone", || {
        (sessions(client).iter().all(|(one, _)| *one != id)).then_some(())
    });
}

fn own_id(client: &mut Client) -> i64 {
    client.query_one("SHOW session_id", &[]).unwrap().get(0)
}

#[track_caller]
fn assert_is_unknown(client: &mut Client, id: i64) {
    let refusal = format!("there is no session {id} on this node");
    assert_fails(client, &format!("KILL SESSION {id}"), "42704", &refusal);
}

#[test]
fn an_id_from_before_a_restart_ends_no_session() {
    let mut server = Server::start();
    let mut earlier = HashSet::new();
    for _ in 0..4 {
        let mut operator = server.connect();
        let mut stream = hrana::Stream::new(&server);
        stream.run_all(&["SELECT 1"]);
        let mut redis = Redis::new(&server);
        redis.run(["SET a 1"]);
        let mut bedrock = bedrock::Client::new(&server);
        bedrock.sql("SELECT 1;");
        for &id in &earlier {
            assert_is_unknown(&mut operator, id);
        }
        assert_eq!(own_id(&mut operator), find(&mut operator, "|postgres|"));
        let listed = sessions(&mut operator);
        assert_eq!(listed.len(), 4, "{listed:?}");
        for (id, _) in listed {
            assert!(id < 1 << 53, "JavaScript would round {id}");
            assert!(earlier.insert(id), "{id} is used again");
        }
        server.restart();
    }
}

#[test]
fn an_id_from_another_node_ends_no_session() {
    let cluster = Cluster::start();
    let mut clients = Vec::from_iter((0..60).map(|index| cluster.nodes[index % 3].connect()));
    let ids = Vec::from_iter(clients.iter_mut().map(own_id));
    assert_eq!(HashSet::<_>::from_iter(&ids).len(), ids.len(), "{ids:?}");
    for (client, &id) in clients.iter_mut().zip(&ids[1..]) {
        assert_is_unknown(client, id);
    }

    // The leader runs this transaction in a session with another id.
    let follower = cluster.followers()[0];
    rows(&mut clients[follower], "BEGIN; CREATE TABLE t(a)");
    assert_eq!(own_id(&mut clients[follower]), ids[follower]);
    assert!(!ids.contains(&find(&mut clients[cluster.leader()], "|peer|")));
}

#[test]
fn a_long_statement_is_shown_and_ended_even_on_the_only_loop() {
    let server = Server::with(&["--threads", "1"]);
    let mut victim = server.connect();
    let victim = thread::spawn(move || try_rows(&mut victim, ENDLESS));
    let shown = format!("tester|postgres|active|{}", ENDLESS.replace('1', "?"));
    kill(&mut server.connect(), &shown);
    // This driver can drop a FATAL error, so tests/clients/logins checks its words with psql.
    assert!(victim.join().unwrap().is_err());
}

#[test]
fn ending_an_idle_writer_rolls_it_back_and_lets_the_next_one_write() {
    let server = Server::with(&["--idle-writer-timeout", "1h"]);
    let [mut operator, mut holder, mut first, mut second] = [(); 4].map(|()| server.connect());
    rows(&mut operator, "CREATE TABLE t(a)");
    rows(&mut holder, "BEGIN; INSERT INTO t VALUES ('held')");
    let waits = "SET lock_timeout = '1h'";
    rows(&mut first, waits);
    rows(&mut second, waits);
    let first = thread::spawn(move || try_rows(&mut first, "REPLACE INTO t VALUES ('first')"));
    kill(&mut operator, "|active|REPLACE");
    assert!(first.join().unwrap().is_err());
    let second = thread::spawn(move || rows(&mut second, "REPLACE INTO t VALUES ('second')"));
    find(&mut operator, "|active|REPLACE");
    kill(
        &mut operator,
        "|idle in transaction|INSERT INTO t VALUES (?)",
    );
    second.join().unwrap();
    assert!(try_rows(&mut holder, "COMMIT").is_err());
    assert_eq!(rows(&mut operator, "SELECT a FROM t"), ["second"]);
}

#[test]
fn sessions_of_every_protocol_can_be_ended() {
    let server = Server::start();
    let mut operator = server.connect();

    let mut stream = hrana::Stream::new(&server);
    stream.run_all(&["BEGIN", "CREATE TABLE t(a)"]);
    kill(&mut operator, "|http|idle in transaction|CREATE TABLE t(a)");
    assert_eq!(stream.refusal(), "400 STREAM_EXPIRED");

    let mut redis = Redis::new(&server);
    redis.run(["SET a 1"]);
    kill(&mut operator, "|redis|idle|NULL");
    assert_eq!(redis.try_read(), None);

    // It has one session for SQL and jobs, and then another for the cache.
    for victim in ["|bedrock|idle|SELECT ?", "|bedrock|idle|NULL"] {
        let mut client = bedrock::Client::new(&server);
        client.sql("SELECT 1;");
        client.call("ReadCache", &[("name", "a")]);
        kill(&mut operator, victim);
        assert!(client.is_closed());
        eventually("its other session has gone", || {
            (sessions(&mut operator).len() == 1).then_some(())
        });
    }
}

#[test]
fn only_a_superuser_sees_and_ends_the_sessions_of_others() {
    let (server, mut admin) = guarded(&[]);
    let earlier_ann = member(&server, "ann", "READ");
    rows(&mut admin, "DROP USER ann");
    let (mut ann, mut bob) = (
        member(&server, "ann", "READ"),
        member(&server, "bob", "WRITE"),
    );
    let mut other_ann = crate::accounts::log_in(&server, "ann", "pw", "app").unwrap();
    rows(&mut other_ann, "SELECT 'private'");
    find(&mut ann, "|idle|SELECT");
    let seen = sessions(&mut ann).into_iter().map(|(_, brief)| brief);
    assert_eq!(
        Vec::from_iter(seen),
        [
            "ann|postgres|active|SHOW SESSIONS",
            "ann|postgres|idle|SELECT ?"
        ]
    );

    for id in [find(&mut admin, "bob|"), 999] {
        assert_is_unknown(&mut ann, id);
    }
    assert_fails(&mut ann, "KILL 3", "42601", "expected SESSION");
    assert_fails(
        &mut ann,
        "KILL SESSION 1e99",
        "42601",
        "is not a session's id",
    );
    rows(&mut bob, "SELECT 1");
    kill(&mut ann, "|idle|SELECT");
    kill(&mut admin, "bob|");
    assert!(try_rows(&mut other_ann, "SELECT 1").is_err());
    assert!(try_rows(&mut bob, "SELECT 1").is_err());
    drop(earlier_ann);
}

#[test]
fn a_node_without_a_leader_lists_sessions_for_one_that_asks_for_local_reads() {
    let mut cluster = Cluster::start();
    let survivor = cluster.followers()[0];
    let [mut operator, mut victim] = [(); 2].map(|()| cluster.nodes[survivor].connect());
    rows(&mut victim, "SELECT 1");
    for node in (0..3).filter(|&node| node != survivor) {
        cluster.nodes[node].kill();
    }
    rows(&mut operator, "SET read_consistency = local");
    kill(&mut operator, "|idle|SELECT ?");
    eventually("the leader is missed", || {
        (cluster.nodes[survivor].metrics().sum("shard_has_leader") == 0.0).then_some(())
    });
}

#[test]
fn a_forwarded_session_can_be_ended_on_either_node() {
    let cluster = Cluster::with(3, &["--idle-writer-timeout", "1h"]);
    let (leader, follower) = cluster.leader_and_follower();
    rows(&mut cluster.nodes[leader].connect(), "CREATE TABLE t(a)");
    for (node, protocol) in [(leader, "peer"), (follower, "postgres")] {
        let mut operator = cluster.nodes[node].connect();
        let mut victim = cluster.nodes[follower].connect();
        rows(&mut victim, "BEGIN; INSERT INTO t VALUES ('held')");
        kill(
            &mut operator,
            &format!("|{protocol}|idle in transaction|INSERT"),
        );
        assert!(try_rows(&mut victim, "COMMIT").is_err());

        let mut victim = cluster.nodes[follower].connect();
        let endless = format!("INSERT INTO t {ENDLESS}");
        let running = thread::spawn(move || try_rows(&mut victim, &endless));
        find(&mut cluster.nodes[leader].connect(), "|peer|active|INSERT");
        kill(&mut operator, &format!("|{protocol}|active|INSERT"));
        assert!(running.join().unwrap().is_err());
        rows(&mut operator, "INSERT INTO t VALUES ('free')");
    }
    let mut client = cluster.nodes[leader].connect();
    assert_eq!(rows(&mut client, "SELECT a FROM t"), ["free", "free"]);
}
