//! From credentials to an [`Identity`]. No failure says whether the user exists.

use std::sync::Arc;

use dolerite_archive::Time;

use super::password::{Verifier, is_same, sha256};
use super::{Identity, Proof};
use crate::{Error, ErrorKind, Node, Result};

/// Who brings a token to a server that has no users.
const ANONYMOUS: &str = "anonymous";
/// Ends the id with which a token starts.
pub(super) const TOKEN_SEPARATOR: char = '.';

/// While there are no users, any of these is accepted.
#[derive(Clone, Copy)]
pub enum Credentials<'a> {
    None { user: &'a str },
    Password { user: &'a str, password: &'a str },
    Token(&'a str),
}

/// The server's side of a SCRAM-SHA-256 exchange. A user who does not exist gets one too.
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

fn refusal(message: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, message)
}

/// It leaves out the name, where a password is sometimes typed by mistake.
fn wrong_password() -> Error {
    refusal("password authentication failed: the user name or the password is wrong")
}

impl Node {
    /// Call it before a login that starts with [`Node::requires_login`] or [`Node::challenge`].
    pub async fn prepare_for_login(&self) -> Result<()> {
        (self.check_not_halted()).map_err(|error| self.for_anyone(error))?;
        self.wait_for_admin().await?;
        self.refresh_accounts().await;
        Ok(())
    }

    /// As far as the cluster can be reached.
    pub(crate) async fn refresh_accounts(&self) {
        let asked = Time::now();
        match self.catch_up_briefly().await {
            true => self.note_contact(asked),
            false => self.review_contact(),
        }
    }

    /// A node that is past `--max-offline-time` lets in only superusers, who need its status to diagnose the outage.
    pub async fn authenticate(&self, credentials: Credentials<'_>) -> Result<Identity> {
        let identity = self.identify_in_cluster(credentials).await?;
        let directory = self.accounts.directory();
        if let Err(offline) = directory.check_is_current()
            && directory.restricted_user(&identity)?.is_some()
        {
            return Err(offline);
        }
        Ok(identity)
    }

    async fn identify_in_cluster(&self, credentials: Credentials<'_>) -> Result<Identity> {
        // Any other proof that has lapsed is found out by the session, which spares each HTTP request a
        // barrier. A password that has been changed is not.
        let is_password = matches!(credentials, Credentials::Password { .. });
        if self.router.is_some() {
            if !is_password && let Ok(identity) = self.identify(credentials).await {
                if !self.accounts.contact.is_recent() {
                    Box::pin(self.refresh_accounts()).await;
                    return self.identify(credentials).await;
                }
                return Ok(identity);
            }
            Box::pin(self.prepare_for_login()).await?;
        }
        self.identify(credentials).await
    }

    async fn identify(&self, credentials: Credentials<'_>) -> Result<Identity> {
        if !self.requires_login() {
            let user = match credentials {
                Credentials::None { user } | Credentials::Password { user, .. } => user,
                Credentials::Token(_) => ANONYMOUS,
            };
            let (user, proof) = (user.into(), Proof::None);
            return Ok(Identity::new(user, proof));
        }
        match credentials {
            Credentials::None { .. } | Credentials::Token("") => Err(refusal(
                "this server needs a user name and password, or a token",
            )),
            Credentials::Password { user, password } => self.check_password(user, password).await,
            Credentials::Token(token) => (self.check_token(token))
                .ok_or_else(|| refusal("the token is wrong, or has been dropped")),
        }
    }

    async fn check_password(&self, user: &str, password: &str) -> Result<Identity> {
        let challenge = self.challenge(user);
        if !challenge.verifier.remembers(password) {
            let (verifier, password) = (challenge.verifier.clone(), password.to_owned());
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
        is_same(&token.hash, &hash).then(|| {
            Identity::new(
                token.user.clone(),
                Proof::Token {
                    id: token.id.clone(),
                },
            )
        })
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

    /// Checks a client's proof of `transcript`, which RFC 5802 calls the AuthMessage. Also gives the
    /// server's signature.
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

    /// Lets in a client that has met `challenge`, unless the password has changed meanwhile.
    fn admit(&self, Challenge { user, verifier }: Challenge) -> Result<Identity> {
        let directory = self.accounts.directory();
        let account = directory.users.get(&user).map(|known| &known.account);
        let account = account.filter(|account| Arc::ptr_eq(&account.verifier, &verifier));
        let user_id = account.ok_or_else(wrong_password)?.id;
        let proof = Proof::Password { user_id };
        Ok(Identity::new(user, proof))
    }
}
