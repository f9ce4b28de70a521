//! Bytes that cannot be guessed.

use crate::{Error, ErrorKind, Result};

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let filled = getrandom::fill(&mut bytes);
    filled.map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?;
    Ok(bytes)
}
