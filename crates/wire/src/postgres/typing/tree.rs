//! Gets a syntax tree for SQL that SQLite has accepted.

use std::collections::HashMap;
use std::fmt::Write;

use dolerite_node::sql::{Kind, tokens};
use sqlite3_parser::ast::Cmd;
use sqlite3_parser::lexer::sql::Parser;
use sqlite3_parser::{Bump, FallibleIterator};

use super::LARGEST_INFERRED;

/// Bounds what copying or comparing a name costs. PostgreSQL itself stops at 63.
const SIGNIFICANT_NAME_BYTES: usize = 128;
/// The parser recurses as it checks and drops a tree. SQLite accepts less than this, but a view's stored text
/// may have been replaced since SQLite read it.
const DEEPEST_NESTING: usize = 5000;

/// Every parameter in the tree is spelt as its number.
pub fn parse<'a>(arena: &'a Bump, sql: &str) -> Option<Cmd<'a>> {
    // The parser panics on a name that holds a NUL.
    if sql.len() > LARGEST_INFERRED || sql.contains('\0') || nesting(sql) > DEEPEST_NESTING {
        return None;
    }
    let sql = arena.alloc_str(&with_numbered_parameters(sql)?);
    Parser::new(arena, sql.as_bytes()).next().ok()?
}

/// No less than the depth of brackets, `CASE`s and signs. A `CASE` is never taken to end, since `END` may be a name.
fn nesting(sql: &str) -> usize {
    let (mut brackets, mut cases, mut prefixes, mut deepest) = (0_usize, 0, 0, 0);
    for token in tokens(sql) {
        brackets = (brackets + usize::from(token.is("("))).saturating_sub(token.is(")").into());
        cases += usize::from(token.is("CASE"));
        let is_prefix = ["+", "-", "("].iter().any(|prefix| token.is(prefix));
        prefixes = if is_prefix { prefixes + 1 } else { 0 };
        deepest = deepest.max(cases + brackets.max(prefixes));
    }
    deepest
}

/// SQLite numbers `?` and named parameters in the order of the text, which a tree does not keep.
/// Comments go too: the two parsers disagree about one that is never closed.
fn with_numbered_parameters(sql: &str) -> Option<String> {
    let mut numbered = String::with_capacity(sql.len());
    let mut names = HashMap::new();
    let (mut highest, mut position) = (0_usize, 0);
    for token in tokens(sql) {
        if token.start > position {
            numbered.push(' ');
        }
        position = token.end();
        if token.kind != Kind::Parameter {
            numbered.push_str(token.text);
            continue;
        }
        let number = match token.text.strip_prefix('?') {
            Some("") => highest.checked_add(1)?,
            Some(digits) => digits.parse().ok()?,
            None => *names.entry(token.text).or_insert(highest.checked_add(1)?),
        };
        highest = highest.max(number);
        write!(numbered, "?{number} ").ok()?;
    }
    Some(numbered)
}

/// The form in which names are compared: unquoted and in lower case.
pub fn folded(spelling: &str) -> String {
    let name = tokens(spelling).next();
    name.map_or_else(String::new, |name| fold(&name.unquoted()))
}

pub fn fold(name: &str) -> String {
    name[..name.floor_char_boundary(SIGNIFICANT_NAME_BYTES)].to_ascii_lowercase()
}
