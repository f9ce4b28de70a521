//! What must hold whatever a certificate's bytes say.

use dolerite_fuzzkit::Check;
use yasna::models::UTCTime;
use yasna::{DERWriter, Tag};

use super::x509::Fields;

pub(crate) const CERTIFICATES: Check = Check {
    holds: certificates,
    seeds: || vec![yasna::construct_der(outline)],
};

/// A certificate with nothing in the fields that the server passes over.
fn outline(writer: DERWriter) {
    writer.write_sequence(|parts| {
        parts.next().write_sequence(|signed| {
            (signed.next()).write_tagged(Tag::context(0), |version| version.write_u8(2));
            (0..3).for_each(|_| signed.next().write_null());
            signed.next().write_sequence(|validity| {
                for time in [b"260101000000Z", b"491231235959Z"] {
                    validity
                        .next()
                        .write_utctime(&UTCTime::parse(time).unwrap());
                }
            });
        });
        (0..2).for_each(|_| parts.next().write_null());
    });
}

/// A certificate that is cut short, or has bytes after its end, is refused.
fn certificates(input: &[u8]) -> bool {
    let is_read = Fields::of(input).is_some();
    if is_read {
        assert!(Fields::of(&input[..input.len() - 1]).is_none());
        assert!(Fields::of(&[input, &[0]].concat()).is_none());
    }
    is_read
}
