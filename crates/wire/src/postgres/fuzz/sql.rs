//! Splitting, rewriting and typing, with SQLite in process as the judge. Statements are compiled, never run.

use std::cell::RefCell;

use dolerite_fuzzkit::{Check, seeds};
use dolerite_node::sql::{Kind, Token, quote_name, quote_text, split, tokens};
use dolerite_node::{Value, Values};
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::{Batch, Connection};

use crate::postgres::catalog;
use crate::postgres::command::Command;
use crate::postgres::dialect::{Context, rewrite};
use crate::postgres::literals::parameterize;
use crate::postgres::typing::fuzz::{database, infer};

const CONTEXT: Context<'_> = Context {
    database: "app",
    user: "o'neil",
};

thread_local! {
    static SQLITE: RefCell<Connection> = RefCell::new(database());
}

pub const SQL: Check = Check {
    holds: script,
    seeds: || seeds(include_str!("seeds.sql").lines()),
};

fn script(input: &[u8]) -> bool {
    // No protocol lets a zero byte through to SQLite, where it would end the text.
    let Some(script) = str::from_utf8(input).ok().filter(|it| !it.contains('\0')) else {
        return false;
    };
    for quoted in [quote_name(script), quote_text(script)] {
        let spelled: Vec<_> = tokens(&quoted).map(|token| token.unquoted()).collect();
        assert_eq!(spelled, [script]);
    }
    let statements: Vec<&str> = split(script).collect();
    let joined = statements.iter().flat_map(|statement| words(statement));
    assert!(joined.eq(words(script)), "{statements:?}");
    // Compiling a pragma is enough to change the connection, or the process.
    if script.to_ascii_lowercase().contains("pragma") {
        return false;
    }
    SQLITE.with_borrow_mut(|sqlite| {
        if let Ok(count) = Batch::new(sqlite, script).count()
            && !script.contains('$')
        {
            assert_eq!(statements.len(), count, "{statements:?}");
            let compiles = |statement: &&str| sqlite.prepare(statement).is_ok();
            assert!(statements.iter().all(compiles), "{statements:?}");
        }
        (statements.iter()).fold(true, |all, sql| all & statement(sqlite, sql))
    })
}

fn words(sql: &str) -> impl Iterator<Item = &str> {
    (tokens(sql).map(|token| token.text)).filter(|text| *text != ";")
}

fn statement(sqlite: &mut Connection, sql: &str) -> bool {
    let is_sqlite = sqlite.prepare(sql).is_ok() && !casts_a_parameter(sql);
    check_lifting(sqlite, sql);
    match Command::of(sql, &dolerite_sql::Statement::new(sql)) {
        Ok(None) => {}
        Ok(Some(Command::Begin(_) | Command::Commit | Command::Rollback)) => return true,
        command => {
            assert!(!is_sqlite, "valid SQLite is taken for a command");
            return command.is_ok();
        }
    }
    if catalog::recognize(sql).is_some() {
        assert!(!is_sqlite, "valid SQLite is taken for a catalog query");
        return true;
    }
    let rewritten = match rewrite(sql, &CONTEXT) {
        Ok(rewritten) => rewritten,
        Err(error) => {
            assert!(!is_sqlite, "valid SQLite is refused: {error:?}");
            let offset = error.0.offset.unwrap_or(0);
            assert!(sql.is_char_boundary(offset), "{error:?}");
            return false;
        }
    };
    let runs = rewritten.statements.join(";");
    // SQLite takes an unknown function in a default, and fails when a row needs it.
    if is_sqlite && !tokens(sql).any(|token| token.is("DEFAULT")) {
        let is_kept = |(old, new)| old == new || (old, new) == (b'$', b'?');
        let is_same = sql.len() == runs.len() && sql.bytes().zip(runs.bytes()).all(is_kept);
        assert!(is_same, "valid SQLite becomes {runs}");
    }
    let is_valid = infer(sqlite, &rewritten).is_some();
    if is_valid && rewritten.tag.is_none() {
        let kept: Vec<_> = tokens(&runs).map(|token| token.unquoted()).collect();
        for literal in literals(sql) {
            assert!(kept.contains(&literal.unquoted()), "{literal:?} in {runs}");
        }
    }
    is_valid
}

/// The values put back give the statement, and SQLite sees the same columns in the template.
fn check_lifting(sqlite: &Connection, sql: &str) {
    let mut values = Values::new();
    let Some(template) = parameterize(sql, &mut values) else {
        return;
    };
    let Ok(original) = sqlite.prepare(sql) else {
        return;
    };
    let mut lifted = values.iter();
    for (old, new) in tokens(sql).zip(tokens(&template)) {
        match (new.kind == Kind::Parameter).then(|| lifted.next()) {
            None => assert_eq!(old.text, new.text, "{template}"),
            Some(Some(Value::Integer(integer))) => assert_eq!(old.text.parse(), Ok(integer)),
            Some(value) => assert_eq!(value, Some(Value::Text(old.unquoted().as_bytes()))),
        }
    }
    assert_eq!(lifted.next(), None, "{template}");
    // A template that does not compile gives way to the client's text.
    if let Ok(shared) = sqlite.prepare(&template) {
        assert_eq!(shared.parameter_count(), values.len(), "{template}");
        assert!(
            shared.column_names().eq(original.column_names()),
            "{template}"
        );
    }
}

/// SQLite would read `$1::int` or `$1(a)` as one name, which no PostgreSQL client means.
fn casts_a_parameter(sql: &str) -> bool {
    tokens(sql)
        .any(|token| token.text.starts_with('$') && sql[token.end()..].starts_with([':', '(']))
}

/// The string and blob literals of `sql` that are not followed by a cast.
fn literals(sql: &str) -> impl Iterator<Item = Token<'_>> {
    let is_cast = |token: &Token<'_>| {
        tokens(&sql[token.end()..])
            .next()
            .is_some_and(|next| next.text.starts_with(':'))
    };
    tokens(sql)
        .filter(move |token| matches!(token.kind, Kind::String | Kind::Blob) && !is_cast(token))
}
