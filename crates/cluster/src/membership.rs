//! Who is in a group. Each membership entry of a shard's log holds the whole roster. Shard 0's has every node
//! of the cluster, and only it has names and addresses.

use dolerite_store::{COUNT_LIMIT, Shard};
use serde::{Deserialize, Serialize};

use crate::error::refused;
use crate::{Error, Layout, Result};

/// A node's is random, never 0, and has none of the [`EPOCH_BITS`]. A member of a shard other than 0 has its
/// node's, with the edition of the roster that took it in (invariant 5).
pub type NodeId = u64;

pub const EPOCH_BITS: NodeId = (1 << 24) - 1;

pub fn node_of(member: NodeId) -> NodeId {
    member & !EPOCH_BITS
}

const FORMAT: u8 = 1;
const MAX_NAME_LENGTH: usize = 63;
const MAX_MEMBERS: usize = 64;
/// A node removed longer ago than this many others is no longer told so. It is still ignored.
const REMOVED_KEPT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Voter,
    /// It becomes a voter once it has caught up, so that it never holds up commits.
    Joining,
    /// A read replica, which has every shard and no vote.
    Replica,
    /// It has shard 0, as every node does, while other nodes vote on it.
    Learner,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    pub name: String,
    pub address: String,
    pub role: Role,
    /// A leader hands over to a healthy voter that has a higher one.
    pub priority: u32,
    /// It is removed once its replicas have moved.
    pub is_leaving: bool,
}

impl Member {
    /// One without a name or an address.
    pub fn new(id: NodeId, role: Role) -> Self {
        Self {
            id,
            name: String::new(),
            address: String::new(),
            role,
            priority: 0,
            is_leaving: false,
        }
    }

    /// Whether its node may be given votes.
    pub fn may_vote(&self) -> bool {
        self.role != Role::Replica && !self.is_leaving
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub cluster: u64,
    /// The index of the cluster's first entry. What came before reaches other nodes only by snapshot.
    pub founded_at: u64,
    /// Counts the changes.
    pub epoch: u64,
    /// Sorted by name.
    pub members: Vec<Member>,
    pub removed: Vec<(NodeId, String)>,
    /// Shard 0's has it.
    pub layout: Option<Layout>,
}

/// Each is harmless when repeated, so one whose fate is unknown can be asked for again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// It takes the place of a silent member of the same name.
    Join(Member),
    Remove(String),
    SetVoting(String, bool),
    SetPriority(String, u32),
    /// What is not given stays as it is.
    Resize {
        shards: Option<u32>,
        replicas: Option<u8>,
    },
    /// The balancer's: gives a node a part in the group, or none. It holds for one edition only.
    Assign {
        node: NodeId,
        role: Option<Role>,
        epoch: u64,
    },
}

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
    /// What to [found](crate::found) a group with.
    pub fn new(cluster: u64, members: Vec<Member>, layout: Option<Layout>) -> Self {
        Self {
            cluster,
            founded_at: 0,
            epoch: 0,
            members,
            removed: Vec::new(),
            layout,
        }
    }

    /// The newest that `shard` has applied.
    pub fn of(shard: &Shard) -> Result<Option<Self>> {
        let membership = shard.membership();
        (membership.map(|known| Self::decode(&known.payload))).transpose()
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![FORMAT]).expect("a vector takes anything")
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let body = bytes.strip_prefix(&[FORMAT]);
        let problem = match body.and_then(|body| postcard::from_bytes::<Self>(body).ok()) {
            Some(membership) if membership.founded_at.max(membership.epoch) < COUNT_LIMIT => {
                return Ok(membership);
            }
            Some(_) => "the list of members is damaged",
            None => "the list of members needs a newer Dolerite",
        };
        Err(Error::Refused(problem.into()))
    }

    pub fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn on_node(&self, node: NodeId) -> Option<&Member> {
        self.members
            .iter()
            .find(|member| node_of(member.id) == node)
    }

    pub fn shard_count(&self) -> u32 {
        self.layout.as_ref().map_or(1, Layout::shard_count)
    }

    /// Whether the balancer says who votes. If not, every node does that is no read replica.
    pub fn is_managed(&self) -> bool {
        self.layout
            .as_ref()
            .is_some_and(|layout| layout.replicas().is_some())
    }

    pub fn voters(&self) -> impl Iterator<Item = &Member> {
        (self.members.iter()).filter(|member| member.role == Role::Voter)
    }

    pub fn is_voter(&self, id: NodeId) -> bool {
        self.voters().any(|voter| voter.id == id)
    }

    pub fn has_removed(&self, id: NodeId) -> bool {
        self.removed.iter().any(|(removed, _)| *removed == id)
    }

    pub fn named(&self, name: &str) -> Result<&Member> {
        let found = self.members.iter().find(|member| member.name == name);
        found.ok_or_else(|| {
            let names: Vec<&str> = self.members.iter().map(|one| &*one.name).collect();
            let names = names.join(", ");
            Error::Refused(format!(
                "no node is named \"{name:.128}\"; there are {names}"
            ))
        })
    }

    pub(crate) fn with(&self, id: NodeId, edit: impl FnOnce(&mut Member)) -> Self {
        let mut next = self.clone();
        next.members.iter_mut().find(|one| one.id == id).map(edit);
        next
    }

    /// The roster that `change` leads to (invariant 6). `is_up` says whether a member has been heard lately.
    pub(crate) fn after(&self, change: &Change, is_up: impl Fn(NodeId) -> bool) -> Result<Self> {
        let next = match change {
            Change::Join(member) => self.after_join(member, &is_up)?,
            Change::Remove(name) => match self.named(name) {
                Err(_) if self.removed.iter().any(|(_, was)| was == name) => self.clone(),
                member if self.is_managed() => {
                    self.with(member?.id, |member| member.is_leaving = true)
                }
                member => self.without(member?),
            },
            Change::SetVoting(name, votes) => self.with(self.named(name)?.id, |member| {
                member.role = match (votes, member.role) {
                    (true, Role::Voter) => Role::Voter,
                    (true, Role::Replica | Role::Learner) if self.is_managed() => Role::Learner,
                    (true, _) => Role::Joining,
                    (false, _) => Role::Replica,
                };
            }),
            Change::SetPriority(name, priority) => {
                self.with(self.named(name)?.id, |member| member.priority = *priority)
            }
            Change::Resize { shards, replicas } => self.resized(*shards, *replicas, &is_up)?,
            Change::Assign { node, role, epoch } if *epoch == self.epoch => {
                self.assigned(*node, *role)
            }
            Change::Assign { .. } => return refused("the group has changed meanwhile"),
        };
        let voters = next.voters().count();
        let up = next.voters().filter(|voter| is_up(voter.id)).count();
        match voters {
            _ if voters == 0 || !next.members.iter().any(Member::may_vote) => {
                refused("that would leave the cluster with no voter")
            }
            _ if voters < self.voters().count() && 2 * up <= voters => Err(Error::Unavailable(
                format!("that would leave {voters} voters, of which only {up} can be reached"),
            )),
            _ => Ok(next),
        }
    }

    fn assigned(&self, node: NodeId, role: Option<Role>) -> Self {
        match (self.on_node(node), role) {
            (Some(member), Some(role)) => self.with(member.id, |member| member.role = role),
            (Some(member), None) => self.without(member),
            (None, Some(role)) if self.layout.is_none() => {
                let mut next = self.clone();
                next.members
                    .push(Member::new(node | (self.epoch + 1), role));
                next
            }
            (None, _) => self.clone(),
        }
    }

    fn after_join(&self, new: &Member, is_up: impl Fn(NodeId) -> bool) -> Result<Self> {
        check_node_name(&new.name)?;
        if self.member(new.id).is_some() {
            return Ok(self.clone());
        }
        if self.has_removed(new.id) || new.role == Role::Voter {
            return refused("it was removed; empty its data folder to let it join as a new node");
        }
        let mut next = match self.named(&new.name) {
            Ok(old) if is_up(old.id) => {
                let message = format!("a running node is already named \"{}\" (--node)", old.name);
                return Err(Error::Unavailable(message));
            }
            Ok(old) => self.without(old),
            Err(_) if self.members.len() >= MAX_MEMBERS => {
                return refused(format!("a cluster has at most {MAX_MEMBERS} nodes"));
            }
            Err(_) => self.clone(),
        };
        let priority = self
            .named(&new.name)
            .map_or(new.priority, |old| old.priority);
        let role = match new.role {
            Role::Joining if self.is_managed() => Role::Learner,
            role => role,
        };
        next.members.push(Member {
            priority,
            role,
            ..new.clone()
        });
        next.members.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(next)
    }

    fn without(&self, member: &Member) -> Self {
        let mut next = self.clone();
        next.members.retain(|other| other.id != member.id);
        // In other shards the edition tells a member that was removed from one that is yet to come.
        next.removed.extend(
            self.layout
                .as_ref()
                .map(|_| (member.id, member.name.clone())),
        );
        let surplus = next.removed.len().saturating_sub(REMOVED_KEPT);
        next.removed.drain(..surplus);
        next
    }
}
