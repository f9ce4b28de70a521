//! Binds `FROM` clauses.

use std::sync::Arc;

use super::expression::expressions;
use super::query::{Use, query, renamed};
use super::scope::{Field, Role, Scope, Source, strict_name};
use super::{Binder, functions, joins, using};
use crate::postgres::emit::{Strength, Typed};
use crate::postgres::{Type, catalog};
use crate::syntax::{Name, Path, QUERY_DEPTH, Span, Table, TableKind, Tables};
use crate::{Code, Error, Result, quote_name};

/// Binds the tables, and adds them to `sources`. Their conditions must wait until all the names are known.
pub fn tables(
    binder: &mut Binder<'_>,
    tables: &Tables<'_>,
    outer: &Scope<'_>,
    sources: &mut Vec<Source>,
) -> Result<()> {
    // The sources before these are an `UPDATE`'s table, or stand outside the brackets of a join.
    let first = sources.len();
    for join in &tables.joins {
        let first_new = sources.len();
        if let TableKind::Nested(inner) = &join.table.kind {
            binder.descend(QUERY_DEPTH, |binder| {
                self::tables(binder, inner, outer, sources)
            })?;
            if let Some(alias) = join.table.alias {
                sources[first_new..]
                    .iter_mut()
                    .for_each(|source| source.name = alias.text().into_owned());
            }
        } else {
            let mut source = table(binder, &join.table, &outer.inner(sources))?;
            if source.name.is_empty() && tables.joins.len() > 1 && !binder.emitter.is_stored() {
                // Without an alias, its columns could not be told from those of the other tables.
                let (alias, span) = (binder.emitter.new_name(), join.table.span);
                let sql = format!("{} AS {alias}", binder.emitter.text(span));
                binder.emitter.adjust(span, sql);
                source.name = alias.trim_matches('"').to_owned();
            }
            sources.push(source);
        }
        binder.spend(sources.len() - first_new)?;
        for source in &mut sources[first_new..] {
            source.may_be_absent |= join.keeps_left;
        }
        for source in sources[first..first_new]
            .iter_mut()
            .filter(|_| join.keeps_right)
        {
            source.may_be_absent = true;
        }
        using::join(
            binder,
            tables,
            join,
            sources[first..].split_at_mut(first_new - first),
        )?;
    }
    Ok(())
}

pub fn join_conditions(
    binder: &mut Binder<'_>,
    tables: &Tables<'_>,
    scope: &Scope<'_>,
) -> Result<()> {
    for join in &tables.joins {
        if let TableKind::Nested(inner) = &join.table.kind {
            binder.descend(QUERY_DEPTH, |binder| join_conditions(binder, inner, scope))?;
        }
        joins::condition(binder, tables, join.condition.as_ref(), scope)?;
    }
    Ok(())
}

/// The innermost sources of `left` are the tables before this one.
fn table(binder: &mut Binder<'_>, table: &Table<'_>, left: &Scope<'_>) -> Result<Source> {
    binder.spend(left.sources.len())?;
    left.sources
        .iter()
        .for_each(|source| source.is_used.set(false));
    let uses_left = || left.sources.iter().any(|source| source.is_used.get());
    let (own_name, fields, body) = match &table.kind {
        TableKind::Named(path) => (
            Some(path.name),
            named(binder, *path, table.alias.is_some())?,
            path.span,
        ),
        TableKind::Function {
            path,
            arguments,
            has_ordinality,
        } => {
            // Which function it is depends on the arguments' types, so their names must be safe for any.
            let had_json_each = std::mem::replace(&mut binder.has_json_each, true);
            let arguments = expressions(binder, arguments, left)?;
            binder.has_json_each = had_json_each;
            let name = path.name.folded();
            if let Some(source) = functions::table(
                binder,
                table,
                &name,
                &arguments,
                *has_ordinality,
                uses_left(),
            )? {
                return Ok(source);
            }
            // SQLite's table functions take text: JSON, a search or a name.
            for argument in &arguments {
                binder
                    .emitter
                    .parameters
                    .note(argument, Type::Text, Strength::Hint);
            }
            (
                Some(path.name),
                relation(binder, *path)?.unwrap_or_default(),
                Span::default(),
            )
        }
        TableKind::Query {
            query: inner,
            is_lateral,
        } => {
            let scope = if *is_lateral {
                left
            } else {
                left.outer.unwrap_or(left)
            };
            let fields = query(binder, inner, scope, Use::Table)?;
            if uses_left() {
                let error =
                    Error::unsupported("a LATERAL subquery cannot use the tables before it");
                return Err(error
                    .with_hint("Use a subquery in the select list, or a window function.")
                    .at(table.span.start));
            }
            (None, renamed(fields, &[]), inner.span)
        }
        TableKind::Nested(_) => Default::default(),
    };
    let name = table
        .alias
        .or(own_name)
        .map(|name| name.text().into_owned())
        .unwrap_or_default();
    if table.column_names.is_empty() || body == Span::default() {
        return Ok(Source::new(name, fields));
    }
    let names = Vec::from_iter(
        table
            .column_names
            .iter()
            .map(|name| name.text().into_owned()),
    );
    let fields = renamed(
        Source::new(String::new(), fields)
            .visible_fields()
            .cloned()
            .collect(),
        &names,
    );
    let body = binder.emitter.text(body);
    let body = if own_name.is_some() {
        format!("SELECT * FROM {body}")
    } else {
        body
    };
    let (with, inner) = with_names(
        binder,
        fields.iter().map(|field| strict_name(&field.name)),
        &body,
    );
    binder.emitter.edit(
        table.span,
        format!("({with} SELECT * FROM {inner}) AS {}", strict_name(&name)),
    );
    Ok(Source::new(name, fields))
}

/// A `WITH` clause that gives a query's columns other names, which is SQLite's only way to, and its table's name.
pub fn with_names(
    binder: &mut Binder<'_>,
    names: impl Iterator<Item = String>,
    query: &str,
) -> (String, String) {
    let table = binder.emitter.new_name();
    (
        format!(
            "WITH {table}({}) AS ({query})",
            Vec::from_iter(names).join(", ")
        ),
        table,
    )
}

fn named(binder: &mut Binder<'_>, path: Path<'_>, has_alias: bool) -> Result<Arc<[Field]>> {
    let schema = path.schema.map(Name::folded);
    let is_in_catalog = matches!(schema.as_deref(), Some("pg_catalog" | "information_schema"));
    if !is_in_catalog && let Some(fields) = relation(binder, path)? {
        return Ok(fields);
    }
    let name = path.name.folded();
    let field = |name: &str, kind: Type| {
        Field::new(
            name.to_owned(),
            Typed::new(Span::default(), kind).as_column(),
        )
    };
    let (sql, fields) = match catalog::Table::find(schema.as_deref(), &name) {
        Some(table) => {
            let columns = table.columns().iter();
            let oid = Field {
                role: Role::Hidden,
                ..field("tableoid", Type::Oid)
            };
            let fields = columns
                .map(|column| field(column.name, column.kind))
                .chain([oid]);
            (quote_name(table.sqlite_name()), fields.collect())
        }
        None if name == "pg_settings" && schema.as_deref().is_none_or(|it| it == "pg_catalog") => {
            let query = catalog::settings_query(&binder.emitter.session_facts(path.span)?);
            (
                query,
                catalog::SETTINGS_COLUMNS
                    .map(|(name, kind, _)| field(name, kind))
                    .into(),
            )
        }
        None if name == "pg_stat_activity" => {
            let error = Error::new(Code::UndefinedTable, "no such table: pg_stat_activity");
            return Err(error.with_hint("Use SHOW SESSIONS.").at(path.span.start));
        }
        None => return Ok(Arc::default()),
    };
    binder.emitter.require_direct(path.span)?;
    binder.reads_catalog = true;
    let alias = match has_alias {
        true => String::new(),
        false => format!(" AS {}", strict_name(&path.name.text())),
    };
    binder.emitter.edit(path.span, sql + &alias);
    Ok(fields)
}

/// The columns of a common table, a table or a view.
pub fn relation(binder: &mut Binder<'_>, path: Path<'_>) -> Result<Option<Arc<[Field]>>> {
    binder.spend(binder.common_tables.len())?;
    let name = path.name.text();
    let common = binder
        .common_tables
        .iter_mut()
        .rfind(|table| table.name.eq_ignore_ascii_case(&name));
    match common.filter(|_| path.schema.is_none()) {
        Some(table) => {
            table.was_read = true;
            Ok(Some(table.fields.clone().unwrap_or_default()))
        }
        None => {
            respell_schema(binder, path);
            binder.stored_relation(path)
        }
    }
}

/// Gives PostgreSQL's names for schemas their meaning.
pub fn respell_schema(binder: &mut Binder<'_>, path: Path<'_>) {
    let Some(schema) = path.schema else {
        return;
    };
    let with_dot = Span {
        end: path.name.span().start,
        ..schema.span()
    };
    match schema.folded().as_str() {
        // A view that named `main` would stop working in a file that is attached under another name.
        "public" if binder.emitter.is_stored() => binder.emitter.edit(with_dot, ""),
        "public" => binder.emitter.edit(schema.span(), "main"),
        "pg_catalog" | "information_schema" => binder.emitter.edit(with_dot, ""),
        _ => {}
    }
}
