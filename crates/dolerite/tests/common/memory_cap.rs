//! Kills a server that passes a cap on its memory, as the kernel would in a container.
//!
//! A cgroup would need privileges, and an rlimit counts address space that is never touched.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

const USUAL_CAP_MIB: u64 = 768;
const INTERVAL: Duration = Duration::from_millis(10);

/// Fails the test when it is dropped, if the cap was passed.
pub struct MemoryCap(Arc<Mebibytes>);

struct Mebibytes {
    cap: AtomicU64,
    peak: AtomicU64,
}

impl MemoryCap {
    pub fn on(pid: Pid) -> Self {
        // An open file stays with its process, even when the number goes to another.
        let status = File::open(format!("/proc/{}/status", pid.as_raw_pid())).unwrap();
        let shared = Arc::new(Mebibytes {
            cap: USUAL_CAP_MIB.into(),
            peak: 0.into(),
        });
        let figures = shared.clone();
        thread::spawn(move || {
            while let Some(used) = anonymous_mib(&status) {
                figures.peak.fetch_max(used, SeqCst);
                if used > figures.cap.load(SeqCst) {
                    let _ = kill_process(pid, Signal::KILL);
                    return;
                }
                thread::sleep(INTERVAL);
            }
        });
        Self(shared)
    }

    pub fn set_mib(&self, cap: u64) {
        self.0.cap.store(cap, SeqCst);
    }
}

impl Drop for MemoryCap {
    fn drop(&mut self) {
        let (peak, cap) = (self.0.peak.load(SeqCst), self.0.cap.load(SeqCst));
        println!("the server used up to {peak} MiB, under a cap of {cap} MiB");
        assert!(peak <= cap || thread::panicking(), "it was killed for that");
    }
}

/// Mapped files are left out, since the kernel can take those pages back. `None` once the process has ended.
fn anonymous_mib(status: &File) -> Option<u64> {
    let mut bytes = [0; 4096];
    let length = status.read_at(&mut bytes, 0).ok()?;
    let (_, rest) = str::from_utf8(&bytes[..length])
        .ok()?
        .split_once("RssAnon:")?;
    Some(rest.split_whitespace().next()?.parse::<u64>().ok()? >> 10)
}
