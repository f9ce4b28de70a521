//! Keeps `DROP TABLE` from changing other tables.
//!
//! SQLite deletes a table's rows before it drops it, which fires `ON DELETE` actions. So the usual way to alter a
//! table (create, copy, drop, rename) would empty its children. Here a table that rows refer to is dropped with
//! foreign keys off, and its transaction can commit only if those rows have parents again.

use std::collections::BTreeMap;

use crate::connection::Connection;
use crate::pragmas::FOREIGN_KEYS;
use crate::sql::quote_name;
use crate::{Error, ErrorKind, Result, Value};

#[derive(Clone)]
pub(crate) struct Table {
    pub schema: String,
    pub name: String,
}

/// A condition on `sqlite_schema` that holds for all tables with a foreign key, and perhaps some more.
pub(crate) const MAY_HAVE_KEYS: &str = "type = 'table' AND instr(upper(sql), 'REFERENCES')";

/// How many rows break each of a table's foreign keys, by the key's text. `None` if a key is mismatched.
pub(crate) struct OrphanCounts(Option<BTreeMap<String, u64>>);

struct ForeignKey {
    id: i64,
    parent: String,
    columns: Vec<String>,
    /// The list is empty if the key refers to the parent's primary key without naming its columns.
    parent_columns: Vec<String>,
}

/// What a transaction's commit has to check, for each schema in which it has dropped a parent.
#[derive(Clone, Default)]
pub(crate) struct OrphanCheck(BTreeMap<String, Allowances>);

/// The orphans that each table had before, by its name in lower case. A table that is not listed is new or
/// renamed, and may have none.
type Allowances = BTreeMap<String, Allowance>;

/// A foreign key is *mismatched* if it names no unique columns of its parent. SQLite then checks none of the table's keys.
#[derive(Clone, Copy)]
enum Allowance {
    Orphans(u64),
    /// The table has a mismatched key, and no drop has touched it.
    Unchecked,
    /// The table has a mismatched key, and had this many orphans by [`Table::count_orphans_by_join`].
    Mismatched(u64),
}

impl OrphanCheck {
    fn add(
        &mut self,
        connection: &mut Connection,
        parent: &Table,
        children: &[Table],
    ) -> Result<()> {
        // Deferred violations cannot be told from older orphans, so then no orphan is allowed.
        let has_new_orphans = connection.handle.has_deferred_violations();
        let allowed = |count| if has_new_orphans { 0 } else { count };
        if !self.0.contains_key(&parent.schema) {
            // All tables count, since putting the parents back lowers SQLite's own count of deferred violations.
            let mut allowances = Allowances::new();
            for table in tables_with_keys(connection, &parent.schema)? {
                let allowance = match table.count_orphans(connection, None)? {
                    Some(count) => Allowance::Orphans(allowed(count)),
                    None => Allowance::Unchecked,
                };
                allowances.insert(table.key(), allowance);
            }
            self.0.insert(parent.schema.clone(), allowances);
        }
        let allowances = self.0.get_mut(&parent.schema).expect("it is there now");
        // The parent's replacement takes its name, and may be one of its children.
        for table in children.iter().chain([parent]) {
            if let Some(allowance @ Allowance::Unchecked) = allowances.get_mut(&table.key()) {
                *allowance =
                    Allowance::Mismatched(allowed(table.count_orphans_by_join(connection)?));
            }
        }
        Ok(())
    }

    /// Fails if a commit would leave rows whose parents went with a dropped table.
    #[inline]
    pub fn run(&self, connection: &mut Connection) -> Result<()> {
        for (schema, allowances) in &self.0 {
            for table in tables_with_keys(connection, schema)? {
                let allowance = allowances
                    .get(&table.key())
                    .unwrap_or(&Allowance::Orphans(0));
                table.check_orphans(connection, *allowance)?;
            }
        }
        Ok(())
    }
}

impl Table {
    fn key(&self) -> String {
        self.name.to_ascii_lowercase()
    }

    pub fn qualified_name(&self) -> String {
        format!("{}.{}", quote_name(&self.schema), quote_name(&self.name))
    }

    fn pragma(&self, pragma: &str) -> String {
        let (schema, name) = (quote_name(&self.schema), quote_name(&self.name));
        format!("PRAGMA {schema}.{pragma}({name})")
    }

    /// Call it before this table is dropped. `check` is the open transaction's, if there is one. Returns whether
    /// rows refer to the table, so that it must be dropped with foreign keys off.
    pub fn check_drop(
        &self,
        connection: &mut Connection,
        check: Option<&mut OrphanCheck>,
    ) -> Result<bool> {
        if connection.pragma(FOREIGN_KEYS) == 0 {
            return Ok(false);
        }
        let mut children = Vec::new();
        for table in tables_with_keys(connection, &self.schema)? {
            if table.key() != self.key() && table.refers_to(connection, self)? {
                children.push(table);
            }
        }
        let Some(child) = children.first() else {
            return Ok(false);
        };
        let Some(check) = check else {
            return Err(violation(format!(
                "cannot drop table \"{}\", because rows of \"{}\" refer to it; delete those first, or \
                 drop and replace the table in one transaction",
                self.name, child.name
            )));
        };
        check.add(connection, self, &children)?;
        Ok(true)
    }

    fn check_orphans(&self, connection: &mut Connection, allowance: Allowance) -> Result<()> {
        let mut count = 0;
        let mut parent = String::new();
        let checked = connection.for_each_row(&self.pragma("foreign_key_check"), |row| {
            count += 1;
            parent = row.text(2);
        });
        let has_new_orphans = match (checked, allowance) {
            (Ok(()), Allowance::Orphans(allowed)) => count > allowed,
            (Ok(()), _) => count > 0,
            (Err(error), Allowance::Unchecked) if is_mismatch(&error) => false,
            (Err(error), Allowance::Mismatched(allowed)) if is_mismatch(&error) => {
                self.count_orphans_by_join(connection)? > allowed
            }
            (Err(error), _) => return Err(error),
        };
        if !has_new_orphans {
            return Ok(());
        }
        let of_parent = if parent.is_empty() {
            parent
        } else {
            format!(" of \"{parent}\"")
        };
        Err(violation(format!(
            "after DROP TABLE, rows of \"{}\" refer to rows{of_parent} that are gone; \
             put those back, or delete the rows that refer to them, before the commit",
            self.name
        )))
    }

    /// Whether a row of this table refers to a row of `parent`.
    fn refers_to(&self, connection: &mut Connection, parent: &Self) -> Result<bool> {
        for key in self.foreign_keys(connection)? {
            if !key.parent.eq_ignore_ascii_case(&parent.name) {
                continue;
            }
            let orphans = self
                .count_orphans(connection, Some(key.id))?
                .unwrap_or_default();
            let sql = format!(
                "SELECT 1 FROM {} AS child WHERE {} LIMIT 1 OFFSET {orphans}",
                self.qualified_name(),
                key.is_set_sql()
            );
            let mut has_parent = false;
            connection.for_each_row(&sql, |_| has_parent = true)?;
            if has_parent {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn foreign_keys(&self, connection: &mut Connection) -> Result<Vec<ForeignKey>> {
        let mut keys: Vec<ForeignKey> = Vec::new();
        connection.for_each_row(&self.pragma("foreign_key_list"), |row| {
            let id = row.integer(0);
            if keys.last().is_none_or(|key| key.id != id) {
                keys.push(ForeignKey {
                    id,
                    parent: row.text(2),
                    columns: Vec::new(),
                    parent_columns: Vec::new(),
                });
            }
            let key = keys.last_mut().expect("it has been added");
            key.columns.push(row.text(3));
            if row.get(4) != Value::Null {
                key.parent_columns.push(row.text(4));
            }
        })?;
        Ok(keys)
    }

    /// How many rows break the key `id`, or any key. `None` if a key is mismatched.
    fn count_orphans(&self, connection: &mut Connection, id: Option<i64>) -> Result<Option<u64>> {
        let mut count = 0;
        let counted = connection.for_each_row(&self.pragma("foreign_key_check"), |row| {
            count += u64::from(id.is_none_or(|id| id == row.integer(3)));
        });
        match counted {
            Err(error) if is_mismatch(&error) => Ok(None),
            counted => counted.map(|()| Some(count)),
        }
    }

    pub fn count_orphans_by_key(&self, connection: &mut Connection) -> Result<OrphanCounts> {
        match self.orphans_of_each_key(connection) {
            Err(error) if is_mismatch(&error) => Ok(OrphanCounts(None)),
            counts => Ok(OrphanCounts(Some(counts?))),
        }
    }

    /// Fails if a key has more orphans than it had `before`, or is mismatched now. A new key may have none.
    pub fn check_no_new_orphans(
        &self,
        connection: &mut Connection,
        before: &OrphanCounts,
    ) -> Result<()> {
        let counts = match self.orphans_of_each_key(connection) {
            Err(error) if is_mismatch(&error) && before.0.is_none() => return Ok(()),
            counts => counts?,
        };
        let allowed = |key| {
            before
                .0
                .as_ref()
                .and_then(|counts| counts.get(key))
                .copied()
        };
        match counts
            .iter()
            .find(|(key, count)| Some(**count) > allowed(*key))
        {
            Some((key, _)) => Err(violation(format!(
                "rows of \"{}\" have no parent by the key {key}",
                self.name
            ))),
            None => Ok(()),
        }
    }

    fn orphans_of_each_key(&self, connection: &mut Connection) -> Result<BTreeMap<String, u64>> {
        let mut counts = BTreeMap::<i64, u64>::new();
        connection.for_each_row(&self.pragma("foreign_key_check"), |row| {
            *counts.entry(row.integer(3)).or_default() += 1
        })?;
        let keys = self.foreign_keys(connection)?;
        Ok((keys
            .iter()
            .filter_map(|key| Some((key.text(), *counts.get(&key.id)?))))
        .collect())
    }

    /// Counts what `PRAGMA foreign_key_check` would, but needs no parent's columns to be unique.
    fn count_orphans_by_join(&self, connection: &mut Connection) -> Result<u64> {
        let mut count = 0;
        for key in self.foreign_keys(connection)? {
            let parent = Self {
                schema: self.schema.clone(),
                name: key.parent.clone(),
            };
            let mut sql = format!(
                "SELECT count(*) FROM {} AS child WHERE {}",
                self.qualified_name(),
                key.is_set_sql()
            );
            if let Some(columns) = parent.referenced_columns(connection, &key)? {
                // With `+` the parent's affinity applies, and with the parent on the left its collation does.
                let equal = |(ours, theirs): (&String, &String)| {
                    format!(
                        "parent.{} = +child.{}",
                        quote_name(theirs),
                        quote_name(ours)
                    )
                };
                let matches =
                    Vec::from_iter(key.columns.iter().zip(&columns).map(equal)).join(" AND ");
                sql += &format!(
                    " AND NOT EXISTS (SELECT 1 FROM {} AS parent WHERE {matches})",
                    parent.qualified_name()
                );
            }
            connection.for_each_row(&sql, |row| count += row.integer(0) as u64)?;
        }
        Ok(count)
    }

    /// The columns of this table that `key` refers to. `None` if the table or one of them does not exist.
    fn referenced_columns(
        &self,
        connection: &mut Connection,
        key: &ForeignKey,
    ) -> Result<Option<Vec<String>>> {
        let mut all = Vec::new();
        let mut primary_key = BTreeMap::new();
        connection.for_each_row(&self.pragma("table_xinfo"), |row| {
            all.push(row.text(1));
            if row.integer(5) > 0 {
                primary_key.insert(row.integer(5), row.text(1));
            }
        })?;
        let columns = match key.parent_columns.is_empty() {
            true => primary_key.into_values().collect(),
            false => key.parent_columns.clone(),
        };
        let exists = |column: &String| all.iter().any(|name| name.eq_ignore_ascii_case(column));
        let is_complete = columns.len() == key.columns.len() && columns.iter().all(exists);
        Ok(is_complete.then_some(columns))
    }
}

impl ForeignKey {
    fn text(&self) -> String {
        let text = format!("({}) REFERENCES {}", self.columns.join(", "), self.parent);
        match self.parent_columns.is_empty() {
            true => text,
            false => format!("{text} ({})", self.parent_columns.join(", ")),
        }
    }

    /// The condition under which a row of `child` needs a parent.
    fn is_set_sql(&self) -> String {
        let is_set = |column: &String| format!("child.{} IS NOT NULL", quote_name(column));
        Vec::from_iter(self.columns.iter().map(is_set)).join(" AND ")
    }
}

fn tables_with_keys(connection: &mut Connection, schema: &str) -> Result<Vec<Table>> {
    let sql = format!(
        "SELECT name FROM {}.sqlite_schema WHERE {MAY_HAVE_KEYS}",
        quote_name(schema)
    );
    let mut tables = Vec::new();
    connection.for_each_row(&sql, |row| {
        tables.push(Table {
            schema: schema.to_owned(),
            name: row.text(0),
        });
    })?;
    Ok(tables)
}

pub(crate) fn is_mismatch(error: &Error) -> bool {
    error.message().starts_with("foreign key mismatch")
}

fn violation(reason: String) -> Error {
    let message = format!("FOREIGN KEY constraint failed: {reason}");
    Error::new(ErrorKind::ForeignKeyViolation, message)
}
