//! The loop that reads commands and sends replies.
//!
//! Many clients send a whole pipeline before they read any reply, and would wait for ever on a server that
//! stopped reading until they did. So this one goes on while its replies pile up, to the size of a message,
//! and after that still takes in as much again.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use dolerite_node::{ErrorKind, MemoryReservation, Node, Socket, timeout, yield_now};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::client::Client;
use super::error::error;
use super::input::Input;
use super::output::Output;
use super::pipeline::Pipeline;
use crate::closing::drain;
use crate::tls::{Stream, Tls};

/// How many commands run before the core's other clients have a turn. Also the most in one batch.
const COMMANDS_PER_TURN: usize = 128;
/// Replies are sent once there are this many bytes of new ones.
const FLUSH_SIZE: usize = 64 << 10;
/// How long a client that is being dropped has to take its last replies.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

/// Serves one client until it leaves.
pub async fn serve(node: Arc<Node>, socket: Socket, tls: Tls) {
    let limits = *node.limits();
    let login_ends = Instant::now() + limits.login_timeout;
    let Some(Ok(stream)) = timeout(limits.login_timeout, tls.accept(socket)).await else {
        return;
    };
    let mut client = Client::new(node, stream.socket().hangup());
    let mut connection = Connection {
        stream,
        input: Input::new(limits.max_message),
        backlog_limit: limits.max_message,
        claim: limits.engine.claim(),
        login_ends: Some(login_ends),
        has_ended: false,
    };
    if let Err(refusal) = connection.stream.admitted() {
        client.accept_last_word(match refusal.kind() {
            ErrorKind::TooManyConnections => {
                error(format_args!("max number of clients reached: {refusal}"))
            }
            _ => error(refusal),
        });
    }
    if connection.converse(&mut client).await.is_ok() {
        timeout(FAREWELL_TIMEOUT, connection.close(&mut client)).await;
    }
}

struct Connection {
    stream: Stream,
    input: Input,
    backlog_limit: usize,
    claim: MemoryReservation,
    /// Until the client has logged in.
    login_ends: Option<Instant>,
    /// The client has closed its side.
    has_ended: bool,
}

impl Connection {
    async fn converse(&mut self, client: &mut Client) -> io::Result<()> {
        client.start_anonymous().await;
        loop {
            let has_more = self.answer_some(client).await;
            client.output.settle(&client.node).await;
            let beside_input = client.output.position() + client.transaction_size();
            if let Err(refusal) = self.claim.cover(self.input.size() + beside_input) {
                if client.output.position() > FLUSH_SIZE {
                    return Err(io::Error::other(refusal));
                }
                // Commands that have run are answered first, so this is about those that have not.
                client.output.error(&refusal.into());
                return Ok(());
            }
            self.has_ended |= client.is_leaving;
            self.login_ends.take_if(|_| client.identity.is_some());
            let patience = self
                .login_ends
                .map(|end| end.saturating_duration_since(Instant::now()));
            let exchange = self.exchange(
                &mut client.output,
                &mut client.pipeline,
                has_more,
                beside_input,
            );
            let goes_on = match (&mut client.session, patience) {
                (Some(session), _) => match session.wait_for_client(exchange).await {
                    Ok(goes_on) => goes_on?,
                    Err(_stopping) => false,
                },
                (None, Some(Duration::ZERO)) => false,
                (None, Some(patience)) => timeout(patience, exchange).await.unwrap_or(Ok(false))?,
                (None, None) => exchange.await?,
            };
            if !goes_on {
                return Ok(());
            }
        }
    }

    /// Answers commands until none is left or replies are due. Returns whether any may be left.
    async fn answer_some(&mut self, client: &mut Client) -> bool {
        let (flush_at, mut taken) = (client.output.position() + FLUSH_SIZE, 0);
        while client.output.position() < flush_at {
            if client.has_work() {
                client.step().await;
            } else if client.is_leaving {
                return false;
            } else if taken == COMMANDS_PER_TURN {
                yield_now().await;
                taken = 0;
            } else {
                taken += 1;
                match self.input.next(client.identity.is_some()) {
                    Ok(Some(arguments)) if client.answer_from_copy(arguments.clone()) => {}
                    Ok(Some(arguments)) => client.accept(arguments).await,
                    Ok(None) if client.close_batch() => {}
                    Ok(None) => return false,
                    Err(broken) => client.accept_last_word(broken),
                }
                if taken == COMMANDS_PER_TURN {
                    client.close_batch();
                }
            }
        }
        true
    }

    /// Sends and receives until there are commands to answer, and room for their replies. Returns false if
    /// there will be no more, and all has been sent.
    async fn exchange(
        &mut self,
        output: &mut Output,
        pipeline: &mut Pipeline,
        mut has_commands: bool,
        beside_input: usize,
    ) -> io::Result<bool> {
        if has_commands || self.input.was_filled() {
            yield_now().await;
        }
        let mut has_yielded = false;
        poll_fn(|context| {
            let is_sent = self.poll_send(context, output)?.is_ready();
            // A socket may only be yielding before it sends.
            if !is_sent && !std::mem::replace(&mut has_yielded, true) {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            let has_room =
                is_sent || output.unsent().len() < self.backlog_limit && self.login_ends.is_none();
            while !(has_commands && has_room) {
                let is_full = has_commands
                    && (self.input.unread() >= self.backlog_limit
                        || self.login_ends.is_some()
                        || self.claim.cover(self.input.size() + beside_input).is_err());
                if self.has_ended || is_full {
                    return if is_sent {
                        Poll::Ready(Ok(false))
                    } else {
                        Poll::Pending
                    };
                }
                let read = pin!(self.stream.read_buf(self.input.room())).poll(context);
                if read.is_pending() && self.input.unread() == 0 && !has_commands {
                    *pipeline = Pipeline::default();
                }
                let count = ready!(read)?;
                self.input.received(count);
                (has_commands, self.has_ended) = (has_commands || count > 0, count == 0);
            }
            Poll::Ready(Ok(true))
        })
        .await
    }

    fn poll_send(
        &mut self,
        context: &mut Context<'_>,
        output: &mut Output,
    ) -> Poll<io::Result<()>> {
        while !output.unsent().is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, output.unsent()))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => output.note_sent(count),
            }
        }
        Pin::new(&mut self.stream).poll_flush(context)
    }

    async fn close(&mut self, client: &mut Client) -> io::Result<()> {
        poll_fn(|context| self.poll_send(context, &mut client.output)).await?;
        client.session = None;
        self.stream.shutdown().await?;
        drain(&mut self.stream).await;
        Ok(())
    }
}
