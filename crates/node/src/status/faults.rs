//! What is wrong with this node. `/health`, `/v1/status`, the metrics and the log all draw on this one list,
//! which is made without touching the disk.

use std::collections::BTreeSet;
use std::sync::Weak;
use std::time::Duration;

use bytesize::ByteSize;
use dolerite_platform::clock;
use dolerite_store::{Shard, Volume, VolumeFault};
use serde::Serialize;

use crate::shards::Shards;

const LOG_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Nothing fails yet.
    Warning,
    /// The node needs an operator, but clients are better off with this node than without.
    Degraded,
    /// A load balancer should send nothing here.
    Unavailable,
}

#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    /// The kind is one of [`Fault::KINDS`].
    pub kind: &'static str,
    pub severity: Severity,
    /// A fault of the volume has no shard, since it concerns them all.
    pub shard: Option<u32>,
    pub message: String,
}

const HALTED: &str = "halted";
const DATA_FOLDER: &str = "data_folder";
const DISK_HANGS: &str = "disk_hangs";
const DISK_FULL: &str = "disk_full";
const DISK_NEARLY_FULL: &str = "disk_nearly_full";
const LOG: &str = "log";
const CHECKPOINT: &str = "checkpoint";
const DAMAGE: &str = "damage";

impl Fault {
    pub const KINDS: [&str; 8] = [
        HALTED,
        DATA_FOLDER,
        DISK_HANGS,
        DISK_FULL,
        DISK_NEARLY_FULL,
        LOG,
        CHECKPOINT,
        DAMAGE,
    ];

    /// The fault that a replica reports when it cannot write or apply its log.
    pub(super) fn of_replica(shard: u32, message: String) -> Self {
        Self {
            kind: LOG,
            severity: Severity::Unavailable,
            shard: Some(shard),
            message,
        }
    }

    fn of_volume(volume: &Volume) -> impl Iterator<Item = Self> {
        let room = ByteSize(volume.space().room);
        volume.faults().into_iter().map(move |fault| {
            let (kind, severity, message) = match fault {
                VolumeFault::Unusable(error) => {
                    (DATA_FOLDER, Severity::Unavailable, error.to_string())
                }
                VolumeFault::Hang {
                    operation,
                    time,
                    stops_commits,
                } => (
                    DISK_HANGS,
                    match stops_commits {
                        true => Severity::Unavailable,
                        false => Severity::Degraded,
                    },
                    format!("the disk hangs: a {operation} has not ended after {} s", time.as_secs()),
                ),
                VolumeFault::Full => (
                    DISK_FULL,
                    Severity::Unavailable,
                    format!(
                        "the disk is full: {room} is left besides the reserve; delete rows, drop a \
                         database, or make room on the volume"
                    ),
                ),
                VolumeFault::FullButReusable => (
                    DISK_NEARLY_FULL,
                    Severity::Warning,
                    "the disk is nearly full: writes go on only in the pages that were freed inside \
                     databases; VACUUM gives those back to the volume"
                        .to_owned(),
                ),
            };
            Self {
                kind,
                severity,
                shard: None,
                message,
            }
        })
    }

    fn of_shard(shard: &Shard) -> Vec<Self> {
        let health = shard.health();
        let mut faults = Vec::new();
        let mut add = |kind, severity, message| {
            faults.push(Self {
                kind,
                severity,
                shard: Some(shard.number()),
                message,
            });
        };
        if let Err(error @ dolerite_store::Error::Halted(_)) = shard.check_running() {
            add(HALTED, Severity::Unavailable, error.to_string());
        }
        if let Some(error) = health.log_fault {
            add(LOG, Severity::Unavailable, format!("writes fail: {error}"));
        }
        // A failed checkpoint only degrades the node, since commits are still durable in the log.
        if let Some(error) = health.checkpoint_fault {
            let message = format!("checkpoints fail: {error}");
            add(CHECKPOINT, Severity::Degraded, message);
        }
        // The other databases are still served. Any user may read the message, so it names no database.
        if shard.repairs().has_damage() {
            let message =
                "a database is damaged, and has not been repaired yet; see `dolerite verify`";
            add(DAMAGE, Severity::Degraded, message.to_owned());
        }
        faults
    }

    /// Whether the fault concerns `shard`, and is more than a warning.
    pub(super) fn impairs(&self, shard: u32) -> bool {
        self.severity > Severity::Warning && self.shard.is_none_or(|own| own == shard)
    }
}

/// Lists the faults of the volume and of every shard on it, the worst first.
pub(super) fn of_node(shards: &Shards) -> Vec<Fault> {
    let mut faults = Vec::from_iter(Fault::of_volume(shards.volume()));
    for local in shards.all() {
        faults.extend(Fault::of_shard(local.shard()));
    }
    faults.sort_by_key(|fault| std::cmp::Reverse(fault.severity));
    faults
}

/// Logs the volume's faults as they come and go. A shard logs its own faults, but a thread that hangs on the disk cannot.
pub(crate) async fn log_faults(volume: Weak<Volume>) {
    let mut logged = BTreeSet::new();
    while let Some(volume) = volume.upgrade() {
        let mut present = BTreeSet::new();
        for fault in Fault::of_volume(&volume) {
            present.insert(fault.kind);
            match fault.severity {
                _ if logged.contains(fault.kind) => {}
                Severity::Warning => tracing::warn!(fault = fault.kind, "{}", fault.message),
                _ => tracing::error!(fault = fault.kind, "{}", fault.message),
            }
        }
        for &kind in logged.difference(&present) {
            tracing::info!(fault = kind, "a fault has ended");
        }
        logged = present;
        clock::sleep(LOG_INTERVAL).await;
    }
}
