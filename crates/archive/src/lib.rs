//! Keeps a shard's history in a bucket or a folder, and brings any point of it back.
//!
//! The archive is one numbered chain of *segments*, each holding the log's next entries, and now and then a
//! *snapshot*: a copy of every base file, from which replay can start. A *timeline* is a stretch of the chain
//! without a break. A restore, or a gap in what could be shipped, starts the next.
//!
//! Shard 0's archive is at the top of the bucket, and each other shard has one of its own below it.
//!
//! Invariants, cited by number in the code:
//!
//! 1. No object is ever overwritten. Of two servers that write the same segment, one is told that it exists,
//!    and goes on only if its own log has what that segment ends with.
//! 2. Only committed entries are shipped, so every node of a cluster would ship the same ones.
//! 3. A snapshot's manifest is written after its pages and after the entries that make them whole, and is
//!    deleted before them.
//! 4. The shard never waits for the archive, and keeps a bounded amount of log for it.
//! 5. A manifest lists only databases that were read back from the archive and added up to their checksums. Nothing
//!    before a snapshot is deleted unless it still does so, and has every database that those before it have.
//!
//! `docs/backup-format.md` gives the formats.

mod backup;
mod bucket;
mod catalog;
mod check;
#[cfg(any(test, fuzzing))]
pub mod checks;
mod claim;
mod directory;
mod error;
mod format;
mod pages;
mod past;
mod preflight;
pub mod ranges;
mod restore;
mod retention;
mod route;
mod segments;
mod shipper;
mod status;
mod takeover;
mod time;

pub use backup::{Backup, Options, ReadClusterId};
pub use bucket::{Bucket, Cause, Key, Location};
pub use directory::{CopyRecord, DatabaseRecord, Directory};
pub use dolerite_store::State;
pub use error::{Error, Result};
pub use past::{DatabaseRef, HistoryReader, HistorySource};
pub use restore::{
    Discrepancy, Progress, Restored, RestoredDatabase, Selection, check_not_restoring, restore,
};
pub use route::Point;
pub use status::{Gap, Phase, Status};
pub use time::Time;

#[deprecated = "use HistorySource"]
pub type Provenance = HistorySource;
#[deprecated = "use DatabaseRef"]
pub type Subject = DatabaseRef;
#[deprecated = "use HistoryReader"]
pub type TimeMachine = HistoryReader;

impl HistorySource {
    #[deprecated = "use HistorySource::Local"]
    #[expect(non_upper_case_globals)]
    pub const Here: fn(std::sync::Arc<Backup>) -> Self = Self::Local;
}

impl HistoryReader {
    #[deprecated = "use state_at"]
    pub fn visit(
        &self,
        history: &HistorySource,
        database: &DatabaseRef,
        point: Point,
    ) -> Result<std::sync::Arc<dolerite_store::history::Past>> {
        self.state_at(history, database, point)
    }
}

impl Backup {
    #[deprecated = "use request_stop"]
    pub fn begin_to_stop(&self) {
        self.request_stop();
    }
}
