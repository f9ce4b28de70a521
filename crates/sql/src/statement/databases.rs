//! `CREATE DATABASE`, `ALTER DATABASE`, `DROP DATABASE`, and the `AS OF` that names a past state.

use super::{Command, Words};
use crate::{Code, Error, Kind, Result};

const DATABASE: &str = "the name of a database";

/// PostgreSQL's options for a new database, each with the values that are true of every database here.
const FIXED_OPTIONS: [(&str, &[&str]); 9] = [
    ("ENCODING", &["UTF8", "UTF-8", "UNICODE"]),
    ("LOCALE", BYTE_ORDER),
    ("LC_COLLATE", BYTE_ORDER),
    ("LC_CTYPE", &["C", "POSIX"]),
    ("TABLESPACE", &["pg_default"]),
    ("CONNECTION LIMIT", &["-1"]),
    ("ALLOW_CONNECTIONS", &["true"]),
    ("IS_TEMPLATE", &["false"]),
    ("STRATEGY", &["file_copy", "wal_log"]),
];
const BYTE_ORDER: &[&str] = &["C", "POSIX", "C.UTF-8", "C.UTF8"];

#[derive(Debug)]
pub enum DatabaseCommand {
    Create(NewDatabase),
    Move { name: String, shard: u64 },
    Drop { name: String, if_exists: bool },
}

#[derive(Debug)]
pub struct NewDatabase {
    pub name: String,
    pub if_missing: bool,
    pub source: Option<Source>,
    pub owner: Option<String>,
}

/// The database of which a new one is a copy.
#[derive(Debug)]
pub struct Source {
    pub name: String,
    pub as_of: Option<AsOf>,
}

#[derive(Debug)]
pub enum AsOf {
    Commit(u64),
    Time(String),
}

/// Parses `[IF NOT EXISTS] name [FROM source [AS OF …] | [WITH] option [=] value …]`
pub(super) fn parse_create(words: &mut Words<'_>) -> Result<Command> {
    let mut new = NewDatabase {
        if_missing: words.eat("IF NOT EXISTS"),
        name: words.exact_name(DATABASE)?,
        source: None,
        owner: None,
    };
    if words.eat("FROM") {
        let name = words.exact_name(DATABASE)?;
        let as_of = words.eat("AS OF").then(|| parse_as_of(words)).transpose()?;
        new.source = Some(Source { name, as_of });
    } else {
        words.eat("WITH");
        while !words.is_at_end() {
            parse_option(words, &mut new)?;
        }
    }
    Ok(Command::Database(DatabaseCommand::Create(new)))
}

fn parse_option(words: &mut Words<'_>, new: &mut NewDatabase) -> Result<()> {
    let start = words.offset();
    let option = match words.eat("CONNECTION LIMIT") {
        true => "CONNECTION LIMIT".to_owned(),
        false => (words.take(&[Kind::Word], "an option, such as TEMPLATE")?).to_ascii_uppercase(),
    };
    let fixed = FIXED_OPTIONS.iter().find(|(name, _)| *name == option);
    if fixed.is_none() && option != "TEMPLATE" && option != "OWNER" {
        let message = format!("CREATE DATABASE does not support the option {option:.64}");
        return Err(Error::unsupported(message).at(start));
    }
    words.eat("=");
    if words.eat("DEFAULT") {
        return Ok(());
    }
    let sign = if words.eat("-") { "-" } else { "" };
    let kinds = [Kind::Word, Kind::QuotedName, Kind::String, Kind::Number];
    let name = format!("{sign}{}", words.take(&kinds, "a value")?);
    let is_repeated = match fixed {
        Some((_, values)) if values.iter().any(|it| it.eq_ignore_ascii_case(&name)) => false,
        Some((_, values)) => {
            let only = values[0];
            let message = format!("{option} cannot be \"{name:.64}\": every database has {only}");
            return Err(Error::unsupported(message).at(start));
        }
        None if option == "OWNER" => new.owner.replace(name).is_some(),
        None => new.source.replace(Source { name, as_of: None }).is_some(),
    };
    match is_repeated {
        true => Err(Error::new(Code::Syntax, format!("{option} is given twice")).at(start)),
        false => Ok(()),
    }
}

/// Parses `name SET SHARD [= | TO] number`
pub(super) fn parse_alter(words: &mut Words<'_>) -> Result<Command> {
    let name = words.exact_name(DATABASE)?;
    words.expect("SET SHARD")?;
    words.eat_any(&["=", "TO"]);
    let shard = words.number("the number of a shard")?;
    Ok(Command::Database(DatabaseCommand::Move { name, shard }))
}

/// Parses `[IF EXISTS] name [[WITH] (FORCE)]`
pub(super) fn parse_drop(words: &mut Words<'_>) -> Result<Command> {
    let if_exists = words.eat("IF EXISTS");
    let name = words.exact_name(DATABASE)?;
    // This is PostgreSQL's way to drop a database that has sessions, which always works here.
    words.eat_any(&["WITH ( FORCE )", "( FORCE )"]);
    Ok(Command::Database(DatabaseCommand::Drop { name, if_exists }))
}

/// Parses what follows `AS OF`: `COMMIT n` or `TIME '…'`.
pub(super) fn parse_as_of(words: &mut Words<'_>) -> Result<AsOf> {
    if words.eat("COMMIT") {
        words.number("a commit number").map(AsOf::Commit)
    } else if words.eat_any(&["TIME", "TIMESTAMP"]) {
        let time = words.take(&[Kind::String], "a time in single quotes")?;
        Ok(AsOf::Time(time.into_owned()))
    } else {
        Err(words.expected("COMMIT or TIME"))
    }
}
