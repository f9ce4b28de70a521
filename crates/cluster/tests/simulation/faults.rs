//! What goes wrong, and for how long.

use dolerite_cluster::NodeId;

use crate::world::World;

impl World {
    pub fn inject_fault(&mut self) {
        let Some(any) = self.random.choice(self.running()) else {
            return;
        };
        // Most of what can break does so when leadership changes.
        let victim = self.leader().filter(|_| self.random.bool()).unwrap_or(any);
        match self.random.u8(..20) {
            0..3 => self.partition(victim),
            3..8 => self.heal(),
            8 => self.network.unreliability = [10, 50, 200][self.random.usize(..3)],
            9 => self.server_mut(victim).is_stalled_until = self.now + self.random.u64(..3000),
            10 => self.server_mut(victim).next_write = self.now + self.random.u64(..6000),
            11 => self.server_mut(victim).next_work = self.now + self.random.u64(..2000),
            12 => self.cut_power(victim),
            13..16 => self.light_fuse(victim, 60),
            16 if self.random.u8(..3) == 0 => self
                .running()
                .into_iter()
                .for_each(|node| self.cut_power(node)),
            16 => self.stop_cleanly(victim),
            17 => {
                self.count("full disks");
                self.server(victim).disk.set_full(true);
            }
            _ => {
                let steps = self.random.u32(..40);
                self.server(victim).trouble.lock().failure = Some(steps);
            }
        }
    }

    /// The power fails within the next `steps` of the node's disk.
    pub fn light_fuse(&mut self, node: NodeId, steps: u32) {
        let fuse = self.random.u32(..steps);
        self.server(node).trouble.lock().fuse = Some(fuse);
    }

    fn partition(&mut self, victim: NodeId) {
        self.count("partitions");
        let nodes = Vec::from_iter(self.machines.keys().copied());
        self.network.partition(victim, &nodes, &mut self.random);
    }

    pub fn heal(&mut self) {
        self.network.cuts.clear();
        self.network.unreliability = 0;
        (self.running().into_iter()).for_each(|node| self.server(node).disk.set_full(false));
    }

    fn stop_cleanly(&mut self, node: NodeId) {
        self.server_mut(node).clients.clear();
        // It may fail, as on a full disk. The log still has everything.
        let _ = self.server(node).shard.close();
        self.cut_power(node);
    }

    pub fn cut_power(&mut self, node: NodeId) {
        self.count("power cuts");
        self.transfers.retain(|transfer| transfer.from != node);
        let longest = [100, 1000, 5000][self.random.usize(..3)];
        let machine = self.machines.get_mut(&node).unwrap();
        machine.image = machine.server.take().unwrap().cut_power();
        machine.is_down_until = self.now + self.random.u64(..longest);
    }
}
