//! Handles a server's signals, so that none that an operator or a supervisor is likely to send kills it outright.

use std::io;

use signal_hook::consts::{
    SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ,
};
use signal_hook::low_level::signal_name;

/// SIGXCPU is the notice that a limit on CPU time gives before SIGKILL.
const STOPPING: [i32; 4] = [SIGTERM, SIGINT, SIGQUIT, SIGXCPU];
/// Scripts that rotate other servers' logs send SIGUSR1 and SIGUSR2.
const IGNORED: [i32; 3] = [SIGUSR1, SIGUSR2, SIGALRM];

pub struct Signals(signal_hook::iterator::Signals);

impl Signals {
    /// Starts queueing signals for [`Signals::wait_for_stop`].
    pub fn catch() -> io::Result<Self> {
        let all = STOPPING.iter().chain(&IGNORED).chain(&[SIGHUP, SIGXFSZ]);
        signal_hook::iterator::Signals::new(all).map(Self)
    }

    /// Blocks until a signal asks the server to stop, and calls `reload` at each SIGHUP.
    pub fn wait_for_stop(&mut self, mut reload: impl FnMut()) {
        for signal in self.0.forever() {
            let name = signal_name(signal).unwrap_or("a signal");
            match signal {
                SIGHUP => reload(),
                // Catching SIGXFSZ turns a limit on file sizes into a write error, like that of a full disk.
                SIGXFSZ => {}
                _ if IGNORED.contains(&signal) => tracing::info!("ignoring {name}"),
                _ => return tracing::info!("received {name}"),
            }
        }
    }
}
