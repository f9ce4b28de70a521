//! The rows of `pg_type`, and the names of types in SQL.

use std::sync::LazyLock;

use crate::postgres::{Digits, Type, array};

pub(super) const UNKNOWN: u32 = 705;
const DEFAULT_COLLATION: u32 = 100;
const C_COLLATION: u32 = 950;

/// Types that no value here has, but that clients' queries name.
const PSEUDO_TYPES: [(&str, u32); 4] = [
    ("unknown", UNKNOWN),
    ("record", 2249),
    ("void", 2278),
    ("trigger", 2279),
];

pub(super) struct Entry {
    pub oid: u32,
    pub name: String,
    /// A pseudo-type has none.
    pub kind: Option<Type>,
}

pub(super) fn all() -> &'static [Entry] {
    static ALL: LazyLock<Vec<Entry>> = LazyLock::new(|| {
        let entry = |oid, name, kind| Entry { oid, name, kind };
        let kinds = Type::scalars().flat_map(|scalar| [scalar, scalar.array()]);
        let real = kinds.map(|kind| entry(kind.oid(), internal_name(kind), Some(kind)));
        let pseudo = PSEUDO_TYPES.map(|(name, oid)| entry(oid, name.to_owned(), None));
        let mut all = Vec::from_iter(real.chain(pseudo));
        all.sort_by_key(|entry| entry.oid);
        all
    });
    &ALL
}

pub(super) fn find(oid: u32) -> Option<&'static Entry> {
    Some(&all()[all().binary_search_by_key(&oid, |entry| entry.oid).ok()?])
}

/// The OID of the type that a cast to `name` gives.
pub(super) fn named(name: &str) -> Option<u32> {
    let name = name.trim().to_ascii_lowercase();
    let name = name.strip_prefix("pg_catalog.").unwrap_or(&name);
    let (name, is_array) = (name.split_once('[')).map_or((name, false), |(it, _)| (it, true));
    let words = name.split([' ', '(', ')', ',']);
    let words = words.filter(|word| !word.bytes().all(|byte| byte.is_ascii_digit()));
    let name = Vec::from_iter(words).join(" ");
    match Type::from_name(&name, &[]) {
        Some(kind) if is_array => Some(kind.array().oid()),
        Some(kind) => Some(kind.oid()),
        None => (all().iter().find(|it| it.name == name.trim_matches('"')))
            .map(|entry| entry.oid)
            .filter(|_| !is_array),
    }
}

/// The name in `pg_type`.
pub(super) fn internal_name(kind: Type) -> String {
    match kind {
        Type::Array(element) => format!("_{element}"),
        _ => kind.to_string(),
    }
}

/// The name that `format_type` gives.
pub(super) fn sql_name(kind: Type, modifier: i64) -> String {
    let (start, end) = match kind {
        Type::Array(element) => return sql_name(*element, modifier) + "[]",
        Type::Bool => ("boolean", ""),
        Type::Int2 => ("smallint", ""),
        Type::Int4 => ("integer", ""),
        Type::Int8 => ("bigint", ""),
        Type::Float4 => ("real", ""),
        Type::Float8 => ("double precision", ""),
        Type::Char => ("\"char\"", ""),
        Type::Varchar => ("character varying", ""),
        Type::Time => ("time", " without time zone"),
        Type::Timestamp => ("timestamp", " without time zone"),
        Type::TimestampTz => ("timestamp", " with time zone"),
        Type::Numeric | Type::Decimal(_) if modifier >= 4 => {
            let digits = modifier - 4;
            return format!("numeric({},{})", digits >> 16, digits & 0x7ff);
        }
        _ => return kind.to_string(),
    };
    match kind {
        Type::Varchar if modifier > 4 => format!("{start}({})", modifier - 4),
        _ if modifier >= 0 && !end.is_empty() => format!("{start}({modifier}){end}"),
        _ => format!("{start}{end}"),
    }
}

/// The precision and scale of a decimal that states them.
pub(super) fn digits(kind: Type) -> Option<(i64, i64)> {
    match kind {
        Type::Decimal(Digits { precision, scale }) => Some((precision?.into(), scale?.into())),
        _ => None,
    }
}

/// The bytes that PostgreSQL's form of a value has, or -1 if that varies.
pub(super) fn length(kind: Type) -> i64 {
    use Type::*;
    match kind {
        Bool | Char => 1,
        Int2 => 2,
        Int4 | Float4 | Date | Oid => 4,
        _ if kind.is_reference() => 4,
        Int8 | Float8 | Time | Timestamp | TimestampTz => 8,
        Interval | Uuid => 16,
        Name => 64,
        _ => -1,
    }
}

pub(super) fn is_by_value(kind: Type) -> bool {
    (1..=8).contains(&length(kind))
}

pub(super) fn alignment(kind: Type) -> &'static str {
    match length(kind) {
        1 | 64 => "c",
        2 => "s",
        8 => "d",
        _ => "i",
    }
}

pub(super) fn storage(kind: Type) -> &'static str {
    if length(kind) < 0 { "x" } else { "p" }
}

/// The letter in `typcategory`.
pub(super) fn category(kind: Type) -> &'static str {
    match kind {
        Type::Bool => "B",
        Type::Char => "Z",
        Type::Interval => "T",
        Type::Bytea | Type::Uuid | Type::Json | Type::Jsonb => "U",
        _ if array::element_type(kind).is_some() => "A",
        _ if kind.is_text() => "S",
        _ if kind.is_moment() || kind == Type::Time => "D",
        _ => "N",
    }
}

pub(super) fn is_preferred(kind: Type) -> bool {
    use Type::*;
    matches!(kind, Bool | Text | Oid | Float8 | TimestampTz | Interval)
}

/// The OID of the type's collation, or 0 if it has none.
pub(super) fn collation(kind: Type) -> u32 {
    match kind.element().unwrap_or(kind) {
        Type::Text | Type::Varchar => DEFAULT_COLLATION,
        Type::Name => C_COLLATION,
        _ => 0,
    }
}
