//! From the credentials of `AUTH` and `HELLO` to an identity.

use dolerite_node::{Authenticator, ClientAddress, Credentials, ErrorKind, Identity};

use super::commands::Login;
use super::error::{RedisError, Result, fixed};
use crate::login::{log_in, may_retry_elsewhere};

/// The name that Redis's clients give when they have only a password.
pub const DEFAULT_USER: &str = "default";
const ADMIN: &str = "admin";
const WRONG_PASSWORD: RedisError =
    fixed("WRONGPASS invalid username-password pair or user is disabled.");

/// A password without a user of its own may also be a token, or the password of `admin`.
pub async fn identify(
    authenticator: &Authenticator,
    origin: ClientAddress,
    login: &Login,
) -> Result<Identity> {
    let user = login
        .user
        .as_deref()
        .map_or(Ok(DEFAULT_USER), str::from_utf8);
    let (Ok(user), Ok(password)) = (user, str::from_utf8(&login.password)) else {
        authenticator.record_failed_login(origin, user.ok());
        return Err(WRONG_PASSWORD);
    };
    let as_user = |user| Credentials::Password { user, password };
    if user == DEFAULT_USER {
        for credentials in [Credentials::Token(password), as_user(ADMIN)] {
            let outcome = authenticator.authenticate(credentials).await;
            if !may_retry_elsewhere(&outcome) {
                return Ok(outcome?);
            }
        }
    }
    match log_in(authenticator, origin, as_user(user)).await {
        Err(error) if error.kind() == ErrorKind::Unauthenticated => Err(WRONG_PASSWORD),
        outcome => Ok(outcome?),
    }
}
