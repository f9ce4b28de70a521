//! `CREATE TABLE`.

use super::column;
use super::identity::Identity;
use super::rewrite::{Rewrite, refusal};
use crate::definition::{
    Constraint, Cursor, Name, QualifiedName, Span, Table, add_identity, apply,
};
use crate::postgres::Type;
use crate::postgres::bind::{self, Field, Scope, Source, Use};
use crate::postgres::emit::{Given, Parameters, Target};
use crate::syntax::{self, Parser};
use crate::{Code, Error, Reader, Result, postgres_tokens, quote_name};

pub fn create(rewrite: &mut Rewrite<'_, '_>, table: &Table<'_>) -> Result<()> {
    rewrite.header(&table.header);
    if table.module.is_some() {
        return Ok(());
    }
    rewrite.translation.tag = Some("CREATE TABLE");
    options(rewrite, &table.options)?;
    let fields = (table.columns.iter())
        .map(|own| column::field(table.sql, table.name(), &own.name, &own.declared_type));
    let source = Source::new(table.name().to_owned(), fields.collect::<Result<_>>()?);
    for (position, own) in table.columns.iter().enumerate() {
        refuse_like(rewrite, &own.name, &own.declared_type)?;
        let constraints = table.constraints_on(position);
        let Some(identity) = Identity::take(rewrite, own, constraints)? else {
            column::column(rewrite, own, constraints, &source)?;
            continue;
        };
        let edits = add_identity(table, position, identity.always)
            .map_err(|error| error.at(own.span.start))?;
        rewrite.edits.extend(edits);
        for constraint in constraints {
            column::constraint(rewrite, constraint, None, &source)?;
        }
        if let Some(restart) = identity.restart(&own.name.text)
            && !rewrite.exists(rewrite.home(&table.header), table.name())?
        {
            rewrite.after.push(format!(
                "ALTER TABLE {} {restart}",
                rewrite.created_name(&table.header)
            ));
        }
    }
    let mut of_table = table
        .constraints
        .iter()
        .filter(|constraint| constraint.column.is_none());
    of_table.try_for_each(|constraint| column::constraint(rewrite, constraint, None, &source))?;
    move_constraints_last(rewrite, table);
    Ok(())
}

/// PostgreSQL lets a table constraint stand among the columns, and SQLite only after them.
fn move_constraints_last(rewrite: &mut Rewrite<'_, '_>, table: &Table<'_>) {
    let last_column = table.columns.last().map_or(0, |column| column.span.start);
    let is_early = |constraint: &&Constraint<'_>| {
        constraint.column.is_none() && constraint.span.start < last_column
    };
    for Constraint { span, .. } in table.constraints.iter().filter(is_early) {
        let inside = rewrite
            .edits
            .extract_if(.., |(edited, _)| span.contains(&edited.start));
        let shifted =
            inside.map(|(edited, text)| (edited.start - span.start..edited.end - span.start, text));
        let moved = apply(table.text(span), shifted.collect());
        let comma = postgres_tokens(table.sql)
            .starting_at(span.end)
            .next()
            .filter(|next| next.is(","));
        rewrite.remove(&(span.start..comma.map_or(span.end, |comma| comma.end())));
        rewrite.insert(table.body.end, format!(", {moved}"));
    }
}

/// SQLite would read `LIKE other` as a column named "like".
fn refuse_like(rewrite: &mut Rewrite<'_, '_>, name: &Name<'_>, declared: &Span) -> Result<()> {
    if !rewrite.source(&name.span).eq_ignore_ascii_case("LIKE") {
        return Ok(());
    }
    let mut cursor = Cursor::new(Reader::over(
        postgres_tokens(&rewrite.sql[..declared.end]).starting_at(declared.start),
    ));
    let other: Option<QualifiedName<'_>> = cursor.qualified_name().ok();
    match other {
        Some(other) if rewrite.relation(&other)?.is_some() => {
            let hint = "Write CREATE TABLE … AS SELECT * FROM other WITH NO DATA, or copy the definition from sqlite_schema.";
            Err(refusal("CREATE TABLE … (LIKE …)", hint).at(name.span.start))
        }
        _ => Ok(()),
    }
}

/// Removes the options that only concern PostgreSQL's storage, and refuses those that would change the table's meaning.
fn options(rewrite: &mut Rewrite<'_, '_>, options: &Span) -> Result<()> {
    const IDLE: [&[&str]; 4] = [
        &["WITHOUT", "OIDS"],
        &["USING", "heap"],
        &["TABLESPACE", "pg_default"],
        &["ON", "COMMIT", "PRESERVE", "ROWS"],
    ];
    const REFUSED: [(&str, &str, &str); 3] = [
        (
            "INHERITS",
            "inheritance",
            "Repeat the parent's columns, and join the tables in a view with UNION ALL.",
        ),
        (
            "PARTITION",
            "partitioning",
            "Use one table, with an index on the key.",
        ),
        (
            "ON",
            "ON COMMIT",
            "Drop or empty the temporary table yourself.",
        ),
    ];
    let mut cursor = Cursor::new(Reader::over(
        postgres_tokens(&rewrite.sql[..options.end]).starting_at(options.start),
    ));
    while !cursor.is_empty() {
        let start = cursor.offset();
        if IDLE.iter().any(|words| cursor.takes(words))
            || cursor.take_word("WITH") && cursor.bracketed().is_ok()
        {
            rewrite.remove(&cursor.since(start));
        } else if let Some((_, what, hint)) = REFUSED.iter().find(|(word, ..)| cursor.sees(&[word]))
        {
            return Err(refusal(what, hint).at(start));
        } else {
            cursor.next();
        }
    }
    Ok(())
}

/// `CREATE TABLE … AS`. SQLite would keep only each column's affinity, so where that loses a type, the table is
/// defined first and filled afterwards.
pub fn from_query(rewrite: &mut Rewrite<'_, '_>, table: &Table<'_>, given: &[Given]) -> Result<()> {
    let Some(rest) = &table.query else {
        return Ok(());
    };
    rewrite.header(&table.header);
    rewrite.translation.tag = Some("CREATE TABLE");
    options(rewrite, &table.options)?;
    let (mut count, mut is_empty) = (0, false);
    let tree = rewrite.parse(rest, |parser: &mut Parser<'_>| {
        let tree = syntax::query(parser)?;
        count = parser.parameter_count();
        if parser.eat("WITH") {
            is_empty = parser.eat("NO");
            parser
                .eat("DATA")
                .then_some(())
                .ok_or_else(|| parser.unexpected())?;
        }
        Ok(tree)
    })?;
    rewrite.binder.emitter.parameters = Parameters::new(count, given);
    rewrite.binder.emitter.set_target(Target::Direct);
    let unbound = rewrite.binder.emitter.save(tree.span);
    let fields = bind::query(rewrite.binder, &tree, &Scope::default(), Use::Table)?;
    rewrite.translation.parameters = rewrite.binder.emitter.parameters.inferred();
    let query = |rewrite: &Rewrite<'_, '_>| {
        let sql = rewrite.binder.emitter.finish(tree.span)?;
        let sql = sql.unwrap_or_else(|| rewrite.binder.emitter.source(tree.span).to_owned());
        Result::Ok(if is_empty {
            format!("SELECT * FROM ({sql}) LIMIT 0")
        } else {
            sql
        })
    };
    let is_lost = |field: &Field| {
        field.value.foreign().is_some()
            || matches!(
                field.value.own.known(),
                Some(Type::Bool | Type::Int2 | Type::Int4)
            )
    };
    let is_there =
        table.header.if_not_exists && rewrite.exists(rewrite.home(&table.header), table.name())?;
    if table.columns.is_empty() && (is_there || !fields.iter().any(is_lost)) {
        rewrite.replace(rest, query(rewrite)?);
        return Ok(());
    }
    let columns = columns(table, &fields)?;
    let definitions = (columns.iter()).map(|(name, declared)| {
        format!("{} {declared}", quote_name(name))
            .trim_end()
            .to_owned()
    });
    let name_end = table.header.name.span().end;
    rewrite.edits.retain(|(span, _)| span.end <= name_end);
    rewrite.replace(
        &(name_end..rest.end),
        format!(" ({})", Vec::from_iter(definitions).join(", ")),
    );
    if is_there {
        return Ok(());
    }
    // A value that is computed may have another form than one that is stored.
    let targets = Vec::from_iter(
        columns
            .iter()
            .map(|(name, declared)| Field::declared(table.name(), name, declared)),
    );
    rewrite.binder.emitter.restore(&unbound);
    bind::query(
        rewrite.binder,
        &tree,
        &Scope::default(),
        Use::Stored(&Vec::from_iter(&targets)),
    )?;
    rewrite.translation.parameters = rewrite.binder.emitter.parameters.inferred();
    fill(rewrite, table, &query(rewrite)?)
}

fn fill(rewrite: &mut Rewrite<'_, '_>, table: &Table<'_>, query: &str) -> Result<()> {
    let (name, home) = (&table.header.name, rewrite.home(&table.header));
    // If the table has come into being meanwhile, it must not get the rows a second time.
    if let Some(words) =
        postgres_tokens(&rewrite.sql[..name.span().start]).find(|word| word.is("IF"))
    {
        rewrite.replace(&(words.start..name.span().start), "");
    }
    // A temporary table would hide the table of its name from its own query.
    if home == "temp" && rewrite.exists("main", table.name())? {
        rewrite.replace(&name.name.span, "dolerite_new");
        rewrite
            .after
            .push(format!("INSERT INTO temp.dolerite_new {query}"));
        rewrite.after.push(format!(
            "ALTER TABLE temp.dolerite_new RENAME TO {}",
            quote_name(table.name())
        ));
    } else {
        rewrite.after.push(format!(
            "INSERT INTO {} {query}",
            rewrite.created_name(&table.header)
        ));
    }
    Ok(())
}

/// The names and declared types of the columns that hold a query's result.
fn columns(table: &Table<'_>, fields: &[Field]) -> Result<Vec<(String, String)>> {
    let is_plain = table.columns.iter().all(|own| own.span == own.name.span);
    if !is_plain || table.columns.len() > fields.len() || !table.constraints.is_empty() {
        return Err(Error::new(
            Code::InvalidDefinition,
            "CREATE TABLE … AS takes only names, and at most one for each column of the query",
        ));
    }
    let definition = |(position, field): (usize, &Field)| {
        let name = table
            .columns
            .get(position)
            .map_or(&*field.name, |own| &own.name.text);
        let declared = match field.value.own.known() {
            Some(Type::Decimal(digits)) => match digits.scale {
                Some(scale) => format!(
                    "numeric({}, {scale})",
                    digits.precision.unwrap_or(38.max(scale.into()))
                ),
                None => "numeric".to_owned(),
            },
            Some(Type::Bytea) if field.value.is_native => "blob".to_owned(),
            Some(kind) if kind.is_text() => "text".to_owned(),
            Some(kind) if Type::from_declared(&kind.to_string()).is_some() => kind.to_string(),
            _ => String::new(),
        };
        (name.to_owned(), declared)
    };
    Ok(fields.iter().enumerate().map(definition).collect())
}
