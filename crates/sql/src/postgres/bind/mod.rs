//! Walks a statement's tree, finds what each name stands for, and has the [`rules`](super::rules) translate each
//! expression from its leaves up.
//!
//! The binder refuses no name. Where it finds none, SQLite reports the mistake.

mod change;
mod expression;
mod first_rows;
mod from;
mod functions;
mod joins;
mod names;
mod query;
mod schema;
mod scope;
mod select;
mod using;

use std::sync::Arc;

pub use change::statement;
pub use expression::{condition, expression};
pub use from::respell_schema;
pub use query::{Use, query};
pub use schema::{Relations, Schema};
pub use scope::{Field, Role, Scope, Source, strict_name};

use super::emit::{Emitter, Parameters, Target};
use crate::syntax::{self, DEEPEST, Name, Parser, Path, too_complex};
use crate::{Code, Result};
use functions::SetCalls;

/// Nested recursive queries and stars can ask for work far beyond the length of their text.
const STEPS: usize = 4_000_000;
const STEPS_PER_BYTE: usize = 64;

/// In steps, of which an expression takes one.
mod cost {
    pub const NAMES_PER_STEP: usize = 16;
    pub const COPY_NAME: usize = 16;
    /// Binding a recursive query again, which may be most of the text.
    pub const REPEAT: usize = super::STEPS / 256;
    pub const LOOK_UP: usize = 1000;
    /// Parsing a byte again, which nested `VALUES` do once for each level.
    pub const REREAD: usize = 4;
}

/// A table defined by WITH.
struct CommonTable {
    name: String,
    /// Its own list of column names.
    column_names: Vec<String>,
    /// The columns are unknown until its first arm has been bound.
    fields: Option<Arc<[Field]>>,
    was_read: bool,
}

pub struct Binder<'a> {
    pub emitter: Emitter<'a>,
    schema: &'a mut dyn Schema,
    relations: &'a mut Relations,
    /// Innermost last.
    common_tables: Vec<CommonTable>,
    /// Inside a stored view, the one database whose tables it can see.
    view_home: Option<String>,
    /// The set-returning calls of the select list that is being bound.
    set_calls: Option<SetCalls>,
    /// A `json_each` has been joined in, whose columns could be taken for the client's.
    has_json_each: bool,
    reads_catalog: bool,
    /// A `WHERE` or an `ON` is being bound.
    is_searching: bool,
    survey: first_rows::Survey,
    has_missed_relation: bool,
    /// How many expressions of a foreign type have been bound.
    foreign_count: usize,
    /// How many of PostgreSQL's own spellings, such as `::`, have been bound.
    cast_count: usize,
    /// How many columns have been mentioned.
    column_count: usize,
    depth_left: usize,
    steps_left: usize,
}

impl<'a> Binder<'a> {
    pub fn new(
        emitter: Emitter<'a>,
        schema: &'a mut dyn Schema,
        relations: &'a mut Relations,
    ) -> Self {
        Self {
            steps_left: STEPS + STEPS_PER_BYTE * emitter.source_length(),
            emitter,
            schema,
            relations,
            common_tables: Vec::new(),
            view_home: None,
            set_calls: None,
            has_json_each: false,
            reads_catalog: false,
            is_searching: false,
            survey: Default::default(),
            has_missed_relation: false,
            foreign_count: 0,
            cast_count: 0,
            column_count: 0,
            depth_left: 2 * DEEPEST,
        }
    }

    pub fn schema(&mut self) -> &mut dyn Schema {
        self.schema
    }

    /// Whether the statement has named a table or a view that does not exist.
    pub fn has_missed_relation(&self) -> bool {
        self.has_missed_relation
    }

    /// Translates something as it would be in a definition.
    pub fn as_stored<T>(&mut self, bind: impl FnOnce(&mut Self) -> T) -> T {
        let target = self.emitter.set_target(Target::Stored);
        let result = bind(self);
        self.emitter.set_target(target);
        result
    }

    /// A count that grows with each expression that shows a statement to be written for PostgreSQL.
    fn postgres_count(&self) -> usize {
        self.foreign_count + self.cast_count
    }

    fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps_left = self.steps_left.checked_sub(steps).ok_or_else(too_complex)?;
        Ok(())
    }

    /// Every recursion goes through here.
    fn descend<T>(&mut self, depth: usize, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.spend(depth)?;
        self.depth_left = self.depth_left.checked_sub(depth).ok_or_else(too_complex)?;
        let result = step(self);
        self.depth_left += depth;
        self.emitter.check().and(result)
    }

    /// The columns of a table or a view, or `None` if there is none of that name.
    pub fn stored_relation(&mut self, path: Path<'_>) -> Result<Option<Arc<[Field]>>> {
        let database = path.schema.map(Name::folded).map(|name| {
            if name == "public" {
                "main".to_owned()
            } else {
                name
            }
        });
        let key = (
            database.or_else(|| self.view_home.clone()),
            path.name.folded(),
        );
        self.relation_named(key)
    }

    pub fn relation_named(&mut self, key: schema::RelationName) -> Result<Option<Arc<[Field]>>> {
        if let Some(known) = self.relations.get(&key, self.schema) {
            let (fields, cost) = (known.fields.clone(), known.reads.len());
            self.has_missed_relation |= fields.is_none();
            return self.spend(cost).map(|()| fields);
        }
        let first_read = self.schema.reads().map_or(0, |reads| reads.len());
        self.spend(cost::LOOK_UP)?;
        let mut definition = schema::look_up(self.schema, key.0.as_deref(), &key.1)?;
        if let Some(schema::Definition {
            fields,
            view: Some((home, sql)),
        }) = &mut definition
        {
            let bound = match self.descend(syntax::QUERY_DEPTH, |binder| binder.view(home, sql)) {
                Err(error) if matches!(error.code(), Code::Internal | Code::TooBig) => {
                    return Err(error);
                }
                bound => bound.unwrap_or_default(),
            };
            for (field, bound) in fields.iter_mut().zip(bound) {
                field.value = bound.value;
            }
        }
        let fields = definition.map(|definition| definition.fields.into());
        let reads = self
            .schema
            .reads()
            .map_or(&[][..], |reads| &reads[first_read..]);
        self.relations.insert(key, fields.clone(), reads);
        self.has_missed_relation |= fields.is_none();
        Ok(fields)
    }

    fn view(&mut self, home: &str, sql: &str) -> Result<Vec<Field>> {
        self.spend(sql.len())?;
        let keyword = crate::tokens(sql).find(|token| token.is("AS"));
        let tree = syntax::query(&mut Parser::new(
            sql,
            keyword.map_or(0, |keyword| keyword.end()),
        ))?;
        let emitter = Emitter::new(
            sql,
            Parameters::new(0, &[]),
            self.emitter.context(),
            Target::Existing,
        );
        let mut inner = Binder {
            view_home: Some(home.to_owned()).filter(|home| home != "temp"),
            depth_left: self.depth_left,
            steps_left: self.steps_left,
            ..Binder::new(emitter, self.schema, self.relations)
        };
        let fields = query(&mut inner, &tree, &Scope::default(), Use::Table);
        self.steps_left = inner.steps_left;
        fields
    }
}
