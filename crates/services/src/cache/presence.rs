//! Telling whether a database is where the cache is kept.

use dolerite_engine::{Result, Session, Statement};
use serde::{Deserialize, Serialize};

use super::keyspace::number;
use super::tables::is_bedrock_table;
use crate::{sql, statement};

/// The `application_id` of a database that is there for the cache alone.
const MARK: i64 = u32::from_be_bytes(*b"DlCa") as i64;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Presence {
    /// Whether [`mark_if_unused`] has marked the database as the cache's own.
    pub is_marked: bool,
    /// Whether it has the cache's tables, or those of Bedrock's cache.
    pub has_tables: bool,
}

async fn application_id(session: &mut Session) -> Result<Option<i64>> {
    let query = statement!("PRAGMA application_id");
    sql::first_row(session, query, &[], |row| number(row.get(0))).await
}

pub async fn presence(session: &mut Session) -> Result<Presence> {
    let query = statement!(
        "SELECT 1 FROM sqlite_schema WHERE type = 'trigger' AND name GLOB 'dolerite_cache_*'"
    );
    let has_own = sql::exists(session, query, &[]).await?;
    Ok(Presence {
        is_marked: application_id(session).await? == Some(MARK),
        has_tables: has_own || is_bedrock_table(session).await?,
    })
}

async fn is_unused(session: &mut Session) -> Result<bool> {
    let has_schema = sql::exists(session, statement!("SELECT 1 FROM sqlite_schema"), &[]).await?;
    Ok(!has_schema && application_id(session).await? == Some(0))
}

/// Marks the database as the cache's own, unless anything has been stored in it.
pub async fn mark_if_unused(session: &mut Session) -> Result<()> {
    if is_unused(session).await? {
        let mark = Statement::new(&format!("PRAGMA application_id = {MARK}"));
        sql::run(session, &mark, &[]).await?;
    }
    Ok(())
}
