//! `CREATE DATABASE`, `ALTER DATABASE` and `DROP DATABASE`.

use dolerite_archive::Point;
use dolerite_engine::sql::Kind;
use dolerite_engine::{Error, ErrorKind, Result};

use super::Context;
use super::past::parse_point;
use super::words::Words;
use crate::error::invalid;

pub(crate) enum DatabaseCommand {
    Create {
        name: String,
        if_missing: bool,
        source: Option<(String, Option<Point>)>,
    },
    Move {
        name: String,
        shard: u64,
    },
    Drop {
        name: String,
        if_exists: bool,
    },
}

impl DatabaseCommand {
    /// Parses `[IF NOT EXISTS] name [FROM source [AS OF …]]`
    pub(super) fn parse_create(words: &mut Words<'_>) -> Result<Self> {
        let if_missing = words.skip_all(&["IF", "NOT", "EXISTS"]);
        let name = words.name("the name of a database")?;
        let source = match words.skip("FROM") {
            true => Some((words.name("the name of a database")?, parse_point(words)?)),
            false => None,
        };
        Ok(Self::Create {
            name,
            if_missing,
            source,
        })
    }

    /// Parses `name SET SHARD [= | TO] number`
    pub(super) fn parse_alter(words: &mut Words<'_>) -> Result<Self> {
        let name = words.name("the name of a database")?;
        words.expect("SET")?;
        words.expect("SHARD")?;
        let _ = words.skip("=") || words.skip("TO");
        let number = words.take(&[Kind::Number], "the number of a shard")?;
        let not_a_number = |_| invalid(format!("{number:.64} is not the number of a shard"));
        let shard = number.parse().map_err(not_a_number)?;
        Ok(Self::Move { name, shard })
    }

    /// Parses `[IF EXISTS] name`
    pub(super) fn parse_drop(words: &mut Words<'_>) -> Result<Self> {
        let if_exists = words.skip_all(&["IF", "EXISTS"]);
        let name = words.name("the name of a database")?;
        // This is PostgreSQL's way to drop a database that has sessions, which always works here.
        words.skip_all(&["WITH", "(", "FORCE", ")"]);
        Ok(Self::Drop { name, if_exists })
    }

    pub(super) async fn run(self, context: Context<'_>) -> Result<()> {
        let catalog = &context.commands.catalog;
        let identity = context.identity;
        match self {
            Self::Create {
                name,
                if_missing,
                source,
            } => {
                let created = match source {
                    Some((source, point)) => {
                        let transfers = &context.commands.transfers;
                        let branch =
                            transfers.branch(context.engine, identity, &name, &source, point);
                        branch.await
                    }
                    None => catalog.create(identity, &name, None).await,
                };
                // A stray file of that name gives the same kind of error, although there is no database.
                let exists = |error: &Error| {
                    error.kind() == ErrorKind::DuplicateDatabase
                        && catalog.find(identity, &name).is_ok()
                };
                match created {
                    Err(error) if if_missing && exists(&error) => Ok(()),
                    created => created,
                }
            }
            Self::Move { name, shard } => catalog.move_database(identity, &name, shard).await,
            Self::Drop { name, if_exists } => {
                let in_use = context.engine.database().name();
                match catalog.drop_database(identity, &name, in_use).await {
                    Err(error) if if_exists && error.kind() == ErrorKind::UnknownDatabase => Ok(()),
                    dropped => dropped,
                }
            }
        }
    }
}
