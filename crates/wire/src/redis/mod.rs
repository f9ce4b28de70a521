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

use dolerite_node::{Error, ErrorKind, Session};

use crate::connection::socket::{Handshake, SocketProtocol};
use crate::connection::{AfterLoss, Connection, Protocol};
use client::Client;
use encoder::Encoder;
use error::error;

#[derive(Default)]
pub struct Redis {
    is_resp3: bool,
}

impl Protocol for Redis {
    type Session = Session;
    /// The number of commands that the reply answers.
    type Reply = usize;

    fn encode_loss(&mut self, commands: usize, loss: Error, output: &mut Vec<u8>) -> AfterLoss {
        Encoder::new(output, self.is_resp3).errors(&loss.into(), commands);
        AfterLoss::Continue
    }
}

impl SocketProtocol for Redis {
    async fn start(handshake: Handshake) -> Option<(Self, Handshake)> {
        Some((Self::default(), handshake))
    }

    fn serve(connection: &mut Connection<Self>) -> impl Future<Output = ()> {
        Client::new(connection).serve()
    }

    fn encode_fatal(&mut self, cause: Error, output: &mut Vec<u8>) {
        let message = match cause.kind() {
            ErrorKind::TooManyConnections => {
                error(format_args!("max number of clients reached: {cause}"))
            }
            ErrorKind::PermissionDenied => error(cause),
            _ => cause.into(),
        };
        Encoder::new(output, self.is_resp3).error(&message);
    }
}
