//! The blocking HTTP client with which a command reaches a running server.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url, redirect};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use crate::exit::{Failure, mistake};

const DEFAULT_SERVER: &str = "http://127.0.0.1:8433";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct RemoteArguments {
    /// The server's HTTP address [default: http://127.0.0.1:8433]
    #[arg(long, global = true, env = "DOLERITE_SERVER", value_name = "URL", value_parser = url, hide_env_values = true)]
    pub server: Option<Url>,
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

fn url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text.trim()).ok();
    url.filter(|url| {
        matches!(url.scheme(), "http" | "https")
            && url.query().is_none()
            && url.fragment().is_none()
    })
    .ok_or("give a URL such as http://127.0.0.1:8433")
}

pub struct Remote {
    runtime: Runtime,
    client: Client,
    server: Url,
    authorization: HeaderMap,
}

impl RemoteArguments {
    pub fn to_remote(&self) -> Result<Remote> {
        #[expect(deprecated, reason = "the server uses ring too")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(self.roots().map_err(mistake)?)
            .with_no_client_auth();
        let client = Client::builder()
            .tls_backend_preconfigured(tls)
            .redirect(redirect::Policy::none())
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT)
            // The runtime does not run between requests, so it would not notice the server closing an idle connection.
            .pool_max_idle_per_host(0);
        Ok(Remote {
            runtime: Builder::new_current_thread().enable_all().build()?,
            client: client.build()?,
            server: self.server.clone().unwrap_or(Url::parse(DEFAULT_SERVER)?),
            authorization: self.authorization()?,
        })
    }

    fn authorization(&self) -> Result<HeaderMap> {
        let value = match (&self.token, &self.password) {
            (Some(token), _) => format!("Bearer {}", token.trim()),
            (None, Some(password)) => {
                let credentials = BASE64_STANDARD.encode(format!("{}:{password}", self.user));
                format!("Basic {credentials}")
            }
            (None, None) => return Ok(HeaderMap::new()),
        };
        let value = HeaderValue::from_str(&value).map_err(|_| {
            mistake(anyhow!(
                "--token has a line break or a control character in it"
            ))
        })?;
        Ok(HeaderMap::from_iter([(AUTHORIZATION, value)]))
    }

    fn roots(&self) -> Result<RootCertStore> {
        let Some(path) = &self.ca_file else {
            return Ok(webpki_roots::TLS_SERVER_ROOTS.iter().cloned().collect());
        };
        let shown = path.display();
        let certificates = CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .with_context(|| format!("cannot read the certificates in {shown} (--ca-file)"))?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        ensure!(!roots.is_empty(), "{shown} holds no certificate");
        Ok(roots)
    }
}

/// The route that imports and exports a database as a file.
pub fn file_route(database: &str) -> Result<String> {
    // URL parsing resolves these as relative paths even when they are escaped, so the server could not refuse them.
    if matches!(database, "." | "..") {
        dolerite_store::check_name(database)?;
    }
    let name = utf8_percent_encode(database, NON_ALPHANUMERIC);
    Ok(format!("/db/{name}/file"))
}

impl Remote {
    pub fn request(&self, method: Method, route: &str) -> RequestBuilder {
        let url = format!("{}{route}", self.server.as_str().trim_end_matches('/'));
        // `headers` replaces the header that a login in the URL gives, whereas `header` would add a second.
        self.client
            .request(method, url)
            .headers(self.authorization.clone())
    }

    pub fn get_json(&self, route: &str) -> Result<Value> {
        self.read_json(self.call(self.request(Method::GET, route))?)
    }

    pub fn post_json(&self, route: &str, body: &Value) -> Result<Value> {
        let request = self
            .request(Method::POST, route)
            .header(CONTENT_TYPE, "application/json");
        self.read_json(self.call(request.body(body.to_string()))?)
    }

    /// Sends a request, and fails unless the server answers it with success.
    pub fn call(&self, request: RequestBuilder) -> Result<Response> {
        let response = self.send(request).map_err(|error| {
            let host = self.server.host_str().unwrap_or_default();
            let port = self.server.port_or_known_default().unwrap_or_default();
            Failure::NoReply(if is_about_certificate(&error) {
                format!(
                    "the certificate of {host}:{port} is not trusted: {}; pass its authority with --ca-file, or \
                     the certificate itself if it is self-signed, with CA:FALSE", error.root_cause()
                )
            } else {
                format!("no reply from {host}:{port} (--server); is it running? {}", error.root_cause())
            })
        })?;
        self.check_status(response)
    }

    /// Sends a request, and fails only if there is no response.
    pub fn send(&self, request: RequestBuilder) -> Result<Response> {
        // `send` starts its timers at once, so it must be called inside the runtime.
        let response = self.runtime.block_on(async { request.send().await });
        Ok(response.map_err(reqwest::Error::without_url)?)
    }

    /// Turns a refusal into an error with the server's own message.
    pub fn check_status(&self, response: Response) -> Result<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let error = self.read_json(response).unwrap_or_default();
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

    /// Copies the body of a response to `output`, and returns its size.
    pub fn download(&self, mut response: Response, mut output: impl Write) -> Result<u64> {
        self.runtime.block_on(async {
            let mut size = 0;
            while let Some(chunk) = response
                .chunk()
                .await
                .map_err(reqwest::Error::without_url)?
            {
                output.write_all(&chunk)?;
                size += chunk.len() as u64;
            }
            Ok(size)
        })
    }

    fn read_json(&self, response: Response) -> Result<Value> {
        let mut body = Vec::new();
        self.download(response, &mut body)
            .context("the reply was broken off")?;
        serde_json::from_slice(&body).context("the reply is not JSON; check --server")
    }
}

fn is_about_certificate(error: &anyhow::Error) -> bool {
    // The TLS error is wrapped in I/O errors, whose `source` skips the error that they wrap.
    let mut cause = error.root_cause();
    while let Some(inner) = cause
        .downcast_ref::<io::Error>()
        .and_then(io::Error::get_ref)
    {
        cause = inner;
    }
    matches!(
        cause.downcast_ref(),
        Some(rustls::Error::InvalidCertificate(_))
    )
}
