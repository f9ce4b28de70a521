//! HTTP responses, sent whole or in parts.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::marker::PhantomData;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use dolerite_node::{Error, Identity, MemoryReservation, Node, Session};
use futures_lite::future::or;
use hyper::body::{Frame, SizeHint};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use tokio::sync::{mpsc, oneshot};

use super::HttpClient;
use crate::connection::{AfterLoss, Connection, Guarded, Interrupted, Protocol, SessionKind};

pub type Response = hyper::Response<Body>;

pub struct Body(Content);

enum Content {
    Whole(Option<Bytes>),
    Parts(mpsc::Receiver<Part>),
}

struct Part {
    bytes: Bytes,
    is_last: bool,
}

pub fn whole(content_type: &'static str, bytes: impl Into<Bytes>) -> Response {
    response(content_type, Content::Whole(Some(bytes.into())))
}

fn response(content_type: &'static str, content: Content) -> Response {
    let mut response = Response::new(Body(content));
    let content_type = HeaderValue::from_static(content_type);
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let part = match &mut self.0 {
            Content::Whole(bytes) => return Poll::Ready(bytes.take().map(Frame::data).map(Ok)),
            Content::Parts(parts) => ready!(parts.poll_recv(context)),
        };
        // Breaking the connection is the only way to tell the client that it has not had everything.
        let part = part.ok_or_else(|| io::Error::other("the response was abandoned"))?;
        if part.is_last {
            self.0 = Content::Whole(None);
        }
        Poll::Ready(Some(Ok(Frame::data(part.bytes))))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.0, Content::Whole(None))
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Content::Whole(bytes) => {
                SizeHint::with_exact(bytes.as_ref().map_or(0, Bytes::len) as u64)
            }
            Content::Parts(_) => SizeHint::default(),
        }
    }
}

/// Makes `bytes` count towards `--max-total-memory` for as long as hyper or a request holds them.
pub fn counted(bytes: Vec<u8>, mut memory: MemoryReservation) -> Result<Bytes, Error> {
    struct Counted {
        bytes: Vec<u8>,
        _memory: MemoryReservation,
    }

    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }

    memory.try_resize(bytes.len())?;
    Ok(Bytes::from_owner(Counted {
        bytes,
        _memory: memory,
    }))
}

/// The protocol of a response that is a single reply, so that a lost commit replaces all of it.
pub struct Unframed<S = Session>(PhantomData<S>);

impl<S> Default for Unframed<S> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<S: SessionKind> Protocol for Unframed<S> {
    type Session = S;
    type Reply = Infallible;

    fn encode_loss(&mut self, reply: Infallible, _: Error, _: &mut Vec<u8>) -> AfterLoss {
        match reply {}
    }
}

pub type HttpConnection<P> = Connection<P, ResponseTransport>;

/// The sending side of one response. A response may tell of commits, so one for which there is no memory
/// is broken off, and not replaced by an error.
pub struct ResponseTransport {
    client: Arc<HttpClient>,
    content_type: &'static str,
    head: Option<oneshot::Sender<Response>>,
    parts: Option<mpsc::Sender<Part>>,
}

impl ResponseTransport {
    fn send_head(&mut self, response: Response) -> Option<()> {
        self.head.take()?.send(response).ok()
    }

    /// Waits until the client has taken enough. If this is cancelled, `bytes` is left as it was.
    async fn send_part(&mut self, bytes: &mut Vec<u8>, is_last: bool) -> Option<()> {
        if self.head.is_some() {
            let (sender, receiver) = mpsc::channel(1);
            self.parts = Some(sender);
            self.send_head(response(self.content_type, Content::Parts(receiver)))?;
        }
        let mut memory = self.client.node.limits().engine.memory_reservation();
        memory.try_resize(bytes.len()).ok()?;
        let permit = self.parts.as_ref()?.reserve().await.ok()?;
        let bytes = counted(std::mem::take(bytes), memory).ok()?;
        permit.send(Part { bytes, is_last });
        Some(())
    }
}

impl<P: Protocol> HttpConnection<P> {
    /// Sends the output as a part of the response, once it is durable. If `give_up` ends first, the output
    /// stays in the buffer and goes out with a later part.
    pub async fn flush_unless(
        &mut self,
        give_up: impl Future<Output = ()>,
    ) -> Result<(), Interrupted> {
        self.wait_until_durable().await?;
        let sent = {
            let send = self.transport.send_part(self.output.start_sending(), false);
            let give_up = async {
                give_up.await;
                Some(())
            };
            self.sessions.wait_for_client(pin!(or(send, give_up))).await
        };
        self.output.compact();
        sent.ok().flatten().ok_or(Interrupted::Closed)
    }

    pub async fn flush(&mut self) -> Result<(), Interrupted> {
        self.flush_unless(pending()).await
    }

    /// Ends the response with the output, once that is durable. A response without an earlier part goes out
    /// in a single write.
    pub async fn finish(&mut self) -> Result<(), Interrupted> {
        self.prepare_to_finish().await?;
        // The wait for the client below does not poll the sessions, so they end first (invariant 3).
        self.close_sessions();
        let (bytes, transport) = (self.output.start_sending(), &mut self.transport);
        let sent = if transport.head.is_some() {
            let memory = self.node.limits().engine.memory_reservation();
            let bytes = counted(std::mem::take(bytes), memory).map_err(|_| Interrupted::Closed)?;
            transport.send_head(whole(transport.content_type, bytes))
        } else {
            transport.send_part(bytes, true).await
        };
        sent.ok_or(Interrupted::Closed)
    }

    /// Sends `response` in place of the output, once all commits are durable. No part may have been sent.
    pub async fn finish_with(&mut self, response: Response) -> Result<(), Interrupted> {
        self.prepare_to_finish().await?;
        let sent = self.transport.send_head(response);
        sent.ok_or(Interrupted::Closed)
    }

    async fn prepare_to_finish(&mut self) -> Result<(), Interrupted> {
        let outcome = self.wait_until_durable().await;
        let client = &self.transport.client;
        *client.commit_timer.lock() = std::mem::take(&mut self.output.timer);
        if let Err(Interrupted::CommitLost(loss)) = &outcome {
            let response = (client.encode_error)(loss.clone());
            self.transport.send_head(response);
        }
        outcome
    }

    /// The main session, and a future that ends if the client leaves before the response has begun.
    pub fn session_and_disconnect(
        &mut self,
    ) -> (&mut Guarded<P::Session>, impl Future<Output = ()>) {
        let head = self.transport.head.as_mut().expect("no part was sent");
        let session = self.sessions.main.as_mut().expect("the session is open");
        (session, head.closed())
    }
}

/// What becomes of a handler whose client leaves before the response has begun.
#[derive(Clone, Copy, PartialEq)]
pub enum OnDisconnect {
    Cancel,
    /// The handler runs to its end, and learns that its response was not sent.
    Complete,
}

type Handler = Pin<Box<dyn Future<Output = Result<(), Interrupted>> + Send>>;

/// A handler that has not ended yet. hyper drops a request's future when its client leaves.
struct Running<'a> {
    node: &'a Node,
    handler: Option<Handler>,
    head: oneshot::Receiver<Response>,
    outlives_request: bool,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.head.close();
        if let Some(handler) = self.handler.take_if(|_| self.outlives_request) {
            self.node.spawn(async { handler.await.unwrap_or_default() });
        }
    }
}

/// Runs `handler` until its response begins. The rest of it goes on as a task of its own, because hyper does
/// not poll a body while the client is not reading, and a session must always be polled (invariant 3).
///
/// A handler that is interrupted just ends, since dropping its connection breaks the response off.
pub async fn respond<P, F>(
    client: &Arc<HttpClient>,
    identity: Identity,
    content_type: &'static str,
    on_disconnect: OnDisconnect,
    handler: impl FnOnce(HttpConnection<P>) -> F,
) -> Option<Response>
where
    P: Protocol + Default,
    F: Future<Output = Result<(), Interrupted>> + Send + 'static,
{
    let (sender, head) = oneshot::channel();
    let mut running = Running {
        node: &client.node,
        handler: None,
        head,
        outlives_request: on_disconnect == OnDisconnect::Complete,
    };
    let transport = ResponseTransport {
        client: client.clone(),
        content_type,
        head: Some(sender),
        parts: None,
    };
    let handler = running.handler.insert({
        let (node, hangup) = (client.node.clone(), client.hangup.clone());
        let mut connection = Connection::new(node, P::default(), transport, hangup);
        connection.identity = Some(identity);
        connection.output.timer = std::mem::take(&mut client.commit_timer.lock());
        Box::pin(handler(connection))
    });
    let ended = async {
        handler.await.unwrap_or_default();
        None
    };
    let begun = or(ended, async { Some((&mut running.head).await) }).await;
    running.outlives_request = begun.is_some();
    match begun {
        Some(response) => response.ok(),
        None => running.head.try_recv().ok(),
    }
}
