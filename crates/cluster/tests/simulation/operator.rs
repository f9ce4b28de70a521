//! An operator who changes the membership, one change at a time, and repeats each request until it is answered.

use dolerite_cluster::{
    Error, Input, LeaderRequest, Member, MemberId, Membership, MembershipChange, Role,
};

use crate::upgrades::LAST_RELEASE;
use crate::world::World;

const RETRY_MILLISECONDS: u64 = 300;

pub struct PendingChange {
    request: LeaderRequest,
    /// Every request for this change has a higher number than this.
    first_number: u64,
    asked_at: u64,
    is_answered: bool,
}

pub fn member(id: MemberId, name: &str, role: Role) -> Member {
    Member {
        name: name.to_owned(),
        ..Member::new(id, role)
    }
}

impl World {
    pub fn leaders_membership(&self) -> Option<Membership> {
        self.server(self.leader()?).replica.report().membership
    }

    pub fn start_change(&mut self) {
        let Some(membership) = self
            .leaders_membership()
            .filter(|_| self.pending_change.is_none())
        else {
            return;
        };
        if membership
            .members
            .iter()
            .any(|one| one.role == Role::Joining)
        {
            return;
        }
        let chosen = membership.members[self.random.usize(..membership.members.len())].clone();
        let (voters, size) = (membership.voters().count(), membership.members.len());
        let request = match self.random.u8(..8) {
            0 if size <= self.size => {
                let role = if self.random.bool() {
                    Role::Joining
                } else {
                    Role::Replica
                };
                self.join(&format!("n{}", self.next_item), role)
            }
            1 if voters > 3 || chosen.role == Role::Replica => {
                LeaderRequest::Change(MembershipChange::Remove(chosen.name))
            }
            2 if voters > 3 => {
                LeaderRequest::Change(MembershipChange::SetVoting(chosen.name, false))
            }
            3 => LeaderRequest::Change(MembershipChange::SetVoting(chosen.name, true)),
            4 if voters >= 3 && self.victim.is_none() => {
                self.count("lost disks");
                self.destroy_machine(chosen.id);
                self.join(&chosen.name, Role::Joining)
            }
            5 => LeaderRequest::Change(MembershipChange::SetPriority(
                chosen.name,
                self.random.u32(..3),
            )),
            _ => return self.ask(LeaderRequest::HandOver(None)),
        };
        self.begin_change(request);
    }

    /// Starts the node again on an empty folder.
    pub fn replace_disk(&mut self, node: MemberId) {
        let name = self.machines[&node].name.clone();
        self.destroy_machine(node);
        let request = self.join(&name, Role::Joining);
        self.begin_change(request);
    }

    fn begin_change(&mut self, request: LeaderRequest) {
        self.pending_change = Some(PendingChange {
            request,
            first_number: self.next_item,
            asked_at: 0,
            is_answered: false,
        });
    }

    fn join(&mut self, name: &str, role: Role) -> LeaderRequest {
        let new = member(self.add_machine(name, LAST_RELEASE), name, role);
        LeaderRequest::Change(MembershipChange::Join(new, LAST_RELEASE.into()))
    }

    fn destroy_machine(&mut self, node: MemberId) {
        self.transfers.retain(|transfer| transfer.from != node);
        self.machines.remove(&node);
    }

    fn ask(&mut self, request: LeaderRequest) {
        if let Some(leader) = self.leader() {
            let number = self.new_item();
            self.server_mut(leader)
                .inputs
                .push(Input::Request(number, request));
        }
    }

    pub fn retry_change(&mut self) {
        let now = self.now;
        let Some(pending_change) = self
            .pending_change
            .as_mut()
            .filter(|one| now >= one.asked_at + RETRY_MILLISECONDS)
        else {
            return;
        };
        pending_change.asked_at = now;
        if !pending_change.is_answered {
            let request = pending_change.request.clone();
            return self.ask(request);
        }
        // A leader that was cut off before the change would show the next change an outdated membership.
        let is_current = |world: &Self, leader| {
            let terms = world
                .running()
                .into_iter()
                .map(|node| world.server(node).replica.report().term);
            terms.max() == world.server(leader).shard.writable_term()
        };
        if self.leader().is_some_and(|leader| is_current(self, leader)) {
            self.count("changes of membership");
            self.pending_change = None;
        }
    }

    pub fn record_reply(&mut self, number: u64, outcome: Result<(), Error>) {
        if let Some(pending_change) = self
            .pending_change
            .as_mut()
            .filter(|one| number > one.first_number)
        {
            pending_change.is_answered |= matches!(outcome, Ok(()) | Err(Error::Refused(_)));
        }
    }
}
