//! Whether the shard takes writes, and who is waiting for the cluster: reads, and writes sent elsewhere.

use std::cmp::Ordering;
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use crossbeam_utils::CachePadded;
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::entry::{Payload, term_of};
use crate::shard::Shared;
use crate::{AtomicNumber, Error, LogIndex, OneShot, Receipt, RequestId, Result, Term};

const NOT_LEADING: Term = Term::MAX;

/// The side of replication that sessions see. They use it without the applier's lock.
#[derive(Default)]
pub(crate) struct Replication {
    /// The term in which writes can begin.
    writable_term: AtomicNumber<Term>,
    /// Only a shard in a cluster has this waker, which tells Raft that reads wait for a read index.
    read_waker: OnceLock<Waker>,
    stopped: OnceLock<Error>,
    waiting: CachePadded<Mutex<Waiting>>,
}

#[derive(Default)]
struct Waiting {
    next_read: Option<OneShot>,
    /// The receipts of writes that made no entry. Each succeeds once this node has proved that it leads in that term.
    next_confirmations: Vec<(Term, Receipt)>,
    /// The reads that have their read index, and wait for that entry to be applied.
    reads: Vec<(LogIndex, OneShot)>,
    next_apply: Option<OneShot>,
    requests: HashMap<RequestId, OneShot>,
    applied_term: Term,
    apply_error: Option<Error>,
}

impl Replication {
    pub fn enable(&self, read_waker: Waker) {
        self.set_writable_term(None);
        (self.read_waker.set(read_waker)).expect("a shard is in one cluster");
    }

    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.read_waker.get().is_some()
    }

    pub fn set_writable_term(&self, term: Option<Term>) {
        self.writable_term.set(term.unwrap_or(NOT_LEADING));
    }

    #[inline]
    pub fn check_is_leader(&self) -> Result<Term> {
        match self.writable_term.get() {
            NOT_LEADING => self.check_running().and(Err(Error::NotLeader)),
            term => Ok(term),
        }
    }

    /// Fails unless this node takes writes, and does so in `term` if one is given.
    pub fn check_term(&self, term: Option<Term>) -> Result<()> {
        let current = self.check_is_leader()?;
        if term.is_some_and(|term| term != current) {
            return Err(Error::NotLeader);
        }
        Ok(())
    }

    #[inline]
    pub fn check_running(&self) -> Result<()> {
        self.stopped.get().cloned().map_or(Ok(()), Err)
    }

    fn join_next_round(&self) -> OneShot {
        OneShot::new(self.read_waker.wait().clone())
    }

    pub fn next_read(&self) -> OneShot {
        let mut waiting = self.waiting.lock();
        if let Some(error) = self.stopped.get().or(waiting.apply_error.as_ref()) {
            return OneShot::resolved(Err(error.clone()));
        }
        let next = &mut waiting.next_read;
        next.get_or_insert_with(|| self.join_next_round()).clone()
    }

    pub fn confirmation(&self, term: Term) -> Receipt {
        let next = &mut self.waiting.lock().next_confirmations;
        if let Err(error) = self.check_running() {
            return Receipt(OneShot::resolved(Err(error)));
        }
        if next.last().is_none_or(|(last, _)| *last != term) {
            next.push((term, Receipt(self.join_next_round())));
        }
        next[next.len() - 1].1.clone()
    }

    pub fn has_confirmations(&self) -> bool {
        !self.waiting.lock().next_confirmations.is_empty()
    }

    pub fn take_round(&self, shared: &Arc<Shared>, is_due: bool) -> Option<ReadRound> {
        let waiting = &mut *self.waiting.lock();
        let confirmations = waiting.next_confirmations.iter().map(|(_, one)| &one.0);
        let mut waits = waiting.next_read.iter().chain(confirmations);
        let is_wanted = waits.any(|wait| is_due || wait.is_requested());
        is_wanted.then(|| ReadRound {
            shared: shared.clone(),
            read: waiting.next_read.take(),
            confirmations: std::mem::take(&mut waiting.next_confirmations),
        })
    }

    pub fn next_apply(&self) -> OneShot {
        let next = &mut self.waiting.lock().next_apply;
        match self.check_running() {
            Ok(()) => next.get_or_insert_with(OneShot::already_requested).clone(),
            Err(error) => OneShot::resolved(Err(error)),
        }
    }

    pub fn notify_next_apply(&self) {
        let next = self.waiting.lock().next_apply.take();
        next.inspect(|wait| wait.resolve(Ok(())));
    }

    /// Wakes those who wait for an entry. Call it once the entry's effects and the shard's `next_to_apply` can be seen.
    pub fn notify_applied(&self, index: LogIndex, term: Term, requests: &[RequestId]) {
        let waiting = &mut *self.waiting.lock();
        let mut done = Vec::from_iter(waiting.next_apply.take());
        let ready = waiting.reads.extract_if(.., |(due, _)| *due <= index);
        done.extend(ready.map(|(_, read)| read));
        if !waiting.requests.is_empty() {
            done.extend(requests.iter().filter_map(|id| waiting.requests.remove(id)));
        }
        done.iter().for_each(|wait| wait.resolve(Ok(())));
        if std::mem::replace(&mut waiting.applied_term, term) != term {
            let overtaken = waiting.requests.extract_if(|&id, _| term_of(id) < term);
            overtaken.for_each(|(_, request)| request.resolve(Err(Error::NotLeader)));
        }
    }

    /// Ends every request watch with an unknown outcome, for when entries will not be seen one by one.
    pub fn fail_requests(&self, cause: Error) {
        let unknown = Error::OutcomeUnknown(Arc::new(cause));
        for (_, request) in self.waiting.lock().requests.drain() {
            request.resolve(Err(unknown.clone()));
        }
    }

    pub fn set_apply_error(&self, apply_error: Option<Error>) {
        let mut waiting = self.waiting.lock();
        if let Some(error) = &apply_error {
            waiting.fail_reads(error);
        }
        waiting.apply_error = apply_error;
    }

    pub fn stop(&self, reason: Error) {
        let reason = self.stopped.get_or_init(|| reason);
        self.set_writable_term(None);
        self.fail_requests(reason.clone());
        let waiting = &mut *self.waiting.lock();
        waiting.fail_reads(reason);
        let confirmations = waiting.next_confirmations.drain(..).map(|(_, one)| one.0);
        for wait in confirmations.chain(waiting.next_apply.take()) {
            wait.resolve(Err(reason.clone()));
        }
    }
}

impl Waiting {
    fn fail_reads(&mut self, error: &Error) {
        let indexed = self.reads.drain(..).map(|(_, read)| read);
        for read in indexed.chain(self.next_read.take()) {
            read.resolve(Err(error.clone()));
        }
    }
}

/// Everyone who is served by one read index, which must be asked for after the round was taken.
pub struct ReadRound {
    shared: Arc<Shared>,
    read: Option<OneShot>,
    confirmations: Vec<(Term, Receipt)>,
}

impl ReadRound {
    pub fn has_writers(&self) -> bool {
        !self.confirmations.is_empty()
    }

    /// Fails the writers who need this node to lead in any term but `leading`.
    pub fn fail_deposed_writers(&mut self, leading: Option<Term>) {
        let deposed = (self.confirmations).extract_if(.., |(term, _)| Some(*term) != leading);
        deposed.for_each(|(_, receipt)| receipt.resolve(Err(Error::NotLeader)));
    }

    /// Serves the round with its read index. `leading` is the term in which this node itself granted that, if it did.
    pub fn grant(mut self, index: LogIndex, leading: Option<Term>) {
        self.fail_deposed_writers(leading);
        for (_, receipt) in self.confirmations.drain(..) {
            receipt.resolve(Ok(()));
        }
        let Some(read) = self.read.take() else { return };
        let replication = &self.shared.replication;
        let mut waiting = replication.waiting.lock();
        let failure = replication.stopped.get().or(waiting.apply_error.as_ref());
        let outcome = match failure {
            _ if index < self.shared.next_to_apply.get() => Ok(()),
            Some(error) => Err(error.clone()),
            None => return waiting.reads.push((index, read)),
        };
        drop(waiting);
        read.resolve(outcome);
    }
}

impl Drop for ReadRound {
    fn drop(&mut self) {
        self.fail_deposed_writers(None);
        if let Some(read) = &self.read {
            let reason = self.shared.replication.check_running().err();
            read.resolve(Err(reason.unwrap_or(Error::Closed)));
        }
    }
}

/// Searches the applied entries past `after` for a request. Returns `None` if they do not show its outcome.
pub(crate) fn find_request(shared: &Shared, request: RequestId, after: LogIndex) -> Option<bool> {
    let log = &shared.log;
    for before in after.up_to(shared.next_to_apply.get() - 1) {
        let index = before + 1;
        match log.term(index)?.cmp(&term_of(request)) {
            Ordering::Less => {}
            Ordering::Greater if index < log.indexes().start => return None,
            Ordering::Greater => return Some(false),
            Ordering::Equal => {
                let entry = log.read(index).ok()?;
                if Payload::of(&entry).ok()?.requests.contains(&request) {
                    return Some(true);
                }
            }
        }
    }
    None
}

/// Learns from this node's own log what became of a write that it sent to the leader.
pub struct RequestWatch {
    shared: Arc<Shared>,
    id: RequestId,
    outcome: OneShot,
}

impl RequestWatch {
    pub(crate) fn new(shared: &Arc<Shared>, id: RequestId) -> Self {
        let outcome = OneShot::already_requested();
        let mut waiting = shared.replication.waiting.lock();
        match shared.replication.check_running() {
            // The request has not been sent yet, and its term is over, so it can never commit.
            _ if term_of(id) < waiting.applied_term => outcome.resolve(Err(Error::NotLeader)),
            Ok(()) => _ = waiting.requests.insert(id, outcome.clone()),
            Err(error) => outcome.resolve(Err(Error::OutcomeUnknown(Arc::new(error)))),
        }
        let shared = shared.clone();
        Self {
            shared,
            id,
            outcome,
        }
    }

    pub fn id(&self) -> RequestId {
        self.id
    }

    /// Succeeds once an entry with the id is applied here, and fails with [`Error::NotLeader`] once none
    /// ever can be.
    pub fn outcome(&self) -> Receipt {
        Receipt(self.outcome.clone())
    }
}

impl Drop for RequestWatch {
    fn drop(&mut self) {
        let replication = &self.shared.replication;
        replication.waiting.lock().requests.remove(&self.id);
    }
}
