//! Calls between nodes that are not Raft's: finding a cluster, changing it, and looking at it.

use std::sync::Arc;
use std::time::Duration;

use dolerite_store::RepairRequest;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::joining::Prospect;
use crate::net::{Link, Network, Purpose};
use crate::{
    ClusterVersion, DatabaseCheck, Error, LeaderRequest, NodeId, Overview, ReplicaReport, Result,
    repair, tagged_enum,
};

/// How long a request waits for a leader and a majority.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY_DELAY: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(crate) enum Call {
    /// Gives a [`Prospect`].
    Probe,
    /// For shard 0's leader, wherever that is.
    Relay(LeaderRequest),
    /// For this node, if it leads the shard.
    Request(u32, LeaderRequest),
    /// Of shard 0.
    Report,
    /// With true, it waits for what is damaged to be repaired.
    Check(bool),
    /// Of a shard's database.
    Pages(u32, u64, RepairRequest),
}

tagged_enum! { Call {
    0 => Probe, since ClusterVersion::V2;
    1 => Relay(request), since request.since();
    2 => Request(shard, request), since request.since();
    3 => Report, since ClusterVersion::V2;
    4 => Check(repair), since ClusterVersion::V2;
    5 => Pages(shard, copy, request), since ClusterVersion::V2;
}}

pub(crate) struct Control {
    pub network: Arc<Network>,

    /// What this node says of itself until it has joined.
    pub prospect: Mutex<Prospect>,
    /// Why its last attempt to join has failed.
    pub obstacle: Mutex<Option<String>>,
}

pub(crate) async fn call<T: serde::de::DeserializeOwned>(
    link: &mut Link,
    call: &Call,
) -> Result<T> {
    link.send(call).await?;
    Ok(link.receive().await?)
}

impl Control {
    pub async fn answer(&self, mut link: Link) -> std::io::Result<()> {
        match link.receive().await? {
            Call::Probe => {
                let mut prospect = self.prospect.lock().clone();
                let membership = self
                    .network
                    .membership()
                    .filter(|_| self.network.shard.check().is_ok());
                prospect.membership = membership.as_deref().cloned();
                link.send(&prospect).await
            }
            Call::Relay(request) => link.send(&self.relay(0, request).await).await,
            Call::Request(shard, request) => {
                link.send(&self.ask_replica(shard, request).await).await
            }
            Call::Report => link.send(&self.overview().await.shards[0]).await,
            Call::Check(repair) => link.send(&self.check(repair).await).await,
            Call::Pages(shard, id, request) => {
                link.send(&repair::answer(&self.network, shard, id, request).await)
                    .await
            }
        }
    }

    pub fn has_joined(&self) -> bool {
        self.network.identity.lock().cluster.is_some()
    }

    pub fn obstacle(&self) -> Option<String> {
        let obstacle = self.obstacle.lock().clone();
        obstacle.filter(|_| !self.has_joined())
    }

    async fn ask_replica(&self, shard: u32, request: LeaderRequest) -> Result<()> {
        match self.has_joined() {
            true => self.network.events.request(shard, Some(request)).await,
            false => Err(Error::NotLeader),
        }
    }

    pub async fn ask<T: serde::de::DeserializeOwned>(
        &self,
        node: NodeId,
        question: &Call,
    ) -> Result<T> {
        self.network.gate.require(question)?;
        call(
            &mut self.network.dial_node(node, Purpose::Control).await?,
            question,
        )
        .await
    }

    /// Takes `request` to the shard's leader, and to the next one if that changes.
    pub async fn relay(&self, shard: u32, request: LeaderRequest) -> Result<()> {
        self.network.shard.check()?;
        let keep_asking = async {
            loop {
                let leader = self.network.leadership(shard).borrow().leader;
                let outcome = match leader {
                    Some(id) if id == self.network.id() => {
                        self.ask_replica(shard, request.clone()).await
                    }
                    Some(id) => (self.ask(id, &Call::Request(shard, request.clone())).await)
                        .unwrap_or(Err(Error::NotLeader)),
                    None => Err(Error::NotLeader),
                };
                if outcome != Err(Error::NotLeader) || self.network.shard.check().is_err() {
                    return outcome;
                }
                sleep(RETRY_DELAY).await;
            }
        };
        let outcome = timeout(REQUEST_TIMEOUT, keep_asking).await;
        match outcome.unwrap_or(Err(Error::NotLeader)) {
            // A node that is asked to remove itself may hear of it before it hears the answer.
            Err(Error::NotLeader) if self.was_removed_by(&request) => Ok(()),
            Err(Error::NotLeader) => Err(Error::Unavailable(
                "no leader with a majority answered in time; the change may still take effect"
                    .into(),
            )),
            outcome => outcome,
        }
    }

    fn was_removed_by(&self, request: &LeaderRequest) -> bool {
        let own_name = self.network.identity.lock().name.clone();
        let is_about_it = matches!(request, LeaderRequest::Change(crate::MembershipChange::Remove(name)) if *name == own_name);
        is_about_it && self.network.is_removed()
    }

    /// It has shard 0 at least.
    pub async fn overview(&self) -> Overview {
        let mut overview = match self.has_joined() {
            true => self.network.events.overview().await,
            false => Overview::default(),
        };
        if overview.shards.is_empty() {
            let fault = self
                .network
                .shard
                .check()
                .err()
                .map(|error| error.to_string())
                .or_else(|| self.obstacle());
            overview.shards.push(ReplicaReport {
                fault,
                ..ReplicaReport::default()
            });
        }
        overview
    }

    /// Catches up with the leader first, so that the pages are those of every acknowledged commit.
    pub async fn check(&self, repair: bool) -> Result<Vec<DatabaseCheck>> {
        let groups = Vec::from_iter(self.network.groups.read().values().cloned());
        let mut all = Vec::new();
        for shard in groups.into_iter().map(|group| group.shard.clone()) {
            let number = shard.number();
            let behind = || {
                Error::Unavailable(format!(
                    "it cannot catch up with a leader of shard {number}"
                ))
            };
            let is_held = || number == 0 || self.network.leadership(number).borrow().has_copy;
            if let Some(receipt) = shard.catch_up().filter(|_| is_held()) {
                match timeout(REQUEST_TIMEOUT, receipt.durable())
                    .await
                    .map_err(|_| behind())?
                {
                    Err(dolerite_store::Error::Moved) => continue,
                    caught_up => caught_up?,
                }
            }
            let checks = spawn_blocking(move || DatabaseCheck::all_of(&shard, repair)).await;
            all.extend(checks.map_err(std::io::Error::other)?);
        }
        Ok(all)
    }
}
