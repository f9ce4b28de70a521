//! The statements of one numbered database.
//!
//! Queries read from `{key rows}` and `{field rows}`, which stand in for a table or a column that is not
//! there yet. Reading therefore never has to create anything.

use std::sync::OnceLock;

use dolerite_engine::Statement;

use super::DATABASES;
use super::tables::{Keys, Layout, expand};

/// In a statement that has this, `?1` is the time.
const IS_LIVE: &str = "(expires_at < ?1) IS NOT TRUE";
/// The number of layouts: three states of the table of keys, with or without fields, and the complete layout.
const LAYOUTS: usize = 7;

macro_rules! statements {
    ($($name:ident: $sql:literal,)*) => {
        pub(super) struct Statements {
            $(pub $name: Statement,)*
        }

        impl Statements {
            fn new(make: impl Fn(&str) -> Statement) -> Self {
                Self { $($name: make($sql),)* }
            }
        }
    };
}

// SQLite compiles a statement again for each value of a limit that is a bare parameter.
statements! {
    head: "SELECT expires_at, is_hash FROM {key rows} WHERE name = ?1",
    entry: "SELECT expires_at, is_hash, value FROM {key rows} WHERE name = ?1",
    update: "UPDATE {keys} SET expires_at = ?2, value = ?3 WHERE name = ?1 AND NOT is_hash",
    replace: "REPLACE INTO {keys} (name, expires_at, value, is_hash) VALUES (?1, ?2, ?3, ?4)",
    expire: "UPDATE {keys} SET expires_at = ?2 WHERE name = ?1",
    row_id: "SELECT rowid FROM {key rows} WHERE name = ?1",
    rename: "UPDATE {keys} SET name = ?2, rowid = coalesce(?3, rowid) WHERE name = ?1",
    delete: "DELETE FROM {keys} WHERE name = ?1",

    scan: "SELECT rowid, name, is_hash, {is live} FROM {key rows} WHERE rowid <= ?2 ORDER BY rowid DESC LIMIT ?3 + 0",
    count: "SELECT {key count} - (SELECT count(*) FROM {key rows} WHERE expires_at < ?1)",
    usage: "SELECT (SELECT count(*) FROM {key rows} WHERE expires_at >= ?1), {byte count}",
    find_glob: "SELECT name, value FROM {key rows} WHERE name GLOB ?2 AND NOT is_hash AND {is live} LIMIT 1",
    delete_glob: "DELETE FROM {keys} WHERE name GLOB ?1",

    field: "SELECT value FROM {field rows} WHERE name = ?1 AND field = ?2",
    fields: "SELECT rowid, field, value FROM {field rows} WHERE name = ?1 AND rowid <= ?2 ORDER BY rowid DESC LIMIT ?3 + 0",
    field_count: "SELECT count(*) FROM {field rows} WHERE name = ?1",
    any_field: "SELECT 1 FROM {field rows} WHERE name = ?1 LIMIT 1",
    update_field: "UPDATE {fields} SET value = ?3 WHERE name = ?1 AND field = ?2",
    insert_field: "INSERT INTO {fields} (name, field, value) VALUES (?1, ?2, ?3)",
    delete_field: "DELETE FROM {fields} WHERE name = ?1 AND field = ?2",

    next_expiry: "SELECT min(expires_at) FROM {key rows} WHERE expires_at IS NOT NULL",
    reclaim: "DELETE FROM {keys} WHERE rowid IN (SELECT rowid FROM {keys} WHERE expires_at < ?1 LIMIT ?2 + 0)",
    candidates: "SELECT rowid, name FROM {key rows} WHERE rowid >= ?1 ORDER BY rowid LIMIT ?2 + 0",
    evict: "DELETE FROM {keys} WHERE rowid = ?1",
}

impl Statements {
    pub fn of(database: u8, layout: Layout) -> &'static Self {
        type Cell = OnceLock<Box<Statements>>;
        static ALL: [[Cell; LAYOUTS]; DATABASES as usize] =
            [const { [const { Cell::new() }; LAYOUTS] }; DATABASES as usize];
        let index = match layout.is_complete {
            true => LAYOUTS - 1,
            false => layout.keys as usize * 2 + usize::from(layout.has_fields),
        };
        let make = |template: &str| Statement::new(&expand(&adapt(template, layout), database));
        ALL[usize::from(database)][index].get_or_init(|| Box::new(Self::new(make)))
    }
}

fn adapt(template: &str, layout: Layout) -> String {
    let key_rows = match layout.keys {
        Keys::Own => "{keys}",
        Keys::Bedrock => "(SELECT rowid, name, value, NULL AS expires_at, 0 AS is_hash FROM cache)",
        Keys::Missing => {
            "(SELECT 0 AS rowid, '' AS name, '' AS value, NULL AS expires_at, 0 AS is_hash LIMIT 0)"
        }
    };
    let field_rows = match layout.has_fields {
        true => "{fields}",
        false => "(SELECT 0 AS rowid, '' AS name, '' AS field, '' AS value LIMIT 0)",
    };
    let [key_count, byte_count] = match layout.is_complete {
        true => ["keys", "bytes"]
            .map(|total| format!("(SELECT {total} FROM cache_usage WHERE db = {{db}})")),
        false => ["(SELECT count(*) FROM {key rows})".into(), "0".into()],
    };
    (template.replace("{key count}", &key_count))
        .replace("{byte count}", &byte_count)
        .replace("{key rows}", key_rows)
        .replace("{field rows}", field_rows)
        .replace("{is live}", IS_LIVE)
}
