//! Turns one statement from PostgreSQL's port into SQLite's SQL, with the types of its parameters and results.

use super::bind::{self, Binder, Relations, Schema, Scope};
use super::emit::{Emitter, Given, Inferred, Parameters, Target};
use super::{Type, Zone, ddl};
use crate::statement::{Classification, RowLock};
use crate::syntax::{self, Parser, RowLocks, Span};
use crate::{Code, Error, Kind, Result, Token, postgres_tokens};

/// What a translation depends on, besides the schema and the types of the parameters.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub database: &'a str,
    pub user: &'a str,
    pub server_version: &'a str,
    pub zone: &'a Zone,
}

#[derive(Clone, Debug, Default)]
pub struct Translation {
    /// There is nearly always one statement. Several are to be run as one transaction.
    pub statements: Vec<String>,
    /// The command tag, when the statements' own would mislead.
    pub tag: Option<&'static str>,
    /// The type that the SQL suggests for each parameter. One that stands for a string has a type only if it must be
    /// converted to it.
    pub parameters: Vec<Option<Type>>,
    /// The SQL has one more parameter than those, for the [`SessionFacts`](super::catalog::SessionFacts).
    pub needs_session_facts: bool,
    /// The types of the result columns. The list is empty if the statement was not read.
    pub columns: Vec<Inferred>,
    /// The statement has `FOR UPDATE` or one of its weaker forms.
    pub lock: Option<RowLock>,
    /// Why the statement was not read. If SQLite cannot read it either, the error that is further on is the true one.
    pub syntax_error: Option<Error>,
}

impl Translation {
    pub(super) fn of(sql: impl Into<String>) -> Self {
        Self {
            statements: vec![sql.into()],
            ..Self::default()
        }
    }
}

/// Translates one statement. The result holds for any schema that gives the same [reads](Schema::reads).
pub fn translate(
    sql: &str,
    given: &[Given],
    context: Context<'_>,
    schema: &mut dyn Schema,
    relations: &mut Relations,
) -> Result<Translation> {
    let mut parser = Parser::new(sql, 0);
    let is_explain = parser.eat("EXPLAIN");
    let _ = is_explain && parser.eat("QUERY") && parser.eat("PLAN");
    const VERBS: [&str; 9] = [
        "SELECT", "INSERT", "UPDATE", "DELETE", "WITH", "VALUES", "REPLACE", "TABLE", "(",
    ];
    if !parser.peek().is_some_and(|verb| verb.is_any(&VERBS)) {
        if matches!(Classification::of_postgres(sql).command(), Ok(Some(_))) {
            return respell_tokens(sql);
        }
        let emitter = Emitter::new(sql, Parameters::new(0, &[]), context, Target::Stored);
        let translation = ddl::translate(&mut Binder::new(emitter, schema, relations), sql, given)
            .map_err(|error| error.within(sql.len()))?;
        return translation.map_or_else(|| respell_tokens(sql), Ok);
    }
    let tree =
        match syntax::statement(&mut parser).and_then(|tree| parser.expect_end().map(|()| tree)) {
            Ok(tree) => tree,
            Err(error)
                if error.code() == Code::Syntax && !postgres_tokens(sql).any(is_postgres_token) =>
            {
                return Ok(Translation {
                    syntax_error: Some(error),
                    ..respell_tokens(sql)?
                });
            }
            Err(error) => return Err(error),
        };
    let (respellings, mut settled) = (parser.take_respellings(), None::<Vec<Given>>);
    loop {
        let parameters = Parameters::new(
            parser.parameter_count(),
            settled.as_deref().unwrap_or(given),
        );
        let mut binder = Binder::new(
            Emitter::new(sql, parameters, context, Target::Direct),
            schema,
            relations,
        );
        for (span, new) in &respellings {
            binder.emitter.edit(*span, new.clone());
        }
        // An error can point at a placeholder, which is not in the text.
        let fields = bind::statement(&mut binder, &tree, &Scope::default())
            .map_err(|error| error.within(sql.len()))?;
        let emitter = &binder.emitter;
        if settled.is_none()
            && let Some(types) = emitter.parameters.settled()
        {
            settled = Some(types);
            continue;
        }
        let mut parameters = emitter.parameters.inferred();
        for (index, settled) in settled.iter().flatten().enumerate() {
            if let Given::Type(kind) = settled
                && given.get(index) != Some(settled)
            {
                parameters[index] = Some(*kind);
            }
        }
        let translated = emitter.finish(Span {
            start: 0,
            end: sql.len(),
        })?;
        return Ok(Translation {
            parameters,
            needs_session_facts: emitter.needs_session_facts(),
            columns: fields
                .iter()
                .filter(|_| !is_explain)
                .map(|field| emitter.parameters.resolve(&field.value))
                .collect(),
            lock: parser
                .row_locks()
                .filter(|_| !is_explain)
                .map(|locks| match locks {
                    RowLocks::NoWait => RowLock::NoWait,
                    // While a transaction has the write lock, no other has locked a row.
                    RowLocks::Wait | RowLocks::SkipLocked => RowLock::Wait,
                }),
            ..Translation::of(translated.unwrap_or_else(|| sql.to_owned()))
        });
    }
}

fn is_postgres_token(token: Token<'_>) -> bool {
    token.is_postgres_string() || token.is("::")
}

/// Gives a statement that has no tree the meaning of PostgreSQL's strings and of `$n`.
fn respell_tokens(sql: &str) -> Result<Translation> {
    let (mut text, mut copied) = (String::with_capacity(sql.len()), 0);
    for token in postgres_tokens(sql) {
        let new = match (token.kind, token.text.as_bytes()) {
            (Kind::Parameter, [b'$', digits @ ..]) if digits.iter().all(u8::is_ascii_digit) => {
                format!("?{}", &token.text[1..])
            }
            _ if token.is_postgres_string() => {
                let value = crate::token::string_value(token.text)
                    .map_err(|error| error.at(token.start))?;
                format!(" {}", crate::quote_text(&value))
            }
            _ => continue,
        };
        text.extend([&sql[copied..token.start], &new]);
        copied = token.end();
    }
    Ok(Translation::of(text + &sql[copied..]))
}
