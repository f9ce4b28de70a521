//! The PostgreSQL protocol, against the real binary: message by message, and through a driver.

#[path = "../common/mod.rs"]
mod common;
mod copy;
mod driver;
mod extended;
mod limits;
mod locks;
mod lost_commits;
mod pieces;
mod raw;
mod schema_changes;
mod session;
mod simple;
mod values;
mod violations;
