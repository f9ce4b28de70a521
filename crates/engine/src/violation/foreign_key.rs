//! Finds the foreign key that has failed. SQLite only counts violations, so it cannot say.
//!
//! The statement is run again with its keys deferred, and then undone. One run shows which rows it changes. Around
//! another, those rows and their children are searched for an orphan that was not there before. So the cost follows
//! the size of the statement, and not that of the tables.

use std::collections::BTreeSet;

use dolerite_sql::definition::{self, Rule};

use super::{Violation, definitions};
use crate::connection::{Connection, TransactionCommand};
use crate::ffi::ChangedRows;
use crate::orphans::Table;
use crate::pragmas::DEFER_FOREIGN_KEYS;
use crate::sql::{quote_name, quote_text};
use crate::{Result, Statement, Values};

/// Where the changed rows are not known, this many rows are searched in all.
const SCANNED_ROWS: usize = 100_000;
/// A search stops at this many orphans, which only a table that had some before can reach.
const MAX_ORPHANS: usize = 100;
const MAX_SHOWN_VALUE: usize = 200;
/// The most bytes of parents' keys that one search looks for.
const MAX_LISTED_KEYS: usize = 256 << 10;

struct ForeignKey {
    name: Option<String>,
    child: Table,
    has_rowid: bool,
    columns: Vec<String>,
    parent: Table,
    /// The list is empty until [`ForeignKey::resolve`], if the key means the parent's primary key.
    parent_columns: Vec<String>,
    is_deferred: bool,
}

/// Some rows of a key's table, among which to look for orphans.
struct Search<'a> {
    key: &'a ForeignKey,
    /// A query for the key's columns in those rows.
    rows: String,
    /// An orphan among them has lost its parent, as opposed to never having had one.
    blames_parent: bool,
}

/// `statement` is `None` if it may not be run again. `written` are the tables that it may write.
pub(super) fn find(
    connection: &mut Connection,
    statement: Option<&Statement>,
    parameters: &Values,
    written: &[Table],
) -> Result<Option<Violation>> {
    let is_written = |table: &Table| written.iter().any(|other| is_same(other, table));
    let mut keys = Vec::new();
    for schema in BTreeSet::from_iter(written.iter().map(|table| &table.schema)) {
        let is_involved = |key: &ForeignKey| is_written(&key.child) || is_written(&key.parent);
        keys.extend(keys_in(connection, schema, written, is_involved)?);
    }
    let Some(statement) = statement else {
        return Ok(only(&keys));
    };
    let changed = rehearse(connection, statement, parameters, |_, changed| Ok(changed))?;
    let mut targeted = Vec::new();
    for key in &keys {
        targeted.extend(key.search_changed_children(&changed));
        targeted.extend(key.search_children_of_changed(connection, &changed)?);
    }
    // SQLite does not report the rows of a table without rowids, nor a rowid that is replaced or updated.
    let scans = (keys.iter()).map(|key| key.scan(keys.len(), is_written(&key.parent)));
    for searches in [targeted, scans.collect()] {
        if searches.is_empty() {
            continue;
        }
        let run_all = |connection: &mut Connection| {
            let orphans = searches.iter().map(|search| search.orphans(connection));
            orphans.collect::<Result<Vec<_>>>()
        };
        let before = run_all(connection)?;
        let after = rehearse(connection, statement, parameters, |it, _| run_all(it))?;
        for ((search, before), after) in searches.iter().zip(before).zip(after) {
            if let Some(values) = after.iter().find(|values| !before.contains(values)) {
                return Ok(Some(search.violation(values)));
            }
        }
    }
    Ok(only(&keys))
}

/// Finds the key that keeps the open transaction from committing. Orphans from before the transaction cannot be told
/// from its own, so a key is named only if no other has any.
pub(super) fn find_deferred(connection: &mut Connection) -> Result<Option<Violation>> {
    let defers_all = connection.pragma(DEFER_FOREIGN_KEYS) != 0;
    let is_deferred = |key: &ForeignKey| key.is_deferred || defers_all;
    let mut keys = keys_in(connection, "main", &[], is_deferred)?;
    if connection.has_had_temp_objects {
        keys.extend(keys_in(connection, "temp", &[], is_deferred)?);
    }
    let mut found = Vec::new();
    for key in &keys {
        let search = key.scan(keys.len(), false);
        found.extend((search.orphans(connection)?.first()).map(|values| search.violation(values)));
    }
    Ok(match found.len() {
        1 => found.pop(),
        _ => only(&keys),
    })
}

fn only(keys: &[ForeignKey]) -> Option<Violation> {
    (keys.len() == 1).then(|| keys[0].violation())
}

/// Runs `statement` with its foreign keys deferred, lets `inspect` see the outcome, and undoes it all.
fn rehearse<T>(
    connection: &mut Connection,
    statement: &Statement,
    parameters: &Values,
    inspect: impl FnOnce(&mut Connection, ChangedRows) -> Result<T>,
) -> Result<T> {
    let (counters, is_nested) = (
        connection.handle.counters(),
        connection.handle.in_transaction(),
    );
    connection.run_internal("SAVEPOINT rehearsal")?;
    let outcome = connection.defer_foreign_keys(true).and_then(|()| {
        let handle = &mut connection.handle;
        let (key, _) = handle.prepare(statement.sql(), false)?;
        let (ran, changed) = handle.record_changes(|handle| {
            handle.bind(&key, parameters)?;
            handle.for_each_row(&key, |_| ())
        });
        handle.finalize(key);
        ran.and_then(|()| inspect(connection, changed))
    });
    let mut undo = || {
        // Turning the pragma off clears SQLite's counts of violations, which the rollback then restores.
        connection.defer_foreign_keys(connection.pragma(DEFER_FOREIGN_KEYS) == 1)?;
        match (connection.handle.in_transaction(), is_nested) {
            (false, _) => Ok(()),
            (true, false) => connection.run_command(TransactionCommand::Rollback),
            (true, true) => {
                connection.run_internal("ROLLBACK TO rehearsal")?;
                connection.run_internal("RELEASE rehearsal").map(drop)
            }
        }
    };
    let undone = undo();
    connection.handle.set_counters(counters);
    undone.inspect_err(|_| connection.view_mut().forbid_commit())?;
    outcome
}

fn is_same(one: &Table, other: &Table) -> bool {
    one.schema == other.schema && one.name.eq_ignore_ascii_case(&other.name)
}

/// The wanted keys of `schema`. If `about` lists tables, only the definitions that mention one are read.
fn keys_in(
    connection: &mut Connection,
    schema: &str,
    about: &[Table],
    is_wanted: impl Fn(&ForeignKey) -> bool,
) -> Result<Vec<ForeignKey>> {
    let mention = |table: &Table| {
        // A quote in a name is doubled in a definition.
        let start = table.name.split(['"', '\'', '`']).next();
        quote_text(&format!("%{}%", start.unwrap_or_default()))
    };
    let mut condition = "type = 'table' AND instr(upper(sql), 'REFERENCES')".to_owned();
    if (1..=16).contains(&about.len()) {
        let mentions = about
            .iter()
            .map(|it| format!("upper(sql) LIKE upper({})", mention(it)));
        condition += &format!(" AND ({})", Vec::from_iter(mentions).join(" OR "));
    }
    let table = |name: &str| Table {
        schema: schema.to_owned(),
        name: name.to_owned(),
    };
    let texts =
        |names: &[definition::Name<'_>]| names.iter().map(|it| it.text.to_string()).collect();
    let mut keys = Vec::new();
    for sql in definitions(connection, schema, &condition)? {
        let child = definition::Table::parse(&sql)?;
        for (constraint, name) in child.constraints.iter().zip(child.constraint_names()) {
            let Rule::ForeignKey(declared) = &constraint.rule else {
                continue;
            };
            let mut key = ForeignKey {
                name,
                child: table(child.name()),
                has_rowid: !child.without_rowid,
                columns: texts(&declared.columns),
                parent: table(&declared.parent.name.text),
                parent_columns: texts(&declared.parent_columns),
                is_deferred: declared.initially_deferred,
            };
            if is_wanted(&key) {
                key.resolve(connection)?;
                keys.push(key);
            }
        }
    }
    Ok(keys)
}

/// Writes each of `names` by `form`, as a list.
fn list(names: &[String], form: impl Fn(String) -> String) -> String {
    Vec::from_iter(names.iter().map(|name| form(quote_name(name)))).join(", ")
}

/// The condition that a row is one of those that the statement has changed in `table`.
fn is_changed(changed: &ChangedRows, table: &Table) -> Option<String> {
    let rowids = changed.of(&table.schema, &table.name)?;
    let rowids = Vec::from_iter(rowids.iter().map(i64::to_string)).join(",");
    Some(format!("_rowid_ IN ({rowids})"))
}

impl ForeignKey {
    fn resolve(&mut self, connection: &mut Connection) -> Result<()> {
        if !self.parent_columns.is_empty() {
            return Ok(());
        }
        let (name, schema) = (&self.parent.name, &self.parent.schema);
        let (name, schema) = (quote_text(name), quote_text(schema));
        let sql =
            format!("SELECT name FROM pragma_table_info({name}, {schema}) WHERE pk ORDER BY pk");
        connection.for_each_row(&sql, |row| self.parent_columns.push(row.text(0)))
    }

    fn violation(&self) -> Violation {
        Violation {
            constraint: self.name.clone(),
            ..Violation::of(&self.child)
        }
    }

    fn search(&self, clauses: &str, blames_parent: bool) -> Search<'_> {
        let (columns, child) = (list(&self.columns, |it| it), self.child.qualified_name());
        Search {
            key: self,
            rows: format!("SELECT {columns} FROM {child} {clauses}"),
            blames_parent,
        }
    }

    fn search_changed_children(&self, changed: &ChangedRows) -> Option<Search<'_>> {
        let condition = is_changed(changed, &self.child)?;
        Some(self.search(&format!("WHERE {condition}"), false))
    }

    /// Call it while the parents that the statement deletes or updates are as they were.
    fn search_children_of_changed(
        &self,
        connection: &mut Connection,
        changed: &ChangedRows,
    ) -> Result<Option<Search<'_>>> {
        let Some(condition) = is_changed(changed, &self.parent) else {
            return Ok(None);
        };
        let literals = list(&self.parent_columns, |name| format!("quote({name})"));
        let parent = self.parent.qualified_name();
        let sql = format!("SELECT concat_ws(',', {literals}) FROM {parent} WHERE {condition}");
        let mut keys = String::new();
        connection.for_each_row(&sql, |row| {
            if keys.len() < MAX_LISTED_KEYS {
                keys += &format!(",({})", row.text(0));
            }
        })?;
        let columns = list(&self.columns, |it| it);
        let search = |keys| self.search(&format!("WHERE ({columns}) IN (VALUES {keys})"), true);
        Ok(keys.strip_prefix(',').map(search))
    }

    /// Searches the newest rows, as one of `count` such searches.
    fn scan(&self, count: usize, blames_parent: bool) -> Search<'_> {
        let order = if self.has_rowid {
            "ORDER BY _rowid_ DESC"
        } else {
            ""
        };
        let limit = SCANNED_ROWS.div_ceil(count);
        self.search(&format!("{order} LIMIT {limit}"), blames_parent)
    }
}

impl Search<'_> {
    /// The keys of the rows that have no parent, each as a list of values to show.
    fn orphans(&self, connection: &mut Connection) -> Result<Vec<String>> {
        let Self { key, rows, .. } = self;
        let pairs = key.columns.iter().zip(&key.parent_columns);
        // With `+` the parent's affinity applies, and with the parent on the left its collation does.
        let equal = pairs.map(|(ours, theirs)| {
            format!(
                "parent.{} = +child.{}",
                quote_name(theirs),
                quote_name(ours)
            )
        });
        let equal = Vec::from_iter(equal).join(" AND ");
        let is_set =
            (key.columns.iter()).map(|name| format!("child.{} NOT NULL", quote_name(name)));
        let is_set = Vec::from_iter(is_set).join(" AND ");
        let shown = list(&key.columns, |name| {
            format!(
                "substr(iif(typeof({name}) = 'blob', '\\x' || lower(hex({name})), {name}), 1, {MAX_SHOWN_VALUE})"
            )
        });
        let parent = key.parent.qualified_name();
        let sql = format!(
            "SELECT DISTINCT concat_ws(', ', {shown}) FROM ({rows}) AS child WHERE {is_set} \
             AND NOT EXISTS (SELECT 1 FROM {parent} AS parent WHERE {equal}) LIMIT {MAX_ORPHANS}"
        );
        let mut orphans = Vec::new();
        connection.for_each_row(&sql, |row| orphans.push(row.text(0)))?;
        Ok(orphans)
    }

    /// Programs read the key and its values out of the detail, so it has PostgreSQL's form.
    fn violation(&self, values: &str) -> Violation {
        let key = self.key;
        let (columns, relation, table) = match self.blames_parent {
            true => (&key.parent_columns, "still referenced from", &key.child),
            false => (&key.columns, "not present in", &key.parent),
        };
        let (columns, table) = (columns.join(", "), &table.name);
        Violation {
            detail: Some(format!(
                "Key ({columns})=({values}) is {relation} table \"{table}\"."
            )),
            ..key.violation()
        }
    }
}
