//! Writes the definitions of indexes, constraints and views as PostgreSQL does, since clients parse them.
//!
//! Expressions stay as they are stored, so they are SQLite's.

use super::Schema;
use super::model::{Column, Constraint, Index, Indexed, Kind, Relation, Rule, Term, spell_action};
use crate::definition::Action;
use crate::postgres::text::quote_ident;
use crate::{Kind as TokenKind, tokens};

pub(super) fn qualified_name(relation: &Relation) -> String {
    let name = quote_ident(&relation.name);
    format!("{}.{name}", relation.namespace.name())
}

/// The relation's name, with its schema only if that is needed.
pub(super) fn short_name(schema: &Schema, relation: &Relation) -> String {
    match schema.is_visible(relation) {
        true => quote_ident(&relation.name),
        false => qualified_name(relation),
    }
}

pub(super) fn view(relation: &Relation) -> Option<String> {
    match &relation.kind {
        Kind::View { query } => Some(format!(" {query};")),
        _ => None,
    }
}

pub(super) fn index(schema: &Schema, name: &str, index: &Index, is_pretty: bool) -> String {
    let table = &schema.relations[index.table];
    let terms = index.terms.iter().map(|term| {
        let collation = term.collation.map(|it| format!(" COLLATE {}", it.name()));
        let order = if term.is_descending { " DESC" } else { "" };
        let value = term_value(term, table.declared_columns());
        format!("{value}{}{order}", collation.unwrap_or_default())
    });
    let mut definition = format!(
        "CREATE {}INDEX {} ON {} USING btree ({})",
        if index.is_unique() { "UNIQUE " } else { "" },
        quote_ident(name),
        match is_pretty {
            true => short_name(schema, table),
            false => qualified_name(table),
        },
        Vec::from_iter(terms).join(", "),
    );
    if let Some(predicate) = &index.predicate {
        definition += &format!(" WHERE {}", bracket_unless(is_pretty, predicate));
    }
    definition
}

/// An expression has brackets of its own, unless it is a call.
pub(super) fn term_value(term: &Term, columns: &[Column]) -> String {
    match &term.value {
        Indexed::Column(position) => quote_ident(&columns[*position].name),
        Indexed::Expression(expression) => bracket_unless(is_enclosed(expression), expression),
    }
}

/// Whether one pair of brackets holds all of an expression, but for a function's name.
fn is_enclosed(expression: &str) -> bool {
    let mut tokens = tokens(expression).peekable();
    tokens.next_if(|first| first.kind == TokenKind::Word);
    let mut depth = 0;
    let last = tokens.find(|token| {
        depth += i32::from(token.is("(")) - i32::from(token.is(")"));
        depth <= 0
    });
    last.is_some_and(|token| token.is(")")) && tokens.next().is_none()
}

pub(super) fn without_brackets(expression: &str) -> &str {
    let inner = expression
        .strip_prefix('(')
        .and_then(|rest| rest.strip_suffix(')'));
    inner
        .filter(|_| is_enclosed(expression))
        .unwrap_or(expression)
}

pub(super) fn bracket_unless(is_bare: bool, expression: &str) -> String {
    match is_bare {
        true => expression.to_owned(),
        false => format!("({expression})"),
    }
}

pub(super) fn constraint(
    schema: &Schema,
    table: &Relation,
    constraint: &Constraint,
    is_pretty: bool,
) -> String {
    let kind = constraint.kind().1;
    let columns = (constraint.columns.iter()).map(|&at| &table.declared_columns()[at].name);
    let key = match &constraint.rule {
        Rule::Check(check) => return format!("{kind} ({})", bracket_unless(is_pretty, check)),
        Rule::ForeignKey(key) => key,
        _ => return format!("{kind} ({})", names(columns)),
    };
    let parent = match key.parent {
        Some(parent) => short_name(schema, &schema.relations[parent]),
        None => quote_ident(&key.parent_name),
    };
    let mut definition = format!("{kind} ({}) REFERENCES {parent}", names(columns));
    if !key.parent_column_names.is_empty() {
        definition += &format!("({})", names(key.parent_column_names.iter()));
    }
    for (event, action) in [("UPDATE", key.on_update), ("DELETE", key.on_delete)] {
        if action != Action::NoAction {
            definition += &format!(" ON {event} {}", spell_action(action).1);
        }
    }
    definition += match (key.is_deferrable, key.is_deferred) {
        (_, true) => " DEFERRABLE INITIALLY DEFERRED",
        (true, _) => " DEFERRABLE",
        _ => "",
    };
    definition
}

fn names<'a>(names: impl Iterator<Item = &'a String>) -> String {
    Vec::from_iter(names.map(|name| quote_ident(name))).join(", ")
}
