//! The flags that set a server's limits, and defaults that fit the resources of the process.

use std::num::{NonZeroUsize, ParseIntError};
use std::time::Duration;

use bytesize::ByteSize;
use dolerite_node::Limits;

use crate::process::Resources;

/// The smallest size with which a server can work.
const MIN_SIZE: u64 = 64 << 10;
const MIN_TOTAL_MEMORY: u64 = 16 << 20;
/// SQLite's fixed limits on nesting need up to 4 MiB.
const MIN_STACK_SIZE: u64 = 16 << 20;
/// An event loop takes three descriptors itself, and needs more for its clients.
const DESCRIPTORS_PER_LOOP: u64 = 16;
const MAX_MESSAGE: u64 = 1 << 30;
pub const MAX_SIZE: u64 = 1 << 50;
const MAX_TIME: Duration = Duration::from_secs(24 * 24 * 3600);

#[derive(clap::Args)]
pub struct LimitArguments {
    /// The largest message that a client may send.
    /// By default 64 MiB, or a 32nd of the memory if that is less.
    #[arg(long, env = "DOLERITE_MAX_MESSAGE", value_name = "SIZE", value_parser = size(MAX_MESSAGE))]
    max_message: Option<ByteSize>,
    /// Open connections, over all protocols.
    /// By default 10000, or one for each 256 KiB of memory if that is less.
    #[arg(long, env = "DOLERITE_MAX_CONNECTIONS", value_name = "N", value_parser = count)]
    max_connections: Option<usize>,
    /// Prepared statements and portals that one client may keep.
    #[arg(long, env = "DOLERITE_MAX_PREPARED", value_name = "N", value_parser = count,
          default_value_t = defaults().max_prepared)]
    max_prepared: usize,
    /// The size of one client's prepared statements and portals.
    #[arg(long, env = "DOLERITE_MAX_PREPARED_SIZE", value_name = "SIZE", value_parser = size(MAX_SIZE),
          default_value_t = ByteSize(defaults().max_prepared_size as u64))]
    max_prepared_size: ByteSize,
    /// Tokens that one user may have.
    #[arg(long, env = "DOLERITE_MAX_TOKENS", value_name = "N",
          default_value_t = defaults().max_tokens)]
    max_tokens: usize,
    /// How long a new connection has to say who it is.
    #[arg(long, env = "DOLERITE_LOGIN_TIMEOUT", value_name = "TIME", value_parser = time,
          default_value_t = defaults().login_timeout.into())]
    login_timeout: humantime::Duration,
    /// How long an HTTP client may take to send a request, to read on in a reply, or to come back.
    #[arg(long, env = "DOLERITE_HTTP_TIMEOUT", value_name = "TIME", value_parser = time,
          default_value_t = defaults().http_timeout.into())]
    http_timeout: humantime::Duration,
    /// Hrana streams that are kept between requests.
    #[arg(long, env = "DOLERITE_MAX_STREAMS", value_name = "N", value_parser = count,
          default_value_t = defaults().max_streams)]
    max_streams: usize,
    /// How long a Hrana stream is kept without a request.
    #[arg(long, env = "DOLERITE_IDLE_STREAM_TIMEOUT", value_name = "TIME", value_parser = time,
          default_value_t = defaults().idle_stream_timeout.into())]
    idle_stream_timeout: humantime::Duration,
    /// Imports and exports that may run at a time.
    #[arg(long, env = "DOLERITE_MAX_TRANSFERS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..),
          default_value_t = defaults().max_transfers)]
    max_transfers: u16,
    /// The names and values that the cache holds. Past it, keys that have not been used lately are evicted.
    #[arg(long, env = "DOLERITE_CACHE_MAX", value_name = "SIZE", value_parser = size_from(1, MAX_SIZE),
          default_value = "16GB")]
    cache_max: ByteSize,
    /// Memory in which each event loop keeps copies of the cache's keys that it has read. 0 keeps none.
    /// By default 32 MiB, or a 16th of the memory for all loops if that is less.
    #[arg(long, env = "DOLERITE_CACHE_HOT_MEMORY", value_name = "SIZE", value_parser = size_from(0, MAX_SIZE))]
    cache_hot_memory: Option<ByteSize>,
    /// The pages that one transaction may change. VACUUM is exempt.
    #[arg(long, env = "DOLERITE_MAX_TRANSACTION_SIZE", value_name = "SIZE", value_parser = size(MAX_SIZE),
          default_value_t = ByteSize(defaults().engine.max_transaction_size))]
    max_transaction_size: ByteSize,
    /// The memory that one statement may use.
    /// By default 1 GiB, or an eighth of the memory if that is less.
    #[arg(long, env = "DOLERITE_MAX_STATEMENT_MEMORY", value_name = "SIZE", value_parser = size(MAX_SIZE))]
    max_statement_memory: Option<ByteSize>,
    /// The memory that all clients hold together: for statements, messages, replies and prepared statements.
    /// By default a quarter of the memory that the process may use.
    #[arg(long, env = "DOLERITE_MAX_TOTAL_MEMORY", value_name = "SIZE",
          value_parser = size_from(MIN_TOTAL_MEMORY, MAX_SIZE))]
    max_total_memory: Option<ByteSize>,
    /// The size of one temporary file: a sort, a journal, a session's temporary tables.
    #[arg(long, env = "DOLERITE_MAX_TEMP_SIZE", value_name = "SIZE", value_parser = size(MAX_SIZE),
          default_value_t = ByteSize(defaults().engine.max_temp_size))]
    max_temp_size: ByteSize,
    /// How long a client may be silent while it holds a database's write lock.
    #[arg(long, env = "DOLERITE_IDLE_WRITER_TIMEOUT", value_name = "TIME", value_parser = time,
          default_value_t = defaults().engine.idle_writer_timeout.into())]
    idle_writer_timeout: humantime::Duration,
    /// How long a transaction that makes no progress may hold others back, by its snapshot or by the write lock.
    #[arg(long, env = "DOLERITE_MAX_TRANSACTION_AGE", value_name = "TIME", value_parser = time,
          default_value_t = defaults().engine.max_transaction_age.into())]
    max_transaction_age: humantime::Duration,
    /// The log and changed pages that a snapshot past --max-transaction-age may keep from being freed.
    #[arg(long, env = "DOLERITE_MAX_SNAPSHOT_SPACE", value_name = "SIZE", value_parser = size(MAX_SIZE),
          default_value_t = ByteSize(defaults().engine.max_snapshot_space))]
    max_snapshot_space: ByteSize,
    /// Slow statements that run at a time. The rest queue. By default 4 for each event loop.
    #[arg(long, env = "DOLERITE_MAX_RUNNING_STATEMENTS", value_name = "N", value_parser = count)]
    max_running_statements: Option<usize>,
    /// How long a statement may run or wait, unless its session sets `statement_timeout`. 0s means no limit.
    #[arg(long, env = "DOLERITE_STATEMENT_TIMEOUT", value_name = "TIME", value_parser = time_or_zero,
          default_value_t = defaults().engine.statement_timeout.into())]
    statement_timeout: humantime::Duration,
    /// How long a write waits for the write lock, unless its session sets `lock_timeout`. 0s means no limit.
    #[arg(long, env = "DOLERITE_LOCK_TIMEOUT", value_name = "TIME", value_parser = time_or_zero,
          default_value_t = defaults().engine.lock_timeout.into())]
    lock_timeout: humantime::Duration,
    /// The statements and parameters kept so that a transaction can be replayed on newer data.
    /// By default 16 MiB, or a 128th of the memory if that is less.
    #[arg(long, env = "DOLERITE_MAX_REPLAY_SIZE", value_name = "SIZE", value_parser = size(MAX_SIZE))]
    max_replay_size: Option<ByteSize>,
    /// Databases without a session whose connections are kept warm.
    #[arg(long, env = "DOLERITE_MAX_IDLE_DATABASES", value_name = "N",
          default_value_t = defaults().engine.max_idle_databases)]
    max_idle_databases: usize,
    /// Memory for changed pages that are not in their files yet. More are spilled to disk.
    /// By default 256 MiB, or an eighth of the memory if that is less.
    #[arg(long, env = "DOLERITE_PAGE_MEMORY", value_name = "SIZE", value_parser = size(MAX_SIZE))]
    page_memory: Option<ByteSize>,
    /// How much log is written between checkpoints, which is about what a restart has to replay.
    #[arg(long, env = "DOLERITE_CHECKPOINT_LOG_SIZE", value_name = "SIZE", value_parser = size(MAX_SIZE),
          default_value_t = ByteSize(defaults().store.checkpoint_log_size))]
    checkpoint_log_size: ByteSize,
}

fn defaults() -> Limits {
    Limits::default()
}

/// The defaults, lowered to what the process may use.
fn defaults_within(resources: Resources) -> Limits {
    let (mut limits, memory) = (defaults(), resources.memory());
    let share = |usual: usize, parts: u64| usual.min((memory / parts) as usize);
    limits.max_message = share(limits.max_message, 32);
    limits.max_connections = share(limits.max_connections, 256 << 10);
    limits.cache_hot_memory = share(
        limits.cache_hot_memory,
        16 * threads_within(resources).get() as u64,
    );
    limits.store.page_memory = share(limits.store.page_memory, 8);
    let engine = &mut limits.engine;
    // Clients get only a quarter, since a request is copied as it is served, and pages and the kernel's cache need the
    // rest.
    engine.max_total_memory = MIN_TOTAL_MEMORY.max(memory / 4) as usize;
    engine.max_statement_memory = engine.max_statement_memory.min(memory / 8);
    engine.max_replay_size = share(engine.max_replay_size, 128);
    engine.stack_size = stack_size(resources) as usize;
    if let Some(stacks) = stack_count(resources) {
        engine.max_statement_threads = engine
            .max_statement_threads
            .min((stacks - stacks / 4) as usize);
    }
    limits
}

/// Only what a statement touches of a stack takes memory, but all of it takes address space.
fn stack_size(resources: Resources) -> u64 {
    let parts = if resources.address_space.is_some() {
        32
    } else {
        4
    };
    (resources.memory() / parts).clamp(MIN_STACK_SIZE, defaults().engine.stack_size as u64)
}

/// How many stacks fit in five sixteenths of a limited address space.
fn stack_count(resources: Resources) -> Option<u64> {
    Some((resources.address_space? / 16 * 5 / stack_size(resources)).max(4))
}

/// The number of event loops: one for each CPU, as far as the process's limits allow.
pub fn default_threads() -> NonZeroUsize {
    threads_within(Resources::of_process())
}

fn threads_within(resources: Resources) -> NonZeroUsize {
    let by_stacks = stack_count(resources).map(|stacks| stacks / 4);
    let by_descriptors = resources
        .open_files
        .map(|files| files / DESCRIPTORS_PER_LOOP);
    let most = by_stacks
        .into_iter()
        .chain(by_descriptors)
        .fold(resources.cpus, u64::min);
    NonZeroUsize::new(most as usize).unwrap_or(NonZeroUsize::MIN)
}

pub fn size(largest: u64) -> impl Fn(&str) -> Result<ByteSize, String> + Clone {
    size_from(MIN_SIZE, largest)
}

fn size_from(least: u64, largest: u64) -> impl Fn(&str) -> Result<ByteSize, String> + Clone {
    move |text| {
        let size: ByteSize = text.trim().parse()?;
        let (least, largest) = (ByteSize(least), ByteSize(largest));
        if !(least..=largest).contains(&size) {
            return Err(format!(
                "give a size from {least} to {largest}, such as 64MiB"
            ));
        }
        Ok(size)
    }
}

fn count(text: &str) -> Result<usize, ParseIntError> {
    text.trim().parse().map(NonZeroUsize::get)
}

/// Parses a time other than zero, which users often mean as "no limit" but which would expire at once.
pub fn time(text: &str) -> Result<humantime::Duration, String> {
    let time = time_or_zero(text)?;
    if time.is_zero() {
        return Err("this limit cannot be turned off; give a time of up to 24 days".to_owned());
    }
    Ok(time)
}

fn time_or_zero(text: &str) -> Result<humantime::Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if time > MAX_TIME {
        return Err("give a time of up to 24 days".to_owned());
    }
    Ok(time.into())
}

impl LimitArguments {
    pub fn to_limits(&self) -> Limits {
        let usual = defaults_within(Resources::of_process());
        let given_or = |size: Option<ByteSize>, usual| size.map_or(usual, |size| size.0 as usize);
        let mut limits = Limits {
            max_message: given_or(self.max_message, usual.max_message),
            max_connections: self.max_connections.unwrap_or(usual.max_connections),
            max_prepared: self.max_prepared,
            max_prepared_size: self.max_prepared_size.0 as usize,
            max_tokens: self.max_tokens,
            login_timeout: *self.login_timeout,
            http_timeout: *self.http_timeout,
            max_streams: self.max_streams,
            idle_stream_timeout: *self.idle_stream_timeout,
            max_transfers: self.max_transfers,
            cache_max: self.cache_max.0,
            cache_hot_memory: given_or(self.cache_hot_memory, usual.cache_hot_memory),
            ..usual
        };
        let Limits { engine, store, .. } = &mut limits;
        engine.max_transaction_size = self.max_transaction_size.0;
        engine.max_statement_memory =
            (self.max_statement_memory).map_or(engine.max_statement_memory, |size| size.0);
        engine.max_total_memory = given_or(self.max_total_memory, engine.max_total_memory);
        engine.max_temp_size = self.max_temp_size.0;
        engine.idle_writer_timeout = *self.idle_writer_timeout;
        engine.max_transaction_age = *self.max_transaction_age;
        engine.lock_timeout = *self.lock_timeout;
        engine.max_snapshot_space = self.max_snapshot_space.0;
        engine.max_running_statements = self.max_running_statements;
        engine.statement_timeout = *self.statement_timeout;
        engine.max_replay_size = given_or(self.max_replay_size, engine.max_replay_size);
        engine.max_idle_databases = self.max_idle_databases;
        store.page_memory = given_or(self.page_memory, store.page_memory);
        store.checkpoint_log_size = self.checkpoint_log_size.0;
        // The log is purged a segment at a time.
        store.segment_size = store.segment_size.min(store.checkpoint_log_size);
        limits
    }
}
