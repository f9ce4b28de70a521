//! Logging in: from credentials to an [`Identity`]. No failure reveals whether the user exists.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use dolerite_engine::{Error, ErrorKind, Result};

use super::Accounts;
use super::admin_password;
use super::offline::OfflineLimit;
use super::password::{Verifier, is_same, sha256};
use crate::identity::{Identity, Proof};
use crate::monitor::{ClientAddress, Monitor};

/// The user name of a client that brings a token to a server without users.
const ANONYMOUS: &str = "anonymous";
/// A token is its id, this character, and a secret.
pub(super) const TOKEN_SEPARATOR: char = '.';
const OUT_OF_TOUCH: &str = "this node cannot confirm the login, because it is out of touch with a majority of \
                            the cluster and its copy of the users may be old; try again, or use another node";

/// Whether the node had every change to the accounts when a login began.
#[derive(Clone, Copy)]
pub struct AccountsState {
    is_current: bool,
}

impl AccountsState {
    /// Makes a refusal retryable if the user, password or token may be newer than this node's copy. Every refusal
    /// is treated alike, so that none reveals whether the user exists.
    pub fn qualify(self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Unauthenticated if !self.is_current => {
                Error::new(ErrorKind::Unavailable, OUT_OF_TOUCH)
            }
            _ => error,
        }
    }
}

/// While there are no users, any of these is accepted.
#[derive(Clone, Copy)]
pub enum Credentials<'a> {
    None { user: &'a str },
    Password { user: &'a str, password: &'a str },
    Token(&'a str),
}

/// The server's side of a SCRAM-SHA-256 exchange. A user who does not exist gets a challenge too.
pub struct Challenge {
    user: Arc<str>,
    verifier: Arc<Verifier>,
}

impl Challenge {
    pub fn salt(&self) -> &[u8] {
        &self.verifier.salt
    }

    pub fn iterations(&self) -> u32 {
        self.verifier.iterations.get()
    }
}

pub struct Authenticator {
    accounts: Arc<Accounts>,
    monitor: Arc<Monitor>,
    offline: Arc<OfflineLimit>,
}

impl Authenticator {
    pub(crate) fn new(accounts: Arc<Accounts>, monitor: Arc<Monitor>) -> Self {
        let offline = Arc::new(OfflineLimit::new(accounts.clone()));
        Self {
            accounts,
            monitor,
            offline,
        }
    }

    /// Makes `admin` a superuser with this password, unless it is the one that was given last. A single node blocks
    /// until that is done. A cluster does it in the background, and meanwhile lets nobody in without a login.
    pub fn set_admin_password(&self, password: &str) -> Result<()> {
        admin_password::store(&self.accounts, password)
    }

    /// From now on, a node of a cluster refuses every use of a database once it has not heard from a majority for
    /// `limit`. The time of the last contact is kept in the data folder `data`.
    pub fn limit_offline_time(&self, limit: Duration, data: &Path) -> Result<()> {
        self.offline.start(limit, data)
    }

    /// Whether there are any users. Once there are, there always will be.
    pub fn requires_login(&self) -> bool {
        self.accounts.requires_login()
    }

    /// Brings the accounts up to date. A login that starts with [`Authenticator::requires_login`] or
    /// [`Authenticator::challenge`] must call this first.
    pub async fn prepare_for_login(&self) -> Result<AccountsState> {
        self.accounts.view.check_not_halted()?;
        admin_password::wait_until_stored(&self.accounts).await?;
        let is_current = self.offline.refresh().await;
        Ok(AccountsState { is_current })
    }

    /// Fails if the node is past `--max-offline-time`, and still cannot reach the cluster.
    pub(crate) async fn check_is_current(&self) -> Result<()> {
        if self.accounts.directory().check_is_current().is_err() {
            self.offline.refresh().await;
        }
        self.accounts.directory().check_is_current()
    }

    /// A node that is past `--max-offline-time` lets in only superusers, who need its status to diagnose the outage.
    pub async fn authenticate(&self, credentials: Credentials<'_>) -> Result<Identity> {
        if !self.accounts.view.is_clustered() {
            return self.identify(credentials).await;
        }
        // A session notices by itself when its token has been dropped, so a known token needs no read barrier,
        // which spares each HTTP request one. No session would notice that a password has been changed.
        let is_password = matches!(credentials, Credentials::Password { .. });
        let state = if !is_password && let Ok(identity) = self.identify(credentials).await {
            if !self.offline.is_exceeded() {
                return Ok(identity);
            }
            let is_current = Box::pin(self.offline.refresh()).await;
            AccountsState { is_current }
        } else {
            Box::pin(self.prepare_for_login()).await?
        };
        let identity = match (self.identify(credentials).await, credentials) {
            // No change to the accounts could let in a client that brings nothing.
            (identity, Credentials::None { .. } | Credentials::Token("")) => identity?,
            (identity, _) => identity.map_err(|error| state.qualify(error))?,
        };
        let directory = self.accounts.directory();
        if directory.restricted_user(&identity)?.is_some() {
            directory.check_is_current()?;
        }
        Ok(identity)
    }

    async fn identify(&self, credentials: Credentials<'_>) -> Result<Identity> {
        if !self.requires_login() {
            let user = match credentials {
                Credentials::None { user } | Credentials::Password { user, .. } => user,
                Credentials::Token(_) => ANONYMOUS,
            };
            return Ok(Identity::new(user.into(), Proof::None));
        }
        match credentials {
            Credentials::None { .. } | Credentials::Token("") => Err(refusal(
                "this server needs a user name and password, or a token",
            )),
            Credentials::Password { user, password } => self.check_password(user, password).await,
            Credentials::Token(token) => self
                .check_token(token)
                .ok_or_else(|| refusal("the token is wrong, or has been dropped")),
        }
    }

    async fn check_password(&self, user: &str, password: &str) -> Result<Identity> {
        let challenge = self.challenge(user);
        if !challenge.verifier.remembers(password) {
            let (verifier, password) = (challenge.verifier.clone(), password.to_owned());
            // A login that was ahead in the hasher's queue may have had the same password.
            let check = move || verifier.remembers(&password) || verifier.matches(&password);
            if !self.accounts.hasher.run(check).await {
                return Err(wrong_password());
            }
        }
        self.admit(challenge)
    }

    fn check_token(&self, text: &str) -> Option<Identity> {
        let (id, _) = text.split_once(TOKEN_SEPARATOR)?;
        // A token is too random to be guessed, so a quick hash is enough.
        let hash = sha256(text.as_bytes());
        let directory = self.accounts.directory();
        let token = directory.tokens.get(id)?;
        let id = token.id.clone();
        is_same(&token.hash, &hash).then(|| Identity::new(token.user.clone(), Proof::Token { id }))
    }

    pub fn challenge(&self, user: &str) -> Challenge {
        let directory = self.accounts.directory();
        let verifier = match directory.users.get(user) {
            Some(known) => known.account.verifier.clone(),
            None => Arc::new(Verifier::decoy(&directory.decoy_key, user)),
        };
        let user = user.into();
        Challenge { user, verifier }
    }

    /// Checks a client's proof of `transcript`, which RFC 5802 calls the AuthMessage. Also gives the server's signature.
    pub fn check_proof(
        &self,
        challenge: Challenge,
        transcript: &[u8],
        proof: &[u8],
    ) -> Result<(Identity, [u8; 32])> {
        let signature = challenge.verifier.countersign(transcript, proof);
        let signature = signature.ok_or_else(wrong_password)?;
        Ok((self.admit(challenge)?, signature))
    }

    /// Lets in a client that has met the challenge, unless the password has changed meanwhile.
    fn admit(&self, Challenge { user, verifier }: Challenge) -> Result<Identity> {
        let directory = self.accounts.directory();
        let account = directory.users.get(&user).map(|known| &known.account);
        let account = account.filter(|account| Arc::ptr_eq(&account.verifier, &verifier));
        let user_id = account.ok_or_else(wrong_password)?.id;
        Ok(Identity::new(user, Proof::Password { user_id }))
    }

    /// Whether `error` says that credentials did not match this node's accounts, be those current or not.
    pub fn is_mismatch(error: &Error) -> bool {
        error.kind() == ErrorKind::Unauthenticated || error.message() == OUT_OF_TOUCH
    }

    /// Counts and logs a refused password or token. A protocol calls this once for each refusal.
    pub fn record_failed_login(&self, origin: ClientAddress, user: Option<&str>) {
        // A name that is nobody's may be a password in the wrong field, so it is not logged.
        let user = user.filter(|&user| self.accounts.directory().users.contains_key(user));
        self.monitor.failed_logins.record(origin, user);
    }
}

fn refusal(message: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, message)
}

/// The message leaves out the user name, in whose place a password is sometimes typed by mistake.
fn wrong_password() -> Error {
    refusal("password authentication failed: the user name or the password is wrong")
}
