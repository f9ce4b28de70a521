//! Rows kept for later, so that a write can finish and give up the write lock before its client reads them.

use crate::scratch::Scratch;
use crate::{Result, Row, Value, Values};

const NULL: u8 = 0;
const INTEGER: u8 = 1;
const REAL: u8 = 2;
const TEXT: u8 = 3;
const BLOB: u8 = 4;

/// A value as a tag, a number or a length, and that many bytes.
pub(crate) fn parts(value: Value<'_>) -> (u8, u64, &[u8]) {
    match value {
        Value::Null => (NULL, 0, &[]),
        Value::Integer(integer) => (INTEGER, integer as u64, &[]),
        Value::Real(real) => (REAL, real.to_bits(), &[]),
        Value::Text(text) => (TEXT, text.len() as u64, text),
        Value::Blob(blob) => (BLOB, blob.len() as u64, blob),
    }
}

/// Each row is its length, then a tag and eight bytes for each value, with text and blobs behind theirs.
pub struct Spool {
    file: Scratch,
    read_offset: u64,
    encoded: Vec<u8>,
    row: Values,
}

impl Spool {
    pub(crate) fn new(file: Scratch) -> Self {
        Self {
            file,
            read_offset: 0,
            encoded: Vec::new(),
            row: Values::new(),
        }
    }

    pub(crate) fn memory(&self) -> usize {
        self.file.memory() + self.encoded.capacity() + self.row.size()
    }

    pub fn push(&mut self, row: Row<'_>) -> Result<()> {
        self.encoded.clear();
        self.encoded.extend([0; 8]);
        for value in row.iter() {
            let (tag, word, bytes) = parts(value);
            self.encoded.push(tag);
            self.encoded.extend(word.to_le_bytes());
            self.encoded.extend_from_slice(bytes);
        }
        let length = self.encoded.len() as u64 - 8;
        self.encoded[..8].copy_from_slice(&length.to_le_bytes());
        self.file.write_at(&self.encoded, self.file.size())
    }

    pub(crate) fn is_exhausted(&self) -> bool {
        self.read_offset == self.file.size()
    }

    pub(crate) fn next_row(&mut self) -> Result<Option<Row<'_>>> {
        if self.is_exhausted() {
            return Ok(None);
        }
        let mut length = [0; 8];
        self.file.read_at(&mut length, self.read_offset)?;
        self.encoded.resize(u64::from_le_bytes(length) as usize, 0);
        self.file.read_at(&mut self.encoded, self.read_offset + 8)?;
        self.read_offset += 8 + self.encoded.len() as u64;

        self.row.clear();
        let mut rest = &self.encoded[..];
        while let Some(([tag, word @ ..], after)) = rest.split_first_chunk::<9>() {
            let word = u64::from_le_bytes(*word);
            let bytes;
            (bytes, rest) = after.split_at(if *tag >= TEXT { word as usize } else { 0 });
            self.row.push(match *tag {
                NULL => Value::Null,
                INTEGER => Value::Integer(word as i64),
                REAL => Value::Real(f64::from_bits(word)),
                TEXT => Value::Text(bytes),
                _ => Value::Blob(bytes),
            });
        }
        Ok(Some(Row::from(&self.row)))
    }
}
