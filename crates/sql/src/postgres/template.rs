//! Lifts literals out of a simple query, so that texts which differ only in them share one compiled statement.
//!
//! A literal is lifted only where a parameter means the same: as the whole right side of a comparison or an
//! assignment, or as a whole value of an inserted row. A result list stays as it is, since its text names the columns.
//! So do a call's arguments, which an index may match. Reals stay too, because only SQLite knows how it rounds them.

use crate::{Kind, Token, Value, Values, postgres_tokens};

/// A statement with more literals than this is unlikely to come again in the same form.
const MOST_LITERALS: usize = 256;
const LONGEST_TEXT: usize = 16 << 10;

/// After one of these keywords, SQLite may match an expression against another by its text.
const LAST_WORDS: [&str; 7] = [
    "CASE",
    "CONFLICT",
    "GROUP",
    "INDEXED",
    "ORDER",
    "RETURNING",
    "WINDOW",
];

/// A bracket after any other word may hold the arguments of a call.
const BEFORE_BRACKETS: [&str; 10] = [
    "AND", "EXISTS", "FROM", "IN", "JOIN", "NOT", "ON", "OR", "VALUES", "WHERE",
];

/// Where in the statement the next token is.
#[derive(Default)]
struct Place {
    depth: usize,
    /// The depth of the outermost result list or call that is open.
    verbatim: Option<usize>,
    is_insert: bool,
    is_in_rows: bool,
    is_past_lifting: bool,
}

impl Place {
    fn pass(&mut self, token: Token<'_>, previous: Token<'_>) {
        match token.kind {
            Kind::Symbol if token.is("(") => {
                self.depth += 1;
                if previous.kind == Kind::Word
                    && !BEFORE_BRACKETS.iter().any(|word| previous.is(word))
                {
                    self.verbatim.get_or_insert(self.depth);
                }
            }
            Kind::Symbol if token.is(")") => {
                self.depth = self.depth.saturating_sub(1);
                self.verbatim = self.verbatim.filter(|&depth| depth <= self.depth);
            }
            Kind::Word if token.is("SELECT") => {
                self.verbatim.get_or_insert(self.depth);
                self.is_in_rows = false;
            }
            Kind::Word if token.is("FROM") && !previous.is("DISTINCT") => {
                self.verbatim = self.verbatim.filter(|&depth| depth != self.depth);
            }
            Kind::Word if token.is("VALUES") => self.is_in_rows = self.is_insert && self.depth == 0,
            Kind::Word if self.verbatim.is_none() => {
                self.is_past_lifting |= LAST_WORDS.iter().any(|word| token.is(word));
            }
            _ => {}
        }
    }

    fn allows(&self, previous: Token<'_>, next: Option<&Token<'_>>) -> bool {
        let follows_operator = previous.is_any(&["=", "==", "<>", "!=", "<", "<=", ">", ">="]);
        let starts_value =
            self.is_in_rows && self.depth == 1 && (previous.is("(") || previous.is(","));
        let is_whole =
            next.is_none_or(|next| next.kind == Kind::Word || [",", ")", ";"].contains(&next.text));
        (follows_operator || starts_value)
            && is_whole
            && self.verbatim.is_none()
            && !self.is_past_lifting
    }
}

/// The statement with `?` for each literal that was added to `values`, or `None` if there is nothing to lift.
pub fn parameterize(sql: &str, values: &mut Values) -> Option<String> {
    let mut rest = postgres_tokens(sql).peekable();
    let mut previous = rest.next().filter(|_| sql.len() <= LONGEST_TEXT)?;
    let mut place = Place {
        is_insert: previous.is("INSERT") || previous.is("REPLACE"),
        verbatim: previous.is("SELECT").then_some(0),
        ..Place::default()
    };
    if !(place.is_insert
        || ["SELECT", "UPDATE", "DELETE"]
            .iter()
            .any(|verb| previous.is(verb)))
    {
        return None;
    }
    let (mut template, mut copied) = (String::with_capacity(sql.len()), 0);
    while let Some(token) = rest.next() {
        match token.kind {
            Kind::Parameter => return None,
            Kind::Number | Kind::String if place.allows(previous, rest.peek()) => {
                if push_value(token, values) {
                    template.extend([&sql[copied..token.start], "?"]);
                    copied = token.end();
                }
            }
            _ => place.pass(token, previous),
        }
        previous = token;
    }
    (1..=MOST_LITERALS)
        .contains(&values.len())
        .then(|| template + &sql[copied..])
}

fn push_value(literal: Token<'_>, values: &mut Values) -> bool {
    match (literal.kind, literal.text.parse()) {
        // What these mean depends on their text, or they may be malformed.
        _ if literal.is_postgres_string() || literal.text.starts_with("'\\x") => return false,
        (Kind::String, _) => values.push(Value::Text(literal.unquoted().as_bytes())),
        (_, Ok(integer)) => values.push(Value::Integer(integer)),
        _ => return false,
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(sql: &str) -> Option<String> {
        parameterize(sql, &mut Values::new())
    }

    #[test]
    fn whole_operands_and_inserted_values_are_lifted() {
        for (sql, expected) in [
            (
                "SELECT a = 1 FROM t WHERE b=2 AND c <> 'x' LIMIT 3",
                "SELECT a = 1 FROM t WHERE b=? AND c <> ? LIMIT 3",
            ),
            (
                "update t set a = 'x', b = b + 1 where c >= 5;",
                "update t set a = ?, b = b + 1 where c >= ?;",
            ),
            (
                "INSERT INTO t VALUES (1, f(2), 3.5), (-4, 'a' || 'b', 'c')",
                "INSERT INTO t VALUES (?, f(2), 3.5), (-4, 'a' || 'b', ?)",
            ),
            (
                "SELECT * FROM (SELECT a < 1 FROM t WHERE a < 2) WHERE 3 < 4",
                "SELECT * FROM (SELECT a < 1 FROM t WHERE a < ?) WHERE 3 < ?",
            ),
            (
                "INSERT INTO t VALUES (1) ON CONFLICT (a) WHERE b = 2 DO NOTHING",
                "INSERT INTO t VALUES (?) ON CONFLICT (a) WHERE b = 2 DO NOTHING",
            ),
            (
                "DELETE FROM t WHERE j ->> 'a' = 'b' RETURNING a = 1",
                "DELETE FROM t WHERE j ->> 'a' = ? RETURNING a = 1",
            ),
        ] {
            assert_eq!(template(sql).as_deref(), Some(expected));
        }
    }

    #[test]
    fn what_a_parameter_would_change_stays() {
        for sql in [
            "SELECT (SELECT 1 FROM t WHERE a = 1), a IS DISTINCT FROM b = 2 FROM t",
            "SELECT * FROM (VALUES (1, 'a'))",
            "SELECT a FROM t WHERE a = 't'.b OR a = '1'::int OR a = 0x10 OR a = 1_000",
            "SELECT a FROM t WHERE a = 9223372036854775808 OR a = 1e3 OR a << 2",
            "SELECT a FROM t WHERE a = $1 AND b = 2",
            "SELECT a FROM t WHERE iif(a = 1, b, 0)",
            "SELECT a FROM t INDEXED BY some WHERE a = 1",
            "SELECT a = 1 FROM t UNION SELECT 2 ORDER BY a = 1",
            "CREATE INDEX i ON t (a) WHERE a = 1",
            "EXPLAIN SELECT a FROM t WHERE a = 1",
        ] {
            assert_eq!(template(sql), None, "{sql}");
        }
    }
}
