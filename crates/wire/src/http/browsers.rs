//! Keeps web pages of other origins out. A browser lets any page send requests to any address, loopback
//! included, and adds the passwords it remembers.

use std::net::IpAddr;

use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HOST, HeaderMap, HeaderName, ORIGIN};
use hyper::http::uri::Authority;

use super::Failure;

const SEC_FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");
/// What a form can send. Not every libSQL client sends a content type, so JSON cannot be demanded.
const FORM_TYPES: [&str; 3] = [
    "application/x-www-form-urlencoded",
    "multipart/form-data",
    "text/plain",
];

/// `is_trusted_for_its_address` says that the client is let in only because it is on this machine.
pub(super) fn check(headers: &HeaderMap, is_trusted_for_its_address: bool) -> Result<(), Failure> {
    let value = |name: HeaderName| headers.get(name).map(|value| value.as_bytes());
    let host = value(HOST);
    let is_foreign = value(ORIGIN).is_some_and(|origin| !is_own_origin(origin, host))
        || value(SEC_FETCH_SITE).is_some_and(|site| !matches!(site, b"same-origin" | b"none"));
    if is_foreign {
        return Err(forbidden(
            "web pages of other origins may not use this server",
        ));
    }
    // A page whose owner points its name at loopback has the same origin as the server.
    if is_trusted_for_its_address && host.is_some_and(|host| !is_beyond_dns(host)) {
        return Err(forbidden(
            "a server without users answers local clients only as localhost or by its IP address; \
             use one of those, or start it with --admin-password",
        ));
    }
    if value(CONTENT_TYPE).is_some_and(is_form_type) {
        let message = "this is the content type of a web form; send Content-Type: application/json, \
                       or application/vnd.sqlite3 for a database file";
        let failure = Failure::new("UNSUPPORTED_CONTENT_TYPE", message);
        return Err(failure.with_status(StatusCode::UNSUPPORTED_MEDIA_TYPE));
    }
    Ok(())
}

fn forbidden(message: &'static str) -> Failure {
    Failure::new("FOREIGN_ORIGIN", message).with_status(StatusCode::FORBIDDEN)
}

fn is_own_origin(origin: &[u8], host: Option<&[u8]>) -> bool {
    let authority = (origin.strip_prefix(b"http://")).or_else(|| origin.strip_prefix(b"https://"));
    matches!((authority, host), (Some(authority), Some(host)) if authority.eq_ignore_ascii_case(host))
}

fn is_beyond_dns(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        let last_label = name.trim_end_matches('.').rsplit('.').next();
        name.parse::<IpAddr>().is_ok()
            || last_label.is_some_and(|label| label.eq_ignore_ascii_case("localhost"))
    })
}

fn is_form_type(content_type: &[u8]) -> bool {
    FORM_TYPES.iter().any(|form_type| {
        let start = content_type.get(..form_type.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(form_type.as_bytes()))
    })
}
