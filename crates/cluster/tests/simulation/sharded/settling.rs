//! Once nothing goes wrong, the cluster must come to rest, evenly loaded and with one owner for each database.

use std::collections::{BTreeMap, BTreeSet};

use dolerite_cluster::{Phase, Role, node_of};
use dolerite_store::Ownership;

use super::moves::{PLACEMENTS, SLOTS, direct, placement};
use super::world::World;
use crate::damage::check_disk_is_whole;
use crate::ledger::Checked;
use crate::lists;
use crate::pages::has_sound_pages;

const SETTLING_MILLISECONDS: u64 = 90_000;

impl World {
    pub fn settle(&mut self) -> Checked {
        self.heal();
        for server in self.servers() {
            let mut trouble = server.trouble.lock();
            (trouble.fuse, trouble.failure, trouble.lie) = (None, None, None);
            server.disk.drop_cache().unwrap();
        }
        for _ in 0..SETTLING_MILLISECONDS / 500 {
            if let Some(server) = self
                .leader(0)
                .map(|leader| leader.place.node)
                .and_then(|node| self.reach(node))
            {
                (1..=SLOTS)
                    .for_each(|slot| server.spawn(direct(server.place.clone(), slot, false)));
            }
            (0..500).try_for_each(|_| self.pass_millisecond())?;
            if self.is_at_rest() == Some(true) {
                self.check_spread().and_then(|()| self.check_owners())?;
                return self.servers().try_for_each(|server| {
                    let shards = server.groups.values().map(|group| group.shard.clone());
                    check_disk_is_whole(&server.disk, &Vec::from_iter(shards))
                });
            }
        }
        let overview = self.leader(0).map(|leader| {
            (
                leader.host.overview(),
                Vec::from_iter((1..=SLOTS).map(|slot| placement(&leader.groups[&0].shard, slot))),
            )
        });
        Err(format!("the cluster did not come to rest: {overview:?}"))
    }

    fn is_at_rest(&self) -> Option<bool> {
        let (leader, nodes) = (self.leader(0)?, self.membership(0)?);
        let is_ready = |slot| {
            placement(&leader.groups[&0].shard, slot).is_none_or(|one| one.phase == Phase::Ready)
        };
        for shard in 0..nodes.shard_count() {
            let (membership, end) = (
                self.membership(shard)?,
                self.leader(shard)?.groups[&shard].shard.log().indexes().end,
            );
            let copies = self
                .servers()
                .filter_map(|server| server.groups.get(&shard));
            let current = copies.map(|group| {
                let is_whole = group.shard.log().lost().is_none();
                (is_whole && group.shard.commit_index() + 1 == end).then_some(group.member)
            });
            let members = BTreeSet::from_iter(membership.members.iter().map(|member| member.id));
            (current.collect::<Option<BTreeSet<_>>>()? == members).then_some(())?;
        }
        let is_quiet = self.project.is_none()
            && self.air.with(|all| all.calls.is_empty())
            && self.servers().all(|server| server.is_idle());
        Some(
            is_quiet
                && leader.host.overview().is_balanced
                && (1..=SLOTS).all(is_ready)
                && self
                    .servers()
                    .flat_map(|server| server.groups.values())
                    .all(|group| has_sound_pages(&group.shard)),
        )
    }

    fn check_spread(&self) -> Checked {
        let nodes = self.membership(0).unwrap();
        let voting = nodes
            .members
            .iter()
            .filter(|member| member.role != Role::Replica);
        let mut votes = BTreeMap::from_iter(voting.map(|member| (member.id, 0)));
        for membership in (0..nodes.shard_count()).map(|shard| self.membership(shard).unwrap()) {
            membership
                .voters()
                .for_each(|voter| *votes.get_mut(&node_of(voter.id)).unwrap() += 1);
            if membership.voters().count() != votes.len().min(3) {
                return Err(format!(
                    "a shard has the wrong number of voters: {membership:?}"
                ));
            }
        }
        match votes.values().max().unwrap() - votes.values().min().unwrap() {
            0 | 1 => Ok(()),
            _ => Err(format!("the votes are uneven: {votes:?}")),
        }
    }

    fn check_owners(&self) -> Checked {
        let first = &self.leader(0).unwrap().groups[&0].shard;
        let placed = Vec::from_iter((1..=SLOTS).filter_map(|slot| placement(first, slot)));
        if self.air.with(|all| {
            all.living
                .iter()
                .any(|&database_id| placed.iter().all(|one| one.database_id != database_id))
        }) {
            return Err("a database that was created has no owner".to_owned());
        }
        for group in self.servers().flat_map(|server| server.groups.values()) {
            let expected = placed
                .iter()
                .filter(|one| one.home.shard == group.shard.number());
            let expected = Vec::from_iter(
                expected.map(|one| (one.home.id(one.database_id), Ownership::Owned)),
            );
            let copies = Vec::from_iter(
                group
                    .shard
                    .databases()
                    .into_iter()
                    .filter(|copy| copy.name() != PLACEMENTS),
            );
            let found = Vec::from_iter(
                copies
                    .iter()
                    .map(|copy| (copy.id(), copy.state().ownership)),
            );
            if found != expected {
                return Err(format!(
                    "shard {} is to be the owner of {expected:?}, but has {found:?}",
                    group.shard.number()
                ));
            }
            for copy in copies {
                dolerite_store::verify(&copy).map_err(|error| error.to_string())?;
                let (database_id, seen) =
                    (copy.database_id(), lists::durable_items(&copy).unwrap());
                self.air.with(|all| {
                    all.ledger.observe_linearizably(
                        database_id,
                        &seen,
                        all.ledger.floor(database_id),
                    )
                })?;
            }
        }
        Ok(())
    }
}
