//! Joins on columns whose equal values may be spelled differently, which SQLite's own `=` and `USING` would miss.

use std::sync::Arc;

use super::Binder;
use super::expression::{condition, expression};
use super::scope::{Found, Scope, Source};
use crate::postgres::emit::{Target, Typed};
use crate::postgres::rules::{self, Comparison, Test};
use crate::postgres::{scalar, time};
use crate::syntax::{Expr, ExprKind, Join, Operator, Span, TableKind, Tables};
use crate::{Result, tokens};

fn is_stored_time(value: &Typed) -> bool {
    value.is_stored && value.foreign().is_some_and(time::is_temporal)
}

/// A right or full join gives a column of `USING` the value of either side, and is left as it is.
fn can_rewrite(binder: &Binder<'_>, tables: &Tables<'_>, join: &Join<'_>) -> bool {
    binder.emitter.target() == Target::Direct
        && !matches!(join.table.kind, TableKind::Nested(_))
        && !tables.joins.iter().any(|join| join.keeps_right)
}

fn equality(left: Typed, right: Typed, span: Option<Span>) -> Comparison<'static> {
    Comparison {
        span,
        subject: left,
        test: Test::Operator(Operator::Equal),
        is_negated: false,
        operands: vec![right],
        syntax: None,
    }
}

/// Binds a join's `ON`.
pub fn on(
    binder: &mut Binder<'_>,
    tables: &Tables<'_>,
    join: &Join<'_>,
    scope: &Scope<'_>,
) -> Result<()> {
    let test = join.condition.as_ref().map(Expr::without_brackets);
    let sides = test.and_then(|test| match &test.kind {
        ExprKind::Binary(binary) if binary.operator == Operator::Equal => Some((test.span, binary)),
        _ => None,
    });
    let found = sides.and_then(|(span, binary)| {
        let orders = [(&binary.left, &binary.right), (&binary.right, &binary.left)];
        let own = |(own, other)| Some((span, own_respelled_column(join, own, scope)?, own, other));
        orders.into_iter().find_map(own)
    });
    let Some((span, source, own, other)) = found.filter(|_| can_rewrite(binder, tables, join))
    else {
        return condition(binder, join.condition.as_ref(), scope);
    };
    let own = expression(binder, own, scope)?;
    source.is_used.set(false);
    let other = expression(binder, other, scope)?;
    match (!source.is_used.get())
        .then(|| through_spellings(binder, join, &own, &other))
        .flatten()
    {
        Some(sql) => binder.emitter.edit(span, sql),
        None => drop(rules::compare(
            &mut binder.emitter,
            equality(own, other, Some(span)),
        )?),
    }
    Ok(())
}

/// The joined table, if `value` is a column of it that holds dates, times or UUIDs.
fn own_respelled_column<'s>(
    join: &Join<'_>,
    value: &Expr<'_>,
    scope: &Scope<'s>,
) -> Option<&'s Source> {
    let name = match (&join.table.kind, join.table.alias) {
        (_, Some(alias)) => alias,
        (TableKind::Named(path), _) => path.name,
        _ => return None,
    };
    let ExprKind::Column(column) = &value.kind else {
        return None;
    };
    let table = column.table.map(|table| table.name.text());
    match scope.column(table.as_deref(), &column.name?.text())? {
        Found::Column(source, field)
            if source.is_named(&name.text())
                && (is_stored_time(&field.value) || scalar::is_stored_uuid(&field.value)) =>
        {
            Some(source)
        }
        _ => None,
    }
}

/// Turns the `USING` of the last of `sources` into an `ON`, if it names a column that holds dates or times.
pub fn using(
    binder: &mut Binder<'_>,
    tables: &Tables<'_>,
    join: &Join<'_>,
    sources: &mut [Source],
) -> Result<()> {
    let (Some(last), Some((right, before))) = (join.using.last(), sources.split_last_mut()) else {
        return Ok(());
    };
    binder.spend(join.using.len() * before.len() + tables.joins.len())?;
    let pair = |name: &str| {
        let position = before
            .iter()
            .position(|source| source.field(name).is_some() && !source.name.is_empty())?;
        Some((
            position,
            before[position].field(name)?.clone(),
            right.field(name)?,
        ))
    };
    let pairs: Option<Vec<_>> = join.using.iter().map(|name| pair(&name.text())).collect();
    let pairs = pairs.filter(|_| !right.name.is_empty() && can_rewrite(binder, tables, join));
    let Some(pairs) = pairs.filter(|pairs| {
        pairs
            .iter()
            .any(|(_, a, b)| is_stored_time(&a.value) || is_stored_time(&b.value))
    }) else {
        return Ok(());
    };
    let (mut terms, is_alone) = (Vec::new(), pairs.len() == 1);
    for (position, left, own) in pairs {
        let qualified = before[position].qualified(&left);
        let [other, own] =
            [(&qualified, &left), (&right.qualified(own), own)].map(|(sql, field)| Typed {
                span: binder.emitter.placeholder(sql.clone()),
                is_searched: true,
                ..field.value.clone()
            });
        if let Some(sql) = is_alone
            .then(|| through_spellings(binder, join, &own, &other))
            .flatten()
        {
            terms.push(sql);
        } else {
            terms.extend(rules::compare(
                &mut binder.emitter,
                equality(other.clone(), own.clone(), None),
            )?);
            terms.push(format!(
                "{} = {}",
                binder.emitter.operand(&other),
                binder.emitter.operand(&own)
            ));
        }
        // Without `USING`, SQLite would find the bare name ambiguous.
        let mut fields = Arc::make_mut(&mut before[position].fields).iter_mut();
        if let Some(field) = fields.find(|field| field.is_named(&left.name)) {
            field.sql = Some(qualified);
        }
    }
    let rest = Span {
        start: last.span().end,
        end: tables.span.end,
    };
    let end = rest.start
        + tokens(binder.emitter.source(rest))
            .next()
            .map_or(0, |bracket| bracket.end());
    let clause = Span {
        start: join.table.span.end,
        end,
    };
    binder
        .emitter
        .edit(clause, format!(" ON {}", terms.join(" AND ")));
    Ok(())
}

/// SQLite builds an index for a join that has none, but only on a plain column. Without that, each row would be
/// compared with each other. So a table of the column's spellings and their keys is joined in first, and this gives
/// the condition that is left.
fn through_spellings(
    binder: &mut Binder<'_>,
    join: &Join<'_>,
    own: &Typed,
    other: &Typed,
) -> Option<String> {
    let emitter = &mut binder.emitter;
    if let Some(sql) = scalar::join_by_index(emitter, own, other) {
        return Some(sql);
    }
    let table = emitter.text(join.table.span);
    let (own_key, other_key) = time::rules::join_keys(emitter, own, other, &table, join.keeps_left)
        .or_else(|| scalar::join_keys(emitter, own, other, &table))?;
    let (own, name) = (emitter.sql(own), emitter.new_name());
    let spellings =
        format!("(SELECT DISTINCT {own} AS `#s`, {own_key} AS `#k` FROM {table}) AS {name}");
    let kind = if join.keeps_left { "LEFT JOIN" } else { "JOIN" };
    emitter.edit(
        join.table.span,
        format!("{spellings} ON {name}.`#k` = {other_key} {kind} {table}"),
    );
    binder.survey.has_hidden_table = true;
    Some(format!("{own} = {name}.`#s`"))
}
