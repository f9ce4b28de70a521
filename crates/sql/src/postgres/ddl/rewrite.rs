//! A definition on its way to SQLite: the edits to its text, and the statements that go before and after it.

use std::sync::Arc;

use crate::definition::{Edits, Header, QualifiedName, Span, apply};
use crate::postgres::Translation;
use crate::postgres::bind::{self, Binder, Field, Scope, Source};
use crate::postgres::emit::Typed;
use crate::syntax::{self, Parser};
use crate::{Error, Result};

pub struct Rewrite<'r, 'a> {
    pub binder: &'r mut Binder<'a>,
    pub sql: &'a str,
    pub edits: Edits,
    pub before: Vec<String>,
    pub after: Vec<String>,
    /// The tag and the parameters.
    pub translation: Translation,
}

pub fn refusal(what: &str, hint: &str) -> Error {
    Error::unsupported(format!("{what} is not supported")).with_hint(hint)
}

impl<'r, 'a> Rewrite<'r, 'a> {
    pub fn new(binder: &'r mut Binder<'a>, sql: &'a str) -> Self {
        Self {
            binder,
            sql,
            edits: Edits::new(),
            before: Vec::new(),
            after: Vec::new(),
            translation: Translation::default(),
        }
    }

    pub fn source(&self, span: &Span) -> &'a str {
        &self.sql[span.clone()]
    }

    pub fn replace(&mut self, span: &Span, text: impl Into<String>) {
        let text = text.into();
        if text != self.source(span) {
            self.edits.push((span.clone(), text));
        }
    }

    pub fn insert(&mut self, at: usize, text: impl Into<String>) {
        self.replace(&(at..at), text);
    }

    /// Removes some words, with the blanks before them.
    pub fn remove(&mut self, span: &Span) {
        if !span.is_empty() {
            self.replace(
                &(self.sql[..span.start].trim_end_matches([' ', '\t']).len()..span.end),
                "",
            );
        }
    }

    /// Reads all of `span` with `read`, from the grammar of queries.
    pub fn parse<T>(
        &mut self,
        span: &Span,
        read: impl FnOnce(&mut Parser<'a>) -> Result<T>,
    ) -> Result<T> {
        let mut parser = Parser::new(&self.sql[..span.end], span.start);
        let tree = read(&mut parser)?;
        parser.expect_end()?;
        self.binder.emitter.respell(&mut parser);
        Ok(tree)
    }

    pub fn bind(&mut self, span: &Span, sources: &[Source]) -> Result<Typed> {
        let tree = self.parse(span, syntax::expression)?;
        bind::expression(
            self.binder,
            &tree,
            &Scope {
                sources,
                ..Scope::default()
            },
        )
    }

    /// What the binder has made of `span`.
    pub fn bound_text(&self, span: &Span) -> String {
        self.binder.emitter.text(syntax::Span {
            start: span.start,
            end: span.end,
        })
    }

    /// Takes what the binder has made of `span` into the statement. Returns whether that differs from the client's text.
    pub fn adopt(&mut self, span: &Span) -> bool {
        let count = self.edits.len();
        self.replace(span, self.bound_text(span));
        self.edits.len() > count
    }

    /// Translates an expression that is tested for truth.
    pub fn condition(&mut self, span: &Span, sources: &[Source]) -> Result<()> {
        let tree = self.parse(span, syntax::expression)?;
        bind::condition(
            self.binder,
            Some(&tree),
            &Scope {
                sources,
                ..Scope::default()
            },
        )?;
        self.adopt(span);
        Ok(())
    }

    /// The columns of a table or a view, or `None` if there is none of that name.
    pub fn relation(&mut self, name: &QualifiedName<'_>) -> Result<Option<Arc<[Field]>>> {
        let path = self.parse(&name.span(), Parser::path)?;
        self.binder.stored_relation(path)
    }

    /// SQLite's name for the schema that `name` is qualified with.
    pub fn schema_of(&self, name: &QualifiedName<'_>) -> Option<&'a str> {
        name.schema.as_ref().map(|schema| match () {
            () if schema.is("public") => "main",
            () if schema.is("pg_temp") => "temp",
            () => self.source(&schema.span),
        })
    }

    /// The SQL of a name, for a statement of our own.
    pub fn name(&self, name: &QualifiedName<'_>) -> String {
        let own = self.source(&name.name.span);
        self.schema_of(name)
            .map_or(own.to_owned(), |schema| format!("{schema}.{own}"))
    }

    /// The SQL of the name that a `CREATE` gives, in the schema that it creates it in.
    pub fn created_name(&self, header: &Header<'_>) -> String {
        format!(
            "{}.{}",
            self.home(header),
            self.source(&header.name.name.span)
        )
    }

    pub fn home(&self, header: &Header<'_>) -> &'a str {
        self.schema_of(&header.name)
            .unwrap_or(if header.temporary { "temp" } else { "main" })
    }

    /// Whether the name that a `CREATE` gives is taken.
    pub fn exists(&mut self, schema: &str, name: &str) -> Result<bool> {
        let sql = format!("SELECT 1 FROM {schema}.sqlite_schema WHERE name = ?1 COLLATE NOCASE");
        Ok(!self.binder.schema().query(&sql, &[name])?.is_empty())
    }

    pub fn respell_schema(&mut self, name: &QualifiedName<'_>) {
        if let (Some(written), Some(schema)) = (&name.schema, self.schema_of(name)) {
            self.replace(&written.span, schema);
        }
    }

    /// Removes `public.` where SQLite takes no schema, or would store it.
    pub fn unqualify(&mut self, name: &QualifiedName<'_>) {
        if let Some(schema) = name
            .schema
            .as_ref()
            .filter(|schema| schema.is("public") || schema.is("pg_temp"))
        {
            self.replace(&(schema.span.start..name.name.span.start), "");
        }
    }

    /// Translates what all `CREATE` statements share. `OR REPLACE` is left to the caller.
    pub fn header(&mut self, header: &Header<'_>) {
        self.respell_schema(&header.name);
        if let Some(modifier) = &header.modifier {
            self.remove(modifier);
        }
    }

    pub fn finish(self) -> Result<Option<Translation>> {
        // This fails if one of the binder's edits has.
        self.binder.emitter.finish(syntax::Span::default())?;
        if self.edits.is_empty() && self.before.is_empty() && self.after.is_empty() {
            return Ok(None);
        }
        let statements = [self.before, vec![apply(self.sql, self.edits)], self.after].concat();
        Ok(Some(Translation {
            statements,
            ..self.translation
        }))
    }
}
