//! How many shards a cluster has, how many voters each shard has, and which nodes founded each shard.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::refused;
use crate::{Member, Membership, NodeId, Result, Role, VersionRange, member_of};

pub const MAX_SHARDS: u32 = 256;
pub const MAX_REPLICAS: u8 = 9;
const DEFAULT_REPLICAS: u8 = 3;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// A random id under which the shards' backups are kept. Unlike the cluster's id, it survives a recovery.
    pub id: u64,
    /// The number of voters in each shard, if the operator has set it.
    replicas: Option<u8>,
    /// The founders of each shard from 1 on. They all write the same first entry, so that any majority of them can
    /// start the shard. The first of them is meant to lead.
    founders: Vec<Vec<NodeId>>,
}

/// How many shards a node has founded, and in how many of those it was meant to lead.
#[derive(Clone, Copy, Default)]
struct Load {
    founded: usize,
    led: usize,
}

impl Layout {
    pub fn shard_count(&self) -> u32 {
        1 + self.founders.len() as u32
    }

    /// The number of voters in each shard, or `None` if every node votes.
    pub fn replicas(&self) -> Option<u8> {
        let default = (self.shard_count() > 1).then_some(DEFAULT_REPLICAS);
        self.replicas.or(default)
    }

    /// Adds a shard, founded by those `candidates` that are up and have founded the fewest.
    fn add_shard(
        &mut self,
        voters_of_first: &[NodeId],
        mut candidates: Vec<NodeId>,
        is_up: impl Fn(NodeId) -> bool,
    ) {
        let mut loads = BTreeMap::<NodeId, Load>::new();
        let later = self.founders.iter().map(Vec::as_slice);
        for founders in [voters_of_first].into_iter().chain(later) {
            for (place, &node) in founders.iter().enumerate() {
                let load = loads.entry(node).or_default();
                load.founded += 1;
                load.led += usize::from(place == 0);
            }
        }
        let load = |node| loads.get(&node).copied().unwrap_or_default();
        // The shuffle keeps a node from sharing all of its shards with the same few others.
        fastrand::Rng::with_seed(self.shard_count().into()).shuffle(&mut candidates);
        candidates.sort_by_key(|&node| (!is_up(node), load(node).founded));
        candidates.truncate(self.replicas.unwrap_or(DEFAULT_REPLICAS).into());
        candidates.sort_by_key(|&node| (!is_up(node), load(node).led));
        self.founders.push(candidates);
    }
}

impl Membership {
    /// The first membership of a new cluster's shard 0. The first of `members` must be the node that founds it.
    ///
    /// The cluster starts at this release's oldest version, and rises as soon as its leader has heard from every node.
    pub fn for_new_cluster(
        cluster: u64,
        mut members: Vec<Member>,
        shards: u32,
        replicas: Option<u8>,
    ) -> Result<Self> {
        if let Some(wanted) = replicas.or((shards > 1).then_some(DEFAULT_REPLICAS)) {
            let voters = members.iter_mut().filter(|one| one.role == Role::Voter);
            for surplus in voters.skip(wanted.into()) {
                surplus.role = Role::Learner;
            }
        }
        let layout = Layout {
            id: cluster,
            replicas: None,
            founders: Vec::new(),
        };
        let mut membership = Self::new(cluster, members, Some(layout));
        membership.version = VersionRange::SUPPORTED.oldest;
        membership.resized(Some(shards), replicas, |_| true)
    }

    /// How many voters each shard should have.
    pub fn wanted_voters(&self) -> usize {
        let asked = self.layout.as_ref().and_then(Layout::replicas);
        let nodes = self.members.iter().filter(|one| one.may_vote()).count();
        asked.map_or(nodes, |asked| nodes.min(asked.into()))
    }

    /// The membership that the founders of `shard` write as its first entry.
    pub(crate) fn first_membership_of(&self, shard: u32) -> Option<Self> {
        let layout = self.layout.as_ref()?;
        let founders = layout.founders.get(shard.checked_sub(1)? as usize)?;
        let voter = |&node| Member::new(member_of(node), Role::Voter);
        let members = founders.iter().map(voter).collect();
        Some(Self::new(layout.id, members, None))
    }

    pub(crate) fn resized(
        &self,
        shards: Option<u32>,
        replicas: Option<u8>,
        is_up: impl Fn(NodeId) -> bool,
    ) -> Result<Self> {
        let mut next = self.clone();
        let Some(layout) = &mut next.layout else {
            return refused("only shard 0 knows of the other shards");
        };
        let present = layout.shard_count();
        let shards = shards.unwrap_or(present);
        if !(present..=MAX_SHARDS).contains(&shards) {
            return refused(format!(
                "give {present} to {MAX_SHARDS} shards: they can be added, but not taken away"
            ));
        }
        if replicas.is_some_and(|count| !(1..=MAX_REPLICAS).contains(&count)) {
            return refused(format!("give 1 to {MAX_REPLICAS} replicas"));
        }
        layout.replicas = replicas.or(layout.replicas);
        let voters = Vec::from_iter(self.voters().map(Member::node));
        for _ in present..shards {
            let candidates = self.members.iter().filter(|member| member.may_vote());
            layout.add_shard(&voters, candidates.map(Member::node).collect(), &is_up);
        }
        Ok(next)
    }
}
