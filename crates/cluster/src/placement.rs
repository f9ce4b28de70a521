//! Which shard holds a database, and the steps by which a database is created, moved and dropped.
//!
//! A *copy* is a database as one shard holds it. A database has one copy, and a second while it moves. The replicas of
//! a shard all hold the same copies.
//!
//! Shard 0 keeps a [`Placement`] for each database. Its leader changes the placement first, and then asks the shards
//! concerned to reconcile their copies with it. To reconcile, a shard's leader locks the database, notes its term,
//! reads the placement behind a read index, does its [`CopyTask`] within that term, and confirms that it still leads.
//! So once it has answered, nothing more is done on the strength of an earlier placement (invariant 7).
//!
//! ```text
//! Creating ──► Ready ──► Moving ───► CleaningUp ──► Ready        any ──► Dropping ──► gone
//!                         │  ▲           ▲
//!                         ▼  │           │
//!                       Cancelling ──────┘
//! ```
//!
//! A move takes effect when the old copy departs, which shard 0 does not take part in. From then on the move can
//! only be finished.

use std::collections::BTreeMap;

use dolerite_store::{CommitNumber, CopyId, DatabaseId, LogIndex, Ownership};
use serde::{Deserialize, Serialize};

/// The time that a database spends in one shard. Each attempt to move the database begins a new epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PlacementEpoch {
    pub number: u32,
    pub shard: u32,
}

impl PlacementEpoch {
    /// The id by which the shard knows its copy of `database` in this epoch.
    pub fn copy_id(self, database: DatabaseId) -> CopyId {
        dolerite_store::copy_id(database, self.number)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlacementPhase {
    Creating,
    Ready,
    /// The database is being moved from `home` to `other`.
    Moving,
    /// The move is being cancelled, which fails if it has already taken effect.
    Cancelling,
    /// The move was made or cancelled, and the copy in `other` has yet to be dropped. Its id is not used again.
    CleaningUp,
    Dropping,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub name: String,
    pub database_id: DatabaseId,
    pub phase: PlacementPhase,
    /// Where the database is, as far as shard 0 knows.
    pub home: PlacementEpoch,
    /// The target of a move that is under way, or the copy that a move has left to clean up.
    pub other: Option<PlacementEpoch>,
    /// The highest number that one of the database's epochs has had.
    pub last_number: u32,
}

/// What a shard's leader has of a database in one epoch, after it has reconciled that copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyStatus {
    /// The copy's ownership, or `None` if the shard has no copy.
    pub ownership: Option<Ownership>,
    /// The copy's last commit.
    pub commit: CommitNumber,
    /// An entry of the shard's log by which the copy had that commit.
    pub index: LogIndex,
}

/// What a shard's leader must do to reconcile its copy with a placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyTask {
    Create,
    /// Copy the database from the given epoch's shard, make that copy depart, and take ownership.
    Fetch(PlacementEpoch),
    Drop,
}

/// What shard 0's leader must do next to bring a placement to its end.
#[derive(Debug, PartialEq, Eq)]
pub enum PlacementStep {
    /// Ask the epoch's shard to reconcile its copy.
    Reconcile(PlacementEpoch),
    /// Store the new placement, or with `None` forget the database. If that ends an epoch, the epoch and its final
    /// status are given too, and are kept so that the database's history can be found.
    Record(Option<Placement>, Option<(PlacementEpoch, CopyStatus)>),
}

impl Placement {
    pub fn new(
        name: &str,
        database_id: DatabaseId,
        phase: PlacementPhase,
        home: PlacementEpoch,
    ) -> Self {
        Self {
            name: name.to_owned(),
            database_id,
            phase,
            home,
            other: None,
            last_number: home.number,
        }
    }

    /// Whether clients can see the database.
    pub fn exists(&self) -> bool {
        use PlacementPhase::*;
        !matches!(self.phase, Creating | Dropping)
    }

    pub fn is_moving(&self) -> bool {
        use PlacementPhase::*;
        matches!(self.phase, Moving | Cancelling)
    }

    /// The epochs in which the copy that serves clients may be, the older first.
    pub fn candidates(&self) -> impl Iterator<Item = PlacementEpoch> + use<> {
        let target = self.other.filter(|_| self.is_moving());
        [self.home].into_iter().chain(target)
    }

    pub fn in_phase(&self, phase: PlacementPhase) -> Self {
        Self {
            phase,
            ..self.clone()
        }
    }

    /// The placement that begins a move to `shard`. Only a database that is ready can move.
    pub fn moving_to(&self, shard: u32) -> Self {
        debug_assert_eq!(self.phase, PlacementPhase::Ready, "invariant 7");
        let number = self.last_number + 1;
        Self {
            other: Some(PlacementEpoch { number, shard }),
            last_number: number,
            ..self.in_phase(PlacementPhase::Moving)
        }
    }

    /// What the shard of `epoch` must do, given the ownership of the `copy` that it has.
    pub fn task(&self, epoch: PlacementEpoch, copy: Option<Ownership>) -> Option<CopyTask> {
        use Ownership::*;
        use PlacementPhase::*;
        let is_home = epoch == self.home;
        let is_other = Some(epoch) == self.other;
        match (self.phase, copy) {
            (Creating, None) if is_home => Some(CopyTask::Create),
            (Moving, None | Some(Arriving)) if is_other => Some(CopyTask::Fetch(self.home)),
            (CleaningUp, Some(Arriving | Departed)) if is_other => Some(CopyTask::Drop),
            (Dropping, Some(_)) if is_home || is_other => Some(CopyTask::Drop),
            _ => None,
        }
    }

    /// Whether the copy in `epoch` may depart for the shard of `successor`.
    pub fn allows_departure(&self, epoch: PlacementEpoch, successor: PlacementEpoch) -> bool {
        self.phase == PlacementPhase::Moving && self.home == epoch && self.other == Some(successor)
    }

    /// The next step, or `None` if the database is ready. `reported` holds what the shards have answered since this
    /// placement was recorded.
    pub fn next_step(
        &self,
        reported: &BTreeMap<PlacementEpoch, CopyStatus>,
    ) -> Option<PlacementStep> {
        if self.phase == PlacementPhase::Ready {
            return None;
        }
        let step = self.next_record(reported);
        Some(step.unwrap_or_else(PlacementStep::Reconcile))
    }

    /// The record that ends the present phase, or else the epoch that must be reconciled before it.
    fn next_record(
        &self,
        reported: &BTreeMap<PlacementEpoch, CopyStatus>,
    ) -> Result<PlacementStep, PlacementEpoch> {
        use PlacementPhase::*;
        use PlacementStep::Record;
        let status = |epoch| reported.get(&epoch).copied().ok_or(epoch);
        // A shard that has not done its task has seen a newer placement, which will replace this one.
        let expect = |epoch, ownership| match status(epoch)? {
            status if status.ownership == ownership => Ok(status),
            _ => Err(epoch),
        };
        let other = self.other.unwrap_or(self.home);
        let ready = || Self {
            other: None,
            ..self.in_phase(Ready)
        };
        Ok(match self.phase {
            Creating => {
                expect(self.home, Some(Ownership::Owned))?;
                Record(Some(ready()), None)
            }
            Moving => {
                expect(other, Some(Ownership::Owned))?;
                let moved = Self {
                    home: other,
                    other: Some(self.home),
                    ..self.in_phase(CleaningUp)
                };
                Record(Some(moved), Some((self.home, status(self.home)?)))
            }
            Cancelling => {
                let has_departed = status(self.home)?.ownership == Some(Ownership::Departed);
                let phase = if has_departed { Moving } else { CleaningUp };
                Record(Some(self.in_phase(phase)), None)
            }
            Ready | CleaningUp => {
                expect(other, None)?;
                Record(Some(ready()), None)
            }
            Dropping => {
                let last = expect(self.home, None)?;
                expect(other, None)?;
                Record(None, Some((self.home, last)))
            }
        })
    }
}
