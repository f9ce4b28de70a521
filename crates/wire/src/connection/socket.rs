//! A connection that has a socket to itself, from the TLS handshake to the close.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use dolerite_node::{
    CancelKey, Error, ErrorKind, LazyTimer, MemoryReservation, Node, Socket, yield_now,
};
use dolerite_platform::clock::{self, timeout};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::output::OutputBuffer;
use super::push::{Push, PushReceiver, Pusher};
use super::{Connection, FLUSH_SIZE, Guarded, InputBuffer, Interrupted, Protocol};
use crate::tls::{Stream, Tls};

/// How long a client whose connection is closing has to take its last replies, and then to close its side.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long to wait for the reset from a client that has gone, which takes a round trip.
const RESET_WAIT: Duration = Duration::from_millis(200);

/// A protocol that has a port of its own.
pub trait SocketProtocol: Protocol {
    /// Whether the engine has reserved memory for the encoded form of each large row. The output is then only
    /// counted, where otherwise a connection ends if there is no memory for it.
    const IS_OUTPUT_RESERVED: bool = false;
    /// Whether the client is told of a kill or a shutdown. In most protocols an idle client would take the
    /// notice for the reply to its next request.
    const ANNOUNCES_STOP: bool = false;

    /// Makes the protocol's state, after any negotiation of TLS. `None` ends the connection.
    fn start(handshake: Handshake) -> impl Future<Output = Option<(Self, Handshake)>> + Send;

    /// Answers requests until the connection is over. What is left in the output is sent afterwards.
    fn serve(connection: &mut Connection<Self>) -> impl Future<Output = ()> + Send;

    /// Encodes the last message of a connection that the server ends: one that is not admitted, is out of
    /// memory or has been killed, or whose server is stopping.
    fn encode_fatal(&mut self, error: Error, output: &mut Vec<u8>);
}

/// Serves one client of `P` until it leaves.
pub async fn serve<P: SocketProtocol>(node: Arc<Node>, socket: Socket, tls: Tls) {
    let Some(mut connection) = Box::pin(Connection::<P>::accept(node, socket, tls)).await else {
        return;
    };
    match connection.transport.stream.admitted() {
        Ok(()) => P::serve(&mut connection).await,
        Err(refusal) => connection.end_with(refusal).await,
    }
    Box::pin(connection.close()).await;
}

/// Discards what the client sends until it closes its side. Closing a socket that has unread bytes resets it,
/// which may destroy the last replies on their way. The caller limits the time.
pub(super) async fn drain(mut stream: impl AsyncRead + Unpin) {
    let mut unwanted = Vec::with_capacity(FLUSH_SIZE);
    while let Ok(1..) = stream.read_buf(&mut unwanted).await {
        unwanted.clear();
        yield_now().await;
    }
}

/// A socket before its client is admitted. No session exists yet, so nothing that is sent can reveal a commit.
/// Reads are exact, so that no plaintext is left in a buffer when TLS starts.
pub struct Handshake {
    node: Arc<Node>,
    stream: Stream,
}

impl Handshake {
    pub fn node_name(&self) -> &str {
        self.node.name()
    }

    pub fn cancel(&self, key: CancelKey) {
        self.node.cancel(key);
    }

    pub async fn read_exact(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.stream.read_exact(bytes).await
    }

    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    pub fn can_encrypt(&self) -> bool {
        self.stream.can_encrypt()
    }

    pub async fn encrypt(self) -> io::Result<Self> {
        let stream = self.stream.encrypt().await?;
        Ok(Self { stream, ..self })
    }
}

pub struct SocketTransport {
    stream: Stream,
    /// When a client that has not logged in is disconnected.
    login_deadline: Option<Instant>,
    login_timer: LazyTimer,
    pushes: PushReceiver,
    input_memory: MemoryReservation,
    output_memory: MemoryReservation,
    /// The client has closed its side.
    has_input_ended: bool,
    /// A send was given up, perhaps in the middle of a reply, so nothing more may be sent.
    is_broken: bool,
}

impl SocketTransport {
    /// Ask before each attempt at I/O, so that a client that always has more to send is disconnected too.
    fn is_login_overdue(&mut self, context: &mut Context<'_>) -> bool {
        (self.login_deadline).is_some_and(|at| self.login_timer.poll(context, at).is_ready())
    }
}

/// What ends a wait for the client.
enum Event {
    Requests,
    Push,
    Disconnect,
}

/// One wait for requests.
struct Wait<'a> {
    input: &'a mut InputBuffer,
    retained: usize,
    /// Whether the output is durable, and is to be sent during the wait.
    is_sending: bool,
    /// How much output may be unsent when the wait ends, and how much input is taken meanwhile.
    max_backlog: usize,
    has_requests: bool,
    has_yielded: bool,
    /// Pushes have been delivered, so input now goes first. Neither can then starve the other.
    has_pushed: bool,
    was_idle: bool,
}

impl<'a> Wait<'a> {
    fn new(input: &'a mut InputBuffer, retained: usize) -> Self {
        Self {
            input,
            retained,
            is_sending: false,
            max_backlog: 0,
            has_requests: false,
            has_yielded: false,
            has_pushed: false,
            was_idle: false,
        }
    }

    fn input_size(&self) -> usize {
        self.input.len() + self.retained
    }

    fn poll<R>(
        &mut self,
        transport: &mut SocketTransport,
        output: &mut OutputBuffer<R>,
        context: &mut Context<'_>,
    ) -> Poll<Event> {
        let mut is_sent = true;
        if self.is_sending {
            match poll_send(&mut transport.stream, output, context) {
                Poll::Ready(Ok(())) => self.is_sending = false,
                Poll::Ready(Err(_)) => return Poll::Ready(Event::Disconnect),
                // A socket may only be yielding before it sends.
                Poll::Pending if !std::mem::replace(&mut self.has_yielded, true) => {
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Poll::Pending => is_sent = false,
            }
            output.compact();
            transport.output_memory.resize(output.unsent().len());
        }
        let has_room = is_sent || output.unsent().len() < self.max_backlog;
        let may_push = has_room && transport.pushes.poll_ready(context).is_ready();
        if may_push && !self.has_pushed {
            return Poll::Ready(Event::Push);
        }
        while !(self.has_requests && has_room) {
            let is_input_full = self.has_requests
                && (self.input.len() >= self.max_backlog
                    || transport
                        .input_memory
                        .try_resize(self.input_size())
                        .is_err());
            if transport.has_input_ended || is_input_full {
                return match is_sent {
                    true => Poll::Ready(Event::Disconnect),
                    false => Poll::Pending,
                };
            }
            match poll_read(&mut transport.stream, self.input, context) {
                Poll::Ready(true) => self.has_requests = true,
                Poll::Ready(false) => transport.has_input_ended = true,
                Poll::Pending if may_push => return Poll::Ready(Event::Push),
                Poll::Pending => {
                    self.was_idle |= self.input.is_empty() && !self.has_requests;
                    return Poll::Pending;
                }
            }
        }
        Poll::Ready(Event::Requests)
    }
}

impl<P: SocketProtocol> Connection<P> {
    async fn accept(node: Arc<Node>, socket: Socket, tls: Tls) -> Option<Self> {
        let limits = *node.limits();
        let deadline = clock::now() + limits.login_timeout;
        let start = async {
            let stream = tls.accept(socket).await.ok()?;
            P::start(Handshake { node, stream }).await
        };
        let (protocol, Handshake { node, stream }) = timeout(limits.login_timeout, start).await??;
        let hangup = stream.socket().hangup();
        let transport = SocketTransport {
            stream,
            login_deadline: Some(deadline),
            login_timer: LazyTimer::default(),
            pushes: PushReceiver::default(),
            input_memory: limits.engine.memory_reservation(),
            output_memory: limits.engine.memory_reservation(),
            has_input_ended: false,
            is_broken: false,
        };
        Some(Self::new(node, protocol, transport, hangup))
    }

    /// What ties a login to the server's certificate, if the connection is encrypted.
    pub fn channel_binding(&self) -> Option<&[u8]> {
        self.transport.stream.channel_binding()
    }

    /// Gives the client the whole `--login-timeout` again, for a protocol in which some requests need no login.
    pub fn renew_login_deadline(&mut self) {
        let must_log_in = self.identity.is_none() && self.node.authenticator().requires_login();
        let deadline = || clock::now() + self.node.limits().login_timeout;
        self.transport.login_deadline = must_log_in.then(deadline);
    }

    /// A handle through which other tasks can send messages to this client.
    pub fn pusher(&mut self) -> Pusher {
        self.transport.pushes.pusher(self.node.limits()).clone()
    }

    /// Makes reads from now on see every write that has been acknowledged, on any node or session. Receiving
    /// does this by itself.
    pub fn begin_requests(&mut self) {
        self.sessions.begin_requests();
    }

    /// Sends all the output, once it is durable.
    pub async fn flush(&mut self) -> Result<(), Interrupted> {
        self.prepare_to_send().await?;
        if self.output_size() == 0 {
            return Ok(());
        }
        let transport = &mut self.transport;
        let send = poll_fn(|context| match transport.is_login_overdue(context) {
            true => Poll::Ready(Err(io::ErrorKind::TimedOut.into())),
            false => poll_send(&mut transport.stream, &mut self.output, context),
        });
        if !matches!(self.sessions.wait_for_client(send).await, Ok(Ok(()))) {
            transport.is_broken = true;
            return Err(Interrupted::Closed);
        }
        self.output.compact();
        transport.output_memory.resize(0);
        Ok(())
    }

    /// Waits for more input, and sends pushed messages meanwhile. Call it between replies. `retained` is the
    /// memory that the protocol holds for unfinished requests outside `input`.
    pub async fn receive(
        &mut self,
        input: &mut InputBuffer,
        retained: usize,
    ) -> Result<(), Interrupted> {
        self.wait_for_requests(&mut Wait::new(input, retained))
            .await
    }

    /// Sends and receives at the same time, until there are requests to answer and room for their replies.
    /// `has_requests` says that `input` may hold some already. Returns whether the client was idle meanwhile,
    /// with every request answered.
    ///
    /// Many clients send a whole pipeline before they read any reply, and would wait for ever on a server that
    /// stopped reading until they did. So replies may pile up to `--max-message`, and after that as much input.
    pub async fn exchange(
        &mut self,
        input: &mut InputBuffer,
        retained: usize,
        has_requests: bool,
    ) -> Result<bool, Interrupted> {
        self.prepare_to_send().await?;
        let mut wait = Wait::new(input, retained);
        wait.is_sending = true;
        wait.has_requests = has_requests;
        if self.identity.is_some() {
            wait.max_backlog = self.node.limits().max_message;
        }
        self.wait_for_requests(&mut wait).await?;
        Ok(wait.was_idle)
    }

    async fn wait_for_requests(&mut self, wait: &mut Wait<'_>) -> Result<(), Interrupted> {
        self.lift_login_deadline();
        if let Err(refusal) = self.transport.input_memory.try_resize(wait.input_size()) {
            self.end_with(refusal).await;
            return Err(Interrupted::Closed);
        }
        // The wait may end at once, and would then not let the event loop's other clients run.
        if wait.has_requests || wait.input.was_filled() {
            yield_now().await;
        }
        let had_requests = wait.has_requests;
        loop {
            let next = poll_fn(|context| {
                let transport = &mut self.transport;
                match transport.is_login_overdue(context) {
                    true => Poll::Ready(Event::Disconnect),
                    false => wait.poll(transport, &mut self.output, context),
                }
            });
            match self.sessions.wait_for_client(next).await {
                Ok(Event::Requests) => break,
                Ok(Event::Push) => {}
                Ok(Event::Disconnect) => return Err(Interrupted::Closed),
                // The notice of a kill or a shutdown is pushed, so that it follows the messages that are queued.
                Err(reason) => self.pusher().close(reason),
            }
            Box::pin(self.deliver_pushes()).await?;
            Box::pin(self.prepare_to_send()).await?;
            wait.is_sending = true;
            wait.has_pushed = true;
        }
        if !had_requests {
            self.begin_requests();
        }
        Ok(())
    }

    /// The main session, and a future that ends when the client closes its side. They are for a request that
    /// waits for something else than the client. What the client sends meanwhile is kept, up to a point, so
    /// call [`Self::begin_requests`] afterwards.
    /// The session is [`Guarded`], which leaves it to the connection to wait for its commits.
    pub fn session_and_disconnect(
        &mut self,
        input: &mut InputBuffer,
    ) -> (&mut Guarded<P::Session>, impl Future<Output = ()>) {
        let stream = &mut self.transport.stream;
        let disconnect = async move {
            while input.len() < FLUSH_SIZE {
                if !poll_fn(|context| poll_read(stream, input, context)).await {
                    return;
                }
            }
            pending().await
        };
        let session = self.sessions.main.as_mut().expect("the session is open");
        (session, disconnect)
    }

    /// Whether nothing more can be sent to the client.
    pub fn is_closed(&self) -> bool {
        self.transport.is_broken
    }

    /// Makes sure that no more of the output is ever sent.
    pub fn abandon_output(&mut self) {
        self.transport.is_broken = true;
    }

    /// Whether what was just sent went to a client that had gone. One that has closed its side may still be
    /// reading, as `nc -N` is, and only the reset with which its machine answers tells the two apart.
    pub async fn was_reset(&mut self) -> bool {
        let has_hung_up = self.try_session().is_some_and(|main| main.has_hung_up());
        if has_hung_up {
            clock::sleep(RESET_WAIT).await;
        }
        has_hung_up && self.transport.stream.socket().peer_address().is_err()
    }

    /// Sends the last replies and closes the server's side. Work may go on, in new sessions, but its replies
    /// are not sent. The socket stays open meanwhile, so `--max-connections` bounds such work.
    pub async fn detach(&mut self) {
        // A lost reply has been discarded, and the replies before it are still worth sending.
        let _ = self.wait_until_durable().await;
        if !self.transport.is_broken && !self.is_detached {
            self.output.start_sending();
            let (stream, output) = (&mut self.transport.stream, &mut self.output);
            let farewell = async {
                poll_fn(|context| poll_send(stream, output, context)).await?;
                // A shutdown of the server waits for sessions, so they end only after the last reply.
                self.sessions = Default::default();
                stream.shutdown().await
            };
            let sent = timeout(CLOSE_TIMEOUT, farewell).await;
            self.transport.is_broken = !matches!(sent, Some(Ok(())));
        }
        self.sessions = Default::default();
        self.output = OutputBuffer::default();
        self.transport.output_memory.resize(0);
        self.is_detached = true;
    }

    async fn close(mut self) {
        self.transport.input_memory.resize(0);
        self.detach().await;
        if !self.transport.is_broken {
            timeout(CLOSE_TIMEOUT, drain(&mut self.transport.stream)).await;
        }
    }

    /// Encodes `error` as the last message. The loss of the reply in progress takes precedence over it.
    async fn end_with(&mut self, error: Error) {
        let error = match Box::pin(self.wait_until_durable()).await {
            Ok(()) => error,
            Err(Interrupted::CommitLost(loss)) => loss,
            Err(Interrupted::Closed) => return,
        };
        let is_stop = matches!(
            error.kind(),
            ErrorKind::ShuttingDown | ErrorKind::SessionLost
        );
        if P::ANNOUNCES_STOP || !is_stop {
            self.protocol.encode_fatal(error, self.output.bytes());
        }
        self.begin_reply();
    }

    #[inline]
    fn lift_login_deadline(&mut self) {
        if self.identity.is_some() {
            self.transport.login_deadline = None;
        }
    }

    #[inline]
    async fn prepare_to_send(&mut self) -> Result<(), Interrupted> {
        self.lift_login_deadline();
        self.wait_until_durable().await?;
        self.output.start_sending();
        let (size, transport) = (self.output_size(), &mut self.transport);
        if self.is_detached {
            self.output = OutputBuffer::default();
            return Ok(());
        }
        if P::IS_OUTPUT_RESERVED {
            transport.output_memory.resize(size);
        } else if transport.output_memory.try_resize(size).is_err() {
            // The replies may tell of commits, so an error in their place would wrongly deny those.
            transport.is_broken = true;
        }
        match transport.is_broken {
            true => Err(Interrupted::Closed),
            false => Ok(()),
        }
    }

    /// Moves pushed messages to the output, each once the commits that it reveals are durable (invariant 4).
    async fn deliver_pushes(&mut self) -> Result<(), Interrupted> {
        let limit = self.output_size() + FLUSH_SIZE;
        while self.output_size() < limit
            && let Some(push) = self.transport.pushes.pop()
        {
            let (message, receipts) = match push {
                Push::Message(message, receipts) => (message, receipts),
                Push::Close(reason) => {
                    self.end_with(reason).await;
                    return Err(Interrupted::Closed);
                }
            };
            let mut is_durable = true;
            let commits = async {
                for receipt in &receipts {
                    is_durable &= receipt.durable_with(&mut self.output.timer).await.is_ok();
                }
            };
            self.sessions.wait_uninterruptibly(commits).await;
            // The message must not become part of a held reply, with which it could be discarded.
            let own_commits = self.wait_until_durable().await;
            if is_durable {
                self.output().extend_from_slice(&message);
                self.begin_reply();
            }
            own_commits?;
        }
        Ok(())
    }
}

fn poll_send<R>(
    stream: &mut Stream,
    output: &mut OutputBuffer<R>,
    context: &mut Context<'_>,
) -> Poll<io::Result<()>> {
    while !output.unsent().is_empty() {
        match ready!(Pin::new(&mut *stream).poll_write(context, output.unsent()))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            count => output.advance(count),
        }
    }
    Pin::new(stream).poll_flush(context)
}

/// Gives false once the client has closed its side.
fn poll_read(
    stream: &mut Stream,
    input: &mut InputBuffer,
    context: &mut Context<'_>,
) -> Poll<bool> {
    let count = ready!(pin!(stream.read_buf(input.room())).poll(context)).unwrap_or(0);
    input.record_read(count);
    Poll::Ready(count > 0)
}
