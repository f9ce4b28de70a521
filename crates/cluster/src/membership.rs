//! Who is in a Raft group, and the changes that can be made to that.
//!
//! Each membership entry in a shard's log holds the whole membership. Shard 0's lists every node of the cluster, and
//! is the only one with names, addresses, the [`Layout`] and a cluster version that rises.

use std::collections::BTreeSet;

use dolerite_store::{COUNT_LIMIT, LogIndex, Shard};
use serde::{Deserialize, Serialize};

use crate::error::refused;
use crate::ids::{epoch_of, member_added_in};
use crate::{
    ClusterVersion, Error, Layout, MemberId, NodeId, Result, member_of, node_of, tagged_enum,
};

/// The first byte of an encoded membership.
const FORMAT: u8 = 2;
/// Release 0.1.0 wrote this format, which lacks the cluster version.
const FORMAT_WITHOUT_VERSION: u8 = 1;
const MAX_NAME_LENGTH: usize = 63;
const MAX_MEMBERS: usize = 64;
/// How many removed nodes are remembered, so that they can be told. An earlier one is ignored without being told.
const REMOVED_KEPT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Voter,
    /// A member that becomes a voter once it has caught up, so that it never delays commits.
    Joining,
    /// A read replica, which has every shard and no vote.
    Replica,
    /// A node that has shard 0, as every node does, but is not among that shard's voters.
    Learner,
}

tagged_enum! { Role {
    0 => Voter, since ClusterVersion::V2;
    1 => Joining, since ClusterVersion::V2;
    2 => Replica, since ClusterVersion::V2;
    3 => Learner, since ClusterVersion::V2;
}}

impl Role {
    /// The name that operators see.
    pub fn name(self) -> &'static str {
        match self {
            Self::Voter => "voter",
            Self::Joining => "joining",
            Self::Replica => "replica",
            Self::Learner => "learner",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: MemberId,
    pub name: String,
    pub address: String,
    pub role: Role,
    /// A leader hands over to a healthy voter that has a higher priority.
    pub priority: u32,
    /// The node will be removed once its replicas have moved to other nodes.
    pub is_leaving: bool,
}

impl Member {
    /// A member without a name or an address.
    pub fn new(id: MemberId, role: Role) -> Self {
        Self {
            id,
            name: String::new(),
            address: String::new(),
            role,
            priority: 0,
            is_leaving: false,
        }
    }

    pub fn node(&self) -> NodeId {
        node_of(self.id)
    }

    /// Whether the balancer may make this member's node a voter.
    pub fn may_vote(&self) -> bool {
        self.role != Role::Replica && !self.is_leaving
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// The cluster version. It comes first, so that a release can read it from a later release's format.
    pub version: ClusterVersion,
    pub cluster: u64,
    /// The index of the entry that founded or last recovered the group. Earlier entries reach other nodes only as
    /// part of a Raft snapshot.
    pub founded_at: LogIndex,
    /// Rises with each change.
    pub epoch: u64,
    /// The members, sorted by name.
    pub members: Vec<Member>,
    /// The ids and names of the nodes that were removed most recently.
    pub removed: Vec<(NodeId, String)>,
    /// Only shard 0's membership has a layout.
    pub layout: Option<Layout>,
}

/// A change to a membership. Repeating one does no harm, so it can be retried when its outcome is unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MembershipChange {
    /// Adds a node, which replaces a silent member of the same name if there is one. The version is the newest
    /// that the node supports.
    Join(Member, ClusterVersion),
    Remove(String),
    SetVoting(String, bool),
    SetPriority(String, u32),
    /// Sets the number of shards, or of voters in each. `None` keeps the present number.
    Resize {
        shards: Option<u32>,
        replicas: Option<u8>,
    },
    /// The balancer gives a node a role in the group, or removes it. This is refused unless the membership still
    /// has the `epoch` that the balancer saw.
    Assign {
        node: NodeId,
        role: Option<Role>,
        epoch: u64,
    },
}

tagged_enum! { MembershipChange {
    0 => Join(member, newest), since ClusterVersion::V2;
    1 => Remove(name), since ClusterVersion::V2;
    2 => SetVoting(name, votes), since ClusterVersion::V2;
    3 => SetPriority(name, priority), since ClusterVersion::V2;
    4 => Resize { shards, replicas }, since ClusterVersion::V2;
    5 => Assign { node, role, epoch }, since ClusterVersion::V2;
}}

pub fn check_node_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:[]".contains(&byte);
    if (1..=MAX_NAME_LENGTH).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    refused(format!(
        "\"{name:.128}\" is not a node name: use up to {MAX_NAME_LENGTH} ASCII letters, digits, '_', \
         '-', '.' and ':'"
    ))
}

impl Membership {
    /// A membership to [found](crate::found) a group with.
    pub fn new(cluster: u64, members: Vec<Member>, layout: Option<Layout>) -> Self {
        Self {
            version: ClusterVersion::V2,
            cluster,
            founded_at: LogIndex::MIN,
            epoch: 0,
            members,
            removed: Vec::new(),
            layout,
        }
    }

    /// The newest membership that `shard` has applied.
    pub fn of(shard: &Shard) -> Result<Option<Self>> {
        let entry = shard.state_machine().membership();
        entry.map(|entry| Self::decode(&entry.payload)).transpose()
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![FORMAT]).expect("writing to a vector cannot fail")
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let membership: Option<Self> = match bytes {
            [FORMAT, body @ ..] => postcard::from_bytes(body).ok(),
            [FORMAT_WITHOUT_VERSION, body @ ..] => postcard::to_stdvec(&ClusterVersion::V2)
                .and_then(|version| postcard::from_bytes(&[&version, body].concat()))
                .ok(),
            _ => None,
        };
        let Some(membership) = membership else {
            return refused("the list of members needs a newer Dolerite");
        };
        if u64::from(membership.founded_at).max(membership.epoch) >= COUNT_LIMIT {
            return refused("the list of members is damaged");
        }
        Ok(membership)
    }

    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn on_node(&self, node: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.node() == node)
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.members.iter().map(Member::node)
    }

    pub fn shard_count(&self) -> u32 {
        self.layout.as_ref().map_or(1, Layout::shard_count)
    }

    /// Whether the balancer chooses the voters. Otherwise every node votes that is not a read replica.
    pub fn is_managed(&self) -> bool {
        self.layout.as_ref().and_then(Layout::replicas).is_some()
    }

    pub fn voters(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|it| it.role == Role::Voter)
    }

    pub fn is_voter(&self, id: MemberId) -> bool {
        self.voters().any(|voter| voter.id == id)
    }

    /// Whether `node` has been removed from the cluster. Only shard 0's membership can tell.
    pub fn has_removed(&self, node: NodeId) -> bool {
        self.removed.iter().any(|(removed, _)| *removed == node)
    }

    /// Whether `member` was once in the group and is no longer, as opposed to being added by a later membership.
    pub fn has_dropped(&self, member: MemberId) -> bool {
        match self.layout {
            Some(_) => self.has_removed(node_of(member)),
            None => self.epoch >= epoch_of(member) && self.member(member).is_none(),
        }
    }

    pub fn named(&self, name: &str) -> Result<&Member> {
        let found = self.members.iter().find(|member| member.name == name);
        found.ok_or_else(|| {
            let names = Vec::from_iter(self.members.iter().map(|member| &*member.name));
            let names = names.join(", ");
            Error::Refused(format!(
                "no node is named \"{name:.128}\"; there are {names}"
            ))
        })
    }

    /// A copy in which `edit` has been applied to one member.
    pub(crate) fn with_member(&self, id: MemberId, edit: impl FnOnce(&mut Member)) -> Self {
        let mut next = self.clone();
        if let Some(member) = next.members.iter_mut().find(|member| member.id == id) {
            edit(member);
        }
        next
    }

    /// Panics unless `next` may follow this membership in the log.
    pub(crate) fn assert_may_precede(&self, next: &Self) {
        let voters = |all: &Self| BTreeSet::from_iter(all.voters().map(|voter| voter.id));
        let changed = &voters(self) ^ &voters(next);
        assert!(changed.len() <= 1, "invariant 6: {changed:?} all change");
        assert!(next.version >= self.version, "invariant 11");
    }

    /// The membership that `change` leads to. `is_up` says whether a member has been heard from recently.
    pub(crate) fn after(
        &self,
        change: &MembershipChange,
        is_up: impl Fn(MemberId) -> bool,
    ) -> Result<Self> {
        use MembershipChange::*;
        let next = match change {
            // The version may have risen since the node's handshake. As a member it could never connect, and would
            // hold up every later rise.
            Join(_, newest) if *newest < self.version => {
                return refused(format!(
                    "the cluster is at version {}, and this node supports none above {newest}; upgrade this \
                     node, or raise its --max-cluster-version",
                    self.version
                ));
            }
            Join(member, _) => self.after_join(member, &is_up)?,
            Remove(name) => self.after_removal(name)?,
            SetVoting(name, votes) => self.with_member(self.named(name)?.id, |member| {
                member.role = match (votes, member.role) {
                    (true, Role::Voter) => Role::Voter,
                    (true, Role::Replica | Role::Learner) if self.is_managed() => Role::Learner,
                    (true, _) => Role::Joining,
                    (false, _) => Role::Replica,
                };
            }),
            SetPriority(name, priority) => {
                self.with_member(self.named(name)?.id, |member| member.priority = *priority)
            }
            Resize { shards, replicas } => {
                self.resized(*shards, *replicas, |node| is_up(member_of(node)))?
            }
            Assign { node, role, epoch } if *epoch == self.epoch => self.assigned(*node, *role),
            Assign { .. } => return refused("the group has changed meanwhile"),
        };
        let voters = next.voters().count();
        let up = next.voters().filter(|voter| is_up(voter.id)).count();
        if voters == 0 || !next.members.iter().any(Member::may_vote) {
            return refused("that would leave the cluster with no voter");
        }
        if voters < self.voters().count() && 2 * up <= voters {
            return Err(Error::Unavailable(format!(
                "that would leave {voters} voters, of which only {up} can be reached"
            )));
        }
        Ok(next)
    }

    fn assigned(&self, node: NodeId, role: Option<Role>) -> Self {
        match (self.on_node(node), role) {
            (Some(member), Some(role)) => self.with_member(member.id, |member| member.role = role),
            (Some(member), None) => self.without(member),
            (None, Some(role)) if self.layout.is_none() => {
                let mut next = self.clone();
                let id = member_added_in(node, self.epoch + 1);
                next.members.push(Member::new(id, role));
                next
            }
            (None, _) => self.clone(),
        }
    }

    fn after_join(&self, new: &Member, is_up: impl Fn(MemberId) -> bool) -> Result<Self> {
        check_node_name(&new.name)?;
        if self.member(new.id).is_some() {
            return Ok(self.clone());
        }
        if self.has_removed(new.node()) || new.role == Role::Voter {
            return refused("it was removed; empty its data folder to let it join as a new node");
        }
        let mut new = new.clone();
        let mut next = match self.named(&new.name) {
            Ok(old) if is_up(old.id) => {
                let message = format!("a running node is already named \"{}\" (--node)", old.name);
                return Err(Error::Unavailable(message));
            }
            Ok(old) => {
                new.priority = old.priority;
                self.without(old)
            }
            Err(_) if self.members.len() >= MAX_MEMBERS => {
                return refused(format!("a cluster has at most {MAX_MEMBERS} nodes"));
            }
            Err(_) => self.clone(),
        };
        if new.role == Role::Joining && self.is_managed() {
            new.role = Role::Learner;
        }
        next.members.push(new);
        next.members.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(next)
    }

    fn after_removal(&self, name: &str) -> Result<Self> {
        match self.named(name) {
            Ok(member) if self.is_managed() => {
                Ok(self.with_member(member.id, |member| member.is_leaving = true))
            }
            Ok(member) => Ok(self.without(member)),
            Err(_) if self.removed.iter().any(|(_, removed)| removed == name) => Ok(self.clone()),
            Err(unknown) => Err(unknown),
        }
    }

    fn without(&self, member: &Member) -> Self {
        let mut next = self.clone();
        next.members.retain(|other| other.id != member.id);
        // Other shards need no list, since the epoch in a member's id shows whether it was dropped.
        if self.layout.is_some() {
            next.removed.push((member.node(), member.name.clone()));
        }
        let surplus = next.removed.len().saturating_sub(REMOVED_KEPT);
        next.removed.drain(..surplus);
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_cannot_join_after_a_rise_that_it_is_too_old_for() {
        let member = |node: u64, role| Member {
            name: format!("n{node}"),
            ..Member::new(member_of(node.into()), role)
        };
        let risen = Membership {
            version: 3.into(),
            ..Membership::new(1, vec![member(1, Role::Voter)], None)
        };
        let join = |newest: u16| {
            let change = MembershipChange::Join(member(2, Role::Joining), newest.into());
            risen.after(&change, |_| true)
        };
        let error = join(2).unwrap_err().to_string();
        assert!(error.contains("upgrade this node"), "{error}");
        assert_eq!(join(3).unwrap().members.len(), 2);
    }
}
