//! Runs the server's own SQL commands, such as `SET`, `CREATE DATABASE` and `GRANT`, which the `sql` crate has read.
//! Each command checks its user's rights itself.

mod accounts;
mod databases;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod listings;
mod past;
mod sessions;
pub(crate) mod settings;

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use dolerite_engine::sql::statement::{Command, Listing, Subject};
use dolerite_engine::{
    Column, Description, Error, ErrorKind, Result, Scope, Statement, Value, Values,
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
use settings::{SavedSettings, Setting};

/// What one of the server's own commands, such as `SHOW` or `CREATE USER`, touches. That decides where it runs
/// in a cluster.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CommandKind {
    /// The command needs nothing that other nodes share, and runs on the session's own node.
    SessionOnly,
    /// The command reads the session's database, as a query does.
    ReadsDatabase,
    /// The command reads the databases and accounts that there are, behind shard 0's read barrier.
    ReadsSystemShard,
    /// The command changes the databases or the accounts, and runs on the leader of shard 0.
    WritesSystemShard,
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

impl CommandKind {
    pub fn of(command: &Command) -> Self {
        use Command::*;
        match command {
            Show(Subject::CommitNumber) | BeginAsOf(_) => Self::ReadsDatabase,
            Show(Subject::Listing(Listing::TransactionCounters)) => Self::SessionOnly,
            Show(Subject::Listing(_)) | KillSession(_) => Self::ReadsSystemShard,
            Set(_) | ResetAll | Show(_) => Self::SessionOnly,
            Database(_) | Account(_) => Self::WritesSystemShard,
        }
    }
}

pub(crate) fn describe(command: &Command, commands: &Commands) -> Result<Arc<Description>> {
    let columns: &[(&str, &str)] = match command {
        Command::Account(command) => accounts::columns(command),
        Command::Show(Subject::Listing(listing)) => {
            listings::columns(*listing, commands.view.is_sharded())
        }
        Command::Show(Subject::Variable(name)) => &[(Setting::named(name)?.name(), "TEXT")],
        Command::Show(Subject::CommitNumber) => &[("commit_number", "INTEGER")],
        Command::Show(Subject::SessionId) => &[("session_id", "INTEGER")],
        _ => &[],
    };
    let column = |(name, declared_type): &(&str, &str)| Column {
        name: (*name).to_owned(),
        declared_type: Some((*declared_type).to_owned()),
    };
    let named = |parameter: &str| (parameter != "?").then(|| parameter.to_owned());
    Ok(Arc::new(Description {
        columns: columns.iter().map(column).collect(),
        parameters: Vec::from_iter(command.parameter().map(named)),
        read_only: !command.is_change(),
        ..Description::default()
    }))
}

/// The caller must first have ended the session's transaction if [`ends_implicit_transaction`] says so.
pub(crate) async fn run(
    command: &Command,
    context: Context<'_>,
    parameters: &Values,
) -> Result<Vec<Values>> {
    let needed = usize::from(command.parameter().is_some());
    let given = parameters.len();
    if needed != given {
        let message =
            format!("the statement has {needed} parameters, but {given} values were given");
        return Err(Error::new(ErrorKind::Parameters, message));
    }
    let limit = context.engine.settings.statement_timeout;
    match command {
        Command::Show(subject) => return show(subject, context).await,
        Command::Account(command) => {
            return within(limit, accounts::run(command, context, parameters)).await;
        }
        Command::Database(command) => within(limit, databases::run(command, context)).await?,
        Command::KillSession(id) => sessions::kill(*id, &context)?,
        Command::BeginAsOf(as_of) => past::begin(context, as_of).await?,
        Command::Set(it) => settings::assign(it, context.engine, context.saved_settings)?,
        Command::ResetAll => context.saved_settings.reset_all(context.engine),
    }
    Ok(Vec::new())
}

async fn show(subject: &Subject, context: Context<'_>) -> Result<Vec<Values>> {
    let one = |value: Value<'_>| Ok(vec![Values::from_iter([value])]);
    match subject {
        Subject::Listing(listing) => listings::rows(*listing, &context),
        Subject::CommitNumber => one(integer(context.engine.commit_number().await?)),
        Subject::SessionId => one(Value::Integer(context.session_id as i64)),
        Subject::Variable(name) => {
            let shown = Setting::named(name)?.show(&context.engine.settings);
            one(Value::Text(shown.as_bytes()))
        }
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

/// Whether the implicit transaction of the statements before `statement` has to end first.
#[inline]
pub(crate) fn ends_implicit_transaction(statement: &Statement) -> bool {
    statement.runs_alone() || matches!(statement.command(), Ok(Some(Command::BeginAsOf(_))))
}

/// Refuses a statement that [`ends_implicit_transaction`] after writes, since committing those would leave them behind if the request
/// then failed. The exception is the common `DELETE …; VACUUM`, where nothing follows that could be wrong.
pub(crate) fn check_may_commit_for(statement: &Statement, scope: Scope) -> Result<()> {
    if statement.is_bare_vacuum() && scope == Scope::Autocommit {
        return Ok(());
    }
    let message = "this statement cannot run inside a transaction, and the writes before it in this request \
                   have begun one; put COMMIT before it, or send it on its own";
    Err(Error::new(ErrorKind::InTransaction, message))
}
