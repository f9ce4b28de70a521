//! Wakes a task when a commit changes a page that it has read.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use dolerite_store::{Applied, Database};
use parking_lot::Mutex;
use tokio::sync::Notify;

/// Pages are numbered from 1, so this stands for all of them.
const ANY_PAGE: u32 = 0;
/// It has SQLite's change counter, so every commit writes it.
const HEADER_PAGE: u32 = 1;

#[derive(Default)]
pub(super) struct Commits {
    /// While there are no watches, a commit pays for one load of this.
    watch_count: AtomicUsize,
    inner: Mutex<Inner>,
    /// The databases that have the listener.
    heard: Mutex<Vec<Weak<Database>>>,
}

#[derive(Default)]
struct Inner {
    by_page: BTreeMap<(u32, u64), Arc<Notify>>,
    last_id: u64,
}

pub(super) struct Watch {
    commits: Arc<Commits>,
    id: u64,
    pages: Vec<u32>,
    signal: Arc<Notify>,
}

impl Commits {
    /// It starts out with every page.
    pub fn watch(self: &Arc<Self>, database: &Arc<Database>) -> Watch {
        let (mut heard, wanted) = (self.heard.lock(), Arc::downgrade(database));
        if !heard.iter().any(|one| one.ptr_eq(&wanted)) {
            heard.retain(|one| one.strong_count() > 0);
            heard.push(wanted);
            let commits = self.clone();
            database.listen(move |applied| commits.announce(applied));
        }
        drop(heard);
        self.watch_count.fetch_add(1, SeqCst);
        let mut inner = self.inner.lock();
        inner.last_id += 1;
        let mut watch = Watch {
            commits: self.clone(),
            id: inner.last_id,
            pages: Vec::new(),
            signal: Arc::default(),
        };
        drop(inner);
        watch.set_pages(None);
        watch
    }

    fn announce(&self, applied: &Applied<'_>) {
        if self.watch_count.load(SeqCst) == 0 {
            return;
        }
        let by_page = &self.inner.lock().by_page;
        let Some(pages) = applied.pages else {
            return by_page.values().for_each(|signal| signal.notify_one());
        };
        for &page in pages.iter().chain(&[ANY_PAGE]) {
            let watches = by_page.range((page, 0)..=(page, u64::MAX));
            watches.for_each(|(_, signal)| signal.notify_one());
        }
    }
}

impl Watch {
    /// `None` for every page. Set that before reading, and the pages that were read afterwards, so that no
    /// commit falls between the two.
    pub fn set_pages(&mut self, pages: Option<Vec<u32>>) {
        let mut pages = pages.unwrap_or_else(|| vec![ANY_PAGE]);
        pages.retain(|&page| page != HEADER_PAGE);
        let by_page = &mut self.commits.inner.lock().by_page;
        for page in std::mem::replace(&mut self.pages, pages) {
            by_page.remove(&(page, self.id));
        }
        let entry = |&page: &u32| ((page, self.id), self.signal.clone());
        by_page.extend(self.pages.iter().map(entry));
    }

    /// Ends at once if there has been a change since it last ended.
    pub async fn changed(&self) {
        self.signal.notified().await;
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.set_pages(Some(Vec::new()));
        self.commits.watch_count.fetch_sub(1, SeqCst);
    }
}
