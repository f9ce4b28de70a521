//! SQLite's integrity check, for a schema that may need what only its own application has.
//!
//! SQLite gives up on the whole database at the first collation, function or tokenizer that it lacks, and passes
//! over a virtual table without its module in silence. Here the rest is still checked, and the gaps are named.

use std::fmt::Display;

use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use crate::sql::{quote_name, quote_text};
use crate::{Scope, Session, Statement, Value, Values};

/// How SQLite and its full-text modules say that they lack something.
const MISSING_FEATURE_ERRORS: [&str; 7] = [
    "error in tokenizer constructor",
    "no such collation sequence",
    "no such function",
    "no such module",
    "no such tokenizer",
    "unknown function",
    "unknown tokenizer",
];

const VIRTUAL_TABLES: &str = "SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage = 0";
/// The check of `sqlite_schema` also covers the list of free pages.
const STORED_TABLES: &str = "SELECT 'sqlite_schema'
    UNION ALL SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage > 0";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct IntegrityReport {
    /// The list is empty if all that could be checked is sound.
    pub problems: Vec<String>,
    /// Each table that could not be checked in full, with the reason.
    pub skipped: Vec<String>,
}

/// A connection to the database that is checked.
pub(super) trait Source: Send {
    type Error: Display + Send;

    /// The first column of each row.
    fn texts(&mut self, sql: &str)
    -> impl Future<Output = Result<Vec<String>, Self::Error>> + Send;
}

/// What one check gave: its problems, or what SQLite lacks for it.
enum Outcome {
    Checked(Vec<String>),
    Unsupported(String),
}

pub(super) async fn check<S: Source>(source: &mut S) -> Result<IntegrityReport, S::Error> {
    let (mut report, mut tables) = (IntegrityReport::default(), Vec::new());
    for table in source.texts(VIRTUAL_TABLES).await? {
        // FTS5 looks for its tokenizer only when it has text to split. Other modules may refuse this query, and the
        // check itself reports any damage.
        let name = quote_name(&table);
        let search = format!("SELECT 1 FROM {name} WHERE {name} MATCH 'a' LIMIT 1");
        match run(source, &search).await {
            Ok(Outcome::Unsupported(reason)) => report.skip(&table, &reason),
            _ => tables.push(table),
        }
    }
    // A check of the whole finds pages that no table has, or that two have, which no check of one table does. The
    // quick one computes no keys of indexes, so it often runs where the full one cannot.
    for (pragma, is_full) in [("integrity_check", true), ("quick_check", false)] {
        match run(source, &format!("PRAGMA {pragma}")).await {
            Ok(Outcome::Checked(problems)) if is_full => {
                return Ok(IntegrityReport { problems, ..report });
            }
            Ok(outcome) => report.add(outcome),
            // FTS5 fails here without giving the cause. Any other cause shows again below.
            Err(_) if !report.skipped.is_empty() => {}
            Err(error) => return Err(error),
        }
    }
    tables.extend(source.texts(STORED_TABLES).await?);
    for table in tables {
        let name = quote_text(&table);
        let outcome = match run(source, &format!("PRAGMA integrity_check({name})")).await {
            Ok(Outcome::Unsupported(reason)) => {
                report.skip(&table, &reason);
                run(source, &format!("PRAGMA quick_check({name})")).await
            }
            outcome => outcome,
        };
        match outcome {
            // A client has dropped it meanwhile.
            Err(error)
                if error
                    .to_string()
                    .ends_with(&format!("no such table: {table}")) => {}
            outcome => report.add(outcome?),
        }
    }
    Ok(report)
}

async fn run<S: Source>(source: &mut S, sql: &str) -> Result<Outcome, S::Error> {
    let rows = match source.texts(sql).await {
        Ok(rows) => rows,
        Err(error) => {
            return missing_feature(&error.to_string())
                .map(Outcome::Unsupported)
                .ok_or(error);
        }
    };
    let lines = rows.iter().flat_map(|row| row.lines());
    let problems = lines.filter(|line| *line != "ok" && !line.starts_with("*** in database"));
    Ok(Outcome::Checked(problems.map(str::to_owned).collect()))
}

fn missing_feature(message: &str) -> Option<String> {
    let start = MISSING_FEATURE_ERRORS
        .iter()
        .find_map(|text| message.find(text))?;
    Some(message[start..].to_owned())
}

impl IntegrityReport {
    fn skip(&mut self, table: &str, reason: &str) {
        self.skipped.push(format!("table {table}: {reason}"));
    }

    fn add(&mut self, outcome: Outcome) {
        if let Outcome::Checked(mut problems) = outcome {
            problems.retain(|problem| !self.problems.contains(problem));
            self.problems.extend(problems);
        }
    }
}

impl Source for Connection {
    type Error = rusqlite::Error;

    async fn texts(&mut self, sql: &str) -> rusqlite::Result<Vec<String>> {
        let mut statement = self.prepare(sql)?;
        let rows = statement.query_map([], |row| {
            let bytes = row.get_ref(0)?.as_bytes().unwrap_or_default();
            Ok(String::from_utf8_lossy(bytes).into_owned())
        })?;
        rows.collect()
    }
}

impl Source for Session {
    type Error = crate::Error;

    async fn texts(&mut self, sql: &str) -> crate::Result<Vec<String>> {
        let (statement, parameters) = (Statement::new(sql), Values::default());
        let cursor = self
            .execute(&statement, &parameters, Scope::Autocommit)
            .await?;
        let mut texts = Vec::new();
        let outcome = loop {
            match self.next_row(&cursor).map(|row| row.map(|row| row.get(0))) {
                Ok(Some(Value::Text(text))) => texts.push(String::from_utf8_lossy(text).into()),
                Ok(Some(_)) => {}
                Ok(None) => break Ok(texts),
                Err(error) => break Err(error),
            }
        };
        self.finish(cursor);
        outcome
    }
}
