//! A replica's view of its group: the committed membership, and what it has last heard from each member.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use dolerite_store::{LogIndex, Room, Shard};

use super::TICKS_PER_ELECTION;
use super::health::Health;
use super::message::Sender;
use crate::{ClusterVersion, Member, MemberId, Membership};

/// How much a member's volume can still take.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct FreeSpace {
    pub room: Room,
    /// The volume refuses writes, so the member should not lead.
    pub is_full: bool,
}

/// Each map holds, by member, the tick at which something was last heard and what that was.
#[derive(Default)]
pub(super) struct Members {
    own_id: MemberId,
    /// A new member has no membership until it has received its first Raft snapshot.
    membership: Option<Arc<Membership>>,
    /// The entry that holds the membership, which may come after the position of the snapshot that brought it.
    index: LogIndex,
    heard_at: BTreeMap<MemberId, u64>,
    senders: BTreeMap<MemberId, (u64, Sender)>,
    free_space: BTreeMap<MemberId, (u64, FreeSpace)>,
}

impl Members {
    pub fn new(own_id: MemberId) -> Self {
        Self {
            own_id,
            ..Self::default()
        }
    }

    pub fn membership(&self) -> Option<&Arc<Membership>> {
        self.membership.as_ref()
    }

    pub fn index(&self) -> LogIndex {
        self.index
    }

    pub fn set(&mut self, index: LogIndex, membership: Arc<Membership>) {
        self.heard_at
            .retain(|&id, _| membership.member(id).is_some());
        self.senders
            .retain(|&id, _| membership.member(id).is_some());
        self.membership = Some(membership);
        self.index = index;
    }

    /// Where the group was founded or last recovered, or 0 if there is no membership yet.
    pub fn founded_at(&self) -> LogIndex {
        self.membership()
            .map_or(LogIndex::MIN, |known| known.founded_at)
    }

    pub fn own(&self) -> Option<&Member> {
        self.membership()?.member(self.own_id)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Member> {
        self.membership.iter().flat_map(|known| known.voters())
    }

    pub fn other_voters(&self) -> impl Iterator<Item = &Member> {
        self.voters().filter(|voter| voter.id != self.own_id)
    }

    pub fn record_contact(&mut self, member: MemberId, now: u64) {
        self.heard_at.insert(member, now);
    }

    pub fn record_sender(&mut self, member: MemberId, sender: Sender, now: u64) {
        self.senders.insert(member, (now, sender));
    }

    pub fn record_free_space(&mut self, member: MemberId, space: FreeSpace, now: u64) {
        self.free_space.insert(member, (now, space));
    }

    pub fn was_heard_within(&self, ticks: u64, member: MemberId, now: u64) -> bool {
        let heard_at = self.heard_at.get(&member);
        member == self.own_id || heard_at.is_some_and(|&at| now <= at + ticks)
    }

    pub fn health_of(&self, member: MemberId) -> Option<Health> {
        self.senders.get(&member).map(|(_, sender)| sender.health)
    }

    /// The newest cluster version that every member supports, given this replica's `own`. It is unknown while any
    /// member is silent, since that member may come back with an older release.
    pub fn common_version(&self, own: ClusterVersion, now: u64) -> Option<ClusterVersion> {
        let members = self.membership()?.members.iter();
        let mut others = members.filter(|member| member.id != self.own_id);
        others.try_fold(own, |common, member| {
            let (at, sender) = self.senders.get(&member.id)?;
            (now <= at + TICKS_PER_ELECTION).then(|| common.min(sender.newest_version))
        })
    }

    pub fn is_full(&self, member: MemberId) -> bool {
        self.free_space
            .get(&member)
            .is_some_and(|(_, space)| space.is_full)
    }

    pub fn expire_free_space(&mut self, now: u64) {
        self.free_space
            .retain(|_, (at, _)| now <= *at + TICKS_PER_ELECTION);
    }

    /// The other voters with the most free space, most first, and as many as make a majority with this replica.
    fn roomiest_majority(&self) -> Vec<(MemberId, FreeSpace)> {
        let with_space = |voter: &Member| Some((voter.id, self.free_space.get(&voter.id)?.1));
        let mut voters = Vec::from_iter(self.other_voters().filter_map(with_space));
        voters.sort_by_key(|(_, space)| Reverse(space.room));
        voters.truncate(self.voters().count() / 2);
        voters
    }

    /// How much growth a majority has room for. A leader accepts no more, so that the followers still have their
    /// reserves when a client deletes data to make room.
    pub fn room_of_majority(&self) -> Room {
        let least = self.roomiest_majority().pop();
        least.map_or(Room::UNLIMITED, |(_, space)| space.room)
    }

    /// A voter that would accept the writes which the volume of this replica's `shard` refuses.
    pub fn roomier_voter(&self, shard: &Shard) -> Option<MemberId> {
        let &(id, space) = self.roomiest_majority().first()?;
        (!space.is_full && shard.space().is_fuller_than(space.room)).then_some(id)
    }
}
