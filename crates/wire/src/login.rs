//! From the `Authorization` header to an identity, for HTTP and for Bedrock's protocol.

use base64::prelude::{BASE64_STANDARD, Engine};
use dolerite_node::{Credentials, Error, ErrorKind, Identity, Node, Origin};

/// Who a request without credentials is from, on a server that lets anyone in.
const ANONYMOUS: &str = "anonymous";

pub async fn identify(
    node: &Node,
    origin: Origin,
    header: Option<&[u8]>,
) -> Result<Identity, Error> {
    let Some(header) = header else {
        return node
            .authenticator()
            .authenticate(Credentials::None { user: ANONYMOUS })
            .await;
    };
    let header = str::from_utf8(header).map_err(|_| malformed())?;
    // libSQL's Python client sends `Bearer` alone when it has no token.
    let (scheme, proof) = header.split_once(' ').unwrap_or((header, ""));
    if scheme.eq_ignore_ascii_case("Bearer") {
        return check(node, origin, Credentials::Token(proof.trim())).await;
    }
    let pair = scheme.eq_ignore_ascii_case("Basic").then_some(proof.trim());
    let pair = pair.and_then(|pair| String::from_utf8(BASE64_STANDARD.decode(pair).ok()?).ok());
    let pair = pair.as_ref().and_then(|pair| pair.split_once(':'));
    let (user, password) = pair.ok_or_else(malformed)?;
    check(node, origin, Credentials::Password { user, password }).await
}

async fn check(
    node: &Node,
    origin: Origin,
    credentials: Credentials<'_>,
) -> Result<Identity, Error> {
    let outcome = node.authenticator().authenticate(credentials).await;
    if matches!(&outcome, Err(error) if error.kind() == ErrorKind::Unauthenticated) {
        match credentials {
            Credentials::Password { user, .. } => {
                node.authenticator().record_failed_login(origin, Some(user))
            }
            _ => node.authenticator().record_failed_login(origin, None),
        }
    }
    outcome
}

fn malformed() -> Error {
    let message = "the Authorization header must be Bearer and a token, or Basic and the base64 of \
                   USER:PASSWORD";
    Error::new(ErrorKind::Unauthenticated, message)
}
