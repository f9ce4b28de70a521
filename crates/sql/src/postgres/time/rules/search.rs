//! The conditions on a column's raw text by which an index finds moments in any spelling.
//!
//! Each condition holds for every row that the exact comparison accepts, so adding it changes no result. `bounds.rs`
//! gives the ranges. If an index starts with the column, one seek at each end narrows them to the spellings that the
//! table has there.

use super::compare::{is_local, key, key_of};
use super::operand::temporal;
use crate::postgres::Type;
use crate::postgres::bind::strict_name;
use crate::postgres::emit::{Emitter, Indexed, Typed, common_type};
use crate::postgres::rules::FirstRows;

/// An operand is repeated up to six times, and so would be again by a comparison around this one.
const LONGEST_REPEATED: usize = 4000;

/// The `GLOB` pattern of the timestamps that have an offset other than zero.
pub const WITH_OFFSET: &str = "*:*[+-]*[1-9]*";

/// Starts the name of the index of those timestamps that `CREATE INDEX` adds. The catalog does not show it.
pub const OFFSET_INDEX_PREFIX: &str = "dolerite_offsets_";

pub struct Search {
    /// The column's type and the zone of its values, as the bounds' functions take them.
    arguments: String,
    /// A subquery of the column's values, named `#v` so that it hides no name of the statement.
    values: String,
    leads_index: bool,
    has_time: bool,
}

impl Search {
    /// The search of a column that is compared as a `common`, if it has an index.
    pub fn new(emitter: &Emitter<'_>, value: &Typed, common: Type) -> Option<Self> {
        let kind = temporal(value).filter(|kind| kind.is_moment() && !emitter.is_stored())?;
        let column = value
            .column()
            .filter(|column| column.indexed != Indexed::No)?;
        let zone = if is_local(emitter, kind, common) {
            emitter.zone_literal()
        } else {
            "'UTC'".to_owned()
        };
        let [database, table, name] =
            [&column.database[..], &column.table, &column.name].map(strict_name);
        let values = format!("(SELECT {name} AS `#v` FROM {database}.{table})");
        // Without offsets, a `timestamptz` has the spellings of a `timestamp`, whose range is narrow.
        let (code, narrow) = (kind.code(), Type::Timestamp.code());
        let code = match kind == Type::TimestampTz && column.has_offset_index {
            true => format!(
                "iif(EXISTS (SELECT 1 FROM {values} WHERE `#v` GLOB '{WITH_OFFSET}'), {code}, {narrow})"
            ),
            false => code.to_string(),
        };
        Some(Self {
            arguments: format!("{code}, {zone}"),
            values,
            leads_index: column.indexed == Indexed::First,
            has_time: kind != Type::Date,
        })
    }

    /// Numbers sort before every text, where no range would meet them. So the lower bound is also shown the least
    /// value, or without an index for that the first row's, and fails if it is a number.
    pub fn lower(&self, key: &str) -> String {
        let sample = if self.leads_index {
            "min(`#v`)"
        } else {
            "`#v`"
        };
        let sample = format!("(SELECT {sample} FROM {} LIMIT 1)", self.values);
        let next = self.neighbour(
            "min",
            &format!(">= pg_time_lower({key}, {}, NULL, NULL)", self.arguments),
        );
        format!("pg_time_lower({key}, {}, {next}, {sample})", self.arguments)
    }

    pub fn upper(&self, key: &str) -> String {
        let previous = self.neighbour(
            "max",
            &format!("<= pg_time_upper({key}, {}, NULL)", self.arguments),
        );
        format!("pg_time_upper({key}, {}, {previous})", self.arguments)
    }

    fn neighbour(&self, extreme: &str, test: &str) -> String {
        match self.leads_index && self.has_time {
            true => format!(
                "(SELECT {extreme}(`#v`) FROM {} WHERE `#v` {test})",
                self.values
            ),
            false => "NULL".to_owned(),
        }
    }
}

/// Whether SQL gives the same value each time that a statement evaluates it.
pub fn can_repeat(sql: &str) -> bool {
    sql.len() <= LONGEST_REPEATED && {
        let sql = sql.to_ascii_lowercase();
        !sql.contains("random") && !sql.contains("pg_clock")
    }
}

/// Whether [`is_among`] would use an index for a list of values.
pub fn can_look_up(subject: &Typed, items: &[Typed]) -> bool {
    subject.is_searched
        && subject
            .column()
            .is_some_and(|column| column.indexed == Indexed::First)
        && temporal(subject).is_some_and(Type::is_moment)
        && !items.is_empty()
        && !items.iter().any(|item| item.has_columns)
}

/// `subject IN (query)`, if the subject and the query's `column` are values of this family that can be compared.
pub fn in_query(
    emitter: &mut Emitter<'_>,
    subject: &Typed,
    query: &str,
    column: &Typed,
) -> Option<String> {
    let member = temporal(column).filter(|_| !emitter.is_stored())?;
    common_type(temporal(subject)?, member).map(|_| is_among(emitter, subject, query, member))
}

/// `subject IN (query)`, where the query's one column has the type `member`.
///
/// With an index, this first finds each spelling in which the table has a member, and then the rows with those. A
/// member that the table lacks stands for itself, so that NULL and an empty query mean what they do in any `IN`.
pub fn is_among(emitter: &mut Emitter<'_>, subject: &Typed, query: &str, member: Type) -> String {
    let kind = temporal(subject).unwrap_or(member);
    let (common, members) = (
        common_type(kind, member).unwrap_or(Type::Interval),
        emitter.new_name(),
    );
    let (with, wanted) = (
        format!("WITH {members}(`#m`) AS ({query})"),
        key_of(emitter, "`#m`", member, common),
    );
    let Some(search) = Search::new(emitter, subject, common)
        .filter(|search| subject.is_searched && search.leads_index)
    else {
        return format!(
            "({} IN ({with} SELECT {wanted} FROM {members}))",
            key(emitter, subject, common)
        );
    };
    format!(
        "({} IN ({with} SELECT coalesce(found.`#v`, '?' || `#m`) FROM {members} LEFT JOIN {} AS found \
         ON found.`#v` >= {} AND found.`#v` <= {} AND {} = {wanted}))",
        emitter.operand(subject),
        search.values,
        search.lower(&wanted),
        search.upper(&wanted),
        key_of(emitter, "found.`#v`", kind, common),
    )
}

/// The keys of both sides of a join's condition, if no index can serve it. `own` is a column of `table`, the
/// one being joined, which SQLite must read last in an outer join.
pub fn join_keys(
    emitter: &Emitter<'_>,
    own: &Typed,
    other: &Typed,
    table: &str,
    is_outer: bool,
) -> Option<(String, String)> {
    let leads_index = |value: &Typed| {
        value
            .column()
            .is_some_and(|column| column.indexed == Indexed::First)
    };
    let common = common_type(temporal(own)?, temporal(other)?)?;
    let has_index = leads_index(own) || !is_outer && leads_index(other);
    let is_needed = own.is_stored && other.has_columns && !has_index && can_repeat(table);
    is_needed.then(|| (key(emitter, own, common), key(emitter, other, common)))
}

/// A condition that holds for the rows which come first by a column's value.
///
/// As many rows are read in the order of the index. None of the true first rows comes after the last of those by
/// value, so that value is a bound, and only the rows within it need sorting.
pub fn first_rows(emitter: &Emitter<'_>, rows: &FirstRows<'_>) -> Option<String> {
    let FirstRows {
        key: column,
        direction,
        source,
        count,
        ..
    } = rows;
    let kind = temporal(column)?;
    let search =
        Search::new(emitter, column, kind).filter(|_| can_repeat(&format!("{source} {count}")))?;
    let column = emitter.operand(column);
    let by_index =
        format!("(SELECT {column} AS `#r` {source} ORDER BY 1 {direction} LIMIT {count})");
    let (last, test, bound) = match rows.is_descending {
        true => ("min", ">=", search.lower("`#k`")),
        false => ("max", "<=", search.upper("`#k`")),
    };
    let last = format!(
        "(SELECT {last}({}) AS `#k` FROM {by_index})",
        key_of(emitter, "`#r`", kind, kind)
    );
    let within = format!("likelihood({column} {test} (SELECT {bound} FROM {last}), 0.001)");
    Some(match rows.may_be_null {
        true => format!(
            "({within} OR {column} IS (SELECT iif(count(*) > count(`#r`), NULL, '') FROM {by_index}))"
        ),
        false => within,
    })
}
