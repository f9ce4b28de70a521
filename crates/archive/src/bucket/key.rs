//! Encrypts objects in blocks that each stand alone, so that any range of one can be read.
//!
//! ```text
//! block:  "DOLERENC" | version u32 | key's id [8] | salt [24] | is last u8 | ciphertext | tag [16]
//! ```
//!
//! Each upload draws a salt. From the salt, the object's name and the user's key, HKDF derives an AES-256-GCM key
//! for that upload alone, under which a block's number is its nonce. So no nonce is used twice, whatever is
//! retried, and no block passes for one of another object or position.

use std::ops::Range;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Prk, Salt};

use crate::format::{MAGICS, VERSION};
use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"DOLERENC";
const KEY_SIZE: usize = 32;
const ID_SIZE: usize = 8;
const SALT_SIZE: usize = 24;
const HEADER_SIZE: usize = MAGIC.len() + 4 + ID_SIZE + SALT_SIZE + 1;
const TAG_SIZE: usize = 16;
pub(crate) const PLAIN_BLOCK: usize = 16 << 10;
pub(crate) const STORED_BLOCK: usize = HEADER_SIZE + PLAIN_BLOCK + TAG_SIZE;
/// No key file is this long. The limit guards against a path such as /dev/urandom.
const LONGEST_FILE: u64 = 4096;

#[derive(Clone)]
pub struct Key {
    secret: Prk,
    /// The id distinguishes a wrong key from damaged data.
    id: [u8; ID_SIZE],
}

/// Why stored bytes cannot be read.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Unreadable {
    NotEncrypted,
    WrongKey,
    NewerFormat(u32),
    Damaged,
}

pub(crate) fn is_encrypted(stored: &[u8]) -> bool {
    stored.starts_with(MAGIC)
}

/// The blocks that hold a range of an object's contents.
pub(crate) fn stored_range(range: &Range<u64>) -> Range<u64> {
    let (plain, stored) = (PLAIN_BLOCK as u64, STORED_BLOCK as u64);
    range.start / plain * stored..range.end.div_ceil(plain) * stored
}

pub(crate) fn stored_size(size: u64) -> u64 {
    size + size.div_ceil(PLAIN_BLOCK as u64).max(1) * (HEADER_SIZE + TAG_SIZE) as u64
}

fn nonce(block: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[..8].copy_from_slice(&block.to_le_bytes());
    Nonce::assume_unique_for_key(bytes)
}

impl Key {
    pub fn read(path: &Path) -> Result<Self> {
        use std::io::Read;
        let (mut contents, shown) = (Vec::new(), path.display());
        std::fs::File::open(path)
            .and_then(|file| file.take(LONGEST_FILE).read_to_end(&mut contents))
            .map_err(|error| {
                Error::Invalid(format!("cannot read {shown} (--backup-key-file): {error}"))
            })?;
        Self::parse(&contents).ok_or_else(|| {
            Error::Invalid(format!(
                "{shown} (--backup-key-file) does not hold a key, which is 32 random bytes in hexadecimal or \
                 Base64; make one with `openssl rand -hex 32`"
            ))
        })
    }

    /// Accepts hexadecimal or Base64, in whatever encoding an editor or a shell has saved it, or else the raw bytes.
    pub(crate) fn parse(contents: &[u8]) -> Option<Self> {
        let text = match contents {
            [0xef, 0xbb, 0xbf, text @ ..] => text.to_vec(),
            // UTF-16, which is what `>` writes in Windows PowerShell.
            [0xff, 0xfe, text @ ..] => text.iter().step_by(2).copied().collect(),
            text => text.to_vec(),
        };
        let text = Vec::from_iter(text.into_iter().filter(|byte| !byte.is_ascii_whitespace()));
        // Text is not accepted as raw bytes, since 32 characters are a password or half a key.
        let raw = || str::from_utf8(contents).is_err().then(|| contents.to_vec());
        let readings = [
            hex::decode(&text).ok(),
            BASE64_STANDARD.decode(&text).ok(),
            raw(),
        ];
        let bytes = (readings.into_iter().flatten()).find(|bytes| bytes.len() == KEY_SIZE)?;
        let secret = Salt::new(HKDF_SHA256, MAGIC).extract(&bytes);
        let mut id = [0; KEY_SIZE];
        let expanded = secret.expand(&[b"id"], HKDF_SHA256);
        (expanded.and_then(|key| key.fill(&mut id))).expect("it is one hash long");
        let id = *id.first_chunk().expect("it is longer");
        Some(Self { secret, id })
    }

    fn for_object(&self, name: &str, salt: &[u8; SALT_SIZE]) -> LessSafeKey {
        let info = [b"object", &salt[..], name.as_bytes()];
        let key = self.secret.expand(&info, &AES_256_GCM);
        LessSafeKey::new(UnboundKey::from(key.expect("it is one hash long")))
    }

    fn header(&self, version: u32, salt: &[u8; SALT_SIZE], is_last: u8) -> Vec<u8> {
        [
            &MAGIC[..],
            &version.to_le_bytes(),
            &self.id,
            salt,
            &[is_last],
        ]
        .concat()
    }

    pub(crate) fn encrypt(&self, name: &str, contents: &[u8]) -> Vec<u8> {
        let salt =
            dolerite_platform::random::bytes().expect("the system has a source of randomness");
        let key = self.for_object(name, &salt);
        let mut stored = Vec::with_capacity(stored_size(contents.len() as u64) as usize);
        let mut rest = contents;
        for number in 0.. {
            let block = rest.split_off(..rest.len().min(PLAIN_BLOCK));
            let header = self.header(VERSION, &salt, rest.is_empty().into());
            stored.extend_from_slice(&header);
            let start = stored.len();
            stored.extend_from_slice(block.unwrap_or_default());
            let text = &mut stored[start..];
            let tag = key.seal_in_place_separate_tag(nonce(number), Aad::from(header), text);
            stored.extend_from_slice(tag.expect("a block is small").as_ref());
            if rest.is_empty() {
                break;
            }
        }
        stored
    }

    /// `stored` is the whole object, or else its [`stored_range`] for `range`.
    pub(crate) fn decrypt(
        &self,
        name: &str,
        stored: &[u8],
        range: Option<&Range<u64>>,
    ) -> std::result::Result<Vec<u8>, Unreadable> {
        if MAGICS.iter().any(|magic| stored.starts_with(*magic)) {
            return Err(Unreadable::NotEncrypted);
        }
        let (version, id, salt) = read_header(stored).ok_or(Unreadable::Damaged)?;
        let (key, start) = (self.for_object(name, salt), range.map_or(0, |it| it.start));
        let (mut contents, mut has_ended) = (Vec::with_capacity(stored.len()), false);
        for (number, block) in (start / PLAIN_BLOCK as u64..).zip(stored.chunks(STORED_BLOCK)) {
            let (found, text) = (block.split_at_checked(HEADER_SIZE)).ok_or(Unreadable::Damaged)?;
            let (header, at) = (
                self.header(version.min(VERSION), salt, found[HEADER_SIZE - 1]),
                contents.len(),
            );
            contents.extend_from_slice(text);
            // Authenticating the expected header, not the stored one, keeps a damaged id from being taken for another
            // key.
            match key.open_in_place(nonce(number), Aad::from(&header), &mut contents[at..]) {
                Ok(_) if header == found && !has_ended => has_ended = header[HEADER_SIZE - 1] != 0,
                Err(_) if version > VERSION => return Err(Unreadable::NewerFormat(version)),
                Err(_) if *id != self.id => return Err(Unreadable::WrongKey),
                _ => return Err(Unreadable::Damaged),
            }
            contents.truncate(contents.len() - TAG_SIZE);
        }
        let skipped = start % PLAIN_BLOCK as u64;
        let wanted = range.map_or(u64::MAX, |range| skipped + range.end - range.start);
        if !has_ended && (contents.len() as u64) < wanted {
            return Err(Unreadable::Damaged);
        }
        contents.truncate(wanted.try_into().unwrap_or(usize::MAX));
        contents.drain(..contents.len().min(skipped as usize));
        Ok(contents)
    }
}

fn read_header(stored: &[u8]) -> Option<(u32, &[u8; ID_SIZE], &[u8; SALT_SIZE])> {
    let (version, rest) = stored.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (id, rest) = rest.split_first_chunk()?;
    Some((u32::from_le_bytes(*version), id, rest.first_chunk()?))
}
