//! The PostgreSQL protocol, version 3.0.
//!
//! A statement's text goes to the [`planner`] and becomes a [`plan`], which with values for its parameters is a [`portal`],
//! which [`execute`] runs. The [`simple`] protocol does all three for each statement of a string;
//! the [`extended`] one has a message for each. [`dispatch`] takes those messages from the [`channel`],
//! where replies collect until the client waits for them, so that a batch of any length costs one read and
//! one write.

mod backend;
mod calls;
mod channel;
mod codec;
mod command;
mod commands;
mod copy;
mod dispatch;
mod error;
mod execute;
mod extended;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod input;
mod parameters;
mod pieces;
mod plan;
mod planner;
mod portal;
mod registry;
mod replan;
mod reply;
mod schema;
mod scram;
mod settings;
mod shape;
mod simple;
mod startup;
mod transaction;

use dolerite_node::Error;

use crate::connection::Connection;
use crate::connection::socket::{Handshake, SocketProtocol};
use backend::Backend;
use channel::Channel;
pub use channel::Postgres;
use error::{PgError, Result};
use input::Input;
use pieces::Pieces;
use planner::Planner;
use registry::Registry;
use transaction::Transaction;

impl SocketProtocol for Postgres {
    const IS_OUTPUT_RESERVED: bool = true;
    const ANNOUNCES_STOP: bool = true;

    async fn start(handshake: Handshake) -> Option<(Self, Handshake)> {
        let (startup, handshake) = startup::negotiate(handshake).await?;
        Some((Self::new(startup), handshake))
    }

    async fn serve(connection: &mut Connection<Self>) {
        let limits = *connection.limits();
        let startup = std::mem::take(&mut connection.protocol().startup);
        let mut input = Input::new(limits.max_message);
        let login = Box::pin(startup::log_in(connection, &mut input, &startup)).await;
        let mut backend = Backend {
            channel: Channel::new(connection, input),
            transaction: Transaction::new(startup.user.clone()),
            planner: Planner::new(startup.user),
            registry: Registry::new(&limits),
            trigger_pieces: Pieces::new(limits.max_message),
        };
        if let Err(refusal) = login {
            return Box::pin(backend.channel.end_with(refusal)).await;
        }
        let last_error = match Box::pin(greet(&mut backend, startup.settings)).await {
            Ok(()) => dispatch::answer_messages(&mut backend).await,
            Err(error) => error,
        };
        backend.registry.close_portals(backend.channel.session());
        backend.channel.session().rollback();
        if !last_error.is_disconnect() {
            Box::pin(backend.channel.end_with(last_error)).await;
        }
    }

    fn encode_fatal(&mut self, error: Error, output: &mut Vec<u8>) {
        reply::error(output, &PgError::from(error).fatal());
    }
}

/// Ends the login with the session's variables, its cancel key and the first ReadyForQuery.
async fn greet(backend: &mut Backend<'_>, settings: Vec<(String, String)>) -> Result<()> {
    let Backend {
        channel,
        transaction,
        ..
    } = backend;
    transaction
        .apply_startup_settings(channel, settings)
        .await?;
    channel.session().name_violations();
    let key = channel.session().cancel_key();
    reply::message(channel.output(), reply::tag::BACKEND_KEY_DATA, |out| {
        out.extend(key.id.to_be_bytes());
        out.extend(key.secret.to_be_bytes());
    });
    transaction.ready(channel, None);
    Ok(())
}
