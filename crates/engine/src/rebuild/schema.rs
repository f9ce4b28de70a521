//! Finding objects in `sqlite_schema`, and writing to it.

use std::rc::Rc;

use dolerite_sql::definition::{self, ObjectKind, QualifiedName, Rule};
use dolerite_sql::{Code, quote_name, quote_text};

use crate::connection::Connection;
use crate::orphans::{self, Table};
use crate::pragmas::WRITABLE_SCHEMA;
use crate::{Error, ErrorKind, Result, Row};

/// A row of `sqlite_schema`.
#[derive(Clone)]
pub(super) struct Object {
    pub schema: String,
    pub kind: String,
    pub name: String,
    /// Empty for the index of a key.
    pub sql: String,
    pub root_page: i64,
}

/// A foreign key, as a constraint of its child table.
pub(super) struct Reference {
    pub child: Rc<Object>,
    pub position: usize,
    pub name: String,
    pub columns: Vec<String>,
    /// Empty if the key refers to the parent's primary key.
    pub parent_columns: Vec<String>,
}

pub(super) struct Schema<'a> {
    pub connection: &'a mut Connection,
    /// Whether the session has foreign keys on.
    pub checks_keys: bool,
}

impl Object {
    pub fn table(&self) -> Table {
        Table {
            schema: self.schema.clone(),
            name: self.name.clone(),
        }
    }

    pub fn qualified_name(&self) -> String {
        self.sibling(&self.name)
    }

    /// The qualified name of another object in this one's schema.
    pub fn sibling(&self, name: &str) -> String {
        format!("{}.{}", quote_name(&self.schema), quote_name(name))
    }

    pub fn is(&self, other: &Self) -> bool {
        self.schema == other.schema && self.name == other.name
    }

    pub fn is_virtual_table(&self) -> bool {
        self.kind == "table" && self.root_page == 0
    }
}

pub(super) fn no_such(kind: ObjectKind, name: &QualifiedName<'_>) -> Error {
    let schema = name
        .schema
        .as_ref()
        .map_or(String::new(), |schema| format!("{}.", schema.text));
    let error = match kind {
        ObjectKind::Table | ObjectKind::View => ErrorKind::UndefinedTable,
        _ => ErrorKind::UndefinedObject,
    };
    Error::new(
        error,
        format!("no such {}: {schema}{}", kind.word(), name.name.text),
    )
}

pub(super) fn depended_on(what: &str, dependent: &str) -> Error {
    let message = format!("cannot drop {what}, because {dependent} depends on it");
    (dolerite_sql::Error::new(Code::DependentObjects, message)
        .with_hint("Add CASCADE to drop that too."))
    .into()
}

impl<'a> Schema<'a> {
    pub fn new(connection: &'a mut Connection, checks_keys: bool) -> Self {
        Self {
            connection,
            checks_keys,
        }
    }

    pub fn execute(&mut self, sql: &str) -> Result<()> {
        self.connection.for_each_row(sql, |_| ())
    }

    pub fn rows<T>(&mut self, sql: &str, read: impl Fn(Row<'_>) -> T) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.connection
            .for_each_row(sql, |row| rows.push(read(row)))?;
        Ok(rows)
    }

    /// Whether `SELECT … FROM from` gives a row.
    pub fn any(&mut self, from: &str) -> Result<bool> {
        Ok(!self
            .rows(&format!("SELECT 1 FROM {from} LIMIT 1"), |_| ())?
            .is_empty())
    }

    /// Has SQLite check a statement, without running it.
    pub fn compile(&mut self, sql: &str) -> Result<()> {
        self.connection.check_compiles(sql)
    }

    /// The objects of a schema that meet a condition, oldest first.
    pub fn objects(&mut self, schema: &str, condition: &str) -> Result<Vec<Object>> {
        let sql = format!(
            "SELECT type, name, coalesce(sql, ''), coalesce(rootpage, 0) FROM {}.sqlite_schema WHERE {condition} ORDER BY rowid",
            quote_name(schema)
        );
        self.rows(&sql, |row| Object {
            schema: schema.to_owned(),
            kind: row.text(0),
            name: row.text(1),
            sql: row.text(2),
            root_page: row.integer(3),
        })
    }

    /// The indexes or the triggers of a table.
    pub fn objects_on(&mut self, table: &Object, kind: ObjectKind) -> Result<Vec<Object>> {
        let condition = format!(
            "type = '{}' AND tbl_name = {} COLLATE NOCASE",
            kind.word(),
            quote_text(&table.name)
        );
        self.objects(&table.schema, &condition)
    }

    /// The schemas that a name may be in, in the order in which SQLite searches them.
    pub fn search_path(&mut self, name: Option<&QualifiedName<'_>>) -> Result<Vec<String>> {
        let mut schemas = self.rows("PRAGMA database_list", |row| row.text(1))?;
        schemas.sort_by_key(|schema| schema != "temp");
        if let Some(wanted) = name.and_then(|name| name.schema.as_ref()) {
            schemas.retain(|schema| wanted.is(schema));
        }
        Ok(schemas)
    }

    /// Tables and views share their names, so a search for one may find the other.
    pub fn find(&mut self, kind: ObjectKind, name: &QualifiedName<'_>) -> Result<Option<Object>> {
        let kinds = match kind {
            ObjectKind::Table | ObjectKind::View => "table', 'view",
            kind => kind.word(),
        };
        let condition = format!(
            "type IN ('{kinds}') AND name = {} COLLATE NOCASE",
            quote_text(&name.name.text)
        );
        for schema in self.search_path(Some(name))? {
            if let Some(object) = self.objects(&schema, &condition)?.pop() {
                return Ok(Some(object));
            }
        }
        Ok(None)
    }

    /// Whether an object of this name is in the schema of `neighbour`.
    pub fn has(&mut self, neighbour: &Object, name: &str) -> Result<bool> {
        self.any(&format!(
            "{} WHERE name = {} COLLATE NOCASE",
            neighbour.sibling("sqlite_schema"),
            quote_text(name)
        ))
    }

    /// The table as it is defined now.
    pub fn reread(&mut self, table: &Table) -> Result<Object> {
        let condition = format!("type = 'table' AND name = {}", quote_text(&table.name));
        let missing = || {
            Error::new(
                ErrorKind::UndefinedTable,
                format!("no such table: {}", table.name),
            )
        };
        self.objects(&table.schema, &condition)?
            .pop()
            .ok_or_else(missing)
    }

    /// The foreign keys that refer to `parent`, its own among them.
    pub fn references(&mut self, parent: &Object) -> Result<Vec<Reference>> {
        let mut references = Vec::new();
        for child in self.objects(&parent.schema, orphans::MAY_HAVE_KEYS)? {
            let child = Rc::new(child);
            let table = definition::Table::parse(&child.sql)?;
            let names = std::cell::LazyCell::new(|| table.constraint_names());
            for (position, constraint) in table.constraints.iter().enumerate() {
                if let Rule::ForeignKey(key) = &constraint.rule
                    && key.parent.name.is(&parent.name)
                {
                    let texts = |names: &[definition::Name<'_>]| {
                        names
                            .iter()
                            .map(|name| name.text.to_ascii_lowercase())
                            .collect()
                    };
                    references.push(Reference {
                        child: child.clone(),
                        position,
                        name: names[position].clone().unwrap_or_default(),
                        columns: texts(&key.columns),
                        parent_columns: texts(&key.parent_columns),
                    });
                }
            }
        }
        Ok(references)
    }

    /// Runs statements that write to the `sqlite_schema` which holds `object`, and has SQLite load the result.
    pub fn edit(&mut self, object: &Object, statements: &[String]) -> Result<()> {
        let mut pragmas = self.connection.pragmas();
        pragmas.0[WRITABLE_SCHEMA] = 1;
        self.connection.apply_pragmas(&pragmas)?;
        statements.iter().try_for_each(|sql| self.execute(sql))?;
        // With the pragma off, a definition that does not load is an error.
        pragmas.0[WRITABLE_SCHEMA] = 0;
        self.connection.apply_pragmas(&pragmas)?;
        // A new cookie makes the next statement load the schema, and a rollback load it again.
        let cookie = format!("PRAGMA {}.schema_version", quote_name(&object.schema));
        let next = self.rows(&cookie, |row| (row.integer(0) as i32).wrapping_add(1))?[0];
        self.execute(&format!("{cookie} = {next}"))?;
        self.any(&object.sibling("sqlite_schema")).map(drop)
    }

    /// Gives a table another definition, under which its rows and indexes must be valid as they are.
    pub fn redefine(&mut self, table: &Object, sql: &str) -> Result<()> {
        self.edit(
            table,
            &[set_definition(table, &table.name, sql, table.root_page)],
        )
    }
}

/// The statement that sets the definition and the b-tree of the table `name`, in the schema of `neighbour`.
pub(super) fn set_definition(neighbour: &Object, name: &str, sql: &str, root_page: i64) -> String {
    format!(
        "UPDATE {} SET sql = {}, rootpage = {root_page} WHERE type = 'table' AND name = {}",
        neighbour.sibling("sqlite_schema"),
        quote_text(sql),
        quote_text(name)
    )
}
