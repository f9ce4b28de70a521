//! What `COMMENT ON` says of a table or a column. SQLite keeps a definition's text, so it is stored as an SQL comment:
//! `/* COMMENT 'text' */`, before a table's first column, or between a column's name and its type.

use super::{Span, Table};
use crate::{Kind, quote_text, tokens};

const START: &str = " /* COMMENT ";
const END: &str = " */";

/// The text without tokens in which the comment of a column, or else of the table, stands.
fn place(table: &Table<'_>, column: Option<usize>) -> Span {
    match column.map(|column| &table.columns[column]) {
        Some(column) => column.name.span.end..column.declared_type.start,
        None => table.header.name.span().end..table.body.start,
    }
}

fn find(table: &Table<'_>, column: Option<usize>) -> Option<Span> {
    let place = place(table, column);
    let start = place.start + table.text(&place).find(START)?;
    let length = table.sql[start + START.len()..place.end].find(END)?;
    Some(start..start + START.len() + length + END.len())
}

pub(super) fn read(table: &Table<'_>, column: Option<usize>) -> Option<String> {
    let span = find(table, column)?;
    let parts = tokens(&table.sql[span.start + START.len()..span.end - END.len()]);
    parts
        .map(|part| (part.kind == Kind::String).then(|| part.unquoted()))
        .collect()
}

/// The edit that sets a comment. An empty one is none.
pub(super) fn write(table: &Table<'_>, column: Option<usize>, text: &str) -> (Span, String) {
    // The string is cut in two wherever it would end the comment.
    let comment = match text {
        "" => String::new(),
        _ => format!("{START}{}{END}", quote_text(text).replace("*/", "*' '/")),
    };
    let place = place(table, column);
    let bracket = tokens(table.text(&place))
        .next()
        .map_or(0, |bracket| bracket.end());
    (
        find(table, column).unwrap_or(place.start + bracket..place.start + bracket),
        comment,
    )
}
