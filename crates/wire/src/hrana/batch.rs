//! Several statements in one request: batches, whose steps have conditions, and scripts.

use dolerite_node::{Statement, sql};

use super::json::HranaJson;
use super::request::{Batch, Condition};
use super::results::{Outcome, Place};
use super::statement::Runner;
use crate::connection::Interrupted;
use crate::http::Failure;
use crate::json::Json;

pub(super) async fn run(runner: &mut Runner<'_>, batch: &Batch<'_>) -> Result<(), Interrupted> {
    let opening = r#"{"type":"ok","response":{"type":"batch","result":{"step_results":["#;
    runner.connection.output().raw(opening);
    run_steps(runner, batch, Place::BatchStep).await?;
    runner.connection.output().raw(r#"],"step_errors":["#);
    let outcomes = std::mem::take(&mut runner.connection.protocol().outcomes);
    for (index, outcome) in outcomes.iter().enumerate() {
        let json = runner.connection.output().separate(index);
        match outcome {
            Outcome::Failed(failure) => json.failure(failure),
            _ => json.raw("null"),
        };
        runner.flush_if_full().await?;
    }
    runner.connection.output().raw("]}}}");
    Ok(())
}

/// When this returns, the outcome of every step is final.
pub(super) async fn run_steps(
    runner: &mut Runner<'_>,
    batch: &Batch<'_>,
    place_of: fn(usize) -> Place,
) -> Result<(), Interrupted> {
    runner.connection.protocol().outcomes = vec![Outcome::Skipped; batch.steps.len()];
    // The outcomes of the steps before this index are final.
    let mut final_steps = 0;
    for (index, step) in batch.steps.iter().enumerate() {
        let place = place_of(index);
        let mut is_due = true;
        if let Some(condition) = &step.condition {
            // A step has not succeeded until its commit is durable (invariant 1).
            let outcomes = &runner.connection.protocol().outcomes;
            let is_held =
                |step: usize| step >= final_steps && matches!(outcomes[step], Outcome::Held);
            if condition.mentions(&is_held) {
                runner.connection.wait_until_durable().await?;
                final_steps = index;
            }
            is_due = holds(runner, condition);
        }
        if let Place::BatchStep(_) = place {
            let json = runner.connection.output().separate(index);
            json.raw(if is_due { "" } else { "null" });
        }
        if is_due {
            runner.run_statement(&step.stmt, place).await?;
        }
        runner.flush_if_full().await?;
    }
    runner.connection.wait_until_durable().await
}

fn holds(runner: &mut Runner<'_>, condition: &Condition) -> bool {
    let outcomes = &runner.connection.protocol().outcomes;
    match condition {
        Condition::Ok(step) => matches!(outcomes[*step], Outcome::Held | Outcome::Succeeded),
        Condition::Error(step) => matches!(outcomes[*step], Outcome::Failed(_)),
        Condition::Not(inner) => !holds(runner, inner),
        Condition::And(all) => all.iter().all(|one| holds(runner, one)),
        Condition::Or(any) => any.iter().any(|one| holds(runner, one)),
        Condition::IsAutocommit => runner.is_autocommit(),
    }
}

/// Nothing may run after a statement that fails, so each commit is waited for.
pub(super) async fn run_script(runner: &mut Runner<'_>, script: &str) -> Result<(), Failure> {
    let mut has_effects = false;
    for (index, sql) in sql::split(script).enumerate() {
        let statement = Statement::new(sql);
        let mut result = runner.run_for_effect(&statement).await;
        let connection = &mut *runner.connection;
        if connection.is_reply_held()
            && let Err(Interrupted::CommitLost(loss)) = connection.wait_until_durable().await
        {
            result = Err(loss);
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
        has_effects |= runner.is_autocommit() && may_commit(&statement);
    }
    Ok(())
}

fn may_commit(statement: &Statement) -> bool {
    use dolerite_node::Verb::*;
    !matches!(
        statement.verb(),
        Select | Explain | Rollback | Set | Show | Reset
    )
}
