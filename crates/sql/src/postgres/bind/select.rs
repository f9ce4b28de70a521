//! Binds one `SELECT`, and the list of results that it shares with `RETURNING`.

use super::expression::{self, canonical, condition, expression, make_canonical, sort_key};
use super::first_rows::Survey;
use super::functions::SetCalls;
use super::query::{self, Use, named_result};
use super::scope::{Field, Scope, strict_name};
use super::{Binder, cost, from, names};
use crate::postgres::emit::{Origin, Typed};
use crate::syntax::{ColumnRef, Expr, ExprKind, OrderTerm, ResultColumn, Select, Span};
use crate::{Error, Kind, Result, quote_name};

/// A bound list of result columns. Each field has a span, which for a star's is a placeholder.
pub struct Results<'t> {
    columns: &'t [ResultColumn<'t>],
    fields: Vec<Field>,
    /// The number of fields of each column.
    widths: Vec<usize>,
    /// SQLite's own `*` would give other columns than the client's.
    must_expand: bool,
}

impl<'t> Results<'t> {
    pub fn new(
        binder: &mut Binder<'_>,
        columns: &'t [ResultColumn<'t>],
        scope: &Scope<'_>,
    ) -> Result<Self> {
        let must_expand = scope.sources.iter().any(|source| {
            source.is_nameless
                || source.shared.iter().any(|column| column.is_rewritten)
                || source.fields.iter().any(|field| field.sql.is_some())
        });
        let mut results = Self {
            columns,
            fields: Vec::new(),
            widths: Vec::new(),
            must_expand,
        };
        for column in columns {
            let before = results.fields.len();
            match star(&column.value) {
                Some(star) => results.expand(binder, star, scope)?,
                None => {
                    let value = expression(binder, &column.value, scope)?;
                    if matches!(value.origin, Origin::Row(..)) {
                        let error = Error::unsupported("a whole row cannot be a result column");
                        return Err(error
                            .with_hint("Select its columns, or row_to_json() of it.")
                            .at(value.span.start));
                    }
                    let name = match column.alias {
                        Some(alias) if binder.reads_catalog && alias.0.kind == Kind::Word => {
                            alias.folded()
                        }
                        Some(alias) => alias.text().into_owned(),
                        _ => names::result_name(binder, &column.value),
                    };
                    results.fields.push(Field::new(name, value));
                }
            }
            results.widths.push(results.fields.len() - before);
        }
        Ok(results)
    }

    fn expand(
        &mut self,
        binder: &mut Binder<'_>,
        star: &ColumnRef<'_>,
        scope: &Scope<'_>,
    ) -> Result<()> {
        let table = star.table.map(|table| table.name.text());
        self.must_expand |= star.table.is_some_and(|table| table.schema.is_some());
        binder.column_count += 1;
        for source in scope
            .sources
            .iter()
            .filter(|source| table.as_ref().is_none_or(|table| source.is_named(table)))
        {
            for field in source.visible_fields() {
                binder.spend(
                    cost::COPY_NAME
                        + source.merged.len()
                        + source.shared.len()
                        + field.value.parameters.len(),
                )?;
                if table.is_some() || !source.merged.iter().any(|merged| field.is_named(merged)) {
                    let (sql, value) = match source.shared_column(&field.name) {
                        Some(shared) if table.is_none() && field.numbered_name.is_none() => {
                            (shared.sql.clone(), &shared.value)
                        }
                        _ => (source.qualified(field), &field.value),
                    };
                    let value = Typed {
                        span: binder.emitter.placeholder(sql),
                        ..value.clone()
                    };
                    self.fields.push(Field::new(field.name.clone(), value));
                }
            }
        }
        Ok(())
    }

    /// Converts each column for what is done with it.
    pub fn prepare(&mut self, binder: &mut Binder<'_>, purpose: Use<'_>) -> Result<()> {
        for (position, field) in self.fields.iter_mut().enumerate() {
            match purpose {
                Use::Result => field.value = query::result(binder, &field.value)?,
                Use::Compared => field.value = make_canonical(binder, &field.value)?,
                Use::Stored(columns) => query::store_at(binder, &field.value, columns, position)?,
                Use::Table => {}
            }
        }
        Ok(())
    }

    /// Converts the constants for the columns that they are stored in, and gives the positions of the other fields.
    fn store_constants(
        &mut self,
        binder: &mut Binder<'_>,
        columns: &[&Field],
        is_distinct: bool,
    ) -> Result<Vec<usize>> {
        let mut others = Vec::new();
        for (position, field) in self.fields.iter_mut().enumerate() {
            if !field.value.has_columns {
                query::store_at(binder, &field.value, columns, position)?;
                continue;
            }
            if is_distinct {
                field.value = make_canonical(binder, &field.value)?;
            }
            others.push(position);
        }
        Ok(others)
    }

    /// Writes the columns that have changed, each under the name that it had, and gives the fields.
    pub fn finish(self, binder: &mut Binder<'_>) -> Vec<Field> {
        let (emitter, mut rest) = (&mut binder.emitter, &self.fields[..]);
        for (column, &width) in self.columns.iter().zip(&self.widths) {
            let fields = rest.split_off(..width).unwrap_or_default();
            let is_changed = fields
                .iter()
                .any(|field| emitter.is_changed(field.value.span));
            let named = |field: &Field| {
                format!(
                    "{} AS {}",
                    emitter.sql(&field.value),
                    quote_name(&field.name)
                )
            };
            let is_renamed = |field: &Field| match column.alias {
                Some(alias) => alias.text() != field.name,
                None => {
                    is_changed
                        || binder.reads_catalog && !matches!(column.value.kind, ExprKind::Column(_))
                }
            };
            match fields {
                [] => {}
                _ if star(&column.value).is_some() && (is_changed || self.must_expand) => {
                    emitter.edit(
                        column.span,
                        Vec::from_iter(fields.iter().map(named)).join(", "),
                    );
                }
                [field, ..] if is_renamed(field) && binder.reads_catalog => {
                    emitter.edit(column.span, named(field))
                }
                [field, ..] if is_renamed(field) => emitter.adjust(column.span, named(field)),
                _ => {}
            }
        }
        self.fields
    }
}

fn star<'e>(value: &'e Expr<'e>) -> Option<&'e ColumnRef<'e>> {
    match &value.kind {
        ExprKind::Column(column) if column.name.is_none() => Some(column),
        _ => None,
    }
}

/// A `SELECT` whose result columns can still be converted.
pub struct BoundSelect<'t> {
    span: Span,
    syntax: &'t Select<'t>,
    order: &'t [OrderTerm<'t>],
    results: Results<'t>,
    /// The rows of the set-returning calls among the results.
    set_table: Option<String>,
    /// For `DISTINCT ON`, the SQL of its keys and of the keys of the order.
    distinct_keys: (Vec<String>, Vec<String>),
    /// The results that a query around this one must convert for the columns that they are stored in.
    unconverted: Vec<usize>,
}

impl<'t> BoundSelect<'t> {
    pub fn new(
        binder: &mut Binder<'_>,
        span: Span,
        syntax: &'t Select<'t>,
        order: &'t [OrderTerm<'t>],
        outer: &Scope<'_>,
        purpose: Use<'_>,
    ) -> Result<Self> {
        let mut sources = Vec::new();
        if let Some(tables) = &syntax.from {
            from::tables(binder, tables, outer, &mut sources)?;
        }
        let (mut results, set_table) = select_list(binder, syntax, &outer.inner(&sources))?;
        let scope = Scope {
            results: &results.fields,
            ..outer.inner(&sources)
        };
        expression::search(
            binder,
            syntax.from.as_ref(),
            syntax.condition.as_ref(),
            &scope,
        )?;
        results.must_expand |= binder.survey.has_hidden_table;
        bind_groups(binder, &syntax.groups, &scope)?;
        condition(binder, syntax.having.as_ref(), &scope)?;
        for window in &syntax.windows {
            expression::window(binder, window, &scope)?;
        }
        let distinct_keys = bind_order(binder, syntax, order, set_table.is_some(), &scope)?;
        let mut unconverted = Vec::new();
        match purpose {
            // Rounding a value for its column could make it equal to another.
            Use::Stored(columns) if compares_results(binder, syntax, order, &results.fields)? => {
                unconverted = results.store_constants(binder, columns, syntax.is_distinct)?;
            }
            _ if syntax.is_distinct => {
                results.prepare(binder, Use::Compared)?;
                results.prepare(binder, purpose)?;
            }
            _ => results.prepare(binder, purpose)?,
        }
        Ok(Self {
            span,
            syntax,
            order,
            results,
            set_table,
            distinct_keys,
            unconverted,
        })
    }

    pub fn take_unconverted(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.unconverted)
    }

    pub fn fields(&mut self) -> &mut Vec<Field> {
        &mut self.results.fields
    }

    pub fn finish(self, binder: &mut Binder<'_>) -> Result<()> {
        let (syntax, list) = (self.syntax, results_span(self.syntax));
        let fields = self.results.finish(binder);
        let emitter = &mut binder.emitter;
        let mut rest = emitter.text(Span {
            start: list.end,
            end: self.span.end,
        });
        if let Some(table) = self.set_table {
            if !syntax.groups.is_empty() {
                let error =
                    Error::unsupported("a set-returning function cannot be selected with GROUP BY");
                return Err(error
                    .with_hint("Move the function to the FROM clause.")
                    .at(list.start));
            }
            let end = syntax
                .from
                .as_ref()
                .map_or(list.end, |tables| tables.span.end);
            let joint = if syntax.from.is_some() {
                ", "
            } else {
                " FROM "
            };
            let (before, after) = (
                emitter.text(Span {
                    start: list.end,
                    end,
                }),
                emitter.text(Span {
                    start: end,
                    end: self.span.end,
                }),
            );
            rest = format!("{before}{joint}{table} {after}");
            if syntax.distinct_on.is_empty() {
                emitter.edit(
                    self.span,
                    format!("{}{rest}", emitter.text(self.span.to(list))),
                );
            }
        }
        if syntax.distinct_on.is_empty() {
            return Ok(());
        }
        let whole = self
            .order
            .last()
            .map_or(self.span, |last| self.span.to(last.span));
        let list = emitter.text(list);
        let sql = first_of_each(
            binder,
            &fields,
            (&list, &rest),
            self.order,
            self.distinct_keys,
        );
        binder.emitter.edit(whole, sql);
        Ok(())
    }
}

/// The query for `DISTINCT ON`, which keeps the row that comes first in the order among those with the same keys.
fn first_of_each(
    binder: &mut Binder<'_>,
    fields: &[Field],
    (list, rest): (&str, &str),
    order: &[OrderTerm<'_>],
    (partition, order_keys): (Vec<String>, Vec<String>),
) -> String {
    let directions = order.iter().map(|term| {
        binder.emitter.source(Span {
            start: term.key.span.end,
            ..term.span
        })
    });
    let directions = Vec::from_iter(directions);
    let order_by = |keys: &mut dyn Iterator<Item = String>| match directions[..] {
        [] => String::new(),
        _ => format!(
            " ORDER BY {}",
            Vec::from_iter(
                keys.zip(&directions)
                    .map(|(key, direction)| key + direction)
            )
            .join(", ")
        ),
    };
    let inner = format!(
        "SELECT {list}, {}row_number() OVER (PARTITION BY {}{}){rest}",
        String::from_iter(order_keys.iter().map(|key| format!("{key}, "))),
        partition.join(", "),
        order_by(&mut order_keys.iter().cloned()),
    );
    let name = |position| format!("\"#c{position}\"");
    let (width, rank) = (fields.len(), fields.len() + order_keys.len());
    let order = order_by(&mut (width..rank).map(name));
    let (with, table) = from::with_names(binder, (0..=rank).map(name), &inner);
    let named = |(position, field): (usize, &Field)| {
        format!("{} AS {}", name(position), strict_name(&field.name))
    };
    let outer = Vec::from_iter(fields.iter().enumerate().map(named)).join(", ");
    format!(
        "SELECT {outer} FROM ({with} SELECT * FROM {table}) WHERE {} = 1{order}",
        name(rank)
    )
}

fn bind_groups(binder: &mut Binder<'_>, groups: &[Expr<'_>], scope: &Scope<'_>) -> Result<()> {
    for group in groups {
        // Unlike the order, a group's name is first of all a table's column.
        let is_column = matches!(&group.kind, ExprKind::Column(_));
        let key = if is_column {
            expression(binder, group, scope)?
        } else {
            key(binder, group, scope)?
        };
        if let Some(sql) = canonical(binder, &key)? {
            binder.emitter.edit(group.span, sql);
        }
        keep_constant(binder, group);
    }
    Ok(())
}

/// Binds `DISTINCT ON` and `ORDER BY`. For `DISTINCT ON`, gives the SQL of the keys of both.
fn bind_order(
    binder: &mut Binder<'_>,
    syntax: &Select<'_>,
    order: &[OrderTerm<'_>],
    has_sets: bool,
    scope: &Scope<'_>,
) -> Result<(Vec<String>, Vec<String>)> {
    let mut distinct_keys = (Vec::new(), Vec::new());
    for expr in &syntax.distinct_on {
        let key = key(binder, expr, scope)?;
        distinct_keys
            .0
            .push(canonical(binder, &key)?.unwrap_or_else(|| binder.emitter.sql(&key)));
    }
    for (position, term) in order.iter().enumerate() {
        let key = key(binder, &term.key, scope)?;
        if position == 0 && !has_sets {
            Survey::note_first_key(binder, &key);
        }
        let sql = sort_key(binder, &key)?;
        // A result's final form may not sort as its value does.
        let is_reshaped =
            key.span != term.key.span && key.foreign().is_some() && key.column().is_none();
        let sql = sql.or_else(|| {
            (is_reshaped || !syntax.distinct_on.is_empty()).then(|| binder.emitter.operand(&key))
        });
        match sql {
            Some(sql) if !syntax.distinct_on.is_empty() => distinct_keys.1.push(sql),
            Some(sql) => binder.emitter.edit(term.key.span, sql),
            None => {}
        }
        keep_constant(binder, &term.key);
    }
    Ok(distinct_keys)
}

/// Whether SQLite will tell rows apart, or sort them, by their result columns.
fn compares_results(
    binder: &mut Binder<'_>,
    syntax: &Select<'_>,
    order: &[OrderTerm<'_>],
    results: &[Field],
) -> Result<bool> {
    for key in syntax
        .groups
        .iter()
        .chain(order.iter().map(|term| &term.key))
    {
        if named_result(binder, key, results)?.is_some() {
            return Ok(true);
        }
    }
    Ok(syntax.is_distinct)
}

/// Binds a select list, and gives the table that its set-returning calls need, if it has any.
fn select_list<'t>(
    binder: &mut Binder<'_>,
    select: &'t Select<'t>,
    scope: &Scope<'_>,
) -> Result<(Results<'t>, Option<String>)> {
    let untranslated = binder.emitter.save(results_span(select));
    loop {
        let had_json_each = binder.has_json_each;
        binder.set_calls = Some(SetCalls::default());
        let mut results = Results::new(binder, &select.results, scope)?;
        let calls = binder.set_calls.take().unwrap_or_default();
        if !calls.is_empty() && binder.survey.has_summary() {
            let message = "a set-returning function cannot be selected with an aggregate or a window function";
            let error =
                Error::unsupported(message).with_hint("Move the function to the FROM clause.");
            return Err(error.at(results_span(select).start));
        }
        if calls.is_empty() || had_json_each {
            results.must_expand |= !calls.is_empty();
            return Ok((results, calls.into_table()?));
        }
        // The names before the first call have not been kept apart from those of its table.
        binder.has_json_each = true;
        binder.emitter.restore(&untranslated);
    }
}

fn results_span(select: &Select<'_>) -> Span {
    select.results[0]
        .span
        .to(select.results[select.results.len() - 1].span)
}

/// A key that has become an integer, as `'t'::bool` does, must not be taken for the number of a result column.
fn keep_constant(binder: &mut Binder<'_>, key: &Expr<'_>) {
    if binder.emitter.is_changed(key.span) {
        let sql = binder.emitter.text(key.span);
        if sql.trim_matches(['(', ')', ' ']).parse::<i64>().is_ok() {
            binder
                .emitter
                .edit(key.span, format!("CAST({sql} AS INTEGER)"));
        }
    }
}

/// Binds a key to sort or group by. If it names a result column, the value is that column's, with its span.
fn key(binder: &mut Binder<'_>, key: &Expr<'_>, scope: &Scope<'_>) -> Result<Typed> {
    match named_result(binder, key, scope.results)? {
        Some(position) => Ok(scope.results[position].value.clone()),
        None => expression(binder, key, scope),
    }
}
