//! Reads and remembers the definitions of the tables and views that statements name.

use std::sync::Arc;

use super::scope::{Field, Role};
use crate::definition::{ALWAYS_IDENTITY, Table, default_as_expression};
use crate::postgres::emit::{Indexed, Origin, StoredColumn, Typed};
use crate::postgres::{Type, time};
use crate::statement::SchemaRead;
use crate::syntax::Span;
use crate::{Result, Row, Value, Values, quote_name, tokens};

/// A connection that remembers more columns than this forgets them all.
const REMEMBERED_COLUMNS: usize = 4096;

/// The schema that a statement will run on.
pub trait Schema {
    /// The rows of a small query on SQLite's catalog. An error ends the translation, and its code must be `Internal`.
    fn rows(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>>;

    /// The reads that [`Schema::rows`] has answered so far, if it keeps them for the engine to check. The binder
    /// adds those behind each relation that it remembers.
    fn reads(&mut self) -> Option<&mut Vec<Arc<SchemaRead>>> {
        None
    }
}

impl dyn Schema + '_ {
    pub fn query(&mut self, sql: &str, arguments: &[&str]) -> Result<Vec<Values>> {
        self.rows(
            sql,
            &arguments
                .iter()
                .map(|argument| Value::Text(argument.as_bytes()))
                .collect(),
        )
    }
}

/// A table's or view's database, if that is given, and its name.
pub type RelationName = (Option<String>, String);

/// The columns of the tables and views that one connection has used. Reading them costs several times what a short
/// query does. Replace it with a new one when the engine finds that one of its reads no longer holds.
#[derive(Default)]
pub struct Relations {
    entries: foldhash::HashMap<RelationName, Relation>,
    column_count: usize,
}

pub(super) struct Relation {
    /// `None` is a name that nothing has.
    pub fields: Option<Arc<[Field]>>,
    /// What the fields were derived from. For a view, that includes the reads of its tables.
    pub reads: Box<[Arc<SchemaRead>]>,
}

impl Relations {
    /// Adds the relation's reads to those of `schema`, as if it had been looked up.
    pub(super) fn get(&self, name: &RelationName, schema: &mut dyn Schema) -> Option<&Relation> {
        let relation = self.entries.get(name)?;
        if let Some(reads) = schema.reads() {
            reads.extend_from_slice(&relation.reads);
        }
        Some(relation)
    }

    pub(super) fn insert(
        &mut self,
        name: RelationName,
        fields: Option<Arc<[Field]>>,
        reads: &[Arc<SchemaRead>],
    ) {
        if self.column_count > REMEMBERED_COLUMNS {
            *self = Self::default();
        }
        let reads = SchemaRead::distinct(reads.to_vec()).into_boxed_slice();
        let width = fields.as_ref().map_or(0, |fields| fields.len());
        self.column_count += 1 + name.1.len() / 16 + width + reads.len();
        self.entries.insert(name, Relation { fields, reads });
    }
}

pub struct Definition {
    pub fields: Vec<Field>,
    /// A view's database and text. What SQLite reports for its computed columns is only their affinity.
    pub view: Option<(String, String)>,
}

/// What a table's indexes and foreign keys say about its columns.
#[derive(Default)]
struct Keys {
    /// The rows of [`SchemaRead::INDEXED`].
    indexed: Vec<Values>,
    /// The names in the conditions of its partial indexes.
    tested: Vec<String>,
    /// The columns that refer to another table's.
    referring: Vec<String>,
    /// The string literals in the indexes.
    strings: Vec<String>,
}

pub fn look_up(
    schema: &mut dyn Schema,
    database: Option<&str>,
    name: &str,
) -> Result<Option<Definition>> {
    let candidates = schema.query("SELECT schema, type FROM pragma_table_list(?1)", &[name])?;
    let found = (candidates.iter().map(Row::from))
        .map(|row| (row.text(0), row.text(1) == "view"))
        .filter(|(home, _)| database.is_none_or(|database| home.eq_ignore_ascii_case(database)))
        .min_by_key(|(home, _)| home != "temp");
    // Functions such as json_each are in no list, but have columns.
    let (home, is_view) = found.unwrap_or(("main".to_owned(), false));
    let columns = schema.query(SchemaRead::COLUMNS, &[name, &home])?;
    if columns.is_empty() {
        return Ok(None);
    }
    let is_foreign = |column: &Values| {
        Type::from_declared(&Row::from(column).text(1)).is_some_and(Type::is_foreign)
    };
    let (mut keys, mut view) = (Keys::default(), None);
    let has_identity = has_always_identity(schema, &home, name, &columns)?;
    if is_view {
        let sql = format!(
            "SELECT sql FROM {}.sqlite_schema WHERE type = 'view' AND name = ?1 COLLATE NOCASE",
            quote_name(&home)
        );
        view = schema
            .query(&sql, &[name])?
            .first()
            .map(|row| (home.clone(), Row::from(row).text(0)));
    } else if columns.iter().any(is_foreign) {
        keys.indexed = schema.query(SchemaRead::INDEXED, &[name, &home])?;
        let has = |kind| {
            columns
                .iter()
                .any(|column| Type::from_declared(&Row::from(column).text(1)) == Some(kind))
        };
        keys.tested = names_in_index_conditions(schema, &home, name)?;
        if has(Type::Uuid) {
            let rows = schema.query(
                "SELECT \"from\" FROM pragma_foreign_key_list(?1, ?2)",
                &[name, &home],
            )?;
            keys.referring = rows.iter().map(|row| Row::from(row).text(0)).collect();
        }
        // An expression has no name.
        let has_expression = keys.indexed.iter().any(|key| key.get(0) == Value::Null);
        if (has(Type::Json) || has(Type::Jsonb)) && (has_expression || !keys.tested.is_empty()) {
            keys.strings = strings_in_indexes(schema, &home, name)?;
        }
    }
    let table = (Arc::from(home), Arc::from(name));
    let fields = columns
        .iter()
        .map(|column| field(&table, column.into(), &keys, has_identity))
        .collect();
    Ok(Some(Definition { fields, view }))
}

/// Whether the table's key is `GENERATED ALWAYS AS IDENTITY`, which only its definition tells.
fn has_always_identity(
    schema: &mut dyn Schema,
    home: &str,
    table: &str,
    columns: &[Values],
) -> Result<bool> {
    let is_key =
        |column: Row<'_>| column.integer(5) == 1 && column.text(1).eq_ignore_ascii_case("INTEGER");
    let Some(key) = columns.iter().map(Row::from).position(is_key) else {
        return Ok(false);
    };
    let sql = format!(
        "SELECT sql FROM {}.sqlite_schema WHERE name = ?1 COLLATE NOCASE AND type = 'table' AND instr(sql, ?2)",
        quote_name(home)
    );
    let is_marked = |sql: &str| {
        Table::parse(sql)
            .is_ok_and(|table| key < table.columns.len() && table.is_always_identity(key))
    };
    Ok((schema.query(&sql, &[table, ALWAYS_IDENTITY])?.iter())
        .any(|row| is_marked(&Row::from(row).text(0))))
}

fn names_in_index_conditions(
    schema: &mut dyn Schema,
    home: &str,
    table: &str,
) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let definition = format!(
        "SELECT sql FROM {}.sqlite_schema WHERE type = 'index' AND name = ?1",
        quote_name(home)
    );
    for index in schema.query(
        "SELECT name FROM pragma_index_list(?1, ?2) WHERE partial",
        &[table, home],
    )? {
        for row in schema.query(&definition, &[&Row::from(&index).text(0)])? {
            let sql = Row::from(&row).text(0);
            let condition = tokens(&sql).skip_while(|token| !token.is("WHERE"));
            names.extend(condition.map(|token| token.unquoted().to_string()));
        }
    }
    Ok(names)
}

fn strings_in_indexes(schema: &mut dyn Schema, home: &str, table: &str) -> Result<Vec<String>> {
    let definitions = format!(
        "SELECT group_concat(sql, ';') FROM {}.sqlite_schema WHERE type = 'index' AND tbl_name = ?1 COLLATE NOCASE",
        quote_name(home)
    );
    let rows = schema.query(&definitions, &[table])?;
    let sql = rows
        .first()
        .map(|row| Row::from(row).text(0))
        .unwrap_or_default();
    let strings = tokens(&sql).filter(|token| token.kind == crate::Kind::String);
    Ok(strings.map(|token| token.unquoted().into_owned()).collect())
}

fn field(
    (database, table): &(Arc<str>, Arc<str>),
    column: Row<'_>,
    Keys {
        indexed,
        tested,
        referring,
        strings,
    }: &Keys,
    has_identity: bool,
) -> Field {
    let (name, declared) = (column.text(0), column.text(1));
    let kind = Type::from_declared(&declared);
    let place = indexed
        .iter()
        .map(Row::from)
        .find(|key| key.text(0) == name);
    let size = declared.split(['(', ')']).nth(1);
    let stored = StoredColumn {
        database: database.clone(),
        precision: size
            .filter(|_| kind.is_some_and(time::is_temporal))
            .and_then(|size| size.trim().parse().ok()),
        table: table.clone(),
        is_not_null: column.integer(3) != 0,
        indexed: match place.map(|key| key.integer(1)) {
            None => Indexed::No,
            Some(0) => Indexed::Later,
            Some(_) => Indexed::First,
        },
        is_in_index_condition: tested.iter().any(|other| other.eq_ignore_ascii_case(&name)),
        has_offset_index: (tested.windows(3)).any(|words| {
            let expected = [&name, "GLOB", time::rules::WITH_OFFSET];
            words
                .iter()
                .zip(expected)
                .all(|(word, expected)| word.eq_ignore_ascii_case(expected))
        }),
        is_foreign_key: referring
            .iter()
            .any(|other| other.eq_ignore_ascii_case(&name)),
        index_strings: match kind.is_some_and(Type::is_json) {
            true => strings.to_vec(),
            false => Vec::new(),
        },
        default: column.get(4).as_str().map(default_sql),
        is_always_identity: has_identity && column.integer(5) == 1,
        is_idle_serial: Type::is_serial(&declared) && column.get(4) == Value::Null,
        name: name.clone(),
    };
    let value = Typed {
        origin: Origin::Column(Arc::new(stored)),
        is_native: kind == Some(Type::Bytea) && !declared.eq_ignore_ascii_case("bytea"),
        is_stored: true,
        has_columns: true,
        ..Typed::new(Span::default(), kind)
    };
    let role = match column.integer(2) {
        0 => Role::Ordinary,
        1 => Role::Hidden,
        _ => Role::Generated,
    };
    Field {
        role,
        ..Field::new(name, value)
    }
}

impl Field {
    /// A column that a statement is defining.
    pub fn declared(table: &str, name: &str, declared: &str) -> Self {
        let (name, declared) = (
            Value::Text(name.as_bytes()),
            Value::Text(declared.as_bytes()),
        );
        let column = [
            name,
            declared,
            Value::Integer(0),
            Value::Integer(0),
            Value::Null,
            Value::Integer(0),
        ];
        field(
            &("main".into(), table.into()),
            Row::from(&column[..]),
            &Keys::default(),
            false,
        )
    }
}

fn default_sql(written: &str) -> String {
    let sql = match tokens(written).nth(1) {
        None => default_as_expression(written),
        Some(_) => written.to_owned(),
    };
    // The line break ends a comment that the default may end with.
    format!("({sql}\n)")
}
