//! Backups, by restoring them. The tests that are ignored here need a real S3 server (`tests/s3/run`) or
//! write gigabytes.

mod checked;
mod cluster;
#[path = "../common/mod.rs"]
mod common;
mod damage;
mod encryption;
mod listing;
mod mock_s3;
mod outages;
mod owners;
mod restoring;
mod stores;
mod support;
mod time_travel;
mod workload;
