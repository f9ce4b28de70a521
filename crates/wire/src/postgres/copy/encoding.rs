//! The single-byte encodings that COPY's ENCODING option takes beside UTF-8.

use std::borrow::Cow;

use encoding_rs::mem::{decode_latin1, encode_latin1_lossy, is_str_latin1};

use crate::postgres::error::{PgError, Result, code, excerpt, utf8};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Encoding {
    #[default]
    Utf8,
    /// The library follows browsers, to which this name means Windows-1252.
    Latin1,
    Other(&'static encoding_rs::Encoding),
}

impl Encoding {
    /// Takes PostgreSQL's names, in which case and punctuation do not matter.
    pub fn named(given: &str) -> Result<Self> {
        let mut name = given.to_ascii_lowercase();
        name.retain(|character| character.is_ascii_alphanumeric());
        let label = match name.as_str() {
            "utf8" | "unicode" | "sqlascii" => return Ok(Self::Utf8),
            "latin1" | "iso88591" => return Ok(Self::Latin1),
            "latin9" => "iso885915".to_owned(),
            "koi8r" | "koi8u" => name.replace("koi8", "koi8-"),
            "win866" => "cp866".to_owned(),
            _ => match name.strip_prefix("windows").or(name.strip_prefix("win")) {
                Some(number) => format!("windows-{number}"),
                None => name,
            },
        };
        let found = encoding_rs::Encoding::for_label(label.as_bytes());
        (found.filter(|encoding| encoding.is_single_byte()).map(Self::Other)).ok_or_else(|| {
            let message = format!("COPY does not support the encoding {}", excerpt(given.as_bytes()));
            PgError::new(code::INVALID_SETTING, message)
                .hint("Convert the file to UTF-8. Single-byte encodings such as WIN1252 and LATIN1 work too.")
        })
    }

    pub fn to_utf8(self, bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
        let text = match self {
            Self::Utf8 => return Ok(Cow::Borrowed(bytes)),
            Self::Latin1 => Some(decode_latin1(bytes)),
            Self::Other(other) => other.decode_without_bom_handling_and_without_replacement(bytes),
        };
        let text = text.ok_or_else(|| self.untranslatable())?;
        Ok(Cow::Owned(text.into_owned().into_bytes()))
    }

    /// Converts what `out` has from `start` on.
    pub fn convert_tail(self, out: &mut Vec<u8>, start: usize) -> Result<()> {
        let text = || utf8(&out[start..]);
        let converted = match self {
            Self::Utf8 => return Ok(()),
            Self::Latin1 => Some(text()?)
                .filter(|it| is_str_latin1(it))
                .map(encode_latin1_lossy),
            Self::Other(other) => {
                let (bytes, _, is_lossy) = other.encode(text()?);
                (!is_lossy).then_some(bytes)
            }
        };
        let converted = converted.ok_or_else(|| self.untranslatable())?.into_owned();
        out.truncate(start);
        out.extend(converted);
        Ok(())
    }

    fn untranslatable(self) -> PgError {
        let name = match self {
            Self::Other(other) => other.name(),
            _ => "LATIN1",
        };
        PgError::new(
            code::UNTRANSLATABLE,
            format!("the data has a character that {name} lacks"),
        )
    }
}

/// psql cuts each line at its first zero byte, so all that arrives of such a file may be its first character.
pub fn utf16(evidence: &str) -> PgError {
    PgError::new(
        code::INVALID_ENCODING,
        format!("{evidence}, as a file in UTF-16 does"),
    )
    .hint("Save the file as UTF-8, or convert it with iconv -f UTF-16 -t UTF-8.")
}
