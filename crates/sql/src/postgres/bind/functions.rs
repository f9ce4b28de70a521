//! Binds calls, and joins in the rows of set-returning functions.
//!
//! SQLite lets only a table-valued function use the tables to its left, so such rows come from `json_each`.

use super::Binder;
use super::expression::{self, condition, expression, expressions, make_canonical};
use super::first_rows::Survey;
use super::scope::{Field, Role, Scope, Source, strict_name};
use crate::postgres::emit::{Member, Origin, Typed};
use crate::postgres::rules::{self, RowSource, Rows, ask};
use crate::postgres::{Type, catalog};
use crate::syntax::{Call, Expr, Name, Span, Table};
use crate::{Code, Error, Result, quote_text};

/// The set-returning calls of one select list. Their rows advance together, as in PostgreSQL.
#[derive(Default)]
pub struct SetCalls {
    /// The alias of their rows, once there is a call.
    alias: Option<String>,
    sources: Vec<RowSource>,
}

impl SetCalls {
    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    /// What must be added to the `FROM` clause.
    pub fn into_table(self) -> Result<Option<String>> {
        let Some(alias) = self.alias else {
            return Ok(None);
        };
        Ok(Some(format!("{} AS {alias}", zipped(self.sources)?)))
    }
}

/// A table whose `value` is a JSON array with an element from each source.
fn zipped(sources: Vec<RowSource>) -> Result<String> {
    let array = |source| match source {
        RowSource::Elements(array) => array,
        RowSource::Query(query) => format!("(SELECT json_group_array(value) FROM ({query}))"),
    };
    Ok(match <[_; 1]>::try_from(sources) {
        Ok([RowSource::Query(query)]) => {
            format!("(SELECT key, json_array(value) AS value FROM ({query}))")
        }
        Ok(only) => format!("json_each(pg_zip({}))", only.map(array).concat()),
        Err(sources) => format!(
            "json_each(pg_zip({}))",
            Vec::from_iter(sources.into_iter().map(array)).join(", ")
        ),
    })
}

pub fn call(
    binder: &mut Binder<'_>,
    span: Span,
    syntax: &Call<'_>,
    scope: &Scope<'_>,
) -> Result<Typed> {
    // An aggregate depends on its rows, even with no column among its arguments.
    binder.column_count +=
        usize::from(syntax.arguments.is_empty() && rules::is_builtin(&syntax.name));
    let mut arguments = expressions(binder, &syntax.arguments, scope)?;
    Survey::note_call(binder, syntax, &arguments);
    arguments.iter_mut().for_each(catalog::show_members);
    if syntax.is_distinct {
        arguments = arguments
            .iter()
            .map(|argument| make_canonical(binder, argument))
            .collect::<Result<_>>()?;
    }
    expression::order(binder, &syntax.order, scope)?;
    condition(binder, syntax.filter.as_ref(), scope)?;
    if let Some(window) = &syntax.window {
        expression::window(binder, window, scope)?;
    }
    if binder.set_calls.is_some()
        && let Some(rows) = ask(&mut binder.emitter, |family, emitter| {
            family.rows(emitter, &syntax.name, &arguments)
        })?
    {
        return set_call(binder, span, rows);
    }
    rules::call(
        &mut binder.emitter,
        rules::Call {
            span,
            arguments,
            syntax,
        },
    )
}

fn set_call(binder: &mut Binder<'_>, span: Span, rows: Rows) -> Result<Typed> {
    binder.emitter.require_direct(span)?;
    let calls = binder.set_calls.get_or_insert_default();
    let alias = calls.alias.get_or_insert_with(|| binder.emitter.new_name());
    let (element, index) = (
        format!("({alias}.value ->> {})", calls.sources.len()),
        format!("{alias}.key"),
    );
    calls.sources.push(rows.source);
    binder.column_count += 1;
    if let [only] = &rows.columns[..] {
        return Ok(binder.emitter.replace(
            span,
            format!("({})", (only.sql)(&element, &index)),
            only.kind,
        ));
    }
    let (mut pairs, mut members) = (Vec::new(), Vec::new());
    for column in &rows.columns {
        let name = column.name.unwrap_or_default();
        // Joining an empty text keeps a JSON value from being nested as JSON.
        let as_text = if column.kind.is_some_and(Type::is_json) {
            " || ''"
        } else {
            ""
        };
        pairs.push(format!(
            "{}, ({}){as_text}",
            quote_text(name),
            (column.sql)(&element, &index)
        ));
        members.push(Member {
            name: name.to_owned(),
            sql: quote_text(name),
            value: Typed::new(span, column.kind),
        });
    }
    let record = binder
        .emitter
        .replace(span, format!("json_object({})", pairs.join(", ")), None);
    Ok(Typed {
        origin: Origin::Record(members.into()),
        ..record
    })
}

/// Binds `(record).name`.
pub fn field(
    binder: &mut Binder<'_>,
    span: Span,
    record: &Expr<'_>,
    name: Name<'_>,
    scope: &Scope<'_>,
) -> Result<Typed> {
    let record = expression(binder, record, scope)?;
    if let Origin::Record(members) | Origin::Row(members, _) = &record.origin
        && let Some(member) = members
            .iter()
            .find(|member| member.name.eq_ignore_ascii_case(&name.text()))
    {
        let sql = match record.origin {
            Origin::Row(..) => member.sql.clone(),
            _ => format!("({} ->> {})", binder.emitter.sql(&record), member.sql),
        };
        binder.emitter.edit(span, sql);
        return Ok(Typed {
            span,
            ..member.value.clone()
        });
    }
    let message = format!(
        "could not identify column \"{}\" in the record",
        name.text()
    );
    Err(Error::new(Code::UndefinedColumn, message).at(name.span().start))
}

/// Binds a set-returning function in `FROM`. Gives `None` for one of SQLite's own table-valued functions.
pub fn table(
    binder: &mut Binder<'_>,
    table: &Table<'_>,
    name: &str,
    arguments: &[Typed],
    has_ordinality: bool,
    is_lateral: bool,
) -> Result<Option<Source>> {
    let mut sets = Vec::new();
    for arguments in arguments
        .chunks(if name == "unnest" {
            1
        } else {
            arguments.len().max(1)
        })
        .chain(arguments.is_empty().then_some(arguments))
    {
        match ask(&mut binder.emitter, |family, emitter| {
            family.rows(emitter, name, arguments)
        })? {
            Some(rows) => sets.push(rows),
            None => return Ok(None),
        }
    }
    let (alias, is_zipped) = (binder.emitter.new_name(), sets.len() > 1);
    let visible_name = table
        .alias
        .map_or(name.to_owned(), |alias| alias.text().into_owned());
    let (index, mut fields, mut sources) = (format!("{alias}.key"), Vec::new(), Vec::new());
    let mut add = |name: &str, kind, sql| {
        let name = table
            .column_names
            .get(fields.len())
            .map_or(name.to_owned(), |name| name.text().into_owned());
        fields.push(Field {
            sql: Some(format!("({sql})")),
            ..Field::new(name, Typed::new(Span::default(), kind).as_column())
        });
    };
    for (position, rows) in sets.into_iter().enumerate() {
        let element = if is_zipped {
            format!("({alias}.value ->> {position})")
        } else {
            format!("{alias}.value")
        };
        for column in rows.columns {
            // SQLite's own `generate_series` calls its column `value`.
            let is_sqlites = name == "generate_series" && table.alias.is_none();
            add(
                column
                    .name
                    .unwrap_or(if is_sqlites { "value" } else { &visible_name }),
                column.kind,
                (column.sql)(&element, &index),
            );
        }
        sources.push(rows.source);
    }
    if has_ordinality {
        add("ordinality", Some(Type::Int8), format!("{index} + 1"));
    }
    let rows = match <[_; 1]>::try_from(sources) {
        Ok([RowSource::Elements(array)]) => format!("json_each({array})"),
        Ok([RowSource::Query(query)]) => format!("({query})"),
        Err(sources) => zipped(sources)?,
    };
    if rows.contains("pg_") {
        binder.emitter.require_direct(table.span)?;
    }
    binder.has_json_each |= is_lateral;
    if is_lateral {
        binder
            .emitter
            .edit(table.span, format!("{rows} AS {alias}"));
    } else {
        let named = |field: &mut Field| {
            format!(
                "{} AS {}",
                field.sql.take().unwrap_or_default(),
                strict_name(&field.name)
            )
        };
        let list = Vec::from_iter(fields.iter_mut().map(named)).join(", ");
        binder.emitter.edit(
            table.span,
            format!(
                "(SELECT {list} FROM {rows} AS {alias}) AS {}",
                strict_name(&visible_name)
            ),
        );
    }
    let mut source = Source::new(visible_name, fields.into());
    // The alias of a function with one column stands for that column, whatever the column's name.
    if let [only] = &source.fields[..]
        && !only.is_named(&source.name)
    {
        let alias = Field {
            role: Role::Hidden,
            sql: Some(source.qualified(only)),
            ..Field::new(source.name.clone(), only.value.clone())
        };
        source.fields = [only.clone(), alias].into();
    }
    Ok(Some(source))
}
