//! The columns of relations whose definitions do not list them.

use super::Catalog;
use super::load::text;
use super::model::{Column, Index, Kind, Relation, Term};
use crate::postgres::Type;
use crate::{Result, Value, quote_name};

pub(super) fn find(catalog: Catalog<'_>, relation: &Relation) -> Result<Vec<Column>> {
    Ok(match &relation.kind {
        Kind::System(table) => (table.columns().iter())
            .map(|column| Column::new(column.name, Some(column.kind)))
            .collect(),
        Kind::Index(index) => of_index(index, &catalog.relations()?[index.table]),
        Kind::Sequence => Vec::new(),
        Kind::Table { .. } | Kind::Virtual { .. } | Kind::View { .. } => {
            as_sqlite_reports(catalog, relation)?
        }
    })
}

/// A view that SQLite cannot compile has no columns.
fn as_sqlite_reports(catalog: Catalog<'_>, relation: &Relation) -> Result<Vec<Column>> {
    let (home, name) = (relation.namespace.sqlite_name(), quote_name(&relation.name));
    let mut columns = Vec::new();
    let sql = format!("PRAGMA {home}.table_xinfo({name})");
    catalog.host.query(&sql, &mut |row| {
        if let [_, name, declared, .., hidden] = *row
            && hidden != Value::Integer(1)
        {
            columns.push(Column::new(
                &text(name),
                Type::from_declared(&text(declared)),
            ));
        }
    })?;
    Ok(columns)
}

fn of_index(index: &Index, table: &Relation) -> Vec<Column> {
    let column = |term: &Term| {
        let indexed = term.column().map(|at| &table.declared_columns()[at]);
        let name = indexed.map_or("expr", |column| &column.name);
        Column {
            collation: term
                .collation
                .or(indexed.and_then(|column| column.collation)),
            ..Column::new(name, indexed.map(|column| column.kind))
        }
    };
    index.terms.iter().map(column).collect()
}
