//! How a node is set up.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

pub struct Config {
    pub data: PathBuf,
    /// The number of event loops.
    pub threads: NonZeroUsize,
    /// The database that holds the cache's tables. With `None` the node finds it, or creates one.
    pub cache_database: Option<String>,
    /// `None` for a single node.
    pub cluster: Option<crate::ClusterConfig>,
    pub limits: Limits,
    /// Where the table of jobs is.
    pub jobs_database: String,
    pub backup: Option<crate::BackupConfig>,
    pub scrub: crate::ScrubConfig,
    /// A statement that takes this long is logged.
    pub slow_statement: Option<Duration>,
}

/// `docs/limits.md` says what happens at each.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Bytes in one message of any protocol.
    pub max_message: usize,
    pub max_connections: usize,
    /// Prepared statements and portals that one client may keep.
    pub max_prepared: usize,
    /// Bytes in those.
    pub max_prepared_size: usize,
    /// Tokens that one user may have.
    pub max_tokens: usize,
    /// How long a new connection has to say who it is.
    pub login_timeout: Duration,
    /// How long an HTTP client may keep its connection waiting.
    pub http_timeout: Duration,
    /// Hrana streams kept between requests.
    pub max_streams: usize,
    pub idle_stream_timeout: Duration,
    /// Imports and exports at a time.
    pub max_transfers: u16,
    /// Bytes of names and values in the cache.
    pub cache_max: u64,
    /// Bytes of copies of the cache's keys that each event loop keeps.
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
