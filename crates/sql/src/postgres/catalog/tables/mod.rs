//! The catalog's tables: how one is declared, and how its rows are found.
//!
//! A table's rows come in *groups*, such as the columns of one relation. A scan makes one group's rows at a time,
//! and only the columns that the query uses. A look-up by a key finds the groups that may have it, and SQLite then
//! tests each row.

/// Declares a table by its name, its OID, its usual number of rows, and two loops: over the groups, and over the rows
/// of one. A column is its name, its type, perhaps its [`Key`] in brackets, and its value.
macro_rules! table {
    (
        $name:literal, $oid:literal, $size:literal rows, |$catalog:ident|
        for $group:pat in $groups:expr, for $row:pat in $rows:expr;
        $($column:ident: $kind:ident $([$key:ident])? = $value:expr,)*
    ) => {{
        let columns = vec![$(super::Column {
            name: stringify!($column),
            kind: $kind,
            key: [$(super::Key::$key)?].first().copied(),
        }),*];
        #[allow(unused_variables, reason = "constant tables do not use the catalog")]
        let source = super::Source {
            size: $size,
            groups: |$catalog| Ok($groups.len()),
            fill: |$catalog, position, out| {
                let $group = &$groups[position];
                for $row in $rows {
                    $(match out.wants_next() {
                        true => super::Cell::push_to(&$value, out.values),
                        false => out.values.push(crate::Value::Null),
                    })*
                }
                Ok(())
            },
        };
        super::Table::new($name, $oid, columns, source)
    }};
}

mod empty;
mod information;
mod relations;
mod server;
mod system;

pub(super) use system::UTF8;

use std::sync::LazyLock;

use super::Catalog;
use super::model::Namespace;
use super::oid::{self, Lookup};
use crate::postgres::Type;
use crate::{Result, Value, Values};

/// PostgreSQL's own tables have lower OIDs than this, and its views have no fixed ones.
const FIRST_VIEW_OID: u32 = 12000;

/// A table whose groups are relations is taken to have at least this many rows, and any other fewer.
const RELATIONS: u32 = 1000;

const TEXTS: Type = Type::Array(&Type::Text);
const INT2S: Type = Type::Array(&Type::Int2);
const OIDS: Type = Type::Array(&Type::Oid);
const CHARS: Type = Type::Array(&Type::Char);
const NULL: Option<i64> = None;
/// The rows of a group that is one row.
const ONE: [(); 1] = [()];

pub(super) fn all() -> &'static [Table] {
    static ALL: LazyLock<Vec<Table>> = LazyLock::new(|| {
        let families = [
            relations::tables,
            information::tables,
            server::tables,
            system::tables,
            empty::tables,
        ];
        let mut all = Vec::from_iter(families.into_iter().flat_map(|tables| tables()));
        all.sort_by_key(|table| table.sqlite_name);
        all
    });
    &ALL
}

pub type Groups = Box<dyn Iterator<Item = usize>>;

pub struct Table {
    /// The name with its schema, which is one name to SQLite.
    sqlite_name: &'static str,
    oid: u32,
    columns: Vec<Column>,
    source: Source,
}

pub struct Column {
    pub name: &'static str,
    pub kind: Type,
    key: Option<Key>,
}

/// How the groups that have a value in a column are found. All but the last need groups that are relations.
#[derive(Clone, Copy, PartialEq)]
enum Key {
    Relation,
    RelationName,
    Constraint,
    /// By a hash of the column, which the first look-up in a statement makes.
    Hashed,
}

struct Source {
    /// SQLite orders a query's joins by this, and the plan outlasts the rows.
    size: u32,
    groups: fn(Catalog<'_>) -> Result<usize>,
    fill: fn(Catalog<'_>, usize, &mut Output<'_>) -> Result<()>,
}

impl Table {
    fn new(sqlite_name: &'static str, oid: u32, columns: Vec<Column>, source: Source) -> Self {
        Self {
            sqlite_name,
            oid,
            columns,
            source,
        }
    }

    fn renamed(self, sqlite_name: &'static str, oid: u32) -> Self {
        Self::new(sqlite_name, oid, self.columns, self.source)
    }

    /// The table that a statement names. A name without a schema is looked for in `pg_catalog`.
    pub fn find(schema: Option<&str>, name: &str) -> Option<&'static Self> {
        let wanted = format!("{}.{name}", schema.unwrap_or("pg_catalog"));
        Self::by_sqlite_name(&wanted.to_ascii_lowercase())
    }

    fn by_sqlite_name(name: &str) -> Option<&'static Self> {
        Some(
            &all()[all()
                .binary_search_by_key(&name, |it| it.sqlite_name)
                .ok()?],
        )
    }

    /// The tables that translated SQL may use.
    pub fn named_in(sql: &str) -> impl Iterator<Item = &'static Self> {
        let starts = ["\"pg_catalog.", "\"information_schema."].into_iter();
        let starts = starts.flat_map(|start| memchr::memmem::find_iter(sql.as_bytes(), start));
        starts.filter_map(|start| Self::by_sqlite_name(sql[start + 1..].split_once('"')?.0))
    }

    pub fn sqlite_name(&self) -> &'static str {
        self.sqlite_name
    }

    pub fn name(&self) -> &'static str {
        self.sqlite_name.split_once('.').unwrap_or_default().1
    }

    pub(super) fn namespace(&self) -> Namespace {
        match self.sqlite_name.starts_with("pg_catalog.") {
            true => Namespace::Catalog,
            false => Namespace::Information,
        }
    }

    pub fn oid(&self) -> u32 {
        self.oid
    }

    pub(super) fn is_view(&self) -> bool {
        self.oid >= FIRST_VIEW_OID
    }

    /// Whether the groups are the schema's relations.
    pub(super) fn is_about_schema(&self) -> bool {
        self.source.size >= RELATIONS
    }

    /// After these comes the hidden column `tableoid`.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// The statement that declares the table to SQLite. The names of a schema's objects are compared as SQLite
    /// compares them in a statement, which is without regard to case.
    pub fn declaration(&self) -> String {
        let columns = self.columns.iter().map(|column| {
            let declared = match column.kind {
                Type::Name if self.is_about_schema() => "TEXT COLLATE NOCASE",
                Type::Bool | Type::RegProc => "INTEGER",
                kind if kind.is_integer() => "INTEGER",
                kind if kind.is_float() => "REAL",
                _ => "TEXT",
            };
            format!("\"{}\" {declared}, ", column.name)
        });
        let columns = String::from_iter(columns);
        format!("CREATE TABLE x({columns}tableoid INTEGER HIDDEN)")
    }

    /// The usual number of rows: of the table, or with one value in the column `key`. `None` if that is no key.
    pub fn estimate(&self, key: Option<usize>) -> Option<u32> {
        let size = self.source.size;
        match key.map(|key| self.columns.get(key)?.key) {
            None => Some(size),
            Some(Some(Key::Hashed)) => Some(size.div_ceil(RELATIONS / 2)),
            Some(key) => key.map(|_| size.div_ceil(RELATIONS)),
        }
    }

    /// The groups of all rows, or of at least those that have a value in a column.
    pub fn groups(&self, catalog: Catalog<'_>, key: Option<(usize, Value<'_>)>) -> Result<Groups> {
        let key = key.and_then(|(at, value)| Some((at, self.columns.get(at)?.key?, value)));
        let Some((column, key, value)) = key else {
            return Ok(Box::new(0..(self.source.groups)(catalog)?));
        };
        let kind = self.columns[column].kind;
        let Some(hash) = hash(kind, value) else {
            return Ok(Box::new(0..0));
        };
        let found = match key {
            Key::Relation => Vec::from_iter(catalog.schema()?.relation_oids.relation(hash as u32)),
            Key::Constraint => {
                Vec::from_iter(catalog.schema()?.constraint_oids.relation(hash as u32))
            }
            Key::RelationName => catalog.schema()?.names.find(hash).collect(),
            Key::Hashed => {
                let lookup = catalog.lookup((self.oid, column), || self.index(catalog, column))?;
                lookup.find(hash).collect()
            }
        };
        Ok(Box::new(found.into_iter()))
    }

    fn index(&self, catalog: Catalog<'_>, column: usize) -> Result<Lookup> {
        let (mut entries, mut values) = (Vec::new(), Values::new());
        for group in 0..(self.source.groups)(catalog)? {
            self.fill(catalog, group, 1 << column.min(63), &mut values)?;
            let keys = (column..values.len()).step_by(self.columns.len());
            let hashes = keys.filter_map(|at| hash(self.columns[column].kind, values.get(at)));
            entries.extend(hashes.map(|hash| (hash, group)));
        }
        Ok(Lookup::new(entries))
    }

    /// Replaces `values` by a group's rows, one after another. `wanted` has a bit for each column that must be right,
    /// and its last bit stands for all later columns.
    pub fn fill(
        &self,
        catalog: Catalog<'_>,
        group: usize,
        wanted: u64,
        values: &mut Values,
    ) -> Result<()> {
        values.clear();
        let mut output = Output {
            values,
            wanted,
            width: self.columns.len(),
            column: 0,
        };
        (self.source.fill)(catalog, group, &mut output)
    }
}

/// The hash of an OID is the OID. `None` for a value that is equal to none of the type's.
fn hash(kind: Type, value: Value<'_>) -> Option<u64> {
    match value {
        _ if kind == Type::Oid => oid::from_value(value).map(u64::from),
        Value::Text(text) => Some(oid::hash([text])),
        Value::Integer(integer) => Some(oid::hash([integer.to_string().as_bytes()])),
        Value::Real(real) => Some(oid::hash([format!("{real:?}").as_bytes()])),
        _ => None,
    }
}

struct Output<'a> {
    values: &'a mut Values,
    wanted: u64,
    width: usize,
    column: usize,
}

impl Output<'_> {
    fn wants_next(&mut self) -> bool {
        let column = self.column;
        self.column = if column + 1 == self.width {
            0
        } else {
            column + 1
        };
        self.wanted >> column.min(63) & 1 == 1
    }
}

/// What a column's value can be written as.
trait Cell {
    fn push_to(&self, values: &mut Values);
}

macro_rules! integer_cells {
    ($($integer:ty),*) => {$(
        impl Cell for $integer {
            fn push_to(&self, values: &mut Values) {
                values.push(Value::Integer(*self as i64));
            }
        }
    )*};
}

integer_cells!(bool, i32, u32, i64, usize);

impl Cell for f64 {
    fn push_to(&self, values: &mut Values) {
        values.push(Value::Real(*self));
    }
}

impl Cell for str {
    fn push_to(&self, values: &mut Values) {
        values.push(Value::Text(self.as_bytes()));
    }
}

impl Cell for String {
    fn push_to(&self, values: &mut Values) {
        self.as_str().push_to(values);
    }
}

impl<T: Cell + ?Sized> Cell for &T {
    fn push_to(&self, values: &mut Values) {
        (**self).push_to(values);
    }
}

impl<T: Cell> Cell for Option<T> {
    fn push_to(&self, values: &mut Values) {
        match self {
            Some(cell) => cell.push_to(values),
            None => values.push(Value::Null),
        }
    }
}

/// The rows of a group that is one row if `condition` holds, and otherwise none.
fn one_if(condition: bool) -> impl Iterator<Item = ()> {
    condition.then_some(()).into_iter()
}

fn join(items: impl IntoIterator<Item: ToString>, separator: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}

/// An `int2vector` or an `oidvector`.
fn vector(items: impl IntoIterator<Item: ToString>) -> String {
    join(items, " ")
}
