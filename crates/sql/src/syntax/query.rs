//! The grammar of queries.

use super::call::window;
use super::expression::{Level, expression, operand};
use super::from::tables;
use super::parser::{Parser, QUERY_DEPTH};
use super::tree::*;
use crate::{Result, Token};

/// The rows of a `VALUES` that keep their trees.
const KEPT_ROWS: usize = 256;

const SET_OPERATORS: [&str; 3] = ["UNION", "INTERSECT", "EXCEPT"];

/// Whether the upcoming bracket holds a query.
pub(super) fn starts_query(parser: &mut Parser<'_>) -> Result<bool> {
    let is_keyword = |token: Token<'_>| token.is_any(&["SELECT", "VALUES", "WITH"]);
    let mut ahead = parser.ahead();
    let first = ahead.nth(1);
    if !first.is_some_and(|first| first.is("(")) {
        return Ok(first.is_some_and(is_keyword));
    }
    if !ahead.next().is_some_and(is_keyword) {
        return Ok(false);
    }
    // In `((SELECT …) x` only what follows the inner bracket tells a query from an expression or a join.
    let mut depth = 1;
    while depth > 0
        && let Some(token) = ahead.next()
    {
        depth = depth + usize::from(token.is("(")) - usize::from(token.is(")"));
    }
    parser.count_look_ahead(&ahead)?;
    let continues =
        |next: Token<'_>| next.is_any(&SET_OPERATORS) || next.is_any(&["ORDER", "LIMIT"]);
    Ok(ahead.next().is_some_and(continues))
}

pub fn query<'a>(parser: &mut Parser<'a>) -> Result<Query<'a>> {
    let start = parser.offset();
    let with = with(parser)?;
    query_after(parser, start, with)
}

pub fn with<'a>(parser: &mut Parser<'a>) -> Result<Vec<CommonTable<'a>>> {
    if !parser.eat("WITH") {
        return Ok(Vec::new());
    }
    if !parser.second_is(&["AS", "("]) {
        parser.eat("RECURSIVE");
    }
    parser.descend(QUERY_DEPTH, |parser| parser.list(common_table))
}

fn common_table<'a>(parser: &mut Parser<'a>) -> Result<CommonTable<'a>> {
    let (name, columns) = (parser.name()?, parser.names()?);
    parser.expect("AS")?;
    parser.eat("NOT");
    parser.eat("MATERIALIZED");
    if parser.second_is(&["INSERT", "UPDATE", "DELETE"]) {
        return Err(parser.unsupported(
            "a change to rows inside WITH",
            "Run it as a statement of its own, in one transaction.",
        ));
    }
    Ok(CommonTable {
        name,
        columns,
        query: parser.bracketed(query)?,
    })
}

/// Reads the rest of a query that began at `start` with these common tables.
pub fn query_after<'a>(
    parser: &mut Parser<'a>,
    start: usize,
    with: Vec<CommonTable<'a>>,
) -> Result<Query<'a>> {
    parser.descend(QUERY_DEPTH, |parser| {
        let (mut arms, mut removes_duplicates) = (vec![arm(parser)?], false);
        let (mut has_other_operator, mut has_late_intersect) = (false, false);
        while parser.sees_any(&SET_OPERATORS) {
            has_late_intersect |= has_other_operator && parser.sees("INTERSECT");
            has_other_operator |= !parser.sees("INTERSECT");
            if !parser.eat_all(&["UNION", "ALL"]) {
                removes_duplicates = parser.eat_any(&SET_OPERATORS);
                parser.drop_all(&["DISTINCT"]);
                if parser.sees("ALL") {
                    return Err(parser.unsupported(
                        "ALL after INTERSECT or EXCEPT",
                        "Number the duplicates with row_number(), and leave out ALL.",
                    ));
                }
            }
            arms.push(arm(parser)?);
        }
        let order = order(parser)?;
        row_locks(parser)?;
        let limit = limit(parser)?;
        row_locks(parser)?;
        Ok(Query {
            span: parser.since(start),
            with,
            arms,
            removes_duplicates,
            has_late_intersect,
            order,
            limit,
        })
    })
}

fn arm<'a>(parser: &mut Parser<'a>) -> Result<Arm<'a>> {
    let start = parser.offset();
    let kind = match () {
        () if parser.sees("SELECT") => ArmKind::Select(select(parser)?),
        () if parser.eat("VALUES") => ArmKind::Values(rows(parser)?),
        () if parser.sees("TABLE") => {
            return Err(parser.unsupported("TABLE", "Write SELECT * FROM."));
        }
        () => ArmKind::Nested(Box::new(
            parser.descend(1, |parser| parser.bracketed(query))?,
        )),
    };
    Ok(Arm {
        span: parser.since(start),
        kind,
    })
}

fn select<'a>(parser: &mut Parser<'a>) -> Result<Box<Select<'a>>> {
    let keyword = parser.advance()?;
    let expressions = |parser: &mut Parser<'a>| parser.list(expression);
    let distinct_on = parser.clause(&["DISTINCT", "ON"], |parser| parser.bracketed(expressions))?;
    let is_distinct = parser.eat("DISTINCT");
    parser.eat("ALL");
    let results = if parser.sees("FROM") && parser.is_in_exists(keyword) {
        // PostgreSQL needs no columns here, and SQLite needs one.
        parser.respell(keyword.into(), "SELECT NULL");
        let value = parser.node(keyword.start, ExprKind::Null)?;
        vec![ResultColumn {
            span: value.span,
            value,
            alias: None,
        }]
    } else {
        parser.list(result_column)?
    };
    if parser.sees("INTO") {
        return Err(parser.unsupported("SELECT INTO", "Write CREATE TABLE … AS SELECT."));
    }
    let mut select = Box::new(Select {
        is_distinct,
        distinct_on: distinct_on.unwrap_or_default(),
        results,
        from: parser.clause(&["FROM"], tables)?,
        condition: parser.clause(&["WHERE"], expression)?,
        groups: parser
            .clause(&["GROUP", "BY"], expressions)?
            .unwrap_or_default(),
        having: parser.clause(&["HAVING"], expression)?,
        windows: Vec::new(),
    });
    if parser.eat("WINDOW") {
        select.windows = parser.list(|parser| {
            parser.name()?;
            parser.expect("AS")?;
            window(parser)
        })?;
    }
    Ok(select)
}

pub fn result_column<'a>(parser: &mut Parser<'a>) -> Result<ResultColumn<'a>> {
    let start = parser.offset();
    let (value, alias) = if parser.eat("*") {
        let star = ColumnRef {
            table: None,
            name: None,
        };
        (parser.node(start, ExprKind::Column(Box::new(star)))?, None)
    } else {
        (expression(parser)?, parser.alias()?)
    };
    Ok(ResultColumn {
        span: parser.since(start),
        value,
        alias,
    })
}

fn rows<'a>(parser: &mut Parser<'a>) -> Result<Rows<'a>> {
    let mut first = vec![row(parser)?];
    while first.len() < KEPT_ROWS && parser.eat(",") {
        first.push(row(parser)?);
    }
    let rest = parser.sees(",").then(|| Box::new(parser.bookmark()));
    while parser.eat(",") {
        parser.discard(row)?;
    }
    Ok(Rows { first, rest })
}

/// Reads one row of a `VALUES`.
pub fn row<'a>(parser: &mut Parser<'a>) -> Result<Expr<'a>> {
    let start = parser.offset();
    let values = parser.bracketed(|parser| parser.list(expression))?;
    parser.node(start, ExprKind::Row(values))
}

/// Reads an `ORDER BY`, if one comes next.
pub fn order<'a>(parser: &mut Parser<'a>) -> Result<Vec<OrderTerm<'a>>> {
    Ok(parser
        .clause(&["ORDER", "BY"], |parser| parser.list(order_term))?
        .unwrap_or_default())
}

pub fn order_term<'a>(parser: &mut Parser<'a>) -> Result<OrderTerm<'a>> {
    let key = expression(parser)?;
    let is_descending = !parser.eat("ASC") && parser.eat("DESC");
    let _ = parser.eat_all(&["NULLS", "FIRST"]) || parser.eat_all(&["NULLS", "LAST"]);
    Ok(OrderTerm {
        span: parser.since(key.span.start),
        key,
        is_descending,
    })
}

fn limit<'a>(parser: &mut Parser<'a>) -> Result<Option<Box<Limit<'a>>>> {
    if !parser.sees_any(&["LIMIT", "OFFSET", "FETCH"]) {
        return Ok(None);
    }
    let start = parser.offset();
    let (mut count, mut offset, mut has_count) = (None, None, false);
    let mut is_in_sqlite = parser.sees("LIMIT");
    loop {
        if !has_count && parser.eat("LIMIT") {
            let is_unlimited = parser.eat_any(&["ALL", "NULL"]);
            is_in_sqlite &= !is_unlimited;
            (count, has_count) = (
                (!is_unlimited).then(|| expression(parser)).transpose()?,
                true,
            );
            if offset.is_none() && parser.eat(",") {
                offset = count.replace(expression(parser)?);
            }
        } else if offset.is_none() && parser.eat("OFFSET") {
            offset = Some(expression(parser)?);
            is_in_sqlite &= !parser.eat_any(&["ROW", "ROWS"]);
        } else if !has_count && parser.eat("FETCH") {
            (count, has_count) = (Some(fetch_count(parser)?), true);
        } else {
            return Ok(Some(Box::new(Limit {
                span: parser.since(start),
                count,
                offset,
                is_in_sqlite,
            })));
        }
    }
}

/// Reads `FIRST [n] ROWS ONLY`.
fn fetch_count<'a>(parser: &mut Parser<'a>) -> Result<Expr<'a>> {
    let start = parser.offset();
    parser.eat_any(&["FIRST", "NEXT"]);
    let count = if parser.sees_any(&["ROW", "ROWS"]) {
        parser.respell(parser.since(start), "1");
        parser.node(start, ExprKind::Number)?
    } else {
        operand(parser, Level::Prefix)?
    };
    parser.eat_any(&["ROW", "ROWS"]);
    if parser.sees("WITH") {
        return Err(parser.unsupported("WITH TIES", "Filter on rank() in a subquery."));
    }
    parser.expect("ONLY").map(|()| count)
}

fn row_locks(parser: &mut Parser<'_>) -> Result<()> {
    const STRENGTHS: [&[&str]; 4] = [
        &["FOR", "UPDATE"],
        &["FOR", "NO", "KEY", "UPDATE"],
        &["FOR", "SHARE"],
        &["FOR", "KEY", "SHARE"],
    ];
    while parser.sees("FOR") {
        let start = parser.offset();
        if !STRENGTHS.iter().any(|words| parser.eat_all(words)) {
            return Err(parser.unexpected());
        }
        parser.clause(&["OF"], |parser| parser.list(Parser::path))?;
        let locks = match () {
            () if parser.eat("NOWAIT") => RowLocks::NoWait,
            () if parser.eat_all(&["SKIP", "LOCKED"]) => RowLocks::SkipLocked,
            () => RowLocks::Wait,
        };
        parser.lock_rows(locks);
        parser.respell(parser.since(start), "");
    }
    Ok(())
}
