//! Answers the `pg_catalog` queries that psql, pgbench and SQLAlchemy send, from SQLite's schema.
//!
//! They use arrays, `regclass` and operators that SQLite cannot parse, so views would not do.
//! Each is instead recognised by its shape. Every column of an answer is text.

mod definition;
mod listing;
mod relation;
mod shape;

use dolerite_node::sql::{Kind, Token, tokens};
use dolerite_node::{Error, Scope, Statement, Value, Values};

use super::error::{PgError, code};
use dolerite_sql::postgres::Type as PgType;
const SCHEMA: &str = "main";
use crate::connection::Guarded;
use listing::Listing;
use relation::Detail;

/// psql's longest is under 2 KiB, plus a pattern.
const LONGEST_QUERY: usize = 16 << 10;

const ABSENT: &str = "there is no pg_catalog in a SQLite database";

/// An empty cell is sent as NULL.
type Rows = Vec<Vec<String>>;

#[derive(Clone, Debug)]
enum Question {
    Listing(Listing),
    /// About the relation whose OID the query holds.
    Detail(Detail),
    /// About something that no database here has, such as policies or the type hstore.
    Absent,
    /// pgbench asks whether a table is an ordinary one before it copies into it.
    KindOfRelation,
    PgbenchPartitions,
}

#[derive(Clone, Debug)]
pub struct CatalogQuery {
    question: Question,
    sql: String,
    column_names: Vec<String>,
}

pub fn recognize(sql: &str) -> Option<CatalogQuery> {
    if sql.len() > LONGEST_QUERY || !sql.contains("pg_") {
        return None;
    }
    let words: Vec<Token<'_>> = tokens(sql).collect();
    Some(CatalogQuery {
        question: shape::question(&words)?,
        sql: sql.to_owned(),
        column_names: shape::column_names(&words),
    })
}

/// Adds the likely cause to the error of a statement that looks for PostgreSQL's catalog. Its names
/// are not refused beforehand, since a table or an attached database may have one of them.
pub fn explain(sql: &str, error: PgError) -> PgError {
    const NAMES: [&str; 4] = ["pg_catalog", "information_schema", "regclass", "regtype"];
    let is_about_the_text =
        error.0.code.starts_with("42") && error.0.code != code::PERMISSION_DENIED;
    let looks_for_it = error.0.message.starts_with("no such table: pg_")
        || tokens(sql).any(|token| NAMES.iter().any(|name| token.is(name)));
    if !(is_about_the_text && looks_for_it) {
        return error;
    }
    let message = format!("{ABSENT} ({})", error.0.message);
    PgError::new(code::UNDEFINED_TABLE, message).hint(
        "Query sqlite_schema, pragma_table_list or pragma_table_xinfo('name'), \
         or use psql's \\l, \\dt, \\di, \\dv and \\d.",
    )
}

impl CatalogQuery {
    pub fn columns(&self) -> Vec<(String, PgType)> {
        let names = self.column_names.iter();
        names.map(|name| (name.clone(), PgType::Text)).collect()
    }

    pub fn parameter_count(&self) -> usize {
        usize::from(tokens(&self.sql).any(|token| token.kind == Kind::Parameter))
    }

    pub async fn answer(
        &self,
        session: &mut Guarded,
        parameters: &Values,
    ) -> Result<Vec<Values>, Error> {
        let words: Vec<Token<'_>> = tokens(&self.sql).collect();
        let rows = match &self.question {
            Question::Listing(listing) => listing.rows(session, &words, &self.column_names).await?,
            Question::Detail(detail) => detail.rows(session, &words).await?,
            Question::Absent => Rows::new(),
            Question::KindOfRelation => {
                let name = parameters.iter().next().map(text).unwrap_or_default();
                relation::kind_of(session, &name).await?
            }
            // The schema's place in the search path, no partitioning, and no partitions.
            Question::PgbenchPartitions => {
                let sql = "SELECT 1, NULL, 0 FROM pragma_table_list('pgbench_accounts') LIMIT 1";
                query(session, sql, &[]).await?
            }
        };
        Ok(rows.iter().map(|row| self.fit(row)).collect())
    }

    /// Versions of psql differ in how many columns they ask for after those that matter.
    fn fit(&self, row: &[String]) -> Values {
        let mut values = Values::new();
        for index in 0..self.column_names.len() {
            let cell = row.get(index).filter(|cell| !cell.is_empty());
            values.push(cell.map_or(Value::Null, |cell| Value::Text(cell.as_bytes())));
        }
        values
    }
}

async fn query(session: &mut Guarded, sql: &str, arguments: &[&str]) -> Result<Rows, Error> {
    let mut parameters = Values::new();
    for argument in arguments {
        parameters.push(Value::Text(argument.as_bytes()));
    }
    let cursor = session
        .execute(&Statement::new(sql), &parameters, Scope::Autocommit)
        .await?;
    let mut rows = Rows::new();
    let result = loop {
        match session.next_row(&cursor).await {
            Ok(Some(row)) => rows.push(row.iter().map(text).collect()),
            end => break end.map(|_| rows),
        }
    };
    session.finish(cursor);
    result
}

fn text(value: Value<'_>) -> String {
    match value {
        Value::Null => String::new(),
        Value::Integer(integer) => integer.to_string(),
        Value::Real(real) => real.to_string(),
        Value::Text(bytes) | Value::Blob(bytes) => String::from_utf8_lossy(bytes).into_owned(),
    }
}

fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(str::to_owned).to_vec()
}
