//! How a command reaches a running server.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::http::header::AUTHORIZATION;
use ureq::http::{HeaderValue, Response, StatusCode, Uri};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, Body, RequestBuilder};

use crate::exit::{Failure, mistake};

const DEFAULT_SERVER: &str = "http://127.0.0.1:8433";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct RemoteArguments {
    /// The server's HTTP address [default: http://127.0.0.1:8433]
    #[arg(long, global = true, env = "DOLERITE_SERVER", value_name = "URL", value_parser = url, hide_env_values = true)]
    pub server: Option<Uri>,
    /// The user whose password is given.
    #[arg(
        long,
        global = true,
        env = "DOLERITE_USER",
        value_name = "NAME",
        default_value = "admin"
    )]
    user: String,
    /// Other users of this machine can see a flag, but not the environment.
    #[arg(long, global = true, env = "DOLERITE_PASSWORD", hide_env_values = true)]
    password: Option<String>,
    /// A bearer token, which is used in place of any password.
    #[arg(long, global = true, env = "DOLERITE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The certificates to trust, in PEM [default: the public authorities]
    #[arg(long, global = true, env = "DOLERITE_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

fn url(text: &str) -> Result<Uri, &'static str> {
    let url = text.trim().parse::<Uri>().ok();
    url.filter(|url| matches!(url.scheme_str(), Some("http" | "https")) && url.query().is_none())
        .ok_or("give a URL such as http://127.0.0.1:8433")
}

pub struct Remote {
    agent: Agent,
    server: Uri,
    authorization: Option<String>,
}

impl RemoteArguments {
    pub fn to_remote(&self) -> Result<Remote> {
        #[expect(deprecated, reason = "the server uses ring too")]
        let provider = rustls::crypto::ring::default_provider().into();
        let tls = TlsConfig::builder().root_certs(self.roots().map_err(mistake)?);
        let tls = tls.unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .tls_config(tls.build());
        let basic = |password| {
            let credentials = BASE64_STANDARD.encode(format!("{}:{password}", self.user));
            format!("Basic {credentials}")
        };
        let bearer = (self.token.as_ref()).map(|token| format!("Bearer {}", token.trim()));
        if (bearer.as_ref()).is_some_and(|bearer| HeaderValue::from_str(bearer).is_err()) {
            return Err(mistake(anyhow!(
                "--token has a line break or a control character in it"
            )));
        }
        Ok(Remote {
            agent: config.build().into(),
            server: self
                .server
                .clone()
                .unwrap_or(Uri::from_static(DEFAULT_SERVER)),
            authorization: bearer.or_else(|| self.password.as_ref().map(basic)),
        })
    }

    fn roots(&self) -> Result<RootCerts> {
        let Some(path) = &self.ca_file else {
            return Ok(RootCerts::WebPki);
        };
        let unreadable = || {
            format!(
                "cannot read the certificates in {} (--ca-file)",
                path.display()
            )
        };
        let mut certificates = Vec::new();
        for item in parse_pem(&fs::read(path).with_context(unreadable)?) {
            if let PemItem::Certificate(certificate) = item.with_context(unreadable)? {
                certificates.push(certificate);
            }
        }
        ensure!(
            !certificates.is_empty(),
            "{} holds no certificate",
            path.display()
        );
        Ok(certificates.into())
    }
}

/// The path of a database as a file.
pub fn file_route(database: &str) -> String {
    format!(
        "/db/{}/file",
        utf8_percent_encode(database, NON_ALPHANUMERIC)
    )
}

impl Remote {
    pub fn get(&self, route: &str) -> RequestBuilder<ureq::typestate::WithoutBody> {
        self.authorized(self.agent.get(self.url(route)))
    }

    pub fn put(&self, route: &str) -> RequestBuilder<ureq::typestate::WithBody> {
        self.authorized(self.agent.put(self.url(route)))
    }

    pub fn get_json(&self, route: &str) -> Result<Value> {
        json_in(self.accept(self.get(route).call())?)
    }

    pub fn post_json(&self, route: &str, body: &Value) -> Result<Value> {
        let request = self.authorized(self.agent.post(self.url(route)));
        json_in(
            self.accept(
                request
                    .content_type("application/json")
                    .send(body.to_string()),
            )?,
        )
    }

    fn url(&self, route: &str) -> String {
        format!("{}{route}", self.server.to_string().trim_end_matches('/'))
    }

    fn authorized<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.authorization {
            Some(value) => request.header(AUTHORIZATION, value),
            None => request,
        }
    }

    /// The body of a reply that means success.
    pub fn accept(&self, reply: Result<Response<Body>, ureq::Error>) -> Result<Body> {
        // The URL may hold a password.
        let authority = self
            .server
            .authority()
            .map_or("", |authority| authority.as_str());
        let address = authority.rsplit('@').next().unwrap_or_default();
        let silence = |error| match is_about_certificate(&error) {
            true => format!(
                "the certificate of {address} is not trusted: {error}; pass its authority with --ca-file, or \
                 the certificate itself if it is self-signed, with CA:FALSE"
            ),
            false => format!("no reply from {address} (--server); is it running? {error}"),
        };
        successful_body(reply.map_err(silence).map_err(Failure::NoReply)?)
    }
}

fn is_about_certificate(error: &ureq::Error) -> bool {
    let ureq::Error::Io(error) = error else {
        return false;
    };
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(rustls::Error::InvalidCertificate(_)))
}

fn json_in(body: Body) -> Result<Value> {
    serde_json::from_reader(body.into_reader()).context("the reply is not JSON; check --server")
}

/// Turns a refusal into an error with the server's own message.
pub fn successful_body(reply: Response<Body>) -> Result<Body> {
    let (status, mut body) = (reply.status(), reply.into_body());
    if status.is_success() {
        return Ok(body);
    }
    let text = body.read_to_string().unwrap_or_default();
    let error: Value = serde_json::from_str(&text).unwrap_or_default();
    let message = error["message"].as_str().map(str::to_owned);
    let message = message.unwrap_or_else(|| format!("the server answered {status}"));
    match status {
        StatusCode::UNAUTHORIZED => bail!(Failure::NotAllowed(format!(
            "{message}\nLog in with --user and DOLERITE_PASSWORD, or with DOLERITE_TOKEN."
        ))),
        StatusCode::FORBIDDEN => bail!(Failure::NotAllowed(message)),
        _ => bail!("{message}"),
    }
}
