//! Puts one data folder together from the archives of all shards.
//!
//! Each archive ends at a moment of its own, so they may disagree about a database that was moving. Shard 0's
//! directory says which databases there are, and another shard may have newer ones. Each is then taken from its
//! latest copy that was ever owned.

use std::collections::{BTreeMap, BTreeSet};

use dolerite_store::Ownership;
use dolerite_store::history::{FileCopy, Rebuilt, Wanted};

use super::Selection;
use super::fetching::{Fetched, Fetcher, Goal};
use crate::{Bucket, DatabaseRecord, Directory, Error, Point, Result};

#[derive(Debug, thiserror::Error)]
pub enum Discrepancy {
    #[error("is left out: its shard's backup had nothing of it yet")]
    Lacking,
    #[error("is as it was when it moved: its next shard's backup had nothing of it yet")]
    Departed,
    #[error("is newer than shard 0's backup, so check who has rights on it")]
    Unlisted,
    #[error(
        "had been made anew after shard 0's backup ends, and only one of that name is restored"
    )]
    Namesake,
}

type Discrepancies = Vec<(String, Discrepancy)>;

impl Selection {
    fn goal_in(&self, shard: u32) -> Result<Goal<'_>> {
        Ok(match (self.point, &self.database) {
            (Point::Latest, _) => Goal::Latest(self.replay_after.get(&shard).copied()),
            (Point::Time(time), _) => Goal::Time(time),
            (Point::Commit(commit), Some(name)) => Goal::Commit(name, None, Some(commit)),
            (Point::Commit(_), None) => {
                return Err(Error::Invalid(
                    "a commit number needs a database".to_owned(),
                ));
            }
        })
    }

    /// `names`, and what goes with any database.
    fn with_extras(&self, names: Option<&String>) -> Wanted {
        let names = names.into_iter().chain(&self.also_restore).cloned();
        Wanted::Named(names.chain([self.directory.0.to_owned()]).collect())
    }

    fn wanted(&self) -> Wanted {
        (self.database.as_ref()).map_or(Wanted::All, |name| self.with_extras(Some(name)))
    }

    /// Takes the directory out of what has been fetched: a single node has no use for it.
    fn take_directory(&self, first: &mut Fetched) -> Result<Option<Directory>> {
        let (name, read) = self.directory;
        let Some((&id, _)) = first
            .rebuild
            .databases()
            .iter()
            .find(|(_, one)| one.name == name)
        else {
            return Ok(None);
        };
        let directory = read(&first.rebuild.path_of(id)?);
        first.rebuild.retain(|other, _| other != id);
        first.shards.insert(0, first.time);
        let damaged = |problem| Error::Damaged {
            object: format!("database \"{name}\" in the backup"),
            problem,
        };
        directory.map(Some).map_err(damaged)
    }
}

impl Fetched {
    fn absorb(&mut self, shard: u32, other: Self) -> Result<()> {
        self.shards.insert(shard, other.time);
        self.time = self.time.max(other.time);
        self.uncopied.extend(other.uncopied);
        self.damage.extend(other.damage);
        self.unfinished_timeline = self.unfinished_timeline.or(other.unfinished_timeline);
        Ok(self.rebuild.merge(other.rebuild)?)
    }

    /// By lineage, the id of the latest copy that was ever owned.
    fn best_copies(&self) -> BTreeMap<u64, u64> {
        let mut copies = Vec::from_iter(self.rebuild.databases().iter());
        copies.retain(|(_, copy)| copy.state.ownership != Ownership::Arriving);
        copies.sort_by_key(|(_, copy)| copy.state.placement_epoch);
        copies
            .into_iter()
            .map(|(&id, copy)| (copy.state.database_id(id), id))
            .collect()
    }
}

/// The layout of shards that were founded after shard 0's archive ends, in the timeline that `first` is of. Those
/// that were there before that timeline are of a cluster whose backup it took over.
fn unheard_of_layout(bucket: &Bucket, first: &Fetched) -> Result<Option<u64>> {
    let mut later = Vec::new();
    for layout in bucket.layouts()? {
        let mut beginnings = Vec::new();
        for shard in bucket.shards(layout)? {
            let bucket = bucket.of_shard(layout, shard);
            if let Some(oldest) = bucket.snapshots()?.first() {
                beginnings.push(match bucket.manifest(oldest) {
                    Err(error) if error.is_damage() => oldest.time,
                    manifest => manifest?.timeline.began,
                });
            }
        }
        let began = beginnings.into_iter().min();
        let began = began.filter(|&began| first.timeline == 1 || began >= first.began);
        later.extend(began.map(|began| (began, layout)));
    }
    Ok(later.into_iter().min().map(|(_, layout)| layout))
}

impl Fetcher<'_> {
    pub fn gather(
        &self,
        bucket: &Bucket,
        selection: &Selection,
    ) -> Result<(Fetched, Discrepancies)> {
        if let (Point::Commit(commit), Some(name)) = (selection.point, &selection.database)
            && bucket.has_shards()?
            && let Some(fetched) = self.gather_commit(bucket, selection, name, commit)?
        {
            return Ok((fetched, Vec::new()));
        }
        let mut all = self.fetch(bucket, selection.goal_in(0)?, selection.wanted())?;
        let directory = match selection.take_directory(&mut all)? {
            _ if matches!(selection.point, Point::Commit(_)) => None,
            Some(directory) if directory.layout != 0 => Some(directory),
            _ => unheard_of_layout(bucket, &all)?.map(|layout| Directory {
                layout,
                databases: Vec::new(),
            }),
        };
        let Some(directory) = directory else {
            return Ok((all, Vec::new()));
        };
        let first_time = all.time;
        // Those that were there before the cluster had shards, and have never moved, are not listed.
        let names = BTreeSet::from_iter(directory.databases.iter().map(|one| &one.name));
        let mut kept = BTreeMap::new();
        for (&id, copy) in all.rebuild.databases() {
            if !names.contains(&copy.name) && copy.state.ownership != Ownership::Arriving {
                kept.insert(copy.name.clone(), copy.state.database_id(id));
            }
        }
        let is_wanted = |one: &&DatabaseRecord| {
            !one.present.is_empty()
                && (selection.database.as_ref()).is_none_or(|name| *name == one.name)
        };
        let databases = Vec::from_iter(directory.databases.iter().filter(is_wanted));
        self.fetch_other_shards(bucket, directory.layout, selection, &databases, &mut all)?;
        if !all.shards.is_empty() {
            all.shards.insert(0, first_time);
        }

        let mut known = BTreeSet::from_iter(directory.databases.iter().map(|one| one.database_id));
        known.extend(kept.values());
        let (found, mut discrepancies) = (all.best_copies(), Vec::new());
        let newcomers = found
            .iter()
            .filter(|(database_id, _)| !known.contains(database_id));
        let newcomers = Vec::from_iter(
            newcomers
                .map(|(&database_id, id)| (all.rebuild.databases()[id].name.clone(), database_id)),
        );
        for resident in databases {
            if !found.contains_key(&resident.database_id) {
                // It has been dropped, and its name given to another.
                if newcomers.iter().any(|(name, _)| *name == resident.name) {
                    continue;
                }
                let Some(last) =
                    self.fetch_gone(bucket, directory.layout, resident, selection.point)?
                else {
                    discrepancies.push((resident.name.clone(), Discrepancy::Lacking));
                    continue;
                };
                all.rebuild.merge(last.rebuild)?;
            }
            kept.insert(resident.name.clone(), resident.database_id);
        }
        for (name, database_id) in newcomers {
            let is_kept = *kept.entry(name.clone()).or_insert(database_id) == database_id;
            discrepancies.push((
                name,
                if is_kept {
                    Discrepancy::Unlisted
                } else {
                    Discrepancy::Namesake
                },
            ));
        }
        let best = all.best_copies();
        let kept = BTreeSet::from_iter(kept.values().map(|database_id| best[database_id]));
        all.rebuild.retain(|id, _| kept.contains(&id));
        let departed = (all.rebuild.databases().values())
            .filter(|copy| copy.state.ownership == Ownership::Departed);
        discrepancies.extend(departed.map(|copy| (copy.name.clone(), Discrepancy::Departed)));
        Ok((all, discrepancies))
    }

    /// First those that the directory names for `databases`. The rest may have what it has yet to hear of.
    fn fetch_other_shards(
        &self,
        bucket: &Bucket,
        layout: u64,
        selection: &Selection,
        databases: &[&DatabaseRecord],
        all: &mut Fetched,
    ) -> Result<()> {
        let homes = BTreeSet::from_iter(databases.iter().map(|one| one.present[0].shard));
        let named = databases
            .iter()
            .flat_map(|one| &one.present)
            .map(|one| one.shard);
        let named =
            BTreeSet::from_iter(named.chain(selection.replay_after.keys().copied())).split_off(&1);
        let rest = bucket.shards(layout)?;
        let rest = rest.iter().filter(|shard| !named.contains(shard));
        // Shard 0's archive may end before it heard of a move, so its copy ends no search.
        let in_first = BTreeSet::from_iter(all.rebuild.databases().keys().copied());
        for &shard in named.iter().chain(rest) {
            let is_the_one = |(id, copy): (&u64, &Rebuilt<FileCopy>)| {
                Some(&copy.name) == selection.database.as_ref()
                    && !in_first.contains(id)
                    && copy.state.ownership == Ownership::Owned
            };
            if !named.contains(&shard) && all.rebuild.databases().iter().any(is_the_one) {
                break;
            }
            let (goal, wanted) = (selection.goal_in(shard)?, selection.wanted());
            match self.fetch(&bucket.of_shard(layout, shard), goal, wanted) {
                // A new shard, to which a database was at most on its way.
                Err(Error::NotKept(_)) if !homes.contains(&shard) => {}
                Err(Error::NotKept(reason)) => {
                    return Err(Error::NotKept(format!("shard {shard}: {reason}")));
                }
                fetched => all.absorb(shard, fetched?)?,
            }
        }
        Ok(())
    }

    /// The last state of a database whose copy has gone from its archive, by a move or a drop that the other
    /// archives have yet to hear of.
    fn fetch_gone(
        &self,
        bucket: &Bucket,
        layout: u64,
        resident: &DatabaseRecord,
        point: Point,
    ) -> Result<Option<Fetched>> {
        for copy_record in resident.copy_records() {
            let goal = Goal::Commit(&resident.name, Some(copy_record.id), None);
            let fetched = match self.fetch(
                &bucket.of_shard(layout, copy_record.shard),
                goal,
                Wanted::Id(copy_record.id),
            ) {
                Err(Error::UnknownDatabase(_) | Error::NotKept(_)) => continue,
                fetched => fetched?,
            };
            // Otherwise it was missing at that time because it had yet to arrive.
            let had_gone = !matches!(point, Point::Time(time) if fetched.time > time);
            if had_gone && !fetched.best_copies().is_empty() {
                return Ok(Some(fetched));
            }
        }
        Ok(None)
    }

    /// `None` if the database has never been listed, and so was in shard 0 all along.
    fn gather_commit(
        &self,
        bucket: &Bucket,
        selection: &Selection,
        name: &str,
        commit: u64,
    ) -> Result<Option<Fetched>> {
        let mut all = self.fetch(bucket, Goal::Latest(None), selection.with_extras(None))?;
        let Some(directory) = selection.take_directory(&mut all)? else {
            return Ok(None);
        };
        let Some(resident) = directory.databases.iter().find(|one| one.name == name) else {
            return Ok(None);
        };
        let mut failure = crate::route::absent(name, selection.point);
        for copy_record in resident.copy_records_with(commit) {
            let goal = Goal::Commit(name, Some(copy_record.id), Some(commit));
            match self.fetch(
                &bucket.of_shard(directory.layout, copy_record.shard),
                goal,
                Wanted::Id(copy_record.id),
            ) {
                Ok(fetched) if fetched.best_copies().is_empty() => {}
                Ok(fetched) => {
                    all.time = fetched.time;
                    return all.absorb(copy_record.shard, fetched).map(|()| Some(all));
                }
                Err(error @ (Error::UnknownDatabase(_) | Error::NotKept(_))) => failure = error,
                Err(error) => return Err(error),
            }
        }
        Err(failure)
    }
}
