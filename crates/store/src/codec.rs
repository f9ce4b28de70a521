//! What the stored formats share: little-endian fields, checksums and a versioned preamble.

use bytes::{Buf, BufMut};
use twox_hash::XxHash3_64;

use crate::{Error, Handle, Result};

pub(crate) const FORMAT_VERSION: u32 = 1;

/// Bytes that do not decode. The caller knows which file they came from.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Malformed;

impl From<bytes::TryGetError> for Malformed {
    fn from(_: bytes::TryGetError) -> Self {
        Self
    }
}

pub(crate) type Decoded<T> = std::result::Result<T, Malformed>;

pub(crate) fn checksum(salt: u64, bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(salt, bytes)
}

pub(crate) fn take<'a>(input: &mut &'a [u8], length: usize) -> Decoded<&'a [u8]> {
    input.split_off(..length).ok_or(Malformed)
}

pub(crate) fn put_name(output: &mut Vec<u8>, name: &str) {
    output.put_u8(u8::try_from(name.len()).expect("names are short"));
    output.put_slice(name.as_bytes());
}

/// Names become paths, so one read from disk is checked like one from a client.
pub(crate) fn take_name<'a>(input: &mut &'a [u8]) -> Decoded<&'a str> {
    let length = input.try_get_u8()?;
    let name = str::from_utf8(take(input, length.into())?).map_err(|_| Malformed)?;
    crate::catalog::check_name(name).map_err(|_| Malformed)?;
    Ok(name)
}

/// Wraps `body` as: magic, format version, length, body, checksum of all that.
pub(crate) fn seal(magic: &[u8; 8], body: &[u8]) -> Vec<u8> {
    let mut output = magic.to_vec();
    output.put_u32_le(FORMAT_VERSION);
    output.put_u32_le(u32::try_from(body.len()).expect("bodies are far below 4 GiB"));
    output.put_slice(body);
    output.put_u64_le(checksum(0, &output));
    output
}

/// Decodes the body of what [`seal`] made, read from the start of `file`.
pub(crate) fn unseal<T>(
    file: &Handle,
    magic: &[u8; 8],
    bytes: &[u8],
    decode: impl FnOnce(&mut &[u8]) -> Decoded<T>,
) -> Result<T> {
    let open = || {
        let mut input = bytes.strip_prefix(magic).ok_or(Malformed)?;
        let version = input.try_get_u32_le()?;
        let length = input.try_get_u32_le()? as usize;
        let body = take(&mut input, length)?;
        let expected = checksum(0, &bytes[..bytes.len() - input.len()]);
        let is_intact = input.try_get_u64_le()? == expected;
        is_intact.then_some((version, body)).ok_or(Malformed)
    };
    let damaged = |Malformed| file.damaged(0, "its header or checksum is wrong");
    let (version, mut body) = open().map_err(damaged)?;
    if version > FORMAT_VERSION {
        let path = file.path().to_owned();
        return Err(Error::NewerFormat { path, version });
    }
    decode(&mut body).map_err(damaged)
}
