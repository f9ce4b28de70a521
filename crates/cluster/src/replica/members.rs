//! Changes of membership, one at a time: those asked for, and those that a leader makes by itself.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use dolerite_store::log::EntryKind;
use raft::eraftpb::{ConfChange, ConfChangeType};

use super::{Output, Replica, TICKS_PER_ELECTION};
use crate::{Error, Member, Membership, MembershipChange, NodeId, Result, Role};

/// A member that has been silent for this long counts as down.
const SILENCE_TICKS: u64 = 2 * TICKS_PER_ELECTION;

/// How long a new member's vote waits for the backup.
const ARCHIVE_TICKS: u64 = 16 * TICKS_PER_ELECTION;

#[derive(Default)]
pub(super) struct Changes {
    asked: VecDeque<(u64, MembershipChange)>,
    /// The request that the entry of this term and index fulfils.
    proposed: Option<(u64, u64, u64)>,
    addresses: BTreeMap<NodeId, String>,
    /// When chores were last looked for, and the commit index then.
    last_look: (u64, u64),
    /// The same, as they were when each joining member was first seen to have caught up.
    caught_up: BTreeMap<NodeId, (u64, u64)>,
}

impl Changes {
    pub fn add(&mut self, number: u64, change: MembershipChange) {
        self.asked.push_back((number, change));
    }

    pub fn note_address(&mut self, node: NodeId, address: String) {
        self.addresses.insert(node, address);
    }
}

impl Replica {
    pub(super) fn advance_changes(&mut self) {
        let leading = self.leading_term();
        // A leader that forgot the change in a crash might need the vote of a node that has been removed.
        let applied = (self.persisting.handed_through).min(self.persisting.synced_commit);
        let is_over = |&mut (_, term, index): &mut _| Some(term) != leading || index <= applied;
        if let Some((number, term, _)) = self.changes.proposed.take_if(is_over) {
            self.reply(
                number,
                (Some(term) == leading)
                    .then_some(())
                    .ok_or(Error::NotLeader),
            );
        }
        let (Some(term), Some(membership)) = (leading, self.membership.clone()) else {
            while let Some((number, _)) = self.changes.asked.pop_front() {
                self.reply(number, Err(Error::NotLeader));
            }
            return;
        };
        // Until it has committed an entry of its own, an earlier leader's change could still win.
        let raft = &self.raw.raft;
        let is_settled = raft.apply_to_current_term() && !raft.has_pending_conf();
        if !is_settled || self.changes.proposed.is_some() || self.handover.is_under_way() {
            return;
        }
        while let Some((number, change)) = self.changes.asked.pop_front() {
            match self.plan(&membership, &change) {
                Ok(next) if next != *membership => {
                    let index = self.raw.raft.raft_log.last_index() + 1;
                    self.changes.proposed = Some((number, term, index));
                    return self.propose_membership(next);
                }
                unchanged => self.reply(number, unchanged.map(drop)),
            }
        }
        if let Some(next) = self.next_chore(&membership) {
            self.propose_membership(next);
        }
    }

    fn propose_membership(&mut self, mut next: Membership) {
        next.epoch += 1;
        self.append(EntryKind::MembershipEntry, [next.encode().into()]);
    }

    fn plan(&mut self, membership: &Membership, change: &MembershipChange) -> Result<Membership> {
        // Followers do not hear from each other, so a new leader cannot tell yet who is silent.
        let is_new = self
            .leading
            .is_some_and(|(_, since)| self.now < since + SILENCE_TICKS);
        let may_be_up = is_new && matches!(change, MembershipChange::Join(_));
        let next = membership.after(change, |id| may_be_up || self.was_heard(id, SILENCE_TICKS))?;
        if next.is_voter(self.settings.id) {
            return Ok(next);
        }
        // Invariant 4.
        self.begin_handover(None)?;
        Err(Error::NotLeader)
    }

    /// Promotes a node that has caught up, or records a new address.
    fn next_chore(&mut self, membership: &Membership) -> Option<Membership> {
        let (looked_at, committed_then) = self.changes.last_look;
        if looked_at == self.now {
            return None;
        }
        self.changes.last_look = (self.now, self.raw.raft.raft_log.committed);
        let present = Vec::from_iter(
            membership
                .members
                .iter()
                .filter(|member| self.was_heard(member.id, 4)),
        );
        present.into_iter().find_map(|member| {
            let progress = self.raw.raft.prs().get(member.id)?;
            let has_caught_up = self.is_following(progress)
                && progress.matched >= committed_then.max(self.membership_index);
            if member.role == Role::Joining && has_caught_up {
                // Its log begins at its snapshot. If it led before the backup has come that far, there would be a gap.
                let (since, index) = *self
                    .changes
                    .caught_up
                    .entry(member.id)
                    .or_insert((self.now, progress.matched));
                if self.shard.archived() >= index || self.now >= since + ARCHIVE_TICKS {
                    return Some(
                        membership.with_member(member.id, |member| member.role = Role::Voter),
                    );
                }
            }
            let address = self.changes.addresses.get(&member.id);
            let address = address.filter(|address| **address != member.address)?;
            Some(membership.with_member(member.id, |member| member.address.clone_from(address)))
        })
    }

    /// Takes a roster that the log has committed.
    pub(super) fn adopt_membership(&mut self, index: u64, next: Membership) {
        let Some(last) = self
            .membership
            .clone()
            .filter(|_| index > self.membership_index)
        else {
            return;
        };
        let kind = |member: &Member| match member.role {
            Role::Voter => ConfChangeType::AddNode,
            Role::Joining | Role::Replica | Role::Learner => ConfChangeType::AddLearnerNode,
        };
        let changed = next
            .members
            .iter()
            .filter(|one| last.member(one.id).map(kind) != Some(kind(one)));
        let gone = last
            .members
            .iter()
            .filter(|one| next.member(one.id).is_none());
        let steps = (changed.map(|one| (one.id, kind(one))))
            .chain(gone.map(|one| (one.id, ConfChangeType::RemoveNode)));
        for (node_id, change_type) in steps {
            let step = ConfChange {
                node_id,
                change_type,
                ..ConfChange::default()
            };
            self.raw.apply_conf_change(&step).expect("invariant 6");
        }
        // It was elected before it knew of the change. The library would let it lead on (invariant 4).
        if self.leading.is_some() && !next.is_voter(self.settings.id) {
            self.step_down();
        }
        self.persisting.mark_soon();
        self.set_membership(index, next);
    }

    pub(super) fn set_membership(&mut self, index: u64, membership: Membership) {
        let membership = Arc::new(membership);
        self.heard.retain(|&id, _| membership.member(id).is_some());
        self.conditions
            .retain(|&id, _| membership.member(id).is_some());
        (self.changes.caught_up).retain(|&id, _| {
            membership
                .member(id)
                .is_some_and(|one| one.role == Role::Joining)
        });
        (self.membership, self.membership_index) = (Some(membership.clone()), index);
        self.track_voters();
        self.outputs.push(Output::Membership(membership));
    }
}
