//! Notices when the files in a folder are written to, removed or replaced, by whichever program.
//!
//! It only makes damage show sooner. Without it, readers check each page again within a second, and the scrub
//! finds a file that is gone.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, LazyLock, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, Event, WatchFlags};

use crate::forget_checked_pages;

const SECOND: Timespec = Timespec {
    tv_sec: 1,
    tv_nsec: 0,
};
/// Keeps a checkpoint's thousands of writes from waking the thread for each.
const PAUSE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct Changes {
    names: BTreeSet<String>,
    has_folder_moved: bool,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && !self.has_folder_moved
    }

    pub fn includes(&self, name: &str) -> bool {
        self.has_folder_moved || self.names.contains(name)
    }
}

static WATCHES: Mutex<BTreeMap<i32, Weak<Mutex<Changes>>>> = Mutex::new(BTreeMap::new());
static EVENTS: LazyLock<rustix::io::Result<OwnedFd>> = LazyLock::new(|| {
    let thread = thread::Builder::new().name("watch".to_owned());
    thread.spawn(run).expect("a thread can be started");
    inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
});

#[derive(Default)]
pub(crate) struct Watch(Arc<Mutex<Changes>>);

impl Watch {
    pub fn start(&self, folder: &Path) {
        let changes =
            WatchFlags::MODIFY | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::MOVE_SELF;
        let events = EVENTS.as_ref().map_err(|error| *error);
        match events.and_then(|events| inotify::add_watch(events, folder, changes)) {
            Ok(id) => drop(WATCHES.lock().insert(id, Arc::downgrade(&self.0))),
            Err(error) => tracing::warn!(
                "cannot watch {} for changes by other programs: {error}",
                folder.display()
            ),
        }
    }

    /// Those since the last call.
    pub fn take(&self) -> Changes {
        std::mem::take(&mut self.0.lock())
    }
}

fn run() {
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let events = EVENTS.as_ref().ok();
    loop {
        let mut sources = Vec::from_iter(events.map(|events| PollFd::new(events, PollFlags::IN)));
        // A signal only makes the wait shorter.
        let _ = poll(&mut sources, Some(&SECOND));
        if let Some(events) = events {
            let mut reader = inotify::Reader::new(events, &mut buffer);
            while let Ok(event) = reader.next() {
                note(&event);
            }
        }
        forget_checked_pages();
        thread::sleep(PAUSE);
    }
}

fn note(event: &Event<'_>) {
    let Some(changes) = WATCHES.lock().get(&event.wd()).and_then(Weak::upgrade) else {
        return;
    };
    let mut changes = changes.lock();
    match event.file_name() {
        Some(name) => drop(changes.names.insert(name.to_string_lossy().into_owned())),
        None => changes.has_folder_moved = true,
    }
}
