//! The parts that serve one client, and the few steps that involve several of them.

use std::sync::Arc;

use dolerite_sql::postgres::Given;

use super::channel::Channel;
use super::error::{PgError, Result, code};
use super::pieces::{Origin, Outcome, Pieces};
use super::plan::Plan;
use super::planner::{Planner, Purpose, Request};
use super::portal::Portal;
use super::registry::Registry;
use super::transaction::Transaction;
use crate::connection::Guarded;

/// Each part keeps its own state private. They are fields here so that a handler can borrow several at once.
pub struct Backend<'a> {
    pub channel: Channel<'a>,
    pub transaction: Transaction,
    pub planner: Planner,
    pub registry: Registry,
    /// A `CREATE TRIGGER` that the client has cut at the semicolons of its body, as far as it has arrived.
    pub trigger_pieces: Pieces,
}

impl Backend<'_> {
    /// Plans a statement whose parameters have the `given` types.
    pub async fn plan(
        &mut self,
        text: &str,
        given: &[Given],
        purpose: Purpose,
    ) -> Result<Arc<Plan>> {
        let request = Request {
            text,
            given,
            zone: self.transaction.settings().zone(),
            purpose,
        };
        let session = self.channel.session();
        let plan = self.planner.plan(request, session).await;
        admit(session, plan)
    }

    /// Gives `text` to the trigger that is arriving in pieces, or that it begins.
    #[cold]
    pub fn take_piece(&mut self, text: &str, is_in_batch: bool) -> Result<Outcome> {
        let origin = self.origin(is_in_batch);
        self.trigger_pieces
            .take(text, origin, self.channel.output())
    }

    pub fn origin(&mut self, is_in_batch: bool) -> Origin {
        let application = self
            .transaction
            .settings()
            .defaults()
            .get("application_name");
        Origin {
            is_psql: application.is_some_and(|name| name == "psql"),
            is_in_block: self.transaction.is_in_block(),
            is_block_failed: self.channel.session().is_failed(),
            is_in_batch,
        }
    }

    pub fn check_writable(&self, plan: &Plan) -> Result<()> {
        if plan.writes && self.transaction.settings().is_read_only() {
            let message = "cannot write in a read-only transaction";
            return Err(PgError::new(code::READ_ONLY, message));
        }
        Ok(())
    }

    pub fn commit_implicit(&mut self) -> impl Future<Output = Result<()>> {
        let session = self.channel.session();
        self.transaction
            .commit_implicit(session, &mut self.registry)
    }

    pub fn put_portal(&mut self, name: &[u8], portal: Box<Portal>) -> Result<()> {
        self.registry
            .put_portal(name, portal, self.channel.session())
    }

    pub fn retire(&mut self, portal: Box<Portal>) {
        self.registry.retire(portal, self.channel.session());
    }
}

/// In a failed block, an error of planning is not reported: the rollback may have taken a table away.
pub fn admit(session: &Guarded, plan: Result<Arc<Plan>>) -> Result<Arc<Plan>> {
    match plan {
        Ok(plan) => check_not_failed(session, &plan).map(|()| plan),
        Err(_) if session.is_failed() => Err(failed_block()),
        Err(error) => Err(error),
    }
}

#[inline]
pub fn check_not_failed(session: &Guarded, plan: &Plan) -> Result<()> {
    if session.is_failed() && !plan.may_run_in_failed_block() {
        return Err(failed_block());
    }
    Ok(())
}

#[cold]
fn failed_block() -> PgError {
    let message = "current transaction is aborted, commands ignored until end of transaction block";
    PgError::new(code::IN_FAILED_TRANSACTION, message).hint("Send ROLLBACK.")
}
