//! Works out PostgreSQL types for a statement's parameters and result columns.
//!
//! SQLite types values, not expressions, but drivers encode and decode by what the server describes,
//! and no one fallback type suits them all. So the statement, which SQLite has already accepted, is
//! parsed again and walked. That second parser is never a gate: where it or the walk gives up, only
//! declared types and casts on parameters remain. `docs/postgres-dialect.md` has the rules.

mod evidence;
mod expression;
mod functions;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod query;
mod schema;
mod scope;
mod statement;
mod tree;
mod walk;

use dolerite_node::{Column, Description};
use sqlite3_parser::Bump;

use super::dialect::Rewritten;
use crate::connection::Guarded;
pub use dolerite_sql::postgres::Type as PgType;
use evidence::{Evidence, Strength, Type, Typed};
pub use schema::Relations;
use schema::{Schema, SessionSchema};
use walk::Walk;

/// The bytes of SQL past which a tree would cost more than its types are worth.
pub const LARGEST_INFERRED: usize = 1 << 20;

/// `None` is a type that the SQL does not tell.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inferred {
    pub parameters: Vec<Option<PgType>>,
    pub columns: Vec<Option<PgType>>,
}

pub async fn infer(
    session: &mut Guarded,
    relations: &mut Relations,
    rewritten: &Rewritten,
    description: &Description,
) -> Inferred {
    relations.refresh(description.schema);
    let mut schema = SessionSchema::new(session);
    let parameter_count = description.parameters.len();
    loop {
        let inferred = infer_from(
            &mut schema,
            relations,
            rewritten,
            parameter_count,
            &description.columns,
        );
        if !schema.is_incomplete() {
            return inferred;
        }
        Box::pin(schema.fetch_missing()).await;
    }
}

fn infer_from(
    schema: &mut dyn Schema,
    relations: &mut Relations,
    rewritten: &Rewritten,
    parameter_count: usize,
    columns: &[Column],
) -> Inferred {
    let declared: Vec<_> = columns
        .iter()
        .map(|column| PgType::from_declared(column.declared_type.as_deref()?))
        .collect();
    let mut evidence = Evidence::new(parameter_count);
    for &(number, target) in &rewritten.parameter_casts {
        evidence.note(&Typed::parameter(number), target, Strength::Cast);
    }
    let sql = rewritten.marked.as_ref().or(rewritten.statements.last());
    let walked = sql
        .filter(|sql| sql.len() <= LARGEST_INFERRED)
        .filter(|_| parameter_count > 0 || !declared.is_empty())
        .and_then(|sql| walk(Walk::new(schema, relations, evidence.clone()), sql));
    let (evidence, results) = walked.unwrap_or((evidence, Vec::new()));

    let mut columns = declared;
    if results.len() == columns.len() {
        for (column, result) in columns.iter_mut().zip(&results) {
            match evidence.resolve(result) {
                Type::Known(known) => *column = Some(known),
                Type::Mixed => *column = None,
                Type::Null | Type::Unknown => {}
            }
        }
    }
    Inferred {
        parameters: evidence.parameters().collect(),
        columns,
    }
}

fn walk(mut walk: Walk<'_>, sql: &str) -> Option<(Evidence, Vec<Typed>)> {
    let arena = Bump::new();
    let command = tree::parse(&arena, sql)?;
    let results = walk.command(&command)?;
    Some((walk.evidence, results))
}

#[cfg(test)]
mod tests;
