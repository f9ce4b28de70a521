//! The PostgreSQL protocol, version 3.0.
//!
//! A statement's text becomes a [`plan`], which with values for its parameters is a [`portal`],
//! which [`execute`] runs. The [`simple`] protocol does all three for each statement of a string;
//! the [`extended`] one has a message for each. [`connection`] reads those messages from [`input`]
//! and keeps the transaction's status. Replies collect in [`output`] until the client waits for
//! them, so that a batch of any length costs one read and one write.

mod catalog;
#[cfg(any(test, fuzzing))]
pub(crate) mod checks;
mod codec;
mod command;
mod connection;
mod control;
mod copy;
mod dialect;
mod error;
mod execute;
mod extended;
mod input;
mod literals;
mod output;
mod plan;
mod portal;
mod registry;
mod reply;
mod scram;
mod settings;
mod shape;
mod simple;
mod startup;
mod typing;
mod words;

use std::sync::Arc;

use dolerite_node::{Node, Socket, timeout};

use crate::tls::Tls;
use connection::Connection;

/// Serves one client until it leaves.
pub async fn serve(node: Arc<Node>, socket: Socket, tls: Tls) {
    let login = timeout(
        node.limits().login_timeout,
        startup::log_in(&node, socket, &tls),
    );
    if let Some((stream, login)) = login.await.flatten() {
        Connection::serve(node.limits(), stream, login).await;
    }
}
