//! Lets an idle group do without Raft's heartbeats.
//!
//! Each node regularly sends one heartbeat for all of its replicas, with a [`ReplicaStatus`] for each. The statuses
//! show a leader that its followers have everything, and show the followers that it still leads.

use std::collections::BTreeMap;
use std::sync::Arc;

use dolerite_store::log::PeerProgress;
use dolerite_store::{LogIndex, Shard, Term};
use serde::{Deserialize, Serialize};

use super::TICKS_PER_ELECTION;
use super::consensus::Consensus;
use super::members::{FreeSpace, Members};
use super::message::Sender;
use crate::multi_raft::TICKS_PER_NODE_HEARTBEAT;
use crate::{MemberId, Membership};

/// A status is trusted until two more should have arrived.
const STATUS_TICKS: u64 = 2 * TICKS_PER_NODE_HEARTBEAT + 1;
/// The backup counts as behind once it has lacked an entry for this long.
const BACKUP_LAG_TICKS: u64 = 8 * TICKS_PER_ELECTION;

/// What a replica says about itself in its node's heartbeat.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ReplicaStatus {
    pub member: MemberId,
    pub sender: Sender,
    pub term: Term,
    pub leader: Option<MemberId>,
    pub committed: LogIndex,
    /// The last entry that is durable, or 0 while the replica is being refilled and needs Raft's heartbeats.
    pub synced: LogIndex,
    /// The commit index that a restart would find.
    pub synced_commit: LogIndex,
    /// The replica has the shard's data, and can keep it up to date.
    pub is_working: bool,
    /// The most that the replica has ever seen each other voter make durable.
    pub seen: Vec<(MemberId, PeerProgress)>,
    pub free_space: FreeSpace,
    /// The leader's backup is behind, so a new replica would lack entries that the backup still needs.
    pub is_backup_behind: bool,
    /// A leader includes its membership once no restart can make the group forget it. Shard 0's leader never does,
    /// since every node has that shard.
    pub membership: Option<Arc<Membership>>,
}

impl ReplicaStatus {
    pub fn is_leader(&self) -> bool {
        self.leader == Some(self.member)
    }
}

struct FollowerStatus {
    /// The last entry that the follower both has on disk and knows to be committed.
    complete_through: LogIndex,
    synced_commit: LogIndex,
    heard_at: u64,
}

/// What a leader has learned from its followers' statuses in its present term.
#[derive(Default)]
pub(super) struct Quiescence {
    followers: BTreeMap<MemberId, FollowerStatus>,
}

impl Quiescence {
    /// Treats `status` as a Raft heartbeat or as a response to one, whichever fits its sender's role.
    pub fn receive(&mut self, raft: &mut Consensus, members: &mut Members, status: &ReplicaStatus) {
        if status.term != raft.term() || status.leader.is_none() || status.leader != raft.leader() {
            self.followers.remove(&status.member);
        } else if status.is_leader() {
            raft.reset_election_timer();
        } else if raft.is_leader() && raft.progress(status.member).is_some() {
            members.record_contact(status.member, raft.now());
            members.record_sender(status.member, status.sender, raft.now());
            let follower = FollowerStatus {
                complete_through: status.committed.min(status.synced),
                synced_commit: status.synced_commit,
                heard_at: raft.now(),
            };
            self.followers.insert(status.member, follower);
        }
    }

    /// Whether `raft` leads, and has nothing to tell any member or to learn from one.
    pub fn is_quiescent(&self, raft: &Consensus) -> bool {
        let last = raft.last_index();
        let is_complete = |follower: &FollowerStatus| {
            follower.complete_through == last && raft.now() <= follower.heard_at + STATUS_TICKS
        };
        raft.is_leader()
            && !raft.is_transferring_leadership()
            && raft.all_progress().all(|(id, progress)| {
                LogIndex::from(progress.matched) == last
                    && (id == raft.id() || self.followers.get(&id).is_some_and(is_complete))
            })
    }

    /// Whether a majority would still know the leader's membership after a restart. Until then, a member that the
    /// membership has dropped may be needed for an election.
    pub fn is_membership_durable(&self, members: &Members, own_synced_commit: LogIndex) -> bool {
        let followers = members
            .other_voters()
            .filter_map(|voter| self.followers.get(&voter.id));
        let commits = followers
            .map(|follower| follower.synced_commit)
            .chain([own_synced_commit]);
        2 * commits.filter(|&commit| commit >= members.index()).count() > members.voters().count()
    }
}

/// Measures how long a leader's backup has been behind its log.
#[derive(Default)]
pub(super) struct BackupLag {
    /// A committed entry that the backup lacks, and the tick at which that was first seen.
    missing: Option<(LogIndex, u64)>,
}

impl BackupLag {
    pub fn update(&mut self, raft: &Consensus, shard: &Shard) {
        let archived = shard.backup().archived();
        self.missing.take_if(|(index, _)| *index <= archived);
        if raft.is_leader() && archived < raft.committed() {
            self.missing.get_or_insert((raft.committed(), raft.now()));
        }
    }

    pub fn is_behind(&self, now: u64) -> bool {
        self.missing
            .is_some_and(|(_, since)| now > since + BACKUP_LAG_TICKS)
    }
}
