//! Creates and removes a node's replicas of the shards other than 0, as those shards' memberships require.

use std::collections::BTreeMap;
use std::sync::Arc;

use dolerite_store::{MemberRecord, Shard};

use crate::{MemberId, Membership, NodeId, Result, TICKS_PER_ELECTION, found, member_of};

/// How long the next change waits after one has failed.
const RETRY_TICKS: u64 = 2 * TICKS_PER_ELECTION;

pub enum ReplicaChange {
    /// Become this member. A founder is given the group's first membership, and any other member starts empty.
    Create(MemberId, Option<Membership>),
    /// Go on as this member, whose shard could not be opened while shard 0 had no membership.
    Reopen(MemberId),
    /// Stop being this member, and erase the shard.
    Remove(MemberId),
}

impl ReplicaChange {
    pub fn member(&self) -> MemberId {
        let (Self::Create(member, _) | Self::Reopen(member) | Self::Remove(member)) = self;
        *member
    }

    /// What the disk records for the shard once the change has been made.
    fn record(&self) -> MemberRecord {
        MemberRecord {
            member: self.member().into(),
            is_vacated: matches!(self, Self::Remove(_)),
        }
    }

    /// Makes the change on disk, and returns shard `number` unless it was removed. It blocks, and can be tried again
    /// after a failure. `first` is shard 0, and shard `number` must be closed or discarded.
    pub fn perform(self, first: &Shard, number: u32) -> Result<Option<Arc<Shard>>> {
        let folder = first.data_folder();
        let record = self.record();
        match self {
            Self::Create(_, founding) => {
                // An earlier attempt may have recorded this member, which no other node has heard from yet. The
                // record is taken back while the shard is erased, to an id that still rules out earlier members.
                let predecessor = MemberRecord {
                    member: record.member - 1,
                    is_vacated: true,
                };
                folder.write_member_record(number, predecessor)?;
                folder.erase_shard(number)?;
                let shard = folder.open_shard(number)?;
                let founded = founding.map_or(Ok(()), |membership| found(&shard, membership));
                // The record is written last, so that a founder on record never lacks its first entry.
                let created =
                    founded.and_then(|()| Ok(folder.write_member_record(number, record)?));
                created.inspect_err(|_| shard.discard())?;
                Ok(Some(Arc::new(shard)))
            }
            Self::Reopen(_) => Ok(Some(Arc::new(folder.open_shard(number)?))),
            Self::Remove(_) => {
                folder.write_member_record(number, record)?;
                folder.erase_shard(number)?;
                Ok(None)
            }
        }
    }
}

/// Which member of a shard's group this node is or last was, and the shard unless that member has been removed.
pub type StoredShard = (MemberRecord, Option<Arc<Shard>>);

/// Opens the shards that a data folder has besides `first`, and finishes erasing those that were removed.
pub fn open_stored_shards(first: &Shard) -> Result<BTreeMap<u32, StoredShard>> {
    let folder = first.data_folder();
    let mut stored = BTreeMap::new();
    for (number, record) in folder.member_records()? {
        let shard = if record.is_vacated {
            folder.erase_shard(number)?;
            None
        } else {
            Some(Arc::new(folder.open_shard(number)?))
        };
        stored.insert(number, (record, shard));
    }
    Ok(stored)
}

/// Decides which [`ReplicaChange`]s a node must make, and tracks those under way. Both maps are by shard.
pub(super) struct ReplicaPlanner {
    node: NodeId,
    on_disk: BTreeMap<u32, MemberRecord>,
    /// What each change under way will have recorded when it succeeds.
    pending: BTreeMap<u32, MemberRecord>,
    retry_at: u64,
}

impl ReplicaPlanner {
    pub fn new(node: NodeId, on_disk: BTreeMap<u32, MemberRecord>) -> Self {
        Self {
            node,
            on_disk,
            pending: BTreeMap::new(),
            retry_at: 0,
        }
    }

    /// Begins the change that `shard` needs, if any. `nodes` is shard 0's membership, and `latest` is the newest
    /// durable membership that any leader of `shard` has shown.
    pub fn begin(
        &mut self,
        now: u64,
        shard: u32,
        is_open: bool,
        nodes: &Membership,
        latest: Option<&Membership>,
    ) -> Option<ReplicaChange> {
        if now < self.retry_at || self.pending.contains_key(&shard) {
            return None;
        }
        let record = self.on_disk.get(&shard);
        let change = if let Some(record) = record.filter(|record| !record.is_vacated) {
            let member = MemberId::from(record.member);
            if latest.is_some_and(|latest| latest.has_dropped(member)) {
                ReplicaChange::Remove(member)
            } else if !is_open {
                ReplicaChange::Reopen(member)
            } else {
                return None;
            }
        } else {
            let first = || nodes.first_membership_of(shard);
            let member = match latest {
                Some(latest) => latest.on_node(self.node)?.id,
                None => first()?.on_node(self.node)?.id,
            };
            // A member that has given up its log must never return (invariant 5).
            if record.is_some_and(|removed| MemberId::from(removed.member) >= member) {
                return None;
            }
            ReplicaChange::Create(member, first().filter(|_| member == member_of(self.node)))
        };
        self.pending.insert(shard, change.record());
        Some(change)
    }

    pub fn finish(&mut self, now: u64, shard: u32, has_succeeded: bool) {
        let record = self.pending.remove(&shard).expect("the change was begun");
        if !has_succeeded {
            self.retry_at = now + RETRY_TICKS;
        } else if let Some(earlier) = self.on_disk.insert(shard, record) {
            let is_same_member = earlier.member == record.member;
            assert!(
                is_same_member != earlier.is_vacated && earlier.member <= record.member,
                "invariant 5"
            );
        }
    }
}
