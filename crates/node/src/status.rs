//! How the node and its cluster stand, for operators and load balancers.

use std::time::{Duration, Instant};

use dolerite_cluster::{Member, Report, Role, Roster, node_of};
use serde::Serialize;

use crate::{BackupStatus, Node, timeout};

/// How long a health check waits to catch up with the leaders.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct ClusterStatus {
    pub shards: Vec<ShardStatus>,
    /// Every shard has a leader, and no replica or leader is to move.
    pub is_balanced: bool,
}

#[derive(Serialize)]
pub struct ShardStatus {
    pub id: u32,
    pub leader: Option<String>,
    pub voters: Vec<String>,
    /// The newest entry that this node knows to be committed.
    pub commit: u64,
    /// `None` if this node has no copy.
    pub applied: Option<u64>,
    pub term: u64,
    pub database_count: usize,
    /// Why this node does not serve the shard, or cannot keep up its copy.
    pub fault: Option<String>,
    pub members: Vec<MemberStatus>,
    /// This node's part in it.
    #[serde(skip)]
    pub backup: Option<BackupStatus>,
}

#[derive(Serialize)]
pub struct MemberStatus {
    pub name: String,
    pub address: String,
    pub role: Role,
    pub priority: u32,
    /// `up`, `filling`, `down`, or `unknown` while there is no leader to ask.
    pub state: &'static str,
    /// It has been removed, and its replicas are moving.
    pub is_leaving: bool,
    /// The last entry that it is known to have synced.
    pub synced: Option<u64>,
}

impl Node {
    /// Fails, saying why, unless a request with default settings would be served now. A shard without a leader
    /// is no reason while another has one, or it would take every node out of service.
    pub async fn check_health(&self) -> Result<(), String> {
        if !self.is_serving() {
            return Err("stopping".into());
        }
        let Some(cluster) = &self.cluster else {
            return Ok(());
        };
        cluster.check().map_err(|halted| halted.to_string())?;
        if !cluster.has_joined() {
            return Err("joining a cluster".into());
        }
        let served = (0..self.shard_count()).filter_map(|number| self.served_here(number));
        let barriers = Vec::from_iter(
            served.filter_map(|held| Some((held.shard().number(), held.shard().catch_up()?))),
        );
        let deadline = Instant::now() + HEALTH_TIMEOUT;
        let (behind, mut serves_any) = ("it has no leader, or is far behind it", false);
        for (shard, barrier) in barriers {
            match timeout(
                deadline.saturating_duration_since(Instant::now()),
                barrier.durable(),
            )
            .await
            {
                Some(Ok(())) => serves_any = true,
                Some(Err(dolerite_store::Error::Moved)) => {}
                Some(Err(error)) => return Err(error.to_string()),
                None if self.leadership(shard).leader.is_some() => return Err(behind.into()),
                None => {}
            }
        }
        serves_any.then_some(()).ok_or_else(|| behind.into())
    }

    pub async fn cluster_status(&self) -> ClusterStatus {
        let (reports, is_balanced) = match &self.cluster {
            Some(cluster) => {
                let overview = cluster.overview(true).await;
                (overview.shards, overview.is_balanced)
            }
            None => {
                let (committed, applied) = (self.commit_index(), self.commit_index());
                (
                    vec![Report {
                        committed,
                        applied,
                        ..Report::default()
                    }],
                    true,
                )
            }
        };
        let (nodes, counts) = (reports[0].roster.clone(), self.database_counts());
        let status = |(id, report): (u32, Report)| {
            let held = self.shards.get(id);
            ShardStatus {
                applied: held.as_ref().map(|_| report.applied),
                database_count: counts.get(id as usize).copied().unwrap_or_default(),
                backup: held.and_then(|held| Some(held.backup?.status())),
                ..ShardStatus::of(id, report, nodes.as_ref())
            }
        };
        let mut shards = Vec::from_iter((0..).zip(reports).map(status));
        if self.cluster.is_none() {
            (shards[0].leader, shards[0].voters) =
                (Some(self.name().to_owned()), vec![self.name().to_owned()]);
        }
        ClusterStatus {
            shards,
            is_balanced,
        }
    }
}

impl ShardStatus {
    fn of(id: u32, report: Report, nodes: Option<&Roster>) -> Self {
        let node = |id| nodes?.member(node_of(id));
        let status = |member: &Member| {
            let peer = report.peers.iter().find(|peer| peer.id == member.id);
            // One whose node has been replaced is about to be dropped.
            let Member {
                name,
                address,
                priority,
                is_leaving,
                ..
            } = node(member.id)?.clone();
            Some(MemberStatus {
                name,
                address,
                role: member.role,
                priority,
                state: match peer {
                    None => "unknown",
                    Some(peer) if !peer.is_up => "down",
                    Some(peer) if peer.is_being_filled => "filling",
                    Some(_) => "up",
                },
                is_leaving,
                synced: peer.map(|peer| peer.synced),
            })
        };
        let members = report.roster.iter().flat_map(|roster| &roster.members);
        let mut members = Vec::from_iter(members.filter_map(status));
        members.sort_by(|a, b| a.name.cmp(&b.name));
        let voters = members.iter().filter(|one| one.role == Role::Voter);
        Self {
            id,
            leader: report
                .leader
                .and_then(node)
                .map(|leader| leader.name.clone()),
            voters: voters.map(|member| member.name.clone()).collect(),
            commit: report.committed,
            applied: None,
            term: report.term,
            database_count: 0,
            fault: report.fault,
            members,
            backup: None,
        }
    }
}
