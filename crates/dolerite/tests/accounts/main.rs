//! Many databases, users, grants and TLS, against the real binary.

mod catalog;
mod certificates;
mod clients;
#[path = "../common/mod.rs"]
mod common;
mod databases;
mod grants;
mod http;
mod leaks;
mod logins;
#[allow(dead_code, reason = "most of it is for the protocol's own tests")]
#[path = "../postgres/raw.rs"]
mod raw;
mod tls;
mod users;
