//! `Connection: wait`. A worker that nothing wakes looks again after 30 s, so these give up after 20.

use std::collections::BTreeSet;
use std::net::Shutdown;

use crate::client::{Client, NO_JOB, OK};
use crate::common::cluster::eventually;
use crate::common::{Server, rows};

const WAIT_MILLISECONDS: u32 = 20_000;

#[test]
fn an_insert_wakes_a_worker_when_it_commits_and_not_before() {
    let server = Server::start();
    let (worker, sql) = (&mut Client::new(&server), &mut server.connect());
    worker.wait_for("mail/*", WAIT_MILLISECONDS);
    rows(sql, "CREATE TABLE users(name)");
    rows(
        sql,
        "BEGIN; INSERT INTO jobs (name) VALUES ('mail/undone'); ROLLBACK",
    );
    rows(sql, "BEGIN; INSERT INTO users VALUES ('u')");
    let insert = "INSERT INTO jobs (name, data) VALUES ($1, $2)";
    sql.execute(insert, &[&"mail/welcome", &r#"{"to":"u"}"#])
        .unwrap();
    rows(sql, "COMMIT");
    let job = worker.receive().held().job;
    assert!(
        job["name"] == "mail/welcome" && job["data"]["to"] == "u",
        "{job}"
    );
}

#[test]
fn a_worker_is_woken_in_a_large_table_whichever_index_it_read() {
    let server = Server::start();
    let (worker, other) = (&mut Client::new(&server), &mut Client::new(&server));
    other.has_none("*");
    other.sql(
        "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 20000)
         INSERT INTO jobs (name, nextRun)
         SELECT iif(i % 2, 'busy/', 'later/') || i, iif(i % 2, '2020-01-01', '2999-01-01') FROM n;",
    );
    for (selector, name) in [
        ("busy/5000", "busy/5000"),
        ("busy/x*", "busy/xyz"),
        ("later/*", "later/7"),
        ("l*", "later/9"),
        ("a,b,z", "z"),
    ] {
        worker.wait_for(selector, WAIT_MILLISECONDS);
        other.create("busy/noise", &[]);
        let id = other.create(name, &[]);
        assert_eq!(worker.receive().held().id, id);
    }
}

#[test]
fn a_job_that_comes_due_wakes_a_worker_without_a_commit() {
    let server = Server::start();
    let client = &mut Client::new(&server);
    let soon = client.sql("SELECT strftime('%F %H:%M:%f', 'now', '+0.3 seconds');");
    let id = client.create("a", &[("firstRun", &soon), ("retryAfter", "+1 SECOND")]);
    let first = client.wait_for("a", WAIT_MILLISECONDS).receive().held();
    assert!(client.sql("SELECT strftime('%F %H:%M:%f');") >= soon);
    let second = client.wait_for("*", WAIT_MILLISECONDS).receive().held();
    assert!(first.id == id && second.id == id && first.lease != second.lease);
}

#[test]
fn each_of_many_workers_gets_a_job_of_its_own() {
    let server = Server::start();
    let mut workers: Vec<Client> = (0..60).map(|_| Client::new(&server)).collect();
    for (index, worker) in workers.iter_mut().enumerate() {
        worker.wait_for(["a", "*", "a,b"][index % 3], WAIT_MILLISECONDS);
    }
    let producer = &mut Client::new(&server);
    producer.ok(
        "CreateJobs",
        &[("jobs", &format!("[{}]", [r#"{"name":"a"}"#; 50].join(",")))],
    );
    for _ in 0..10 {
        producer.create("a", &[]);
    }
    let ids: BTreeSet<String> = workers
        .iter_mut()
        .map(|one| one.receive().held().id)
        .collect();
    assert_eq!(ids.len(), 60);
}

#[test]
fn workers_that_leave_take_nothing_and_the_next_in_line_is_served() {
    let server = Server::start();
    let [mut gone, mut impatient, mut patient, mut producer] =
        [(); 4].map(|()| Client::new(&server));
    gone.wait_for("a", WAIT_MILLISECONDS);
    impatient.wait_for("a", 300);
    patient.wait_for("a", WAIT_MILLISECONDS).send("Ping\n\n");
    gone.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!(gone.receive().status, NO_JOB);
    assert_eq!(impatient.receive().status, NO_JOB);
    // The PHP client sends this header with every CreateJob.
    let id = producer.create("a", &[("Connection", "wait")]);
    assert_eq!(patient.receive().held().id, id);
    assert_eq!(patient.receive().status, OK);
}

#[test]
fn a_worker_is_told_when_its_database_is_dropped_and_finds_the_next() {
    let server = Server::with(&["--jobs-database", "queue"]);
    let (worker, sql) = (&mut Client::new(&server), &mut server.connect());
    assert_eq!(
        worker.call("GetJob", &[("name", "a")]).status,
        "501 No such database"
    );
    for _ in 0..2 {
        rows(sql, "CREATE DATABASE queue");
        worker.wait_for("a", WAIT_MILLISECONDS);
        let id = Client::new(&server).create("a", &[]);
        assert_eq!(worker.receive().held().id, id);
        worker.wait_for("a", WAIT_MILLISECONDS);
        rows(sql, "DROP DATABASE queue");
        assert_eq!(worker.receive().status, "501 No such database");
    }
    assert_eq!(rows(sql, "SELECT count(*) FROM sqlite_schema"), ["0"]);
}

#[test]
fn a_job_is_put_back_if_its_worker_left_before_the_reply() {
    let server = Server::with(&["--idle-writer-timeout=1h"]);
    let (client, sql) = (&mut Client::new(&server), &mut server.connect());
    let over_http = "POST /v1/jobs/GetJob HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n\
                     Content-Length: 12\r\n\r\n{\"name\":\"a\"}";
    for (address, request) in [
        (server.http, over_http),
        (server.bedrock, "GetJob\nname: a\n\n"),
        (server.bedrock, "GetJob\nname: a\nConnection: forget\n\n"),
    ] {
        let id = client.create("a", &[]);
        rows(sql, "BEGIN IMMEDIATE");
        let mut worker = Client::connect(address).unwrap();
        worker.send(request);
        eventually("the take waits", || {
            let sessions = rows(&mut server.connect(), "SHOW SESSIONS");
            let waits = |one: &&String| !one.contains("postgres") && !one.contains("idle");
            sessions.iter().find(waits).map(drop)
        });
        // A drop alone may leave the socket open, in a child that another test has forked and that has yet to exec.
        worker.0.get_ref().shutdown(Shutdown::Both).unwrap();
        drop(worker);
        rows(sql, "COMMIT");
        let is_back = "SELECT state = 'QUEUED' AND lastRun NOT NULL AND data = '{}' FROM jobs;";
        eventually("the job is back", || {
            (client.sql(is_back) == "1").then_some(())
        });
        let held = client.take("a");
        assert!(held.id == id && client.on("FinishJob", &held, &[]) == OK);
    }

    // A worker that has only closed its side still reads the reply, and keeps its job.
    let (id, mut worker) = (client.create("a", &[]), Client::new(&server));
    worker.send("GetJob\nname: a\n\n");
    worker.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert!(worker.receive().held().id == id && worker.is_closed());
    client.has_none("a");
}
