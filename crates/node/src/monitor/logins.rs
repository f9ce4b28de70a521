//! Counts failed logins, and logs them at a rate with which no client can fill a disk.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Frontend, Origin};
use crate::Node;

const LINES_PER_WINDOW: u32 = 10;
const WINDOW: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct FailedLogins(Mutex<Tally>);

#[derive(Default)]
struct Tally {
    by_frontend: [u64; Frontend::ALL.len()],
    window_began: Option<Instant>,
    lines: u32,
    unlogged: u64,
}

impl FailedLogins {
    pub fn count(&self, frontend: Frontend) -> u64 {
        self.0.lock().by_frontend[frontend as usize]
    }

    /// `None` if this failure gets no line. Otherwise how many got none since the last line.
    fn add(&self, frontend: Frontend, now: Instant) -> Option<u64> {
        let mut tally = self.0.lock();
        tally.by_frontend[frontend as usize] += 1;
        if tally.window_began.is_none_or(|began| now - began >= WINDOW) {
            (tally.window_began, tally.lines) = (Some(now), 0);
        }
        if tally.lines == LINES_PER_WINDOW {
            tally.unlogged += 1;
            return None;
        }
        tally.lines += 1;
        Some(std::mem::take(&mut tally.unlogged))
    }
}

impl Node {
    /// Call it once for each refusal of a password or a token.
    pub fn note_failed_login(&self, origin: Origin, user: Option<&str>) {
        let failed_logins = &self.monitor.failed_logins;
        let Some(unlogged) = failed_logins.add(origin.frontend, Instant::now()) else {
            return;
        };
        // A name that is nobody's may be a password in the wrong field.
        let user = user.filter(|&user| self.accounts.directory().has_user(user));
        tracing::warn!(
            protocol = origin.frontend.name(),
            client = origin.address.to_string(),
            user,
            not_logged = (unlogged > 0).then_some(unlogged),
            "login failed"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_window_tells_how_many_were_left_out() {
        let (logins, start) = (FailedLogins::default(), Instant::now());
        let lines = (0..25).filter_map(|_| logins.add(Frontend::Http, start));
        assert_eq!(lines.collect::<Vec<_>>(), [0; 10]);
        assert_eq!(logins.add(Frontend::Http, start + WINDOW), Some(15));
        assert_eq!(logins.add(Frontend::Redis, start + WINDOW), Some(0));
        assert_eq!(logins.count(Frontend::Http), 26);
    }
}
