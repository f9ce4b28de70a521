//! What a host makes of the pulses: how the cluster stands, and on shard 0's leader, when to take the
//! balancer's next step.

use std::collections::{BTreeMap, BTreeSet};

use super::balancer::{Group, Outlook, Presence};
use super::{Host, HostAction, PeerMessage};
use crate::{
    Input, Member, Membership, NodeId, PeerReport, ReplicaReport, TICKS_PER_ELECTION, node_of,
};

const AWAY_TICKS: u64 = 16 * TICKS_PER_ELECTION;
/// The load is evened only after the same nodes have been up for this long.
const SETTLING_TICKS: u64 = 2 * TICKS_PER_ELECTION;
/// A step that has not shown after this long has failed, and its shard is left alone for a while.
const STEP_TICKS: u64 = 5 * TICKS_PER_ELECTION;

#[derive(Default)]
pub(super) struct Steering {
    /// The step under way: its shard, that shard's edition and leader before it, and when it was taken.
    step: Option<(u32, (u64, NodeId), u64)>,
    /// By shard, until when.
    shunned: BTreeMap<u32, u64>,
    /// The nodes that are up, and since when it has been those.
    up: (BTreeSet<NodeId>, u64),
}

/// How the whole cluster stands, as one node sees it.
#[derive(Clone, Debug, Default)]
pub struct Overview {
    /// By shard. For one that this node lacks, `applied` is 0.
    pub shards: Vec<ReplicaReport>,
    /// Every shard has a leader, and the balancer has nothing left to do.
    pub is_balanced: bool,
}

impl Host {
    fn outlook<'a>(&'a self, nodes: &'a Membership) -> Outlook<'a> {
        let (survey, now) = (&self.survey, self.now);
        let presence = |member: &Member| match survey.silence(now, member.id) {
            _ if survey.is_up(now, member.id) => Presence::Up,
            silence if silence >= self.settings.rebuild_ticks => Presence::Dead,
            silence if silence >= AWAY_TICKS => Presence::Away,
            _ => Presence::Silent,
        };
        let leaders = survey.leaders(now).into_iter();
        let groups = leaders
            .filter(|(shard, _)| *shard < nodes.shard_count())
            .filter_map(|(shard, claim)| {
                let membership = if shard == 0 {
                    nodes
                } else {
                    claim.membership.as_deref()?
                };
                let is_fit = |member: &&Member| {
                    survey.is_up(now, node_of(member.id))
                        && survey
                            .claim(now, shard, member.id)
                            .is_some_and(|own| own.is_fit && own.leader == claim.leader)
                };
                let fit = membership
                    .members
                    .iter()
                    .filter(is_fit)
                    .map(|member| node_of(member.id));
                let is_impaired = |member: &&Member| {
                    let claim = survey.claim(now, shard, member.id);
                    claim.is_some_and(|own| own.condition.has_damage)
                        || survey.is_slow(now, node_of(member.id))
                };
                let impaired = membership.members.iter().filter(is_impaired);
                Some(Group {
                    shard,
                    membership,
                    leader: node_of(claim.member),
                    fit: fit.collect(),
                    impaired: impaired.map(|member| node_of(member.id)).collect(),
                    is_backup_behind: claim.is_backup_behind,
                })
            });
        Outlook {
            nodes,
            presence: nodes
                .members
                .iter()
                .map(|member| (member.id, presence(member)))
                .collect(),
            troubled: nodes
                .members
                .iter()
                .map(|member| member.id)
                .filter(|&node| survey.is_troubled(now, node))
                .collect(),
            groups: groups.collect(),
        }
    }

    pub(super) fn steer(&mut self) {
        let leads = self
            .leaderships
            .first()
            .is_some_and(|first| first.is_reigning);
        let Some(nodes) = self
            .nodes
            .clone()
            .filter(|nodes| leads && nodes.is_managed())
        else {
            self.steering = Steering::default();
            return;
        };
        let (mut steering, now) = (std::mem::take(&mut self.steering), self.now);
        let step = steering.next_step(now, &self.outlook(&nodes));
        self.steering = steering;
        match step {
            Some((leader, shard, request)) if leader == self.settings.node => {
                self.handle(shard, Input::Request(0, request))
            }
            Some((leader, shard, request)) => self
                .actions
                .push(HostAction::Send(leader, PeerMessage::Step(shard, request))),
            None => {}
        }
    }

    pub fn overview(&self) -> Overview {
        let (survey, now) = (&self.survey, self.now);
        let leaders = survey.leaders(now);
        let report = |(shard, leadership): (u32, &crate::Leadership)| {
            let own = self
                .replicas
                .get(&shard)
                .map(crate::Replica::report)
                .unwrap_or_default();
            if shard == 0 {
                return own;
            }
            let memberships = [
                survey
                    .membership(shard)
                    .map(|known| Membership::clone(known)),
                own.membership,
            ];
            let membership = memberships
                .into_iter()
                .flatten()
                .max_by_key(|membership| membership.epoch);
            let peer = |member: &Member| {
                let claim = survey.claim(now, shard, member.id);
                PeerReport {
                    id: member.id,
                    is_up: survey.is_up(now, node_of(member.id)),
                    is_being_filled: claim.is_none_or(|claim| !claim.is_fit),
                    synced: claim.map_or(0, |claim| claim.synced),
                }
            };
            ReplicaReport {
                term: leadership.term,
                leader: leadership.leader,
                committed: leaders
                    .get(&shard)
                    .map_or(0, |claim| claim.committed)
                    .max(own.committed),
                peers: membership
                    .iter()
                    .flat_map(|membership| &membership.members)
                    .map(peer)
                    .collect(),
                membership,
                ..own
            }
        };
        let is_balanced = |nodes: &std::sync::Arc<Membership>| {
            let (outlook, none) = (self.outlook(nodes).without_delays(), |_| false);
            let has_steps = || {
                outlook
                    .next_repair(&none)
                    .or_else(|| outlook.next_improvement(&none))
                    .is_some()
            };
            outlook.is_still() && !(nodes.is_managed() && has_steps())
        };
        Overview {
            shards: (0..).zip(&self.leaderships).map(report).collect(),
            is_balanced: self.nodes.as_ref().is_some_and(is_balanced),
        }
    }
}

impl Steering {
    /// With the node to send it to.
    fn next_step(
        &mut self,
        now: u64,
        outlook: &Outlook<'_>,
    ) -> Option<(NodeId, u32, crate::LeaderRequest)> {
        let up = outlook
            .presence
            .iter()
            .filter(|(_, presence)| **presence == Presence::Up);
        let up = BTreeSet::from_iter(up.map(|(&node, _)| node));
        if up != self.up.0 {
            self.up = (up, now);
        }
        let standing = |shard| {
            let group = outlook.groups.iter().find(|group| group.shard == shard)?;
            Some((group.membership.epoch, group.leader))
        };
        if let Some((shard, before, taken_at)) = self.step {
            match standing(shard).is_some_and(|after| after != before) {
                true => {}
                false if now < taken_at + STEP_TICKS => return None,
                false => {
                    // Long enough for the other shards to have their turn, however many fail.
                    let turns = 2 + 2 * self.shunned.len() as u64;
                    self.shunned.insert(shard, now + turns * STEP_TICKS);
                }
            }
            self.step = None;
        }
        self.shunned.retain(|_, until| now < *until);
        let shunned = |shard| self.shunned.contains_key(&shard);
        let is_settled = now >= self.up.1 + SETTLING_TICKS;
        let improvement = || is_settled.then(|| outlook.next_improvement(&shunned))?;
        let (shard, request) = outlook.next_repair(&shunned).or_else(improvement)?;
        let before = standing(shard)?;
        self.step = Some((shard, before, now));
        Some((before.1, shard, request))
    }
}
