//! The server's promises, checked through the real binary.
//!
//! Tests assert on results and on the order of events, never on speed.

#[path = "../common/mod.rs"]
mod common;

mod crashes;
mod floods;
mod full_disk;
mod guest;
mod interruptions;
mod large_database;
mod lifecycle;
mod limits;
mod load;
mod raw;
mod sessions;
mod sqlite_behaviour;
mod support;
mod total_memory;
mod transactions;
mod values;
mod writers;
