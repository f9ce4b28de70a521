//! The accounts as rows of the system database, which clients can neither see nor name.

use std::sync::Arc;

use dolerite_archive::Time;
use dolerite_engine::{Engine, Session};
use dolerite_services::{sql, statement};

use super::directory::{Account, Change, Grant, Since, Token};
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
/// The format that [`UPGRADE`] leads to, which the first change brings about.
const UPGRADED: i64 = 2;
/// Earlier grants keep the whole past.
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
        // The last two stand in for the columns that format 1 lacks.
        "SELECT *, 0, 0 FROM grants",
        |row| {
            let (read, write) = (integer(row, 2)? != 0, integer(row, 3)? != 0);
            Some(Change::SetGrant {
                user: text(row, 0)?.into(),
                database: integer(row, 1)?.cast_unsigned(),
                grant: Grant { read, write },
                since: Since {
                    commit: integer(row, 4)?.cast_unsigned(),
                    time: Time(integer(row, 5)?.cast_unsigned()),
                },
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

const ADMIN_FLAG: (&str, Decode) = ("SELECT verifier FROM admin_flag", |row| {
    Some(Change::SetAdminFlag(Arc::new(Verifier::parse(text(
        row, 0,
    )?)?)))
});

async fn is_upgraded(session: &mut Session) -> Result<bool> {
    let query = statement!("PRAGMA user_version");
    let format = sql::first_row(session, query, &[], |row| integer(row, 0)).await?;
    Ok(format.flatten() == Some(UPGRADED))
}

/// The system database's id and commit number. Joining a cluster replaces the database.
pub(super) type Epoch = (u64, u64);

pub(super) fn epoch(engine: &Engine) -> Option<Epoch> {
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
    let is_upgraded = is_upgraded(session).await?;
    if is_upgraded || SCHEMA.is_in(session).await? {
        for (query, decode) in QUERIES.into_iter().chain(is_upgraded.then_some(ADMIN_FLAG)) {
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
    planned_at: Option<Epoch>,
) -> Result<()> {
    let session = &mut engine.session(SYSTEM_DATABASE, current_lane())?;
    sql::begin(session).await?;
    let database = session.database();
    let is_ahead = (database.tip_receipt()).is_some_and(|tip| tip.outcome().is_none());
    if planned_at.is_some_and(|planned| is_ahead || epoch(engine) != Some(planned)) {
        // Only a change of leader lets another change come between.
        return Err(dolerite_store::Error::NotLeader.into());
    }
    if !is_upgraded(session).await? {
        SCHEMA.create_if_missing(session).await?;
        for step in crate::sql::split(UPGRADE) {
            run(session, step, &[]).await?;
        }
    }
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
        Change::SetAdminFlag(verifier) => {
            let verifier = verifier.to_string();
            let row = [Text(verifier.as_bytes())];
            run(session, "REPLACE INTO admin_flag VALUES (1, ?)", &row).await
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
            since,
        } => {
            let (user, database) = (Text(user.as_bytes()), Integer(database.cast_signed()));
            if grant.access().is_none() {
                let sql = "DELETE FROM grants WHERE user = ? AND database_id = ?";
                return run(session, sql, &[user, database]).await;
            }
            let [commit, time] = [since.commit, since.time.0].map(|one| Integer(one.cast_signed()));
            let row = [
                user,
                database,
                flag(grant.read),
                flag(grant.write),
                commit,
                time,
            ];
            run(
                session,
                "REPLACE INTO grants VALUES (?, ?, ?, ?, ?, ?)",
                &row,
            )
            .await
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
