//! The commands that change users, grants and tokens.

use dolerite_engine::sql::Kind;
use dolerite_engine::{Error, ErrorKind, Result, Value, Values};

use super::words::Words;
use super::{Columns, Context};
use crate::accounts::{AccountOutcome, AccountRequest, Rights, UserOptions};

pub(crate) struct AccountCommand {
    request: AccountRequest,
    /// The parameter that stands for the password, as it was written.
    pub(super) parameter: Option<String>,
}

impl AccountCommand {
    fn new(request: AccountRequest) -> Self {
        let parameter = None;
        Self { request, parameter }
    }

    /// Parses `[IF NOT EXISTS] name options`
    pub(super) fn parse_create_user(words: &mut Words<'_>) -> Result<Self> {
        let if_missing = words.skip_all(&["IF", "NOT", "EXISTS"]);
        let name = words.name("the name of a user")?;
        let (options, parameter) = parse_options(words)?;
        let request = AccountRequest::CreateUser {
            name,
            options,
            if_missing,
        };
        Ok(Self { request, parameter })
    }

    /// Parses `name options`
    pub(super) fn parse_alter_user(words: &mut Words<'_>) -> Result<Self> {
        let name = words.name("the name of a user")?;
        let (options, parameter) = parse_options(words)?;
        let request = AccountRequest::AlterUser { name, options };
        Ok(Self { request, parameter })
    }

    /// Parses `[IF EXISTS] name`
    pub(super) fn parse_drop_user(words: &mut Words<'_>) -> Result<Self> {
        let if_exists = words.skip_all(&["IF", "EXISTS"]);
        let name = words.name("the name of a user")?;
        Ok(Self::new(AccountRequest::DropUser { name, if_exists }))
    }

    /// Parses `{READ | WRITE | ALL [PRIVILEGES]}, … ON DATABASE name {TO | FROM} name`
    pub(super) fn parse_grant(words: &mut Words<'_>, is_revoke: bool) -> Result<Self> {
        let mut rights = Rights::default();
        loop {
            if words.skip("READ") {
                rights.read = true;
            } else if words.skip("WRITE") {
                rights.write = true;
            } else if words.skip_all(&["ALL", "PRIVILEGES"]) || words.skip("ALL") {
                rights.read = true;
                rights.write = true;
            } else {
                return Err(words.expected("READ, WRITE or ALL"));
            }
            if !words.skip(",") {
                break;
            }
        }
        words.expect("ON")?;
        words.expect("DATABASE")?;
        let database = words.name("the name of a database")?;
        words.expect(if is_revoke { "FROM" } else { "TO" })?;
        Ok(Self::new(AccountRequest::Grant {
            rights,
            database,
            user: words.name("the name of a user")?,
            is_revoke,
        }))
    }

    /// Parses `[FOR name]`
    pub(super) fn parse_create_token(words: &mut Words<'_>) -> Result<Self> {
        let user = words.skip("FOR").then(|| words.name("the name of a user"));
        let user = user.transpose()?;
        Ok(Self::new(AccountRequest::CreateToken { user }))
    }

    /// Parses `[IF EXISTS] id`
    pub(super) fn parse_drop_token(words: &mut Words<'_>) -> Result<Self> {
        words.stop_quoting();
        let if_exists = words.skip_all(&["IF", "EXISTS"]);
        let id = words.name("the id of a token")?;
        Ok(Self::new(AccountRequest::DropToken { id, if_exists }))
    }

    pub(super) fn columns(&self) -> Columns {
        match self.request {
            AccountRequest::CreateToken { .. } => &[("id", "TEXT"), ("token", "TEXT")],
            _ => &[],
        }
    }

    pub(super) async fn run(
        mut self,
        context: Context<'_>,
        parameters: &Values,
    ) -> Result<Vec<Values>> {
        let commands = context.commands;
        if self.parameter.is_some()
            && let Some(options) = self.request.options_mut()
        {
            options.password = Some(password_in(parameters)?);
        }
        if let AccountRequest::Grant { database, .. } = &self.request {
            commands.before_grant.prepare(database).await?;
        }
        let outcome = commands
            .account_manager
            .apply(context.identity, self.request);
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
}

/// Parses `[WITH] {[ENCRYPTED] PASSWORD {'text' | parameter} | SUPERUSER | NOSUPERUSER} …`
fn parse_options(words: &mut Words<'_>) -> Result<(UserOptions, Option<String>)> {
    words.stop_quoting();
    words.skip("WITH");
    let mut options = UserOptions::default();
    let mut parameter = None;
    loop {
        let has_password = options.password.is_some() || parameter.is_some();
        if !has_password && (words.skip("PASSWORD") || words.skip_all(&["ENCRYPTED", "PASSWORD"])) {
            match words.take(&[Kind::Parameter], "") {
                Ok(name) => parameter = Some(name.into_owned()),
                Err(_) => {
                    let password = words.take(&[Kind::String], "a password in single quotes")?;
                    options.password = Some(password.into_owned());
                }
            }
        } else if options.is_superuser.is_none() && words.skip("SUPERUSER") {
            options.is_superuser = Some(true);
        } else if options.is_superuser.is_none() && words.skip("NOSUPERUSER") {
            options.is_superuser = Some(false);
        } else if has_password || options.is_superuser.is_some() {
            return Ok((options, parameter));
        } else {
            return Err(words.expected("PASSWORD, SUPERUSER or NOSUPERUSER after the name"));
        }
    }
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
