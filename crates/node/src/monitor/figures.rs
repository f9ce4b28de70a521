//! Adds up what the loops and the shards have counted.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use dolerite_store::meters::Distribution;
use dolerite_store::{Condition, DamageReport, Database, Ownership, Shard, Space};

use super::{Frontend, Kind, Lane, add_errors, error_name};
use crate::{ErrorKind, Fault, Identity, Node, ShardStatus};

/// Each is a series of its own, and a node may have ten thousand.
const SIZED_DATABASES: usize = 100;

/// These are given from the start, so that an alert sees the first one as a rise from zero.
const ALARMING_ERRORS: [ErrorKind; 11] = [
    ErrorKind::Conflict,
    ErrorKind::LockTimeout,
    ErrorKind::OutOfMemory,
    ErrorKind::MemoryFull,
    ErrorKind::DiskFull,
    ErrorKind::Io,
    ErrorKind::OutcomeUnknown,
    ErrorKind::Corrupt,
    ErrorKind::DamagedPage,
    ErrorKind::Unavailable,
    ErrorKind::Internal,
];

/// Counts are since the node started.
pub struct Figures {
    /// By the kind of statement.
    pub times: Vec<(&'static str, Distribution)>,
    pub errors: Vec<(String, u64)>,
    pub slow_statements: u64,
    pub cache_commands: u64,
    pub optimistic_transactions: [(&'static str, u64); 3],
    pub sessions: usize,
    pub page_bytes: usize,
    pub frontends: Vec<FrontendFigures>,
    pub shards: Vec<ShardFigures>,
    pub faults: Vec<Fault>,
    pub space: Space,
    pub slow_syncs: u64,
    pub largest_database: u64,
    /// The names and sizes of the largest databases here that the user may read.
    pub database_sizes: Vec<(String, u64)>,
    pub certificate_expiry: Option<SystemTime>,
}

pub struct FrontendFigures {
    pub name: &'static str,
    pub open: u64,
    pub accepted: u64,
    /// Those that came past the limit on connections.
    pub refused: u64,
    pub failed_logins: u64,
}

pub struct ShardFigures {
    pub status: ShardStatus,
    pub is_leader: bool,
    pub commits: u64,
    pub syncs: Distribution,
    pub failed_syncs: u64,
    pub log_bytes: u64,
    /// Bytes in all its databases.
    pub data_size: u64,
    pub condition: Condition,
    pub damage: DamageReport,
}

impl Node {
    pub async fn figures(&self, identity: &Identity) -> Figures {
        let lanes = &self.monitor.lanes;
        let sum = |counter: fn(&Lane) -> &AtomicU64| {
            (lanes.iter().map(|lane| counter(lane).load(Relaxed))).sum()
        };
        let times = |kind: usize| Distribution::of(lanes.iter().map(|lane| &lane.times[kind]));
        let mut errors = Vec::from(ALARMING_ERRORS.map(|kind| (kind, 0)));
        for (kind, count) in lanes.iter().flat_map(|lane| lane.errors.lock().clone()) {
            add_errors(&mut errors, kind, count);
        }
        let named = |(kind, count)| (error_name(kind), count);
        let statistics = self.statistics();
        let cluster = self.cluster_status().await;
        let databases = self.databases_by_size();
        let readable = databases
            .iter()
            .filter(|(one, _)| self.may_read(identity, one));
        let named_size = |(one, size): &(Arc<Database>, u64)| (one.name().to_owned(), *size);
        Figures {
            shards: self.shard_figures(cluster.shards),
            faults: cluster.faults,
            space: cluster.space,
            slow_syncs: self.shards.volume.slow_syncs(),
            largest_database: databases.first().map_or(0, |(_, size)| *size),
            database_sizes: readable.take(SIZED_DATABASES).map(named_size).collect(),
            certificate_expiry: *self.monitor.certificate_expiry.lock(),
            times: Kind::NAMES.into_iter().zip((0..).map(times)).collect(),
            errors: errors.into_iter().map(named).collect(),
            slow_statements: sum(|lane| &lane.slow_statements),
            cache_commands: sum(|lane| &lane.cache_commands),
            optimistic_transactions: [
                ("page_check", statistics.page_check_commits.get()),
                ("replayed", statistics.replayed_commits.get()),
                ("conflict", statistics.conflicts.get()),
            ],
            sessions: self.clients.session_count(),
            page_bytes: self.engine.shard().page_bytes(),
            frontends: Frontend::ALL.map(|one| self.frontend_figures(one)).into(),
        }
    }

    fn frontend_figures(&self, frontend: Frontend) -> FrontendFigures {
        let traffic = self.admission.traffic(frontend);
        FrontendFigures {
            name: frontend.name(),
            open: traffic.open.load(Relaxed),
            accepted: traffic.accepted.load(Relaxed),
            refused: traffic.refused.load(Relaxed),
            failed_logins: self.monitor.failed_logins.count(frontend),
        }
    }

    /// Those that are served from this node's shards, the largest first.
    fn databases_by_size(&self) -> Vec<(Arc<Database>, u64)> {
        let shards = self.shards.all();
        let sized = |database: Arc<Database>| {
            let state = database.state();
            (state.ownership == Ownership::Owned).then(|| (database, state.file_size()))
        };
        let all = shards.iter().flat_map(|held| held.shard().databases());
        let mut all = Vec::from_iter(all.filter_map(sized));
        // A replica that lags may still own a database that has moved to another shard.
        all.sort_by(|(a, _), (b, _)| a.name().cmp(b.name()));
        all.dedup_by(|(a, _), (b, _)| a.name() == b.name());
        all.sort_by_key(|(_, size)| Reverse(*size));
        all
    }

    /// One for each shard of which this node has a copy.
    fn shard_figures(&self, shards: Vec<ShardStatus>) -> Vec<ShardFigures> {
        let figures = |status: ShardStatus| {
            let held = self.shards.get(status.id)?;
            Some(ShardFigures::of(status, held.shard()))
        };
        shards.into_iter().filter_map(figures).collect()
    }
}

impl ShardFigures {
    fn of(status: ShardStatus, shard: &Shard) -> Self {
        let meters = &shard.log().meters;
        Self {
            status,
            is_leader: shard.leader_term().is_some(),
            commits: meters.commits.load(Relaxed),
            syncs: Distribution::of([&meters.syncs]),
            failed_syncs: meters.failed_syncs.load(Relaxed),
            log_bytes: shard.log().written(),
            data_size: (shard.databases().iter())
                .map(|one| one.state().file_size())
                .sum(),
            condition: shard.condition(),
            damage: shard.damage(),
        }
    }
}
