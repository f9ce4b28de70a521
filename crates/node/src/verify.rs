//! Checks that every database is sound, and that every node has the same.
//!
//! The log carries the leader's checksum for each commit. So nodes whose pages add up to it agree with each
//! other, even if they are read at different commits, and SQLite's own check of one stands for all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dolerite_cluster::{DatabaseCheck, NodeCheck, Phase, Placement};
use dolerite_engine::inspect::{self, Findings};
use serde::{Deserialize, Serialize};

use crate::databases::is_reserved;
use crate::history::States;
use crate::membership::cluster_error;
use crate::routing::{Chore, Fruit, mismatch};
use crate::runtime::current_lane;
use crate::shards::Held;
use crate::{Action, Identity, Node, Result};

#[derive(Serialize)]
pub struct Verdict {
    pub nodes: Vec<String>,
    pub databases: usize,
    /// Empty if all is well.
    pub problems: Vec<String>,
    /// The damage that was found and has been repaired, if that was asked for.
    pub repaired: Vec<String>,
    /// The tables that need something which only their own application has.
    pub skipped: Vec<String>,
    /// By shard, for a comparison with the backup.
    pub states: Vec<States>,
}

/// What SQLite finds in one node's copy of a shard.
#[derive(Serialize, Deserialize)]
pub(crate) struct Inspection {
    problems: Vec<String>,
    skipped: Vec<String>,
    states: States,
}

impl Node {
    /// Takes as long as reading all the data twice. With `repair` it also waits for damaged pages to be mended.
    pub async fn verify(self: &Arc<Self>, identity: &Identity, repair: bool) -> Result<Verdict> {
        self.catch_up_briefly().await;
        self.authorize(identity, Action::Administer)?;
        let checks = match &self.cluster {
            Some(cluster) => cluster.check_all(repair).await.map_err(cluster_error)?,
            None => vec![NodeCheck {
                node: self.name().to_owned(),
                databases: Ok(DatabaseCheck::all_of(self.engine.shard(), repair)),
            }],
        };
        let (mut problems, mut skipped) = (compare(&checks), Vec::new());
        let (before, mut states) = (self.client_databases()?, Vec::new());
        for shard in 0..self.shard_count() {
            let inspected = match self.served_here(shard) {
                Some(held) => self.inspect(&held).await.map(Fruit::Inspection),
                None => self.ask_leader(shard, || Chore::Inspect).await,
            };
            match inspected {
                Ok(Fruit::Inspection(inspection)) => {
                    problems.extend(inspection.problems);
                    skipped.extend(inspection.skipped);
                    states.push(inspection.states);
                }
                Ok(_) => return Err(mismatch()),
                Err(error) => problems.push(format!("shard {shard} could not be checked: {error}")),
            }
        }
        if self.is_sharded() && problems.is_empty() {
            problems.extend(self.find_misplaced(&before, &states).await?);
        }
        Ok(Verdict {
            repaired: repairs(&checks),
            nodes: checks.into_iter().map(|check| check.node).collect(),
            databases: self.database_count(),
            problems,
            skipped,
            states,
        })
    }

    pub(crate) async fn inspect(&self, held: &Held) -> Result<Inspection> {
        if self.is_sharded() {
            self.catch_up_with(held).await?;
        }
        let (mut problems, mut skipped) = (Vec::new(), Vec::new());
        for database in held.shard().databases() {
            let mut session = held.engine.session_on(&database, current_lane());
            let found = inspect::check_database(&mut session).await;
            let found = found.unwrap_or_else(|error| Findings {
                problems: vec![error.to_string()],
                skipped: Vec::new(),
            });
            let is_in_use = !database.is_dropped() && database.check_ownership().is_ok();
            let located = |problem| format!("{}: {}: {problem}", self.name(), database.name());
            if is_in_use {
                problems.extend(found.problems.iter().map(located));
                skipped.extend(
                    found
                        .skipped
                        .iter()
                        .map(|table| format!("{}: {table}", database.name())),
                );
            }
        }
        Ok(Inspection {
            problems,
            skipped,
            states: self.states(held.shard()),
        })
    }

    /// Compares the shards with the placements that have not changed since `before`.
    async fn find_misplaced(
        self: &Arc<Self>,
        before: &[Placement],
        shards: &[States],
    ) -> Result<Vec<String>> {
        self.catch_up().await?;
        let copies = shards
            .iter()
            .flat_map(|states| states.databases.iter().map(|copy| (states.shard, copy)));
        let copies = Vec::from_iter(copies.filter(|(_, copy)| !is_reserved(&copy.name)));
        let ids = BTreeSet::from_iter(copies.iter().map(|(_, copy)| copy.id));
        let mut problems = Vec::new();
        for one in before
            .iter()
            .filter(|one| one.phase == Phase::Ready && !ids.contains(&one.home.id(one.database_id)))
        {
            if self.placement(&one.name)?.as_ref() == Some(one) {
                problems.push(format!(
                    "shard {} lacks its database {}",
                    one.home.shard, one.name
                ));
            }
        }
        for (shard, copy) in copies {
            let has_it = |now: Placement| {
                [Some(now.home), now.other]
                    .iter()
                    .flatten()
                    .any(|placement_epoch| placement_epoch.id(now.database_id) == copy.id)
            };
            if !self.placement(&copy.name)?.is_some_and(has_it)
                && self
                    .look_elsewhere(shard, copy.id)
                    .await?
                    .ownership
                    .is_some()
            {
                problems.push(format!(
                    "shard {shard} has a database {} that shard 0 does not know of",
                    copy.name
                ));
            }
        }
        Ok(problems)
    }
}

fn repairs(checks: &[NodeCheck]) -> Vec<String> {
    let mut repairs = Vec::new();
    for NodeCheck { node, databases } in checks {
        for DatabaseCheck { name, repaired, .. } in databases.iter().flatten() {
            repairs.extend(
                repaired
                    .iter()
                    .map(|damage| format!("{node}: {name}: {damage}")),
            );
        }
    }
    repairs
}

fn compare(checks: &[NodeCheck]) -> Vec<String> {
    let mut problems = Vec::new();
    let mut first_seen = BTreeMap::new();
    for NodeCheck { node, databases } in checks {
        if let Err(error) = databases {
            problems.push(format!("{node} could not be checked: {error}"));
        }
        for DatabaseCheck {
            id, name, outcome, ..
        } in databases.iter().flatten()
        {
            match outcome {
                Err(problem) => problems.push(format!("{node}: {name}: {problem}")),
                Ok((commit, checksum)) => {
                    let (other, theirs) =
                        first_seen.entry((id, commit)).or_insert((node, checksum));
                    if *theirs != checksum {
                        problems.push(format!(
                            "{node}: {name}: it differs from {other}'s at commit {commit}"
                        ));
                    }
                }
            }
        }
    }
    problems
}
