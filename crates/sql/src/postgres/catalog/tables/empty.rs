//! The tables of what does not exist here, such as policies and publications. Clients join them all the same.

use super::{Column, Source, Table};
use crate::postgres::Type;

/// Each line has a table's name, its OID, and a name and a type for each column.
const DEFINITIONS: &str = include_str!("empty.txt");

pub(super) fn tables() -> Vec<Table> {
    let table = |line| parse(line).expect("the definitions are tested");
    DEFINITIONS.lines().map(table).collect()
}

fn parse(line: &'static str) -> Option<Table> {
    let (head, columns) = line.split_once(": ")?;
    let (name, oid) = head.split_once(' ')?;
    let column = |column: &'static str| {
        let (name, kind) = column.split_once(' ')?;
        let scalar = Type::from_name(kind.trim_end_matches("[]"), &[])?;
        Some(Column {
            name,
            kind: if kind.ends_with("[]") {
                scalar.array()
            } else {
                scalar
            },
            key: None,
        })
    };
    let columns = columns.split(", ").map(column).collect::<Option<_>>()?;
    let source = Source {
        size: 1,
        groups: |_| Ok(0),
        fill: |_, _, _| Ok(()),
    };
    Some(Table::new(name, oid.parse().ok()?, columns, source))
}
