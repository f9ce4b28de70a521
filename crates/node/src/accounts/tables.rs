//! The accounts as rows of the system database, which clients can neither see nor name.

use std::sync::Arc;

use dolerite_archive::Time;
use dolerite_engine::{Engine, Error, ErrorKind, Result, Row, Session, Statement, Value};
use dolerite_runtime::loop_index;
use dolerite_services::{sql, statement};
use dolerite_store::{CommitNumber, CopyId};

use super::directory::{Account, Change, Grant, GrantedAt, Rights, Token};
use super::password::Verifier;
use crate::config::SYSTEM_DATABASE;
use crate::error::not_leader;
use crate::schema::{Schema, integer, run};

const SCHEMA: Schema = Schema {
    subject: "they",
    format: 1,
    definition: DEFINITION,
};
/// The format that [`UPGRADE`] leads to. The first change to the accounts makes the upgrade.
const UPGRADED: i64 = 2;
/// The defaults let the grants of format 1 keep the whole history.
const UPGRADE: &str = "
    ALTER TABLE grants ADD since_commit INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE grants ADD since_time INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE admin_flag (id INTEGER PRIMARY KEY CHECK (id = 1), verifier TEXT NOT NULL) STRICT;
    PRAGMA user_version = 2";
const DEFINITION: &str = "
    CREATE TABLE users (
        name TEXT PRIMARY KEY, id INTEGER NOT NULL, is_superuser INTEGER NOT NULL, verifier TEXT NOT NULL
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE grants (
        user TEXT REFERENCES users ON DELETE CASCADE, database_id INTEGER,
        may_read INTEGER NOT NULL, may_write INTEGER NOT NULL, PRIMARY KEY (user, database_id)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE tokens (
        id TEXT PRIMARY KEY, user TEXT NOT NULL REFERENCES users ON DELETE CASCADE,
        created TEXT NOT NULL, sha256 BLOB NOT NULL
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE decoy (key BLOB NOT NULL) STRICT";

/// Gives `None` for a damaged row.
type Decode = fn(Row<'_>) -> Option<Change>;

/// Users are read before the grants and tokens that refer to them.
const QUERIES: [(&str, Decode); 4] = [
    ("SELECT key FROM decoy", decode_decoy_key),
    (
        "SELECT name, id, is_superuser, verifier FROM users",
        decode_user,
    ),
    // The zeros take the place of the columns that format 1 lacks.
    ("SELECT *, 0, 0 FROM grants", decode_grant),
    ("SELECT id, user, created, sha256 FROM tokens", decode_token),
];
const ADMIN_FLAG_QUERY: (&str, Decode) = ("SELECT verifier FROM admin_flag", |row| {
    verifier(row, 0).map(Change::SetAdminFlag)
});

fn decode_decoy_key(row: Row<'_>) -> Option<Change> {
    Some(Change::SetDecoyKey(sql::bytes(row.get(0)).try_into().ok()?))
}

fn decode_user(row: Row<'_>) -> Option<Change> {
    Some(Change::PutUser(Account {
        name: text(row, 0)?.into(),
        id: sql::integer(row.get(1))?,
        is_superuser: number(row, 2)? != 0,
        verifier: verifier(row, 3)?,
    }))
}

fn decode_grant(row: Row<'_>) -> Option<Change> {
    let rights = Rights {
        read: number(row, 2)? != 0,
        write: number(row, 3)? != 0,
    };
    let granted_at = GrantedAt {
        commit: number(row, 4)?.into(),
        time: Time(number(row, 5)?),
    };
    Some(Change::SetGrant {
        user: text(row, 0)?.into(),
        database: number(row, 1)?.into(),
        grant: Grant { rights, granted_at },
    })
}

fn decode_token(row: Row<'_>) -> Option<Change> {
    Some(Change::PutToken(Token {
        id: text(row, 0)?.into(),
        user: text(row, 1)?.into(),
        created: text(row, 2)?.to_owned(),
        hash: sql::bytes(row.get(3)).try_into().ok()?,
    }))
}

fn number(row: Row<'_>, column: usize) -> Option<u64> {
    sql::integer(row.get(column)).map(i64::cast_unsigned)
}

fn text(row: Row<'_>, column: usize) -> Option<&str> {
    sql::as_text(row.get(column))
}

fn verifier(row: Row<'_>, column: usize) -> Option<Arc<Verifier>> {
    Verifier::parse(text(row, column)?).map(Arc::new)
}

async fn is_upgraded(session: &mut Session) -> Result<bool> {
    let query = statement!("PRAGMA user_version");
    let format = sql::first_row(session, query, &[], |row| sql::integer(row.get(0))).await?;
    Ok(format.flatten() == Some(UPGRADED))
}

/// Names one state of the tables. The commit number alone would not, since joining a cluster replaces the database.
pub(super) type Revision = (CopyId, CommitNumber);

pub(super) fn revision(engine: &Engine) -> Option<Revision> {
    let database = engine.shard().database(SYSTEM_DATABASE)?;
    Some((database.copy_id(), database.commit_number()))
}

/// Gives the changes that lead from an empty directory to what the tables hold.
pub(super) async fn read(engine: &Engine) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    if engine.shard().database(SYSTEM_DATABASE).is_none() {
        return Ok(changes);
    }
    let session = &mut engine.session(SYSTEM_DATABASE, loop_index())?;
    run(session, "BEGIN READ ONLY", &[]).await?;
    let is_upgraded = is_upgraded(session).await?;
    if !is_upgraded && !SCHEMA.is_in(session).await? {
        return Ok(changes);
    }
    for (query, decode) in QUERIES
        .into_iter()
        .chain(is_upgraded.then_some(ADMIN_FLAG_QUERY))
    {
        let add_change = |row: Row<'_>| {
            let damaged = || format!("a row of \"{query}\" is damaged");
            changes.push(decode(row).ok_or_else(|| Error::new(ErrorKind::Corrupt, damaged()))?);
            Ok(())
        };
        sql::each_row(session, &Statement::new(query), &[], add_change).await?;
    }
    Ok(changes)
}

pub(super) async fn create(engine: &Engine) -> Result<()> {
    if engine.shard().database(SYSTEM_DATABASE).is_none() {
        let created = engine.shard().create_database(SYSTEM_DATABASE, None)?;
        created.durable().await?;
    }
    Ok(())
}

/// Makes all of `changes` durable, or none. With `planned_at`, it makes none unless that revision is the tip.
pub(super) async fn write(
    engine: &Engine,
    changes: &[Change],
    planned_at: Option<Revision>,
) -> Result<()> {
    let session = &mut engine.session(SYSTEM_DATABASE, loop_index())?;
    sql::begin(session).await?;
    let tip = session.database().tip_receipt();
    let has_pending_commit = tip.is_some_and(|tip| tip.outcome().is_none());
    if planned_at.is_some() && (has_pending_commit || revision(engine) != planned_at) {
        // Only a change of leader lets another change come between.
        return Err(not_leader());
    }
    if !is_upgraded(session).await? {
        SCHEMA.create_if_missing(session).await?;
        for step in dolerite_engine::sql::split(UPGRADE) {
            run(session, step, &[]).await?;
        }
    }
    for change in changes {
        save(session, change).await?;
    }
    crate::schema::commit(session).await
}

async fn save(session: &mut Session, change: &Change) -> Result<()> {
    use sql::text;
    let verifier;
    let (statement, row): (&str, &[Value<'_>]) = match change {
        Change::SetDecoyKey(key) => ("INSERT INTO decoy VALUES (?)", &[Value::Blob(key)]),
        Change::SetAdminFlag(flag) => {
            verifier = flag.to_string();
            ("REPLACE INTO admin_flag VALUES (1, ?)", &[text(&verifier)])
        }
        Change::PutUser(account) => {
            verifier = account.verifier.to_string();
            (
                "INSERT INTO users VALUES (?1, ?2, ?3, ?4) \
                 ON CONFLICT DO UPDATE SET is_superuser = ?3, verifier = ?4",
                &[
                    text(&account.name),
                    Value::Integer(account.id),
                    integer(account.is_superuser),
                    text(&verifier),
                ],
            )
        }
        Change::DropUser(name) => ("DELETE FROM users WHERE name = ?", &[text(name)]),
        Change::SetGrant {
            user,
            database,
            grant,
        } if grant.rights.access().is_none() => (
            "DELETE FROM grants WHERE user = ? AND database_id = ?",
            &[text(user), integer(*database)],
        ),
        Change::SetGrant {
            user,
            database,
            grant,
        } => (
            "REPLACE INTO grants VALUES (?, ?, ?, ?, ?, ?)",
            &[
                text(user),
                integer(*database),
                integer(grant.rights.read),
                integer(grant.rights.write),
                integer(grant.granted_at.commit),
                integer(grant.granted_at.time.0),
            ],
        ),
        Change::PutToken(token) => (
            "INSERT INTO tokens VALUES (?, ?, ?, ?)",
            &[
                text(&token.id),
                text(&token.user),
                text(&token.created),
                Value::Blob(&token.hash),
            ],
        ),
        Change::DropToken(id) => ("DELETE FROM tokens WHERE id = ?", &[text(id)]),
    };
    run(session, statement, row).await
}
