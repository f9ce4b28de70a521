//! The routes of operators and their tools: health, status, verifying, and changing the cluster.

use dolerite_node::{ClusterChange, ClusterRequest, Identity, Node, ShardStatus};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Failure, JSON};
use crate::connection::http::{Response, whole};

const TEXT: &str = "text/plain; charset=utf-8";

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
enum ClusterAction {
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

pub(super) fn health(outcome: Result<(), String>) -> Response {
    let Err(reason) = outcome else {
        return whole(TEXT, "ok\n");
    };
    let mut response = whole(TEXT, format!("{reason}\n"));
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    response
}

pub(super) async fn status(node: &Node, identity: &Identity) -> Response {
    let (counters, cluster) = (node.statistics(), node.status().cluster_for(identity).await);
    let with_backup = |shard: &ShardStatus| {
        let mut fields = json!(shard);
        fields["backup"] = backup_status([shard]);
        fields
    };
    let damage = node.status().damage(identity);
    let damaged = |(name, pages): &(String, u64)| json!({"name": name, "pages": pages});
    let mut status = json!({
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
        "database_count": node.catalog().database_count(),
        "transactions": {
            "page_check_commits": counters.page_check_commits.get(),
            "replayed_commits": counters.replayed_commits.get(),
            "conflicts": counters.conflicts.get(),
        },
        "backup": backup_status(&cluster.shards),
        "version": env!("CARGO_PKG_VERSION"),
        "sqlite_version": dolerite_node::SQLITE_VERSION,
    });
    for (key, version) in [
        ("cluster_version", cluster.cluster_version),
        ("max_cluster_version", cluster.max_cluster_version),
    ] {
        if let Some(version) = version {
            status[key] = json!(version);
        }
    }
    whole(JSON, status.to_string())
}

/// The backup status of the shard that is worst off, or null if there is no backup.
fn backup_status<'a>(shards: impl IntoIterator<Item = &'a ShardStatus>) -> Value {
    let statuses = shards.into_iter().filter_map(|shard| shard.backup.as_ref());
    let Some(status) = statuses.max_by_key(|status| (status.phase, status.lag)) else {
        return Value::Null;
    };
    let gap = status.gap.map(|gap| {
        json!({"after": gap.after.to_string(), "before": gap.before.map(|time| time.to_string())})
    });
    json!({
        "url": status.url,
        "state": status.phase.name(),
        "error": status.error,
        "timeline": status.timeline,
        "shipped": status.shipped_index,
        "lag_entries": status.lag_entries,
        "lag_seconds": status.lag.as_secs_f64(),
        "last_snapshot": status.last_snapshot.map(|time| time.to_string()),
        "last_checked_snapshot": status.last_checked_snapshot.map(|time| time.to_string()),
        "missing_databases": status.missing_databases,
        "gap": gap,
        "bytes_shipped": status.bytes_shipped,
        "failures": status.failures,
    })
}

#[derive(Default, Deserialize)]
struct VerifyOptions {
    #[serde(default)]
    repair: bool,
}

pub(super) async fn verify(
    node: &Node,
    identity: &Identity,
    body: &[u8],
) -> Result<Response, Failure> {
    let options = match body {
        [] => VerifyOptions::default(),
        _ => serde_json::from_slice(body)
            .map_err(|error| Failure::new("PROTOCOL_ERROR", error.to_string()))?,
    };
    let report = node.verifier().verify(identity, options.repair).await?;
    Ok(whole(JSON, json!(report).to_string()))
}

pub(super) async fn change_cluster(
    node: &Node,
    identity: &Identity,
    body: &[u8],
) -> Result<Response, Failure> {
    let action = serde_json::from_slice(body);
    let action = action.map_err(|error| Failure::new("PROTOCOL_ERROR", error.to_string()))?;
    let change = |change| (0, ClusterRequest::Change(change));
    let (shard, request) = match action {
        ClusterAction::Remove { node } => change(ClusterChange::Remove(node)),
        ClusterAction::Promote { node } => change(ClusterChange::SetVoting(node, true)),
        ClusterAction::Demote { node } => change(ClusterChange::SetVoting(node, false)),
        ClusterAction::Priority { node, priority } => {
            change(ClusterChange::SetPriority(node, priority))
        }
        ClusterAction::Handover { node, shard } => (shard, ClusterRequest::HandOver(node)),
        ClusterAction::Resize { shards, replicas } => {
            change(ClusterChange::Resize { shards, replicas })
        }
    };
    let is_done = node
        .admin()
        .change_cluster(identity, shard, request)
        .await?;
    Ok(whole(JSON, json!({"done": is_done}).to_string()))
}
