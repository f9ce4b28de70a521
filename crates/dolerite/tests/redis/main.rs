//! The cache, through Redis's protocol. `tests/clients/valkey` compares each command with Valkey's.

#[path = "../common/mod.rs"]
mod common;

mod access;
mod bad_input;
mod client;
mod cluster;
mod copies;
mod crowds;
mod durability;
mod home;
mod lifetimes;
mod pipelines;
mod scans;
mod tables;
mod transactions;
