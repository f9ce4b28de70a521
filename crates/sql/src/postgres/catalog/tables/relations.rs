//! The tables of `pg_catalog` that describe the schema.

use super::super::definitions::{self, bracket_unless};
use super::super::model::{
    Column, Constraint, Index, Kind, Namespace, Origin, Relation, Source, Term, Trigger,
    position_of, spell_action,
};
use super::super::rights::{self, OWNER, OWNER_OID};
use super::super::{oid, types};
use super::system::{BTREE, HEAP};
use super::{INT2S, NULL, OIDS, TEXTS, Table, join, one_if, vector};
use crate::definition::{Event, Timing};
use crate::postgres::Type::{self, *};

pub(super) fn tables() -> Vec<Table> {
    let mut tables = vec![
        class(),
        attribute(),
        constraint(),
        index(),
        trigger(),
        description(),
    ];
    tables.extend(summaries());
    tables
}

fn class() -> Table {
    table! {
        "pg_catalog.pg_class", 1259, 1000 rows, |catalog|
        for it in catalog.relations()?, for () in one_if(!matches!(it.kind, Kind::Sequence));
        oid: Oid [Relation] = it.oid,
        relname: Name [RelationName] = it.name,
        relnamespace: Oid = it.namespace.oid(),
        reltype: Oid = 0, reloftype: Oid = 0,
        relowner: Oid = OWNER_OID,
        relam: Oid = match it.letter() { "r" => HEAP, "i" => BTREE, _ => 0 },
        relfilenode: Oid = 0, reltablespace: Oid = 0, relpages: Int4 = 0,
        reltuples: Float4 = it.analyzed_rows.unwrap_or(-1) as f64,
        relallvisible: Int4 = 0, reltoastrelid: Oid = 0,
        relhasindex: Bool = !it.indexes.is_empty(),
        relisshared: Bool = false,
        relpersistence: Char = if it.namespace == Namespace::Temporary { "t" } else { "p" },
        relkind: Char = it.letter(),
        relnatts: Int2 = catalog.columns(it)?.len(),
        relchecks: Int2 = it.constraints.iter().filter_map(Constraint::check).count(),
        relhasrules: Bool = false,
        relhastriggers: Bool = has_triggers(it),
        relhassubclass: Bool = false, relrowsecurity: Bool = false, relforcerowsecurity: Bool = false,
        relispopulated: Bool = true,
        relreplident: Char = if it.is_table() && !it.namespace.is_system() { "d" } else { "n" },
        relispartition: Bool = false, relrewrite: Oid = 0, relfrozenxid: Oid = 0, relminmxid: Oid = 0,
        relacl: TEXTS = match it.has_rows() {
            true => rights::list_in(catalog, it.namespace, ["r", "arwdDxt"])?,
            false => None,
        },
        reloptions: TEXTS = NULL, relpartbound: Text = NULL,
    }
}

/// PostgreSQL enforces foreign keys with triggers, so psql looks for keys from and to a table only if this is true.
fn has_triggers(relation: &Relation) -> bool {
    !relation.triggers.is_empty() || relation.has_foreign_keys
}

fn attribute() -> Table {
    table! {
        "pg_catalog.pg_attribute", 1249, 8000 rows, |catalog|
        for relation in catalog.relations()?, for (position, it) in catalog.columns(relation)?.iter().enumerate();
        attrelid: Oid [Relation] = relation.oid,
        attname: Name = it.name,
        atttypid: Oid = it.kind.oid(),
        attlen: Int2 = types::length(it.kind),
        attnum: Int2 = position + 1,
        attcacheoff: Int4 = -1,
        atttypmod: Int4 = it.modifier(),
        attndims: Int2 = matches!(it.kind, Type::Array(_)),
        attbyval: Bool = types::is_by_value(it.kind),
        attalign: Char = types::alignment(it.kind),
        attstorage: Char = types::storage(it.kind),
        attcompression: Char = "",
        attnotnull: Bool = it.is_not_null,
        atthasdef: Bool = it.expression().is_some(),
        atthasmissing: Bool = false,
        attidentity: Char = it.identity().map_or("", |(letter, _)| letter),
        attgenerated: Char = match it.source {
            Source::Generated { is_stored: true, .. } => "s",
            Source::Generated { .. } => "v",
            _ => "",
        },
        attisdropped: Bool = false, attislocal: Bool = true, attinhcount: Int2 = 0, attstattarget: Int2 = -1,
        attcollation: Oid = collation(it),
        attacl: TEXTS = NULL, attoptions: TEXTS = NULL, attfdwoptions: TEXTS = NULL, attmissingval: TEXTS = NULL,
    }
}

fn description() -> Table {
    table! {
        "pg_catalog.pg_description", 2609, 100 rows, |catalog|
        for relation in catalog.relations()?, for (number, text) in &relation.comments;
        objoid: Oid [Relation] = relation.oid,
        classoid: Oid = 1259,
        objsubid: Int4 = *number,
        description: Text = text,
    }
}

fn collation(column: &Column) -> u32 {
    (column.collation).map_or(types::collation(column.kind), |stated| stated as u32)
}

fn numbers(positions: &[usize]) -> String {
    format!(
        "{{{}}}",
        join(positions.iter().map(|position| position + 1), ",")
    )
}

fn constraint() -> Table {
    table! {
        "pg_catalog.pg_constraint", 2606, 2000 rows, |catalog|
        for table in catalog.relations()?, for (it, key) in table.constraints.iter().map(|it| (it, it.foreign_key()));
        oid: Oid [Constraint] = it.oid,
        conname: Name [Hashed] = it.name,
        connamespace: Oid = table.namespace.oid(),
        contype: Char = it.kind().0,
        condeferrable: Bool = key.is_some_and(|key| key.is_deferrable),
        condeferred: Bool = key.is_some_and(|key| key.is_deferred),
        convalidated: Bool = true,
        conrelid: Oid [Relation] = table.oid,
        contypid: Oid = 0,
        conindid: Oid [Hashed] = catalog.oid_at(it.index())?,
        conparentid: Oid = 0,
        confrelid: Oid [Hashed] = catalog.oid_at(key.and_then(|key| key.parent))?,
        confupdtype: Char = key.map_or(" ", |key| spell_action(key.on_update).0),
        confdeltype: Char = key.map_or(" ", |key| spell_action(key.on_delete).0),
        confmatchtype: Char = key.map_or(" ", |_| "s"),
        conislocal: Bool = true, coninhcount: Int2 = 0,
        connoinherit: Bool = it.check().is_none(),
        conkey: INT2S = (!it.columns.is_empty()).then(|| numbers(&it.columns)),
        confkey: INT2S = key.map(|key| numbers(&key.parent_columns)),
        conpfeqop: OIDS = NULL, conppeqop: OIDS = NULL, conffeqop: OIDS = NULL,
        confdelsetcols: INT2S = NULL, conexclop: OIDS = NULL,
        conbin: Text = it.check().map(|check| bracket_unless(false, check)),
    }
}

fn index() -> Table {
    table! {
        "pg_catalog.pg_index", 2610, 1000 rows, |catalog|
        for relation in catalog.relations()?, for it in relation.index().into_iter();
        indexrelid: Oid [Relation] = relation.oid,
        indrelid: Oid [Hashed] = catalog.oid_at(Some(it.table))?,
        indnatts: Int2 = it.terms.len(),
        indnkeyatts: Int2 = it.terms.len(),
        indisunique: Bool = it.is_unique(),
        indnullsnotdistinct: Bool = false,
        indisprimary: Bool = it.origin == Origin::PrimaryKey,
        indisexclusion: Bool = false, indimmediate: Bool = true, indisclustered: Bool = false, indisvalid: Bool = true,
        indcheckxmin: Bool = false, indisready: Bool = true, indislive: Bool = true, indisreplident: Bool = false,
        indkey: Int2Vector = vector(it.terms.iter().map(|term| term.column().map_or(0, |position| position + 1))),
        indcollation: OidVector = vector(catalog.columns(relation)?.iter().map(collation)),
        indclass: OidVector = vector(it.terms.iter().map(|_| 0)),
        // The bits mean descending and NULLs first. Neither order puts NULLs where PostgreSQL does, but a client
        // that was told so would write `NULLS FIRST` into a definition, which SQLite refuses.
        indoption: Int2Vector = vector(it.terms.iter().map(|term| if term.is_descending { 3 } else { 0 })),
        indexprs: Text = expressions(it),
        indpred: Text = it.predicate.as_ref().map(|predicate| bracket_unless(false, predicate)),
    }
}

fn expressions(index: &Index) -> Option<String> {
    let expressions = Vec::from_iter(index.terms.iter().filter_map(Term::expression));
    (!expressions.is_empty()).then(|| expressions.join(", "))
}

fn trigger() -> Table {
    table! {
        "pg_catalog.pg_trigger", 2620, 1000 rows, |catalog|
        for table in catalog.relations()?, for it in &table.triggers;
        oid: Oid [Hashed] = it.oid,
        tgrelid: Oid [Relation] = table.oid,
        tgparentid: Oid = 0,
        tgname: Name = it.name,
        tgfoid: Oid = 0,
        tgtype: Int2 = trigger_bits(it),
        tgenabled: Char = "O", tgisinternal: Bool = false,
        tgconstrrelid: Oid = 0, tgconstrindid: Oid = 0, tgconstraint: Oid = 0,
        tgdeferrable: Bool = false, tginitdeferred: Bool = false, tgnargs: Int2 = 0,
        tgattr: Int2Vector = {
            let columns = catalog.columns(table)?;
            vector(it.columns.iter().filter_map(|name| Some(position_of(columns, name)? + 1)))
        },
        tgargs: Bytea = NULL,
        tgqual: Text = it.condition,
        tgoldtable: Name = NULL, tgnewtable: Name = NULL,
    }
}

fn trigger_bits(trigger: &Trigger) -> i32 {
    const FOR_EACH_ROW: i32 = 1;
    let timing = match trigger.timing {
        Timing::After => 0,
        Timing::Before => 2,
        Timing::InsteadOf => 64,
    };
    let event = match trigger.event {
        Event::Insert => 4,
        Event::Delete => 8,
        Event::Update => 16,
    };
    FOR_EACH_ROW | timing | event
}

fn summaries() -> [Table; 5] {
    [
        table! {
            "pg_catalog.pg_attrdef", 2604, 2000 rows, |catalog|
            for table in catalog.relations()?,
            for (position, it) in table.declared_columns().iter().enumerate().filter(|it| it.1.expression().is_some());
            oid: Oid = oid::of(&[table.namespace.name(), &table.name, "default", &it.name]),
            adrelid: Oid [Relation] = table.oid,
            adnum: Int2 = position + 1,
            adbin: Text = it.expression(),
        },
        table! {
            "pg_catalog.pg_sequence", 2224, 1000 rows, |catalog|
            for it in catalog.relations()?, for () in one_if(matches!(it.kind, Kind::Sequence));
            seqrelid: Oid [Relation] = it.oid,
            seqtypid: Oid = Int8.oid(),
            seqstart: Int8 = 1, seqincrement: Int8 = 1, seqmax: Int8 = i64::MAX, seqmin: Int8 = 1,
            seqcache: Int8 = 1, seqcycle: Bool = false,
        },
        table! {
            "pg_catalog.pg_tables", 12033, 1000 rows, |catalog|
            for it in catalog.relations()?, for () in one_if(it.is_table());
            schemaname: Name = it.namespace.name(),
            tablename: Name [RelationName] = it.name,
            tableowner: Name = OWNER,
            tablespace: Name = NULL,
            hasindexes: Bool = !it.indexes.is_empty(),
            hasrules: Bool = false,
            hastriggers: Bool = has_triggers(it),
            rowsecurity: Bool = false,
        },
        table! {
            "pg_catalog.pg_views", 12028, 1000 rows, |catalog|
            for it in catalog.relations()?, for () in one_if(it.is_view());
            schemaname: Name = it.namespace.name(),
            viewname: Name [RelationName] = it.name,
            viewowner: Name = OWNER,
            definition: Text = definitions::view(it),
        },
        table! {
            "pg_catalog.pg_indexes", 12043, 1000 rows, |catalog|
            for relation in catalog.relations()?, for it in relation.index().into_iter();
            schemaname: Name = relation.namespace.name(),
            tablename: Name [Hashed] = catalog.relations()?[it.table].name,
            indexname: Name [RelationName] = relation.name,
            tablespace: Name = NULL,
            indexdef: Text = definitions::index(catalog.schema()?, &relation.name, it, false),
        },
    ]
}
