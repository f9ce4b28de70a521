//! Calls on files that differ between operating systems.
