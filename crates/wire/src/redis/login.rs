//! `AUTH`, `HELLO` and `RESET`.

use bytes::Bytes;
use dolerite_node::{Credentials, ErrorKind, Identity, Node, Origin};

use super::client::Client;
use super::commands::{Hello, Login};
use super::error::{RedisError, Result, fixed};
use super::info::REDIS_VERSION;
use super::multi::Watches;

/// The name that Redis's clients give when they have only a password.
const DEFAULT_USER: &str = "default";
const ADMIN: &str = "admin";
const WRONG_PASSWORD: RedisError =
    fixed("WRONGPASS invalid username-password pair or user is disabled.");

/// A password without a user of its own may also be a token, or the password of `admin`.
async fn identify(node: &Node, origin: Origin, login: &Login) -> Result<Identity> {
    let user = login
        .user
        .as_deref()
        .map_or(Ok(DEFAULT_USER), str::from_utf8);
    let (Ok(user), Ok(password)) = (user, str::from_utf8(&login.password)) else {
        node.note_failed_login(origin, user.ok());
        return Err(WRONG_PASSWORD);
    };
    let as_user = |user| Credentials::Password { user, password };
    let attempts: &[_] = match user {
        DEFAULT_USER => &[Credentials::Token(password), as_user(ADMIN), as_user(user)],
        _ => &[as_user(user)],
    };
    for &credentials in attempts {
        match node.authenticate(credentials).await {
            Err(error) if error.kind() == ErrorKind::Unauthenticated => {}
            outcome => return Ok(outcome?),
        }
    }
    node.note_failed_login(origin, Some(user));
    Err(WRONG_PASSWORD)
}

impl Client {
    /// Lets the client in if the server has no users.
    pub async fn start_anonymous(&mut self) {
        let anyone = Credentials::None { user: DEFAULT_USER };
        (self.identity, self.session) = (self.node.authenticate(anyone).await.ok(), None);
    }

    pub async fn log_in(&mut self, login: Login) -> Result<()> {
        let identity = identify(&self.node, self.hangup.origin, &login).await?;
        (self.identity, self.session) = (Some(identity), None);
        Ok(())
    }

    pub async fn hello(&mut self, hello: Hello) -> Result<()> {
        if let Some(login) = hello.login {
            self.log_in(login).await?;
        }
        if self.identity.is_none() {
            return Err(fixed(
                "NOAUTH HELLO must be called with the client already authenticated, or with AUTH and a \
                 user name and password",
            ));
        }
        if let Some(name) = hello.name {
            self.name = name;
        }
        let output = &mut self.output;
        output.is_resp3 = hello.is_resp3.unwrap_or(output.is_resp3);
        output.map(7);
        (["server", "dolerite", "version", REDIS_VERSION, "proto"].iter())
            .for_each(|text| output.bulk(text));
        output.integer(2 + i64::from(output.is_resp3));
        output.bulk("id");
        output.integer(self.id);
        (["mode", "standalone", "role", "master", "modules"].iter())
            .for_each(|text| output.bulk(text));
        output.array(0);
        Ok(())
    }

    pub async fn reset(&mut self) {
        (self.queue, self.watches) = (None, Watches::default());
        (self.database, self.name, self.output.is_resp3) = (0, Bytes::new(), false);
        self.start_anonymous().await;
        self.output.status("RESET");
    }
}
