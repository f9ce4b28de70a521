//! Bedrock's protocol. `docs/bedrock.md` describes it, and lists where this differs from Bedrock.
//!
//! [`input`] cuts the bytes into [`request`]s. [`connection`] has [`commands`] answer each, and holds the
//! [`reply`] until the commit that it reveals is durable.

mod cache;
#[cfg(any(test, fuzzing))]
pub(crate) mod checks;
mod commands;
mod connection;
mod input;
mod jobs;
mod json;
mod query;
mod reply;
mod request;
mod status;
mod table;

use std::sync::Arc;

use dolerite_node::{Node, Socket, timeout};

use crate::tls::Tls;
use connection::Connection;

/// Serves one client until it leaves.
pub async fn serve(node: Arc<Node>, socket: Socket, tls: Tls) {
    if let Some(Ok(stream)) = timeout(node.limits().login_timeout, tls.accept(socket)).await {
        Connection::new(node, stream).serve().await;
    }
}
