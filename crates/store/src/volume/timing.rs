//! Times each change to the disk, so that one which hangs shows before it ends.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dolerite_platform::clock;
use parking_lot::Mutex;
use slab::Slab;

use super::{Purpose, VolumeFault};

const SLOW: Duration = Duration::from_secs(1);
/// A slow disk is slow for every write, so only one line is logged in this long.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
pub(super) const SYNC: &str = "sync";

#[derive(Default)]
pub(super) struct Timing {
    under_way: Mutex<Slab<Operation>>,
    pub slow_syncs: AtomicU64,
    logged_at: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy)]
struct Operation {
    name: &'static str,
    purpose: Purpose,
    began: Instant,
}

impl Operation {
    fn hangs(&self) -> bool {
        let seconds = match self.purpose {
            Purpose::Log => 3,
            // An import is synced in one piece, whatever its size.
            Purpose::Temporary => 60,
            _ => 5,
        };
        clock::since(self.began) >= Duration::from_secs(seconds)
    }
}

impl Timing {
    pub fn time<T>(
        &self,
        name: &'static str,
        purpose: Purpose,
        path: &Path,
        run: impl FnOnce() -> T,
    ) -> T {
        let began = clock::now();
        let key = self.under_way.lock().insert(Operation {
            name,
            purpose,
            began,
        });
        let outcome = run();
        self.under_way.lock().remove(key);
        let time = clock::since(began);
        if time >= SLOW && purpose != Purpose::Temporary {
            self.report_slow(name, path, time);
        }
        outcome
    }

    #[cold]
    fn report_slow(&self, operation: &'static str, path: &Path, time: Duration) {
        self.slow_syncs
            .fetch_add((operation == SYNC).into(), Relaxed);
        let mut logged_at = self.logged_at.lock();
        if logged_at.is_none_or(|at| clock::since(at) >= LOG_INTERVAL) {
            *logged_at = Some(clock::now());
            drop(logged_at);
            let duration_ms = time.as_millis() as u64;
            tracing::warn!(operation, path = %path.display(), duration_ms, "slow disk");
        }
    }

    /// Reports the operation that has hung longest. One that stops commits comes before any other.
    pub fn hang(&self) -> Option<VolumeFault> {
        let under_way = self.under_way.lock();
        let hanging = under_way.iter().map(|(_, one)| one).filter(|o| o.hangs());
        let worst = hanging.min_by_key(|one| (one.purpose != Purpose::Log, one.began))?;
        Some(VolumeFault::Hang {
            operation: worst.name,
            time: clock::since(worst.began),
            stops_commits: worst.purpose == Purpose::Log,
        })
    }
}
