//! Replies that wait to be sent, and the commits that they wait for.
//!
//! A commit is answered at once, into this buffer, and the connection goes on to the next message.
//! Only when the buffer is about to be written do we wait for the disk, so that a pipeline of
//! writes shares one fsync. No byte leaves before every commit ahead of it is durable.
//!
//! If a commit is lost, its replies, up to the next ReadyForQuery, become one error: what the
//! client would have seen if the statement had failed on the spot.

use std::ops::Range;

use dolerite_node::{Advice, Error, Receipt};

use super::error::{PgError, code};
use super::reply;

/// A result is written in pieces of about this size.
const FLUSH_SIZE: usize = 64 << 10;
/// The most that a connection keeps while its client is silent.
const IDLE_SIZE: usize = 16 << 10;

/// Replies that reveal a commit which is not on disk yet.
struct Held {
    receipt: Receipt,
    start: usize,
    /// Where the ReadyForQuery that follows them starts, once there is one.
    end: Option<usize>,
    /// Whether another statement ran before that ReadyForQuery.
    followed: bool,
}

/// What became of the commits in the buffer.
#[derive(Default)]
pub struct Settled {
    /// Replies that the client will never see, as ranges of [`Output::position`].
    pub withdrawn: Vec<Range<u64>>,
    /// The loss that ends the request now in progress, which is the caller's to report.
    pub error: Option<PgError>,
    /// Why each commit that was lost was lost.
    pub losses: Vec<Error>,
}

#[derive(Default)]
pub struct Output {
    pub bytes: Vec<u8>,
    /// Whether the client may be waiting for what is in the buffer.
    pub due: bool,
    /// The position of `bytes[0]`.
    base: u64,
    /// Where the replies start that the next receipt covers.
    covered_from: usize,
    held: Vec<Held>,
}

impl Output {
    pub fn is_full(&self) -> bool {
        self.bytes.len() >= FLUSH_SIZE
    }

    /// A number that grows with every reply.
    pub fn position(&self) -> u64 {
        self.base + self.bytes.len() as u64
    }

    /// Notes that a statement is about to run. Those of an implicit transaction stand or fall
    /// together.
    pub fn begin_statement(&mut self, in_implicit_transaction: bool) {
        if !in_implicit_transaction {
            self.covered_from = self.bytes.len();
        }
        if let Some(held) = self.held.last_mut() {
            held.followed |= held.end.is_none();
        }
    }

    pub fn hold(&mut self, receipt: Option<Receipt>) {
        if let Some(receipt) = receipt {
            self.held.push(Held {
                receipt,
                start: self.covered_from,
                end: None,
                followed: false,
            });
        }
    }

    pub fn ready(&mut self, status: u8) {
        let open = self.held.iter_mut().rev();
        for held in open.take_while(|held| held.end.is_none()) {
            held.end = Some(self.bytes.len());
        }
        reply::ready(&mut self.bytes, status);
        self.covered_from = self.bytes.len();
        self.due = true;
    }

    pub fn is_held(&self) -> bool {
        !self.held.is_empty()
    }

    /// Waits for the disk. After this, all of `bytes` may be sent.
    pub async fn settle(&mut self) -> Settled {
        let mut lost = Vec::new();
        for (index, held) in self.held.iter().enumerate() {
            if let Err(error) = held.receipt.durable().await {
                lost.push((index, error));
            }
        }
        let settled = if lost.is_empty() {
            Settled::default()
        } else {
            self.withdraw(lost)
        };
        self.held.clear();
        settled
    }

    #[cold]
    fn withdraw(&mut self, lost: Vec<(usize, Error)>) -> Settled {
        let mut settled = Settled {
            losses: lost.iter().map(|(_, error)| error.clone()).collect(),
            ..Settled::default()
        };
        let replies = std::mem::take(&mut self.bytes);
        let mut copied = 0;
        for (index, error) in lost {
            let held = &self.held[index];
            if held.start < copied {
                continue;
            }
            let requests = self.held[index..].iter();
            let followed = requests
                .take_while(|next| next.end == held.end)
                .any(|next| next.followed);
            let end = held.end.filter(|_| !followed);
            self.bytes.extend_from_slice(&replies[copied..held.start]);
            copied = end.unwrap_or(replies.len());
            settled
                .withdrawn
                .push(self.base + held.start as u64..self.base + copied as u64);
            if end.is_none() {
                settled.error = Some(if followed {
                    overtaken(&error)
                } else {
                    error.into()
                });
                break;
            }
            reply::error(&mut self.bytes, &error.into());
        }
        self.bytes.extend_from_slice(&replies[copied..]);
        self.base += replies.len() as u64;
        self.covered_from = self.bytes.len();
        settled
    }

    /// Notes that all of `bytes` has been written.
    pub fn sent(&mut self) {
        debug_assert!(!self.is_held());
        self.base = self.position();
        // The middle of a result needs the room again at once, unless one large row made it.
        let keep = if self.due { IDLE_SIZE } else { 2 * FLUSH_SIZE };
        self.bytes.clear();
        self.bytes.shrink_to(keep);
        self.covered_from = 0;
        self.due = false;
    }
}

/// An error says that nothing after it ran. Here something did, so the connection has to end.
fn overtaken(lost: &Error) -> PgError {
    let message = format!("{lost}; later statements of the same request had already run");
    PgError::new(code::OUTCOME_UNKNOWN, message)
        .hint(Advice::OutcomeUnknown)
        .fatal()
}
