//! Translates the constructors, operators and functions of arrays.

use super::quantified::quantified;
use super::{element_text, element_type, literal, too_many_dimensions};
use crate::postgres::Type::{self, Bool, Int4, Text};
use crate::postgres::emit::{Emitter, Origin, Typed, common_type};
use crate::postgres::rules::{
    ArrayForm, Binary, Call, Coercion, Comparison, Family, Outcome, RowSource, Rows, RowsColumn,
    coerce, describe,
};
use crate::postgres::text::operand::{concatenated, constant, converted, plain, with_type};
use crate::postgres::{Zone, value};
use crate::syntax::{Operator, Span};
use crate::{Code, Datum, Error, Result, quote_text};

pub struct Rules;

/// The type of the elements, if `value` is an array.
pub(super) fn element_of(value: &Typed) -> Option<Type> {
    element_type(value.kind()?)
}

impl Family for Rules {
    fn array(&self, emitter: &mut Emitter<'_>, span: Span, form: &ArrayForm<'_>) -> Outcome {
        match *form {
            ArrayForm::List(items, kind) => list(emitter, span, items, kind).map(Some),
            ArrayForm::Query(query, column) => {
                emitter.require_direct(span)?;
                let (sql, kind) = collected(emitter, &emitter.text(query), column)?;
                Ok(Some(emitter.replace(span, sql, kind)))
            }
            ArrayForm::Subscript(array, index) => {
                let (Some(element), Some(index)) = (element_of(array), plain(emitter, index, Int4))
                else {
                    return Ok(None);
                };
                let arguments = [&*emitter.sql(array), &index, &element.code().to_string()];
                emitter
                    .call(span, "pg_array_get", &arguments, element)
                    .map(Some)
            }
            ArrayForm::Quantified { syntax, left, set } => {
                quantified(emitter, span, syntax, left, set).map(Some)
            }
        }
    }

    fn binary(&self, emitter: &mut Emitter<'_>, binary: &Binary) -> Outcome {
        let (span, left, right) = (binary.span, &binary.left, &binary.right);
        if element_of(left).or(element_of(right)).is_none() {
            return Ok(None);
        }
        let is_array =
            |value: &Typed| element_of(value).is_some() || value.is_untyped() || value.is_null();
        let (function, first, second) = match binary.operator {
            Operator::Concat => {
                return joined(
                    emitter,
                    span,
                    [(left, is_array(left)), (right, is_array(right))],
                );
            }
            _ if !is_array(left) || !is_array(right) => return Ok(None),
            Operator::Contains => ("pg_array_contains", left, right),
            Operator::ContainedBy => ("pg_array_contains", right, left),
            Operator::Overlaps => ("pg_array_overlaps", left, right),
            _ => return Ok(None),
        };
        let Some((element, [first, second])) = alike(emitter, [(first, true), (second, true)])?
        else {
            return Ok(None);
        };
        let code = element.code().to_string();
        let result = emitter.call(span, function, &[&first, &second, &code], Bool)?;
        Ok(Some(Typed::native(result.span, Bool)))
    }

    fn compare(&self, emitter: &mut Emitter<'_>, comparison: &Comparison) -> Outcome {
        let all = || std::iter::once(&comparison.subject).chain(&comparison.operands);
        let Some(first) = all().find_map(element_of) else {
            return Ok(None);
        };
        let mut kinds = all().filter(|value| !value.is_null()).map(element_of);
        let common = kinds.try_fold(first, |common, kind| common_type(common, kind?));
        let Some(element) = common else {
            return Ok(None);
        };
        // Numbers are compared by value whatever their types. Any other elements must be spelled alike.
        for value in all().filter(|value| value.span != Span::default()) {
            if !element.is_number() && !element.is_text() {
                coerce(emitter, value, element.array(), Coercion::Implicit)?;
            }
        }
        let subject = &comparison.subject;
        if comparison.is_ordering() || !has_one_spelling(element) {
            emitter.require_direct(subject.span)?;
            emitter.edit(subject.span, collated(emitter, subject, element)?);
        }
        Ok(Some(Typed::native(subject.span, Bool)))
    }

    fn call(&self, emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
        let (span, name) = (call.span, call.name());
        let answer = match (name, &call.arguments[..]) {
            ("array_agg", [value]) => {
                let kind = array_of(value)?;
                let sql = aggregate(emitter, call, value)?;
                Some(emitter.replace(span, sql, kind))
            }
            ("min" | "max", [array]) if let Some(element) = element_of(array) => {
                emitter.require_direct(span)?;
                let sql = call.aggregate(emitter, name, &collated(emitter, array, element)?);
                Some(emitter.replace(span, sql, array.own))
            }
            ("array_cat", [a, b]) => joined(emitter, span, [(a, true), (b, true)])?,
            ("array_append", [a, b]) => joined(emitter, span, [(a, true), (b, false)])?,
            ("array_prepend", [a, b]) => joined(emitter, span, [(a, false), (b, true)])?,
            ("array_position" | "array_remove", [array, value]) => {
                search(emitter, call, [(array, true), (value, false)])?
            }
            ("array_replace", [array, old, new]) => {
                search(emitter, call, [(array, true), (old, false), (new, false)])?
            }
            ("array_length" | "array_lower" | "array_upper", [array, rest @ ..])
                if rest.len() == 1 =>
            {
                read(emitter, call, array, &[Int4], Int4)?
            }
            ("cardinality", [array]) => read(emitter, call, array, &[], Int4)?,
            ("array_to_string", [array, _] | [array, _, _]) => {
                read(emitter, call, array, &[Text, Text], Text)?
            }
            _ if name.starts_with("array_") && name != "array_to_json" => None,
            _ => return Ok(None),
        };
        answer.ok_or_else(|| call.undefined()).map(Some)
    }

    /// A constant is converted now, which lets it be in a default or a check.
    fn convert(
        &self,
        emitter: &mut Emitter<'_>,
        value: &Typed,
        to: Type,
        why: Coercion,
    ) -> Outcome {
        let (Some(from), Some(element)) = (element_of(value), to.element()) else {
            return Ok(None);
        };
        let widens = from.is_text() && element.is_text()
            || from.is_integer()
                && (element == Type::Int8 || why == Coercion::Implicit && element.is_number());
        if widens && value.kind().is_some_and(|kind| kind.element().is_some()) {
            return Ok(Some(Typed {
                own: to.into(),
                ..value.clone()
            }));
        }
        let Some(array) = constant(&emitter.sql(value)).filter(|_| !element.is_reference()) else {
            return Ok(None);
        };
        let new = value::cast(array.as_value(), value.kind(), to, emitter.zone());
        let new = new.map_err(|error| error.at(value.span.start))?;
        Ok(Some(emitter.replace(value.span, new.to_literal(), to)))
    }

    fn rows(&self, emitter: &mut Emitter<'_>, name: &str, arguments: &[Typed]) -> Outcome<Rows> {
        let ("unnest" | "_pg_expandarray" | "generate_subscripts", [array, rest @ ..]) =
            (name, arguments)
        else {
            return Ok(None);
        };
        let Some(element) = element_of(array) else {
            let message = format!("{name}() needs an array, not type {}", describe(array));
            let error = Error::new(Code::UndefinedFunction, message);
            return Err(error
                .with_hint("Add a cast, as in $1::int[].")
                .at(array.span.start));
        };
        let array = emitter.sql(array);
        Ok(match (name, rest) {
            ("unnest", []) => Some(rows(&array, element)),
            ("_pg_expandarray", []) => {
                let mut rows = rows(&array, element);
                rows.columns[0].name = Some("x");
                rows.columns.push(RowsColumn {
                    name: Some("n"),
                    kind: Some(Int4),
                    sql: Box::new(|_, index| format!("{index} + 1")),
                });
                Some(rows)
            }
            ("generate_subscripts", [dimension]) => {
                plain(emitter, dimension, Int4).map(|dimension| Rows {
                    source: RowSource::Elements(format!(
                        "pg_array_subscripts({array}, {dimension})"
                    )),
                    ..rows(&array, Int4)
                })
            }
            _ => None,
        })
    }

    fn canonical(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome<String> {
        match element_of(value) {
            Some(element) if !has_one_spelling(element) => self.sort_key(emitter, value),
            _ => Ok(None),
        }
    }

    fn sort_key(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome<String> {
        let Some(element) = element_of(value) else {
            return Ok(None);
        };
        emitter.require_direct(value.span)?;
        collated(emitter, value, element).map(Some)
    }
}

fn has_one_spelling(element: Type) -> bool {
    !matches!(
        element,
        Type::Decimal(_) | Type::Interval | Type::Json | Type::Jsonb
    )
}

/// The SQL of an array, with the collation that orders it by its elements.
fn collated(emitter: &Emitter<'_>, array: &Typed, element: Type) -> Result<String> {
    let collation = match super::order::is_ordered_by_value(element)? {
        true => "pg_array_of_values",
        false => "pg_array_of_texts",
    };
    Ok(format!("({} COLLATE {collation})", emitter.operand(array)))
}

/// The type of an array of such values.
fn array_of(value: &Typed) -> Result<Type> {
    match (element_of(value), &value.origin) {
        (Some(_), _) => Err(too_many_dimensions().at(value.span.start)),
        (_, Origin::Row(..) | Origin::Record(_)) => {
            let error = Error::unsupported("arrays of rows are not supported");
            Err(error.with_hint("Use json_agg().").at(value.span.start))
        }
        _ => Ok(value.kind().unwrap_or(Text).array()),
    }
}

/// `ARRAY[…]`.
fn list(
    emitter: &mut Emitter<'_>,
    span: Span,
    items: &[Typed],
    kind: Option<Type>,
) -> Result<Typed> {
    items.iter().try_for_each(|item| array_of(item).map(drop))?;
    let is_float =
        |item: &Typed| item.number().is_none() && item.kind().is_some_and(Type::is_float);
    let numbers = || {
        items
            .iter()
            .filter_map(Typed::kind)
            .filter(|kind| kind.is_number())
    };
    let kind = match kind.or_else(|| numbers().reduce(|a, b| common_type(a, b).unwrap_or(a))) {
        // To PostgreSQL the literal `2.5` is a decimal.
        Some(Type::Float8) if !items.iter().any(is_float) => Type::DECIMAL,
        kind => kind.unwrap_or(Text),
    };
    let mut items = items.to_vec();
    for item in items.iter_mut().filter(|item| item.string().is_some()) {
        *item = coerce(emitter, item, kind, Coercion::Implicit)?;
    }
    let elements = Vec::from_iter(items.iter().map(|item| emitter.sql(item)));
    let text = |(sql, item): (&String, &Typed)| match constant(sql)? {
        Datum::Null => Some(None),
        datum => {
            let kind = item.number().map_or(item.kind(), |_| Some(Type::DECIMAL));
            element_text(datum.as_value(), kind, &Zone::default())
                .ok()
                .map(Some)
        }
    };
    let constants = elements
        .iter()
        .zip(&items)
        .map(text)
        .collect::<Option<Vec<_>>>();
    let sql = match constants {
        Some(constants) => quote_text(&literal(constants)),
        None => {
            emitter.require_direct(span)?;
            let pairs = Vec::from_iter(items.iter().map(|item| with_type(emitter, item)));
            // A function takes only so many arguments, and psycopg2 writes a whole list into the statement.
            let parts = pairs
                .chunks(400)
                .map(|part| format!("pg_array({})", part.join(", ")));
            format!("pg_array_cat({})", Vec::from_iter(parts).join(", "))
        }
    };
    Ok(emitter.replace(span, sql, kind.array()))
}

/// The SQL and the type of the array of a query's one column.
pub(super) fn collected(
    emitter: &mut Emitter<'_>,
    query: &str,
    column: &Typed,
) -> Result<(String, Type)> {
    let (table, code) = (emitter.new_name(), column.kind().map_or(0, Type::code));
    let elements = format!("coalesce(group_concat(pg_array_element(v, {code})), '')");
    let sql =
        format!("(WITH {table}(v) AS ({query}) SELECT '{{' || {elements} || '}}' FROM {table})");
    Ok((sql, array_of(column)?))
}

/// The SQL of `array_agg(value)`, with the clauses of `call`.
pub fn aggregate(emitter: &mut Emitter<'_>, call: &Call<'_>, value: &Typed) -> Result<String> {
    emitter.require_direct(call.span)?;
    let element = format!("pg_array_element({})", with_type(emitter, value));
    Ok(format!(
        "('{{' || {} || '}}')",
        concatenated(emitter, call, &element)?
    ))
}

/// A row for each element of the array whose SQL is `array`.
pub fn rows(array: &str, element: Type) -> Rows {
    let sql = move |value: &str, _: &str| match element {
        Type::Bytea => format!("unhex({value})"),
        _ => value.to_owned(),
    };
    Rows {
        source: RowSource::Elements(format!("pg_array_json({array}, {})", element.code())),
        columns: vec![RowsColumn {
            name: None,
            kind: Some(element),
            sql: Box::new(sql),
        }],
    }
}

/// Gives one type of element to some values, each of which is an array if its flag is set and else an element.
/// Returns that type and their SQL.
fn alike<const N: usize>(
    emitter: &mut Emitter<'_>,
    values: [(&Typed, bool); N],
) -> Outcome<(Type, [String; N])> {
    let mut kinds = values
        .iter()
        .filter_map(|&(value, is_array)| match value.kind()? {
            kind if is_array => Some(element_type(kind)),
            Type::Float8 if value.number().is_some() => Some(Some(Type::DECIMAL)),
            kind => Some(Some(kind).filter(|kind| element_type(*kind).is_none())),
        });
    let first = kinds.next().unwrap_or(Some(Text));
    let common = kinds.try_fold(first, |common, kind| Some(common_type(common?, kind?)));
    let Some(element) = common.flatten().and_then(|kind| element_type(kind.array())) else {
        return Ok(None);
    };
    let mut list = [const { String::new() }; N];
    for (sql, (value, is_array)) in list.iter_mut().zip(values) {
        *sql = match (is_array, value.number()) {
            (true, _) => converted(emitter, value, element.array())?,
            (false, Some(digits)) if element == Type::DECIMAL => quote_text(digits),
            // A stored decimal is a number, which has lost its scale.
            (false, _) if element == Type::DECIMAL && value.foreign().is_some() => {
                converted(emitter, value, Text)?
            }
            (false, _) => converted(emitter, value, element)?,
        };
    }
    Ok(Some((element, list)))
}

/// `||` and its functions.
fn joined(emitter: &mut Emitter<'_>, span: Span, values: [(&Typed, bool); 2]) -> Outcome {
    let Some((element, [first, second])) = alike(emitter, values)? else {
        return Ok(None);
    };
    let single = |sql| format!("pg_array({sql}, {})", element.code());
    let (function, first, second) = match (values[0].1, values[1].1) {
        (true, true) => ("pg_array_cat", first, second),
        (true, false) => ("pg_array_cat", first, single(second)),
        (false, _) => ("pg_array_prepend", single(first), second),
    };
    emitter
        .call(span, function, &[&first, &second], element.array())
        .map(Some)
}

/// A function that looks for an element.
fn search<const N: usize>(
    emitter: &mut Emitter<'_>,
    call: &Call<'_>,
    values: [(&Typed, bool); N],
) -> Outcome {
    let Some((element, list)) = alike(emitter, values)? else {
        return Ok(None);
    };
    let kind = if call.name() == "array_position" {
        Int4
    } else {
        element.array()
    };
    let arguments = [&*element.code().to_string(), &list.join(", ")];
    emitter
        .call(call.span, &format!("pg_{}", call.name()), &arguments, kind)
        .map(Some)
}

/// A function of an array and of arguments of these `types`, of which the last may be left out.
fn read(
    emitter: &mut Emitter<'_>,
    call: &Call<'_>,
    array: &Typed,
    types: &[Type],
    result: Type,
) -> Outcome {
    let mut list = vec![match element_of(array) {
        // The stored text of such elements is not the one that the session is shown.
        Some(Type::TimestampTz | Type::Interval) if result == Text => {
            Some(converted(emitter, array, Text)?)
        }
        Some(element) if result == Text && element.is_reference() => {
            Some(converted(emitter, array, Text.array())?)
        }
        Some(_) => Some(emitter.sql(array)),
        None if array.kind().is_none() => Some(converted(emitter, array, Text.array())?),
        None => None,
    }];
    for (position, kind) in (1..).zip(types) {
        let given = call.arguments.get(position);
        list.push(given.map_or(Some("NULL".to_owned()), |value| {
            plain(emitter, value, *kind)
        }));
    }
    let Some(list) = list.into_iter().collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    emitter
        .call(
            call.span,
            &format!("pg_{}", call.name()),
            &[&list.join(", ")],
            result,
        )
        .map(Some)
}
