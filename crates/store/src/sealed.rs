//! The envelope of everything that has a format version, in the data folder and in the backup.
//!
//! ```text
//! magic [8] | version u32 | length u32 | body | checksum u64 of all that
//! ```

use bytes::{Buf, BufMut};

use crate::codec::checksum;

pub fn seal(magic: &[u8; 8], version: u32, body: &[u8]) -> Vec<u8> {
    let mut output = magic.to_vec();
    output.put_u32_le(version);
    output.put_u32_le(u32::try_from(body.len()).expect("bodies are far below 4 GiB"));
    output.put_slice(body);
    output.put_u64_le(checksum(0, &output));
    output
}

/// The version and the body of the block that `bytes` start with, and what follows it. `None` if it is damaged.
pub fn open<'a>(magic: &[u8; 8], bytes: &'a [u8]) -> Option<(u32, &'a [u8], &'a [u8])> {
    let mut input = bytes.strip_prefix(magic)?;
    let version = input.try_get_u32_le().ok()?;
    let length = input.try_get_u32_le().ok()?;
    let body = input.split_off(..length as usize)?;
    let expected = checksum(0, &bytes[..bytes.len() - input.len()]);
    (input.try_get_u64_le().ok()? == expected).then_some((version, body, input))
}
