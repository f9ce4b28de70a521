//! `CREATE DATABASE` and `DROP DATABASE`.

use super::words::Words;
use crate::{Error, ErrorKind, Result, Session};

pub(crate) enum DatabaseCommand {
    Create { name: String, if_missing: bool },
    Drop { name: String, if_exists: bool },
}

impl DatabaseCommand {
    /// `[IF NOT EXISTS] name`
    pub(super) fn parse_create(words: &mut Words<'_>) -> Result<Self> {
        let if_missing = words.skip_all(&["IF", "NOT", "EXISTS"]);
        let name = words.name("the name of a database")?;
        if words.skip("FROM") {
            let message = "CREATE DATABASE … FROM is not supported: to copy a database, use \
                           `dolerite export` and `dolerite import`";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        Ok(Self::Create { name, if_missing })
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
        let (node, identity) = (session.node(), &session.identity);
        match self {
            Self::Create { name, if_missing } => {
                match node.create_database(identity, &name, None).await {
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
