//! The machines, the network between them, and the passing of time.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;

use dolerite_cluster::{Input, Membership, NodeId, Output, Role, found};
use dolerite_simdisk::{Image, SimDisk};
use dolerite_store::Snapshot;
use fastrand::Rng;

use crate::clients::LASTING;
use crate::damage::{Victim, check_disk_is_whole, follow_lie, harm};
use crate::ledger::{Checked, Ledger};
use crate::lists;
use crate::network::Network;
use crate::node::{Machine, Server, carry_snapshot, open_shard};
use crate::old_copies::FolderCopy;
use crate::operator::{Project, member};
use crate::pages::{has_sound_pages, repair_from};

const TICK: u64 = 50;
/// How long a cluster may take to come to rest once nothing goes wrong.
const SETTLING_MILLISECONDS: u64 = 60_000;

/// A mistake made on purpose, to see that it is noticed.
#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    None,
    NoReadIndex,
    NoLogSync,
    /// A move is called off without asking whether the database has departed.
    HastyCallOff,
    /// A node whose log is damaged goes on as if it had never had the rest.
    ForgottenLoss,
    /// A node that starts does not know how far the others had come.
    ForgottenPeers,
}

pub struct Transfer {
    pub from: NodeId,
    to: NodeId,
    term: u64,
    snapshot: Snapshot,
    at: u64,
}

pub struct World {
    pub now: u64,
    pub random: Rng,
    pub flaw: Flaw,
    pub size: usize,
    pub transfers: Vec<Transfer>,
    pub machines: BTreeMap<NodeId, Machine>,
    pub network: Network,
    pub project: Option<Project>,
    pub ledger: Ledger,
    pub lasting_ids: BTreeMap<&'static str, u64>,
    pub may_be_dropped: BTreeSet<String>,
    pub next_item: u64,
    pub counts: BTreeMap<&'static str, u64>,
    pub victim: Option<Victim>,
    /// Whether the victim's disk is to be damaged before its next start.
    pub is_harm_due: bool,
    /// Keeps the other nodes from repairing their pages.
    pub repairs_only: Option<NodeId>,
    /// They take the place of damage and of changes of membership.
    pub has_old_copies: bool,
    pub copies: BTreeMap<NodeId, FolderCopy>,
    /// The node that has been put back to its copy, until it is refused.
    pub old_copy: Option<NodeId>,
    leaders: BTreeMap<u64, NodeId>,
    has_faults: bool,
}

impl World {
    /// A single node with some data founds the cluster.
    pub fn new(seed: u64, size: usize, flaw: Flaw) -> Self {
        let mut world = Self {
            now: 0,
            random: Rng::with_seed(seed),
            flaw,
            size,
            transfers: Vec::new(),
            machines: BTreeMap::new(),
            network: Network::default(),
            project: None,
            ledger: Ledger::default(),
            lasting_ids: BTreeMap::new(),
            may_be_dropped: BTreeSet::new(),
            next_item: 0,
            counts: BTreeMap::new(),
            victim: None,
            is_harm_due: false,
            repairs_only: None,
            has_old_copies: false,
            copies: BTreeMap::new(),
            old_copy: None,
            leaders: BTreeMap::new(),
            has_faults: true,
        };
        let names = (0..size).map(|number| format!("f{number}"));
        let members =
            Vec::from_iter(names.map(|name| member(world.add_machine(&name), &name, Role::Voter)));
        let disk = SimDisk::new(&Image::default(), seed).unwrap();
        let shard = open_shard(&disk, &mut world.random).unwrap();
        for name in LASTING {
            shard.create_database(name, None).unwrap();
            shard.flush();
            let (database, item) = (shard.database(name).unwrap(), world.new_item());
            let mut writer = database.reader().unwrap();
            writer.pin_tip().unwrap();
            lists::append_by_install(&mut writer, item, &mut world.random).unwrap();
            shard.flush();
            world.ledger.acknowledge(database.id(), 0, item).unwrap();
            world.lasting_ids.insert(name, database.id());
        }
        shard.replicate(Waker::noop().clone());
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

    pub fn add_machine(&mut self, name: &str) -> NodeId {
        let machine = Machine {
            name: name.to_owned(),
            image: Image::default(),
            server: None,
            is_down_until: 0,
        };
        let id = self.new_item();
        self.machines.insert(id, machine);
        id
    }

    pub fn running(&self) -> Vec<NodeId> {
        let running = self
            .machines
            .iter()
            .filter(|(_, machine)| machine.server.is_some());
        running.map(|(&id, _)| id).collect()
    }

    pub fn server(&self, node: NodeId) -> &Server {
        self.machines[&node].server.as_ref().unwrap()
    }

    pub fn server_mut(&mut self, node: NodeId) -> &mut Server {
        self.reach(node).unwrap()
    }

    fn reach(&mut self, node: NodeId) -> Option<&mut Server> {
        self.machines.get_mut(&node)?.server.as_mut()
    }

    /// The one with the latest reign.
    pub fn leader(&self) -> Option<NodeId> {
        let reign = |node| Some((self.server(node).shard.leader_term()?, node));
        self.running()
            .into_iter()
            .filter_map(reign)
            .max()
            .map(|(_, node)| node)
    }

    pub fn run(&mut self, milliseconds: u64) -> Checked {
        for _ in 0..milliseconds {
            match self.random.u32(..4000) {
                ..6 => self.inject_fault(),
                6..8 | 500..506 if self.has_old_copies => self.copy_or_put_back(),
                6..8 => self.start_project(),
                500..506 if self.flaw == Flaw::None => self.inject_damage(),
                8..500 => {
                    let any = self.random.choice(self.running());
                    let node = self.leader().filter(|_| self.random.bool()).or(any);
                    let is_awake = |&node: &NodeId| self.server(node).is_stalled_until <= self.now;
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
        self.pursue_project();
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

    fn start(&mut self, node: NodeId) -> Checked {
        let disk = SimDisk::new(&self.machines[&node].image, self.random.u64(..)).unwrap();
        if let Some(victim) = self.victim.as_mut().filter(|victim| victim.node == node) {
            victim.has_restarted = true;
            if std::mem::take(&mut self.is_harm_due) {
                harm(&disk, 0, &mut self.random).inspect(|what| self.count(what));
            }
        }
        let server = Server::start(node, disk, self.flaw, &mut self.random)?;
        if server.shard.log().lost().is_some() {
            self.count("starts with lost entries");
        }
        self.machines.get_mut(&node).unwrap().server = Some(server);
        Ok(())
    }

    fn run_threads(&mut self, node: NodeId) -> Checked {
        let (now, mut random) = (self.now, self.random.fork());
        let server = self.server_mut(node);
        let inputs = &mut server.inputs;
        if server.next_tick <= now {
            server.next_tick = now + TICK + random.u64(..5);
            inputs.push(Input::Tick);
        }
        if server.next_write <= now {
            let pause = server.writer.step(&mut |input| inputs.push(input)).delay();
            follow_lie(&server.disk, &server.trouble, &server.shard, &mut random);
            server.is_writing = !server.writer.is_idle();
            server.next_write = now
                + random.u64(..8)
                + server.sync_time * u64::from(server.is_writing)
                + pause.map_or(0, |pause| pause.as_millis() as u64);
        }
        if server.next_work <= now {
            let pause = server
                .worker
                .step(&server.shard, server.orders, &mut |input| {
                    inputs.push(input)
                })
                .delay();
            server.next_work =
                now + random.u64(..6) + pause.map_or(0, |pause| pause.as_millis() as u64);
        }
        if random.u32(..700) == 0 {
            // One that fails is made again later.
            let _ = server.shard.checkpoint();
        }
        if random.u32(..1000) == 0 {
            server.shard.scrub_log();
        }
        self.look_after_pages(node, &mut random)?;
        self.serve_clients(node)?;

        let is_old_copy = self.old_copy == Some(node);
        let server = self.server_mut(node);
        match server.shard.check() {
            _ if server.has_lost_power() => return Ok(()),
            Ok(()) => {}
            Err(halted) if halted.to_string().contains("restart it") => {
                self.cut_power(node);
                return Ok(());
            }
            Err(halted) if is_old_copy && halted.to_string().contains("once acknowledged") => {
                self.old_copy = None;
                self.replace_disk(node);
                return Ok(());
            }
            Err(halted) => return Err(format!("{}: {halted}", self.machines[&node].name)),
        }
        for input in std::mem::take(&mut server.inputs) {
            server.replica.handle(input);
        }
        let outputs = server.replica.advance();
        outputs
            .into_iter()
            .try_for_each(|output| self.carry_out(node, output))
    }

    fn look_after_pages(&mut self, node: NodeId, random: &mut Rng) -> Checked {
        let shard = self.server(node).shard.clone();
        if !shard.has_damage()
            || self.repairs_only.is_some_and(|only| only != node)
            || random.u32(..200) > 0
        {
            return Ok(());
        }
        let is_open = |&peer: &NodeId| peer != node && self.network.is_open(peer, node);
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

    fn carry_out(&mut self, node: NodeId, output: Output) -> Checked {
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
                snapshot: self.server(node).shard.snapshot(),
                at: self.now + self.random.u64(..400),
            }),
            Output::Write(job) => {
                let (now, server) = (self.now, self.server_mut(node));
                if !std::mem::replace(&mut server.is_writing, true) {
                    server.next_write = server.next_write.max(now + server.sync_time);
                }
                server.writer.add(job);
            }
            Output::SetTarget(orders) => self.server_mut(node).orders = orders,
            Output::Reply(number, outcome) => self.note_reply(number, outcome),
            Output::Membership(_) => {}
            Output::Leadership(now) if now.accepts_writes => {
                let earlier = self.leaders.insert(now.term, node);
                if earlier.is_some_and(|earlier| earlier != node) {
                    return Err(format!("term {} has two leaders", now.term));
                }
                self.counts.insert("reigns", self.leaders.len() as u64);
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
            && let Some(snapshot) = carry_snapshot(snapshot, &sender, &server.shard, &mut random)?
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
                self.light_fuse(to, 16);
            }
        }
        self.server_mut(from)
            .inputs
            .push(Input::SnapshotSent { to, has_arrived });
        Ok(())
    }
}

/// The end.
impl World {
    pub fn settle(&mut self) -> Checked {
        self.has_faults = false;
        self.heal();
        for node in self.running() {
            let mut trouble = self.server(node).trouble.lock();
            (trouble.fuse, trouble.failure, trouble.lie) = (None, None, None);
            self.server(node).disk.drop_cache().unwrap();
        }
        for _ in 0..SETTLING_MILLISECONDS / 100 {
            (0..100).try_for_each(|_| self.pass_millisecond())?;
            if let Some(membership) = self
                .leaders_membership()
                .filter(|membership| self.is_at_rest(membership))
            {
                return self.compare(&membership);
            }
        }
        let reports = self
            .running()
            .into_iter()
            .map(|node| (node, self.server(node).replica.report()));
        Err(format!(
            "the cluster did not come to rest: {:#?}",
            Vec::from_iter(reports)
        ))
    }

    fn is_at_rest(&self, membership: &Membership) -> bool {
        let leader = &self.server(self.leader().unwrap()).shard;
        let has_all = |member: &dolerite_cluster::Member| {
            let server = self
                .machines
                .get(&member.id)
                .and_then(|machine| machine.server.as_ref());
            member.role != Role::Joining
                && server.is_some_and(|server| {
                    server.shard.commit_index() == leader.log().indexes().end - 1
                        && server.replica.report().fault.is_none()
                        && server
                            .clients
                            .iter()
                            .all(crate::clients::Client::may_wait_for_ever)
                        && has_sound_pages(&server.shard)
                })
        };
        self.project.is_none()
            && self.old_copy.is_none()
            && leader.is_at_rest()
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
                let (seen, floor) = (
                    lists::durable_items(&database).unwrap(),
                    self.ledger.floor(database.id()),
                );
                self.ledger
                    .observe_linearizably(database.id(), &seen, floor)?;
            }
            let Ledger {
                created,
                dropped,
                never_created,
                ..
            } = &self.ledger;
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
            check_disk_is_whole(&self.server(member.id).disk, &[shard])?;
        }
        match all_states.len() {
            1 => Ok(()),
            _ => Err(format!("the nodes differ: {all_states:?}")),
        }
    }
}
