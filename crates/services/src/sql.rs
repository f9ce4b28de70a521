//! Running the services' own statements on a session.

use dolerite_engine::{Completion, Result, Row, Scope, Session, Statement, Value, Values};

/// A `&'static Statement`, made on first use.
#[macro_export]
macro_rules! statement {
    ($sql:expr) => {{
        static STATEMENT: std::sync::LazyLock<dolerite_engine::Statement> =
            std::sync::LazyLock::new(|| dolerite_engine::Statement::new($sql));
        &*STATEMENT
    }};
}

/// Runs `statement` to its end, and calls `visit` with each row.
pub async fn each_row(
    session: &mut Session,
    statement: &Statement,
    parameters: &[Value<'_>],
    mut visit: impl FnMut(Row<'_>) -> Result<()>,
) -> Result<Completion> {
    let parameters: Values = parameters.iter().copied().collect();
    let cursor = (session.execute(statement, &parameters, Scope::Autocommit)).await?;
    let outcome = loop {
        let visited = (session.next_row(&cursor)).and_then(|row| row.map(&mut visit).transpose());
        if !matches!(visited, Ok(Some(()))) {
            break visited;
        }
    };
    let completion = session.finish(cursor);
    outcome.map(|_| completion)
}

pub async fn run(
    session: &mut Session,
    statement: &Statement,
    parameters: &[Value<'_>],
) -> Result<Completion> {
    each_row(session, statement, parameters, |_| Ok(())).await
}

/// Runs statements that are too rare to be worth a [`statement!`] each.
pub async fn run_all(session: &mut Session, statements: &[impl AsRef<str> + Sync]) -> Result<()> {
    for sql in statements {
        run(session, &Statement::new(sql.as_ref()), &[]).await?;
    }
    Ok(())
}

/// Whether `query` returns a row.
pub async fn exists(
    session: &mut Session,
    query: &Statement,
    parameters: &[Value<'_>],
) -> Result<bool> {
    Ok(first_row(session, query, parameters, |_| ())
        .await?
        .is_some())
}

/// Runs `statement` as far as its first row, and converts that with `read`.
pub async fn first_row<T>(
    session: &mut Session,
    statement: &Statement,
    parameters: &[Value<'_>],
    read: impl FnOnce(Row<'_>) -> T,
) -> Result<Option<T>> {
    let parameters: Values = parameters.iter().copied().collect();
    let cursor = (session.execute(statement, &parameters, Scope::Autocommit)).await?;
    let first = session.next_row(&cursor).map(|row| row.map(read));
    session.finish(cursor);
    first
}

/// Waits for the write lock, and opens a transaction on the tip.
pub async fn begin(session: &mut Session) -> Result<()> {
    run(session, statement!("BEGIN IMMEDIATE"), &[])
        .await
        .map(drop)
}

/// Commits the open transaction if `outcome` is `Ok`, and rolls it back if not.
pub async fn end<T, E: From<dolerite_engine::Error>>(
    session: &mut Session,
    outcome: std::result::Result<T, E>,
) -> std::result::Result<T, E> {
    let outcome = match outcome {
        Ok(value) => match run(session, statement!("COMMIT"), &[]).await {
            Ok(_) => return Ok(value),
            Err(error) => Err(error.into()),
        },
        failure => failure,
    };
    session.rollback();
    outcome
}

/// The bytes of text or a blob. Other values have none.
pub fn bytes(value: Value<'_>) -> &[u8] {
    match value {
        Value::Text(bytes) | Value::Blob(bytes) => bytes,
        _ => &[],
    }
}

pub fn integer(value: Value<'_>) -> Option<i64> {
    match value {
        Value::Integer(integer) => Some(integer),
        _ => None,
    }
}

/// The text of a value that is UTF-8 text.
pub fn as_text(value: Value<'_>) -> Option<&str> {
    match value {
        Value::Text(bytes) => str::from_utf8(bytes).ok(),
        _ => None,
    }
}

pub fn text(text: &str) -> Value<'_> {
    Value::Text(text.as_bytes())
}
