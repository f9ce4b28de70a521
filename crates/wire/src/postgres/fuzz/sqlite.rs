//! SQLite in process, as the judge of translations.

use dolerite_sql::postgres::{self, Context, Relations, Schema, Translation, Zone};
use dolerite_sql::{Code, Error, Result, Value, Values};
use rusqlite::Connection;
use rusqlite::types::ValueRef;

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

pub struct Sqlite(pub Connection);

impl Sqlite {
    pub fn new() -> Self {
        let connection = Connection::open_in_memory().unwrap();
        connection.execute_batch(SCHEMA).unwrap();
        Self(connection)
    }

    pub fn translate(&mut self, sql: &str) -> Result<Translation> {
        let context = Context {
            database: "app",
            user: "o'neil",
            server_version: "16.0",
            zone: &Zone::default(),
        };
        postgres::translate(sql, &[], context, self, &mut Relations::default())
    }
}

impl Schema for Sqlite {
    fn rows(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>> {
        let arguments = rusqlite::params_from_iter(parameters.iter().map(Value::as_str));
        let read = || {
            let mut statement = self.0.prepare_cached(sql)?;
            let width = statement.column_count();
            let mut rows = statement.query(arguments)?;
            let mut all = Vec::new();
            while let Some(row) = rows.next()? {
                all.push(
                    (0..width)
                        .map(|index| to_value(row.get_ref_unwrap(index)))
                        .collect(),
                );
            }
            Ok(all)
        };
        read().map_err(|error: rusqlite::Error| Error::new(Code::UndefinedTable, error.to_string()))
    }
}

fn to_value(value: ValueRef<'_>) -> Value<'_> {
    match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(integer) => Value::Integer(integer),
        ValueRef::Real(real) => Value::Real(real),
        ValueRef::Text(text) => Value::Text(text),
        ValueRef::Blob(blob) => Value::Blob(blob),
    }
}
