//! A disk for tests that fails, fills up, loses power and returns wrong bytes.
//!
//! Real files in a temporary folder stand for the kernel's cache, so that mappings work and a process can
//! be killed without losing them. They are never really synced. Beside them, a model keeps what is
//! durable and what is pending, and can say at any moment what a power cut might leave.

mod model;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use dolerite_store::disk::{Capacity, Disk, File, OsDisk};
use dolerite_store::forget_checked_pages;
use fastrand::Rng;
use parking_lot::Mutex;
use tempfile::TempDir;

pub use model::Image;
use model::{DiskModel, SECTOR};

const EIO: i32 = 5;

/// The name of every nameless file in a [`Step`].
pub const SCRATCH: &str = "scratch";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Create,
    Open,
    Read,
    Write,
    Resize,
    Sync,
    Rename,
    Remove,
    SyncFolder,
}

/// What the disk is about to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub action: Action,
    /// The path is relative to the root. For an open file, it is the name that the file was opened by.
    pub path: PathBuf,
}

impl Step {
    pub fn is(&self, action: Action, path_ends_with: &str) -> bool {
        self.action == action && self.path.to_string_lossy().ends_with(path_ends_with)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Proceed,
    /// A write does part of its work first.
    Fail,
    /// A sync reports success and does nothing.
    Skip,
    /// A write reports success and stays in the cache, until [`SimDisk::drop_cache`] or a power cut.
    Lose,
    /// A write reports success and stays in the cache, but lands on some other sectors of its file.
    Misdirect,
}

type Hook = Arc<dyn Fn(&Step) -> Verdict + Send + Sync>;

#[derive(Clone)]
pub struct SimDisk(Arc<Shared>);

struct Shared {
    root: TempDir,
    state: Mutex<State>,
}

struct State {
    model: DiskModel,
    random: Rng,
    hook: Hook,
    is_full: bool,
    /// Each sector is given by its file's inode and its number in that file.
    unreadable_sectors: BTreeSet<(usize, usize)>,
}

impl SimDisk {
    pub fn new(image: &Image, seed: u64) -> io::Result<Self> {
        let root = tempfile::tempdir()?;
        for (path, bytes) in &image.0 {
            match bytes {
                Some(bytes) => fs::write(root.path().join(path), bytes)?,
                None => fs::create_dir(root.path().join(path))?,
            }
        }
        let state = Mutex::new(State {
            model: DiskModel::holding(image),
            random: Rng::with_seed(seed),
            hook: Arc::new(|_| Verdict::Proceed),
            is_full: false,
            unreadable_sectors: BTreeSet::new(),
        });
        Ok(Self(Arc::new(Shared { root, state })))
    }

    pub fn root(&self) -> &Path {
        self.0.root.path()
    }

    /// Asks `hook` before each step. It may use the disk itself.
    pub fn set_hook(&self, hook: impl Fn(&Step) -> Verdict + Send + Sync + 'static) {
        self.0.state.lock().hook = Arc::new(hook);
    }

    /// Fails each step that `fails` picks, in place of any hook.
    pub fn fail_when(&self, fails: impl Fn(&Step) -> bool + Send + Sync + 'static) {
        self.set_hook(move |step| match fails(step) {
            true => Verdict::Fail,
            false => Verdict::Proceed,
        });
    }

    /// On a full disk no file can be made or grow.
    pub fn set_full(&self, is_full: bool) {
        self.0.state.lock().is_full = is_full;
    }

    /// Draws one of the states that a power cut could leave now. The disk itself goes on as it was.
    pub fn after_power_cut(&self) -> Image {
        let state = &mut *self.0.state.lock();
        state.model.after_power_cut(&mut state.random)
    }

    /// Flips one bit of the byte at `offset`. Here and below, `path` may be from the root.
    pub fn rot(&self, path: &Path, offset: u64) -> io::Result<()> {
        let mut byte = [0];
        let file = OsDisk.open(&self.root().join(path))?;
        file.read_at(&mut byte, offset)?;
        let bit = self.0.state.lock().random.u8(..8);
        self.overwrite(path, offset, &[byte[0] ^ 1 << bit])
    }

    /// Changes bytes on the disk and in the cache, as far as the file goes.
    pub fn overwrite(&self, path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let path = self.root().join(path);
        let file = OsDisk.open(&path)?;
        let room = file.size()?.saturating_sub(offset) as usize;
        let bytes = &bytes[..bytes.len().min(room)];
        let model = &mut self.0.state.lock().model;
        let inode = model.inode(self.relative(&path)).expect("it was opened");
        model.overwrite(inode, offset as usize, bytes);
        forget_checked_pages();
        file.write_at(bytes, offset)
    }

    /// Reads of the sector at `offset` fail until it is written again. Mappings and images show zeros.
    pub fn make_unreadable(&self, path: &Path, offset: u64) -> io::Result<()> {
        let (path, sector) = (self.root().join(path), offset as usize / SECTOR);
        self.overwrite(&path, (sector * SECTOR) as u64, &[0; SECTOR])?;
        let state = &mut *self.0.state.lock();
        let inode = state.model.inode(self.relative(&path));
        (state.unreadable_sectors).extend(inode.map(|inode| (inode, sector)));
        Ok(())
    }

    /// Makes the files show what the disk has or is about to get, without the writes that it has lost.
    pub fn drop_cache(&self) -> io::Result<()> {
        for (path, bytes) in self.0.state.lock().model.files() {
            OsDisk.open(&self.root().join(path))?.write_at(&bytes, 0)?;
        }
        forget_checked_pages();
        Ok(())
    }

    fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(self.root()).expect("it is on this disk")
    }

    fn ask(&self, action: Action, path: &Path) -> Verdict {
        let hook = self.0.state.lock().hook.clone();
        let path = self.relative(path).to_owned();
        hook(&Step { action, path })
    }

    fn permit(&self, action: Action, path: &Path) -> io::Result<()> {
        match self.ask(action, path) {
            Verdict::Fail => Err(failure()),
            _ if action == Action::Create && self.0.state.lock().is_full => Err(full()),
            _ => Ok(()),
        }
    }

    fn wrap(&self, real: Box<dyn File>, path: &Path, inode: Option<usize>) -> Box<dyn File> {
        Box::new(SimFile {
            disk: self.clone(),
            real,
            path: path.to_owned(),
            inode,
        })
    }
}

fn failure() -> io::Error {
    io::Error::other("simulated failure")
}

fn full() -> io::Error {
    io::ErrorKind::StorageFull.into()
}

impl Disk for SimDisk {
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        self.permit(Action::Create, path)?;
        let real = OsDisk.create(path)?;
        let inode = self.0.state.lock().model.create(self.relative(path));
        Ok(self.wrap(real, path, Some(inode)))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        self.permit(Action::Open, path)?;
        let inode = self.0.state.lock().model.inode(self.relative(path));
        Ok(self.wrap(OsDisk.open(path)?, path, inode))
    }

    fn scratch(&self, folder: &Path) -> io::Result<Box<dyn File>> {
        let path = self.root().join(SCRATCH);
        self.permit(Action::Create, &path)?;
        Ok(self.wrap(OsDisk.scratch(folder)?, &path, None))
    }

    fn exists(&self, path: &Path) -> io::Result<bool> {
        OsDisk.exists(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.permit(Action::Rename, from)?;
        OsDisk.rename(from, to)?;
        let (from, to) = (self.relative(from), self.relative(to));
        self.0.state.lock().model.rename(from, Some(to));
        Ok(())
    }

    fn hard_link(&self, original: &Path, link: &Path) -> io::Result<()> {
        self.permit(Action::Create, link)?;
        OsDisk.hard_link(original, link)?;
        let (original, link) = (self.relative(original), self.relative(link));
        self.0.state.lock().model.hard_link(original, link);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.permit(Action::Remove, path)?;
        OsDisk.remove(path)?;
        (self.0.state.lock().model).rename(self.relative(path), None);
        Ok(())
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        let mut names = OsDisk.list(folder)?;
        names.sort();
        Ok(names)
    }

    /// The machine's own free space would make a run depend on more than its seed.
    fn capacity(&self, _: &Path) -> io::Result<Capacity> {
        Ok(Capacity {
            total: 1 << 40,
            free: 1 << 40,
        })
    }

    /// A simulated disk is full only after [`SimDisk::set_full`], so it has no blocks to set aside.
    fn preallocate(&self, _: &Path, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn create_folder(&self, folder: &Path) -> io::Result<()> {
        self.permit(Action::Create, folder)?;
        OsDisk.create_folder(folder)?;
        (self.0.state.lock().model).create_folder(self.relative(folder));
        Ok(())
    }

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        match self.ask(Action::SyncFolder, folder) {
            Verdict::Fail => return Err(failure()),
            Verdict::Skip => {}
            _ => (self.0.state.lock().model).sync_folder(self.relative(folder)),
        }
        Ok(())
    }
}

struct SimFile {
    disk: SimDisk,
    real: Box<dyn File>,
    path: PathBuf,
    /// A scratch file has no inode in the model, since no power cut leaves it behind.
    inode: Option<usize>,
}

impl File for SimFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.disk.permit(Action::Read, &self.path)?;
        let sectors = offset as usize / SECTOR..(offset as usize + buffer.len()).div_ceil(SECTOR);
        if let Some(inode) = self.inode {
            let unreadable = &self.disk.0.state.lock().unreadable_sectors;
            let mut within = unreadable.range((inode, sectors.start)..(inode, sectors.end));
            if within.next().is_some() {
                return Err(io::Error::from_raw_os_error(EIO));
            }
        }
        self.real.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let verdict = self.disk.ask(Action::Write, &self.path);
        let state = &mut *self.disk.0.state.lock();
        let size = self.real.size()? as usize;
        // Scratch files are sparse, so any write to one may need room.
        let room = self
            .inode
            .map_or(0, |_| size.saturating_sub(offset as usize));
        let (count, outcome) = match verdict {
            Verdict::Fail => (state.random.usize(..=bytes.len()), Err(failure())),
            _ if state.is_full && bytes.len() > room => (room, Err(full())),
            _ => (bytes.len(), Ok(())),
        };
        self.real.write_at(&bytes[..count], offset)?;
        if let Some(inode) = self.inode.filter(|_| count > 0) {
            let (start, bytes) = (offset as usize, &bytes[..count]);
            state.model.grow(inode, size, start + count);
            match verdict {
                Verdict::Lose => {}
                Verdict::Misdirect => {
                    let elsewhere = state.random.usize(..=size / SECTOR) * SECTOR;
                    state.model.write(inode, elsewhere, bytes);
                }
                _ => state.model.write(inode, start, bytes),
            }
            let sectors = start / SECTOR..(start + count).div_ceil(SECTOR);
            (state.unreadable_sectors)
                .retain(|(of, sector)| *of != inode || !sectors.contains(sector));
        }
        outcome
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.disk.permit(Action::Resize, &self.path)?;
        if let Some(inode) = self.inode {
            (self.disk.0.state.lock().model).resize(inode, size as usize);
        }
        self.real.resize(size)
    }

    fn sync(&self) -> io::Result<()> {
        let verdict = self.disk.ask(Action::Sync, &self.path);
        let state = &mut *self.disk.0.state.lock();
        let inode = self.inode.expect("only a named file is worth syncing");
        match verdict {
            Verdict::Skip => {}
            Verdict::Fail => {
                state.model.fail_to_sync(inode, &mut state.random);
                return Err(failure());
            }
            _ => state.model.sync(inode),
        }
        Ok(())
    }

    fn os_file(&self) -> &fs::File {
        self.real.os_file()
    }

    fn bypass_cache(&self) {}
}
