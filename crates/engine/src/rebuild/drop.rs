//! `DROP` of several objects or with `CASCADE`, and `TRUNCATE`.

use dolerite_sql::definition::{Dependents, Draft, Event, ObjectKind, QualifiedName, Trigger};
use dolerite_sql::{Code, quote_text};

use super::schema::{Object, Reference, Schema, depended_on, no_such};
use super::table::{empty, rebuild, rebuild_text_indexes};
use crate::orphans::OrphanCheck;
use crate::{Advice, Error, ErrorKind, Result};

pub(super) fn drop_objects(
    schema: &mut Schema<'_>,
    kind: ObjectKind,
    names: &[QualifiedName<'_>],
    if_exists: bool,
    dependents: Option<Dependents>,
    check: Option<&mut OrphanCheck>,
) -> Result<()> {
    let objects = find_all(schema, kind, names, if_exists)?;
    match (kind, dependents) {
        (ObjectKind::Table, None) => drop_tables(schema, &objects, check),
        (ObjectKind::Table | ObjectKind::View, Some(dependents)) => {
            for table in objects.iter().filter(|_| kind == ObjectKind::Table) {
                let mut keys = schema.references(table)?;
                keys.retain(|key| !objects.iter().any(|listed| listed.is(&key.child)));
                drop_references(schema, &keys, &format!("table {}", table.name), dependents)?;
            }
            drop_with_views(schema, &objects, dependents)
        }
        _ => objects
            .iter()
            .try_for_each(|object| drop_one(schema, object)),
    }
}

fn find_all(
    schema: &mut Schema<'_>,
    kind: ObjectKind,
    names: &[QualifiedName<'_>],
    if_exists: bool,
) -> Result<Vec<Object>> {
    let mut objects: Vec<Object> = Vec::new();
    for name in names {
        match schema.find(kind, name)? {
            Some(object) if object.kind != kind.word() => {
                let message = format!(
                    "{} is a {}, not a {}",
                    object.name,
                    object.kind,
                    kind.word()
                );
                return Err(Error::new(ErrorKind::Sql(Code::WrongObjectType), message));
            }
            Some(object) if !objects.iter().any(|earlier| earlier.is(&object)) => {
                objects.push(object)
            }
            None if !if_exists => return Err(no_such(kind, name)),
            _ => {}
        }
    }
    Ok(objects)
}

fn drop_one(schema: &mut Schema<'_>, object: &Object) -> Result<()> {
    schema.execute(&format!("DROP {} {}", object.kind, object.qualified_name()))
}

/// Drops each table as a `DROP TABLE` of its own in one transaction would.
fn drop_tables(
    schema: &mut Schema<'_>,
    tables: &[Object],
    check: Option<&mut OrphanCheck>,
) -> Result<()> {
    let mut own_check = OrphanCheck::default();
    let check = check.unwrap_or(&mut own_check);
    for table in tables {
        schema.connection.set_foreign_keys(schema.checks_keys);
        table.table().check_drop(schema.connection, Some(check))?;
        schema.connection.set_foreign_keys(false);
        drop_one(schema, table)?;
    }
    own_check.run(schema.connection)
}

/// `positions` are in rising order.
pub(super) fn drop_constraints(
    schema: &mut Schema<'_>,
    draft: &mut Draft,
    positions: &[usize],
) -> Result<()> {
    for &position in positions.iter().rev() {
        schema.connection.check_progress()?;
        draft.drop_constraint(position)?;
    }
    Ok(())
}

/// Takes foreign keys that depend on `what` out of their tables, or fails if there are any.
pub(super) fn drop_references(
    schema: &mut Schema<'_>,
    keys: &[Reference],
    what: &str,
    dependents: Dependents,
) -> Result<()> {
    for keys in keys.chunk_by(|a, b| a.child.is(&b.child)) {
        let Reference { child, name, .. } = &keys[0];
        if dependents == Dependents::Restrict {
            return Err(depended_on(
                what,
                &format!("constraint {name} on table {}", child.name),
            ));
        }
        let mut draft = Draft::new(&child.sql);
        drop_constraints(
            schema,
            &mut draft,
            &Vec::from_iter(keys.iter().map(|key| key.position)),
        )?;
        rebuild(schema, child, &draft)?;
    }
    Ok(())
}

pub(super) fn views(schema: &mut Schema<'_>) -> Result<Vec<Object>> {
    let mut views = Vec::new();
    for name in schema.search_path(None)? {
        views.extend(schema.objects(&name, "type = 'view'")?);
    }
    Ok(views)
}

/// Drops tables or views. SQLite records no dependencies, so a view depends on them if it stops compiling.
pub(super) fn drop_with_views(
    schema: &mut Schema<'_>,
    objects: &[Object],
    dependents: Dependents,
) -> Result<()> {
    let compiles = |schema: &mut Schema<'_>, view: &Object| match schema
        .compile(&format!("SELECT * FROM {}", view.qualified_name()))
    {
        Err(error) if error.advice() == Advice::Fix && error.kind() != ErrorKind::OutOfMemory => {
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    };
    let mut working = Vec::new();
    for view in views(schema)? {
        if !objects.iter().any(|object| object.is(&view)) && compiles(schema, &view)? {
            working.push(view);
        }
    }
    objects
        .iter()
        .try_for_each(|object| drop_one(schema, object))?;
    for view in working {
        if compiles(schema, &view)? {
            continue;
        }
        if dependents == Dependents::Restrict {
            let names = Vec::from_iter(objects.iter().map(|object| &*object.name)).join(", ");
            return Err(depended_on(&names, &format!("view {}", view.name)));
        }
        drop_one(schema, &view)?;
    }
    Ok(())
}

pub(super) fn truncate(
    schema: &mut Schema<'_>,
    names: &[QualifiedName<'_>],
    restarts_identity: bool,
    dependents: Dependents,
) -> Result<()> {
    let mut tables = find_all(schema, ObjectKind::Table, names, false)?;
    let mut next = 0;
    while let Some(parent) = tables.get(next).cloned() {
        next += 1;
        for Reference { child, .. } in schema.references(&parent)? {
            if tables.iter().any(|listed| listed.is(&child)) {
                continue;
            } else if dependents == Dependents::Cascade {
                tables.push(Object::clone(&child));
            } else if schema.checks_keys {
                let message = format!(
                    "cannot truncate table {}, because a foreign key of table {} refers to it",
                    parent.name, child.name
                );
                let hint = format!(
                    "Truncate {} in the same statement, or add CASCADE.",
                    child.name
                );
                return Err(dolerite_sql::Error::unsupported(message)
                    .with_hint(hint)
                    .into());
            }
        }
    }
    for table in &tables {
        match has_delete_trigger(schema, table)? {
            true => empty(schema, table)?,
            false => schema.execute(&format!("DELETE FROM {}", table.qualified_name()))?,
        }
        rebuild_text_indexes(schema, table)?;
        if restarts_identity && schema.has(table, "sqlite_sequence")? {
            schema.execute(&format!(
                "DELETE FROM {} WHERE name = {}",
                table.sibling("sqlite_sequence"),
                quote_text(&table.name)
            ))?;
        }
    }
    Ok(())
}

fn has_delete_trigger(schema: &mut Schema<'_>, table: &Object) -> Result<bool> {
    let mut triggers = schema.objects_on(table, ObjectKind::Trigger)?;
    if schema.search_path(None)?.iter().any(|name| name == "temp") {
        let temporary = Object {
            schema: "temp".to_owned(),
            ..table.clone()
        };
        triggers.extend(schema.objects_on(&temporary, ObjectKind::Trigger)?);
    }
    let is_other = |trigger: &Object| {
        Trigger::parse(&trigger.sql).is_ok_and(|trigger| trigger.event != Event::Delete)
    };
    Ok(!table.is_virtual_table() && !triggers.iter().all(is_other))
}
