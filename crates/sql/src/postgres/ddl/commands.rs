//! Statements about objects that SQLite lacks, and about upkeep. One does nothing only where PostgreSQL's would have
//! no effect that a query could see.

use super::rewrite::{Rewrite, refusal};
use crate::definition::{Cursor, QualifiedName};
use crate::postgres::Translation;
use crate::token::string_value;
use crate::{Code, Error, Kind, Reader, Result, quote_name, quote_text};

const SEQUENCES: &str =
    "Declare the key SERIAL. To set its next id, use ALTER TABLE … ALTER COLUMN … RESTART WITH.";
const FUNCTIONS: &str = "Put the logic in the program, in a view, or in the body of a trigger.";
const TYPES: &str = "Use text with a CHECK, as in: mood text CHECK (mood IN ('sad', 'happy')).";
const SCHEMAS: &str = "A database has the one schema public. Use CREATE DATABASE and DROP DATABASE to keep tables apart.";

/// The kinds of object that cannot exist, with the tag of their `DROP`, and what to do instead.
const LACKING: [(&str, &str); 10] = [
    ("DROP SEQUENCE", SEQUENCES),
    ("DROP TYPE", TYPES),
    ("DROP DOMAIN", TYPES),
    ("DROP FUNCTION", FUNCTIONS),
    ("DROP PROCEDURE", FUNCTIONS),
    ("DROP AGGREGATE", FUNCTIONS),
    ("DROP RULE", "Use an INSTEAD OF trigger on a view."),
    (
        "DROP POLICY",
        "Rights apply to whole databases, so give each tenant a database.",
    ),
    (
        "DROP MATERIALIZED VIEW",
        "Use a view, or CREATE TABLE … AS.",
    ),
    (
        "DROP STATISTICS",
        "ANALYZE gathers statistics for each index.",
    ),
];

pub fn no_sequences() -> Error {
    refusal("a sequence", SEQUENCES)
}

fn tagged(tag: &'static str, statements: Vec<String>) -> Result<Option<Translation>> {
    Ok(Some(Translation {
        statements,
        tag: Some(tag),
        ..Translation::default()
    }))
}

/// Gives `None` for any other statement.
pub fn translate<'a>(
    rewrite: &mut Rewrite<'_, 'a>,
    reader: Reader<'a>,
) -> Result<Option<Translation>> {
    let cursor = &mut Cursor::new(reader);
    let verb = cursor
        .next()
        .map(|verb| verb.text.to_ascii_uppercase())
        .unwrap_or_default();
    match &*verb {
        "VACUUM" | "ANALYZE" => return vacuum(rewrite, cursor, verb == "VACUUM"),
        "REINDEX" => return reindex(rewrite, cursor),
        "COMMENT" => return comment(rewrite, cursor),
        "TRUNCATE" => return Ok(None),
        _ => {}
    }
    cursor.takes(&["OR", "REPLACE"]);
    let _ = cursor.take_word("TEMP") || cursor.take_word("TEMPORARY");
    for (tag, hint) in LACKING {
        let kind = &tag["DROP ".len()..];
        if cursor.take_all(kind.split(' ')) {
            return match verb == "DROP" && cursor.takes(&["IF", "EXISTS"]) {
                true => tagged(tag, Vec::new()),
                false => Err(refusal(&format!("{verb} {kind}"), hint)),
            };
        }
    }
    let kind = cursor
        .next()
        .map(|kind| kind.text.to_ascii_uppercase())
        .unwrap_or_default();
    match (&*verb, &*kind) {
        (_, "SCHEMA") => schema(cursor, &verb),
        (_, "EXTENSION") => extension(cursor, &verb),
        ("CREATE", "TRIGGER" | "CONSTRAINT")
            if has_phrase(cursor, &["EXECUTE", "FUNCTION"])
                || has_phrase(cursor, &["EXECUTE", "PROCEDURE"]) =>
        {
            Err(refusal(
                "a trigger that executes a function",
                "Write its statements in the trigger: … FOR EACH ROW BEGIN …; END.",
            ))
        }
        ("ALTER", "VIEW") => Err(refusal("ALTER VIEW", "Drop the view and create it again.")),
        ("DROP", "INDEX") => Ok(drop_index(rewrite, cursor)),
        ("DROP", "TRIGGER") => drop_trigger(rewrite, cursor),
        _ => Ok(None),
    }
}

fn has_phrase(cursor: &Cursor<'_>, phrase: &[&str]) -> bool {
    let mut cursor = cursor.clone();
    while !cursor.is_empty() && !cursor.sees_all(phrase) {
        cursor.next();
    }
    !cursor.is_empty()
}

fn schema(cursor: &mut Cursor<'_>, verb: &str) -> Result<Option<Translation>> {
    let is_lenient = cursor.takes(&["IF", "NOT", "EXISTS"]) || cursor.takes(&["IF", "EXISTS"]);
    let is_public = cursor.name()?.is("public");
    let is_alone = !cursor.sees(&[","]) && (verb == "DROP" || cursor.is_at_end());
    match (verb, is_public) {
        ("CREATE", true) if is_lenient && is_alone => tagged("CREATE SCHEMA", Vec::new()),
        ("CREATE", true) if is_alone => Err(Error::new(
            Code::DuplicateObject,
            "schema \"public\" already exists",
        )),
        ("DROP", false) if is_lenient && is_alone => tagged("DROP SCHEMA", Vec::new()),
        _ => Err(refusal(&format!("{verb} SCHEMA"), SCHEMAS)),
    }
}

/// Migrations load these two for their functions that make a random UUID, which are always there.
fn extension(cursor: &mut Cursor<'_>, verb: &str) -> Result<Option<Translation>> {
    let is_lenient = cursor.takes(&["IF", "NOT", "EXISTS"]) || cursor.takes(&["IF", "EXISTS"]);
    let name = cursor.name()?;
    match verb {
        "CREATE" if name.is("pgcrypto") || name.is("uuid-ossp") => {
            tagged("CREATE EXTENSION", Vec::new())
        }
        "DROP" if is_lenient => tagged("DROP EXTENSION", Vec::new()),
        _ => Err(refusal(
            &format!("{verb} EXTENSION {}", crate::excerpt(name.text.as_bytes())),
            "No extension can be loaded. Random UUIDs, JSON, FTS5 and R-trees are built in.",
        )),
    }
}

/// The engine stores the comment of a table or a column in the table's definition.
fn comment(rewrite: &Rewrite<'_, '_>, cursor: &mut Cursor<'_>) -> Result<Option<Translation>> {
    cursor.expect("ON")?;
    let (table, column) = if cursor.take_word("TABLE") {
        (cursor.qualified_name()?, None)
    } else if cursor.take_word("COLUMN") {
        match cursor.qualified_name()? {
            table if cursor.take_word(".") => (table, Some(cursor.name()?)),
            QualifiedName {
                schema: Some(table),
                name,
            } => (
                QualifiedName {
                    schema: None,
                    name: table,
                },
                Some(name),
            ),
            _ => return Err(cursor.unexpected()),
        }
    } else if has_phrase(cursor, &["IS", "NULL"]) {
        return tagged("COMMENT", Vec::new());
    } else {
        return Err(refusal(
            "a comment on this kind of object",
            "Only tables and their columns can have comments.",
        ));
    };
    cursor.expect("IS")?;
    let text = match cursor.take_kind(&[Kind::String]) {
        Some(text) if text.is_postgres_string() => string_value(text.text)?,
        Some(text) => text.unquoted(),
        None => cursor.expect("NULL").map(|()| "".into())?,
    };
    cursor.expect_end()?;
    let column = column.map_or(String::new(), |name| {
        format!("ALTER COLUMN {} ", quote_name(&name.text))
    });
    tagged(
        "COMMENT",
        vec![format!(
            "ALTER TABLE {} {column}SET COMMENT {}",
            rewrite.name(&table),
            quote_text(&text)
        )],
    )
}

fn drop_index(rewrite: &Rewrite<'_, '_>, cursor: &mut Cursor<'_>) -> Option<Translation> {
    cursor.phrase(&["CONCURRENTLY"])?;
    let condition = if cursor.takes(&["IF", "EXISTS"]) {
        "IF EXISTS "
    } else {
        ""
    };
    let name = cursor.qualified_name().ok()?;
    Some(Translation::of(format!(
        "DROP INDEX {condition}{} {}",
        rewrite.name(&name),
        cursor.rest()
    )))
}

/// SQLite's triggers have names of their own, so `ON table` only has to be right.
fn drop_trigger(
    rewrite: &mut Rewrite<'_, '_>,
    cursor: &mut Cursor<'_>,
) -> Result<Option<Translation>> {
    const OF_ANOTHER: &str = "SELECT 1 FROM (SELECT * FROM main.sqlite_schema UNION ALL SELECT * FROM temp.sqlite_schema) \
                            WHERE type = 'trigger' AND name = ?1 COLLATE NOCASE AND tbl_name <> ?2 COLLATE NOCASE";
    let if_exists = cursor.takes(&["IF", "EXISTS"]);
    let Some(name) = cursor.name().ok().filter(|_| cursor.take_word("ON")) else {
        return Ok(None);
    };
    let table = cursor.qualified_name()?.name;
    if rewrite
        .binder
        .schema()
        .query(OF_ANOTHER, &[&name.text, &table.text])?
        .is_empty()
    {
        let condition = if if_exists { "IF EXISTS " } else { "" };
        return tagged(
            "DROP TRIGGER",
            vec![format!(
                "DROP TRIGGER {condition}{} {}",
                rewrite.source(&name.span),
                cursor.rest()
            )],
        );
    }
    match if_exists {
        true => tagged("DROP TRIGGER", Vec::new()),
        false => Err(Error::new(
            Code::UndefinedObject,
            format!("table {} has no trigger {}", table.text, name.text),
        )),
    }
}

/// A table has no dead rows to remove, so of a `VACUUM` that names tables only its `ANALYZE` is left.
fn vacuum(
    rewrite: &mut Rewrite<'_, '_>,
    cursor: &mut Cursor<'_>,
    is_vacuum: bool,
) -> Result<Option<Translation>> {
    let mut options = Vec::new();
    if cursor.sees(&["("]) {
        let list = cursor.bracketed()?;
        options.extend(crate::tokens(rewrite.source(&list)));
    }
    while cursor.sees(&["FULL", "FREEZE", "VERBOSE", "ANALYZE"]) {
        options.extend(cursor.next());
    }
    let has = |word: &str| options.iter().any(|option| option.is(word));
    let (tag, analyzes) = (
        if is_vacuum { "VACUUM" } else { "ANALYZE" },
        !is_vacuum || has("ANALYZE"),
    );
    if cursor.is_at_end() {
        let statement = if has("FULL") || !analyzes {
            "VACUUM"
        } else {
            "ANALYZE"
        };
        return match (options.is_empty(), has("FULL") && analyzes) {
            (true, _) => Ok(None),
            (_, true) => Err(refusal(
                "VACUUM FULL with ANALYZE",
                "Send VACUUM, and then ANALYZE.",
            )),
            _ => tagged(tag, vec![statement.to_owned()]),
        };
    }
    let tables = cursor.list(|cursor| {
        cursor
            .qualified_name()
            .and_then(|name| cursor.names().map(|_| name))
    });
    let Some(tables) = tables.ok().filter(|_| cursor.is_at_end()) else {
        return Ok(None);
    };
    let mut statements = Vec::new();
    for table in &tables {
        if rewrite.relation(table)?.is_none() {
            // To SQLite the name can be a schema's or an index's.
            return match options.is_empty() && tables.len() == 1 {
                true => Ok(None),
                false => Err(Error::new(
                    Code::UndefinedTable,
                    format!("no such table: {}", table.name.text),
                )),
            };
        }
        statements.extend(analyzes.then(|| format!("ANALYZE {}", rewrite.name(table))));
    }
    tagged(tag, statements)
}

fn reindex(rewrite: &Rewrite<'_, '_>, cursor: &mut Cursor<'_>) -> Result<Option<Translation>> {
    if cursor.takes(&["DATABASE"]) && !cursor.is_at_end() {
        return tagged("REINDEX", vec!["REINDEX".to_owned()]);
    }
    if !cursor.take_word("TABLE") && !cursor.take_word("INDEX") {
        return Ok(None);
    }
    cursor.take_word("CONCURRENTLY");
    let name = cursor.qualified_name()?;
    tagged(
        "REINDEX",
        vec![format!("REINDEX {} {}", rewrite.name(&name), cursor.rest())],
    )
}
