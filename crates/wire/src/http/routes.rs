//! From a request to its handler.

use std::borrow::Cow;
use std::sync::Arc;

use dolerite_node::FIRST_DATABASE;
use hyper::body::Incoming;
use hyper::header::{ALLOW, AUTHORIZATION, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::json;

use super::upload::Upload;
use super::{Failure, JSON, browsers, console, jobs, metrics, operations, transfer};
use crate::connection::http::{HttpClient, Response, whole};
use crate::hrana::{self, Batons, Endpoint, Owner};
use crate::login::identify;

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Console(&'static console::File),
    Health,
    Status,
    Metrics,
    WhoAmI,
    Verify,
    Cluster,
    /// A client asks whether a version of Hrana is spoken.
    Version,
    Hrana(Endpoint),
    File,
    Jobs,
}

impl Route {
    /// The route, and the database that it is about.
    fn of(path: &str) -> Option<(Self, Cow<'_, str>)> {
        let (database, rest) = match path.strip_prefix("/db/") {
            Some(rest) => rest
                .split_once('/')
                .map(|(name, rest)| (Some(name), rest))?,
            None => (None, path),
        };
        // Some clients double the slash when their URL ends in one.
        let route = match (rest.trim_start_matches('/'), database) {
            ("v2/pipeline" | "v3/pipeline", _) => Self::Hrana(Endpoint::Pipeline),
            ("v3/cursor", _) => Self::Hrana(Endpoint::Cursor),
            ("v2" | "v3", _) => Self::Version,
            ("file", Some(_)) => Self::File,
            ("health", _) => Self::Health,
            ("v1/status", None) => Self::Status,
            ("metrics", None) => Self::Metrics,
            ("v1/whoami", None) => Self::WhoAmI,
            ("v1/verify", None) => Self::Verify,
            ("v1/cluster", None) => Self::Cluster,
            (rest, None) if rest.starts_with(jobs::PATH) => Self::Jobs,
            (rest, None) => Self::Console(console::File::at(rest)?),
            _ => return None,
        };
        let name = percent_decode_str(database.unwrap_or(FIRST_DATABASE));
        Some((route, name.decode_utf8_lossy()))
    }

    fn methods(self) -> &'static str {
        match self {
            Self::Health | Self::Status | Self::Metrics | Self::Version => "GET, HEAD",
            Self::Console(_) | Self::WhoAmI => "GET, HEAD",
            Self::Hrana(_) | Self::Verify | Self::Cluster | Self::Jobs => "POST",
            Self::File => "GET, PUT",
        }
    }
}

/// Gives `None` if the request was abandoned halfway.
pub(super) async fn handle(
    client: Arc<HttpClient>,
    batons: &Arc<Batons>,
    request: Request<Incoming>,
) -> Option<Response> {
    let (head, body) = request.into_parts();
    let routed = route(&client, batons, &head, Upload::new(body, &client)).await;
    routed.unwrap_or_else(|failure| Some(failure.to_response()))
}

async fn route(
    client: &Arc<HttpClient>,
    batons: &Arc<Batons>,
    head: &Parts,
    upload: Upload<'_>,
) -> Result<Option<Response>, Failure> {
    let node = client.node();
    let (route, database) = Route::of(head.uri.path()).ok_or_else(no_such_route)?;
    if !route.methods().split(", ").any(|one| head.method == one) {
        return Ok(Some(wrong_method(route)));
    }
    match route {
        Route::Console(file) => return Ok(Some(file.to_response())),
        Route::Health => return Ok(Some(operations::health(node.status().check_health().await))),
        Route::Version => return Ok(Some(operations::health(Ok(())))),
        _ => {}
    }
    browsers::check(
        &head.headers,
        client.is_local() && !node.authenticator().requires_login(),
    )?;
    let credentials = head.headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
    let identity = identify(node.authenticator(), client.origin(), credentials).await?;
    Ok(Some(match route {
        Route::Console(_) | Route::Health | Route::Version => unreachable!("these need no login"),
        Route::Status => operations::status(node, &identity).await,
        Route::Metrics => metrics::answer(node, &identity).await,
        Route::WhoAmI => whole(
            JSON,
            json!(node.catalog().profile(&identity).await?).to_string(),
        ),
        Route::Verify => operations::verify(node, &identity, &upload.whole().await?).await?,
        Route::Cluster => {
            operations::change_cluster(node, &identity, &upload.whole().await?).await?
        }
        Route::File if head.method == Method::PUT => {
            transfer::import(node, &identity, &database, head.uri.query(), upload).await?
        }
        Route::File => return transfer::export(client, identity, &database).await,
        Route::Jobs => {
            return jobs::answer(client, identity, head.uri.path(), &upload.whole().await?).await;
        }
        Route::Hrana(endpoint) => {
            let database = database.into_owned();
            let (owner, body) = (Owner { identity, database }, upload.whole().await?);
            return Ok(hrana::answer(client, batons.clone(), endpoint, owner, body).await);
        }
    }))
}

fn no_such_route() -> Failure {
    let message =
        "there is no such route; a libSQL client's URL ends with the port, or with /db/NAME/";
    Failure::new("NO_SUCH_ROUTE", message).with_status(StatusCode::NOT_FOUND)
}

fn wrong_method(route: Route) -> Response {
    let failure = Failure::new(
        "WRONG_METHOD",
        format!("this route takes {}", route.methods()),
    );
    let mut response = failure
        .with_status(StatusCode::METHOD_NOT_ALLOWED)
        .to_response();
    let methods = HeaderValue::from_static(route.methods());
    response.headers_mut().insert(ALLOW, methods);
    response
}
