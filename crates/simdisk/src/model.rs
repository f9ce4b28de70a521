//! What is really on the disk, and what is still on its way there.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fastrand::Rng;

/// A write changes each of these wholly or not at all.
pub(crate) const SECTOR: usize = 512;

/// Everything on a disk, by path from its root. A folder has no bytes.
#[derive(Clone, Default)]
pub struct Image(pub BTreeMap<PathBuf, Option<Vec<u8>>>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Node {
    Folder,
    File(usize),
}

/// A creation, a link, a rename or a removal. It survives wholly or not at all.
struct Move {
    node: Node,
    from: Option<PathBuf>,
    to: Option<PathBuf>,
}

enum Change {
    /// A write has no effect past the end of the file, because the size changes separately.
    Write(usize, Vec<u8>),
    Resize(usize),
}

#[derive(Default)]
struct Inode {
    durable: Vec<u8>,
    pending: Vec<Change>,
}

#[derive(Default)]
pub(crate) struct DiskModel {
    inodes: Vec<Inode>,
    /// The names as the running system sees them.
    names: BTreeMap<PathBuf, Node>,
    durable_names: BTreeMap<PathBuf, Node>,
    pending_moves: Vec<Move>,
}

/// Decides what survives. Sometimes nothing does, sometimes everything, sometimes nearly so.
fn survival(random: &mut Rng) -> impl FnMut() -> bool + use<> {
    let chance = [0.0, 0.0, 0.1, 0.5, 0.5, 0.95, 1.0][random.usize(..7)];
    let mut random = random.fork();
    move || random.f64() < chance
}

impl Move {
    fn apply(&self, names: &mut BTreeMap<PathBuf, Node>) {
        if let Some(from) = &self.from
            && names.get(from) == Some(&self.node)
        {
            names.remove(from);
        }
        names.extend(self.to.clone().map(|to| (to, self.node)));
    }

    fn folder(&self) -> Option<&Path> {
        self.to.as_ref().or(self.from.as_ref())?.parent()
    }
}

impl Change {
    fn apply(&self, file: &mut Vec<u8>, survives: &mut impl FnMut() -> bool) {
        match self {
            Self::Resize(size) if survives() => file.resize(*size, 0),
            Self::Resize(_) => {}
            Self::Write(offset, bytes) => {
                let (mut start, end) = (*offset, file.len().min(offset + bytes.len()));
                while start < end {
                    let stop = end.min((start + 1).next_multiple_of(SECTOR));
                    if survives() {
                        file[start..stop].copy_from_slice(&bytes[start - offset..stop - offset]);
                    }
                    start = stop;
                }
            }
        }
    }
}

impl DiskModel {
    pub fn holding(image: &Image) -> Self {
        let mut model = Self::default();
        for (path, bytes) in &image.0 {
            let node = bytes.clone().map_or(Node::Folder, |durable| {
                let pending = Vec::new();
                model.inodes.push(Inode { durable, pending });
                Node::File(model.inodes.len() - 1)
            });
            model.names.insert(path.clone(), node);
        }
        model.durable_names = model.names.clone();
        model
    }

    pub fn inode(&self, path: &Path) -> Option<usize> {
        match self.names.get(path)? {
            Node::File(inode) => Some(*inode),
            Node::Folder => None,
        }
    }

    fn add_move(&mut self, node: Node, from: Option<&Path>, to: Option<&Path>) {
        let (from, to) = (from.map(Path::to_owned), to.map(Path::to_owned));
        let change = Move { node, from, to };
        change.apply(&mut self.names);
        self.pending_moves.push(change);
    }

    pub fn create_folder(&mut self, path: &Path) {
        self.add_move(Node::Folder, None, Some(path));
    }

    pub fn create(&mut self, path: &Path) -> usize {
        if let Some(inode) = self.inode(path) {
            self.resize(inode, 0);
            return inode;
        }
        self.inodes.push(Inode::default());
        self.add_move(Node::File(self.inodes.len() - 1), None, Some(path));
        self.inodes.len() - 1
    }

    pub fn hard_link(&mut self, original: &Path, link: &Path) {
        self.add_move(self.names[original], None, Some(link));
    }

    /// Renames a file, or removes it if `to` is `None`.
    pub fn rename(&mut self, from: &Path, to: Option<&Path>) {
        self.add_move(self.names[from], Some(from), to);
    }

    pub fn sync_folder(&mut self, folder: &Path) {
        let is_inside = |change: &mut Move| change.folder() == Some(folder);
        for change in self.pending_moves.extract_if(.., is_inside) {
            change.apply(&mut self.durable_names);
        }
    }

    pub fn resize(&mut self, inode: usize, size: usize) {
        self.inodes[inode].pending.push(Change::Resize(size));
    }

    /// Makes room in a file of `size` bytes for a write that reaches `end`.
    pub fn grow(&mut self, inode: usize, size: usize, end: usize) {
        if end > size {
            // The file grows in two steps, so that a power cut can also end it in the middle of the write.
            self.resize(inode, size.max(size.midpoint(end) / SECTOR * SECTOR));
            self.resize(inode, end);
        }
    }

    pub fn write(&mut self, inode: usize, offset: usize, bytes: &[u8]) {
        let write = Change::Write(offset, bytes.to_vec());
        self.inodes[inode].pending.push(write);
    }

    /// Changes the bytes whichever pending writes survive.
    pub fn overwrite(&mut self, inode: usize, offset: usize, bytes: &[u8]) {
        let write = Change::Write(offset, bytes.to_vec());
        write.apply(&mut self.inodes[inode].durable, &mut || true);
        self.inodes[inode].pending.push(write);
    }

    /// Each file as it would be if all that is pending survived.
    pub fn files(&self) -> impl Iterator<Item = (&Path, Vec<u8>)> {
        self.names.keys().filter_map(|path| {
            let Inode { durable, pending } = &self.inodes[self.inode(path)?];
            let mut bytes = durable.clone();
            (pending.iter()).for_each(|change| change.apply(&mut bytes, &mut || true));
            Some((&**path, bytes))
        })
    }

    pub fn sync(&mut self, inode: usize) {
        let Inode { durable, pending } = &mut self.inodes[inode];
        for change in pending.drain(..) {
            change.apply(durable, &mut || true);
        }
    }

    /// As on Linux, what did not reach the disk stays readable, but no later sync will write it.
    pub fn fail_to_sync(&mut self, inode: usize, random: &mut Rng) {
        let Inode { durable, pending } = &mut self.inodes[inode];
        let mut survives = survival(random);
        for change in pending.drain(..) {
            match change {
                // The size is in the file system's journal, which does not forget.
                Change::Resize(size) => durable.resize(size, 0),
                write => write.apply(durable, &mut survives),
            }
        }
    }

    pub fn after_power_cut(&self, random: &mut Rng) -> Image {
        let mut names = self.durable_names.clone();
        let mut survives = survival(random);
        for change in self.pending_moves.iter().filter(|_| survives()) {
            change.apply(&mut names);
        }
        let mut image = Image::default();
        for (path, node) in names {
            let folder = path.parent().filter(|folder| folder != &Path::new(""));
            if folder.is_some_and(|folder| !image.0.contains_key(folder)) {
                continue;
            }
            let bytes = match node {
                Node::Folder => None,
                Node::File(inode) => Some(self.inodes[inode].after_power_cut(random)),
            };
            image.0.insert(path, bytes);
        }
        image
    }
}

impl Inode {
    /// Each sector ends up as of any one of its writes, which covers every order that they could take.
    fn after_power_cut(&self, random: &mut Rng) -> Vec<u8> {
        let mut bytes = self.durable.clone();
        let (mut write_survives, mut size_survives) = (survival(random), survival(random));
        for change in &self.pending {
            match change {
                Change::Write(..) => change.apply(&mut bytes, &mut write_survives),
                Change::Resize(_) => change.apply(&mut bytes, &mut size_survives),
            }
        }
        bytes
    }
}
