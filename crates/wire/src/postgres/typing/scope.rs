//! The names that an expression can see, looked up in SQLite's order. All names here are folded.

use std::sync::Arc;

use super::PgType;
use super::evidence::Typed;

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
}

impl Field {
    pub fn new(name: String, value: Typed) -> Field {
        Field {
            name,
            value,
            role: Role::Ordinary,
        }
    }
}

/// A table, view or subquery in a FROM clause.
#[derive(Clone)]
pub struct Source {
    pub name: String,
    pub fields: Arc<[Field]>,
    /// Columns that USING or NATURAL has merged with one further left.
    pub merged: Vec<String>,
}

impl Source {
    pub fn new(name: String, fields: Arc<[Field]>) -> Source {
        Source {
            name,
            fields,
            merged: Vec::new(),
        }
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    pub fn visible_fields(&self) -> impl Iterator<Item = &Field> {
        self.fields
            .iter()
            .filter(|field| field.role != Role::Hidden)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Scope<'a> {
    pub sources: &'a [Source],
    /// The result columns, which later clauses may name.
    pub results: &'a [Field],
    pub outer: Option<&'a Scope<'a>>,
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
        let fields = |scope: &Scope<'_>| -> usize {
            scope.sources.iter().map(|source| source.fields.len()).sum()
        };
        self.levels()
            .map(|scope| 1 + fields(scope) + scope.results.len())
            .sum()
    }

    pub fn column(&self, table: Option<&str>, name: &str) -> Option<Typed> {
        self.levels()
            .find_map(|scope| scope.own_column(table, name))
    }

    fn own_column(&self, table: Option<&str>, name: &str) -> Option<Typed> {
        let mut sources = self
            .sources
            .iter()
            .filter(|source| table.is_none_or(|table| table == source.name));
        // Several match only when a join has merged them.
        let mut fields = sources
            .clone()
            .filter_map(|source| source.field(name))
            .peekable();
        if fields.peek().is_some() {
            let value = Typed::any_of(fields.map(|field| field.value.clone()));
            return Some(Typed {
                is_number_literal: false,
                ..value
            });
        }
        if ["rowid", "oid", "_rowid_"].contains(&name) && sources.next().is_some() {
            return Some(PgType::Int8.into());
        }
        let result = self
            .results
            .iter()
            .find(|field| table.is_none() && field.name == name)?;
        Some(result.value.clone())
    }
}
