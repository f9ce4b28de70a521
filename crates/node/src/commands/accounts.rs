//! The commands that change users, grants and tokens.

use dolerite_engine::sql::statement::{AccountCommand, AccountRequest};
use dolerite_engine::{Error, ErrorKind, Result, Value, Values};

use super::{Columns, Context};
use crate::accounts::AccountOutcome;

pub(super) fn columns(command: &AccountCommand) -> Columns {
    match command.request {
        AccountRequest::CreateToken { .. } => &[("id", "TEXT"), ("token", "TEXT")],
        _ => &[],
    }
}

/// `parameters` has the password if the command has a parameter, and is otherwise empty.
pub(super) async fn run(
    command: &AccountCommand,
    context: Context<'_>,
    parameters: &Values,
) -> Result<Vec<Values>> {
    let commands = context.commands;
    let mut request = command.request.clone();
    if !parameters.is_empty()
        && let Some(options) = request.options_mut()
    {
        options.password = Some(password_in(parameters)?);
    }
    if let AccountRequest::Grant { database, .. } = &request {
        commands.before_grant.prepare(database).await?;
    }
    let outcome = commands.account_manager.apply(context.identity, request);
    match outcome.await? {
        AccountOutcome::Done => {}
        AccountOutcome::FirstUser(identity) => *context.identity = identity,
        AccountOutcome::Token { id, token } => {
            let row = [id.as_bytes(), token.as_bytes()].map(Value::Text);
            return Ok(vec![Values::from_iter(row)]);
        }
    }
    Ok(Vec::new())
}

fn password_in(parameters: &Values) -> Result<String> {
    if let Value::Text(bytes) = parameters.get(0)
        && let Ok(password) = str::from_utf8(bytes)
    {
        return Ok(password.to_owned());
    }
    let message = "the password must be given as text";
    Err(Error::new(ErrorKind::DatatypeMismatch, message))
}
