//! The queue in a cluster: through followers, and through the deaths of leaders.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::json;

use crate::client::{Client, Headers, NO_JOB, OK, Reply};
use crate::common::cluster::{Cluster, eventually};
use crate::common::{rows, seeded};

const WORKERS: usize = 16;
const LEASE: Duration = Duration::from_secs(2);
const BATCH: usize = 20;
/// How far the producer stays ahead of the workers, so that jobs are being created at every kill.
const AHEAD: usize = 500;

#[test]
fn followers_take_every_command_and_wake_their_workers() {
    let cluster = Cluster::start();
    let [one, other] = [0, 1].map(|index| &cluster.nodes[cluster.followers()[index]]);
    let (worker, client, sql) = (
        &mut Client::new(one),
        &mut Client::new(other),
        &mut other.connect(),
    );
    let status = worker.ok("Status", &[]).json();
    assert!(status["state"] == "FOLLOWING" && status["peerList"].as_array().unwrap().len() == 2);

    // The first use of all, in a transaction that has begun on the follower.
    rows(sql, "BEGIN; SELECT * FROM sqlite_schema");
    sql.execute("INSERT INTO jobs (name) VALUES ($1)", &[&"first"])
        .unwrap();
    rows(sql, "COMMIT");
    assert_eq!(worker.take("*").job["name"], "first");

    for round in 0..20 {
        worker.wait_for("a/*", 20_000);
        rows(
            sql,
            &format!("INSERT INTO jobs (name) VALUES ('a/{round}')"),
        );
        let held = worker.receive().held();
        assert_eq!(client.job(&held.id)["state"], "RUNNING");
        assert_eq!(client.on("FinishJob", &held, &[]), OK);
        assert_eq!(
            worker.call("QueryJob", &[("jobID", &held.id)]).status,
            "404 No job with this jobID"
        );
        assert_eq!(
            worker.on("FinishJob", &held, &[]),
            "404 No job with this jobID"
        );

        let value = round.to_string();
        client.ok("WriteCache", &[("name", "k"), ("value", &value)]);
        assert_eq!(worker.ok("ReadCache", &[("name", "k")]).text(), value);
    }
    let reply = client.ok(
        "Query",
        &[(
            "query",
            "CREATE TABLE t(x); INSERT INTO t VALUES (random());",
        )],
    );
    let count = [
        ("query", "SELECT count(*) n FROM t;"),
        ("commitCount", &reply.headers["commitCount"]),
    ];
    assert_eq!(worker.ok("Query", &count).text(), "n\n1\n");

    worker.send("CreateJob\nname: b\n\nGetJob\nname: b\n\nQuery: SELECT state FROM jobs WHERE name = 'b';\n\n");
    assert_eq!(
        worker.receive().json()["jobID"],
        worker.receive().json()["jobID"]
    );
    assert_eq!(worker.receive().text(), "state\nRUNNING\n");
}

#[test]
fn a_waiting_worker_outlasts_its_leader() {
    let mut cluster = Cluster::start();
    let (leader, followers) = cluster.roles();
    let [mut worker, mut client] =
        [0, 1].map(|index| Client::new(&cluster.nodes[followers[index]]));
    worker.wait_for("a", 25_000);
    cluster.nodes[leader].kill();
    let id = client.create("a", &[]);
    assert_eq!(worker.receive().held().id, id);
}

struct World {
    addresses: Mutex<Vec<SocketAddr>>,
    finished: AtomicUsize,
    is_over: AtomicBool,
}

impl World {
    /// Fails only if the workers stall, however slow they are.
    fn wait_until_finished(&self, count: usize) {
        let finished = || self.finished.load(SeqCst);
        while let Some(before) = Some(finished()).filter(|&before| before < count) {
            eventually("another job is finished", || {
                (finished() > before).then_some(())
            });
        }
    }
}

/// Moves to any node when its own has gone.
struct Roamer<'a> {
    world: &'a World,
    random: Rng,
    client: Option<Client>,
}

impl Roamer<'_> {
    /// `None` if the command may or may not have been run.
    fn call(&mut self, verb: &str, headers: Headers<'_>) -> Option<Reply> {
        if self.client.is_none() {
            let address = *self
                .random
                .choice(self.world.addresses.lock().unwrap().iter())?;
            self.client = Client::connect(address).ok();
        }
        let reply = self
            .client
            .as_mut()
            .and_then(|client| client.try_call(verb, headers).ok());
        let reply = reply.filter(|reply| !reply.status.starts_with('5'));
        if reply.is_none() {
            self.client = None;
            std::thread::sleep(Duration::from_millis(10));
        }
        reply
    }
}

/// A take as its worker saw it. The lease was certainly live from `received` to `asked + LEASE`.
struct Lease {
    id: String,
    token: String,
    asked: Instant,
    received: Instant,
    has_finished: bool,
}

/// Returns the ids that were acknowledged.
fn produce(mut roamer: Roamer<'_>, count: usize) -> Vec<String> {
    let job = json!({"name": "work/item", "retryAfter": format!("+{} SECONDS", LEASE.as_secs())});
    let (batch, mut ids) = (json!(vec![job; BATCH]).to_string(), Vec::new());
    while ids.len() < count && !roamer.world.is_over.load(SeqCst) {
        if ids.len() > roamer.world.finished.load(SeqCst) + AHEAD {
            std::thread::sleep(Duration::from_millis(5));
        } else if let Some(reply) = roamer.call("CreateJobs", &[("jobs", &batch)]) {
            ids.extend(
                reply.json()["jobIDs"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|id| id.to_string()),
            );
        }
    }
    ids
}

/// Finishes most jobs at once, and some only after their leases have run out.
fn work(mut roamer: Roamer<'_>) -> Vec<Lease> {
    let (mut leases, mut late) = (Vec::new(), Vec::<Lease>::new());
    while !roamer.world.is_over.load(SeqCst) {
        let mut due: Vec<_> = late
            .extract_if(.., |one| one.received.elapsed() > LEASE)
            .collect();
        let asked = Instant::now();
        let reply = roamer.call(
            "GetJob",
            &[
                ("name", "work/*"),
                ("Connection", "wait"),
                ("timeout", "200"),
            ],
        );
        if let Some(reply) = reply.filter(|reply| reply.status != NO_JOB) {
            let (held, received) = (reply.held(), Instant::now());
            let list = if roamer.random.u8(..100) == 0 {
                &mut late
            } else {
                &mut due
            };
            list.push(Lease {
                id: held.id,
                token: held.lease,
                asked,
                received,
                has_finished: false,
            });
        }
        for mut lease in due {
            let reply = roamer.call(
                "FinishJob",
                &[("jobID", &lease.id), ("leaseToken", &lease.token)],
            );
            lease.has_finished = reply.as_ref().is_some_and(|reply| reply.status == OK);
            let was_refused = reply.is_some() && !lease.has_finished;
            assert!(!was_refused || lease.asked.elapsed() >= LEASE, "{reply:?}");
            roamer
                .world
                .finished
                .fetch_add(lease.has_finished.into(), SeqCst);
            leases.push(lease);
        }
    }
    leases.extend(late);
    leases
}

/// Ends the other threads, also when the test fails.
struct Curtain<'a>(&'a AtomicBool);

impl Drop for Curtain<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// `DOLERITE_JOBS=100000` runs it at full size.
#[test]
fn through_leader_kills_no_job_is_lost_or_held_twice() {
    let count = std::env::var("DOLERITE_JOBS").map_or(3000, |count| count.parse().unwrap());
    let (kills, mut random, mut cluster) = (2 + count / 12_500, seeded(), Cluster::start());
    let client = &mut Client::new(&cluster.nodes[0]);
    client.has_none("*");
    client.sql(
        "CREATE TABLE done (id INTEGER PRIMARY KEY, lease);
         CREATE TRIGGER note AFTER DELETE ON jobs BEGIN INSERT INTO done VALUES (old.jobID, old.lease); END;",
    );
    let world = &World {
        addresses: Mutex::new(cluster.nodes.iter().map(|node| node.bedrock).collect()),
        finished: AtomicUsize::new(0),
        is_over: AtomicBool::new(false),
    };
    let mut roamer = || Roamer {
        world,
        random: random.fork(),
        client: None,
    };
    let (ids, leases) = std::thread::scope(|scope| {
        let curtain = Curtain(&world.is_over);
        let (producer, workers) = (roamer(), [(); WORKERS].map(|()| roamer()));
        let producer = scope.spawn(move || produce(producer, count));
        let workers = workers.map(|worker| scope.spawn(move || work(worker)));
        for kill in 1..=kills {
            world.wait_until_finished(count * kill / (kills + 1));
            let leader = cluster.leader();
            cluster.restart(leader);
            world.addresses.lock().unwrap()[leader] = cluster.nodes[leader].bedrock;
        }
        world.wait_until_finished(count - AHEAD);
        eventually("every job is created", || {
            producer.is_finished().then_some(())
        });
        let client = &mut Client::new(&cluster.nodes[cluster.leader()]);
        eventually("no job is left", || {
            (client.sql("SELECT count(*) FROM jobs;") == "0").then_some(())
        });
        drop(curtain);
        let leases = workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap());
        (producer.join().unwrap(), Vec::from_iter(leases))
    });
    let done = Client::new(&cluster.nodes[cluster.leader()]).sql("SELECT id, lease FROM done;");
    check(
        &ids,
        leases,
        &done
            .lines()
            .map(|row| row.split_once('|').unwrap())
            .collect(),
    );
    println!("{} jobs, {kills} kills", ids.len());
}

/// `done` has the lease under which the database saw each job end.
fn check(ids: &[String], mut leases: Vec<Lease>, done: &BTreeMap<&str, &str>) {
    assert_eq!(
        BTreeSet::from_iter(ids).len(),
        ids.len(),
        "an id was given twice"
    );
    let known: BTreeSet<_> = leases
        .iter()
        .map(|lease| (&*lease.id, &*lease.token))
        .collect();
    for id in ids {
        let token = done
            .get(id.as_str())
            .unwrap_or_else(|| panic!("job {id} was lost"));
        assert!(
            known.contains(&(id, token)),
            "job {id} ended, but no worker had that lease"
        );
    }
    for lease in leases.iter().filter(|lease| lease.has_finished) {
        assert_eq!(
            done[lease.id.as_str()],
            lease.token,
            "job {} was finished twice",
            lease.id
        );
    }
    leases.sort_by(|a, b| (&a.id, a.received).cmp(&(&b.id, b.received)));
    let retakes = leases.windows(2).filter(|pair| pair[0].id == pair[1].id);
    let mut count = 0;
    for pair in retakes {
        // The server's clock is read to a millisecond.
        let live_until = pair[0].asked.min(pair[1].asked) + LEASE - Duration::from_millis(1);
        assert!(
            pair[1].received >= live_until,
            "job {} had two live leases",
            pair[0].id
        );
        count += 1;
    }
    assert!(count > 0, "no lease ran out, so nothing was shown");
    println!(
        "{} leases, {count} of them on a job that had had one",
        leases.len()
    );
}
