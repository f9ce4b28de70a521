//! The console: files that are built into the binary and served as they were written.
//!
//! They hold no data, so anyone may fetch them. The page gets everything through the same routes as any
//! client, with its user's login, so it can do nothing that the user could not.

use hyper::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, HeaderValue, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};

use crate::connection::http::{Response, whole};

/// The policy allows no other origin, nothing inline, no framing, and no way to turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

#[derive(PartialEq)]
pub(super) struct File {
    path: &'static str,
    content_type: &'static str,
    text: &'static str,
}

macro_rules! files {
    ($($content_type:literal: $($name:literal),+;)+) => {
        &[$($(File {
            path: concat!("console/", $name),
            content_type: concat!($content_type, "; charset=utf-8"),
            text: include_str!($name),
        }),+),+]
    };
}

static PAGE: File = File {
    path: "",
    content_type: "text/html; charset=utf-8",
    text: include_str!("index.html"),
};

static FILES: &[File] = files! {
    "image/svg+xml": "icon.svg";
    "text/css": "frame.css", "parts.css";
    "text/javascript": "api.js", "chart.js", "dom.js", "editor.js", "format.js", "grid.js", "history.js",
        "main.js", "session.js", "sql.js", "workbench.js", "pages/cluster.js", "pages/databases.js",
        "pages/jobs.js", "pages/overview.js", "pages/query.js", "pages/sessions.js";
};

impl File {
    /// `path` has no slash at its start.
    pub fn at(path: &str) -> Option<&'static Self> {
        FILES.iter().chain([&PAGE]).find(|file| file.path == path)
    }

    pub fn to_response(&self) -> Response {
        let mut response = whole(self.content_type, self.text);
        let headers = [
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "same-origin"),
            // A browser must not mix cached files with those of an upgraded server.
            (CACHE_CONTROL, "no-cache"),
        ];
        let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
        response.headers_mut().extend(headers);
        response
    }
}
