//! The bytes that relations take, which SQLite finds by walking their pages.

use super::Catalog;
use super::model::{Kind, Origin, Relation, Source};
use crate::{Result, quote_text};

/// The size of a table without its indexes, or of an index.
pub(super) fn own(catalog: Catalog<'_>, relation: &Relation) -> Result<i64> {
    let names = match &relation.kind {
        Kind::Table { .. } => vec![relation.name.clone()],
        Kind::Virtual { shadows, .. } => shadows.clone(),
        Kind::Index(_) => Vec::from_iter(btree_of_index(catalog, relation)?),
        _ => Vec::new(),
    };
    let mut size = 0;
    for name in names {
        let (home, name) = (relation.namespace.sqlite_name(), quote_text(&name));
        let sql = format!("SELECT pgsize FROM dbstat('{home}', 1) WHERE name = {name}");
        (catalog.host).query(&sql, &mut |row| size += row[0].as_integer().unwrap_or(0))?;
    }
    Ok(size)
}

pub(super) fn of_indexes(catalog: Catalog<'_>, table: &Relation) -> Result<i64> {
    let relations = catalog.relations()?;
    (table
        .indexes
        .iter()
        .map(|&index| own(catalog, &relations[index])))
    .sum()
}

/// SQLite's name for an index. A key has none if the table itself is ordered by it.
fn btree_of_index(catalog: Catalog<'_>, relation: &Relation) -> Result<Option<String>> {
    let Some(index) = relation.index() else {
        return Ok(None);
    };
    let table = &catalog.relations()?[index.table];
    let is_ordered_by_key = matches!(
        table.kind,
        Kind::Table {
            without_rowid: true
        }
    ) || (table.declared_columns().iter())
        .any(|it| matches!(it.source, Source::Identity { .. }));
    let origin = match index.origin {
        Origin::Statement { .. } => return Ok(Some(relation.name.clone())),
        Origin::PrimaryKey if is_ordered_by_key => return Ok(None),
        Origin::PrimaryKey => "pk",
        Origin::UniqueConstraint => "u",
    };
    let columns = index.terms.iter().filter_map(|term| term.column());
    let columns = Vec::from_iter(columns.map(|column| column.to_string())).join(",");
    let (home, table) = (relation.namespace.sqlite_name(), quote_text(&table.name));
    let sql = format!(
        "SELECT name FROM pragma_index_list({table}, '{home}') AS list WHERE origin = '{origin}' AND \
         (SELECT group_concat(cid ORDER BY seqno) FROM pragma_index_info(list.name, '{home}')) = '{columns}'"
    );
    let mut name = None;
    (catalog.host).query(&sql, &mut |row| name = row[0].as_str().map(str::to_owned))?;
    Ok(name)
}

/// `pg_size_pretty`, which moves to the next unit at ten of it.
pub(super) fn pretty(bytes: i64) -> String {
    if bytes.unsigned_abs() < 10 << 10 {
        return format!("{bytes} bytes");
    }
    let (mut halves, mut units) = (bytes / 512, &["kB", "MB", "GB", "TB", "PB"][..]);
    while halves.abs() >= (20 << 10) - 1 && units.len() > 1 {
        (halves, units) = (halves / 1024, &units[1..]);
    }
    format!("{} {}", (halves + halves.signum()) / 2, units[0])
}
