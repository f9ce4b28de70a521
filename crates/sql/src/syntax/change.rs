//! The grammar of `INSERT`, `UPDATE` and `DELETE`.

use super::expression::expression;
use super::from::{drop_only, index_choice, tables};
use super::parser::Parser;
use super::query::{order_term, query, query_after, result_column, starts_query, with};
use super::tree::*;
use crate::Result;

/// Reads a query or a change to rows.
pub fn statement<'a>(parser: &mut Parser<'a>) -> Result<Statement<'a>> {
    let start = parser.offset();
    let with = with(parser)?;
    let read_action = match () {
        () if parser.eat_any(&["INSERT", "REPLACE"]) => insert,
        () if parser.eat("UPDATE") => update,
        () if parser.eat("DELETE") => delete,
        () => return query_after(parser, start, with).map(Statement::Query),
    };
    parser.clause(&["OR"], Parser::name)?;
    parser.eat_any(&["INTO", "FROM"]);
    drop_only(parser);
    let table = parser.path()?;
    let needs_keyword = !parser.sees("AS");
    let alias = if parser.sees("OVERRIDING") || parser.sees("WITH") {
        None
    } else {
        parser.alias()?
    };
    if let Some(alias) = alias.filter(|_| needs_keyword) {
        parser.respell(alias.span(), format!("AS {}", alias.0.text));
    }
    index_choice(parser)?;
    let action = read_action(parser)?;
    let returning = parser.clause(&["RETURNING"], |parser| parser.list(result_column))?;
    Ok(Statement::Change(Box::new(Change {
        with,
        table,
        alias,
        action,
        returning: returning.unwrap_or_default(),
    })))
}

fn insert<'a>(parser: &mut Parser<'a>) -> Result<Action<'a>> {
    let columns = match parser.sees("(") && !starts_query(parser)? {
        true => parser.names()?,
        false => Vec::new(),
    };
    let overrides_identity = parser.drop_all(&["OVERRIDING", "SYSTEM", "VALUE"]);
    let rows = (!parser.eat_all(&["DEFAULT", "VALUES"]))
        .then(|| query(parser))
        .transpose()?;
    let mut upserts = Vec::new();
    while parser.eat_all(&["ON", "CONFLICT"]) {
        upserts.push(upsert(parser)?);
    }
    Ok(Action::Insert {
        columns,
        overrides_identity,
        rows,
        upserts,
    })
}

fn upsert<'a>(parser: &mut Parser<'a>) -> Result<Upsert<'a>> {
    let (start, mut upsert) = (parser.offset(), Upsert::default());
    if let Some(name) = parser.clause(&["ON", "CONSTRAINT"], Parser::name)? {
        upsert.constraint = Some((parser.since(start), name));
    } else if parser.sees("(") {
        upsert.index =
            parser.bracketed(|parser| parser.list(|parser| Ok(order_term(parser)?.key)))?;
        upsert.index.extend(parser.clause(&["WHERE"], expression)?);
    }
    parser.expect("DO")?;
    if !parser.eat("NOTHING") {
        parser.expect("UPDATE")?;
        upsert.assignments = assignments(parser)?;
        upsert.condition = parser.clause(&["WHERE"], expression)?;
    }
    Ok(upsert)
}

fn update<'a>(parser: &mut Parser<'a>) -> Result<Action<'a>> {
    Ok(Action::Update {
        assignments: assignments(parser)?,
        from: parser.clause(&["FROM"], tables)?,
        condition: parser.clause(&["WHERE"], expression)?,
    })
}

fn assignments<'a>(parser: &mut Parser<'a>) -> Result<Vec<Assignment<'a>>> {
    parser.expect("SET")?;
    parser.list(|parser| {
        let columns = if parser.sees("(") {
            parser.names()?
        } else {
            vec![parser.name()?]
        };
        if !parser.eat_any(&["=", "=="]) {
            return Err(parser.unexpected());
        }
        Ok(Assignment {
            columns,
            value: expression(parser)?,
        })
    })
}

fn delete<'a>(parser: &mut Parser<'a>) -> Result<Action<'a>> {
    let start = parser.offset();
    let using = parser.clause(&["USING"], tables)?;
    Ok(Action::Delete {
        using: using.map(|tables| (parser.since(start), tables)),
        condition: parser.clause(&["WHERE"], expression)?,
    })
}
