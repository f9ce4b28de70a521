//! Merges the archives of all shards into one data folder.
//!
//! Each archive ends at a moment of its own, so they may disagree about a database that was moving. Shard 0's
//! directory says which databases there are, and another shard may have newer ones. Each is then taken from its
//! latest copy that was ever owned.

use std::collections::{BTreeMap, BTreeSet};

use dolerite_store::history::{DatabaseFilter, FileCopy, Rebuilt};
use dolerite_store::{CommitNumber, CopyId, DatabaseId, Ownership};

use super::Selection;
use super::fetching::{Fetched, Fetcher, Goal};
use crate::{Bucket, DatabaseRecord, Directory, Error, Point, Result, catalog};

/// A disagreement between the shards' archives about one database.
#[derive(Debug, thiserror::Error)]
pub enum Discrepancy {
    #[error("is left out: its shard's backup had nothing of it yet")]
    Missing,
    #[error("is as it was when it moved: its next shard's backup had nothing of it yet")]
    Departed,
    #[error("is newer than shard 0's backup, so check who has rights on it")]
    Unlisted,
    #[error(
        "had been made anew after shard 0's backup ends, and only one of that name is restored"
    )]
    NameReused,
}

type Discrepancies = Vec<(String, Discrepancy)>;

/// Finds the layout of shards that were founded after shard 0's archive ends, within the timeline of `first`. Shards
/// from before that timeline belong to a cluster whose backup was taken over.
fn unlisted_layout(bucket: &Bucket, first: &Fetched) -> Result<Option<u64>> {
    let mut later = Vec::new();
    for layout in bucket.layouts()? {
        let mut beginnings = Vec::new();
        for shard in bucket.shards(layout)? {
            let bucket = bucket.of_shard(layout, shard);
            if let Some(oldest) = catalog::base_backups(&bucket)?.first() {
                beginnings.push(match catalog::manifest(&bucket, oldest) {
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

pub(super) struct Merger<'a> {
    pub fetcher: Fetcher<'a>,
    pub bucket: &'a Bucket,
    pub selection: &'a Selection,
}

impl Merger<'_> {
    pub fn merge(&self) -> Result<(Fetched, Discrepancies)> {
        let Self {
            bucket, selection, ..
        } = *self;
        if let (Point::Commit(commit), Some(name)) = (selection.point, &selection.database)
            && bucket.has_shards()?
            && let Some(fetched) = self.fetch_commit(name, commit)?
        {
            return Ok((fetched, Vec::new()));
        }
        let mut all = self
            .fetcher
            .fetch(bucket, selection.goal_in(0)?, selection.wanted())?;
        let directory = match selection.take_directory(&mut all)? {
            _ if matches!(selection.point, Point::Commit(_)) => None,
            Some(directory) if directory.layout != 0 => Some(directory),
            _ => unlisted_layout(bucket, &all)?.map(|layout| Directory {
                layout,
                databases: Vec::new(),
            }),
        };
        let Some(directory) = directory else {
            return Ok((all, Vec::new()));
        };
        let first_time = all.time;
        // The directory omits databases that are older than the cluster's shards and have never moved.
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
        self.fetch_other_shards(directory.layout, &databases, &mut all)?;
        if !all.shards.is_empty() {
            all.shards.insert(0, first_time);
        }

        let discrepancies = self.choose_copies(&directory, &databases, kept, &mut all)?;
        Ok((all, discrepancies))
    }

    /// Reduces `all` to one copy for each name. `databases` are the requested ones that the directory lists, and `kept`
    /// maps to their ids the names that are already decided.
    fn choose_copies(
        &self,
        directory: &Directory,
        databases: &[&DatabaseRecord],
        mut kept: BTreeMap<String, DatabaseId>,
        all: &mut Fetched,
    ) -> Result<Discrepancies> {
        let mut known = BTreeSet::from_iter(directory.databases.iter().map(|one| one.database_id));
        known.extend(kept.values());
        let (found, mut discrepancies) = (all.best_copies(), Vec::new());
        let unlisted = found
            .iter()
            .filter(|(database_id, _)| !known.contains(database_id));
        let unlisted = Vec::from_iter(
            unlisted
                .map(|(&database_id, id)| (all.rebuild.databases()[id].name.clone(), database_id)),
        );
        for &record in databases {
            if !found.contains_key(&record.database_id) {
                // The database has been dropped, and its name given to another.
                if unlisted.iter().any(|(name, _)| *name == record.name) {
                    continue;
                }
                let Some(last) = self.fetch_gone(directory.layout, record)? else {
                    discrepancies.push((record.name.clone(), Discrepancy::Missing));
                    continue;
                };
                all.rebuild.merge(last.rebuild)?;
            }
            kept.insert(record.name.clone(), record.database_id);
        }
        for (name, database_id) in unlisted {
            let is_kept = *kept.entry(name.clone()).or_insert(database_id) == database_id;
            discrepancies.push((
                name,
                if is_kept {
                    Discrepancy::Unlisted
                } else {
                    Discrepancy::NameReused
                },
            ));
        }
        let best = all.best_copies();
        let kept = BTreeSet::from_iter(kept.values().map(|database_id| best[database_id]));
        all.rebuild.retain(|id, _| kept.contains(&id));
        let departed = (all.rebuild.databases().values())
            .filter(|copy| copy.state.ownership == Ownership::Departed);
        discrepancies.extend(departed.map(|copy| (copy.name.clone(), Discrepancy::Departed)));
        Ok(discrepancies)
    }

    /// Fetches first the shards that the directory names for `databases`, and then the rest, which may hold databases
    /// that the directory does not list yet.
    fn fetch_other_shards(
        &self,
        layout: u64,
        databases: &[&DatabaseRecord],
        all: &mut Fetched,
    ) -> Result<()> {
        let Self {
            bucket, selection, ..
        } = *self;
        let homes = BTreeSet::from_iter(databases.iter().map(|one| one.present[0].shard));
        let named = databases
            .iter()
            .flat_map(|one| &one.present)
            .map(|one| one.shard);
        let named =
            BTreeSet::from_iter(named.chain(selection.replay_after.keys().copied())).split_off(&1);
        let rest = bucket.shards(layout)?;
        let rest = rest.iter().filter(|shard| !named.contains(shard));
        // Shard 0's archive may end before a move, so finding the database there does not end the search.
        let in_first = BTreeSet::from_iter(all.rebuild.databases().keys().copied());
        for &shard in named.iter().chain(rest) {
            let is_the_one = |(id, copy): (&CopyId, &Rebuilt<FileCopy>)| {
                Some(&copy.name) == selection.database.as_ref()
                    && !in_first.contains(id)
                    && copy.state.ownership == Ownership::Owned
            };
            if !named.contains(&shard) && all.rebuild.databases().iter().any(is_the_one) {
                break;
            }
            let (goal, wanted) = (selection.goal_in(shard)?, selection.wanted());
            match self
                .fetcher
                .fetch(&bucket.of_shard(layout, shard), goal, wanted)
            {
                // This is a new shard, to which a database was at most being moved.
                Err(Error::NotKept(_)) if !homes.contains(&shard) => {}
                Err(Error::NotKept(reason)) => {
                    return Err(Error::NotKept(format!("shard {shard}: {reason}")));
                }
                fetched => all.absorb(shard, fetched?)?,
            }
        }
        Ok(())
    }

    /// Fetches the last state of a database that its shard's archive no longer holds, because of a move or a drop that
    /// is newer than the other archives.
    fn fetch_gone(&self, layout: u64, record: &DatabaseRecord) -> Result<Option<Fetched>> {
        let Self {
            bucket, selection, ..
        } = *self;
        for copy_record in record.copy_records() {
            let goal = Goal::Commit(&record.name, Some(copy_record.id), None);
            let fetched = match self.fetcher.fetch(
                &bucket.of_shard(layout, copy_record.shard),
                goal,
                DatabaseFilter::Id(copy_record.id),
            ) {
                Err(Error::UnknownDatabase(_) | Error::NotKept(_)) => continue,
                fetched => fetched?,
            };
            // A copy that is newer than the requested time was missing because it had not arrived yet.
            let had_gone = !matches!(selection.point, Point::Time(time) if fetched.time > time);
            if had_gone && !fetched.best_copies().is_empty() {
                return Ok(Some(fetched));
            }
        }
        Ok(None)
    }

    /// Fetches one commit of a database from the shard that made it. Returns `None` if the directory has never listed
    /// the database, which was then always in shard 0.
    fn fetch_commit(&self, name: &str, commit: CommitNumber) -> Result<Option<Fetched>> {
        let Self {
            bucket, selection, ..
        } = *self;
        let mut all =
            self.fetcher
                .fetch(bucket, Goal::Latest(None), selection.with_extras(None))?;
        let Some(directory) = selection.take_directory(&mut all)? else {
            return Ok(None);
        };
        let Some(record) = directory.databases.iter().find(|one| one.name == name) else {
            return Ok(None);
        };
        let mut failure = crate::plan::absent(name, selection.point);
        for copy_record in record.copy_records_with(commit) {
            let goal = Goal::Commit(name, Some(copy_record.id), Some(commit));
            match self.fetcher.fetch(
                &bucket.of_shard(directory.layout, copy_record.shard),
                goal,
                DatabaseFilter::Id(copy_record.id),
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
