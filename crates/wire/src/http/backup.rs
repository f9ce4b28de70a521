//! The backup's part of `/v1/status`.

use dolerite_node::ShardStatus;
use serde_json::{Value, json};

/// The backup status of the shard that is worst off, or null if there is no backup.
pub(super) fn status<'a>(shards: impl IntoIterator<Item = &'a ShardStatus>) -> Value {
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
