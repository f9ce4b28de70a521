//! The names of constraints: the declared one, or else the one that PostgreSQL would have chosen.

use std::borrow::Cow;

use foldhash::{HashMap, HashSet};

use super::{Constraint, Rule, Table};
use crate::{Kind, tokens};

/// PostgreSQL shortens the names that it makes up to this many bytes, and migration tools expect the same.
const LONGEST_NAME: usize = 63;

/// The name that PostgreSQL makes of a table, some columns and a label such as `key` or `idx`.
pub fn default_name(table: &str, columns: &[&str], label: &str) -> String {
    let columns = columns.join("_");
    let room = LONGEST_NAME.saturating_sub(label.len() + 1 + usize::from(!columns.is_empty()));
    // The longer part gives way first.
    let for_columns = columns
        .len()
        .min((room / 2).max(room.saturating_sub(table.len())));
    let cut = |text: &str, mut length: usize| {
        while !text.is_char_boundary(length.min(text.len())) {
            length -= 1;
        }
        text[..length.min(text.len())].to_owned()
    };
    match (cut(table, room - for_columns), cut(&columns, for_columns)) {
        (table, columns) if columns.is_empty() => format!("{table}_{label}"),
        (table, columns) => format!("{table}_{columns}_{label}"),
    }
}

/// The names in an expression that may be columns: those that are neither functions, qualifiers, types nor collations.
pub fn mentioned_names(expression: &str) -> impl Iterator<Item = Cow<'_, str>> {
    const PREFIXES: [&str; 5] = ["NOT", "CASE", "WHEN", "DISTINCT", "FROM"];
    let mut tokens = tokens(expression).peekable();
    // A word after an operand is an operator or a keyword, even if a column has that name.
    let (mut follows_operand, mut is_label) = (false, false);
    std::iter::from_fn(move || {
        loop {
            let token = tokens.next()?;
            let is_operand =
                !follows_operand && token.kind != Kind::Symbol && !token.is_any(&PREFIXES);
            let is_name = is_operand
                && !is_label
                && matches!(token.kind, Kind::Word | Kind::QuotedName)
                && !token.is("NULL");
            follows_operand = is_operand
                || token.is(")")
                || follows_operand && token.is_any(&["NOT", "NULL", "END", "ISNULL", "NOTNULL"]);
            is_label = token.is_any(&["AS", "COLLATE"]);
            if is_name && !tokens.peek().is_some_and(|next| next.is_any(&["(", "."])) {
                return Some(token.unquoted());
            }
        }
    })
}

/// The positions of a table's columns, by their names in lower case.
struct Positions(HashMap<String, usize>);

impl Positions {
    fn of(table: &Table<'_>) -> Self {
        let names = table
            .columns
            .iter()
            .map(|column| column.name.text.to_ascii_lowercase());
        Self(names.zip(0..).collect())
    }

    fn columns(&self, table: &Table<'_>, constraint: &Constraint<'_>) -> Vec<usize> {
        let position = |name: &str| self.0.get(&name.to_ascii_lowercase()).copied();
        match &constraint.rule {
            Rule::Check(expression) => {
                let mut seen = HashSet::default();
                (mentioned_names(table.text(expression)).filter_map(|name| position(&name)))
                    .filter(|column| seen.insert(*column))
                    .collect()
            }
            _ if constraint.column.is_some() => constraint.column.into_iter().collect(),
            _ => (constraint
                .key_columns()
                .iter()
                .filter_map(|name| position(&name.text)))
            .collect(),
        }
    }
}

/// The name of each of the table's constraints, in their order. What PostgreSQL does not count as a constraint, such
/// as a default, has none.
pub(super) fn constraint_names(table: &Table<'_>) -> Vec<Option<String>> {
    let positions = Positions::of(table);
    let declared = table
        .constraints
        .iter()
        .filter_map(|constraint| constraint.name.as_ref());
    let mut taken: HashSet<_> = declared
        .map(|name| name.text.to_ascii_lowercase())
        .collect();
    let mut repeats = HashMap::<String, usize>::default();
    let name = |constraint: &Constraint<'_>| {
        let label = match constraint.rule {
            Rule::PrimaryKey(_) => "pkey",
            Rule::Unique(_) => "key",
            Rule::ForeignKey(_) => "fkey",
            Rule::Check(_) => "check",
            Rule::NotNull => "not_null",
            _ => return None,
        };
        if let Some(name) = &constraint.name {
            return Some(name.text.to_string());
        }
        let mut columns = positions.columns(table, constraint);
        if label == "pkey" || label == "check" && columns.len() > 1 {
            columns.clear();
        }
        let columns: Vec<_> = (columns
            .iter()
            .map(|&column| &*table.columns[column].name.text))
        .collect();
        let mut name = default_name(table.name(), &columns, label);
        let number = repeats.entry(name.clone()).or_default();
        while !taken.insert(name.to_ascii_lowercase()) {
            *number += 1;
            name = default_name(table.name(), &columns, &format!("{label}{number}"));
        }
        Some(name)
    };
    table.constraints.iter().map(name).collect()
}

/// The positions of the columns that each constraint is about.
pub(super) fn constraint_columns(table: &Table<'_>) -> Vec<Vec<usize>> {
    let positions = Positions::of(table);
    (table
        .constraints
        .iter()
        .map(|constraint| positions.columns(table, constraint)))
    .collect()
}
