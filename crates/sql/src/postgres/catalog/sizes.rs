//! The bytes that relations take, which SQLite finds by walking their pages.

use std::cell::{Cell, OnceCell};

use foldhash::HashMap;

use super::load::text;
use super::model::{Column, Kind, Namespace, Origin, Relation};
use super::{Catalog, get_or_load};
use crate::{Result, quote_text};

/// The size of a table without its indexes, or of an index.
pub(super) fn own(catalog: Catalog<'_>, relation: &Relation) -> Result<i64> {
    let names = match &relation.kind {
        Kind::Table { .. } => vec![relation.name.clone()],
        Kind::Virtual { shadows, .. } => shadows.clone(),
        Kind::Index(_) => Vec::from_iter(btree_of_index(catalog, relation)?),
        _ => Vec::new(),
    };
    let size = |name: &String| {
        catalog
            .cache
            .sizes
            .of_btree(catalog, relation.namespace, name)
    };
    names.iter().map(size).sum()
}

/// SQLite searches the whole schema for each B-tree that it is asked about, so asking about all of them in turn would
/// be quadratic. Once it has searched this many rows for a statement, it measures all the B-trees together.
const SEARCHED_ROWS: usize = 500_000;

#[derive(Default)]
pub(super) struct Sizes {
    questions: Cell<usize>,
    /// The sizes of all B-trees that are not temporary, by name.
    all: OnceCell<HashMap<String, i64>>,
}

impl Sizes {
    fn of_btree(&self, catalog: Catalog<'_>, home: Namespace, name: &str) -> Result<i64> {
        let measure = |condition: &str| {
            let (home, mut sizes) = (home.sqlite_name(), HashMap::default());
            let sql = format!("SELECT name, pgsize FROM dbstat('{home}', 1) {condition}");
            catalog.host.query(&sql, &mut |row| {
                sizes.insert(text(row[0]).into_owned(), row[1].as_integer().unwrap_or(0));
            })?;
            Ok(sizes)
        };
        self.questions.set(self.questions.get() + 1);
        let is_many = self.questions.get() > SEARCHED_ROWS / catalog.relations()?.len();
        let size = match is_many && home == Namespace::Public {
            true => get_or_load(&self.all, || measure(""))?.get(name).copied(),
            false => measure(&format!("WHERE name = {}", quote_text(name)))?.remove(name),
        };
        Ok(size.unwrap_or(0))
    }
}

pub(super) fn of_indexes(catalog: Catalog<'_>, table: &Relation) -> Result<i64> {
    let relations = catalog.relations()?;
    (table
        .indexes
        .iter()
        .map(|&index| own(catalog, &relations[index])))
    .sum()
}

pub(super) fn total(catalog: Catalog<'_>, table: &Relation) -> Result<i64> {
    Ok(own(catalog, table)? + of_indexes(catalog, table)?)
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
    ) || (table.declared_columns().iter()).any(Column::is_identity);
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
