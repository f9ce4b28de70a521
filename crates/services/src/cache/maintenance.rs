//! The work that no client asks for: reclaiming expired keys, evicting when SQL has filled the cache or
//! its limit has been lowered, and replacing an earlier release's triggers.

use dolerite_engine::{Result, Session};
use dolerite_store::CommitNumber;

use super::eviction::measure;
use super::keyspace::time;
use super::{Cache, DATABASES, now};
use crate::{sql, statement};

/// The keys that one transaction deletes, so that other writers never wait long.
const KEYS_PER_TRANSACTION: usize = 256;

/// When the cache next needs maintenance, as of one commit. A later commit may bring that forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MaintenanceSchedule {
    commit: CommitNumber,
    due_at: i64,
}

impl MaintenanceSchedule {
    pub fn is_due(&self) -> bool {
        self.due_at < now()
    }

    pub fn is_as_of(&self, commit: CommitNumber) -> bool {
        self.commit == commit
    }

    /// The schedule of a database that has no cache tables, which is found without a [`Cache`]. Returns `None` if it has some.
    pub async fn without_cache(session: &mut Session) -> Result<Option<Self>> {
        let (commit, due_at) = (session.commit_number().await?, i64::MAX);
        let query = statement!("SELECT 1 FROM sqlite_schema WHERE name = 'cache_usage'");
        let has_cache = sql::exists(session, query, &[]).await?;
        Ok((!has_cache).then_some(Self { commit, due_at }))
    }
}

impl Cache {
    pub async fn maintenance_schedule(
        &self,
        session: &mut Session,
        loop_index: usize,
    ) -> Result<MaintenanceSchedule> {
        let mut snapshot = self.begin_read(session, loop_index).await?;
        let (mut due_at, mut has_tables) = (i64::MAX, false);
        for database in 0..DATABASES {
            if let Some(statements) = snapshot.complete(database).await? {
                let query = &statements.next_expiry;
                let next = sql::first_row(snapshot.session, query, &[], |row| time(row.get(0)));
                due_at = next
                    .await?
                    .flatten()
                    .map_or(due_at, |next| next.min(due_at));
                has_tables = true;
            }
        }
        if !snapshot.outdated().await?.is_empty()
            || has_tables && measure(&mut snapshot).await? > self.options.max_size
        {
            due_at = i64::MIN;
        }
        let commit = snapshot.commit;
        Ok(MaintenanceSchedule { commit, due_at })
    }

    /// Does a little of the work that is due, in one transaction. Returns whether there may be more.
    pub async fn maintain(&self, session: &mut Session) -> Result<bool> {
        sql::begin(session).await?;
        let outcome = async {
            let mut writer = self.writer.lock().await;
            let mut transaction = writer.enter(self, session).await?;
            for database in transaction.outdated().await? {
                transaction.prepare_to_write(database, false).await?;
            }
            let has_more = transaction.reclaim(KEYS_PER_TRANSACTION as i64).await?
                >= KEYS_PER_TRANSACTION as u64
                || (writer
                    .evictor
                    .make_room(&mut transaction, u64::MAX, KEYS_PER_TRANSACTION))
                .await?;
            writer.layouts = transaction.layouts;
            Ok(has_more)
        }
        .await;
        sql::end(session, outcome).await
    }
}
