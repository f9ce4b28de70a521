//! Versioned pages over ordinary files, made durable by a log of the bytes that changed.
//!
//! A [`Shard`] is one log and the [`Database`]s that write to it. A database is a *base file*, mapped
//! read-only, plus newer *versions* of some of its pages. A [`Reader`] pins one commit and sees every
//! page as of it. The one writer pins the *tip*, which includes commits that are not on disk yet, fills a
//! [`WriteSet`] and commits it. All drafts committed while the disk was busy form one *group*: one commit
//! number, one diff of each page, one [`Receipt`].
//!
//! Invariants, cited by number in the code:
//!
//! 1. A receipt succeeds, and readers see a commit, only after its log entry is synced, in a cluster on a
//!    majority.
//! 2. A database's commits reach the log in order, each naming its parent. Once one is lost, so is
//!    everything built on it.
//! 3. Deltas hold absolute bytes, so replay repairs a page in any state between two checkpoints.
//! 4. Pages past a commit's lowest size that it did not write are zero.
//! 5. A page's memory stays valid and unchanged for as long as the pin under which it was found.
//! 6. A checkpoint writes only a durable commit that is no newer than any pin.
//! 7. The log is purged, and files are renamed or removed, only as far as a synced manifest allows.
//! 8. Bytes whose sync failed are never trusted: they are abandoned or written again.
//! 9. In a cluster a node has at most one *reign* in a term. Only then can tips be claimed, and it begins
//!    only once every earlier entry is applied. So each entry in the log follows its parent.
//! 10. Clients can pin only a database that its shard *owns*. One that has *departed* is never owned again,
//!     and its copy in another shard is owned only after that is durable.
//! 11. Every page has an expected hash, and the hashes add up to the checksum in the log. A page that was read
//!     from a disk is served, built on or copied only if it has that hash. One that does not is *damaged*: it keeps
//!     its expected hash through later commits and checkpoints, until a good copy takes its place.
//!
//! `docs/storage-format.md` gives the formats and what is assumed of the disk.

mod background;
mod base_file;
mod batcher;
mod catalog;
mod checkpoint;
#[cfg(any(test, fuzzing))]
pub mod checks;
mod codec;
mod committer;
mod damage;
mod database;
mod delta;
pub mod disk;
mod entry;
mod error;
mod export;
mod folder;
mod group;
pub mod history;
mod inbox;
mod links;
pub mod log;
mod manifest;
pub mod meters;
mod moving;
mod neighbours;
mod numbers;
mod page_hashes;
mod pages;
mod pinned_export;
mod receipt;
mod recovery;
mod redo;
mod repair;
mod replay;
mod replication;
mod scrub;
pub mod sealed;
mod shard;
mod snapshot;
mod staged;
mod state;
mod vitals;
mod volume;
mod watch;
mod write_set;

pub use catalog::check_name;
pub use codec::COUNT_LIMIT;
pub use damage::{Damage, DamageReport};
pub use database::{Applied, Database};
pub use entry::RequestId;
pub use error::{Error, Result};
pub use export::Export;
pub use folder::{Handle, replace_file};
pub use manifest::MembershipEntry;
pub use moving::{Arrival, Departure, PageBatch};
pub use neighbours::MemberRecord;
pub(crate) use numbers::AtomicNumber;
pub use numbers::{
    CommitNumber, CopyId, DatabaseId, FileId, LogIndex, Sequential, Stamp, Term, copy_id,
};
pub use pages::{Check, Mapping, Reader, forget_checked_pages};
pub use pinned_export::PinnedExport;
pub use receipt::Receipt;
pub use repair::{RepairReply, RepairRequest, RepairSource, repair};
pub use replication::{ReadRound, RequestWatch};
pub use scrub::{Scrub, verify};
pub use shard::{Options, Shard};
pub use snapshot::{Position, ReceivedSnapshot, Snapshot, SnapshotReceiver};
pub use staged::{SealedFile, StagedFile};
pub use state::{Ownership, State};
pub use vitals::Condition;
pub use volume::{Room, Space, Volume, VolumeFault};
pub use write_set::WriteSet;
