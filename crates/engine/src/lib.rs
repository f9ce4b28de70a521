//! Unmodified SQLite on the page store.
//!
//! An [`Engine`] hands out [`Session`]s. A session borrows a SQLite connection for as long as a statement
//! or transaction lasts, and each connection sees the store through a VFS that shows it one pinned commit.
//!
//! The *tip* is a database's newest state, which includes commits that are not durable yet. Readers see only durable
//! commits, and the writer works on the tip. If the log cannot be written or the leader changes, the tip is *lost*.
//! A *receipt* tells whether a tip became durable or was lost.
//!
//! Invariants:
//!
//! 1. SQLite runs only while its connection has a pin, and the pin never moves while SQLite has a
//!    transaction open on the database.
//! 2. Only the holder of a database's write lock can write to it. The VFS refuses everyone else, so no
//!    statement can write by being mistaken for a read. `BEGIN CONCURRENT` writes to private pages, and needs the
//!    lock to publish them.
//! 3. Each transaction is a real SQLite transaction. Grouping happens in the store.
//! 4. Whoever gives up the write lock gets a [receipt](ReceiptSet) for the tip that it saw or made.
//! 5. A connection whose pages did not become the tip, or whose tip was lost, forgets its cached pages and
//!    schema before it is used again.
//! 6. A session lets go of a tip that is lost, whatever it is waiting for. Until it does, the node cannot
//!    apply a new leader's entries.

mod age;
mod authorizer;
mod budget;
mod catalog;
mod connection;
mod control;
mod database;
mod description;
mod engine;
mod error;
mod ffi;
mod header;
mod inputs;
pub mod inspect;
mod lazy_timer;
mod limits;
mod orphans;
mod pragmas;
mod read_set;
mod rebuild;
mod receipt;
mod scratch;
mod session;
mod slots;
mod slow_texts;
mod spool;
mod sql_thread;
mod stack;
mod statement_cache;
mod statistics;
mod view;
mod violation;

pub use budget::MemoryReservation;
pub use catalog::Directory;
pub use control::Control;
pub use description::{Column, Description, SchemaVersion};
pub use dolerite_sql::{self as sql, Row, Statement, Value, Values, Verb};
pub use engine::Engine;
pub use error::{Advice, Error, ErrorKind, Result};
pub use ffi::{SQLITE_VERSION, share_libc_heap};
pub use lazy_timer::LazyTimer;
pub use limits::Limits;
pub use receipt::ReceiptSet;
pub use scratch::limit_temp_files;
pub use session::{
    Completion, Cursor, ReadConsistency, Scope, Session, SessionState, Settings, TransactionState,
    TransactionTransfer,
};
pub use slots::Slots;
pub use spool::Spool;
pub use sql_thread::SqlThread;
pub use stack::declare_stack;
pub use statistics::{Counter, Statistics};
pub use violation::Violation;
