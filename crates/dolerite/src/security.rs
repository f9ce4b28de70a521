//! The flags that say who is let in, and how connections are encrypted.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use clap::builder::BoolishValueParser;
use dolerite_node::Node;
use dolerite_wire::tls::{Plaintext, Protocol, Tls};

#[derive(clap::Args)]
pub struct SecurityArguments {
    /// Create the superuser `admin`, or set its password. This turns authentication on for good.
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
    /// A PEM file with the server's certificate and then its chain. Turns TLS on for every listener.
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

#[derive(Clone, Copy, clap::ValueEnum)]
enum Origin {
    Nowhere,
    Loopback,
    Anywhere,
}

impl SecurityArguments {
    pub fn tls(&self, protocol: Protocol) -> Result<Tls> {
        let (Some(certificate), Some(key)) = (&self.tls_cert, &self.tls_key) else {
            return Ok(Tls::default());
        };
        let plaintext = match self.plaintext {
            Some(Origin::Nowhere) => Plaintext::Nowhere,
            Some(Origin::Loopback) | None => Plaintext::Loopback,
            Some(Origin::Anywhere) => Plaintext::Anywhere,
        };
        Tls::load(certificate, key, plaintext, protocol).context("bad --tls-cert or --tls-key")
    }

    /// Sets the password, and fails if listening on `addresses` would leave `node` open to others.
    pub fn protect(
        &self,
        node: &Arc<Node>,
        addresses: impl IntoIterator<Item = SocketAddr>,
    ) -> Result<()> {
        if let Some(password) = &self.admin_password {
            (node.set_admin_password(password)).context("cannot set --admin-password")?;
        }
        let is_exposed = |address: &SocketAddr| !address.ip().to_canonical().is_loopback();
        let Some(exposed) = addresses.into_iter().find(is_exposed) else {
            return Ok(());
        };
        if !node.requires_login() && !self.insecure {
            bail!(
                "anyone who can reach {exposed} would be let in; set --admin-password, or pass \
                 --insecure if that is intended"
            );
        }
        if self.tls_cert.is_none() {
            tracing::warn!("traffic to {exposed} is not encrypted; see --tls-cert and --tls-key");
        }
        Ok(())
    }
}
