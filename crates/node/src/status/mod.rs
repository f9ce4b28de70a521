//! The condition of the node and its cluster, for operators and load balancers.

mod faults;
mod metrics;

use std::sync::Arc;
use std::time::Duration;

use dolerite_cluster::{ClusterVersion, Member, Membership, ReplicaReport, Role};
use dolerite_platform::clock;
use dolerite_store::{DamageReport, LogIndex, Space, Term};
use serde::Serialize;

use crate::accounts::{Accounts, Authenticator};
use crate::catalog::Catalog;
use crate::clients::Clients;
use crate::cluster_view::ClusterView;
use crate::config::is_reserved;
use crate::error::without_paths;
use crate::identity::Identity;
use crate::placement::Placements;
pub(crate) use faults::log_faults;
pub use faults::{Fault, Severity};
pub use metrics::{FrontendMetrics, Metrics, MetricsCollector, ShardMetrics};

/// How long a health check waits to catch up with the leaders.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(1);
const HIDDEN: &str = "(shown to superusers)";

pub struct ClusterStatus {
    pub shards: Vec<ShardStatus>,
    /// Whether every shard has a leader, and no replica or leader is to move.
    pub is_balanced: bool,
    /// This node's faults, the worst first.
    pub faults: Vec<Fault>,
    pub space: Space,
    /// The version that the cluster runs at. A single node has none.
    pub cluster_version: Option<ClusterVersion>,
    /// The newest cluster version that this node can follow. A single node has none.
    pub max_cluster_version: Option<ClusterVersion>,
}

#[derive(Serialize)]
pub struct ShardStatus {
    pub id: u32,
    pub leader: Option<String>,
    pub voters: Vec<String>,
    /// The newest entry that this node knows to be committed.
    pub commit: LogIndex,
    /// The newest entry that this node has applied, if it has a replica of the shard.
    pub applied: Option<LogIndex>,
    pub term: Term,
    pub database_count: usize,
    /// The worst fault of this node that concerns the shard.
    pub fault: Option<String>,
    pub members: Vec<MemberStatus>,
    /// This node's part in the shard's backup.
    #[serde(skip)]
    pub backup: Option<dolerite_archive::Status>,
}

#[derive(Serialize)]
pub struct MemberStatus {
    pub name: String,
    pub address: String,
    pub role: &'static str,
    pub priority: u32,
    /// `up`, `filling`, `down`, or `unknown` while there is no leader to ask.
    pub state: &'static str,
    /// Whether the node has been removed, and its replicas are moving to others.
    pub is_leaving: bool,
    /// The last entry that the member is known to have synced.
    pub synced: Option<LogIndex>,
}

pub struct Status {
    pub(crate) view: Arc<ClusterView>,
    pub(crate) clients: Arc<Clients>,
    pub(crate) placements: Arc<Placements>,
    pub(crate) accounts: Arc<Accounts>,
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) catalog: Arc<Catalog>,
}

impl Status {
    fn without_paths(&self, message: &str) -> String {
        without_paths(message, self.view.shards().volume().path())
    }

    /// Fails unless a request with default settings would be served now. Anyone may be shown the reason.
    pub async fn check_health(&self) -> Result<(), String> {
        let outcome = self.check_can_serve().await;
        outcome.map_err(|reason| self.without_paths(&reason))
    }

    async fn check_can_serve(&self) -> Result<(), String> {
        if self.clients.is_stopping() {
            return Err("stopping".into());
        }
        if let Some(worst) = faults::of_node(self.view.shards()).into_iter().next()
            && worst.severity == Severity::Unavailable
        {
            return Err(worst.message);
        }
        let Some(cluster) = self.view.cluster() else {
            return Ok(());
        };
        if !cluster.has_joined() {
            let why = cluster.obstacle().map(|why| format!(": {why}"));
            return Err(format!("joining a cluster{}", why.unwrap_or_default()));
        }
        self.check_read_barriers().await?;
        let accounts_are_current = self.authenticator.check_is_current().await;
        accounts_are_current.map_err(|error| error.to_string())
    }

    /// A shard without a leader is no failure while another has one, or it would take every node out of service.
    async fn check_read_barriers(&self) -> Result<(), String> {
        const BEHIND: &str = "it has no leader, or is far behind it";
        let barrier = |shard| Some((shard, self.view.served_here(shard)?.shard().read_barrier()?));
        let barriers = Vec::from_iter((0..self.view.shard_count()).filter_map(barrier));
        let began = clock::now();
        let mut outcome = Err(BEHIND.to_owned());
        for (shard, barrier) in barriers {
            let time_left = HEALTH_TIMEOUT.saturating_sub(clock::since(began));
            match clock::timeout(time_left, barrier.wait()).await {
                Some(Ok(())) => outcome = Ok(()),
                Some(Err(dolerite_store::Error::Moved)) => {}
                Some(Err(error)) => return Err(error.to_string()),
                None if self.view.has_leader(shard) => return Err(BEHIND.into()),
                None => {}
            }
        }
        outcome
    }

    /// Gives the status as `identity` may see it. Only a superuser learns where the data and the backup are.
    pub async fn cluster_for(&self, identity: &Identity) -> ClusterStatus {
        let mut status = self.cluster().await;
        if self.accounts.require_administrator(identity).is_ok() {
            return status;
        }
        for fault in &mut status.faults {
            fault.message = self.without_paths(&fault.message);
        }
        for shard in &mut status.shards {
            shard.fault = shard.fault.as_ref().map(|fault| self.without_paths(fault));
            if let Some(backup) = &mut shard.backup {
                backup.url = HIDDEN.to_owned();
                backup.error = backup.error.as_ref().map(|_| HIDDEN.to_owned());
                let may_read = |name: &String| self.catalog.find(identity, name).is_ok();
                backup.missing_databases.retain(may_read);
            }
        }
        status
    }

    /// Adds up the damage in this node's shards, leaving out the databases that `identity` may not know of.
    pub fn damage(&self, identity: &Identity) -> DamageReport {
        let mut total = DamageReport::default();
        for local in self.view.shards().all() {
            let mut report = local.shard().repairs().report();
            report.databases.retain(|(name, _)| {
                let database = local.shard().database(name);
                is_reserved(name)
                    || database.is_some_and(|it| self.catalog.is_visible(identity, &it))
            });
            total.databases.extend(report.databases);
            total.pages_found += report.pages_found;
            total.pages_repaired += report.pages_repaired;
            total.bytes_scrubbed += report.bytes_scrubbed;
        }
        total
    }

    /// Names the databases on this node that await repair.
    pub fn damaged_databases(&self) -> Vec<String> {
        let shards = self.view.shards().all().into_iter();
        let databases = shards.flat_map(|local| local.shard().repairs().report().databases);
        databases.map(|(name, _)| name).collect()
    }

    /// Gives the whole status, with paths and addresses that not every user may see.
    pub async fn cluster(&self) -> ClusterStatus {
        let (reports, is_balanced) = match self.view.cluster() {
            Some(cluster) => {
                let overview = cluster.overview(true).await;
                (overview.shards, overview.is_balanced)
            }
            None => {
                let committed = self.view.system_shard().applied_index();
                let report = ReplicaReport {
                    committed,
                    applied: committed,
                    ..ReplicaReport::default()
                };
                (vec![report], true)
            }
        };
        let mut faults = faults::of_node(self.view.shards());
        for (id, report) in (0..).zip(&reports) {
            if let Some(message) = &report.fault
                && faults.iter().all(|fault| fault.message != *message)
            {
                faults.insert(0, Fault::of_replica(id, message.clone()));
            }
        }
        let nodes = reports[0].membership.as_ref();
        let counts = self.placements.counts_by_shard();
        let status = |(id, report): (u32, &ReplicaReport)| {
            let local = self.view.shards().get(id);
            let fault = faults
                .iter()
                .find(|fault| local.is_some() && fault.impairs(id));
            let members = members_of(report, nodes);
            let voters = members.iter().filter(|one| one.role == Role::Voter.name());
            let leader = report.leader.and_then(|id| nodes?.on_node(id));
            ShardStatus {
                id,
                leader: leader.map(|node| node.name.clone()),
                voters: voters.map(|voter| voter.name.clone()).collect(),
                commit: report.committed,
                applied: local.as_ref().map(|_| report.applied),
                term: report.term,
                database_count: counts.get(id as usize).copied().unwrap_or(0),
                fault: fault.map(|fault| fault.message.clone()),
                members,
                backup: local.and_then(|local| Some(local.backup()?.status())),
            }
        };
        let mut shards = Vec::from_iter((0..).zip(&reports).map(status));
        if !self.view.is_clustered() {
            // A single node shows as the leader and the only voter of its shard.
            shards[0].leader = Some(self.view.name().to_owned());
            shards[0].voters = vec![self.view.name().to_owned()];
        }
        let gate = self.view.cluster().map(|cluster| cluster.version_gate());
        ClusterStatus {
            shards,
            is_balanced,
            faults,
            space: self.view.shards().volume().space(),
            cluster_version: gate.map(|gate| gate.active()),
            max_cluster_version: gate.map(|gate| gate.supported().newest),
        }
    }
}

/// Lists the members of a shard's Raft group by name. Only shard 0's membership, `nodes`, has the names and addresses.
fn members_of(report: &ReplicaReport, nodes: Option<&Membership>) -> Vec<MemberStatus> {
    let status = |member: &Member| {
        // A member whose node has been replaced is about to be dropped, and is left out.
        let node = nodes?.on_node(member.node())?;
        let peer = report.peers.iter().find(|peer| peer.id == member.id);
        Some(MemberStatus {
            name: node.name.clone(),
            address: node.address.clone(),
            role: member.role.name(),
            priority: node.priority,
            state: match peer {
                None => "unknown",
                Some(peer) if !peer.is_up => "down",
                Some(peer) if peer.is_being_filled => "filling",
                Some(_) => "up",
            },
            is_leaving: node.is_leaving,
            synced: peer.map(|peer| peer.synced),
        })
    };
    let members = report.membership.iter().flat_map(|group| &group.members);
    let mut members = Vec::from_iter(members.filter_map(status));
    members.sort_by(|a, b| a.name.cmp(&b.name));
    members
}
