//! Continuous backup of a shard to a bucket or a folder, and point-in-time recovery from it.
//!
//! An archive holds one numbered chain of *segments*, each with the log's next entries, and periodic *base backups*:
//! copies of every database file, from which replay can start. Flags, messages and stored paths call those "snapshots".
//! A *timeline* is an unbroken part of the chain. A restore, or a gap in the log that was shipped, starts a new one.
//!
//! Shard 0's archive is at the top of the bucket, and each other shard has one of its own below it. `shipper` writes an
//! archive. `restore` and `past` read it, and both use `plan` to choose what to replay.
//!
//! Invariants, cited by number in the code:
//!
//! 1. No object is ever overwritten. Of two servers that write the same segment, one is told that it exists,
//!    and goes on only if its own log has what that segment ends with.
//! 2. Only committed entries are shipped, so every node of a cluster would ship the same ones.
//! 3. A base backup's manifest is written after its pages and after the entries that make them consistent, and is
//!    deleted before them.
//! 4. The shard never waits for the archive, and keeps a bounded amount of log for it.
//! 5. A manifest lists only databases that were read back from the archive and added up to their checksums. Nothing
//!    before a base backup is deleted unless it still does so, and has every database that those before it have.
//!
//! `docs/backup-format.md` gives the formats.

mod backup;
mod bucket;
mod catalog;
mod check;
mod directory;
mod error;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod owner;
mod pages;
mod past;
mod plan;
mod preflight;
pub mod ranges;
mod restore;
mod retention;
mod segments;
mod shipper;
mod status;
mod takeover;
mod time;

pub use backup::{Backup, Options, ReadClusterId};
pub use bucket::{Bucket, Cause, Key, Location};
pub use catalog::wait_for_entry;
pub use directory::{CopyRecord, DatabaseRecord, Directory};
pub use dolerite_store::State;
pub use error::{Error, Result};
pub use past::{DatabaseRef, HistoryReader, HistorySource};
pub use plan::Point;
pub use preflight::{check_before_serving, check_key};
pub use restore::{
    Discrepancy, Progress, Restored, RestoredDatabase, Selection, check_not_restoring, restore,
};
pub use status::{Gap, Phase, Status};
pub use time::Time;
