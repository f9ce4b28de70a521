//! The parts of a table that `CREATE TABLE` and `ALTER TABLE` share: types, defaults and constraints.

use super::rewrite::{Rewrite, refusal};
use crate::definition::{Column, Constraint, Name, QualifiedName, Rule, Span, as_default};
use crate::postgres::bind::{Field, Source};
use crate::postgres::rules;
use crate::{Kind, Result, Token, postgres_tokens};

/// A type's name as SQLite can parse it, which is words and then at most one bracket.
pub fn declared_type(sql: &str, span: &Span) -> Result<String> {
    let written = &sql[span.clone()];
    let mut parts = Vec::from_iter(postgres_tokens(written));
    if parts.get(1).is_some_and(|dot| dot.is(".")) {
        parts.drain(..2);
    }
    let Some(first) = parts.first() else {
        return Ok(written.to_owned());
    };
    if first.is("INTERVAL") && parts.iter().any(|part| part.is("TO")) {
        let error = refusal(
            "an interval with fields",
            "Declare the column as a plain interval.",
        );
        return Err(error.at(span.start));
    }
    let is_array = |part: &Token<'_>| part.is("ARRAY") || part.text.starts_with('[');
    let words = || {
        Vec::from_iter(
            parts
                .iter()
                .take_while(|part| !is_array(part))
                .filter(|part| part.kind == Kind::Word)
                .map(|word| word.text),
        )
        .join(" ")
    };
    let bracket = parts
        .iter()
        .position(|part| part.is("("))
        .zip(parts.iter().position(|part| part.is(")")));
    let is_bracket_last = bracket.is_none_or(|(_, close)| close + 1 == parts.len());
    Ok(match bracket {
        _ if parts[1..]
            .iter()
            .any(|part| part.is("ARRAY") || is_array(part) && !is_bracket_last) =>
        {
            format!("{}[]", words())
        }
        Some((open, close))
            if !is_bracket_last
                && open < close
                && parts[close + 1].is_any(&["WITH", "WITHOUT"]) =>
        {
            format!(
                "{}{}",
                words(),
                &written[parts[open].start..parts[close].end()]
            )
        }
        _ => written[first.start..].to_owned(),
    })
}

/// A column that is being defined, as its checks and its default see it.
pub fn field(sql: &str, table: &str, name: &Name<'_>, declared: &Span) -> Result<Field> {
    Ok(Field::declared(
        table,
        &name.text,
        &declared_type(sql, declared)?,
    ))
}

/// Translates a column's type and constraints. `table` has the column.
pub fn column(
    rewrite: &mut Rewrite<'_, '_>,
    column: &Column<'_>,
    constraints: &[Constraint<'_>],
    table: &Source,
) -> Result<()> {
    let declared = declared_type(rewrite.sql, &column.declared_type)?;
    rewrite.replace(&column.declared_type, declared);
    let own = field(
        rewrite.sql,
        &table.name,
        &column.name,
        &column.declared_type,
    )?;
    constraints
        .iter()
        .try_for_each(|one| constraint(rewrite, one, Some(&own), table))
}

pub fn constraint(
    rewrite: &mut Rewrite<'_, '_>,
    constraint: &Constraint<'_>,
    column: Option<&Field>,
    table: &Source,
) -> Result<()> {
    let sources = std::slice::from_ref(table);
    match (&constraint.rule, column) {
        (Rule::Check(check), _) => rewrite.condition(check, sources)?,
        (Rule::PrimaryKey(key) | Rule::Unique(key), _) => key_options(rewrite, &key.options)?,
        (Rule::ForeignKey(key), _) => rewrite.unqualify(&key.parent),
        (Rule::Collate(name), _) => collation(rewrite, name),
        (Rule::Default(value), _) => default(rewrite, value, column)?,
        (Rule::Generated { expression, .. }, _) => {
            stored_value(rewrite, expression, column, sources)?;
            rewrite.adopt(expression);
        }
        _ => {}
    }
    Ok(())
}

/// Removes the options of a key or an index that change only how fast it is, and refuses the others.
pub fn key_options(rewrite: &mut Rewrite<'_, '_>, options: &[Span]) -> Result<()> {
    for option in options {
        let error = match Vec::from_iter(postgres_tokens(rewrite.source(option)).take(2))[..] {
            [nulls, not] if nulls.is("NULLS") && not.is("NOT") => refusal(
                "NULLS NOT DISTINCT",
                "Make a unique index on an expression that is never NULL, such as coalesce(a, '').",
            ),
            [first, ..] if first.is("DEFERRABLE") => {
                refusal("a deferrable key", "Only a foreign key can be deferred.")
            }
            _ => {
                rewrite.remove(option);
                continue;
            }
        };
        return Err(error.at(option.start));
    }
    Ok(())
}

/// The database's own collation compares bytes, as `"C"` does.
pub fn collation(rewrite: &mut Rewrite<'_, '_>, name: &QualifiedName<'_>) {
    if ["C", "POSIX", "default", "ucs_basic"]
        .iter()
        .any(|known| name.name.is(known))
    {
        rewrite.replace(&name.span(), "BINARY");
    }
}

pub fn stored_value(
    rewrite: &mut Rewrite<'_, '_>,
    span: &Span,
    column: Option<&Field>,
    sources: &[Source],
) -> Result<()> {
    let value = rewrite.bind(span, sources)?;
    column.map_or(Ok(()), |column| {
        rules::store(&mut rewrite.binder.emitter, &value, &column.value)
    })
}

pub fn default(rewrite: &mut Rewrite<'_, '_>, span: &Span, column: Option<&Field>) -> Result<()> {
    let written = rewrite.source(span);
    let parts = Vec::from_iter(postgres_tokens(written));
    if parts
        .windows(2)
        .any(|call| call[0].is("nextval") && call[1].is("("))
    {
        return Err(super::commands::no_sequences().at(span.start));
    }
    // SQLite takes a lone name for a string, which these are not meant as.
    const NOT_STRINGS: [&str; 7] = [
        "LOCALTIME",
        "LOCALTIMESTAMP",
        "CURRENT_USER",
        "SESSION_USER",
        "CURRENT_SCHEMA",
        "TRUE",
        "FALSE",
    ];
    if let [name] = parts[..]
        && matches!(name.kind, Kind::Word | Kind::QuotedName)
        && !name.is_any(&NOT_STRINGS)
        && !name.is_any(&["CURRENT_TIMESTAMP", "CURRENT_DATE", "CURRENT_TIME"])
    {
        return Ok(());
    }
    stored_value(rewrite, span, column, &[])?;
    let sql = as_default(&rewrite.bound_text(span));
    if sql != written && sql.starts_with('(') {
        // SQLite would not notice an unknown function until a row needed the default.
        rewrite.after.push(format!("SELECT {sql} LIMIT 0"));
    }
    // `DEFAULT'a'` must not become one word.
    let space = if sql != written && rewrite.sql[..span.start].ends_with(char::is_alphabetic) {
        " "
    } else {
        ""
    };
    rewrite.replace(span, format!("{space}{sql}"));
    Ok(())
}
