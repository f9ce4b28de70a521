//! Runs a cluster of real servers. Each has a loopback address of its own, so its peer port stays free for it
//! while it is down.

use std::path::Path;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

use super::{BINARY, Server, scratch};

/// The timeout is generous, because it only ever ends a test that has failed.
const TIMEOUT: Duration = Duration::from_secs(90);

/// Every node gets this secret, unless the test gives another.
pub const SECRET: &str = "--cluster-secret=a secret of this test";

pub struct Cluster {
    pub nodes: Vec<Server>,
    pub peers: Vec<String>,
    flags: Vec<String>,
}

pub fn name(node: usize) -> String {
    format!("n{node}")
}

pub fn new_peer_address() -> String {
    let [a, b, c] = [(); 3].map(|()| fastrand::u8(2..255));
    format!("127.{a}.{b}.{c}:7433")
}

/// Runs `dolerite cluster init`.
pub fn init(data: &Path) -> Output {
    let mut command = Command::new(BINARY);
    command.args(["cluster", "init", "--data"]).arg(data);
    command.output().unwrap()
}

#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

impl Server {
    /// The status code and body, or `None` if the server does not answer.
    pub fn get(&self, route: &str) -> Option<(u16, String)> {
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None);
        let agent: ureq::Agent = config
            .timeout_global(Some(Duration::from_secs(5)))
            .build()
            .into();
        let reply = agent
            .get(format!("http://{}{route}", self.http))
            .call()
            .ok()?;
        Some((
            reply.status().as_u16(),
            reply.into_body().read_to_string().ok()?,
        ))
    }

    /// What `/v1/status` gives, or null.
    pub fn cluster_status(&self) -> Value {
        let (_, body) = self.get("/v1/status").unwrap_or_default();
        serde_json::from_str(&body).unwrap_or_default()
    }

    /// The first shard's part of `/v1/status`.
    pub fn shard_status(&self) -> Value {
        self.cluster_status()["shards"][0].clone()
    }

    #[track_caller]
    pub fn wait_until_healthy(&self) {
        eventually("a node is healthy", || {
            self.get("/health").filter(|(status, _)| *status == 200)
        });
    }

    /// Runs `dolerite ARGUMENTS --server URL`.
    pub fn command(&self, arguments: &[&str]) -> Output {
        let server = format!("--server=http://{}", self.http);
        Command::new(BINARY)
            .args(arguments)
            .arg(server)
            .output()
            .unwrap()
    }

    /// The output of a command that must succeed.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> String {
        let output = self.command(arguments);
        assert!(output.status.success(), "{arguments:?}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Cluster {
    pub fn start() -> Self {
        Self::with(3, &[])
    }

    /// Returns once every node is healthy.
    pub fn with(size: usize, flags: &[&str]) -> Self {
        Self::in_folders((0..size).map(|_| scratch()).collect(), flags)
    }

    /// Starts a cluster with each node's `data` in one of `folders`.
    pub fn in_folders(folders: Vec<TempDir>, flags: &[&str]) -> Self {
        let mut cluster = Self {
            nodes: Vec::new(),
            peers: folders.iter().map(|_| new_peer_address()).collect(),
            flags: flags.iter().map(|&flag| flag.to_owned()).collect(),
        };
        if !flags
            .iter()
            .any(|flag| flag.starts_with("--cluster-secret"))
        {
            cluster.flags.push(SECRET.to_owned());
        }
        if let [only] = &folders[..] {
            // `cluster init` fails harmlessly if the folder is a member's already.
            init(&only.path().join("data"));
        }
        for folder in folders {
            cluster.launch(folder, &[]);
        }
        cluster.nodes.iter().for_each(Server::wait_until_healthy);
        cluster
    }

    /// What `node` is started with, given the addresses as they are now.
    pub fn flags_of(&self, node: usize) -> Vec<String> {
        let own = [
            format!("--node={}", name(node)),
            format!("--peer={}", self.peers[node]),
            format!("--join={}", self.peers.join(",")),
        ];
        [&own[..], &self.flags].concat()
    }

    fn launch(&mut self, folder: TempDir, more_flags: &[&str]) {
        let flags = self.flags_of(self.nodes.len());
        let flags = flags
            .iter()
            .map(String::as_str)
            .chain(more_flags.iter().copied());
        self.nodes
            .push(Server::in_folder(folder, &Vec::from_iter(flags)));
    }

    /// Starts one more node, and returns its number without waiting for it to join.
    pub fn add(&mut self, more_flags: &[&str]) -> usize {
        self.peers.push(new_peer_address());
        self.launch(scratch(), more_flags);
        self.nodes.len() - 1
    }

    /// Restarts `node` with [`Cluster::flags_of`]. Its client ports change.
    pub fn restart(&mut self, node: usize) {
        let flags = self.flags_of(node);
        self.nodes[node].restart_with(&Vec::from_iter(flags.iter().map(String::as_str)));
    }

    /// Waits for a node that says it leads, and is healthy.
    #[track_caller]
    pub fn leader(&self) -> usize {
        let is_leader = |&node: &usize| {
            let server = &self.nodes[node];
            server.shard_status()["leader"] == name(node)
                && server
                    .get("/health")
                    .is_some_and(|(status, _)| status == 200)
        };
        eventually("there is a leader", || {
            (0..self.nodes.len()).find(is_leader)
        })
    }

    /// The other nodes, whether or not they are running.
    #[track_caller]
    pub fn followers(&self) -> Vec<usize> {
        self.roles().1
    }

    /// The leader and the other nodes. Asking for them apart could name one node twice, since leadership may move.
    #[track_caller]
    pub fn roles(&self) -> (usize, Vec<usize>) {
        let leader = self.leader();
        let others = (0..self.nodes.len()).filter(|&node| node != leader);
        (leader, others.collect())
    }

    #[track_caller]
    pub fn leader_and_follower(&self) -> (usize, usize) {
        let (leader, followers) = self.roles();
        (leader, followers[0])
    }
}
