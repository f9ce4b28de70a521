//! Bedrock's protocol. `docs/bedrock.md` describes it, and lists where this differs from Bedrock.
//!
//! [`input`] cuts the bytes into [`request`]s, and the [`client`] runs each one. A [`reply`] states the commit
//! count and the time that its request took, so it is encoded only once its commit is durable.

mod action;
mod cache;
mod client;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod input;
mod jobs;
mod json;
mod query;
mod reply;
mod request;
mod status;
mod table;

use std::time::Instant;

use dolerite_node::jobs::Command;
use dolerite_node::{CommitNumber, Error, Session};
use dolerite_platform::clock;

use crate::connection::socket::{Handshake, SocketProtocol};
use crate::connection::{AfterLoss, Connection, JobsSession, Protocol};
use client::Client;
use reply::Reply;

pub struct Bedrock {
    node_name: String,
    commit_count: Option<CommitNumber>,
    /// The commands that put back the jobs in encoded replies, each with the offset at which its reply ends.
    undos: Vec<(usize, Box<Command>)>,
}

/// A reply that has not been encoded yet.
pub struct Answer {
    reply: Reply,
    /// The command that puts back the reply's jobs, if it cannot be sent.
    undo: Option<Box<Command>>,
    began: Option<Instant>,
    is_last: bool,
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self {
            reply,
            undo: None,
            began: None,
            is_last: false,
        }
    }
}

impl Answer {
    /// The answer to a request that did not run, after which the connection closes.
    fn fatal(reply: Reply) -> Self {
        Self {
            is_last: true,
            ..reply.without_commit_count().into()
        }
    }
}

impl Protocol for Bedrock {
    type Session = JobsSession;
    type Reply = Answer;

    fn encode_loss(&mut self, mut answer: Answer, error: Error, output: &mut Vec<u8>) -> AfterLoss {
        answer.reply = error.into();
        answer.undo = None;
        self.encode_deferred(answer, output);
        AfterLoss::Continue
    }

    fn before_release(&mut self, session: Option<&Session>) {
        self.commit_count = session.map(Session::applied_commit);
    }

    fn encode_deferred(&mut self, answer: Answer, output: &mut Vec<u8>) {
        let mut reply = answer.reply.header("nodeName", self.node_name.as_str());
        if let Some(began) = answer.began {
            reply = reply.took(clock::since(began));
        }
        if answer.is_last {
            reply = reply.header("Connection", "close");
        }
        reply.write(self.commit_count, output);
        self.undos
            .extend(answer.undo.map(|undo| (output.len(), undo)));
    }
}

impl SocketProtocol for Bedrock {
    async fn start(handshake: Handshake) -> Option<(Self, Handshake)> {
        let protocol = Self {
            node_name: handshake.node_name().to_owned(),
            commit_count: None,
            undos: Vec::new(),
        };
        Some((protocol, handshake))
    }

    fn serve(connection: &mut Connection<Self>) -> impl Future<Output = ()> {
        Client::new(connection).serve()
    }

    fn encode_fatal(&mut self, error: Error, output: &mut Vec<u8>) {
        self.encode_deferred(Answer::fatal(error.into()), output);
    }
}
