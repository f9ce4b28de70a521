//! One node's part in one Raft group: inputs in, outputs out. The `raft` crate's types stay in this module.

mod condition;
mod handover;
mod members;
mod message;
mod old_copies;
mod persisting;
mod reads;
mod refill;
mod report;
mod resting;
mod room;
mod storage;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use dolerite_store::log::{Entry, EntryId, EntryKind, Peers};
use dolerite_store::{ReceivedSnapshot, Shard};
use raft::eraftpb::{self, MessageType};
use raft::{INVALID_ID, RawNode, SnapshotStatus, StateRole};

use crate::{Error, LogWrite, Membership, MembershipChange, NodeId, Result, WorkerTarget};
pub(crate) use condition::Condition;
use handover::Handover;
use members::Changes;
pub use message::RaftMessage;
pub(crate) use old_copies::Position;
use persisting::Persisting;
use reads::Reads;
use refill::Refill;
pub use report::{Leadership, PeerReport, ReplicaReport};
use resting::Resting;
use storage::Storage;

/// A follower that has heard from no leader for this long, or up to two thirds longer, stands for election.
pub const TICKS_PER_ELECTION: u64 = 12;
const MOST_TICKS_PER_ELECTION: usize = 20;
const TICKS_PER_HEARTBEAT: usize = 2;
/// How long a deposed leader waits to learn what became of its last commits.
const DOUBT_TICKS: u64 = 16 * TICKS_PER_ELECTION;
const MESSAGE_SIZE: u64 = 1 << 20;
const MESSAGES_IN_FLIGHT: usize = 16;
/// A follower whose disk is this far behind drops entries, and is sent them again later.
const MAX_UNWRITTEN: usize = 32 << 20;

#[derive(Clone, Copy)]
pub struct ReplicaSettings {
    pub id: NodeId,
    /// Must differ from one start to the next.
    pub seed: u64,
    /// Bytes of applied entries to keep for followers that fall behind.
    pub retained_log: u64,
}

/// What an operator or a new node asks of the leader.
#[derive(Clone, Debug)]
pub enum LeaderRequest {
    Change(MembershipChange),
    /// To the named voter, or else to the most suitable.
    HandOver(Option<String>),
    /// To the voter on this node.
    Appoint(NodeId),
}

crate::tagged_enum! { LeaderRequest {
    0 => Change(change), since change.since();
    1 => HandOver(name), since crate::ClusterVersion::V2;
    2 => Appoint(node), since crate::ClusterVersion::V2;
}}

pub enum Input {
    Tick,
    Message(RaftMessage),
    /// Messages to this node have been dropped.
    Unreachable(NodeId),
    /// Where a node has said that it is.
    Address(NodeId, String),
    /// All jobs up to this one are done.
    Written(u64),
    WriteFailed(dolerite_store::Error),
    /// Why entries cannot be applied for now, or that they can again.
    ApplyFault(Option<dolerite_store::Error>),
    Proposals {
        term: u64,
        payloads: Vec<Bytes>,
    },
    /// The shard has begun or ceased to take writes.
    Reigning,
    /// The paused shard has no commit under way.
    AtRest,
    SnapshotReceived {
        from: NodeId,
        term: u64,
        snapshot: ReceivedSnapshot,
    },
    SnapshotSent {
        to: NodeId,
        has_arrived: bool,
    },
    /// The number comes back in an [`Output::Reply`].
    Request(u64, LeaderRequest),
    /// The node is about to stop. The reply comes once it does not lead.
    Leave(u64),
}

pub enum Output {
    Send(RaftMessage),
    SendSnapshot { to: NodeId, term: u64 },
    Write(LogWrite),
    SetTarget(WorkerTarget),
    Reply(u64, Result<()>),
    Membership(Arc<Membership>),
    Leadership(Leadership),
}

pub struct Replica {
    settings: ReplicaSettings,
    raw: RawNode<Storage>,
    shard: Arc<Shard>,
    random: fastrand::Rng,
    now: u64,
    election_ticks: usize,
    /// `None` until a new node has had its first snapshot.
    membership: Option<Arc<Membership>>,
    /// The entry that it came in, which may be after a snapshot's position.
    membership_index: u64,
    /// When each node was last heard from.
    heard: BTreeMap<NodeId, u64>,
    /// What each has last said of its own.
    conditions: BTreeMap<NodeId, Condition>,
    /// The log is given a copy on each tick.
    peers: Peers,
    resting: Resting,
    rooms: room::Rooms,
    /// The term in which this node leads, and since when.
    leading: Option<(u64, u64)>,
    deposed_at: Option<u64>,
    /// They wait while leadership is being transferred, which may fail.
    proposals: VecDeque<Bytes>,
    /// The commit index that followers have been sent for its own sake.
    announced_commit: u64,
    write_fault: Option<dolerite_store::Error>,
    apply_fault: Option<dolerite_store::Error>,
    is_leaving: bool,
    persisting: Persisting,
    refill: Refill,
    reads: Reads,
    changes: Changes,
    handover: Handover,
    orders: WorkerTarget,
    leadership: Option<Leadership>,
    outputs: Vec<Output>,
}

fn new_raft(id: NodeId, storage: Storage, applied: u64) -> Result<RawNode<Storage>> {
    let config = raft::Config {
        id,
        applied,
        heartbeat_tick: TICKS_PER_HEARTBEAT,
        election_tick: TICKS_PER_ELECTION as usize,
        max_election_tick: MOST_TICKS_PER_ELECTION + 1,
        max_size_per_msg: MESSAGE_SIZE,
        max_inflight_msgs: MESSAGES_IN_FLIGHT,
        check_quorum: true,
        pre_vote: true,
        // Under load the next entries carry it.
        skip_bcast_commit: true,
        ..raft::Config::default()
    };
    let logger = slog::Logger::root(slog::Discard, slog::o!());
    let raw = RawNode::new(&config, storage, &logger);
    raw.map_err(|error| Error::Refused(format!("cannot start Raft: {error}")))
}

impl Replica {
    pub fn open(
        shard: Arc<Shard>,
        settings: ReplicaSettings,
        _gate: Arc<crate::VersionGate>,
    ) -> Result<Self> {
        let membership = Membership::of(&shard)?.map(Arc::new);
        let storage = Storage::new(shard.clone(), membership.as_deref());
        let mut random = fastrand::Rng::with_seed(settings.seed);
        let mut replica = Self {
            settings,
            raw: new_raft(settings.id, storage, shard.commit_index())?,
            now: 0,
            election_ticks: MOST_TICKS_PER_ELECTION,
            outputs: Vec::from_iter(membership.clone().map(Output::Membership)),
            membership,
            membership_index: shard.membership().map_or(0, |known| known.index),
            heard: BTreeMap::new(),
            conditions: BTreeMap::new(),
            peers: shard.log().peers(),
            resting: Resting::default(),
            rooms: room::Rooms::default(),
            leading: None,
            deposed_at: None,
            proposals: VecDeque::new(),
            announced_commit: 0,
            write_fault: None,
            apply_fault: None,
            is_leaving: false,
            persisting: Persisting::new(&shard),
            reads: Reads::new(random.u64(..)),
            refill: Refill::new(shard.log(), random.u64(..)),
            changes: Changes::default(),
            handover: Handover::default(),
            orders: WorkerTarget::default(),
            leadership: None,
            random,
            shard,
        };
        replica.track_voters();
        replica.halt_if_known_as_old_copy();
        Ok(replica)
    }

    pub fn id(&self) -> NodeId {
        self.settings.id
    }

    pub fn membership(&self) -> Option<&Arc<Membership>> {
        self.membership.as_ref()
    }

    /// Why it has halted, if it has.
    pub(crate) fn halt(&self) -> Option<Arc<str>> {
        match self.shard.check() {
            Err(dolerite_store::Error::Halted(reason)) => Some(reason),
            _ => None,
        }
    }

    pub(crate) fn halt_for(&self, reason: &str) {
        if self.shard.check().is_ok() {
            self.shard.halt(reason);
        }
    }

    /// Call [`Replica::advance`] after one or more of these.
    pub fn handle(&mut self, input: Input) {
        if let Err(halted) = self.shard.check() {
            if let Input::Request(number, _) | Input::Leave(number) = input {
                self.reply(number, Err(halted.into()));
            }
            return;
        }
        match input {
            Input::Tick => self.tick(),
            Input::Message(message) => self.admit(message),
            Input::Unreachable(node) => self.raw.report_unreachable(node),
            Input::Address(node, address) => self.changes.note_address(node, address),
            Input::Written(job) => self.note_written(job),
            Input::WriteFailed(error) => {
                self.persisting.sync_times.note_failure(self.now);
                self.set_faults(Some(error), self.apply_fault.clone());
            }
            Input::ApplyFault(fault) => self.set_faults(self.write_fault.clone(), fault),
            Input::Proposals { term, payloads } if self.leading_term() == Some(term) => {
                self.proposals.extend(payloads);
            }
            Input::Proposals { .. } => {}
            Input::Reigning => self.leadership = None,
            Input::AtRest => self.handover.note_rest(),
            Input::SnapshotReceived {
                from,
                term,
                snapshot,
            } => self.offer_snapshot(from, term, snapshot),
            Input::SnapshotSent {
                to,
                has_arrived: true,
            } => self.raw.report_snapshot(to, SnapshotStatus::Finish),
            Input::SnapshotSent { to, .. } => self.raw.report_snapshot(to, SnapshotStatus::Failure),
            Input::Request(number, LeaderRequest::Change(change)) => {
                self.changes.add(number, change)
            }
            Input::Request(number, LeaderRequest::HandOver(to)) => {
                self.ask_handover(number, |membership| {
                    to.map(|name| membership.named(&name)).transpose()
                });
            }
            Input::Request(number, LeaderRequest::Appoint(node)) => {
                let lacks_it = || Error::Refused("that node has no replica of the shard".into());
                self.ask_handover(number, |membership| {
                    membership.on_node(node).ok_or_else(lacks_it).map(Some)
                });
            }
            Input::Leave(number) => self.leave(number),
        }
        self.follow_role();
    }

    /// Does all that can be done now, and says what others must do.
    pub fn advance(&mut self) -> Vec<Output> {
        if self.shard.check().is_err() {
            self.step_down();
            self.abandon_reads();
        }
        loop {
            self.follow_role();
            if self.shard.check().is_ok() {
                self.propose();
                self.advance_handover();
                self.advance_changes();
                self.advance_reads(false);
                self.announce_commit();
            }
            if !self.raw.has_ready() && !self.is_mark_wanted() {
                break;
            }
            self.take_ready();
        }
        self.advance_refill();
        self.give_orders();
        self.tell_leadership();
        std::mem::take(&mut self.outputs)
    }

    fn tick(&mut self) {
        self.now += 1;
        self.shard.log().set_peers(self.peers);
        self.look_for_unreadable_entry();
        let raft = &mut self.raw.raft;
        // The library's own choice would not follow the seed.
        if raft.election_elapsed == 0 {
            let choices = TICKS_PER_ELECTION as usize..=MOST_TICKS_PER_ELECTION;
            self.election_ticks = self.random.usize(choices);
        }
        raft.set_randomized_election_timeout(self.election_ticks);
        if self.leading.is_none() && !self.may_campaign() {
            // Its loyalty to a silent leader must still run out.
            self.raw.raft.election_elapsed += 1;
        } else if self.is_resting() {
            // The members have a whole timeout to answer, once there are heartbeats again.
            self.raw.raft.election_elapsed = 0;
        } else if self.is_sure_to_win() {
            let _ = self.raw.campaign();
        } else {
            self.raw.tick();
        }
        let raft = &self.raw.raft;
        if raft.state == StateRole::Follower && raft.election_elapsed > MOST_TICKS_PER_ELECTION {
            // One that cannot stand would otherwise name a dead leader for ever.
            self.step_down();
        }
        self.follow_role();
        self.advance_reads(true);
        self.watch_backup();
        self.limit_growth();
        if self.now.is_multiple_of(TICKS_PER_ELECTION) {
            if self.persisting.is_idle() {
                self.persisting.mark_soon();
                self.persisting.probe_if_due(self.now);
            }
            if !self.refill.awaits_snapshot() {
                self.release_log();
            }
        }
    }

    fn may_campaign(&self) -> bool {
        let log = &self.raw.raft.raft_log;
        let is_written = self.raw.store().last_written() == log.last_index();
        let is_synced =
            is_written && log.persisted == log.last_index() && !self.persisting.has_snapshot();
        is_synced && !self.condition().is_failing && !self.is_leaving
    }

    /// The only voter, and the only founder with a log, need not wait for a leader to speak up.
    fn is_sure_to_win(&self) -> bool {
        let raft = &self.raw.raft;
        let is_alone = |membership: &Arc<Membership>| {
            // All founders of a later shard have the same log, so the first goes first.
            let is_founder = membership.founded_at == raft.raft_log.last_index()
                && (membership.layout.is_some() || membership.members[0].id == raft.id);
            raft.promotable() && (membership.voters().count() == 1 || is_founder)
        };
        let is_idle = matches!(raft.state, StateRole::Follower | StateRole::PreCandidate);
        is_idle && raft.leader_id == INVALID_ID && self.membership.as_ref().is_some_and(is_alone)
    }

    fn founded_at(&self) -> u64 {
        self.membership
            .as_ref()
            .map_or(0, |membership| membership.founded_at)
    }

    /// Halts rather than lose what it has, if the group has been recovered on a member that had less.
    fn check_founding(&self, founded_at: u64) -> bool {
        let is_ahead = founded_at > self.founded_at()
            && self.membership.is_some()
            && self.raw.raft.raft_log.last_index() >= founded_at;
        if is_ahead {
            self.shard.halt(&format!(
"it has more of shard {} than the node on which that was recovered; recover it here, or empty \
                 this data folder",
self.shard.number()
));
        }
        !is_ahead
    }

    /// A member from before a recovery is only listened to as one that is to be filled.
    fn admit(&mut self, message: RaftMessage) {
        let (founded_at, condition) = (message.founded_at, message.condition);
        let (refilling, position, seen) = (message.refilling, message.position, message.seen);
        let Some(message) = message
            .into_raft()
            .filter(|_| self.check_founding(founded_at))
        else {
            return;
        };
        let is_answer = matches!(
            message.msg_type,
            MessageType::MsgAppendResponse | MessageType::MsgHeartbeatResponse
        );
        let is_current = founded_at == 0 || founded_at >= self.founded_at();
        if (is_answer || is_current)
            && message.to == self.settings.id
            && self.compare_positions((message.from, founded_at), position, seen)
            && self.check_leaders_log(&message)
        {
            self.conditions.insert(message.from, condition);
            self.hear_of_refill(&message, refilling);
            self.receive(message);
        }
    }

    fn receive(&mut self, mut message: eraftpb::Message) {
        self.heard.insert(message.from, self.now);
        let is_taken = match message.msg_type {
            MessageType::MsgAppend => {
                self.write_fault.is_none()
                    && !self.refill.must_start_over
                    && self.raw.store().unwritten_size() < MAX_UNWRITTEN
            }
            MessageType::MsgHeartbeat => self.admits_heartbeat(&mut message),
            MessageType::MsgRequestPreVote | MessageType::MsgRequestVote => {
                let (term, index) = (message.log_term, message.index);
                self.refill.may_vote_for(EntryId { term, index })
            }
            MessageType::MsgTimeoutNow => self.may_campaign(),
            MessageType::MsgReadIndex => self.admits_read(&message),
            _ => true,
        };
        if is_taken {
            // It fails only for a reply from a node that is no member.
            let _ = self.raw.step(message);
        }
    }

    /// A probe ends only with a new entry, and an idle group has none.
    fn is_following(&self, progress: &raft::Progress) -> bool {
        progress.state == raft::ProgressState::Replicate
            || progress.matched == self.raw.raft.raft_log.last_index()
    }

    fn leading_term(&self) -> Option<u64> {
        self.leading.map(|(term, _)| term)
    }

    /// Catches up with an election won or a leadership lost.
    fn follow_role(&mut self) {
        let raft = &self.raw.raft;
        let term = (raft.state == StateRole::Leader).then_some(raft.term);
        if term == self.leading_term() {
            return;
        }
        if self.leading.is_some() {
            self.deposed_at = Some(self.now);
        }
        self.leading = term.map(|term| (term, self.now));
        self.proposals.clear();
        self.resting = Resting::default();
        self.reads.note_role(term);
    }

    fn step_down(&mut self) {
        let term = self.raw.raft.term;
        self.raw.raft.become_follower(term, INVALID_ID);
        self.follow_role();
    }

    fn propose(&mut self) {
        if !self.proposals.is_empty() && self.raw.raft.lead_transferee.is_none() {
            let payloads = std::mem::take(&mut self.proposals);
            self.append(EntryKind::Packed, payloads);
        }
    }

    /// Invariant 2.
    fn append(&mut self, kind: EntryKind, payloads: impl IntoIterator<Item = Bytes>) {
        let (index, term) = (0, 0);
        let entry = |payload| {
            message::to_raft(Entry {
                index,
                term,
                kind,
                payload,
            })
        };
        let proposal = eraftpb::Message {
            msg_type: MessageType::MsgPropose,
            from: self.settings.id,
            entries: payloads.into_iter().map(entry).collect(),
            ..Default::default()
        };
        if self.raw.raft.step(proposal).is_err() {
            self.step_down();
        }
    }

    /// Tells followers of the last commit, when no further entry is on its way to do so.
    fn announce_commit(&mut self) {
        let log = &self.raw.raft.raft_log;
        let is_news = log.committed == log.last_index() && log.committed > self.announced_commit;
        if self.leading.is_some() && is_news {
            self.announced_commit = log.committed;
            self.raw.raft.bcast_append();
        }
    }

    fn fault(&self) -> Option<&dolerite_store::Error> {
        self.write_fault.as_ref().or(self.apply_fault.as_ref())
    }

    pub(crate) fn condition(&self) -> Condition {
        let lacks_entries = self.refill.is_under_way() || self.refill.must_start_over;
        Condition {
            is_failing: self.fault().is_some() || lacks_entries,
            has_damage: self.shard.has_damage(),
            sync_ticks: self.persisting.sync_ticks(self.now),
        }
    }

    fn set_faults(
        &mut self,
        write: Option<dolerite_store::Error>,
        apply: Option<dolerite_store::Error>,
    ) {
        let was_failing = self.fault().is_some();
        (self.write_fault, self.apply_fault) = (write, apply);
        match (was_failing, self.fault()) {
            (false, Some(error)) => tracing::error!("this node cannot keep up its copy: {error}"),
            (true, None) => tracing::info!("this node can write its disk again"),
            _ => return,
        }
        // No read has an outcome to be unsure of.
        let obstacle = self.fault().map(|fault| match fault {
            dolerite_store::Error::OutcomeUnknown(cause) => (**cause).clone(),
            fault => fault.clone(),
        });
        self.shard.set_obstacle(obstacle);
    }

    fn give_orders(&mut self) {
        let is_overdue = |at: &mut u64| self.now >= *at + DOUBT_TICKS;
        let orders = WorkerTarget {
            apply_through: (self.persisting.handed_through).min(self.raw.store().last_written()),
            reign: self.leading_term(),
            is_paused: self.handover.is_under_way(),
            gives_up_doubts: self.deposed_at.as_mut().is_some_and(is_overdue),
        };
        // Writers that roll back wake nobody, so a pause is looked at again on each tick.
        let is_due = orders.is_paused && self.handover.take_nudge(self.now);
        if std::mem::replace(&mut self.orders, orders) != orders || is_due {
            self.outputs.push(Output::SetTarget(orders));
        }
    }

    fn was_heard(&self, node: NodeId, ticks: u64) -> bool {
        let heard = self.heard.get(&node);
        node == self.settings.id || heard.is_some_and(|&at| self.now <= at + ticks)
    }

    fn reply(&mut self, number: u64, outcome: Result<()>) {
        self.outputs.push(Output::Reply(number, outcome));
    }

    /// Keeps the recent log, and what followers that are catching up will need.
    fn release_log(&mut self) {
        let (log, retained) = (self.shard.log(), self.settings.retained_log);
        // A volume that is filling up needs the space more.
        let mut keep = log.start_of_last(retained.min(self.shard.room() / 4));
        let followers = self
            .raw
            .raft
            .prs()
            .iter()
            .filter(|_| self.leading.is_some());
        let followers = followers.filter(|(id, _)| self.was_heard(**id, DOUBT_TICKS));
        let slowest = followers
            .map(|(_, one)| one.matched.max(one.pending_snapshot) + 1)
            .min();
        if let Some(slowest) = slowest.filter(|&slowest| slowest < keep) {
            // Past this much log, another snapshot is the cheaper way.
            let databases = self.shard.databases();
            let data: u64 = databases.iter().map(|one| one.state().file_size()).sum();
            keep = slowest.max(log.start_of_last(2 * (retained + data)));
        }
        let keep = keep
            .max(log.indexes().start)
            .min(self.shard.snapshot_index() + 1);
        self.raw.mut_store().release_before(keep);
    }
}
