//! The fields of SQLite's file header, which is the start of page 1.

use std::ops::Range;

pub const SIZE: usize = 100;
pub const MAGIC: &[u8] = b"SQLite format 3\0";
pub const PAGE_SIZE: Range<usize> = 16..18;
/// Two bytes, for writing and reading: 1 with a rollback journal, 2 with a WAL, 3 with the two of
/// SQLite's `wal2` branch, which Bedrock runs. The pages are the same.
pub const FORMAT_VERSIONS: Range<usize> = 18..20;
pub const CHANGE_COUNTER: Range<usize> = 24..28;
pub const PAGE_COUNT: Range<usize> = 28..32;
pub const FIRST_TRUNK: Range<usize> = 32..36;
pub const SCHEMA_COOKIE: Range<usize> = 40..44;
/// The encoding is 0 until the first table is made.
pub const TEXT_ENCODING: Range<usize> = 56..60;
/// The change counter at which the page count was written.
pub const VALID_FOR: Range<usize> = 92..96;

pub fn number(header: &[u8], field: Range<usize>) -> u32 {
    let bytes = header[field].iter();
    bytes.fold(0, |number, &byte| number << 8 | u32::from(byte))
}

/// The page size that the header states, which may be invalid.
pub fn page_size(header: &[u8]) -> u32 {
    match number(header, PAGE_SIZE) {
        1 => 1 << 16,
        bytes => bytes,
    }
}
