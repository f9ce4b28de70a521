//! The state of one walk over a statement's tree, and its bounds.
//!
//! Every step returns `None` to give up, and then nothing that the walk has learnt is used: a
//! parameter's unseen uses might have disagreed with those that were seen.

use std::sync::Arc;

use super::evidence::Evidence;
use super::schema::{Relations, Schema};
use super::scope::Field;

/// Enough for the deepest expression that SQLite allows, and within 2 MiB of stack.
const DEPTH: usize = 1100;

/// A query's stack frames are this many times an expression's.
pub const QUERY_DEPTH: usize = 8;

/// Nested recursive queries and stars can ask for work far beyond the length of their text.
const STEPS: usize = 4_000_000;

/// In steps, of which an expression takes one.
pub mod cost {
    pub const NAMES_PER_STEP: usize = 16;
    pub const COPY_NAME: usize = 16;
    pub const LOOK_UP: usize = 1000;
    /// Walking a recursive query again, which may be most of the text.
    pub const REPEAT: usize = super::STEPS / 64;
}

/// A table defined by WITH.
pub struct CommonTable {
    pub name: String,
    /// Its own list of column names.
    pub column_names: Vec<String>,
    /// Unknown until its first arm has been walked.
    pub fields: Option<Arc<[Field]>>,
    pub was_read: bool,
}

pub struct Walk<'a> {
    pub schema: &'a mut dyn Schema,
    pub evidence: Evidence,
    /// Innermost last.
    pub common_tables: Vec<CommonTable>,
    pub relations: &'a mut Relations,
    /// Inside a stored view, the one database whose tables it can see.
    pub view_home: Option<String>,
    depth_left: usize,
    steps_left: usize,
}

impl<'a> Walk<'a> {
    pub fn new(
        schema: &'a mut dyn Schema,
        relations: &'a mut Relations,
        evidence: Evidence,
    ) -> Self {
        Walk {
            schema,
            evidence,
            common_tables: Vec::new(),
            relations,
            view_home: None,
            depth_left: DEPTH,
            steps_left: STEPS,
        }
    }

    pub fn spend(&mut self, steps: usize) -> Option<()> {
        self.steps_left = self.steps_left.checked_sub(steps)?;
        Some(())
    }

    /// Every recursion goes through here.
    pub fn descend<T>(
        &mut self,
        depth: usize,
        step: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Option<T> {
        self.spend(depth)?;
        self.depth_left = self.depth_left.checked_sub(depth)?;
        let result = step(self);
        self.depth_left += depth;
        result
    }
}
