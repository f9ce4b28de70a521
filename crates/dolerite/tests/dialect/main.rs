//! The SQL of the PostgreSQL protocol, against the real binary: rewrites, inferred types and the
//! catalog. psql's own commands are in `tests/clients/psql-catalog`.

mod arrays;
mod catalog;
#[path = "../common/mod.rs"]
mod common;
mod json;
mod patterns;
mod rewrites;
mod same_as_sqlite;
mod scalars;
mod times;
mod types;
