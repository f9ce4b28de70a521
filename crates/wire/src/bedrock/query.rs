//! `Query`: any SQL, as one transaction.

use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use dolerite_node::sql::{quote_text, split, tokens};
use dolerite_node::{Error, ErrorKind, Scope, Statement, Value, Values, Verb, yield_now};

use super::action::time_left;
use super::reply::{Reply, is_general};
use super::request::Request;
use super::table::{Layout, Table};
use crate::connection::{Guarded, JobsSession};

/// A parsed statement takes far more memory than its text.
const MAX_STATEMENTS: usize = 100_000;

const SHORT_FORM: &str = "Query:";
const SQLITE_ERROR: i32 = 1;
/// The event loop's other clients run after this many rows.
const ROWS_PER_YIELD: usize = 4096;

pub fn is_query(request: &Request) -> bool {
    request.verb().eq_ignore_ascii_case("Query") || short_form(request).is_some()
}

fn short_form(request: &Request) -> Option<&str> {
    let (start, sql) = request.line.split_at_checked(SHORT_FORM.len())?;
    start.eq_ignore_ascii_case(SHORT_FORM).then_some(sql)
}

pub struct Query<'a> {
    request: &'a Request,
    statements: Vec<Statement>,
    layout: Layout,
    is_write: bool,
    max_size: usize,
}

/// What the statements so far have given.
#[derive(Default)]
struct Outcome {
    table: Table,
    has_changed: bool,
    last_insert_rowid: i64,
}

impl<'a> Query<'a> {
    pub fn read(request: &'a Request, max_size: usize) -> Result<Self, Reply> {
        let sql = short_form(request).or(request.text("query")?);
        let sql = sql.unwrap_or_default().trim();
        if sql.is_empty() {
            return Err(Reply::missing("query"));
        }
        let mut layout = Layout::of(request)?;
        let statements: Vec<Statement> = match sql.strip_prefix(".schema") {
            Some(table) => {
                layout.use_columns();
                vec![schema_query(table.trim_matches([' ', ';']))]
            }
            None if sql.ends_with(';') => split(sql)
                .take(MAX_STATEMENTS + 1)
                .map(Statement::new)
                .collect(),
            None => return Err(Reply::new("502 Query Missing Semicolon")),
        };
        if statements.len() > MAX_STATEMENTS {
            return Err(Reply::new("413 More than 100000 statements"));
        }
        check_where(request, sql)?;
        check_is_one_transaction(&statements)?;
        Ok(Self {
            request,
            is_write: statements.iter().any(|one| one.may_write()),
            statements,
            layout,
            max_size,
        })
    }

    pub fn is_write(&self) -> bool {
        self.is_write
    }

    /// Whether the query can leave a setting or a temporary table behind in its session.
    pub fn leaves_state(&self) -> bool {
        use Verb::*;
        !(self.statements.iter()).all(|one| matches!(one.verb(), Select | Insert | Update | Delete))
    }

    /// On an error, the caller rolls back.
    pub async fn run(
        &self,
        session: &mut Guarded<JobsSession>,
        deadline: Instant,
    ) -> Result<Reply, Reply> {
        // Even one statement is a batch, so that `INSERT OR FAIL` leaves nothing behind its error.
        let scope = match (&self.statements[..], self.is_write) {
            ([_], false) => Scope::Autocommit,
            (_, writes) => Scope::Implicit { writes },
        };
        let mut outcome = Outcome::default();
        for statement in &self.statements {
            session.limit_time(time_left(deadline)?);
            let parameters = self.parameters(session, statement).await?;
            let ran = self.run_one(session, statement, &parameters, scope, &mut outcome);
            if let Err(error) = ran.await {
                // A statement that does not compile gets another reply than one that fails as it runs.
                let compiles = is_general(&error) || session.describe(statement).await.is_ok();
                return Err(match compiles {
                    true => self.failure(error),
                    false => bad_query(statement, error),
                });
            }
        }
        let mut reply = if self.is_write {
            self.reply_to_write(&outcome)
        } else {
            Reply::ok()
        };
        // Of the writes, only one such as `CREATE TOKEN` has a result to show.
        if !self.is_write || !outcome.table.names.is_empty() {
            reply = reply.body(self.layout.render(&outcome.table, self.max_size)?);
        }
        session.commit_implicit().await?;
        Ok(reply)
    }

    async fn run_one(
        &self,
        session: &mut Guarded<JobsSession>,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
        outcome: &mut Outcome,
    ) -> Result<(), Error> {
        let cursor = session.execute(statement, parameters, scope).await?;
        let (table, columns) = (&mut outcome.table, session.columns(&cursor));
        // Bedrock's text has the first result, and its JSON has the rows of all under the last one's names.
        let is_shown = (!self.is_write || statement.runs_alone())
            && !columns.is_empty()
            && (table.names.is_empty() || self.layout.is_bedrocks_json());
        if is_shown {
            table.names = columns.iter().map(|column| column.name.clone()).collect();
        }
        let mut count = 0;
        let fetched = loop {
            match session.next_row(&cursor).await {
                Ok(Some(row)) if is_shown => {
                    if let Err(error) = table.push(row, self.max_size) {
                        break Err(error);
                    }
                }
                Ok(Some(_)) => {}
                end => break end.map(drop),
            }
            count += 1;
            if count % ROWS_PER_YIELD == 0 {
                yield_now().await;
            }
        };
        let completion = session.finish(cursor);
        let changes_rows = statement.verb().changes_rows();
        outcome.has_changed |= completion.changes > 0 || statement.may_write() && !changes_rows;
        if completion.changes > 0 && statement.verb() == Verb::Insert {
            outcome.last_insert_rowid = completion.last_insert_rowid;
        }
        fetched
    }

    fn reply_to_write(&self, outcome: &Outcome) -> Reply {
        let reply = match self.statements[0].verb() {
            Verb::Insert => Reply::ok().number("lastInsertRowID", outcome.last_insert_rowid),
            _ => Reply::ok(),
        };
        match outcome.has_changed {
            true => reply.of_write(),
            false => reply.without_commit_count(),
        }
    }

    async fn parameters(
        &self,
        session: &mut Guarded<JobsSession>,
        statement: &Statement,
    ) -> Result<Values, Reply> {
        let mut values = Values::new();
        if !statement.has_parameters() {
            return Ok(values);
        }
        let has_bare = tokens(statement.sql()).any(|token| token.is("?"));
        let described = session.describe(statement).await;
        for name in &described
            .map_err(|error| bad_query(statement, error))?
            .parameters
        {
            let name = match name.as_deref() {
                Some(name) => name,
                None if has_bare => "?",
                // `?3` leaves places for the numbers below it, which the statement need not use.
                None => {
                    values.push(Value::Null);
                    continue;
                }
            };
            let header = format!("sql-param-#{:02X}{}", name.as_bytes()[0], &name[1..]);
            let given = self.request.text(&header)?;
            let given = given.ok_or_else(|| Reply::missing(&header))?;
            push_parameter(&mut values, given).ok_or_else(|| Reply::malformed(&header))?;
        }
        Ok(values)
    }

    /// The reply for a statement that compiles, but has failed.
    fn failure(&self, error: Error) -> Reply {
        match (error.kind(), self.is_write) {
            (ErrorKind::StatementTimeout, false) => Reply::new("555 Timeout peeking command"),
            (ErrorKind::StatementTimeout, true) => Reply::new("555 Timeout processing command"),
            _ if self.is_write || is_general(&error) => error.into(),
            _ if error.sqlite_code() == SQLITE_ERROR && !self.layout.is_bedrocks_json() => {
                let reply = Reply::error(402, "Bad query", "1 SQL logic error");
                reply.header("errorDetail", error.message())
            }
            _ => Reply::error(402, "Bad query", error.message()),
        }
    }
}

fn schema_query(table: &str) -> Statement {
    let pattern = quote_text(if table.is_empty() { "%" } else { table });
    Statement::new(&format!(
        "SELECT sql FROM sqlite_schema WHERE tbl_name LIKE {pattern}"
    ))
}

/// Bedrock's guard against changing every row by mistake. It looks at text, not at tokens.
fn check_where(request: &Request, sql: &str) -> Result<(), Reply> {
    let is_lifted = match request.text("nowhere")? {
        None | Some("false") => false,
        Some("true") => true,
        Some(_) => return Err(Reply::malformed("nowhere")),
    };
    let has_at = |part: &[u8], word: &str| part.eq_ignore_ascii_case(word.as_bytes());
    let start = sql.as_bytes().get(..6).unwrap_or_default();
    let is_guarded = !is_lifted && (has_at(start, "UPDATE") || has_at(start, "DELETE"));
    match is_guarded
        && !sql
            .as_bytes()
            .windows(7)
            .any(|part| has_at(part, " WHERE "))
    {
        true => Err(Reply::new("502 Query aborted")),
        false => Ok(()),
    }
}

fn check_is_one_transaction(statements: &[Statement]) -> Result<(), Reply> {
    let is_boundary =
        |one: &Statement| one.verb().controls_transaction() || one.verb().is_about_savepoint();
    let message = if statements.iter().any(is_boundary) {
        "a request is one transaction, so it cannot begin or end one"
    } else if statements.len() > 1 && statements.iter().any(|one| one.runs_alone()) {
        "a statement here cannot run inside a transaction; send it in a request of its own"
    } else {
        return Ok(());
    };
    Err(Reply::error(502, "Query failed", message))
}

/// Decodes a parameter, which is a letter for its type and then its value.
fn push_parameter(values: &mut Values, given: &str) -> Option<()> {
    let decoded = |payload| BASE64_STANDARD.decode(payload).ok();
    match given.split_at_checked(1)? {
        ("N", "") => values.push(Value::Null),
        ("I", payload) => values.push(Value::Integer(payload.parse().ok()?)),
        ("D", payload) => values.push(Value::Real(payload.parse().ok()?)),
        ("T", payload) => values.push(Value::Text(&decoded(payload)?)),
        ("B", payload) => values.push(Value::Blob(&decoded(payload)?)),
        _ => return None,
    }
    Some(())
}

/// The reply for a statement that does not compile. The body points at the mistake, if SQLite knows where it is.
fn bad_query(statement: &Statement, error: Error) -> Reply {
    const CONTEXT: usize = 40;
    if is_general(&error) {
        return error.into();
    }
    let (sql, mut body) = (statement.sql(), error.message().to_owned());
    if let Some(offset) = error.offset().map(|offset| sql.floor_char_boundary(offset)) {
        let start = sql.floor_char_boundary(offset.saturating_sub(CONTEXT));
        let end = sql.floor_char_boundary(offset + CONTEXT);
        let excerpt = sql[start..end].replace(['\n', '\r', '\t'], " ");
        let ending = if end == sql.len() { ";" } else { "" };
        let indent = " ".repeat(sql[start..offset].chars().count());
        body = format!("{body}\n{excerpt}{ending}\n{indent}^--- error here\n");
    }
    Reply::error(402, "Bad query", error.message()).body(body)
}
