//! The server's certificate, which all listeners share, and which can be replaced while they run.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use dolerite_node::Result;
use jiff::{SignedDuration, Timestamp};
use parking_lot::RwLock;
use ring::digest::Digest;
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::files;

/// A short-lived certificate is warned of only in its last quarter, when its renewal is overdue.
const LONGEST_NOTICE: SignedDuration = SignedDuration::from_hours(14 * 24);

pub struct Certificate {
    chain_file: PathBuf,
    key_file: PathBuf,
    current: RwLock<Arc<Loaded>>,
}

/// What the files held at one time. A handshake and its channel binding must both come from the same one.
pub(super) struct Loaded {
    /// The cache of TLS sessions is replaced with the configuration, so that no client resumes under a certificate that was replaced.
    pub config: ServerConfig,
    pub binding: Option<Digest>,
    key: Arc<CertifiedKey>,
    /// The dates are those of the certificate in the chain that expires first.
    not_before: Timestamp,
    not_after: Timestamp,
}

impl Certificate {
    /// Reads two PEM files: a certificate followed by its chain, and its private key.
    pub fn load(chain_file: &Path, key_file: &Path) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            current: RwLock::new(Loaded::read(chain_file, key_file)?),
            chain_file: chain_file.to_owned(),
            key_file: key_file.to_owned(),
        }))
    }

    /// Reads the files again, for the connections from now on. After an error, nothing has changed.
    pub fn reload(&self) -> Result<()> {
        let loaded = Loaded::read(&self.chain_file, &self.key_file)?;
        *self.current.write() = loaded;
        let (file, until) = (self.chain_file.display(), self.current().not_after);
        tracing::info!("reloaded the certificate in {file}, which is valid until {until:.0}");
        Ok(())
    }

    /// When the first certificate of the chain to expire does so.
    pub fn expiry(&self) -> SystemTime {
        let seconds = self.current().not_after.as_second();
        UNIX_EPOCH + Duration::from_secs(seconds.try_into().unwrap_or(0))
    }

    /// Logs a warning if clients that check the dates refuse it, or soon will.
    pub fn warn_of_dates(&self) {
        let (loaded, now) = (self.current(), Timestamp::now());
        let (from, until) = (loaded.not_before, loaded.not_after);
        let notice = LONGEST_NOTICE.min(until.duration_since(from) / 4);
        let problem = if now > until {
            format!("expired at {until}; renew it, and send SIGHUP")
        } else if now < from {
            format!("is not valid before {from}; check this machine's clock")
        } else if until.duration_since(now) < notice {
            format!("expires at {until}; renew it, and send SIGHUP")
        } else {
            return;
        };
        tracing::warn!("the certificate in {} {problem}", self.chain_file.display());
    }

    /// A configuration that follows each reload, for a listener outside this crate.
    pub fn config(self: &Arc<Self>) -> Arc<ServerConfig> {
        let mut config = config_of(self.clone());
        config.session_storage = Arc::new(NoServerSessionStorage {});
        Arc::new(config)
    }

    pub(super) fn current(&self) -> Arc<Loaded> {
        self.current.read().clone()
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current().key.clone())
    }
}

impl fmt::Debug for Certificate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.chain_file.fmt(formatter)
    }
}

impl Loaded {
    fn read(chain_file: &Path, key_file: &Path) -> Result<Arc<Self>> {
        let (key, chain) = files::read(chain_file, key_file, &provider())?;
        let key = Arc::new(key);
        let first_to_expire = chain.iter().min_by_key(|fields| fields.not_after);
        let first_to_expire = first_to_expire.expect("a chain is not empty");
        Ok(Arc::new(Self {
            config: config_of(Arc::new(SingleCertAndKey::from(key.clone()))),
            binding: chain[0].binding,
            key,
            not_before: first_to_expire.not_before,
            not_after: first_to_expire.not_after,
        }))
    }
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but needs no large C build"
)]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn config_of(resolver: Arc<dyn ResolvesServerCert>) -> ServerConfig {
    ServerConfig::builder_with_provider(Arc::new(provider()))
        .with_safe_default_protocol_versions()
        .expect("ring has both versions")
        .with_no_client_auth()
        .with_cert_resolver(resolver)
}
