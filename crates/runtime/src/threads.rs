//! The threads that run loops or finish slow statements: how they are started, and how many there may be.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io, thread};

use dolerite_engine::{Limits, Slots, declare_stack};

/// The default number of slow statements that may run at once, for each loop. Each stalls its loop for a few
/// milliseconds before the loop is moved, so the number is small.
const RUNNING_PER_LOOP: usize = 4;
/// One in this many of the spare threads may be blocked by a statement that waits for a slot.
const BLOCKED_SHARE: usize = 4;

pub(crate) struct ThreadLimits {
    count: AtomicUsize,
    loops: usize,
    max_spare: usize,
    max_running: usize,
    stack_size: usize,
}

/// Counts one thread for as long as it lives.
struct Counted(Arc<ThreadLimits>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, Relaxed);
    }
}

impl ThreadLimits {
    pub fn new(loops: usize, limits: &Limits) -> Arc<Self> {
        let max_spare = limits.max_statement_threads;
        let wanted = (limits.max_running_statements).unwrap_or(RUNNING_PER_LOOP * loops);
        let room = max_spare - max_spare / BLOCKED_SHARE;
        let max_running = wanted.min(room.saturating_sub(Slots::TRIALS)).max(1);
        if limits.max_running_statements.is_some() && max_running < wanted {
            tracing::warn!(
                "--max-running-statements is lowered to {max_running}, for want of threads"
            );
        }
        Arc::new(Self {
            count: AtomicUsize::new(0),
            loops,
            max_spare,
            max_running,
            stack_size: limits.stack_size,
        })
    }

    /// Limits the number of slow statements. One that has to wait for a slot calls `before_blocking` first.
    pub fn limit_statements(&self, before_blocking: fn() -> bool) {
        Slots::set_up(
            self.max_running,
            self.max_spare / BLOCKED_SHARE,
            before_blocking,
        );
    }

    pub fn spawn(
        self: &Arc<Self>,
        name: String,
        run: impl FnOnce() + Send + 'static,
    ) -> io::Result<()> {
        let (others, counted) = (self.count.fetch_add(1, Relaxed), Counted(self.clone()));
        if others >= self.loops + self.max_spare {
            return Err(io::Error::other(format!("there are {others} already")));
        }
        let builder = thread::Builder::new()
            .name(name)
            .stack_size(self.stack_size);
        let run = move || {
            let counted = counted;
            declare_stack(counted.0.stack_size);
            run();
        };
        builder.spawn(run).map(drop)
    }

    /// Whether far more threads are busy than there are slots. That happens with statements that cannot queue,
    /// such as those inside one long call of a function.
    pub fn is_overloaded(&self) -> bool {
        let expected = self.loops + 4 * self.max_running + Slots::TRIALS + Slots::blocked_threads();
        self.count.load(Relaxed) > expected
    }
}
