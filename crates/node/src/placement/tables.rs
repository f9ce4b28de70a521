//! The placements as rows of a database in shard 0, which clients can neither see nor name.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use dolerite_archive::{CopyRecord, DatabaseRecord, Directory};
use dolerite_cluster::{CopyStatus, Phase, Placement, PlacementEpoch};
use dolerite_engine::{Engine, Session, inspect};
use dolerite_services::sql::{self, begin, run};
use dolerite_services::statement;
use parking_lot::RwLock;

use super::Index;
use crate::runtime::current_lane;
use crate::schema::Schema;
use crate::{Error, Node, Result, Value, Values};

pub const PLACEMENT_DATABASE: &str = "_placement";

/// A node that has missed more changes than this reads all the placements again.
const JOURNAL_LENGTH: i64 = 1024;
const SCHEMA: Schema = Schema {
    subject: "the placements",
    format: 1,
    definition: DEFINITION,
};
const DEFINITION: &str = "
    CREATE TABLE layout (id INTEGER NOT NULL) STRICT;
    CREATE TABLE placements (
        name TEXT PRIMARY KEY, lineage INTEGER NOT NULL, phase TEXT NOT NULL, shard INTEGER NOT NULL,
        stay INTEGER NOT NULL, other_shard INTEGER, other_stay INTEGER, last_stay INTEGER NOT NULL
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE journal (version INTEGER PRIMARY KEY, name TEXT NOT NULL) STRICT;
    CREATE TABLE former (
        name TEXT NOT NULL, lineage INTEGER NOT NULL, shard INTEGER NOT NULL, stay INTEGER NOT NULL,
        last_commit INTEGER, last_index INTEGER NOT NULL, ended INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX former_by_name ON former (name);
    CREATE INDEX former_by_age ON former (ended)";

/// These two give a placement's columns, and then a version.
const ALL: &str =
    "SELECT *, (SELECT max(version) FROM journal) FROM (SELECT 1 AS one) LEFT JOIN placements";
const CHANGED: &str = "SELECT version, name, lineage, phase, shard, stay, other_shard, other_stay, last_stay, version \
                       FROM journal LEFT JOIN placements USING (name) WHERE version > ? ORDER BY version";
const FORMER: &str = "SELECT name, lineage, shard, stay, last_commit, last_index FROM former";

const PHASES: [(Phase, &str); 6] = [
    (Phase::Creating, "creating"),
    (Phase::Ready, "ready"),
    (Phase::Moving, "moving"),
    (Phase::Staying, "staying"),
    (Phase::Clearing, "clearing"),
    (Phase::Dropping, "dropping"),
];

fn number(row: &Values, column: usize) -> Option<u64> {
    sql::integer(row.get(column)).map(i64::cast_unsigned)
}

fn text(row: &Values, column: usize) -> Option<&str> {
    sql::as_text(row.get(column))
}

fn integer(number: impl Into<u64>) -> Value<'static> {
    Value::Integer(number.into().cast_signed())
}

fn placement_epoch(row: &Values, column: usize) -> Option<PlacementEpoch> {
    Some(PlacementEpoch {
        shard: number(row, column)? as u32,
        number: number(row, column + 1)? as u32,
    })
}

/// `None` where the row has no placement.
fn decode(row: &Values) -> Option<Placement> {
    Some(Placement {
        name: text(row, 1)?.to_owned(),
        database_id: number(row, 2)?,
        phase: PHASES
            .iter()
            .find(|(_, word)| Some(*word) == text(row, 3))?
            .0,
        home: placement_epoch(row, 4)?,
        other: placement_epoch(row, 6),
        last_number: number(row, 8)? as u32,
    })
}

/// `None` until there are tables.
fn open(engine: &Engine) -> Result<Option<Session>> {
    let Some(database) = engine.shard().database(PLACEMENT_DATABASE) else {
        return Ok(None);
    };
    let mut session = engine.session_on(&database, current_lane());
    let version = session.peek("PRAGMA user_version", &Values::new())?;
    Ok(SCHEMA.is_at(version[0].get(0))?.then_some(session))
}

pub(super) fn follow(engine: &Engine, copy: &RwLock<Index>) -> Result<()> {
    let Some(mut session) = open(engine)? else {
        return Ok(());
    };
    let known = copy.read().version;
    let mut rows = session.peek(CHANGED, &Values::from_iter([Value::Integer(known)]))?;
    let is_whole = rows
        .first()
        .is_some_and(|first| first.get(0) != Value::Integer(known + 1));
    if is_whole {
        rows = session.peek(ALL, &Values::new())?;
    }
    let mut copy = copy.write();
    if is_whole {
        *copy = Index::default();
    }
    for row in &rows {
        copy.version = number(row, 9).unwrap_or_default().cast_signed();
        text(row, 1).inspect(|name| copy.set(name, decode(row)));
    }
    Ok(())
}

/// `former` has the earliest first.
fn databases(present: impl Iterator<Item = Placement>, former: &[Values]) -> Vec<DatabaseRecord> {
    // By lineage, each with when it last ended a stay.
    let mut all = BTreeMap::<u64, (usize, DatabaseRecord)>::new();
    let new = |name: &str, database_id| DatabaseRecord {
        name: name.to_owned(),
        database_id,
        present: Vec::new(),
        former: Vec::new(),
    };
    for (order, row) in former.iter().enumerate().rev() {
        if let (Some(name), Some(database_id), Some(placement_epoch)) =
            (text(row, 0), number(row, 1), placement_epoch(row, 2))
        {
            let (last_commit, last_index) = (number(row, 4), number(row, 5));
            let (_, resident) = all
                .entry(database_id)
                .or_insert_with(|| (order, new(name, database_id)));
            resident.former.push(CopyRecord {
                shard: placement_epoch.shard,
                id: placement_epoch.id(database_id),
                last_commit,
                last_index,
            });
        }
    }
    for placement in present {
        let database_id = placement.database_id;
        let (order, resident) = all
            .entry(database_id)
            .or_insert_with(|| (0, new(&placement.name, database_id)));
        let copy_record = |placement_epoch: PlacementEpoch| CopyRecord {
            shard: placement_epoch.shard,
            id: placement_epoch.id(database_id),
            last_commit: None,
            last_index: None,
        };
        *order = usize::MAX;
        resident.present.extend(
            placement
                .candidates()
                .filter(|_| placement.exists())
                .map(copy_record),
        );
    }
    let mut all = Vec::from_iter(all.into_values());
    all.sort_by_key(|(order, _)| std::cmp::Reverse(*order));
    all.into_iter().map(|(_, resident)| resident).collect()
}

/// For a restore, from the tables' file.
pub fn read_directory(path: &Path) -> std::result::Result<Directory, String> {
    let query = |sql: &str| inspect::query(path, sql);
    let read = || {
        if !SCHEMA.is_at(query("PRAGMA user_version")?[0].get(0))? {
            return Ok(Directory {
                layout: 0,
                databases: Vec::new(),
            });
        }
        let (present, former) = (query(ALL)?, query(&format!("{FORMER} ORDER BY rowid"))?);
        // Whether a creation was finished is for its shard's archive to say.
        let present = present.iter().filter_map(decode);
        let present = present.filter(|one| one.phase != Phase::Creating);
        Ok::<_, Error>(Directory {
            layout: query("SELECT id FROM layout")?
                .first()
                .and_then(|row| number(row, 0))
                .unwrap_or_default(),
            databases: databases(present, &former),
        })
    };
    read().map_err(|error| error.to_string())
}

impl Node {
    /// What the shards' backups are kept under.
    pub(crate) fn layout_id(&self) -> u64 {
        self.membership()
            .and_then(|nodes| Some(nodes.layout.as_ref()?.id))
            .unwrap_or_default()
    }

    /// The databases that have or have had `name`, the latest first.
    pub(crate) fn databases(&self, name: &str) -> Result<Vec<DatabaseRecord>> {
        // First, so that a stay which ends meanwhile is in both and not in neither.
        let present = self.placement(name)?.filter(Placement::exists);
        let (sql, name) = (
            format!("{FORMER} WHERE name = ? ORDER BY rowid"),
            Value::Text(name.as_bytes()),
        );
        let former =
            open(&self.engine)?.map(|mut session| session.peek(&sql, &Values::from_iter([name])));
        Ok(databases(
            present.into_iter(),
            &former.transpose()?.unwrap_or_default(),
        ))
    }

    /// Makes a change durable, in the reign of `term` or not at all. `ended` is a stay of `old`.
    pub(super) async fn record(
        &self,
        term: u64,
        old: &Placement,
        new: Option<&Placement>,
        ended: Option<(PlacementEpoch, CopyStatus)>,
    ) -> Result<()> {
        let shard = self.engine.shard();
        if shard.database(PLACEMENT_DATABASE).is_none() {
            match shard.create_database(PLACEMENT_DATABASE, None) {
                Ok(created) | Err(dolerite_store::Error::BeingCreated(_, created)) => {
                    created.durable().await?
                }
                Err(dolerite_store::Error::Exists(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let session = &mut self.engine.session(PLACEMENT_DATABASE, current_lane())?;
        session.request = Some(shard.new_request_id(term));
        begin(session).await?;
        if SCHEMA.create_if_missing(session).await? {
            run(
                session,
                statement!("INSERT INTO layout VALUES (?)"),
                &[integer(self.layout_id())],
            )
            .await?;
        }
        save(session, &old.name, new).await?;
        if let Some((ended, history)) = ended.zip(self.history.as_ref()) {
            save_ended(session, old, ended, history.reach().as_secs()).await?;
        }
        run(session, statement!("COMMIT"), &[]).await?;
        session.take_receipt().unwrap_or_default().durable().await
    }
}

async fn save(session: &mut Session, name: &str, placement: Option<&Placement>) -> Result<()> {
    let name = Value::Text(name.as_bytes());
    run(
        session,
        statement!("DELETE FROM placements WHERE name = ?"),
        &[name],
    )
    .await?;
    if let Some(Placement {
        database_id,
        phase,
        home,
        other,
        last_number,
        ..
    }) = placement
    {
        let (_, phase) = PHASES
            .iter()
            .find(|(one, _)| one == phase)
            .expect("all are there");
        let row = [
            name,
            integer(*database_id),
            Value::Text(phase.as_bytes()),
            integer(home.shard),
            integer(home.number),
            other.map_or(Value::Null, |other| integer(other.shard)),
            other.map_or(Value::Null, |other| integer(other.number)),
            integer(*last_number),
        ];
        run(
            session,
            statement!("INSERT INTO placements VALUES (?, ?, ?, ?, ?, ?, ?, ?)"),
            &row,
        )
        .await?;
    }
    let version = run(
        session,
        statement!("INSERT INTO journal (name) VALUES (?)"),
        &[name],
    )
    .await?
    .last_insert_rowid;
    let oldest = Value::Integer(version - JOURNAL_LENGTH);
    run(
        session,
        statement!("DELETE FROM journal WHERE version <= ?"),
        &[oldest],
    )
    .await
    .map(drop)
}

/// Also forgets the stays that ended more than `kept_seconds` ago.
async fn save_ended(
    session: &mut Session,
    of: &Placement,
    (placement_epoch, found): (PlacementEpoch, CopyStatus),
    kept_seconds: u64,
) -> Result<()> {
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs();
    let row = [
        Value::Text(of.name.as_bytes()),
        integer(of.database_id),
        integer(placement_epoch.shard),
        integer(placement_epoch.number),
        found
            .ownership
            .map_or(Value::Null, |_| integer(found.commit)),
        integer(found.index),
        integer(now),
    ];
    run(
        session,
        statement!("INSERT INTO former VALUES (?, ?, ?, ?, ?, ?, ?)"),
        &row,
    )
    .await?;
    let oldest = integer(now.saturating_sub(kept_seconds));
    run(
        session,
        statement!("DELETE FROM former WHERE ended < ?"),
        &[oldest],
    )
    .await
    .map(drop)
}
