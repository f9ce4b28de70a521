//! Deltas from the log, gathered in a draft and checked against their hashes.

use hashbrown::HashMap;

use crate::replay::Pages;
use crate::state::{page_hash, page_offset};
use crate::{Draft, Handle, Reader, Result, State};

pub(crate) struct Redo {
    base: Reader,
    draft: Draft,
    hashes: HashMap<u32, u64>,
}

impl Redo {
    /// Builds on the durable commit.
    pub fn start(mut base: Reader) -> Result<Self> {
        base.pin()?;
        Ok(Self {
            draft: Draft::new(&base, u64::MAX),
            base,
            hashes: HashMap::new(),
        })
    }

    /// Also gives back the reader, which keeps the file mapped.
    pub fn finish(mut self, state: &State) -> Result<(Draft, Reader)> {
        let database = self.base.database();
        let file = &self.base.head().file;
        let open = || -> Result<Handle> { file.open(&database.shared, database.name()) };
        let is_wrong = |&(&number, &hash): &(&u32, &u64)| {
            page_hash(number, self.draft.page(&self.base, number)) != hash
        };
        if let Some((&number, _)) = self.hashes.iter().filter(is_wrong).min() {
            let problem = format!("page {number} does not match its hash in the log");
            return Err(open()?.damaged(page_offset(number, state.page_size), problem));
        }
        self.base.release();
        Ok((self.draft, self.base))
    }

    /// Fails unless the base file has every page that the draft leaves to it.
    pub fn check_file_size(&self, page_size: u32) -> Result<()> {
        let (database, file) = (self.base.database(), &self.base.head().file);
        if file.size() >= u64::from(self.draft.lowest()) * u64::from(page_size) {
            return Ok(());
        }
        let handle = file.open(&database.shared, database.name())?;
        Err(handle.damaged(file.size(), "it ends too early"))
    }
}

impl Pages for Redo {
    fn resize(&mut self, lowest: u32, state: &State) -> Result<()> {
        if lowest < self.draft.page_count() {
            self.hashes.retain(|&number, _| number <= lowest);
        }
        self.draft.resize(lowest);
        if lowest == 0 && state.page_count > 0 {
            self.draft.set_page_size(state.page_size);
        }
        self.draft.resize(state.page_count);
        Ok(())
    }

    fn shape(&self) -> (u32, u32) {
        (self.draft.page_size(), self.draft.page_count())
    }

    fn read(&self, number: u32, page: &mut [u8]) -> Result<()> {
        page.copy_from_slice(self.draft.page(&self.base, number));
        Ok(())
    }

    fn write(&mut self, number: u32, page: &[u8], hash: u64) -> Result<()> {
        self.hashes.insert(number, hash);
        self.draft.write(number, page)
    }
}
