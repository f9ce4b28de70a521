//! The accounts as rows of the system database, which clients can neither see nor name.

use std::sync::Arc;

use dolerite_engine::{Engine, Session};
use dolerite_services::sql;

use super::directory::{Account, Change, Grant, Token};
use super::password::Verifier;
use crate::runtime::current_lane;
use crate::schema::Schema;
use crate::{Error, ErrorKind, Result, Row, Statement, Value};

pub const SYSTEM_DATABASE: &str = "_system";

const SCHEMA: Schema = Schema {
    subject: "they",
    format: 1,
    definition: DEFINITION,
};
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

type Decode = fn(Row<'_>) -> Option<Change>;

/// Users come before what belongs to them.
const QUERIES: [(&str, Decode); 4] = [
    ("SELECT key FROM decoy", |row| {
        Some(Change::SetDecoyKey(sql::bytes(row.get(0)).try_into().ok()?))
    }),
    (
        "SELECT name, id, is_superuser, verifier FROM users",
        |row| {
            Some(Change::PutUser(Account {
                name: text(row, 0)?.into(),
                id: integer(row, 1)?,
                is_superuser: integer(row, 2)? != 0,
                verifier: Arc::new(Verifier::parse(text(row, 3)?)?),
            }))
        },
    ),
    (
        "SELECT user, database_id, may_read, may_write FROM grants",
        |row| {
            let (read, write) = (integer(row, 2)? != 0, integer(row, 3)? != 0);
            Some(Change::SetGrant {
                user: text(row, 0)?.into(),
                database: integer(row, 1)?.cast_unsigned(),
                grant: Grant { read, write },
            })
        },
    ),
    ("SELECT id, user, created, sha256 FROM tokens", |row| {
        Some(Change::PutToken(Token {
            id: text(row, 0)?.into(),
            user: text(row, 1)?.into(),
            created: text(row, 2)?.to_owned(),
            hash: sql::bytes(row.get(3)).try_into().ok()?,
        }))
    }),
];

/// The system database's id and commit number. Joining a cluster replaces the database.
pub(super) type Edition = (u64, u64);

pub(super) fn edition(engine: &Engine) -> Option<Edition> {
    let database = engine.shard().database(SYSTEM_DATABASE)?;
    Some((database.id(), database.commit_number()))
}

/// The changes that lead from nothing to what is saved.
pub(super) async fn read(engine: &Engine) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    if engine.shard().database(SYSTEM_DATABASE).is_none() {
        return Ok(changes);
    }
    let session = &mut engine.session(SYSTEM_DATABASE, current_lane())?;
    run(session, "BEGIN READ ONLY", &[]).await?;
    if SCHEMA.is_in(session).await? {
        for (query, decode) in QUERIES {
            let damaged = || {
                Error::new(
                    ErrorKind::Corrupt,
                    format!("a row of \"{query}\" is damaged"),
                )
            };
            sql::each_row(session, &Statement::new(query), &[], |row| {
                changes.push(decode(row).ok_or_else(damaged)?);
                Ok(())
            })
            .await?;
        }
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

/// Makes all of `changes` durable, or none. With `planned_at`, it is none unless that commit is the tip.
pub(super) async fn write(
    engine: &Engine,
    changes: &[Change],
    planned_at: Option<Edition>,
) -> Result<()> {
    let session = &mut engine.session(SYSTEM_DATABASE, current_lane())?;
    sql::begin(session).await?;
    let database = session.database();
    let is_ahead = (database.tip_receipt()).is_some_and(|tip| tip.outcome().is_none());
    if planned_at.is_some_and(|planned| is_ahead || edition(engine) != Some(planned)) {
        // Only a change of leader lets another change come between.
        return Err(dolerite_store::Error::NotLeader.into());
    }
    SCHEMA.create_if_missing(session).await?;
    for change in changes {
        save(session, change).await?;
    }
    run(session, "COMMIT", &[]).await?;
    session.take_receipt().unwrap_or_default().durable().await
}

async fn save(session: &mut Session, change: &Change) -> Result<()> {
    use Value::{Blob, Integer, Text};
    let flag = |is_set: bool| Integer(is_set.into());
    match change {
        Change::SetDecoyKey(key) => {
            run(session, "INSERT INTO decoy VALUES (?)", &[Blob(key)]).await
        }
        Change::PutUser(account) => {
            let sql = "INSERT INTO users VALUES (?1, ?2, ?3, ?4) \
                       ON CONFLICT DO UPDATE SET is_superuser = ?3, verifier = ?4";
            let verifier = account.verifier.to_string();
            let (name, verifier) = (Text(account.name.as_bytes()), Text(verifier.as_bytes()));
            let row = [
                name,
                Integer(account.id),
                flag(account.is_superuser),
                verifier,
            ];
            run(session, sql, &row).await
        }
        Change::DropUser(name) => {
            let sql = "DELETE FROM users WHERE name = ?";
            run(session, sql, &[Text(name.as_bytes())]).await
        }
        Change::SetGrant {
            user,
            database,
            grant,
        } => {
            let (user, database) = (Text(user.as_bytes()), Integer(database.cast_signed()));
            if grant.access().is_none() {
                let sql = "DELETE FROM grants WHERE user = ? AND database_id = ?";
                return run(session, sql, &[user, database]).await;
            }
            let row = [user, database, flag(grant.read), flag(grant.write)];
            run(session, "REPLACE INTO grants VALUES (?, ?, ?, ?)", &row).await
        }
        Change::PutToken(token) => {
            let texts = [&*token.id, &token.user, &token.created];
            let [id, user, created] = texts.map(|text| Text(text.as_bytes()));
            let row = [id, user, created, Blob(&token.hash)];
            run(session, "INSERT INTO tokens VALUES (?, ?, ?, ?)", &row).await
        }
        Change::DropToken(id) => {
            let sql = "DELETE FROM tokens WHERE id = ?";
            run(session, sql, &[Text(id.as_bytes())]).await
        }
    }
}

async fn run(session: &mut Session, text: &str, parameters: &[Value<'_>]) -> Result<()> {
    sql::run(session, &Statement::new(text), parameters)
        .await
        .map(drop)
}

fn integer(row: Row<'_>, index: usize) -> Option<i64> {
    sql::integer(row.get(index))
}

fn text(row: Row<'_>, index: usize) -> Option<&str> {
    sql::as_text(row.get(index))
}
