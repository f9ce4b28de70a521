//! Keeps `DROP TABLE` from changing other tables.
//!
//! SQLite deletes a table's rows before it drops it, which fires `ON DELETE` actions. So the usual way to alter a
//! table (create, copy, drop, rename) would empty its children. Here a table that rows refer to is dropped with
//! foreign keys off, and its transaction can commit only if those rows have parents again.

use std::collections::BTreeMap;

use crate::connection::Connection;
use crate::sql::quote_name;
use crate::{Error, ErrorKind, Result, Row, Value};

#[derive(Clone)]
pub(crate) struct Table {
    pub schema: String,
    pub name: String,
}

struct ForeignKey {
    id: i64,
    parent: String,
    columns: Vec<String>,
}

/// What a transaction's commit has to check, for each schema in which it has dropped a parent.
#[derive(Clone, Default)]
pub(crate) struct OrphanCheck(BTreeMap<String, Allowances>);

/// How many orphans each table had before, by its name in lower case. `None` is for one whose keys
/// SQLite cannot check, and that no drop has touched. One that is not listed is new or renamed, and may have none.
type Allowances = BTreeMap<String, Option<u64>>;

impl OrphanCheck {
    /// Call it before `parent` is dropped, with its [`Table::children`].
    pub fn add(
        &mut self,
        connection: &mut Connection,
        parent: &Table,
        children: &[Table],
    ) -> Result<()> {
        if !self.0.contains_key(&parent.schema) {
            // All tables count, since putting the parents back lowers SQLite's own count of deferred violations.
            // If there are such, they cannot be told from older orphans, so none is allowed.
            let has_new_orphans = connection.handle.has_deferred_violations();
            let mut allowances = Allowances::new();
            for table in tables_with_keys(connection, &parent.schema)? {
                let orphans = table.orphans(connection, None)?;
                allowances.insert(
                    table.key(),
                    orphans.map(|count| if has_new_orphans { 0 } else { count }),
                );
            }
            self.0.insert(parent.schema.clone(), allowances);
        }
        let allowances = self.0.get_mut(&parent.schema).expect("it is there now");
        // The parent's replacement takes its name, and may be one of its children.
        for table in children.iter().chain([parent]) {
            allowances.entry(table.key()).or_default().get_or_insert(0);
        }
        Ok(())
    }

    pub fn run(&self, connection: &mut Connection) -> Result<()> {
        for (schema, allowances) in &self.0 {
            for table in tables_with_keys(connection, schema)? {
                let allowed = *allowances.get(&table.key()).unwrap_or(&Some(0));
                let mut count = 0;
                let mut parent = String::new();
                let checked = table.for_each_orphan(connection, |row| {
                    (count, parent) = (count + 1, text(row.get(2)));
                });
                match checked {
                    Err(error) if allowed.is_none() && is_mismatch(&error) => continue,
                    checked => checked?,
                }
                if count > allowed.unwrap_or_default() {
                    return Err(violation(format!(
                        "after DROP TABLE, rows of \"{}\" refer to rows of \"{parent}\" that are gone; \
                         put those back, or delete the rows that refer to them, before the commit",
                        table.name
                    )));
                }
            }
        }
        Ok(())
    }
}

impl Table {
    fn key(&self) -> String {
        self.name.to_ascii_lowercase()
    }

    fn pragma(&self, pragma: &str) -> String {
        let (schema, name) = (quote_name(&self.schema), quote_name(&self.name));
        format!("PRAGMA {schema}.{pragma}({name})")
    }

    /// The other tables that have rows which refer to rows of this one.
    pub fn children(&self, connection: &mut Connection) -> Result<Vec<Self>> {
        let mut children = Vec::new();
        for table in tables_with_keys(connection, &self.schema)? {
            if table.key() != self.key() && table.refers_to(connection, self)? {
                children.push(table);
            }
        }
        Ok(children)
    }

    /// The error for dropping it outside a transaction.
    pub fn refusal(&self, child: &Self) -> Error {
        violation(format!(
            "cannot drop table \"{}\", because rows of \"{}\" refer to it; delete those first, or \
             drop and replace the table in one transaction",
            self.name, child.name
        ))
    }

    fn refers_to(&self, connection: &mut Connection, parent: &Self) -> Result<bool> {
        for key in self.foreign_keys(connection)? {
            if !key.parent.eq_ignore_ascii_case(&parent.name) {
                continue;
            }
            let orphans = self.orphans(connection, Some(key.id))?.unwrap_or_default();
            let is_set = |column: &String| format!("{} IS NOT NULL", quote_name(column));
            let sql = format!(
                "SELECT 1 FROM {}.{} WHERE {} LIMIT 1 OFFSET {orphans}",
                quote_name(&self.schema),
                quote_name(&self.name),
                Vec::from_iter(key.columns.iter().map(is_set)).join(" AND "),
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
            let (id, column) = (integer(row.get(0)), text(row.get(3)));
            match keys.last_mut() {
                Some(key) if key.id == id => key.columns.push(column),
                _ => keys.push(ForeignKey {
                    id,
                    parent: text(row.get(2)),
                    columns: vec![column],
                }),
            }
        })?;
        Ok(keys)
    }

    /// How many rows break the key `id`, or any key. `None` if a key names no unique columns, which the rebuild may
    /// be about to mend.
    fn orphans(&self, connection: &mut Connection, id: Option<i64>) -> Result<Option<u64>> {
        let mut count = 0;
        let counted = self.for_each_orphan(connection, |row| {
            count += u64::from(id.is_none_or(|id| id == integer(row.get(3))));
        });
        match counted {
            Err(error) if is_mismatch(&error) => Ok(None),
            counted => counted.map(|()| Some(count)),
        }
    }

    fn for_each_orphan(
        &self,
        connection: &mut Connection,
        visit: impl FnMut(Row<'_>),
    ) -> Result<()> {
        connection.for_each_row(&self.pragma("foreign_key_check"), visit)
    }
}

/// All tables that have a foreign key, and perhaps some more.
fn tables_with_keys(connection: &mut Connection, schema: &str) -> Result<Vec<Table>> {
    let sql = format!(
        "SELECT name FROM {}.sqlite_schema WHERE type = 'table' AND instr(upper(sql), 'REFERENCES')",
        quote_name(schema)
    );
    let mut tables = Vec::new();
    connection.for_each_row(&sql, |row| {
        let (schema, name) = (schema.to_owned(), text(row.get(0)));
        tables.push(Table { schema, name });
    })?;
    Ok(tables)
}

fn is_mismatch(error: &Error) -> bool {
    error.message().starts_with("foreign key mismatch")
}

fn violation(reason: String) -> Error {
    let message = format!("FOREIGN KEY constraint failed: {reason}");
    Error::new(ErrorKind::ForeignKeyViolation, message)
}

pub(crate) fn text(value: Value<'_>) -> String {
    match value {
        Value::Text(text) => String::from_utf8_lossy(text).into_owned(),
        _ => String::new(),
    }
}

fn integer(value: Value<'_>) -> i64 {
    match value {
        Value::Integer(integer) => integer,
        _ => 0,
    }
}
