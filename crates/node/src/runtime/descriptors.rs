//! Shares the process's limit on open files out, so that clients cannot take what the log and checkpoints need.
//!
//! The kernel gives out the lowest free descriptor, so a new socket's number says how many are open, whoever
//! has them. Clients get none of the highest numbers, which are the reserve.

use std::os::fd::AsRawFd;

use rustix::process::{Resource, getrlimit};

/// Enough for the log, a checkpoint, the backup, a few temporary files and a few clients that are refused.
const LEAST_RESERVE: usize = 24;

#[derive(Clone, Copy)]
pub(super) struct Descriptors {
    limit: usize,
}

impl Descriptors {
    pub fn of_process() -> Self {
        let limit = getrlimit(Resource::Nofile).current;
        Self {
            limit: limit.map_or(usize::MAX, |limit| limit as usize),
        }
    }

    pub fn limit(self) -> usize {
        self.limit
    }

    fn reserve(self) -> usize {
        (self.limit / 4).max(LEAST_RESERVE.min(self.limit / 2))
    }

    /// What clients share with the files and sockets that the server keeps open.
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
