//! Binds a whole query: its common tables, its arms, its order and its limit.

use std::mem::take;
use std::sync::Arc;

use super::change::store;
use super::expression::{check_precedence, expression, make_canonical, sort_key};
use super::from::with_names;
use super::scope::{Field, Scope, strict_name};
use super::select::BoundSelect;
use super::{Binder, CommonTable, cost, first_rows};
use crate::Result;
use crate::postgres::catalog::is_shown_by_name;
use crate::postgres::emit::{Inferred, Typed};
use crate::postgres::rules::{self, ask};
use crate::postgres::{Type, decimal};
use crate::syntax::{
    self, Arm, ArmKind, Expr, ExprKind, Limit, OrderTerm, QUERY_DEPTH, Query, Rows, Span,
};

/// Unlike rows that are stored, those of any other `VALUES` are all kept until their columns have a type.
const MOST_KEPT_VALUES: usize = 1 << 20;

/// What is done with a query's rows.
#[derive(Clone, Copy)]
pub enum Use<'a> {
    /// They are the statement's result.
    Result,
    Table,
    /// They are compared with other values.
    Compared,
    /// They are stored in these columns.
    Stored(&'a [&'a Field]),
}

/// An arm whose expressions have been translated, and whose result columns can still be converted.
enum BoundArm<'t> {
    Select(BoundSelect<'t>),
    /// The columns of a `VALUES` or of a query in brackets, which only a query around it can convert.
    Fixed(Vec<Field>),
}

impl<'t> BoundArm<'t> {
    fn new(
        binder: &mut Binder<'_>,
        arm: &'t Arm<'t>,
        order: &'t [OrderTerm<'t>],
        outer: &Scope<'_>,
        purpose: Use<'_>,
        needed: Option<&str>,
    ) -> Result<Self> {
        let mut fields = match &arm.kind {
            ArmKind::Select(select) => {
                let bound = BoundSelect::new(binder, arm.span, select, order, outer, purpose)?;
                first_rows::narrow(binder, select, order, needed)?;
                return Ok(Self::Select(bound));
            }
            ArmKind::Values(rows) => values(binder, rows, outer, purpose)?,
            ArmKind::Nested(inner) => {
                let fields = query(binder, inner, outer, purpose)?;
                let sql = format!("SELECT * FROM ({})", binder.emitter.text(inner.span));
                binder.emitter.edit(arm.span, sql);
                fields
            }
        };
        name_columns(binder, &mut fields);
        Ok(Self::Fixed(fields))
    }

    /// Writes the arm, and wraps `span` in a query that makes the conversions which the arm could not.
    fn finish(self, binder: &mut Binder<'_>, span: Span, purpose: Use<'_>) -> Result<()> {
        let fields = match self {
            Self::Select(mut select) => {
                let unconverted = select.take_unconverted();
                let (Use::Stored(columns), [_, ..]) = (purpose, &unconverted[..]) else {
                    return select.finish(binder);
                };
                let mut fields = as_columns(select.fields());
                select.finish(binder)?;
                name_columns(binder, &mut fields);
                for position in unconverted {
                    store_at(binder, &fields[position].value, columns, position)?;
                }
                fields
            }
            Self::Fixed(fields) => fields,
        };
        if let Some(sql) = converted(binder, span, &fields) {
            // Without the `WHERE`, SQLite would take the `ON` of an upsert for a join's.
            binder
                .emitter
                .edit(span, format!("SELECT * FROM ({sql}) WHERE true"));
        }
        Ok(())
    }

    fn fields(&mut self) -> &mut Vec<Field> {
        match self {
            Self::Select(select) => select.fields(),
            Self::Fixed(fields) => fields,
        }
    }
}

/// Translates a query, and gives its columns as a query around it sees them.
pub fn query(
    binder: &mut Binder<'_>,
    query: &Query<'_>,
    outer: &Scope<'_>,
    purpose: Use<'_>,
) -> Result<Vec<Field>> {
    defining(binder, query, outer, purpose, None)
}

/// `defines` is the common table whose body this is, which its later arms may read.
fn defining(
    binder: &mut Binder<'_>,
    query: &Query<'_>,
    outer: &Scope<'_>,
    purpose: Use<'_>,
    defines: Option<usize>,
) -> Result<Vec<Field>> {
    let (visible, set_calls) = (binder.common_tables.len(), binder.set_calls.take());
    let around = (take(&mut binder.survey), take(&mut binder.is_searching));
    let fields = binder.descend(QUERY_DEPTH, |binder| {
        with(binder, &query.with, outer)?;
        let needed = limit(binder, query.limit.as_deref(), outer)?;
        body(binder, query, outer, purpose, defines, needed.as_deref())
    });
    (binder.survey, binder.is_searching) = around;
    binder.common_tables.truncate(visible);
    binder.set_calls = set_calls;
    fields
}

fn body(
    binder: &mut Binder<'_>,
    query: &Query<'_>,
    outer: &Scope<'_>,
    purpose: Use<'_>,
    defines: Option<usize>,
    needed: Option<&str>,
) -> Result<Vec<Field>> {
    let is_compound = query.arms.len() > 1;
    // Each arm can convert for itself, unless that could change which rows are duplicates or come first.
    let is_stored_by_arms = !query.removes_duplicates && (!is_compound || query.order.is_empty());
    let arm_purpose = match purpose {
        Use::Stored(_) if is_stored_by_arms => purpose,
        _ if query.removes_duplicates => Use::Compared,
        Use::Result if is_compound => Use::Table,
        Use::Stored(_) => Use::Table,
        _ => purpose,
    };
    let (mut arms, count_before) = (Vec::new(), binder.postgres_count());
    for arm in &query.arms {
        let order = if is_compound { &[][..] } else { &query.order };
        let mut bound = BoundArm::new(binder, arm, order, outer, arm_purpose, needed)?;
        if let Some(table) = defines.map(|index| &mut binder.common_tables[index]) {
            table
                .fields
                .get_or_insert_with(|| renamed(as_columns(bound.fields()), &table.column_names));
        }
        arms.push(bound);
    }
    if query.has_late_intersect {
        // Only PostgreSQL takes an arm in brackets.
        let is_nested = |arm: &Arm<'_>| matches!(arm.kind, ArmKind::Nested(_));
        let is_foreign = arms[0]
            .fields()
            .iter()
            .any(|field| field.value.foreign().is_some());
        binder.cast_count += usize::from(is_foreign || query.arms.iter().any(is_nested));
        check_precedence(binder, query.span, count_before)?;
    }
    let mut fields = match arm_purpose {
        Use::Stored(_) => as_columns(arms[0].fields()),
        _ => stack(binder, &mut arms, query.removes_duplicates)?,
    };
    if !matches!(arms[..], [BoundArm::Select(_)]) {
        for (bound, arm) in arms.drain(..).zip(&query.arms) {
            bound.finish(binder, arm.span, arm_purpose)?;
        }
        sort_compound(binder, query, &fields)?;
    } else if let Some(only) = arms.pop() {
        only.finish(binder, query.span, arm_purpose)?;
    }
    match purpose {
        Use::Stored(columns) if !is_stored_by_arms => rewrite_columns(
            binder,
            query.span,
            &mut fields,
            |binder, position, value| {
                store_at(binder, value, columns, position).map(|()| value.clone())
            },
        )?,
        Use::Result if is_compound => {
            rewrite_columns(binder, query.span, &mut fields, |binder, _, value| {
                result(binder, value)
            })?
        }
        _ => {}
    }
    Ok(fields)
}

/// Converts a value for the column at `position`. SQLite reports a value that has no column.
pub fn store_at(
    binder: &mut Binder<'_>,
    value: &Typed,
    columns: &[&Field],
    position: usize,
) -> Result<()> {
    (columns.get(position)).map_or(Ok(()), |column| {
        rules::store(&mut binder.emitter, value, &column.value)
    })
}

/// Gives a column of the statement's result its final form.
pub fn result(binder: &mut Binder<'_>, value: &Typed) -> Result<Typed> {
    let answer = value.foreign().map_or(Ok(None), |_| {
        ask(&mut binder.emitter, |family, emitter| {
            family.result(emitter, value)
        })
    })?;
    Ok(answer.unwrap_or_else(|| value.clone()))
}

fn as_columns(fields: &[Field]) -> Vec<Field> {
    fields
        .iter()
        .map(|field| Field::new(field.name.clone(), field.value.as_column()))
        .collect()
}

/// The columns of the arms together.
fn stack(
    binder: &mut Binder<'_>,
    arms: &mut [BoundArm<'_>],
    removes_duplicates: bool,
) -> Result<Vec<Field>> {
    let mut fields = as_columns(arms[0].fields());
    if arms.len() == 1 {
        return Ok(fields);
    }
    for (position, field) in fields.iter_mut().enumerate() {
        let mut choices = Vec::from_iter(
            arms.iter_mut()
                .filter_map(|arm| Some(arm.fields().get(position)?.value.clone())),
        );
        field.value = unify_column(binder, &mut choices)?;
        // The decimals may only now have become text, and a literal may only now be JSON.
        let is_new_json =
            |choice: &Typed| choice.foreign().is_some_and(Type::is_json) && !choice.has_columns;
        for choice in choices.iter().filter(|choice| {
            removes_duplicates && (decimal::is_computed(choice) || is_new_json(choice))
        }) {
            make_canonical(binder, choice)?;
        }
    }
    Ok(fields)
}

/// Gives one type to the values of a column.
fn unify_column(binder: &mut Binder<'_>, choices: &mut [Typed]) -> Result<Typed> {
    rules::unify(&mut binder.emitter, Span::default(), choices).map(|union| union.as_column())
}

/// Makes each field stand for its column in a query around its own, where rules can convert it.
fn name_columns(binder: &mut Binder<'_>, fields: &mut [Field]) {
    for (position, field) in fields.iter_mut().enumerate() {
        field.value.span = binder.emitter.placeholder(format!("c{position}"));
    }
}

/// A query around the one at `span`, if any of the fields from [`name_columns`] has been converted.
fn converted(binder: &mut Binder<'_>, span: Span, fields: &[Field]) -> Option<String> {
    let emitter = &binder.emitter;
    if !fields
        .iter()
        .any(|field| emitter.is_changed(field.value.span))
    {
        return None;
    }
    let named = |field: &Field| {
        format!(
            "{} AS {}",
            emitter.sql(&field.value),
            strict_name(&field.name)
        )
    };
    let (list, inner) = (Vec::from_iter(fields.iter().map(named)), emitter.text(span));
    let (with, table) = with_names(
        binder,
        (0..list.len()).map(|position| format!("c{position}")),
        &inner,
    );
    Some(format!(
        "{with} SELECT {} FROM {table} WHERE true",
        list.join(", ")
    ))
}

/// Wraps the query at `span` in another, if `change` alters any of its columns.
fn rewrite_columns(
    binder: &mut Binder<'_>,
    span: Span,
    fields: &mut [Field],
    mut change: impl FnMut(&mut Binder<'_>, usize, &Typed) -> Result<Typed>,
) -> Result<()> {
    name_columns(binder, fields);
    for (position, field) in fields.iter_mut().enumerate() {
        field.value = change(binder, position, &field.value)?;
    }
    if let Some(sql) = converted(binder, span, fields) {
        binder.emitter.edit(span, sql);
    }
    fields
        .iter_mut()
        .for_each(|field| field.value = field.value.as_column());
    Ok(())
}

/// The result column that an `ORDER BY` or `GROUP BY` term names by its number or its name.
pub fn named_result(
    binder: &mut Binder<'_>,
    key: &Expr<'_>,
    fields: &[Field],
) -> Result<Option<usize>> {
    let key = key.without_brackets();
    Ok(match &key.kind {
        ExprKind::Number => (binder.emitter.source(key.span).parse::<usize>().ok())
            .and_then(|number| number.checked_sub(1))
            .filter(|&position| position < fields.len()),
        ExprKind::Column(column) if let (None, Some(name)) = (column.table, column.name) => {
            binder.spend(fields.len() / cost::NAMES_PER_STEP)?;
            let name = name.text();
            fields.iter().position(|field| field.is_named(&name))
        }
        _ => None,
    })
}

/// SQLite sorts a compound only by its result columns, so sorting by other keys takes a query around it.
fn sort_compound(binder: &mut Binder<'_>, query: &Query<'_>, fields: &[Field]) -> Result<()> {
    let (mut terms, mut needs_keys) = (Vec::new(), false);
    for OrderTerm { span, key, .. } in &query.order {
        let Some(position) = named_result(binder, key, fields)? else {
            return Ok(());
        };
        let column = binder.emitter.placeholder(format!("c{position}"));
        let sort_key = sort_key(
            binder,
            &Typed {
                span: column,
                ..fields[position].value.clone()
            },
        )?;
        needs_keys |= sort_key.is_some();
        let direction = binder.emitter.source(Span {
            start: key.span.end,
            ..*span
        });
        terms.push(sort_key.unwrap_or(format!("c{position}")) + direction);
    }
    let is_values = matches!(query.arms[query.arms.len() - 1].kind, ArmKind::Values(_));
    if !(needs_keys || is_values && (query.limit.is_some() || !terms.is_empty())) {
        return Ok(());
    }
    let arms = query.arms[0].span.to(query.arms[query.arms.len() - 1].span);
    let inner = binder.emitter.text(arms);
    let (with, table) = with_names(
        binder,
        (0..fields.len()).map(|position| format!("c{position}")),
        &inner,
    );
    let named =
        |(position, field): (usize, &Field)| format!("c{position} AS {}", strict_name(&field.name));
    let list = Vec::from_iter(fields.iter().enumerate().map(named)).join(", ");
    let order = if terms.is_empty() {
        String::new()
    } else {
        format!(" ORDER BY {}", terms.join(", "))
    };
    let whole = query.order.last().map_or(arms, |last| arms.to(last.span));
    binder.emitter.edit(
        whole,
        format!("SELECT {list} FROM ({with} SELECT * FROM {table}){order}"),
    );
    Ok(())
}

fn values(
    binder: &mut Binder<'_>,
    rows: &Rows<'_>,
    outer: &Scope<'_>,
    purpose: Use<'_>,
) -> Result<Vec<Field>> {
    let mut columns: Vec<Vec<Typed>> = Vec::new();
    let mut bind = |binder: &mut Binder<'_>, row: &Expr<'_>| {
        let ExprKind::Row(items) = &row.kind else {
            return Ok(());
        };
        columns.resize_with(columns.len().max(items.len()), Vec::new);
        for (position, item) in items.iter().enumerate() {
            match purpose {
                Use::Stored(targets) => store(binder, item, targets.get(position).copied(), outer)?,
                Use::Compared => {
                    let value = expression(binder, item, outer)?;
                    columns[position].push(make_canonical(binder, &value)?);
                }
                _ => columns[position].push(expression(binder, item, outer)?),
            }
        }
        match purpose {
            Use::Stored(_) => binder.emitter.merge(row.span),
            _ if columns.len() * columns[0].len() > MOST_KEPT_VALUES => {
                return Err(syntax::too_complex());
            }
            _ => {}
        }
        Ok(())
    };
    rows.first.iter().try_for_each(|row| bind(binder, row))?;
    if let Some(mut parser) = rows.rest.clone() {
        while parser.eat(",") {
            parser.discard(|parser| {
                let row = syntax::row(parser)?;
                binder.spend(cost::REREAD * (row.span.end - row.span.start))?;
                binder.emitter.respell(parser);
                bind(binder, &row)
            })?;
        }
    }
    let field = |(number, mut choices): (usize, Vec<Typed>)| {
        let value = unify_column(binder, &mut choices)?;
        if matches!(purpose, Use::Result) && value.kind().is_some_and(is_shown_by_name) {
            (choices.iter()).try_for_each(|choice| result(binder, choice).map(drop))?;
        }
        Ok(Field::new(format!("column{number}"), value))
    };
    (1..).zip(columns).map(field).collect()
}

/// Gives the SQL of the number of rows that the query needs, with those that it skips.
fn limit(
    binder: &mut Binder<'_>,
    limit: Option<&Limit<'_>>,
    outer: &Scope<'_>,
) -> Result<Option<String>> {
    let Some(limit) = limit else {
        return Ok(None);
    };
    let mut bind = |bound: &Option<Expr<'_>>, absent: &str| match bound {
        Some(bound) => {
            let value = expression(binder, bound, outer)?;
            binder.emitter.note(&value, Type::Int8);
            // To PostgreSQL a NULL is no bound, and to SQLite an error.
            if value.is_null() || binder.emitter.source(value.span).starts_with('$') {
                let sql = format!("coalesce({}, {absent})", binder.emitter.sql(&value));
                binder.emitter.edit(value.span, sql);
            }
            Ok(binder.emitter.sql(&value))
        }
        None => Ok(absent.to_owned()),
    };
    let (count, offset): (Result<_>, Result<_>) =
        (bind(&limit.count, "-1"), bind(&limit.offset, "0"));
    let (count, offset) = (count?, offset?);
    if !limit.is_in_sqlite {
        binder
            .emitter
            .edit(limit.span, format!("LIMIT {count} OFFSET {offset}"));
    }
    Ok(limit
        .count
        .as_ref()
        .map(|_| first_rows::needed(&count, &offset, limit)))
}

/// Defines the common tables. All names come first, since each hides a stored table from all.
pub fn with(
    binder: &mut Binder<'_>,
    definitions: &[syntax::CommonTable<'_>],
    outer: &Scope<'_>,
) -> Result<()> {
    let first = binder.common_tables.len();
    binder
        .common_tables
        .extend(definitions.iter().map(|definition| {
            CommonTable {
                name: definition.name.text().into_owned(),
                column_names: definition
                    .columns
                    .iter()
                    .map(|name| name.text().into_owned())
                    .collect(),
                fields: None,
                was_read: false,
            }
        }));
    let untranslated = Vec::from_iter(
        definitions
            .iter()
            .map(|definition| binder.emitter.save(definition.query.span)),
    );
    // A table that is read before its end was read with types that may since have widened, so repeat until none has.
    loop {
        let mut is_final = true;
        for (index, definition) in (first..).zip(definitions) {
            let was_unknown = binder.common_tables[index].was_read
                && binder.common_tables[index].fields.is_none();
            let fields = defining(binder, &definition.query, outer, Use::Table, Some(index))?;
            let table = &mut binder.common_tables[index];
            let mut fields = renamed(fields, &table.column_names).to_vec();
            for (field, assumed) in fields
                .iter_mut()
                .zip(table.fields.iter().flat_map(|assumed| assumed.iter()))
            {
                if assumed.value.own != Inferred::Unknown {
                    field.value.own = field.value.own.or(assumed.value.own);
                }
                is_final &= !table.was_read || field.value.own == assumed.value.own;
            }
            is_final &= !was_unknown;
            table.fields = Some(fields.into());
        }
        if is_final {
            return Ok(());
        }
        binder.spend(cost::REPEAT)?;
        untranslated
            .iter()
            .for_each(|saved| binder.emitter.restore(saved));
    }
}

/// A query's columns as those of a table, whose first columns take `names`.
pub fn renamed(mut fields: Vec<Field>, names: &[String]) -> Arc<[Field]> {
    for (field, name) in fields.iter_mut().zip(names) {
        field.name.clone_from(name);
    }
    // SQLite calls the second `id` of a table `id:1`, and lets no column be called `true`.
    let mut counts = foldhash::HashMap::<String, usize>::default();
    for (number, field) in (1..).zip(&mut fields) {
        let count = counts.entry(field.name.to_ascii_lowercase()).or_default();
        field.numbered_name = match field.is_named("true") || field.is_named("false") {
            true => Some(format!("column{number}")),
            false => (*count > 0).then(|| format!("{}:{count}", field.name)),
        };
        *count += 1;
    }
    fields.into()
}
