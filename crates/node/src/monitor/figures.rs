//! Adds up what the loops and the shards have counted.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dolerite_store::Shard;
use dolerite_store::meters::Distribution;

use super::{Frontend, Kind, Lane, add_errors, error_name};
use crate::{ErrorKind, Node, ShardStatus};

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
}

impl Node {
    pub async fn figures(&self) -> Figures {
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
        Figures {
            shards: self.shard_figures().await,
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

    /// One for each shard of which this node has a copy.
    async fn shard_figures(&self) -> Vec<ShardFigures> {
        let figures = |status: ShardStatus| {
            let held = self.shards.get(status.id)?;
            Some(ShardFigures::of(status, held.shard()))
        };
        self.cluster_status()
            .await
            .shards
            .into_iter()
            .filter_map(figures)
            .collect()
    }
}

impl ShardFigures {
    fn of(status: ShardStatus, shard: &Shard) -> Self {
        let meters = &shard.log().meters;
        Self {
            status,
            is_leader: shard.reign().is_some(),
            commits: meters.commits.load(Relaxed),
            syncs: Distribution::of([&meters.syncs]),
            failed_syncs: meters.failed_syncs.load(Relaxed),
            log_bytes: shard.log().written(),
        }
    }
}
