//! SQL beyond SQLite's. None of it is valid in SQLite, so reading it here takes nothing away.

mod accounts;
#[cfg(any(test, fuzzing))]
pub(crate) mod checks;
mod databases;
mod listings;
mod past;
mod sessions;
pub(crate) mod settings;
mod words;

use std::sync::Arc;
use std::time::Duration;

use crate::sql::tokens;
use crate::{
    Column, Description, Error, ErrorKind, Node, Result, Scope, Session, Statement,
    TransactionState, Value, Values, Verb,
};
use accounts::AccountCommand;
use databases::DatabaseCommand;
use listings::Listing;
use sessions::SessionCommand;
use settings::Setting;
use words::Words;

pub(crate) enum Command {
    Set(settings::Assignment),
    ResetAll,
    Show(Setting),
    ShowCommitNumber,
    BeginAsOf(dolerite_archive::Point),
    List(Listing),
    Database(DatabaseCommand),
    Account(AccountCommand),
    Sessions(SessionCommand),
}

/// What a command's result depends on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    /// Nothing that other nodes share.
    Session,
    Snapshot,
    /// The databases and accounts that there are.
    Server,
    /// It changes those.
    Leader,
}

impl Command {
    /// `None` if the statement is for SQLite.
    #[inline]
    pub fn parse(statement: &Statement) -> Result<Option<Self>> {
        match statement.verb() {
            Verb::Set | Verb::Show | Verb::Reset => Self::parse_words(statement).map(Some),
            Verb::Create | Verb::Drop | Verb::Alter | Verb::Other => Self::parse_change(statement),
            _ => Ok(None),
        }
    }

    fn parse_words(statement: &Statement) -> Result<Self> {
        let mut words = Words::new(statement.sql());
        let command = if words.skip("SET") {
            Self::Set(settings::Assignment::parse(&mut words)?)
        } else if words.skip("RESET") {
            match words.skip("ALL") {
                true => Self::ResetAll,
                false => Self::Set(Setting::parse(&mut words)?.to_default()),
            }
        } else if words.skip_all(&["SHOW", "SESSIONS"]) {
            Self::Sessions(SessionCommand::Show)
        } else if words.skip_all(&["SHOW", "session_id"]) {
            Self::Sessions(SessionCommand::ShowOwnId)
        } else {
            words.expect("SHOW")?;
            match words.skip("commit_number") {
                true => Self::ShowCommitNumber,
                false => match Listing::parse(&mut words) {
                    Some(listing) => Self::List(listing),
                    None => Self::Show(Setting::parse(&mut words)?),
                },
            }
        };
        words.expect_end().map(|()| command)
    }

    fn parse_change(statement: &Statement) -> Result<Option<Self>> {
        let words = &mut Words::new(statement.sql());
        let command = if words.skip_all(&["CREATE", "DATABASE"]) {
            Self::Database(DatabaseCommand::parse_create(words)?)
        } else if words.skip_all(&["ALTER", "DATABASE"]) {
            Self::Database(DatabaseCommand::parse_alter(words)?)
        } else if words.skip_all(&["DROP", "DATABASE"]) {
            Self::Database(DatabaseCommand::parse_drop(words)?)
        } else if words.skip_all(&["CREATE", "USER"]) {
            Self::Account(AccountCommand::parse_create_user(words)?)
        } else if words.skip_all(&["ALTER", "USER"]) {
            Self::Account(AccountCommand::parse_alter_user(words)?)
        } else if words.skip_all(&["DROP", "USER"]) {
            Self::Account(AccountCommand::parse_drop_user(words)?)
        } else if words.skip_all(&["CREATE", "TOKEN"]) {
            Self::Account(AccountCommand::parse_create_token(words)?)
        } else if words.skip_all(&["DROP", "TOKEN"]) {
            Self::Account(AccountCommand::parse_drop_token(words)?)
        } else if words.skip("GRANT") {
            Self::Account(AccountCommand::parse_grant(words, false)?)
        } else if words.skip("REVOKE") {
            Self::Account(AccountCommand::parse_grant(words, true)?)
        } else if words.skip("KILL") {
            Self::Sessions(SessionCommand::parse_kill(words)?)
        } else if words.skip("BEGIN")
            && let Some(point) = past::parse_begin(words)?
        {
            Self::BeginAsOf(point)
        } else {
            return Ok(None);
        };
        words.expect_end().map(|()| Some(command))
    }

    /// Whether it changes the server, which no rollback could undo.
    fn is_change(&self) -> bool {
        matches!(self, Self::Database(_) | Self::Account(_))
    }

    /// Whether a later leader finishes it, whatever its client is told.
    pub fn is_taken_up_again(&self) -> bool {
        matches!(self, Self::Database(DatabaseCommand::Move { .. }))
    }

    pub fn reach(&self) -> Reach {
        match self {
            Self::Set(_) | Self::ResetAll | Self::Show(_) => Reach::Session,
            Self::List(Listing::TransactionCounters) => Reach::Session,
            Self::Sessions(SessionCommand::ShowOwnId) => Reach::Session,
            Self::ShowCommitNumber | Self::BeginAsOf(_) => Reach::Snapshot,
            Self::List(_) | Self::Sessions(_) => Reach::Server,
            Self::Database(_) | Self::Account(_) => Reach::Leader,
        }
    }

    fn parameter(&self) -> Option<&str> {
        match self {
            Self::Account(command) => command.parameter.as_deref(),
            _ => None,
        }
    }

    pub fn description(&self, node: &Node) -> Arc<Description> {
        let columns: &[(&str, &str)] = match self {
            Self::Set(_) | Self::ResetAll | Self::Database(_) | Self::BeginAsOf(_) => &[],
            Self::List(listing) => listing.columns(node),
            Self::Account(command) => command.columns(),
            Self::Sessions(command) => command.columns(),
            Self::Show(setting) => &[(setting.name(), "TEXT")],
            Self::ShowCommitNumber => &[("commit_number", "INTEGER")],
        };
        let column = |(name, declared_type): &(&str, &str)| Column {
            name: (*name).to_owned(),
            declared_type: Some((*declared_type).to_owned()),
        };
        let named = |parameter: &str| (parameter != "?").then(|| parameter.to_owned());
        Arc::new(Description {
            columns: columns.iter().map(column).collect(),
            parameters: Vec::from_iter(self.parameter().map(named)),
            read_only: !self.is_change(),
            ..Description::default()
        })
    }

    pub async fn run(self, session: &mut Session, parameters: &Values) -> Result<Vec<Values>> {
        let (needed, given) = (usize::from(self.parameter().is_some()), parameters.len());
        if needed != given {
            let message =
                format!("the statement has {needed} parameters, but {given} values were given");
            return Err(Error::new(ErrorKind::Parameters, message));
        }
        if self.is_change() {
            leave_transaction(session).await?;
        }
        let limit = session.engine.settings.statement_timeout;
        let one = |value: Value<'_>| vec![Values::from_iter([value])];
        match self {
            Self::List(listing) => return listing.rows(session.node(), &session.identity),
            Self::Database(command) => within(limit, command.run(session)).await?,
            Self::Account(command) => return within(limit, command.run(session, parameters)).await,
            Self::Sessions(command) => return command.run(session),
            Self::BeginAsOf(point) => past::begin(session, point).await?,
            Self::Set(assignment) => {
                assignment.apply(&mut session.engine, &mut session.saved_settings)?
            }
            Self::ResetAll => session.saved_settings.reset_all(&mut session.engine),
            Self::Show(setting) => {
                let shown = setting.show(&session.engine.settings);
                return Ok(one(Value::Text(shown.as_bytes())));
            }
            Self::ShowCommitNumber => {
                let number = session.engine.commit_number().await?;
                return Ok(one(Value::Integer(number as i64)));
            }
        }
        Ok(Vec::new())
    }
}

/// Stops waiting for a change to the server at a `statement_timeout` of `limit`. The change goes on.
async fn within<T>(limit: Duration, change: impl Future<Output = Result<T>>) -> Result<T> {
    /// A wait that knows that nothing was done gets to say so first.
    const SLACK: Duration = Duration::from_millis(250);
    if limit.is_zero() {
        return change.await;
    }
    crate::timeout(limit + SLACK, change)
        .await
        .unwrap_or_else(|| {
            let message =
                "the change did not finish within the statement timeout, and may yet do so";
            Err(Error::new(ErrorKind::OutcomeUnknown, message))
        })
}

/// Whether it cannot be part of a transaction.
pub fn runs_alone(statement: &Statement) -> bool {
    let is_change = || matches!(Command::parse(statement), Ok(Some(one)) if one.is_change());
    statement.runs_alone() || is_change()
}

/// Whether the implicit transaction of the statements before it has to end first.
#[inline]
pub(crate) fn ends_batch(statement: &Statement) -> bool {
    let is_as_of = || matches!(Command::parse(statement), Ok(Some(Command::BeginAsOf(_))));
    runs_alone(statement) || is_as_of()
}

/// For a statement that [`ends_batch`], after writes. Committing those would leave them behind if the request
/// then failed. The exception is the common `DELETE …; VACUUM`, where nothing follows that could be wrong.
pub(crate) fn check_may_commit_for(statement: &Statement, scope: Scope) -> Result<()> {
    let is_bare_vacuum = tokens(statement.sql()).all(|token| token.is_any(&["VACUUM", ";"]));
    if is_bare_vacuum && scope == Scope::Alone {
        return Ok(());
    }
    let message = "this statement cannot run inside a transaction, and the writes before it in this request \
                   have begun one; put COMMIT before it, or send it on its own";
    Err(Error::new(ErrorKind::InTransaction, message))
}

/// The statements before it in a batch end their transaction first, and give up the turn to write.
pub(crate) async fn leave_transaction(session: &mut Session) -> Result<()> {
    if session.state() == TransactionState::Explicit {
        let message = "databases, users, grants and tokens cannot be changed inside a transaction";
        return Err(Error::new(ErrorKind::InTransaction, message));
    }
    settle_batch(session).await
}

pub(crate) async fn settle_batch(session: &mut Session) -> Result<()> {
    let committed = session.commit_batch().await;
    // If they are lost, the client is told that nothing was done, so this must not have been either.
    session.take_receipt().unwrap_or_default().durable().await?;
    committed
}
