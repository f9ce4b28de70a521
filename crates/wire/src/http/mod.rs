//! HTTP/1.1, served on the same event loops as everything else. `docs/http.md` lists the routes.

mod backup;
mod browsers;
mod claimed;
mod console;
mod failure;
mod jobs;
mod metrics;
mod operations;
mod patience;
mod reply;
mod routes;
mod transfer;
mod upload;

use std::sync::Arc;

use dolerite_node::{Error, Hangup, Node, Socket, timeout};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

use crate::closing::drain;
use crate::hrana::Batons;
use crate::tls::Tls;
pub(crate) use failure::Failure;
use patience::{Patience, TimedWrites};
pub(crate) use reply::{Gone, Outlet};

/// Bounds a request's head, and what hyper reads or holds back at a time.
const BUFFER_SIZE: usize = 128 << 10;

/// What the connections of one listener share.
#[derive(Clone)]
pub struct Service {
    node: Arc<Node>,
    batons: Arc<Batons>,
}

/// What the requests of one connection share.
struct Connection {
    service: Service,
    admitted: Result<(), Error>,
    is_local: bool,
    hangup: Hangup,
    patience: Patience,
}

impl Service {
    pub fn new(node: &Arc<Node>) -> Self {
        Self {
            node: node.clone(),
            batons: Batons::start(node),
        }
    }

    pub async fn serve(self, socket: Socket, tls: Tls) {
        let limits = *self.node.limits();
        let (peer, hangup) = (socket.peer_address(), socket.hangup());
        let patience = Patience::new(&limits);
        let Some(Ok(stream)) = timeout(limits.login_timeout, tls.accept(socket)).await else {
            return;
        };
        let connection = Connection {
            service: self,
            admitted: stream.admitted(),
            is_local: peer.map_or(true, |peer| peer.ip().to_canonical().is_loopback()),
            hangup,
            patience,
        };
        let mut stream = TimedWrites::new(stream, connection.patience.clone());
        let respond = service_fn(|request| connection.respond(request));
        let served = http1::Builder::new()
            .keep_alive(connection.admitted.is_ok())
            .max_buf_size(BUFFER_SIZE)
            .timer(connection.patience.clone())
            .header_read_timeout(limits.http_timeout)
            .serve_connection(TokioIo::new(&mut stream), respond);
        match served.await {
            Ok(()) => drop(timeout(limits.login_timeout, drain(stream)).await),
            Err(error) => tracing::debug!("an HTTP connection ended: {error}"),
        }
    }
}
