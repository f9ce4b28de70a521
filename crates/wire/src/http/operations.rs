//! The routes of operators and their tools: health, status, verifying, and changing the cluster.

use std::sync::Arc;

use dolerite_node::{ClusterChange, ClusterRequest, Identity, Node, ShardStatus};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::Failure;
use super::reply::{self, JSON, Reply};

const TEXT: &str = "text/plain; charset=utf-8";

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
enum Order {
    Remove {
        node: String,
    },
    Promote {
        node: String,
    },
    Demote {
        node: String,
    },
    Priority {
        node: String,
        priority: u32,
    },
    Handover {
        node: Option<String>,
        #[serde(default)]
        shard: u64,
    },
    Resize {
        shards: Option<u32>,
        replicas: Option<u8>,
    },
}

pub(super) fn health(outcome: Result<(), String>) -> Reply {
    let Err(reason) = outcome else {
        return reply::whole(TEXT, "ok\n");
    };
    let mut reply = reply::whole(TEXT, format!("{reason}\n"));
    *reply.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    reply
}

pub(super) async fn status(node: &Node, identity: &Identity) -> Reply {
    let (counters, cluster) = (node.statistics(), node.status_for(identity).await);
    let with_backup = |shard: &ShardStatus| {
        let mut fields = json!(shard);
        fields["backup"] = super::backup::status([shard]);
        fields
    };
    let damage = node.damage(identity);
    let damaged = |(name, pages): &(String, u64)| json!({"name": name, "pages": pages});
    let status = json!({
        "node": node.name(),
        "shards": Vec::from_iter(cluster.shards.iter().map(with_backup)),
        "faults": cluster.faults,
        "disk": {
            "total_bytes": cluster.space.total,
            "free_bytes": cluster.space.free,
            "reserve_bytes": cluster.space.reserved,
            "room_bytes": cluster.space.room,
        },
        "damage": {
            "databases": Vec::from_iter(damage.databases.iter().map(damaged)),
            "pages_found": damage.pages_found,
            "pages_repaired": damage.pages_repaired,
            "bytes_scrubbed": damage.bytes_scrubbed,
        },
        "balanced": cluster.is_balanced,
        "database_count": node.database_count(),
        "transactions": {
            "page_check_commits": counters.page_check_commits.get(),
            "replayed_commits": counters.replayed_commits.get(),
            "conflicts": counters.conflicts.get(),
        },
        "backup": super::backup::status(&cluster.shards),
        "version": env!("CARGO_PKG_VERSION"),
        "sqlite_version": dolerite_node::SQLITE_VERSION,
    });
    reply::whole(JSON, status.to_string())
}

#[derive(Default, Deserialize)]
struct VerifyOptions {
    #[serde(default)]
    repair: bool,
}

pub(super) async fn verify(
    node: &Arc<Node>,
    identity: &Identity,
    body: &[u8],
) -> Result<Reply, Failure> {
    let options = match body {
        [] => VerifyOptions::default(),
        _ => serde_json::from_slice(body)
            .map_err(|error| Failure::new("PROTOCOL_ERROR", error.to_string()))?,
    };
    let verdict = node.verify(identity, options.repair).await?;
    Ok(reply::whole(JSON, json!(verdict).to_string()))
}

pub(super) async fn change_cluster(
    node: &Node,
    identity: &Identity,
    body: &[u8],
) -> Result<Reply, Failure> {
    let order = serde_json::from_slice(body);
    let order = order.map_err(|error| Failure::new("PROTOCOL_ERROR", error.to_string()))?;
    let change = |change| (0, ClusterRequest::Change(change));
    let (shard, request) = match order {
        Order::Remove { node } => change(ClusterChange::Remove(node)),
        Order::Promote { node } => change(ClusterChange::SetVoting(node, true)),
        Order::Demote { node } => change(ClusterChange::SetVoting(node, false)),
        Order::Priority { node, priority } => change(ClusterChange::SetPriority(node, priority)),
        Order::Handover { node, shard } => (shard, ClusterRequest::HandOver(node)),
        Order::Resize { shards, replicas } => change(ClusterChange::Resize { shards, replicas }),
    };
    let is_done = node.change_cluster(identity, shard, request).await?;
    Ok(reply::whole(JSON, json!({"done": is_done}).to_string()))
}
