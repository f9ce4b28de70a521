//! The statements that the port runs itself, since they concern the connection rather than the database.

use dolerite_sql::statement::{
    self, Assignment, Classification, ConnectionCommand, Subject, Words,
};
use dolerite_sql::{Statement, Verb};

use super::calls::Calls;
use super::copy::CopyCommand;
use super::error::Result;
use super::settings::{self, Variable};

pub enum Command {
    Begin(Statement),
    Commit,
    Rollback,
    Set(Assignment),
    ResetAll,
    Show(&'static Variable),
    Copy(CopyCommand),
    Calls(Calls),
    /// A part of a trigger, which the client has cut at its semicolons.
    Piece(String),
    Connection(ConnectionCommand),
}

impl Command {
    /// Gives `None` for a statement that is the session's to run. `class` is that of `text`.
    pub fn of(text: &str, class: &Classification) -> Result<Option<Self>> {
        Ok(match (class.verb(), class.command()?) {
            (Verb::Begin, _) => Some(Self::Begin(Statement::new(text))),
            (Verb::Commit, _) => Some(Self::Commit),
            (Verb::Rollback, _) => Some(Self::Rollback),
            (Verb::Select, _) => Calls::parse(text)?.map(Self::Calls),
            (Verb::Copy, _) => {
                let mut words = Words::new(text);
                words.next();
                let copy = CopyCommand::parse(&mut words)?;
                words.end()?;
                Some(Self::Copy(copy))
            }
            (_, Some(statement::Command::Set(assignment))) => Some(Self::Set(assignment.clone())),
            (_, Some(statement::Command::ResetAll)) => Some(Self::ResetAll),
            (_, Some(statement::Command::Show(Subject::Variable(name)))) => {
                settings::find(name).map(Self::Show)
            }
            _ => class.connection_command()?.cloned().map(Self::Connection),
        })
    }
}
