//! `dolerite verify`: checks that every database is sound, and that every node has the same data.
//!
//! The log carries the leader's checksum for each commit. So nodes whose pages add up to it agree with each
//! other, even if they are read at different commits, and SQLite's own check of one replica stands for all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dolerite_cluster::{
    ClusterVersion, DatabaseCheck, NodeCheck, Placement, PlacementEpoch, PlacementPhase,
};
use dolerite_engine::{Result, inspect};
use dolerite_runtime::loop_index;
use dolerite_store::{CommitNumber, CopyId, Database, LogIndex, Ownership, Shard};
use serde::{Deserialize, Serialize};

use crate::accounts::Accounts;
use crate::cluster_view::ClusterView;
use crate::config::is_reserved;
use crate::error::cluster_error;
use crate::identity::Identity;
use crate::placement::Placements;
use crate::rpc::{Context, Handler, Request, Retry, Rpc};
use crate::shards::LocalShard;

#[derive(Default, Serialize)]
pub struct VerifyReport {
    pub nodes: Vec<String>,
    pub databases: usize,
    /// This is empty if all is well.
    pub problems: Vec<String>,
    /// The damage that was found and has been repaired, if a repair was asked for.
    pub repaired: Vec<String>,
    /// The tables that cannot be checked without a function or a collation which only their application has.
    pub skipped: Vec<String>,
    /// The state of each shard, for a comparison with the backup.
    pub states: Vec<ShardState>,
}

/// The databases of one shard, each as it was at some moment between two entries of the log.
#[derive(Serialize, Deserialize)]
pub struct ShardState {
    /// The id under which the shard's backup is stored.
    pub layout: u64,
    pub shard: u32,
    pub after_index: LogIndex,
    pub before_index: LogIndex,
    pub databases: Vec<DatabaseState>,
}

#[derive(Serialize, Deserialize)]
pub struct DatabaseState {
    pub id: CopyId,
    pub name: String,
    pub commit: CommitNumber,
    pub checksum: u64,
}

/// What SQLite's integrity check finds in one node's replica of a shard.
#[derive(Serialize, Deserialize)]
pub(crate) struct Inspection {
    problems: Vec<String>,
    skipped: Vec<String>,
    state: ShardState,
}

pub struct Verifier {
    view: Arc<ClusterView>,
    rpc: Arc<Rpc>,
    placements: Arc<Placements>,
    accounts: Arc<Accounts>,
}

impl Verifier {
    pub(crate) fn start(
        view: Arc<ClusterView>,
        rpc: Arc<Rpc>,
        placements: Arc<Placements>,
        accounts: Arc<Accounts>,
    ) -> Arc<Self> {
        let verifier = Arc::new(Self {
            view,
            rpc,
            placements,
            accounts,
        });
        verifier.rpc.register::<Inspect>(&verifier);
        verifier
    }

    /// Takes as long as reading all the data twice. With `repair`, it also waits for damaged pages to be repaired.
    pub async fn verify(&self, identity: &Identity, repair: bool) -> Result<VerifyReport> {
        self.accounts.catch_up_briefly().await;
        self.accounts.require_administrator(identity)?;
        let checks = match self.view.cluster() {
            Some(cluster) => cluster.check_all(repair).await.map_err(cluster_error)?,
            None => vec![NodeCheck {
                node: self.view.name().to_owned(),
                databases: Ok(DatabaseCheck::all_of(self.view.system_shard(), repair)),
            }],
        };
        let mut report = compare_checksums(&checks);
        let before = self.placements.all_existing()?;
        for shard in 0..self.view.shard_count() {
            let inspected = match self.view.served_here(shard) {
                Some(local) => self.inspect(&local).await,
                None => self.rpc.call(shard, &Inspect).await,
            };
            match inspected {
                Ok(inspection) => {
                    report.problems.extend(inspection.problems);
                    report.skipped.extend(inspection.skipped);
                    report.states.push(inspection.state);
                }
                Err(error) => report
                    .problems
                    .push(format!("shard {shard} could not be checked: {error}")),
            }
        }
        if self.view.is_sharded() && report.problems.is_empty() {
            report.problems = self.find_misplaced(&before, &report.states).await?;
        }
        report.databases = self.placements.all_existing()?.len();
        Ok(report)
    }

    async fn inspect(&self, local: &LocalShard) -> Result<Inspection> {
        if self.view.is_sharded() {
            self.rpc.catch_up_with(local).await?;
        }
        let mut problems = Vec::new();
        let mut skipped = Vec::new();
        for database in local.shard().databases() {
            let mut session = local.engine().session_on(&database, loop_index());
            let checked = inspect::check_database(&mut session).await;
            // The check fails on a database that is dropped or moved meanwhile, which is no problem.
            if database.is_dropped() || database.check_ownership().is_err() {
                continue;
            }
            let name = database.name();
            let located = |problem: String| format!("{}: {name}: {problem}", self.view.name());
            match checked {
                Ok(found) => {
                    problems.extend(found.problems.into_iter().map(located));
                    skipped.extend(found.skipped.iter().map(|table| format!("{name}: {table}")));
                }
                Err(error) => problems.push(located(error.to_string())),
            }
        }
        let state = self.state_of(local.shard());
        Ok(Inspection {
            problems,
            skipped,
            state,
        })
    }

    fn state_of(&self, shard: &Shard) -> ShardState {
        let describe = |database: &Arc<Database>| {
            let state = database.state();
            let is_in_use = !database.is_dropped() && state.ownership == Ownership::Owned;
            is_in_use.then(|| DatabaseState {
                id: database.copy_id(),
                name: database.name().to_owned(),
                commit: state.commit,
                checksum: state.checksum,
            })
        };
        // The fields are read in this order, so that the two indexes enclose the databases' states.
        ShardState {
            layout: self.view.layout_id(),
            shard: shard.number(),
            after_index: shard.state_machine().snapshot_index(),
            databases: shard.databases().iter().filter_map(describe).collect(),
            before_index: shard.applied_index() + 1,
        }
    }

    /// Finds placements without a copy and copies without a placement. `before` has the placements from before the
    /// shards were read. Whatever has changed since then is passed over.
    async fn find_misplaced(
        &self,
        before: &[Placement],
        shards: &[ShardState],
    ) -> Result<Vec<String>> {
        self.rpc.catch_up().await?;
        let copies = shards.iter().flat_map(|shard| &shard.databases);
        let ids = BTreeSet::from_iter(copies.map(|copy| copy.id));
        let mut problems = Vec::new();
        for placement in before {
            let Placement { name, home, .. } = placement;
            if placement.phase == PlacementPhase::Ready
                && !ids.contains(&home.copy_id(placement.database_id))
                && self.placements.get(name)?.as_ref() == Some(placement)
            {
                problems.push(format!("shard {} lacks its database {name}", home.shard));
            }
        }
        for state in shards {
            let shard = state.shard;
            for DatabaseState { id, name, .. } in &state.databases {
                let lists_copy = |placement: Placement| {
                    let is_copy =
                        |epoch: PlacementEpoch| epoch.copy_id(placement.database_id) == *id;
                    is_copy(placement.home) || placement.other.is_some_and(is_copy)
                };
                if is_reserved(name) || self.placements.get(name)?.is_some_and(lists_copy) {
                    continue;
                }
                let status = self.placements.leader_status(shard, *id).await?;
                if status.ownership.is_some() {
                    problems.push(format!(
                        "shard {shard} has a database {name} that shard 0 does not know of"
                    ));
                }
            }
        }
        Ok(problems)
    }
}

/// Begins a report with what the nodes have found in their own pages, and where their checksums differ.
fn compare_checksums(checks: &[NodeCheck]) -> VerifyReport {
    let mut report = VerifyReport::default();
    let mut first_seen = BTreeMap::new();
    for NodeCheck { node, databases } in checks {
        report.nodes.push(node.clone());
        if let Err(error) = databases {
            report
                .problems
                .push(format!("{node} could not be checked: {error}"));
        }
        for check in databases.iter().flatten() {
            let located = |text: &String| format!("{node}: {}: {text}", check.name);
            report.repaired.extend(check.repaired.iter().map(located));
            match &check.outcome {
                Err(problem) => report.problems.push(located(problem)),
                Ok((commit, checksum)) => {
                    let (other, expected) = *first_seen
                        .entry((check.id, commit))
                        .or_insert((node, checksum));
                    if checksum != expected {
                        let problem = format!("it differs from {other}'s at commit {commit}");
                        report.problems.push(located(&problem));
                    }
                }
            }
        }
    }
    report
}

/// Has a leader run SQLite's integrity check on a shard of which the asking node has no replica.
#[derive(Serialize, Deserialize)]
pub(crate) struct Inspect;

impl Request for Inspect {
    type Response = Inspection;
    const TAG: &str = "verify.inspect";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
}

impl Handler<Inspect> for Verifier {
    async fn handle(self: Arc<Self>, _: Inspect, context: &mut Context) -> Result<Inspection> {
        self.inspect(context.shard()).await
    }
}
