//! HTTP/1.1 connections. hyper frames the requests, and each response that rests on a session is a
//! [`Connection`](super::Connection) of its own, whose transport is the response's body.

mod response;
mod timeouts;

use std::io;
use std::sync::Arc;

use dolerite_node::{ClientAddress, Error, Hangup, LazyTimer, Node, Socket};
use dolerite_platform::clock::timeout;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::socket::drain;
use crate::tls::Tls;
pub use response::{HttpConnection, OnDisconnect, Response, Unframed, counted, respond, whole};
pub use timeouts::Deadline;
use timeouts::{TimedWrites, Timer};

/// Bounds a request's head, and what hyper reads or holds back at a time.
const BUFFER_SIZE: usize = 128 << 10;

/// What the requests of one socket share.
pub struct HttpClient {
    node: Arc<Node>,
    hangup: Hangup,
    is_local: bool,
    timer: Timer,
    /// Lent to each response in turn, so that a busy client sets no timer for each commit.
    commit_timer: Mutex<LazyTimer>,
    encode_error: fn(Error) -> Response,
}

impl HttpClient {
    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn origin(&self) -> ClientAddress {
        self.hangup.origin
    }

    /// Whether the client is on this machine.
    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// A deadline that is `--http-timeout` from now.
    pub fn deadline(&self) -> Deadline {
        self.timer.start()
    }
}

/// Serves one socket until its client leaves. If `handle` gives no response, the socket is closed.
pub async fn serve<F: Future<Output = Option<Response>>>(
    node: Arc<Node>,
    socket: Socket,
    tls: Tls,
    encode_error: fn(Error) -> Response,
    handle: impl Fn(Arc<HttpClient>, Request<Incoming>) -> F,
) {
    let limits = *node.limits();
    let peer = socket.peer_address();
    let client = Arc::new(HttpClient {
        node,
        hangup: socket.hangup(),
        is_local: peer.map_or(true, |peer| peer.ip().to_canonical().is_loopback()),
        timer: Timer::new(&limits),
        commit_timer: Mutex::default(),
        encode_error,
    });
    let Some(Ok(stream)) = timeout(limits.login_timeout, tls.accept(socket)).await else {
        return;
    };
    let admission = stream.admitted();
    let service = service_fn(|request| async {
        let response = match admission.clone() {
            Ok(()) => handle(client.clone(), request).await,
            Err(refusal) => Some(encode_error(refusal)),
        };
        response.ok_or_else(|| io::Error::other("the response was abandoned"))
    });
    let mut stream = TimedWrites::new(stream, client.timer.clone());
    let served = http1::Builder::new()
        .keep_alive(admission.is_ok())
        .max_buf_size(BUFFER_SIZE)
        .timer(client.timer.clone())
        .header_read_timeout(limits.http_timeout)
        .serve_connection(TokioIo::new(&mut stream), service);
    match served.await {
        Ok(()) => {
            timeout(limits.login_timeout, drain(stream)).await;
        }
        Err(error) => tracing::debug!("an HTTP connection ended: {error}"),
    }
}
