//! Translates `x operator ANY (…)` and `x operator ALL (…)`.
//!
//! `= ANY` and `<> ALL` become `IN` and `NOT IN`, which have the same rules for NULL and can use an index. A function
//! does the rest, because inside a subquery an aggregate among the operands would count other rows.

use super::rules::{collected, element_of, rows};
use super::{Array, LIST_HINT, element_type};
use crate::postgres::emit::{Emitter, Origin, Typed, common_type};
use crate::postgres::rules::{self, Coercion, Comparison, RowSource, Test, ask, coerce};
use crate::postgres::text::operand::{constant_text, plain, with_type};
use crate::postgres::{Type, Zone, scalar, time, value};
use crate::syntax::{Expr, ExprKind, Operator, Quantified, Span};
use crate::{Code, Datum, Error, Result};

pub fn quantified(
    emitter: &mut Emitter<'_>,
    span: Span,
    syntax: &Quantified<'_>,
    left: &Typed,
    set: &Typed,
) -> Result<Typed> {
    let is_membership = match syntax.operator {
        Operator::Equal => !syntax.is_all,
        Operator::NotEqual => syntax.is_all,
        _ => false,
    };
    let query = match &syntax.set.without_brackets().kind {
        ExprKind::Subquery(query) if element_of(set).is_none() || element_of(left).is_some() => {
            Some(emitter.text(query.span))
        }
        _ => None,
    };
    let mut set = set.clone();
    let test = match query {
        Some(query) if is_membership => in_query(emitter, left, &query, &set)?,
        query => {
            if let Some(query) = query {
                // A column of no known type is taken to be like what it is compared with.
                let (sql, kind) = collected(emitter, &query, &set)?;
                let kind = left
                    .kind()
                    .filter(|_| set.kind().is_none())
                    .map_or(kind, Type::array);
                set = emitter.replace(set.span, sql, kind);
            }
            let (left, array, element) = operands(emitter, span, syntax.operator, left, &set)?;
            let is_computed = |value: &Typed| value.has_columns && !is_column(&syntax.set);
            let is_exact = element == Type::DECIMAL && left.column().is_none();
            match constant_text(emitter, &array) {
                Some(text) if is_membership && emitter.is_stored() => {
                    in_list(emitter, &left, &text, element)?
                }
                _ if is_membership && left.has_columns && !is_computed(&array) && !is_exact => {
                    emitter.require_direct(span)?;
                    in_array(emitter, &left, &array, element)?
                }
                _ => {
                    emitter.require_direct(span)?;
                    // `ALL` holds unless the opposite holds for some element.
                    let is_negated = u8::from(syntax.is_negated != syntax.is_all);
                    let (left, array) = (with_type(emitter, &left), emitter.sql(&array));
                    let operator = syntax.operator.spelling();
                    format!(
                        "pg_array_any({left}, '{operator}', {is_negated}, {array}, {})",
                        element.code()
                    )
                }
            }
        }
    };
    let not = if syntax.is_all { "NOT " } else { "" };
    emitter.edit(span, format!("({not}{test})"));
    Ok(Typed::native(span, Type::Bool))
}

/// Refuses a comparison of one value with an array, which is how a driver sends the list in `IN (%s)`.
pub fn refuse_list(emitter: &mut Emitter<'_>, comparison: &Comparison) -> Result<()> {
    let subject = &comparison.subject;
    if element_of(subject).is_some() || subject.is_untyped() || subject.is_null() {
        return Ok(());
    }
    if let Some(array) = comparison
        .operands
        .iter()
        .find(|value| element_of(value).is_some())
    {
        return Err(rules::undefined_operator(array.span, subject, "=", array).with_hint(LIST_HINT));
    }
    // psycopg gives a list of strings no type, so it would be read as one text, from which every row differs.
    if let ([only], Test::InList, true) = (
        &comparison.operands[..],
        comparison.test,
        comparison.is_negated,
    ) && matches!(only.origin, Origin::Parameter(_))
        && only.is_untyped()
        && subject.kind().is_none_or(Type::is_text)
    {
        emitter.edit(only.span, format!("pg_not_array({})", emitter.sql(only)));
    }
    Ok(())
}

fn is_column(set: &Expr<'_>) -> bool {
    match &set.without_brackets().kind {
        ExprKind::Cast(cast) => is_column(&cast.operand),
        kind => matches!(kind, ExprKind::Column(_) | ExprKind::Subquery(_)),
    }
}

/// Gives the value and the array types that can be compared. Returns them and the type of the elements.
fn operands(
    emitter: &mut Emitter<'_>,
    span: Span,
    operator: Operator,
    left: &Typed,
    set: &Typed,
) -> Result<(Typed, Typed, Type)> {
    let undefined = || rules::undefined_operator(span, left, operator.spelling(), set);
    if set.kind().is_some_and(|kind| element_type(kind).is_none()) {
        let message = "ANY and ALL need an array or a subquery";
        return Err(Error::new(Code::WrongObjectType, message).at(set.span.start));
    }
    let element = match (left.kind(), element_of(set)) {
        _ if operator.matches_pattern() => plain(emitter, left, Type::Text).map(|_| Type::Text),
        _ if !operator.is_comparison() || element_of(left).is_some() => None,
        // psycopg2 writes a list of dates or UUIDs as an array of strings.
        (Some(kind), Some(element)) if element.is_text() && !kind.is_text() && !set.has_columns => {
            Some(kind)
        }
        (Some(kind), Some(element)) if kind.is_reference() || element.is_reference() => {
            Some(element)
        }
        (Some(kind), Some(element)) if kind.is_number() && element.is_number() => Some(element),
        (Some(kind), Some(element)) => common_type(kind, element),
        (kind, element) => kind.or(element).or(Some(Type::Text)),
    };
    let element = element
        .and_then(|kind| element_type(kind.array()))
        .ok_or_else(undefined)?;
    let array = match element_of(set) == Some(element) {
        true => set.clone(),
        false => coerce(emitter, set, element.array(), Coercion::Implicit)?,
    };
    let left = match left.kind() {
        Some(kind) if kind.is_moment() && kind != element => {
            coerce(emitter, left, element, Coercion::Implicit)?
        }
        None if left.is_untyped() => coerce(emitter, left, element, Coercion::Implicit)?,
        _ => left.clone(),
    };
    Ok((left, array, element))
}

/// `left IN (query)`, where the query's one column is like `column`.
fn in_query(
    emitter: &mut Emitter<'_>,
    left: &Typed,
    query: &str,
    column: &Typed,
) -> Result<String> {
    if let Some(test) = time::rules::in_query(emitter, left, query, column)
        .or_else(|| scalar::in_query(emitter, left, query, column))
    {
        return Ok(test);
    }
    let value = Typed {
        span: emitter.placeholder("v".to_owned()),
        ..column.as_column()
    };
    let canonical = match value.foreign() {
        Some(_) => ask(emitter, |family, emitter| family.canonical(emitter, &value))?,
        None => None,
    };
    let query = canonical.map_or(query.to_owned(), |canonical| {
        let table = emitter.new_name();
        format!("WITH {table}(v) AS ({query}) SELECT {canonical} FROM {table}")
    });
    // A family may write the whole test, so that an index finds each spelling of a value.
    let whole = emitter.placeholder(format!("{} IN ({query})", emitter.operand(left)));
    let comparison = Comparison {
        span: Some(whole),
        subject: left.clone(),
        test: Test::InQuery(emitter.placeholder(query.clone())),
        is_negated: false,
        operands: vec![column.as_column()],
    };
    rules::compare(emitter, comparison)?;
    Ok(match emitter.is_changed(whole) {
        true => emitter.text(whole),
        false => format!("{} IN ({query})", emitter.operand(left)),
    })
}

fn in_array(
    emitter: &mut Emitter<'_>,
    left: &Typed,
    array: &Typed,
    element: Type,
) -> Result<String> {
    // A column holds its decimals as numbers.
    let holds_numbers = element.is_number() && left.column().is_some();
    let element = if element == Type::DECIMAL {
        Type::Numeric
    } else {
        element
    };
    // The array has a query of its own, since `json_each` has columns such as `id` and `path` that would hide others.
    let rows = rows("a", element);
    let (RowSource::Elements(elements) | RowSource::Query(elements)) = &rows.source;
    let query = format!(
        "SELECT {} FROM (SELECT {} AS a), json_each(coalesce({elements}, '[null]'))",
        (rows.columns[0].sql)("value", "key"),
        emitter.sql(array),
    );
    match holds_numbers {
        true => Ok(format!("{} IN ({query})", emitter.operand(left))),
        false => in_query(emitter, left, &query, &Typed::new(Span::default(), element)),
    }
}

/// The form that a definition can have, for a constant array.
fn in_list(emitter: &Emitter<'_>, left: &Typed, array: &str, element: Type) -> Result<String> {
    let element = if element == Type::DECIMAL {
        Type::Numeric
    } else {
        element
    };
    let literals = Array::parse(array)?.elements().map(|text| {
        let stored = text.map(|text| value::parse(&text, element, &Zone::default()));
        Ok(stored.transpose()?.unwrap_or(Datum::Null).to_literal())
    });
    let literals = literals.collect::<Result<Vec<_>>>()?;
    Ok(format!(
        "{} IN ({})",
        emitter.operand(left),
        literals.join(", ")
    ))
}
