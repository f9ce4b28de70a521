//! The table `jobs`. It has Bedrock's columns, with defaults so that a plain `INSERT` can enqueue, and adds `lease`
//! and `nextData`.

use dolerite_engine::sql::{Kind, tokens};
use dolerite_engine::{Error, Result, Session, Statement, TransactionState, Verb};

use super::job::{string, text};
use super::nonstandard_times;
use crate::sql::run_all;
use crate::table::Table;
use crate::{sql, statement};

const DEFINITION: &str = "CREATE TABLE jobs (
  created     TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP,
  jobID       INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
  state       TEXT NOT NULL DEFAULT 'QUEUED',
  name        TEXT NOT NULL CHECK (typeof(name) = 'text'),
  nextRun     TIMESTAMP NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
  lastRun     TIMESTAMP,
  repeat      TEXT NOT NULL DEFAULT '',
  data        TEXT NOT NULL DEFAULT '{}' CHECK (typeof(data) = 'text'),
  priority    INTEGER NOT NULL DEFAULT 500 CHECK (typeof(priority) = 'integer'),
  parentJobID INTEGER NOT NULL DEFAULT 0,
  retryAfter  TEXT NOT NULL DEFAULT '' CONSTRAINT \"retryAfter is written like +30 SECONDS\"
              CHECK (retryAfter = '' OR retryAfter GLOB '[-+SsWw]* *'),
  lease       TEXT,
  nextData    TEXT
)";

pub(super) const TABLE: Table = Table {
    name: "jobs",
    service: "the job queue",
    columns: &[
        "created",
        "jobID",
        "state",
        "name",
        "nextRun",
        "lastRun",
        "repeat",
        "data",
        "priority",
        "parentJobID",
        "retryAfter",
    ],
    definition: &[DEFINITION],
};

/// The first three indexes serve [`super::search`], and the fourth is Bedrock's own.
const INDEXES: [&str; 5] = [
    "CREATE INDEX IF NOT EXISTS main.jobsByName
  ON jobs (name, state IN ('QUEUED', 'RUNQUEUED'), priority DESC, nextRun)",
    "CREATE INDEX IF NOT EXISTS main.jobsByTime
  ON jobs (priority DESC, nextRun) WHERE state IN ('QUEUED', 'RUNQUEUED')",
    "CREATE INDEX IF NOT EXISTS main.jobsByFolder
  ON jobs (substr(name, 1, instr(name, '/')), priority DESC, nextRun)
  WHERE state IN ('QUEUED', 'RUNQUEUED') AND instr(name, '/')",
    "CREATE INDEX IF NOT EXISTS main.jobsParentJobIDState
  ON jobs (parentJobID, state) WHERE parentJobID != 0",
    nonstandard_times::INDEX,
];

/// Ids start at the time in microseconds, so that even a table made anew repeats none (invariant 3). That
/// stays below 2^53, which a JavaScript number holds.
const FIRST_ID: &str = "INSERT INTO main.sqlite_sequence
    SELECT 'jobs', max(unixepoch() * 1000000, coalesce((SELECT max(jobID) FROM main.jobs), 0))
    WHERE NOT EXISTS (SELECT 1 FROM main.sqlite_sequence WHERE name = 'jobs')";

/// Bedrock's definition has none of these words. A table that has one is not adopted, which would drop the constraint.
const FOREIGN_WORDS: [&str; 9] = [
    "CHECK",
    "UNIQUE",
    "REFERENCES",
    "COLLATE",
    "CONFLICT",
    "AS",
    "DESC",
    "WITHOUT",
    "STRICT",
];

/// Whether the table and all its indexes exist. A statement that names them all compiles only if they do, and
/// stays in the statement cache until the schema changes, so the usual cost is one lookup.
pub(super) async fn is_ready(session: &mut Session) -> bool {
    let probe = statement!(&format!(
        "SELECT (SELECT lease || nextData FROM main.jobs INDEXED BY jobsByName),
                (SELECT 1 FROM main.jobs INDEXED BY jobsByTime
                 WHERE state IN ('QUEUED', 'RUNQUEUED')),
                (SELECT 1 FROM main.jobs INDEXED BY jobsByFolder
                 WHERE state IN ('QUEUED', 'RUNQUEUED') AND instr(name, '/')),
                (SELECT 1 FROM main.jobs INDEXED BY jobsParentJobIDState WHERE parentJobID != 0),
                EXISTS ({})",
        nonstandard_times::QUERY
    ));
    session.describe(probe).await.is_ok()
}

/// Makes the table, or brings Bedrock's up to date, in the session's transaction or in one of its own.
pub async fn prepare(session: &mut Session) -> Result<()> {
    if session.state() != TransactionState::Idle {
        return complete(session).await;
    }
    sql::begin(session).await?;
    let completed = complete(session).await;
    sql::end(session, completed).await
}

pub(super) async fn complete(session: &mut Session) -> Result<()> {
    TABLE.create_if_missing(session).await?;
    let columns = TABLE.inspect(session).await?;
    let has = |name: &str| columns.iter().any(|column| column == name);
    if !has("lease") || !has("nextdata") {
        adopt(session, &columns).await?;
    }
    run_all(session, &INDEXES).await?;
    run_all(session, &[FIRST_ID]).await?;
    if !is_ready(session).await {
        let reason = "another index has the name of one of the queue's";
        return Err(TABLE.conflict_error(session, reason));
    }
    Ok(())
}

/// Replaces the definition of Bedrock's table with ours, which stores rows in the same way. Unlike a copy,
/// that keeps its owner's triggers, views, indexes and foreign keys. SQLite's manual of ALTER TABLE
/// describes the method.
async fn adopt(session: &mut Session, columns: &[String]) -> Result<()> {
    let query = statement!(
        "SELECT sql FROM main.sqlite_schema
         WHERE type = 'table' AND name = 'jobs' AND (
             SELECT group_concat(name || ' ' || type) FROM pragma_table_info('jobs', 'main') WHERE pk
         ) LIKE 'jobID INTEGER'"
    );
    let definition = sql::first_row(session, query, &[], |row| string(row.get(0))).await?;
    let is_plain = |definition: String| {
        !tokens(&definition).any(|token| FOREIGN_WORDS.iter().any(|word| token.is(word)))
    };
    let bedrock_columns = TABLE.columns.iter().map(|name| name.to_ascii_lowercase());
    if !bedrock_columns.eq(columns.iter().cloned()) || !definition.is_some_and(is_plain) {
        let reason = "its columns or constraints are not Bedrock's";
        return Err(TABLE.conflict_error(session, reason));
    }
    // Creating and dropping a table with AUTOINCREMENT creates `sqlite_sequence`, and raises the schema cookie.
    let before = [
        "CREATE TABLE main.\"jobs adoption\" (id INTEGER PRIMARY KEY AUTOINCREMENT)",
        "PRAGMA writable_schema = ON",
    ];
    let after = [
        "PRAGMA writable_schema = RESET",
        "DROP TABLE IF EXISTS main.\"jobs adoption\"",
    ];
    let replace =
        statement!("UPDATE main.sqlite_schema SET sql = ?1 WHERE type = 'table' AND name = 'jobs'");
    let edit = async {
        run_all(session, &before).await?;
        sql::run(session, replace, &[text(DEFINITION)]).await
    };
    let edited = edit.await;
    // Whatever happens, the session must not be left able to write to the schema.
    let restored = run_all(session, &after).await;
    edited.and(restored.inspect_err(|_| session.reset()))
}

/// Whether `error` says that an `INSERT INTO jobs (name, …)` failed only because [`prepare`] has not run.
pub fn lacks_table(statement: &Statement, error: &Error) -> bool {
    let is_bedrocks = match error.message() {
        "no such table: jobs" | "no such table: main.jobs" => false,
        "NOT NULL constraint failed: jobs.created" => true,
        _ => return false,
    };
    let words = tokens(statement.sql()).skip_while(|token| !token.is("INTO"));
    let words = words.skip(1).take_while(|token| !token.is(")"));
    let names = words.filter(|token| token.kind != Kind::Symbol);
    let names: Vec<String> = names.map(|name| name.unquoted().to_lowercase()).collect();
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let (["jobs", columns @ ..] | ["main", "jobs", columns @ ..]) = &names[..] else {
        return false;
    };
    let is_known = |name: &&str| (TABLE.columns.iter()).any(|one| one.eq_ignore_ascii_case(name));
    statement.verb() == Verb::Insert
        && columns.contains(&"name")
        && columns.iter().all(is_known)
        && !(is_bedrocks && columns.contains(&"created"))
}
