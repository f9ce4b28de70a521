//! `dolerite import` and `dolerite export`: a SQLite file into or out of a running server.

pub mod export;
pub mod import;
mod source;

const MEDIA_TYPE: &str = "application/vnd.sqlite3";
