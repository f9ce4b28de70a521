//! The names that an expression can see, looked up in SQLite's order.

use std::cell::Cell;
use std::sync::Arc;

use crate::postgres::emit::{Member, Typed};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Ordinary,
    /// Left out of an INSERT that lists no columns.
    Generated,
    /// Left out of `*` as well.
    Hidden,
}

#[derive(Clone, PartialEq)]
pub struct Field {
    pub name: String,
    pub value: Typed,
    pub role: Role,
    /// The SQL that a mention of the column becomes, if SQLite does not know it by this name.
    pub sql: Option<String>,
    /// The name that SQLite gives a query's column whose own name it cannot use.
    pub numbered_name: Option<String>,
}

impl Field {
    pub fn new(name: String, value: Typed) -> Self {
        Self {
            name,
            value,
            role: Role::Ordinary,
            sql: None,
            numbered_name: None,
        }
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }
}

/// What the bare name of a column in `USING` stands for, where that is not simply the leftmost table's column.
#[derive(Clone)]
pub struct SharedColumn {
    pub name: String,
    pub value: Typed,
    pub sql: String,
    /// SQLite gives the bare name another meaning or none, so each mention must become `sql`.
    pub is_rewritten: bool,
}

/// A table, view, subquery or function in a FROM clause.
#[derive(Clone, Default)]
pub struct Source {
    pub name: String,
    pub fields: Arc<[Field]>,
    /// Columns that USING or NATURAL has merged with one further left.
    pub merged: Vec<String>,
    /// Columns that USING or NATURAL has merged with one further right.
    pub shared: Vec<SharedColumn>,
    /// The client's name for the source means nothing to SQLite, as with an alias in `RETURNING`.
    pub is_nameless: bool,
    /// An outer join may put NULLs in place of its row.
    pub may_be_absent: bool,
    /// Whether an expression has mentioned one of its columns.
    pub is_used: Cell<bool>,
}

impl Source {
    pub fn new(name: String, fields: Arc<[Field]>) -> Self {
        Self {
            name,
            fields,
            ..Self::default()
        }
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.is_named(name))
    }

    pub fn shared_column(&self, name: &str) -> Option<&SharedColumn> {
        (self.shared.iter()).rfind(|column| column.name.eq_ignore_ascii_case(name))
    }

    pub fn visible_fields(&self) -> impl Iterator<Item = &Field> {
        self.fields
            .iter()
            .filter(|field| field.role != Role::Hidden)
    }

    /// The SQL that names one of the source's columns and no other's.
    pub fn qualified(&self, field: &Field) -> String {
        let name = || strict_name(field.numbered_name.as_ref().unwrap_or(&field.name));
        match &field.sql {
            Some(sql) => sql.clone(),
            None if self.name.is_empty() || self.is_nameless => name(),
            None => format!("{}.{}", strict_name(&self.name), name()),
        }
    }

    pub fn members(&self) -> impl Iterator<Item = Member> {
        self.visible_fields().map(|field| Member {
            name: field.name.clone(),
            sql: self.qualified(field),
            value: field.value.clone(),
        })
    }
}

/// Quotes a name so that SQLite never takes it for a string, as it does with an unknown one in double quotes.
pub fn strict_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

#[derive(Clone, Copy, Default)]
pub struct Scope<'a> {
    pub sources: &'a [Source],
    /// The result columns, which later clauses may name.
    pub results: &'a [Field],
    pub outer: Option<&'a Scope<'a>>,
}

pub enum Found<'a> {
    Column(&'a Source, &'a Field),
    Shared(&'a SharedColumn),
    RowId,
    Result(&'a Field),
}

impl<'a> Scope<'a> {
    pub fn inner(&'a self, sources: &'a [Source]) -> Scope<'a> {
        Scope {
            sources,
            results: &[],
            outer: Some(self),
        }
    }

    fn levels(&self) -> impl Iterator<Item = &Scope<'a>> {
        std::iter::successors(Some(self), |scope| scope.outer)
    }

    /// How many names a look-up may have to compare.
    pub fn width(&self) -> usize {
        let fields = |scope: &Scope<'_>| {
            scope
                .sources
                .iter()
                .map(|source| 1 + source.fields.len())
                .sum::<usize>()
        };
        self.levels()
            .map(|scope| 1 + fields(scope) + scope.results.len())
            .sum()
    }

    pub fn source(&self, name: &str) -> Option<&'a Source> {
        self.levels()
            .find_map(|scope| scope.sources.iter().find(|source| source.is_named(name)))
    }

    pub fn column(&self, table: Option<&str>, name: &str) -> Option<Found<'a>> {
        self.levels()
            .find_map(|scope| scope.own_column(table, name))
    }

    fn own_column(&self, table: Option<&str>, name: &str) -> Option<Found<'a>> {
        let mut sources = self
            .sources
            .iter()
            .filter(|source| table.is_none_or(|table| source.is_named(table)));
        if let Some((source, field)) = sources
            .clone()
            .find_map(|source| Some((source, source.field(name)?)))
        {
            if let Some(shared) = source.shared_column(name).filter(|_| table.is_none()) {
                let owners = sources.filter(|source| source.field(name).is_some());
                owners.for_each(|source| source.is_used.set(true));
                return Some(Found::Shared(shared));
            }
            source.is_used.set(true);
            return Some(Found::Column(source, field));
        }
        if ["rowid", "oid", "_rowid_"]
            .iter()
            .any(|known| known.eq_ignore_ascii_case(name))
            && sources.next().is_some()
        {
            return Some(Found::RowId);
        }
        let result = self
            .results
            .iter()
            .find(|field| table.is_none() && field.is_named(name));
        result.map(Found::Result)
    }
}
