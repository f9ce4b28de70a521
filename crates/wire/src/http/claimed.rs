//! Bytes that count towards `--max-total-memory` for as long as hyper or a request holds them.

use bytes::Bytes;
use dolerite_node::{MemoryReservation, Result};

struct Claimed {
    bytes: Vec<u8>,
    _claim: MemoryReservation,
}

impl AsRef<[u8]> for Claimed {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub(super) fn claimed(bytes: Vec<u8>, mut claim: MemoryReservation) -> Result<Bytes> {
    claim.cover(bytes.len())?;
    Ok(Bytes::from_owner(Claimed {
        bytes,
        _claim: claim,
    }))
}
