//! The tables of what every database has: schemas, types, functions, collations and the like.

use super::super::functions::{self, ARRAY_FUNCTIONS};
use super::super::model::{Collation, Namespace};
use super::super::rights::{self, OWNER_OID};
use super::super::types;
use super::{CHARS, NULL, OIDS, ONE, TEXTS, Table, vector};
use crate::postgres::Type::{self, *};
use crate::postgres::array;

pub(super) const HEAP: u32 = 2;
pub(super) const BTREE: u32 = 403;
pub(super) const DEFAULT_TABLESPACE: u32 = 1663;
/// PostgreSQL's number for the encoding.
pub const UTF8: i64 = 6;
const INTERNAL_LANGUAGE: u32 = 12;

pub(super) fn tables() -> Vec<Table> {
    let mut tables = vec![types(), procedures()];
    tables.extend(small_tables());
    tables
}

fn types() -> Table {
    // Clients tell an array by its functions. A type that is no array has none to show.
    fn array_function(kind: Option<Type>, which: usize) -> u32 {
        match kind {
            Some(Type::Array(_)) => ARRAY_FUNCTIONS[which].1,
            _ => 0,
        }
    }
    table! {
        "pg_catalog.pg_type", 1247, 60 rows, |catalog| for it in types::all(), for () in ONE;
        oid: Oid [Hashed] = it.oid,
        typname: Name [Hashed] = it.name,
        typnamespace: Oid = Namespace::Catalog.oid(),
        typowner: Oid = OWNER_OID,
        typlen: Int2 = it.kind.map_or(-1, types::length),
        typbyval: Bool = it.kind.is_some_and(types::is_by_value),
        typtype: Char = it.kind.map_or("p", |_| "b"),
        typcategory: Char = it.kind.map_or("P", types::category),
        typispreferred: Bool = it.kind.is_some_and(types::is_preferred),
        typisdefined: Bool = true, typdelim: Char = ",", typrelid: Oid = 0, typsubscript: RegProc = 0,
        typelem: Oid = it.kind.and_then(array::element_type).map_or(0, Type::oid),
        typarray: Oid = it.kind.filter(|kind| !matches!(kind, Type::Array(_))).map_or(0, |kind| kind.array().oid()),
        typinput: RegProc = array_function(it.kind, 0),
        typoutput: RegProc = array_function(it.kind, 1),
        typreceive: RegProc = array_function(it.kind, 2),
        typsend: RegProc = array_function(it.kind, 3),
        typmodin: RegProc = 0, typmodout: RegProc = 0, typanalyze: RegProc = 0,
        typalign: Char = it.kind.map_or("i", types::alignment),
        typstorage: Char = it.kind.map_or("p", types::storage),
        typnotnull: Bool = false, typbasetype: Oid = 0, typtypmod: Int4 = -1, typndims: Int4 = 0,
        typcollation: Oid = it.kind.map_or(0, types::collation),
        typdefaultbin: Text = NULL, typdefault: Text = NULL, typacl: TEXTS = NULL,
    }
}

fn procedures() -> Table {
    table! {
        "pg_catalog.pg_proc", 1255, 80 rows, |catalog| for it in functions::procedures(), for () in ONE;
        oid: Oid [Hashed] = it.oid,
        proname: Name [Hashed] = it.name,
        pronamespace: Oid = Namespace::Catalog.oid(),
        proowner: Oid = OWNER_OID,
        prolang: Oid = INTERNAL_LANGUAGE,
        procost: Float4 = 1.0, prorows: Float4 = 0.0, provariadic: Oid = 0, prosupport: RegProc = 0,
        prokind: Char = "f", prosecdef: Bool = false, proleakproof: Bool = false, proisstrict: Bool = true,
        proretset: Bool = false, provolatile: Char = "s", proparallel: Char = "s",
        pronargs: Int2 = it.parameters.len(),
        pronargdefaults: Int2 = 0,
        prorettype: Oid = it.result.oid(),
        proargtypes: OidVector = vector(it.parameters.iter().map(|kind| kind.oid())),
        proallargtypes: OIDS = NULL, proargmodes: CHARS = NULL, proargnames: TEXTS = NULL,
        proargdefaults: Text = NULL, protrftypes: OIDS = NULL,
        prosrc: Text = it.name,
        probin: Text = NULL, prosqlbody: Text = NULL, proconfig: TEXTS = NULL, proacl: TEXTS = NULL,
    }
}

fn collations() -> [(u32, &'static str); 5] {
    let [first, second] = Collation::ALL.map(|it| (it as u32, it.name()));
    [(100, "default"), (950, "C"), (951, "POSIX"), first, second]
}

fn small_tables() -> [Table; 6] {
    [
        table! {
            "pg_catalog.pg_namespace", 2615, 4 rows, |catalog| for it in catalog.namespaces()?, for () in ONE;
            oid: Oid [Hashed] = it.oid(),
            nspname: Name [Hashed] = it.name(),
            nspowner: Oid = OWNER_OID,
            nspacl: TEXTS = rights::list_in(catalog, *it, ["U", "UC"])?,
        },
        table! {
            "pg_catalog.pg_collation", 3456, 5 rows, |catalog| for (oid, name) in collations(), for () in ONE;
            oid: Oid [Hashed] = oid,
            collname: Name = name,
            collnamespace: Oid = Namespace::Catalog.oid(),
            collowner: Oid = OWNER_OID,
            collprovider: Char = if *name == "default" { "d" } else { "c" },
            collisdeterministic: Bool = Collation::named(name).is_none(),
            collencoding: Int4 = -1, collcollate: Text = "C", collctype: Text = "C",
            colliculocale: Text = NULL, collicurules: Text = NULL, collversion: Text = NULL,
        },
        table! {
            "pg_catalog.pg_am", 2601, 2 rows, |catalog|
            for (oid, name, kind) in [(HEAP, "heap", "t"), (BTREE, "btree", "i")], for () in ONE;
            oid: Oid [Hashed] = oid, amname: Name = name, amhandler: RegProc = 0, amtype: Char = kind,
        },
        table! {
            "pg_catalog.pg_tablespace", 1213, 1 rows, |catalog| for () in ONE, for () in ONE;
            oid: Oid = DEFAULT_TABLESPACE, spcname: Name = "pg_default", spcowner: Oid = OWNER_OID,
            spcacl: TEXTS = NULL, spcoptions: TEXTS = NULL,
        },
        table! {
            "pg_catalog.pg_language", 2612, 1 rows, |catalog| for () in ONE, for () in ONE;
            oid: Oid = INTERNAL_LANGUAGE, lanname: Name = "internal", lanowner: Oid = OWNER_OID,
            lanispl: Bool = false, lanpltrusted: Bool = false,
            lanplcallfoid: Oid = 0, laninline: Oid = 0, lanvalidator: Oid = 0, lanacl: TEXTS = NULL,
        },
        // The function of this name reads this.
        table! {
            "pg_catalog.pg_get_keywords", 12999, 150 rows, |catalog|
            for () in ONE, for word in catalog.host.keywords();
            word: Text = word.to_ascii_lowercase(),
        },
    ]
}
