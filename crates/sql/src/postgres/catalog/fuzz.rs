//! The catalog of any definitions, and its functions with any arguments.

use std::sync::Arc;

use dolerite_fuzzkit::{Check, seeds};

use super::{Cache, Catalog, Database, Host, Memory, Schema, Users, functions, references, tables};
use crate::definition::Definition;
use crate::postgres::Type;
use crate::{Result, Value, Values};

/// The first line has arguments, with bars between them, and each other line a definition.
pub const CATALOGS: Check = Check {
    holds,
    seeds: || {
        seeds([
            "public.\"T\"|1|SELECT\n\
             CREATE TABLE T(id INTEGER PRIMARY KEY, a numeric(8, 2) UNIQUE CHECK (a > id), b REFERENCES T(a))\n\
             CREATE UNIQUE INDEX i ON T(lower(a) COLLATE nocase, b DESC) WHERE (a) > (1)",
            "timestamp(3) with time zone[]|-1\n\
             CREATE TABLE \"a b\"(x, y AS (x), PRIMARY KEY (y, x), FOREIGN KEY (x, y) REFERENCES \"a b\") STRICT\n\
             CREATE TRIGGER g AFTER UPDATE OF x ON \"a b\" BEGIN SELECT 1; END",
            "16 25|a|USAGE, CREATE\n\
             CREATE VIRTUAL TABLE w USING fts5(a)\nCREATE TABLE w_data(a)\nCREATE VIEW pg_class AS SELECT 1",
        ])
    },
};

struct Definitions<'a>(&'a str);

impl Host for Definitions<'_> {
    fn database_name(&self) -> &str {
        "app"
    }

    fn has_temporary_database(&self) -> bool {
        false
    }

    fn schema(&self) -> Result<Arc<Schema>> {
        Schema::load(self).map(Arc::new)
    }

    /// Answers the first of the queries of `sqlite_schema` with all the definitions.
    fn query(&self, sql: &str, visit: &mut dyn FnMut(&[Value<'_>])) -> Result<bool> {
        let is_first = sql.contains("main.sqlite_schema") && sql.ends_with("rootpage = 0");
        for line in self.0.lines().filter(|_| is_first) {
            if let Ok(definition) = Definition::parse(line) {
                let name = &definition.header().name.name.text;
                visit(&[Value::Text(name.as_bytes()), Value::Text(line.as_bytes())]);
            }
        }
        Ok(is_first)
    }

    fn memory(&self) -> Box<Memory> {
        Box::new(())
    }

    fn reserve(&self, _: &Memory, _: usize) -> Result<()> {
        Ok(())
    }

    fn keywords(&self) -> Vec<String> {
        Vec::new()
    }

    fn users(&self) -> Result<Users> {
        let (current, all) = (String::new(), Vec::new());
        Ok(Users { current, all })
    }

    fn databases(&self) -> Result<Vec<Database>> {
        Ok(Vec::new())
    }
}

/// Nothing panics, a table is found by the name that it is shown with, and a look-up finds each row that a scan does.
fn holds(input: &[u8]) -> bool {
    let Some((arguments, definitions)) = str::from_utf8(input)
        .ok()
        .and_then(|it| it.split_once('\n'))
    else {
        return false;
    };
    let (host, cache) = (Definitions(definitions), Cache::default());
    let catalog = Catalog::new(&host, &cache);
    let schema = catalog.schema().unwrap();
    let value = |text| str::parse(text).map_or(Value::Text(str::as_bytes(text)), Value::Integer);
    for function in functions::procedures() {
        let all = [function.name].into_iter().chain(arguments.split('|'));
        let all = all.take(1 + function.parameters.len()).map(value);
        let _ = catalog.call(&Vec::from_iter(all));
    }
    let own =
        || (0..schema.relations.len()).filter(|&at| !schema.relations[at].namespace.is_system());
    for relation in own().map(|at| &schema.relations[at]) {
        let shown = references::show(catalog, Type::RegClass, relation.oid).unwrap();
        let found = references::find(catalog, Type::RegClass, &shown).unwrap();
        let found = schema.relation(found.expect(&shown)).unwrap();
        assert!(found.name.eq_ignore_ascii_case(&relation.name));
    }
    for table in tables::all().iter().filter(|table| table.is_about_schema()) {
        own().for_each(|group| check_keys(catalog, table, group));
    }
    own().next().is_some()
}

fn check_keys(catalog: Catalog<'_>, table: &tables::Table, group: usize) {
    let mut values = Values::new();
    table.fill(catalog, group, u64::MAX, &mut values).unwrap();
    for (index, value) in values.iter().enumerate() {
        let column = index % table.columns().len();
        if value != Value::Null && table.estimate(Some(column)).is_some() {
            let mut groups = table.groups(catalog, Some((column, value))).unwrap();
            assert!(
                groups.any(|found| found == group),
                "{} {column}",
                table.name()
            );
        }
    }
}
