//! The room on each member's volume. A leader takes only the growth that a majority has room for, so that the
//! followers' reserves are still there when someone deletes data.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use dolerite_store::Room;

use super::{Replica, TICKS_PER_ELECTION};
use crate::NodeId;
use crate::host::Claim;

#[derive(Clone, Copy)]
struct Heard {
    room: Room,
    is_full: bool,
    heard_at: u64,
}

/// What each other member last claimed.
#[derive(Default)]
pub(super) struct Rooms(BTreeMap<NodeId, Heard>);

impl Rooms {
    pub fn note(&mut self, claim: &Claim, now: u64) {
        let heard = Heard {
            room: claim.room,
            is_full: claim.is_full,
            heard_at: now,
        };
        self.0.insert(claim.member, heard);
    }

    pub fn is_full(&self, member: NodeId) -> bool {
        self.0.get(&member).is_some_and(|heard| heard.is_full)
    }
}

impl Replica {
    /// The other voters, the roomiest first, cut to as many as make a majority with this one.
    fn roomiest_majority(&self) -> Vec<(NodeId, Heard)> {
        let voters = || {
            self.membership
                .iter()
                .flat_map(|membership| membership.voters())
        };
        let others = voters().filter(|voter| voter.id != self.settings.id);
        let known = others.filter_map(|voter| Some((voter.id, *self.rooms.0.get(&voter.id)?)));
        let mut known = Vec::from_iter(known);
        known.sort_by_key(|(_, heard)| Reverse(heard.room));
        known.truncate(voters().count() / 2);
        known
    }

    pub(super) fn limit_growth(&mut self) {
        let now = self.now;
        (self.rooms.0).retain(|_, heard| now <= heard.heard_at + TICKS_PER_ELECTION);
        if self.leading.is_some() {
            let least = self.roomiest_majority().pop();
            (self.shard).limit_growth(least.map_or(Room::UNLIMITED, |(_, heard)| heard.room));
        }
    }

    /// A voter that would take the writes which this leader's volume refuses.
    pub(super) fn roomier_voter(&self) -> Option<NodeId> {
        let (id, heard) = *self.roomiest_majority().first()?;
        (!heard.is_full && self.shard.is_fuller_than(heard.room)).then_some(id)
    }
}
