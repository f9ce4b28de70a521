//! Hrana, the protocol of libSQL's clients, as JSON over HTTP.
//!
//! A *stream* is a session. A request names it by the *baton* of the reply before, or opens a new one. It
//! then runs a *pipeline* of requests, or a *cursor*: one batch whose rows come a line at a time.
//!
//! Invariants:
//!
//! 1. No result leaves before the commits that it reveals are durable, and no condition is decided on it.
//! 2. A stream is always being polled, whether it is running, waiting for its client to read, or parked.
//! 3. A client never continues in autocommit a transaction that the server has ended.

mod arguments;
mod batch;
mod batons;
#[cfg(any(test, fuzzing))]
pub(crate) mod checks;
mod json;
mod output;
mod request;
mod statement;
mod stream;

use std::sync::Arc;

use bytes::Bytes;
use dolerite_node::{Hangup, Limits, Node, Values};

use crate::http::{Failure, Gone, Outlet};
pub(crate) use batons::{Batons, Owner};
use output::{Output, Place};
use request::{CursorRequest, Pipeline, Request, RequestKind, Text, malformed, required};
use stream::Stream;

/// One HTTP request, from a client whose identity is known.
pub(crate) struct Call {
    pub node: Arc<Node>,
    pub batons: Arc<Batons>,
    pub owner: Owner,
    pub hangup: Hangup,
    pub body: Bytes,
}

/// A stream while it serves a call.
struct Exchange {
    stream: Stream,
    output: Output,
    values: Values,
}

impl Call {
    pub async fn pipeline(self, outlet: Outlet) {
        let opening = async {
            let pipeline: Pipeline<'_> = request::parse(&self.body)?;
            Ok((self.open(&pipeline.baton).await?, pipeline.requests))
        };
        let (stream, requests) = match opening.await {
            Ok(opened) => opened,
            Err(failure) => return outlet.refuse(&failure),
        };
        let mut exchange = self.exchange(stream, outlet);
        let Ok(is_open) = exchange.run_pipeline(&requests, self.node.limits()).await else {
            return;
        };
        let Exchange {
            stream, mut output, ..
        } = exchange;
        let baton = is_open.then_some(stream).map(|stream| {
            let reservation = self.batons.reserve(&self.owner);
            let baton = reservation.baton.to_string();
            self.batons.park(&self.owner, reservation, stream);
            baton
        });
        output.json.raw(r#"],"baton":"#).put(baton);
        output.json.raw(r#","base_url":null}"#);
        output.finish().await;
    }

    pub async fn cursor(self, outlet: Outlet) {
        let opening = async {
            let cursor: CursorRequest<'_> = request::parse(&self.body)?;
            cursor.batch.check()?;
            Ok((self.open(&cursor.baton).await?, cursor.batch))
        };
        let (stream, batch) = match opening.await {
            Ok(opened) => opened,
            Err(failure) => return outlet.refuse(&failure),
        };
        let mut exchange = self.exchange(stream, outlet);
        let reservation = self.batons.reserve(&self.owner);
        let json = exchange.output.json.raw(r#"{"baton":"#);
        json.put(reservation.baton.to_string());
        json.raw(",\"base_url\":null}\n");
        exchange.output.reservation = Some(reservation);

        let ran = exchange.run_steps(&batch, Place::CursorStep).await;
        let Exchange {
            stream, mut output, ..
        } = exchange;
        // Also if the client has hung up, which is how it closes a cursor early.
        let reservation = output.reservation.take().expect("it was put there");
        self.batons.park(&self.owner, reservation, stream);
        if ran.is_ok() {
            output.finish().await;
        }
    }

    async fn open(&self, baton: &Option<Text<'_>>) -> Result<Stream, Failure> {
        let mut stream = match baton {
            None => Stream::new(
                self.node
                    .connect(&self.owner.identity, &self.owner.database)
                    .await?,
            ),
            Some(Text(baton)) => {
                let mut stream = self.batons.take(&self.owner, baton).await?;
                stream.session.note_request();
                stream
            }
        };
        stream.session.watch(self.hangup.clone());
        // That of a transaction which was rolled back meanwhile says nothing about the next statement.
        stream.session.take_receipt();
        Ok(stream)
    }

    fn exchange(&self, stream: Stream, outlet: Outlet) -> Exchange {
        Exchange {
            stream,
            output: Output::new(outlet, self.node.limits().max_message),
            values: Values::new(),
        }
    }
}

impl Exchange {
    /// Runs every request, also after one has failed. Returns whether the stream is still open.
    async fn run_pipeline(
        &mut self,
        requests: &[Request<'_>],
        limits: &Limits,
    ) -> Result<bool, Gone> {
        self.output.json.raw(r#"{"results":["#);
        let mut is_open = true;
        for (index, request) in requests.iter().enumerate() {
            self.output.json.separate(index);
            let result = match (request.kind, &request.stmt, &request.batch) {
                _ if !is_open => Err(malformed("the stream is closed")),
                (RequestKind::Execute, Some(stmt), _) => {
                    Ok(self.run_statement(stmt, Place::Pipeline).await?)
                }
                (RequestKind::Batch, _, Some(batch)) => match batch.check() {
                    Ok(()) => Ok(self.run_batch(batch).await?),
                    Err(failure) => Err(failure),
                },
                _ => self.run_request(request, limits).await,
            };
            if let Err(failure) = result {
                self.output.fail(Place::Pipeline, failure);
            }
            is_open &= !matches!(request.kind, RequestKind::Close);
            self.flush_if_full().await?;
        }
        self.settle().await;
        Ok(is_open)
    }

    /// The requests that return no rows. One that fails writes nothing.
    async fn run_request(&mut self, request: &Request<'_>, limits: &Limits) -> Result<(), Failure> {
        let Request { sql, sql_id, .. } = request;
        let response = match request.kind {
            RequestKind::Execute => return Err(malformed("the request has no `stmt`")),
            RequestKind::Batch => return Err(malformed("the request has no `batch`")),
            RequestKind::Sequence => {
                let script = self.stream.text(sql, *sql_id)?;
                self.run_script(script.sql()).await?;
                self.respond("sequence")
            }
            RequestKind::Describe => {
                let statement = self.stream.text(sql, *sql_id)?;
                let description = self.stream.session.describe(&statement).await?;
                let json = self.respond("describe").raw(r#","result":"#);
                json.description(&description)
            }
            RequestKind::StoreSql => {
                let (id, Text(sql)) = (required(sql_id, "sql_id")?, required(sql, "sql")?);
                self.stream.store(*id, sql, limits)?;
                self.respond("store_sql")
            }
            RequestKind::CloseSql => {
                self.stream.forget(*required(sql_id, "sql_id")?);
                self.respond("close_sql")
            }
            RequestKind::GetAutocommit => {
                let is_autocommit = self.stream.is_autocommit();
                let json = self.respond("get_autocommit").raw(r#","is_autocommit":"#);
                json.put(is_autocommit)
            }
            RequestKind::Close => {
                self.stream.session.rollback();
                if let Some(receipt) = self.stream.session.take_receipt() {
                    receipt.durable().await?;
                }
                self.respond("close")
            }
        };
        response.raw("}}");
        Ok(())
    }

    fn respond(&mut self, kind: &str) -> &mut json::Json {
        let json = self.output.json.raw(r#"{"type":"ok","response":{"type":""#);
        json.raw(kind).raw("\"")
    }

    async fn settle(&mut self) {
        self.output.settle(&mut self.stream.session).await;
    }

    async fn flush_if_full(&mut self) -> Result<(), Gone> {
        match self.output.is_full() {
            true => self.output.flush(&mut self.stream.session).await,
            false => Ok(()),
        }
    }
}
