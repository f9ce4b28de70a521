//! Joins on columns whose equal values may be spelled differently, which SQLite's own `=` would miss.

use std::collections::HashSet;

use super::expression::{self, expression};
use super::scope::{Found, Scope, Source};
use super::{Binder, cost};
use crate::Result;
use crate::postgres::emit::{Indexed, Target, Typed};
use crate::postgres::rules::{self, Comparison, Test};
use crate::postgres::{Type, scalar, time};
use crate::syntax::{Expr, ExprKind, Join, Operator, Path, Span, TableKind, Tables};

fn is_stored_time(value: &Typed) -> bool {
    value.is_stored && value.foreign().is_some_and(time::is_temporal)
}

pub fn equality(left: Typed, right: Typed, span: Option<Span>) -> Comparison {
    Comparison {
        span,
        subject: left,
        test: Test::Operator(Operator::Equal),
        is_negated: false,
        operands: vec![right],
    }
}

/// Binds an `ON` or a `WHERE`. One of its terms may join two tables by a date, a time or a UUID.
pub fn condition(
    binder: &mut Binder<'_>,
    tables: &Tables<'_>,
    test: Option<&Expr<'_>>,
    scope: &Scope<'_>,
) -> Result<()> {
    let mut terms = Vec::new();
    let mut rest = Vec::from_iter(
        test.filter(|_| tables.joins.len() > 1 && binder.emitter.target() == Target::Direct),
    );
    while let Some(term) = rest.pop().map(Expr::without_brackets) {
        match &term.kind {
            ExprKind::Binary(both) if both.operator == Operator::And => {
                rest.extend([&both.right, &both.left])
            }
            _ => terms.push(term),
        }
    }
    binder.spend(terms.len() * scope.width() / cost::NAMES_PER_STEP)?;
    let found = side_to_key(&terms, scope).or_else(|| joined_uuid(tables, &terms, scope));
    let Some((position, side)) = found else {
        return expression::condition(binder, test, scope);
    };
    let Some(join) = tables
        .joins
        .iter()
        .find(|join| join.natural.is_none() && joins_source(join, side.source))
    else {
        return expression::condition(binder, test, scope);
    };
    let span = terms.remove(position).span;
    terms
        .iter()
        .try_for_each(|term| expression::condition(binder, Some(term), scope))?;
    let own = expression(binder, side.own, scope)?;
    side.source.is_used.set(false);
    let other = expression(binder, side.other, scope)?;
    match (!side.source.is_used.get())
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

/// A column of one of the innermost tables, and what a term says that it equals.
struct Side<'a> {
    source: &'a Source,
    value: &'a Typed,
    own: &'a Expr<'a>,
    other: &'a Expr<'a>,
}

fn sides<'a>(term: &'a Expr<'a>, scope: &Scope<'a>) -> Vec<Side<'a>> {
    let ExprKind::Binary(binary) = &term.kind else {
        return Vec::new();
    };
    let side = |(own, other): (&'a Expr<'a>, &'a Expr<'a>)| {
        let ExprKind::Column(column) = &own.kind else {
            return None;
        };
        let table = column.table.map(|table| table.name.text());
        match (Scope {
            outer: None,
            ..*scope
        })
        .column(table.as_deref(), &column.name?.text())?
        {
            Found::Column(source, field) => Some(Side {
                source,
                value: &field.value,
                own,
                other,
            }),
            _ => None,
        }
    };
    let orders = [(&binary.left, &binary.right), (&binary.right, &binary.left)];
    orders
        .into_iter()
        .filter(|_| binary.operator == Operator::Equal)
        .filter_map(side)
        .collect()
}

/// The column of UUIDs in a joined table, if an equality on it is the whole of that table's `ON`.
fn joined_uuid<'a>(
    tables: &Tables<'_>,
    terms: &[&'a Expr<'a>],
    scope: &Scope<'a>,
) -> Option<(usize, Side<'a>)> {
    let [term] = terms else {
        return None;
    };
    let is_its_own = |test: &Expr<'_>| test.without_brackets().span == term.span;
    let join = tables
        .joins
        .iter()
        .find(|join| join.condition.as_ref().is_some_and(is_its_own))?;
    let is_joined =
        |side: &Side<'_>| joins_source(join, side.source) && scalar::is_stored_uuid(side.value);
    let side = sides(term, scope).into_iter().find(is_joined)?;
    (!tables.joins.iter().any(|join| join.keeps_right)).then_some((0, side))
}

pub fn joins_source(join: &Join<'_>, source: &Source) -> bool {
    match (&join.table.kind, join.table.alias) {
        (TableKind::Nested(_) | TableKind::Function { .. }, _) => false,
        (_, Some(name)) | (&TableKind::Named(Path { name, .. }), _) => {
            source.is_named(&name.text())
        }
        _ => false,
    }
}

/// The term and the column that holds dates or times, of the last table whose rows no other term is likely to find.
fn side_to_key<'a>(terms: &[&'a Expr<'a>], scope: &Scope<'a>) -> Option<(usize, Side<'a>)> {
    let all = terms.iter().enumerate().flat_map(|(position, term)| {
        sides(term, scope)
            .into_iter()
            .map(move |side| (position, side))
    });
    let (times, others): (Vec<_>, Vec<_>) = all.partition(|(_, side)| is_stored_time(side.value));
    let finds_rows = |side: &Side<'_>| {
        matches!(side.other.kind, ExprKind::Column(_))
            || side.value.kind().is_some_and(Type::is_integer)
            || side
                .value
                .column()
                .is_some_and(|column| column.indexed != Indexed::No)
    };
    let address = |side: &Side<'_>| std::ptr::from_ref(side.source);
    let found: HashSet<_> = others
        .iter()
        .filter(|(_, side)| finds_rows(side))
        .map(|(_, side)| address(side))
        .collect();
    let is_constant = |side: &Side<'_>| {
        matches!(
            side.other.kind,
            ExprKind::String(_) | ExprKind::Parameter(_)
        )
    };
    let candidates = times
        .into_iter()
        .filter(|(_, side)| !found.contains(&address(side)) && !is_constant(side));
    candidates.max_by_key(|(_, side)| address(side))
}

/// SQLite builds an index for a join that has none, but only on a plain column. Without that, each row would be
/// compared with each other. So each row of the table is joined to the key of its spelling, and this gives the
/// condition on that.
pub fn through_spellings(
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
    emitter.edit(
        join.table.span,
        format!("({table} JOIN {spellings} ON {own} IS {name}.`#s`)"),
    );
    binder.survey.has_hidden_table = true;
    Some(format!("{name}.`#k` = {other_key}"))
}
