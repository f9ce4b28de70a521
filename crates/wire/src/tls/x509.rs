//! The few fields of a certificate that the server reads itself (RFC 5280, section 4.1).

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use ring::digest;
use rustls::pki_types::alg_id;
use yasna::models::TaggedDerValue;
use yasna::tags::TAG_UTCTIME;
use yasna::{ASN1Result, BERReader, Tag};

pub(super) struct Fields {
    pub version: u8,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// RFC 5929's `tls-server-end-point`: the certificate, hashed as its own signature was.
    pub binding: Option<digest::Digest>,
}

impl Fields {
    pub fn of(certificate: &[u8]) -> Option<Self> {
        let parts = parse(certificate, elements)?;
        let [signed, algorithm, _signature] = &parts[..] else {
            return None;
        };
        let mut fields = elements_of(signed)?.into_iter().peekable();
        // Version 1 is the default, and a later version is stored as its number minus one.
        let version = match fields.next_if(|first| first.tag() == Tag::context(0)) {
            Some(stored) => parse(stored.value(), |reader| reader.read_u8())?.checked_add(1)?,
            None => 1,
        };
        // The serial number, the algorithm and the issuer come first.
        let validity = elements_of(&fields.nth(3)?)?;
        let [not_before, not_after] = &validity[..] else {
            return None;
        };
        Some(Self {
            version,
            not_before: time(not_before)?,
            not_after: time(not_after)?,
            binding: hash_of(algorithm).map(|hash| digest::digest(hash, certificate)),
        })
    }
}

fn parse<T>(der: &[u8], read: impl FnOnce(BERReader) -> ASN1Result<T>) -> Option<T> {
    yasna::parse_der(der, read).ok()
}

fn elements(sequence: BERReader) -> ASN1Result<Vec<TaggedDerValue>> {
    sequence.collect_sequence_of(|element| element.read_tagged_der())
}

fn elements_of(sequence: &TaggedDerValue) -> Option<Vec<TaggedDerValue>> {
    let der = yasna::construct_der(|writer| writer.write_tagged_der(sequence));
    parse(&der, elements)
}

fn time(value: &TaggedDerValue) -> Option<Timestamp> {
    let text = str::from_utf8(value.value()).ok()?;
    let century = match value.tag() {
        TAG_UTCTIME if text < "50" => "20",
        TAG_UTCTIME => "19",
        _ => "",
    };
    let time = DateTime::strptime("%Y%m%d%H%M%SZ", format!("{century}{text}")).ok()?;
    // The last second of 9999 stands for "never", and is past what a timestamp holds.
    Some(Offset::UTC.to_timestamp(time).unwrap_or(Timestamp::MAX))
}

fn hash_of(algorithm: &TaggedDerValue) -> Option<&'static digest::Algorithm> {
    let hashes = [
        (alg_id::ECDSA_SHA256, &digest::SHA256),
        (alg_id::ECDSA_SHA384, &digest::SHA384),
        (alg_id::ECDSA_SHA512, &digest::SHA512),
        (alg_id::RSA_PKCS1_SHA256, &digest::SHA256),
        (alg_id::RSA_PKCS1_SHA384, &digest::SHA384),
        (alg_id::RSA_PKCS1_SHA512, &digest::SHA512),
    ];
    let mut hashes = hashes.into_iter();
    hashes.find_map(|(id, hash)| (id.as_ref() == algorithm.value()).then_some(hash))
}
