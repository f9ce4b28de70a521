//! `dolerite tune` on made-up machines, and `serve --pin` on this one.

#[path = "../common/mod.rs"]
mod common;
mod machines;
mod pinning;
mod plans;
