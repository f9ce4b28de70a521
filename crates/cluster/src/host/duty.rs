//! Taking a shard on, and giving one up. Both block on the disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use dolerite_store::{MemberRecord, Shard};

use crate::{Membership, NodeId, Result, found};

pub enum ReplicaChange {
    /// Become this member of the group: a founder if its first roster is given, or else one to be filled.
    Take(NodeId, Option<Membership>),
    /// Go on as this member, whose shard could not be started without shard 0's roster.
    Resume(NodeId),
    /// Cease to be this member.
    Vacate(NodeId),
}

impl ReplicaChange {
    pub fn member(&self) -> NodeId {
        let (Self::Take(member, _) | Self::Resume(member) | Self::Vacate(member)) = self;
        *member
    }

    /// `first` is shard 0. The shard `number` must be closed or discarded. Returns it if it was taken. After a
    /// failure it can be tried again.
    pub fn perform(self, first: &Shard, number: u32) -> Result<Option<Arc<Shard>>> {
        match self {
            Self::Take(member, founding) => {
                let seat = MemberRecord {
                    member,
                    is_vacated: false,
                };
                // An earlier attempt may have got as far as the seat, but nobody has heard of that.
                first.record_seat(
                    number,
                    MemberRecord {
                        member: member - 1,
                        is_vacated: true,
                    },
                )?;
                first.erase_neighbour(number)?;
                let shard = first.open_neighbour(number)?;
                let taken = founding.map_or(Ok(()), |membership| found(&shard, membership));
                // Last, so that a seat never lacks its first entry.
                let taken = taken.and_then(|()| Ok(first.record_seat(number, seat)?));
                taken.inspect_err(|_| shard.discard())?;
                Ok(Some(Arc::new(shard)))
            }
            Self::Resume(_) => Ok(Some(Arc::new(first.open_neighbour(number)?))),
            Self::Vacate(member) => {
                first.record_seat(
                    number,
                    MemberRecord {
                        member,
                        is_vacated: true,
                    },
                )?;
                first.erase_neighbour(number)?;
                Ok(None)
            }
        }
    }
}

/// A seat, and its shard unless it is vacated.
pub type StoredShard = (MemberRecord, Option<Arc<Shard>>);

/// Opens the shards that a data folder has besides `first`, and finishes removing those that it has given up.
pub fn open_stored_shards(first: &Shard) -> Result<BTreeMap<u32, StoredShard>> {
    let open = |(number, seat): (u32, MemberRecord)| {
        let shard = match seat.is_vacated {
            true => first.erase_neighbour(number).map(|()| None)?,
            false => Some(Arc::new(first.open_neighbour(number)?)),
        };
        Ok((number, (seat, shard)))
    };
    first.seats()?.into_iter().map(open).collect()
}
