//! Any node takes any request: real three-node clusters, asked through their followers.

mod accounts;
mod catalog;
#[path = "../common/mod.rs"]
mod common;
mod failover;
#[path = "../hrana/client.rs"]
#[allow(dead_code, reason = "the Hrana tests use the rest")]
mod hrana;
mod locks;
mod migrations;
mod reads;
mod sessions;
mod support;
mod transactions;
mod transfers;
