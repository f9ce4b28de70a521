//! Gets read indexes for linearizable reads. One round is in flight at a time, and all reads that arrive meanwhile
//! share the next.

use std::collections::BTreeMap;

use dolerite_store::{ReadRound, Shard, Term};
use raft::{ReadState, eraftpb};

use super::consensus::Consensus;
use crate::MemberId;

/// Raft may drop a request silently, so the request is repeated after this long.
const RETRY_TICKS: u64 = 4;

/// Names one attempt to get a read index. No two attempts share a context, on any node (invariant 3).
#[derive(Clone, Copy)]
struct Context {
    /// A random number that a replica draws each time it is opened.
    incarnation: u64,
    attempt: u64,
}

impl Context {
    fn encode(self) -> Vec<u8> {
        [self.attempt.to_le_bytes(), self.incarnation.to_le_bytes()].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (attempt, incarnation) = bytes.split_first_chunk()?;
        Some(Self {
            incarnation: u64::from_le_bytes(incarnation.try_into().ok()?),
            attempt: u64::from_le_bytes(*attempt),
        })
    }
}

/// What a replica knows of its leader. A request is repeated at once when this changes.
#[derive(Clone, Copy, PartialEq)]
struct KnownLeader {
    term: Term,
    id: MemberId,
    /// A leader drops requests until it has committed an entry of its own term.
    has_committed: bool,
}

struct InFlight {
    round: ReadRound,
    /// Every attempt from this one on was made after the round's reads arrived, so its answer serves them.
    first_attempt: u64,
    asked: Option<KnownLeader>,
    retry_at: u64,
}

pub(super) struct ReadIndexes {
    last: Context,
    in_flight: Option<InFlight>,
    /// On a leader, the latest attempt that it has accepted from each incarnation of each follower.
    accepted: BTreeMap<u64, u64>,
}

impl ReadIndexes {
    pub fn new(incarnation: u64) -> Self {
        Self {
            last: Context {
                incarnation,
                attempt: 0,
            },
            in_flight: None,
            accepted: BTreeMap::new(),
        }
    }

    /// Whether the round in flight confirms a write that made no entry, which fails if leadership moves first.
    pub fn has_writers(&self) -> bool {
        self.in_flight
            .as_ref()
            .is_some_and(|one| one.round.has_writers())
    }

    pub fn change_role(&mut self, leading: Option<Term>) {
        self.accepted.clear();
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.round.fail_deposed_writers(leading);
        }
    }

    /// Starts the next round, or repeats the request for the present one. On a tick, a round is started even for
    /// reads that have not asked for it yet.
    pub fn advance(&mut self, raft: &mut Consensus, shard: &Shard, is_tick: bool) {
        if self.in_flight.is_none()
            && let Some(mut round) = shard.state_machine().take_read_round(is_tick)
        {
            round.fail_deposed_writers(raft.leading_term());
            self.in_flight = Some(InFlight {
                round,
                first_attempt: self.last.attempt + 1,
                asked: None,
                retry_at: 0,
            });
        }
        let (Some(in_flight), Some(id)) = (&mut self.in_flight, raft.leader()) else {
            return;
        };
        let leader = KnownLeader {
            term: raft.term(),
            id,
            has_committed: raft.raw.raft.commit_to_current_term(),
        };
        if in_flight.asked != Some(leader) || raft.now() >= in_flight.retry_at {
            in_flight.asked = Some(leader);
            in_flight.retry_at = raft.now() + RETRY_TICKS;
            self.last.attempt += 1;
            raft.raw.read_index(self.last.encode());
        }
    }

    /// Whether a leader may pass a follower's request to Raft. If it accepted a duplicate, a late response to the
    /// first one's heartbeat could confirm reads that arrived after it (invariant 3).
    pub fn accept(&mut self, request: &eraftpb::Message) -> bool {
        let entry = request.entries.first();
        let Some(context) = entry.and_then(|entry| Context::decode(&entry.data)) else {
            return false;
        };
        let latest = self.accepted.entry(context.incarnation).or_default();
        // A request that this replica sent while it was a follower may come back to it.
        let is_new = context.incarnation != self.last.incarnation && context.attempt > *latest;
        *latest = context.attempt.max(*latest);
        is_new
    }

    /// Ends the round in flight if `state` answers one of its attempts.
    pub fn complete(&mut self, state: &ReadState, leading: Option<Term>) {
        let context = Context::decode(&state.request_ctx);
        let Some(context) = context.filter(|it| it.incarnation == self.last.incarnation) else {
            return;
        };
        debug_assert!(context.attempt <= self.last.attempt, "invariant 3");
        let is_answered = |waiting: &mut InFlight| context.attempt >= waiting.first_attempt;
        if let Some(answered) = self.in_flight.take_if(is_answered) {
            answered.round.grant(state.index.into(), leading);
        }
    }

    /// Fails the reads in flight, for a node that has halted.
    pub fn abandon(&mut self) {
        self.in_flight = None;
    }
}
