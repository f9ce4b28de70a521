//! Cuts a script into statements.

use super::lexer::{Token, Tokens, postgres_tokens, tokens};

/// The script's statements, without their semicolons. Empty ones are left out.
pub fn split(script: &str) -> impl Iterator<Item = &str> + Clone {
    statements(tokens(script))
}

/// As [`split`], for a script that may have PostgreSQL's strings.
pub fn split_postgres(script: &str) -> impl Iterator<Item = &str> + Clone {
    statements(postgres_tokens(script))
}

fn statements(mut tokens: Tokens<'_>) -> impl Iterator<Item = &str> + Clone {
    let script = tokens.sql();
    std::iter::from_fn(move || {
        let first = tokens.find(|token| !token.is(";"))?;
        let mut in_trigger = starts_trigger(first, tokens.clone());
        let mut previous = first;
        for token in tokens.by_ref() {
            if token.is(";") && !in_trigger {
                // Up to the semicolon: SQLite keeps a trailing comment in a column's name.
                return Some(&script[first.start..token.start]);
            }
            // A body ends with `; END`, which tells it from the END of a CASE.
            in_trigger &= !(previous.is(";") && token.is("END"));
            previous = token;
        }
        Some(&script[first.start..])
    })
}

fn starts_trigger(first: Token<'_>, rest: Tokens<'_>) -> bool {
    const PREFIXES: [&str; 3] = ["EXPLAIN", "QUERY", "PLAN"];
    let mut words = std::iter::once(first)
        .chain(rest)
        .skip_while(|token| PREFIXES.iter().any(|prefix| token.is(prefix)));
    words.next().is_some_and(|token| token.is("CREATE"))
        && words
            .find(|token| !token.is("TEMP") && !token.is("TEMPORARY"))
            .is_some_and(|token| token.is("TRIGGER"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trigger_body_stays_in_one_piece() {
        let trigger = "create temp trigger r after insert on t begin \
                       select case when 1 then 2 end; delete from u; end";
        let script = format!(";; SELECT ';'; {trigger}; SELECT 2; -- end");
        let statements: Vec<_> = split(&script).collect();
        assert_eq!(statements, ["SELECT ';'", trigger, "SELECT 2"]);
        assert_eq!(split(" /* nothing */ ; ").count(), 0);
    }
}
