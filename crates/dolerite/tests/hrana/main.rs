//! Hrana and the rest of HTTP, through the real binary.

mod access;
mod bad_input;
mod client;
#[path = "../common/mod.rs"]
mod common;
mod large_results;
mod lost_commits;
mod requests;
mod streams;
mod values;
