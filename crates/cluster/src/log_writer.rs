//! Makes durable what a replica has decided, in order. Jobs that have queued up share one sync.

use std::collections::VecDeque;
use std::sync::Arc;

use dolerite_store::log::{Entry, Marks, Vote};
use dolerite_store::{ReceivedSnapshot, Shard};

use crate::{Input, NextStep};

/// No further job joins a batch that has this many bytes.
const BATCH_SIZE: usize = 4 << 20;

pub struct LogWrite {
    pub(crate) number: u64,
    pub(crate) vote: Option<Vote>,
    pub(crate) snapshot: Option<ReceivedSnapshot>,
    /// They replace whatever the log has from the first of them on.
    pub(crate) entries: Vec<Entry>,
    pub(crate) committed: u64,
}

pub struct LogWriter {
    shard: Arc<Shard>,
    jobs: VecDeque<LogWrite>,
}

impl LogWriter {
    pub fn new(shard: Arc<Shard>) -> Self {
        let jobs = VecDeque::new();
        Self { shard, jobs }
    }

    pub fn add(&mut self, job: LogWrite) {
        match self.jobs.back_mut().filter(|last| last.can_take(&job)) {
            Some(last) => {
                (last.number, last.committed) = (job.number, job.committed);
                last.vote = job.vote.or(last.vote);
                last.entries.extend(job.entries);
            }
            None => self.jobs.push_back(job),
        }
    }

    pub fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// Does the oldest job. One that fails stays the oldest.
    pub fn step(&mut self, report: &mut impl FnMut(Input)) -> NextStep {
        let Some(job) = self.jobs.front_mut() else {
            return NextStep::Idle;
        };
        match job.run(&self.shard) {
            Ok(false) => return NextStep::Blocked,
            Ok(true) => report(Input::Written(job.number)),
            Err(error) => {
                report(Input::WriteFailed(error));
                return NextStep::Failing;
            }
        }
        self.jobs.pop_front();
        if self.shard.leader_term().is_some() {
            // Its next batch has been waiting for this.
            self.shard.prompt();
        }
        NextStep::Busy
    }
}

impl LogWrite {
    fn can_take(&self, next: &Self) -> bool {
        let ends = self.entries.last().zip(next.entries.first());
        let size: usize = self.entries.iter().map(|entry| entry.payload.len()).sum();
        // The mark of a job with no entries may be for some that the next one's would come after.
        let follows = ends.map_or(next.entries.is_empty(), |(last, first)| {
            last.index + 1 == first.index
        });
        follows && next.snapshot.is_none() && size < BATCH_SIZE
    }

    /// Returns false if it has to wait.
    fn run(&mut self, shard: &Shard) -> dolerite_store::Result<bool> {
        let log = shard.log();
        if let Some(snapshot) = &mut self.snapshot {
            // The log must never have a later term than the vote.
            if let Some(vote) = self.vote {
                let (vote, committed) = (Some(vote), None);
                log.append(&[], Marks { vote, committed })?;
                self.vote = None;
            }
            // It voids entries that were acknowledged, if it is to replace a damaged log.
            log.sync_watermark()?;
            if !shard.install_snapshot(snapshot)? {
                return Ok(false);
            }
            self.snapshot = None;
        }
        if let Some(first) = self.entries.first()
            && first.index < log.indexes().end
        {
            log.truncate(first.index)?;
        }
        let marks = Marks {
            vote: self.vote,
            committed: Some(self.committed),
        };
        log.append(&self.entries, marks).map(|()| true)
    }
}
