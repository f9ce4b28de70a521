//! Picks out of a CREATE statement what SQLite's pragmas do not report.

use dolerite_node::sql::{Token, tokens};

/// Tokens at one depth, where a bracket and all it holds is one piece.
fn pieces(sql: &str) -> Vec<Token<'_>> {
    let mut pieces: Vec<Token<'_>> = Vec::new();
    let mut depth = 0;
    for token in tokens(sql) {
        match pieces.last_mut() {
            Some(bracket) if depth > 0 => bracket.text = &sql[bracket.start..token.end()],
            _ => pieces.push(token),
        }
        depth += i32::from(token.is("(")) - i32::from(token.is(")"));
    }
    pieces
}

fn inside<'a>(piece: &Token<'a>) -> Option<&'a str> {
    piece.text.strip_prefix('(')?.strip_suffix(')')
}

/// The items in the first bracket: a table's columns and constraints, or an index's terms.
pub fn items(sql: &str) -> Vec<&str> {
    let list = pieces(sql).iter().find_map(inside).unwrap_or_default();
    pieces(list)
        .split(|piece| piece.is(","))
        .filter_map(|item| Some(&list[item.first()?.start..item.last()?.end()]))
        .collect()
}

/// Everything after `keyword`, such as a partial index's WHERE or a view's AS.
pub fn rest_after<'a>(sql: &'a str, keyword: &str) -> Option<&'a str> {
    let found = pieces(sql).into_iter().find(|piece| piece.is(keyword))?;
    Some(sql[found.end()..].trim())
}

/// The name or bracketed expression after `keyword`, such as a column's COLLATE or AS.
pub fn piece_after<'a>(item: &'a str, keyword: &str) -> Option<&'a str> {
    let piece = *pieces(rest_after(item, keyword)?).first()?;
    Some(inside(&piece).unwrap_or(piece.text))
}

/// A table's CHECK constraints: the name of each, if it has one, and its bracketed condition.
pub fn checks(sql: &str) -> Vec<(Option<String>, &str)> {
    let mut checks = Vec::new();
    for item in items(sql).into_iter().map(pieces) {
        for (index, pair) in item.windows(2).enumerate() {
            if pair[0].is("CHECK") {
                let name = match &item[..index] {
                    [.., keyword, name] if keyword.is("CONSTRAINT") => {
                        Some(name.unquoted().into_owned())
                    }
                    _ => None,
                };
                checks.push((name, pair[1].text));
            }
        }
    }
    checks
}
