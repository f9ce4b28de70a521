//! The other shards in shard 0's data folder. They come and go while the node runs, and share its page memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;

use bytes::Buf;

use crate::codec::{seal, unseal};
use crate::folder::Folder;
use crate::log::{OnLoss, SET_ASIDE, forgotten, has_history, open_or_salvage};
use crate::{Error, Options, Result, Shard};

const MAGIC: &[u8; 8] = b"DOLERSEA";
const SEAT: &str = "seat";
/// Ends the name of an empty file beside a shard's folder, which shows that a missing seat has been lost.
const SEATED: &str = ".seated";

fn seated_name(number: u32) -> String {
    format!("{number}{SEATED}")
}

/// Which member of its group a shard's folder is. It outlasts the data, so that a member which has forgotten
/// its log and its votes is never brought back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberRecord {
    pub member: u64,
    pub is_vacated: bool,
}

impl Shard {
    fn folder_of(&self, number: u32) -> Result<Folder> {
        self.shared.data.child("shards")?.child(&number.to_string())
    }

    /// By shard.
    pub fn seats(&self) -> Result<BTreeMap<u32, MemberRecord>> {
        let mut seats = BTreeMap::new();
        let shards = self.shared.data.child("shards")?;
        let names = shards.list()?;
        let numbers = names
            .iter()
            .filter_map(|name| name.trim_end_matches(SEATED).parse().ok());
        for number in BTreeSet::from_iter(numbers.filter(|&number: &u32| number > 0)) {
            let (folder, is_marked) = (
                self.folder_of(number)?,
                names.contains(&seated_name(number)),
            );
            if folder.contains(SEAT)? {
                // The last process may have died before it could.
                folder.sync()?;
                let file = folder.open(SEAT)?;
                let seat = unseal(&file, MAGIC, &file.read_all()?, |input| {
                    let (member, is_vacated) = (input.try_get_u64_le()?, input.try_get_u8()? != 0);
                    Ok(MemberRecord { member, is_vacated })
                })?;
                seats.insert(number, seat);
                if !is_marked {
                    // On a full disk, a later start does it.
                    let _ = self.mark_seated(number);
                }
            } else if is_marked || has_history(&folder)? {
                // Taking the shard on anew would erase the log, and bring the member back without its votes.
                return Err(forgotten(folder.path_of(SEAT)));
            }
        }
        Ok(seats)
    }

    pub fn record_seat(&self, number: u32, seat: MemberRecord) -> Result<()> {
        let body = [&seat.member.to_le_bytes()[..], &[seat.is_vacated.into()]].concat();
        self.folder_of(number)?.replace(SEAT, &seal(MAGIC, &body))?;
        self.mark_seated(number)
    }

    fn mark_seated(&self, number: u32) -> Result<()> {
        let shards = self.shared.data.child("shards")?;
        shards.create(&seated_name(number))?;
        shards.sync()
    }

    pub fn open_neighbour(&self, number: u32) -> Result<Self> {
        let shared = &self.shared;
        let seed = shared.options.seed.map(|_| shared.new_id());
        let options = Options {
            seed,
            ..shared.options
        };
        open_or_salvage(&shared.data, number, OnLoss::Refill, || {
            Self::open_in(
                shared.data.clone(),
                number,
                options,
                Some(shared.frames.clone()),
            )
        })
    }

    /// Removes all of a shard but its seat. If it has been open, discard it first.
    pub fn erase_neighbour(&self, number: u32) -> Result<()> {
        let folder = self.folder_of(number)?;
        for name in folder.list()? {
            match &*name {
                SEAT => {}
                "log" | "staging" | "databases" | "hashes" | SET_ASIDE => {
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
}
