//! What the server takes from the machine: the clock, threads, random numbers, and the system calls that differ
//! between operating systems.
//!
//! Code that a node runs takes these from here and not from `std`, so that a [`simulator`] can replace them.

pub mod clock;
pub mod files;
pub mod process;
pub mod random;
pub mod resources;
pub mod simulator;
pub mod thread;
pub mod topology;
