//! The network protocols. Each decodes requests, calls a session and encodes replies. The [`connection`] layer
//! does everything else, and sends no reply before it is durable.

pub mod bedrock;
pub mod connection;
mod errors;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod hrana;
pub mod http;
mod jobs;
mod json;
mod login;
pub mod postgres;
pub mod redis;
pub mod tls;
