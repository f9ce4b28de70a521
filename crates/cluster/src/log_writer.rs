//! Makes a replica's votes, entries and Raft snapshots durable, in order. Writes that have queued up share one sync.
//! Between writes it reads the old entries that a leader has to send to a follower that lags.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use dolerite_store::log::{BatchMetadata, Entry, Vote};
use dolerite_store::{LogIndex, ReceivedRaftSnapshot, Shard, Term};

use crate::{Input, NextStep};

/// No further write is merged into one that has this many bytes.
const BATCH_SIZE: usize = 4 << 20;

pub enum LogJob {
    Write(LogWrite),
    Read(LogRead),
}

/// Asks for entries, which come back in [`Input::EntriesRead`].
pub struct LogRead {
    pub(crate) term: Term,
    pub(crate) indexes: Range<LogIndex>,
    /// The read ends early once it has this many bytes.
    pub(crate) size: u64,
}

pub struct LogWrite {
    /// Rises from one write to the next, and comes back in [`Input::Synced`].
    pub(crate) number: u64,
    pub(crate) vote: Option<Vote>,
    pub(crate) snapshot: Option<ReceivedRaftSnapshot>,
    /// These entries replace whatever the log has from the first of them on.
    pub(crate) entries: Vec<Entry>,
    pub(crate) committed: LogIndex,
}

pub struct LogWriter {
    shard: Arc<Shard>,
    queue: VecDeque<LogWrite>,
    reads: VecDeque<LogRead>,
}

impl LogWriter {
    pub fn new(shard: Arc<Shard>) -> Self {
        Self {
            shard,
            queue: VecDeque::new(),
            reads: VecDeque::new(),
        }
    }

    pub fn add(&mut self, job: LogJob) {
        let write = match job {
            LogJob::Write(write) => write,
            LogJob::Read(read) => return self.reads.push_back(read),
        };
        match self.queue.back_mut().filter(|last| last.can_absorb(&write)) {
            Some(last) => {
                last.number = write.number;
                last.committed = write.committed;
                last.vote = write.vote.or(last.vote);
                last.entries.extend(write.entries);
            }
            None => self.queue.push_back(write),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.reads.is_empty()
    }

    /// Performs the oldest write and the oldest read, so that neither kind starves the other.
    pub fn step(&mut self, report: &mut impl FnMut(Input)) -> NextStep {
        let next = self.write(report);
        let Some(read) = self.reads.pop_front() else {
            return next;
        };
        report(read.perform(&self.shard));
        match next {
            NextStep::Idle => NextStep::Busy,
            next => next,
        }
    }

    /// A write that fails stays in the queue, and is tried again by the next step.
    fn write(&mut self, report: &mut impl FnMut(Input)) -> NextStep {
        let Some(write) = self.queue.front_mut() else {
            return NextStep::Idle;
        };
        match write.perform(&self.shard) {
            Ok(false) => return NextStep::Blocked,
            Ok(true) => report(Input::Synced(write.number)),
            Err(error) => {
                report(Input::WriteFailed(error));
                return NextStep::Failing;
            }
        }
        self.queue.pop_front();
        // A leader collects commits for its next batch until the previous one is on its own disk.
        if self.shard.writable_term().is_some() {
            self.shard.state_machine().wake();
        }
        NextStep::Busy
    }
}

impl LogRead {
    fn perform(self, shard: &Shard) -> Input {
        let Range { start: first, end } = self.indexes;
        let (mut entries, mut size) = (Vec::new(), 0);
        for index in first.up_to(end) {
            // The log reports a damaged entry by itself.
            let Ok(entry) = shard.log().read_as_stored(index) else {
                break;
            };
            size += entry.payload.len() as u64;
            entries.push(entry);
            if size >= self.size {
                break;
            }
        }
        Input::EntriesRead {
            term: self.term,
            first,
            entries,
        }
    }
}

impl LogWrite {
    fn can_absorb(&self, next: &Self) -> bool {
        let continues = match (self.entries.last(), next.entries.first()) {
            (_, None) => true,
            (Some(last), Some(first)) => last.index + 1 == first.index,
            // This write has no entry to compare with, so nothing shows that the next one's entries only append.
            // The two are kept apart, and this one's commit index or snapshot reaches the log first.
            (None, Some(_)) => false,
        };
        let size: usize = self.entries.iter().map(|entry| entry.payload.len()).sum();
        continues && next.snapshot.is_none() && size < BATCH_SIZE
    }

    /// Returns false if the snapshot cannot be installed yet, because a writer still holds a database.
    fn perform(&mut self, shard: &Shard) -> dolerite_store::Result<bool> {
        let log = shard.log();
        if let Some(snapshot) = &mut self.snapshot {
            // The vote goes first, since the log must never have a later term than the vote.
            if self.vote.is_some() {
                let metadata = BatchMetadata {
                    vote: self.vote,
                    committed: None,
                };
                log.append(&[], metadata)?;
                self.vote = None;
            }
            // A snapshot that replaces a damaged log discards acknowledged entries, so the watermark must first
            // record that they are lost (invariant 9).
            log.sync_watermark()?;
            if !shard.state_machine().install_snapshot(snapshot)? {
                return Ok(false);
            }
            self.snapshot = None;
        }
        if let Some(first) = self.entries.first()
            && first.index < log.indexes().end
        {
            log.truncate(first.index)?;
        }
        let metadata = BatchMetadata {
            vote: self.vote,
            committed: Some(self.committed),
        };
        log.append(&self.entries, metadata)?;
        Ok(true)
    }
}
