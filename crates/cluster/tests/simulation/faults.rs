//! Chooses random faults: partitions, stalls, power cuts, and disks that are slow, full, failing or damaged.

use dolerite_cluster::MemberId;

use crate::damage::{Victim, damage_shard, damage_watermark, plan_silent_failure};
use crate::old_copies::FolderCopy;
use crate::world::World;

impl World {
    pub fn inject_fault(&mut self) {
        let Some(any) = self.random.choice(self.running()) else {
            return;
        };
        // Half of all faults hit the leader, since most bugs show when leadership changes.
        let victim = self.leader().filter(|_| self.random.bool()).unwrap_or(any);
        match self.random.u8(..21) {
            0..3 => self.partition(victim),
            3..8 => self.heal(),
            8 => self.network.unreliability = [10, 50, 200][self.random.usize(..3)],
            9 => self.server_mut(victim).is_stalled_until = self.now + self.random.u64(..3000),
            10 => self.server_mut(victim).next_write = self.now + self.random.u64(..6000),
            11 => self.server_mut(victim).next_work = self.now + self.random.u64(..2000),
            12 => self.cut_power(victim),
            13..16 => self.plan_power_cut(victim, 60),
            16 if self.random.u8(..3) == 0 => self
                .running()
                .into_iter()
                .for_each(|node| self.cut_power(node)),
            16 => self.stop_cleanly(victim),
            17 => {
                self.count("full disks");
                self.server(victim).disk.set_full(true);
            }
            18 => self.server_mut(victim).sync_time = self.random.u64(..1000),
            _ => {
                let steps = self.random.u32(..40);
                self.server(victim).disk_faults.lock().failure = Some(steps);
            }
        }
    }

    pub fn inject_damage(&mut self) {
        let Some(membership) = self.leaders_membership() else {
            return;
        };
        let server = |node| self.machines.get(&node)?.server.as_ref();
        let is_over = |victim: &Victim| {
            !self.machines.contains_key(&victim.node)
                || server(victim.node).is_some_and(|it| victim.has_recovered(&it.shard))
        };
        let earlier = self.victim.filter(|victim| !is_over(victim));
        let has_copy =
            |node| server(node).is_some_and(|it| it.shard.state_machine().membership().is_some());
        let can_spare_one = self.pending_change.is_none()
            && membership.voters().count() >= 3
            && membership.voters().all(|voter| has_copy(voter.id));
        let any = self.random.choice(&membership.members).unwrap().id;
        let chosen = self.leader().filter(|_| self.random.bool()).unwrap_or(any);
        self.victim = earlier;
        let mut victim = earlier.unwrap_or(Victim::new(chosen));
        let (node, mut random) = (victim.node, self.random.fork());
        if !self.running().contains(&node) || earlier.is_none() && !can_spare_one {
            return;
        } else if earlier.is_some() && (victim.lacks_watermark || random.bool()) {
            if !victim.has_restarted {
                self.cut_power(node);
            }
            return;
        }
        let server = self.server(node);
        if server.shard.log().sync_watermark().is_err() || server.has_lost_power() {
            return;
        }
        let what = match random.u8(..10) {
            0 if earlier.is_none() => {
                victim.lacks_watermark = true;
                damage_watermark(&server.disk, &mut random)
            }
            0..3 => Some(plan_silent_failure(&server.disk_faults, &mut random)),
            3..7 => damage_shard(&server.disk, &mut random),
            _ => {
                self.cut_power(node);
                self.is_damage_due = true;
                None
            }
        };
        what.inspect(|what| self.count(what));
        victim.has_restarted = false;
        self.victim = Some(victim);
    }

    /// Makes the power fail within the next `steps` operations of the node's disk.
    pub fn plan_power_cut(&mut self, node: MemberId, steps: u32) {
        let steps_to_power_cut = self.random.u32(..steps);
        self.server(node).disk_faults.lock().steps_to_power_cut = Some(steps_to_power_cut);
    }

    fn partition(&mut self, victim: MemberId) {
        self.count("partitions");
        let nodes = Vec::from_iter(self.machines.keys().copied());
        self.network.partition(victim, &nodes, &mut self.random);
    }

    pub fn heal(&mut self) {
        self.network.cuts.clear();
        self.network.unreliability = 0;
        for node in self.running() {
            self.server(node).disk.set_full(false);
            self.server_mut(node).sync_time = 0;
        }
    }

    pub fn stop_cleanly(&mut self, node: MemberId) {
        self.server_mut(node).clients.clear();
        // Closing may fail, as on a full disk. The log then still has everything.
        let server = self.server(node);
        if server.shard.close().is_ok() && !server.has_lost_power() && self.old_copy.is_none() {
            let copy = FolderCopy::new(&server.shard, server.disk.after_power_cut());
            self.copies.entry(node).or_insert(copy);
        }
        self.cut_power(node);
    }

    pub fn cut_power(&mut self, node: MemberId) {
        self.count("power cuts");
        self.transfers.retain(|transfer| transfer.from != node);
        let longest = [100, 1000, 5000][self.random.usize(..3)];
        let machine = self.machines.get_mut(&node).unwrap();
        machine.image = machine.server.take().unwrap().cut_power();
        machine.is_down_until = self.now + self.random.u64(..longest);
    }
}
