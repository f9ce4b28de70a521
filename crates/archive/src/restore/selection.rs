//! What a restore is asked for, and what that means for each shard's archive.

use std::collections::BTreeMap;
use std::path::Path;

use dolerite_store::LogIndex;
use dolerite_store::history::DatabaseFilter;

use super::fetching::{Fetched, Goal};
use crate::{Directory, Error, Point, Result};

type ReadDirectory = fn(&Path) -> std::result::Result<Directory, String>;

pub struct Selection {
    /// The point to restore. [`Point::Commit`] requires `database`.
    pub point: Point,
    /// Restores only this database, and those of `also_restore` that exist.
    pub database: Option<String>,
    pub also_restore: Vec<String>,
    /// For each shard, an entry after which a restore to the latest point must replay all entries.
    pub replay_after: BTreeMap<u32, LogIndex>,
    /// The name of the database that holds the [`Directory`], and the function that reads its file.
    pub directory: (&'static str, ReadDirectory),
}

impl Selection {
    pub(super) fn goal_in(&self, shard: u32) -> Result<Goal<'_>> {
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

    /// Selects `names`, the databases that every restore includes, and the directory.
    pub(super) fn with_extras(&self, names: Option<&String>) -> DatabaseFilter {
        let names = names.into_iter().chain(&self.also_restore).cloned();
        DatabaseFilter::Named(names.chain([self.directory.0.to_owned()]).collect())
    }

    pub(super) fn wanted(&self) -> DatabaseFilter {
        (self.database.as_ref()).map_or(DatabaseFilter::All, |name| self.with_extras(Some(name)))
    }

    /// Reads the directory and removes it from what has been fetched, since a single node has no use for it.
    pub(super) fn take_directory(&self, first: &mut Fetched) -> Result<Option<Directory>> {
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
