//! The server's own commands, such as `SET`, `CREATE DATABASE` and `GRANT`. None of them is valid in SQLite, so
//! reading them first takes nothing away.

use super::{AccountCommand, AsOf, Assignment, DatabaseCommand, Words};
use super::{accounts, databases, settings};
use crate::Result;

#[derive(Debug)]
pub enum Command {
    Set(Assignment),
    ResetAll,
    Show(Subject),
    BeginAsOf(AsOf),
    Database(DatabaseCommand),
    Account(AccountCommand),
    KillSession(u64),
}

/// What a `SHOW` is about.
#[derive(Debug)]
pub enum Subject {
    Listing(Listing),
    CommitNumber,
    SessionId,
    /// The name is in lower case, and may be of no variable.
    Variable(String),
}

#[derive(Clone, Copy, Debug)]
pub enum Listing {
    Databases,
    Users,
    Grants,
    Tokens,
    Sessions,
    TransactionCounters,
}

type Parse = fn(&mut Words<'_>) -> Result<Command>;

/// The words that begin each command, which are also its tag, and what reads the rest.
const COMMANDS: [(&str, Parse); 14] = [
    ("SET", settings::parse_set),
    ("RESET", settings::parse_reset),
    ("SHOW", parse_show),
    ("CREATE DATABASE", databases::parse_create),
    ("ALTER DATABASE", databases::parse_alter),
    ("DROP DATABASE", databases::parse_drop),
    ("CREATE USER", accounts::parse_create_user),
    ("ALTER USER", accounts::parse_alter_user),
    ("DROP USER", accounts::parse_drop_user),
    ("CREATE TOKEN", accounts::parse_create_token),
    ("DROP TOKEN", accounts::parse_drop_token),
    ("GRANT", |words| accounts::parse_grant(words, false)),
    ("REVOKE", |words| accounts::parse_grant(words, true)),
    ("KILL", parse_kill),
];

/// Gives the command with its tag, or `None` if `words` begin no command.
pub(super) fn parse(mut words: Words<'_>) -> Option<(&'static str, Result<Command>)> {
    let (tag, parse) = COMMANDS.into_iter().find(|(tag, _)| words.eat(tag))?;
    let command = parse(&mut words);
    Some((tag, command.and_then(|it| words.end().map(|()| it))))
}

fn parse_show(words: &mut Words<'_>) -> Result<Command> {
    let name = settings::variable(words)?;
    Ok(Command::Show(match name.as_str() {
        "databases" => Subject::Listing(Listing::Databases),
        "users" => Subject::Listing(Listing::Users),
        "grants" => Subject::Listing(Listing::Grants),
        "tokens" => Subject::Listing(Listing::Tokens),
        "sessions" => Subject::Listing(Listing::Sessions),
        "transaction_counters" => Subject::Listing(Listing::TransactionCounters),
        "commit_number" => Subject::CommitNumber,
        "session_id" => Subject::SessionId,
        _ => Subject::Variable(name),
    }))
}

fn parse_kill(words: &mut Words<'_>) -> Result<Command> {
    words.expect("SESSION")?;
    let id = words.number("a session's id, as SHOW SESSIONS gives it");
    id.map(Command::KillSession)
}

impl Command {
    /// Whether the command changes the server. No rollback could undo that, so it must run outside any transaction.
    pub fn is_change(&self) -> bool {
        matches!(self, Self::Database(_) | Self::Account(_))
    }

    /// The parameter that stands for a password, as it was written. No command has any other.
    pub fn parameter(&self) -> Option<&str> {
        match self {
            Self::Account(command) => command.parameter.as_deref(),
            _ => None,
        }
    }
}
