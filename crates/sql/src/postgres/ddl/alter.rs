//! The names, types and expressions in `ALTER`, `DROP` and `TRUNCATE`.

use super::column;
use super::identity::Identity;
use super::rewrite::Rewrite;
use crate::definition::{Alteration, Change, ColumnChange, Name, NewColumn, QualifiedName, Span};
use crate::postgres::bind::{Field, Role, Source, strict_name};
use crate::postgres::emit::{Target, Typed, common_type};
use crate::postgres::rules::{self, Coercion};
use crate::postgres::{Type, value};
use crate::{Code, Error, Kind, Result, Value, quote_name, tokens};

pub fn change(rewrite: &mut Rewrite<'_, '_>, change: &Change<'_>) -> Result<()> {
    match change {
        Change::AlterTable {
            table,
            actions,
            end,
            ..
        } => return alter_table(rewrite, table, actions, *end),
        Change::RenameIndex { index, .. } => rewrite.respell_schema(index),
        Change::Drop { names, .. } | Change::Truncate { tables: names, .. } => {
            names.iter().for_each(|name| rewrite.respell_schema(name));
        }
    }
    Ok(())
}

struct Alter<'t> {
    /// The table as it is, which `USING` sees.
    old: Source,
    /// The table as it will be.
    new: Source,
    actions: &'t [Alteration<'t>],
    /// Actions to add at the end.
    more: Vec<String>,
}

fn alter_table(
    rewrite: &mut Rewrite<'_, '_>,
    table: &QualifiedName<'_>,
    actions: &[Alteration<'_>],
    end: usize,
) -> Result<()> {
    rewrite.respell_schema(table);
    rewrite.translation.tag = Some("ALTER TABLE");
    let name = &*table.name.text;
    let old = Source::new(
        name.to_owned(),
        rewrite.relation(table)?.unwrap_or_default(),
    );
    let mut fields = old.fields.to_vec();
    for action in actions {
        let (own, declared) = match action {
            Alteration::AddColumn {
                if_not_exists: true,
                column,
            } if old.field(&column.column.name.text).is_some() => continue,
            Alteration::AddColumn { column: new, .. }
            | Alteration::AlterColumn(_, ColumnChange::Replace(new)) => {
                (&new.column.name, &new.column.declared_type)
            }
            Alteration::AlterColumn(own, ColumnChange::Type { declared, .. }) => (own, declared),
            _ => continue,
        };
        fields.retain(|field| !field.is_named(&own.text));
        fields.push(column::field(rewrite.sql, name, own, declared)?);
    }
    let mut alter = Alter {
        new: Source::new(name.to_owned(), fields.into()),
        old,
        actions,
        more: Vec::new(),
    };
    for action in actions {
        match action {
            Alteration::AddColumn {
                column,
                if_not_exists,
            } => alter.add_column(rewrite, column, *if_not_exists)?,
            Alteration::AlterColumn(name, change) => alter.alter_column(rewrite, name, change)?,
            Alteration::AddConstraint(constraint) => {
                column::constraint(rewrite, constraint, None, &alter.new)?
            }
            _ => {}
        }
    }
    for action in alter.more {
        rewrite.insert(end, format!(", {action}"));
    }
    Ok(())
}

impl Alter<'_> {
    fn add_column(
        &mut self,
        rewrite: &mut Rewrite<'_, '_>,
        new: &NewColumn<'_>,
        if_not_exists: bool,
    ) -> Result<()> {
        let Some(identity) = Identity::take(rewrite, &new.column, &new.constraints)? else {
            return column::column(rewrite, &new.column, &new.constraints, &self.new);
        };
        // The key may come in a later action.
        let name = &new.column.name.text;
        rewrite.replace(&new.column.declared_type, "INTEGER");
        if !(if_not_exists && self.old.field(name).is_some()) {
            let when = if identity.always {
                "ALWAYS"
            } else {
                "BY DEFAULT"
            };
            self.more.push(format!(
                "ALTER COLUMN {} ADD GENERATED {when} AS IDENTITY",
                quote_name(name)
            ));
            self.more.extend(identity.restart(name));
        }
        (new.constraints.iter())
            .try_for_each(|constraint| column::constraint(rewrite, constraint, None, &self.new))
    }

    fn alter_column(
        &mut self,
        rewrite: &mut Rewrite<'_, '_>,
        name: &Name<'_>,
        change: &ColumnChange<'_>,
    ) -> Result<()> {
        let field = self.new.field(&name.text);
        match change {
            ColumnChange::Type {
                declared,
                collation,
                using,
                end,
            } => {
                let sqlites = column::declared_type(rewrite.sql, declared)?;
                if Type::is_serial(&sqlites) {
                    let error = Error::new(
                        Code::UndefinedObject,
                        format!("type \"{sqlites}\" does not exist"),
                    );
                    return Err(error
                        .with_hint("Use ALTER COLUMN … ADD GENERATED BY DEFAULT AS IDENTITY.")
                        .at(declared.start));
                }
                rewrite.replace(declared, sqlites);
                collation
                    .iter()
                    .for_each(|name| column::collation(rewrite, name));
                let target = rewrite.binder.emitter.set_target(Target::Direct);
                self.convert_values(rewrite, &name.text, using.as_ref(), *end)?;
                rewrite.binder.emitter.set_target(target);
                self.convert_default(rewrite, &name.text)?;
            }
            ColumnChange::SetDefault(value) => column::default(rewrite, value, field)?,
            ColumnChange::SetExpression(expression) => {
                column::stored_value(rewrite, expression, field, std::slice::from_ref(&self.new))?;
                rewrite.adopt(expression);
            }
            ColumnChange::AddIdentity { always, options } => {
                self.more
                    .extend(Identity::new(rewrite.sql, *always, options)?.restart(&name.text));
                // The engine takes no options.
                options
                    .iter()
                    .for_each(|options| rewrite.replace(options, ""));
            }
            ColumnChange::Replace(new) => {
                column::column(rewrite, &new.column, &new.constraints, &self.new)?
            }
            _ => {}
        }
        Ok(())
    }

    /// Makes `USING` give values of the new type, or fail. SQLite alone would keep those that do not fit as they are.
    fn convert_values(
        &self,
        rewrite: &mut Rewrite<'_, '_>,
        name: &str,
        using: Option<&Span>,
        end: usize,
    ) -> Result<()> {
        let old = self.old.field(name);
        let value = match using {
            Some(using) => rewrite.bind(using, std::slice::from_ref(&self.old))?,
            None if old.is_some_and(|old| old.role == Role::Generated) => return Ok(()),
            None => Typed {
                span: rewrite.binder.emitter.placeholder(strict_name(name)),
                ..old.map_or(Typed::new(Default::default(), None), |old| {
                    old.value.clone()
                })
            },
        };
        if let Some(to) = self.new.field(name).and_then(|new| new.value.own.known()) {
            rules::coerce(
                &mut rewrite.binder.emitter,
                &value,
                to,
                Coercion::Assignment,
            )?;
        }
        match using {
            Some(using) => drop(rewrite.adopt(using)),
            None if rewrite.binder.emitter.is_changed(value.span) => rewrite.insert(
                end,
                format!(" USING {}", rewrite.binder.emitter.sql(&value)),
            ),
            None => {}
        }
        Ok(())
    }

    /// A default has the stored form of the old type.
    fn convert_default(&mut self, rewrite: &Rewrite<'_, '_>, name: &str) -> Result<()> {
        let sets_default = |action: &Alteration<'_>| match action {
            Alteration::AlterColumn(
                own,
                ColumnChange::SetDefault(_) | ColumnChange::DropDefault,
            ) => own.is(name),
            _ => false,
        };
        let kind = |field: &Field| field.value.own.known();
        let (Some(old), Some(to)) = (self.old.field(name), self.new.field(name).and_then(kind))
        else {
            return Ok(());
        };
        let default = old
            .value
            .column()
            .and_then(|column| column.default.as_deref());
        let parts = Vec::from_iter(
            tokens(default.unwrap_or_default()).filter(|token| !token.is_any(&["(", ")"])),
        );
        let text = String::from_iter(parts.iter().map(|part| part.unquoted()));
        let refusal = || {
            let message =
                format!("default for column \"{name}\" cannot be cast automatically to type {to}");
            Error::new(Code::DatatypeMismatch, message)
                .with_hint("Drop the default first, and set the new one afterwards.")
        };
        // An expression stays as it is, so its values must suit the new type.
        let suits =
            |from: Type| common_type(from, to).is_some() || to.is_text() && from != Type::Bool;
        let stored = match &parts[..] {
            _ if kind(old) == Some(to) || self.actions.iter().any(sets_default) => return Ok(()),
            [] => return Ok(()),
            [word] if word.is("NULL") => return Ok(()),
            [word] if word.is_any(&["TRUE", "FALSE"]) => Value::Integer(word.is("TRUE").into()),
            [string] if string.kind == Kind::String => Value::Text(text.as_bytes()),
            _ => match (text.parse(), text.parse()) {
                (Ok(integer), _) => Value::Integer(integer),
                (_, Ok(real)) => Value::Real(real),
                _ if kind(old).is_none_or(suits) => return Ok(()),
                _ => return Err(refusal()),
            },
        };
        let converted = value::cast(stored, kind(old), to, rewrite.binder.emitter.zone())
            .map_err(|_| refusal())?;
        if converted.as_value() != stored {
            self.more.push(format!(
                "ALTER COLUMN {} SET DEFAULT {}",
                quote_name(name),
                converted.to_literal()
            ));
        }
        Ok(())
    }
}
