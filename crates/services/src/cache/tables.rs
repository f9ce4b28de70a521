//! The cache's tables: finding out which are there, and making them.
//!
//! Database 0 is Bedrock's table `cache` with two more columns, and database N is `cache_N`. The fields of
//! hashes are in `cache_fields` and `cache_N_fields`. The totals in `cache_usage` are kept by [`triggers`].

use std::sync::LazyLock;

use dolerite_engine::{Result, SchemaVersion, Session, Statement, Value};

use super::{DATABASES, triggers};
use crate::table::Table;
use crate::{sql, statement};

const SERVICE: &str = "the cache";
/// Past this many bytes, emptying a database is worth a change of the schema.
const LARGE_DATABASE: i64 = 256 << 10;
const NAMES: [[&str; 2]; DATABASES as usize] = {
    macro_rules! names {
        ($($number:literal)*) => {
            [["cache", "cache_fields"], $([concat!("cache_", $number), concat!("cache_", $number, "_fields")]),*]
        };
    }
    names!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
};

pub(super) const USAGE: Table = Table {
    name: "cache_usage",
    service: SERVICE,
    columns: &["db", "keys", "bytes"],
    definition: &[
        "CREATE TABLE cache_usage (db INTEGER PRIMARY KEY, keys INTEGER NOT NULL, \
                   bytes INTEGER NOT NULL)",
    ],
};
const KEY_COLUMNS: &[&str] = &["name", "value", "expires_at", "is_hash"];
const FIELD_COLUMNS: &[&str] = &["name", "field", "value"];

// These have row ids because a table without them reads whole values as it searches. A value comes last, so
// that its neighbours can be read without it.
const CREATE_KEYS: &str = "CREATE TABLE {keys} (name TEXT NOT NULL PRIMARY KEY, expires_at INTEGER, \
                           is_hash INTEGER NOT NULL DEFAULT 0, value BLOB NOT NULL)";
const CREATE_FIELDS: &str = "CREATE TABLE {fields} (name TEXT NOT NULL, field TEXT NOT NULL, \
                             value BLOB NOT NULL, PRIMARY KEY (name, field))";
const ADOPT_BEDROCKS: &[&str] = &[
    "ALTER TABLE cache ADD COLUMN expires_at INTEGER",
    "ALTER TABLE cache ADD COLUMN is_hash INTEGER NOT NULL DEFAULT 0",
];
const RECOUNT: &[&str] = &[
    "DELETE FROM {fields} WHERE name NOT IN (SELECT name FROM {keys} WHERE is_hash)",
    "INSERT INTO cache_usage (db, keys, bytes) SELECT {db}, count(*), coalesce(sum({key size}), 0) \
     + (SELECT coalesce(sum({field size}), 0) FROM {fields}) FROM {keys} WHERE true \
     ON CONFLICT (db) DO UPDATE SET keys = excluded.keys, bytes = excluded.bytes",
];

/// The end of each one's name, and the rest of its definition.
const INDEXES: [(&str, &str); 2] = [
    (
        "by_expiry",
        "ON {keys} (expires_at) WHERE expires_at IS NOT NULL",
    ),
    // Within a name it is in order of row id, which is the order of insertion and a cursor for scans.
    ("fields_in_order", "ON {fields} (name)"),
];

/// What goes with the two tables: its kind, the end of its name, and the rest of its definition.
static FITTINGS: LazyLock<Vec<(&str, String, String)>> = LazyLock::new(|| {
    let indexes = INDEXES.map(|(ending, rest)| ("INDEX", ending.into(), rest.into()));
    let triggers = triggers::all().map(|(ending, rest)| ("TRIGGER", ending, rest));
    let displaced = ("TABLE", "displaced".into(), triggers::DISPLACED.into());
    [displaced]
        .into_iter()
        .chain(indexes)
        .chain(triggers)
        .collect()
});

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keys {
    Missing,
    /// Imported, and not yet written to.
    Bedrocks,
    Own,
}

/// What there is of one numbered database. Reading works with any layout, and writing needs it complete.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Layout {
    pub keys: Keys,
    pub has_fields: bool,
    pub is_complete: bool,
    /// It has the triggers of release 0.1.0, which miss some changes.
    pub is_outdated: bool,
}

/// The layouts found under one version of the schema.
#[derive(Clone, Copy, Default)]
pub(super) struct Layouts {
    pub schema: SchemaVersion,
    pub known: [Option<Layout>; DATABASES as usize],
}

impl Layouts {
    /// Those that still hold under `schema`.
    pub fn at(self, schema: SchemaVersion) -> Self {
        let known = if self.schema == schema {
            self.known
        } else {
            Default::default()
        };
        Self { schema, known }
    }
}

/// The version that the session's open transaction sees.
pub(super) async fn schema(session: &mut Session) -> Result<SchemaVersion> {
    Ok(session.describe(statement!("SELECT 1")).await?.schema)
}

pub(super) fn names(database: u8) -> [&'static str; 2] {
    NAMES[usize::from(database)]
}

/// Fills in the names and sizes in `template`.
pub(super) fn expand(template: &str, database: u8) -> String {
    let [keys, fields] = names(database);
    let mut sql = (template.replace("{keys}", keys))
        .replace("{fields}", fields)
        .replace("{displaced}", &fitting_name(database, "displaced"))
        .replace("{db}", &database.to_string());
    for row in ["", "new.", "old."] {
        // Not `octet_length`, which older programs that open the file do not have.
        let length = |column| format!("length(CAST({row}{column} AS BLOB))");
        for (kind, name) in [("key", "name"), ("field", "field")] {
            let size = format!("({} + {})", length(name), length("value"));
            sql = sql.replace(&format!("{{{row}{kind} size}}"), &size);
        }
    }
    sql
}

fn table(name: &'static str, columns: &'static [&'static str]) -> Table {
    Table {
        name,
        service: SERVICE,
        columns,
        definition: &[],
    }
}

fn fitting_name(database: u8, ending: &str) -> String {
    format!("dolerite_{}_{ending}", names(database)[0])
}

/// Fails if one of the tables is somebody else's.
pub(super) async fn inspect(session: &mut Session, database: u8) -> Result<Layout> {
    let [keys_name, fields_name] = names(database);
    let keys = if database == 0 && is_bedrocks(session).await? {
        Keys::Bedrocks
    } else if table(keys_name, KEY_COLUMNS)
        .inspect(session)
        .await?
        .is_empty()
    {
        Keys::Missing
    } else {
        Keys::Own
    };
    let fields = table(fields_name, FIELD_COLUMNS).inspect(session).await?;
    let has_fields = !fields.is_empty();
    let mut is_complete = !USAGE.inspect(session).await?.is_empty() && keys == Keys::Own;

    // The columns alone are common enough, and the first write would empty it.
    if has_fields && keys != Keys::Own && !has_fitting(session, database, "fields_in_order").await?
    {
        return Err(
            table(fields_name, FIELD_COLUMNS).misshapen(session, "the cache did not make it")
        );
    }
    let is_outdated = is_complete
        && has_fields
        && has_fitting(session, database, "inserting").await?
        && !has_fitting(session, database, "replaced").await?;
    for (_, ending, _) in FITTINGS.iter() {
        is_complete = is_complete && has_fitting(session, database, ending).await?;
    }
    Ok(Layout {
        keys,
        has_fields,
        is_complete,
        is_outdated,
    })
}

/// One that has gone along with a renamed table does not count.
async fn has_fitting(session: &mut Session, database: u8, ending: &str) -> Result<bool> {
    let query = statement!(
        "SELECT 1 FROM sqlite_schema WHERE name = ?1 AND tbl_name IN (?1, ?2, ?3, 'cache_usage')"
    );
    let (name, [keys, fields]) = (fitting_name(database, ending), names(database));
    let names = [&name, keys, fields].map(sql::text);
    Ok(sql::first_row(session, query, &names, |_| ())
        .await?
        .is_some())
}

/// Many a table has just these two columns, but Bedrock's comes with `cacheSize`.
pub(super) async fn is_bedrocks(session: &mut Session) -> Result<bool> {
    let query = statement!(
        "SELECT 1 FROM sqlite_schema WHERE name = 'cacheSize' AND 'name 1, value 0' = \
         (SELECT group_concat(name || ' ' || pk, ', ') FROM pragma_table_xinfo('cache', 'main'))"
    );
    Ok(sql::first_row(session, query, &[], |_| ()).await?.is_some())
}

/// Makes whatever `layout` lacks, in the session's open transaction.
pub(super) async fn complete(session: &mut Session, database: u8, layout: Layout) -> Result<()> {
    USAGE.create_if_missing(session).await?;
    let tables = match layout.keys {
        Keys::Missing => &[CREATE_KEYS],
        Keys::Bedrocks => ADOPT_BEDROCKS,
        Keys::Own => &[],
    };
    let fields = (!layout.has_fields).then_some(&CREATE_FIELDS);
    let mut script: Vec<String> = tables.iter().chain(fields).map(|&sql| sql.into()).collect();
    for (kind, ending, definition) in FITTINGS.iter() {
        // Building a large index again would hold the write lock for long.
        if *kind != "TRIGGER" && has_fitting(session, database, ending).await? {
            continue;
        }
        let name = fitting_name(database, ending);
        // One that is there may have gone along with a table that was renamed.
        script.push(format!("DROP {kind} IF EXISTS {name}"));
        script.push(format!("CREATE {kind} {name} {definition}"));
    }
    script.extend(RECOUNT.iter().map(|&sql| sql.into()));
    run_all(session, database, &script).await
}

/// Deletes every key of a database whose `layout` is complete.
pub(super) async fn empty(session: &mut Session, database: u8, layout: Layout) -> Result<()> {
    let query = statement!("SELECT 1 FROM cache_usage WHERE db = ?1 AND bytes > ?2");
    let large = [database.into(), LARGE_DATABASE].map(Value::Integer);
    if sql::first_row(session, query, &large, |_| ())
        .await?
        .is_none()
    {
        return run_all(session, database, &["DELETE FROM {keys}"]).await;
    }
    // Without triggers SQLite frees whole pages, and neither reads their rows nor writes them again.
    let unfit = |ending| format!("DROP TRIGGER {}", fitting_name(database, ending));
    run_all(session, database, &["deleted", "field_deleted"].map(unfit)).await?;
    run_all(
        session,
        database,
        &["DELETE FROM {keys}", "DELETE FROM {fields}"],
    )
    .await?;
    complete(session, database, layout).await
}

async fn run_all(
    session: &mut Session,
    database: u8,
    templates: &[impl AsRef<str> + Sync],
) -> Result<()> {
    for template in templates {
        let statement = Statement::new(&expand(template.as_ref(), database));
        sql::run(session, &statement, &[]).await?;
    }
    Ok(())
}
