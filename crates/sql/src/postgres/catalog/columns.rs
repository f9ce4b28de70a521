//! The columns of relations whose definitions do not list them.

use super::load::text;
use super::model::{Column, Index, Kind, Relation, Term};
use super::{Catalog, Host};
use crate::postgres::bind::{self, Binder};
use crate::postgres::emit::{Emitter, Inferred, Parameters, Target};
use crate::postgres::{Context, Type, Zone};
use crate::{Code, Datum, Kind as TokenKind, Result, Value, Values, quote_name, tokens};

pub(super) fn find(catalog: Catalog<'_>, relation: &Relation) -> Result<Vec<Column>> {
    Ok(match &relation.kind {
        Kind::System(table) => (table.columns().iter())
            .map(|column| Column::new(column.name, Some(column.kind)))
            .collect(),
        Kind::Index(index) => of_index(index, &catalog.relations()?[index.table]),
        Kind::Sequence => Vec::new(),
        Kind::Table { .. } | Kind::Virtual { .. } => as_sqlite_reports(catalog, relation)?,
        Kind::View { .. } => of_view(catalog, relation)?,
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

/// SQLite knows only the affinity of a computed column, so the types come from the binder, as those of a result do.
fn of_view(catalog: Catalog<'_>, view: &Relation) -> Result<Vec<Column>> {
    let mut columns = as_sqlite_reports(catalog, view)?;
    if columns.is_empty() {
        return Ok(columns);
    }
    let context = Context {
        database: catalog.database_name(),
        user: "",
        server_version: "",
        zone: &Zone::default(),
    };
    let emitter = Emitter::new("", Parameters::new(0, &[]), context, Target::Existing);
    let (mut reader, mut relations) = (Reader(catalog.host), catalog.cache.bound_relations.take());
    let name = (
        Some(view.namespace.sqlite_name().to_owned()),
        view.name.to_ascii_lowercase(),
    );
    let bound = Binder::new(emitter, &mut reader, &mut relations).relation_named(name);
    catalog.cache.bound_relations.replace(relations);
    let fields = match bound {
        Err(error) if error.code() == Code::Internal => return Err(error),
        // A view that is too complex to bind keeps the types that SQLite reports.
        bound => bound.unwrap_or_default().unwrap_or_default(),
    };
    for (column, field) in columns.iter_mut().zip(fields.iter()) {
        match field.value.own {
            Inferred::Known(kind) => column.kind = kind,
            Inferred::Mixed => column.kind = Type::Text,
            Inferred::Null | Inferred::Unknown => {}
        }
    }
    Ok(columns)
}

/// Answers the binder's queries, whose parameters are numbered.
struct Reader<'a>(&'a dyn Host);

impl bind::Schema for Reader<'_> {
    fn rows(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>> {
        let (mut filled, mut copied) = (String::new(), 0);
        for token in tokens(sql).filter(|token| token.kind == TokenKind::Parameter) {
            let index = token.text[1..]
                .parse::<usize>()
                .map_or(0, |number| number - 1);
            let literal = Datum::from(parameters.get(index)).to_literal();
            filled.extend([&sql[copied..token.start], &literal]);
            copied = token.end();
        }
        let mut rows = Vec::new();
        let mut keep = |row: &[Value<'_>]| rows.push(row.iter().copied().collect());
        self.0.query(&(filled + &sql[copied..]), &mut keep)?;
        Ok(rows)
    }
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
