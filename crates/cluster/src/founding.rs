//! Makes a shard the start of a new Raft group: from a single node's data, or from what is left of a lost cluster.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::task::Waker;

use bytes::Bytes;
use dolerite_store::log::{BatchMetadata, Entry, EntryKind, Hold, Vote};
use dolerite_store::{LogIndex, Shard, Term};

use crate::error::refused;
use crate::identity::Identity;
use crate::ids::new_id;
use crate::{Member, MemberId, Membership, Result, Role, member_of, open_stored_shards};

/// A recovery raises the membership epoch by this much. The lost majority cannot have made as many changes without
/// the survivor, so any of its members that return will see that they have been dropped.
const RECOVERY_EPOCHS: u64 = 1000;

/// Commits all that the log holds, and then `membership` as the group's first. A member that does not write the same
/// entry itself gets it in a Raft snapshot.
pub fn found(shard: &Shard, mut membership: Membership) -> Result<()> {
    let log = shard.log();
    let term = log.vote().term + 1;
    let end = log.indexes().end;
    // A Raft snapshot may have brought a membership from past the end of the log, and the new one must come later.
    let old = shard.state_machine().membership();
    let index = old.map_or(end, |old| end.max(old.index + 1));
    // The log may hold a rise that the lost members committed, and entries that rely on it (invariant 11).
    for unapplied in (shard.applied_index() + 1).up_to(end) {
        if log.kind(unapplied) == Some(EntryKind::Membership) {
            let later = Membership::decode(&log.read_as_stored(unapplied)?.payload)?;
            membership.version = membership.version.max(later.version);
        }
    }
    membership.members.sort_by(|a, b| a.name.cmp(&b.name));
    membership.founded_at = index;
    let entry = |index, kind, payload| Entry {
        index,
        term,
        kind,
        payload,
    };
    let padding = |at| entry(at, EntryKind::Empty, Bytes::new());
    let mut entries = Vec::from_iter(end.up_to(index).map(padding));
    let payload = membership.encode().into();
    entries.push(entry(index, EntryKind::Membership, payload));
    let metadata = BatchMetadata {
        vote: Some(Vote { term, candidate: 0 }),
        committed: Some(index),
    };
    log.append(&entries, metadata)?;
    log.set_lost(None);
    while shard.applied_index() < index {
        shard.state_machine().apply(index)?;
    }
    Ok(())
}

/// How much of one shard's log a stopped node has. Of several nodes, the one with the highest last term, and then
/// the highest last index, has the most.
pub struct LogSummary {
    pub shard: u32,
    pub last_term: Term,
    pub last_index: LogIndex,
    /// The entries after this one may never have been acknowledged.
    pub committed: LogIndex,
}

/// The data folder of a stopped node, from which a cluster that has lost its majority can be recovered.
pub struct Survivor {
    pub name: String,
    /// Whether the cluster has several shards, which are then recovered one by one.
    pub is_sharded: bool,
    replicas: BTreeMap<u32, StoppedReplica>,
}

struct StoppedReplica {
    id: MemberId,
    shard: Arc<Shard>,
    membership: Membership,
    /// Keeps the log from being purged, since the backup may have yet to ship it.
    _hold: Hold,
}

impl StoppedReplica {
    /// Returns `None` if the shard has never received a membership.
    fn open(id: MemberId, shard: Arc<Shard>) -> Result<Option<Self>> {
        Ok(Membership::of(&shard)?.map(|membership| Self {
            id,
            _hold: shard.log().hold(LogIndex::MIN),
            shard,
            membership,
        }))
    }
}

impl Survivor {
    /// `first` is shard 0 of the folder `data`.
    pub fn open(data: &Path, first: Arc<Shard>) -> Result<Self> {
        let no_member = || refused(format!("{} holds no member of a cluster", data.display()));
        let Some(identity) = Identity::read(data)? else {
            return no_member();
        };
        let first = StoppedReplica::open(member_of(identity.id), first)?;
        let Some(first) = first.filter(|it| it.membership.member(it.id).is_some()) else {
            return no_member();
        };
        let is_sharded = first.membership.shard_count() > 1;
        let mut replicas = BTreeMap::new();
        for (number, (record, shard)) in open_stored_shards(&first.shard)? {
            if let Some(shard) = shard
                && let Some(replica) = StoppedReplica::open(record.member.into(), shard)?
            {
                replicas.insert(number, replica);
            }
        }
        replicas.insert(0, first);
        Ok(Self {
            name: identity.name,
            is_sharded,
            replicas,
        })
    }

    pub fn log_summaries(&self) -> Vec<LogSummary> {
        let summarize = |StoppedReplica { shard, .. }: &StoppedReplica| {
            let last_index = shard.log().indexes().end - 1;
            LogSummary {
                shard: shard.number(),
                last_term: shard.log().term(last_index).unwrap_or_default(),
                last_index,
                committed: shard.applied_index(),
            }
        };
        self.replicas.values().map(summarize).collect()
    }

    /// Makes this node the only voter of shard `number`.
    ///
    /// A cluster of one shard becomes a new cluster, which the old members cannot enter with their data. A cluster
    /// of several shards keeps its id and its nodes, since those hold the other shards.
    pub fn recover(&self, number: u32) -> Result<()> {
        let Some(own) = self.replicas.get(&number) else {
            return refused(format!("this node has no copy of shard {number}"));
        };
        let mut membership = own.membership.clone();
        membership.epoch += RECOVERY_EPOCHS;
        if !self.is_sharded {
            membership.members.retain(|member| member.id == own.id);
            membership.cluster = new_id()?;
            membership.removed.clear();
        } else if number == 0 {
            let members = membership.members.iter_mut();
            for member in members.filter(|member| member.role != Role::Replica) {
                member.role = Role::Learner;
            }
        } else {
            membership.members = vec![Member::new(own.id, Role::Voter)];
        }
        let membership = membership.with_member(own.id, |member| {
            member.role = Role::Voter;
            member.is_leaving = false;
        });
        own.shard.state_machine().enable(Waker::noop().clone());
        found(&own.shard, membership)?;
        Ok(own.shard.close()?)
    }
}
