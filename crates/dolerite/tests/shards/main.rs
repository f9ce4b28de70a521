//! Clusters of several shards, on more nodes than any one shard has.

#[path = "../backup/support.rs"]
#[allow(dead_code, reason = "the backup tests use the rest")]
mod archive;
mod balancing;
#[path = "../bedrock/client.rs"]
#[allow(dead_code, reason = "the Bedrock tests use the rest")]
mod bedrock;
#[path = "../common/mod.rs"]
mod common;
mod damaged_logs;
mod failures;
#[path = "../cluster/harm.rs"]
mod harm;
mod history;
#[path = "../hrana/client.rs"]
#[allow(dead_code, reason = "the Hrana tests use the rest")]
mod hrana;
mod moving;
mod placing;
#[path = "../redis/client.rs"]
#[allow(dead_code, reason = "the Redis tests use the rest")]
mod redis;
mod routing;
mod support;
