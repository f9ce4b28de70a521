//! What a statement's text means: who runs it, the types that go in and out, and its command tag.

use std::sync::Arc;

use dolerite_node::{Error, Statement, Verb};
use dolerite_sql::postgres::{Given, Type, Zone};
use dolerite_sql::statement::Classification;

use super::command::Command;
use super::error::PgError;
use super::shape::Shape;

pub struct Plan {
    pub action: Action,
    /// The inferred type of each parameter that the text uses.
    pub parameters: Vec<Option<Type>>,
    /// The result's columns, or `None` if the statement returns no rows.
    pub shape: Option<Arc<Shape>>,
    pub writes: bool,
    /// The command tag, without its count.
    pub tag: &'static str,
    pub source: Source,
    /// Roughly the memory that the plan takes.
    pub size: usize,
}

/// What a plan was made from besides the schema, so that it can be made again.
#[derive(Default)]
pub struct Source {
    pub text: Box<str>,
    pub given: Box<[Given]>,
    pub zone: Zone,
}

pub enum Action {
    Empty,
    Sql(Sql),
    /// A prepared statement that changes the schema, which is planned when it runs. Drivers prepare a whole batch
    /// first, so `CREATE TABLE t` and `ALTER TABLE t` must both get past Parse, as they do in PostgreSQL.
    Deferred,
    Command(Command),
}

/// SQL for the engine.
pub struct Sql {
    /// There is nearly always one statement. If there are more, the last gives the result.
    pub statements: Vec<Statement>,
    pub count: Count,
    /// The statement has a last parameter that the client does not know of.
    pub needs_session_facts: bool,
    /// Whether the columns that SQLite reports are a result. For `ALTER TABLE` it reports those of the
    /// queries that check the table's rows.
    pub is_described: bool,
    /// Whether the SQL was not rewritten, so that an error's offset also holds for the client's text.
    pub same_offsets: bool,
}

/// The number that ends a command tag.
#[derive(Clone, Copy, PartialEq)]
pub enum Count {
    Rows,
    Changes,
    Nothing,
}

impl Sql {
    pub fn error(&self, error: Error) -> PgError {
        let offset = error.offset().filter(|_| self.same_offsets);
        PgError::from(error).at(offset)
    }
}

impl Plan {
    pub fn new(action: Action, class: &Classification) -> Self {
        Self {
            action,
            parameters: Vec::new(),
            shape: None,
            writes: class.may_write(),
            tag: class.tag(),
            source: Source::default(),
            size: 0,
        }
    }

    pub fn of_piece(text: &str) -> Arc<Self> {
        let piece = Action::Command(Command::Piece(text.to_owned()));
        let plan = Self::new(piece, &Classification::of(""));
        Arc::new(Self {
            size: size_of::<Self>() + text.len(),
            ..plan
        })
    }

    pub fn with_source(mut self, text: &str, given: &[Given], zone: &Zone) -> Self {
        let columns = self.shape.iter().flat_map(|shape| shape.columns.iter());
        let statements = match &self.action {
            Action::Sql(sql) => sql.statements.iter().map(Statement::size).sum(),
            _ => text.len(),
        };
        self.size = size_of::<Self>()
            + 2 * text.len()
            + statements
            + columns
                .map(|column| 32 + 2 * column.name.len())
                .sum::<usize>();
        self.source = Source {
            text: text.into(),
            given: given.into(),
            zone: zone.clone(),
        };
        self
    }

    /// Whether the plan has to be made again before it runs, whatever the schema.
    #[inline]
    pub fn is_outdated(&self, zone: &Zone) -> bool {
        match self.action {
            Action::Sql(_) => self.source.zone != *zone,
            _ => matches!(self.action, Action::Deferred),
        }
    }

    pub fn ends_transaction(&self) -> bool {
        matches!(
            self.action,
            Action::Command(Command::Commit | Command::Rollback)
        )
    }

    /// Whether the statement may run in a block that has failed.
    pub fn may_run_in_failed_block(&self) -> bool {
        match &self.action {
            Action::Sql(sql) => sql
                .statements
                .iter()
                .any(|only| only.verb() == Verb::RollbackTo),
            Action::Empty | Action::Command(Command::Piece(_)) => true,
            _ => self.ends_transaction(),
        }
    }

    pub fn lookahead(&self) -> Option<Lookahead> {
        match self.writes {
            true => Some(Lookahead::Writes),
            false => self.ends_transaction().then_some(Lookahead::Ends),
        }
    }
}

/// What a statement yet to come means for a transaction that is about to begin. One that will
/// write does best to queue for the write lock now, since then no other commit can overtake it.
#[derive(Clone, Copy, PartialEq)]
pub enum Lookahead {
    Writes,
    Ends,
}

impl Lookahead {
    /// Judges by the text alone: the tables that it names may not exist yet.
    pub fn of(text: &str) -> Option<Self> {
        let class = Classification::of_postgres(text);
        match class.verb() {
            Verb::Commit | Verb::Rollback => Some(Self::Ends),
            _ => class.may_write().then_some(Self::Writes),
        }
    }
}
