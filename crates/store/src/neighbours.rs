//! The other shards in shard 0's data folder. They come and go while the node runs, and share its page memory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::{fs, io};

use bytes::Buf;

use crate::base_file::home_name;
use crate::codec::{seal, unseal};
use crate::folder::{Folder, failed};
use crate::{Error, Options, Result, Shard};

const MAGIC: &[u8; 8] = b"DOLERSEA";
const SEAT: &str = "seat";

/// Which member of its group a shard's folder is. It outlasts the data, so that a member which has forgotten
/// its log and its votes is never brought back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    pub member: u64,
    pub is_vacated: bool,
}

impl Shard {
    fn folder_of(&self, number: u32) -> Result<Folder> {
        self.shared.data.child("shards")?.child(&number.to_string())
    }

    /// By shard.
    pub fn seats(&self) -> Result<BTreeMap<u32, Seat>> {
        let mut seats = BTreeMap::new();
        for name in self.shared.data.child("shards")?.list()? {
            let Ok(number @ 1..) = name.parse() else {
                continue;
            };
            let folder = self.folder_of(number)?;
            if folder.contains(SEAT)? {
                // The last process may have died before it could.
                folder.sync()?;
                let file = folder.open(SEAT)?;
                let seat = unseal(&file, MAGIC, &file.read_all()?, |input| {
                    let (member, is_vacated) = (input.try_get_u64_le()?, input.try_get_u8()? != 0);
                    Ok(Seat { member, is_vacated })
                })?;
                seats.insert(number, seat);
            }
        }
        Ok(seats)
    }

    pub fn record_seat(&self, number: u32, seat: Seat) -> Result<()> {
        let body = [&seat.member.to_le_bytes()[..], &[seat.is_vacated.into()]].concat();
        self.folder_of(number)?.replace(SEAT, &seal(MAGIC, &body))
    }

    pub fn open_neighbour(&self, number: u32) -> Result<Self> {
        let shared = &self.shared;
        let seed = shared.options.seed.map(|_| shared.new_id());
        let options = Options {
            seed,
            ..shared.options
        };
        Self::open_in(
            shared.data.clone(),
            number,
            options,
            Some(shared.frames.clone()),
        )
    }

    /// Removes all of a shard but its seat. If it has been open, discard it first.
    pub fn erase_neighbour(&self, number: u32) -> Result<()> {
        let folder = self.folder_of(number)?;
        for name in folder.list()? {
            match &*name {
                SEAT => {}
                "log" | "staging" | "databases" => {
                    let inner = folder.child(&name)?;
                    inner
                        .list()?
                        .iter()
                        .try_for_each(|file| inner.remove(file))?;
                    inner.sync()?;
                }
                _ => folder.remove(&name)?,
            }
        }
        folder.sync()
    }

    /// Sends its sessions elsewhere, and writes no file from now on. Nobody may append to the log any more.
    pub fn discard(&self) {
        let shared = &self.shared;
        shared.inbox.close();
        self.background.stop();
        self.stop_replicating(Error::Moved);
        let mut checkpointer = self.checkpointer.lock();
        checkpointer.forget_targets();
        shared.applying.lock().failed_install = Some(Error::Moved);
        self.catalog
            .clear()
            .iter()
            .for_each(|database| database.forsake());
        shared.frames.sharers.fetch_sub(1, SeqCst);
    }

    fn link_path(&self, file_name: &str) -> PathBuf {
        self.shared.data.path_of("databases").join(file_name)
    }

    /// Gives each database that a closed shard owns a second name, in the data folder's `databases/`.
    pub fn link_databases(&self) -> Result<()> {
        for database in self
            .databases()
            .iter()
            .filter(|one| one.check_custody().is_ok())
        {
            let name = home_name(database.name());
            let link = self.link_path(&name);
            match fs::hard_link(self.shared.databases.path_of(&name), &link) {
                // Most likely a shard that lags has not heard of a move or a drop.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    let own = self.shared.databases.path_of(&name);
                    tracing::warn!(
                        "{} is another file; this database's is {}",
                        link.display(),
                        own.display()
                    );
                }
                linked => linked.map_err(failed("link", &link))?,
            }
        }
        Ok(())
    }

    /// Undoes [`Shard::link_databases`]. `first` is shard 0. Call it before any shard starts.
    pub fn unlink_databases(&self, first: &Self) -> Result<()> {
        let (own, links) = (&self.shared.databases, &first.shared.databases);
        // Copying the data folder may have made two files of one. SQLite's header counts the changes.
        let likeness = |folder: &Folder, name| {
            let (file, mut header) = (folder.open(name)?, [0; 100]);
            file.read_at(&mut header, 0)?;
            Ok::<_, Error>((file.size()?, header))
        };
        let firsts = BTreeSet::from_iter(
            first
                .databases()
                .iter()
                .map(|database| home_name(database.name())),
        );
        let (names, mut has_removed) = (own.list()?, false);
        for name in names.iter().filter(|name| !firsts.contains(*name)) {
            if links.contains(name)? && likeness(links, name)? == likeness(own, name)? {
                links.remove(name)?;
                has_removed = true;
            }
        }
        if has_removed { links.sync() } else { Ok(()) }
    }
}
