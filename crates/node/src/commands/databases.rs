//! `CREATE DATABASE`, `ALTER DATABASE` and `DROP DATABASE`.

use dolerite_archive::Point;

use super::past::parse_point;
use super::words::Words;
use crate::sql::Kind;
use crate::{Error, ErrorKind, Result, Session};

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
    /// `[IF NOT EXISTS] name [FROM source [AS OF …]]`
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

    /// `name SET SHARD [= | TO] number`
    pub(super) fn parse_alter(words: &mut Words<'_>) -> Result<Self> {
        let name = words.name("the name of a database")?;
        words.expect("SET")?;
        words.expect("SHARD")?;
        let _ = words.skip("=") || words.skip("TO");
        let number = words.take(&[Kind::Number], "the number of a shard")?;
        let invalid = |_| {
            Error::new(
                ErrorKind::Invalid,
                format!("{number:.64} is not the number of a shard"),
            )
        };
        Ok(Self::Move {
            name,
            shard: number.parse().map_err(invalid)?,
        })
    }

    /// `[IF EXISTS] name`
    pub(super) fn parse_drop(words: &mut Words<'_>) -> Result<Self> {
        let if_exists = words.skip_all(&["IF", "EXISTS"]);
        let name = words.name("the name of a database")?;
        // PostgreSQL's way to ask for what always happens here.
        words.skip_all(&["WITH", "(", "FORCE", ")"]);
        Ok(Self::Drop { name, if_exists })
    }

    pub async fn run(self, session: &mut Session) -> Result<()> {
        let node = session.node().clone();
        match self {
            Self::Create {
                name,
                if_missing,
                source,
            } => {
                let created = match source {
                    Some((source, point)) => session.branch(&name, &source, point).await,
                    None => node.create_database(&session.identity, &name, None).await,
                };
                match created {
                    // A stray file of that name gives the same kind of error, and no database.
                    Err(error)
                        if if_missing
                            && error.kind() == ErrorKind::DuplicateDatabase
                            && node.client_database(&name).is_ok() =>
                    {
                        Ok(())
                    }
                    created => created,
                }
            }
            Self::Move { name, shard } => {
                (node.accounts.directory())
                    .require_superuser(&session.identity, "move databases")?;
                node.move_database(node.client_database(&name)?, shard)
                    .await
            }
            Self::Drop { name, if_exists } => match drop_database(session, &name).await {
                Err(error) if if_exists && error.kind() == ErrorKind::UnknownDatabase => Ok(()),
                dropped => dropped,
            },
        }
    }
}

async fn drop_database(session: &mut Session, name: &str) -> Result<()> {
    let node = session.node();
    (node.accounts.directory()).require_superuser(&session.identity, "drop databases")?;
    // This also keeps the last database, without which nobody could connect to make another.
    if name == session.database() {
        let message = format!("cannot drop database \"{name}\" while using it: connect to another");
        return Err(Error::new(ErrorKind::ObjectInUse, message));
    }
    node.drop_database(node.client_database(name)?).await
}
