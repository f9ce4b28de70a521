//! Several statements in one request: batches, whose steps have conditions, and scripts.

use dolerite_node::{Error, Statement, Values, sql};

use super::Exchange;
use super::output::{Outcome, Place};
use super::request::{Batch, Condition};
use crate::http::{Failure, Gone};

impl Exchange {
    pub(super) async fn run_batch(&mut self, batch: &Batch<'_>) -> Result<(), Gone> {
        let opening = r#"{"type":"ok","response":{"type":"batch","result":{"step_results":["#;
        self.output.json.raw(opening);
        self.run_steps(batch, Place::BatchStep).await?;
        self.output.json.raw(r#"],"step_errors":["#);
        let outcomes = std::mem::take(&mut self.output.outcomes);
        for (index, outcome) in outcomes.iter().enumerate() {
            match outcome {
                Outcome::Failed(failure) => self.output.json.separate(index).failure(failure),
                _ => self.output.json.separate(index).raw("null"),
            };
            self.flush_if_full().await?;
        }
        self.output.json.raw("]}}}");
        Ok(())
    }

    /// Leaves every step settled.
    pub(super) async fn run_steps(
        &mut self,
        batch: &Batch<'_>,
        place_of: fn(usize) -> Place,
    ) -> Result<(), Gone> {
        self.output.outcomes = batch.steps.iter().map(|_| Outcome::Skipped).collect();
        for (index, step) in batch.steps.iter().enumerate() {
            let place = place_of(index);
            let is_due = match &step.condition {
                Some(condition) => self.decide(condition).await,
                None => true,
            };
            if let Place::BatchStep(_) = place {
                let json = self.output.json.separate(index);
                json.raw(if is_due { "" } else { "null" });
            }
            if is_due {
                self.run_statement(&step.stmt, place).await?;
            }
            self.flush_if_full().await?;
        }
        self.settle().await;
        Ok(())
    }

    /// A step has not succeeded until its commit is durable.
    async fn decide(&mut self, condition: &Condition) -> bool {
        let outcomes = &self.output.outcomes;
        if condition.mentions(&|step| matches!(outcomes[step], Outcome::Unsettled)) {
            self.settle().await;
        }
        self.holds(condition)
    }

    fn holds(&self, condition: &Condition) -> bool {
        match condition {
            Condition::Ok(step) => matches!(self.output.outcomes[*step], Outcome::Succeeded),
            Condition::Error(step) => matches!(self.output.outcomes[*step], Outcome::Failed(_)),
            Condition::Not(inner) => !self.holds(inner),
            Condition::And(all) => all.iter().all(|one| self.holds(one)),
            Condition::Or(any) => any.iter().any(|one| self.holds(one)),
            Condition::IsAutocommit => self.stream.is_autocommit(),
        }
    }

    /// Nothing may run after a statement that fails, so each commit is waited for.
    pub(super) async fn run_script(&mut self, script: &str) -> Result<(), Failure> {
        let mut has_effects = false;
        for (index, sql) in sql::split(script).enumerate() {
            let statement = Statement::new(sql);
            let mut result = self.run_without_rows(&statement).await;
            if let Some(receipt) = self.stream.session.take_receipt() {
                let (durable, session) = (receipt.durable().await, &self.stream.session);
                result = (durable.inspect_err(|loss| session.note_lost_commit(loss))).and(result);
            }
            match result.map_err(Failure::from) {
                Ok(()) => {}
                Err(failure) if !has_effects => return Err(failure),
                Err(failure) => {
                    let number = index + 1;
                    return Err(failure.after_effects(&format!(
                        "this is statement {number} of the script, and what it committed before stands"
                    )));
                }
            }
            has_effects |= self.stream.is_autocommit() && may_commit(&statement);
        }
        Ok(())
    }

    async fn run_without_rows(&mut self, statement: &Statement) -> Result<(), Error> {
        let was_in_transaction = !self.stream.is_autocommit();
        let Some(cursor) = self.stream.execute(statement, &Values::new()).await? else {
            return Ok(());
        };
        let session = &mut self.stream.session;
        let mut stepped = Ok(true);
        while let Ok(true) = stepped {
            stepped = session.next_row(&cursor).map(|row| row.is_some());
        }
        session.finish(cursor);
        (stepped.map(drop)).inspect_err(|error| self.stream.note_failure(error, was_in_transaction))
    }
}

fn may_commit(statement: &Statement) -> bool {
    use dolerite_node::Verb::*;
    !matches!(
        statement.verb(),
        Select | Explain | Rollback | Set | Show | Reset
    )
}
