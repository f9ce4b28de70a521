//! The triggers that keep the totals in `cache_usage` right, whoever writes.
//!
//! SQLite runs no trigger for a row that `REPLACE` removes, unless `recursive_triggers` is on. So before an
//! insert, or an update of a name or a row id, the rows that it would replace are listed in the table `{displaced}`. The
//! trigger after it runs only if the write happened, and takes those rows off the totals. If the write
//! was ignored, the list stays until the next write clears it.

pub(super) const DISPLACED: &str = "(source TEXT, row INTEGER, name, size INTEGER, \
                                    is_namesake INTEGER, hands_over_row INTEGER)";

/// One of the two tables of a numbered database.
struct TrackedTable {
    table: &'static str,
    /// What the names of its triggers start with.
    prefix: &'static str,
    /// `key` or `field`, as in `{key size}`.
    kind: &'static str,
    /// How many keys a row counts for.
    keys: u8,
    primary_key: &'static str,
    /// The condition that finds the row with the primary key of `new`.
    has_same_key: &'static str,
    /// What a key's triggers do to its fields.
    on_insert: &'static str,
    on_displacement: &'static str,
    on_rename: &'static str,
    on_delete: &'static str,
}

const TABLES: [TrackedTable; 2] = [
    TrackedTable {
        table: "{keys}",
        prefix: "",
        kind: "key",
        keys: 1,
        primary_key: "name",
        has_same_key: "name = new.name",
        on_insert: "DELETE FROM {fields} WHERE name = new.name;",
        on_displacement: "DELETE FROM {fields} WHERE name IN (SELECT name FROM {displaced} \
                          WHERE source = 'key' AND (is_namesake OR row = new.rowid));",
        on_rename: "UPDATE {fields} SET name = new.name \
                    WHERE old.is_hash AND new.name != old.name AND name = old.name;",
        on_delete: "DELETE FROM {fields} WHERE old.is_hash AND name = old.name;",
    },
    TrackedTable {
        table: "{fields}",
        prefix: "field_",
        kind: "field",
        keys: 0,
        primary_key: "name, field",
        has_same_key: "name = new.name AND field = new.field",
        on_insert: "",
        on_displacement: "",
        on_rename: "",
        on_delete: "",
    },
];

impl TrackedTable {
    fn triggers(&self) -> [(String, String); 7] {
        let Self {
            table,
            prefix,
            kind,
            keys,
            primary_key,
            has_same_key,
            on_insert,
            on_displacement,
            on_rename,
            on_delete,
        } = self;
        let [size, new_size, old_size] =
            ["", "new.", "old."].map(|row| format!("{{{row}{kind} size}}"));
        let displaced_rows = format!("FROM {{displaced}} WHERE source = '{kind}'");
        // Before an insert, `new.rowid` is -1 unless the statement gives one.
        let list_displaced = format!(
            "DELETE {displaced_rows}; INSERT INTO {{displaced}} SELECT '{kind}', rowid, name, {size}, {has_same_key}, \
             new.rowid = -1 FROM {table} WHERE ({has_same_key} OR rowid = new.rowid)"
        );
        let subtract = format!(
            "UPDATE cache_usage SET (keys, bytes) = (SELECT keys - {keys} * count(size), \
             bytes - coalesce(sum(size), 0) {displaced_rows} AND (is_namesake OR row = new.rowid)) \
             WHERE db = {{db}}; {on_displacement}"
        );
        let identity = format!("{primary_key}, rowid, oid, _rowid_");
        let former_row = format!("SELECT row {displaced_rows} AND is_namesake AND hands_over_row");
        [
            (
                "inserting",
                format!(
                    "BEFORE INSERT ON {table} WHEN EXISTS (SELECT 1 FROM {table} WHERE {has_same_key}) \
                     OR EXISTS (SELECT 1 FROM {table} WHERE rowid = new.rowid) \
                     OR EXISTS (SELECT 1 {displaced_rows}) BEGIN {list_displaced}; END"
                ),
            ),
            (
                "inserted",
                format!(
                    "AFTER INSERT ON {table} BEGIN UPDATE cache_usage SET keys = keys + {keys}, \
                     bytes = bytes + {new_size} WHERE db = {{db}}; {on_insert} END"
                ),
            ),
            // The new row takes the row id of the old, so that a scan which is under way still finds it.
            (
                "replaced",
                format!(
                    "AFTER INSERT ON {table} WHEN EXISTS (SELECT 1 {displaced_rows}) BEGIN {subtract} \
                     UPDATE {table} SET rowid = ({former_row}) \
                     WHERE rowid = new.rowid AND EXISTS ({former_row}); DELETE {displaced_rows}; END"
                ),
            ),
            (
                "updated",
                format!(
                    "AFTER UPDATE OF {primary_key}, value ON {table} WHEN {new_size} != {old_size} BEGIN \
                     UPDATE cache_usage SET bytes = bytes + {new_size} - {old_size} WHERE db = {{db}}; END",
                ),
            ),
            (
                "renaming",
                format!(
                    "BEFORE UPDATE OF {identity} ON {table} BEGIN {list_displaced} AND rowid != old.rowid; END"
                ),
            ),
            (
                "renamed",
                format!(
                    "AFTER UPDATE OF {identity} ON {table} BEGIN {subtract} DELETE {displaced_rows}; {on_rename} END"
                ),
            ),
            // With `recursive_triggers` this runs for a displaced row too, which must not count twice.
            (
                "deleted",
                format!(
                    "AFTER DELETE ON {table} BEGIN UPDATE cache_usage SET keys = keys - {keys}, \
                     bytes = bytes - {old_size} WHERE db = {{db}}; \
                     UPDATE {{displaced}} SET size = NULL WHERE source = '{kind}' AND row = old.rowid; \
                     {on_delete} END"
                ),
            ),
        ]
        .map(|(suffix, definition)| (format!("{prefix}{suffix}"), definition))
    }
}

/// For each trigger, the suffix of its name and the rest of its definition.
pub(super) fn all() -> impl Iterator<Item = (String, String)> {
    // Tools that empty every table would otherwise leave the cache without totals.
    let kept = "BEFORE DELETE ON cache_usage WHEN old.db = {db} BEGIN SELECT RAISE(IGNORE); END";
    (TABLES.iter().flat_map(TrackedTable::triggers)).chain([("usage_kept".into(), kept.into())])
}
