//! A network that loses, delays, repeats and reorders messages, and can be partitioned in either direction.

use std::collections::{BTreeMap, BTreeSet};

use dolerite_cluster::{MemberId, RaftMessage};
use fastrand::Rng;

#[derive(Default)]
pub struct Network {
    /// The messages on their way, by time of arrival and then by order of sending.
    in_flight: BTreeMap<(u64, u64), RaftMessage>,
    sent: u64,
    /// The sender and the receiver of each path that is cut.
    pub cuts: BTreeSet<(MemberId, MemberId)>,
    /// How many of a thousand messages are lost. As many are late, and as many are repeated.
    pub unreliability: u32,
    /// While this is set, it gets a copy of every message that is sent.
    pub recording: Option<Vec<RaftMessage>>,
}

impl Network {
    /// Cuts `victim`, and perhaps another, off from the other `nodes`.
    pub fn partition(&mut self, victim: MemberId, nodes: &[MemberId], random: &mut Rng) {
        let companion = nodes[random.usize(..nodes.len())];
        let (cuts_out, cuts_in, spares_one) = match random.u8(..5) {
            0 => (true, false, false),
            1 => (false, true, false),
            2 => (true, true, true),
            _ => (true, true, false),
        };
        let mut side = vec![victim];
        side.extend((!spares_one && random.bool()).then_some(companion));
        for &inside in &side {
            let others = nodes.iter().filter(|other| !side.contains(other));
            for &outside in others.filter(|&&other| !spares_one || other != companion) {
                self.cuts.extend(cuts_out.then_some((inside, outside)));
                self.cuts.extend(cuts_in.then_some((outside, inside)));
            }
        }
    }

    pub fn is_open(&self, from: MemberId, to: MemberId) -> bool {
        !self.cuts.contains(&(from, to))
    }

    pub fn send(
        &mut self,
        now: u64,
        (from, to): (MemberId, MemberId),
        message: RaftMessage,
        random: &mut Rng,
    ) {
        self.recording
            .iter_mut()
            .for_each(|all| all.push(message.clone()));
        let mut is_unlucky = || random.u32(..1000) < self.unreliability;
        let (is_lost, is_late, is_repeated) = (is_unlucky(), is_unlucky(), is_unlucky());
        if is_lost || !self.is_open(from, to) {
            return;
        }
        if is_repeated {
            self.deliver_at(now + random.u64(1..2000), message.clone());
        }
        self.deliver_at(now + random.u64(1..if is_late { 1500 } else { 4 }), message);
    }

    fn deliver_at(&mut self, time: u64, message: RaftMessage) {
        self.sent += 1;
        self.in_flight.insert((time, self.sent), message);
    }

    pub fn next_arrival(&mut self, now: u64) -> Option<RaftMessage> {
        let first = self.in_flight.first_entry()?;
        (first.key().0 <= now).then(|| first.remove())
    }
}
