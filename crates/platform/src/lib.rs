//! What the server takes from the machine: the clock, and the system calls that differ between operating
//! systems.

pub mod clock;
pub mod files;
pub mod process;
