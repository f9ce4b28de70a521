//! HTTP/1.1, served on the same event loops as everything else.

mod timer;

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use dolerite_node::{Node, Socket, timeout};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;

use crate::tls::Tls;

pub async fn serve(node: Arc<Node>, socket: Socket, tls: Tls) {
    let Some(Ok(stream)) = timeout(node.limits().login_timeout, tls.accept(socket)).await else {
        return;
    };
    let admitted = stream.admitted();
    let respond = |request: Request<Incoming>| {
        let response = match &admitted {
            Ok(()) => route(&node, &request),
            Err(error) => text(StatusCode::SERVICE_UNAVAILABLE, error.message()),
        };
        async { Ok::<_, Infallible>(response) }
    };
    let connection = http1::Builder::new()
        .keep_alive(admitted.is_ok())
        .timer(timer::Timer)
        .header_read_timeout(node.limits().login_timeout)
        .serve_connection(TokioIo::new(stream), service_fn(respond));
    if let Err(error) = connection.await {
        tracing::debug!("an HTTP connection ended: {error}");
    }
}

fn route(node: &Node, request: &Request<Incoming>) -> Response<Full<Bytes>> {
    match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/health") => match node.is_serving() {
            true => text(StatusCode::OK, "ok"),
            false => text(StatusCode::SERVICE_UNAVAILABLE, "stopping"),
        },
        _ => text(StatusCode::NOT_FOUND, "there is no such route"),
    }
}

fn text(status: StatusCode, line: &str) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(format!("{line}\n")));
    *response.status_mut() = status;
    let plain_text = HeaderValue::from_static("text/plain; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, plain_text);
    response
}
