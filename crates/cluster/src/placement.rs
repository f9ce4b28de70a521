//! Which shard has a database, and the steps by which one is created, moved and dropped.
//!
//! Shard 0 keeps a [`Placement`] for each database. Its leader changes that first, and then has the shards
//! concerned *tend* their copies. To tend, a shard's leader takes a lock on the database, notes its term, reads
//! the placement behind a read index, does its [`Task`] within that term, and confirms that it still leads.
//! So once it has answered, nothing more is done on the word of an earlier placement (invariant 7).
//!
//! ```text
//! Creating ──► Ready ──► Moving ───► Clearing ──► Ready        any ──► Dropping ──► gone
//!                         │  ▲          ▲
//!                         ▼  │          │
//!                        Staying ───────┘
//! ```
//!
//! A move takes effect when the old copy departs, which needs no word from shard 0. From then on it can only be
//! finished.

use std::collections::BTreeMap;

use dolerite_store::Ownership;
use serde::{Deserialize, Serialize};

/// A database's time in one shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PlacementEpoch {
    pub number: u32,
    pub shard: u32,
}

impl PlacementEpoch {
    /// What the shard knows its copy by.
    pub fn id(self, database_id: u64) -> u64 {
        database_id.wrapping_add(self.number.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Creating,
    Ready,
    /// To the other stay.
    Moving,
    /// The move is called off, unless it has taken effect.
    Staying,
    /// The move has been made or called off, and the other stay's copy has yet to go. Its id is not used again.
    Clearing,
    Dropping,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub name: String,
    pub database_id: u64,
    pub phase: Phase,
    pub home: PlacementEpoch,
    pub other: Option<PlacementEpoch>,
    /// The highest number that a stay has had.
    pub last_number: u32,
}

/// What a shard's leader has of one stay, once it has tended it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyStatus {
    /// `None` if there is no copy.
    pub ownership: Option<Ownership>,
    /// The copy's last commit, and an entry of the shard's log by which it had that.
    pub commit: u64,
    pub index: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Create,
    /// Copy the database from there, have it depart, and take it over.
    Fetch(PlacementEpoch),
    Drop,
}

/// What shard 0's leader does next.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Reconcile(PlacementEpoch),
    /// `None` forgets the database. The stay that this ends, if any, is kept for its history.
    Record(Option<Placement>, Option<(PlacementEpoch, CopyStatus)>),
}

impl Placement {
    pub fn new(name: &str, database_id: u64, phase: Phase, home: PlacementEpoch) -> Self {
        let (name, other, last_number) = (name.to_owned(), None, home.number);
        Self {
            name,
            database_id,
            phase,
            home,
            other,
            last_number,
        }
    }

    /// Whether clients can name it.
    pub fn exists(&self) -> bool {
        !matches!(self.phase, Phase::Creating | Phase::Dropping)
    }

    pub fn is_moving(&self) -> bool {
        matches!(self.phase, Phase::Moving | Phase::Staying)
    }

    /// Where the copy that clients use may be, the older first.
    pub fn candidates(&self) -> impl Iterator<Item = PlacementEpoch> + use<> {
        let is_moving = self.is_moving();
        [self.home]
            .into_iter()
            .chain(self.other.filter(|_| is_moving))
    }

    pub fn in_phase(&self, phase: Phase) -> Self {
        Self {
            phase,
            ..self.clone()
        }
    }

    /// It must be ready.
    pub fn moving_to(&self, shard: u32) -> Self {
        let number = self.last_number + 1;
        Self {
            other: Some(PlacementEpoch { number, shard }),
            last_number: number,
            ..self.in_phase(Phase::Moving)
        }
    }

    /// What the shard of `placement_epoch` is to do, when that is what it has.
    pub fn task(&self, placement_epoch: PlacementEpoch, copy: Option<Ownership>) -> Option<Task> {
        let (is_home, is_other) = (
            placement_epoch == self.home,
            Some(placement_epoch) == self.other,
        );
        match (self.phase, copy) {
            (Phase::Creating, None) if is_home => Some(Task::Create),
            (Phase::Moving, None | Some(Ownership::Arriving)) if is_other => {
                Some(Task::Fetch(self.home))
            }
            (Phase::Clearing, Some(Ownership::Arriving | Ownership::Departed)) if is_other => {
                Some(Task::Drop)
            }
            (Phase::Dropping, Some(_)) if is_home || is_other => Some(Task::Drop),
            _ => None,
        }
    }

    /// Whether the copy of `placement_epoch` may depart for the shard of `successor`.
    pub fn lets_depart(&self, placement_epoch: PlacementEpoch, successor: PlacementEpoch) -> bool {
        self.phase == Phase::Moving && self.home == placement_epoch && self.other == Some(successor)
    }

    /// `found` is what the shards have said since this placement was recorded. `None` if it is ready.
    pub fn next_step(&self, found: &BTreeMap<PlacementEpoch, CopyStatus>) -> Option<Step> {
        let finding = |placement_epoch: PlacementEpoch| {
            found
                .get(&placement_epoch)
                .copied()
                .ok_or(Step::Reconcile(placement_epoch))
        };
        // A shard that has not done its task has seen another placement, which this one will give way to.
        let when =
            |placement_epoch, ownership| match finding(placement_epoch)?.ownership == ownership {
                true => Ok(()),
                false => Err(Step::Reconcile(placement_epoch)),
            };
        let ready = || {
            Step::Record(
                Some(Self {
                    other: None,
                    ..self.in_phase(Phase::Ready)
                }),
                None,
            )
        };
        let decide = |other: PlacementEpoch| {
            Ok(match self.phase {
                Phase::Creating => when(self.home, Some(Ownership::Owned)).map(|()| ready())?,
                Phase::Moving => {
                    when(other, Some(Ownership::Owned))?;
                    let moved = Self {
                        home: other,
                        other: Some(self.home),
                        ..self.in_phase(Phase::Clearing)
                    };
                    Step::Record(Some(moved), Some((self.home, finding(self.home)?)))
                }
                Phase::Staying => {
                    let has_departed = finding(self.home)?.ownership == Some(Ownership::Departed);
                    Step::Record(
                        Some(self.in_phase(if has_departed {
                            Phase::Moving
                        } else {
                            Phase::Clearing
                        })),
                        None,
                    )
                }
                Phase::Ready | Phase::Clearing => when(other, None).map(|()| ready())?,
                Phase::Dropping => {
                    when(self.home, None).and_then(|()| when(other, None))?;
                    Step::Record(None, Some((self.home, finding(self.home)?)))
                }
            })
        };
        (self.phase != Phase::Ready)
            .then(|| decide(self.other.unwrap_or(self.home)).unwrap_or_else(|step| step))
    }
}
