//! From a request to whoever answers it.

use std::borrow::Cow;
use std::io;

use dolerite_node::FIRST_DATABASE;
use hyper::body::Incoming;
use hyper::header::{ALLOW, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::json;

use super::reply::{self, JSON, Reply};
use super::upload::Upload;
use super::{Connection, Failure, browsers, console, jobs, metrics, operations, transfer};
use crate::hrana::{Call, Owner};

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
    Pipeline,
    Cursor,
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
            ("v2/pipeline" | "v3/pipeline", _) => Self::Pipeline,
            ("v3/cursor", _) => Self::Cursor,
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
            Self::Pipeline | Self::Cursor | Self::Verify | Self::Cluster | Self::Jobs => "POST",
            Self::File => "GET, PUT",
        }
    }
}

impl Connection {
    pub(super) async fn respond(&self, request: Request<Incoming>) -> io::Result<Reply> {
        let (head, body) = request.into_parts();
        let patience = &self.patience;
        match self.route(&head, Upload { body, patience }).await {
            Ok(reply) => reply.ok_or_else(|| io::Error::other("the server is stopping")),
            Err(failure) => Ok(failure.to_reply()),
        }
    }

    /// `None` if the request was given up halfway.
    async fn route(&self, head: &Parts, upload: Upload<'_>) -> Result<Option<Reply>, Failure> {
        self.admitted.clone()?;
        let node = &self.service.node;
        let (route, database) = Route::of(head.uri.path()).ok_or_else(no_such_route)?;
        if !route.methods().split(", ").any(|one| head.method == one) {
            return Ok(Some(wrong_method(route)));
        }
        match route {
            Route::Console(file) => return Ok(Some(file.to_reply())),
            Route::Health => return Ok(Some(operations::health(node.check_health().await))),
            Route::Version => return Ok(Some(operations::health(Ok(())))),
            _ => {}
        }
        browsers::check(&head.headers, self.is_local && !node.requires_login())?;
        let origin = self.hangup.origin;
        let proof = head.headers.get(hyper::header::AUTHORIZATION);
        let identity = crate::login::identify(node, origin, proof.map(|it| it.as_bytes())).await?;
        let reply = match route {
            Route::Status => operations::status(node, &identity).await,
            Route::Metrics => metrics::answer(node, &identity).await,
            Route::WhoAmI => reply::whole(JSON, json!(node.profile(&identity).await?).to_string()),
            Route::Verify => {
                let body = upload.whole(node.limits()).await?;
                operations::verify(node, &identity, &body).await?
            }
            Route::Cluster => {
                let body = upload.whole(node.limits()).await?;
                operations::change_cluster(node, &identity, &body).await?
            }
            Route::Jobs => {
                let body = upload.whole(node.limits()).await?;
                jobs::answer(node, &identity, origin, head.uri.path(), &body).await?
            }
            Route::File if head.method == Method::GET => {
                return transfer::export(node, &identity, &database).await;
            }
            Route::File => {
                transfer::import(node, &identity, &database, head.uri.query(), upload).await?
            }
            _ => {
                let call = Call {
                    body: upload.whole(node.limits()).await?,
                    node: node.clone(),
                    batons: self.service.batons.clone(),
                    owner: Owner {
                        identity,
                        database: database.into_owned(),
                    },
                    hangup: self.hangup.clone(),
                };
                return Ok(match route {
                    Route::Cursor => reply::produce(node, JSON, |out| call.cursor(out)).await,
                    _ => reply::produce(node, JSON, |out| call.pipeline(out)).await,
                });
            }
        };
        Ok(Some(reply))
    }
}

fn no_such_route() -> Failure {
    let message =
        "there is no such route; a libSQL client's URL ends with the port, or with /db/NAME/";
    Failure::new("NO_SUCH_ROUTE", message).with_status(StatusCode::NOT_FOUND)
}

fn wrong_method(route: Route) -> Reply {
    let failure = Failure::new(
        "WRONG_METHOD",
        format!("this route takes {}", route.methods()),
    );
    let mut reply = failure
        .with_status(StatusCode::METHOD_NOT_ALLOWED)
        .to_reply();
    let methods = HeaderValue::from_static(route.methods());
    reply.headers_mut().insert(ALLOW, methods);
    reply
}
