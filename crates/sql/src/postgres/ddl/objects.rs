//! `CREATE INDEX`, `CREATE VIEW` and `CREATE TRIGGER`.

use super::column;
use super::rewrite::{Rewrite, refusal};
use crate::definition::{Header, Index, QualifiedName, Term, Trigger, View, default_name};
use crate::postgres::Type;
use crate::postgres::bind::{self, Scope, Source, Use};
use crate::postgres::emit::StoredColumn;
use crate::postgres::time::rules::{OFFSET_INDEX_PREFIX, WITH_OFFSET};
use crate::syntax::{self, Statement};
use crate::{Kind, Result, Row, postgres_tokens, quote_name};

pub fn index(rewrite: &mut Rewrite<'_, '_>, index: &Index<'_>) -> Result<()> {
    rewrite.header(&index.header);
    index.only.iter().for_each(|only| rewrite.remove(only));
    if let Some((clause, method)) = &index.method {
        if !["btree", "hash", "brin"]
            .iter()
            .any(|known| method.is(known))
        {
            let hint = "Every index is a b-tree. Index an expression such as (data ->> 'key'), or use FTS5 or an R-tree.";
            return Err(refusal(
                &format!(
                    "the index method {}",
                    crate::excerpt(method.text.as_bytes())
                ),
                hint,
            )
            .at(clause.start));
        }
        rewrite.remove(clause);
    }
    name_index(rewrite, index)?;
    let table = [Source::new(
        index.table.name.text.to_string(),
        rewrite.relation(&index.table)?.unwrap_or_default(),
    )];
    for term in &index.terms {
        index_term(rewrite, term, &table)?;
    }
    column::key_options(rewrite, &index.options)?;
    if let Some(predicate) = &index.predicate {
        rewrite.bind(predicate, &table)?;
        rewrite.adopt(predicate);
        if rewrite.source(predicate).contains(WITH_OFFSET) {
            return Ok(());
        }
    }
    let named = index
        .terms
        .iter()
        .filter_map(|term| table[0].field(&term.column.as_ref()?.text));
    for value in named.map(|field| &field.value) {
        if let Some(column) = value.column()
            && value.foreign() == Some(Type::TimestampTz)
            && !column.has_offset_index
        {
            index_offsets(rewrite, column)?;
        }
    }
    Ok(())
}

/// Indexes the values that another program has stored with an offset. While there are none, a search of the column
/// need not read the hours around its range.
fn index_offsets(rewrite: &mut Rewrite<'_, '_>, column: &StoredColumn) -> Result<()> {
    let (home, table, name) = (&*column.database, &*column.table, &column.name);
    let mut index = format!("{OFFSET_INDEX_PREFIX}{table}_{name}");
    // A table that has been renamed keeps its index of this name.
    while rewrite.exists(&quote_name(home), &index)? {
        index.push('_');
    }
    let [home, index, table, name] = [home, &index, table, name].map(quote_name);
    rewrite.after.push(format!("CREATE INDEX IF NOT EXISTS {home}.{index} ON {table} ({name}) WHERE {name} GLOB '{WITH_OFFSET}'"));
    Ok(())
}

/// SQLite needs a name, and takes the schema before that name and not before the table's.
fn name_index(rewrite: &mut Rewrite<'_, '_>, index: &Index<'_>) -> Result<()> {
    let (own, table) = (&index.header.name, &index.table);
    let schema = rewrite.schema_of(table).filter(|_| own.schema.is_none());
    if let Some(written) = table.schema.as_ref().filter(|_| schema.is_some()) {
        rewrite.replace(&(written.span.start..table.name.span.start), "");
    }
    let prefix = schema.map_or(String::new(), |schema| format!("{schema}."));
    let is_named = !own.name.span.is_empty()
        && !rewrite
            .source(&own.span())
            .eq_ignore_ascii_case("CONCURRENTLY");
    if is_named {
        rewrite.insert(own.name.span.start, prefix);
        return Ok(());
    }
    let word = |term: &Term<'_>| match (
        &term.column,
        &Vec::from_iter(
            postgres_tokens(&index.sql[term.expression.clone()])
                .skip_while(|token| token.is("("))
                .take(2),
        )[..],
    ) {
        (Some(column), _) => column.text.to_string(),
        (_, [name, next])
            if next.is("(") || next.kind == Kind::Word && next.text.ends_with("_ops") =>
        {
            name.unquoted().to_lowercase()
        }
        _ => "expr".to_owned(),
    };
    let words = Vec::from_iter(index.terms.iter().map(word));
    let words = Vec::from_iter(words.iter().map(String::as_str));
    let (mut name, mut number) = (default_name(&table.name.text, &words, "idx"), 0);
    while rewrite.exists(schema.unwrap_or("main"), &name)?
        || schema.is_none() && rewrite.exists("temp", &name)?
    {
        number += 1;
        name = default_name(&table.name.text, &words, &format!("idx{number}"));
    }
    let space = if own.name.span.is_empty() { " " } else { "" };
    rewrite.replace(
        &own.name.span,
        format!("{space}{prefix}{}", quote_name(&name)),
    );
    Ok(())
}

fn index_term(rewrite: &mut Rewrite<'_, '_>, term: &Term<'_>, table: &[Source]) -> Result<()> {
    let mut expression = term.expression.clone();
    // An operator class, such as `text_pattern_ops`, and the place of NULLs only matter to PostgreSQL's planner.
    if let [.., before, class] = Vec::from_iter(postgres_tokens(rewrite.source(&expression)))[..]
        && class.kind == Kind::Word
        && class.text.ends_with("_pattern_ops")
        && (before.kind != Kind::Symbol || before.is(")"))
    {
        expression.end = expression.start + before.end();
        rewrite.replace(&(expression.end..term.expression.end), "");
    }
    term.nulls.iter().for_each(|nulls| rewrite.remove(nulls));
    if let Some(name) = term.collation.clone() {
        column::collation(rewrite, &QualifiedName { schema: None, name });
    }
    rewrite.bind(&expression, table)?;
    rewrite.adopt(&expression);
    Ok(())
}

pub fn view(rewrite: &mut Rewrite<'_, '_>, view: &View<'_>) -> Result<()> {
    rewrite.header(&view.header);
    rewrite.translation.tag = Some("CREATE VIEW");
    let tree = rewrite.parse(&view.query, syntax::query)?;
    bind::query(rewrite.binder, &tree, &Scope::default(), Use::Table)?;
    // SQLite does not look at a view's query until it is used, and lets it name tables that are yet to come.
    let is_changed = rewrite.adopt(&view.query);
    if is_changed && !rewrite.binder.has_missed_relation() || view.header.or_replace.is_some() {
        rewrite.after.push(format!(
            "SELECT 1 FROM {} LIMIT 0",
            rewrite.created_name(&view.header)
        ));
    }
    if drop_first(rewrite, &view.header, "VIEW") {
        keep_triggers(rewrite, &view.header)?;
    }
    Ok(())
}

/// Translates `OR REPLACE`, and returns whether there was one.
fn drop_first(rewrite: &mut Rewrite<'_, '_>, header: &Header<'_>, kind: &str) -> bool {
    if let Some(words) = &header.or_replace {
        rewrite.remove(words);
        rewrite.before.push(format!(
            "DROP {kind} IF EXISTS {}",
            rewrite.created_name(header)
        ));
    }
    header.or_replace.is_some()
}

/// A view's triggers go when it is dropped.
fn keep_triggers(rewrite: &mut Rewrite<'_, '_>, view: &Header<'_>) -> Result<()> {
    let home = rewrite.home(view);
    let query = format!(
        "SELECT sql FROM {home}.sqlite_schema WHERE type = 'trigger' AND tbl_name = ?1 COLLATE NOCASE ORDER BY rowid"
    );
    for row in rewrite
        .binder
        .schema()
        .query(&query, &[&view.name.name.text])?
    {
        let sql = Row::from(&row).text(0);
        let (start, rest) = sql.split_at(Trigger::parse(&sql)?.header.name.span().start);
        rewrite.after.push(format!("{start}{home}.{rest}"));
    }
    Ok(())
}

pub fn trigger(rewrite: &mut Rewrite<'_, '_>, trigger: &Trigger<'_>) -> Result<()> {
    rewrite.header(&trigger.header);
    rewrite.translation.tag = Some("CREATE TRIGGER");
    drop_first(rewrite, &trigger.header, "TRIGGER");
    rewrite.unqualify(&trigger.table);
    let fields = rewrite.relation(&trigger.table)?.unwrap_or_default();
    let sources = ["new", "old"].map(|name| Source::new(name.to_owned(), fields.clone()));
    if let Some(condition) = &trigger.condition {
        rewrite.condition(condition, &sources)?;
    }
    let scope = Scope {
        sources: &sources,
        ..Scope::default()
    };
    for span in &trigger.statements {
        match rewrite.parse(span, syntax::statement)? {
            Statement::Query(query) => bind::query(rewrite.binder, &query, &scope, Use::Table)?,
            change => bind::statement(rewrite.binder, &change, &scope)?,
        };
        rewrite.adopt(span);
    }
    Ok(())
}
