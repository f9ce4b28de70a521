//! The grammar of calls: arguments, the standard's forms with keywords, and windows.

use super::expression::{Level, expression, operand};
use super::parser::{Parser, is_name};
use super::query::order;
use super::tree::*;
use crate::{Result, quote_text};

impl<'a> Call<'a> {
    fn new(name: String, form: CallForm, arguments: Vec<Expr<'a>>) -> Self {
        Self {
            name,
            form,
            arguments,
            argument_names: Vec::new(),
            is_distinct: false,
            order: Vec::new(),
            filter: None,
            window: None,
            tail: None,
        }
    }
}

pub fn special_call<'a>(name: &str, arguments: Vec<Expr<'a>>) -> ExprKind<'a> {
    ExprKind::Call(Box::new(Call::new(
        name.to_owned(),
        CallForm::Special,
        arguments,
    )))
}

/// Reads what follows a function's name.
pub fn call<'a>(parser: &mut Parser<'a>, name: Name<'a>) -> Result<ExprKind<'a>> {
    let mut call = Box::new(Call::new(name.folded(), CallForm::Plain, Vec::new()));
    parser.bracketed(|parser| arguments(parser, &mut call))?;
    if parser.sees("WITHIN") && parser.second_is(&["GROUP"]) {
        return Err(parser.unsupported(
            "WITHIN GROUP",
            "Use a window function, or ORDER BY with LIMIT and OFFSET.",
        ));
    }
    let start = parser.offset();
    call.filter = parser.clause(&["FILTER", "(", "WHERE"], expression)?;
    if call.filter.is_some() {
        parser.expect(")")?;
    }
    if parser.sees("OVER")
        && parser
            .second()
            .is_some_and(|next| next.is("(") || is_name(next))
    {
        parser.advance()?;
        call.window = Some(match parser.sees("(") {
            true => window(parser)?,
            false => parser.name().map(|_| Window::default())?,
        });
    }
    call.tail = (parser.offset() > start).then(|| parser.since(start));
    Ok(ExprKind::Call(call))
}

fn arguments<'a>(parser: &mut Parser<'a>, call: &mut Call<'a>) -> Result<()> {
    if parser.eat("*") {
        call.form = CallForm::Star;
        return Ok(());
    }
    if let Some(arguments) = keyword_arguments(parser, &mut call.name)? {
        (call.form, call.arguments) = (CallForm::Special, arguments);
        return Ok(());
    }
    call.is_distinct = parser.eat("DISTINCT");
    parser.eat("ALL");
    if !parser.sees_any(&[")", "ORDER"]) {
        call.arguments = parser.list(|parser| {
            let mut arrow = parser.ahead().skip(1);
            if arrow.next().is_some_and(|sign| sign.is("="))
                && arrow.next().is_some_and(|sign| sign.is(">"))
            {
                call.argument_names.push(parser.name()?);
                call.form = CallForm::Special;
                parser.eat_all(&["=", ">"]);
            }
            expression(parser)
        })?;
    }
    if call.arguments.len() == 1 && parser.sees_any(&["FROM", "FOR"]) {
        call.form = CallForm::Special;
        return rest_with_keywords(parser, call);
    }
    call.order = order(parser)?;
    Ok(())
}

/// Reads the arguments of `extract(year FROM x)`, `position(a IN b)` and `trim(LEADING a FROM b)`.
fn keyword_arguments<'a>(
    parser: &mut Parser<'a>,
    name: &mut String,
) -> Result<Option<Vec<Expr<'a>>>> {
    Ok(Some(match name.as_str() {
        "extract" if parser.second_is(&["FROM"]) => {
            let field = parser.name()?;
            parser.respell(field.span(), quote_text(&field.text()));
            let field = parser.node(field.span().start, ExprKind::String(field.text()))?;
            parser.advance()?;
            vec![field, expression(parser)?]
        }
        "position" => {
            let part = operand(parser, Level::Equality)?;
            parser.expect("IN")?;
            *name = "strpos".to_owned();
            vec![expression(parser)?, part]
        }
        "trim"
            if parser.sees("FROM")
                || parser.sees_any(&["BOTH", "LEADING", "TRAILING"])
                    && !parser.second_is(&[")", ",", "."]) =>
        {
            *name = match () {
                () if parser.eat("LEADING") => "ltrim",
                () if parser.eat("TRAILING") => "rtrim",
                () => "trim",
            }
            .to_owned();
            parser.eat("BOTH");
            let first = (!parser.sees("FROM"))
                .then(|| expression(parser))
                .transpose()?;
            let text = parser.clause(&["FROM"], expression)?;
            text.into_iter().chain(first).collect()
        }
        _ => return Ok(None),
    }))
}

/// Reads what follows the first argument in `substring(x FROM a FOR b)` and `trim(a FROM x)`.
fn rest_with_keywords<'a>(parser: &mut Parser<'a>, call: &mut Call<'a>) -> Result<()> {
    let from = parser.clause(&["FROM"], expression)?;
    match (call.name.as_str(), from) {
        ("trim", Some(text)) => call.arguments.insert(0, text),
        ("substring", from) => {
            if from.is_none() {
                call.name = "left".to_owned();
            }
            call.arguments.extend(from);
            call.arguments.extend(parser.clause(&["FOR"], expression)?);
        }
        _ => return Err(parser.unexpected()),
    }
    Ok(())
}

/// Reads a window's definition, with its brackets.
pub fn window<'a>(parser: &mut Parser<'a>) -> Result<Window<'a>> {
    const FRAMES: [&str; 3] = ["RANGE", "ROWS", "GROUPS"];
    parser.bracketed(|parser| {
        if parser.peek().is_some_and(is_name)
            && !parser.sees("PARTITION")
            && !parser.sees_any(&FRAMES)
        {
            parser.name()?;
        }
        let partition = parser.clause(&["PARTITION", "BY"], |parser| parser.list(expression))?;
        let mut window = Window {
            partition: partition.unwrap_or_default(),
            order: order(parser)?,
            is_range: parser.sees("RANGE"),
            distances: Vec::new(),
        };
        if parser.eat_any(&FRAMES) {
            if parser.eat("BETWEEN") {
                window.distances.extend(frame_bound(parser)?);
                parser.expect("AND")?;
            }
            window.distances.extend(frame_bound(parser)?);
            if parser.eat("EXCLUDE") {
                parser.eat_any(&["NO", "CURRENT"]);
                parser.advance()?;
            }
        }
        Ok(window)
    })
}

fn frame_bound<'a>(parser: &mut Parser<'a>) -> Result<Option<Expr<'a>>> {
    if parser.eat_all(&["CURRENT", "ROW"]) {
        return Ok(None);
    }
    let distance = (!parser.eat("UNBOUNDED"))
        .then(|| expression(parser))
        .transpose()?;
    match parser.eat_any(&["PRECEDING", "FOLLOWING"]) {
        true => Ok(distance),
        false => Err(parser.unexpected()),
    }
}
