//! Transactions as PostgreSQL's clients know them, and the variables that change with them.
//!
//! Everything up to a ReadyForQuery is one implicit transaction, unless BEGIN opens a block. After an error in
//! a block, the session refuses all work until the block is rolled back.

use std::sync::LazyLock;

use dolerite_node::sql::{quote_name, quote_text};
use dolerite_node::{Scope, Statement, TransactionState, Values, Verb};

use super::channel::Channel;
use super::error::{PgError, Result, code};
use super::registry::Registry;
use super::reply;
use super::settings::{self, Assignments, READ_ONLY, ROLE, Settings, UNTYPED_PARAMETERS};
use crate::connection::Guarded;

static BEGIN: LazyLock<Statement> = LazyLock::new(|| Statement::new("BEGIN"));
static COMMIT: LazyLock<Statement> = LazyLock::new(|| Statement::new("COMMIT"));

pub struct Transaction {
    settings: Settings,
    /// Whether the client takes itself to be in a block. An error can end the session's transaction, and the
    /// block must then be failed all the same.
    is_in_block: bool,
    /// Whether the session's transaction was begun with `BEGIN READ ONLY`.
    began_read_only: bool,
    has_run_query: bool,
}

impl Transaction {
    pub fn new(user: String) -> Self {
        Self {
            settings: Settings::new(user),
            is_in_block: false,
            began_read_only: false,
            has_run_query: false,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn is_in_block(&self) -> bool {
        self.is_in_block
    }

    /// Ends a request, with the variables that it has changed and the transaction's status.
    pub fn ready(&mut self, channel: &mut Channel<'_>, of_pieces: Option<u8>) {
        self.settings.announce_changes(channel.output());
        let status = match self.is_in_block {
            false => b'I',
            true if channel.session().is_failed() => b'E',
            true => b'T',
        };
        channel.ready(of_pieces.unwrap_or(status));
    }

    /// Call it after a statement has started. SQLite's SAVEPOINT and RELEASE open and close blocks too.
    #[inline]
    pub fn record_statement(&mut self, session: &Guarded, statement: &Statement) {
        use Verb::*;
        let verb = statement.verb();
        if verb.is_about_savepoint() {
            self.settings.follow_savepoints(statement);
        }
        self.is_in_block = session.state() == TransactionState::Explicit;
        self.has_run_query |= !matches!(verb, Begin | Savepoint | Release | RollbackTo | Show);
    }

    pub async fn begin(
        &mut self,
        channel: &mut Channel<'_>,
        statement: &Statement,
        scope: Scope,
    ) -> Result<()> {
        let begin = statement.begin();
        let (session, output) = channel.session_and_output();
        if self.is_in_block && begin.is_plain() {
            let text = "there is already a transaction in progress";
            reply::warning(output, code::IN_TRANSACTION, text);
        } else {
            session.run(statement, &Values::new(), scope).await?;
            self.record_statement(session, statement);
            self.began_read_only = begin.is_read_only();
        }
        match begin.read_only {
            Some(true) => self.set(session, READ_ONLY, Some("on"), true).await,
            Some(false) => self.set(session, READ_ONLY, Some("off"), true).await,
            None => Ok(()),
        }
    }

    /// Makes a block in which nothing has run one that takes the write lock only at its commit.
    pub async fn make_concurrent(&mut self, session: &mut Guarded) -> Result<()> {
        if self.is_in_block && !self.has_run_query && !session.has_savepoints() {
            let begin = Statement::new("BEGIN CONCURRENT");
            session
                .run(&begin, &Values::new(), Scope::Autocommit)
                .await?;
            self.has_run_query = true;
        }
        Ok(())
    }

    /// Returns the command tag, which is how a client learns that its COMMIT rolled back.
    pub async fn end_block(
        &mut self,
        channel: &mut Channel<'_>,
        registry: &mut Registry,
        commit: bool,
    ) -> Result<&'static str> {
        let (session, output) = channel.session_and_output();
        // If the commit fails, the block is over all the same, and the error rolls it back.
        let was_in_block = std::mem::take(&mut self.is_in_block);
        if !was_in_block {
            let text = "there is no transaction in progress";
            reply::warning(output, code::NO_TRANSACTION, text);
        }
        if !commit || session.is_failed() {
            self.roll_back(session, registry).await?;
            return Ok("ROLLBACK");
        }
        if was_in_block {
            registry.close_portals(session);
            session
                .run(&COMMIT, &Values::new(), Scope::Autocommit)
                .await?;
        }
        self.commit_implicit(session, registry).await?;
        Ok("COMMIT")
    }

    /// Commits what has run outside a block.
    pub async fn commit_implicit(
        &mut self,
        session: &mut Guarded,
        registry: &mut Registry,
    ) -> Result<()> {
        if self.is_in_block {
            return Ok(());
        }
        registry.close_portals(session);
        if session.state() == TransactionState::Implicit {
            session.commit_implicit().await?;
        }
        self.end(session, true).await
    }

    /// After an error, rolls back an implicit transaction, or fails a block.
    pub async fn fail(&mut self, session: &mut Guarded, registry: &mut Registry) -> Result<()> {
        if !self.is_in_block {
            return self.roll_back(session, registry).await;
        }
        // With no savepoint to return to, the session rolls back at once and gives up the write lock.
        if !session.has_savepoints() {
            registry.close_portals(session);
            session.release_transaction_locks();
        }
        session.fail_transaction();
        Ok(())
    }

    async fn roll_back(&mut self, session: &mut Guarded, registry: &mut Registry) -> Result<()> {
        registry.close_portals(session);
        session.rollback();
        self.end(session, false).await
    }

    /// Undoes the changes of variables that do not outlive the transaction.
    async fn end(&mut self, session: &mut Guarded, committed: bool) -> Result<()> {
        session.release_transaction_locks();
        self.has_run_query = false;
        self.began_read_only = false;
        match self.settings.end_transaction(committed) {
            Some(lasting) => Box::pin(self.restore_settings(session, lasting)).await,
            None => Ok(()),
        }
    }

    /// Applies the variables of the startup message, makes them the defaults, and announces them.
    pub async fn apply_startup_settings(
        &mut self,
        channel: &mut Channel<'_>,
        requested: Vec<(String, String)>,
    ) -> Result<()> {
        let (session, output) = channel.session_and_output();
        // Only asyncpg quotes its encoding, and it cannot send a parameter of unknown type.
        let is_asyncpg = |(name, value): &(_, _)| name == "client_encoding" && value == "'utf-8'";
        if requested.iter().any(is_asyncpg) {
            self.set(session, UNTYPED_PARAMETERS, Some("text"), false)
                .await?;
        }
        for (name, value) in requested {
            // Drivers send their host's style of dates unasked, and then go by what the server announces.
            match name.to_ascii_lowercase().as_str() {
                "datestyle" if settings::normalize(&name, &value).is_err() => {}
                name => self.set(session, name, Some(&value), false).await?,
            }
        }
        self.end(session, true).await?;
        self.settings.make_defaults();
        self.settings.announce_all(output);
        Ok(())
    }

    /// Gives a variable a value, or else its default.
    pub async fn set(
        &mut self,
        session: &mut Guarded,
        name: &str,
        value: Option<&str>,
        is_local: bool,
    ) -> Result<()> {
        let value = match value {
            Some(value) if name == ROLE => Some(self.settings.check_role(value)?),
            Some(value) => Some(settings::normalize(name, value)?),
            None => self.settings.defaults().get(name).cloned(),
        };
        if name == READ_ONLY && value.as_deref() == Some("off") && self.settings.is_read_only() {
            Box::pin(self.allow_writes(session)).await?;
        }
        set_in_session(session, name, value.as_ref()).await?;
        self.settings.assign(name, value, is_local);
        Ok(())
    }

    /// As in PostgreSQL, a read-only transaction can become read-write only before it has done anything.
    async fn allow_writes(&mut self, session: &mut Guarded) -> Result<()> {
        let refusal = if session.has_savepoints() {
            "cannot set transaction read-write mode inside a read-only transaction"
        } else if self.has_run_query {
            "transaction read-write mode must be set before any query"
        } else {
            if std::mem::take(&mut self.began_read_only) {
                self.restart_as_read_write(session).await?;
            }
            return Ok(());
        };
        Err(PgError::new(code::IN_TRANSACTION, refusal))
    }

    /// The session cannot change a transaction's mode, but one that is still empty can be begun again.
    async fn restart_as_read_write(&mut self, session: &mut Guarded) -> Result<()> {
        for statement in [&*COMMIT, &*BEGIN] {
            session
                .run(statement, &Values::new(), Scope::Autocommit)
                .await?;
        }
        Ok(())
    }

    pub async fn reset_all(&mut self, session: &mut Guarded) -> Result<()> {
        let mut names: Vec<_> = self.settings.current().keys().cloned().collect();
        names.retain(|name| name != READ_ONLY);
        for name in names {
            self.set(session, &name, None, false).await?;
        }
        Ok(())
    }

    /// Returns the session to the state in which it started, for DISCARD ALL.
    pub async fn discard_session(&mut self, session: &mut Guarded) -> Result<()> {
        session.reset();
        self.settings.replace(Assignments::new());
        let defaults = self.settings.defaults().clone();
        self.restore_settings(session, defaults).await
    }

    async fn restore_settings(&mut self, session: &mut Guarded, wanted: Assignments) -> Result<()> {
        let current = self.settings.current();
        for name in current.keys().chain(wanted.keys()) {
            if current.get(name) != wanted.get(name) {
                set_in_session(session, name, wanted.get(name)).await?;
            }
        }
        self.settings.replace(wanted);
        Ok(())
    }
}

/// Passes a variable on to the session, unless it is one of PostgreSQL's own.
async fn set_in_session(session: &mut Guarded, name: &str, value: Option<&String>) -> Result<()> {
    if settings::find(name).is_some() {
        return Ok(());
    }
    let statement = Statement::new(&match value {
        Some(value) => format!("SET {} = {}", quote_name(name), quote_text(value)),
        None => format!("RESET {}", quote_name(name)),
    });
    let ran = session
        .run(&statement, &Values::new(), Scope::Autocommit)
        .await;
    ran.map(drop).map_err(|error| PgError::from(error).at(None))
}
