//! Encoded replies that have not been sent, and the commits that they wait for.

use std::ops::Range;

use dolerite_node::{Error, LazyTimer, Node, ReceiptSet};

use super::{AfterLoss, FLUSH_SIZE, Interrupted, Protocol};

/// The most capacity that a connection keeps while its client is silent.
const IDLE_CAPACITY: usize = 16 << 10;

/// An entry of the queue of held replies. Each reply comes after the commits that it rests on.
enum Held<R> {
    Commit(ReceiptSet),
    LostCommit(Error),
    Reply {
        reply: R,
        bytes: Range<usize>,
        is_deferred: bool,
    },
}

pub(super) struct OutputBuffer<R> {
    bytes: Vec<u8>,
    /// How many of `bytes` have been written.
    sent: usize,
    /// Where the unsent part of the reply in progress starts.
    reply_start: usize,
    is_reply_partly_sent: bool,
    held: Vec<Held<R>>,
    /// Bounds the wait for each commit. It is reused, so that a busy connection sets no timer for each write.
    pub timer: LazyTimer,
}

impl<R> Default for OutputBuffer<R> {
    fn default() -> Self {
        Self {
            bytes: Vec::new(),
            sent: 0,
            reply_start: 0,
            is_reply_partly_sent: false,
            held: Vec::new(),
            timer: LazyTimer::default(),
        }
    }
}

impl<R> OutputBuffer<R> {
    pub fn bytes(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    pub fn unsent(&self) -> &[u8] {
        &self.bytes[self.sent..]
    }

    pub fn hold(&mut self, receipt: ReceiptSet) {
        self.held.push(Held::Commit(receipt));
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn is_reply_held(&self) -> bool {
        matches!(
            self.held.last(),
            Some(Held::Commit(_) | Held::LostCommit(_))
        )
    }

    pub fn begin_reply(&mut self) {
        if !self.is_reply_held() {
            self.reply_start = self.bytes.len();
            self.is_reply_partly_sent = false;
        }
    }

    pub fn end_reply(&mut self, reply: R) {
        if self.is_reply_held() {
            self.hold_reply(reply, false);
        }
        self.begin_reply();
    }

    pub fn defer_reply(&mut self, reply: R) {
        self.hold_reply(reply, true);
        self.begin_reply();
    }

    fn hold_reply(&mut self, reply: R, is_deferred: bool) {
        self.held.push(Held::Reply {
            reply,
            bytes: self.reply_start..self.bytes.len(),
            is_deferred,
        });
    }

    pub fn is_reply_partly_sent(&self) -> bool {
        self.is_reply_partly_sent
    }

    pub fn discard_reply(&mut self) {
        self.bytes.truncate(self.reply_start);
    }

    /// Waits for the outcome of every commit in the queue.
    pub async fn await_commits(&mut self, node: &Node) {
        for entry in &mut self.held {
            if let Held::Commit(receipt) = entry
                && let Err(error) = receipt.durable_with(&mut self.timer).await
            {
                node.monitor().count_error(&error);
                *entry = Held::LostCommit(error);
            }
        }
    }

    /// Empties the queue after [`Self::await_commits`]. Deferred replies are encoded, and lost ones replaced.
    pub fn release<P: Protocol<Reply = R>>(&mut self, protocol: &mut P) -> Result<(), Interrupted> {
        // Rewriting a reply moves those behind it, but leaves their distance from the end as it was.
        let old_end = self.bytes.len();
        let moved = |offset: usize, bytes: &[u8]| bytes.len() - (old_end - offset);
        let output = &mut self.bytes;
        let mut loss = None;
        for entry in self.held.drain(..) {
            match entry {
                Held::Commit(_) => {}
                Held::LostCommit(error) => loss = loss.or(Some(error)),
                Held::Reply { is_deferred, .. } if loss.is_none() && !is_deferred => {}
                Held::Reply { reply, bytes, .. } => {
                    let start = moved(bytes.start, output);
                    let later_replies = output.split_off(start + bytes.len());
                    if let Some(error) = loss.take() {
                        output.truncate(start);
                        if protocol.encode_loss(reply, error, output) == AfterLoss::Close {
                            self.reply_start = output.len();
                            return Err(Interrupted::Closed);
                        }
                    } else {
                        protocol.encode_deferred(reply, output);
                    }
                    output.extend_from_slice(&later_replies);
                }
            }
        }
        self.reply_start = moved(self.reply_start, output);
        match loss {
            None => Ok(()),
            Some(error) => {
                output.truncate(self.reply_start);
                Err(Interrupted::CommitLost(error))
            }
        }
    }

    /// The bytes for a transport to send. From now on they cannot be taken back.
    pub fn start_sending(&mut self) -> &mut Vec<u8> {
        assert!(!self.is_holding(), "invariant 1");
        self.is_reply_partly_sent |= self.reply_start < self.bytes.len();
        self.reply_start = self.bytes.len();
        &mut self.bytes
    }

    /// Records that a transport has written `count` more bytes.
    pub fn advance(&mut self, count: usize) {
        self.sent += count;
    }

    /// Frees the bytes that have been sent, unless that would move more bytes than it frees.
    pub fn compact(&mut self) {
        // The middle of a long result needs its room again at once.
        let is_streaming = self.is_reply_partly_sent && self.sent >= FLUSH_SIZE;
        if self.sent >= self.unsent().len() {
            self.bytes.drain(..std::mem::take(&mut self.sent));
        }
        self.reply_start = self.bytes.len();
        if self.bytes.is_empty() {
            self.bytes.shrink_to(match is_streaming {
                true => 2 * FLUSH_SIZE,
                false => IDLE_CAPACITY,
            });
        }
    }
}
