//! The server's promises, checked through the real binary.
//!
//! Tests assert on results and on the order of events, never on speed.

#[path = "../common/mod.rs"]
mod common;

mod byte_client;
mod crashes;
mod floods;
mod full_disk;
mod hung_sync;
mod interruptions;
mod large_database;
mod lifecycle;
mod limits;
mod load;
mod long_statements;
mod nesting;
mod process_limits;
mod queueing;
mod raw;
mod rebuilds;
mod sessions;
mod sql_files;
mod sqlite_behaviour;
mod support;
mod total_memory;
mod transactions;
mod values;
mod writers;
