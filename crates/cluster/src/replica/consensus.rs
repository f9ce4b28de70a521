//! The `raft` crate's state machine, with typed accessors, a clock that counts ticks, and seeded election timeouts.

use bytes::Bytes;
use dolerite_store::log::{Entry, EntryId, EntryKind};
use dolerite_store::{LogIndex, Term};
use raft::eraftpb::{self, MessageType};
use raft::{INVALID_ID, Progress, ProgressState, RawNode, StateRole};

use super::message::to_raft;
use super::storage::Storage;
use crate::{Error, MemberId, Membership, Result};

/// A follower that has heard from no leader for this long, or up to two thirds longer, stands for election.
pub const TICKS_PER_ELECTION: u64 = 12;
const MAX_TICKS_PER_ELECTION: usize = 20;
const TICKS_PER_HEARTBEAT: usize = 2;
pub(super) const MESSAGE_SIZE: u64 = 1 << 20;
const MESSAGES_IN_FLIGHT: usize = 16;

/// What the election timer does on a tick.
pub(super) enum Timer {
    Run,
    /// The replica may not stand for election. Its timer still counts, since Raft refuses to vote for anyone else
    /// until the last leader has been silent for a whole timeout.
    RunWithoutCampaign,
    /// The leader of a quiescent group sends no heartbeats. Its timer stays at 0, so that the followers have a whole
    /// timeout to answer once heartbeats resume.
    Hold,
    /// The replica stands for election without waiting for a timeout.
    Expire,
}

pub(super) struct Consensus {
    /// The library's own interface, for the calls that need no translation.
    pub raw: RawNode<Storage>,
    random: fastrand::Rng,
    now: u64,
    election_ticks: usize,
    /// The term that this replica led when [`Consensus::take_role_change`] was last called.
    led_term: Option<Term>,
    elected_at: u64,
    deposed_at: Option<u64>,
    /// The last commit index that was sent to the followers in a message of its own.
    announced_commit: LogIndex,
}

fn new_raft(id: MemberId, storage: Storage, applied: LogIndex) -> Result<RawNode<Storage>> {
    let config = raft::Config {
        id: id.into(),
        applied: applied.into(),
        heartbeat_tick: TICKS_PER_HEARTBEAT,
        election_tick: TICKS_PER_ELECTION as usize,
        max_election_tick: MAX_TICKS_PER_ELECTION + 1,
        max_size_per_msg: MESSAGE_SIZE,
        max_inflight_msgs: MESSAGES_IN_FLIGHT,
        check_quorum: true,
        pre_vote: true,
        // Under load the next entries carry the commit index. `announce_commit` covers the other case.
        skip_bcast_commit: true,
        ..raft::Config::default()
    };
    let logger = slog::Logger::root(slog::Discard, slog::o!());
    let raw = RawNode::new(&config, storage, &logger);
    raw.map_err(|error| Error::Refused(format!("cannot start Raft: {error}")))
}

impl Consensus {
    pub fn new(id: MemberId, storage: Storage, applied: LogIndex, seed: u64) -> Result<Self> {
        Ok(Self {
            raw: new_raft(id, storage, applied)?,
            random: fastrand::Rng::with_seed(seed),
            now: 0,
            election_ticks: MAX_TICKS_PER_ELECTION,
            led_term: None,
            elected_at: 0,
            deposed_at: None,
            announced_commit: LogIndex::MIN,
        })
    }

    /// Starts again as a follower on an empty `storage`.
    pub fn restart(&mut self, storage: Storage) {
        let raw = new_raft(self.id(), storage, LogIndex::MIN);
        self.raw = raw.expect("Raft has accepted this membership before");
    }

    pub fn id(&self) -> MemberId {
        self.raw.raft.id.into()
    }

    /// The number of ticks since the replica was opened.
    pub fn now(&self) -> u64 {
        self.now
    }

    pub fn term(&self) -> Term {
        self.raw.raft.term.into()
    }

    pub fn leader(&self) -> Option<MemberId> {
        let leader = self.raw.raft.leader_id;
        (leader != INVALID_ID).then(|| leader.into())
    }

    pub fn is_leader(&self) -> bool {
        self.raw.raft.state == StateRole::Leader
    }

    /// The current term, if this replica is its leader.
    pub fn leading_term(&self) -> Option<Term> {
        self.is_leader().then(|| self.term())
    }

    pub fn is_transferring_leadership(&self) -> bool {
        self.raw.raft.lead_transferee.is_some()
    }

    pub fn ticks_since_elected(&self) -> u64 {
        self.now - self.elected_at
    }

    pub fn ticks_since_deposed(&self) -> Option<u64> {
        Some(self.now - self.deposed_at?)
    }

    /// Whether the replica has won or lost leadership since the last call.
    pub fn take_role_change(&mut self) -> bool {
        if self.leading_term() == self.led_term {
            return false;
        }
        if self.led_term.is_some() {
            self.deposed_at = Some(self.now);
        }
        self.led_term = self.leading_term();
        self.elected_at = self.now;
        true
    }

    pub fn committed(&self) -> LogIndex {
        self.raw.raft.raft_log.committed.into()
    }

    pub fn last_index(&self) -> LogIndex {
        self.raw.raft.raft_log.last_index().into()
    }

    pub fn last_entry(&self) -> EntryId {
        EntryId {
            term: self.raw.raft.raft_log.last_term().into(),
            index: self.last_index(),
        }
    }

    /// The last entry that Raft counts as persisted.
    pub fn persisted(&self) -> LogIndex {
        self.raw.raft.raft_log.persisted.into()
    }

    /// The last entry that is certain to be on disk. See [`Storage::last_synced`] for why Raft may count further.
    pub fn synced(&self) -> LogIndex {
        self.persisted().min(self.raw.store().last_synced())
    }

    /// The entry at `index`, if Raft's log has it.
    pub fn entry_at(&self, index: LogIndex) -> Option<EntryId> {
        // The library gives term 0 for an entry that it does not have.
        let term = self.raw.raft.raft_log.term(index.into()).ok();
        let term = term.filter(|&term| term > 0)?.into();
        Some(EntryId { term, index })
    }

    pub fn progress(&self, member: MemberId) -> Option<&Progress> {
        self.raw.raft.prs().get(member.into())
    }

    /// How far each member has come, including this one. Only a leader knows, so others get no items.
    pub fn all_progress(&self) -> impl Iterator<Item = (MemberId, &Progress)> {
        let all = self.raw.raft.prs().iter().filter(|_| self.is_leader());
        all.map(|(&id, progress)| (id.into(), progress))
    }

    /// Sends entries that were read from the disk in `term` to the followers that wait for them.
    pub fn send_read_entries(&mut self, term: Term, first: LogIndex, entries: Vec<Entry>) {
        // In a later term the log may have other entries at these indexes.
        if self.leading_term() == Some(term) {
            let indexes = first..first + entries.len().max(1) as u64;
            let all = self.all_progress().filter(|&(id, _)| id != self.id());
            let waiting = all.filter(|(_, one)| indexes.contains(&LogIndex::from(one.next_idx)));
            let waiting: Vec<u64> = waiting.map(|(id, _)| id.into()).collect();
            self.raw.mut_store().offer_read(first, entries);
            for follower in waiting {
                self.send_while_possible(follower);
            }
        }
        self.raw.mut_store().end_read(first);
    }

    /// The attempt that sends nothing asks for the next read, which so overlaps with the sending.
    fn send_while_possible(&mut self, follower: u64) {
        let next = |this: &Self| this.raw.raft.prs().get(follower).map(|one| one.next_idx);
        while let Some(index) = next(self).filter(|&index| index <= u64::from(self.last_index())) {
            self.raw.raft.send_append(follower);
            if next(self) == Some(index) {
                break;
            }
        }
    }

    /// Whether a follower takes entries as they come. Raft leaves the probing state only when it has a new entry to
    /// send, so in an idle group a follower that has everything counts too.
    pub fn is_replicating(&self, progress: &Progress) -> bool {
        progress.state == ProgressState::Replicate
            || LogIndex::from(progress.matched) == self.last_index()
    }

    /// Whether this replica need not wait to hear from a leader, because it is the only voter or the founder that
    /// is meant to lead a group which has just been founded.
    pub fn is_sure_to_win(&self, membership: &Membership) -> bool {
        let raft = &self.raw.raft;
        // Only one founder of shard 0 has a log. All founders of another shard have the same, so the first one goes.
        let is_first_founder = membership.founded_at == self.last_index()
            && (membership.layout.is_some() || membership.members[0].id == self.id());
        matches!(raft.state, StateRole::Follower | StateRole::PreCandidate)
            && self.leader().is_none()
            && raft.promotable()
            && (membership.voters().count() == 1 || is_first_founder)
    }

    pub fn advance_clock(&mut self) {
        self.now += 1;
    }

    pub fn tick(&mut self, timer: Timer) {
        let raft = &mut self.raw.raft;
        // The library would draw the timeout from a generator that a simulation cannot seed.
        if raft.election_elapsed == 0 {
            let choices = TICKS_PER_ELECTION as usize..=MAX_TICKS_PER_ELECTION;
            self.election_ticks = self.random.usize(choices);
        }
        raft.set_randomized_election_timeout(self.election_ticks);
        match timer {
            Timer::Run => _ = self.raw.tick(),
            Timer::RunWithoutCampaign => raft.election_elapsed += 1,
            Timer::Hold => self.reset_election_timer(),
            Timer::Expire => _ = self.raw.campaign(),
        }
        // A follower that cannot stand for election would otherwise name a dead leader for ever.
        let raft = &self.raw.raft;
        if raft.state == StateRole::Follower && raft.election_elapsed > MAX_TICKS_PER_ELECTION {
            self.step_down();
        }
    }

    pub fn reset_election_timer(&mut self) {
        self.raw.raft.election_elapsed = 0;
    }

    /// Becomes a follower that knows of no leader.
    pub fn step_down(&mut self) {
        let term = self.raw.raft.term;
        self.raw.raft.become_follower(term, INVALID_ID);
    }

    /// Appends entries to the leader's log. If Raft refuses them, the leader steps down (invariant 2).
    pub fn append(&mut self, kind: EntryKind, payloads: impl IntoIterator<Item = Bytes>) {
        assert!(self.is_leader(), "invariant 2");
        // Raft fills in the index and the term.
        let entry = |payload| Entry {
            index: LogIndex::MIN,
            term: Term::MIN,
            kind,
            payload,
        };
        let proposal = eraftpb::Message {
            msg_type: MessageType::MsgPropose,
            from: self.id().into(),
            entries: payloads.into_iter().map(entry).map(to_raft).collect(),
            ..Default::default()
        };
        if self.raw.raft.step(proposal).is_err() {
            self.step_down();
        }
    }

    /// Sends the followers the commit index, if no further entry is on its way to carry it.
    pub fn announce_commit(&mut self) {
        let committed = self.committed();
        if self.is_leader() && committed == self.last_index() && committed > self.announced_commit {
            self.announced_commit = committed;
            self.raw.raft.bcast_append();
        }
    }
}
