//! The flags that say who is let in, and how connections are encrypted.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::builder::BoolishValueParser;
use dolerite_node::{ClusterConfig, NEEDS_SECRET, Node};
use dolerite_wire::tls::{Certificate, Plaintext, Protocol, Tls};

use crate::exit::mistake;
use crate::logging::Threshold;
use crate::serve::preflight::{Listener, is_exposed};

const WARNING_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct SecurityArguments {
    /// Create the superuser `admin`, or set its password, whenever this value is new. This turns authentication on
    /// for good.
    #[arg(
        long,
        env = "DOLERITE_ADMIN_PASSWORD",
        value_name = "PASSWORD",
        hide_env_values = true,
        allow_hyphen_values = true
    )]
    admin_password: Option<String>,
    /// Listen beyond loopback although there are no users, so that anyone who connects is let in.
    #[arg(long, env = "DOLERITE_INSECURE", value_parser = BoolishValueParser::new())]
    insecure: bool,
    /// How long a node that cannot reach a majority of its cluster still lets users into its databases, although it
    /// would not learn that a user has been dropped. `off` means no limit.
    #[arg(long, env = "DOLERITE_MAX_OFFLINE_TIME", value_name = "TIME", value_parser = offline_time, default_value = "5m")]
    max_offline_time: Threshold,
    /// A PEM file with the server's certificate and then its chain. Turns TLS on for every listener. SIGHUP reloads it.
    #[arg(
        long,
        env = "DOLERITE_TLS_CERT",
        value_name = "FILE",
        requires = "tls_key"
    )]
    tls_cert: Option<PathBuf>,
    /// A PEM file with the certificate's private key.
    #[arg(
        long,
        env = "DOLERITE_TLS_KEY",
        value_name = "FILE",
        requires = "tls_cert"
    )]
    tls_key: Option<PathBuf>,
    /// With a certificate, from where clients may still connect without TLS [default: loopback]
    #[arg(
        long,
        env = "DOLERITE_PLAINTEXT",
        value_name = "FROM",
        requires = "tls_cert"
    )]
    plaintext: Option<Origin>,
}

fn offline_time(text: &str) -> Result<Threshold, &'static str> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(Threshold(None));
    }
    let time = humantime::parse_duration(text).ok();
    (time.filter(|time| time.as_secs() > 0))
        .map(|time| Threshold(Some(time)))
        .ok_or("give a time of at least 1s, such as 5m, or off")
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Origin {
    Nowhere,
    Loopback,
    Anywhere,
}

/// The checked flags, with the certificate that they name.
pub struct Security<'a> {
    arguments: &'a SecurityArguments,
    certificate: Option<Arc<Certificate>>,
    /// A listener's address that others can reach.
    exposed: Option<SocketAddr>,
}

impl SecurityArguments {
    /// Loads the certificate, and finds every mistake that shows without opening the data folder.
    pub fn load(&self, listeners: &[Listener], is_new_folder: bool) -> Result<Security<'_>> {
        if let Some(password) = &self.admin_password {
            let checked = dolerite_node::check_admin_password(password);
            checked.context("bad --admin-password").map_err(mistake)?;
        }
        let files = self.tls_cert.as_ref().zip(self.tls_key.as_ref());
        let certificate = (files.map(|(chain, key)| Certificate::load(chain, key)))
            .transpose()
            .context("bad --tls-cert or --tls-key")
            .map_err(mistake)?;
        let security = Security {
            arguments: self,
            certificate,
            exposed: listeners.iter().map(|one| one.1).find(is_exposed),
        };
        if is_new_folder && self.admin_password.is_none() {
            security.check_without_users()?;
        }
        Ok(security)
    }
}

impl Security<'_> {
    pub fn tls(&self, protocol: Protocol) -> Tls {
        let plaintext = match self.arguments.plaintext {
            Some(Origin::Nowhere) => Plaintext::Nowhere,
            Some(Origin::Loopback) | None => Plaintext::Loopback,
            Some(Origin::Anywhere) => Plaintext::Anywhere,
        };
        let tls = |certificate| Tls::new(certificate, plaintext, protocol);
        self.certificate.clone().map(tls).unwrap_or_default()
    }

    pub fn peer_tls(&self) -> Option<Arc<rustls::ServerConfig>> {
        self.certificate.as_ref().map(Certificate::config)
    }

    pub fn check_cluster(&self, cluster: Option<&ClusterConfig>) -> Result<()> {
        let lacks_secret = cluster.is_some_and(|cluster| cluster.secret.is_none());
        if lacks_secret && self.arguments.admin_password.is_some() {
            return Err(mistake(anyhow!("despite --admin-password, {NEEDS_SECRET}")));
        }
        Ok(())
    }

    /// Sets the password, and fails if the listeners would leave `node` open to others.
    pub fn protect(&self, node: &Arc<Node>, data: &Path) -> Result<()> {
        if let Some(limit) = self.arguments.max_offline_time.0 {
            node.authenticator().limit_offline_time(limit, data)?;
        }
        if let Some(password) = &self.arguments.admin_password {
            node.authenticator()
                .set_admin_password(password)
                .context("cannot set --admin-password")?;
        }
        if !node.authenticator().requires_login() {
            self.check_without_users()?;
        }
        if let (Some(exposed), None) = (self.exposed, &self.certificate) {
            tracing::warn!("traffic to {exposed} is not encrypted; see --tls-cert and --tls-key");
        }
        Ok(())
    }

    fn check_without_users(&self) -> Result<()> {
        match self.exposed {
            Some(exposed) if !self.arguments.insecure => Err(mistake(anyhow!(
                "anyone who can reach {exposed} would be let in; set --admin-password, or pass \
                 --insecure if that is intended"
            ))),
            _ => Ok(()),
        }
    }

    /// Reports the certificate's expiry now, and then warns of it periodically.
    pub fn watch_certificate(&self, node: &Node) -> Result<()> {
        let Some(certificate) = self.certificate.clone() else {
            return Ok(());
        };
        report_dates(&certificate, node);
        let watch = move || {
            loop {
                thread::sleep(WARNING_INTERVAL);
                certificate.warn_of_dates();
            }
        };
        let started = thread::Builder::new()
            .name("certificate".into())
            .spawn(watch);
        started.context("cannot start a thread")?;
        Ok(())
    }

    pub fn reload_certificate(&self, node: &Node) {
        let Some(certificate) = &self.certificate else {
            return tracing::info!("there is no certificate to reload (--tls-cert)");
        };
        match certificate.reload() {
            Ok(()) => report_dates(certificate, node),
            Err(error) => tracing::error!("the old certificate stays in use: {error}"),
        }
    }
}

fn report_dates(certificate: &Certificate, node: &Node) {
    node.monitor().set_certificate_expiry(certificate.expiry());
    certificate.warn_of_dates();
}
