//! `information_schema`.

use super::super::definitions::{self, bracket_unless};
use super::super::model::{
    Column, Constraint, Namespace, Origin, Relation, Rule, Source, spell_action,
};
use super::super::rights::{self, OWNER, Role};
use super::super::{Catalog, types};
use super::{NULL, ONE, Table, one_if};
use crate::Result;
use crate::definition::{Event, Timing};
use crate::postgres::Type::{self, *};

pub(super) fn tables() -> Vec<Table> {
    let mut tables = vec![columns(), triggers()];
    tables.extend(relations());
    tables.extend(constraints());
    tables.extend(column_usage());
    tables.extend(privileges());
    tables
}

fn yes(truth: bool) -> &'static str {
    if truth { "YES" } else { "NO" }
}

fn relations() -> [Table; 4] {
    [
        table! {
            "information_schema.schemata", 13502, 4 rows, |catalog|
            for it in catalog.namespaces()?, for () in ONE;
            catalog_name: Name = catalog.database_name(),
            schema_name: Name = it.name(),
            schema_owner: Name = OWNER,
            default_character_set_catalog: Name = NULL, default_character_set_schema: Name = NULL,
            default_character_set_name: Name = NULL, sql_path: Varchar = NULL,
        },
        table! {
            "information_schema.character_sets", 13371, 1 rows, |catalog| for () in ONE, for () in ONE;
            character_set_catalog: Name = NULL, character_set_schema: Name = NULL,
            character_set_name: Name = "UTF8", character_repertoire: Name = "UCS", form_of_use: Name = "UTF8",
            default_collate_catalog: Name = catalog.database_name(),
            default_collate_schema: Name = Namespace::Catalog.name(), default_collate_name: Name = "C",
        },
        table! {
            "information_schema.tables", 13545, 1000 rows, |catalog|
            for it in catalog.relations()?, for () in one_if(it.has_rows());
            table_catalog: Name = catalog.database_name(),
            table_schema: Name = it.namespace.name(),
            table_name: Name [RelationName] = it.name,
            table_type: Varchar = match it.namespace {
                Namespace::Temporary => "LOCAL TEMPORARY",
                _ if it.is_view() => "VIEW",
                _ => "BASE TABLE",
            },
            self_referencing_column_name: Name = NULL, reference_generation: Varchar = NULL,
            user_defined_type_catalog: Name = NULL, user_defined_type_schema: Name = NULL,
            user_defined_type_name: Name = NULL,
            is_insertable_into: Varchar = yes(it.accepts(Event::Insert)),
            is_typed: Varchar = "NO", commit_action: Varchar = NULL,
        },
        table! {
            "information_schema.views", 13603, 1000 rows, |catalog|
            for it in catalog.relations()?, for () in one_if(it.is_view());
            table_catalog: Name = catalog.database_name(),
            table_schema: Name = it.namespace.name(),
            table_name: Name [RelationName] = it.name,
            view_definition: Varchar = definitions::view(it),
            check_option: Varchar = "NONE", is_updatable: Varchar = "NO", is_insertable_into: Varchar = "NO",
            is_trigger_updatable: Varchar = yes(it.accepts(Event::Update)),
            is_trigger_deletable: Varchar = yes(it.accepts(Event::Delete)),
            is_trigger_insertable_into: Varchar = yes(it.accepts(Event::Insert)),
        },
    ]
}

/// A number type's precision, the radix that it is counted in, and its scale.
fn numeric_digits(kind: Type) -> [Option<i64>; 3] {
    let digits = types::digits(kind);
    match kind {
        Int2 | Int4 | Int8 => [Some(8 * types::length(kind)), Some(2), Some(0)],
        Float4 => [Some(24), Some(2), None],
        Float8 => [Some(53), Some(2), None],
        Numeric | Decimal(_) => [digits.map(|it| it.0), Some(10), digits.map(|it| it.1)],
        _ => [None; 3],
    }
}

fn generation(column: &Column) -> Option<&str> {
    (column.expression()).filter(|_| matches!(column.source, Source::Generated { .. }))
}

fn columns() -> Table {
    table! {
        "information_schema.columns", 13416, 8000 rows, |catalog|
        for table in catalog.relations()?,
        for (position, it) in (if table.has_rows() { catalog.columns(table)? } else { &[] }).iter().enumerate();
        table_catalog: Name = catalog.database_name(),
        table_schema: Name = table.namespace.name(),
        table_name: Name [RelationName] = table.name,
        column_name: Name = it.name,
        ordinal_position: Int4 = position + 1,
        column_default: Varchar = it.expression().filter(|_| generation(it).is_none()),
        is_nullable: Varchar = yes(!it.is_not_null),
        data_type: Varchar = it.kind.element().map_or_else(|| types::sql_name(it.kind, -1), |_| "ARRAY".to_owned()),
        character_maximum_length: Int4 = it.length,
        character_octet_length: Int4 = matches!(it.kind, Text | Varchar).then_some(1 << 30),
        numeric_precision: Int4 = numeric_digits(it.kind)[0],
        numeric_precision_radix: Int4 = numeric_digits(it.kind)[1],
        numeric_scale: Int4 = numeric_digits(it.kind)[2],
        datetime_precision: Int4 = match it.kind {
            Date => Some(0),
            Time | Timestamp | TimestampTz | Interval => Some(6),
            _ => None,
        },
        interval_type: Varchar = NULL, interval_precision: Int4 = NULL,
        character_set_catalog: Name = NULL, character_set_schema: Name = NULL, character_set_name: Name = NULL,
        collation_catalog: Name = it.collation.map(|_| catalog.database_name()),
        collation_schema: Name = it.collation.map(|_| Namespace::Catalog.name()),
        collation_name: Name = it.collation.map(|collation| collation.name()),
        domain_catalog: Name = NULL, domain_schema: Name = NULL, domain_name: Name = NULL,
        udt_catalog: Name = catalog.database_name(),
        udt_schema: Name = Namespace::Catalog.name(),
        udt_name: Name = types::internal_name(it.kind),
        scope_catalog: Name = NULL, scope_schema: Name = NULL, scope_name: Name = NULL,
        maximum_cardinality: Int4 = NULL,
        dtd_identifier: Name = (position + 1).to_string(),
        is_self_referencing: Varchar = "NO",
        is_identity: Varchar = yes(it.is_identity()),
        identity_generation: Varchar = it.identity().map(|(_, words)| words),
        identity_start: Varchar = it.is_identity().then_some("1"),
        identity_increment: Varchar = it.is_identity().then_some("1"),
        identity_maximum: Varchar = it.is_identity().then(|| i64::MAX.to_string()),
        identity_minimum: Varchar = it.is_identity().then_some("1"),
        identity_cycle: Varchar = "NO",
        is_generated: Varchar = generation(it).map_or("NEVER", |_| "ALWAYS"),
        generation_expression: Varchar = generation(it),
        is_updatable: Varchar = yes(table.accepts(Event::Update)),
    }
}

/// The key that a foreign key refers to. A unique index is none, although it can be referred to.
fn parent_key<'a>(catalog: Catalog<'a>, child: &Constraint) -> Result<Option<&'a Relation>> {
    let relations = catalog.relations()?;
    let is_key = |it: &&Relation| {
        (it.index()).is_some_and(|index| !matches!(index.origin, Origin::Statement { .. }))
    };
    Ok(child.index().map(|at| &relations[at]).filter(is_key))
}

fn constraints() -> [Table; 3] {
    [
        table! {
            "information_schema.table_constraints", 13531, 2000 rows, |catalog|
            for table in catalog.relations()?, for it in &table.constraints;
            constraint_catalog: Name = catalog.database_name(),
            constraint_schema: Name = table.namespace.name(),
            constraint_name: Name [Hashed] = it.name,
            table_catalog: Name = catalog.database_name(),
            table_schema: Name = table.namespace.name(),
            table_name: Name [RelationName] = table.name,
            constraint_type: Varchar = it.kind().1,
            is_deferrable: Varchar = yes(it.foreign_key().is_some_and(|key| key.is_deferrable)),
            initially_deferred: Varchar = yes(it.foreign_key().is_some_and(|key| key.is_deferred)),
            enforced: Varchar = "YES",
            nulls_distinct: Varchar = matches!(it.rule, Rule::Unique { .. }).then_some("YES"),
        },
        table! {
            "information_schema.check_constraints", 13381, 1000 rows, |catalog|
            for table in catalog.relations()?,
            for (it, check) in table.constraints.iter().filter_map(|it| Some((it, it.check()?)));
            constraint_catalog: Name = catalog.database_name(),
            constraint_schema: Name = table.namespace.name(),
            constraint_name: Name [Hashed] = it.name,
            check_clause: Varchar = bracket_unless(false, check),
        },
        table! {
            "information_schema.referential_constraints", 13459, 1000 rows, |catalog|
            for table in catalog.relations()?,
            for (it, key) in table.constraints.iter().filter_map(|it| Some((it, it.foreign_key()?)));
            constraint_catalog: Name = catalog.database_name(),
            constraint_schema: Name = table.namespace.name(),
            constraint_name: Name [Hashed] = it.name,
            unique_constraint_catalog: Name = parent_key(catalog, it)?.map(|_| catalog.database_name()),
            unique_constraint_schema: Name = parent_key(catalog, it)?.map(|key| key.namespace.name()),
            unique_constraint_name: Name [Hashed] = parent_key(catalog, it)?.map(|key| &key.name),
            match_option: Varchar = "NONE",
            update_rule: Varchar = spell_action(key.on_update).1,
            delete_rule: Varchar = spell_action(key.on_delete).1,
        },
    ]
}

/// Where a foreign key's column at `position` stands in the index that the key refers to, counted from 1.
fn position_in_parent(
    catalog: Catalog<'_>,
    child: &Constraint,
    position: usize,
) -> Result<Option<usize>> {
    let relations = catalog.relations()?;
    Ok(child.foreign_key().and_then(|key| {
        let column = key.parent_columns.get(position).copied();
        let mut terms = relations[key.parent_index?].index()?.terms.iter();
        Some(terms.position(|term| term.column() == column)? + 1)
    }))
}

/// The columns that a table's constraints use, which for a foreign key are those of its parent.
fn used_columns<'a>(
    relations: &'a [Relation],
    table: &'a Relation,
) -> impl Iterator<Item = (&'a Constraint, &'a Relation, &'a Column)> {
    table.constraints.iter().flat_map(move |constraint| {
        let (owner, positions) = match constraint.foreign_key() {
            Some(key) => (
                key.parent.map_or(table, |at| &relations[at]),
                &key.parent_columns,
            ),
            None => (table, &constraint.columns),
        };
        (positions.iter()).map(move |&at| (constraint, owner, &owner.declared_columns()[at]))
    })
}

fn column_usage() -> [Table; 2] {
    [
        table! {
            "information_schema.key_column_usage", 13449, 2000 rows, |catalog|
            for table in catalog.relations()?,
            for (it, position) in (table.constraints.iter().filter(|it| it.check().is_none()))
                .flat_map(|it| (0..it.columns.len()).map(move |position| (it, position)));
            constraint_catalog: Name = catalog.database_name(),
            constraint_schema: Name = table.namespace.name(),
            constraint_name: Name [Hashed] = it.name,
            table_catalog: Name = catalog.database_name(),
            table_schema: Name = table.namespace.name(),
            table_name: Name [RelationName] = table.name,
            column_name: Name = table.declared_columns()[it.columns[position]].name,
            ordinal_position: Int4 = position + 1,
            position_in_unique_constraint: Int4 = position_in_parent(catalog, it, position)?,
        },
        table! {
            "information_schema.constraint_column_usage", 13421, 2000 rows, |catalog|
            for table in catalog.relations()?, for (it, owner, column) in used_columns(catalog.relations()?, table);
            table_catalog: Name = catalog.database_name(),
            table_schema: Name = owner.namespace.name(),
            table_name: Name [Hashed] = owner.name,
            column_name: Name = column.name,
            constraint_catalog: Name = catalog.database_name(),
            constraint_schema: Name = table.namespace.name(),
            constraint_name: Name [Hashed] = it.name,
        },
    ]
}

fn triggers() -> Table {
    table! {
        "information_schema.triggers", 13560, 1000 rows, |catalog|
        for table in catalog.relations()?, for it in &table.triggers;
        trigger_catalog: Name = catalog.database_name(),
        trigger_schema: Name = table.namespace.name(),
        trigger_name: Name = it.name,
        event_manipulation: Varchar = match it.event {
            Event::Insert => "INSERT",
            Event::Update => "UPDATE",
            Event::Delete => "DELETE",
        },
        event_object_catalog: Name = catalog.database_name(),
        event_object_schema: Name = table.namespace.name(),
        event_object_table: Name [RelationName] = table.name,
        // SQLite promises no order.
        action_order: Int4 = NULL,
        action_condition: Varchar = it.condition,
        action_statement: Varchar = it.body,
        action_orientation: Varchar = "ROW",
        action_timing: Varchar = match it.timing {
            Timing::Before => "BEFORE",
            Timing::After => "AFTER",
            Timing::InsteadOf => "INSTEAD OF",
        },
        action_reference_old_table: Name = NULL, action_reference_new_table: Name = NULL,
        action_reference_old_row: Name = NULL, action_reference_new_row: Name = NULL,
        created: TimestampTz = NULL,
    }
}

fn privileges_on<'a>(
    roles: &'a [Role],
    table: &'a Relation,
) -> impl Iterator<Item = (&'a Role, &'static str)> {
    let roles = roles.iter().filter(|_| table.has_rows());
    roles.flat_map(|role| {
        (rights::on_tables(role.access_in(table.namespace)).iter()).map(move |it| (role, it.0))
    })
}

fn privileges() -> [Table; 3] {
    let grants = || {
        table! {
            "information_schema.table_privileges", 13536, 8000 rows, |catalog|
            for table in catalog.relations()?, for (role, privilege) in privileges_on(catalog.roles()?, table);
            grantor: Name = OWNER,
            grantee: Name = role.name,
            table_catalog: Name = catalog.database_name(),
            table_schema: Name = table.namespace.name(),
            table_name: Name [RelationName] = table.name,
            privilege_type: Varchar = privilege,
            is_grantable: Varchar = yes(role.is_superuser),
            with_hierarchy: Varchar = yes(privilege == "SELECT"),
        }
    };
    [
        grants(),
        grants().renamed("information_schema.role_table_grants", 13540),
        table! {
            "information_schema.enabled_roles", 13445, 4 rows, |catalog|
            for it in catalog.roles()?, for () in one_if(catalog.current_role()?.is_member_of(it));
            role_name: Name = it.name,
        },
    ]
}
