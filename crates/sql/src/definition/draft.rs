//! Edits a table's definition, action by action, and keeps track of where each column's values will come from.
//!
//! An edit replaces the least text that it can, so the rest of a definition keeps its spelling and its comments.

use std::collections::{BTreeMap, BTreeSet};

use super::change::{ColumnChange, NewColumn};
use super::identity::{add_identity, counted_column, drop_identity, is_serial, set_type};
use super::{Constraint, Rule, Span, Table};
use crate::{Code, Error, Kind, Result, quote_name, tokens};

pub type Edits = Vec<(Span, String)>;

/// The definition that a table is going to have.
pub struct Draft {
    sql: String,
    sources: BTreeMap<String, Source>,
}

/// Where a column's values come from, if not from the old column of that name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// An expression over the old row.
    Expression(String),
    /// The column is a new key, and takes the rowids.
    Rowid,
    /// The old column, where a NULL gets the next id.
    Numbered,
}

impl Draft {
    pub fn new(sql: &str) -> Self {
        Self {
            sql: sql.to_owned(),
            sources: BTreeMap::new(),
        }
    }

    pub fn sql(&self) -> &str {
        &self.sql
    }

    pub fn table(&self) -> Result<Table<'_>> {
        Table::parse(&self.sql)
    }

    pub fn source(&self, column: &str) -> Option<&Source> {
        self.sources.get(&column.to_ascii_lowercase())
    }

    pub fn has_sources(&self) -> bool {
        !self.sources.is_empty()
    }

    fn edit(&mut self, edits: impl FnOnce(&Table<'_>) -> Result<Edits>) -> Result<()> {
        self.sql = apply(&self.sql, edits(&self.table()?)?);
        Ok(())
    }

    /// `sql` is the statement that `new` is a part of.
    pub fn add_column(&mut self, sql: &str, new: &NewColumn<'_>) -> Result<()> {
        let name = &new.column.name.text;
        let is_key = new.has(|rule| matches!(rule, Rule::PrimaryKey(_)));
        self.edit(|table| {
            if table.position(name).is_some() {
                return Err(Error::new(
                    Code::DuplicateColumn,
                    format!("duplicate column name: {name}"),
                ));
            }
            check_names_are_free(table, &new.constraints)?;
            let end = end_of_column(table, table.columns.len().saturating_sub(1));
            Ok(vec![(
                end..end,
                format!(", {}", &sql[new.column.span.clone()]),
            )])
        })?;
        let table = self.table()?;
        let column = column_named(&table, name)?;
        let source = match table.default(column) {
            None if table.rowid_column() == Some(column) => Source::Rowid,
            default => Source::Expression(default.map_or("NULL".to_owned(), default_as_expression)),
        };
        self.sources.insert(name.to_ascii_lowercase(), source);
        match is_key {
            true => self.edit(|table| Ok(forbid_null(table, column))),
            false => Ok(()),
        }
    }

    pub fn add_constraint(&mut self, sql: &str, new: &Constraint<'_>) -> Result<()> {
        self.edit(|table| {
            check_names_are_free(table, std::slice::from_ref(new))?;
            let mut edits = Edits::new();
            for name in new.key_columns() {
                let column = column_named(table, &name.text)?;
                if matches!(new.rule, Rule::PrimaryKey(_)) {
                    edits.extend(forbid_null(table, column));
                }
            }
            edits.dedup();
            let end = table.body.end;
            edits.push((end..end, format!(", {}", &sql[new.span.clone()])));
            Ok(edits)
        })?;
        let table = self.table()?;
        match (&new.rule, &new.key_columns()[..]) {
            (Rule::PrimaryKey(_), [name]) if !table.without_rowid => {
                let serial = table
                    .position(&name.text)
                    .filter(|&column| is_serial(&table, column));
                serial.map_or(Ok(()), |column| self.count(column, false))
            }
            _ => Ok(()),
        }
    }

    /// Makes a column take the next id.
    fn count(&mut self, column: usize, always: bool) -> Result<()> {
        let name = self.table()?.columns[column].name.text.to_ascii_lowercase();
        self.edit(|table| add_identity(table, column, always))?;
        // Another action of the statement may have added the column, or given it values.
        let source = self.sources.entry(name).or_insert(Source::Numbered);
        if *source == Source::Expression("NULL".to_owned()) {
            *source = Source::Rowid;
        }
        Ok(())
    }

    /// Drops the constraint at this position of [`Table::constraints`].
    pub fn drop_constraint(&mut self, position: usize) -> Result<()> {
        let table = self.table()?;
        let mut names = table.constraint_names();
        names.remove(position);
        // A column that was a key goes on refusing NULL.
        let not_null: Vec<_> = match table.constraints[position].rule {
            Rule::PrimaryKey(_) => (0..table.columns.len())
                .filter(|&column| table.is_not_null(column))
                .collect(),
            _ => Vec::new(),
        };
        let counted =
            counted_column(&table).filter(|column| not_null.contains(column) && !table.strict);
        self.edit(|table| {
            let serial = counted.map(|column| write_type(table, column, "bigserial"));
            Ok(remove(table, position).into_iter().chain(serial).collect())
        })?;
        // The names that are made up are numbered, and those of the others must not move.
        self.edit(|table| {
            let named = table
                .constraints
                .iter()
                .zip(table.constraint_names())
                .zip(names);
            let moved = named.filter(|((_, now), before)| now != before);
            Ok(moved
                .filter_map(|((constraint, _), before)| Some(give_name(constraint, &before?)))
                .collect())
        })?;
        self.edit(|table| {
            Ok(not_null
                .iter()
                .flat_map(|&column| forbid_null(table, column))
                .collect())
        })
    }

    pub fn rename_constraint(&mut self, position: usize, to: &str) -> Result<()> {
        self.edit(|table| match table.constraint_named(to) {
            Some(other) if other != position => Err(duplicate_constraint(to)),
            _ => Ok(vec![give_name(&table.constraints[position], to)]),
        })
    }

    pub fn set_comment(&mut self, column: Option<&str>, text: &str) -> Result<()> {
        self.edit(|table| {
            let column = column.map(|name| column_named(table, name)).transpose()?;
            if column.is_some_and(|column| table.declared_type(column).is_empty()) {
                return Err(Error::unsupported(
                    "a column without a type cannot have a comment",
                ));
            }
            Ok(vec![super::comment::write(table, column, text)])
        })
    }

    pub fn alter_column(&mut self, sql: &str, name: &str, change: &ColumnChange<'_>) -> Result<()> {
        let table = Table::parse(&self.sql)?;
        let column = column_named(&table, name)?;
        let is_generated = table.generated(column).is_some();
        let end = end_of_column(&table, column);
        let append = |text: String| vec![(end..end, format!(" {text}"))];
        let without = |is_it: fn(&Rule<'_>) -> bool| remove_from_column(&table, column, is_it);
        let mut source = None;
        let edits = match change {
            ColumnChange::Type { using: Some(_), .. } if is_generated => {
                return Err(invalid(format!(
                    "column \"{name}\" is generated, so its new type takes no USING"
                )));
            }
            ColumnChange::SetExpression(_) | ColumnChange::DropExpression if !is_generated => {
                return Err(invalid(format!(
                    "column \"{name}\" is not a generated column"
                )));
            }
            ColumnChange::Type {
                declared,
                collation,
                using,
                ..
            } => {
                source = using
                    .clone()
                    .map(|using| Source::Expression(sql[using].to_owned()));
                let mut edits = set_type(&table, column, &sql[declared.clone()]);
                if let Some(collation) = collation {
                    edits.extend(without(|rule| matches!(rule, Rule::Collate(_))));
                    edits.extend(append(format!("COLLATE {}", &sql[collation.span()])));
                }
                edits
            }
            ColumnChange::SetDefault(value)
                if table.rowid_column() == Some(column)
                    && !sql[value.clone()].eq_ignore_ascii_case("NULL") =>
            {
                return Err(invalid(format!(
                    "column \"{name}\" is an INTEGER PRIMARY KEY, which takes the next id and never a default"
                )));
            }
            ColumnChange::SetDefault(value) => {
                let default = append(format!("DEFAULT {}", as_default(&sql[value.clone()])));
                [without(|rule| matches!(rule, Rule::Default(_))), default].concat()
            }
            ColumnChange::DropDefault
                if is_serial(&table, column) && table.default(column).is_none() =>
            {
                drop_identity(&table, column, "bigint")
            }
            ColumnChange::DropDefault => without(|rule| matches!(rule, Rule::Default(_))),
            ColumnChange::SetNotNull(constraint)
                if table.declares_not_null(column)
                    && tokens(&sql[constraint.clone()]).count() == 2 =>
            {
                Edits::new()
            }
            ColumnChange::SetNotNull(constraint) => {
                let old = without(|rule| matches!(rule, Rule::NotNull | Rule::Null));
                [old, append(sql[constraint.clone()].to_owned())].concat()
            }
            ColumnChange::DropNotNull => without(|rule| matches!(rule, Rule::NotNull)),
            ColumnChange::SetExpression(new) => (table.constraints_on(column).iter())
                .filter_map(|constraint| match &constraint.rule {
                    Rule::Generated { expression, .. } => {
                        Some((expression.clone(), sql[new.clone()].to_owned()))
                    }
                    _ => None,
                })
                .collect(),
            ColumnChange::DropExpression => without(|rule| matches!(rule, Rule::Generated { .. })),
            ColumnChange::AddIdentity {
                options: Some(options),
                ..
            } if !options.is_empty() => {
                return Err(Error::unsupported(
                    "an identity takes no options here; set its first id with RESTART WITH",
                ));
            }
            ColumnChange::AddIdentity { always, .. } => {
                return self.count(column, *always);
            }
            ColumnChange::DropIdentity { .. }
                if table.rowid_column() == Some(column) || is_serial(&table, column) =>
            {
                drop_identity(&table, column, if table.strict { "int" } else { "bigint" })
            }
            ColumnChange::DropIdentity { if_exists: true } => Edits::new(),
            ColumnChange::DropIdentity { .. } => {
                return Err(invalid(format!(
                    "column \"{name}\" is not an identity column"
                )));
            }
            ColumnChange::Restart(_) => Edits::new(),
            ColumnChange::Replace(new) => replace_column(&table, column, sql, new)?,
        };
        self.sql = apply(&self.sql, edits);
        if let Some(source) = source
            && self
                .sources
                .insert(name.to_ascii_lowercase(), source)
                .is_some()
        {
            return Err(Error::unsupported(format!(
                "one ALTER TABLE cannot give column \"{name}\" its values twice"
            )));
        }
        Ok(())
    }
}

/// The definition of `table` under another name, which its checks may use too.
pub fn renamed(table: &Table<'_>, qualified_name: &str, name: &str) -> String {
    let mut edits = vec![(table.header.name.span(), qualified_name.to_owned())];
    for constraint in &table.constraints {
        let Rule::Check(check) = &constraint.rule else {
            continue;
        };
        let parts: Vec<_> = tokens(table.text(check)).collect();
        for (index, part) in parts.iter().enumerate() {
            let is_dot = |after: usize| parts.get(index + after).is_some_and(|token| token.is("."));
            if is_dot(1) && !is_dot(3) && part.unquoted().eq_ignore_ascii_case(table.name()) {
                edits.push((
                    check.start + part.start..check.start + part.end(),
                    name.to_owned(),
                ));
            }
        }
    }
    apply(table.sql, edits)
}

/// Edits that start at the same place apply in their order.
pub fn apply(sql: &str, mut edits: Edits) -> String {
    edits.sort_by_key(|(span, _)| (span.start, span.end));
    let (mut edited, mut copied) = (String::new(), 0);
    for (span, text) in edits {
        edited += &sql[copied..span.start.max(copied)];
        edited += &text;
        copied = copied.max(span.end);
    }
    edited + &sql[copied..]
}

fn invalid(message: String) -> Error {
    Error::new(Code::InvalidDefinition, message)
}

fn duplicate_constraint(name: &str) -> Error {
    Error::new(
        Code::DuplicateObject,
        format!("constraint {name} already exists"),
    )
}

pub fn column_named(table: &Table<'_>, name: &str) -> Result<usize> {
    (table.position(name))
        .ok_or_else(|| Error::new(Code::UndefinedColumn, format!("no such column: \"{name}\"")))
}

fn check_names_are_free(table: &Table<'_>, new: &[Constraint<'_>]) -> Result<()> {
    let names = table.constraint_names().into_iter().flatten();
    let taken = BTreeSet::from_iter(names.map(|name| name.to_ascii_lowercase()));
    let mut declared = new.iter().filter_map(|constraint| constraint.name.as_ref());
    match declared.find(|name| taken.contains(&name.text.to_ascii_lowercase())) {
        Some(name) => Err(duplicate_constraint(&name.text)),
        None => Ok(()),
    }
}

fn give_name(constraint: &Constraint<'_>, name: &str) -> (Span, String) {
    match &constraint.name {
        Some(old) => (old.span.clone(), quote_name(name)),
        None => (
            constraint.span.start..constraint.span.start,
            format!("CONSTRAINT {} ", quote_name(name)),
        ),
    }
}

fn end_of_column(table: &Table<'_>, column: usize) -> usize {
    table
        .columns
        .get(column)
        .map_or(table.body.end, |column| column.span.end)
}

pub(super) fn forbid_null(table: &Table<'_>, column: usize) -> Edits {
    let end = end_of_column(table, column);
    match table.declares_not_null(column) {
        true => Edits::new(),
        false => vec![(end..end, " NOT NULL".to_owned())],
    }
}

/// Removes a constraint with the space before it, and with its comma if it has one to itself. Comments stay.
fn remove(table: &Table<'_>, position: usize) -> Edits {
    let span = table.constraints[position].span.clone();
    let ends = (table
        .columns
        .iter()
        .flat_map(|column| [column.declared_type.end, column.span.end]))
    .chain(
        table
            .constraints
            .iter()
            .map(|constraint| constraint.span.end),
    );
    let previous = ends
        .filter(|&end| end <= span.start)
        .max()
        .unwrap_or(span.start);
    let gap = &table.sql[previous..span.start];
    let is_last_of_item = tokens(&table.sql[span.end..])
        .next()
        .is_none_or(|next| next.is_any(&[",", ")"]));
    let touches_next = !table.sql[span.end..]
        .starts_with(|next: char| next.is_whitespace() || ",)".contains(next));
    let filler = if touches_next { " " } else { "" }.to_owned();
    let comma = tokens(gap)
        .next()
        .map(|comma| previous + comma.start..previous + comma.end());
    match comma {
        Some(_) if !is_last_of_item => vec![(span, filler)],
        _ if gap
            .trim_matches(|space: char| space.is_whitespace() || space == ',')
            .is_empty() =>
        {
            vec![(previous..span.end, filler)]
        }
        comma => comma
            .into_iter()
            .chain([span])
            .map(|span| (span, filler.clone()))
            .collect(),
    }
}

fn remove_from_column(
    table: &Table<'_>,
    column: usize,
    is_it: impl Fn(&Rule<'_>) -> bool,
) -> Edits {
    let positions = table.columns[column].constraints.clone();
    let found = positions.filter(|&position| is_it(&table.constraints[position].rule));
    found.flat_map(|position| remove(table, position)).collect()
}

pub(super) fn write_type(table: &Table<'_>, column: usize, declared: &str) -> (Span, String) {
    let column = &table.columns[column];
    let space = |is_needed| if is_needed { " " } else { "" };
    let before = space(column.declared_type.start == column.name.span.end);
    let after = space(table.sql[column.declared_type.end..].starts_with(char::is_alphabetic));
    (
        column.declared_type.clone(),
        format!("{before}{declared}{after}"),
    )
}

/// libSQL changes no key this way, so its clients leave the column's keys out of the new definition.
fn replace_column(
    table: &Table<'_>,
    column: usize,
    sql: &str,
    new: &NewColumn<'_>,
) -> Result<Edits> {
    let old = &table.columns[column];
    if !new.column.name.is(&old.name.text) {
        return Err(Error::unsupported(
            "ALTER COLUMN … TO cannot rename a column; use RENAME COLUMN",
        ));
    }
    let mut text = sql[new.column.span.clone()].to_owned();
    for constraint in table.constraints_on(column) {
        let is_key = matches!(constraint.rule, Rule::PrimaryKey(_) | Rule::Unique(_));
        if is_key
            && !new.has(|rule| {
                std::mem::discriminant(rule) == std::mem::discriminant(&constraint.rule)
            })
        {
            text = format!("{text} {}", table.text(&constraint.span));
        }
    }
    Ok(vec![(old.span.clone(), text)])
}

/// After `DEFAULT`, SQLite needs brackets around anything but a literal.
pub fn as_default(expression: &str) -> String {
    let mut cursor = super::cursor::Cursor::new(crate::Reader::new(expression));
    if (cursor.take_word("-") || cursor.take_word("+"))
        && cursor
            .upcoming()
            .is_some_and(|token| token.kind != Kind::Number)
    {
        return format!("({expression})");
    }
    match !cursor.sees(&["CASE"]) && cursor.pass_one().is_ok() && cursor.is_empty() {
        true => expression.to_owned(),
        false => format!("({expression})"),
    }
}

/// SQLite takes a bare name after `DEFAULT` for a string.
pub fn default_as_expression(default: &str) -> String {
    const KEYWORDS: [&str; 6] = [
        "NULL",
        "TRUE",
        "FALSE",
        "CURRENT_TIME",
        "CURRENT_DATE",
        "CURRENT_TIMESTAMP",
    ];
    match tokens(default).next() {
        Some(name)
            if matches!(name.kind, Kind::Word | Kind::QuotedName) && !name.is_any(&KEYWORDS) =>
        {
            crate::quote_text(&name.unquoted())
        }
        _ => default.to_owned(),
    }
}
