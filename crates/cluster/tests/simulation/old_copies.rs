//! An operator copies a stopped node's folder, and later puts the copy back.
//!
//! The old copy is sure to be detected only if every other voter has seen more of the node, so it is put back only then.

use dolerite_cluster::{MemberId, Membership};
use dolerite_simdisk::Image;
use dolerite_store::Shard;
use dolerite_store::log::{EntryId, PeerProgress};

use crate::world::World;

/// A node that has been down for this long receives no message that was sent before it went down.
const LONGEST_DELAY: u64 = 2000;

pub struct FolderCopy {
    image: Image,
    membership: Option<Membership>,
    has: PeerProgress,
}

impl FolderCopy {
    /// `shard` must have been closed, and `image` is its disk.
    pub fn new(shard: &Shard, image: Image) -> Self {
        let index = shard.log().indexes().end - 1;
        let term = shard.log().term(index).unwrap_or_default();
        Self {
            image,
            membership: Membership::of(shard).unwrap(),
            has: PeerProgress {
                term: shard.log().vote().term,
                entry: EntryId { term, index },
            },
        }
    }
}

impl World {
    pub fn copy_or_put_back(&mut self) {
        let is_idle = self.pending_change.is_none() && self.old_copy.is_none();
        let Some(membership) = self.leaders_membership().filter(|_| is_idle) else {
            return;
        };
        let voters =
            |membership: &Membership| Vec::from_iter(membership.voters().map(|voter| voter.id));
        let (running, voters_now) = (self.running(), voters(&membership));
        (self.copies)
            .retain(|_, copy| copy.membership.as_ref().map(voters).as_ref() == Some(&voters_now));
        let would_be_detected = |&node: &MemberId| {
            let Some(copy) = self.copies.get(&node) else {
                return false;
            };
            let has_seen_more = |&other: &MemberId| {
                let log = self.server(other).shard.log();
                let seen = log.peers().of(node.into()).unwrap_or_default();
                (seen.term > copy.has.term || seen.entry > copy.has.entry)
                    && log.sync_watermark().is_ok()
                    && !self.server(other).has_lost_power()
            };
            (voters_now.iter().filter(|&&other| other != node)).all(has_seen_more)
        };
        if voters_now.len() >= 3
            && voters_now.iter().all(|voter| running.contains(voter))
            && let Some(node) = voters_now.iter().copied().find(would_be_detected)
        {
            self.cut_power(node);
            self.put_back(node);
        } else if let Some(&node) = running.iter().find(|node| !self.copies.contains_key(node)) {
            self.stop_cleanly(node);
        } else if let Some(leader) = self.leader() {
            // This simulation has no node heartbeats, so all others hear from a member only in an election.
            self.stop_cleanly(leader);
        }
    }

    /// Replaces the disk of `node`, which must be down, with its old copy.
    pub fn put_back(&mut self, node: MemberId) {
        self.count("old copies");
        let machine = self.machines.get_mut(&node).unwrap();
        machine.image = self.copies.remove(&node).unwrap().image;
        machine.is_down_until = self.now + LONGEST_DELAY;
        self.old_copy = Some(node);
    }
}
