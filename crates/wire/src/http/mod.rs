//! HTTP/1.1, served on the same event loops as everything else. `docs/http.md` lists the routes.

mod browsers;
mod console;
mod failure;
mod jobs;
mod metrics;
mod operations;
mod routes;
mod transfer;
mod upload;

use std::sync::Arc;

use dolerite_node::{Node, Socket};

use crate::connection;
use crate::hrana::Batons;
use crate::tls::Tls;
pub(crate) use failure::Failure;

/// The content type has no charset, because libSQL's JavaScript client compares the whole string.
pub(crate) const JSON: &str = "application/json";

/// What the connections of one listener share.
#[derive(Clone)]
pub struct Service {
    node: Arc<Node>,
    batons: Arc<Batons>,
}

impl Service {
    pub fn new(node: &Arc<Node>) -> Self {
        Self {
            node: node.clone(),
            batons: Batons::start(node),
        }
    }

    pub async fn serve(self, socket: Socket, tls: Tls) {
        let encode_error = |error| Failure::from(error).to_response();
        let handle = |client, request| routes::handle(client, &self.batons, request);
        connection::http::serve(self.node.clone(), socket, tls, encode_error, handle).await;
    }
}
