//! Finding shards, leaders and databases, and a client that records the outcome of each of its writes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;

use postgres::{Client, NoTls};
use serde_json::Value;

use crate::common::cluster::{Cluster, eventually};
use crate::common::{Server, rows, try_rows};

pub fn connect(node: &Server, database: &str) -> Client {
    Client::connect(&node.url(database), NoTls).unwrap()
}

#[track_caller]
pub fn run(node: &Server, database: &str, sql: &str) -> Vec<String> {
    rows(&mut connect(node, database), sql)
}

pub fn node_number(name: &Value) -> usize {
    name.as_str().unwrap()[1..].parse().unwrap()
}

pub fn shards(status: &Value) -> &[Value] {
    status["shards"].as_array().map_or(&[], Vec::as_slice)
}

pub fn voters(shard: &Value) -> BTreeSet<usize> {
    shard["voters"]
        .as_array()
        .unwrap()
        .iter()
        .map(node_number)
        .collect()
}

/// Returns once the nodes agree that nothing is left to move.
pub fn start(size: usize, flags: &[&str]) -> Cluster {
    let cluster = Cluster::with(size, flags);
    balanced(&cluster, &Vec::from_iter(0..size));
    cluster
}

/// Waits until `nodes` have all the votes and agree on the voters and leaders, and returns the status.
#[track_caller]
pub fn balanced(cluster: &Cluster, nodes: &[usize]) -> Value {
    let parts = |status: &Value| {
        Vec::from_iter(
            shards(status)
                .iter()
                .map(|one| (one["leader"].clone(), voters(one))),
        )
    };
    eventually("the cluster is balanced", || {
        let all = Vec::from_iter(
            nodes
                .iter()
                .map(|&node| cluster.nodes[node].cluster_status()),
        );
        let have_votes = BTreeSet::from_iter(shards(&all[0]).iter().flat_map(voters));
        let agrees = |status: &Value| status["balanced"] == true && parts(status) == parts(&all[0]);
        (all.iter().all(agrees) && have_votes.iter().all(|node| nodes.contains(node)))
            .then(|| all[0].clone())
    })
}

/// Gives the shard of each database.
pub fn placements(node: &Server) -> BTreeMap<String, usize> {
    let parse = |row: &String| {
        let columns = Vec::from_iter(row.split('|'));
        (columns[0].to_owned(), columns[1].parse().unwrap())
    };
    run(node, "app", "SHOW DATABASES")
        .iter()
        .map(parse)
        .collect()
}

#[track_caller]
pub fn move_to(node: &Server, database: &str, shard: usize) {
    run(
        node,
        "app",
        &format!("ALTER DATABASE {database} SET SHARD {shard}"),
    );
}

pub fn node_without_replica(cluster: &Cluster, shard: usize) -> usize {
    let members = voters(&cluster.nodes[0].cluster_status()["shards"][shard]);
    (0..cluster.nodes.len())
        .find(|node| !members.contains(node))
        .unwrap()
}

pub fn leader_of(node: &Server, shard: usize) -> usize {
    eventually("the shard has a leader", || {
        Some(node.cluster_status()["shards"][shard]["leader"].clone())
            .filter(Value::is_string)
            .as_ref()
            .map(node_number)
    })
}

pub const LEDGER: &str =
    "CREATE TABLE ledger(writer, number, PRIMARY KEY (writer, number)) WITHOUT ROWID";

/// Appends numbers to a [`LEDGER`] over one connection, and reads each back.
pub struct Writer {
    name: String,
    is_stopping: Arc<AtomicBool>,
    count: Arc<AtomicUsize>,
    thread: JoinHandle<WriteOutcomes>,
}

#[derive(Default)]
pub struct WriteOutcomes {
    acknowledged: BTreeSet<usize>,
    unknown: BTreeSet<usize>,
    pub errors: Vec<String>,
}

impl Writer {
    pub fn start(node: &Server, database: &str) -> Self {
        let (mut client, name) = (connect(node, database), format!("w{}", fastrand::u64(..)));
        let (is_stopping, count) = (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default());
        let (stop, done, writer) = (is_stopping.clone(), count.clone(), name.clone());
        let thread = std::thread::spawn(move || {
            let (mut outcomes, mut last_commit) = (WriteOutcomes::default(), 0);
            for number in (0..).take_while(|_| !stop.load(SeqCst)) {
                if let Err(error) = try_rows(
                    &mut client,
                    &format!("INSERT INTO ledger VALUES ('{writer}', {number})"),
                ) {
                    outcomes
                        .unknown
                        .extend((error.code().unwrap().code() == "08007").then_some(number));
                    outcomes.errors.push(format!("{error:?}"));
                    continue;
                }
                outcomes.acknowledged.insert(number);
                done.fetch_add(1, SeqCst);
                let mut read = |sql: &str| {
                    try_rows(&mut client, sql)
                        .map_err(|error| outcomes.errors.push(format!("{error:?}")))
                };
                if let Ok(last) = read(&format!(
                    "SELECT max(number) FROM ledger WHERE writer = '{writer}'"
                )) {
                    assert_eq!(last, [number.to_string()]);
                }
                if let Ok(commit) = read("SHOW commit_number") {
                    let commit: u64 = commit[0].parse().unwrap();
                    assert!(
                        std::mem::replace(&mut last_commit, commit) < commit,
                        "the commit number went back"
                    );
                }
            }
            outcomes
        });
        Self {
            name,
            is_stopping,
            count,
            thread,
        }
    }

    /// Waits until more writes have been acknowledged.
    #[track_caller]
    pub fn advance(&self) {
        let goal = self.count.load(SeqCst) + 3;
        eventually("a writer gets on", || {
            (self.count.load(SeqCst) >= goal || self.thread.is_finished()).then_some(())
        });
    }

    /// Fails unless the ledger has just what its writer was told.
    #[track_caller]
    pub fn finish(self, node: &Server, database: &str) -> WriteOutcomes {
        self.advance();
        self.is_stopping.store(true, SeqCst);
        let outcomes = self.thread.join().unwrap();
        let found = run(
            node,
            database,
            &format!("SELECT number FROM ledger WHERE writer = '{}'", self.name),
        );
        let found =
            BTreeSet::from_iter(found.iter().map(|number| number.parse::<usize>().unwrap()));
        assert_eq!(&found - &outcomes.unknown, outcomes.acknowledged);
        outcomes
    }
}
