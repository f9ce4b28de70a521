//! Calls between nodes that are not Raft's: finding a cluster, changing its membership, and inspecting it. Each call
//! has a connection of its own.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use dolerite_platform::clock::{sleep, timeout};
use dolerite_store::{CopyId, RepairRequest};
use futures_util::future::join_all;
use serde::de::DeserializeOwned;

use crate::executor::unblock;
use crate::group::RaftGroups;
use crate::joining::Joiner;
use crate::net::{Link, Network, Purpose};
use crate::{
    ClusterVersion, DatabaseCheck, Error, LeaderRequest, Member, MembershipChange, NodeCheck,
    NodeId, Overview, ReplicaReport, Result, repair, tagged_enum,
};

/// How long a request waits for a leader and a majority.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub enum Call {
    /// Asks for a `ProbeReply`.
    Probe,
    /// Asks the node to take a request to shard 0's leader, wherever that is.
    Relay(LeaderRequest),
    /// Asks the node to carry out a request, if it leads the shard.
    Request(u32, LeaderRequest),
    /// Asks for the report of the node's replica of shard 0.
    Report,
    /// Asks the node to check all of its pages, and with `true` to repair those that are damaged.
    Check(bool),
    /// Asks for good pages of one copy of a database in a shard.
    Pages(u32, CopyId, RepairRequest),
}

tagged_enum! { Call {
    0 => Probe, since ClusterVersion::V2;
    1 => Relay(request), since request.since();
    2 => Request(shard, request), since request.since();
    3 => Report, since ClusterVersion::V2;
    4 => Check(repair), since ClusterVersion::V2;
    5 => Pages(shard, copy, request), since ClusterVersion::V2;
}}

impl Call {
    /// Makes the call, and returns its reply.
    pub(crate) async fn send<T: DeserializeOwned>(
        &self,
        network: &Network,
        to: NodeId,
    ) -> Result<T> {
        let link = network.dial_node(to, Purpose::Control).await?;
        self.send_on(network, link).await
    }

    pub(crate) async fn send_on<T: DeserializeOwned>(
        &self,
        network: &Network,
        mut link: Link,
    ) -> Result<T> {
        network.state.gate.require(self)?;
        link.send(self).await?;
        Ok(link.receive().await?)
    }
}

/// Answers calls, whether they come from another node or from this node's operator.
#[derive(Clone)]
pub(crate) struct Control {
    pub network: Arc<Network>,
    pub groups: Arc<RaftGroups>,
    pub joiner: Arc<Joiner>,
}

impl Control {
    pub async fn answer(&self, mut link: Link) -> io::Result<()> {
        match link.receive().await? {
            Call::Probe => link.send(&self.joiner.probe_reply()).await,
            Call::Relay(request) => link.send(&self.relay(0, request).await).await,
            Call::Request(shard, request) => {
                link.send(&self.ask_replica(shard, request).await).await
            }
            Call::Report => link.send(&self.own_overview().await.shards[0]).await,
            Call::Check(repair) => link.send(&self.check(repair).await).await,
            Call::Pages(shard, copy, request) => {
                link.send(&repair::answer(&self.groups, shard, copy, request).await)
                    .await
            }
        }
    }

    async fn ask_replica(&self, shard: u32, request: LeaderRequest) -> Result<()> {
        match self.network.has_cluster() {
            true => self.network.events.request(shard, Some(request)).await,
            false => Err(Error::NotLeader),
        }
    }

    /// Takes `request` to the shard's leader, and to the next one if the leader changes.
    pub async fn relay(&self, shard: u32, request: LeaderRequest) -> Result<()> {
        let state = &self.network.state;
        state.system_shard.check_running()?;
        let keep_asking = async {
            loop {
                let outcome = match state.leader(shard) {
                    Some(leader) if leader == state.id => {
                        self.ask_replica(shard, request.clone()).await
                    }
                    Some(leader) => {
                        let call = Call::Request(shard, request.clone());
                        call.send(&self.network, leader)
                            .await
                            .unwrap_or(Err(Error::NotLeader))
                    }
                    None => Err(Error::NotLeader),
                };
                if outcome != Err(Error::NotLeader) || state.is_halted() {
                    return outcome;
                }
                sleep(RETRY_DELAY).await;
            }
        };
        let outcome = timeout(REQUEST_TIMEOUT, keep_asking).await;
        match outcome.unwrap_or(Err(Error::NotLeader)) {
            // A node that is asked to remove itself may learn of its removal before it gets the reply.
            Err(Error::NotLeader) if self.was_removed_by(&request) => Ok(()),
            Err(Error::NotLeader) => Err(Error::Unavailable(
                "no leader with a majority answered in time; the change may still take effect"
                    .into(),
            )),
            outcome => outcome,
        }
    }

    fn was_removed_by(&self, request: &LeaderRequest) -> bool {
        let own_removal = MembershipChange::Remove(self.network.identity().name);
        self.network.state.is_removed()
            && matches!(request, LeaderRequest::Change(change) if *change == own_removal)
    }

    /// With `asks_leader`, the report of shard 0 includes what its leader knows of the other nodes, if that can be had.
    pub async fn overview(&self, asks_leader: bool) -> Overview {
        let mut overview = self.own_overview().await;
        let report = &mut overview.shards[0];
        if let Some(leader) = report.leader
            && asks_leader
            && report.peers.is_empty()
        {
            let call = Call::Report.send::<ReplicaReport>(&self.network, leader);
            if let Some(Ok(leaders_report)) = timeout(REPORT_TIMEOUT, call).await {
                report.peers = leaders_report.peers;
            }
        }
        overview
    }

    /// The overview always has a report of shard 0, which says why if the replica is not running.
    async fn own_overview(&self) -> Overview {
        let mut overview = match self.network.has_cluster() {
            true => self.network.events.overview().await,
            false => Overview::default(),
        };
        if overview.shards.is_empty() {
            let fault = match self.network.state.system_shard.check_running() {
                Err(error) => Some(error.to_string()),
                Ok(()) => self.joiner.last_error(),
            };
            overview.shards.push(ReplicaReport {
                fault,
                ..ReplicaReport::default()
            });
        }
        overview
    }

    /// Has every node check all of its pages. The results are sorted by the nodes' names.
    pub async fn check_all(&self, repair: bool) -> Result<Vec<NodeCheck>> {
        let nodes = self.network.state.membership().ok_or(Error::NotLeader)?;
        let checks = nodes
            .members
            .iter()
            .map(|member| self.check_node(member, repair));
        let mut checks = join_all(checks).await;
        checks.sort_by(|a, b| a.node.cmp(&b.node));
        Ok(checks)
    }

    async fn check_node(&self, member: &Member, repair: bool) -> NodeCheck {
        let databases = match member.node() == self.network.state.id {
            true => self.check(repair).await,
            false => Call::Check(repair)
                .send(&self.network, member.node())
                .await
                .flatten(),
        };
        NodeCheck {
            node: member.name.clone(),
            databases,
        }
    }

    /// Each shard catches up with its leader first, so that the pages are those of every acknowledged commit.
    async fn check(&self, repair: bool) -> Result<Vec<DatabaseCheck>> {
        let mut checks = Vec::new();
        for group in self.groups.all() {
            let shard = group.shard.clone();
            let number = shard.number();
            let has_copy = number == 0 || self.network.state.leadership(number).borrow().has_copy;
            if has_copy && let Some(barrier) = shard.read_barrier() {
                match timeout(REQUEST_TIMEOUT, barrier.wait()).await {
                    Some(Err(dolerite_store::Error::Moved)) => continue,
                    Some(caught_up) => caught_up?,
                    None => {
                        let message = format!("it cannot catch up with a leader of shard {number}");
                        return Err(Error::Unavailable(message));
                    }
                }
            }
            checks.extend(unblock(move || DatabaseCheck::all_of(&shard, repair)).await?);
        }
        Ok(checks)
    }
}
