//! The machines, what passes between them, and what goes wrong.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use dolerite_cluster::{HostAction, Input, Membership, NodeId, Output, Role, found, node_of};
use dolerite_simdisk::{Image, SimDisk};
use dolerite_store::{Shard, Snapshot};
use fastrand::Rng;

use super::air::{Air, Shared};
use super::clients;
use super::moves::{PLACEMENTS, SLOTS, direct};
use super::operator::Project;
use super::server::Server;
use crate::damage::{Victim, harm, plan_lie};
use crate::ledger::Checked;
use crate::node::{carry_snapshot, open_shard};
use crate::operator::member;
use crate::pages::repair_from;
use crate::world::Flaw;

pub const NODES: usize = 6;
const FIRST_SHARDS: u32 = 6;

#[derive(Default)]
pub struct Machine {
    /// What the disk holds while there is no server.
    image: Image,
    pub server: Option<Server>,
    is_down_until: u64,
}

struct Transfer {
    at: u64,
    sender: Arc<Shard>,
    members: (NodeId, NodeId),
    term: u64,
    snapshot: Snapshot,
}

pub struct World {
    pub air: Air,
    pub random: Rng,
    transfers: Vec<Transfer>,
    pub machines: BTreeMap<NodeId, Machine>,
    pub machines_made: u64,
    pub project: Option<Project>,
    pub victim: Option<Victim>,
    /// The shard that is to be damaged before the victim's next start.
    harm_due: Option<u32>,
    /// By shard and term.
    leaders: BTreeMap<(u32, u64), NodeId>,
}

impl World {
    pub fn new(seed: u64, flaw: Flaw) -> Self {
        let mut random = Rng::with_seed(seed);
        let shared = Shared {
            now: 0,
            random: random.fork(),
            flaw,
            network: Default::default(),
            calls: Vec::new(),
            ledger: Default::default(),
            commits: BTreeMap::new(),
            living: Default::default(),
            counts: BTreeMap::new(),
            verdict: Ok(()),
        };
        let air = Air(Rc::new(RefCell::new(shared)));
        let (transfers, machines, leaders) = Default::default();
        let mut world = Self {
            air,
            random,
            transfers,
            machines,
            machines_made: 0,
            project: None,
            victim: None,
            harm_due: None,
            leaders,
        };
        let members = Vec::from_iter(
            (0..NODES)
                .map(|number| member(world.add_machine(), &format!("f{number}"), Role::Voter)),
        );
        let (disk, founder) = (
            SimDisk::new(&Image::default(), seed).unwrap(),
            members[0].id,
        );
        let first = open_shard(&disk, &mut world.random).unwrap();
        first.create_database(PLACEMENTS, None).unwrap();
        first.flush();
        first.replicate(Waker::noop().clone());
        found(
            &first,
            Membership::for_new_cluster(1, members, FIRST_SHARDS, None).unwrap(),
        )
        .unwrap();
        world.machines.get_mut(&founder).unwrap().image = disk.after_power_cut();
        world
    }

    pub fn add_machine(&mut self) -> NodeId {
        self.machines_made += 1;
        let id = self.machines_made << 32;
        self.machines.insert(id, Machine::default());
        id
    }

    pub fn servers(&self) -> impl Iterator<Item = &Server> {
        self.machines
            .values()
            .filter_map(|machine| machine.server.as_ref())
    }

    pub fn reach(&mut self, node: NodeId) -> Option<&mut Server> {
        self.machines.get_mut(&node)?.server.as_mut()
    }

    /// The one with the latest reign.
    pub fn leader(&self, shard: u32) -> Option<&Server> {
        let reign = |server: &Server| server.groups.get(&shard)?.shard.leader_term();
        self.servers()
            .filter(|server| reign(server).is_some())
            .max_by_key(|server| reign(server))
    }

    fn any_node(&mut self) -> Option<NodeId> {
        self.random.choice(Vec::from_iter(
            self.servers().map(|server| server.place.node),
        ))
    }

    pub fn run(&mut self, milliseconds: u64) -> Checked {
        for _ in 0..milliseconds {
            let (choice, slot) = (self.random.u32(..4000), self.random.u32(1..=SLOTS));
            match choice {
                ..5 => self.inject_fault(),
                5..8 => self.start_project(),
                700..708 if self.air.with(|all| all.flaw == Flaw::None) => self.inject_damage(),
                8..700 if let Some(server) = self.any_node().and_then(|node| self.reach(node)) => {
                    let place = server.place.clone();
                    match choice {
                        ..200 => server.spawn(direct(place, slot, choice < 120)),
                        200..400 => server.spawn(clients::read(place)),
                        _ => server.spawn(clients::write(place)),
                    }
                }
                _ => {}
            }
            self.pass_millisecond()?;
        }
        Ok(())
    }

    fn inject_fault(&mut self) {
        let shard = self
            .random
            .u32(..2 * FIRST_SHARDS)
            .saturating_sub(FIRST_SHARDS - 2);
        let Some(victim) = self
            .leader(shard)
            .map(|server| server.place.node)
            .or_else(|| self.any_node())
        else {
            return;
        };
        let (nodes, now, mut random) = (
            Vec::from_iter(self.machines.keys().copied()),
            self.air.now(),
            self.random.fork(),
        );
        let (air, server) = (self.air.clone(), self.reach(victim).unwrap());
        match random.u8(..20) {
            0..3 => air.with(|all| all.network.partition(victim, &nodes, &mut random)),
            3..8 => self.heal(),
            8 => air.with(|all| all.network.unreliability = [10, 50, 200][random.usize(..3)]),
            9 => server.is_stalled_until = now + random.u64(..3000),
            10 => server
                .groups
                .values_mut()
                .for_each(|group| group.next_write = now + random.u64(..4000)),
            11 if random.u8(..3) == 0 => nodes.into_iter().for_each(|node| self.cut_power(node)),
            11 | 12 => self.cut_power(victim),
            13..17 => server.trouble.lock().fuse = Some(random.u32(..100)),
            17 => server.disk.set_full(true),
            _ => server.trouble.lock().failure = Some(random.u32(..60)),
        }
    }

    fn inject_damage(&mut self) {
        let is_over = |victim: &Victim| match self.machines.get(&victim.node) {
            None => true,
            Some(Machine { server, .. }) => server.as_ref().is_some_and(|server| {
                let shards = || server.groups.values().map(|group| &group.shard);
                // Those that had to wait for shard 0 have been started too.
                let has_all = || {
                    let seats = server.groups[&0].shard.seats().unwrap_or_default();
                    (seats.iter())
                        .all(|(shard, seat)| seat.is_vacated || server.groups.contains_key(shard))
                };
                victim.is_whole(shards()) && has_all()
            }),
        };
        self.victim = self.victim.filter(|victim| !is_over(victim));
        let (earlier, mut random) = (self.victim, self.random.fork());
        let can_spare_one =
            self.project.is_none() && self.membership(0).is_some_and(|all| self.is_whole(&all));
        let node = match earlier {
            Some(victim) if victim.has_restarted => return,
            Some(victim) if random.bool() => return self.cut_power(victim.node),
            Some(victim) => Some(victim.node),
            None => self.any_node().filter(|_| can_spare_one),
        };
        let Some(server) = node.and_then(|node| self.reach(node)) else {
            return;
        };
        let any = *random.choice(Vec::from_iter(server.groups.keys())).unwrap();
        let (node, shard) = (server.place.node, if random.u8(..3) == 0 { 0 } else { any });
        if server.groups[&shard].shard.log().sync_watermark().is_err() || server.has_lost_power() {
            return;
        }
        let what = match random.u8(..4) {
            0 => Some(plan_lie(&server.trouble, &mut random)),
            1 => harm(&server.disk, shard, &mut random),
            _ => {
                self.cut_power(node);
                self.harm_due = Some(shard);
                None
            }
        };
        what.inspect(|what| self.air.count(what));
        self.victim = Some(Victim::new(node));
    }

    fn start(&mut self, node: NodeId) -> Checked {
        let disk = SimDisk::new(&self.machines[&node].image, self.random.u64(..)).unwrap();
        if let Some(victim) = self.victim.as_mut().filter(|victim| victim.node == node) {
            victim.has_restarted = true;
            let strike = |shard| harm(&disk, shard, &mut self.random);
            (self.harm_due.take().and_then(strike)).inspect(|what| self.air.count(what));
        }
        let server = Server::start(node, disk, &self.air)?;
        if (server.groups.values()).any(|group| group.shard.log().lost().is_some()) {
            self.air.count("starts with lost entries");
        }
        self.machines.get_mut(&node).unwrap().server = Some(server);
        Ok(())
    }

    pub fn heal(&mut self) {
        self.air
            .with(|all| (all.network.cuts, all.network.unreliability) = Default::default());
        self.servers()
            .for_each(|server| server.disk.set_full(false));
    }

    pub fn cut_power(&mut self, node: NodeId) {
        self.transfers
            .retain(|transfer| node_of(transfer.members.0) != node);
        let longest = [100, 1000, 6000][self.random.usize(..3)];
        let machine = self.machines.get_mut(&node).unwrap();
        if let Some(server) = machine.server.take() {
            self.air.count("power cuts");
            (machine.image, machine.is_down_until) = (
                server.cut_power(),
                self.air.now() + self.random.u64(..longest),
            );
        }
    }

    pub fn pass_millisecond(&mut self) -> Checked {
        let now = self.air.now() + 1;
        self.air.with(|all| all.now = now);
        self.pursue_project();
        while let Some((from, to, letter)) = self.air.with(|all| all.network.next_arrival(now)) {
            self.reach(to)
                .into_iter()
                .for_each(|server| server.host.receive(from, letter.clone()));
        }
        for call in self
            .air
            .with(|all| Vec::from_iter(all.calls.extract_if(.., |call| call.at <= now)))
        {
            let is_open = self
                .air
                .with(|all| all.network.is_open(call.path.0, call.path.1));
            if let Some(server) = self.reach(call.path.1).filter(|_| is_open) {
                server.spawn((call.start)(server.place.clone()));
            }
        }
        for transfer in Vec::from_iter(self.transfers.extract_if(.., |one| one.at <= now)) {
            self.finish_transfer(&transfer)?;
        }
        for node in Vec::from_iter(self.machines.keys().copied()) {
            let machine = &self.machines[&node];
            match &machine.server {
                None if machine.is_down_until <= now => self.start(node)?,
                Some(server) if server.has_lost_power() => self.cut_power(node),
                Some(server) if server.is_stalled_until <= now => self.run_server(node, now)?,
                _ => {}
            }
        }
        self.air.with(|all| all.verdict.clone())
    }

    fn run_server(&mut self, node: NodeId, now: u64) -> Checked {
        let random = &mut self.random.fork();
        if random.u32(..200) == 0 {
            self.repair_pages(node)?;
        }
        let server = self.reach(node).unwrap();
        server.run_threads(now, random);
        match server
            .groups
            .values()
            .try_for_each(|group| group.shard.check())
        {
            _ if server.has_lost_power() => {}
            Ok(()) => {
                return server
                    .host
                    .advance()
                    .into_iter()
                    .try_for_each(|action| self.carry_out(node, action));
            }
            Err(halted) if halted.to_string().contains("restart it") => self.cut_power(node),
            Err(halted) => return Err(halted.to_string()),
        }
        Ok(())
    }

    fn repair_pages(&self, node: NodeId) -> Checked {
        let groups = &self.machines[&node].server.as_ref().unwrap().groups;
        for (number, group) in groups.iter().filter(|(_, group)| group.shard.has_damage()) {
            let is_open =
                |peer| peer != node && self.air.with(|all| all.network.is_open(peer, node));
            let peers = self.servers().filter(|peer| is_open(peer.place.node));
            let peers = peers.filter_map(|peer| Some(peer.groups.get(number)?.shard.clone()));
            if repair_from(&group.shard, &Vec::from_iter(peers)) {
                self.air.count("repairs");
                if self.victim.is_none_or(|victim| victim.node != node) {
                    return Err(format!("damage has spread in shard {number}"));
                }
            }
        }
        Ok(())
    }

    fn carry_out(&mut self, node: NodeId, action: HostAction) -> Checked {
        let (air, later) = (self.air.clone(), self.air.now() + self.random.u64(..200));
        let is_reachable = matches!(&action, HostAction::Send(to, _) if self.reach(*to).is_some());
        let server = self.reach(node).unwrap();
        match action {
            HostAction::Send(to, _) if !is_reachable => server.host.report_unreachable(to),
            HostAction::Send(to, letter) => air.with(|all| {
                all.network
                    .send(all.now, (node, to), (node, to, letter), &mut all.random)
            }),
            HostAction::ChangeReplica(shard, duty) => {
                server.duties.push((later, shard, duty));
                self.transfers
                    .retain(|one| (node_of(one.members.0), one.sender.number()) != (node, shard));
            }
            HostAction::Leadership(shard, now) => {
                server
                    .place
                    .memory
                    .borrow_mut()
                    .leaderships
                    .insert(shard, now);
                if now.accepts_writes
                    && self
                        .leaders
                        .insert((shard, now.term), node)
                        .is_some_and(|earlier| earlier != node)
                {
                    return Err(format!(
                        "term {} of shard {shard} has two leaders",
                        now.term
                    ));
                }
            }
            HostAction::Shard(shard, output) => {
                let group = server.groups.get_mut(&shard).unwrap();
                match output {
                    Output::Write(job) => group.writer.add(job),
                    Output::SetTarget(orders) => group.orders = orders,
                    Output::SendSnapshot { to, term } => {
                        let (sender, members) = (group.shard.clone(), (group.member, to));
                        self.transfers.push(Transfer {
                            at: later,
                            snapshot: sender.snapshot(),
                            sender,
                            members,
                            term,
                        });
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn finish_transfer(&mut self, transfer: &Transfer) -> Checked {
        let &Transfer {
            ref sender,
            members: (from, to),
            term,
            ref snapshot,
            ..
        } = transfer;
        let (number, air, mut has_arrived) = (sender.number(), self.air.clone(), false);
        let is_open = air.with(|all| {
            all.network.is_open(node_of(from), node_of(to))
                && all.network.is_open(node_of(to), node_of(from))
        });
        if let Some(server) = self.reach(node_of(to)).filter(|_| is_open)
            && let Some(group) = server
                .groups
                .get(&number)
                .filter(|group| group.member == to)
            && let Some(snapshot) =
                carry_snapshot(snapshot, sender, &group.shard, &mut air.random())?
        {
            air.count("snapshots");
            server.host.handle(
                number,
                Input::SnapshotReceived {
                    from,
                    term,
                    snapshot,
                },
            );
            has_arrived = true;
        }
        self.reach(node_of(from))
            .unwrap()
            .host
            .handle(number, Input::SnapshotSent { to, has_arrived });
        Ok(())
    }
}
