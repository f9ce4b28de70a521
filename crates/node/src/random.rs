//! Random bytes for ids, salts and secrets.

use dolerite_engine::{Error, ErrorKind, Result};

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    dolerite_platform::random::bytes()
        .map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))
}
