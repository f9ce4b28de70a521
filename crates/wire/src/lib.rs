//! The network protocols. Each decodes requests, calls [`dolerite_node`], and encodes replies.

pub mod bedrock;
#[cfg(any(test, fuzzing))]
pub mod checks;
mod closing;
mod hrana;
pub mod http;
mod jobs;
mod login;
pub mod postgres;
pub mod redis;
pub mod tls;
