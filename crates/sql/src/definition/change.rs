//! Statements that change or remove what is defined: `ALTER`, `DROP` and `TRUNCATE`, with PostgreSQL's and libSQL's
//! additions to SQLite's.

use super::constraint::{default_value, generated, on_conflict};
use super::cursor::Cursor;
use super::{Column, Constraint, Name, QualifiedName, Rule, Span};
use crate::{Code, Error, Kind, Reader, Result, tokens};

/// Each action reads the table's definition again, and each name searches the schema.
const LONGEST_LIST: usize = 2000;

#[derive(Clone, Debug)]
pub enum Change<'a> {
    AlterTable {
        if_exists: bool,
        only: bool,
        table: QualifiedName<'a>,
        actions: Vec<Alteration<'a>>,
        /// Where the last action ends.
        end: usize,
    },
    RenameIndex {
        if_exists: bool,
        index: QualifiedName<'a>,
        to: Name<'a>,
    },
    Drop {
        kind: ObjectKind,
        if_exists: bool,
        names: Vec<QualifiedName<'a>>,
        /// Without `CASCADE` or `RESTRICT`, SQLite's rules apply.
        dependents: Option<Dependents>,
    },
    Truncate {
        tables: Vec<QualifiedName<'a>>,
        restarts_identity: bool,
        dependents: Dependents,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Table,
    View,
    Index,
    Trigger,
}

impl ObjectKind {
    /// The word in `sqlite_schema`, which is also the keyword.
    pub fn word(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::View => "view",
            Self::Index => "index",
            Self::Trigger => "trigger",
        }
    }
}

/// What happens when other objects depend on the one that goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dependents {
    Restrict,
    Cascade,
}

#[derive(Clone, Debug)]
pub enum Alteration<'a> {
    AddColumn {
        if_not_exists: bool,
        column: NewColumn<'a>,
    },
    DropColumn {
        if_exists: bool,
        name: Name<'a>,
        dependents: Dependents,
    },
    AlterColumn(Name<'a>, ColumnChange<'a>),
    AddConstraint(Constraint<'a>),
    DropConstraint {
        if_exists: bool,
        name: Name<'a>,
        dependents: Dependents,
    },
    RenameConstraint(Name<'a>, Name<'a>),
    ValidateConstraint(Name<'a>),
    /// `[ALTER COLUMN a] SET COMMENT 'text'`, which is what `COMMENT ON` is translated to.
    SetComment(Option<Name<'a>>, Name<'a>),
    /// All of `RENAME TO …` or `RENAME COLUMN …`, which SQLite does itself.
    Rename(Span),
    /// A setting of PostgreSQL's storage or planner, which no query can observe.
    Tuning,
}

#[derive(Clone, Debug)]
pub struct NewColumn<'a> {
    pub column: Column<'a>,
    pub constraints: Vec<Constraint<'a>>,
}

#[derive(Clone, Debug)]
pub enum ColumnChange<'a> {
    Type {
        declared: Span,
        collation: Option<QualifiedName<'a>>,
        using: Option<Span>,
        /// Where the action ends.
        end: usize,
    },
    SetDefault(Span),
    DropDefault,
    /// The constraint, from `NOT` on.
    SetNotNull(Span),
    DropNotNull,
    SetExpression(Span),
    DropExpression,
    AddIdentity {
        always: bool,
        options: Option<Span>,
    },
    DropIdentity {
        if_exists: bool,
    },
    /// The next id.
    Restart(i64),
    /// libSQL's `ALTER COLUMN a TO a …`.
    Replace(NewColumn<'a>),
}

impl<'a> Change<'a> {
    pub fn parse(sql: &'a str) -> Result<Self> {
        Self::read(Reader::new(sql))
    }

    /// Reads a statement, after which only semicolons may come.
    pub fn read(reader: Reader<'a>) -> Result<Self> {
        let cursor = &mut Cursor::new(reader.clone());
        while cursor.take_word(";") {}
        let change = if cursor.takes(&["ALTER", "INDEX"]) {
            let (if_exists, index) = (cursor.takes(&["IF", "EXISTS"]), cursor.qualified_name()?);
            cursor.expect("RENAME")?;
            cursor.expect("TO")?;
            Self::RenameIndex {
                if_exists,
                index,
                to: cursor.name()?,
            }
        } else if cursor.take_word("ALTER") {
            alter_table(cursor)?
        } else if cursor.take_word("TRUNCATE") {
            truncate(cursor)?
        } else {
            drop_objects(cursor)?
        };
        while cursor.take_word(";") {}
        if !cursor.is_empty() {
            return Err(cursor.unexpected());
        }
        match reader
            .into_iter()
            .find(|token| token.kind == Kind::Parameter)
        {
            Some(parameter) => Err(Error::unsupported(
                "a change to the schema cannot have parameters",
            )
            .at(parameter.start)),
            None => Ok(change),
        }
    }

    /// The table and the column, if this is SQLite's own `DROP COLUMN`.
    pub fn plain_drop_of_column(&self) -> Option<(&QualifiedName<'a>, &str)> {
        let Self::AlterTable {
            if_exists: false,
            only: false,
            table,
            actions,
            end,
        } = self
        else {
            return None;
        };
        match &actions[..] {
            [
                Alteration::DropColumn {
                    if_exists: false,
                    name,
                    ..
                },
            ] if name.span.end == *end => Some((table, &name.text)),
            _ => None,
        }
    }

    /// Whether SQLite's own statement does all that this one asks for, whatever the schema and the rows are.
    pub fn is_native(&self, sql: &str) -> bool {
        match self {
            Self::AlterTable {
                if_exists: false,
                only: false,
                actions,
                ..
            } => match &actions[..] {
                [
                    Alteration::AddColumn {
                        if_not_exists: false,
                        column,
                    },
                ] => column.is_native(sql),
                [Alteration::Rename(_) | Alteration::AlterColumn(_, ColumnChange::DropNotNull)] => {
                    true
                }
                _ => false,
            },
            Self::Drop {
                names,
                dependents: None,
                ..
            } => names.len() == 1,
            _ => false,
        }
    }
}

impl<'a> NewColumn<'a> {
    fn read(cursor: &mut Cursor<'a>) -> Result<Self> {
        let mut constraints = Vec::new();
        let column = Column::read(cursor, 0, &mut constraints)?;
        Ok(Self {
            column,
            constraints,
        })
    }

    pub fn has(&self, is_it: impl Fn(&Rule<'a>) -> bool) -> bool {
        self.constraints
            .iter()
            .any(|constraint| is_it(&constraint.rule))
    }

    /// Whether SQLite can add the column to a table that has rows. It leaves those as they are, and so needs every
    /// one of them to have the same value.
    pub fn is_native(&self, sql: &str) -> bool {
        let has_parent = self.has(|rule| matches!(rule, Rule::ForeignKey(_)));
        let has_default =
            self.has(|rule| matches!(rule, Rule::Default(_) | Rule::Generated { .. }));
        !self.has(|rule| match rule {
            Rule::PrimaryKey(_) | Rule::Unique(_) => true,
            Rule::Generated { stored, .. } => *stored,
            Rule::Default(value) => has_parent || !is_literal(&sql[value.clone()]),
            Rule::NotNull => !has_default,
            _ => false,
        })
    }
}

/// Whether a default is one constant, perhaps with a sign and brackets.
fn is_literal(default: &str) -> bool {
    let mut parts = tokens(default).filter(|token| !token.is_any(&["(", ")", "-", "+"]));
    let is_clock = |token: &crate::Token<'_>| {
        token.is_any(&["CURRENT_TIME", "CURRENT_DATE", "CURRENT_TIMESTAMP"])
    };
    let is_call = default.ends_with(')')
        && tokens(default)
            .any(|token| token.kind == Kind::Word && !token.is_any(&["NULL", "TRUE", "FALSE"]));
    parts.next().is_some_and(|token| !is_clock(&token)) && parts.next().is_none() && !is_call
}

fn limited_list<'a, T>(
    cursor: &mut Cursor<'a>,
    mut item: impl FnMut(&mut Cursor<'a>) -> Result<T>,
) -> Result<Vec<T>> {
    let mut count = 0;
    cursor.list(|cursor| {
        count += 1;
        if count > LONGEST_LIST {
            return Err(Error::new(
                Code::TooBig,
                format!("this list can have {LONGEST_LIST} items at most"),
            ));
        }
        item(cursor)
    })
}

fn dependents(cursor: &mut Cursor<'_>) -> Option<Dependents> {
    let words = [
        ("CASCADE", Dependents::Cascade),
        ("RESTRICT", Dependents::Restrict),
    ];
    let found = words.into_iter().find(|(word, _)| cursor.take_word(word));
    found.map(|(_, dependents)| dependents)
}

/// No table has descendants, so `ONLY` means nothing. It may also be the name of a table.
fn take_only(cursor: &mut Cursor<'_>) -> bool {
    let mut ahead = cursor.clone();
    let is_keyword = ahead.take_word("ONLY")
        && !ahead.sees(&["ADD", "DROP", "ALTER", "RENAME"])
        && ahead.name().is_ok();
    is_keyword && cursor.take_word("ONLY")
}

fn truncate<'a>(cursor: &mut Cursor<'a>) -> Result<Change<'a>> {
    cursor.take_word("TABLE");
    let tables = limited_list(cursor, |cursor| {
        take_only(cursor);
        cursor.qualified_name()
    })?;
    Ok(Change::Truncate {
        tables,
        restarts_identity: !cursor.takes(&["CONTINUE", "IDENTITY"])
            && cursor.takes(&["RESTART", "IDENTITY"]),
        dependents: dependents(cursor).unwrap_or(Dependents::Restrict),
    })
}

fn drop_objects<'a>(cursor: &mut Cursor<'a>) -> Result<Change<'a>> {
    use ObjectKind::*;
    cursor.expect("DROP")?;
    let kind = [Table, View, Index, Trigger]
        .into_iter()
        .find(|kind| cursor.take_word(kind.word()));
    Ok(Change::Drop {
        kind: kind.ok_or_else(|| cursor.unexpected())?,
        if_exists: cursor.takes(&["IF", "EXISTS"]),
        names: limited_list(cursor, Cursor::qualified_name)?,
        dependents: dependents(cursor),
    })
}

fn alter_table<'a>(cursor: &mut Cursor<'a>) -> Result<Change<'a>> {
    cursor.expect("TABLE")?;
    Ok(Change::AlterTable {
        if_exists: cursor.takes(&["IF", "EXISTS"]),
        only: take_only(cursor),
        table: cursor.qualified_name()?,
        actions: match cursor.sees(&["RENAME"]) {
            true => vec![rename(cursor)?],
            false => limited_list(cursor, alteration)?,
        },
        end: cursor.position(),
    })
}

fn rename<'a>(cursor: &mut Cursor<'a>) -> Result<Alteration<'a>> {
    let start = cursor.offset();
    cursor.expect("RENAME")?;
    if cursor.take_word("CONSTRAINT") {
        let from = cursor.name()?;
        cursor.expect("TO")?;
        return Ok(Alteration::RenameConstraint(from, cursor.name()?));
    }
    cursor.remainder()?;
    Ok(Alteration::Rename(cursor.since(start)))
}

fn alteration<'a>(cursor: &mut Cursor<'a>) -> Result<Alteration<'a>> {
    if cursor.take_word("ADD") {
        if Constraint::starts_on_table(cursor) {
            let constraint = Constraint::read(cursor, None)?;
            if matches!(constraint.rule, Rule::Other) {
                return Err(cursor.unexpected());
            }
            // SQLite has no constraint that holds only for later rows, so the old ones are checked all the same.
            cursor.takes(&["NOT", "VALID"]);
            return Ok(Alteration::AddConstraint(constraint));
        }
        cursor.take_word("COLUMN");
        let if_not_exists = cursor.takes(&["IF", "NOT", "EXISTS"]);
        return Ok(Alteration::AddColumn {
            if_not_exists,
            column: NewColumn::read(cursor)?,
        });
    }
    if cursor.take_word("DROP") {
        let is_constraint = !cursor.take_word("COLUMN") && cursor.take_word("CONSTRAINT");
        let (if_exists, name) = (cursor.takes(&["IF", "EXISTS"]), cursor.name()?);
        let dependents = dependents(cursor).unwrap_or(Dependents::Restrict);
        return Ok(match is_constraint {
            true => Alteration::DropConstraint {
                if_exists,
                name,
                dependents,
            },
            false => Alteration::DropColumn {
                if_exists,
                name,
                dependents,
            },
        });
    }
    if cursor.takes(&["VALIDATE", "CONSTRAINT"]) {
        return Ok(Alteration::ValidateConstraint(cursor.name()?));
    }
    if cursor.takes(&["SET", "LOGGED"])
        || cursor.takes(&["SET", "UNLOGGED"])
        || take_settings(cursor)?
    {
        return Ok(Alteration::Tuning);
    }
    refuse_lacking(cursor)?;
    if cursor.takes(&["SET", "COMMENT"]) {
        return Ok(Alteration::SetComment(None, cursor.name()?));
    }
    cursor.expect("ALTER")?;
    cursor.take_word("COLUMN");
    let name = cursor.name()?;
    if cursor.takes(&["SET", "COMMENT"]) {
        return Ok(Alteration::SetComment(Some(name), cursor.name()?));
    }
    if ["STATISTICS", "STORAGE", "COMPRESSION"]
        .iter()
        .any(|word| cursor.takes(&["SET", word]))
    {
        cursor.pass_until(|_| false)?;
        return Ok(Alteration::Tuning);
    }
    Ok(Alteration::AlterColumn(name, column_change(cursor)?))
}

fn refuse_lacking(cursor: &Cursor<'_>) -> Result<()> {
    const TRIGGERS: &str = "Drop the trigger and create it again, or use PRAGMA foreign_keys.";
    const RIGHTS: &str = "Rights apply to whole databases: see GRANT.";
    const LACKING: [(&[&str], &str); 5] = [
        (&["OWNER", "TO"], RIGHTS),
        (&["ENABLE", "ROW", "LEVEL", "SECURITY"], RIGHTS),
        (&["DISABLE", "TRIGGER"], TRIGGERS),
        (&["ENABLE", "TRIGGER"], TRIGGERS),
        (&["SET", "SCHEMA"], "A database has one schema."),
    ];
    match LACKING.iter().find(|(words, _)| cursor.sees_all(words)) {
        Some((words, hint)) => Err(Error::unsupported(format!(
            "{} is not supported",
            words.join(" ")
        ))
        .with_hint(*hint)),
        None => Ok(()),
    }
}

/// `SET (…)` or `RESET (…)`.
fn take_settings(cursor: &mut Cursor<'_>) -> Result<bool> {
    let is_next = cursor.sees_all(&["SET", "("]) || cursor.sees_all(&["RESET", "("]);
    if is_next {
        cursor.next();
        cursor.bracketed()?;
    }
    Ok(is_next)
}

fn column_change<'a>(cursor: &mut Cursor<'a>) -> Result<ColumnChange<'a>> {
    Ok(
        if cursor.take_word("TYPE") || cursor.takes(&["SET", "DATA", "TYPE"]) {
            let declared = cursor.pass_until(|cursor| {
                cursor.sees(&["USING"]) || Constraint::starts_on_column(cursor)
            })?;
            if declared.is_empty() {
                return Err(cursor.unexpected());
            }
            ColumnChange::Type {
                declared,
                collation: (cursor.take_word("COLLATE").then(|| cursor.qualified_name()))
                    .transpose()?,
                using: (cursor.take_word("USING").then(|| expression(cursor))).transpose()?,
                end: cursor.position(),
            }
        } else if cursor.takes(&["SET", "DEFAULT"]) {
            ColumnChange::SetDefault(default_value(cursor)?)
        } else if cursor.takes(&["DROP", "DEFAULT"]) {
            ColumnChange::DropDefault
        } else if cursor.takes(&["DROP", "NOT", "NULL"]) {
            ColumnChange::DropNotNull
        } else if cursor.takes(&["SET", "EXPRESSION", "AS"]) {
            ColumnChange::SetExpression(cursor.bracketed()?)
        } else if cursor.takes(&["DROP", "EXPRESSION"]) {
            ColumnChange::DropExpression
        } else if cursor.takes(&["DROP", "IDENTITY"]) {
            ColumnChange::DropIdentity {
                if_exists: cursor.takes(&["IF", "EXISTS"]),
            }
        } else if cursor.take_word("ADD") {
            match generated(cursor)? {
                Rule::Identity { always, options } => ColumnChange::AddIdentity { always, options },
                _ => return Err(cursor.unexpected()),
            }
        } else if cursor.take_word("RESTART") {
            let has_number =
                cursor.take_word("WITH") || !(cursor.is_at_end() || cursor.sees(&[","]));
            let number = cursor.upcoming().and_then(|token| token.text.parse().ok());
            ColumnChange::Restart(match number {
                _ if !has_number => 1,
                Some(next @ 1..) if cursor.next().is_some() => next,
                _ => return Err(cursor.unexpected()),
            })
        } else if cursor.take_word("TO") {
            ColumnChange::Replace(NewColumn::read(cursor)?)
        } else {
            cursor.expect("SET")?;
            let start = cursor.offset();
            cursor.expect("NOT")?;
            cursor.expect("NULL")?;
            on_conflict(cursor)?;
            ColumnChange::SetNotNull(cursor.since(start))
        },
    )
}

fn expression(cursor: &mut Cursor<'_>) -> Result<Span> {
    let span = cursor.pass_until(|_| false)?;
    match span.is_empty() {
        true => Err(cursor.unexpected()),
        false => Ok(span),
    }
}
