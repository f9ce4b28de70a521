//! How a node is set up, and the names of the databases that the server itself creates.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use dolerite_archive::Bucket;

/// A data folder that has no database is given one of this name.
pub const FIRST_DATABASE: &str = "app";
/// The database in shard 0 that holds users, grants and tokens.
pub const SYSTEM_DATABASE: &str = "_system";
/// The database in shard 0 that records which shard has each database.
pub const PLACEMENT_DATABASE: &str = "_placement";
pub(crate) const RESERVED_NAMES: [&str; 2] = [SYSTEM_DATABASE, PLACEMENT_DATABASE];

/// Whether `name` is that of one of the server's own databases, which clients can neither see nor use.
pub(crate) fn is_reserved(name: &str) -> bool {
    RESERVED_NAMES.contains(&name)
}

pub struct Config {
    /// The data folder.
    pub data: PathBuf,
    /// The number of event loops.
    pub threads: NonZeroUsize,
    /// The database that holds the cache's tables. With `None` the node finds it, or creates one.
    pub cache_database: Option<String>,
    /// Without this, the server is a single node.
    pub cluster: Option<dolerite_cluster::Config>,
    pub limits: Limits,
    /// The database that holds the table of jobs.
    pub jobs_database: String,
    pub backup: Option<BackupConfig>,
    pub scrub: ScrubConfig,
    /// A statement that takes this long is logged.
    pub slow_statement: Option<Duration>,
}

#[derive(Clone)]
pub struct BackupConfig {
    pub bucket: Bucket,
    pub options: dolerite_archive::Options,
}

impl BackupConfig {
    /// A generous bound on the age of the oldest state that the backup can hold.
    pub(crate) fn longest_history(&self) -> Duration {
        let kept = self
            .options
            .retention
            .saturating_add(self.options.snapshot_interval);
        kept.saturating_mul(2)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ScrubConfig {
    /// The bytes that the whole node scrubs in a second.
    pub rate: u64,
    /// The longest time from the start of one pass to the start of the next.
    pub interval: Duration,
}

impl Default for ScrubConfig {
    fn default() -> Self {
        Self {
            rate: 4 << 20,
            interval: Duration::from_secs(24 * 3600),
        }
    }
}

/// The bounds on what clients can make the server hold. `docs/limits.md` says what happens at each.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The bytes in one message of any protocol.
    pub max_message: usize,
    pub max_connections: usize,
    /// The prepared statements and portals that one client may keep.
    pub max_prepared: usize,
    /// The bytes in one client's prepared statements and portals.
    pub max_prepared_size: usize,
    /// The tokens that one user may have.
    pub max_tokens: usize,
    /// How long a new connection has to log in.
    pub login_timeout: Duration,
    /// How long an HTTP client may keep its connection waiting.
    pub http_timeout: Duration,
    /// The Hrana streams that are kept between requests.
    pub max_streams: usize,
    pub idle_stream_timeout: Duration,
    /// The imports, exports and branches that may run at a time.
    pub max_transfers: u16,
    /// The bytes of keys and values in the cache.
    pub cache_max: u64,
    /// The bytes that each event loop may spend on copies of the cache's hot keys.
    pub cache_hot_memory: usize,
    pub engine: dolerite_engine::Limits,
    pub store: dolerite_store::Options,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_message: 64 << 20,
            max_connections: 10_000,
            max_prepared: 10_000,
            max_prepared_size: 256 << 20,
            max_tokens: 1000,
            login_timeout: Duration::from_secs(10),
            http_timeout: Duration::from_secs(120),
            max_streams: 10_000,
            idle_stream_timeout: Duration::from_secs(3600),
            max_transfers: 8,
            cache_max: 16_000_000_000,
            cache_hot_memory: 32 << 20,
            engine: dolerite_engine::Limits::default(),
            store: dolerite_store::Options::default(),
        }
    }
}
