//! Hrana, the protocol of libSQL's clients, as JSON over HTTP.
//!
//! Hrana calls a session a *stream*. A request names it by the *baton* of the response before, or opens a new
//! one. It then runs a *pipeline* of requests, or a *cursor*: one batch whose rows come a line at a time.
//!
//! Invariants:
//!
//! 1. No condition of a batch is decided on a step whose commit can still be lost.
//! 2. A stream is always being polled, whether it is running, waiting for its client to read, or parked.
//! 3. A client never continues in autocommit a transaction that the server has ended.

mod arguments;
mod batch;
mod batons;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod json;
mod pipeline;
mod request;
mod results;
mod statement;
mod stored;

use std::sync::Arc;

use bytes::Bytes;
use dolerite_node::TransactionState;

use crate::connection::Interrupted;
use crate::connection::http::{HttpClient, HttpConnection, OnDisconnect, Response, respond};
use crate::http::{Failure, JSON};
use crate::json::Json;
pub(crate) use batons::{Batons, Owner};
use batons::{Reservation, Stream};
use request::{CursorRequest, Pipeline, Text};
use results::{Hrana, Place};
use statement::Runner;
use stored::StoredSql;

const FIRST_CAPACITY: usize = 1024;

type Connection = HttpConnection<Hrana>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Endpoint {
    Pipeline,
    Cursor,
}

pub(crate) async fn answer(
    client: &Arc<HttpClient>,
    batons: Arc<Batons>,
    endpoint: Endpoint,
    owner: Owner,
    body: Bytes,
) -> Option<Response> {
    let identity = owner.identity.clone();
    let handler = move |mut connection: Connection| async move {
        connection.protocol().message_room = connection.limits().max_message;
        connection.output().reserve(FIRST_CAPACITY);
        let call = Call { batons, owner };
        let answered = match endpoint {
            Endpoint::Pipeline => call.pipeline(&mut connection, &body).await,
            Endpoint::Cursor => call.cursor(&mut connection, &body).await,
        };
        match answered {
            Ok(()) => connection.finish().await,
            Err(Stop::Failed(failure)) => connection.finish_with(failure.to_response()).await,
            Err(Stop::Closed) => Err(Interrupted::Closed),
        }
    };
    respond(client, identity, JSON, OnDisconnect::Cancel, handler).await
}

/// Why a request or a statement did not run to its end.
enum Stop {
    Failed(Failure),
    /// The client has left, or the server is stopping.
    Closed,
}

impl<E: Into<Failure>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl From<Interrupted> for Stop {
    fn from(interrupted: Interrupted) -> Self {
        match interrupted {
            Interrupted::CommitLost(error) => error.into(),
            Interrupted::Closed => Self::Closed,
        }
    }
}

/// One HTTP request, which takes a stream up and parks it again.
struct Call {
    batons: Arc<Batons>,
    owner: Owner,
}

impl Call {
    async fn pipeline(&self, connection: &mut Connection, body: &[u8]) -> Result<(), Stop> {
        let request: Pipeline<'_> = request::parse(body)?;
        let mut stored = self.open(connection, &request.baton).await?;
        connection.output().raw(r#"{"results":["#);
        let mut runner = Runner::new(connection, &mut stored, None);
        let is_open = pipeline::run(&mut runner, &request.requests).await?;
        let baton = is_open.then(|| {
            let reservation = self.batons.reserve(&self.owner);
            let baton = reservation.baton();
            self.park(connection, reservation, stored);
            baton
        });
        connection.output().raw(r#"],"baton":"#).put(baton);
        connection.output().raw(r#","base_url":null}"#);
        Ok(())
    }

    async fn cursor(&self, connection: &mut Connection, body: &[u8]) -> Result<(), Stop> {
        let request: CursorRequest<'_> = request::parse(body)?;
        request.batch.check()?;
        let mut stored = self.open(connection, &request.baton).await?;
        let mut reservation = self.batons.reserve(&self.owner);
        let json = connection.output().raw(r#"{"baton":"#);
        json.put(reservation.baton()).raw(",\"base_url\":null}\n");
        let mut runner = Runner::new(connection, &mut stored, Some(&mut reservation));
        let ran = batch::run_steps(&mut runner, &request.batch, Place::CursorStep).await;
        // The stream is parked also if the client has hung up, which is how it closes a cursor early.
        self.park(connection, reservation, stored);
        Ok(ran?)
    }

    /// Gives `connection` the session of the stream that `baton` names, or of a new one.
    async fn open(
        &self,
        connection: &mut Connection,
        baton: &Option<Text<'_>>,
    ) -> Result<StoredSql, Failure> {
        let Some(Text(baton)) = baton else {
            connection.open_session(&self.owner.database).await?;
            connection.session().report_row_ids();
            return Ok(StoredSql::default());
        };
        let Stream { session, stored } = self.batons.take(&self.owner, baton).await?;
        connection.resume_session(session);
        Ok(stored)
    }

    fn park(&self, connection: &mut Connection, reservation: Reservation, stored: StoredSql) {
        let in_transaction = connection.session().state() != TransactionState::Idle;
        let session = connection.park_session();
        let stream = Stream { session, stored };
        (self.batons).park(&self.owner, reservation, stream, in_transaction);
    }
}
