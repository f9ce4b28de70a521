//! Counts failed logins, and logs them at a rate with which no client can fill a disk.

use std::time::{Duration, Instant};

use dolerite_platform::clock;
use parking_lot::Mutex;

use super::{ClientAddress, Frontend};

const LINES_PER_WINDOW: u32 = 10;
const WINDOW: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct FailedLogins(Mutex<Tally>);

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

    pub fn record(&self, origin: ClientAddress, user: Option<&str>) {
        if let Some(unlogged) = self.add(origin.frontend, clock::now()) {
            tracing::warn!(
                protocol = origin.frontend.name(),
                client = origin.address.to_string(),
                user,
                not_logged = (unlogged > 0).then_some(unlogged),
                "login failed"
            );
        }
    }

    /// Counts a failure. If it is to be logged, this returns how many were not since the last line.
    fn add(&self, frontend: Frontend, now: Instant) -> Option<u64> {
        let mut tally = self.0.lock();
        tally.by_frontend[frontend as usize] += 1;
        if tally.window_began.is_none_or(|began| now - began >= WINDOW) {
            tally.window_began = Some(now);
            tally.lines = 0;
        }
        if tally.lines == LINES_PER_WINDOW {
            tally.unlogged += 1;
            return None;
        }
        tally.lines += 1;
        Some(std::mem::take(&mut tally.unlogged))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_window_reports_how_many_were_left_out() {
        let logins = FailedLogins::default();
        let start = clock::now();
        let lines = (0..25).filter_map(|_| logins.add(Frontend::Http, start));
        assert_eq!(lines.collect::<Vec<_>>(), [0; 10]);
        assert_eq!(logins.add(Frontend::Http, start + WINDOW), Some(15));
        assert_eq!(logins.add(Frontend::Redis, start + WINDOW), Some(0));
        assert_eq!(logins.count(Frontend::Http), 26);
    }
}
