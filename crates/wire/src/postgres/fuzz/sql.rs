//! Splitting and translating, with SQLite in process as the judge. Statements are compiled, never run.

use std::cell::RefCell;

use dolerite_fuzzkit::{Check, seeds};
use dolerite_sql::postgres::parameterize;
use dolerite_sql::{
    Code, Kind, Statement, Token, Value, Values, Verb, postgres_tokens, quote_name, quote_text,
    split, split_postgres, tokens,
};
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::{Batch, Connection};

use super::sqlite::Sqlite;
use crate::postgres::command::Command;

thread_local! {
    static SQLITE: RefCell<Sqlite> = RefCell::new(Sqlite::new());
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
        if let Ok(count) = Batch::new(&sqlite.0, script).count() {
            assert_eq!(statements.len(), count, "{statements:?}");
            let compiles = |statement: &&str| sqlite.0.prepare(statement).is_ok();
            assert!(statements.iter().all(compiles), "{statements:?}");
        }
        split_postgres(script).fold(true, |all, sql| all & statement(sqlite, sql))
    })
}

fn words(sql: &str) -> impl Iterator<Item = &str> {
    (tokens(sql).map(|token| token.text)).filter(|text| *text != ";")
}

/// Checks one statement, and says whether it was translated into one that the server may compile.
pub fn statement(sqlite: &mut Sqlite, sql: &str) -> bool {
    let names = |sqlite: &Sqlite, sql: &str| {
        let compiled = sqlite.0.prepare(sql)?;
        Ok::<_, rusqlite::Error>(Vec::from_iter(compiled.column_names().map(str::to_owned)))
    };
    let own_names = names(sqlite, sql).ok().filter(|_| !has_postgres_token(sql));
    let classified = Statement::new(sql);
    match Command::of(sql, &classified) {
        Ok(None) => {}
        Ok(Some(Command::Begin(_) | Command::Commit | Command::Rollback)) => return true,
        command => {
            assert!(own_names.is_none(), "valid SQLite is taken for a command");
            return command.is_ok();
        }
    }
    let has_rows = matches!(
        classified.verb(),
        Verb::Select | Verb::Insert | Verb::Update | Verb::Delete
    );
    let is_plain = has_rows && own_names.is_some() && tokens(sql).all(has_only_sqlites_meaning);
    let translation = match sqlite.translate(sql) {
        Ok(translation) => translation,
        Err(error) => {
            assert!(
                !is_plain && error.code() != Code::Internal,
                "{sql}: {error:?}"
            );
            assert!(
                sql.is_char_boundary(error.offset().unwrap_or(0)),
                "{error:?}"
            );
            return false;
        }
    };
    let runs = translation.statements.join(";");
    assert!(!is_plain || runs == sql, "{sql} becomes {runs}");
    // Later statements may need what the first one makes.
    let compiled = names(
        sqlite,
        translation.statements.first().map_or("", String::as_str),
    );
    if let Some(own_names) = own_names.filter(|_| has_rows) {
        check_lifting(&sqlite.0, sql);
        assert_eq!(translation.syntax_error, None, "{sql}");
        match &compiled {
            Ok(names) => assert_eq!(names.len(), own_names.len(), "{sql} becomes {runs}"),
            // Only the server has the functions, and it refuses a name in double quotes that no column has.
            Err(error) => assert!(
                runs.contains("pg_") || sql.contains('"'),
                "{sql} becomes {runs}: {error}"
            ),
        }
    }
    // The engine itself runs the forms of ALTER, DROP and TRUNCATE that SQLite lacks.
    compiled.is_ok()
        || runs.contains("pg_")
        || ["ALTER", "DROP", "TRUNCATE"]
            .iter()
            .any(|verb| classified.tag().starts_with(verb))
}

/// Whether the port reads a token otherwise than SQLite, as it does `$1::int`, `e'x'` and `date '2026-01-31'`.
fn has_postgres_token(sql: &str) -> bool {
    let operands = |tokens: dolerite_sql::Tokens<'_>| {
        Vec::from_iter(
            tokens
                .filter(|token| token.kind != Kind::Symbol)
                .map(|token| (token.start, token.end())),
        )
    };
    let is_prefixed = |(word, next): (Token<'_>, Token<'_>)| {
        word.kind == Kind::Word && !word.is_reserved() && next.kind == Kind::String
    };
    operands(tokens(sql)) != operands(postgres_tokens(sql))
        || tokens(sql).zip(tokens(sql).skip(1)).any(is_prefixed)
        || tokens(sql).any(|token| token.text.starts_with('$') && token.text.contains('('))
}

/// Whether nothing about the token calls for a translation, in the schema of [`Sqlite`].
fn has_only_sqlites_meaning(token: Token<'_>) -> bool {
    const FOREIGN: [&str; 7] = ["sold", "at", "tag", "*", "CAST", "INSERT", "REPLACE"];
    let name = token.unquoted().to_ascii_lowercase();
    !(token.kind == Kind::String
        || token.text.starts_with(['$', '"'])
        || name.starts_with("current_")
        || FOREIGN
            .iter()
            .any(|foreign| foreign.eq_ignore_ascii_case(&name)))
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
