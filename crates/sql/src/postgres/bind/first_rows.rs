//! Lets an index serve `ORDER BY … LIMIT`, `min` and `max` on a column that is sorted by a key and not by its text.

use super::Binder;
use crate::postgres::emit::Typed;
use crate::postgres::rules::{FirstRows, ask};
use crate::syntax::{Call, Expr, ExprKind, Limit, Operator, OrderTerm, Select, Span, TableKind};
use crate::{Result, tokens};

/// What has been seen in the clauses of one `SELECT`, apart from its subqueries.
#[derive(Default)]
pub struct Survey {
    /// The calls that may be of aggregates or window functions.
    summaries: usize,
    /// The column of the first `min` or `max`, and whether it is a `max`.
    extreme: Option<(Typed, bool)>,
    /// The first term of the order, if that is a column.
    first_key: Option<Typed>,
    /// A clause names a result column, which a copy of the clause could not.
    pub uses_result: bool,
    /// A table has been joined in, whose columns `*` must not give.
    pub has_hidden_table: bool,
}

impl Survey {
    pub fn note_call(binder: &mut Binder<'_>, call: &Call<'_>, arguments: &[Typed]) {
        const PARTS: [&str; 14] = [
            "count",
            "sum",
            "avg",
            "total",
            "agg",
            "group_",
            "bool_",
            "bit_",
            "every",
            "stddev",
            "var",
            "median",
            "percentile",
            "any_value",
        ];
        let is_extreme = ["min", "max"].contains(&call.name.as_str()) && arguments.len() == 1;
        if is_extreme && call.tail.is_none() && binder.survey.summaries == 0 {
            binder.survey.extreme =
                kept(binder, &arguments[0]).map(|column| (column, call.name == "max"));
        }
        let is_summary =
            is_extreme || call.tail.is_some() || PARTS.iter().any(|part| call.name.contains(part));
        binder.survey.summaries += usize::from(is_summary);
    }

    pub fn has_summary(&self) -> bool {
        self.summaries > 0
    }

    pub fn note_first_key(binder: &mut Binder<'_>, key: &Typed) {
        binder.survey.first_key = kept(binder, key);
    }
}

/// A copy of a column of a foreign type, whose SQL outlasts the rewriting of the original.
fn kept(binder: &mut Binder<'_>, value: &Typed) -> Option<Typed> {
    value.foreign().and(value.column())?;
    let span = binder.emitter.placeholder(binder.emitter.sql(value));
    Some(Typed {
        span,
        ..value.clone()
    })
}

/// Adds a condition to a bound `SELECT` that leaves out rows which cannot come first.
pub fn narrow(
    binder: &mut Binder<'_>,
    select: &Select<'_>,
    order: &[OrderTerm<'_>],
    limit: Option<&str>,
) -> Result<()> {
    let survey = std::mem::take(&mut binder.survey);
    let is_plain = !select.is_distinct
        && select.distinct_on.is_empty()
        && select.groups.is_empty()
        && !survey.uses_result;
    let Some(tables) = select
        .from
        .as_ref()
        .filter(|_| is_plain && (survey.extreme.is_some() || survey.first_key.is_some()))
    else {
        return Ok(());
    };
    let emitter = &mut binder.emitter;
    let condition = select
        .condition
        .as_ref()
        .map(|condition| emitter.text(condition.span));
    let mut source = format!(
        "FROM {} WHERE ({})",
        emitter.text(tables.span),
        condition.as_deref().unwrap_or("1")
    );
    let rows = match (
        survey.summaries,
        survey.extreme,
        survey.first_key.zip(limit),
    ) {
        (1, Some((key, is_descending)), _) => {
            source += &format!(" AND {} IS NOT NULL", emitter.operand(&key));
            let direction = if is_descending { "DESC" } else { "" };
            FirstRows {
                key,
                is_descending,
                direction,
                source,
                count: "1",
                may_be_null: false,
            }
        }
        (0, _, Some((key, count))) => {
            let term = &order[0];
            // An outer join, which a view may hide, can give NULL for any column.
            let is_own_table =
                |name: &str| match tables.joins[..].first().map(|join| &join.table.kind) {
                    Some(TableKind::Named(path)) => {
                        tables.joins.len() == 1 && path.name.folded() == name
                    }
                    _ => false,
                };
            let is_declared = key
                .column()
                .is_some_and(|column| column.is_not_null && is_own_table(&column.table));
            let sql = emitter.text(key.span);
            let is_key = |value: &Expr<'_>| {
                matches!(value.kind, ExprKind::Column(_))
                    && is_same_column(emitter.source(value.span), &sql)
            };
            let is_required = select
                .condition
                .as_ref()
                .is_some_and(|condition| rejects_null(condition, &is_key));
            FirstRows {
                is_descending: term.is_descending,
                direction: emitter.source(Span {
                    start: term.key.span.end,
                    ..term.span
                }),
                may_be_null: !is_declared && !is_required,
                key,
                source,
                count,
            }
        }
        _ => return Ok(()),
    };
    if let Some(within) = ask(emitter, |family, emitter| family.first_rows(emitter, &rows))? {
        match select.condition.as_ref().zip(condition) {
            Some((syntax, sql)) => emitter.edit(syntax.span, format!("{within} AND ({sql})")),
            None => emitter.edit(
                tables.span,
                format!("{} WHERE {within}", emitter.text(tables.span)),
            ),
        }
    }
    Ok(())
}

/// How many rows a translated limit needs, with those that it skips. A negative count takes them all.
pub fn needed(count: &str, offset: &str, limit: &Limit<'_>) -> String {
    match limit.offset {
        None => count.to_owned(),
        Some(_) => {
            format!("iif(({count}) + 0 < 0, -1, min(({count}) + max(({offset}) + 0, 0), 1e18))")
        }
    }
}

/// Whether two spellings name one column, where one may leave out the table.
fn is_same_column(first: &str, second: &str) -> bool {
    let names =
        |sql| Vec::from_iter(tokens(sql).map(|token| token.unquoted().to_ascii_lowercase()));
    let (first, second) = (names(first), names(second));
    first.ends_with(&second) || second.ends_with(&first)
}

/// Whether a condition is plainly not true while the key is NULL.
fn rejects_null(condition: &Expr<'_>, is_key: &dyn Fn(&Expr<'_>) -> bool) -> bool {
    let starts_with_key = |value: &Expr<'_>| match &value.kind {
        ExprKind::Row(items) => items.first().is_some_and(is_key),
        _ => is_key(value),
    };
    match &condition.without_brackets().kind {
        ExprKind::Binary(binary) => match binary.operator {
            Operator::And => {
                rejects_null(&binary.left, is_key) || rejects_null(&binary.right, is_key)
            }
            Operator::IsNot => is_key(&binary.left) && matches!(binary.right.kind, ExprKind::Null),
            Operator::Is | Operator::NotEqual => false,
            operator => operator.is_comparison() && starts_with_key(&binary.left),
        },
        ExprKind::Between(between) => is_key(&between.subject),
        _ => false,
    }
}
