//! The grammar of `FROM` clauses.

use super::expression::{arguments, expression};
use super::parser::{JOIN_WORDS, Parser, QUERY_DEPTH, is_name};
use super::query::{query, starts_query};
use super::tree::*;
use crate::{Result, Token};

pub fn tables<'a>(parser: &mut Parser<'a>) -> Result<Tables<'a>> {
    let start = parser.offset();
    let mut joins = vec![join(parser, &[])?];
    while parser.sees_any(&[",", "JOIN"]) || parser.sees_any(&JOIN_WORDS) {
        let mut words = Vec::new();
        if !parser.eat(",") {
            while parser.sees_any(&JOIN_WORDS) {
                words.push(parser.advance()?);
            }
            parser.expect("JOIN")?;
        }
        joins.push(join(parser, &words)?);
    }
    Ok(Tables {
        span: parser.since(start),
        joins,
    })
}

fn join<'a>(parser: &mut Parser<'a>, words: &[Token<'_>]) -> Result<Join<'a>> {
    let has = |any: &[&str]| words.iter().any(|word| word.is_any(any));
    let table = table(parser)?;
    let starts_upsert = parser.sees("ON")
        && parser.second_is(&["CONFLICT"])
        && parser
            .ahead()
            .nth(2)
            .is_some_and(|third| third.is_any(&["(", "DO", "ON"]));
    Ok(Join {
        table,
        natural: (words.iter().find(|word| word.is("NATURAL"))).map(|&word| word.into()),
        keeps_left: has(&["LEFT", "FULL"]),
        keeps_right: has(&["RIGHT", "FULL"]),
        condition: if starts_upsert {
            None
        } else {
            parser.clause(&["ON"], expression)?
        },
        using: parser
            .clause(&["USING"], Parser::names)?
            .unwrap_or_default(),
        end: parser.since(0).end,
    })
}

fn table<'a>(parser: &mut Parser<'a>) -> Result<Table<'a>> {
    let start = parser.offset();
    let has_operand = |parser: &Parser<'_>| {
        parser
            .ahead()
            .skip(1)
            .take(2)
            .any(|token| token.is_any(&["(", "."]))
    };
    let is_lateral = parser.sees("LATERAL") && has_operand(parser) && parser.drop_all(&["LATERAL"]);
    let kind = if !parser.sees("(") {
        drop_only(parser);
        let path = parser.path()?;
        match parser.sees("(") {
            true => TableKind::Function {
                path,
                arguments: arguments(parser)?,
                has_ordinality: parser.eat_all(&["WITH", "ORDINALITY"]),
            },
            false => TableKind::Named(path),
        }
    } else if starts_query(parser)? {
        TableKind::Query {
            query: Box::new(parser.bracketed(query)?),
            is_lateral,
        }
    } else {
        TableKind::Nested(parser.descend(QUERY_DEPTH, |parser| parser.bracketed(tables))?)
    };
    let alias = parser.alias()?;
    let column_names = if alias.is_some() {
        parser.names()?
    } else {
        Vec::new()
    };
    let span = parser.since(start);
    index_choice(parser)?;
    Ok(Table {
        span,
        kind,
        alias,
        column_names,
    })
}

/// `ONLY` leaves out tables that inherit, and there are none.
pub fn drop_only(parser: &mut Parser<'_>) {
    if parser.sees("ONLY")
        && parser
            .second()
            .is_some_and(|next| is_name(next) && !next.is_any(&JOIN_WORDS))
    {
        parser.drop_all(&["ONLY"]);
    }
}

pub fn index_choice(parser: &mut Parser<'_>) -> Result<()> {
    parser.eat_all(&["NOT", "INDEXED"]);
    parser.clause(&["INDEXED", "BY"], Parser::name).map(drop)
}
