//! Whole statements that PostgreSQL has and SQLite lacks. One that does not match exactly is left
//! for SQLite to run or to refuse.

use crate::{Kind, Reader, quote_name, tokens};

use super::grammar::Grammar;
use crate::postgres::Translation;

pub fn rewrite(sql: &str) -> Option<Translation> {
    let mut reader = Reader::new(sql);
    let verb = reader.next()?;
    let (statements, tag) = if verb.is("DROP") {
        (drop_several(&mut reader)?, None)
    } else if verb.is("TRUNCATE") {
        (truncate(&mut reader)?, Some("TRUNCATE TABLE"))
    } else if verb.is("VACUUM") {
        (vacuum_tables(&mut reader)?, Some("VACUUM"))
    } else if verb.is("ALTER") {
        (add_key(&mut reader)?, Some("ALTER TABLE"))
    } else {
        return None;
    };
    reader.end()?;
    Some(Translation {
        statements,
        tag,
        ..Translation::default()
    })
}

fn drop_several(reader: &mut Reader<'_>) -> Option<Vec<String>> {
    let kind = ["TABLE", "VIEW", "INDEX"]
        .into_iter()
        .find(|kind| reader.take_all([kind]))?;
    let condition = if reader.take_all(["IF", "EXISTS"]) {
        " IF EXISTS"
    } else {
        ""
    };
    reader
        .list(|reader| {
            Some(format!(
                "DROP {kind}{condition} {}",
                reader.qualified_name()?
            ))
        })
        .filter(|statements| statements.len() > 1)
}

fn truncate(reader: &mut Reader<'_>) -> Option<Vec<String>> {
    reader.take_word("TABLE");
    reader.list(|reader| Some(format!("DELETE FROM {}", reader.qualified_name()?)))
}

fn vacuum_tables(reader: &mut Reader<'_>) -> Option<Vec<String>> {
    if reader.take_word("ANALYZE") {
        if reader.clone().end().is_some() {
            return Some(vec!["ANALYZE".to_owned()]);
        }
        return reader.list(|reader| Some(format!("ANALYZE {}", reader.qualified_name()?)));
    }
    // To SQLite the name is a schema's, so only pgbench's own tables are taken for tables.
    let table = reader
        .name()
        .filter(|name| name.text.starts_with("pgbench_"))?;
    // A table has no dead rows to remove. This only checks that it exists.
    Some(vec![format!("DELETE FROM {} WHERE 0", table.text)])
}

/// SQLite cannot add a key to a table, but a unique index and NOT NULL enforce the same.
fn add_key(reader: &mut Reader<'_>) -> Option<Vec<String>> {
    reader.expect(&["TABLE"])?;
    let (mut schema, mut table) = (String::new(), reader.name()?);
    if reader.take_word(".") {
        (schema, table) = (format!("{}.", table.text), reader.name()?);
    }
    reader.expect(&["ADD"])?;
    let constraint = if reader.take_word("CONSTRAINT") {
        Some(reader.name()?)
    } else {
        None
    };
    let is_primary = reader.take_all(["PRIMARY", "KEY"]);
    if !is_primary {
        reader.expect(&["UNIQUE"])?;
    }
    reader.expect(&["("])?;
    let columns = reader.list(|reader| Some(reader.name()?.unquoted()))?;
    reader.expect(&[")"])?;

    let index = quote_name(&match constraint {
        Some(name) => name.unquoted().into_owned(),
        None if is_primary => format!("{}_pkey", table.unquoted()),
        None => format!("{}_{}_key", table.unquoted(), columns.join("_")),
    });
    // Not in double quotes, in which SQLite takes a misspelt column for a string.
    let columns: Vec<_> = columns
        .iter()
        .map(|column| format!("`{}`", column.replace('`', "``")))
        .collect();
    let table = table.text;
    let mut statements = vec![format!(
        "CREATE UNIQUE INDEX {schema}{index} ON {table} ({})",
        columns.join(", ")
    )];
    if is_primary {
        let forbid_null =
            |column| format!("ALTER TABLE {schema}{table} ALTER COLUMN {column} SET NOT NULL");
        statements.extend(columns.iter().map(forbid_null));
    }
    Some(statements)
}

/// `CREATE TABLE …` less a final `WITH (fillfactor = n)`.
pub fn without_fill_factor(sql: &str) -> &str {
    fn start_of_option(sql: &str) -> Option<usize> {
        tokens(sql).next().filter(|verb| verb.is("CREATE"))?;
        let mut reader = Reader::new(sql);
        loop {
            let token = reader.next()?;
            if token.is(")") && reader.take_all(["WITH", "(", "fillfactor", "="]) {
                reader.take_kind(&[Kind::Number])?;
                reader.expect(&[")"])?;
                reader.end()?;
                return Some(token.end());
            }
        }
    }
    start_of_option(sql).map_or(sql, |start| &sql[..start])
}
