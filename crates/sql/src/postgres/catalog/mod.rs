//! PostgreSQL's catalog.

mod rules;

pub use rules::Rules;

use super::Type;

pub struct Table {
    name: &'static str,
    columns: &'static [(&'static str, Type)],
}

impl Table {
    pub fn sqlite_name(&self) -> String {
        format!("pg_catalog.{}", self.name)
    }

    pub fn columns(&self) -> impl Iterator<Item = (&'static str, Type)> {
        self.columns.iter().copied()
    }
}

pub fn find(_schema: Option<&str>, name: &str) -> Option<&'static Table> {
    const TABLES: &[Table] = &[];
    TABLES.iter().find(|table| table.name == name)
}
