//! The commands that change users, grants and tokens.

use super::{Command, Words};
use crate::{Kind, Result};

const USER: &str = "the name of a user";

#[derive(Debug)]
pub struct AccountCommand {
    pub request: AccountRequest,
    pub(super) parameter: Option<String>,
}

#[derive(Clone, Debug)]
pub enum AccountRequest {
    CreateUser {
        name: String,
        options: UserOptions,
        if_missing: bool,
    },
    AlterUser {
        name: String,
        options: UserOptions,
    },
    DropUser {
        name: String,
        if_exists: bool,
    },
    Grant {
        rights: Privileges,
        database: String,
        user: String,
        is_revoke: bool,
    },
    /// Without a user, the token is for whoever asks.
    CreateToken {
        user: Option<String>,
    },
    DropToken {
        id: String,
        if_exists: bool,
    },
}

/// `ALTER USER` leaves an option that is not given as it is.
#[derive(Clone, Debug, Default)]
pub struct UserOptions {
    pub password: Option<String>,
    pub is_superuser: Option<bool>,
}

/// The rights that a `GRANT` or a `REVOKE` names.
#[derive(Clone, Copy, Debug, Default)]
pub struct Privileges {
    pub read: bool,
    pub write: bool,
}

impl AccountRequest {
    pub fn options_mut(&mut self) -> Option<&mut UserOptions> {
        match self {
            Self::CreateUser { options, .. } | Self::AlterUser { options, .. } => Some(options),
            _ => None,
        }
    }

    fn into_command(self, parameter: Option<String>) -> Result<Command> {
        let request = self;
        Ok(Command::Account(AccountCommand { request, parameter }))
    }
}

/// Parses `[IF NOT EXISTS] name options`
pub(super) fn parse_create_user(words: &mut Words<'_>) -> Result<Command> {
    let if_missing = words.eat("IF NOT EXISTS");
    let name = words.exact_name(USER)?;
    let (options, parameter) = parse_options(words)?;
    let request = AccountRequest::CreateUser {
        name,
        options,
        if_missing,
    };
    request.into_command(parameter)
}

/// Parses `name options`
pub(super) fn parse_alter_user(words: &mut Words<'_>) -> Result<Command> {
    let name = words.exact_name(USER)?;
    let (options, parameter) = parse_options(words)?;
    AccountRequest::AlterUser { name, options }.into_command(parameter)
}

/// Parses `[IF EXISTS] name`
pub(super) fn parse_drop_user(words: &mut Words<'_>) -> Result<Command> {
    let if_exists = words.eat("IF EXISTS");
    let name = words.exact_name(USER)?;
    AccountRequest::DropUser { name, if_exists }.into_command(None)
}

/// Parses `{READ | WRITE | ALL [PRIVILEGES]}, … ON DATABASE name {TO | FROM} name`
pub(super) fn parse_grant(words: &mut Words<'_>, is_revoke: bool) -> Result<Command> {
    let mut rights = Privileges::default();
    loop {
        if words.eat("READ") {
            rights.read = true;
        } else if words.eat("WRITE") {
            rights.write = true;
        } else if words.eat_any(&["ALL PRIVILEGES", "ALL"]) {
            (rights.read, rights.write) = (true, true);
        } else {
            return Err(words.expected("READ, WRITE or ALL"));
        }
        if !words.eat(",") {
            break;
        }
    }
    words.expect("ON DATABASE")?;
    let database = words.exact_name("the name of a database")?;
    words.expect(if is_revoke { "FROM" } else { "TO" })?;
    let request = AccountRequest::Grant {
        rights,
        database,
        user: words.exact_name(USER)?,
        is_revoke,
    };
    request.into_command(None)
}

/// Parses `[FOR name]`
pub(super) fn parse_create_token(words: &mut Words<'_>) -> Result<Command> {
    let user = words.eat("FOR").then(|| words.exact_name(USER));
    let user = user.transpose()?;
    AccountRequest::CreateToken { user }.into_command(None)
}

/// Parses `[IF EXISTS] id`
pub(super) fn parse_drop_token(words: &mut Words<'_>) -> Result<Command> {
    words.stop_quoting();
    let if_exists = words.eat("IF EXISTS");
    let id = words.exact_name("the id of a token")?;
    AccountRequest::DropToken { id, if_exists }.into_command(None)
}

/// Parses `[WITH] {[ENCRYPTED] PASSWORD {'text' | parameter} | SUPERUSER | NOSUPERUSER} …`
fn parse_options(words: &mut Words<'_>) -> Result<(UserOptions, Option<String>)> {
    words.stop_quoting();
    words.eat("WITH");
    let mut options = UserOptions::default();
    let mut parameter = None;
    loop {
        let has_password = options.password.is_some() || parameter.is_some();
        if !has_password && words.eat_any(&["PASSWORD", "ENCRYPTED PASSWORD"]) {
            match words.take_kind(&[Kind::Parameter]) {
                Some(name) => parameter = Some(name.text.to_owned()),
                None => {
                    let password = words.take(&[Kind::String], "a password in single quotes")?;
                    options.password = Some(password.into_owned());
                }
            }
        } else if options.is_superuser.is_none() && words.sees(&["SUPERUSER", "NOSUPERUSER"]) {
            options.is_superuser = words.next().map(|word| word.is("SUPERUSER"));
        } else if has_password || options.is_superuser.is_some() {
            return Ok((options, parameter));
        } else {
            return Err(words.expected("PASSWORD, SUPERUSER or NOSUPERUSER after the name"));
        }
    }
}
