//! Reads and remembers the definitions of the tables and views that statements name.

use std::collections::HashMap;
use std::sync::Arc;

use dolerite_node::sql::quote_name;
use dolerite_node::{SchemaVersion, Value, Values};

use super::PgType;
use super::evidence::Type;
use super::scope::{Field, Role};
use super::tree::fold;
use crate::connection::Guarded;

/// A connection that remembers more columns than this forgets them all.
const REMEMBERED_COLUMNS: usize = 1024;

pub trait Schema {
    /// The rows of a small query on SQLite's catalog.
    fn rows(&mut self, sql: &str, parameters: &Values) -> Option<Vec<Values>>;

    /// Whether a query has gone unanswered for now, so that what was derived since must not be remembered.
    fn is_incomplete(&self) -> bool {
        false
    }
}

/// A session's schema, which may be on another node. Inference cannot wait for the network, so it runs again
/// each time that the answer to a query has been fetched.
pub struct SessionSchema<'a> {
    session: &'a mut Guarded,
    fetched: Vec<(Query, Option<Vec<Values>>)>,
    missing: Option<Query>,
}

type Query = (String, Values);

impl<'a> SessionSchema<'a> {
    pub fn new(session: &'a mut Guarded) -> Self {
        Self {
            session,
            fetched: Vec::new(),
            missing: None,
        }
    }

    pub async fn fetch_missing(&mut self) {
        if let Some(query) = self.missing.take() {
            let rows = self.session.query_schema(&query.0, &query.1).await;
            self.fetched.push((query, rows.ok()));
        }
    }
}

impl Schema for SessionSchema<'_> {
    fn rows(&mut self, sql: &str, parameters: &Values) -> Option<Vec<Values>> {
        let is_same = |query: &Query| query.0 == sql && query.1.iter().eq(parameters.iter());
        if let Some((_, rows)) = self.fetched.iter().find(|(query, _)| is_same(query)) {
            return rows.clone();
        }
        let rows = self.session.query_local_schema(sql, parameters).ok()?;
        if rows.is_none() && self.missing.is_none() {
            self.missing = Some((sql.to_owned(), parameters.clone()));
        }
        rows
    }

    fn is_incomplete(&self) -> bool {
        self.missing.is_some()
    }
}

/// A table's or view's database, if that is given, and its name.
pub type RelationName = (Option<String>, String);

/// The columns of the tables and views that one connection has used. Reading them costs several
/// times what a short query does, and a client that writes its values into the SQL sends a new
/// statement every time.
#[derive(Default)]
pub struct Relations {
    version: SchemaVersion,
    columns: HashMap<RelationName, Arc<[Field]>>,
    column_count: usize,
}

impl Relations {
    /// Call before each statement.
    pub(super) fn refresh(&mut self, version: SchemaVersion) {
        if version != self.version || self.column_count > REMEMBERED_COLUMNS {
            *self = Relations {
                version,
                ..Relations::default()
            };
        }
    }

    pub(super) fn get(&self, name: &RelationName) -> Option<Arc<[Field]>> {
        self.columns.get(name).cloned()
    }

    pub(super) fn insert(&mut self, name: RelationName, fields: Arc<[Field]>) {
        self.column_count += fields.len();
        self.columns.insert(name, fields);
    }
}

pub enum Definition {
    Table(Vec<Field>),
    /// What SQLite reports for a view's computed columns is only their affinity, so read its text.
    View {
        home: String,
        sql: String,
    },
}

pub fn look_up(schema: &mut dyn Schema, database: Option<&str>, name: &str) -> Option<Definition> {
    let mut query = |sql: &str, arguments: &[&str]| {
        let mut parameters = Values::new();
        for argument in arguments {
            parameters.push(Value::Text(argument.as_bytes()));
        }
        schema.rows(sql, &parameters)
    };
    let candidates = query("SELECT schema, type FROM pragma_table_list(?1)", &[name])?;
    let found = candidates
        .iter()
        .map(|row| (text(row, 0), text(row, 1)))
        .filter(|(home, _)| database.is_none_or(|database| home.eq_ignore_ascii_case(database)))
        .min_by_key(|(home, _)| *home != "temp");
    // Functions such as json_each are in no list, but have columns.
    let (home, kind) = found.unwrap_or(("main", "virtual"));
    if kind == "view" {
        let sql = format!(
            "SELECT sql FROM {}.sqlite_schema WHERE type = 'view' AND name = ?1 COLLATE NOCASE",
            quote_name(home)
        );
        let sql = text(query(&sql, &[name])?.first()?, 0).to_owned();
        return Some(Definition::View {
            home: home.to_owned(),
            sql,
        });
    }
    let columns = query(
        "SELECT name, type, hidden FROM pragma_table_xinfo(?1, ?2)",
        &[name, home],
    )?;
    (!columns.is_empty()).then(|| Definition::Table(columns.iter().map(field).collect()))
}

fn field(column: &Values) -> Field {
    Field {
        name: fold(text(column, 0)),
        value: Type::from(PgType::from_declared(text(column, 1))).into(),
        role: match column.get(2) {
            Value::Integer(0) => Role::Ordinary,
            Value::Integer(1) => Role::Hidden,
            _ => Role::Generated,
        },
    }
}

fn text(row: &Values, index: usize) -> &str {
    match row.get(index) {
        Value::Text(bytes) => str::from_utf8(bytes).unwrap_or_default(),
        _ => "",
    }
}
