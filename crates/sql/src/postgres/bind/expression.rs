//! Binds expressions.

use super::query::{Use, query};
use super::scope::Scope;
use super::{Binder, from, functions, names};
use crate::postgres::emit::{Inferred, Origin, Target, Typed};
use crate::postgres::rules::{self, ArrayForm, Comparison, Test, ask};
use crate::postgres::{Type, decimal};
use crate::syntax::{
    self, Expr, ExprKind, Operator, OrderTerm, Path, Prefix, Query, Set, Span, Tables, Window,
};
use crate::{Code, Error, Result};

pub fn expression(binder: &mut Binder<'_>, expr: &Expr<'_>, scope: &Scope<'_>) -> Result<Typed> {
    let (columns_before, foreign_before) = (binder.column_count, binder.foreign_count);
    let mut value = binder.descend(1, |binder| node(binder, expr, scope))?;
    binder.spend(value.parameters.len())?;
    // A test of foreign values is PostgreSQL's boolean, and not only described as one.
    value.is_native &= value.kind() != Some(Type::Bool) || binder.foreign_count == foreign_before;
    binder.foreign_count += usize::from(value.foreign().is_some());
    value.has_columns = binder.column_count > columns_before;
    Ok(value)
}

pub fn expressions(
    binder: &mut Binder<'_>,
    list: &[Expr<'_>],
    scope: &Scope<'_>,
) -> Result<Vec<Typed>> {
    list.iter()
        .map(|item| expression(binder, item, scope))
        .collect()
}

pub fn condition(
    binder: &mut Binder<'_>,
    expr: Option<&Expr<'_>>,
    scope: &Scope<'_>,
) -> Result<()> {
    let Some(expr) = expr else {
        return Ok(());
    };
    let value = expression(binder, expr, scope)?;
    rules::condition(&mut binder.emitter, &value)
}

/// Binds the conditions by which SQLite finds the rows of the innermost tables.
pub fn search(
    binder: &mut Binder<'_>,
    tables: Option<&Tables<'_>>,
    test: Option<&Expr<'_>>,
    scope: &Scope<'_>,
) -> Result<()> {
    binder.is_searching = true;
    let bound = tables.map_or(Ok(()), |tables| {
        from::join_conditions(binder, tables, scope)
    });
    let bound = bound.and_then(|()| match tables {
        Some(tables) => super::joins::condition(binder, tables, test, scope),
        None => condition(binder, test, scope),
    });
    binder.is_searching = false;
    bound
}

fn node(binder: &mut Binder<'_>, expr: &Expr<'_>, scope: &Scope<'_>) -> Result<Typed> {
    let span = expr.span;
    match &expr.kind {
        ExprKind::Null => Ok(Typed::new(span, Inferred::Null)),
        ExprKind::Number => Ok(number(span, binder.emitter.source(span))),
        ExprKind::String(text) => Ok(Typed {
            origin: Origin::String(text.as_ref().into()),
            ..Typed::new(span, Type::Text)
        }),
        ExprKind::Blob => Ok(Typed::native(span, Type::Bytea)),
        &ExprKind::Parameter(number) => Ok(parameter(binder, span, number)),
        ExprKind::Column(column) => names::column(binder, span, column, scope),
        ExprKind::Parenthesized(inner) => {
            expression(binder, inner, scope).map(|inner| Typed { span, ..inner })
        }
        ExprKind::Unary(prefix, operand) => unary(binder, span, *prefix, operand, scope),
        ExprKind::Binary(syntax) => binary(binder, expr, syntax, scope),
        ExprKind::Call(call) => functions::call(binder, span, call, scope),
        ExprKind::Cast(cast) => {
            binder.cast_count += usize::from(!cast.is_call);
            let operand = expression(binder, &cast.operand, scope)?;
            rules::cast(&mut binder.emitter, span, &operand, cast)
        }
        ExprKind::Case(syntax) => case(binder, span, syntax, scope),
        ExprKind::Subquery(_) | ExprKind::Row(_) => {
            let values = row(binder, expr, scope, Use::Table)?;
            Ok(Typed::any_of(
                span,
                values.first().filter(|_| values.len() == 1),
            ))
        }
        ExprKind::Collate(inner, name) => collate(binder, span, inner, **name, scope),
        ExprKind::Field(record, name) => functions::field(binder, span, record, *name, scope),
        ExprKind::Array(_)
        | ExprKind::ArrayQuery(_)
        | ExprKind::Subscript(..)
        | ExprKind::Quantified(_) => array(binder, expr, scope),
        ExprKind::Default => {
            Err(Error::new(Code::Syntax, "DEFAULT is not allowed in this context").at(span.start))
        }
        ExprKind::Raise(message) => {
            message
                .iter()
                .try_for_each(|message| expression(binder, message, scope).map(drop))?;
            Ok(Typed::new(span, Inferred::Null))
        }
        _ => predicate(binder, expr, scope).map(|()| Typed::native(span, Type::Bool)),
    }
}

fn number(span: Span, digits: &str) -> Typed {
    let is_whole = digits.contains(['x', 'X']) || digits.replace('_', "").parse::<i64>().is_ok();
    let kind = if is_whole { Type::Int8 } else { Type::Float8 };
    Typed {
        origin: Origin::Number(digits.into()),
        ..Typed::new(span, kind)
    }
}

/// To SQLite `$2` is a name, numbered where it first appears. The other styles need numbers only if the text moves.
fn parameter(binder: &mut Binder<'_>, span: Span, number: usize) -> Typed {
    match binder.emitter.source(span).as_bytes() {
        [b'$', b'0'..=b'9', ..] => binder.emitter.edit(span, format!("?{number}")),
        [b'?', _, ..] => {}
        _ => binder.emitter.adjust(span, format!("?{number}")),
    }
    binder.emitter.parameters.mention(number, span)
}

fn unary(
    binder: &mut Binder<'_>,
    span: Span,
    prefix: Prefix,
    operand: &Expr<'_>,
    scope: &Scope<'_>,
) -> Result<Typed> {
    if let (Prefix::Minus, ExprKind::Number) = (prefix, &operand.kind) {
        return Ok(number(
            span,
            &format!("-{}", binder.emitter.source(operand.span)),
        ));
    }
    let operand = expression(binder, operand, scope)?;
    rules::unary(&mut binder.emitter, span, prefix, &operand)
}

fn binary(
    binder: &mut Binder<'_>,
    expr: &Expr<'_>,
    syntax: &syntax::Binary<'_>,
    scope: &Scope<'_>,
) -> Result<Typed> {
    let (span, operator, count_before) = (expr.span, syntax.operator, binder.postgres_count());
    if matches!(operator, Operator::And | Operator::Or) {
        condition(binder, Some(&syntax.left), scope)?;
        condition(binder, Some(&syntax.right), scope)?;
        return Ok(Typed::native(span, Type::Bool));
    }
    if matches!(operator, Operator::Is | Operator::IsNot)
        && binder
            .emitter
            .source(syntax.right.span)
            .eq_ignore_ascii_case("unknown")
        && scope.column(None, "unknown").is_none()
    {
        binder.emitter.edit(syntax.right.span, "NULL");
    }
    if operator.is_comparison() {
        let subject = row(binder, &syntax.left, scope, Use::Compared)?;
        let operand = row(binder, &syntax.right, scope, Use::Compared)?;
        if is_distinctness_test(binder, &syntax.left)
            && !matches!(operator, Operator::Is | Operator::IsNot)
        {
            check_precedence(binder, span, count_before)?;
        }
        compare(
            binder,
            Some(expr),
            subject,
            Test::Operator(operator),
            false,
            vec![operand],
        )?;
        return Ok(Typed::native(span, Type::Bool));
    }
    let (left, right) = (
        expression(binder, &syntax.left, scope)?,
        expression(binder, &syntax.right, scope)?,
    );
    let escape = syntax
        .escape
        .as_ref()
        .map(|escape| expression(binder, escape, scope))
        .transpose()?;
    let is_inverted = matches!(syntax.left.kind, ExprKind::Unary(Prefix::BitNot, _));
    if operator.is_arithmetic()
        && (is_inverted || binds_as_concat(&syntax.left) || binds_as_concat(&syntax.right))
        || operator.matches_pattern() && is_comparison(&syntax.left)
    {
        check_precedence(binder, span, count_before)?;
    }
    // Programs that read the catalog escape `_` with a backslash. SQLite's `LIKE` has no escape, and ignores case.
    let operator = match operator {
        Operator::Like if binder.reads_catalog && !binder.emitter.is_stored() => Operator::ILike,
        _ => operator,
    };
    let is_negated = syntax.is_negated;
    rules::binary(
        &mut binder.emitter,
        &rules::Binary {
            span,
            operator,
            is_negated,
            left,
            right,
            escape,
        },
    )
}

fn is_comparison(operand: &Expr<'_>) -> bool {
    matches!(&operand.kind, ExprKind::Binary(inner) if inner.operator.is_comparison())
}

/// Whether this is an `IS DISTINCT FROM`, which PostgreSQL applies after the other comparisons.
fn is_distinctness_test(binder: &Binder<'_>, operand: &Expr<'_>) -> bool {
    let ExprKind::Binary(inner) = &operand.kind else {
        return false;
    };
    let operator = Span {
        start: inner.left.span.end,
        end: inner.right.span.start,
    };
    crate::tokens(binder.emitter.source(operator)).any(|token| token.is("DISTINCT"))
}

/// Whether SQLite applies this operand's operator before arithmetic, where PostgreSQL would apply it afterwards.
fn binds_as_concat(operand: &Expr<'_>) -> bool {
    let ExprKind::Binary(inner) = &operand.kind else {
        return false;
    };
    let is_string = |side: &Expr<'_>| matches!(side.kind, ExprKind::String(_));
    match inner.operator {
        // PostgreSQL's order gives `d ->> 'n' + 1` no meaning, since it would add to the key.
        Operator::Arrow | Operator::ArrowText => {
            !is_string(&inner.right)
                || !matches!(inner.left.kind, ExprKind::Column(_) | ExprKind::Binary(_))
        }
        operator => matches!(
            operator,
            Operator::Concat | Operator::Path | Operator::PathText
        ),
    }
}

/// Refuses what SQLite and PostgreSQL would bracket differently, if it has a foreign type or a `::`.
pub fn check_precedence(binder: &Binder<'_>, span: Span, count_before: usize) -> Result<()> {
    if binder.postgres_count() == count_before || binder.emitter.target() == Target::Existing {
        return Ok(());
    }
    let message = "SQLite and PostgreSQL would apply these operators in different orders";
    Err(Error::new(Code::Syntax, message)
        .with_hint("Add brackets.")
        .at(span.start))
}

/// The values of a row such as `(a, b)` or of a subquery. Any other expression is a row of one.
pub fn row(
    binder: &mut Binder<'_>,
    expr: &Expr<'_>,
    scope: &Scope<'_>,
    purpose: Use<'_>,
) -> Result<Vec<Typed>> {
    match &expr.without_brackets().kind {
        ExprKind::Row(items) => expressions(binder, items, scope),
        ExprKind::Subquery(subquery) => {
            let mut values = subquery_values(binder, subquery, scope, purpose)?;
            if let [only] = &mut values[..] {
                (only.span, only.origin) = (expr.span, Origin::Computed);
                binder.foreign_count += usize::from(only.foreign().is_some());
            }
            Ok(values)
        }
        _ => Ok(vec![expression(binder, expr, scope)?]),
    }
}

/// The columns of a subquery. They have no spans, since their text cannot be replaced from outside.
fn subquery_values(
    binder: &mut Binder<'_>,
    subquery: &Query<'_>,
    scope: &Scope<'_>,
    purpose: Use<'_>,
) -> Result<Vec<Typed>> {
    Ok(query(binder, subquery, scope, purpose)?
        .into_iter()
        .map(|field| field.value)
        .collect())
}

/// Compares a row with each of `operands`, column by column.
fn compare(
    binder: &mut Binder<'_>,
    whole: Option<&Expr<'_>>,
    subject: Vec<Typed>,
    test: Test,
    is_negated: bool,
    operands: Vec<Vec<Typed>>,
) -> Result<()> {
    let span = whole.filter(|_| subject.len() == 1).map(|expr| expr.span);
    let mut rows = Vec::from_iter(operands.into_iter().map(Vec::into_iter));
    let mut implied = Vec::new();
    for (position, subject) in subject.into_iter().enumerate() {
        let mut comparison = Comparison {
            span,
            subject,
            test,
            is_negated,
            operands: rows.iter_mut().filter_map(Iterator::next).collect(),
        };
        binder.spend(comparison.operands.len() * (1 + comparison.subject.parameters.len()))?;
        let is_out_of_reach = |value: &Typed| value.span == Span::default();
        if is_out_of_reach(&comparison.subject) && comparison.operands.len() == 1 {
            std::mem::swap(&mut comparison.subject, &mut comparison.operands[0]);
        }
        if is_out_of_reach(&comparison.subject)
            && comparison.is_ordering()
            && (comparison.operands.iter().chain([&comparison.subject])).any(decimal::is_computed)
            && binder.emitter.target() == Target::Direct
        {
            let error = Error::unsupported("two subqueries' rows of numerics cannot be ordered");
            return Err(error.with_hint("Compare one column at a time."));
        }
        if comparison.operands.iter().any(is_out_of_reach) && !matches!(test, Test::InQuery(_)) {
            comparison.test = Test::InQuery(Span::default());
        }
        if !is_out_of_reach(&comparison.subject) && !comparison.operands.is_empty() {
            let decides = position == 0 || test == Test::Operator(Operator::Equal);
            implied.extend(rules::compare(&mut binder.emitter, comparison)?.filter(|_| decides));
        }
    }
    if let Some(whole) = whole.filter(|_| !implied.is_empty()) {
        let exact = binder.emitter.text(whole.span);
        binder.emitter.edit(
            whole.span,
            format!("({} AND {exact})", implied.join(" AND ")),
        );
    }
    Ok(())
}

fn predicate(binder: &mut Binder<'_>, expr: &Expr<'_>, scope: &Scope<'_>) -> Result<()> {
    let count_before = binder.postgres_count();
    let mut bind = |expr| row(binder, expr, scope, Use::Compared);
    let (subject, is_negated, values, test, operands) = match &expr.kind {
        ExprKind::Between(between) => {
            let values = bind(&between.subject)?;
            (
                &between.subject,
                between.is_negated,
                values,
                Test::Between,
                vec![bind(&between.low)?, bind(&between.high)?],
            )
        }
        ExprKind::In(syntax) => {
            let values = bind(&syntax.subject)?;
            let (test, operands) = match &syntax.set {
                Set::List(list) => (Test::InList, list.iter().map(bind).collect::<Result<_>>()?),
                Set::Query(query) => (
                    Test::InQuery(query.span),
                    vec![subquery_values(binder, query, scope, Use::Compared)?],
                ),
                Set::Table(path, arguments) => {
                    expressions(binder, arguments, scope)?;
                    let fields = from::relation(binder, *path)?.unwrap_or_default();
                    let values = fields
                        .iter()
                        .take(values.len())
                        .map(|field| field.value.clone());
                    (Test::InQuery(Span::default()), vec![values.collect()])
                }
            };
            (&syntax.subject, syntax.is_negated, values, test, operands)
        }
        ExprKind::Exists(subquery) => return query(binder, subquery, scope, Use::Table).map(drop),
        ExprKind::NullTest(operand) => return expression(binder, operand, scope).map(drop),
        _ => return Ok(()),
    };
    // To PostgreSQL `a = b IN (…)` is `a = (b IN (…))`.
    if is_comparison(subject) {
        check_precedence(binder, expr.span, count_before)?;
    }
    compare(binder, Some(expr), values, test, is_negated, operands)
}

fn case(
    binder: &mut Binder<'_>,
    span: Span,
    case: &syntax::Case<'_>,
    scope: &Scope<'_>,
) -> Result<Typed> {
    let mut tests = case.branches.iter().map(|(test, _)| test);
    match &case.subject {
        Some(subject) => {
            let subject = row(binder, subject, scope, Use::Compared)?;
            let tests = tests
                .map(|test| row(binder, test, scope, Use::Compared))
                .collect::<Result<_>>()?;
            compare(binder, None, subject, Test::InList, false, tests)?;
        }
        None => tests.try_for_each(|test| condition(binder, Some(test), scope))?,
    }
    let results = case
        .branches
        .iter()
        .map(|(_, result)| result)
        .chain(&case.otherwise);
    let mut results: Vec<_> = results
        .map(|result| expression(binder, result, scope))
        .collect::<Result<_>>()?;
    rules::unify(&mut binder.emitter, span, &mut results)
}

/// PostgreSQL's collations that order by bytes are SQLite's default one.
fn collate(
    binder: &mut Binder<'_>,
    span: Span,
    inner: &Expr<'_>,
    name: Path<'_>,
    scope: &Scope<'_>,
) -> Result<Typed> {
    let value = expression(binder, inner, scope)?;
    if ["default", "c", "posix", "ucs_basic", "pg_c_utf8"].contains(&name.name.folded().as_str()) {
        binder.emitter.edit(name.span, "BINARY");
    }
    Ok(Typed { span, ..value })
}

fn array(binder: &mut Binder<'_>, expr: &Expr<'_>, scope: &Scope<'_>) -> Result<Typed> {
    let span = expr.span;
    let translate = |binder: &mut Binder<'_>, form: ArrayForm<'_>| {
        let answer = ask(&mut binder.emitter, |family, emitter| {
            family.array(emitter, span, &form)
        })?;
        answer.ok_or_else(|| {
            Error::unsupported("this use of an array is not supported").at(span.start)
        })
    };
    match &expr.kind {
        ExprKind::Array(items) => {
            let mut items = expressions(binder, items, scope)?;
            let kind = rules::unify(&mut binder.emitter, span, &mut items)?
                .own
                .known();
            translate(binder, ArrayForm::List(&items, kind))
        }
        ExprKind::ArrayQuery(query) => {
            match &subquery_values(binder, query, scope, Use::Table)?[..] {
                [column] => translate(binder, ArrayForm::Query(query.span, column)),
                _ => Err(
                    Error::new(Code::Syntax, "subquery must return only one column").at(span.start),
                ),
            }
        }
        ExprKind::Subscript(array, index) => {
            let (array, index) = (
                expression(binder, array, scope)?,
                expression(binder, index, scope)?,
            );
            translate(binder, ArrayForm::Subscript(&array, &index))
        }
        ExprKind::Quantified(syntax) => {
            let (left, set) = (
                expression(binder, &syntax.left, scope)?,
                expression(binder, &syntax.set, scope)?,
            );
            translate(
                binder,
                ArrayForm::Quantified {
                    syntax,
                    left: &left,
                    set: &set,
                },
            )
        }
        _ => Ok(Typed::new(span, Inferred::Unknown)),
    }
}

pub fn window(binder: &mut Binder<'_>, window: &Window<'_>, scope: &Scope<'_>) -> Result<()> {
    for key in expressions(binder, &window.partition, scope)? {
        make_canonical(binder, &key)?;
    }
    for distance in expressions(binder, &window.distances, scope)? {
        if distance.foreign().is_some_and(|kind| !kind.is_number()) {
            return Err(
                Error::unsupported("the distance of a window's frame must be a number")
                    .at(distance.span.start),
            );
        }
        binder.emitter.note(
            &distance,
            if window.is_range {
                Type::Numeric
            } else {
                Type::Int8
            },
        );
    }
    if window.is_range
        && !window.distances.is_empty()
        && let [term] = &window.order[..]
    {
        // SQLite measures a distance only between numbers.
        let key = expression(binder, &term.key, scope)?;
        if matches!(key.foreign(), Some(Type::Decimal(_))) {
            return decimal::make_number(&mut binder.emitter, &key);
        }
        return sort_key(binder, &key).map(|sql| {
            sql.into_iter()
                .for_each(|sql| binder.emitter.edit(key.span, sql))
        });
    }
    order(binder, &window.order, scope)
}

pub fn order(binder: &mut Binder<'_>, terms: &[OrderTerm<'_>], scope: &Scope<'_>) -> Result<()> {
    for term in terms {
        let key = expression(binder, &term.key, scope)?;
        if let Some(sql) = sort_key(binder, &key)? {
            binder.emitter.edit(key.span, sql);
        }
    }
    Ok(())
}

pub fn sort_key(binder: &mut Binder<'_>, value: &Typed) -> Result<Option<String>> {
    value.foreign().map_or(Ok(None), |_| {
        ask(&mut binder.emitter, |family, emitter| {
            family.sort_key(emitter, value)
        })
    })
}

pub fn canonical(binder: &mut Binder<'_>, value: &Typed) -> Result<Option<String>> {
    value.foreign().map_or(Ok(None), |_| {
        ask(&mut binder.emitter, |family, emitter| {
            family.canonical(emitter, value)
        })
    })
}

/// Respells a value where it stands, so that SQLite finds equal values equal.
pub fn make_canonical(binder: &mut Binder<'_>, value: &Typed) -> Result<Typed> {
    Ok(match canonical(binder, value)? {
        Some(sql) => binder.emitter.replace(value.span, sql, value.own),
        None => value.clone(),
    })
}
