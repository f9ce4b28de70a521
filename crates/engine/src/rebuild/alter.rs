//! `ALTER TABLE` and `ALTER INDEX`. Actions gather in one draft, and so share one rebuild.

use dolerite_sql::definition::{
    self, Alteration, ColumnChange, Dependents, Draft, Index, NewColumn, ObjectKind, QualifiedName,
    Rule, mentioned_names,
};
use dolerite_sql::{Code, quote_name, quote_text};

use super::drop::{drop_constraints, drop_references, drop_with_views};
use super::schema::{Object, Reference, Schema, depended_on, no_such};
use super::table::{rebuild, restart};
use crate::{Error, ErrorKind, Result};

struct Alter<'a, 'b> {
    schema: &'a mut Schema<'b>,
    table: Object,
    draft: Draft,
}

pub(super) fn alter_table(
    schema: &mut Schema<'_>,
    sql: &str,
    name: &QualifiedName<'_>,
    if_exists: bool,
    actions: &[Alteration<'_>],
) -> Result<()> {
    let table = match schema.find(ObjectKind::Table, name)? {
        Some(table) => table,
        None if if_exists => return Ok(()),
        None => return Err(no_such(ObjectKind::Table, name)),
    };
    if let [Alteration::Rename(action)] = actions {
        return schema.execute(&format!(
            "ALTER TABLE {} {}",
            table.qualified_name(),
            &sql[action.clone()]
        ));
    }
    if table.kind != "table" || table.is_virtual_table() || table.name.starts_with("sqlite_") {
        let kind = if table.is_virtual_table() {
            "virtual table"
        } else {
            &table.kind
        };
        return Err(Error::new(
            ErrorKind::Sql(Code::WrongObjectType),
            format!("{kind} {} may not be altered", table.name),
        ));
    }
    let mut alter = Alter::new(schema, table);
    // As in PostgreSQL, what is dropped goes first, and frees its name.
    let mut actions = Vec::from_iter(actions);
    actions.sort_by_key(|action| match action {
        Alteration::DropConstraint { .. } => 0,
        Alteration::DropColumn { .. } => 1,
        Alteration::AlterColumn(_, ColumnChange::Restart(_)) => 3,
        _ => 2,
    });
    actions
        .into_iter()
        .try_for_each(|action| alter.act(sql, action))?;
    alter.finish()
}

impl<'a, 'b> Alter<'a, 'b> {
    fn new(schema: &'a mut Schema<'b>, table: Object) -> Self {
        Self {
            schema,
            draft: Draft::new(&table.sql),
            table,
        }
    }

    fn act(&mut self, sql: &str, action: &Alteration<'_>) -> Result<()> {
        // An edit takes as long as the definition is large, and runs none of SQLite's instructions.
        self.schema.connection.check_progress()?;
        match action {
            Alteration::AddColumn {
                if_not_exists: true,
                column,
            } if self.has_column(&column.column.name.text)? => {}
            Alteration::AddColumn { column, .. } => self.add_column(sql, column)?,
            Alteration::DropColumn {
                if_exists: true,
                name,
                ..
            } if !self.has_column(&name.text)? => {}
            Alteration::DropColumn {
                name, dependents, ..
            } => self.drop_column(&name.text, *dependents)?,
            Alteration::AlterColumn(name, ColumnChange::Restart(next)) => {
                self.finish()?;
                restart(self.schema, &self.table, &name.text, *next)?;
            }
            Alteration::AlterColumn(name, change) => {
                self.draft.alter_column(sql, &name.text, change)?
            }
            Alteration::AddConstraint(constraint) => self.draft.add_constraint(sql, constraint)?,
            Alteration::DropConstraint {
                if_exists,
                name,
                dependents,
            } => {
                if !self.drop_constraint(&name.text, *dependents)? && !if_exists {
                    return Err(no_such_constraint(&name.text));
                }
            }
            Alteration::RenameConstraint(from, to) => self
                .draft
                .rename_constraint(self.constraint(&from.text)?, &to.text)?,
            Alteration::SetComment(column, text) => self
                .draft
                .set_comment(column.as_ref().map(|name| &*name.text), &text.text)?,
            Alteration::ValidateConstraint(name) => drop(self.constraint(&name.text)?),
            Alteration::Rename(_) | Alteration::Tuning => {}
        }
        Ok(())
    }

    /// Makes the changes in the draft, and starts a new one.
    fn finish(&mut self) -> Result<()> {
        rebuild(self.schema, &self.table, &self.draft)?;
        self.reread()
    }

    fn reread(&mut self) -> Result<()> {
        self.table = self.schema.reread(&self.table.table())?;
        self.draft = Draft::new(&self.table.sql);
        Ok(())
    }

    fn has_column(&self, name: &str) -> Result<bool> {
        Ok(self.draft.table()?.position(name).is_some())
    }

    fn constraint(&self, name: &str) -> Result<usize> {
        self.draft
            .table()?
            .constraint_named(name)
            .ok_or_else(|| no_such_constraint(name))
    }

    fn add_column(&mut self, sql: &str, new: &NewColumn<'_>) -> Result<()> {
        if !new.is_native(sql) || self.draft.has_sources() {
            return Ok(self.draft.add_column(sql, new)?);
        }
        self.finish()?;
        self.schema.execute(&format!(
            "ALTER TABLE {} ADD COLUMN {}",
            self.table.qualified_name(),
            &sql[new.column.span.clone()]
        ))?;
        self.reread()
    }

    /// Returns whether there was such a constraint.
    fn drop_constraint(&mut self, name: &str, dependents: Dependents) -> Result<bool> {
        let table = self.draft.table()?;
        let Some(position) = table.constraint_named(name) else {
            return self.drop_unique_index(name);
        };
        let key_of = |constraint: &definition::Constraint<'_>| {
            matches!(constraint.rule, Rule::PrimaryKey(_) | Rule::Unique(_))
                .then(|| key_columns(constraint))
        };
        if let Some(columns) = key_of(&table.constraints[position]) {
            let is_primary = matches!(table.constraints[position].rule, Rule::PrimaryKey(_));
            let is_only_one = table
                .constraints
                .iter()
                .filter_map(key_of)
                .filter(|other| *other == columns)
                .count()
                == 1;
            self.release(
                &format!("constraint {name}"),
                dependents,
                |key| match &key.parent_columns[..] {
                    [] => is_primary,
                    named => {
                        is_only_one
                            && named.len() == columns.len()
                            && named.iter().all(|column| columns.contains(column))
                    }
                },
            )?;
        }
        self.draft.drop_constraint(self.constraint(name)?)?;
        Ok(true)
    }

    /// Version 0.1.0 stored an added key as a unique index with the constraint's name.
    fn drop_unique_index(&mut self, name: &str) -> Result<bool> {
        for index in self.schema.objects_on(&self.table, ObjectKind::Index)? {
            if index.name.eq_ignore_ascii_case(name)
                && Index::parse(&index.sql).is_ok_and(|index| index.unique)
            {
                self.schema
                    .execute(&format!("DROP INDEX {}", index.qualified_name()))?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Drops the foreign keys that depend on `what`, or fails if there are any.
    fn release(
        &mut self,
        what: &str,
        dependents: Dependents,
        depends: impl Fn(&Reference) -> bool,
    ) -> Result<()> {
        if !self.schema.references(&self.table)?.iter().any(&depends) {
            return Ok(());
        }
        // The draft may have dropped one of the table's own.
        self.finish()?;
        let mut keys = self.schema.references(&self.table)?;
        keys.retain(depends);
        drop_references(self.schema, &keys, what, dependents)?;
        self.reread()
    }

    /// Drops the constraints and indexes that involve the column. SQLite can then drop it, and knows best whether a
    /// view, a trigger or a generated column still needs it.
    fn drop_column(&mut self, name: &str, dependents: Dependents) -> Result<()> {
        let (what, lower) = (format!("column {name}"), name.to_ascii_lowercase());
        let table = self.draft.table()?;
        let is_in_key = table.is_in_primary_key(definition::column_named(&table, name)?);
        let own_name = self.table.name.clone();
        self.release(&what, dependents, |key| {
            let goes_anyway = key.child.name == own_name && key.columns.contains(&lower);
            !goes_anyway
                && (key.parent_columns.contains(&lower)
                    || key.parent_columns.is_empty() && is_in_key)
        })?;
        let table = self.draft.table()?;
        let column = definition::column_named(&table, name)?;
        let positions = constraints_involving(&table, column);
        drop_constraints(self.schema, &mut self.draft, &positions)?;
        for index in indexes_involving(self.schema, &self.table, name)? {
            self.schema
                .execute(&format!("DROP INDEX {}", index.qualified_name()))?;
        }
        self.finish()?;
        let statement = format!(
            "ALTER TABLE {} DROP COLUMN {}",
            self.table.qualified_name(),
            quote_name(name)
        );
        while let Err(error) = self.schema.execute(&statement) {
            let blames = |view: &Object| {
                error
                    .message()
                    .starts_with(&format!("error in view {} after drop column", view.name))
            };
            let views = match error.message().starts_with("error in view") {
                true => super::drop::views(self.schema)?,
                false => Vec::new(),
            };
            match views.into_iter().find(blames) {
                Some(view) if dependents == Dependents::Cascade => {
                    drop_with_views(self.schema, &[view], Dependents::Cascade)?
                }
                Some(view) => return Err(depended_on(&what, &format!("view {}", view.name))),
                None => return Err(error),
            }
        }
        self.reread()
    }
}

/// Whether a column has constraints or indexes that keep SQLite from dropping it.
pub(super) fn is_entangled(
    schema: &mut Schema<'_>,
    name: &QualifiedName<'_>,
    column: &str,
) -> Result<bool> {
    let Some(table) = schema.find(ObjectKind::Table, name)? else {
        return Ok(false);
    };
    let Ok(definition) = definition::Table::parse(&table.sql) else {
        return Ok(false);
    };
    let Some(position) = definition.position(column) else {
        return Ok(false);
    };
    Ok(!constraints_involving(&definition, position).is_empty()
        || !indexes_involving(schema, &table, column)?.is_empty())
}

/// The positions of the constraints that involve a column, less those that SQLite drops with it.
fn constraints_involving(table: &definition::Table<'_>, column: usize) -> Vec<usize> {
    let all = table.constraints.iter().zip(table.constraint_columns());
    let involved = all.enumerate().filter(|(_, (constraint, columns))| {
        let is_key = matches!(constraint.rule, Rule::PrimaryKey(_) | Rule::Unique(_));
        columns.contains(&column) && (is_key || constraint.column != Some(column))
    });
    involved.map(|(position, _)| position).collect()
}

fn indexes_involving(schema: &mut Schema<'_>, table: &Object, column: &str) -> Result<Vec<Object>> {
    let mut indexes = schema.objects_on(table, ObjectKind::Index)?;
    indexes.retain(|index| Index::parse(&index.sql).is_ok_and(|index| mentions(&index, column)));
    Ok(indexes)
}

/// In lower case and in alphabetical order.
fn key_columns(constraint: &definition::Constraint<'_>) -> Vec<String> {
    let mut names = Vec::from_iter(
        constraint
            .key_columns()
            .iter()
            .map(|name| name.text.to_ascii_lowercase()),
    );
    names.sort();
    names
}

fn mentions(index: &Index<'_>, column: &str) -> bool {
    let mut expressions = index
        .terms
        .iter()
        .map(|term| &term.expression)
        .chain(&index.predicate);
    index
        .terms
        .iter()
        .any(|term| term.column.as_ref().is_some_and(|name| name.is(column)))
        || expressions.any(|span| {
            mentioned_names(&index.sql[span.clone()]).any(|name| name.eq_ignore_ascii_case(column))
        })
}

fn no_such_constraint(name: &str) -> Error {
    Error::new(
        ErrorKind::UndefinedObject,
        format!("no such constraint: {name}"),
    )
}

pub(super) fn rename_index(
    schema: &mut Schema<'_>,
    name: &QualifiedName<'_>,
    if_exists: bool,
    to: &str,
) -> Result<()> {
    let Some(index) = schema
        .find(ObjectKind::Index, name)?
        .filter(|index| !index.sql.is_empty())
    else {
        return match rename_key(schema, name, to)? || if_exists {
            true => Ok(()),
            false => Err(no_such(ObjectKind::Index, name)),
        };
    };
    let span = Index::parse(&index.sql)?.header.name.span();
    let named = |name: &str| {
        format!(
            "{}{name}{}",
            &index.sql[..span.start],
            &index.sql[span.end..]
        )
    };
    schema.compile(&named(&index.sibling(to)))?;
    let (from, new) = (quote_text(&index.name), quote_text(to));
    let mut statements = vec![format!(
        "UPDATE {} SET name = {new}, sql = {} WHERE type = 'index' AND name = {from}",
        index.sibling("sqlite_schema"),
        quote_text(&named(&quote_name(to)))
    )];
    for statistics in ["sqlite_stat1", "sqlite_stat4"] {
        if schema.has(&index, statistics)? {
            statements.push(format!(
                "UPDATE {} SET idx = {new} WHERE idx = {from}",
                index.sibling(statistics)
            ));
        }
    }
    schema.edit(&index, &statements)
}

/// To PostgreSQL's clients, the index of a key has the name of its constraint. Returns whether there was such a key.
fn rename_key(schema: &mut Schema<'_>, name: &QualifiedName<'_>, to: &str) -> Result<bool> {
    for searched in schema.search_path(Some(name))? {
        for table in schema.objects(&searched, "type = 'table' AND rootpage > 0")? {
            let definition = definition::Table::parse(&table.sql)?;
            let is_key = |position: &usize| {
                matches!(
                    definition.constraints[*position].rule,
                    Rule::PrimaryKey(_) | Rule::Unique(_)
                )
            };
            if let Some(position) = definition.constraint_named(&name.name.text).filter(is_key) {
                let mut draft = Draft::new(&table.sql);
                draft.rename_constraint(position, to)?;
                return rebuild(schema, &table, &draft).map(|()| true);
            }
        }
    }
    Ok(false)
}
