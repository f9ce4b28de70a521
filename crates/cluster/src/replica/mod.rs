//! One node's part in one Raft group, as a state machine: inputs in, outputs out. The `raft` crate's types do not
//! leave this module.
//!
//! [`Replica`] routes each input to the parts that it concerns, and runs them in order. Each part owns its state.
//!
//! A write arrives as [`Input::Proposals`] and is appended to Raft's log. It leaves as an [`Output::Log`] for the
//! leader's disk and, at the same time, as an [`Output::Send`] to each follower. A follower responds after its own
//! [`Input::Synced`]. Once a majority has the entry and this node has synced it, an
//! [`Output::SetApplyTarget`] lets the apply worker apply it.
//!
//! The invariants that this module and its parts cite are those of the [crate].

mod changes;
mod consensus;
mod handover;
mod health;
mod io;
mod members;
mod message;
mod old_copies;
mod persistence;
mod quiescence;
mod reads;
mod refill;
mod storage;

use std::sync::Arc;

use bytes::Bytes;
use dolerite_store::log::{EntryKind, PeerProgress};
use dolerite_store::{LogIndex, ReceivedRaftSnapshot, Shard, Term};
use raft::eraftpb::{self, EntryType, MessageType};
use raft::{ProgressState, SnapshotStatus};

use crate::error::refused;
use crate::{
    Error, LogJob, LogRead, MemberId, Membership, Result, Role, VersionGate, WorkerTarget, node_of,
};
use changes::{AutomaticChanges, RequestedChanges};
pub use consensus::TICKS_PER_ELECTION;
use consensus::{Consensus, MESSAGE_SIZE, Timer};
use handover::{Commits, Handover};
use health::{Faults, Health};
pub use io::{Input, LeaderRequest, Leadership, Output, PeerReport, ReplicaReport};
use members::{FreeSpace, Members};
pub use message::RaftMessage;
use message::Sender;
use old_copies::SeenOfPeers;
use persistence::Persistence;
pub(crate) use quiescence::ReplicaStatus;
use quiescence::{BackupLag, Quiescence};
use reads::ReadIndexes;
use refill::Refill;
use storage::Storage;

/// How long a deposed leader waits to learn the outcome of its last commits.
const IN_DOUBT_TICKS: u64 = 16 * TICKS_PER_ELECTION;
/// A leader keeps the entries that a follower needs until the follower has been silent for this long.
const RETENTION_TICKS: u64 = 16 * TICKS_PER_ELECTION;
/// A follower whose disk is this many bytes behind drops further entries, and is sent them again later.
const MAX_UNSYNCED: usize = 32 << 20;

#[derive(Clone, Copy)]
pub struct ReplicaSettings {
    pub id: MemberId,
    /// Seeds the replica's random choices. It must differ from one start to the next (invariant 3).
    pub seed: u64,
    /// How many bytes of applied entries to keep for followers that fall behind.
    pub retained_log: u64,
}

pub struct Replica {
    shard: Arc<Shard>,
    /// Knows the cluster version, and refuses whatever is newer.
    gate: Arc<VersionGate>,
    retained_log: u64,

    raft: Consensus,
    /// The writes to the log that are under way, and the messages that wait for them.
    persistence: Persistence,
    /// Why this node's disk cannot write or apply entries, if it cannot.
    faults: Faults,
    reads: ReadIndexes,
    members: Members,
    /// Changes of membership: those that were asked for, and those that the leader makes by itself.
    requested_changes: RequestedChanges,
    automatic_changes: AutomaticChanges,
    /// A transfer of leadership, which first lets the commits under way finish.
    handover: Handover,
    /// Stops Raft's own heartbeats while the group is idle.
    quiescence: Quiescence,
    backup_lag: BackupLag,
    /// Has the leader send again the entries that damage has taken from this replica's log.
    refill: Refill,
    /// How much each other voter has made durable, which exposes one that restarts from an old copy of its folder.
    seen_of_peers: SeenOfPeers,

    /// Commits that have yet to be appended. They wait here during a transfer of leadership, which may fail.
    proposals: Vec<Bytes>,
    /// The node is about to stop, so this replica stands for no more elections.
    is_stopping: bool,
    /// A tick has passed since the last call of [`Replica::advance`].
    has_ticked: bool,
    last_target: WorkerTarget,
    last_leadership: Option<Leadership>,
    outputs: Vec<Output>,
}

/// Opening and driving a replica.
impl Replica {
    pub fn open(
        shard: Arc<Shard>,
        settings: ReplicaSettings,
        gate: Arc<VersionGate>,
    ) -> Result<Self> {
        let membership = Membership::of(&shard)?;
        let storage = Storage::new(shard.clone(), membership.as_ref());
        let mut random = fastrand::Rng::with_seed(settings.seed);
        let mut replica = Self {
            gate,
            retained_log: settings.retained_log,
            raft: Consensus::new(settings.id, storage, shard.applied_index(), random.u64(..))?,
            persistence: Persistence::new(&shard),
            faults: Faults::default(),
            reads: ReadIndexes::new(random.u64(..)),
            members: Members::new(settings.id),
            requested_changes: RequestedChanges::default(),
            automatic_changes: AutomaticChanges::default(),
            handover: Handover::default(),
            quiescence: Quiescence::default(),
            backup_lag: BackupLag::default(),
            refill: Refill::new(shard.clone(), random),
            seen_of_peers: SeenOfPeers::load(&shard),
            proposals: Vec::new(),
            is_stopping: false,
            has_ticked: false,
            last_target: WorkerTarget::default(),
            last_leadership: None,
            outputs: Vec::new(),
            shard,
        };
        if let Some((entry, membership)) =
            replica.shard.state_machine().membership().zip(membership)
        {
            replica.check_version(&membership)?;
            replica.set_membership(entry.index, membership);
        }
        replica.halt_on_error(old_copies::check_not_marked(&replica.shard));
        Ok(replica)
    }

    /// Takes one input. Call [`Replica::advance`] after one or more of them.
    pub fn handle(&mut self, input: Input) {
        if let Err(halted) = self.shard.check_running() {
            if let Input::Request(number, _) | Input::Leave(number) = input {
                self.outputs.push(Output::Reply(number, Err(halted.into())));
            }
            return;
        }
        let step = self.dispatch(input);
        self.halt_on_error(step);
        self.follow_role_change();
    }

    fn dispatch(&mut self, input: Input) -> Result<()> {
        match input {
            Input::Tick => self.tick(),
            Input::Message(message) => self.receive(message)?,
            Input::Unreachable(member) => self.raft.raw.report_unreachable(member.into()),
            Input::Address(node, address) => self.automatic_changes.record_address(node, address),
            Input::Synced(number) => {
                self.faults.set_write(None, &self.shard);
                self.persistence.complete(&mut self.raft, number);
                self.send_released();
            }
            Input::WriteFailed(error) => {
                self.persistence.record_failure(self.raft.now());
                self.faults.set_write(Some(error), &self.shard);
            }
            Input::EntriesRead {
                term,
                first,
                entries,
            } => {
                self.persistence.end_read();
                self.raft.send_read_entries(term, first, entries);
            }
            Input::ApplyFault(fault) => self.faults.set_apply(fault, &self.shard),
            Input::Proposals { term, payloads } if self.raft.leading_term() == Some(term) => {
                self.proposals.extend(payloads);
            }
            Input::Proposals { .. } => {}
            Input::AcceptsWritesChanged => self.last_leadership = None,
            Input::Drained => self.handover.mark_drained(),
            Input::SnapshotReceived {
                from,
                term,
                snapshot,
            } => self.receive_snapshot(from, term, snapshot)?,
            Input::SnapshotSent { to, has_arrived } => {
                let status = match has_arrived {
                    true => SnapshotStatus::Finish,
                    false => SnapshotStatus::Failure,
                };
                self.raft.raw.report_snapshot(to.into(), status);
            }
            Input::Request(number, request) => {
                if let Err(error) = self.start_request(number, request) {
                    self.outputs.push(Output::Reply(number, Err(error)));
                }
            }
            Input::Leave(number) => {
                self.is_stopping = true;
                if self.raft.is_leader() && self.begin_handover(None).is_ok() {
                    self.handover.answer_when_done(number);
                } else {
                    self.outputs.push(Output::Reply(number, Ok(())));
                }
            }
        }
        Ok(())
    }

    /// Does all that can be done now, and returns what others must do.
    pub fn advance(&mut self) -> Vec<Output> {
        if self.shard.check_running().is_err() {
            self.raft.step_down();
            self.reads.abandon();
        }
        loop {
            self.follow_role_change();
            if self.shard.check_running().is_ok() {
                self.append_proposals();
                self.advance_handover();
                self.advance_changes();
                self.reads.advance(&mut self.raft, &self.shard, false);
                self.raft.announce_commit();
            }
            let Some(ready) = self.persistence.take_ready(&mut self.raft) else {
                break;
            };
            self.outputs
                .extend(ready.write.map(LogJob::Write).map(Output::Log));
            self.send_released();
            for state in &ready.read_states {
                self.reads.complete(state, self.raft.leading_term());
            }
            let step = self.handle_committed(&ready.committed);
            self.halt_on_error(step);
        }
        self.refill
            .advance(&mut self.raft, &self.persistence, &self.members);
        self.follow_role_change();
        self.request_reads();
        self.publish_changes();
        self.has_ticked = false;
        std::mem::take(&mut self.outputs)
    }

    fn tick(&mut self) {
        self.raft.advance_clock();
        self.has_ticked = true;
        self.seen_of_peers.save(&self.shard);
        self.refill.check_log(&mut self.raft, &self.persistence);
        self.raft.tick(self.election_timer());
        self.follow_role_change();
        self.reads.advance(&mut self.raft, &self.shard, true);
        self.backup_lag.update(&self.raft, &self.shard);

        let now = self.raft.now();
        self.members.expire_free_space(now);
        if self.raft.is_leader() {
            self.shard
                .space()
                .limit_growth(self.members.room_of_majority());
        }
        if now.is_multiple_of(TICKS_PER_ELECTION) {
            self.persistence.use_idle_disk(now);
            if !self.refill.awaits_snapshot() {
                self.release_log();
            }
        }
    }

    fn election_timer(&self) -> Timer {
        if !self.raft.is_leader() && !self.may_campaign() {
            Timer::RunWithoutCampaign
        } else if self.quiescence.is_quiescent(&self.raft) {
            Timer::Hold
        } else if self
            .membership()
            .is_some_and(|all| self.raft.is_sure_to_win(all))
        {
            Timer::Expire
        } else {
            Timer::Run
        }
    }

    fn may_campaign(&self) -> bool {
        self.raft.synced() == self.raft.last_index()
            && !self.persistence.is_installing_snapshot()
            && !self.health().is_failing
            && !self.is_stopping
    }

    /// Resets all state that belongs to one term of leadership, if the replica has won or lost one.
    fn follow_role_change(&mut self) {
        if !self.raft.take_role_change() {
            return;
        }
        if self.raft.is_leader() {
            debug_assert!(
                self.members.voters().any(|one| one.id == self.id()),
                "invariant 4"
            );
            assert!(!self.refill.is_under_way(), "invariant 9");
        }
        self.proposals.clear();
        self.quiescence = Quiescence::default();
        self.backup_lag = BackupLag::default();
        self.reads.change_role(self.raft.leading_term());
    }

    /// Lets the shard purge old entries, except those that a follower which is catching up still needs.
    fn release_log(&mut self) {
        let now = self.raft.now();
        let all = self.raft.all_progress();
        let alive = all.filter(|&(id, _)| self.members.was_heard_within(RETENTION_TICKS, id, now));
        let needed = alive
            .map(|(_, one)| one.matched.max(one.pending_snapshot) + 1)
            .min();
        let storage = self.raft.raw.mut_store();
        storage.release(self.retained_log, needed.map(LogIndex::from));
    }

    /// Asks the log thread for the old entries that followers need.
    fn request_reads(&mut self) {
        for indexes in self.raft.raw.mut_store().take_wanted_reads() {
            self.persistence.begin_read(self.raft.now());
            self.outputs.push(Output::Log(LogJob::Read(LogRead {
                term: self.raft.term(),
                indexes,
                size: MESSAGE_SIZE,
            })));
        }
    }

    /// Tells the apply worker and `MultiRaft` what has changed.
    fn publish_changes(&mut self) {
        let last_synced = self.raft.raw.store().last_synced();
        let target = WorkerTarget {
            apply_through: self.persistence.apply_through().min(last_synced),
            leading_term: self.raft.leading_term(),
            is_paused: self.handover.is_under_way(),
            in_doubt_timed_out: self.raft.ticks_since_deposed() >= Some(IN_DOUBT_TICKS),
        };
        // A writer that rolls back wakes nobody, so a paused worker is woken on each tick to see if it has drained.
        if target != self.last_target || (target.is_paused && self.has_ticked) {
            self.last_target = target;
            self.outputs.push(Output::SetApplyTarget(target));
        }
        let leadership = self.leadership();
        if self.last_leadership.replace(leadership) != Some(leadership) {
            self.outputs.push(Output::Leadership(leadership));
        }
    }

    /// An error in handling an input stops the replica until an operator has acted, and is worded for that operator.
    fn halt_on_error(&self, step: Result<()>) {
        if let Err(reason) = step {
            self.shard.halt(&reason.to_string());
        }
    }
}

/// Messages to and from other members.
impl Replica {
    fn sender(&self) -> Sender {
        Sender {
            active_version: self.gate.active(),
            newest_version: self.gate.supported().newest,
            founded_at: self.members.founded_at(),
            health: self.health(),
            durable: old_copies::durable_progress(&self.raft, &self.persistence),
        }
    }

    /// Sends the messages that no longer wait for a write to the log.
    fn send_released(&mut self) {
        while let Some(message) = self.persistence.next_message() {
            let to = MemberId::from(message.to);
            if message.msg_type == MessageType::MsgSnapshot {
                let term = message.term.into();
                self.outputs.push(Output::SendSnapshot { to, term });
                continue;
            }
            // A follower that has lost entries to damage says so in its messages, and the leader confirms it.
            let refill = self.refill.notice_for(&self.raft, &message);
            if let Some(mut message) = RaftMessage::from_raft(message, self.sender()) {
                message.refill = refill;
                message.seen = self.seen_of_peers.of(to);
                // Raft passes another member's read index request on to the leader with that member as `from`.
                // The leader must not take this replica's progress for that member's.
                if message.from != self.id() {
                    message.sender.durable = PeerProgress::default();
                }
                self.outputs.push(Output::Send(message));
            }
        }
    }

    fn receive(&mut self, message: RaftMessage) -> Result<()> {
        let RaftMessage {
            to,
            from,
            sender,
            seen,
            refill,
            ..
        } = message;
        self.gate.observe(sender.active_version)?;
        let Some(message) = message.into_raft() else {
            return Ok(());
        };
        // `founded_at` is the log index at which the group began. It rises when an operator founds the group anew on
        // one survivor, with `dolerite cluster recover`, after a majority has been lost for good.
        old_copies::check_recovery(&self.raft, &self.members, &self.shard, sender.founded_at)?;
        // A sender with a lower `founded_at` has missed that, so it must not campaign or lead. Its responses are still
        // taken, since they make the leader send it a Raft snapshot.
        let is_outdated =
            sender.founded_at != LogIndex::MIN && sender.founded_at < self.members.founded_at();
        if to != self.id() || (is_outdated && !message::is_response(&message)) {
            return Ok(());
        }
        self.compare_progress(from, &sender, seen)?;
        old_copies::check_leaders_log(&self.raft, &self.shard, &message)?;
        // A request for a read index may have been forwarded, and then `sender` describes another member than `from`.
        if message.msg_type != MessageType::MsgReadIndex {
            self.members.record_sender(from, sender, self.raft.now());
        }
        self.refill.receive_notice(&mut self.raft, &message, refill);
        self.step_raft(message)
    }

    /// Takes another member's status from its node's heartbeat.
    pub(crate) fn receive_status(&mut self, status: &ReplicaStatus) {
        if self.shard.check_running().is_ok() {
            let step = self.try_receive_status(status);
            self.halt_on_error(step);
            self.follow_role_change();
        }
    }

    fn try_receive_status(&mut self, status: &ReplicaStatus) -> Result<()> {
        self.gate.observe(status.sender.active_version)?;
        if let Some(theirs) = &status.membership {
            old_copies::check_recovery(&self.raft, &self.members, &self.shard, theirs.founded_at)?;
        }
        let seen = status.seen.iter().find(|(id, _)| *id == self.id());
        self.compare_progress(status.member, &status.sender, seen.map(|&(_, seen)| seen))?;
        self.members
            .record_free_space(status.member, status.free_space, self.raft.now());
        self.quiescence
            .receive(&mut self.raft, &mut self.members, status);
        Ok(())
    }

    /// Records how far `from` has come, and checks this replica against what `from` has `seen` of it (invariant 10).
    fn compare_progress(
        &mut self,
        from: MemberId,
        sender: &Sender,
        seen: Option<PeerProgress>,
    ) -> Result<()> {
        if sender.founded_at < self.members.founded_at() {
            return Ok(());
        }
        self.seen_of_peers.record(from, sender);
        match seen.filter(PeerProgress::is_valid) {
            Some(seen) => self.refill.check_seen(&mut self.raft, seen),
            None => Ok(()),
        }
    }

    /// Passes a message to Raft, unless this replica is in no state to act on it.
    fn step_raft(&mut self, mut message: eraftpb::Message) -> Result<()> {
        use MessageType::*;
        self.members
            .record_contact(message.from.into(), self.raft.now());
        let is_accepted = match message.msg_type {
            MsgAppend => {
                self.faults.can_write()
                    && !self.refill.is_log_unreadable()
                    && self.raft.raw.store().unsynced_size() < MAX_UNSYNCED
            }
            MsgHeartbeat => {
                self.refill.check_heartbeat(&mut self.raft, &mut message)?;
                true
            }
            MsgRequestPreVote | MsgRequestVote => self.refill.may_vote_for(&message),
            MsgTimeoutNow => self.may_campaign(),
            MsgReadIndex => self.raft.is_leader() && self.reads.accept(&message),
            _ => true,
        };
        if is_accepted {
            // Raft fails only on a response from a node that is not a member, which can be ignored.
            let _ = self.raft.raw.step(message);
        }
        Ok(())
    }

    /// Offers Raft a snapshot whose files have arrived. If Raft accepts it, the next write installs it.
    fn receive_snapshot(
        &mut self,
        from: MemberId,
        term: Term,
        snapshot: ReceivedRaftSnapshot,
    ) -> Result<()> {
        let position = snapshot.position();
        let is_wanted = !self.persistence.is_installing_snapshot()
            && self.refill.accepts_snapshot(position.index);
        let Some(entry) = position.membership.as_ref().filter(|_| is_wanted) else {
            return Ok(());
        };
        let Ok(membership) = Membership::decode(&entry.payload) else {
            return Ok(());
        };
        self.check_version(&membership)?;
        let mut message = eraftpb::Message {
            msg_type: MessageType::MsgSnapshot,
            from: from.into(),
            to: self.id().into(),
            term: term.into(),
            ..Default::default()
        };
        let metadata = message.mut_snapshot().mut_metadata();
        metadata.index = position.index.into();
        metadata.term = position.term.into();
        metadata.set_conf_state(storage::conf_state(&membership));
        self.step_raft(message)?;
        if self.raft.raw.snap().is_some() {
            self.set_membership(entry.index, membership);
            self.refill.mark_snapshot_accepted();
            self.persistence.accept_snapshot(snapshot);
        }
        Ok(())
    }
}

/// The leader's work, and committed entries.
impl Replica {
    fn append_proposals(&mut self) {
        if !self.proposals.is_empty() && !self.raft.is_transferring_leadership() {
            self.raft
                .append(EntryKind::Compressed, self.proposals.drain(..));
        }
    }

    /// Starts work on a request, which is answered later unless this fails.
    fn start_request(&mut self, number: u64, request: LeaderRequest) -> Result<()> {
        self.gate.require(&request)?;
        let membership = self.members.membership().filter(|_| self.raft.is_leader());
        let membership = membership.ok_or(Error::NotLeader)?;
        let successor = match request {
            LeaderRequest::Change(change) => {
                self.requested_changes.push(number, change);
                return Ok(());
            }
            LeaderRequest::HandOver(None) => None,
            LeaderRequest::HandOver(Some(name)) => Some(membership.named(&name)?),
            LeaderRequest::Appoint(node) => {
                let absent = || Error::Refused("that node has no replica of the shard".into());
                Some(membership.on_node(node).ok_or_else(absent)?)
            }
        };
        match successor {
            Some(to) if to.role != Role::Voter => {
                return refused("that node is not a voter, so it cannot lead");
            }
            Some(to) if to.id == self.id() => self.outputs.push(Output::Reply(number, Ok(()))),
            // The caller will ask the next leader.
            _ if self.handover.is_under_way() => return Err(Error::NotLeader),
            _ => {
                self.begin_handover(successor.map(|to| to.id))?;
                self.handover.answer_when_done(number);
            }
        }
        Ok(())
    }

    fn begin_handover(&mut self, to: Option<MemberId>) -> Result<()> {
        self.handover.begin(&self.raft, &self.members, to)
    }

    fn advance_handover(&mut self) {
        // The followers may have committed entries that this leader's stalled disk has not synced. The leader can
        // apply none of them, yet its heartbeats would keep it leader.
        let is_left_behind = self.raft.committed() > self.raft.persisted()
            && self.persistence.is_stalled(self.raft.now());
        let commits = if self.has_fault() || is_left_behind {
            Commits::Stuck
        } else if self.reads.has_writers() {
            Commits::AwaitReadIndex
        } else {
            Commits::CanFinish
        };
        if self.raft.is_leader() && !self.handover.is_under_way() {
            if commits == Commits::Stuck {
                if self.begin_handover(None).is_err() {
                    self.raft.step_down();
                }
            } else if self.has_ticked
                && let Some(to) = self.better_leader()
            {
                // A voter that has just fallen silent is considered again on the next tick.
                let _ = self.begin_handover(Some(to));
            }
        }
        let has_ended = self
            .handover
            .advance(&mut self.raft, commits, &mut self.outputs);
        if has_ended && self.has_fault() && self.raft.is_leader() {
            self.raft.step_down();
        }
    }

    fn better_leader(&self) -> Option<MemberId> {
        let own = self.health();
        let sync_ticks = self.persistence.best_sync_ticks(self.raft.now());
        self.handover
            .better_leader(&self.raft, &self.members, &self.shard, own, sync_ticks)
    }

    fn advance_changes(&mut self) {
        let Self {
            raft,
            members,
            handover,
            outputs,
            requested_changes: requested,
            ..
        } = self;
        // A change is confirmed only once a restart would find it committed. A leader that forgot it in a crash
        // might need the vote of a node that the operator has meanwhile shut down.
        let durable = self
            .persistence
            .apply_through()
            .min(self.persistence.synced_commit());
        requested.answer(raft.leading_term(), durable, outputs);
        if !requested.may_propose(raft) || handover.is_under_way() {
            return;
        }
        let next = requested.next(raft, members, handover, outputs);
        let next = next.or_else(|| {
            self.automatic_changes
                .next(raft, members, &self.shard, &self.gate)
        });
        if let Some((present, next)) = members.membership().zip(next) {
            changes::propose(raft, present, next);
        }
    }

    /// Adopts the memberships among newly committed `entries`, and lets the apply worker have all of them.
    fn handle_committed(&mut self, entries: &[eraftpb::Entry]) -> Result<()> {
        let Some(last) = entries.last().filter(|_| !self.refill.is_log_unreadable()) else {
            return Ok(());
        };
        let memberships = entries
            .iter()
            .filter(|entry| entry.entry_type != EntryType::EntryNormal);
        for index in memberships.map(|entry| LogIndex::from(entry.index)) {
            match self.raft.raw.store().membership_at(index) {
                Ok(membership) => self.adopt_membership(index, membership)?,
                Err(_) if self.shard.log().unreadable() >= Some(index) => {
                    self.refill.abandon_log(&mut self.raft);
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }
        self.persistence
            .allow_apply(&mut self.raft, last.index.into());
        Ok(())
    }

    fn adopt_membership(&mut self, index: LogIndex, next: Membership) -> Result<()> {
        // A Raft snapshot may already have brought this membership, or a later one.
        if let Some(last) = self.members.membership()
            && index > self.members.index()
        {
            self.check_version(&next)?;
            changes::reconfigure(&mut self.raft, last, &next);
            self.persistence.save_commit_soon();
            self.set_membership(index, next);
        }
        Ok(())
    }

    /// Adopts the cluster version in a committed membership, or fails if this node does not support it.
    fn check_version(&self, membership: &Membership) -> Result<()> {
        match self.shard.number() {
            0 => self.gate.activate(membership.version),
            _ => Ok(()),
        }
    }

    fn set_membership(&mut self, index: LogIndex, membership: Membership) {
        let membership = Arc::new(membership);
        self.members.set(index, membership.clone());
        self.automatic_changes.forget_promoted(&membership);
        self.seen_of_peers.track_voters(&self.members);
        self.outputs.push(Output::Membership(membership));
    }
}

/// What others can ask about a replica.
impl Replica {
    pub fn id(&self) -> MemberId {
        self.raft.id()
    }

    pub fn membership(&self) -> Option<&Arc<Membership>> {
        self.members.membership()
    }

    pub(crate) fn shard(&self) -> &Shard {
        &self.shard
    }

    pub(crate) fn gate(&self) -> &Arc<VersionGate> {
        &self.gate
    }

    pub(crate) fn has_fault(&self) -> bool {
        self.faults.any().is_some()
    }

    fn health(&self) -> Health {
        let lacks_entries = self.refill.is_under_way() || self.refill.is_log_unreadable();
        Health {
            is_failing: self.has_fault() || lacks_entries,
            has_damage: self.shard.repairs().has_damage(),
            sync_ticks: self.persistence.worst_sync_ticks(self.raft.now()),
        }
    }

    pub(crate) fn leadership(&self) -> Leadership {
        let accepts_writes =
            self.raft.is_leader() && self.shard.writable_term() == Some(self.raft.term());
        Leadership {
            term: self.raft.term(),
            leader: self.raft.leader().map(node_of),
            accepts_writes,
            has_copy: self
                .members
                .own()
                .is_some_and(|own| own.role != Role::Joining),
        }
    }

    pub(crate) fn status(&self) -> ReplicaStatus {
        let sender = self.sender();
        let synced_commit = self.persistence.synced_commit();
        let shows_membership = self.shard.number() != 0
            && self.raft.is_leader()
            && self
                .quiescence
                .is_membership_durable(&self.members, synced_commit);
        ReplicaStatus {
            member: self.id(),
            sender,
            term: self.raft.term(),
            leader: self.raft.leader(),
            committed: self.raft.committed(),
            synced: match self.refill.is_under_way() {
                true => LogIndex::MIN,
                false => self.raft.persisted(),
            },
            synced_commit,
            is_working: self.membership().is_some()
                && !self.persistence.is_installing_snapshot()
                && !sender.health.is_failing,
            seen: self.seen_of_peers.all(),
            free_space: FreeSpace {
                room: self.shard.space().room_as_follower(),
                is_full: self.shard.space().refuses_writes(),
            },
            is_backup_behind: self.backup_lag.is_behind(self.raft.now()),
            membership: self.membership().filter(|_| shows_membership).cloned(),
        }
    }

    pub fn report(&self) -> ReplicaReport {
        let peers = self.raft.all_progress().map(|(id, progress)| PeerReport {
            id,
            is_up: self
                .members
                .was_heard_within(TICKS_PER_ELECTION, id, self.raft.now()),
            is_being_filled: progress.state == ProgressState::Snapshot,
            synced: progress.matched.into(),
        });
        let halted = self.shard.check_running().err();
        let fault = halted
            .as_ref()
            .or(self.faults.any())
            .map(ToString::to_string);
        ReplicaReport {
            term: self.raft.term(),
            leader: self.raft.leader().map(node_of),
            committed: self.raft.committed(),
            applied: self.shard.applied_index(),
            fault: fault.or_else(|| self.refill.explanation()),
            membership: self.membership().map(|known| Membership::clone(known)),
            peers: peers.collect(),
        }
    }
}
