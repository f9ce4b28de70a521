//! What is kept in place of a password: a SCRAM-SHA-256 verifier (RFC 5802 and 7677).

use std::fmt;
use std::num::NonZeroU32;
use std::sync::OnceLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use dolerite_engine::{Error, ErrorKind, Result};
use dolerite_platform::thread;
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;
use tokio::sync::{mpsc, oneshot};

use crate::error::no_thread;
use crate::random::random;

/// This is PostgreSQL's default. A client of its protocol does this much work for every connection.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();
/// Users can supply their own verifiers, and the server does their work for each wrong password, hence this bound.
const MAX_ITERATIONS: u32 = 100_000;
const SALT_SIZE: usize = 16;
const PREFIX: &str = "SCRAM-SHA-256$";

pub(super) type Key = [u8; 32];

pub(super) struct Verifier {
    pub iterations: NonZeroU32,
    pub salt: Vec<u8>,
    stored_key: Key,
    server_key: Key,
    /// A quick hash of the password, once it has been seen to match. This hash is never stored.
    remembered: OnceLock<Key>,
}

pub(super) fn sha256(bytes: &[u8]) -> Key {
    let hash = digest::digest(&digest::SHA256, bytes);
    hash.as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

fn sign(key: &Key, message: &[u8]) -> Key {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message);
    tag.as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

pub(super) fn is_same(one: &Key, other: &Key) -> bool {
    one.ct_eq(other).into()
}

impl Verifier {
    /// `text` is a password, which is slow to hash, or a verifier that the client made, as psql's `\password` does.
    pub fn new(text: &str) -> Result<Self> {
        let invalid = |message| Error::new(ErrorKind::InvalidSetting, message);
        if text.is_empty() {
            return Err(invalid("a password cannot be empty".to_owned()));
        }
        if !text.starts_with(PREFIX) {
            return Ok(Self::derive(text, &random::<SALT_SIZE>()?, ITERATIONS));
        }
        Self::parse(text).ok_or_else(|| {
            invalid(format!(
                "a password that starts with {PREFIX} must be a verifier in PostgreSQL's form, with \
                 {ITERATIONS} to {MAX_ITERATIONS} iterations"
            ))
        })
    }

    fn derive(password: &str, salt: &[u8], iterations: NonZeroU32) -> Self {
        // As in PostgreSQL and its drivers, a password that SASLprep refuses is used as it is.
        let password = stringprep::saslprep(password).unwrap_or(password.into());
        let mut salted = Key::default();
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA256,
            iterations,
            salt,
            password.as_bytes(),
            &mut salted,
        );
        Self {
            iterations,
            salt: salt.to_vec(),
            stored_key: sha256(&sign(&salted, b"Client Key")),
            server_key: sign(&salted, b"Server Key"),
            remembered: OnceLock::new(),
        }
    }

    /// Gives a verifier for a user who does not exist. It matches no password, and shows the same salt every time, as
    /// a real one would.
    pub fn decoy(key: &Key, user: &str) -> Self {
        Self {
            iterations: ITERATIONS,
            salt: sign(key, user.as_bytes())[..SALT_SIZE].to_vec(),
            stored_key: Key::default(),
            server_key: Key::default(),
            remembered: OnceLock::new(),
        }
    }

    /// Reads what [`fmt::Display`] writes.
    pub fn parse(text: &str) -> Option<Self> {
        let (parameters, keys) = text.strip_prefix(PREFIX)?.split_once('$')?;
        let (iterations, salt) = parameters.split_once(':')?;
        let (stored_key, server_key) = keys.split_once(':')?;
        let key = |text| BASE64.decode(text).ok()?.try_into().ok();
        let is_in_range =
            |count: &NonZeroU32| *count >= ITERATIONS && count.get() <= MAX_ITERATIONS;
        Some(Self {
            iterations: iterations.parse().ok().filter(is_in_range)?,
            salt: BASE64.decode(salt).ok().filter(|salt| !salt.is_empty())?,
            stored_key: key(stored_key)?,
            server_key: key(server_key)?,
            remembered: OnceLock::new(),
        })
    }

    /// This is slow, so a password that matches is remembered for [`Verifier::remembers`].
    pub fn matches(&self, password: &str) -> bool {
        let derived = Self::derive(password, &self.salt, self.iterations);
        let is_match = is_same(&derived.stored_key, &self.stored_key);
        if is_match {
            self.remembered.get_or_init(|| self.quick_hash(password));
        }
        is_match
    }

    pub fn remembers(&self, password: &str) -> bool {
        let hash = self.quick_hash(password);
        (self.remembered.get()).is_some_and(|remembered| is_same(remembered, &hash))
    }

    fn quick_hash(&self, password: &str) -> Key {
        sign(&self.server_key, password.as_bytes())
    }

    /// Gives the server's signature of `transcript`, if `proof` is the client's proof of it.
    pub fn countersign(&self, transcript: &[u8], proof: &[u8]) -> Option<Key> {
        let proof: &Key = proof.try_into().ok()?;
        let signature = sign(&self.stored_key, transcript);
        let client_key: Key = std::array::from_fn(|index| proof[index] ^ signature[index]);
        is_same(&sha256(&client_key), &self.stored_key).then(|| sign(&self.server_key, transcript))
    }
}

impl fmt::Display for Verifier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [salt, stored_key, server_key] =
            [&self.salt[..], &self.stored_key, &self.server_key].map(|part| BASE64.encode(part));
        let iterations = self.iterations;
        write!(
            formatter,
            "{PREFIX}{iterations}:{salt}${stored_key}:{server_key}"
        )
    }
}

/// One thread for all password hashing, so that a flood of wrong passwords holds up no event loop.
pub(super) struct Hasher(mpsc::UnboundedSender<Box<dyn FnOnce() + Send>>);

impl Hasher {
    pub fn start() -> Result<Self> {
        let (sender, mut jobs) = mpsc::unbounded_channel::<Box<dyn FnOnce() + Send>>();
        let work = move || {
            while let Some(job) = thread::block_on(jobs.recv()) {
                job();
            }
        };
        thread::spawn("passwords", work).map_err(no_thread)?;
        Ok(Self(sender))
    }

    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, outcome) = oneshot::channel();
        let job = move || {
            if !sender.is_closed() {
                let _ = sender.send(work());
            }
        };
        let is_queued = self.0.send(Box::new(job)).is_ok();
        assert!(is_queued, "the thread lasts as long as its queue");
        outcome.await.expect("every job is run")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exchange_in_rfc_7677_verifies() {
        let salt = "W22ZaJ0SNY7soEsUEjb6gQ==";
        let nonce = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
        let transcript =
            format!("n=user,r=rOprNGfwEbeRWgbNEkqO,r={nonce},s={salt},i=4096,c=biws,r={nonce}");
        let proof = BASE64.decode("dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        let derived = Verifier::derive("pencil", &BASE64.decode(salt).unwrap(), ITERATIONS);
        let verifier = Verifier::parse(&derived.to_string()).unwrap();
        let signature = verifier.countersign(transcript.as_bytes(), &proof.unwrap());
        let expected = "6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=";
        assert_eq!(BASE64.encode(signature.unwrap()), expected);
        assert_eq!(verifier.countersign(transcript.as_bytes(), &[0; 32]), None);
    }

    #[test]
    fn only_a_password_that_matched_is_remembered() {
        let verifier = Verifier::new("right").unwrap();
        assert!(!verifier.matches("wrong") && !verifier.remembers("wrong"));
        assert!(!verifier.remembers("right"));
        assert!(verifier.matches("right") && verifier.remembers("right"));
        assert!(!verifier.remembers("wrong"));
    }
}
