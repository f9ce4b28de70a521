//! Chooses the next step towards the same number of votes, and of leaders, on every node.
//!
//! A replica moves in three: a new member is filled, it gets its vote, and then another loses its own. So a
//! group never has fewer working voters for having been balanced (invariant 8).

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::{LeaderRequest, Member, Membership, MembershipChange, NodeId, Role, node_of};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Presence {
    Up,
    Silent,
    /// Silent for so long that filling it is given up.
    Away,
    /// Silent for so long that its replicas are rebuilt elsewhere, or not in the cluster.
    Dead,
}

/// A shard that has a leader.
pub(super) struct Group<'a> {
    pub shard: u32,
    pub membership: &'a Membership,
    pub leader: NodeId,
    /// The nodes whose copies are up and sound.
    pub fit: BTreeSet<NodeId>,
    /// The nodes that are not to be made its leader, for a slow disk or damaged pages.
    pub impaired: BTreeSet<NodeId>,
    pub is_backup_behind: bool,
}

pub(super) struct Outlook<'a> {
    /// Shard 0's roster.
    pub nodes: &'a Membership,
    pub presence: BTreeMap<NodeId, Presence>,
    /// The nodes whose disks have failed them lately.
    pub troubled: BTreeSet<NodeId>,
    pub groups: Vec<Group<'a>>,
}

impl Group<'_> {
    fn assign(&self, node: NodeId, role: Option<Role>) -> (u32, LeaderRequest) {
        let epoch = self.membership.epoch;
        (
            self.shard,
            LeaderRequest::Change(MembershipChange::Assign { node, role, epoch }),
        )
    }

    fn role(&self, node: NodeId) -> Option<Role> {
        self.membership.on_node(node).map(|member| member.role)
    }

    fn voters(&self) -> impl Iterator<Item = NodeId> {
        self.membership.voters().map(|voter| node_of(voter.id))
    }

    fn has_vote(&self, node: NodeId) -> bool {
        matches!(self.role(node), Some(Role::Voter | Role::Joining))
    }

    /// Whether `node` has yet to catch up.
    fn is_filling(&self, node: NodeId) -> bool {
        match self.role(node) {
            Some(Role::Joining) => true,
            Some(Role::Replica) => !self.fit.contains(&node),
            _ => false,
        }
    }
}

impl Outlook<'_> {
    fn presence(&self, node: NodeId) -> Presence {
        self.presence.get(&node).copied().unwrap_or(Presence::Dead)
    }

    fn may_vote(&self, node: NodeId) -> bool {
        self.nodes.member(node).is_some_and(Member::may_vote)
            && self.presence(node) != Presence::Dead
    }

    fn is_read_replica(&self, node: NodeId) -> bool {
        let is_one = |member: &Member| member.role == Role::Replica && !member.is_leaving;
        self.nodes.member(node).is_some_and(is_one) && self.presence(node) != Presence::Dead
    }

    /// The nodes that can be given a vote now.
    fn available(&self) -> impl Iterator<Item = NodeId> {
        let nodes = self.nodes.members.iter().map(|member| member.id);
        nodes.filter(|&node| {
            self.may_vote(node)
                && self.presence(node) == Presence::Up
                && !self.troubled.contains(&node)
        })
    }

    fn votes(&self, node: NodeId) -> usize {
        self.groups
            .iter()
            .filter(|group| group.has_vote(node))
            .count()
    }

    /// A node receives one snapshot at a time.
    fn is_filling(&self, node: NodeId) -> bool {
        self.presence(node) == Presence::Up
            && self.groups.iter().any(|group| group.is_filling(node))
    }

    /// What `node` is to `group` when it has no vote there.
    fn role_without_vote(&self, group: &Group<'_>, node: NodeId) -> Option<Role> {
        match group.shard {
            0 => Some(Role::Learner),
            _ => self.is_read_replica(node).then_some(Role::Replica),
        }
    }

    /// As it will be once disks, backups and voters that are up have recovered. A step that waits for those has yet
    /// to be taken.
    pub fn without_delays(mut self) -> Self {
        self.troubled.clear();
        for group in &mut self.groups {
            let is_up = |node: &NodeId| self.presence.get(node) == Some(&Presence::Up);
            let voters = Vec::from_iter(group.voters().filter(is_up));
            group.fit.extend(voters);
            group.impaired.clear();
            group.is_backup_behind = false;
        }
        self
    }

    /// Whether every shard has a leader, and no replica is on its way.
    pub fn is_still(&self) -> bool {
        self.groups.len() == self.nodes.shard_count() as usize
            && !self
                .nodes
                .members
                .iter()
                .any(|member| self.is_filling(member.id))
    }

    /// What must be done. It leaves the `shunned` shards alone.
    pub fn next_repair(&self, shunned: &impl Fn(u32) -> bool) -> Option<(u32, LeaderRequest)> {
        let groups = || self.groups.iter().filter(|group| !shunned(group.shard));
        let repair =
            groups().find_map(|group| self.dismiss(group).or_else(|| self.fill_vacancy(group)));
        let repair = repair.or_else(|| groups().find_map(|group| self.serve_read_replicas(group)));
        repair.or_else(|| self.finish_leaving().filter(|_| !shunned(0)))
    }

    /// What would make the load more even. Shard 0 is the last choice, since it directs the moves of databases.
    pub fn next_improvement(&self, shunned: &impl Fn(u32) -> bool) -> Option<(u32, LeaderRequest)> {
        let groups = Vec::from_iter(
            self.groups
                .iter()
                .rev()
                .filter(|group| !shunned(group.shard) && !group.is_backup_behind),
        );
        self.is_still().then(|| {
            self.even_votes(&groups)
                .or_else(|| self.even_leaders(&groups))
        })?
    }

    fn dismiss(&self, group: &Group<'_>) -> Option<(u32, LeaderRequest)> {
        let nodes = group
            .membership
            .members
            .iter()
            .map(|member| (node_of(member.id), member.role));
        let mut useless = nodes.filter(|&(node, role)| match role {
            Role::Joining => {
                !self.may_vote(node)
                    || self.presence(node) >= Presence::Away
                    || self.troubled.contains(&node)
            }
            Role::Replica => group.shard != 0 && !self.is_read_replica(node),
            Role::Voter | Role::Learner => false,
        });
        let wanted = self.nodes.wanted_voters();
        let has_surplus = group.voters().count() > wanted
            && group.voters().filter(|&node| self.may_vote(node)).count() >= wanted;
        let dispensability = |&node: &NodeId| {
            (
                !self.may_vote(node),
                !group.fit.contains(&node),
                self.votes(node),
                node != group.leader,
            )
        };
        let surplus = || {
            group
                .voters()
                .filter(|_| has_surplus)
                .max_by_key(dispensability)
        };
        let node = useless.next().map(|(node, _)| node).or_else(surplus)?;
        Some(group.assign(node, self.role_without_vote(group, node)))
    }

    fn fill_vacancy(&self, group: &Group<'_>) -> Option<(u32, LeaderRequest)> {
        let members = group
            .membership
            .members
            .iter()
            .map(|member| node_of(member.id));
        let filled = members
            .filter(|&node| group.has_vote(node) && self.may_vote(node))
            .count();
        let candidates = self.available().filter(|&node| !group.has_vote(node));
        let candidates = candidates
            .filter(|&node| filled < self.nodes.wanted_voters() && !self.is_filling(node));
        let node = candidates.min_by_key(|&node| self.votes(node))?;
        Some(group.assign(node, Some(Role::Joining)))
    }

    fn serve_read_replicas(&self, group: &Group<'_>) -> Option<(u32, LeaderRequest)> {
        let lacks_it = |&node: &NodeId| {
            self.is_read_replica(node)
                && self.presence(node) == Presence::Up
                && group.role(node).is_none()
                && !self.is_filling(node)
        };
        let node = self
            .nodes
            .members
            .iter()
            .map(|member| member.id)
            .find(lacks_it)?;
        Some(group.assign(node, Some(Role::Replica)))
    }

    /// Shard 0 is the last to let a node go, since the others then take no more connections from it.
    fn finish_leaving(&self) -> Option<(u32, LeaderRequest)> {
        let (first, others) = self.groups.split_first()?;
        let is_free = |member: &&Member| {
            member.is_leaving
                && !first.has_vote(member.id)
                && others.iter().all(|group| group.role(member.id).is_none())
        };
        let knows_all = self.groups.len() == self.nodes.shard_count() as usize;
        let leaver = self
            .nodes
            .members
            .iter()
            .filter(|_| knows_all)
            .find(is_free)?;
        Some(first.assign(leaver.id, None))
    }

    /// Only adds. The surplus is then taken from the group's busiest voter.
    fn even_votes(&self, groups: &[&Group<'_>]) -> Option<(u32, LeaderRequest)> {
        let loads = BTreeMap::from_iter(self.available().map(|node| (node, self.votes(node))));
        let (&idlest, &least) = loads.iter().min_by_key(|(_, load)| **load)?;
        let busiest = |group: &Group<'_>| {
            group
                .voters()
                .filter_map(|node| loads.get(&node))
                .max()
                .copied()
        };
        // With a voter down, it would be that one whose place is taken.
        let open = groups.iter().filter(|group| {
            !group.has_vote(idlest) && group.voters().all(|node| group.fit.contains(&node))
        });
        let group = open.min_by_key(|group| Reverse(busiest(group)))?;
        (busiest(group)? > least + 1).then(|| group.assign(idlest, Some(Role::Joining)))
    }

    /// Who may lead: those of the fit voters that have the highest priority. An impaired leader decides for itself
    /// whether another would do better.
    fn heirs(&self, group: &Group<'_>) -> Vec<NodeId> {
        let priority = |node| self.nodes.member(node).map(|member| member.priority);
        let mut fit = Vec::from_iter(
            group
                .voters()
                .filter(|&node| group.fit.contains(&node) && self.may_vote(node))
                .filter(|&node| node == group.leader || !group.impaired.contains(&node)),
        );
        // A node whose volume is full would only hand the shard on.
        let is_sound = |node: &NodeId| !self.troubled.contains(node);
        if fit.iter().any(is_sound) {
            fit.retain(is_sound);
        }
        let highest = fit.iter().map(|&node| priority(node)).max();
        fit.into_iter()
            .filter(|&node| Some(priority(node)) == highest)
            .collect()
    }

    /// A busy node may share no shard with an idle one, so it looks for a chain of handovers, and makes the last.
    fn even_leaders(&self, groups: &[&Group<'_>]) -> Option<(u32, LeaderRequest)> {
        let load = |node: NodeId| {
            self.groups
                .iter()
                .filter(|group| group.leader == node)
                .count()
        };
        let appoint =
            |group: &Group<'_>, successor| Some((group.shard, LeaderRequest::Appoint(successor)));
        for group in groups {
            let heirs = self.heirs(group);
            if group.fit.contains(&group.leader) && !heirs.contains(&group.leader) {
                return appoint(group, heirs.into_iter().min_by_key(|&node| load(node))?);
            }
        }
        let mut nodes = Vec::from_iter(self.available());
        nodes.sort_by_key(|&node| Reverse(load(node)));
        for busy in nodes {
            let (mut seen, mut queue) = (BTreeSet::from([busy]), VecDeque::from([busy]));
            while let Some(node) = queue.pop_front() {
                for group in groups.iter().filter(|group| group.leader == node) {
                    for successor in self
                        .heirs(group)
                        .into_iter()
                        .filter(|&successor| seen.insert(successor))
                    {
                        if load(successor) + 1 < load(busy) {
                            return appoint(group, successor);
                        }
                        queue.push_back(successor);
                    }
                }
            }
        }
        None
    }
}
