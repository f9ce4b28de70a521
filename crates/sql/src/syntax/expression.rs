//! The grammar of expressions.

use super::call::{call, special_call};
use super::parser::{Parser, is_name};
use super::query::{query, starts_query};
use super::tree::*;
use crate::token::string_value;
use crate::{Kind, Result, Token, quote_text};

/// How tightly an operator binds.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Level {
    Any,
    Or,
    And,
    Not,
    Equality,
    Order,
    Bits,
    Sum,
    Product,
    Concat,
    Power,
    Collate,
    Prefix,
    Postfix,
}

/// What can follow an operand.
enum Continuation {
    /// An operator, and whether it is negated.
    Binary(Operator, bool),
    Between(bool),
    In(bool),
    NullTest,
    Collate,
    AtTimeZone,
    Cast,
    Subscript,
}

pub fn expression<'a>(parser: &mut Parser<'a>) -> Result<Expr<'a>> {
    operand(parser, Level::Any)
}

/// Reads an expression whose operators all bind more tightly than `level`.
pub(super) fn operand<'a>(parser: &mut Parser<'a>, level: Level) -> Result<Expr<'a>> {
    parser.descend(1, |parser| {
        let start = parser.offset();
        let mut left = primary(parser)?;
        while let Some((continuation, own_level, length)) = upcoming_continuation(parser)
            && own_level > level
        {
            take_operator(parser, &continuation, length)?;
            let kind = continue_after(parser, left, continuation, own_level)?;
            left = parser.enclose(start, kind)?;
        }
        Ok(left)
    })
}

fn level_of(operator: Operator) -> Level {
    use Operator::*;
    match operator {
        Or => Level::Or,
        And => Level::And,
        Equal | NotEqual | Is | IsNot | Like | Glob | Regexp | Match => Level::Equality,
        Less | LessOrEqual | Greater | GreaterOrEqual | ILike | Similar => Level::Order,
        Add | Subtract => Level::Sum,
        Multiply | Divide | Modulo => Level::Product,
        Concat | Arrow | ArrowText | Path | PathText | DeletePath => Level::Concat,
        Power => Level::Power,
        _ => Level::Bits,
    }
}

/// What continues the expression, with its level and the number of its tokens.
fn upcoming_continuation(parser: &Parser<'_>) -> Option<(Continuation, Level, usize)> {
    let token = parser.peek()?;
    let (continuation, length) = match token.kind {
        Kind::Symbol if matches!(token.text, "," | ")") => return None,
        Kind::Symbol if token.text == "::" => (Continuation::Cast, 1),
        Kind::Symbol if token.text == "[" => (Continuation::Subscript, 1),
        Kind::Symbol => (symbolic(token.text)?, 1),
        Kind::Parameter if token.text == "?" => match parser
            .second()
            .filter(|next| next.start == token.end())
        {
            Some(next) if next.is("|") => (Continuation::Binary(Operator::HasAnyKey, false), 2),
            Some(next) if next.is("&") => (Continuation::Binary(Operator::HasAllKeys, false), 2),
            _ => (Continuation::Binary(Operator::HasKey, false), 1),
        },
        Kind::Word => keyword_continuation(parser, token)?,
        _ => return None,
    };
    let level = match continuation {
        Continuation::Binary(operator, _) => level_of(operator),
        Continuation::Between(_) | Continuation::In(_) | Continuation::NullTest => Level::Equality,
        Continuation::Collate | Continuation::AtTimeZone => Level::Collate,
        Continuation::Cast | Continuation::Subscript => Level::Postfix,
    };
    Some((continuation, level, length))
}

fn symbolic(symbol: &str) -> Option<Continuation> {
    let (symbol, is_negated) = match symbol {
        "==" => ("=", false),
        "!=" => ("<>", false),
        _ => symbol
            .strip_prefix('!')
            .map_or((symbol, false), |rest| (rest, true)),
    };
    let operator = match symbol {
        "~~*" => Operator::ILike,
        _ => {
            SPELLINGS
                .iter()
                .find(|(spelling, _)| *spelling == symbol)?
                .1
        }
    };
    Some(Continuation::Binary(operator, is_negated))
}

fn keyword_continuation(parser: &Parser<'_>, first: Token<'_>) -> Option<(Continuation, usize)> {
    let binary = |operator, length| Some((Continuation::Binary(operator, false), length));
    let then = |words: &[&str]| {
        let mut ahead = parser.ahead().skip(1);
        words
            .iter()
            .all(|word| ahead.next().is_some_and(|token| token.is(word)))
    };
    match () {
        () if first.is("AND") => return binary(Operator::And, 1),
        () if first.is("OR") => return binary(Operator::Or, 1),
        () if first.is("IS") => {
            return match () {
                () if then(&["NOT", "DISTINCT", "FROM"]) => binary(Operator::Is, 4),
                () if then(&["DISTINCT", "FROM"]) => binary(Operator::IsNot, 3),
                () if then(&["NOT"]) => binary(Operator::IsNot, 2),
                () => binary(Operator::Is, 1),
            };
        }
        () if first.is_any(&["ISNULL", "NOTNULL"]) => return Some((Continuation::NullTest, 1)),
        () if first.is("COLLATE") => return Some((Continuation::Collate, 1)),
        () if first.is("AT") && then(&["TIME", "ZONE"]) => {
            return Some((Continuation::AtTimeZone, 3));
        }
        () if first.is("OPERATOR") && then(&["(", "pg_catalog", "."]) => {
            let mut rest = parser.ahead().skip(4);
            let continuation = symbolic(rest.next()?.text)?;
            return rest.next()?.is(")").then_some((continuation, 6));
        }
        () => {}
    }
    let is_negated = first.is("NOT");
    let length = 1 + usize::from(is_negated);
    let word = if is_negated { parser.second()? } else { first };
    let next = || parser.ahead().nth(length);
    let operator = match () {
        () if word.is("IN") => return Some((Continuation::In(is_negated), length)),
        () if word.is("BETWEEN") => return Some((Continuation::Between(is_negated), length)),
        () if word.is("NULL") && is_negated => return Some((Continuation::NullTest, length)),
        () if word.is("SIMILAR") && next()?.is("TO") => {
            return Some((
                Continuation::Binary(Operator::Similar, is_negated),
                length + 1,
            ));
        }
        // To SQLite the word is an alias, if no operand follows.
        () if word.is("ILIKE") && !next()?.is_any(&[",", ")", ";", "FROM"]) => Operator::ILike,
        () => [
            Operator::Like,
            Operator::Glob,
            Operator::Regexp,
            Operator::Match,
        ]
        .into_iter()
        .find(|operator| word.is(operator.spelling()))?,
    };
    Some((Continuation::Binary(operator, is_negated), length))
}

fn take_operator(
    parser: &mut Parser<'_>,
    continuation: &Continuation,
    length: usize,
) -> Result<()> {
    let (start, is_qualified) = (parser.offset(), parser.sees("OPERATOR"));
    for _ in 0..length {
        parser.advance()?;
    }
    if is_qualified && let Continuation::Binary(operator, _) = continuation {
        parser.respell(parser.since(start), operator.spelling());
    }
    Ok(())
}

fn continue_after<'a>(
    parser: &mut Parser<'a>,
    left: Expr<'a>,
    continuation: Continuation,
    level: Level,
) -> Result<ExprKind<'a>> {
    Ok(match continuation {
        Continuation::Binary(operator, is_negated) => {
            return binary(parser, left, operator, is_negated);
        }
        Continuation::Between(is_negated) => {
            if parser.sees("SYMMETRIC") && !parser.second_is(&["AND"]) {
                return Err(parser.unsupported(
                    "BETWEEN SYMMETRIC",
                    "Write BETWEEN least(a, b) AND greatest(a, b).",
                ));
            }
            let low = operand(parser, Level::And)?;
            parser.expect("AND")?;
            let high = operand(parser, level)?;
            ExprKind::Between(Box::new(Between {
                subject: left,
                is_negated,
                low,
                high,
            }))
        }
        Continuation::In(is_negated) => ExprKind::In(Box::new(In {
            subject: left,
            is_negated,
            set: set(parser)?,
        })),
        Continuation::NullTest => ExprKind::NullTest(Box::new(left)),
        Continuation::Collate => ExprKind::Collate(Box::new(left), Box::new(parser.path()?)),
        Continuation::AtTimeZone => special_call("timezone", vec![operand(parser, level)?, left]),
        Continuation::Cast => cast(left, type_name(parser)?, false),
        Continuation::Subscript => {
            let index = expression(parser)?;
            if parser
                .peek()
                .is_some_and(|token| token.text.starts_with(':'))
            {
                return Err(
                    parser.unsupported("a slice of an array", "Use unnest() WITH ORDINALITY.")
                );
            }
            parser.expect("]")?;
            ExprKind::Subscript(Box::new(left), Box::new(index))
        }
    })
}

fn binary<'a>(
    parser: &mut Parser<'a>,
    left: Expr<'a>,
    operator: Operator,
    is_negated: bool,
) -> Result<ExprKind<'a>> {
    if parser.sees_any(&["ANY", "ALL", "SOME"]) && parser.second_is(&["("]) {
        let is_all = parser.advance()?.is("ALL");
        let set = parser.descend(1, primary)?;
        return Ok(ExprKind::Quantified(Box::new(Quantified {
            left,
            operator,
            is_negated,
            is_all,
            set,
        })));
    }
    let level = level_of(operator);
    let right = operand(parser, level)?;
    let escape = match operator.matches_pattern() {
        true => parser.clause(&["ESCAPE"], |parser| operand(parser, level))?,
        false => None,
    };
    Ok(ExprKind::Binary(Box::new(Binary {
        left,
        operator,
        is_negated,
        right,
        escape,
    })))
}

fn set<'a>(parser: &mut Parser<'a>) -> Result<Set<'a>> {
    if parser
        .peek()
        .is_some_and(|token| token.kind == Kind::Parameter)
    {
        return Err(parser.unsupported(
            "IN with an array",
            "Write = ANY($1), or <> ALL($1) for NOT IN.",
        ));
    }
    if !parser.sees("(") {
        let path = parser.path()?;
        let arguments = if parser.sees("(") {
            arguments(parser)?
        } else {
            Vec::new()
        };
        return Ok(Set::Table(path, arguments));
    }
    match starts_query(parser)? {
        true => Ok(Set::Query(Box::new(parser.bracketed(query)?))),
        false => arguments(parser).map(Set::List),
    }
}

/// Reads a list in brackets, which may be empty.
pub(super) fn arguments<'a>(parser: &mut Parser<'a>) -> Result<Vec<Expr<'a>>> {
    parser.bracketed(|parser| match parser.sees(")") {
        true => Ok(Vec::new()),
        false => parser.list(expression),
    })
}

fn primary<'a>(parser: &mut Parser<'a>) -> Result<Expr<'a>> {
    let token = parser.peek().ok_or_else(|| parser.unexpected())?;
    let kind = match token.kind {
        Kind::Number => parser.advance().map(|_| ExprKind::Number)?,
        Kind::Blob => parser.advance().map(|_| ExprKind::Blob)?,
        Kind::Parameter => {
            parser.advance()?;
            ExprKind::Parameter(parser.number_parameter(token)?)
        }
        Kind::String if !parser.second_is(&["."]) => return string(parser),
        Kind::Symbol if token.text == "(" => return brackets(parser),
        Kind::Symbol => prefixed(parser, token)?,
        Kind::Word => word(parser, token)?,
        _ => named(parser)?,
    };
    parser.node(token.start, kind)
}

fn string<'a>(parser: &mut Parser<'a>) -> Result<Expr<'a>> {
    let token = parser.advance()?;
    let text = match token.is_postgres_string() {
        true => string_value(token.text).map_err(|error| error.at(token.start))?,
        false => token.unquoted(),
    };
    if token.is_postgres_string() {
        parser.respell(token.into(), quote_text(&text));
    }
    parser.node(token.start, ExprKind::String(text))
}

fn prefixed<'a>(parser: &mut Parser<'a>, token: Token<'a>) -> Result<ExprKind<'a>> {
    let prefix = match token.text {
        "-" => Prefix::Minus,
        "+" => Prefix::Plus,
        "~" | "~~" => Prefix::BitNot,
        _ => return Err(parser.unexpected()),
    };
    parser.advance()?;
    Ok(ExprKind::Unary(
        prefix,
        Box::new(operand(parser, Level::Prefix)?),
    ))
}

fn brackets<'a>(parser: &mut Parser<'a>) -> Result<Expr<'a>> {
    let start = parser.offset();
    let kind = if starts_query(parser)? {
        ExprKind::Subquery(Box::new(parser.bracketed(query)?))
    } else {
        let mut items = parser.bracketed(|parser| parser.list(expression))?;
        match items.len() {
            1 => ExprKind::Parenthesized(Box::new(items.remove(0))),
            _ => ExprKind::Row(items),
        }
    };
    let bracketed = parser.node(start, kind)?;
    match parser.clause(&["."], Parser::name)? {
        Some(field) => parser.enclose(start, ExprKind::Field(Box::new(bracketed), field)),
        None => Ok(bracketed),
    }
}

fn word<'a>(parser: &mut Parser<'a>, token: Token<'a>) -> Result<ExprKind<'a>> {
    if token.is_reserved() {
        return Ok(match () {
            () if parser.eat("NULL") => ExprKind::Null,
            () if parser.eat("DEFAULT") => ExprKind::Default,
            () if parser.eat("NOT") => {
                ExprKind::Unary(Prefix::Not, Box::new(operand(parser, Level::Not)?))
            }
            () if parser.eat("EXISTS") => ExprKind::Exists(Box::new(parser.bracketed(query)?)),
            () if parser.eat("CASE") => case(parser)?,
            () => return Err(parser.unexpected()),
        });
    }
    Ok(match () {
        () if parser.eat_all(&["CAST", "("]) => {
            let operand = expression(parser)?;
            parser.expect("AS")?;
            let target = free_type_name(parser)?;
            parser.expect(")")?;
            cast(operand, target, true)
        }
        () if parser.eat_all(&["ARRAY", "["]) => {
            let items = if parser.sees("]") {
                Vec::new()
            } else {
                parser.list(expression)?
            };
            parser.expect("]")?;
            ExprKind::Array(items)
        }
        () if token.is("ARRAY") && parser.second_is(&["("]) => {
            parser.advance()?;
            ExprKind::ArrayQuery(Box::new(parser.bracketed(query)?))
        }
        () if token.is("ROW") && parser.second_is(&["("]) => {
            parser.drop_all(&["ROW"]);
            ExprKind::Row(arguments(parser)?)
        }
        () if parser.eat_all(&["RAISE", "("]) => {
            parser.name()?;
            let message = parser.clause(&[","], expression)?;
            parser.expect(")")?;
            ExprKind::Raise(message.map(Box::new))
        }
        () if starts_typed_literal(parser, token) => typed_literal(parser)?,
        () if token.is_any(&["B", "N"])
            && parser
                .second()
                .is_some_and(|next| next.kind == Kind::String && next.start == token.end()) =>
        {
            return Err(parser.unsupported(
                "a bit string or a national string",
                "Leave out the letter before the quote.",
            ));
        }
        () => named(parser)?,
    })
}

/// Reads a column or a call.
fn named<'a>(parser: &mut Parser<'a>) -> Result<ExprKind<'a>> {
    let start = parser.offset();
    let (mut table, mut name) = (None::<Path<'a>>, Some(parser.name()?));
    while let Some(last) = name
        && table.is_none_or(|table| table.schema.is_none())
        && parser.sees(".")
    {
        table = Some(Path {
            span: parser.since(start),
            schema: table.map(|table| table.name),
            name: last,
        });
        parser.advance()?;
        name = if parser.eat("*") {
            None
        } else {
            Some(parser.label()?)
        };
    }
    match name {
        Some(name) if parser.sees("(") => {
            if let Some(schema) = table {
                let end = name.span().start;
                parser.respell(Span { end, ..schema.span }, "");
            }
            call(parser, name)
        }
        _ => Ok(ExprKind::Column(Box::new(ColumnRef { table, name }))),
    }
}

fn case<'a>(parser: &mut Parser<'a>) -> Result<ExprKind<'a>> {
    let subject = (!parser.sees("WHEN"))
        .then(|| expression(parser))
        .transpose()?;
    let mut branches = Vec::new();
    while parser.eat("WHEN") {
        let test = expression(parser)?;
        parser.expect("THEN")?;
        branches.push((test, expression(parser)?));
    }
    let otherwise = parser.clause(&["ELSE"], expression)?;
    parser.expect("END")?;
    Ok(ExprKind::Case(Box::new(Case {
        subject,
        branches,
        otherwise,
    })))
}

fn cast<'a>(operand: Expr<'a>, target: TypeName, is_call: bool) -> ExprKind<'a> {
    ExprKind::Cast(Box::new(Cast {
        operand,
        target,
        is_call,
    }))
}

/// To SQLite `date '2026-01-31'` is a column with an alias, which nobody means.
fn starts_typed_literal(parser: &Parser<'_>, first: Token<'_>) -> bool {
    const TYPES: [&str; 18] = [
        "date",
        "time",
        "timestamp",
        "timestamptz",
        "interval",
        "bool",
        "boolean",
        "uuid",
        "json",
        "jsonb",
        "bytea",
        "numeric",
        "decimal",
        "int",
        "integer",
        "bigint",
        "float8",
        "text",
    ];
    let has_zone = || {
        first.is_any(&["timestamp", "time"])
            && parser.ahead().nth(2).is_some_and(|third| third.is("TIME"))
    };
    first.is_any(&TYPES)
        && parser.second().is_some_and(|next| {
            next.kind == Kind::String || next.is_any(&["WITH", "WITHOUT"]) && has_zone()
        })
}

fn typed_literal<'a>(parser: &mut Parser<'a>) -> Result<ExprKind<'a>> {
    const UNITS: [&str; 6] = ["year", "month", "day", "hour", "minute", "second"];
    let target = type_name(parser)?;
    if parser.peek().is_none_or(|token| token.kind != Kind::String) {
        return Err(parser.unexpected());
    }
    let mut literal = string(parser)?;
    if target.name == "interval"
        && parser.sees_any(&UNITS)
        && let ExprKind::String(text) = &mut literal.kind
    {
        let first = parser.advance()?.text;
        let last = if parser.eat("TO") {
            parser.advance()?.text
        } else {
            first
        };
        let plain = crate::postgres::time::with_fields(text, first, last);
        *text = plain.map_err(|error| error.at(literal.span.start))?.into();
        parser.respell(literal.span, crate::quote_text(text));
    }
    Ok(cast(literal, target, false))
}

/// Reads a type as PostgreSQL spells it, where the word after it may be an alias.
fn type_name(parser: &mut Parser<'_>) -> Result<TypeName> {
    let start = parser.offset();
    let first = parser.path()?.name;
    let mut name = match first.0.text {
        "\"char\"" => first.0.text.to_owned(),
        _ => first.folded(),
    };
    match name.as_str() {
        "double" if parser.eat("PRECISION") => name.push_str(" precision"),
        "char" | "character" if parser.eat("VARYING") => name.push_str(" varying"),
        _ => {}
    }
    rest_of_type(parser, start, name)
}

/// Reads the type in a `CAST`, for which SQLite takes any words, or none.
fn free_type_name(parser: &mut Parser<'_>) -> Result<TypeName> {
    if parser.second_is(&["."]) || parser.sees("\"char\"") {
        return type_name(parser);
    }
    let (start, mut words) = (parser.offset(), Vec::new());
    while parser.peek().is_some_and(is_name) {
        words.push(parser.name()?.folded());
    }
    rest_of_type(parser, start, words.join(" "))
}

fn rest_of_type(parser: &mut Parser<'_>, start: usize, mut name: String) -> Result<TypeName> {
    let size = |parser: &mut Parser<'_>| {
        let sign = if parser.eat("-") { -1 } else { 1 };
        parser.eat("+");
        match parser.peek() {
            Some(token) if token.kind == Kind::Number => {
                Ok(sign * parser.advance()?.text.parse().unwrap_or(0))
            }
            _ => Err(parser.unexpected()),
        }
    };
    let sizes = match parser.sees("(") {
        true => parser.bracketed(|parser| parser.list(size))?,
        false => Vec::new(),
    };
    if parser.eat_all(&["WITH", "TIME", "ZONE"]) {
        name.push_str(" with time zone");
    }
    parser.eat_all(&["WITHOUT", "TIME", "ZONE"]);
    let mut is_array = false;
    while parser.eat_all(&["[", "]"]) || parser.eat("[]") {
        is_array = true;
    }
    Ok(TypeName {
        span: parser.since(start),
        name,
        sizes,
        is_array,
    })
}
