//! Refuses a commit for which the volume has no room, before anything rests on it.

use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use dolerite_platform::{clock, thread};

use super::{Purpose, Volume};
use crate::disk::BLOCK;
use crate::folder::failed;
use crate::shard::Shared;
use crate::state::ZEROS;
use crate::{Database, Error, Receipt, Result, Shard, WriteSet, delta};

/// A commit of this many bytes counts as taken until it is in the log. The reserve absorbs smaller ones.
const LARGE: u64 = 128 << 10;
/// How long a commit waits for a checkpoint to purge the log.
const CHECKPOINT_WAIT: Duration = Duration::from_secs(2);
/// After a wait has timed out, commits are refused at once for this long.
const WAIT_BACKOFF: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Ledger {
    /// Large commits on their way to the log, and their bytes.
    unlogged: Vec<(Receipt, u64)>,
    logged: u64,
    /// The last commit of an ordinary size that was refused, and what it needed.
    pub refused: Option<(Weak<Database>, u64)>,
    timed_out_at: Option<Instant>,
}

impl Ledger {
    /// Returns the bytes of large commits that have yet to be logged, given what all logs have written so far.
    pub fn unlogged(&mut self, logged: u64) -> u64 {
        let mut paid = logged.saturating_sub(std::mem::replace(&mut self.logged, logged));
        self.unlogged.retain_mut(|(receipt, bytes)| {
            let part = paid.min(*bytes);
            *bytes -= part;
            paid -= part;
            receipt.outcome().is_none()
        });
        self.unlogged.iter().map(|(_, bytes)| bytes).sum()
    }
}

/// The space that a commit takes.
#[derive(Clone, Copy)]
struct Cost {
    purpose: Purpose,
    log: u64,
    /// What a checkpoint will add to the base file.
    growth: u64,
}

impl Cost {
    fn total(self) -> u64 {
        self.log + self.growth + BLOCK as u64
    }
}

/// Permission to commit. For a large commit it has the bytes that must be kept until the commit is logged.
#[must_use]
pub(crate) struct Admission<'a>(Option<(&'a Volume, u64)>);

impl<'a> Admission<'a> {
    fn new(volume: &'a Volume, cost: Cost) -> Self {
        Self((cost.log >= LARGE).then_some((volume, cost.log)))
    }

    /// Keeps the commit's space for it until `receipt` is resolved.
    #[inline]
    pub fn hold_until(self, receipt: &Receipt) {
        if let Some((volume, bytes)) = self.0 {
            (volume.ledger.lock().unlogged).push((receipt.clone(), bytes));
        }
    }
}

/// The count of unused pages in SQLite's header.
fn free_pages(first_page: &[u8]) -> u32 {
    u32::from_be_bytes(first_page[36..40].try_into().expect("it is four bytes"))
}

impl Cost {
    /// Takes the cost from the spare space, waiting for a checkpoint if one would help. Returns whether there was room.
    fn take(self, volume: &Volume) -> Result<bool> {
        volume.monitor.check_usable()?;
        let began = clock::now();
        let bytes = self.total() as i64;
        let floor = volume.floor(self.purpose);
        let mut has_waited = false;
        let mut expects_room = false;
        loop {
            // A dropped database's file goes with the next checkpoint, and so does log once it is shipped.
            let shards = volume.all_shards();
            let awaits_backup =
                |shard: &&Arc<Shard>| shard.backup().archived() < shard.applied_index();
            let has_obsolete_files = shards
                .iter()
                .any(|shard| shard.database_list.has_obsolete_files() || awaits_backup(&shard));
            let space = volume.measure();
            // If no checkpoint fits anyway, the space that checkpoints are owed need not keep anyone from deleting.
            let is_last_resort = self.purpose == Purpose::Reclaim
                && !volume.can_checkpoint()
                && (space.free + space.reserved) as i64 - bytes >= floor;
            if volume.try_take(self.total(), self.purpose) || is_last_resort {
                return Ok(true);
            }
            let mut ledger = volume.ledger.lock();
            if clock::since(began) >= CHECKPOINT_WAIT {
                ledger.timed_out_at = Some(clock::now());
            }
            let is_futile = (ledger.timed_out_at).is_some_and(|at| clock::since(at) < WAIT_BACKOFF);
            drop(ledger);
            let will_fit = space.spare + space.returning as i64 - bytes >= floor;
            // What has been shipped or dropped during the wait still needs its checkpoint.
            expects_room |= has_obsolete_files;
            if is_futile || !will_fit && !expects_room {
                return Ok(false);
            }
            for shard in &shards {
                shard.maintenance.request_checkpoint();
                if !has_waited && awaits_backup(&shard) {
                    shard.backup().request_upload();
                }
            }
            has_waited = true;
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn refusal(self, volume: &Volume, action: &'static str, name: &Path) -> Error {
        let left = (volume.space().spare - volume.floor(self.purpose)).max(0) as u64;
        let (needed, left) = (ByteSize(self.total()), ByteSize(left));
        let remedy = match self.purpose {
            Purpose::Growth => "delete rows, drop a database, or make room on the volume",
            _ => "change fewer rows at a time, drop a database, or make room on the volume",
        };
        let reason = format!("it needs {needed}, and {left} is left besides the reserve; {remedy}");
        failed(action, name)(io::Error::new(io::ErrorKind::StorageFull, reason))
    }
}

fn refusal_for_followers(action: &'static str, name: &Path) -> Error {
    let reason = "too few of the other nodes have room for it; delete rows a few at a time, drop a \
                  database, or make room on their volumes";
    failed(action, name)(io::Error::new(io::ErrorKind::StorageFull, reason))
}

/// Admits a staged file of `size` bytes that is to take the place of one of `old_size`.
pub(crate) fn admit_file(shared: &Shared, size: u64, old_size: u64) -> Result<Admission<'_>> {
    const ACTION: &str = "add a file to";
    let Some(volume) = shared.space.volume() else {
        return Ok(Admission(None));
    };
    let cost = Cost {
        purpose: match size {
            0 => Purpose::Reclaim,
            _ if size < old_size => Purpose::Rewrite,
            _ => Purpose::Growth,
        },
        log: size * u64::from(shared.backup.logs_whole_files()),
        growth: 0,
    };
    if !cost.take(volume)? {
        return Err(cost.refusal(volume, ACTION, shared.databases.path()));
    }
    let followers = &shared.space.followers;
    let fits = match cost.purpose {
        Purpose::Growth => followers.take(size),
        _ => 2 * size <= followers.log_room(),
    };
    if !fits {
        return Err(refusal_for_followers(ACTION, shared.databases.path()));
    }
    Ok(Admission::new(volume, cost))
}

/// Admits a write set. The caller has begun a write, and holds no lock.
#[inline]
pub(crate) fn admit_commit<'a>(
    database: &'a Arc<Database>,
    write_set: &WriteSet,
) -> Result<Admission<'a>> {
    const ACTION: &str = "write to database";
    let Some(volume) = database.shared.space.volume() else {
        return Ok(Admission(None));
    };
    let page_size = u64::from(write_set.page_size());
    let name = Path::new(database.name());
    let growth = u64::from(write_set.page_count() - write_set.min_page_count()) * page_size;
    let mut cost = Cost {
        purpose: match growth {
            0 => Purpose::Rewrite,
            _ => Purpose::Growth,
        },
        // No page's delta is more than 32 bytes larger than the page.
        log: write_set.written().size_hint().0 as u64 * (page_size + 32),
        growth,
    };
    let is_essential = || volume.essential.contains(&database.name());
    if volume.monitor.is_unusable() || !volume.try_take(cost.total(), cost.purpose) {
        let frees_pages;
        (cost.log, frees_pages) = measure_deltas(database, write_set)?;
        if frees_pages && growth == 0 || is_essential() {
            cost.purpose = Purpose::Reclaim;
        }
        if !cost.take(volume)? {
            if cost.purpose == Purpose::Growth && cost.total() <= volume.reserve.size() {
                volume.ledger.lock().refused = Some((Arc::downgrade(database), cost.total()));
            }
            return Err(cost.refusal(volume, ACTION, name));
        }
    }
    let followers = &database.shared.space.followers;
    let is_too_much = |log: u64| log >= LARGE && log > followers.log_room();
    if growth > 0 && !is_essential() && !followers.take(growth)
        || is_too_much(cost.log) && is_too_much(measure_deltas(database, write_set)?.0)
    {
        return Err(refusal_for_followers(ACTION, name));
    }
    Ok(Admission::new(volume, cost))
}

/// Returns the size of the write set's deltas, which for a `DELETE` is far below that of its pages, and whether it
/// frees any page.
#[cold]
fn measure_deltas(database: &Arc<Database>, write_set: &WriteSet) -> Result<(u64, bool)> {
    let mut reader = database.background_reader();
    reader.pin()?;
    let tip = database.tip();
    tip.check(None, database.name())?;
    let mut size = 0;
    let mut frees_pages = write_set.page_count() < tip.page_count;
    let mut encoded = Vec::new();
    for number in write_set.written() {
        let new = write_set.page(&reader, number)?;
        let old = match number <= write_set.min_page_count() {
            true => reader.unchecked_page_in(&tip, number),
            false => &ZEROS[..new.len()],
        };
        frees_pages |= number == 1 && free_pages(new) > free_pages(old);
        encoded.clear();
        delta::encode(&mut encoded, number, 0, old, new);
        size += encoded.len() as u64;
    }
    Ok((size, frees_pages))
}

/// The bytes of free pages, which the database can fill without growing.
pub(super) fn reusable_bytes(database: &Arc<Database>) -> Result<u64> {
    let mut reader = database.reader()?;
    reader.pin()?;
    if reader.page_count() == 0 {
        return Ok(0);
    }
    Ok(u64::from(free_pages(reader.page(1)?)) * u64::from(reader.page_size()))
}

/// The bytes that checkpoints have yet to add to the database's base file.
pub(super) fn unsaved_growth(database: &Database) -> u64 {
    let tip = database.tip();
    let size = tip.file_size();
    let growth = size.saturating_sub(tip.file.size());
    if growth < LARGE {
        return growth;
    }
    // A checkpoint that is under way, or has failed, has taken more than it has recorded.
    let path = tip.file.path();
    let growth = std::fs::metadata(path).map_or(growth, |file| size.saturating_sub(file.len()));
    // Each page has a hash of eight bytes.
    growth + growth / u64::from(tip.page_size) * 8
}
