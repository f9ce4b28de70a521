//! Calls on the process and its threads that differ between operating systems.
