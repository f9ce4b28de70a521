//! From the credentials of `AUTH` and `HELLO` to an identity.

use dolerite_node::{Credentials, ErrorKind, Identity, Node, Origin};

use super::commands::Login;
use super::error::{RedisError, Result, fixed};

/// The name that Redis's clients give when they have only a password.
const DEFAULT_USER: &str = "default";
const ADMIN: &str = "admin";
const WRONG_PASSWORD: RedisError =
    fixed("WRONGPASS invalid username-password pair or user is disabled.");

/// A password without a user of its own may also be a token, or the password of `admin`.
pub async fn identify(node: &Node, origin: Origin, login: &Login) -> Result<Identity> {
    let user = login
        .user
        .as_deref()
        .map_or(Ok(DEFAULT_USER), str::from_utf8);
    let (Ok(user), Ok(password)) = (user, str::from_utf8(&login.password)) else {
        node.authenticator().record_failed_login(origin, user.ok());
        return Err(WRONG_PASSWORD);
    };
    let as_user = |user| Credentials::Password { user, password };
    let attempts: &[_] = match user {
        DEFAULT_USER => &[Credentials::Token(password), as_user(ADMIN), as_user(user)],
        _ => &[as_user(user)],
    };
    for &credentials in attempts {
        match node.authenticator().authenticate(credentials).await {
            Err(error) if error.kind() == ErrorKind::Unauthenticated => {}
            outcome => return Ok(outcome?),
        }
    }
    node.authenticator().record_failed_login(origin, Some(user));
    Err(WRONG_PASSWORD)
}

/// The identity of a client that has not logged in, if the server has no users.
pub async fn anonymous(node: &Node) -> Option<Identity> {
    let credentials = Credentials::None { user: DEFAULT_USER };
    node.authenticator().authenticate(credentials).await.ok()
}
