//! The server's own SQL commands, such as `SET`, `CREATE DATABASE` and `GRANT`. None of them is valid in SQLite, so
//! parsing them here first takes nothing away. Each command checks its user's rights itself.

mod accounts;
mod databases;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod listings;
mod past;
mod sessions;
pub(crate) mod settings;
mod words;

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use dolerite_engine::sql::tokens;
use dolerite_engine::{
    Column, Description, Error, ErrorKind, Result, Scope, Statement, Value, Values, Verb,
};
use dolerite_platform::clock;

use crate::accounts::{AccountManager, Accounts};
use crate::catalog::Catalog;
use crate::clients::Clients;
use crate::cluster_view::ClusterView;
use crate::history::History;
use crate::identity::Identity;
use crate::schema::integer;
use crate::transfer::Transfers;
use accounts::AccountCommand;
use databases::DatabaseCommand;
use listings::Listing;
use sessions::SessionCommand;
use settings::{SavedSettings, Setting};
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

/// What a command depends on, which decides where it runs in a cluster.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dependency {
    /// The command needs nothing that other nodes share, and runs on the session's own node.
    Session,
    /// The command reads the session's database, as a query does.
    Snapshot,
    /// The command reads the databases and accounts that there are, behind shard 0's read barrier.
    Server,
    /// The command changes the databases or the accounts, and runs on the leader of shard 0.
    Leader,
}

/// The components that commands act on. A node has one of these.
pub(crate) struct Commands {
    pub view: Arc<ClusterView>,
    pub clients: Arc<Clients>,
    pub accounts: Arc<Accounts>,
    pub account_manager: AccountManager,
    pub history: Arc<History>,
    pub catalog: Arc<Catalog>,
    pub transfers: Arc<Transfers>,
    pub before_grant: Arc<dyn BeforeGrant>,
}

/// Lets a service that creates its database on first use do so when that database is granted.
pub(crate) trait BeforeGrant: Send + Sync {
    fn prepare<'a>(
        &'a self,
        database: &'a str,
    ) -> Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>>;
}

/// The parts of a session that a command may use.
pub(crate) struct Context<'a> {
    pub commands: &'a Commands,
    pub engine: &'a mut dolerite_engine::Session,
    /// Creating the server's first user changes the session's identity.
    pub identity: &'a mut Identity,
    pub session_id: u64,
    pub saved_settings: &'a mut SavedSettings,
}

/// The name and the declared type of each column of a result.
type Columns = &'static [(&'static str, &'static str)];

impl Command {
    /// Gives `None` if the statement is for SQLite.
    #[inline]
    pub fn parse(statement: &Statement) -> Result<Option<Self>> {
        match statement.verb() {
            Verb::Set | Verb::Show | Verb::Reset => Self::parse_set_or_show(statement).map(Some),
            Verb::Create | Verb::Drop | Verb::Alter | Verb::Other => Self::parse_change(statement),
            _ => Ok(None),
        }
    }

    fn parse_set_or_show(statement: &Statement) -> Result<Self> {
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

    /// Whether the command changes the server. No rollback could undo that, so it must run outside any transaction.
    pub fn is_change(&self) -> bool {
        matches!(self, Self::Database(_) | Self::Account(_))
    }

    /// Whether the command is `BEGIN AS OF`, before which an implicit transaction must have ended.
    pub fn begins_in_past(&self) -> bool {
        matches!(self, Self::BeginAsOf(_))
    }

    /// Whether a later leader finishes the command, whatever its client is told.
    pub fn is_resumed_by_next_leader(&self) -> bool {
        matches!(self, Self::Database(DatabaseCommand::Move { .. }))
    }

    pub fn dependency(&self) -> Dependency {
        match self {
            Self::Set(_) | Self::ResetAll | Self::Show(_) => Dependency::Session,
            Self::List(Listing::TransactionCounters) => Dependency::Session,
            Self::Sessions(SessionCommand::ShowOwnId) => Dependency::Session,
            Self::ShowCommitNumber | Self::BeginAsOf(_) => Dependency::Snapshot,
            Self::List(_) | Self::Sessions(_) => Dependency::Server,
            Self::Database(_) | Self::Account(_) => Dependency::Leader,
        }
    }

    fn parameter(&self) -> Option<&str> {
        match self {
            Self::Account(command) => command.parameter.as_deref(),
            _ => None,
        }
    }

    pub fn description(&self, commands: &Commands) -> Arc<Description> {
        let columns: &[(&str, &str)] = match self {
            Self::Set(_) | Self::ResetAll | Self::Database(_) | Self::BeginAsOf(_) => &[],
            Self::List(listing) => listing.columns(commands.view.is_sharded()),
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

    /// The caller must first have ended the session's transaction if [`ends_implicit_transaction`] says so.
    pub async fn run(self, context: Context<'_>, parameters: &Values) -> Result<Vec<Values>> {
        let needed = usize::from(self.parameter().is_some());
        let given = parameters.len();
        if needed != given {
            let message =
                format!("the statement has {needed} parameters, but {given} values were given");
            return Err(Error::new(ErrorKind::Parameters, message));
        }
        let limit = context.engine.settings.statement_timeout;
        let one = |value: Value<'_>| vec![Values::from_iter([value])];
        match self {
            Self::List(listing) => return listing.rows(context.commands, context.identity),
            Self::Database(command) => within(limit, command.run(context)).await?,
            Self::Account(command) => return within(limit, command.run(context, parameters)).await,
            Self::Sessions(command) => return command.run(&context),
            Self::BeginAsOf(point) => past::begin(context, point).await?,
            Self::Set(assignment) => assignment.apply(context.engine, context.saved_settings)?,
            Self::ResetAll => context.saved_settings.reset_all(context.engine),
            Self::Show(setting) => {
                let shown = setting.show(&context.engine.settings);
                return Ok(one(Value::Text(shown.as_bytes())));
            }
            Self::ShowCommitNumber => {
                let number = context.engine.commit_number().await?;
                return Ok(one(integer(number)));
            }
        }
        Ok(Vec::new())
    }
}

/// Stops waiting for a change to the server at a `statement_timeout` of `limit`. The change goes on.
async fn within<T>(limit: Duration, change: impl Future<Output = Result<T>>) -> Result<T> {
    /// A wait inside the change that times out knows that nothing was done, so it gets to report that first.
    const SLACK: Duration = Duration::from_millis(250);
    if limit.is_zero() {
        return change.await;
    }
    let outcome = clock::timeout(limit + SLACK, change).await;
    outcome.unwrap_or_else(|| {
        let message = "the change did not finish within the statement timeout, and may yet do so";
        Err(Error::new(ErrorKind::OutcomeUnknown, message))
    })
}

/// Whether `statement` cannot be part of a transaction.
pub fn runs_alone(statement: &Statement) -> bool {
    let is_change = || matches!(Command::parse(statement), Ok(Some(one)) if one.is_change());
    statement.runs_alone() || is_change()
}

/// Whether the implicit transaction of the statements before `statement` has to end first.
#[inline]
pub(crate) fn ends_implicit_transaction(statement: &Statement) -> bool {
    let is_as_of = || matches!(Command::parse(statement), Ok(Some(one)) if one.begins_in_past());
    runs_alone(statement) || is_as_of()
}

/// Refuses a statement that [`ends_implicit_transaction`] after writes, since committing those would leave them behind if the request
/// then failed. The exception is the common `DELETE …; VACUUM`, where nothing follows that could be wrong.
pub(crate) fn check_may_commit_for(statement: &Statement, scope: Scope) -> Result<()> {
    let is_bare_vacuum = tokens(statement.sql()).all(|token| token.is_any(&["VACUUM", ";"]));
    if is_bare_vacuum && scope == Scope::Autocommit {
        return Ok(());
    }
    let message = "this statement cannot run inside a transaction, and the writes before it in this request \
                   have begun one; put COMMIT before it, or send it on its own";
    Err(Error::new(ErrorKind::InTransaction, message))
}
