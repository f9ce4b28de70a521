//! Binds `INSERT`, `UPDATE` and `DELETE`: what is written to a column takes that column's type.

use super::expression::{condition, expression, expressions, row, search};
use super::query::{Use, query, with};
use super::scope::{Field, Role, Scope, Source};
use super::select::Results;
use super::{Binder, from, respell_schema};
use crate::definition::{Rule, Table};
use crate::postgres::Type;
use crate::postgres::emit::{Origin, Typed};
use crate::postgres::rules;
use crate::syntax::{
    Action, ArmKind, Assignment, Change, Expr, ExprKind, Name, Path, Query, Span, Statement, Upsert,
};
use crate::{Code, Error, Result, Row, quote_name};

/// Translates a statement, and gives its result columns. `outer` has the names that a trigger's body can see.
pub fn statement(
    binder: &mut Binder<'_>,
    statement: &Statement<'_>,
    outer: &Scope<'_>,
) -> Result<Vec<Field>> {
    match statement {
        Statement::Query(tree) => query(binder, tree, outer, Use::Result),
        Statement::Change(tree) => {
            let visible = binder.common_tables.len();
            let fields = change(binder, tree, outer);
            binder.common_tables.truncate(visible);
            fields
        }
    }
}

/// A stored table as a source of names.
fn target(binder: &mut Binder<'_>, table: Path<'_>, alias: Option<Name<'_>>) -> Result<Source> {
    respell_schema(binder, table);
    let fields = binder.stored_relation(table)?.unwrap_or_default();
    Ok(Source::new(
        alias.unwrap_or(table.name).text().into_owned(),
        fields,
    ))
}

fn change(binder: &mut Binder<'_>, change: &Change<'_>, outer: &Scope<'_>) -> Result<Vec<Field>> {
    with(binder, &change.with, outer)?;
    let target = target(binder, change.table, change.alias)?;
    let mut sources = vec![target.clone()];
    match &change.action {
        Action::Insert {
            columns,
            overrides_identity,
            rows,
            upserts,
        } => {
            if rows.is_none() || !columns.is_empty() {
                let is_left_out =
                    |field: &&Field| !columns.iter().any(|name| field.is_named(&name.text()));
                target
                    .fields
                    .iter()
                    .filter(|field| is_idle_serial(field))
                    .filter(is_left_out)
                    .try_for_each(refuse_idle_serial)?;
            }
            if let Some(rows) = rows {
                let overridden = overrides_identity.then(|| without_identity(&target));
                let target = overridden.as_ref().unwrap_or(&target);
                insert(binder, target, columns, rows, !upserts.is_empty(), outer)?;
            }
            let excluded = [Source::new("excluded".to_owned(), target.fields.clone())];
            let around = outer.inner(&excluded);
            upserts
                .iter()
                .try_for_each(|clause| upsert(binder, &target, clause, &around.inner(&sources)))?;
        }
        Action::Update {
            assignments,
            from: tables,
            condition: test,
        } => {
            if let Some(tables) = tables {
                from::tables(binder, tables, outer, &mut sources)?;
            }
            assign(binder, &target, assignments, &outer.inner(&sources))?;
            search(
                binder,
                tables.as_ref(),
                test.as_ref(),
                &outer.inner(&sources),
            )?;
        }
        Action::Delete {
            using,
            condition: test,
        } => {
            if let Some((_, tables)) = using {
                from::tables(binder, tables, outer, &mut sources)?;
            }
            let tables = using.as_ref().map(|(_, tables)| tables);
            search(binder, tables, test.as_ref(), &outer.inner(&sources))?;
            if let Some((clause, tables)) = using {
                let whole = test.as_ref().map_or(*clause, |test| clause.to(test.span));
                let joined = binder.emitter.text(tables.span.to(whole));
                binder
                    .emitter
                    .edit(whole, format!("WHERE EXISTS (SELECT 1 FROM {joined})"));
            }
        }
    }
    // SQLite's RETURNING knows no alias, and no `t.*`.
    let has_table_star = |column: &crate::syntax::ResultColumn<'_>| matches!(&column.value.kind, ExprKind::Column(column) if column.name.is_none() && column.table.is_some());
    let is_nameless = change.alias.is_some() || change.returning.iter().any(has_table_star);
    let mut sources = vec![Source {
        is_nameless,
        ..target
    }];
    if change.alias.is_some() {
        let hidden = sources[0].fields.iter().map(|field| Field {
            role: Role::Hidden,
            ..field.clone()
        });
        sources.push(Source::new(
            change.table.name.text().into_owned(),
            hidden.collect(),
        ));
    }
    let mut results = Results::new(binder, &change.returning, &outer.inner(&sources))?;
    results.prepare(binder, Use::Result)?;
    Ok(results.finish(binder))
}

fn is_idle_serial(field: &Field) -> bool {
    field
        .value
        .column()
        .is_some_and(|column| column.is_idle_serial)
}

/// Version 0.1.0 and the other protocols store `SERIAL` as it is written, and SQLite would put NULL there.
fn refuse_idle_serial(field: &Field) -> Result<()> {
    let (name, table) = (
        &field.name,
        field.value.column().map_or("", |column| &column.table),
    );
    let message =
        format!("column \"{name}\" is stored with the type SERIAL, to which SQLite gives no ids");
    let hint = format!(
        "Make it the primary key. If it is that already, run ALTER TABLE {} ALTER COLUMN {} ADD GENERATED BY DEFAULT AS IDENTITY.",
        quote_name(table),
        quote_name(name)
    );
    Err(Error::new(Code::NullNotAllowed, message).with_hint(hint))
}

fn without_identity(target: &Source) -> Source {
    let mut fields = target.fields.to_vec();
    for field in &mut fields {
        if let Origin::Column(column) = &mut field.value.origin {
            std::sync::Arc::make_mut(column).is_always_identity = false;
        }
    }
    Source::new(target.name.clone(), fields.into())
}

/// The columns of the key that `ON CONFLICT ON CONSTRAINT` names, which is how SQLite knows it.
fn key_named(binder: &mut Binder<'_>, target: &Source, name: Name<'_>) -> Result<String> {
    const DEFINITION: &str = "SELECT sql FROM (SELECT * FROM temp.sqlite_schema UNION ALL SELECT * FROM main.sqlite_schema) \
                              WHERE type = 'table' AND name = ?1 COLLATE NOCASE";
    let table = target
        .fields
        .first()
        .and_then(|field| field.value.column())
        .map_or("", |column| &column.table);
    let sql = binder
        .schema()
        .query(DEFINITION, &[table])?
        .first()
        .map(|row| Row::from(row).text(0));
    let definition = Table::parse(sql.as_deref().unwrap_or_default()).ok();
    let key = definition
        .as_ref()
        .and_then(|table| table.constraints.get(table.constraint_named(&name.text())?));
    match key.filter(|key| matches!(key.rule, Rule::PrimaryKey(_) | Rule::Unique(_))) {
        Some(key) => Ok(Vec::from_iter(
            key.key_columns()
                .iter()
                .map(|column| quote_name(&column.text)),
        )
        .join(", ")),
        None => Err(Error::new(
            Code::UndefinedObject,
            format!(
                "table {table} has no key named {}",
                crate::excerpt(name.text().as_bytes())
            ),
        )
        .at(name.span().start)),
    }
}

fn insert(
    binder: &mut Binder<'_>,
    target: &Source,
    columns: &[Name<'_>],
    rows: &Query<'_>,
    has_upsert: bool,
    outer: &Scope<'_>,
) -> Result<()> {
    // A name that no column has is the row id's, or a mistake.
    let row_id = Field::new(String::new(), Typed::new(Span::default(), Type::Int8));
    let fields: Vec<&Field> = match columns {
        [] => target
            .fields
            .iter()
            .filter(|field| field.role == Role::Ordinary)
            .collect(),
        _ => columns
            .iter()
            .map(|name| target.field(&name.text()).unwrap_or(&row_id))
            .collect(),
    };
    binder.spend(columns.len() * target.fields.len() / super::cost::NAMES_PER_STEP)?;
    query(binder, rows, outer, Use::Stored(&fields))?;
    // SQLite would take the ON of the upsert for a join's.
    let ends_in_table = match rows.arms.last().map(|arm| &arm.kind) {
        Some(ArmKind::Select(select)) => select
            .from
            .as_ref()
            .is_some_and(|tables| tables.span.end == rows.span.end),
        Some(ArmKind::Nested(_)) => true,
        _ => false,
    };
    if has_upsert && ends_in_table {
        binder.emitter.edit(
            rows.span,
            format!(
                "SELECT * FROM ({}) WHERE true",
                binder.emitter.text(rows.span)
            ),
        );
    }
    Ok(())
}

/// Binds a value that is written to `column`.
pub fn store(
    binder: &mut Binder<'_>,
    value: &Expr<'_>,
    column: Option<&Field>,
    scope: &Scope<'_>,
) -> Result<()> {
    if let ExprKind::Default = value.kind {
        column
            .filter(|field| is_idle_serial(field))
            .map_or(Ok(()), refuse_idle_serial)?;
        let default = column.and_then(|column| column.value.column()?.default.clone());
        binder
            .emitter
            .edit(value.span, default.unwrap_or("NULL".to_owned()));
        return Ok(());
    }
    let value = expression(binder, value, scope)?;
    column.map_or(Ok(()), |column| {
        rules::store(&mut binder.emitter, &value, &column.value)
    })
}

fn assign(
    binder: &mut Binder<'_>,
    target: &Source,
    assignments: &[Assignment<'_>],
    scope: &Scope<'_>,
) -> Result<()> {
    for Assignment { columns, value } in assignments {
        binder.spend(columns.len() * target.fields.len() / super::cost::NAMES_PER_STEP)?;
        let mut fields = columns.iter().map(|name| target.field(&name.text()));
        match &value.without_brackets().kind {
            ExprKind::Row(items) => items
                .iter()
                .zip(fields)
                .try_for_each(|(item, field)| store(binder, item, field, scope))?,
            ExprKind::Subquery(_) if columns.len() > 1 => {
                row(
                    binder,
                    value,
                    scope,
                    Use::Stored(&Vec::from_iter(fields.flatten())),
                )?;
            }
            _ => store(binder, value, fields.next().flatten(), scope)?,
        }
    }
    Ok(())
}

fn upsert(
    binder: &mut Binder<'_>,
    target: &Source,
    upsert: &Upsert<'_>,
    scope: &Scope<'_>,
) -> Result<()> {
    if let Some((span, name)) = upsert.constraint {
        let columns = key_named(binder, target, name)?;
        binder.emitter.edit(span, format!("({columns})"));
    }
    // SQLite matches these with an index by their text, so they are written as the index's definition was.
    binder.as_stored(|binder| expressions(binder, &upsert.index, scope))?;
    assign(binder, target, &upsert.assignments, scope)?;
    condition(binder, upsert.condition.as_ref(), scope)
}
