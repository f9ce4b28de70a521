//! Gathers what the event loops, the listeners and the shards have counted, for `/metrics`.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use dolerite_runtime::Admission;
use dolerite_store::metrics::Distribution;
use dolerite_store::{DamageReport, Database, HealthReport, Ownership, Space};

use super::{Fault, ShardStatus, Status};
use crate::identity::Identity;
use crate::monitor::{Frontend, Monitor};

/// Only this many databases have their sizes reported. Each is a series of its own, and a node may have ten thousand.
const SIZED_DATABASES: usize = 100;

/// All counts are since the node started.
pub struct Metrics {
    /// How long statements have taken, by their kind.
    pub times: Vec<(&'static str, Distribution)>,
    pub errors: Vec<(String, u64)>,
    pub slow_statements: u64,
    pub cache_commands: u64,
    pub optimistic_transactions: [(&'static str, u64); 3],
    pub sessions: usize,
    pub page_bytes: usize,
    pub frontends: Vec<FrontendMetrics>,
    /// This has only the shards of which the node has a replica.
    pub shards: Vec<ShardMetrics>,
    pub faults: Vec<Fault>,
    pub space: Space,
    pub slow_syncs: u64,
    pub largest_database: u64,
    /// The names and sizes of the largest databases on this node that the user may read.
    pub database_sizes: Vec<(String, u64)>,
    pub certificate_expiry: Option<SystemTime>,
}

pub struct FrontendMetrics {
    pub name: &'static str,
    pub open: u64,
    pub accepted: u64,
    /// The connections that came past `--max-connections`.
    pub refused: u64,
    pub failed_logins: u64,
}

pub struct ShardMetrics {
    pub status: ShardStatus,
    pub is_leader: bool,
    pub commits: u64,
    pub syncs: Distribution,
    pub failed_syncs: u64,
    pub log_bytes: u64,
    /// The bytes in all of the shard's databases.
    pub data_size: u64,
    pub condition: HealthReport,
    pub damage: DamageReport,
}

pub struct MetricsCollector {
    pub(crate) status: Arc<Status>,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) admission: Arc<Admission>,
}

impl MetricsCollector {
    pub async fn collect(&self, identity: &Identity) -> Metrics {
        let status = &self.status;
        let monitor = &self.monitor;
        let cluster = status.cluster().await;
        let shards = status.view.shards();
        let statistics = shards.system().engine().statistics();
        let databases = self.databases_by_size();
        let visible = databases
            .iter()
            .filter(|(one, _)| status.catalog.is_visible(identity, one));
        let named_size = |(one, size): &(Arc<Database>, u64)| (one.name().to_owned(), *size);
        let statuses = cluster.shards.into_iter();
        Metrics {
            times: monitor.times(),
            errors: monitor.errors(),
            slow_statements: monitor.slow_statements(),
            cache_commands: monitor.cache_commands(),
            optimistic_transactions: [
                ("page_check", statistics.page_check_commits.get()),
                ("replayed", statistics.replayed_commits.get()),
                ("conflict", statistics.conflicts.get()),
            ],
            sessions: status.clients.session_count(),
            page_bytes: shards.system().shard().page_bytes(),
            frontends: Frontend::ALL.map(|one| self.of_frontend(one)).into(),
            shards: statuses.filter_map(|one| self.of_shard(one)).collect(),
            faults: cluster.faults,
            space: cluster.space,
            slow_syncs: shards.volume().slow_syncs(),
            largest_database: databases.first().map_or(0, |(_, size)| *size),
            database_sizes: visible.take(SIZED_DATABASES).map(named_size).collect(),
            certificate_expiry: *monitor.certificate_expiry.lock(),
        }
    }

    fn of_frontend(&self, frontend: Frontend) -> FrontendMetrics {
        let connections = self.admission.counts(frontend as usize);
        FrontendMetrics {
            name: frontend.name(),
            open: connections.open.load(Relaxed),
            accepted: connections.accepted.load(Relaxed),
            refused: connections.refused.load(Relaxed),
            failed_logins: self.monitor.failed_logins.count(frontend),
        }
    }

    fn of_shard(&self, status: ShardStatus) -> Option<ShardMetrics> {
        let local = self.status.view.shards().get(status.id)?;
        let shard = local.shard();
        let metrics = shard.log().metrics();
        Some(ShardMetrics {
            status,
            is_leader: shard.writable_term().is_some(),
            commits: metrics.commits.load(Relaxed),
            syncs: Distribution::of([&metrics.syncs]),
            failed_syncs: metrics.failed_syncs.load(Relaxed),
            log_bytes: shard.log().written(),
            data_size: shard.data_size(),
            condition: shard.health(),
            damage: shard.repairs().report(),
        })
    }

    /// Lists the databases that this node's shards own, the largest first.
    fn databases_by_size(&self) -> Vec<(Arc<Database>, u64)> {
        let shards = self.status.view.shards().all();
        let sized = |database: Arc<Database>| {
            let state = database.state();
            (state.ownership == Ownership::Owned).then(|| (database, state.file_size()))
        };
        let all = shards.iter().flat_map(|local| local.shard().databases());
        let mut all = Vec::from_iter(all.filter_map(sized));
        // A replica that lags may still own a database that has moved to another shard.
        all.sort_by(|(a, _), (b, _)| a.name().cmp(b.name()));
        all.dedup_by(|(a, _), (b, _)| a.name() == b.name());
        all.sort_by_key(|(_, size)| Reverse(*size));
        all
    }
}
