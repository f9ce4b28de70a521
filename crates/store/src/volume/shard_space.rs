//! One shard's view of disk space: its own volume's, and on a leader also its followers'.

use std::fs;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::followers::{DelayedCounter, FollowerSpace};
use super::{Purpose, Room, Volume};
use crate::Shard;
use crate::log::Log;

/// A backup that works has shipped an entry within this long.
const RECENT: Duration = Duration::from_secs(10);

/// A shard that has not been added to a [`Volume`] has no limits.
pub struct ShardSpace {
    log: Arc<Log>,
    pub(super) volume: OnceLock<Arc<Volume>>,
    pub(super) followers: FollowerSpace,
    /// The bytes that had been written to the log [`RECENT`] ago.
    log_written: Mutex<DelayedCounter>,
    /// How many bytes had been written, and checkpoints tried, when the log's size was last measured.
    log_measured_at: Mutex<Option<(u64, u64)>>,
}

impl ShardSpace {
    pub(crate) fn new(log: Arc<Log>) -> Self {
        Self {
            log,
            volume: OnceLock::new(),
            followers: FollowerSpace::default(),
            log_written: Mutex::default(),
            log_measured_at: Mutex::default(),
        }
    }

    /// The bytes that the shard's databases may still take before growth is refused.
    pub fn room(&self) -> u64 {
        self.volume().map_or(u64::MAX, |volume| volume.room())
    }

    /// How much log may be kept for a backup. What was written recently always may, so that a full volume puts no
    /// gap in a backup that keeps up.
    pub fn affordable_log(&self) -> u64 {
        let earlier = self.log_written.lock().get();
        self.room().max(self.log.written() - earlier)
    }

    /// The room that a follower reports to its leader. It is somewhat more than [`ShardSpace::room`], so that among
    /// equal volumes the leader's decides, which is measured without delay.
    pub fn room_as_follower(&self) -> Room {
        let Some(volume) = self.volume() else {
            return Room::UNLIMITED;
        };
        if volume.monitor.is_unusable() {
            return Room { growth: 0, log: 0 };
        }
        let spare = volume.space().spare;
        let above = |floor: i64| (spare - floor).max(0) as u64;
        Room {
            growth: above(volume.floor(Purpose::Growth) / 4 * 3),
            log: above(volume.floor(Purpose::Temporary)),
        }
    }

    /// Refuses commits past `room`, which is what enough followers have to make a majority with this leader.
    pub fn limit_growth(&self, room: Room) {
        self.followers.record(room);
    }

    /// Whether the volume is full, or the data folder is gone.
    pub fn refuses_writes(&self) -> bool {
        self.volume().is_some_and(|volume| volume.refuses_writes())
    }

    /// Whether this node refuses writes that a follower which reports `room` would take.
    pub fn is_fuller_than(&self, room: Room) -> bool {
        self.volume().is_some_and(|volume| {
            room.growth > self.room_as_follower().growth + volume.reserve.size()
                && volume.refuses_writes()
        })
    }

    pub(crate) fn volume(&self) -> Option<&Arc<Volume>> {
        self.volume.get()
    }
}

/// Adds up the files in the log's folder, unless the shard has been idle since the last call.
pub(super) fn measure_log(shard: &Shard) {
    let space = shard.space();
    let written = space.log.written();
    space.log_written.lock().record(written, RECENT);
    let health = shard.health();
    let activity = (written, health.checkpoints + health.failed_checkpoints);
    if space.log_measured_at.lock().replace(activity) != Some(activity) {
        let files = fs::read_dir(shard.folder().join("log"))
            .into_iter()
            .flatten();
        let sizes = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len()));
        shard.shared.health.set_log_size(sizes.sum());
    }
}
