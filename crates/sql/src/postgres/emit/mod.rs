//! The output of a translation, as the binder and the rules build it.

mod edits;
mod parameters;
mod typed;

pub use edits::Saved;
pub use parameters::{Given, Parameters, Strength};
pub use typed::{Extraction, Indexed, Inferred, Member, Origin, StoredColumn, Typed, common_type};

use super::{Context, Type, Zone};
use crate::syntax::{Parser, Span};
use crate::{Error, Result};
use edits::Edits;

/// What the SQL is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    /// It runs now, and may call this crate's functions.
    Direct,
    /// It becomes part of a definition, which any SQLite must be able to run.
    Stored,
    /// It is a stored view's, and runs as it is. Only its types are wanted, and they follow SQLite's rules.
    Existing,
}

pub struct Emitter<'a> {
    edits: Edits<'a>,
    pub parameters: Parameters,
    context: Context<'a>,
    target: Target,
    /// Whether any edit is more than another spelling of the same thing.
    is_needed: bool,
    serial: usize,
    needs_session_facts: bool,
}

impl<'a> Emitter<'a> {
    pub fn new(sql: &'a str, parameters: Parameters, context: Context<'a>, target: Target) -> Self {
        Self {
            edits: Edits::new(sql),
            parameters,
            context,
            target,
            is_needed: false,
            serial: 0,
            needs_session_facts: false,
        }
    }

    pub fn context(&self) -> Context<'a> {
        self.context
    }

    pub fn zone(&self) -> &'a Zone {
        self.context.zone
    }

    /// The session's time zone, as an argument for a function.
    pub fn zone_literal(&self) -> String {
        self.zone().to_literal()
    }

    pub fn target(&self) -> Target {
        self.target
    }

    /// Returns the target that there was.
    pub fn set_target(&mut self, target: Target) -> Target {
        std::mem::replace(&mut self.target, target)
    }

    pub fn is_stored(&self) -> bool {
        self.target == Target::Stored
    }

    /// The client's own text.
    pub fn source(&self, span: Span) -> &'a str {
        self.edits.source(span)
    }

    pub fn source_length(&self) -> usize {
        self.edits.source_length()
    }

    /// The translation so far of a part of the statement.
    pub fn text(&self, span: Span) -> String {
        self.edits.text(span)
    }

    /// The SQL of a value, to be used as a function's argument.
    pub fn sql(&self, value: &Typed) -> String {
        self.text(value.span)
    }

    /// The SQL of a value, to be used beside an operator. Brackets do not keep SQLite from using an index.
    pub fn operand(&self, value: &Typed) -> String {
        format!("({})", self.sql(value))
    }

    /// The SQL of several values, with commas between them.
    pub fn list<'t>(&self, values: impl IntoIterator<Item = &'t Typed>) -> String {
        Vec::from_iter(values.into_iter().map(|value| self.sql(value))).join(", ")
    }

    pub fn is_changed(&self, span: Span) -> bool {
        self.edits.is_changed(span)
    }

    /// Replaces a part of the statement. No part of that part can be replaced afterwards.
    pub fn edit(&mut self, span: Span, sql: impl Into<String>) {
        self.is_needed = true;
        self.edits.replace(span, sql.into());
    }

    /// Makes an edit that matters only if there are others, such as numbering a `?` that a rule might repeat.
    pub fn adjust(&mut self, span: Span, sql: String) {
        self.edits.replace(span, sql);
    }

    /// A span for SQL that is not in the statement, such as a column of `*`, so that rules can rewrite it.
    pub fn placeholder(&mut self, sql: String) -> Span {
        self.edits.placeholder(sql)
    }

    /// Makes one edit of all those in `span`, which takes less memory.
    pub fn merge(&mut self, span: Span) {
        if self.is_changed(span) {
            self.adjust(span, self.text(span));
        }
    }

    /// Makes the edits that the parser has found.
    pub fn respell(&mut self, parser: &mut Parser<'_>) {
        for (span, sql) in parser.take_respellings() {
            self.edit(span, sql);
        }
    }

    /// Replaces an expression by `sql`, which must be a call, a literal or in brackets.
    pub fn replace(
        &mut self,
        span: Span,
        sql: impl Into<String>,
        own: impl Into<Inferred>,
    ) -> Typed {
        self.edit(span, sql);
        Typed::new(span, own)
    }

    /// Replaces an expression by a call of one of this crate's functions.
    pub fn call(
        &mut self,
        span: Span,
        function: &str,
        arguments: &[&str],
        own: impl Into<Inferred>,
    ) -> Result<Typed> {
        self.require_direct(span)?;
        Ok(self.replace(span, format!("{function}({})", arguments.join(", ")), own))
    }

    /// Fails in a definition, where what stands at `span` cannot be written in plain SQLite.
    pub fn require_direct(&self, span: Span) -> Result<()> {
        if !self.is_stored() {
            return Ok(());
        }
        let shown = crate::excerpt(self.source(span).as_bytes());
        let error = Error::unsupported(format!("{shown} cannot be stored in a definition"));
        Err(error
            .with_hint("A definition must work in any SQLite, so write it with SQLite's functions.")
            .at(span.start))
    }

    /// The SQL of the parameter after the client's, which is to be [`SessionFacts`](super::catalog::SessionFacts).
    pub fn session_facts(&mut self, span: Span) -> Result<String> {
        self.require_direct(span)?;
        self.needs_session_facts = true;
        Ok(format!("?{}", self.parameters.count() + 1))
    }

    pub fn needs_session_facts(&self) -> bool {
        self.needs_session_facts
    }

    /// Notes that the parameters in `value` are used as a `wanted`.
    pub fn note(&mut self, value: &Typed, wanted: Type) {
        self.parameters.note(value, wanted, Strength::Use);
    }

    /// A quoted name that nothing else in the statement has.
    pub fn new_name(&mut self) -> String {
        self.serial += 1;
        format!("\"#{}\"", self.serial)
    }

    pub fn save(&self, span: Span) -> Saved {
        self.edits.save(span)
    }

    pub fn restore(&mut self, saved: &Saved) {
        self.edits.restore(saved);
    }

    /// Fails if the translation has grown too large, after which its text is no longer right.
    pub fn check(&self) -> Result<()> {
        self.edits.check()
    }

    /// The translation of `span`, or `None` if the client's text will do.
    pub fn finish(&self, span: Span) -> Result<Option<String>> {
        self.check()?;
        Ok(self.is_needed.then(|| self.text(span)))
    }
}
