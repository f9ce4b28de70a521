//! `CREATE TABLE`.

use super::Span;
use super::constraint::{Constraint, Key, Rule, deferral};
use super::cursor::{Cursor, Name};
use super::object::{Definition, Header, wrong_kind};
use crate::{Code, Error, Result};

/// SQLite's limit. With it, a search of the columns for each constraint takes bounded time.
const MOST_COLUMNS: usize = 2000;
const MOST_CONSTRAINTS: usize = 10 * MOST_COLUMNS;

#[derive(Clone, Debug)]
pub struct Table<'a> {
    pub sql: &'a str,
    pub header: Header<'a>,
    /// Empty for a virtual table, and for one made from a query.
    pub columns: Vec<Column<'a>>,
    /// Those of the columns and those of the table, in the order of the text.
    pub constraints: Vec<Constraint<'a>>,
    /// The columns and constraints, or a virtual table's arguments, without the brackets.
    pub body: Span,
    /// All that follows the closing bracket.
    pub options: Span,
    pub without_rowid: bool,
    pub strict: bool,
    /// The query of `CREATE TABLE … AS`, which is never stored.
    pub query: Option<Span>,
    /// The module of a virtual table.
    pub module: Option<Name<'a>>,
}

#[derive(Clone, Debug)]
pub struct Column<'a> {
    pub name: Name<'a>,
    /// Without a type, this is the empty range after the name.
    pub declared_type: Span,
    /// Which of the table's constraints are written on this column.
    pub constraints: std::ops::Range<usize>,
    pub span: Span,
}

impl<'a> Column<'a> {
    /// Reads the column at `position`, and adds its constraints to those of the table.
    pub(super) fn read(
        cursor: &mut Cursor<'a>,
        position: usize,
        constraints: &mut Vec<Constraint<'a>>,
    ) -> Result<Self> {
        let name = cursor.name()?;
        let declared_type = cursor.pass_until(Constraint::starts_on_column)?;
        let first = constraints.len();
        while Constraint::starts_on_column(cursor) {
            // A `DEFERRABLE` that stands alone belongs to the latest foreign key.
            if let Some(said) = deferral(&mut cursor.clone())
                && let Some(key) =
                    constraints
                        .iter_mut()
                        .rev()
                        .find_map(|earlier| match &mut earlier.rule {
                            Rule::ForeignKey(key) => Some(key),
                            _ => None,
                        })
            {
                (key.deferrable, key.initially_deferred) = said;
            }
            constraints.push(Constraint::read(cursor, Some((position, &name)))?);
            check_size(position, constraints.len())?;
        }
        Ok(Self {
            span: cursor.since(name.span.start),
            name,
            declared_type,
            constraints: first..constraints.len(),
        })
    }
}

fn check_size(columns: usize, constraints: usize) -> Result<()> {
    match columns <= MOST_COLUMNS && constraints <= MOST_CONSTRAINTS {
        true => Ok(()),
        false => Err(Error::new(
            Code::TooBig,
            format!(
                "a table can have {MOST_COLUMNS} columns and {MOST_CONSTRAINTS} constraints at most"
            ),
        )),
    }
}

impl<'a> Table<'a> {
    pub fn parse(sql: &'a str) -> Result<Self> {
        match Definition::parse(sql)? {
            Definition::Table(table) => Ok(table),
            _ => Err(wrong_kind("a table")),
        }
    }

    /// Reads what follows the table's name.
    pub(super) fn read(sql: &'a str, cursor: &mut Cursor<'a>, header: Header<'a>) -> Result<Self> {
        let empty = cursor.position()..cursor.position();
        let mut table = Self {
            sql,
            header,
            columns: Vec::new(),
            constraints: Vec::new(),
            body: empty.clone(),
            options: empty,
            without_rowid: false,
            strict: false,
            query: None,
            module: None,
        };
        if cursor.take_word("USING") {
            table.module = Some(cursor.name()?);
            if cursor.sees(&["("]) {
                // A module's arguments are any tokens, so they end at the last bracket.
                let brackets = cursor.remainder()?;
                table.body = brackets.start + 1..brackets.end;
                table.body.end -= usize::from(sql[table.body.clone()].ends_with(')'));
            }
            return Ok(table);
        }
        if !cursor.sees(&["AS"]) {
            table.read_body(cursor)?;
        }
        let options = cursor.offset();
        while !cursor.is_at_end() && !cursor.sees(&["AS"]) {
            if cursor.takes(&["WITHOUT", "ROWID"]) {
                table.without_rowid = true;
            } else {
                table.strict |= cursor.sees(&["STRICT"]);
                cursor.pass_one()?;
            }
        }
        table.options = cursor.since(options);
        if cursor.take_word("AS") {
            table.query = Some(cursor.remainder()?);
        }
        Ok(table)
    }

    fn read_body(&mut self, cursor: &mut Cursor<'a>) -> Result<()> {
        cursor.expect("(")?;
        let start = cursor.offset();
        loop {
            if !Constraint::starts_on_table(cursor) {
                let column = Column::read(cursor, self.columns.len(), &mut self.constraints)?;
                self.columns.push(column);
                check_size(self.columns.len(), 0)?;
            } else {
                // SQLite needs no comma between table constraints.
                while Constraint::starts_on_table(cursor) {
                    self.constraints.push(Constraint::read(cursor, None)?);
                    check_size(0, self.constraints.len())?;
                }
            }
            if !cursor.take_word(",") {
                self.body = cursor.since(start);
                return cursor.expect(")");
            }
        }
    }

    pub fn name(&self) -> &str {
        &self.header.name.name.text
    }

    pub fn text(&self, span: &Span) -> &'a str {
        &self.sql[span.clone()]
    }

    /// The position of the column with this name.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name.is(name))
    }

    pub fn declared_type(&self, column: usize) -> &'a str {
        self.text(&self.columns[column].declared_type)
    }

    /// The constraints that are written on a column.
    pub fn constraints_on(&self, column: usize) -> &[Constraint<'a>] {
        &self.constraints[self.columns[column].constraints.clone()]
    }

    /// Of two clauses of one kind, SQLite obeys the last.
    fn last_rule<'s, T>(
        &'s self,
        column: usize,
        pick: impl Fn(&'s Rule<'a>) -> Option<T>,
    ) -> Option<T> {
        (self.constraints_on(column).iter().rev()).find_map(|constraint| pick(&constraint.rule))
    }

    pub fn default(&self, column: usize) -> Option<&'a str> {
        self.last_rule(column, |rule| match rule {
            Rule::Default(value) => Some(self.text(value)),
            _ => None,
        })
    }

    pub fn collation(&self, column: usize) -> Option<&str> {
        self.last_rule(column, |rule| match rule {
            Rule::Collate(collation) => Some(&*collation.name.text),
            _ => None,
        })
    }

    /// The expression of a generated column, and whether it is stored.
    pub fn generated(&self, column: usize) -> Option<(&'a str, bool)> {
        self.last_rule(column, |rule| match rule {
            Rule::Generated { expression, stored } => Some((self.text(expression), *stored)),
            _ => None,
        })
    }

    /// Whether the column says `NOT NULL`.
    pub fn declares_not_null(&self, column: usize) -> bool {
        (self.constraints_on(column).iter())
            .any(|constraint| matches!(constraint.rule, Rule::NotNull))
    }

    /// Whether SQLite keeps NULL out of the column. It lets NULL into the primary key of an ordinary table.
    pub fn is_not_null(&self, column: usize) -> bool {
        self.declares_not_null(column)
            || self.rowid_column() == Some(column)
            || (self.without_rowid || self.strict) && self.is_in_primary_key(column)
    }

    pub fn is_in_primary_key(&self, column: usize) -> bool {
        let name = &self.columns[column].name.text;
        let mut terms = self
            .primary_key()
            .into_iter()
            .flat_map(|(_, key)| &key.terms);
        terms.any(|term| term.column.as_ref().is_some_and(|column| column.is(name)))
    }

    pub fn primary_key(&self) -> Option<(&Constraint<'a>, &Key<'a>)> {
        self.constraints
            .iter()
            .find_map(|constraint| match &constraint.rule {
                Rule::PrimaryKey(key) => Some((constraint, key)),
                _ => None,
            })
    }

    /// The name of each of [`Self::constraints`]: the declared one, or PostgreSQL's default, such as `t_pkey`,
    /// `t_a_key`, `t_a_fkey`, `t_a_check` or `t_a_not_null`. A default, a collation and the like have none.
    pub fn constraint_names(&self) -> Vec<Option<String>> {
        super::names::constraint_names(self)
    }

    /// The position of the constraint with this name, declared or not.
    pub fn constraint_named(&self, name: &str) -> Option<usize> {
        let declared = self
            .constraints
            .iter()
            .position(|constraint| constraint.name.as_ref().is_some_and(|own| own.is(name)));
        let is_it = |own: &Option<String>| {
            own.as_ref()
                .is_some_and(|own| own.eq_ignore_ascii_case(name))
        };
        declared.or_else(|| self.constraint_names().iter().position(is_it))
    }

    /// What `COMMENT ON` has said of a column, or else of the table.
    pub fn comment(&self, column: Option<usize>) -> Option<String> {
        super::comment::read(self, column)
    }

    /// Whether the column was declared `GENERATED ALWAYS AS IDENTITY`, which is stored as a comment before its type.
    pub fn is_always_identity(&self, column: usize) -> bool {
        let own = &self.columns[column];
        self.sql[own.name.span.end..own.declared_type.start].contains(super::ALWAYS_IDENTITY)
            && self.rowid_column() == Some(column)
    }

    /// For each of [`Self::constraints`], the positions of the columns in its key, or of those that its check mentions.
    pub fn constraint_columns(&self) -> Vec<Vec<usize>> {
        super::names::constraint_columns(self)
    }

    /// The `INTEGER PRIMARY KEY`, which is another name for the rowid.
    pub fn rowid_column(&self) -> Option<usize> {
        let (constraint, key) = self.primary_key().filter(|_| !self.without_rowid)?;
        let [term] = &key.terms[..] else { return None };
        let column = self.position(&term.column.as_ref()?.text)?;
        let declared = self
            .declared_type(column)
            .trim_matches(['"', '\'', '`', '[', ']']);
        // SQLite keeps an old fault: `INTEGER PRIMARY KEY DESC` on a column is an ordinary key.
        let is_ordinary = constraint.column.is_some() && term.descending;
        let has_array = self.declared_type(column).ends_with("[]");
        (declared.eq_ignore_ascii_case("INTEGER") && !is_ordinary && !has_array).then_some(column)
    }
}
