//! Removes the values from a statement, so that it can be logged and shown to other sessions.

use dolerite_engine::sql::{Kind, Token, tokens};

/// A statement is cut off after this many bytes.
const LONGEST: usize = 2000;
/// What follows one of these can only be a name.
const BEFORE_NAMES: [&str; 10] = [
    ".", "AS", "EXISTS", "FROM", "INDEX", "INTO", "JOIN", "TABLE", "UPDATE", "VIEW",
];

/// Replaces literals with `?`, removes comments, and shrinks white space.
pub(crate) fn redact(sql: &str) -> String {
    let mut shape = String::new();
    let mut rest = tokens(sql).peekable();
    let mut before: [Option<Token<'_>>; 2] = [None, None];
    while let Some(token) = rest.next() {
        if before[1].is_some_and(|last| last.end() < token.start) {
            shape.push(' ');
        }
        if opens_foreign_literal(token, before[1]) {
            shape.push('…');
            break;
        }
        let text = match token.kind {
            Kind::String | Kind::Blob | Kind::Number | Kind::Other => "?",
            Kind::QuotedName if may_be_text(token, before, rest.peek()) => "\"?\"",
            _ => token.text,
        };
        let room = LONGEST.saturating_sub(shape.len());
        shape.push_str(&text[..text.floor_char_boundary(room)]);
        // A password or a token that was typed without its quotes is a word like any other.
        let precedes_secret = token.is("USER") && is_any(before[1], &["CREATE", "ALTER"])
            || token.is("TOKEN") && is_any(before[1], &["DROP"]);
        if text.len() > room || precedes_secret {
            shape.push_str(" …");
            break;
        }
        before = [before[1], Some(token)];
    }
    shape
}

/// Recognizes PostgreSQL's `ARRAY[…]`, `$$…$$` and `E'…'`, whose ends SQLite's tokens do not show.
fn opens_foreign_literal(token: Token<'_>, before: Option<Token<'_>>) -> bool {
    match token.kind {
        Kind::QuotedName if token.text.starts_with('[') => {
            token.text.contains('\'') || is_any(before, &["ARRAY"])
        }
        Kind::String => is_any(before, &["E"]),
        _ => (token.text.strip_prefix('$')).is_some_and(|rest| rest.contains('$')),
    }
}

/// SQLite reads `"x"` as a string where an expression may stand and no column has that name. A translation writes
/// such a word in backticks, and names a column that it has changed by its old text, with any literals.
fn may_be_text(token: Token<'_>, before: [Option<Token<'_>>; 2], next: Option<&Token<'_>>) -> bool {
    let is_name = is_any(before[1], &BEFORE_NAMES) && !is_any(before[0], &["DISTINCT", "VACUUM"])
        || is_any(next.copied(), &[".", "("]);
    let name = token.unquoted();
    let is_word = !name.starts_with(|c: char| c.is_ascii_digit())
        && name.chars().all(|c| c.is_alphanumeric() || c == '_');
    let may_be_expression = is_any(before[1], &["AS", "."]) && !is_word;
    !token.text.starts_with('[') && (!is_name || may_be_expression)
}

fn is_any(token: Option<Token<'_>>, words: &[&str]) -> bool {
    token.is_some_and(|token| words.iter().any(|word| token.is(word)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_go_and_names_stay() {
        let cases = [
            (
                "SELECT a,\n  b FROM t /* x */ WHERE c = 'it''s' AND d IN (1.5e3, x'ff', $1) -- y",
                "SELECT a, b FROM t WHERE c = ? AND d IN (?, ?, $1)",
            ),
            (
                r#"SELECT "t"."a" FROM "t" WHERE b = "x" OR c IS DISTINCT FROM "y""#,
                r#"SELECT "t"."a" FROM "t" WHERE b = "?" OR c IS DISTINCT FROM "?""#,
            ),
            ("SELECT [a], `b`, 'never ends", "SELECT [a], \"?\", ?"),
            (
                r#"SELECT 'x' || ?1 AS "'x' || $1", `t`.`7 + a` AS `b`"#,
                r#"SELECT ? || ?1 AS "?", `t`."?" AS `b`"#,
            ),
            ("alter user ann password hunter2", "alter user …"),
            ("DROP TOKEN id.secret", "DROP TOKEN …"),
            ("SELECT ARRAY[42, 'a]', 'secret']", "SELECT ARRAY…"),
            (r#"SELECT 1 FROM "it's""#, r#"SELECT ? FROM "it's""#),
            ("SELECT $1, $$my secret$$", "SELECT $1, …"),
            ("SELECT $tag$my secret$tag$", "SELECT …"),
            (r"SELECT E'it\'s secret'", "SELECT E…"),
        ];
        for (sql, shape) in cases {
            assert_eq!(redact(sql), shape);
        }
    }

    #[test]
    fn a_long_statement_is_cut_between_characters() {
        let shape = redact(&format!("SELECT {}", "é".repeat(LONGEST)));
        assert_eq!(shape, format!("SELECT {} …", "é".repeat(996)));
    }
}
