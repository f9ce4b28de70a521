//! From a client's credentials to an identity.

use base64::prelude::{BASE64_STANDARD, Engine};
use dolerite_node::{Authenticator, ClientAddress, Credentials, Error, ErrorKind, Identity};

/// The user of a request without credentials, on a server that lets anyone in.
const ANONYMOUS: &str = "anonymous";

/// Tries `credentials`, and records a refusal as a failed login.
pub async fn log_in(
    authenticator: &Authenticator,
    origin: ClientAddress,
    credentials: Credentials<'_>,
) -> Result<Identity, Error> {
    let outcome = authenticator.authenticate(credentials).await;
    if may_retry_elsewhere(&outcome) {
        let user = match credentials {
            Credentials::Password { user, .. } => Some(user),
            _ => None,
        };
        authenticator.record_failed_login(origin, user);
    }
    outcome
}

pub fn may_retry_elsewhere(outcome: &Result<Identity, Error>) -> bool {
    outcome.as_ref().is_err_and(Authenticator::is_mismatch)
}

/// Logs in with an `Authorization` header, which HTTP and Bedrock's protocol share.
pub async fn identify(
    authenticator: &Authenticator,
    origin: ClientAddress,
    header: Option<&[u8]>,
) -> Result<Identity, Error> {
    let Some(header) = header else {
        let anonymous = Credentials::None { user: ANONYMOUS };
        return authenticator.authenticate(anonymous).await;
    };
    let header = str::from_utf8(header).map_err(|_| malformed())?;
    // libSQL's Python client sends `Bearer` alone when it has no token.
    let (scheme, proof) = header.split_once(' ').unwrap_or((header, ""));
    if scheme.eq_ignore_ascii_case("Bearer") {
        return log_in(authenticator, origin, Credentials::Token(proof.trim())).await;
    }
    let pair = scheme.eq_ignore_ascii_case("Basic").then_some(proof.trim());
    let pair = pair.and_then(|pair| String::from_utf8(BASE64_STANDARD.decode(pair).ok()?).ok());
    let pair = pair.as_ref().and_then(|pair| pair.split_once(':'));
    let (user, password) = pair.ok_or_else(malformed)?;
    log_in(
        authenticator,
        origin,
        Credentials::Password { user, password },
    )
    .await
}

fn malformed() -> Error {
    let message = "the Authorization header must be Bearer and a token, or Basic and the base64 of \
                   USER:PASSWORD";
    Error::new(ErrorKind::Unauthenticated, message)
}
