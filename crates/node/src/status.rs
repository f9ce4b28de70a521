//! How the node and its cluster stand, for operators and load balancers.

use std::time::{Duration, Instant};

use dolerite_cluster::{Member, Membership, Report, Role, node_of};
use serde::Serialize;

use crate::databases::is_reserved;
use crate::monitor::without_paths;
use crate::{
    Action, BackupStatus, DamageReport, Error, Fault, Identity, Node, Severity, Space, timeout,
};

/// How long a health check waits to catch up with the leaders.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(1);
const HIDDEN: &str = "(shown to superusers)";

pub struct ClusterStatus {
    pub shards: Vec<ShardStatus>,
    /// Every shard has a leader, and no replica or leader is to move.
    pub is_balanced: bool,
    /// This node's, the worst first.
    pub faults: Vec<Fault>,
    pub space: Space,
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
    /// The worst fault of this node that concerns the shard.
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
    /// is no reason while another has one, or it would take every node out of service. Anyone may read the reason.
    pub async fn check_health(&self) -> Result<(), String> {
        let outcome = self.check_serves().await;
        outcome.map_err(|reason| without_paths(&reason, self.shards.volume.path()))
    }

    async fn check_serves(&self) -> Result<(), String> {
        if !self.is_serving() {
            return Err("stopping".into());
        }
        let worst = self.shards.faults().into_iter().next();
        if let Some(fault) = worst.filter(|fault| fault.severity == Severity::Unavailable) {
            return Err(fault.message);
        }
        let Some(cluster) = &self.cluster else {
            return Ok(());
        };
        if !cluster.has_joined() {
            let why = cluster.obstacle().map(|why| format!(": {why}"));
            return Err(format!("joining a cluster{}", why.unwrap_or_default()));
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
        if !serves_any {
            return Err(behind.into());
        }
        if self.accounts.directory().check_is_current().is_err() {
            self.refresh_accounts().await;
        }
        (self.accounts.directory().check_is_current()).map_err(|error| error.to_string())
    }

    /// `error` as it may be told before the client's rights are known.
    pub(crate) fn for_anyone(&self, error: Error) -> Error {
        let message = without_paths(error.message(), self.shards.volume.path());
        Error::new(error.kind(), message)
    }

    /// Only a superuser learns where the data and the backup are.
    pub async fn status_for(&self, identity: &Identity) -> ClusterStatus {
        let mut status = self.cluster_status().await;
        if self.authorize(identity, Action::Administer).is_ok() {
            return status;
        }
        let hide = |text: &mut String| *text = without_paths(text, self.shards.volume.path());
        (status.faults.iter_mut()).for_each(|fault| hide(&mut fault.message));
        for shard in &mut status.shards {
            shard.fault.iter_mut().for_each(hide);
            if let Some(backup) = &mut shard.backup {
                backup.url = HIDDEN.to_owned();
                backup.error = backup.error.take().and(Some(HIDDEN.to_owned()));
                let may_read = |name: &String| self.find_database(identity, name).is_ok();
                backup.missing_databases.retain(may_read);
            }
        }
        status
    }

    /// Of all this node's shards, without the databases that `identity` may not know of.
    pub fn damage(&self, identity: &Identity) -> DamageReport {
        let mut all = DamageReport::default();
        for held in self.shards.all() {
            let (shard, report) = (held.shard(), held.shard().damage());
            let is_known = |(name, _): &(String, u64)| {
                is_reserved(name)
                    || (shard.database(name)).is_some_and(|it| self.may_read(identity, &it))
            };
            all.databases
                .extend(report.databases.into_iter().filter(is_known));
            all.pages_found += report.pages_found;
            all.pages_repaired += report.pages_repaired;
            all.bytes_scrubbed += report.bytes_scrubbed;
        }
        all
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
        let (nodes, counts) = (reports[0].membership.clone(), self.database_counts());
        let mut faults = self.shards.faults();
        for (id, report) in (0..).zip(&reports) {
            let is_new = |message: &String| faults.iter().all(|one| one.message != *message);
            if let Some(message) = report.fault.clone().filter(is_new) {
                faults.insert(0, Fault::of_replica(id, message));
            }
        }
        let status = |(id, report): (u32, Report)| {
            let held = self.shards.get(id);
            let fault = faults.iter().find(|one| held.is_some() && one.afflicts(id));
            ShardStatus {
                fault: fault.map(|fault| fault.message.clone()),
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
            faults,
            space: self.shards.volume.space(),
        }
    }
}

impl ShardStatus {
    fn of(id: u32, report: Report, nodes: Option<&Membership>) -> Self {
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
        let members = report
            .membership
            .iter()
            .flat_map(|membership| &membership.members);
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
            fault: None,
            members,
            backup: None,
        }
    }
}
