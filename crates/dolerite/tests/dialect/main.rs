//! The SQL of the PostgreSQL protocol, against the real binary: rewrites, inferred types and the
//! catalog. psql's own commands are in `tests/clients/psql-catalog`.

mod catalog;
#[path = "../common/mod.rs"]
mod common;
mod rewrites;
mod same_as_sqlite;
mod scalars;
mod times;
mod types;
