//! The connection layer, which stands between every protocol and both its client and its sessions.
//!
//! The layer owns admission, deadlines, the memory of buffers, replies that wait for the disk, messages that
//! the server pushes, and closing. A [`Protocol`] decodes requests, calls a session, and encodes into
//! [`Connection::output`]. There are two transports: a [`socket`] and the body of an [`http`] response.
//!
//! A commit is answered at once, into the output buffer, and the protocol goes on with the requests that have
//! already arrived. Only when the buffer is to be sent does the connection wait for the disk, so pipelined
//! writes share one sync and one write.
//!
//! Invariants:
//!
//! 1. No byte is sent before every commit that the connection's sessions have made or seen is durable. A
//!    protocol cannot reach the transport or a receipt, so it has no way to break this.
//! 2. If a commit is lost, the reply that rests on it is never sent. An error takes its place.
//! 3. Every wait polls the sessions, so that their timeouts, a kill and a shutdown take effect.
//! 4. A pushed message goes out between whole replies, in order, and after the commits that it reveals.
//!
//! A protocol can run a statement and encode its result:
//!
//! ```
//! # use dolerite_wire::connection::{Connection, Protocol};
//! async fn commit<P: Protocol>(connection: &mut Connection<P>) {
//!     if connection.session().commit_implicit().await.is_ok() {
//!         connection.output().extend(b"OK\n");
//!     }
//! }
//! ```
//!
//! It cannot take the session's receipt away:
//!
//! ```compile_fail,E0596
//! # use dolerite_wire::connection::{Connection, Protocol};
//! fn skip_the_sync<P: Protocol>(connection: &mut Connection<P>) {
//!     connection.session().take_receipt();
//! }
//! ```
//!
//! It cannot write to the socket:
//!
//! ```compile_fail,E0616
//! # use dolerite_wire::connection::{Connection, Protocol};
//! fn skip_the_buffer<P: Protocol>(connection: &mut Connection<P>) {
//!     let _socket = &mut connection.transport;
//! }
//! ```
//!
//! Nor can it open a session that the connection does not know of:
//!
//! ```compile_fail,E0616
//! # use dolerite_wire::connection::{Connection, Protocol};
//! async fn skip_the_layer<P: Protocol>(connection: &mut Connection<P>) {
//!     let _session = connection.node.connect(connection.identity().unwrap(), "app").await;
//! }
//! ```

pub(crate) mod http;
mod input;
mod output;
mod push;
mod session;
pub mod socket;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use dolerite_node::cache::CacheSession;
use dolerite_node::{
    Authenticator, ClientAddress, Error, ErrorKind, Hangup, Identity, Limits, Node, Session, Status,
};

pub use input::InputBuffer;
use output::OutputBuffer;
pub use push::{Pusher, QueueClosed};
use session::Sessions;
pub use session::{Guarded, JobsSession, ParkedSession, SessionKind};

/// Output is sent once there are this many bytes of it, even if more requests are waiting.
pub const FLUSH_SIZE: usize = 64 << 10;

/// What the layer needs from a protocol in order to hold its replies.
pub trait Protocol: Send + Sized {
    /// The kind of the connection's main session. It may have a session on the cache beside that one.
    type Session: SessionKind;
    /// What the protocol must know of a reply in order to encode an error in its place.
    type Reply: Send;

    /// Encodes the error that replaces `reply`, whose commit was lost.
    fn encode_loss(&mut self, reply: Self::Reply, error: Error, output: &mut Vec<u8>) -> AfterLoss;

    /// Called before held replies are released, for a protocol whose replies state how far its session has got.
    fn before_release(&mut self, _session: Option<&Session>) {}

    /// Encodes a reply that was given to [`Connection::defer_reply`], now that its commits are durable.
    fn encode_deferred(&mut self, _: Self::Reply, _output: &mut Vec<u8>) {}
}

/// What becomes of the replies behind one that was replaced by an error.
#[derive(PartialEq)]
pub enum AfterLoss {
    Continue,
    /// The later replies are discarded, and the connection ends.
    Close,
}

/// Why a wait for the disk or for the client was cut short.
#[derive(Debug)]
pub enum Interrupted {
    /// A commit of the reply in progress was lost. What was unsent of that reply has been discarded, and the
    /// protocol reports this error in its place.
    CommitLost(Error),
    /// The connection is over, and the protocol returns.
    Closed,
}

/// One client, as a protocol sees it.
pub struct Connection<P: Protocol, T = socket::SocketTransport> {
    /// Protocols get only parts of the node, since the whole could open a session that nothing guards.
    node: Arc<Node>,
    protocol: P,
    transport: T,
    hangup: Hangup,
    /// Whether work goes on after the client has left, so that sessions must not watch for that.
    is_detached: bool,
    identity: Option<Identity>,
    sessions: Sessions<P::Session>,
    output: OutputBuffer<P::Reply>,
}

impl<P: Protocol, T> Connection<P, T> {
    fn new(node: Arc<Node>, protocol: P, transport: T, hangup: Hangup) -> Self {
        Self {
            node,
            protocol,
            transport,
            hangup,
            is_detached: false,
            identity: None,
            sessions: Sessions::default(),
            output: OutputBuffer::default(),
        }
    }

    pub fn limits(&self) -> &Limits {
        self.node.limits()
    }

    pub fn authenticator(&self) -> &Authenticator {
        self.node.authenticator()
    }

    pub fn node_status(&self) -> &Status {
        self.node.status()
    }

    pub fn protocol(&mut self) -> &mut P {
        &mut self.protocol
    }

    pub fn origin(&self) -> ClientAddress {
        self.hangup.origin
    }

    pub fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref()
    }

    /// Logs the client in or out, and closes the sessions of its former identity.
    pub fn set_identity(&mut self, identity: Option<Identity>) {
        self.close_sessions();
        self.identity = identity;
    }

    fn logged_in_identity(&self) -> Result<&Identity, Error> {
        let no_login = || Error::new(ErrorKind::Unauthenticated, "Authentication required.");
        self.identity.as_ref().ok_or_else(no_login)
    }

    fn guard<S: SessionKind>(&self, session: S) -> Guarded<S> {
        Guarded::new(session, &self.hangup, self.is_detached)
    }

    /// The session on the cache, which is opened if there is none.
    pub async fn open_cache(&mut self) -> Result<&mut Guarded<CacheSession>, Error> {
        if self.sessions.cache.is_none() {
            let identity = self.logged_in_identity()?;
            let session = Box::pin(self.node.cache().open(identity)).await?;
            self.sessions.cache = Some(self.guard(session));
        }
        Ok(self.sessions.cache.as_mut().expect("it is open"))
    }

    pub fn close_cache(&mut self) {
        self.collect_receipts();
        self.sessions.cache = None;
    }

    pub fn close_sessions(&mut self) {
        self.close_cache();
        self.sessions.main = None;
    }

    pub fn try_session(&mut self) -> Option<&mut Guarded<P::Session>> {
        self.sessions.main.as_mut()
    }

    /// The main session, which must be open.
    #[inline]
    pub fn session(&mut self) -> &mut Guarded<P::Session> {
        self.session_and_output().0
    }

    pub fn protocol_and_output(&mut self) -> (&mut P, &mut Vec<u8>) {
        (&mut self.protocol, self.output.bytes())
    }

    /// Borrows both at once, for encoding rows that borrow from the session.
    #[inline]
    pub fn session_and_output(&mut self) -> (&mut Guarded<P::Session>, &mut Vec<u8>) {
        let session = self.sessions.main.as_mut().expect("the session is open");
        (session, self.output.bytes())
    }

    /// Borrows the session on the cache, if that is open, together with the output.
    #[inline]
    pub fn cache_and_output(&mut self) -> Option<(&mut Guarded<CacheSession>, &mut Vec<u8>)> {
        Some((self.sessions.cache.as_mut()?, self.output.bytes()))
    }

    /// The buffer to which replies are appended.
    #[inline]
    pub fn output(&mut self) -> &mut Vec<u8> {
        self.output.bytes()
    }

    /// The number of bytes that have been encoded and not sent.
    #[inline]
    pub fn output_size(&self) -> usize {
        self.output.unsent().len()
    }

    #[inline]
    pub fn is_output_full(&self) -> bool {
        self.output_size() >= FLUSH_SIZE
    }

    #[inline]
    fn collect_receipts(&mut self) {
        self.sessions
            .take_receipts(|receipt| self.output.hold(receipt));
    }

    /// Whether any reply waits for a commit.
    #[inline]
    pub fn is_holding_replies(&self) -> bool {
        self.output.is_holding()
    }

    /// Whether the reply in progress waits for a commit.
    #[inline]
    pub fn is_reply_held(&mut self) -> bool {
        self.collect_receipts();
        self.output.is_reply_held()
    }

    /// Says that the output so far is no part of the next reply, and stays if that reply's commit is lost. It
    /// has no effect on output that may already rest on a commit.
    #[inline]
    pub fn begin_reply(&mut self) {
        self.collect_receipts();
        self.output.begin_reply();
    }

    /// Ends the reply in progress, and begins the next. The boundaries only decide how much an error replaces:
    /// a protocol that never marks one has all its output held as a single reply.
    #[inline]
    pub fn end_reply(&mut self, reply: P::Reply) {
        self.collect_receipts();
        self.output.end_reply(reply);
    }

    /// Ends the reply in progress, which [`Protocol::encode_deferred`] encodes once its commits are durable.
    pub fn defer_reply(&mut self, reply: P::Reply) {
        self.collect_receipts();
        self.output.defer_reply(reply);
    }

    pub fn is_reply_partly_sent(&self) -> bool {
        self.output.is_reply_partly_sent()
    }

    /// Takes back what has not been sent of the reply in progress.
    pub fn discard_reply(&mut self) {
        self.output.discard_reply();
    }

    /// Waits until all commits so far are durable, and replaces the replies of those that are lost. Sending
    /// does this by itself. A protocol calls it only when its next step depends on the outcome.
    #[inline]
    pub async fn wait_until_durable(&mut self) -> Result<(), Interrupted> {
        self.collect_receipts();
        if !self.output.is_holding() {
            return Ok(());
        }
        let commits = self.output.await_commits(&self.node);
        self.sessions.wait_uninterruptibly(commits).await;
        self.protocol.before_release(self.sessions.main.as_deref());
        self.output.release(&mut self.protocol)
    }
}

impl<P: Protocol<Session = Session>, T> Connection<P, T> {
    /// Opens the main session, on `database`.
    pub async fn open_session(&mut self, database: &str) -> Result<(), Error> {
        let identity = self.logged_in_identity()?;
        let session = self.node.connect(identity, database).await?;
        self.collect_receipts();
        self.sessions.main = Some(self.guard(session));
        Ok(())
    }

    /// Opens the main session on an empty database that cannot be written.
    pub fn open_empty_session(&mut self, name: &str) -> Result<(), Error> {
        let session = self
            .node
            .connect_to_empty(self.logged_in_identity()?, name)?;
        self.collect_receipts();
        self.sessions.main = Some(self.guard(session));
        Ok(())
    }

    /// Takes the main session away, so that a later connection can resume it. Its receipts stay here.
    pub fn park_session(&mut self) -> ParkedSession {
        self.collect_receipts();
        ParkedSession::new(self.sessions.main.take().expect("the session is open"))
    }

    pub fn resume_session(&mut self, parked: ParkedSession) {
        self.collect_receipts();
        self.sessions.main = Some(self.guard(parked.resume()));
    }
}

impl<P: Protocol<Session = JobsSession>, T> Connection<P, T> {
    /// Opens the main session on the database of the jobs, unless it is open and that database still exists.
    pub async fn open_jobs(&mut self) -> Result<&mut Guarded<JobsSession>, Error> {
        self.collect_receipts();
        self.sessions.main.take_if(Guarded::is_dropped);
        if self.sessions.main.is_none() {
            let identity = self.logged_in_identity()?;
            let session = Box::pin(self.node.jobs().connect(identity)).await?;
            self.sessions.main = Some(self.guard(session));
        }
        Ok(self.session())
    }
}
