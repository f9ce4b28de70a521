//! Inference against SQLite in process, for tests and fuzzing.

use dolerite_node::{Column, Value, Values};
use rusqlite::Connection;
use rusqlite::types::ValueRef;

use super::{Inferred, Relations, Schema, infer_from};
use crate::postgres::dialect::Rewritten;

const SCHEMA: &str = "
    CREATE TABLE item(id INTEGER PRIMARY KEY, name TEXT, total AS (price * 2), price REAL, sold BOOLEAN, at TIMESTAMP, loose);
    CREATE TABLE \"Tag\"(id INT4, \"La bel\" VARCHAR(9), data BLOB, cost NUMERIC, name UUID);
    CREATE VIEW summary(label, n, anything) AS SELECT name, count(*), loose FROM item GROUP BY name;
    CREATE TABLE shadowed(a INT);
    CREATE VIEW beneath AS SELECT a + 0 AS a FROM shadowed;
    CREATE TEMP TABLE shadowed(a TEXT);
    CREATE VIRTUAL TABLE doc USING fts5(body);
    INSERT INTO item VALUES (1, '007', 1.5, 1, '2026-01-31 12:00:00', 2.5), (2, 'b', 2, 0, NULL, 'x');
    INSERT INTO tag VALUES (1, 'l', x'00', 1.25, NULL), (3, '4', x'', 2, NULL);";

impl Schema for Connection {
    fn rows(&mut self, sql: &str, parameters: &Values) -> Option<Vec<Values>> {
        let arguments = parameters.iter().map(|value| match value {
            Value::Text(text) => str::from_utf8(text).unwrap(),
            _ => unreachable!("names are text"),
        });
        let mut statement = self.prepare_cached(sql).unwrap();
        let width = statement.column_count();
        let rows = statement.query_map(rusqlite::params_from_iter(arguments), |row| {
            let mut values = Values::new();
            for index in 0..width {
                values.push(match row.get_ref(index)? {
                    ValueRef::Integer(integer) => Value::Integer(integer),
                    other => Value::Text(other.as_bytes()?),
                });
            }
            Ok(values)
        });
        rows.unwrap().collect::<Result<_, _>>().ok()
    }
}

pub fn database() -> Connection {
    let connection = Connection::open_in_memory().unwrap();
    connection.execute_batch(SCHEMA).unwrap();
    connection
}

/// `None` if SQLite refuses the statement.
pub fn infer(connection: &mut Connection, rewritten: &Rewritten) -> Option<Inferred> {
    let statement = connection.prepare(&rewritten.statements[0]).ok()?;
    let column = |column: rusqlite::Column<'_>| Column {
        name: column.name().to_owned(),
        declared_type: column.decl_type().map(str::to_owned),
    };
    let columns: Vec<_> = statement.columns().map(column).collect();
    let count = statement.parameter_count();
    drop(statement);
    let relations = &mut Relations::default();
    let inferred = infer_from(connection, relations, rewritten, count, &columns);
    assert_eq!(inferred.parameters.len(), count);
    assert_eq!(inferred.columns.len(), columns.len());
    Some(inferred)
}
