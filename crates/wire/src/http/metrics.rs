//! `GET /metrics`, in Prometheus's text format. `docs/operations.md` lists what is here.

use std::time::{Duration, UNIX_EPOCH};

use dolerite_node::{
    BackupStatus, DamageReport, Distribution, Fault, Identity, Metrics, Node, ShardMetrics,
};
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
use prometheus::{TEXT_FORMAT, TextEncoder};
#[cfg(target_os = "linux")]
use prometheus::{core::Collector, process_collector::ProcessCollector};

use crate::connection::http::{Response, whole};

type Labels<'a> = &'a [(&'a str, &'a str)];

pub(super) async fn answer(node: &Node, identity: &Identity) -> Response {
    let metrics = node.metrics().collect(identity).await;
    let mut page = Page::default();
    page.add_node(node, &metrics);
    page.add_disk(&metrics);
    page.add_work(&metrics);
    page.add_connections(&metrics);
    let about_pages = "Memory in versions of pages that are newer than their files.";
    page.gauge(
        "page_memory_bytes",
        &[],
        metrics.page_bytes as f64,
        about_pages,
    );
    for shard in &metrics.shards {
        let id = shard.status.id.to_string();
        page.add_log(&[("shard", &id)], shard);
        page.add_damage(&[("shard", &id)], &shard.damage);
        page.add_replication(&id, shard);
        (shard.status.backup.iter()).for_each(|backup| page.add_backup(&[("shard", &id)], backup));
    }
    #[cfg(target_os = "linux")]
    page.0.extend(ProcessCollector::for_self().collect());
    let text = TextEncoder::new().encode_to_string(&page.0);
    whole(
        TEXT_FORMAT,
        text.expect("each family has a name and a sample"),
    )
}

#[derive(Default)]
struct Page(Vec<MetricFamily>);

#[rustfmt::skip] // A line for each metric, and one for its help.
impl Page {
    fn add_node(&mut self, node: &Node, metrics: &Metrics) {
        let (limits, sqlite) = (node.limits(), dolerite_node::SQLITE_VERSION);
        let about = [("node", node.name()), ("version", env!("CARGO_PKG_VERSION")), ("sqlite_version", sqlite)];
        self.gauge("info", &about, 1.0,
            "Always 1. The labels name the node and its versions.");
        self.gauge("databases", &[], node.catalog().database_count() as f64,
            "Databases that clients can use.");
        self.gauge("sessions", &[], metrics.sessions as f64,
            "Open sessions, as SHOW SESSIONS lists them.");
        self.gauge("max_connections", &[], limits.max_connections as f64,
            "The limit on open connections, over all protocols.");
        self.gauge("client_memory_bytes", &[], dolerite_node::MemoryReservation::total() as f64,
            "Memory that counts towards --max-total-memory.");
        self.gauge("max_total_memory_bytes", &[], limits.engine.max_total_memory as f64,
            "The limit on the memory that all clients hold together.");
        for kind in Fault::KINDS {
            self.gauge("fault", &[("kind", kind)], metrics.faults.iter().any(|one| one.kind == kind).into(),
                "1 while this node has a fault of that kind. /v1/status says more.");
        }
        if let Some(expiry) = metrics.certificate_expiry {
            let seconds = expiry.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
            self.gauge("certificate_expiry_timestamp_seconds", &[], seconds,
                "When the first certificate in the --tls-cert chain expires, in Unix time.");
        }
    }

    fn add_disk(&mut self, metrics: &Metrics) {
        let space = &metrics.space;
        self.gauge("disk_total_bytes", &[], space.total as f64,
            "The size of the volume that holds the data folder.");
        self.gauge("disk_free_bytes", &[], space.free as f64,
            "What is free on that volume, as df gives it.");
        self.gauge("disk_reserve_bytes", &[], space.reserved as f64,
            "What the reserve file holds.");
        self.gauge("disk_room_bytes", &[], space.room as f64,
            "What databases and the log may still take before growth is refused.");
        self.counter("slow_syncs_total", &[], metrics.slow_syncs,
            "Syncs of the log or of a checkpoint that took a second or more.");
        self.gauge("largest_database_size_bytes", &[], metrics.largest_database as f64,
            "The size of the largest database on this node.");
        for (name, size) in &metrics.database_sizes {
            self.gauge("database_size_bytes", &[("database", name)], *size as f64,
                "The size of each of the 100 largest databases on this node that the user may read.");
        }
    }

    fn add_work(&mut self, metrics: &Metrics) {
        for (kind, times) in &metrics.times {
            self.counter("statements_total", &[("kind", kind)], times.count(),
                "Statements, batches of cache commands and job commands that have ended, well or not.");
            self.histogram("statement_duration_seconds", &[("kind", kind)], times,
                "Time spent on each, without the waits for the client and for the log's sync.");
        }
        for (kind, count) in &metrics.errors {
            self.counter("errors_total", &[("kind", kind)], *count,
                "Statements, commands and commits that failed.");
        }
        self.counter("slow_statements_total", &[], metrics.slow_statements,
            "Statements that took as long as --slow-statement.");
        self.counter("cache_commands_total", &[], metrics.cache_commands,
            "Commands on the cache's keys.");
        for (outcome, count) in metrics.optimistic_transactions {
            self.counter("optimistic_transactions_total", &[("outcome", outcome)], count,
                "Transactions that began on a snapshot, and were checked against later commits.");
        }
    }

    fn add_connections(&mut self, metrics: &Metrics) {
        for frontend in &metrics.frontends {
            let labels = &[("protocol", frontend.name)];
            self.gauge("connections", labels, frontend.open as f64,
                "Open connections.");
            self.counter("connections_accepted_total", labels, frontend.accepted,
                "Connections that were accepted.");
            self.counter("connections_refused_total", labels, frontend.refused,
                "Connections that came past --max-connections.");
            self.counter("failed_logins_total", labels, frontend.failed_logins,
                "Passwords and tokens that were refused.");
        }
    }

    fn add_log(&mut self, labels: Labels<'_>, shard: &ShardMetrics) {
        self.counter("commits_total", labels, shard.commits,
            "Write transactions that this node has run and queued for its log.");
        self.histogram("log_sync_duration_seconds", labels, &shard.syncs,
            "Time to write and sync each batch of the log.");
        self.counter("log_sync_failures_total", labels, shard.failed_syncs,
            "Batches that could not be written or synced.");
        self.counter("log_written_bytes_total", labels, shard.log_bytes,
            "Bytes appended to the log.");
        self.gauge("log_size_bytes", labels, shard.condition.log_size as f64,
            "The size of the log's files, those that are kept for reuse included.");
        self.gauge("data_size_bytes", labels, shard.data_size as f64,
            "The size of all the shard's databases.");
        self.counter("checkpoints_total", labels, shard.condition.checkpoints,
            "Checkpoints that succeeded.");
        self.counter("checkpoint_failures_total", labels, shard.condition.failed_checkpoints,
            "Checkpoints that failed. One is tried every second until it succeeds.");
    }

    fn add_damage(&mut self, labels: Labels<'_>, damage: &DamageReport) {
        self.gauge("damaged_databases", labels, damage.databases.len() as f64,
            "Databases that await repair. /v1/status names them.");
        self.gauge("damaged_pages", labels, damage.databases.iter().map(|(_, pages)| *pages).sum::<u64>() as f64,
            "Pages that are known to be damaged now.");
        self.counter("pages_found_damaged_total", labels, damage.pages_found,
            "Pages that did not match their hashes, or could not be read.");
        self.counter("pages_repaired_total", labels, damage.pages_repaired,
            "Damaged pages that were written again from a good copy.");
        self.counter("scrubbed_bytes_total", labels, damage.bytes_scrubbed,
            "Bytes that the background scrub has checked.");
    }

    fn add_replication(&mut self, id: &str, shard: &ShardMetrics) {
        let (labels, status) = (&[("shard", id)], &shard.status);
        self.gauge("shard_is_leader", labels, shard.is_leader.into(),
            "1 if this node takes the shard's writes.");
        self.gauge("shard_has_leader", labels, status.leader.is_some().into(),
            "1 if this node knows of a leader.");
        self.gauge("shard_has_fault", labels, status.fault.is_some().into(),
            "1 if this node has a fault that concerns the shard. /v1/status says why.");
        self.gauge("shard_term", labels, u64::from(status.term) as f64,
            "Rises with each election.");
        self.gauge("shard_commit_index", labels, u64::from(status.commit) as f64,
            "The newest entry that this node knows to be committed.");
        self.gauge("shard_apply_lag_entries", labels, u64::from(status.commit).saturating_sub(status.applied.map_or(0, u64::from)) as f64,
            "Committed entries that this node has yet to apply.");
        for member in status.members.iter().filter(|_| shard.is_leader) {
            let labels = &[("shard", id), ("member", &member.name)];
            let lag = u64::from(status.commit).saturating_sub(member.synced.map_or(0, u64::from));
            self.gauge("member_lag_entries", labels, lag as f64,
                "Committed entries that a member has yet to sync. Only the leader gives it.");
            self.gauge("member_up", labels, matches!(member.state, "up" | "filling").into(),
                "1 if the leader hears from the member. Only the leader gives it.");
        }
    }

    fn add_backup(&mut self, labels: Labels<'_>, backup: &BackupStatus) {
        self.gauge("backup_lag_seconds", labels, backup.lag.as_secs_f64(),
            "The age of the oldest commit that is not in the backup.");
        self.gauge("backup_lag_entries", labels, backup.lag_entries as f64,
            "Committed entries that are not in the backup.");
        self.gauge("backup_failing", labels, backup.error.is_some().into(),
            "1 if the last attempt to ship failed or was refused. /v1/status says why.");
        self.counter("backup_failures_total", labels, backup.failures,
            "Attempts to ship that failed.");
        self.counter("backup_shipped_bytes_total", labels, backup.bytes_shipped,
            "Bytes sent to the backup.");
        self.gauge("backup_missing_databases", labels, backup.missing_databases.len() as f64,
            "Databases that the backup's newest point lacks.");
        if let Some(time) = backup.last_checked_snapshot {
            self.gauge("backup_checked_snapshot_age_seconds", labels, time.age().as_secs_f64(),
                "The age of the newest snapshot that was read back and found to restore. Only the leader gives it.");
        }
    }
}

impl Page {
    fn gauge(&mut self, name: &str, labels: Labels<'_>, value: f64, help: &str) {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        (self.sample(MetricType::GAUGE, name, labels, help)).set_gauge(gauge);
    }

    fn counter(&mut self, name: &str, labels: Labels<'_>, value: u64, help: &str) {
        let mut counter = Counter::default();
        counter.set_value(value as f64);
        (self.sample(MetricType::COUNTER, name, labels, help)).set_counter(counter);
    }

    fn histogram(&mut self, name: &str, labels: Labels<'_>, times: &Distribution, help: &str) {
        let bucket = |(bound, count): (Duration, u64)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound.as_secs_f64());
            bucket.set_cumulative_count(count);
            bucket
        };
        let mut histogram = Histogram::default();
        histogram.set_bucket(times.cumulative().map(bucket).collect());
        histogram.set_sample_count(times.count());
        histogram.set_sample_sum(times.total.as_secs_f64());
        (self.sample(MetricType::HISTOGRAM, name, labels, help)).set_histogram(histogram);
    }

    /// The format wants all samples of one name together, in whatever order they are added.
    fn sample(
        &mut self,
        kind: MetricType,
        name: &str,
        labels: Labels<'_>,
        help: &str,
    ) -> &mut Metric {
        let name = format!("dolerite_{name}");
        let place = self.0.iter().position(|family| family.name() == name);
        let place = place.unwrap_or_else(|| {
            let mut family = MetricFamily::default();
            family.set_name(name);
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            self.0.push(family);
            self.0.len() - 1
        });
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.to_owned());
            pair.set_value(value.to_owned());
            pair
        };
        let sample = Metric::from_label(labels.iter().map(pair).collect());
        self.0[place].mut_metric().push_mut(sample)
    }
}
