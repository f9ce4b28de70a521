//! The placements as rows of a database in shard 0, which clients can neither see nor name.
//!
//! | Table        | Holds                                                                              |
//! |--------------|------------------------------------------------------------------------------------|
//! | `placements` | a row for each database                                                            |
//! | `journal`    | the names of the latest changes, so that a node need read only those rows again    |
//! | `former`     | the copies that moves and drops have ended, so that their history can be found     |
//! | `layout`     | the id under which the shards' backups are stored, for a restore                   |
//!
//! In the names of columns, `lineage` is a database id and `stay` is the number of a placement epoch.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use dolerite_archive::{CopyRecord, DatabaseRecord, Directory};
use dolerite_cluster::{CopyStatus, Placement, PlacementEpoch, PlacementPhase};
use dolerite_engine::{Engine, Error, Result, Session, Value, Values, inspect};
use dolerite_platform::clock;
use dolerite_runtime::loop_index;
use dolerite_services::sql;
use dolerite_store::{DatabaseId, Term};

use crate::config::PLACEMENT_DATABASE;
use crate::schema::{Schema, commit, integer, run};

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

// Both of these queries give a leading column, the eight columns of a placement, and a version of the journal.
// `ALL` gives one row even if there are no placements, for the sake of the version.
const ALL: &str =
    "SELECT *, (SELECT max(version) FROM journal) FROM (SELECT 1 AS one) LEFT JOIN placements";
const CHANGED: &str = "SELECT version, name, lineage, phase, shard, stay, other_shard, other_stay, last_stay, version \
                       FROM journal LEFT JOIN placements USING (name) WHERE version > ? ORDER BY version";
const FORMER: &str = "SELECT name, lineage, shard, stay, last_commit, last_index FROM former";

/// How each phase is stored.
const PHASES: [(PlacementPhase, &str); 6] = [
    (PlacementPhase::Creating, "creating"),
    (PlacementPhase::Ready, "ready"),
    (PlacementPhase::Moving, "moving"),
    (PlacementPhase::Cancelling, "staying"),
    (PlacementPhase::CleaningUp, "clearing"),
    (PlacementPhase::Dropping, "dropping"),
];

fn number(row: &Values, column: usize) -> Option<u64> {
    sql::integer(row.get(column)).map(i64::cast_unsigned)
}

fn text(row: &Values, column: usize) -> Option<&str> {
    sql::as_text(row.get(column))
}

fn placement_epoch(row: &Values, column: usize) -> Option<PlacementEpoch> {
    Some(PlacementEpoch {
        shard: number(row, column)? as u32,
        number: number(row, column + 1)? as u32,
    })
}

/// Gives `None` for a row in which the outer join has found no placement.
fn decode(row: &Values) -> Option<Placement> {
    let stored_phase = text(row, 3)?;
    Some(Placement {
        name: text(row, 1)?.to_owned(),
        database_id: number(row, 2)?.into(),
        phase: PHASES.iter().find(|(_, word)| *word == stored_phase)?.0,
        home: placement_epoch(row, 4)?,
        other: placement_epoch(row, 6),
        last_number: number(row, 8)? as u32,
    })
}

/// Runs a query on the tables, which gives no rows until they exist.
fn query(engine: &Engine, sql: &str, parameters: &[Value<'_>]) -> Result<Vec<Values>> {
    let Some(database) = engine.shard().database(PLACEMENT_DATABASE) else {
        return Ok(Vec::new());
    };
    let mut session = engine.session_on(&database, loop_index());
    let format = session.query_schema("PRAGMA user_version", &Values::new())?;
    if !SCHEMA.is_at(format[0].get(0))? {
        return Ok(Vec::new());
    }
    session.query_schema(sql, &parameters.iter().copied().collect())
}

pub(super) struct Changes {
    /// The version of the journal that these changes lead to.
    pub version: i64,
    /// Whether the journal was too short, so that these are all the placements there are.
    pub is_complete: bool,
    /// A name without a placement is that of a database which is gone.
    pub placements: Vec<(String, Option<Placement>)>,
}

pub(super) fn changes_since(engine: &Engine, version: i64) -> Result<Changes> {
    let mut rows = query(engine, CHANGED, &[Value::Integer(version)])?;
    let has_gap = |first: &Values| first.get(0) != Value::Integer(version + 1);
    let is_complete = rows.first().is_some_and(has_gap);
    if is_complete {
        rows = query(engine, ALL, &[])?;
    }
    let latest = rows.last().and_then(|row| sql::integer(row.get(9)));
    let change = |row: &Values| Some((text(row, 1)?.to_owned(), decode(row)));
    Ok(Changes {
        version: latest.unwrap_or(version),
        is_complete,
        placements: rows.iter().filter_map(change).collect(),
    })
}

/// Lists the databases that have had `name`, together with the one that has it at `present`.
pub(super) fn history_of(
    engine: &Engine,
    name: &str,
    present: Option<Placement>,
) -> Result<Vec<DatabaseRecord>> {
    let select = format!("{FORMER} WHERE name = ? ORDER BY rowid");
    let former = query(engine, &select, &[sql::text(name)])?;
    Ok(database_records(present, &former))
}

/// Groups copies by their database. `former` has the earliest copy first, and the result has the latest database first.
fn database_records(
    present: impl IntoIterator<Item = Placement>,
    former: &[Values],
) -> Vec<DatabaseRecord> {
    // Each record comes with the position in `former` of its latest copy.
    let mut records = BTreeMap::<DatabaseId, (usize, DatabaseRecord)>::new();
    let empty = |name: &str, database_id| DatabaseRecord {
        name: name.to_owned(),
        database_id,
        present: Vec::new(),
        former: Vec::new(),
    };
    for (position, row) in former.iter().enumerate().rev() {
        if let Some(name) = text(row, 0)
            && let Some(id) = number(row, 1).map(DatabaseId::from)
            && let Some(epoch) = placement_epoch(row, 2)
        {
            let (_, record) = records.entry(id).or_insert((position, empty(name, id)));
            record.former.push(CopyRecord {
                shard: epoch.shard,
                id: epoch.copy_id(id),
                last_commit: number(row, 4).map(Into::into),
                last_index: number(row, 5).map(Into::into),
            });
        }
    }
    for placement in present {
        let id = placement.database_id;
        let (position, record) = records.entry(id).or_insert((0, empty(&placement.name, id)));
        *position = usize::MAX;
        if placement.exists() {
            record
                .present
                .extend(placement.candidates().map(|epoch| CopyRecord {
                    shard: epoch.shard,
                    id: epoch.copy_id(id),
                    last_commit: None,
                    last_index: None,
                }));
        }
    }
    let mut records = Vec::from_iter(records.into_values());
    records.sort_by_key(|(position, _)| Reverse(*position));
    records.into_iter().map(|(_, record)| record).collect()
}

/// Reads a restored file of the tables, to tell a restore where the other databases are.
pub fn read_directory(path: &Path) -> std::result::Result<Directory, String> {
    let query = |sql: &str| inspect::query(path, sql);
    let read = || {
        if !SCHEMA.is_at(query("PRAGMA user_version")?[0].get(0))? {
            return Ok(Directory {
                layout: 0,
                databases: Vec::new(),
            });
        }
        // Whether a creation was finished is for the backup of its shard to say.
        let present = query(ALL)?;
        let present = present.iter().filter_map(decode);
        let present = present.filter(|one| one.phase != PlacementPhase::Creating);
        let former = query(&format!("{FORMER} ORDER BY rowid"))?;
        let layout = query("SELECT id FROM layout")?;
        Ok::<_, Error>(Directory {
            layout: layout.first().and_then(|row| number(row, 0)).unwrap_or(0),
            databases: database_records(present, &former),
        })
    };
    read().map_err(|error| error.to_string())
}

/// A copy that a move or a drop has ended.
pub(super) struct EndedCopy {
    pub database_id: DatabaseId,
    pub epoch: PlacementEpoch,
    pub status: CopyStatus,
    /// Recording this copy forgets those that ended longer ago than this.
    pub retention: Duration,
}

/// Stores or deletes the placement of `name`. The change becomes durable within `term`, or not at all.
pub(super) async fn write(
    engine: &Engine,
    term: Term,
    layout_id: u64,
    name: &str,
    placement: Option<&Placement>,
    ended: Option<EndedCopy>,
) -> Result<()> {
    let shard = engine.shard();
    if shard.database(PLACEMENT_DATABASE).is_none() {
        match shard.create_database(PLACEMENT_DATABASE, None) {
            Ok(created) | Err(dolerite_store::Error::BeingCreated(_, created)) => {
                created.durable().await?
            }
            Err(dolerite_store::Error::Exists(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let session = &mut engine.session(PLACEMENT_DATABASE, loop_index())?;
    session.request = Some(shard.new_request_id(term));
    sql::begin(session).await?;
    if SCHEMA.create_if_missing(session).await? {
        let insert = "INSERT INTO layout VALUES (?)";
        run(session, insert, &[integer(layout_id)]).await?;
    }
    let name = sql::text(name);
    run(session, "DELETE FROM placements WHERE name = ?", &[name]).await?;
    if let Some(placement) = placement {
        insert_placement(session, placement).await?;
    }
    run(session, "INSERT INTO journal (name) VALUES (?)", &[name]).await?;
    let trim = "DELETE FROM journal WHERE version <= (SELECT max(version) FROM journal) - ?";
    run(session, trim, &[Value::Integer(JOURNAL_LENGTH)]).await?;
    if let Some(ended) = ended {
        insert_former(session, name, ended).await?;
    }
    commit(session).await
}

async fn insert_placement(session: &mut Session, placement: &Placement) -> Result<()> {
    let phase = PHASES.iter().find(|(phase, _)| *phase == placement.phase);
    let Placement { home, other, .. } = placement;
    let row = [
        sql::text(&placement.name),
        integer(placement.database_id),
        sql::text(phase.expect("every phase is listed").1),
        integer(home.shard),
        integer(home.number),
        other.map_or(Value::Null, |other| integer(other.shard)),
        other.map_or(Value::Null, |other| integer(other.number)),
        integer(placement.last_number),
    ];
    let insert = "INSERT INTO placements VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
    run(session, insert, &row).await
}

async fn insert_former(session: &mut Session, name: Value<'_>, ended: EndedCopy) -> Result<()> {
    let now = clock::unix_time().as_secs();
    let EndedCopy { epoch, status, .. } = ended;
    let row = [
        name,
        integer(ended.database_id),
        integer(epoch.shard),
        integer(epoch.number),
        status
            .ownership
            .map_or(Value::Null, |_| integer(status.commit)),
        integer(status.index),
        integer(now),
    ];
    let insert = "INSERT INTO former VALUES (?, ?, ?, ?, ?, ?, ?)";
    run(session, insert, &row).await?;
    let oldest = integer(now.saturating_sub(ended.retention.as_secs()));
    run(session, "DELETE FROM former WHERE ended < ?", &[oldest]).await
}
