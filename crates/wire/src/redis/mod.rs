//! Redis's protocol, RESP2 and RESP3, in front of the cache.
//!
//! [`input`] cuts the bytes into commands, and [`commands`] parses each into a request. The [`client`] answers
//! reads at once, and collects a pipeline's writes into batches that are one transaction each.

mod arguments;
mod client;
mod commands;
mod encoder;
mod error;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod info;
mod input;
mod login;
mod pipeline;
mod transaction;

use dolerite_node::{Error, ErrorKind, Session, yield_now};

use crate::connection::socket::{Handshake, SocketProtocol};
use crate::connection::{AfterLoss, Connection, FLUSH_SIZE, Protocol};
use client::Client;
use encoder::Encoder;
use error::error;
use input::Input;

/// How many commands run before the event loop's other clients do. Also the most commands in one batch.
const COMMANDS_PER_YIELD: usize = 128;

#[derive(Default)]
pub struct Redis {
    is_resp3: bool,
}

impl Protocol for Redis {
    type Session = Session;
    /// The number of commands that the reply answers.
    type Reply = usize;

    fn encode_loss(
        &mut self,
        commands: usize,
        loss: Error,
        _: Option<&Session>,
        output: &mut Vec<u8>,
    ) -> AfterLoss {
        Encoder::new(output, self.is_resp3).errors(&loss.into(), commands);
        AfterLoss::Continue
    }
}

impl SocketProtocol for Redis {
    async fn start(handshake: Handshake) -> Option<(Self, Handshake)> {
        Some((Self::default(), handshake))
    }

    async fn serve(connection: &mut Connection<Self>) {
        let mut input = Input::new(connection.limits().max_message);
        let mut client = Client::new(connection);
        client.log_out().await;
        loop {
            let has_more = answer_some(&mut client, &mut input).await;
            if client.exchange(&mut input, has_more).await.is_err() {
                return;
            }
        }
    }

    fn encode_fatal(&mut self, cause: Error, output: &mut Vec<u8>) {
        let message = match cause.kind() {
            // An idle client would take a notice for the reply to its next command.
            ErrorKind::ShuttingDown | ErrorKind::SessionLost => return,
            ErrorKind::TooManyConnections => {
                error(format_args!("max number of clients reached: {cause}"))
            }
            ErrorKind::PermissionDenied => error(cause),
            _ => cause.into(),
        };
        Encoder::new(output, self.is_resp3).error(&message);
    }
}

/// Answers commands until none is left or the replies are large enough to send. Returns whether any may be left.
async fn answer_some(client: &mut Client<'_>, input: &mut Input) -> bool {
    let flush_at = client.output_size() + FLUSH_SIZE;
    let mut taken = 0;
    while client.output_size() < flush_at {
        if client.has_work() {
            client.step().await;
        } else if client.is_leaving() {
            return false;
        } else if taken == COMMANDS_PER_YIELD {
            yield_now().await;
            taken = 0;
        } else {
            taken += 1;
            match input.next(client.is_logged_in()) {
                Ok(Some(arguments)) if client.answer_from_copy(arguments.clone()) => {}
                Ok(Some(arguments)) => client.accept(arguments).await,
                Ok(None) if client.close_batch() => {}
                Ok(None) => return false,
                Err(protocol_error) => client.leave_with(protocol_error),
            }
            if taken == COMMANDS_PER_YIELD {
                client.close_batch();
            }
        }
    }
    true
}
