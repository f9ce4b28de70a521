//! The simulated cluster: its machines, the network between them, and a clock that counts milliseconds.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;

use dolerite_cluster::{ClusterVersion, Input, MemberId, Membership, Output, Role, found};
use dolerite_simdisk::{Image, SimDisk};
use dolerite_store::RaftSnapshot;
use dolerite_store::{CopyId, Term};
use fastrand::Rng;

use crate::checker::{Checked, Checker};
use crate::clients::PERMANENT;
use crate::damage::{Victim, after_silent_failure, check_disk_is_whole, damage_shard};
use crate::lists;
use crate::network::Network;
use crate::node::{Machine, Server, open_shard, transfer_snapshot};
use crate::old_copies::FolderCopy;
use crate::operator::{PendingChange, member};
use crate::pages::{has_sound_pages, repair_from};
use crate::upgrades::{FIRST_RELEASE, versions_of};

const TICK: u64 = 50;
/// How long the nodes may take to converge once the faults have ended.
const CONVERGENCE_MILLISECONDS: u64 = 60_000;

/// A bug that a test introduces on purpose, to show that the simulation notices it.
#[derive(Clone, Copy, PartialEq)]
pub enum InjectedBug {
    None,
    NoReadIndex,
    NoLogSync,
    /// A node whose log is damaged goes on as if it had never had the rest.
    ForgottenLoss,
    /// A node that starts does not know how far the others had come.
    ForgottenPeers,
}

pub struct Transfer {
    pub from: MemberId,
    to: MemberId,
    term: Term,
    snapshot: RaftSnapshot,
    at: u64,
}

pub struct World {
    pub now: u64,
    pub random: Rng,
    pub bug: InjectedBug,
    pub size: usize,
    pub transfers: Vec<Transfer>,
    pub machines: BTreeMap<MemberId, Machine>,
    pub network: Network,
    pub pending_change: Option<PendingChange>,
    pub checker: Checker,
    pub permanent_ids: BTreeMap<&'static str, CopyId>,
    pub may_be_dropped: BTreeSet<String>,
    pub next_item: u64,
    pub counts: BTreeMap<&'static str, u64>,
    pub victim: Option<Victim>,
    /// Whether the victim's disk is to be damaged before its next start.
    pub is_damage_due: bool,
    /// If this is set, no other node repairs its pages.
    pub repairs_only: Option<MemberId>,
    /// Whether this run restores old copies of folders, instead of damaging disks and changing the membership.
    pub has_old_copies: bool,
    pub copies: BTreeMap<MemberId, FolderCopy>,
    /// The node that has been put back to its copy, until it is refused.
    pub old_copy: Option<MemberId>,
    /// The highest cluster version that any node has seen committed.
    pub cluster_version: ClusterVersion,
    leaders: BTreeMap<Term, MemberId>,
    pub has_faults: bool,
}

impl World {
    /// A cluster of `size` voters, founded by one node that already has data.
    pub fn new(seed: u64, size: usize, bug: InjectedBug) -> Self {
        let mut world = Self {
            now: 0,
            random: Rng::with_seed(seed),
            bug,
            size,
            transfers: Vec::new(),
            machines: BTreeMap::new(),
            network: Network::default(),
            pending_change: None,
            checker: Checker::default(),
            permanent_ids: BTreeMap::new(),
            may_be_dropped: BTreeSet::new(),
            next_item: 0,
            counts: BTreeMap::new(),
            victim: None,
            is_damage_due: false,
            repairs_only: None,
            has_old_copies: false,
            copies: BTreeMap::new(),
            old_copy: None,
            cluster_version: ClusterVersion::V2,
            leaders: BTreeMap::new(),
            has_faults: true,
        };
        let names = (0..size).map(|number| format!("f{number}"));
        let members = Vec::from_iter(
            names.map(|name| member(world.add_machine(&name, FIRST_RELEASE), &name, Role::Voter)),
        );
        let disk = SimDisk::new(&Image::default(), seed).unwrap();
        let shard = open_shard(&disk, &mut world.random).unwrap();
        for name in PERMANENT {
            shard.create_database(name, None).unwrap();
            shard.flush();
            let (database, item) = (shard.database(name).unwrap(), world.new_item());
            let mut writer = database.reader().unwrap();
            writer.pin_tip().unwrap();
            lists::append_by_install(&mut writer, item, &mut world.random).unwrap();
            shard.flush();
            world
                .checker
                .acknowledge(database.copy_id(), 0, item)
                .unwrap();
            world.permanent_ids.insert(name, database.copy_id());
        }
        shard.state_machine().enable(Waker::noop().clone());
        let founder = members[0].id;
        found(
            &shard,
            Membership::for_new_cluster(1, members, 1, None).unwrap(),
        )
        .unwrap();
        world.machines.get_mut(&founder).unwrap().image = disk.after_power_cut();
        world
    }

    pub fn new_item(&mut self) -> u64 {
        self.next_item += 1;
        self.next_item
    }

    pub fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    pub fn add_machine(&mut self, name: &str, release: u16) -> MemberId {
        let machine = Machine {
            name: name.to_owned(),
            release,
            image: Image::default(),
            server: None,
            is_down_until: 0,
        };
        // The low bits of a member's id are not part of its node's id.
        let id = MemberId::from(self.new_item() << 24);
        self.machines.insert(id, machine);
        id
    }

    pub fn running(&self) -> Vec<MemberId> {
        let running = self
            .machines
            .iter()
            .filter(|(_, machine)| machine.server.is_some());
        running.map(|(&id, _)| id).collect()
    }

    pub fn server(&self, node: MemberId) -> &Server {
        self.machines[&node].server.as_ref().unwrap()
    }

    pub fn server_mut(&mut self, node: MemberId) -> &mut Server {
        self.reach(node).unwrap()
    }

    fn reach(&mut self, node: MemberId) -> Option<&mut Server> {
        self.machines.get_mut(&node)?.server.as_mut()
    }

    /// The node that accepts writes in the highest term.
    pub fn leader(&self) -> Option<MemberId> {
        let with_term = |node| Some((self.server(node).shard.writable_term()?, node));
        self.running()
            .into_iter()
            .filter_map(with_term)
            .max()
            .map(|(_, node)| node)
    }

    pub fn run(&mut self, milliseconds: u64) -> Checked {
        for _ in 0..milliseconds {
            match self.random.u32(..4000) {
                ..6 => self.inject_fault(),
                6..8 | 500..506 if self.has_old_copies => self.copy_or_put_back(),
                6..8 => self.start_change(),
                500..506 if self.bug == InjectedBug::None => self.inject_damage(),
                8..500 => {
                    let any = self.random.choice(self.running());
                    let node = self.leader().filter(|_| self.random.bool()).or(any);
                    let is_awake =
                        |&node: &MemberId| self.server(node).is_stalled_until <= self.now;
                    node.filter(is_awake)
                        .map_or(Ok(()), |node| self.start_client(node))?;
                }
                _ => {}
            }
            self.pass_millisecond()?;
        }
        Ok(())
    }

    pub fn pass_millisecond(&mut self) -> Checked {
        self.now += 1;
        self.retry_change();
        while let Some(message) = self.network.next_arrival(self.now) {
            self.reach(message.to)
                .into_iter()
                .for_each(|to| to.inputs.push(Input::Message(message.clone())));
        }
        let now = self.now;
        for transfer in Vec::from_iter(self.transfers.extract_if(.., |one| one.at <= now)) {
            self.finish_transfer(&transfer)?;
        }
        for node in Vec::from_iter(self.machines.keys().copied()) {
            let machine = &self.machines[&node];
            match &machine.server {
                None if machine.is_down_until <= now => self.start(node)?,
                Some(server) if server.has_lost_power() => self.cut_power(node),
                Some(server) if server.is_stalled_until <= now => self.run_threads(node)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn start(&mut self, node: MemberId) -> Checked {
        let disk = SimDisk::new(&self.machines[&node].image, self.random.u64(..)).unwrap();
        if let Some(victim) = self.victim.as_mut().filter(|victim| victim.node == node) {
            victim.has_restarted = true;
            if std::mem::take(&mut self.is_damage_due) {
                damage_shard(&disk, &mut self.random).inspect(|what| self.count(what));
            }
        }
        let versions = versions_of(self.choose_release(node));
        let server = match Server::start(node, versions, disk, self.bug, &mut self.random) {
            Err(error) if self.is_refused_as_too_old(versions.newest, &error) => return Ok(()),
            started => started?,
        };
        if server.shard.log().lost().is_some() {
            self.count("starts with lost entries");
        }
        self.machines.get_mut(&node).unwrap().server = Some(server);
        Ok(())
    }

    fn run_threads(&mut self, node: MemberId) -> Checked {
        let (now, mut random) = (self.now, self.random.fork());
        let server = self.server_mut(node);
        let inputs = &mut server.inputs;
        if server.next_tick <= now {
            server.next_tick = now + TICK + random.u64(..5);
            inputs.push(Input::Tick);
        }
        if server.next_write <= now {
            let pause = server.writer.step(&mut |input| inputs.push(input)).delay();
            after_silent_failure(
                &server.disk,
                &server.disk_faults,
                &server.shard,
                &mut random,
            );
            server.is_writing = !server.writer.is_idle();
            server.next_write = now
                + random.u64(..8)
                + server.sync_time * u64::from(server.is_writing)
                + pause.map_or(0, |pause| pause.as_millis() as u64);
        }
        if server.next_work <= now {
            let pause = server
                .worker
                .step(&server.shard, server.target, &mut |input| {
                    inputs.push(input)
                })
                .delay();
            server.next_work =
                now + random.u64(..6) + pause.map_or(0, |pause| pause.as_millis() as u64);
        }
        if random.u32(..700) == 0 {
            // A checkpoint that fails is repeated later.
            let _ = server.shard.checkpoint();
        }
        if random.u32(..1000) == 0 {
            server.shard.scrub_log();
        }
        self.repair_pages(node, &mut random)?;
        self.serve_clients(node)?;

        if self.server(node).has_lost_power() {
            return Ok(());
        }
        if let Err(halted) = self.server(node).shard.check_running() {
            return self.handle_halt(node, &halted.to_string());
        }
        let server = self.server_mut(node);
        for input in std::mem::take(&mut server.inputs) {
            server.replica.handle(input);
        }
        let outputs = server.replica.advance();
        outputs
            .into_iter()
            .try_for_each(|output| self.carry_out(node, output))
    }

    /// Does what the `reason` for a halt tells an operator to do, or fails if the node had no cause to halt.
    fn handle_halt(&mut self, node: MemberId, reason: &str) -> Checked {
        let release = self.server(node).versions.newest;
        if reason.contains("restart it") || self.is_refused_as_too_old(release, reason) {
            self.cut_power(node);
        } else if self.old_copy == Some(node) && reason.contains("once acknowledged") {
            self.old_copy = None;
            self.replace_disk(node);
        } else {
            return Err(format!("{}: {reason}", self.machines[&node].name));
        }
        Ok(())
    }

    fn repair_pages(&mut self, node: MemberId, random: &mut Rng) -> Checked {
        let shard = self.server(node).shard.clone();
        if !shard.repairs().has_damage()
            || self.repairs_only.is_some_and(|only| only != node)
            || random.u32(..200) > 0
        {
            return Ok(());
        }
        let is_open = |&peer: &MemberId| peer != node && self.network.is_open(peer, node);
        let peers = self.running().into_iter().filter(is_open);
        let peers = Vec::from_iter(peers.map(|peer| self.server(peer).shard.clone()));
        if !repair_from(&shard, &peers) {
            return Ok(());
        }
        self.count("repairs");
        match self.victim.is_some_and(|victim| victim.node == node) {
            true => Ok(()),
            false => Err(format!(
                "damage has spread to {}",
                self.machines[&node].name
            )),
        }
    }

    fn carry_out(&mut self, node: MemberId, output: Output) -> Checked {
        match output {
            Output::Send(message) => {
                if self.reach(message.to).is_none() {
                    self.server_mut(node)
                        .inputs
                        .push(Input::Unreachable(message.to));
                }
                self.network
                    .send(self.now, (node, message.to), message, &mut self.random);
            }
            Output::SendSnapshot { to, term } => self.transfers.push(Transfer {
                from: node,
                to,
                term,
                snapshot: self.server(node).shard.state_machine().snapshot(),
                at: self.now + self.random.u64(..400),
            }),
            Output::Log(job) => {
                if matches!(job, dolerite_cluster::LogJob::Read(_)) {
                    *self.counts.entry("reads of old entries").or_default() += 1;
                }
                let (now, server) = (self.now, self.server_mut(node));
                if !std::mem::replace(&mut server.is_writing, true) {
                    server.next_write = server.next_write.max(now + server.sync_time);
                }
                server.writer.add(job);
            }
            Output::SetApplyTarget(target) => self.server_mut(node).target = target,
            Output::Reply(number, outcome) => self.record_reply(number, outcome),
            Output::Membership(membership) => self.check_version(&membership)?,
            Output::Leadership(now) if now.accepts_writes => {
                let earlier = self.leaders.insert(now.term, node);
                if earlier.is_some_and(|earlier| earlier != node) {
                    return Err(format!("term {} has two leaders", now.term));
                }
                self.counts.insert("leaders", self.leaders.len() as u64);
            }
            Output::Leadership(_) => {}
        }
        Ok(())
    }

    fn finish_transfer(
        &mut self,
        &Transfer {
            from,
            to,
            term,
            ref snapshot,
            ..
        }: &Transfer,
    ) -> Checked {
        let (sender, mut random) = (self.server(from).shard.clone(), self.random.fork());
        let is_open = self.network.is_open(from, to) && self.network.is_open(to, from);
        let mut has_arrived = false;
        if let Some(server) = self.reach(to).filter(|_| is_open)
            && let Some(snapshot) =
                transfer_snapshot(snapshot, &sender, &server.shard, &mut random)?
        {
            server.inputs.push(Input::SnapshotReceived {
                from,
                term,
                snapshot,
            });
            has_arrived = true;
        }
        if has_arrived {
            self.count("snapshots");
            if self.has_faults && random.u8(..4) == 0 {
                self.plan_power_cut(to, 16);
            }
        }
        self.server_mut(from)
            .inputs
            .push(Input::SnapshotSent { to, has_arrived });
        Ok(())
    }
}

/// The end of a run.
impl World {
    /// Ends all faults, waits until the nodes have converged, and checks that they hold what clients were told.
    pub fn converge(&mut self) -> Checked {
        self.has_faults = false;
        self.heal();
        for node in self.running() {
            let mut disk_faults = self.server(node).disk_faults.lock();
            (
                disk_faults.steps_to_power_cut,
                disk_faults.failure,
                disk_faults.silent_failure,
            ) = (None, None, None);
            self.server(node).disk.drop_cache().unwrap();
        }
        for _ in 0..CONVERGENCE_MILLISECONDS / 100 {
            (0..100).try_for_each(|_| self.pass_millisecond())?;
            if let Some(membership) = self
                .leaders_membership()
                .filter(|membership| self.has_converged(membership))
            {
                return self.compare(&membership);
            }
        }
        let reports = self
            .running()
            .into_iter()
            .map(|node| (node, self.server(node).replica.report()));
        Err(format!(
            "the cluster did not converge: {:#?}",
            Vec::from_iter(reports)
        ))
    }

    fn has_converged(&self, membership: &Membership) -> bool {
        let leader = &self.server(self.leader().unwrap()).shard;
        let has_all = |member: &dolerite_cluster::Member| {
            let server = self
                .machines
                .get(&member.id)
                .and_then(|machine| machine.server.as_ref());
            member.role != Role::Joining
                && server.is_some_and(|server| {
                    server.shard.applied_index() == leader.log().indexes().end - 1
                        && server.replica.report().fault.is_none()
                        && server
                            .clients
                            .iter()
                            .all(crate::clients::Client::may_wait_for_ever)
                        && has_sound_pages(&server.shard)
                })
        };
        self.pending_change.is_none()
            && self.old_copy.is_none()
            && membership.version == self.common_version(membership)
            && leader.state_machine().is_idle()
            && membership.members.iter().all(has_all)
    }

    fn compare(&mut self, membership: &Membership) -> Checked {
        let mut all_states = BTreeSet::new();
        for member in &membership.members {
            let mut states = Vec::new();
            let shard = self.server(member.id).shard.clone();
            for database in shard.databases() {
                let state = dolerite_store::verify(&database).map_err(|error| error.to_string())?;
                states.push((database.name().to_owned(), state.commit, state.checksum));
                let (seen, min_length) = (
                    lists::durable_items(&database).unwrap(),
                    self.checker.min_length(database.copy_id()),
                );
                self.checker
                    .observe_linearizably(database.copy_id(), &seen, min_length)?;
            }
            let Checker {
                created,
                dropped,
                never_created,
                ..
            } = &self.checker;
            let mut lost = created
                .difference(&self.may_be_dropped)
                .filter(|name| shard.database(name).is_none());
            let mut back = dropped
                .union(never_created)
                .filter(|name| shard.database(name).is_some());
            if let Some(name) = lost.next().or(back.next()) {
                return Err(format!(
                    "whether {name} exists is not what its client was told"
                ));
            }
            all_states.insert(states);
            check_disk_is_whole(&self.server(member.id).disk, &shard)?;
        }
        match all_states.len() {
            1 => Ok(()),
            _ => Err(format!("the nodes differ: {all_states:?}")),
        }
    }
}
