//! `PUT` and `GET` of a database as a SQLite file.

use std::sync::Arc;

use dolerite_node::{Export, Identity, Node};
use hyper::StatusCode;
use hyper::header::CONTENT_LENGTH;

use super::upload::Upload;
use super::{Failure, JSON};
use crate::connection::Interrupted;
use crate::connection::http::{
    HttpClient, HttpConnection, OnDisconnect, Response, Unframed, respond, whole,
};

const SQLITE_FILE: &str = "application/vnd.sqlite3";
const PART_SIZE: usize = 256 << 10;

pub(super) async fn import(
    node: &Node,
    identity: &Identity,
    name: &str,
    query: Option<&str>,
    mut upload: Upload<'_>,
) -> Result<Response, Failure> {
    let (mut replaces, mut is_dry_run) = (false, false);
    for option in query.unwrap_or_default().split_terminator('&') {
        match option {
            "replace" => replaces = true,
            "dry_run" => is_dry_run = true,
            _ => {
                return Err(Failure::new(
                    "PROTOCOL_ERROR",
                    "the options are replace and dry_run",
                ));
            }
        }
    }
    let mut import = node.transfers().import(identity, name, replaces).await?;
    if is_dry_run {
        return Ok(whole(JSON, "{}"));
    }
    while let Some(piece) = upload.next().await? {
        if let Err(error) = import.write(&piece) {
            drop(import);
            // Most clients read no response until they have sent everything.
            while let Ok(Some(_)) = upload.next().await {}
            return Err(error.into());
        }
    }
    import.finish().await?;
    let mut response = whole(JSON, "{}");
    *response.status_mut() = StatusCode::CREATED;
    Ok(response)
}

pub(super) async fn export(
    client: &Arc<HttpClient>,
    identity: Identity,
    name: &str,
) -> Result<Option<Response>, Failure> {
    let export = client.node().transfers().export(&identity, name).await?;
    let size = export.size();
    let handler = |connection| send(export, connection);
    let mut response = respond(client, identity, SQLITE_FILE, OnDisconnect::Cancel, handler).await;
    if let Some(response) = &mut response {
        response.headers_mut().insert(CONTENT_LENGTH, size.into());
    }
    Ok(response)
}

async fn send(
    mut export: Export,
    mut connection: HttpConnection<Unframed>,
) -> Result<(), Interrupted> {
    loop {
        *connection.output() = export.read(PART_SIZE).map_err(|error| {
            tracing::warn!("an export was broken off: {error}");
            Interrupted::Closed
        })?;
        if export.is_at_end() {
            drop(export);
            return connection.finish().await;
        }
        connection.flush().await?;
    }
}
