//! The work that no client asks for: reclaiming expired keys, evicting when SQL has filled the cache or
//! its limit has been lowered, and replacing an earlier release's triggers.

use dolerite_engine::{Result, Session};

use super::eviction::measure;
use super::keyspace::time;
use super::{Cache, DATABASES, now};
use crate::{sql, statement};

/// The keys that one transaction deletes, so that other writers never wait long.
const KEYS_PER_TURN: usize = 256;

/// When there will next be work, unless a commit brings it forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outlook {
    commit: u64,
    due_at: i64,
}

impl Outlook {
    pub fn is_due(&self) -> bool {
        self.due_at < now()
    }

    pub fn is_as_of(&self, commit: u64) -> bool {
        self.commit == commit
    }

    /// `None` if the database has a cache, and so needs a closer look.
    pub async fn without_cache(session: &mut Session) -> Result<Option<Self>> {
        let (commit, due_at) = (session.commit_number().await?, i64::MAX);
        let query = statement!("SELECT 1 FROM sqlite_schema WHERE name = 'cache_usage'");
        let found = sql::first_row(session, query, &[], |_| ()).await?;
        Ok(found.is_none().then_some(Self { commit, due_at }))
    }
}

impl Cache {
    pub async fn outlook(&self, session: &mut Session, lane: usize) -> Result<Outlook> {
        let mut snapshot = self.snapshot(session, lane).await?;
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
        Ok(Outlook { commit, due_at })
    }

    /// Does a little of the work that is due, in one transaction. Returns whether there may be more.
    pub async fn tidy(&self, session: &mut Session) -> Result<bool> {
        sql::begin(session).await?;
        let outcome = async {
            let mut writer = self.writer.lock().await;
            let mut transaction = writer.enter(self, session).await?;
            for database in transaction.outdated().await? {
                transaction.prepare_to_write(database, false).await?;
            }
            let has_more = transaction.reclaim(KEYS_PER_TURN as i64).await? >= KEYS_PER_TURN as u64
                || (writer
                    .evictor
                    .make_room(&mut transaction, u64::MAX, KEYS_PER_TURN))
                .await?;
            writer.layouts = transaction.layouts;
            Ok(has_more)
        }
        .await;
        sql::end(session, outcome).await
    }
}
