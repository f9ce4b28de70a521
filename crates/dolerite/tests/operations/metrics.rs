//! `GET /metrics`.

use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use crate::accounts::{Login, get, guarded, member, with_full_disk};
use crate::common::cluster::{Cluster, eventually, name};
use crate::common::{Server, failure, rows};
use crate::redis::Redis;
use crate::{ENDLESS, bedrock, hrana};

#[test]
fn work_is_counted_once_by_its_kind_whatever_the_loop_and_the_protocol() {
    let server = Server::with(&["--threads", "3"]);
    let mut clients = [(); 3].map(|()| server.connect());
    rows(&mut clients[0], "CREATE TABLE t(a INTEGER UNIQUE)");
    let before = server.metrics();
    for (a, client) in (0_i64..).zip(&mut clients) {
        client.execute("INSERT INTO t VALUES ($1)", &[&a]).unwrap();
        rows(client, "SELECT * FROM t; SELECT 2");
    }
    hrana::Stream::new(&server).run_all(&["BEGIN", "UPDATE t SET a = a + 10", "COMMIT"]);
    failure(&mut clients[1], "INSERT INTO t VALUES (10)");
    failure(&mut clients[1], "SELECT * FROM missing");
    let fails_late = "SELECT abs(-9223372036854775797 - a) FROM t WHERE a < 12 ORDER BY a";
    failure(&mut clients[2], fails_late);

    let after = server.metrics();
    let rise = |series| after.sum(series) - before.sum(series);
    assert_eq!(rise(r#"statements_total{kind="insert"}"#), 4.0);
    assert_eq!(rise(r#"statements_total{kind="update"}"#), 1.0);
    assert_eq!(rise(r#"statements_total{kind="transaction"}"#), 2.0);
    assert_eq!(
        rise(r#"statement_duration_seconds_count{kind="select"}"#),
        7.0
    );
    assert_eq!(rise("commits_total"), 4.0);
    assert_eq!(rise("log_sync_duration_seconds_count"), 4.0);
    assert!(rise("log_written_bytes_total") > 0.0 && after.sum("page_memory_bytes") > 0.0);
    for kind in ["unique_violation", "undefined_table", "overflow"] {
        assert_eq!(after.sum(&format!("errors_total{{kind=\"{kind}\"}}")), 1.0);
    }
    assert_eq!(rise("errors_total"), 3.0);
    assert!(after.0["process_resident_memory_bytes"] > 1e6 && after.0["process_open_fds"] > 8.0);

    Redis::new(&server).run(["SET a 1", "GET a", "GET a", "GET a", "DEL a"]);
    bedrock::Client::new(&server).create("mail", &[]);
    let last = server.metrics();
    assert_eq!(last.sum("cache_commands_total"), 5.0);
    assert_eq!(last.sum(r#"statements_total{kind="jobs"}"#), 1.0);
}

#[test]
fn a_statements_time_is_the_servers_and_not_the_clients() {
    let server = Server::start();
    let mut client = server.connect();
    rows(&mut client, "SET statement_timeout = '300ms'");
    failure(&mut client, ENDLESS);
    let seconds = || (server.metrics()).sum(r#"statement_duration_seconds_sum{kind="select"}"#);
    let spent = seconds();
    assert!(spent >= 0.3, "{spent}");
    let within = r#"statement_duration_seconds_bucket{kind="select",le="0.25"}"#;
    assert_eq!(server.metrics().sum(within), 0.0);

    rows(&mut client, "RESET statement_timeout");
    let mut transaction = client.transaction().unwrap();
    let portal = transaction.bind("VALUES (1), (2), (3), (4)", &[]).unwrap();
    transaction.query_portal(&portal, 1).unwrap();
    sleep(Duration::from_secs(2));
    assert_eq!(transaction.query_portal(&portal, 0).unwrap().len(), 3);
    let more = seconds() - spent;
    assert!(0.0 < more && more < 2.0, "{more}");
}

#[test]
fn a_commit_that_misses_the_disk_is_an_error_in_every_protocol() {
    const INSERT: &str = "INSERT INTO t VALUES (1);";
    let writes: [fn(&Server); 4] = [
        |server| drop(failure(&mut server.connect(), INSERT)),
        |server| drop(hrana::Stream::new(server).run(INSERT)),
        |server| drop(Redis::new(server).ask("SET a 2")),
        |server| drop(bedrock::Client::new(server).call("Query", &[("query", INSERT)])),
    ];
    for write in writes {
        let server = Server::start();
        rows(&mut server.connect(), "CREATE TABLE t(a)");
        Redis::new(&server).run(["SET a 1"]);
        with_full_disk(&server, || write(&server));
        let metrics = server.metrics();
        assert_eq!(metrics.sum(r#"errors_total{kind="outcome_unknown"}"#), 1.0);
        assert_eq!(metrics.sum("errors_total"), 1.0);
        assert!(metrics.sum("log_sync_failures_total") >= 1.0);
    }
}

#[test]
fn connections_are_counted_by_protocol() {
    let server = Server::with(&["--max-connections", "4"]);
    let mut redis = Redis::new(&server);
    redis.run(["PING"]);
    let mut clients = Vec::from([(); 3].map(|()| server.connect()));
    assert!(postgres::Client::connect(&server.url("app"), postgres::NoTls).is_err());
    clients.truncate(1);
    let metrics = eventually("two connections have gone", || {
        let (_, text) = server.get("/metrics").filter(|reply| reply.0 == 200)?;
        let metrics = crate::common::metrics::Metrics::parse(&text);
        (metrics.sum(r#"connections{protocol="postgres"}"#) == 1.0).then_some(metrics)
    });
    assert_eq!(metrics.sum(r#"connections{protocol="redis"}"#), 1.0);
    assert_eq!(metrics.sum(r#"connections{protocol="bedrock"}"#), 0.0);
    assert_eq!(
        metrics.sum(r#"connections_accepted_total{protocol="postgres"}"#),
        3.0
    );
    assert_eq!(
        metrics.sum(r#"connections_refused_total{protocol="postgres"}"#),
        1.0
    );

    // The first may still count the scrapes above against its limit.
    let server = Server::start();
    drop(TcpStream::connect(server.bedrock).unwrap());
    eventually("a silent client is counted", || {
        let accepted = r#"connections_accepted_total{protocol="bedrock"}"#;
        (server.metrics().sum(accepted) == 1.0).then_some(())
    });
}

#[test]
fn only_the_hundred_largest_databases_have_a_series() {
    let server = Server::start();
    let series = || {
        let all = server.metrics().0.into_keys();
        all.partition::<Vec<_>, _>(|name| name.starts_with("dolerite_database_size_bytes"))
    };
    let (_, before) = series();
    for number in 0..110 {
        rows(&mut server.connect(), &format!("CREATE DATABASE d{number}"));
        let url = server.url(&format!("d{number}"));
        let mut client = postgres::Client::connect(&url, postgres::NoTls).unwrap();
        rows(&mut client, "CREATE TABLE t(a); SELECT * FROM t");
    }
    rows(
        &mut server.connect(),
        "CREATE TABLE t AS SELECT zeroblob(1000000)",
    );
    let (sized, others) = series();
    assert_eq!((sized.len(), others), (100, before));
    let pages = rows(&mut server.connect(), "PRAGMA page_count").remove(0);
    let (metrics, size) = (server.metrics(), pages.parse::<f64>().unwrap() * 4096.0);
    assert_eq!(metrics.sum("databases"), 111.0);
    assert_eq!(metrics.sum(r#"database_size_bytes{database="app"}"#), size);
    assert_eq!(metrics.sum("largest_database_size_bytes"), size);
    assert_eq!(metrics.sum("data_size_bytes"), size + 110.0 * 8192.0);
}

#[test]
fn a_database_is_named_only_to_those_who_may_read_it() {
    let (server, mut admin) = guarded(&[]);
    member(&server, "ann", "READ");
    rows(&mut admin, "CREATE DATABASE secret");
    let text = get(
        &format!("http://{}/metrics", server.http),
        Login::Basic("ann:pw"),
    );
    assert!(text.contains(r#"{database="app"}"#), "{text}");
    assert_eq!(text.matches("{database=").count(), 1, "{text}");
}

#[test]
fn the_logs_size_is_that_of_its_files() {
    let server = Server::with(&["--checkpoint-log-size=1MiB"]);
    rows(
        &mut server.connect(),
        "CREATE TABLE t AS SELECT randomblob(3000000)",
    );
    eventually("the log is measured after a checkpoint", || {
        let files = std::fs::read_dir(server.data().join("shards/0/log")).unwrap();
        let sizes = files.map(|file| Some(file.ok()?.metadata().ok()?.len()));
        let (size, metrics) = (sizes.sum::<Option<u64>>()?, server.metrics());
        let is_measured = size > 0 && metrics.sum("log_size_bytes") == size as f64;
        (is_measured && metrics.sum("checkpoints_total") > 0.0).then_some(())
    });
}

#[test]
fn any_user_may_read_them_and_nobody_else() {
    let (server, _admin) = guarded(&[]);
    member(&server, "ann", "READ");
    let url = format!("http://{}/metrics", server.http);
    assert!(get(&url, Login::Nobody).ends_with(" 401"));
    let reply = get(&url, Login::Basic("ann:pw"));
    assert!(reply.ends_with(" 200") && reply.contains("# TYPE dolerite_commits_total counter"));
}

#[test]
fn a_cluster_shows_roles_and_lag_and_counts_a_forwarded_write_once() {
    let mut cluster = Cluster::start();
    let (leader, followers) = cluster.roles();
    let mut client = cluster.nodes[followers[0]].connect();
    rows(&mut client, "CREATE TABLE t(a)");
    cluster.nodes[followers[1]].kill();
    for _ in 0..5 {
        rows(&mut client, "INSERT INTO t VALUES (1)");
    }
    let [led, following] = [leader, followers[0]].map(|node| cluster.nodes[node].metrics());
    let both = |series| [led.sum(series), following.sum(series)];
    assert_eq!(both("shard_is_leader"), [1.0, 0.0]);
    assert_eq!(both("shard_has_leader"), [1.0, 1.0]);
    assert_eq!(both(r#"statements_total{kind="insert"}"#), [0.0, 5.0]);
    assert_eq!(both("commits_total"), [6.0, 0.0]);
    let lost = format!(r#"{{shard="0",member="{}"}}"#, name(followers[1]));
    assert!(led.sum(&format!("member_lag_entries{lost}")) >= 5.0);
    eventually("the leader misses the member", || {
        let metrics = cluster.nodes[leader].metrics();
        (metrics.sum(&format!("member_up{lost}")) == 0.0).then_some(())
    });
}
