//! The commands that change users, grants and tokens.

use super::words::Words;
use crate::accounts::{Grant, Outcome, Request, UserOptions};
use crate::sql::Kind;
use crate::{Error, ErrorKind, Result, Session, Value, Values};

pub(crate) struct AccountCommand {
    request: Request,
    /// The parameter that stands for the password, as it was written.
    pub parameter: Option<String>,
}

impl AccountCommand {
    fn new(request: Request) -> Self {
        let parameter = None;
        Self { request, parameter }
    }

    /// `[IF NOT EXISTS] name options`
    pub(super) fn parse_create_user(words: &mut Words<'_>) -> Result<Self> {
        let if_missing = words.skip_all(&["IF", "NOT", "EXISTS"]);
        let name = words.name("the name of a user")?;
        let (options, parameter) = parse_options(words)?;
        let request = Request::CreateUser {
            name,
            options,
            if_missing,
        };
        Ok(Self { request, parameter })
    }

    /// `name options`
    pub(super) fn parse_alter_user(words: &mut Words<'_>) -> Result<Self> {
        let name = words.name("the name of a user")?;
        let (options, parameter) = parse_options(words)?;
        let request = Request::AlterUser { name, options };
        Ok(Self { request, parameter })
    }

    /// `[IF EXISTS] name`
    pub(super) fn parse_drop_user(words: &mut Words<'_>) -> Result<Self> {
        let if_exists = words.skip_all(&["IF", "EXISTS"]);
        let name = words.name("the name of a user")?;
        Ok(Self::new(Request::DropUser { name, if_exists }))
    }

    /// `{READ | WRITE | ALL [PRIVILEGES]}, … ON DATABASE name {TO | FROM} name`
    pub(super) fn parse_grant(words: &mut Words<'_>, is_revoke: bool) -> Result<Self> {
        let mut rights = Grant::default();
        loop {
            if words.skip("READ") {
                rights.read = true;
            } else if words.skip("WRITE") {
                rights.write = true;
            } else if words.skip_all(&["ALL", "PRIVILEGES"]) || words.skip("ALL") {
                (rights.read, rights.write) = (true, true);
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
        Ok(Self::new(Request::Grant {
            rights,
            database,
            user: words.name("the name of a user")?,
            is_revoke,
        }))
    }

    /// `[FOR name]`
    pub(super) fn parse_create_token(words: &mut Words<'_>) -> Result<Self> {
        let user = words.skip("FOR").then(|| words.name("the name of a user"));
        let user = user.transpose()?;
        Ok(Self::new(Request::CreateToken { user }))
    }

    /// `[IF EXISTS] id`
    pub(super) fn parse_drop_token(words: &mut Words<'_>) -> Result<Self> {
        words.stop_quoting();
        let if_exists = words.skip_all(&["IF", "EXISTS"]);
        let id = words.name("the id of a token")?;
        Ok(Self::new(Request::DropToken { id, if_exists }))
    }

    pub fn columns(&self) -> &'static [(&'static str, &'static str)] {
        match self.request {
            Request::CreateToken { .. } => &[("id", "TEXT"), ("token", "TEXT")],
            _ => &[],
        }
    }

    pub async fn run(mut self, session: &mut Session, parameters: &Values) -> Result<Vec<Values>> {
        if let Request::CreateUser { options, .. } | Request::AlterUser { options, .. } =
            &mut self.request
            && self.parameter.is_some()
        {
            options.password = Some(password_in(parameters)?);
        }
        if let Request::Grant { database, .. } = &self.request {
            session.node().prepare_grant_on(database).await?;
        }
        let outcome = session.node().manage(&session.identity, self.request);
        match outcome.await? {
            Outcome::Done => {}
            Outcome::FirstUser(identity) => session.identity = identity,
            Outcome::Token { id, token } => {
                let row = [id.as_bytes(), token.as_bytes()].map(Value::Text);
                return Ok(vec![Values::from_iter(row)]);
            }
        }
        Ok(Vec::new())
    }
}

/// `[WITH] {[ENCRYPTED] PASSWORD {'text' | parameter} | SUPERUSER | NOSUPERUSER} …`
fn parse_options(words: &mut Words<'_>) -> Result<(UserOptions, Option<String>)> {
    words.stop_quoting();
    words.skip("WITH");
    let (mut options, mut parameter) = (UserOptions::default(), None);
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
