//! The functions that act on the session: `set_config` and those of advisory locks.
//!
//! SQLite may evaluate a function any number of times, and again in a replay, so it never sees these. They are
//! recognised as whole columns of a query that reads no table, and the port runs each once. Such a query takes no
//! snapshot, so a transaction that begins with a lock sees all that the lock's last holder did.

use std::ops::Range;
use std::sync::Arc;

use dolerite_node::{Lock, LockKey, LockRequest, Row, Value, Values};
use dolerite_sql::postgres::Type;
use dolerite_sql::statement::Words;
use dolerite_sql::{Kind, Token, postgres_tokens};

use super::backend::Backend;
use super::codec::parse_bool;
use super::error::{PgError, Result, code, utf8};
use super::plan::Action;
use super::planner::Purpose;
use super::portal::Portal;
use super::shape::Shape;
use super::{reply, settings};

/// Flyway's key is the bytes of its name, plus a 32-bit hash of its table's name.
const FLYWAY_KEY: i64 = i64::from_be_bytes(*b"\0\0Flyway");

#[derive(Clone, Copy)]
enum Function {
    SetConfig,
    Lock {
        waits: bool,
        is_shared: bool,
        is_transactional: bool,
    },
    Unlock {
        is_shared: bool,
    },
    UnlockAll,
}

impl Function {
    fn named(name: &str) -> Option<Self> {
        let is_shared = name.ends_with("_shared");
        let lock = |waits, is_transactional| Self::Lock {
            waits,
            is_shared,
            is_transactional,
        };
        Some(match name.strip_suffix("_shared").unwrap_or(name) {
            "set_config" if !is_shared => Self::SetConfig,
            "pg_advisory_unlock_all" if !is_shared => Self::UnlockAll,
            "pg_advisory_unlock" => Self::Unlock { is_shared },
            "pg_advisory_lock" => lock(true, false),
            "pg_advisory_xact_lock" => lock(true, true),
            "pg_try_advisory_lock" => lock(false, false),
            "pg_try_advisory_xact_lock" => lock(false, true),
            _ => return None,
        })
    }

    fn of(token: &Token<'_>) -> Option<Self> {
        let is_name = matches!(token.kind, Kind::Word | Kind::QuotedName);
        Self::named(&is_name.then(|| token.unquoted().to_ascii_lowercase())?)
    }

    /// The types of the arguments, if the function takes `count` of them.
    fn arguments(self, count: usize) -> Option<&'static [&'static str]> {
        match (self, count) {
            (Self::SetConfig, 3) => Some(&["text", "text", "boolean"]),
            (Self::UnlockAll, 0) => Some(&[]),
            (Self::Lock { .. } | Self::Unlock { .. }, 1) => Some(&["int8"]),
            (Self::Lock { .. } | Self::Unlock { .. }, 2) => Some(&["int4", "int4"]),
            _ => None,
        }
    }

    /// A function that has no result gives an empty text, which is how PostgreSQL shows `void`.
    fn result(self) -> Type {
        match self {
            Self::Lock { waits: false, .. } | Self::Unlock { .. } => Type::Bool,
            _ => Type::Text,
        }
    }
}

struct Item {
    /// The function and the column's name. Any other expression is left to the query of the operands.
    call: Option<(Function, String)>,
    /// Its arguments, or its value, among the columns of that query.
    operands: Range<usize>,
}

/// A query whose columns include such calls.
#[derive(Default)]
pub struct Calls {
    items: Vec<Item>,
    /// The first items are those of a `WITH`, and are no part of the result.
    hidden: usize,
    operands: Vec<String>,
}

impl Calls {
    /// Gives `None` if the query `text` calls none of the functions.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        if !may_call(text) || first_call(text).is_none() {
            return Ok(None);
        }
        let mut calls = Self::default();
        match calls.read(text) {
            Some(()) => Ok(Some(calls)),
            None => Err(misplaced(text)),
        }
    }

    /// Reads `[WITH name AS (SELECT items)] SELECT items [FROM name]`.
    fn read(&mut self, text: &str) -> Option<()> {
        let words = &mut Words::new(text);
        let mut source = None;
        if words.eat("WITH") {
            source = Some(words.name().ok()?);
            words.expect("AS (").ok()?;
            self.read_items(words)?;
            words.expect(")").ok()?;
            self.hidden = self.items.len();
        }
        self.read_items(words)?;
        if let Some(source) = source {
            words.expect("FROM").ok()?;
            words.name().ok().filter(|name| *name == source)?;
        }
        words.end().ok()
    }

    fn read_items(&mut self, words: &mut Words<'_>) -> Option<()> {
        words.expect("SELECT").ok()?;
        loop {
            let first = self.operands.len();
            words.eat("pg_catalog .");
            let call = match words.upcoming().as_ref().and_then(Function::of) {
                Some(function) => Some((function, self.read_call(function, words)?)),
                None => {
                    self.operands.push(expression(words)?.to_owned());
                    None
                }
            };
            let operands = first..self.operands.len();
            self.items.push(Item { call, operands });
            if !words.eat(",") {
                return Some(());
            }
        }
    }

    /// Returns the column's name.
    fn read_call(&mut self, function: Function, words: &mut Words<'_>) -> Option<String> {
        let name = words.name().ok()?;
        words.expect("(").ok()?;
        let mut arguments = Vec::new();
        while !words.eat(")") {
            (arguments.is_empty() || words.eat(",")).then_some(())?;
            arguments.push(expression(words)?);
        }
        let typed = arguments.iter().zip(function.arguments(arguments.len())?);
        (self.operands).extend(typed.map(|(argument, kind)| format!("({argument})::{kind}")));
        match words.eat("AS") || !(words.is_at_end() || words.sees(&[",", ")", "FROM"])) {
            true => words.name().ok(),
            false => Some(name),
        }
    }

    /// The query that gives the arguments of all the calls, and the other columns.
    pub fn operands_query(&self) -> Option<String> {
        (!self.operands.is_empty()).then(|| format!("SELECT {}", self.operands.join(", ")))
    }

    /// `operands` is the shape of [`Calls::operands_query`].
    pub fn shape(&self, operands: Option<&Shape>) -> Result<Arc<Shape>> {
        let column = |item: &Item| match &item.call {
            Some((function, name)) => Some((name.clone(), function.result())),
            None => {
                let (shape, at) = (operands?, item.operands.start);
                let name = shape.columns.get(at)?.name.clone();
                Some((name, shape.expected[at].unwrap_or(Type::Text)))
            }
        };
        let columns: Option<_> = self.items[self.hidden..].iter().map(column).collect();
        columns.map(Shape::from_names).ok_or_else(not_one_row)
    }

    /// Makes the calls from left to right, and returns the result's only row.
    pub async fn run(&self, backend: &mut Backend<'_>, portal: &Portal) -> Result<Values> {
        let operands = match self.operands_query() {
            Some(query) => evaluate(backend, &query, portal).await,
            None => Ok(Values::new()),
        };
        let operands = operands.map_err(|error| error.at(None))?;
        let operands = Vec::from_iter(Row::from(&operands).iter());
        if operands.len() != self.operands.len() {
            return Err(not_one_row());
        }
        let (mut row, mut discarded) = (Values::new(), Values::new());
        for (index, item) in self.items.iter().enumerate() {
            let out = if index < self.hidden {
                &mut discarded
            } else {
                &mut row
            };
            let arguments = &operands[item.operands.clone()];
            match item.call {
                None => out.push(arguments[0]),
                Some((Function::SetConfig, _)) => set_config(backend, arguments, out).await?,
                Some(_) if arguments.contains(&Value::Null) => out.push(Value::Null),
                Some((function, _)) => {
                    let succeeded = use_lock(backend, function, arguments).await?;
                    out.push(match function.result() {
                        Type::Bool => Value::Integer(succeeded.into()),
                        _ => Value::Text(b""),
                    });
                }
            }
        }
        Ok(row)
    }
}

/// A quick look at the bytes, which spares nearly every query a pass over its tokens.
fn may_call(text: &str) -> bool {
    memchr::memchr_iter(b'_', text.as_bytes()).any(|at| {
        let word = text.as_bytes().get(at + 1..at + 7).unwrap_or_default();
        word.eq_ignore_ascii_case(b"config") || word.eq_ignore_ascii_case(b"adviso")
    })
}

fn first_call(text: &str) -> Option<Token<'_>> {
    let mut pairs = postgres_tokens(text).zip(postgres_tokens(text).skip(1));
    let found = pairs.find(|(name, next)| next.is("(") && Function::of(name).is_some());
    found.map(|(name, _)| name)
}

fn misplaced(text: &str) -> PgError {
    let name = first_call(text).expect("there is a call");
    let message = format!(
        "{}() is supported only with its usual arguments, as a whole column of a query that reads no table",
        name.text
    );
    let hint = "Send it by itself, as in SELECT pg_try_advisory_lock($1).";
    PgError::unsupported(message)
        .hint(hint)
        .at(Some(name.start))
}

/// Takes an expression with any name after it. Gives `None` if it has a query or a call, or if a clause follows it.
fn expression<'a>(words: &mut Words<'a>) -> Option<&'a str> {
    const REFUSED: [&str; 12] = [
        "SELECT",
        "VALUES",
        "WHERE",
        "GROUP",
        "HAVING",
        "WINDOW",
        "ORDER",
        "LIMIT",
        "UNION",
        "INTERSECT",
        "EXCEPT",
        "IN",
    ];
    let (start, mut depth) = (words.offset(), 0);
    while !words.is_empty() && (depth > 0 || !words.sees(&[",", ")", "]", "FROM", ";"])) {
        let token = words.next().filter(|token| !token.is_any(&REFUSED))?;
        depth += i32::from(token.is_any(&["(", "["])) - i32::from(token.is_any(&[")", "]"]));
    }
    let text = (words.position() > start).then(|| words.taken_since(start))?;
    first_call(text).is_none().then_some(text)
}

async fn evaluate(backend: &mut Backend<'_>, query: &str, portal: &Portal) -> Result<Values> {
    let plan = backend
        .plan(query, &portal.plan.source.given, Purpose::Prepare)
        .await?;
    let session = backend.channel.session();
    let Action::Sql(sql) = &plan.action else {
        return Err(not_one_row());
    };
    let mut parameters = portal.parameters.clone();
    if sql.needs_session_facts {
        let facts = backend.transaction.settings().session_facts(session);
        parameters.push(Value::Text(facts.as_bytes()));
    }
    let mut rows = session
        .query_schema(sql.statements[0].sql(), &parameters)
        .await?;
    (rows.pop().filter(|_| rows.is_empty())).ok_or_else(not_one_row)
}

fn not_one_row() -> PgError {
    PgError::unsupported("each expression of such a query must give exactly one value")
}

async fn set_config(
    backend: &mut Backend<'_>,
    arguments: &[Value<'_>],
    out: &mut Values,
) -> Result<()> {
    let text = |index: usize| match arguments[index] {
        Value::Text(text) => utf8(text).map(Some),
        _ => Ok(None),
    };
    let unnamed = || {
        PgError::new(
            code::INVALID_SETTING,
            "set_config() needs a variable's name",
        )
    };
    let name = text(0)?.ok_or_else(unnamed)?.to_ascii_lowercase();
    let is_local = arguments[2] == Value::Integer(1) || text(2)?.and_then(parse_bool) == Some(true);
    let (transaction, session) = (&mut backend.transaction, backend.channel.session());
    transaction.set(session, &name, text(1)?, is_local).await?;
    let settings = transaction.settings();
    let value = match settings::find(&name) {
        Some(known) => Some(settings.get(known)),
        None => settings.current().get(&name).map(String::as_str),
    };
    out.push(value.map_or(Value::Null, |value| Value::Text(value.as_bytes())));
    Ok(())
}

async fn use_lock(
    backend: &mut Backend<'_>,
    function: Function,
    arguments: &[Value<'_>],
) -> Result<bool> {
    let (session, output) = backend.channel.session_and_output();
    let key = match *arguments {
        [] => return Ok(session.use_lock(LockRequest::ReleaseAll).await?),
        [Value::Integer(key)] => Some(LockKey::One(key)),
        [Value::Integer(high), Value::Integer(low)] => {
            let halves = i32::try_from(high).ok().zip(i32::try_from(low).ok());
            halves.map(|(high, low)| LockKey::Pair(high, low))
        }
        _ => None,
    };
    let message = "the key of an advisory lock is one bigint or two integers";
    let key = key.ok_or_else(|| PgError::new(code::OUT_OF_RANGE, message))?;
    let lock = |is_shared, is_transactional| Lock {
        key,
        is_shared,
        is_transactional,
    };
    let Function::Lock {
        waits,
        is_shared,
        is_transactional,
    } = function
    else {
        let is_shared = matches!(function, Function::Unlock { is_shared: true });
        let was_held = session
            .use_lock(LockRequest::Release(lock(is_shared, false)))
            .await?;
        if !was_held {
            reply::warning(
                output,
                code::WARNING,
                "this session does not hold that advisory lock",
            );
        }
        return Ok(was_held);
    };
    let lock = lock(is_shared, is_transactional);
    let is_granted = session
        .use_lock(LockRequest::Acquire { lock, waits })
        .await?;
    // Flyway records a migration in the transaction that holds its lock, and only then commits the migration on
    // another connection. That one has the write lock, so this one must do without it until its own commit.
    let is_flyways = matches!(key, LockKey::One(key) if key.abs_diff(FLYWAY_KEY) <= 1 << 31);
    if is_granted && is_transactional && is_flyways {
        backend.transaction.make_concurrent(session).await?;
    }
    Ok(is_granted)
}
