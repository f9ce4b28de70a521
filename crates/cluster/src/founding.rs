//! Making a shard the start of a new cluster: from a single node's data, or from what a lost cluster left.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::task::Waker;

use bytes::Bytes;
use dolerite_store::Shard;
use dolerite_store::log::{Entry, EntryKind, Hold, Marks, Vote};

use crate::error::refused;
use crate::identity::Identity;
use crate::ids::new_id;
use crate::{Member, Membership, NodeId, Result, Role, open_stored_shards};

/// More than the lost majority can have made without the survivor, so that its members see that they are out.
const LOST_EDITIONS: u64 = 1000;

/// Commits all that the log holds, and then a first roster. Members that do not do the same get it by snapshot.
pub fn found(shard: &Shard, mut membership: Membership) -> Result<()> {
    let log = shard.log();
    let (next_index, term) = (log.indexes().end, log.vote().term + 1);
    // A snapshot may have brought a roster from past the end of the log, and the new one must come later.
    let index = next_index.max(shard.membership().map_or(0, |old| old.index + 1));
    membership.members.sort_by(|a, b| a.name.cmp(&b.name));
    membership.founded_at = index;
    let entry = |index, kind, payload| Entry {
        index,
        term,
        kind,
        payload,
    };
    let mut entries =
        Vec::from_iter((next_index..index).map(|at| entry(at, EntryKind::Empty, Bytes::new())));
    entries.push(entry(
        index,
        EntryKind::MembershipEntry,
        membership.encode().into(),
    ));
    let marks = Marks {
        vote: Some(Vote { term, candidate: 0 }),
        committed: Some(index),
    };
    log.append(&entries, marks)?;
    log.set_lost(None);
    while shard.commit_index() < index {
        shard.apply(index)?;
    }
    Ok(())
}

/// What a stopped member has of one shard. Of several, the one with the highest term, and then index, has the most.
pub struct LogSummary {
    pub shard: u32,
    pub last_term: u64,
    pub last_index: u64,
    /// Entries after this one may never have been acknowledged.
    pub committed: u64,
}

/// A stopped member's data folder.
pub struct Survivor {
    pub name: String,
    /// Whether the cluster has more shards than one, which are then recovered one by one.
    pub is_sharded: bool,
    /// By shard, with its roster and this node's id in that.
    shards: BTreeMap<u32, (Arc<Shard>, Membership, NodeId)>,
    /// A backup may have yet to ship the logs.
    _holds: Vec<Hold>,
}

impl Survivor {
    pub fn open(data: &Path, first: Arc<Shard>) -> Result<Self> {
        let (identity, membership) = (Identity::read(data)?, Membership::of(&first)?);
        let Some((own, membership)) = identity
            .zip(membership)
            .filter(|(own, all)| all.member(own.id).is_some())
        else {
            return refused(format!("{} holds no member of a cluster", data.display()));
        };
        let (is_sharded, mut shards) = (membership.shard_count() > 1, BTreeMap::new());
        for (number, (seat, shard)) in open_stored_shards(&first)? {
            if let Some(shard) = shard
                && let Some(membership) = Membership::of(&shard)?
            {
                shards.insert(number, (shard, membership, seat.member));
            }
        }
        shards.insert(0, (first, membership, own.id));
        let holds = shards
            .values()
            .map(|(shard, ..)| shard.log().hold(0))
            .collect();
        Ok(Self {
            name: own.name,
            is_sharded,
            shards,
            _holds: holds,
        })
    }

    pub fn log_summaries(&self) -> Vec<LogSummary> {
        let describe = |(shard, ..): &(Arc<Shard>, _, _)| {
            let last_index = shard.log().indexes().end - 1;
            LogSummary {
                shard: shard.number(),
                last_term: shard.log().term(last_index).unwrap_or_default(),
                last_index,
                committed: shard.commit_index(),
            }
        };
        self.shards.values().map(describe).collect()
    }

    /// Makes it the only voter of `shard`. A cluster of one shard becomes a new one, which the old members cannot
    /// enter with their data. One of several keeps its nodes, which have the other shards.
    pub fn recover(&self, shard: u32) -> Result<()> {
        let Some((shard, old, own)) = self.shards.get(&shard) else {
            return refused(format!("this node has no copy of shard {shard}"));
        };
        let mut membership = Membership {
            epoch: old.epoch + LOST_EDITIONS,
            ..old.clone()
        };
        match (self.is_sharded, shard.number()) {
            (true, 0) => {
                let voters = membership
                    .members
                    .iter_mut()
                    .filter(|one| one.role != Role::Replica);
                voters.for_each(|member| member.role = Role::Learner);
            }
            (true, _) => membership.members = vec![Member::new(*own, Role::Voter)],
            (false, _) => {
                membership.members.retain(|member| member.id == *own);
                (membership.cluster, membership.removed) = (new_id()?, Vec::new());
            }
        }
        let membership = membership.with_member(*own, |member| {
            (member.role, member.is_leaving) = (Role::Voter, false)
        });
        shard.replicate(Waker::noop().clone());
        found(shard, membership)?;
        Ok(shard.close()?)
    }
}
