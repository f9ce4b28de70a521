//! Lets a translation read a session's schema, which may be on another node.
//!
//! A translation cannot wait for the network, so it runs again each time that an answer has been fetched. It does not
//! wait for this node to catch up either, since the engine checks its reads before the statement runs.

use std::sync::Arc;

use dolerite_node::{Statement, Values};
use dolerite_sql::postgres::{self, Context, Given, Relations, Schema, Translation};
use dolerite_sql::statement::{Requirements, SchemaRead};
use dolerite_sql::{self as sql, Code};

use super::error::Result;
use crate::connection::Guarded;

type Query = (String, Values);

struct SessionSchema<'a> {
    session: &'a mut Guarded,
    fetched: Vec<(Query, Vec<Values>)>,
    missing: Option<Query>,
    reads: Vec<Arc<SchemaRead>>,
}

impl Schema for SessionSchema<'_> {
    fn rows(&mut self, sql: &str, parameters: &Values) -> sql::Result<Vec<Values>> {
        let is_same = |query: &Query| query.0 == sql && query.1 == *parameters;
        let rows = match self.fetched.iter().find(|(query, _)| is_same(query)) {
            Some((_, rows)) => Some(rows.clone()),
            None => self.session.query_local_schema(sql, parameters),
        };
        let Some(rows) = rows else {
            self.missing = Some((sql.to_owned(), parameters.clone()));
            return Err(sql::Error::new(
                Code::Internal,
                "the schema could not be read",
            ));
        };
        (self.reads).push(Arc::new(SchemaRead::new(sql, parameters.clone(), &rows)));
        Ok(rows)
    }

    fn reads(&mut self) -> Option<&mut Vec<Arc<SchemaRead>>> {
        Some(&mut self.reads)
    }
}

/// Gives the translation with what it has read. An outcome that no statement will carry to the engine is checked here.
pub async fn translate(
    text: &str,
    given: &[Given],
    context: Context<'_>,
    session: &mut Guarded,
    relations: &mut Relations,
) -> Result<(Translation, Vec<Arc<SchemaRead>>)> {
    let mut schema = SessionSchema {
        session,
        fetched: Vec::new(),
        missing: None,
        reads: Vec::new(),
    };
    let translation = loop {
        schema.reads.clear();
        let translation = postgres::translate(text, given, context, &mut schema, relations);
        let Some(query) = schema.missing.take() else {
            break translation.map_err(Into::into);
        };
        match Box::pin(schema.session.query_schema(&query.0, &query.1)).await {
            Ok(rows) => schema.fetched.push((query, rows)),
            Err(error) if error.is_mistake_in_statement() => break Err(error),
            Err(error) => return Err(error.into()),
        }
    };
    let reads = SchemaRead::distinct(schema.reads);
    if !reads.is_empty()
        && !translation
            .as_ref()
            .is_ok_and(|it| !it.statements.is_empty())
    {
        Box::pin(check(session, reads.clone())).await?;
    }
    Ok((translation?, reads))
}

/// Waits until this node has the schema that the session's next statement will see, and checks `reads` against it.
pub async fn check(session: &mut Guarded, reads: Vec<Arc<SchemaRead>>) -> Result<()> {
    let requirements = Requirements {
        schema: reads,
        lock: None,
    };
    let probe = Statement::translated("SELECT 1", requirements);
    Ok(session.describe(&probe).await.map(drop)?)
}
