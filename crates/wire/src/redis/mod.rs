//! Redis's protocol, RESP2 and RESP3, in front of the cache.
//!
//! [`input`] cuts the bytes into commands, and [`commands`] reads each as a request. The [`client`] answers
//! reads at once, and gathers a pipeline's writes into batches that are one transaction each. Replies
//! collect in [`output`] until their commits are durable. [`connection`] moves the bytes.

mod arguments;
#[cfg(any(test, fuzzing))]
pub(crate) mod checks;
mod client;
mod commands;
mod connection;
mod error;
mod info;
mod input;
mod login;
mod multi;
mod output;
mod pipeline;

pub use connection::serve;
