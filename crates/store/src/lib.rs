//! Versioned pages over ordinary files, made durable by a log of the bytes that changed.
//!
//! A [`Shard`] is one log and the [`Database`]s that write to it. A database is a *base file*, mapped read-only, plus
//! newer *versions* of some of its pages. A [`Reader`] pins one commit and sees every page as of it. The *tip* is a
//! database's newest commit, durable or not, and a [`Receipt`] tells when it has become durable.
//!
//! Each commit has a random [`CommitId`], by which the next names its parent. A large commit is logged in several
//! entries, as numbered *fragments*. A [`Database`] is one shard's *copy* of what clients call a database. There is only
//! one, except while the database moves between shards.
//!
//! A write takes this path:
//!
//! | Step | What happens                                                          | Where                      |
//! |------|-----------------------------------------------------------------------|----------------------------|
//! | 1    | The one writer pins the tip, and fills a [`WriteSet`].                | `pages::reader`            |
//! | 2    | The write set joins the open *commit group*, and gets its receipt.    | `database::writer`         |
//! | 3    | The group's pages are compared with their parents, to make an entry.  | `batcher`, `commit_group`  |
//! | 4    | A single node syncs the entry. A leader proposes it to Raft.          | `committer`, `replication` |
//! | 5    | The group is published to readers, and its receipt succeeds.          | `database::publisher`      |
//! | 6    | A checkpoint writes the versions to the base file and purges the log. | `checkpoint`               |
//!
//! The code cites and asserts these invariants by number. Bytes from a disk or a peer that break one are an
//! [`Error`], and never a panic.
//!
//! 1. A receipt succeeds, and readers see a commit, only after its log entry is synced, in a cluster on a
//!    majority.
//! 2. A database's commits reach the log in order, each naming its parent. Once one is lost, so is
//!    everything built on it.
//! 3. Deltas hold absolute bytes, so replay repairs a page in any state between two checkpoints.
//! 4. Pages past a commit's smallest size that it did not write are zero.
//! 5. A page's memory stays valid and unchanged for as long as the pin under which it was found.
//! 6. A checkpoint writes only a durable commit that is no newer than any pin.
//! 7. The log is purged, and files are renamed or removed, only as far as a synced manifest allows.
//! 8. Bytes whose sync failed are never trusted: they are abandoned or written again.
//! 9. In a cluster a node begins to lead at most once in a term, and only once every earlier entry is applied.
//!    Only a leader can begin a write. So each entry in the log follows its parent.
//! 10. Clients can pin only a database that its shard *owns*. A copy that has *departed* is never owned again,
//!     and the copy in another shard is owned only after the departure is durable.
//! 11. Every page has an expected hash, and the hashes add up to the checksum in the log. A page that was read
//!     from a disk is served, built on or copied only if it has that hash. A page that does not is *damaged*: it keeps
//!     its expected hash through later commits and checkpoints, until a good copy takes its place.
//!
//! `docs/storage-format.md` gives the formats and what is assumed of the disk.

mod assembler;
mod base_file;
mod batcher;
mod checkpoint;
mod codec;
mod commit_group;
mod commit_queue;
mod committer;
mod data_folder;
mod database;
mod database_list;
mod delta;
pub mod disk;
mod entry;
mod error;
mod export;
mod folder;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod health;
pub mod history;
mod integrity;
pub mod log;
mod maintenance;
mod manifest;
pub mod metrics;
mod moving;
mod numbers;
mod one_shot;
mod page_hashes;
mod pages;
mod raft_snapshot;
mod recovery;
mod redo;
mod repair;
mod replay;
mod replication;
mod scrub;
pub mod sealed;
mod shard;
mod staged;
mod state;
mod volume;
mod watch;
mod write_set;

pub use codec::COUNT_LIMIT;
pub use data_folder::{DataFolder, MemberRecord, link_databases, unlink_databases};
pub use database::{Database, PublishedCommit};
pub use database_list::check_name;
pub use entry::{RecordKind, RequestId};
pub use error::{Error, Result};
pub use export::{Export, PinnedExport};
pub use folder::{Handle, replace_file};
pub use health::HealthReport;
pub use manifest::MembershipEntry;
pub use moving::{Arrival, Departure, PageBatch};
pub(crate) use numbers::AtomicNumber;
pub use numbers::{CommitId, CommitNumber, CopyId, DatabaseId, FileId, LogIndex, Term, copy_id};
pub use one_shot::{OneShot, Receipt};
pub(crate) use pages::Mapping;
pub use pages::{Check, Reader, forget_checked_pages};
pub use raft_snapshot::{
    RaftSnapshot, RaftSnapshotMetadata, RaftSnapshotReceiver, ReceivedRaftSnapshot,
};
pub use repair::{
    Damage, DamageReport, RepairQueue, RepairReply, RepairRequest, RepairSource, repair,
};
pub use replication::{ReadRound, RequestWatch, StateMachine};
pub use scrub::{Scrub, verify};
pub use shard::{Options, Shard};
pub use staged::{SealedFile, StagedFile};
pub use state::{Ownership, State};
pub use volume::{Room, ShardSpace, Space, Volume, VolumeFault};
pub use write_set::WriteSet;
