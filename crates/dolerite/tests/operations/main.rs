//! What an operator sees and does: metrics, logs, sessions, the command line and upgrades.

#[allow(dead_code, reason = "most of it is for the accounts' own tests")]
#[path = "../accounts/clients.rs"]
mod accounts;
#[allow(dead_code, reason = "most of it is for the protocol's own tests")]
#[path = "../bedrock/client.rs"]
mod bedrock;
mod command_line;
#[path = "../common/mod.rs"]
mod common;
mod full_volume;
mod health;
#[allow(dead_code, reason = "most of it is for the protocol's own tests")]
#[path = "../hrana/client.rs"]
mod hrana;
mod logs;
mod metrics;
#[allow(dead_code, reason = "most of it is for the protocol's own tests")]
#[path = "../redis/client.rs"]
mod redis;
mod releases;
mod sessions;
mod small_volume;

/// Runs until it is stopped.
const ENDLESS: &str =
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n";
