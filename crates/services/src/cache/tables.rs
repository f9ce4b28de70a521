//! The cache's tables: finding out which are there, and making them.
//!
//! Database 0 is Bedrock's table `cache` with two more columns, and database N is `cache_N`. The fields of
//! hashes are in `cache_fields` and `cache_N_fields`. The totals in `cache_usage` are kept by [`triggers`].

use std::sync::LazyLock;

use dolerite_engine::{Result, SchemaVersion, Session, Value};

use super::{DATABASES, triggers};
use crate::table::Table;
use crate::{sql, statement};

const SERVICE: &str = "the cache";
/// A database of more bytes than this is emptied with its triggers dropped, which is faster but changes the schema.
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

// These tables have row ids because a WITHOUT ROWID table reads whole values as it searches. The value is the
// last column, so that the others can be read without it.
const CREATE_KEYS: &str = "CREATE TABLE {keys} (name TEXT NOT NULL PRIMARY KEY, expires_at INTEGER, \
                           is_hash INTEGER NOT NULL DEFAULT 0, value BLOB NOT NULL)";
const CREATE_FIELDS: &str = "CREATE TABLE {fields} (name TEXT NOT NULL, field TEXT NOT NULL, \
                             value BLOB NOT NULL, PRIMARY KEY (name, field))";
const ADD_COLUMNS: &[&str] = &[
    "ALTER TABLE cache ADD COLUMN expires_at INTEGER",
    "ALTER TABLE cache ADD COLUMN is_hash INTEGER NOT NULL DEFAULT 0",
];
const RECOUNT: &[&str] = &[
    "DELETE FROM {fields} WHERE name NOT IN (SELECT name FROM {keys} WHERE is_hash)",
    "INSERT INTO cache_usage (db, keys, bytes) SELECT {db}, count(*), coalesce(sum({key size}), 0) \
     + (SELECT coalesce(sum({field size}), 0) FROM {fields}) FROM {keys} WHERE true \
     ON CONFLICT (db) DO UPDATE SET keys = excluded.keys, bytes = excluded.bytes",
];

/// For each index, the suffix of its name and the rest of its definition.
const INDEXES: [(&str, &str); 2] = [
    (
        "by_expiry",
        "ON {keys} (expires_at) WHERE expires_at IS NOT NULL",
    ),
    // Within a name it is in order of row id, which is the order of insertion and a cursor for scans.
    ("fields_in_order", "ON {fields} (name)"),
];

/// The other objects of a numbered database: each one's kind, the suffix of its name, and the rest of its definition.
static SCHEMA_OBJECTS: LazyLock<Vec<(&str, String, String)>> = LazyLock::new(|| {
    let indexes = INDEXES.map(|(suffix, rest)| ("INDEX", suffix.into(), rest.into()));
    let triggers = triggers::all().map(|(suffix, rest)| ("TRIGGER", suffix, rest));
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
    /// Bedrock's table has been imported, and lacks our columns until the first write.
    Bedrock,
    Own,
}

/// Which of one numbered database's tables, indexes and triggers exist. Reading works with any layout, and writing needs it complete.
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
    /// Whether some numbered database is known to be complete under `schema`.
    pub fn has_complete_at(&self, schema: SchemaVersion) -> bool {
        self.schema == schema && self.known.iter().flatten().any(|layout| layout.is_complete)
    }

    /// Forgets the layouts if the schema has changed.
    pub fn at(self, schema: SchemaVersion) -> Self {
        let known = if self.schema == schema {
            self.known
        } else {
            Default::default()
        };
        Self { schema, known }
    }
}

/// The version of the schema that the session's open transaction sees.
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
        .replace("{displaced}", &object_name(database, "displaced"))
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

fn object_name(database: u8, suffix: &str) -> String {
    format!("dolerite_{}_{suffix}", names(database)[0])
}

/// Fails if an application's own table has the name of one of the cache's.
pub(super) async fn inspect(session: &mut Session, database: u8) -> Result<Layout> {
    let [keys_name, fields_name] = names(database);
    let keys = if database == 0 && is_bedrock_table(session).await? {
        Keys::Bedrock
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

    // An application's table may well have these three columns, and the cache's first write would empty it.
    if has_fields && keys != Keys::Own && !has_object(session, database, "fields_in_order").await? {
        return Err(
            table(fields_name, FIELD_COLUMNS).conflict_error(session, "the cache did not make it")
        );
    }
    let is_outdated = is_complete
        && has_fields
        && has_object(session, database, "inserting").await?
        && !has_object(session, database, "replaced").await?;
    for (_, suffix, _) in SCHEMA_OBJECTS.iter() {
        is_complete = is_complete && has_object(session, database, suffix).await?;
    }
    Ok(Layout {
        keys,
        has_fields,
        is_complete,
        is_outdated,
    })
}

/// An index or trigger that has followed a renamed table does not count.
async fn has_object(session: &mut Session, database: u8, suffix: &str) -> Result<bool> {
    let query = statement!(
        "SELECT 1 FROM sqlite_schema WHERE name = ?1 AND tbl_name IN (?1, ?2, ?3, 'cache_usage')"
    );
    let (name, [keys, fields]) = (object_name(database, suffix), names(database));
    let names = [&name, keys, fields].map(sql::text);
    sql::exists(session, query, &names).await
}

/// Whether table `cache` is Bedrock's. Its two columns prove little, so this also looks for Bedrock's `cacheSize`.
pub(super) async fn is_bedrock_table(session: &mut Session) -> Result<bool> {
    let query = statement!(
        "SELECT 1 FROM sqlite_schema WHERE name = 'cacheSize' AND 'name 1, value 0' = \
         (SELECT group_concat(name || ' ' || pk, ', ') FROM pragma_table_xinfo('cache', 'main'))"
    );
    sql::exists(session, query, &[]).await
}

/// Makes whatever `layout` lacks, in the session's open transaction.
pub(super) async fn complete(session: &mut Session, database: u8, layout: Layout) -> Result<()> {
    USAGE.create_if_missing(session).await?;
    let tables = match layout.keys {
        Keys::Missing => &[CREATE_KEYS],
        Keys::Bedrock => ADD_COLUMNS,
        Keys::Own => &[],
    };
    let fields = (!layout.has_fields).then_some(&CREATE_FIELDS);
    let mut script: Vec<String> = tables.iter().chain(fields).map(|&sql| sql.into()).collect();
    for (kind, suffix, definition) in SCHEMA_OBJECTS.iter() {
        // Building a large index again would hold the write lock for long.
        if *kind != "TRIGGER" && has_object(session, database, suffix).await? {
            continue;
        }
        let name = object_name(database, suffix);
        // An object of this name may have followed a table that was renamed.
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
    if !sql::exists(session, query, &large).await? {
        return run_all(session, database, &["DELETE FROM {keys}"]).await;
    }
    // Without triggers SQLite frees whole pages, and neither reads their rows nor writes them again.
    let drop_trigger = |suffix| format!("DROP TRIGGER {}", object_name(database, suffix));
    let drops = ["deleted", "field_deleted"].map(drop_trigger);
    run_all(session, database, &drops).await?;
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
    let statements = templates.iter().map(|one| expand(one.as_ref(), database));
    sql::run_all(session, &Vec::from_iter(statements)).await
}
