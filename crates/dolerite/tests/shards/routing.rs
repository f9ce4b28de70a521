//! Requests to a node that has no copy of their database.

use postgres::{Client, NoTls};

use crate::archive::assert_says;
use crate::common::cluster::{Cluster, eventually};
use crate::common::{Server, failure, rows, try_rows};
use crate::support::*;
use crate::{bedrock, hrana, redis};

/// Starts two nodes, and also returns the number of the one that has `app`, and of the one that does not.
fn with_remote_app(flags: &[&str]) -> (Cluster, usize, usize) {
    let cluster = start(2, &[&["--shards=2", "--replicas=1"], flags].concat());
    move_to(&cluster.nodes[0], "app", 1);
    let far = node_without_replica(&cluster, 1);
    (cluster, 1 - far, far)
}

#[test]
fn sql_gives_what_it_gives_on_a_single_node() {
    let (cluster, _, far) = with_remote_app(&[]);
    let single = Server::start();
    let script = [
        "CREATE TABLE t(id INTEGER PRIMARY KEY, name TEXT UNIQUE, at TIMESTAMP)",
        "INSERT INTO t (name) VALUES ('a'), ('b') RETURNING id",
        "SELECT last_insert_rowid(), changes(), total_changes()",
        "INSERT INTO t (name) VALUES ('a')",
        "SELECT * FROM missing",
        "PRAGMA case_sensitive_like = on",
        "PRAGMA foreign_keys = off",
        "SELECT 'a' LIKE 'A', (SELECT * FROM pragma_foreign_keys)",
        "BEGIN",
        "COMMIT",
        "BEGIN READ ONLY",
        "SELECT count(*) FROM t",
        "DELETE FROM t",
        "ROLLBACK",
        "BEGIN",
        "SELECT count(*) FROM t",
        "SAVEPOINT s",
        "DELETE FROM t",
        "ROLLBACK TO s",
        "INSERT INTO t (name) VALUES ('c')",
        "COMMIT",
        "BEGIN CONCURRENT; UPDATE t SET name = upper(name); COMMIT",
        "INSERT INTO t (name) VALUES ('d'); INSERT INTO t (name) VALUES ('A')",
        "SET statement_timeout = 200",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n",
        "RESET ALL",
        "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 3000) SELECT i, hex(zeroblob(500)) FROM n",
        "VACUUM",
        "CREATE TEMP TABLE mine AS SELECT name FROM t",
        "INSERT INTO t (name) SELECT name || '!' FROM mine",
        "DROP TABLE mine",
        "SET read_consistency = local",
        "SELECT * FROM t",
    ];
    let [mut expected, mut found] = [&single, &cluster.nodes[far]].map(Server::connect);
    for sql in script {
        let outcome = |client: &mut Client| {
            try_rows(client, sql).map_err(|error| error.as_db_error().unwrap().to_string())
        };
        assert!(outcome(&mut found) == outcome(&mut expected), "{sql}");
    }
    let typed = "SELECT id, name FROM t WHERE id > $1 ORDER BY id";
    let row = &found.query(typed, &[&2_i64]).unwrap()[0];
    assert_eq!((row.get::<_, i64>(0), row.get::<_, &str>(1)), (3, "C"));
    let mut copy = found.copy_in("COPY t (name) FROM STDIN").unwrap();
    std::io::Write::write_all(&mut copy, b"x\ny\n").unwrap();
    assert_eq!(copy.finish().unwrap(), 2);

    let mut stream = hrana::Stream::new(&cluster.nodes[far]);
    let outcome = stream.run_all(&[
        "BEGIN",
        "DELETE FROM t WHERE id > 1",
        "COMMIT",
        "SELECT count(*) FROM t",
    ]);
    assert_eq!(outcome[3], "1");
    let files = std::fs::read_dir(cluster.nodes[far].data().join("shards")).unwrap();
    assert!(
        files
            .map(Result::unwrap)
            .all(|file| file.file_name() != "1")
    );
}

#[test]
fn the_cache_and_the_job_queue_work_wherever_their_database_is() {
    let (cluster, near, far) = with_remote_app(&["--cache-database=app"]);
    let [mut there, mut here] = [far, near].map(|node| redis::Redis::new(&cluster.nodes[node]));
    let [mut worker, mut boss] = [far, near].map(|node| bedrock::Client::new(&cluster.nodes[node]));
    for (round, shard) in [0, 1, 0, 1].into_iter().enumerate() {
        let value = round.to_string();
        assert_eq!(
            there.pipeline(&[&format!("SET k {value}"), "GET k", "GET none"]),
            ["OK", &value, "nil"]
        );
        assert_eq!(
            [here.ask("GET k"), here.ask("GET k"), there.ask("GET k")],
            [&*value; 3]
        );
        there.run(["WATCH k"]);
        here.run(["INCR k"]);
        assert_eq!(there.pipeline(&["MULTI", "SET k lost", "EXEC"])[2], "nil");

        worker.wait_for("mail", 20_000);
        let id = boss.create("mail", &[]);
        assert_eq!(worker.receive().held().id, id);
        worker.wait_for("mail", 20_000);
        here.run(["GET k", "GET k"]);
        move_to(&cluster.nodes[near], "app", shard);
        // The copy that a core had made of the key has gone with the database.
        there.run(["SET k moved"]);
        assert_eq!(here.ask("GET k"), "moved");
        let id = boss.create("mail", &[]);
        assert_eq!(worker.receive().held().id, id);
    }
    let commit = run(&cluster.nodes[near], "app", "SHOW commit_number").remove(0);
    let count = worker.ok(
        "Query",
        &[
            ("query", "SELECT count(*) FROM jobs;"),
            ("commitCount", &commit),
        ],
    );
    assert_says(count.text(), "8");
    assert_eq!(
        worker.wait_for("none", 50).receive().status,
        bedrock::NO_JOB
    );
    worker.create("after", &[]);
}

#[test]
fn files_and_branches_cross_shards() {
    let (cluster, near, far) = with_remote_app(&[]);
    let (near, far) = (&cluster.nodes[near], &cluster.nodes[far]);
    run(far, "app", &crate::archive::fill(300, 10_000));
    let digest = "SELECT count(*), sum(length(body)), max(hex(substr(body, -8))) FROM t";
    let (file, expected) = (far.scratch().join("app.db"), run(near, "app", digest));
    far.run(&["export", "app", file.to_str().unwrap()]);
    far.run(&["import", "imported", file.to_str().unwrap()]);
    near.run(&["import", "--replace", "imported", file.to_str().unwrap()]);
    run(
        far,
        "app",
        "CREATE DATABASE branch FROM imported; DELETE FROM t",
    );
    for (node, database) in [(near, "imported"), (far, "branch")] {
        assert_eq!(run(node, database, digest), expected);
        assert_eq!(placements(node)[database], 1);
    }
}

#[test]
fn grants_follow_a_database_and_a_revocation_takes_effect_at_once() {
    let cluster = start(3, &["--shards=3", "--replicas=1"]);
    let log_in = |node: &Server, user: &str, database: &str| {
        Client::connect(
            &format!("postgres://{user}:secret@{}/{database}", node.pg),
            NoTls,
        )
    };
    run(
        &cluster.nodes[0],
        "app",
        "CREATE DATABASE shop; CREATE DATABASE vault",
    );
    let admin = &mut connect(&cluster.nodes[1], "shop");
    rows(
        admin,
        "CREATE TABLE t(a); COMMIT; CREATE USER admin PASSWORD 'secret' SUPERUSER; CREATE USER clerk PASSWORD 'secret'",
    );
    rows(admin, "GRANT WRITE ON DATABASE shop TO clerk");
    let mut clerks = Vec::from_iter(
        cluster
            .nodes
            .iter()
            .map(|node| log_in(node, "clerk", "shop").unwrap()),
    );
    for shard in [2, 0, 1] {
        rows(
            admin,
            &format!(
                "ALTER DATABASE shop SET SHARD {shard}; GRANT WRITE ON DATABASE shop TO clerk"
            ),
        );
        clerks
            .iter_mut()
            .for_each(|clerk| drop(rows(clerk, "INSERT INTO t VALUES (1)")));
        rows(admin, "REVOKE READ ON DATABASE shop FROM clerk");
        for clerk in &mut clerks {
            assert_eq!(failure(clerk, "SELECT * FROM t").0, "42501");
        }
        rows(admin, "GRANT READ ON DATABASE shop TO clerk");
        for clerk in &mut clerks {
            rows(clerk, "SELECT * FROM t");
            assert_eq!(failure(clerk, "DELETE FROM t").0, "42501");
        }
    }
    assert_says(
        &failure(&mut clerks[0], "ALTER DATABASE shop SET SHARD 2").1,
        "only a superuser",
    );
    assert_eq!(rows(&mut clerks[2], "SHOW DATABASES").len(), 1);
    assert!(
        cluster
            .nodes
            .iter()
            .all(|node| log_in(node, "clerk", "vault").is_err())
    );
    assert_eq!(rows(admin, "SHOW GRANTS"), ["clerk|shop|read"]);
}

#[test]
fn a_cancel_reaches_a_query_on_another_node() {
    let (cluster, _, far) = with_remote_app(&[]);
    let mut client = cluster.nodes[far].connect();
    let token = client.cancel_token();
    let endless =
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n";
    let query = std::thread::spawn(move || failure(&mut client, endless).0);
    eventually("the query ends", || {
        token.cancel_query(NoTls).unwrap();
        query.is_finished().then_some(())
    });
    assert_eq!(query.join().unwrap(), "57014");
}

#[test]
fn the_catalog_is_current_on_both_nodes() {
    let (cluster, near, far) = with_remote_app(&[]);
    let (near, far) = (
        &mut cluster.nodes[near].connect(),
        &mut cluster.nodes[far].connect(),
    );
    let sql =
        "SELECT to_regclass('t'), current_setting('application_name'), count(*) FROM pg_database";
    rows(far, "SET application_name = 'far'");
    assert_eq!(rows(far, sql), ["NULL|far|1"]);
    rows(near, "CREATE TABLE t(a)");
    // To list this one, a node must read the placements while the client's query is running.
    rows(far, "CREATE DATABASE more");
    assert_eq!(rows(near, sql), ["t||2"]);
    assert_eq!(rows(far, sql), ["t|far|2"]);
}
