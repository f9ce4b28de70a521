//! How many shards a cluster has, how many votes each, and which nodes began each one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::refused;
use crate::{Member, Membership, NodeId, Result, Role};

pub const MAX_SHARDS: u32 = 256;
pub const MAX_REPLICAS: u8 = 9;
const USUAL_REPLICAS: u8 = 3;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// Random. Unlike the cluster's id it outlasts a recovery, and the shards' backups are kept under it.
    pub id: u64,
    /// What the operator has asked for.
    replicas: Option<u8>,
    /// From shard 1 on. They all write the same first entry, so any majority of them gets the shard going.
    founders: Vec<Vec<NodeId>>,
}

impl Layout {
    /// With shard 0 alone.
    pub fn new(id: u64) -> Self {
        Self {
            id,
            replicas: None,
            founders: Vec::new(),
        }
    }

    pub fn shard_count(&self) -> u32 {
        1 + self.founders.len() as u32
    }

    /// `None` if every node votes.
    pub fn replicas(&self) -> Option<u8> {
        self.replicas
            .or((self.shard_count() > 1).then_some(USUAL_REPLICAS))
    }
}

impl Membership {
    /// A new cluster's. The first of `members` must be the founder.
    pub fn laid_out(
        cluster: u64,
        members: Vec<Member>,
        shards: u32,
        replicas: Option<u8>,
    ) -> Result<Self> {
        let mut membership = Self::new(cluster, members, Some(Layout::new(cluster)));
        let asked = replicas.or((shards > 1).then_some(USUAL_REPLICAS));
        let voters = membership
            .members
            .iter_mut()
            .filter(|one| one.role == Role::Voter);
        for member in voters.skip(asked.map_or(usize::MAX, usize::from)) {
            member.role = Role::Learner;
        }
        membership.resized(Some(shards), replicas, |_| true)
    }

    /// How many voters each shard is to have.
    pub fn wanted_voters(&self) -> usize {
        let asked = self.layout.as_ref().and_then(Layout::replicas);
        let nodes = self.members.iter().filter(|one| one.may_vote()).count();
        asked.map_or(nodes, |asked| nodes.min(asked.into()))
    }

    /// The first roster of `shard`, whose first member is to lead.
    pub(crate) fn first_membership_of(&self, shard: u32) -> Option<Self> {
        let layout = self.layout.as_ref()?;
        let founders = layout.founders.get(shard.checked_sub(1)? as usize)?;
        let members = founders.iter().map(|&node| Member::new(node, Role::Voter));
        Some(Self::new(layout.id, members.collect(), None))
    }

    pub(crate) fn resized(
        &self,
        shards: Option<u32>,
        replicas: Option<u8>,
        is_up: impl Fn(NodeId) -> bool,
    ) -> Result<Self> {
        let (mut next, present) = (self.clone(), self.shard_count());
        let shards = shards.unwrap_or(present);
        let Some(layout) = &mut next.layout else {
            return refused("only shard 0 knows of the other shards");
        };
        if !(present..=MAX_SHARDS).contains(&shards) {
            return refused(format!(
                "give {present} to {MAX_SHARDS} shards: they can be added, but not taken away"
            ));
        } else if replicas.is_some_and(|count| !(1..=MAX_REPLICAS).contains(&count)) {
            return refused(format!("give 1 to {MAX_REPLICAS} replicas"));
        }
        layout.replicas = replicas.or(layout.replicas);
        let size = layout.replicas.unwrap_or(USUAL_REPLICAS).into();
        // By node, the shards that it has begun and those that it was the first of.
        let mut loads: BTreeMap<NodeId, (usize, usize)> = BTreeMap::new();
        let first_voters = Vec::from_iter(self.voters().map(|voter| voter.id));
        for number in 0..shards as usize {
            if number > layout.founders.len() {
                let load = |node: &NodeId| loads.get(node).copied().unwrap_or_default();
                let nodes = self.members.iter().filter(|one| one.may_vote());
                let mut nodes = Vec::from_iter(nodes.map(|one| one.id));
                // Mixed, so that a node's shards are not all shared with the same two others.
                fastrand::Rng::with_seed(number as u64).shuffle(&mut nodes);
                nodes.sort_by_key(|node| (!is_up(*node), load(node).0));
                nodes.truncate(size);
                nodes.sort_by_key(|node| (!is_up(*node), load(node).1));
                layout.founders.push(nodes);
            }
            let group = number
                .checked_sub(1)
                .map_or(&first_voters, |at| &layout.founders[at]);
            for (place, &node) in group.iter().enumerate() {
                let (begun, first) = loads.entry(node).or_default();
                (*begun, *first) = (*begun + 1, *first + usize::from(place == 0));
            }
        }
        Ok(next)
    }
}
