//! Notices when the files in a folder are written to, removed or replaced, by whichever program.
//!
//! Watching only makes damage show sooner. Without it, readers check each page again within a second, and the scrub
//! finds a file that is gone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;
use std::{io, thread};

use dolerite_platform::files::{FolderEvent, FolderWatcher};
use dolerite_platform::simulator;
use parking_lot::Mutex;

use crate::forget_checked_pages;

/// How long a reader may rely on its check of a page.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);
/// This pause keeps a checkpoint's thousands of writes from waking the thread for each.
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
/// One thread watches the folders of all shards in the process.
static WATCHER: LazyLock<io::Result<FolderWatcher>> = LazyLock::new(|| {
    let thread = thread::Builder::new().name("watch".to_owned());
    thread.spawn(run).expect("a thread can be started");
    FolderWatcher::new()
});

#[derive(Default)]
pub(crate) struct Watch(Arc<Mutex<Changes>>);

impl Watch {
    /// A simulation watches nothing, since the kernel's events would not follow from its seed.
    pub fn start(&self, folder: &Path) {
        if simulator::current().is_some() {
            return;
        }
        let watched = match &*WATCHER {
            Ok(watcher) => watcher.watch(folder).map_err(|error| error.to_string()),
            Err(error) => Err(error.to_string()),
        };
        match watched {
            Ok(id) => _ = WATCHES.lock().insert(id, Arc::downgrade(&self.0)),
            Err(error) => tracing::warn!(
                "cannot watch {} for changes by other programs: {error}",
                folder.display()
            ),
        }
    }

    /// Returns the changes since the last call.
    pub fn take(&self) -> Changes {
        std::mem::take(&mut self.0.lock())
    }
}

fn run() {
    loop {
        match &*WATCHER {
            Ok(watcher) => watcher.wait(RECHECK_INTERVAL, record),
            Err(_) => thread::sleep(RECHECK_INTERVAL),
        }
        forget_checked_pages();
        thread::sleep(PAUSE);
    }
}

fn record(event: FolderEvent) {
    let Some(changes) = WATCHES.lock().get(&event.watch).and_then(Weak::upgrade) else {
        return;
    };
    let mut changes = changes.lock();
    changes.has_folder_moved |= event.name.is_none();
    changes.names.extend(event.name);
}
