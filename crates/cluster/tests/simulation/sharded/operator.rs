//! Changes the cluster, and asks again until each change shows in the roster.

use std::sync::Arc;

use dolerite_cluster::{Input, LeaderRequest, Membership, MembershipChange, Role, node_of};

use super::world::{NODES, World};
use crate::operator::member;

pub const SHARDS: u32 = 8;
const RETRY_MILLISECONDS: u64 = 300;

pub struct Project(MembershipChange);

impl World {
    /// As the leader of the latest term has it.
    pub fn membership(&self, shard: u32) -> Option<Arc<Membership>> {
        let terms = self
            .servers()
            .filter_map(|server| Some(server.groups.get(&shard)?.shard.log().vote().term));
        let leader = self
            .leader(shard)
            .filter(|leader| leader.groups[&shard].shard.leader_term() == terms.max())?;
        leader.host.replica(shard)?.membership().cloned()
    }

    /// Whether every shard can spare a disk.
    pub fn is_whole(&self, nodes: &Membership) -> bool {
        let is_whole = |membership: Arc<Membership>| {
            let has_it = |id| {
                self.servers().any(|server| {
                    server
                        .groups
                        .values()
                        .any(|group| group.member == id && !group.shard.is_new())
                })
            };
            membership.voters().count() >= 3
                && membership
                    .members
                    .iter()
                    .all(|one| self.machines.contains_key(&node_of(one.id)) && has_it(one.id))
        };
        (0..nodes.shard_count()).all(|shard| self.membership(shard).is_some_and(is_whole))
    }

    pub fn start_project(&mut self) {
        let Some(nodes) = self.membership(0).filter(|_| self.project.is_none()) else {
            return;
        };
        let chosen = nodes.members[self.random.usize(..nodes.members.len())].clone();
        let change = match self.random.u8(..4) {
            _ if nodes.shard_count() < SHARDS => MembershipChange::Resize {
                shards: Some(SHARDS),
                replicas: None,
            },
            0 | 1 if nodes.members.len() <= NODES => {
                let role = if self.random.u8(..4) == 0 {
                    Role::Replica
                } else {
                    Role::Joining
                };
                MembershipChange::Join(member(
                    self.add_machine(),
                    &format!("n{}", self.machines_made),
                    role,
                ))
            }
            2 if nodes.members.len() >= NODES => MembershipChange::Remove(chosen.name),
            3 if self.is_whole(&nodes) && self.victim.is_none() => {
                self.air.count("lost disks");
                self.cut_power(chosen.id);
                self.machines.remove(&chosen.id);
                MembershipChange::Join(member(self.add_machine(), &chosen.name, Role::Joining))
            }
            _ => return,
        };
        self.project = Some(Project(change));
    }

    pub fn pursue_project(&mut self) {
        let is_due = self.air.now().is_multiple_of(RETRY_MILLISECONDS);
        let Some((Project(change), nodes)) = self
            .project
            .as_ref()
            .filter(|_| is_due)
            .and_then(|one| Some((one, self.membership(0)?)))
        else {
            return;
        };
        let is_done = match change {
            MembershipChange::Join(new) => nodes.member(new.id).is_some(),
            MembershipChange::Remove(name) => nodes.named(name).is_err(),
            _ => nodes.shard_count() == SHARDS,
        };
        if !is_done {
            let (request, leader) = (
                LeaderRequest::Change(change.clone()),
                self.leader(0).unwrap().place.node,
            );
            return self
                .reach(leader)
                .unwrap()
                .host
                .handle(0, Input::Request(0, request));
        }
        self.air.count("changes of the cluster");
        self.project = None;
        for removed in Vec::from_iter(
            self.machines
                .keys()
                .copied()
                .filter(|&node| nodes.has_removed(node)),
        ) {
            self.cut_power(removed);
            self.machines.remove(&removed);
        }
    }
}
