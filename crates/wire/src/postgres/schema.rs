//! Lets a translation read a session's schema, which may be on another node.
//!
//! A translation cannot wait for the network, so it runs again each time that an answer has been fetched.

use dolerite_node::{Error, Values};
use dolerite_sql::postgres::{self, Context, Given, Relations, Schema, Translation};
use dolerite_sql::{self as sql, Code};

use super::error::Result;
use crate::connection::Guarded;

type Query = (String, Values);

struct SessionSchema<'a> {
    session: &'a mut Guarded,
    fetched: Vec<(Query, Vec<Values>)>,
    interruption: Option<Interruption>,
}

enum Interruption {
    Missing(Query),
    Failed(Error),
}

impl Schema for SessionSchema<'_> {
    fn rows(&mut self, sql: &str, parameters: &Values) -> sql::Result<Vec<Values>> {
        let is_same = |query: &Query| query.0 == sql && query.1 == *parameters;
        if let Some((_, rows)) = self.fetched.iter().find(|(query, _)| is_same(query)) {
            return Ok(rows.clone());
        }
        self.interruption = Some(match self.session.query_local_schema(sql, parameters) {
            Ok(Some(rows)) => return Ok(rows),
            Ok(None) => Interruption::Missing((sql.to_owned(), parameters.clone())),
            Err(error) => Interruption::Failed(error),
        });
        Err(sql::Error::new(
            Code::Internal,
            "the schema could not be read",
        ))
    }
}

pub async fn translate(
    text: &str,
    given: &[Given],
    context: Context<'_>,
    session: &mut Guarded,
    relations: &mut Relations,
) -> Result<Translation> {
    let mut schema = SessionSchema {
        session,
        fetched: Vec::new(),
        interruption: None,
    };
    loop {
        let translation = postgres::translate(text, given, context, &mut schema, relations);
        match schema.interruption.take() {
            None => return Ok(translation?),
            Some(Interruption::Failed(error)) => return Err(error.into()),
            Some(Interruption::Missing(query)) => {
                let rows = Box::pin(schema.session.query_schema(&query.0, &query.1)).await?;
                schema.fetched.push((query, rows));
            }
        }
    }
}
