//! Classifies and describes a failed request to the store.

use std::error::Error as _;
use std::io;

use object_store::client::{HttpError, HttpErrorKind};
use rustix::io::Errno;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The store is busy, or the request stalled or was cut off.
    Transient,
    /// Nothing answers at the address, which may be wrong or may come back.
    NoConnection,
    /// The store cannot write an object on condition that there is none.
    NoConditionalWrite,
    /// A retry is useless until an operator acts.
    Permanent,
}

fn sources(
    error: &object_store::Error,
) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(error.source(), |&error| error.source())
}

/// Parses the HTTP status out of an error's text, because the client keeps it in a private type.
fn status(text: &str) -> Option<u16> {
    text.split_once("status code: ")?.1.get(..3)?.parse().ok()
}

impl Cause {
    pub(super) fn of(error: &object_store::Error) -> Self {
        let text = describe(error);
        let transport = sources(error).find_map(|error| error.downcast_ref::<HttpError>());
        let local = sources(error).find_map(|error| error.downcast_ref::<io::Error>());
        // A folder's objects are put in place by a hard link, which the client calls a rename.
        let has_no_links = text.contains("Unable to rename")
            && (local.and_then(Errno::from_io_error))
                .is_some_and(|code| [Errno::PERM, Errno::NOTSUP, Errno::NOSYS].contains(&code));
        let is_unknown = matches!(error, object_store::Error::NotImplemented { .. })
            || text.contains("NotImplemented");
        match (status(&text), transport.map(HttpError::kind)) {
            _ if has_no_links || is_unknown => Self::NoConditionalWrite,
            (Some(501), _) => Self::NoConditionalWrite,
            (Some(408 | 429 | 500..), _) => Self::Transient,
            (None, Some(_)) if text.contains("certificate") => Self::Permanent,
            (None, Some(HttpErrorKind::Connect)) => Self::NoConnection,
            (None, Some(_)) => Self::Transient,
            _ if local.is_some_and(|error| error.kind() == io::ErrorKind::TimedOut) => {
                Self::Transient
            }
            _ => Self::Permanent,
        }
    }
}

pub(super) fn describe(error: &object_store::Error) -> String {
    let mut text = error.to_string();
    // The client says only "error sending request" or "builder error".
    let root = sources(error).last().map(ToString::to_string);
    if let Some(root) = root.filter(|root| !text.contains(root)) {
        text = format!("{text}: {root}");
    }
    if text.contains("No CA certificates") || text.contains("UnknownIssuer") {
        text += "; install the package ca-certificates, or name a file of trusted certificates in SSL_CERT_FILE";
    }
    without_echo(text)
}

/// Keeps only the code and message of an S3 error. The rest may echo the request's key id and session token, and any
/// user can read the backup's status.
fn without_echo(text: String) -> String {
    let Some((start, body)) = text.split_once('<') else {
        return text;
    };
    let field = |name: &str| Some(body.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let told = Vec::from_iter(["Code", "Message"].into_iter().filter_map(field));
    format!("{start}{}", told.join(": "))
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_error_keeps_its_code_but_not_the_token() {
        let body = "400: <?xml version=\"1.0\"?><Error><Code>ExpiredToken</Code><Message>Too late</Message>\
                    <Token-0>secret</Token-0></Error>";
        let cause = object_store::Error::Generic {
            store: "S3",
            source: body.into(),
        };
        let shown = super::describe(&cause);
        assert!(shown.ends_with("400: ExpiredToken: Too late"), "{shown}");
    }
}
