//! Reads a certificate and its key, and says in words what is wrong with them.
//!
//! The parsers' own errors are left out, because they quote the file, which may hold the key.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use dolerite_node::{Error, ErrorKind, Result};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::x509::Fields;

/// This is far more than any chain needs, and bounds what a wrong path, such as a device's, can cost.
const LARGEST_FILE: u64 = 1 << 20;
/// The tag of a sequence.
const START_OF_DER: u8 = 0x30;

/// Text by which a file that is often given by mistake is known, and what to say of that file.
const LOOKALIKES: [(&str, &str); 5] = [
    ("ENCRYPTED PRIVATE KEY-----", ENCRYPTED),
    ("Proc-Type: 4,ENCRYPTED", ENCRYPTED),
    (
        "CERTIFICATE REQUEST-----",
        "it is a signing request; give the certificate that was issued for it",
    ),
    (
        "OPENSSH PRIVATE KEY-----",
        "it is an SSH key; give the key that the certificate was issued for",
    ),
    ("PUBLIC KEY-----", "it is a public key"),
];
const ENCRYPTED: &str = "it has a passphrase; remove that with `openssl pkey -in KEY -out NEW`";

/// The key with its chain, and the fields of each certificate in that. There is at least one.
pub(super) fn read(
    certificate: &Path,
    key: &Path,
    provider: &CryptoProvider,
) -> Result<(CertifiedKey, Vec<Fields>)> {
    let chain = read_pem(certificate, "certificate", |text| {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(text)
            .map(|one| one.ok())
            .collect::<Option<_>>()?;
        (!chain.is_empty()).then_some(chain)
    })?;
    let private_key = read_pem(key, "unencrypted private key", |text| {
        let key = PrivateKeyDer::from_pem_slice(text).ok();
        key.filter(|_| lookalike(text) != Some(ENCRYPTED))
    })?;
    let (certificate, key) = (certificate.display(), key.display());

    let fields = chain.iter().zip(1..).map(|(der, number)| {
        Fields::of(der).ok_or_else(|| {
            invalid(format!(
                "certificate {number} in {certificate} is damaged, or is not an X.509 certificate"
            ))
        })
    });
    let fields = fields.collect::<Result<Vec<_>>>()?;
    if let version @ ..3 = fields[0].version {
        return Err(invalid(format!(
            "{certificate} is an X.509 version {version} certificate, and TLS needs version 3; issue it \
             again with a subjectAltName extension, such as by `openssl x509 -req -extfile FILE`"
        )));
    }
    let signer = provider.key_provider.load_private_key(private_key);
    let signer = signer.map_err(|_| {
        invalid(format!(
            "{key} is damaged, or is a kind of key that is not supported; use RSA of 2048 to 4096 bits, \
             ECDSA on P-256 or P-384, or Ed25519"
        ))
    })?;
    let pair = CertifiedKey::new(chain, signer);
    match pair.keys_match() {
        Ok(()) => Ok((pair, fields)),
        Err(rustls::Error::InconsistentKeys(_)) => Err(invalid(format!(
            "{key} is not the key of the first certificate in {certificate}; the server's own \
             certificate must come before those of its chain"
        ))),
        Err(_) => Err(invalid(format!(
            "the first certificate in {certificate} is damaged, or has an extension that is repeated, \
             or that is marked critical and is not supported; `openssl x509 -text -in FILE` lists them"
        ))),
    }
}

fn read_pem<T>(path: &Path, what: &str, parse: impl Fn(&[u8]) -> Option<T>) -> Result<T> {
    let (name, mut bytes) = (path.display(), Vec::new());
    File::open(path)
        .and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes))
        .map_err(|cause| invalid(format!("cannot read {name}: {cause}")))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    parse(text).ok_or_else(|| {
        let cause = lookalike(text).map_or(String::new(), |cause| format!(": {cause}"));
        invalid(format!(
            "{name} holds no well-formed {what} in PEM form{cause}"
        ))
    })
}

fn lookalike(text: &[u8]) -> Option<&'static str> {
    match text {
        [] => Some("it is empty"),
        [START_OF_DER, 0x80..=0xff, ..] => Some(
            "it is binary; convert DER with `openssl x509` or `openssl pkey`, and PKCS #12 with `openssl pkcs12 -nodes`",
        ),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Some("it is in UTF-16; save it as ASCII"),
        _ => LOOKALIKES
            .iter()
            .find_map(|(mark, cause)| memchr::memmem::find(text, mark.as_bytes()).map(|_| *cause)),
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
