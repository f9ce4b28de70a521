//! Three nodes, named after the roles that they had at the start.

use serde_json::Value;
use ureq::Agent;

use crate::common::Server;
use crate::common::cluster::{Cluster, eventually, name};

pub const ENDLESS: &str =
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n";

pub struct Trio {
    cluster: Cluster,
    leader: usize,
}

impl Trio {
    pub fn start() -> Self {
        Self::with(&[])
    }

    pub fn with(flags: &[&str]) -> Self {
        let cluster = Cluster::with(3, flags);
        let leader = eventually("the nodes agree on a leader", || agreed_leader(&cluster));
        Self { cluster, leader }
    }

    pub fn leader(&self) -> &Server {
        &self.cluster.nodes[self.leader]
    }

    pub fn follower(&self) -> &Server {
        &self.cluster.nodes[(self.leader + 1) % 3]
    }

    /// Gives the second follower.
    pub fn other(&self) -> &Server {
        &self.cluster.nodes[(self.leader + 2) % 3]
    }

    pub fn leader_mut(&mut self) -> &mut Server {
        &mut self.cluster.nodes[self.leader]
    }

    pub fn other_mut(&mut self) -> &mut Server {
        &mut self.cluster.nodes[(self.leader + 2) % 3]
    }

    /// Makes `successor` the leader, and returns once every node knows that.
    pub fn hand_over_to(&self, successor: &Server) {
        let number = self
            .cluster
            .nodes
            .iter()
            .position(|node| node.pg == successor.pg);
        successor.run(&[
            "cluster",
            "handover",
            &name(number.unwrap()),
            "--password=secret",
        ]);
        let has_changed = || (agreed_leader(&self.cluster) == number).then_some(());
        eventually("the leader has changed", has_changed);
    }
}

fn agreed_leader(cluster: &Cluster) -> Option<usize> {
    let leader_of = |node: &Server| {
        let agent: Agent = Agent::config_builder().proxy(None).build().into();
        // These are the credentials admin:secret, which a cluster without users accepts too.
        let request = agent.get(format!("http://{}/v1/status", node.http));
        let reply = request
            .header("Authorization", "Basic YWRtaW46c2VjcmV0")
            .call();
        let status: Value =
            serde_json::from_reader(reply.unwrap().into_body().as_reader()).unwrap();
        status["shards"][0]["leader"].clone()
    };
    let opinions = Vec::from_iter(cluster.nodes.iter().map(leader_of));
    (0..3).find(|&node| opinions.iter().all(|leader| *leader == name(node)))
}
