//! Compresses the entries that a leader proposes. Each is written on every node and sent to each, so halving
//! it is worth the leader's time.

use std::cell::RefCell;

use bytes::Bytes;
use zstd::bulk::{Compressor, Decompressor};

/// This level of zstd is about as fast as LZ4.
const LEVEL: i32 = -3;
/// This limit is far above any real entry, and keeps a damaged one from asking for all memory.
const MAX_SIZE: u64 = 256 << 20;

thread_local! {
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::new(Compressor::new(LEVEL).expect("the level exists"));
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

pub(crate) fn compress(payload: &[u8]) -> Bytes {
    let compressed = COMPRESSOR.with_borrow_mut(|compressor| compressor.compress(payload));
    // The vector has room for all of `payload`, and the log's tail counts only the length of what it keeps.
    Bytes::copy_from_slice(&compressed.expect("any bytes can be compressed"))
}

pub(super) fn decompress(compressed: &[u8]) -> Option<Bytes> {
    let size = zstd::zstd_safe::get_frame_content_size(compressed).ok()??;
    let capacity = (size <= MAX_SIZE).then_some(size as usize)?;
    let payload =
        DECOMPRESSOR.with_borrow_mut(|decompressor| decompressor.decompress(compressed, capacity));
    payload.ok().map(Bytes::from)
}
