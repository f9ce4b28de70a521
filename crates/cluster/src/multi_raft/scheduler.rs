//! Decides, on shard 0's leader, when to take the balancer's next step. One step is under way at a time, and its
//! effect is read from the heartbeats, so no reply is needed and a lost request only costs time.

use std::collections::{BTreeMap, BTreeSet};

use super::balancer::{Balancer, BalancerStep};
use crate::{NodeId, TICKS_PER_ELECTION};

/// The load is evened out only after the same nodes have been up for this long.
const STABLE_TICKS: u64 = 2 * TICKS_PER_ELECTION;
/// A step that has had no effect after this long has failed, and its shard is skipped for a while.
const STEP_TICKS: u64 = 5 * TICKS_PER_ELECTION;

#[derive(Default)]
pub(super) struct StepScheduler {
    pending: Option<PendingStep>,
    /// The shards in which a step has failed, each with the tick until which it is skipped.
    skipped: BTreeMap<u32, u64>,
    nodes_up: BTreeSet<NodeId>,
    nodes_up_since: u64,
}

struct PendingStep {
    shard: u32,
    /// The shard's membership epoch and leader before the step.
    before: (u64, NodeId),
    taken_at: u64,
}

impl StepScheduler {
    /// The step to take now, if any, and the node that leads its shard.
    pub fn next_step(
        &mut self,
        now: u64,
        balancer: &Balancer<'_>,
    ) -> Option<(NodeId, BalancerStep)> {
        let nodes_up = balancer.nodes_up();
        if nodes_up != self.nodes_up {
            self.nodes_up = nodes_up;
            self.nodes_up_since = now;
        }
        if let Some(step) = &self.pending {
            let after = balancer.epoch_and_leader(step.shard);
            if after.is_none_or(|after| after == step.before) {
                if now < step.taken_at + STEP_TICKS {
                    return None;
                }
                // The wait grows with the number of failing shards, so that the others still get their steps.
                let steps = 2 + 2 * self.skipped.len() as u64;
                self.skipped.insert(step.shard, now + steps * STEP_TICKS);
            }
            self.pending = None;
        }
        self.skipped.retain(|_, until| now < *until);
        let may_change = |shard| !self.skipped.contains_key(&shard);
        let step = match balancer.next_repair(may_change) {
            Some(repair) => repair,
            None if now >= self.nodes_up_since + STABLE_TICKS => {
                balancer.next_improvement(may_change)?
            }
            None => return None,
        };
        let (epoch, leader) = balancer.epoch_and_leader(step.shard)?;
        self.pending = Some(PendingStep {
            shard: step.shard,
            before: (epoch, leader),
            taken_at: now,
        });
        Some((leader, step))
    }
}
