//! What one session may use. `docs/limits.md` says what happens at each limit.

use std::time::Duration;

use bytesize::ByteSize;

use crate::{Error, ErrorKind, MemoryReservation};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Bytes of pages that one transaction may change.
    pub max_transaction_size: u64,
    /// Bytes that SQLite may hold for one connection.
    pub max_statement_memory: u64,
    /// Bytes that all of the process's [`MemoryReservation`]s may draw.
    pub max_total_memory: usize,
    /// Bytes in one temporary file.
    pub max_temp_size: u64,
    /// How long a client may be silent while it holds a database's write lock.
    pub idle_writer_timeout: Duration,
    /// How long a transaction may hold others back, by its snapshot or by the write lock.
    pub max_transaction_age: Duration,
    /// Bytes of log and page versions that a snapshot past that age may keep.
    pub max_snapshot_space: u64,
    /// The timeout that clients' sessions start with. Zero means no limit.
    pub statement_timeout: Duration,
    /// Slow statements that run at a time. `None` leaves it to the number of event loops.
    pub max_running_statements: Option<usize>,
    /// Threads, beside the event loops', on which slow statements run or wait.
    pub max_statement_threads: usize,
    /// Bytes of stack of each thread that runs SQL.
    pub stack_size: usize,
    /// The default wait for the write lock. Zero means no limit.
    pub lock_timeout: Duration,
    /// Bytes of statements and parameters kept so that a transaction can be replayed.
    pub max_replay_size: usize,
    /// Databases without a session whose connections are kept warm.
    pub max_idle_databases: usize,
}

impl Limits {
    pub fn memory_reservation(&self) -> MemoryReservation {
        MemoryReservation::new(self.max_total_memory)
    }

    pub(crate) fn out_of_memory(&self) -> Error {
        let limit = ByteSize(self.max_statement_memory);
        let message = format!("the statement needs more than {limit} (--max-statement-memory)");
        Error::new(ErrorKind::OutOfMemory, message)
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_transaction_size: 8 << 30,
            max_statement_memory: 1 << 30,
            max_total_memory: usize::MAX,
            max_temp_size: 32 << 30,
            idle_writer_timeout: Duration::from_secs(10),
            max_transaction_age: Duration::from_secs(300),
            max_snapshot_space: 8 << 30,
            statement_timeout: Duration::ZERO,
            max_running_statements: None,
            max_statement_threads: 4096,
            stack_size: 512 << 20,
            lock_timeout: Duration::from_secs(30),
            max_replay_size: 16 << 20,
            max_idle_databases: 256,
        }
    }
}
