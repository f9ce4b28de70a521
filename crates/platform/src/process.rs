//! Calls on the process, its threads and its sockets that differ between operating systems.

use std::io;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

/// Makes a TCP connection fail once its peer has acknowledged nothing for `timeout`. Keepalive probes give the peer
/// something to acknowledge while the connection is idle.
pub fn set_peer_timeout(socket: &Socket, timeout: Duration) -> io::Result<()> {
    const SECOND: Duration = Duration::from_secs(1);
    let keepalive = TcpKeepalive::new().with_time(SECOND).with_interval(SECOND);
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(timeout))?;
    // Other systems can limit only the number of probes.
    #[cfg(not(target_os = "linux"))]
    let keepalive = keepalive.with_retries(timeout.as_secs() as u32);
    socket.set_tcp_keepalive(&keepalive)
}
