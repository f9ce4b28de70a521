//! What must hold whatever a Hrana client sends.

use dolerite_fuzzkit::{Check, seeds};
use dolerite_node::Values;

use super::arguments::{by_name, by_position};
use super::json::HranaJson;
use super::request::{Argument, Pipeline, Stmt, parse};

pub const REQUESTS: Check = Check {
    holds: requests,
    seeds: || {
        seeds([
            r#"{"baton":null,"requests":[{"type":"execute","stmt":{"sql":"SELECT ?","args":[
               {"type":"integer","value":"-7"},{"type":"float","value":1e999},{"type":"null"},
               {"type":"text","value":"\u00e9\n"},{"type":"blob","base64":"AP8="}]}},{"type":"close"}]}"#,
            r#"{"requests":[{"type":"batch","batch":{"steps":[{"stmt":{"sql_id":1}},{"condition":
               {"type":"and","conds":[{"type":"not","cond":{"type":"ok","step":0}}]},"stmt":{"sql":"",
               "named_args":[{"name":"a","value":{"type":"float","value":0.1}}]}}]}}]}"#,
        ])
    },
};

/// Arguments come back from a row as they were, and a refusal is JSON whatever it quotes.
fn requests(body: &[u8]) -> bool {
    let pipeline: Pipeline<'_> = match parse(body) {
        Ok(pipeline) => pipeline,
        Err(failure) => {
            let mut json = Vec::new();
            json.failure(&failure);
            let shown: serde_json::Value = serde_json::from_slice(&json).unwrap();
            assert!(shown["message"].is_string());
            return false;
        }
    };
    let batches = pipeline.requests.iter().flat_map(|one| &one.batch);
    let steps = batches.clone().flat_map(|batch| &batch.steps);
    let alone = pipeline.requests.iter().flat_map(|one| &one.stmt);
    let statements = alone.chain(steps.map(|step| &step.stmt));
    let refused = statements.filter(|statement| !round_trips(statement));
    refused.count() + batches.filter(|batch| batch.check().is_err()).count() == 0
}

fn round_trips(statement: &Stmt<'_>) -> bool {
    let (mut values, mut again) = (Values::new(), Values::new());
    let positional = statement.args.as_deref().unwrap_or_default();
    let bound = match &statement.named_args {
        Some(named) => by_name(&[Some(":a".to_owned())], positional, named, &mut values),
        None => by_position(positional, &mut values),
    };
    let mut json = Vec::new();
    json.row((&values).into()).map(drop).unwrap();
    let row: Vec<Argument<'_>> = serde_json::from_slice(&json).unwrap();
    assert!(by_position(&row, &mut again).is_ok());
    assert_eq!(again, values);
    bound.is_ok()
}
