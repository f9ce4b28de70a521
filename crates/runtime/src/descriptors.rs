//! Divides the process's limit on open files, so that clients cannot take what the log and checkpoints need.
//!
//! The kernel gives out the lowest free descriptor, so a new socket's number says how many are open, whoever
//! has them. Clients get none of the highest numbers, which are the reserve.

use std::os::fd::AsRawFd;

use dolerite_platform::process::open_file_limit;

/// The reserve must have room for the log, a checkpoint, the backup, a few temporary files and a few clients that are refused.
const MIN_RESERVE: usize = 24;

#[derive(Clone, Copy)]
pub(crate) struct Descriptors {
    limit: usize,
}

impl Descriptors {
    pub fn of_process() -> Self {
        Self {
            limit: open_file_limit(),
        }
    }

    pub fn limit(self) -> usize {
        self.limit
    }

    fn reserve(self) -> usize {
        (self.limit / 4).max(MIN_RESERVE.min(self.limit / 2))
    }

    /// The number of descriptors that clients share with the files and sockets that the server keeps open.
    pub fn below_reserve(self) -> usize {
        self.limit - self.reserve()
    }

    pub fn is_reserved(self, socket: &impl AsRawFd) -> bool {
        socket.as_raw_fd() as usize >= self.below_reserve()
    }

    pub fn for_temp_files(self) -> usize {
        self.reserve() / 3
    }

    pub fn for_refusals(self) -> usize {
        (self.reserve() / 6).max(1)
    }
}
