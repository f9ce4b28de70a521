//! Rewrites casts and function calls wherever they stand in a statement.
//!
//! There is no tree. One pass copies the tokens and remembers just enough: the open brackets, which
//! clause each is in, and where the latest operand began, since that is what a `::` applies to.

use std::borrow::Cow;

use dolerite_node::sql::{Kind, Reader, Token, quote_name, tokens};
use dolerite_node::{Error, ErrorKind};

use super::cast::{Cast, Setting};
use super::grammar::Grammar;
use super::output::{Output, SERIES_MARK, mark};
use super::{Context, functions};
use crate::postgres::error::PgError;
use crate::postgres::typing::PgType;

/// SQLite's parser refuses anything deeper, so what lies beyond is left as it is.
const DEEPEST_NESTING: usize = 2500;

/// Words that begin a clause other than the result columns and the tables.
const CLAUSES: &[&str] = &[
    "WHERE",
    "GROUP",
    "HAVING",
    "ORDER",
    "LIMIT",
    "UNION",
    "INTERSECT",
    "EXCEPT",
    "VALUES",
    "SET",
    "WITH",
];

/// Other words after which a bracket starts an expression, and not a function's arguments.
const OPERATORS: &[&str] = &[
    "ALL",
    "AND",
    "AS",
    "BETWEEN",
    "BY",
    "DEFAULT",
    "DISTINCT",
    "ELSE",
    "ESCAPE",
    "FROM",
    "GLOB",
    "IN",
    "IS",
    "JOIN",
    "LIKE",
    "MATCH",
    "NOT",
    "OFFSET",
    "ON",
    "OR",
    "REGEXP",
    "RETURNING",
    "SELECT",
    "THEN",
    "WHEN",
];

/// Words that can follow a table and are not its alias, besides `CLAUSES` and `OPERATORS`.
const JOINS: &[&str] = &[
    "CROSS", "FULL", "INNER", "LEFT", "NATURAL", "RIGHT", "USING", "WINDOW",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Running,
    /// Casts become marks.
    Typing,
}

pub struct Outcome {
    pub sql: String,
    pub parameter_casts: Vec<(usize, PgType)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Clause {
    Results,
    Tables,
    Other,
}

/// An expression that binds tighter than any operator.
#[derive(Clone, Copy)]
struct Operand<'a> {
    /// Its offset in the output.
    start: usize,
    /// Its token, if it has just one.
    token: Option<Token<'a>>,
    /// What PostgreSQL would call a result column made of it.
    name: Option<Token<'a>>,
    starts_column: bool,
    follows_product_sign: bool,
}

enum Opener {
    Bracket,
    Case,
    Series { commas: usize },
}

struct Nest<'a> {
    opener: Opener,
    outer_clause: Clause,
    /// The operand that ends where this closes.
    operand: Operand<'a>,
}

struct Rewriter<'a> {
    sql: &'a str,
    context: &'a Context<'a>,
    purpose: Purpose,
    in_definition: bool,
    /// A SELECT without tables, in which a bare `current_user` cannot be a column.
    has_no_columns: bool,
    reader: Reader<'a>,
    output: Output,
    nests: Vec<Nest<'a>>,
    clause: Clause,
    previous: Option<Token<'a>>,
    /// The operand that ends with the previous token.
    operand: Option<Operand<'a>>,
    /// The operand that the next token continues, after `.`, FILTER or OVER.
    unfinished: Option<Operand<'a>>,
    parameter_casts: Vec<(usize, PgType)>,
}

pub fn rewrite(sql: &str, context: &Context<'_>, purpose: Purpose) -> Result<Outcome, PgError> {
    let reader = Reader::new(sql);
    let mut rewriter = Rewriter {
        sql,
        context,
        purpose,
        in_definition: reader.sees(&["CREATE", "ALTER"]),
        has_no_columns: reader.sees(&["SELECT"]) && !tokens(sql).any(|token| token.is("FROM")),
        reader,
        output: Output::default(),
        nests: Vec::new(),
        clause: Clause::Other,
        previous: None,
        operand: None,
        unfinished: None,
        parameter_casts: Vec::new(),
    };
    while rewriter.nests.len() <= DEEPEST_NESTING && rewriter.step()? {}
    rewriter.output.copy(&sql[rewriter.reader.position()..]);
    Ok(Outcome {
        sql: rewriter.output.finish(),
        parameter_casts: rewriter.parameter_casts,
    })
}

impl<'a> Rewriter<'a> {
    /// Handles the next token and those that belong with it. False at the end.
    fn step(&mut self) -> Result<bool, PgError> {
        let position = self.reader.position();
        let Some(token) = self.reader.next() else {
            return Ok(false);
        };
        self.output.copy(&self.sql[position..token.start]);
        let is_rewritten = if token.is(":") && self.reader.take_word(":") {
            self.cast()?;
            true
        } else {
            token.kind == Kind::Word && functions::may_be_one(&token) && self.function(token)
        };
        if !is_rewritten {
            self.follow(token);
        } else if let Some(next) = self.reader.upcoming()
            && next.start == self.reader.position()
            && next.kind != Kind::Symbol
        {
            self.output.copy(" ");
        }
        self.previous = Some(token);
        Ok(true)
    }

    fn follows(&self, any_of: &[&str]) -> bool {
        self.previous.is_some_and(|token| token.is_any(any_of))
    }

    fn is_at_table(&self) -> bool {
        self.clause == Clause::Tables && self.follows(&["FROM", "JOIN", ",", "("])
    }

    fn begin_operand(&self, token: Option<Token<'a>>) -> Operand<'a> {
        Operand {
            start: self.output.position(),
            token,
            name: token.filter(|token| matches!(token.kind, Kind::Word | Kind::QuotedName)),
            starts_column: self.clause == Clause::Results
                && self.follows(&["SELECT", "DISTINCT", "ALL", "RETURNING", ","]),
            follows_product_sign: self.follows(&["*", "/"]),
        }
    }

    /// Copies a token and notes what it opens, closes or continues.
    fn follow(&mut self, token: Token<'a>) {
        let (ended, unfinished) = (self.operand.take(), self.unfinished.take());
        let continued = |operand| Operand {
            token: None,
            ..operand
        };
        let in_case = matches!(
            self.nests.last(),
            Some(Nest {
                opener: Opener::Case,
                ..
            })
        );
        if token.is("(") {
            let callee = unfinished.or(ended.filter(|operand| operand.name.is_some()));
            let operand = callee.map_or_else(|| self.begin_operand(None), continued);
            let holds_tables = self.is_at_table();
            self.open(Opener::Bracket, operand);
            if holds_tables {
                self.clause = Clause::Tables;
            }
        } else if token.is("CASE") {
            self.open(Opener::Case, self.begin_operand(None));
        } else if token.is(")") || (token.is("END") && in_case && ended.is_some()) {
            return self.close(token);
        } else if token.is(".") || (token.is_any(&["FILTER", "OVER"]) && self.follows(&[")"])) {
            self.unfinished = ended.map(continued);
        } else if token.is(",") {
            if let Some(Nest {
                opener: Opener::Series { commas },
                ..
            }) = self.nests.last_mut()
            {
                *commas += 1;
            }
        } else if let Some(operand) = unfinished.filter(|_| token.kind != Kind::Symbol) {
            let name = if self.follows(&["."]) {
                Some(token)
            } else {
                operand.name
            };
            self.operand = Some(Operand { name, ..operand });
        } else if token.is_any(&["SELECT", "RETURNING"]) {
            self.clause = Clause::Results;
        } else if token.is("FROM") && !self.follows(&["DISTINCT"]) {
            self.clause = Clause::Tables;
        } else if token.is(";") || token.is_any(CLAUSES) {
            self.clause = Clause::Other;
        } else if token.kind != Kind::Symbol && !token.is_any(OPERATORS) {
            self.operand = Some(self.begin_operand(Some(token)));
        }
        self.output.copy(token.text);
    }

    fn open(&mut self, opener: Opener, operand: Operand<'a>) {
        self.nests.push(Nest {
            opener,
            outer_clause: std::mem::replace(&mut self.clause, Clause::Other),
            operand,
        });
    }

    fn close(&mut self, token: Token<'a>) {
        let Some(nest) = self.nests.pop() else {
            return self.output.copy(token.text);
        };
        self.clause = nest.outer_clause;
        if let Opener::Series { commas } = nest.opener {
            return self.close_series(commas);
        }
        self.output.copy(token.text);
        self.operand = Some(nest.operand);
    }

    fn cast(&mut self) -> Result<(), PgError> {
        let cast = Cast::read(&mut self.reader)?;
        let Some(operand) = self.operand else {
            return Err(Error::new(ErrorKind::Syntax, "expected a value before \"::\"").into());
        };
        let token_of = |kind| operand.token.filter(|token| token.kind == kind);
        let setting = Setting {
            is_parameter: token_of(Kind::Parameter).is_some(),
            is_in_product: operand.follows_product_sign || self.reader.sees(&["*", "/"]),
        };
        if let Some(Ok(number)) = token_of(Kind::Parameter).map(|token| token.text[1..].parse()) {
            self.parameter_casts.push((number, cast.target));
        }
        if self.purpose == Purpose::Typing {
            self.mark(operand.start, cast.target);
        } else {
            let string = token_of(Kind::String);
            if let Some(string) = string {
                self.output.truncate(operand.start);
                self.output.push(&cast.literal(&string.unquoted())?);
            }
            if (string.is_none() || cast.target == PgType::Numeric)
                && let Some((prefix, suffix)) = cast.conversion(setting)
            {
                self.output.wrap(operand.start, prefix, &suffix);
            }
        }
        self.finish_operand(operand, &cast.target.to_string());
        Ok(())
    }

    fn mark(&mut self, start: usize, target: PgType) {
        self.output.wrap(start, &(mark(target) + "("), ")");
    }

    /// SQLite names a result column by its text, which after a rewrite is not what the client wrote.
    fn finish_operand(&mut self, operand: Operand<'a>, default_name: &str) {
        self.operand = Some(Operand {
            token: None,
            ..operand
        });
        let ends_column = self.reader.upcoming().is_none()
            || self.reader.sees(&[",", ")", ";", "FROM"])
            || self.reader.sees(CLAUSES);
        if operand.starts_column && ends_column {
            let name = operand
                .name
                .filter(|name| !name.is_any(&["NULL", "TRUE", "FALSE"]));
            let name = name.map_or(Cow::Borrowed(default_name), |name| name.unquoted());
            self.output.push(&format!("AS {}", quote_name(&name)));
        }
    }

    /// Rewrites the call that starts with `word`, unless the word is the name of something else.
    fn function(&mut self, word: Token<'a>) -> bool {
        if self.operand.is_some() || self.follows(&[".", "IN"]) {
            return false;
        }
        let mut ahead = self.reader.clone();
        let is_qualified = word.is("pg_catalog") && ahead.take_word(".");
        let Some(name) = (if is_qualified {
            ahead.name()
        } else {
            Some(word)
        }) else {
            return false;
        };
        if self.is_at_table() {
            if name.is("generate_series")
                && ahead.take_word("(")
                && has_several_arguments(ahead.clone())
            {
                self.reader = ahead;
                self.open_series();
                return true;
            }
            return false;
        }

        let operand = self.begin_operand(Some(name));
        let is_keyword = self.has_no_columns
            && self.nests.is_empty()
            && operand.starts_column
            && name.is_any(&functions::KEYWORDS);
        let call = (ahead.take_all(["(", ")"]) || is_keyword)
            .then(|| name.text.to_ascii_lowercase())
            .and_then(|name| functions::call(&name, self.context, self.in_definition));
        let Some((text, result)) = call else {
            return false;
        };
        self.reader = ahead;
        self.output.push(&text);
        if self.purpose == Purpose::Typing {
            self.mark(operand.start, result);
        }
        self.finish_operand(operand, name.text);
        true
    }

    fn open_series(&mut self) {
        self.open(Opener::Series { commas: 0 }, self.begin_operand(None));
        self.operand = None;
        match self.purpose {
            Purpose::Running => self.output.push(functions::SERIES_START),
            Purpose::Typing => self.output.push(&format!("(SELECT {SERIES_MARK}")),
        }
        self.output.push("(");
    }

    /// As in PostgreSQL, `AS n` names both the table and its column, and `AS t(n)` each of them.
    fn close_series(&mut self, commas: usize) {
        let is_keyword = [CLAUSES, OPERATORS, JOINS]
            .iter()
            .any(|words| self.reader.sees(words));
        let has_alias = self.reader.take_word("AS") || !is_keyword;
        let alias = has_alias.then(|| self.reader.name()).flatten();
        let mut ahead = self.reader.clone();
        let named = ahead.expect(&["("]).and_then(|()| ahead.name());
        let column = if named.is_some() && ahead.take_word(")") {
            self.reader = ahead;
            named
        } else {
            alias
        };
        // Without an alias, the column has the name that SQLite's shell gives it.
        let column = column.map_or(Cow::Borrowed("value"), |name| name.unquoted());
        self.output.push(if commas == 1 { ", 1)" } else { ")" });
        self.output.push(&match self.purpose {
            Purpose::Running => functions::series_end(&column),
            Purpose::Typing => format!(" AS {})", quote_name(&column)),
        });
        let alias = alias.map_or("generate_series", |name| name.text);
        self.output.push(&format!(" AS {alias} "));
    }
}

/// With one argument, `generate_series('word')` can be a search of a full-text table of that name.
fn has_several_arguments(after_bracket: Reader<'_>) -> bool {
    let mut depth = 0;
    // Bounded, as calls can nest. No search is that long.
    for token in after_bracket.take(DEEPEST_NESTING) {
        depth += i32::from(token.is("(")) - i32::from(token.is(")"));
        if depth < 0 || (depth == 0 && token.is(",")) {
            return depth == 0;
        }
    }
    true
}
