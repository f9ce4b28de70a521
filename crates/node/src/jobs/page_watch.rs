//! Wakes a task when a commit changes a page that the task has read.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use dolerite_store::{Database, PublishedCommit};
use parking_lot::Mutex;
use tokio::sync::Notify;

/// Pages are numbered from 1, so 0 can stand for all of them.
const ANY_PAGE: u32 = 0;
/// The first page has SQLite's change counter. Every commit writes it, so watching it would wake everyone.
const HEADER_PAGE: u32 = 1;

#[derive(Default)]
pub(super) struct PageWatches {
    /// While there are no watches, a commit pays only for loading this count.
    count: AtomicUsize,
    index: Mutex<Index>,
    /// The databases that report their commits here.
    subscribed: Mutex<Vec<Weak<Database>>>,
}

#[derive(Default)]
struct Index {
    /// The key is a page's number and a watch's id.
    by_page: BTreeMap<(u32, u64), Arc<Notify>>,
    last_id: u64,
}

pub(super) struct PageWatch {
    watches: Arc<PageWatches>,
    id: u64,
    pages: Vec<u32>,
    signal: Arc<Notify>,
}

impl PageWatches {
    /// Starts a watch on every page. Start it before reading, and [narrow](PageWatch::narrow_to) it afterwards, so
    /// that no commit falls between the read and the watch.
    pub fn watch(self: &Arc<Self>, database: &Arc<Database>) -> PageWatch {
        self.subscribe(database);
        self.count.fetch_add(1, SeqCst);
        let mut index = self.index.lock();
        index.last_id += 1;
        let watch = PageWatch {
            watches: self.clone(),
            id: index.last_id,
            pages: vec![ANY_PAGE],
            signal: Arc::default(),
        };
        index
            .by_page
            .insert((ANY_PAGE, watch.id), watch.signal.clone());
        watch
    }

    fn subscribe(self: &Arc<Self>, database: &Arc<Database>) {
        let wanted = Arc::downgrade(database);
        let mut subscribed = self.subscribed.lock();
        if !subscribed.iter().any(|one| one.ptr_eq(&wanted)) {
            subscribed.retain(|one| one.strong_count() > 0);
            subscribed.push(wanted);
            let watches = self.clone();
            database.listen(move |commit| watches.notify(commit));
        }
    }

    fn notify(&self, commit: &PublishedCommit<'_>) {
        if self.count.load(SeqCst) == 0 {
            return;
        }
        let by_page = &self.index.lock().by_page;
        let Some(pages) = commit.pages else {
            // The commit has replaced the whole file.
            return by_page.values().for_each(|signal| signal.notify_one());
        };
        for &page in pages.iter().chain(&[ANY_PAGE]) {
            let watches = by_page.range((page, 0)..=(page, u64::MAX));
            watches.for_each(|(_, signal)| signal.notify_one());
        }
    }
}

impl PageWatch {
    pub fn narrow_to(&mut self, mut pages: Vec<u32>) {
        pages.retain(|&page| page != HEADER_PAGE);
        let by_page = &mut self.watches.index.lock().by_page;
        for page in std::mem::replace(&mut self.pages, pages) {
            by_page.remove(&(page, self.id));
        }
        let entry = |&page: &u32| ((page, self.id), self.signal.clone());
        by_page.extend(self.pages.iter().map(entry));
    }

    /// Waits for a commit that changes a watched page. Ends at once if there has been one since the last wait.
    pub async fn changed(&self) {
        self.signal.notified().await;
    }
}

impl Drop for PageWatch {
    fn drop(&mut self) {
        self.narrow_to(Vec::new());
        self.watches.count.fetch_sub(1, SeqCst);
    }
}
