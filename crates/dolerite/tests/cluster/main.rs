//! Clusters of the real binary: how they form and change, and what they do when machines fail.
//!
//! `tests/faults` at the root adds partitions and a check of clients' histories.

#[path = "../common/mod.rs"]
mod common;

mod damaged_logs;
mod failures;
mod forming;
mod harm;
mod members;
mod peers;
mod single_logs;
mod slow_disks;
mod snapshots;
mod support;
// Only a debug build can play a later release.
#[cfg(debug_assertions)]
mod upgrades;
