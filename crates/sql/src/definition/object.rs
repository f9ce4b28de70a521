//! `CREATE`, and the definitions of indexes, views and triggers.

use super::constraint::{Term, key_options};
use super::cursor::{Cursor, Name, QualifiedName};
use super::{Span, Table};
use crate::{Code, Error, Reader, Result};

#[derive(Clone, Debug)]
pub enum Definition<'a> {
    Table(Table<'a>),
    Index(Index<'a>),
    View(View<'a>),
    Trigger(Trigger<'a>),
}

/// What comes between `CREATE` and the end of the object's name.
#[derive(Clone, Debug)]
pub struct Header<'a> {
    /// PostgreSQL's `OR REPLACE`.
    pub or_replace: Option<Span>,
    pub temporary: bool,
    /// PostgreSQL's `UNLOGGED`, `GLOBAL`, `LOCAL` or `CONCURRENTLY`.
    pub modifier: Option<Span>,
    pub if_not_exists: bool,
    /// PostgreSQL lets an index go without a name. Then this is empty, and stands where the name would end.
    pub name: QualifiedName<'a>,
}

#[derive(Clone, Debug)]
pub struct Index<'a> {
    pub sql: &'a str,
    pub header: Header<'a>,
    pub unique: bool,
    /// PostgreSQL's `ONLY`.
    pub only: Option<Span>,
    pub table: QualifiedName<'a>,
    /// PostgreSQL's `USING method`: all of it, and the method.
    pub method: Option<(Span, Name<'a>)>,
    pub terms: Vec<Term<'a>>,
    /// PostgreSQL's clauses between the terms and `WHERE`.
    pub options: Vec<Span>,
    pub predicate: Option<Span>,
}

#[derive(Clone, Debug)]
pub struct View<'a> {
    pub sql: &'a str,
    pub header: Header<'a>,
    pub columns: Vec<Name<'a>>,
    pub query: Span,
}

#[derive(Clone, Debug)]
pub struct Trigger<'a> {
    pub sql: &'a str,
    pub header: Header<'a>,
    pub timing: Timing,
    pub event: Event,
    /// The columns of `UPDATE OF`.
    pub columns: Vec<Name<'a>>,
    pub table: QualifiedName<'a>,
    pub condition: Option<Span>,
    /// The statements of the body, without their semicolons.
    pub statements: Vec<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    Before,
    After,
    InsteadOf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Insert,
    Update,
    Delete,
}

pub(super) fn wrong_kind(expected: &str) -> Error {
    Error::new(
        Code::WrongObjectType,
        format!("the statement does not define {expected}"),
    )
}

impl<'a> Definition<'a> {
    pub fn parse(sql: &'a str) -> Result<Self> {
        Self::read(sql, Reader::new(sql))
    }

    /// Reads the statement that starts at `reader`, which reads `sql`.
    pub fn read(sql: &'a str, reader: Reader<'a>) -> Result<Self> {
        let cursor = &mut Cursor::new(reader);
        cursor.expect("CREATE")?;
        let or_replace = cursor.phrase(&["OR", "REPLACE"]);
        let mut modifier = ["UNLOGGED", "GLOBAL", "LOCAL"]
            .iter()
            .find_map(|word| cursor.phrase(&[word]));
        let temporary = cursor.take_word("TEMP") || cursor.take_word("TEMPORARY");
        let unique = !cursor.take_word("VIRTUAL") && cursor.take_word("UNIQUE");
        let kind = ["TABLE", "INDEX", "VIEW", "TRIGGER"]
            .into_iter()
            .find(|kind| cursor.take_word(kind));
        let kind = kind.ok_or_else(|| cursor.unexpected())?;
        // To SQLite, `CREATE INDEX concurrently ON …` names an index. Only a client's statement can mean the other.
        if kind == "INDEX"
            && !cursor.sees_all(&["CONCURRENTLY", "ON"])
            && !cursor.sees_all(&["CONCURRENTLY", "."])
        {
            modifier = cursor.phrase(&["CONCURRENTLY"]).or(modifier);
        }
        let if_not_exists = cursor.takes(&["IF", "NOT", "EXISTS"]);
        let name = if kind == "INDEX" && cursor.sees(&["ON"]) {
            let span = cursor.position()..cursor.position();
            QualifiedName {
                schema: None,
                name: Name {
                    text: "".into(),
                    span,
                },
            }
        } else {
            cursor.qualified_name()?
        };
        let header = Header {
            or_replace,
            temporary,
            modifier,
            if_not_exists,
            name,
        };
        let definition = match kind {
            "TABLE" => Self::Table(Table::read(sql, cursor, header)?),
            "INDEX" => Self::Index(Index::read(sql, cursor, header, unique)?),
            "VIEW" => Self::View(View::read(sql, cursor, header)?),
            _ => Self::Trigger(Trigger::read(sql, cursor, header)?),
        };
        cursor.expect_end()?;
        Ok(definition)
    }

    pub fn header(&self) -> &Header<'a> {
        match self {
            Self::Table(table) => &table.header,
            Self::Index(index) => &index.header,
            Self::View(view) => &view.header,
            Self::Trigger(trigger) => &trigger.header,
        }
    }
}

impl<'a> Index<'a> {
    pub fn parse(sql: &'a str) -> Result<Self> {
        match Definition::parse(sql)? {
            Definition::Index(index) => Ok(index),
            _ => Err(wrong_kind("an index")),
        }
    }

    fn read(
        sql: &'a str,
        cursor: &mut Cursor<'a>,
        header: Header<'a>,
        unique: bool,
    ) -> Result<Self> {
        cursor.expect("ON")?;
        let is_table = cursor.sees_all(&["ONLY", "("]) || cursor.sees_all(&["ONLY", "USING"]);
        let only = if is_table {
            None
        } else {
            cursor.phrase(&["ONLY"])
        };
        let table = cursor.qualified_name()?;
        let method = match cursor.phrase(&["USING"]) {
            Some(using) => Some(
                cursor
                    .name()
                    .map(|method| (using.start..method.span.end, method))?,
            ),
            None => None,
        };
        cursor.expect("(")?;
        let terms = cursor.list(Term::read)?;
        cursor.expect(")")?;
        let options = key_options(cursor)?;
        let predicate = (cursor.take_word("WHERE").then(|| cursor.remainder())).transpose()?;
        Ok(Self {
            sql,
            header,
            unique,
            only,
            table,
            method,
            terms,
            options,
            predicate,
        })
    }
}

impl<'a> View<'a> {
    pub fn parse(sql: &'a str) -> Result<Self> {
        match Definition::parse(sql)? {
            Definition::View(view) => Ok(view),
            _ => Err(wrong_kind("a view")),
        }
    }

    fn read(sql: &'a str, cursor: &mut Cursor<'a>, header: Header<'a>) -> Result<Self> {
        let columns = cursor.names()?;
        cursor.expect("AS")?;
        let query = cursor.remainder()?;
        Ok(Self {
            sql,
            header,
            columns,
            query,
        })
    }
}

impl<'a> Trigger<'a> {
    pub fn parse(sql: &'a str) -> Result<Self> {
        match Definition::parse(sql)? {
            Definition::Trigger(trigger) => Ok(trigger),
            _ => Err(wrong_kind("a trigger")),
        }
    }

    fn read(sql: &'a str, cursor: &mut Cursor<'a>, header: Header<'a>) -> Result<Self> {
        let timing = if cursor.take_word("AFTER") {
            Timing::After
        } else if cursor.takes(&["INSTEAD", "OF"]) {
            Timing::InsteadOf
        } else {
            cursor.take_word("BEFORE");
            Timing::Before
        };
        let events = [
            ("INSERT", Event::Insert),
            ("UPDATE", Event::Update),
            ("DELETE", Event::Delete),
        ];
        let event = events.into_iter().find(|(word, _)| cursor.take_word(word));
        let (_, event) = event.ok_or_else(|| cursor.unexpected())?;
        let columns = (cursor.take_word("OF").then(|| cursor.list(Cursor::name))).transpose()?;
        cursor.expect("ON")?;
        let table = cursor.qualified_name()?;
        cursor.takes(&["FOR", "EACH", "ROW"]);
        let condition = (cursor
            .take_word("WHEN")
            .then(|| cursor.pass_until(starts_body)))
        .transpose()?;
        cursor.expect("BEGIN")?;
        let mut statements = Vec::new();
        while !cursor.take_word("END") {
            statements.push(cursor.remainder()?);
            cursor.expect(";")?;
        }
        Ok(Self {
            sql,
            header,
            timing,
            event,
            columns: columns.unwrap_or_default(),
            table,
            condition,
            statements,
        })
    }
}

/// `BEGIN` can also be the name of a column.
fn starts_body(cursor: &Cursor<'_>) -> bool {
    const VERBS: [&str; 7] = [
        "SELECT", "INSERT", "UPDATE", "DELETE", "REPLACE", "VALUES", "WITH",
    ];
    VERBS.iter().any(|verb| cursor.sees_all(&["BEGIN", verb]))
}
