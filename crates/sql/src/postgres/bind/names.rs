//! Binds the names in expressions, and names result columns.

use super::scope::{Found, Scope, strict_name};
use super::{Binder, cost, respell_schema};
use crate::postgres::Type;
use crate::postgres::emit::{Inferred, Origin, Typed};
use crate::postgres::rules::{self, ask};
use crate::syntax::{CallForm, ColumnRef, Expr, ExprKind, Name, Span};
use crate::{Kind, Result};

/// The columns of SQLite's `json_each`.
const JSON_EACH: [&str; 10] = [
    "key", "value", "type", "atom", "id", "parent", "fullkey", "path", "json", "root",
];

pub fn column(
    binder: &mut Binder<'_>,
    span: Span,
    column: &ColumnRef<'_>,
    scope: &Scope<'_>,
) -> Result<Typed> {
    binder.spend(scope.width() / cost::NAMES_PER_STEP)?;
    let table = column.table.map(|table| table.name.text());
    if let Some(table) = column.table {
        respell_schema(binder, table);
    }
    let Some(name) = column.name else {
        return Ok(whole_row(binder, span, &table.unwrap_or_default(), scope));
    };
    let text = name.text();
    let is_bare = table.is_none() && name.0.kind == Kind::Word;
    let is_clock = is_bare && is_clock(name);
    let found = scope.column(table.as_deref(), &text).filter(|_| !is_clock);
    if !matches!(found, Some(Found::Column(..) | Found::Shared(_)))
        && table.is_none()
        && name.0.text.starts_with('"')
    {
        binder.emitter.edit(span, strict_name(&text));
    }
    binder.column_count += usize::from(found.is_some());
    Ok(match found {
        Some(Found::Column(source, field)) => {
            let is_shadowed = binder.has_json_each
                && table.is_none()
                && JSON_EACH.iter().any(|other| field.is_named(other));
            if field.sql.is_some() || source.is_nameless && table.is_some() {
                binder.emitter.edit(span, source.qualified(field));
            } else if is_shadowed {
                binder.emitter.adjust(span, source.qualified(field));
            }
            let is_innermost = scope.sources.as_ptr_range().contains(&(source as *const _));
            Typed {
                span,
                is_searched: binder.is_searching && is_innermost,
                ..field.value.clone()
            }
        }
        Some(Found::Shared(shared)) => {
            match shared.is_rewritten {
                true => binder.emitter.edit(span, shared.sql.clone()),
                false if binder.has_json_each => binder.emitter.adjust(span, shared.sql.clone()),
                false => {}
            }
            let mut own_columns = scope.sources.iter().flat_map(|source| &source.shared);
            Typed {
                span,
                is_searched: binder.is_searching
                    && own_columns.any(|own| std::ptr::eq(own, shared)),
                ..shared.value.clone()
            }
        }
        Some(Found::Result(field)) => {
            binder.survey.uses_result = true;
            Typed {
                span,
                ..field.value.as_column()
            }
        }
        Some(Found::RowId) => Typed::new(span, Type::Int8),
        None if is_bare && (is_clock || scope.source(&text).is_none()) => {
            keyword(binder, span, name)?
        }
        None if table.is_none() => whole_row(binder, span, &text, scope),
        None => Typed::new(span, Inferred::Unknown),
    })
}

/// These are keywords to SQLite, and so never a column.
fn is_clock(name: Name<'_>) -> bool {
    name.0
        .is_any(&["current_timestamp", "current_date", "current_time"])
}

fn keyword(binder: &mut Binder<'_>, span: Span, name: Name<'_>) -> Result<Typed> {
    let word = name.folded();
    let answer = ask(&mut binder.emitter, |family, emitter| {
        family.keyword(emitter, span, &word)
    })?;
    Ok(answer.unwrap_or_else(|| match word.as_str() {
        "true" | "false" => Typed::native(span, Type::Bool),
        _ if is_clock(name) => Typed::native(span, Type::Text),
        _ => Typed::new(span, Inferred::Unknown),
    }))
}

fn whole_row(binder: &mut Binder<'_>, span: Span, table: &str, scope: &Scope<'_>) -> Typed {
    let source = scope
        .source(table)
        .inspect(|source| source.is_used.set(true));
    binder.column_count += 1;
    Typed {
        origin: source.map_or(Origin::Computed, |source| {
            Origin::Row(source.members().collect(), source.may_be_absent)
        }),
        ..Typed::new(span, Inferred::Unknown)
    }
}

/// The name of a result column that has no alias.
///
/// SQLite names it by its text. PostgreSQL's name is used where only PostgreSQL has the spelling, and in a query on
/// the catalog, which only programs for PostgreSQL send.
pub fn result_name(binder: &Binder<'_>, value: &Expr<'_>) -> String {
    let inner = value.without_brackets();
    let is_postgres = match &inner.kind {
        ExprKind::Column(column) => {
            if let Some(name) = column.name.filter(|name| !is_clock(*name)) {
                return name.text().into_owned();
            }
            false
        }
        ExprKind::Cast(cast) => !cast.is_call,
        ExprKind::Call(call) => {
            call.form == CallForm::Special
                || !rules::is_builtin(&call.name) && binder.emitter.is_changed(inner.span)
        }
        ExprKind::Array(_)
        | ExprKind::ArrayQuery(_)
        | ExprKind::Subscript(..)
        | ExprKind::Field(..) => true,
        _ => false,
    };
    match is_postgres || binder.reads_catalog {
        true => postgres_name(inner).unwrap_or_else(|| "?column?".to_owned()),
        false => binder.emitter.source(value.span).to_owned(),
    }
}

fn postgres_name(mut value: &Expr<'_>) -> Option<String> {
    let mut outermost_type = None;
    loop {
        value = match &value.kind {
            ExprKind::Parenthesized(inner)
            | ExprKind::Subscript(inner, _)
            | ExprKind::Collate(inner, _) => inner,
            ExprKind::Cast(cast) => {
                outermost_type = outermost_type.or(rules::named_type(&cast.target).ok());
                &cast.operand
            }
            ExprKind::Column(column) => return column.name.map(|name| name.text().into_owned()),
            ExprKind::Field(_, name) => return Some(name.folded()),
            ExprKind::Call(call) => return Some(call.name.clone()),
            ExprKind::Exists(_) => return Some("exists".to_owned()),
            ExprKind::Array(_) | ExprKind::ArrayQuery(_) => return Some("array".to_owned()),
            ExprKind::Case(_) if outermost_type.is_none() => return Some("case".to_owned()),
            _ => return outermost_type.map(|kind| kind.element().unwrap_or(kind).to_string()),
        }
    }
}
