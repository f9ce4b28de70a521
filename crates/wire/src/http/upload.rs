//! The body of a request.

use bytes::Bytes;
use dolerite_node::Advice;
use futures_lite::future::or;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Body, Incoming};

use super::Failure;
use crate::connection::http::{Deadline, HttpClient, counted};

pub(crate) struct Upload<'a> {
    body: Incoming,
    client: &'a HttpClient,
}

impl<'a> Upload<'a> {
    pub fn new(body: Incoming, client: &'a HttpClient) -> Self {
        Self { body, client }
    }

    /// The next piece of a body of any size. The time limit is on each piece.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        self.next_before(&mut self.client.deadline()).await
    }

    /// The whole body, within one time limit. Memory is taken as bytes arrive, not as they are announced.
    pub async fn whole(mut self) -> Result<Bytes, Failure> {
        let limits = self.client.node().limits();
        let max_message = limits.max_message;
        let mut memory = limits.engine.memory_reservation();
        let too_large = || {
            let message = format!("the body is larger than {max_message} bytes (--max-message)");
            Failure::new("BODY_TOO_LARGE", message).with_status(StatusCode::PAYLOAD_TOO_LARGE)
        };
        if self.body.size_hint().lower() > max_message as u64 {
            return Err(too_large());
        }
        let mut deadline = self.client.deadline();
        let mut whole = Vec::new();
        while let Some(piece) = self.next_before(&mut deadline).await? {
            if whole.len() + piece.len() > max_message {
                return Err(too_large());
            }
            if whole.is_empty() && self.body.is_end_stream() {
                return Ok(piece);
            }
            memory.try_resize(whole.len() + piece.len())?;
            whole.extend_from_slice(&piece);
        }
        Ok(counted(whole, memory)?)
    }

    async fn next_before(&mut self, deadline: &mut Deadline) -> Result<Option<Bytes>, Failure> {
        let limit = self.client.node().limits().http_timeout;
        let arrival = async {
            let frame = self.body.frame().await.transpose().map_err(|error| {
                let message = format!("the body did not arrive whole: {error}");
                Failure::new("BODY_INCOMPLETE", message).with_advice(Advice::Retry)
            })?;
            // Trailers count as an empty piece.
            Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
        };
        let expiry = async {
            deadline.await;
            let message = format!("the body took more than {limit:?} to arrive (--http-timeout)");
            let failure = Failure::new("BODY_INCOMPLETE", message).with_advice(Advice::Retry);
            Err(failure.with_status(StatusCode::REQUEST_TIMEOUT))
        };
        or(arrival, expiry).await
    }
}
