//! Looking at where things are, and clients that keep count of what they were told.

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

pub fn number(name: &Value) -> usize {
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
        .map(number)
        .collect()
}

/// Returns once the nodes agree that nothing is left to move.
pub fn start(size: usize, flags: &[&str]) -> Cluster {
    let cluster = Cluster::with(size, flags);
    balanced(&cluster, &Vec::from_iter(0..size));
    cluster
}

/// The status, once `nodes` have all the votes, and say the same of who has which.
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

/// By database.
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

/// A node that has no copy of `shard`.
pub fn outsider(cluster: &Cluster, shard: usize) -> usize {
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
            .map(number)
    })
}

pub const LEDGER: &str =
    "CREATE TABLE ledger(writer, number, PRIMARY KEY (writer, number)) WITHOUT ROWID";

/// Appends numbers to a [`LEDGER`] over one connection, and reads each back.
pub struct Writer {
    name: String,
    is_stopping: Arc<AtomicBool>,
    count: Arc<AtomicUsize>,
    thread: JoinHandle<Told>,
}

#[derive(Default)]
pub struct Told {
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
            let (mut told, mut last_commit) = (Told::default(), 0);
            for number in (0..).take_while(|_| !stop.load(SeqCst)) {
                if let Err(error) = try_rows(
                    &mut client,
                    &format!("INSERT INTO ledger VALUES ('{writer}', {number})"),
                ) {
                    told.unknown
                        .extend((error.code().unwrap().code() == "08007").then_some(number));
                    told.errors.push(format!("{error:?}"));
                    continue;
                }
                told.acknowledged.insert(number);
                done.fetch_add(1, SeqCst);
                let mut read = |sql: &str| {
                    try_rows(&mut client, sql)
                        .map_err(|error| told.errors.push(format!("{error:?}")))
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
            told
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
    pub fn finish(self, node: &Server, database: &str) -> Told {
        self.advance();
        self.is_stopping.store(true, SeqCst);
        let told = self.thread.join().unwrap();
        let found = run(
            node,
            database,
            &format!("SELECT number FROM ledger WHERE writer = '{}'", self.name),
        );
        let found =
            BTreeSet::from_iter(found.iter().map(|number| number.parse::<usize>().unwrap()));
        assert_eq!(&found - &told.unknown, told.acknowledged);
        told
    }
}
