//! The simple protocol: a string of statements, which run as one transaction.

use dolerite_node::{TransactionState, Values, sql, yield_now};

use super::connection::Connection;
use super::error::{Result, utf8};
use super::execute::{Describe, Next, Step};
use super::input::Frame;
use super::plan::Outlook;
use super::portal::Portal;
use super::reply::{self, tag};

/// A long script lets other clients run after this many statements.
const STATEMENTS_PER_TURN: usize = 64;

impl Connection {
    pub async fn query(&mut self, frame: Frame) -> Result<()> {
        let mut body = self.input.body(frame);
        // A COPY among the statements reads on, and so moves the input under us.
        let script = utf8(body.string()?)?.to_owned();
        body.end()?;
        self.registry.close_statement(b"");
        self.registry.close_portal(b"", &mut self.session);

        let mut statements = sql::split(&script).enumerate().peekable();
        if statements.peek().is_none() {
            reply::bare(&mut self.output.bytes, tag::EMPTY_QUERY);
        }
        // The first later statement that has an outlook, so that none is examined twice.
        let mut horizon = (0, Outlook::Ends);
        while let Some((index, text)) = statements.next() {
            let is_last = statements.peek().is_none();
            if !is_last && horizon.0 <= index && self.session.state() == TransactionState::Idle {
                let mut later = statements.clone();
                let found = later.find_map(|(index, text)| Some((index, Outlook::of(text)?)));
                horizon = found.unwrap_or((usize::MAX, Outlook::Ends));
            }
            let next = match is_last {
                true => Next::EndOfQuery,
                false => Next::Statements {
                    writes: horizon.1 == Outlook::Writes,
                },
            };
            let result = self.run_text(text, next).await;
            result.map_err(|error| error.locate(&script, text))?;
            if self.output.is_full() {
                self.flush_and_yield().await?;
            } else if (index + 1) % STATEMENTS_PER_TURN == 0 {
                yield_now().await;
            }
        }
        Ok(())
    }

    async fn run_text(&mut self, text: &str, next: Next) -> Result<()> {
        let mut literals = Values::new();
        let shared =
            self.planner
                .plan_lifted(text, &mut literals, &mut self.session, &self.settings.user);
        let (plan, literals) = match shared.await.transpose() {
            Some(shared) => (self.admit(shared)?, literals),
            None => (self.plan(text).await?, Values::new()),
        };
        let shape = plan.shape.clone();
        let mut portal = Portal::new(plan, shape, self.registry.spare_portal.take());
        let is_lifted = !literals.is_empty();
        portal.parameters = literals;
        let step = Step {
            describe: Describe::IfRows,
            limit: u64::MAX,
            next,
        };
        let result = self.run(&mut portal, step).await;
        self.registry.retire(portal, &mut self.session);
        // An offset in the template is none in the client's text.
        result.map_err(|error| if is_lifted { error.at(None) } else { error })
    }
}
