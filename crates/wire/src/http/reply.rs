//! Replies, sent whole or in parts.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use dolerite_node::{MemoryReservation, Node};
use futures_lite::future::or;
use hyper::Response;
use hyper::body::{Frame, SizeHint};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use tokio::sync::{mpsc, oneshot};

use super::Failure;
use super::claimed::claimed;

/// Exactly this, with no charset: libSQL's JavaScript client compares the whole string.
pub(crate) const JSON: &str = "application/json";

pub(crate) type Reply = Response<Body>;

pub(crate) enum Body {
    Whole(Option<Bytes>),
    Parts(mpsc::Receiver<Part>),
}

pub(crate) struct Part {
    bytes: Bytes,
    is_last: bool,
}

pub(crate) fn whole(content_type: &'static str, bytes: impl Into<Bytes>) -> Reply {
    reply(content_type, Body::Whole(Some(bytes.into())))
}

fn reply(content_type: &'static str, body: Body) -> Reply {
    let mut reply = Response::new(body);
    let content_type = HeaderValue::from_static(content_type);
    reply.headers_mut().insert(CONTENT_TYPE, content_type);
    reply
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let part = match &mut *self {
            Self::Whole(bytes) => return Poll::Ready(bytes.take().map(Frame::data).map(Ok)),
            Self::Parts(parts) => ready!(parts.poll_recv(context)),
        };
        // Breaking the connection is the only way to tell the client that it has not had everything.
        let part = part.ok_or_else(|| io::Error::other("the reply was abandoned"))?;
        if part.is_last {
            *self = Self::Whole(None);
        }
        Poll::Ready(Some(Ok(Frame::data(part.bytes))))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(None))
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.as_ref().map_or(0, Bytes::len) as u64),
            Self::Parts(_) => SizeHint::default(),
        }
    }
}

/// Nobody is left to take the reply.
pub(crate) struct Gone;

/// Where a job puts its reply. One that is finished without an earlier part goes out in a single write.
///
/// What a reply tells of may have been committed, so one for which there is no memory can only be broken off.
pub(crate) struct Outlet {
    content_type: &'static str,
    max_total_memory: usize,
    head: Option<oneshot::Sender<Reply>>,
    parts: Option<mpsc::Sender<Part>>,
}

impl Outlet {
    /// Waits until the client has taken enough. If this is cancelled, `bytes` is left as it was.
    pub async fn send(&mut self, bytes: &mut Vec<u8>) -> Result<(), Gone> {
        self.send_part(bytes, false).await
    }

    pub async fn finish(mut self, mut bytes: Vec<u8>) {
        let Some(head) = self.head.take() else {
            return drop(self.send_part(&mut bytes, true).await);
        };
        if let Ok(bytes) = claimed(bytes, MemoryReservation::new(self.max_total_memory)) {
            drop(head.send(whole(self.content_type, bytes)));
        }
    }

    /// Sends an error in place of a reply that has not begun.
    pub fn refuse(self, failure: &Failure) {
        drop(self.head.map(|head| head.send(failure.to_reply())));
    }

    async fn send_part(&mut self, bytes: &mut Vec<u8>, is_last: bool) -> Result<(), Gone> {
        if let Some(head) = self.head.take() {
            let (sender, receiver) = mpsc::channel(1);
            self.parts = Some(sender);
            let sent = head.send(reply(self.content_type, Body::Parts(receiver)));
            sent.map_err(|_| Gone)?;
        }
        let mut claim = MemoryReservation::new(self.max_total_memory);
        claim.cover(bytes.len()).map_err(|_| Gone)?;
        let room = self.parts.as_ref().ok_or(Gone)?.reserve().await;
        let room = room.map_err(|_| Gone)?;
        let bytes = claimed(std::mem::take(bytes), claim).map_err(|_| Gone)?;
        room.send(Part { bytes, is_last });
        Ok(())
    }
}

/// Runs `job` until its reply begins. What is left of it goes on as a task of its own, because hyper does
/// not poll a body while the client is not reading, and a session must be polled to be policed.
pub(crate) async fn produce<F: Future<Output = ()> + Send + 'static>(
    node: &Node,
    content_type: &'static str,
    job: impl FnOnce(Outlet) -> F,
) -> Option<Reply> {
    let (head, mut reply) = oneshot::channel();
    let mut job = Box::pin(job(Outlet {
        content_type,
        max_total_memory: node.limits().engine.max_total_memory,
        head: Some(head),
        parts: None,
    }));
    let finished = async {
        job.as_mut().await;
        None
    };
    let begun = or(finished, async { Some((&mut reply).await) }).await;
    match begun {
        None => reply.try_recv().ok(),
        Some(reply) => {
            node.spawn(job);
            reply.ok()
        }
    }
}
