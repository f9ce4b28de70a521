//! What the stored formats share: little-endian fields, checksums and a versioned preamble.

use bytes::{Buf, BufMut};
use twox_hash::XxHash3_64;

use crate::{Error, Handle, Result, sealed};

pub(crate) const FORMAT_VERSION: u32 = 2;

/// No real commit number, index, segment or term reaches this limit. A number that is read from a disk or a peer must
/// be below it, so that counting on from there cannot overflow.
pub const COUNT_LIMIT: u64 = 1 << 63;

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

pub(crate) trait PutNumber: BufMut {
    fn put_number(&mut self, number: impl Into<u64>) {
        self.put_u64_le(number.into());
    }
}

impl<B: BufMut> PutNumber for B {}

pub(crate) fn take_number<N: From<u64>>(input: &mut &[u8]) -> Decoded<N> {
    Ok(input.try_get_u64_le()?.into())
}

/// Takes a number that is below [`COUNT_LIMIT`].
pub(crate) fn take_count<N: From<u64>>(input: &mut &[u8]) -> Decoded<N> {
    match input.try_get_u64_le()? {
        count @ ..COUNT_LIMIT => Ok(count.into()),
        _ => Err(Malformed),
    }
}

/// Takes a count that is not 0. Entries and segments are numbered from 1, and readers count back from them.
pub(crate) fn take_index<N: From<u64>>(input: &mut &[u8]) -> Decoded<N> {
    match input.try_get_u64_le()? {
        index @ 1..COUNT_LIMIT => Ok(index.into()),
        _ => Err(Malformed),
    }
}

/// Appends `bytes` after their length.
pub(crate) fn put_bytes(output: &mut Vec<u8>, bytes: &[u8]) {
    output.put_u32_le(bytes.len() as u32);
    output.put_slice(bytes);
}

pub(crate) fn take_bytes<'a>(input: &mut &'a [u8]) -> Decoded<&'a [u8]> {
    let length = input.try_get_u32_le()?;
    take(input, length as usize)
}

pub(crate) fn put_name(output: &mut Vec<u8>, name: &str) {
    output.put_u8(u8::try_from(name.len()).expect("names are short"));
    output.put_slice(name.as_bytes());
}

/// Names become paths, so one read from disk is checked like one from a client.
pub(crate) fn take_name<'a>(input: &mut &'a [u8]) -> Decoded<&'a str> {
    let length = input.try_get_u8()?;
    let name = str::from_utf8(take(input, length.into())?).map_err(|_| Malformed)?;
    crate::database_list::check_name(name).map_err(|_| Malformed)?;
    Ok(name)
}

pub(crate) fn seal(magic: &[u8; 8], body: &[u8]) -> Vec<u8> {
    sealed::seal(magic, FORMAT_VERSION, body)
}

/// Decodes the body of what [`seal`] made, read from the start of `file`.
pub(crate) fn unseal<T>(
    file: &Handle,
    magic: &[u8; 8],
    bytes: &[u8],
    decode: impl FnOnce(&mut &[u8]) -> Decoded<T>,
) -> Result<T> {
    let damaged = || file.damaged(0, "its header or checksum is wrong");
    let (version, mut body, _) = sealed::open(magic, bytes).ok_or_else(damaged)?;
    if version > FORMAT_VERSION {
        let path = file.path().to_owned();
        return Err(Error::NewerFormat { path, version });
    }
    decode(&mut body).map_err(|Malformed| damaged())
}
