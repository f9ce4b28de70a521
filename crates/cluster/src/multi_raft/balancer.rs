//! Chooses the next step towards the same number of voters, and of leaders, on every node.
//!
//! A replica moves in three steps: a new member catches up, it becomes a voter, and then another voter is removed.
//! So balancing never leaves a group with fewer working voters than it had (invariant 8).

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::heartbeats::Heartbeats;
use crate::replica::ReplicaStatus;
use crate::{
    LeaderRequest, Member, Membership, MembershipChange, NodeId, Role, TICKS_PER_ELECTION, node_of,
};

/// The balancer stops waiting for a node to catch up once the node has been silent for this long.
const AWAY_TICKS: u64 = 16 * TICKS_PER_ELECTION;

/// A request for one shard's leader.
pub(super) struct BalancerStep {
    pub shard: u32,
    pub request: LeaderRequest,
}

/// A shard that has a leader, as the heartbeats show it.
struct GroupView<'a> {
    shard: u32,
    membership: &'a Membership,
    leader: NodeId,
    /// The nodes whose replicas are up, have the data and follow this leader.
    working: BTreeSet<NodeId>,
    /// The nodes that should not be made leader, because of a slow disk or damaged pages.
    impaired: BTreeSet<NodeId>,
    is_backup_behind: bool,
}

impl<'a> GroupView<'a> {
    fn new(
        shard: u32,
        membership: &'a Membership,
        leader: &ReplicaStatus,
        heartbeats: &Heartbeats,
    ) -> Self {
        let status = |member: &Member| heartbeats.status(shard, member.id);
        let working = membership.members.iter().filter(|member| {
            heartbeats.is_up(member.node())
                && status(member).is_some_and(|it| it.is_working && it.leader == leader.leader)
        });
        let impaired = membership.members.iter().filter(|member| {
            heartbeats.is_slow(member.node())
                || status(member).is_some_and(|it| it.sender.health.has_damage)
        });
        Self {
            shard,
            membership,
            leader: node_of(leader.member),
            working: working.map(Member::node).collect(),
            impaired: impaired.map(Member::node).collect(),
            is_backup_behind: leader.is_backup_behind,
        }
    }

    fn role(&self, node: NodeId) -> Option<Role> {
        self.membership.on_node(node).map(|member| member.role)
    }

    fn voters(&self) -> impl Iterator<Item = NodeId> + use<'a> {
        self.membership.voters().map(Member::node)
    }

    /// Whether `node` is a voter, or will be one once it has caught up.
    fn has_vote(&self, node: NodeId) -> bool {
        matches!(self.role(node), Some(Role::Voter | Role::Joining))
    }

    fn is_catching_up(&self, node: NodeId) -> bool {
        match self.role(node) {
            Some(Role::Joining) => true,
            Some(Role::Replica) => !self.working.contains(&node),
            _ => false,
        }
    }

    fn appoint(&self, successor: NodeId) -> BalancerStep {
        BalancerStep {
            shard: self.shard,
            request: LeaderRequest::Appoint(successor),
        }
    }
}

/// The cluster at one moment, as the heartbeats show it.
pub(super) struct Balancer<'a> {
    /// Shard 0's membership, which lists every node.
    nodes: &'a Membership,
    heartbeats: &'a Heartbeats,
    rebuild_ticks: u64,
    /// The nodes whose disks have failed or been full recently.
    with_disk_trouble: BTreeSet<NodeId>,
    groups: Vec<GroupView<'a>>,
}

impl<'a> Balancer<'a> {
    pub fn new(nodes: &'a Membership, heartbeats: &'a Heartbeats, rebuild_ticks: u64) -> Self {
        let group = |(shard, leader): (u32, &'a ReplicaStatus)| {
            let membership = match shard {
                0 => nodes,
                _ if shard < nodes.shard_count() => leader.membership.as_deref()?,
                _ => return None,
            };
            Some(GroupView::new(shard, membership, leader, heartbeats))
        };
        Self {
            nodes,
            heartbeats,
            rebuild_ticks,
            with_disk_trouble: nodes
                .nodes()
                .filter(|&node| heartbeats.has_disk_trouble(node))
                .collect(),
            groups: heartbeats.leaders().into_iter().filter_map(group).collect(),
        }
    }

    pub fn nodes_up(&self) -> BTreeSet<NodeId> {
        self.nodes
            .nodes()
            .filter(|&node| self.is_up(node))
            .collect()
    }

    /// The membership epoch and the leader of `shard`. Every step changes one of the two.
    pub fn epoch_and_leader(&self, shard: u32) -> Option<(u64, NodeId)> {
        let group = self.groups.iter().find(|group| group.shard == shard)?;
        Some((group.membership.epoch, group.leader))
    }

    /// Whether nothing is left to do. A step that only waits for a disk, a backup or a voter that is up to recover
    /// counts as left to do.
    pub fn has_nothing_to_do(mut self) -> bool {
        let up = self.nodes_up();
        self.with_disk_trouble.clear();
        for group in &mut self.groups {
            let voters_up = group.voters().filter(|node| up.contains(node));
            group.working.extend(voters_up);
            group.impaired.clear();
            group.is_backup_behind = false;
        }
        let has_step =
            || self.next_repair(|_| true).is_some() || self.next_improvement(|_| true).is_some();
        self.is_stable() && !(self.nodes.is_managed() && has_step())
    }

    /// A step that must be taken, in one of the shards for which `may_change` holds.
    pub fn next_repair(&self, may_change: impl Fn(u32) -> bool) -> Option<BalancerStep> {
        let groups = || self.groups.iter().filter(|group| may_change(group.shard));
        groups()
            .find_map(|group| {
                self.remove_unwanted(group)
                    .or_else(|| self.add_voter(group))
            })
            .or_else(|| groups().find_map(|group| self.add_read_replica(group)))
            .or_else(|| self.remove_drained_node().filter(|_| may_change(0)))
    }

    /// A step that makes the load more even. Shard 0 is the last choice, since it directs the moves of databases.
    pub fn next_improvement(&self, may_change: impl Fn(u32) -> bool) -> Option<BalancerStep> {
        if !self.is_stable() {
            return None;
        }
        let groups = self.groups.iter().rev();
        let groups =
            Vec::from_iter(groups.filter(|it| may_change(it.shard) && !it.is_backup_behind));
        self.even_out_voters(&groups)
            .or_else(|| self.even_out_leaders(&groups))
    }

    fn is_up(&self, node: NodeId) -> bool {
        self.heartbeats.is_up(node)
    }

    fn is_silent_for(&self, ticks: u64, node: NodeId) -> bool {
        !self.is_up(node) && self.heartbeats.silent_ticks(node) >= ticks
    }

    /// The node's entry in shard 0, unless it has been silent for so long that its replicas are rebuilt elsewhere.
    fn living(&self, node: NodeId) -> Option<&Member> {
        let is_dead = self.is_silent_for(self.rebuild_ticks, node);
        self.nodes.on_node(node).filter(|_| !is_dead)
    }

    fn may_vote(&self, node: NodeId) -> bool {
        self.living(node).is_some_and(Member::may_vote)
    }

    fn is_read_replica(&self, node: NodeId) -> bool {
        let is_one = |member: &Member| member.role == Role::Replica && !member.is_leaving;
        self.living(node).is_some_and(is_one)
    }

    /// The nodes that can be given a vote now.
    fn available(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.nodes().filter(|&node| {
            self.may_vote(node) && self.is_up(node) && !self.with_disk_trouble.contains(&node)
        })
    }

    fn vote_count(&self, node: NodeId) -> usize {
        self.groups
            .iter()
            .filter(|group| group.has_vote(node))
            .count()
    }

    fn leader_count(&self, node: NodeId) -> usize {
        self.groups
            .iter()
            .filter(|group| group.leader == node)
            .count()
    }

    /// A node that is catching up in one shard is given no other, since it receives one snapshot at a time.
    fn is_catching_up(&self, node: NodeId) -> bool {
        self.is_up(node) && self.groups.iter().any(|group| group.is_catching_up(node))
    }

    fn has_all_leaders(&self) -> bool {
        self.groups.len() == self.nodes.shard_count() as usize
    }

    fn is_stable(&self) -> bool {
        self.has_all_leaders() && !self.nodes.nodes().any(|node| self.is_catching_up(node))
    }

    fn assign(&self, group: &GroupView<'_>, node: NodeId, role: Option<Role>) -> BalancerStep {
        let takes_vote = group.role(node) == Some(Role::Voter);
        assert!(
            !takes_vote || group.voters().count() > self.nodes.wanted_voters(),
            "invariant 8"
        );
        let epoch = group.membership.epoch;
        BalancerStep {
            shard: group.shard,
            request: LeaderRequest::Change(MembershipChange::Assign { node, role, epoch }),
        }
    }

    /// Removes a member that will not catch up or is no longer a read replica, or else a surplus voter.
    fn remove_unwanted(&self, group: &GroupView<'_>) -> Option<BalancerStep> {
        let is_useless = |&node: &NodeId| match group.role(node) {
            Some(Role::Joining) => {
                !self.may_vote(node)
                    || self.is_silent_for(AWAY_TICKS, node)
                    || self.with_disk_trouble.contains(&node)
            }
            Some(Role::Replica) => group.shard != 0 && !self.is_read_replica(node),
            _ => false,
        };
        let useless = group.membership.nodes().find(is_useless);
        let node = useless.or_else(|| self.surplus_voter(group))?;
        // Every node keeps shard 0, and a read replica keeps every shard.
        let role = match group.shard {
            0 => Some(Role::Learner),
            _ => self.is_read_replica(node).then_some(Role::Replica),
        };
        Some(self.assign(group, node, role))
    }

    /// The voter that `group` can best do without, if it has more than it should.
    fn surplus_voter(&self, group: &GroupView<'_>) -> Option<NodeId> {
        let wanted = self.nodes.wanted_voters();
        let eligible = group.voters().filter(|&node| self.may_vote(node)).count();
        if group.voters().count() <= wanted || eligible < wanted {
            return None;
        }
        group.voters().max_by_key(|&node| {
            let is_down = !group.working.contains(&node);
            (
                !self.may_vote(node),
                is_down,
                self.vote_count(node),
                node != group.leader,
            )
        })
    }

    /// Adds the least loaded node to a group that has too few voters.
    fn add_voter(&self, group: &GroupView<'_>) -> Option<BalancerStep> {
        let members = group.membership.nodes();
        let voters = members.filter(|&node| group.has_vote(node) && self.may_vote(node));
        if voters.count() >= self.nodes.wanted_voters() {
            return None;
        }
        let candidates = self
            .available()
            .filter(|&node| !group.has_vote(node) && !self.is_catching_up(node));
        let node = candidates.min_by_key(|&node| self.vote_count(node))?;
        Some(self.assign(group, node, Some(Role::Joining)))
    }

    fn add_read_replica(&self, group: &GroupView<'_>) -> Option<BalancerStep> {
        let node = self.nodes.nodes().find(|&node| {
            self.is_read_replica(node)
                && self.is_up(node)
                && group.role(node).is_none()
                && !self.is_catching_up(node)
        })?;
        Some(self.assign(group, node, Some(Role::Replica)))
    }

    /// Removes a leaving node from shard 0 once no other shard has it. Shard 0 must be last, since the other nodes
    /// accept no connection from a node that it has removed.
    fn remove_drained_node(&self) -> Option<BalancerStep> {
        if !self.has_all_leaders() {
            return None;
        }
        let (first, others) = self.groups.split_first()?;
        let leaving = self.nodes.members.iter().filter(|member| member.is_leaving);
        let node = leaving.map(Member::node).find(|&node| {
            !first.has_vote(node) && others.iter().all(|group| group.role(node).is_none())
        })?;
        Some(self.assign(first, node, None))
    }

    /// Adds the least loaded node to a group. [`Balancer::remove_unwanted`] then removes the group's busiest voter.
    fn even_out_voters(&self, groups: &[&GroupView<'_>]) -> Option<BalancerStep> {
        let loads = BTreeMap::from_iter(self.available().map(|node| (node, self.vote_count(node))));
        let (&idlest, &least) = loads.iter().min_by_key(|(_, load)| **load)?;
        let highest_load =
            |group: &GroupView<'_>| group.voters().filter_map(|node| loads.get(&node)).max();
        // In a group with a voter down, that voter would be the one to be removed, whatever its load.
        let candidates = groups.iter().filter(|group| {
            !group.has_vote(idlest) && group.voters().all(|node| group.working.contains(&node))
        });
        let group = candidates.min_by_key(|group| Reverse(highest_load(group)))?;
        (*highest_load(group)? > least + 1).then(|| self.assign(group, idlest, Some(Role::Joining)))
    }

    /// The working voters that have the highest priority. An impaired leader is not ruled out here, since it decides
    /// for itself whether another voter would do better.
    fn eligible_leaders(&self, group: &GroupView<'_>) -> Vec<NodeId> {
        let mut eligible = Vec::from_iter(group.voters().filter(|&node| {
            group.working.contains(&node)
                && self.may_vote(node)
                && (node == group.leader || !group.impaired.contains(&node))
        }));
        // A node whose volume is full would only hand the shard over again.
        let rank = |node| {
            let priority = self.nodes.on_node(node).map(|member| member.priority);
            (!self.with_disk_trouble.contains(&node), priority)
        };
        let highest = eligible.iter().map(|&node| rank(node)).max();
        eligible.retain(|&node| Some(rank(node)) == highest);
        eligible
    }

    fn even_out_leaders(&self, groups: &[&GroupView<'_>]) -> Option<BalancerStep> {
        for group in groups {
            let eligible = self.eligible_leaders(group);
            if group.working.contains(&group.leader) && !eligible.contains(&group.leader) {
                let idlest = eligible
                    .into_iter()
                    .min_by_key(|&node| self.leader_count(node));
                return Some(group.appoint(idlest?));
            }
        }
        let mut nodes = Vec::from_iter(self.available());
        nodes.sort_by_key(|&node| Reverse(self.leader_count(node)));
        nodes
            .into_iter()
            .find_map(|busy| self.relieve(busy, groups))
    }

    /// A busy node may share no shard with an idle one. So this searches, breadth first, for a chain of handovers
    /// from `busy` to a node that leads at least two shards fewer, and returns the last handover of the chain.
    fn relieve(&self, busy: NodeId, groups: &[&GroupView<'_>]) -> Option<BalancerStep> {
        let mut seen = BTreeSet::from([busy]);
        let mut queue = VecDeque::from([busy]);
        while let Some(node) = queue.pop_front() {
            for group in groups.iter().filter(|group| group.leader == node) {
                let successors = self.eligible_leaders(group).into_iter();
                for successor in successors.filter(|&successor| seen.insert(successor)) {
                    if self.leader_count(successor) + 1 < self.leader_count(busy) {
                        return Some(group.appoint(successor));
                    }
                    queue.push_back(successor);
                }
            }
        }
        None
    }
}
