//! A leader's changes to the membership, made one at a time (invariant 6). Some are requested. Others the leader
//! makes by itself: it promotes members that have caught up, records new addresses, and raises the cluster version.

use std::collections::{BTreeMap, VecDeque};

use dolerite_store::log::EntryKind;
use dolerite_store::{LogIndex, Shard, Term};
use raft::eraftpb::{ConfChange, ConfChangeType};

use super::consensus::Consensus;
use super::handover::Handover;
use super::members::Members;
use super::{Output, TICKS_PER_ELECTION};
use crate::{
    Error, Member, MemberId, Membership, MembershipChange, NodeId, Result, Role, VersionGate,
};

/// A member that has been silent for this long counts as down.
const SILENCE_TICKS: u64 = 2 * TICKS_PER_ELECTION;
/// A member is promoted, or its address recorded, only if it was heard from within this long.
const CONTACT_TICKS: u64 = 4;
/// How long a promotion waits for the backup.
const BACKUP_WAIT_TICKS: u64 = 16 * TICKS_PER_ELECTION;

/// The changes that were requested and have not been answered, each with the number of its request.
#[derive(Default)]
pub(super) struct RequestedChanges {
    queue: VecDeque<(u64, MembershipChange)>,
    proposed: Option<Proposed>,
}

struct Proposed {
    request: u64,
    term: Term,
    index: LogIndex,
}

impl RequestedChanges {
    pub fn push(&mut self, request: u64, change: MembershipChange) {
        self.queue.push_back((request, change));
    }

    /// Answers the request whose entry is at or before `durable`, and all requests if this replica does not lead.
    pub fn answer(&mut self, leading: Option<Term>, durable: LogIndex, outputs: &mut Vec<Output>) {
        if let Some(lost) = self.proposed.take_if(|it| Some(it.term) != leading) {
            outputs.push(Output::Reply(lost.request, Err(Error::NotLeader)));
        } else if let Some(done) = self.proposed.take_if(|it| it.index <= durable) {
            outputs.push(Output::Reply(done.request, Ok(())));
        }
        if leading.is_none() {
            let refuse = |(request, _)| Output::Reply(request, Err(Error::NotLeader));
            outputs.extend(self.queue.drain(..).map(refuse));
        }
    }

    /// Whether `raft` leads, and may propose a membership now.
    pub fn may_propose(&self, raft: &Consensus) -> bool {
        // Until a leader has committed an entry of its own term, an earlier leader's change could still win.
        raft.is_leader()
            && self.proposed.is_none()
            && raft.raw.raft.apply_to_current_term()
            && !raft.raw.raft.has_pending_conf()
    }

    /// The membership that the next request leads to, which the caller must [`propose`] at once. Requests that fail
    /// or change nothing are answered on the way.
    pub fn next(
        &mut self,
        raft: &Consensus,
        members: &Members,
        handover: &mut Handover,
        outputs: &mut Vec<Output>,
    ) -> Option<Membership> {
        let present = members.membership()?;
        while let Some((request, change)) = self.queue.pop_front() {
            let outcome = match plan(raft, members, present, &change) {
                // Only a voter may lead (invariant 4), so the next leader must make this change.
                Ok(next) if !next.is_voter(raft.id()) => handover
                    .begin(raft, members, None)
                    .and(Err(Error::NotLeader)),
                Ok(next) if next != **present => {
                    self.proposed = Some(Proposed {
                        request,
                        term: raft.term(),
                        index: raft.last_index() + 1,
                    });
                    return Some(next);
                }
                Ok(_) => Ok(()),
                Err(error) => Err(error),
            };
            outputs.push(Output::Reply(request, outcome));
        }
        None
    }
}

fn plan(
    raft: &Consensus,
    members: &Members,
    present: &Membership,
    change: &MembershipChange,
) -> Result<Membership> {
    // Followers do not hear from each other, so a new leader cannot tell yet whose name a new node may take over.
    let may_all_be_up =
        matches!(change, MembershipChange::Join(..)) && raft.ticks_since_elected() < SILENCE_TICKS;
    present.after(change, |id| {
        may_all_be_up || members.was_heard_within(SILENCE_TICKS, id, raft.now())
    })
}

/// What a leader needs in order to find the changes that nobody has to request.
#[derive(Default)]
pub(super) struct AutomaticChanges {
    /// The address that each node gave in its last handshake.
    addresses: BTreeMap<NodeId, String>,
    last_checked_at: u64,
    /// The commit index at that check. A member that has reached it by the next check has caught up.
    last_checked_commit: LogIndex,
    /// For each joining member that has caught up, the tick at which that was first seen and how far it had come.
    caught_up: BTreeMap<MemberId, (u64, LogIndex)>,
}

impl AutomaticChanges {
    pub fn record_address(&mut self, node: NodeId, address: String) {
        self.addresses.insert(node, address);
    }

    pub fn forget_promoted(&mut self, membership: &Membership) {
        let is_joining = |member: &Member| member.role == Role::Joining;
        self.caught_up
            .retain(|&id, _| membership.member(id).is_some_and(is_joining));
    }

    /// The next membership to propose, if there is any. It searches at most once a tick.
    pub fn next(
        &mut self,
        raft: &Consensus,
        members: &Members,
        shard: &Shard,
        gate: &VersionGate,
    ) -> Option<Membership> {
        let now = raft.now();
        if self.last_checked_at == now {
            return None;
        }
        let goal = self.last_checked_commit.max(members.index());
        self.last_checked_at = now;
        self.last_checked_commit = raft.committed();
        let present = members.membership()?;
        for member in &present.members {
            if !members.was_heard_within(CONTACT_TICKS, member.id, now) {
                continue;
            }
            if member.role == Role::Joining && self.is_ready_to_vote(raft, shard, member.id, goal) {
                return Some(present.with_member(member.id, |member| member.role = Role::Voter));
            }
            if let Some(address) = self.addresses.get(&member.node())
                && *address != member.address
            {
                return Some(present.with_member(member.id, |it| it.address.clone_from(address)));
            }
        }
        // Only shard 0 has every node as a member, so only its leader can raise the cluster version.
        // After a recovery, other nodes may know of a rise that the membership has lost (invariant 11).
        let common = members.common_version(gate.supported().newest, now);
        let version = common.unwrap_or(present.version).max(gate.active());
        (shard.number() == 0 && version > present.version).then(|| Membership {
            version,
            ..Membership::clone(present)
        })
    }

    fn is_ready_to_vote(
        &mut self,
        raft: &Consensus,
        shard: &Shard,
        member: MemberId,
        goal: LogIndex,
    ) -> bool {
        let Some(progress) = raft.progress(member) else {
            return false;
        };
        let matched = LogIndex::from(progress.matched);
        if !raft.is_replicating(progress) || matched < goal {
            return false;
        }
        // The member's log begins at its snapshot. If it led before the backup has come that far, the backup would
        // have a gap.
        let (since, index) = *self
            .caught_up
            .entry(member)
            .or_insert((raft.now(), matched));
        shard.backup().archived() >= index || raft.now() >= since + BACKUP_WAIT_TICKS
    }
}

pub(super) fn propose(raft: &mut Consensus, present: &Membership, mut next: Membership) {
    present.assert_may_precede(&next);
    next.epoch += 1;
    raft.append(EntryKind::Membership, [next.encode().into()]);
}

/// Changes Raft's configuration from the `last` membership to the `next`, which has been committed.
pub(super) fn reconfigure(raft: &mut Consensus, last: &Membership, next: &Membership) {
    let change_for = |member: Option<&Member>| match member.map(|member| member.role) {
        Some(Role::Voter) => ConfChangeType::AddNode,
        Some(Role::Joining | Role::Replica | Role::Learner) => ConfChangeType::AddLearnerNode,
        None => ConfChangeType::RemoveNode,
    };
    let removed = last
        .members
        .iter()
        .filter(|one| next.member(one.id).is_none());
    for member in next.members.iter().chain(removed) {
        let change_type = change_for(next.member(member.id));
        if change_type != change_for(last.member(member.id)) {
            let change = ConfChange {
                node_id: member.id.into(),
                change_type,
                ..ConfChange::default()
            };
            raft.raw.apply_conf_change(&change).expect("invariant 6");
        }
    }
    // A replica can be elected before it learns that it has lost its vote, and the library would let it go on
    // leading (invariant 4).
    if raft.is_leader() && !next.is_voter(raft.id()) {
        raft.step_down();
    }
}
