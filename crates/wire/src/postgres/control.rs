//! Running the commands that concern the connection: blocks, variables and named cursors.

use std::sync::{Arc, LazyLock};

use dolerite_node::sql::{quote_name, quote_text};
use dolerite_node::{Scope, Statement};

use super::codec::Format;
use super::command::Command;
use super::connection::{Block, Connection};
use super::error::{PgError, Result, code};
use super::execute::{Describe, Step, stale_description};
use super::plan::Action;
use super::portal::{Portal, Record, Stage};
use super::reply::{self, tag};
use super::settings::{self, Assignments, READ_ONLY, UNTYPED_PARAMETERS};

static BEGIN: LazyLock<Statement> = LazyLock::new(|| Statement::new("BEGIN"));
static BEGIN_READ_ONLY: LazyLock<Statement> = LazyLock::new(|| Statement::new("BEGIN READ ONLY"));
static COMMIT: LazyLock<Statement> = LazyLock::new(|| Statement::new("COMMIT"));

impl Connection {
    pub async fn run_command(&mut self, portal: &mut Portal, step: Step) -> Result<()> {
        let plan = portal.plan.clone();
        let Action::Command(command) = &plan.action else {
            unreachable!("only commands are run here");
        };
        if !matches!(command, Command::Fetch { skip: false, .. }) {
            self.send_description(portal, step.describe);
            portal.stage = Stage::Complete;
        }
        let tag = match command {
            Command::Fetch { name, count, skip } => {
                let mut cursor = self.registry.take_portal(name.as_bytes())?;
                let result = Box::pin(self.fetch(&mut cursor, *count, *skip, portal, step)).await;
                self.registry
                    .put_portal(name.as_bytes(), cursor, &mut self.session)?;
                return result;
            }
            Command::Copy(copy) => {
                self.check_writable(&plan)?;
                let count = Box::pin(self.copy(copy, step.next)).await?;
                return self.complete("COPY", Some(count), step.next).await;
            }
            Command::Begin {
                statement,
                read_only,
                tag,
            } => {
                let plain = if *read_only == Some(true) {
                    &BEGIN_READ_ONLY
                } else {
                    &BEGIN
                };
                let statement = statement.as_ref().unwrap_or(plain);
                self.begin(statement, *read_only, step.next.scope(&plan))
                    .await?;
                tag
            }
            Command::Commit => self.end_block(true).await?,
            Command::Rollback => self.end_block(false).await?,
            Command::Declare {
                name,
                binary,
                query,
            } => {
                Box::pin(self.declare(name, *binary, query, portal)).await?;
                "DECLARE CURSOR"
            }
            _ => Box::pin(self.tidy_session(command)).await?,
        };
        self.complete(tag, None, step.next).await
    }

    async fn begin(
        &mut self,
        statement: &Statement,
        read_only: Option<bool>,
        scope: Scope,
    ) -> Result<()> {
        if self.block == Block::Open && statement.is_plain_begin() {
            let text = "there is already a transaction in progress";
            reply::warning(&mut self.output.bytes, code::IN_TRANSACTION, text);
        } else {
            self.perform(statement, scope).await?;
            self.follow_session();
        }
        match read_only {
            Some(read_only) => {
                self.set(READ_ONLY, Some(&read_only.to_string()), true)
                    .await
            }
            None => Ok(()),
        }
    }

    /// Returns the command tag, which is how a client learns that its COMMIT rolled back.
    async fn end_block(&mut self, commit: bool) -> Result<&'static str> {
        // If the commit fails, the block is over all the same, and the error rolls it back.
        let block = std::mem::replace(&mut self.block, Block::None);
        if block == Block::None {
            let text = "there is no transaction in progress";
            reply::warning(&mut self.output.bytes, code::NO_TRANSACTION, text);
        }
        if !commit || block == Block::Failed {
            self.roll_back();
            self.end_settings(false).await?;
            return Ok("ROLLBACK");
        }
        if block == Block::Open {
            self.registry.close_portals(&mut self.session);
            self.perform(&COMMIT, Scope::Alone).await?;
        }
        self.commit_implicit().await?;
        Ok("COMMIT")
    }

    async fn tidy_session(&mut self, command: &Command) -> Result<&'static str> {
        Ok(match command {
            Command::Set {
                name,
                value,
                local,
                tag,
            } => {
                self.set(name, value.as_deref(), *local).await?;
                tag
            }
            Command::ResetAll => {
                let current = self.settings.current().keys();
                for name in current
                    .filter(|&name| name != READ_ONLY)
                    .cloned()
                    .collect::<Vec<_>>()
                {
                    self.set(&name, None, false).await?;
                }
                "RESET"
            }
            Command::Deallocate(Some(name)) => {
                self.registry.statement(name.as_bytes())?;
                self.registry.close_statement(name.as_bytes());
                "DEALLOCATE"
            }
            Command::Deallocate(None) => {
                self.registry.close_statements(0..u64::MAX);
                "DEALLOCATE ALL"
            }
            Command::Close(Some(name)) => {
                let cursor = self.registry.take_portal(name.as_bytes())?;
                self.registry.retire(cursor, &mut self.session);
                "CLOSE CURSOR"
            }
            Command::Close(None) => {
                self.registry.close_portals(&mut self.session);
                "CLOSE CURSOR ALL"
            }
            Command::DiscardAll => {
                self.discard_all().await?;
                "DISCARD ALL"
            }
            Command::Nothing(tag) => tag,
            _ => unreachable!("the other commands have handlers of their own"),
        })
    }

    async fn discard_all(&mut self) -> Result<()> {
        if self.block != Block::None {
            let message = "DISCARD ALL cannot run inside a transaction block";
            return Err(PgError::new(code::IN_TRANSACTION, message));
        }
        self.commit_implicit().await?;
        self.registry.close_statements(0..u64::MAX);
        self.session.reset();
        self.settings.replace(Assignments::new());
        self.restore_settings(self.settings.defaults.clone()).await
    }

    pub async fn apply_startup_settings(&mut self, requested: Vec<(String, String)>) -> Result<()> {
        // Only asyncpg quotes its encoding, and it cannot send a parameter of unknown type.
        if requested
            .iter()
            .any(|(name, value)| name == "client_encoding" && value == "'utf-8'")
        {
            self.set(UNTYPED_PARAMETERS, Some("text"), false).await?;
        }
        for (name, value) in requested {
            // Drivers send their host's locale unasked, and then go by what the server announces.
            match name.to_ascii_lowercase().as_str() {
                "timezone" | "datestyle" => {}
                name => self.set(name, Some(&value), false).await?,
            }
        }
        self.end_settings(true).await?;
        self.settings.defaults = self.settings.current().clone();
        Ok(())
    }

    /// Gives a variable a value, or else the one that it had at the start.
    async fn set(&mut self, name: &str, value: Option<&str>, local: bool) -> Result<()> {
        let value = match value {
            Some(value) => Some(settings::normalize(name, value)?),
            None => self.settings.defaults.get(name).cloned(),
        };
        self.tell_engine(name, value.as_ref()).await?;
        self.settings.assign(name, value, local);
        Ok(())
    }

    async fn tell_engine(&mut self, name: &str, value: Option<&String>) -> Result<()> {
        if settings::find(name).is_some() {
            return Ok(());
        }
        let statement = Statement::new(&match value {
            Some(value) => format!("SET {} = {}", quote_name(name), quote_text(value)),
            None => format!("RESET {}", quote_name(name)),
        });
        let result = self.perform(&statement, Scope::Alone).await;
        result.map_err(|error| PgError::from(error).at(None))
    }

    /// Undoes the changes that do not outlive the transaction that has just ended.
    pub async fn end_settings(&mut self, committed: bool) -> Result<()> {
        match self.settings.end_transaction(committed) {
            Some(lasting) => Box::pin(self.restore_settings(lasting)).await,
            None => Ok(()),
        }
    }

    async fn restore_settings(&mut self, wanted: Assignments) -> Result<()> {
        let current = self.settings.current().clone();
        for name in current.keys().chain(wanted.keys()) {
            if current.get(name) != wanted.get(name) {
                self.tell_engine(name, wanted.get(name)).await?;
            }
        }
        self.settings.replace(wanted);
        Ok(())
    }

    async fn declare(
        &mut self,
        name: &str,
        binary: bool,
        query: &str,
        own: &mut Portal,
    ) -> Result<()> {
        if self.block != Block::Open {
            let message = "DECLARE CURSOR can only be used in transaction blocks";
            return Err(PgError::new(code::NO_TRANSACTION, message));
        }
        self.registry
            .vacate_portal(name.as_bytes(), &mut self.session)?;
        let plan = self.plan(query).await.map_err(|error| error.at(None))?;
        let mut cursor = Portal::new(plan.clone(), plan.shape.clone(), None);
        cursor.parameters = std::mem::take(&mut own.parameters);
        cursor.formats.extend(binary.then_some(Format::Binary));
        if let Err(error) = self.start(&mut cursor, Scope::Alone, true).await {
            self.registry.retire(cursor, &mut self.session);
            return Err(error.at(None));
        }
        self.registry
            .put_portal(name.as_bytes(), cursor, &mut self.session)
    }

    /// Moves `count` rows of `cursor` to the client, as the result of the portal `own`.
    async fn fetch(
        &mut self,
        cursor: &mut Portal,
        count: u64,
        skip: bool,
        own: &mut Portal,
        step: Step,
    ) -> Result<()> {
        if cursor.shape.is_none() {
            return Err(PgError::new(
                code::WRONG_STATE,
                "the cursor returns no rows",
            ));
        }
        if cursor.stage == Stage::Bound {
            self.start(
                cursor,
                Scope::Batch {
                    writes: cursor.plan.writes,
                },
                false,
            )
            .await?;
        }
        let shape = cursor
            .shape
            .clone()
            .expect("a shape that may not change stays");
        if skip {
            let skipped = self
                .stream(&mut cursor.rows, shape.width(), count, |_, _| Ok(()))
                .await?;
            return self.complete("MOVE", Some(skipped), step.next).await;
        }
        // A prepared FETCH outlives its cursor, whose name another query may then take.
        if own.frozen
            && !own
                .shape
                .as_ref()
                .is_some_and(|told| told.is_described_as(&shape))
        {
            return Err(stale_description());
        }
        own.shape = Some(Arc::clone(&shape));
        if step.describe == Describe::IfRows {
            own.formats.clone_from(&cursor.formats);
        }
        self.send_description(own, step.describe);
        let data_row = |row: Record<'_>, out: &mut _| shape.data_row(&row, &own.formats, out);
        let limit = step.limit.min(count - own.fetched);
        let sent = self
            .stream(&mut cursor.rows, shape.width(), limit, data_row)
            .await?;
        own.fetched += sent;
        if sent == step.limit {
            reply::bare(&mut self.output.bytes, tag::PORTAL_SUSPENDED);
            return Ok(());
        }
        self.complete("FETCH", Some(sent), step.next).await
    }
}
