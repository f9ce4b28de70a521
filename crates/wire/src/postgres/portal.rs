//! A statement with values for its parameters, and as much of its result as is still to send.

use std::sync::Arc;

use dolerite_node::{Cursor, Row, Value, Values};

use super::codec::Format;
use super::error::Result;
use super::parameters::Signature;
use super::plan::Plan;
use super::shape::Shape;
use crate::connection::Guarded;

/// How much of a result is read before its columns are described.
const READ_AHEAD_ROWS: usize = 1000;
const READ_AHEAD_SIZE: usize = 256 << 10;
/// A buffer that held more than this is freed rather than used again.
const REUSED_SIZE: usize = 4 << 10;

pub struct Portal {
    pub plan: Arc<Plan>,
    pub parameters: Values,
    /// Whether the parameters are literals that were lifted out of a simple query, and converted for `plan`.
    pub is_parameterized: bool,
    /// How the parameters of a Bind message were decoded, if there are any.
    pub signature: Option<Signature>,
    /// That message from its parameters on, in case a new plan decodes them otherwise. A large one is not kept.
    pub sent: Vec<u8>,
    pub formats: Vec<Format>,
    /// The columns as the client knows them, or is about to.
    pub shape: Option<Arc<Shape>>,
    /// Whether the client may rely on an earlier description, so that `shape` cannot change.
    pub is_shape_fixed: bool,
    /// The name and id of the prepared statement that it was bound from.
    pub origin: (Vec<u8>, Option<u64>),
    pub stage: Stage,
    pub rows: Rows,
    /// The number of rows that a FETCH has taken from its cursor so far.
    pub fetched: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Bound,
    Started,
    Complete,
}

impl Portal {
    /// Takes over the box and buffers of `spare`, so that a steady stream allocates nothing.
    pub fn new(plan: Arc<Plan>, shape: Option<Arc<Shape>>, spare: Option<Box<Self>>) -> Box<Self> {
        let Some(mut portal) = spare else {
            return Box::new(Self {
                plan,
                parameters: Values::new(),
                is_parameterized: false,
                signature: None,
                sent: Vec::new(),
                formats: Vec::new(),
                shape,
                is_shape_fixed: false,
                origin: (Vec::new(), None),
                stage: Stage::Bound,
                rows: Rows::default(),
                fetched: 0,
            });
        };
        portal.plan = plan;
        portal.parameters.clear();
        portal.is_parameterized = false;
        portal.signature = None;
        portal.sent.clear();
        portal.formats.clear();
        portal.shape = shape;
        portal.is_shape_fixed = false;
        portal.origin.0.clear();
        portal.origin.1 = None;
        portal.stage = Stage::Bound;
        portal.rows.ahead.clear();
        (portal.rows.taken, portal.rows.changes, portal.fetched) = (0, 0, 0);
        portal
    }

    /// Roughly the memory that the portal keeps alive.
    pub fn size(&self) -> usize {
        self.plan.size
            + self.parameters.size()
            + self.sent.len()
            + self.formats.len()
            + self.origin.0.len()
            + self.rows.ahead.size()
    }

    /// Finishes the cursor, and returns the portal if it is worth keeping as a spare.
    pub fn close(mut self: Box<Self>, session: &mut Guarded) -> Option<Box<Self>> {
        self.rows.finish(session);
        (self.size() <= REUSED_SIZE).then_some(self)
    }
}

/// The rows of a result: those already read, then those of its cursor.
#[derive(Default)]
pub struct Rows {
    /// Whole rows, one value after another.
    pub ahead: Values,
    taken: usize,
    pub cursor: Option<Cursor>,
    /// What the statement changed. Known once its cursor is finished.
    pub changes: u64,
}

pub enum Record<'a> {
    Live(Row<'a>),
    Ahead(&'a Values, usize),
}

impl<'a> Record<'a> {
    #[inline]
    pub fn get(&self, column: usize) -> Value<'a> {
        match self {
            Self::Live(row) => row.get(column),
            Self::Ahead(values, start) => values.get(start + column),
        }
    }
}

impl Rows {
    pub async fn read_ahead(&mut self, session: &mut Guarded) -> Result<()> {
        for _ in 0..READ_AHEAD_ROWS {
            let Some(cursor) = self
                .cursor
                .as_ref()
                .filter(|_| self.ahead.size() < READ_AHEAD_SIZE)
            else {
                break;
            };
            match session.next_row(cursor).await? {
                Some(row) => row.iter().for_each(|value| self.ahead.push(value)),
                None => self.finish(session),
            }
        }
        Ok(())
    }

    /// Passes the next row to `use_row`, and returns whether there was one.
    #[inline]
    pub async fn next(
        &mut self,
        session: &mut Guarded,
        width: usize,
        use_row: impl FnOnce(Record<'_>) -> Result<()>,
    ) -> Result<bool> {
        let record = if self.taken < self.ahead.len() {
            self.taken += width;
            Record::Ahead(&self.ahead, self.taken - width)
        } else if let Some(cursor) = &self.cursor
            && let Some(row) = session.next_row(cursor).await?
        {
            Record::Live(row)
        } else {
            self.finish(session);
            return Ok(false);
        };
        use_row(record).map(|()| true)
    }

    pub fn finish(&mut self, session: &mut Guarded) {
        if let Some(cursor) = self.cursor.take() {
            self.changes = session.finish(cursor).changes;
        }
    }
}
