//! Closing a socket that has unread bytes resets it, which may destroy the last replies on their way.

use dolerite_node::yield_now;
use tokio::io::{AsyncRead, AsyncReadExt};

const READ_SIZE: usize = 64 << 10;

/// Discards what the client sends until it closes its side. The caller limits the time.
pub async fn drain(mut stream: impl AsyncRead + Unpin) {
    let mut unwanted = Vec::with_capacity(READ_SIZE);
    while let Ok(1..) = stream.read_buf(&mut unwanted).await {
        unwanted.clear();
        yield_now().await;
    }
}
