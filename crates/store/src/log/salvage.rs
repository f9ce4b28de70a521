//! Makes a shard that cannot be opened, for damage to its log or manifest, into one that can.
//!
//! A salvage deletes nothing. A new segment voids what cannot be read, and the old ones stay until the loss is made
//! good. Each step is durable before the next, and the loss is recorded first, so a crash only makes the salvage start
//! again.

use std::path::PathBuf;

use super::format::{SegmentHeader, segment_name};
use super::scan::{Scan, scan};
use super::watermark::{self, Watermark, WatermarkFile};
use super::{EntryId, LogReset, is_damage};
use crate::data_folder::{databases_folder, shard_folder};
use crate::folder::Folder;
use crate::manifest::{self, Manifest};
use crate::shard::Shared;
use crate::{Error, LogIndex, Result, Shard, Term};

/// The folder in which a shard's files wait until the other nodes have replaced them.
pub(crate) const SET_ASIDE: &str = "damaged";
/// This prefix, which no database's name can have, marks the files set aside that are not base files.
const INTERNAL: &str = "-";

/// What to do if damage has taken entries that may have been acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnLoss {
    Refuse,
    /// Go on from the last entry before the damage.
    Accept,
    /// Record the loss as [`super::Log::lost`], for the other nodes of a cluster to make good.
    Refill,
}

/// Whether a shard's folder has any sign of entries or votes.
pub(crate) fn has_history(folder: &Folder) -> Result<bool> {
    Ok(folder.contains(manifest::NAME)?
        || folder.contains(watermark::NAME)?
        || folder.contains("log")? && !folder.child("log")?.list()?.is_empty())
}

pub(crate) fn lost_votes_error(path: PathBuf) -> Error {
    let problem = "it is missing, so this node cannot know how it has voted. Put it back, or move the \
                   data folder away and start on an empty one, and the other nodes fill it as a new member";
    Error::damaged(path, 0, problem)
}

pub(crate) fn open_or_salvage(
    data: &Folder,
    number: u32,
    on_loss: OnLoss,
    open: impl Fn() -> Result<Shard>,
) -> Result<Shard> {
    match open() {
        Err(error) if is_damage(&error) => Salvage::new(data, number)?.run(error, on_loss)?,
        opened => return opened,
    }
    open()
}

struct Salvage<'a> {
    data: &'a Folder,
    number: u32,
    folder: Folder,
    log: Folder,
    watermark: Option<Watermark>,
}

impl<'a> Salvage<'a> {
    fn new(data: &'a Folder, number: u32) -> Result<Self> {
        let folder = shard_folder(data, number)?;
        Ok(Self {
            data,
            number,
            log: folder.child("log")?,
            watermark: WatermarkFile::new(folder.clone()).read()?,
            folder,
        })
    }

    fn run(&self, cause: Error, on_loss: OnLoss) -> Result<()> {
        let scan_from = |index, end, start| scan(&self.log, index..end, start, self.watermark);
        let mut manifest = match Manifest::read(&self.folder) {
            Err(error) if is_damage(&error) => {
                let found = scan_from(LogIndex::MAX, LogIndex::MIN, None)?;
                return self.start_empty(error, &found, on_loss);
            }
            read => read?,
        };
        let needed = manifest.needed.clone();
        let log_reset = manifest.log_reset;
        let mut found = scan_from(manifest.kept_from, needed.end, log_reset)?;
        if found.damage.is_none() {
            return Err(cause);
        }
        if last_kept(&found, &manifest).is_none() {
            // The log before this is kept only for followers and the backup.
            manifest.kept_from = needed.start;
            found = scan_from(needed.start, needed.end, log_reset)?;
        }
        let has_manifest = self.folder.contains(manifest::NAME)?;
        let kept = last_kept(&found, &manifest);
        let Some(kept) = kept.or(self.last_saved(&found, &manifest).filter(|_| has_manifest))
        else {
            let cause = match has_manifest || found.last.is_none() {
                true => found.damage.clone().unwrap_or(cause),
                false => Manifest::missing(&self.folder),
            };
            return self.start_empty(cause, &found, on_loss);
        };
        let last = self.last_acknowledged(&found);
        let cause = found.damage.clone().unwrap_or(cause);
        match on_loss {
            _ if last.is_some_and(|last| last <= kept) => {
                tracing::warn!(
                    "{cause}; the databases need nothing from there, so no commit is lost"
                );
            }
            OnLoss::Refuse => return Err(self.refusal(cause, kept, last)),
            OnLoss::Accept => tracing::warn!("{cause}; dropped {}", extent_of_loss(kept, last)),
            OnLoss::Refill => self.record_loss(cause, &found)?,
        }
        if found.damage.is_some() {
            found.tail.iter().try_for_each(|tail| tail.resync())?;
            let header = SegmentHeader {
                sequence: found.next_sequence,
                // Nothing is appended to this segment, so it needs no salt.
                salt: 0,
                first_index: kept.index + 1,
                previous_term: kept.term,
                vote: found.contents.vote,
            };
            (self.log).replace(&segment_name(header.sequence), &header.encode())?;
        }
        manifest.write(&self.folder)
    }

    /// The last entry in the base files, if they need no log and its term is known without one.
    fn last_saved(&self, found: &Scan, manifest: &Manifest) -> Option<EntryId> {
        let index = manifest.needed.end - 1;
        let is_alone = manifest.membership.is_none() && found.contents.vote.term == Term::MIN;
        let recorded = self.watermark.filter(|mark| mark.last.index == index);
        let recorded = recorded.filter(|mark| mark.is_exact || mark.committed == index);
        let checkpointed = recorded.map(|mark| mark.last);
        let checkpointed = checkpointed.or(is_alone.then_some(EntryId {
            term: Term::MIN,
            index,
        }));
        checkpointed.filter(|_| manifest.needed.is_empty())
    }

    /// No entry after this one can have been acknowledged. `None` if nothing shows where the log ended.
    fn last_acknowledged(&self, found: &Scan) -> Option<EntryId> {
        let exact = self.watermark.filter(|mark| mark.is_exact);
        found.last.or(exact.map(|mark| mark.last))
    }

    fn record_loss(&self, cause: Error, found: &Scan) -> Result<()> {
        let vote = found.contents.vote;
        let whole_term = self.watermark.map(|_| EntryId::end_of_term(vote.term));
        let Some(last) = self.last_acknowledged(found).or(whole_term) else {
            let advice = "the watermark is gone too, so this node cannot know how it has voted. \
                          Move its data folder away and start it on an empty one, and the other \
                          nodes fill it as a new member";
            return Err(advised(cause, advice));
        };
        let mark = self.watermark.unwrap_or_default();
        let lost = mark.lost.max(Some(last));
        WatermarkFile::new(self.folder.clone()).write_durably(Watermark { vote, lost, ..mark })?;
        tracing::warn!(
            "{cause}; this node gets what it lacks of shard {} from the others",
            self.number
        );
        Ok(())
    }

    fn refusal(&self, cause: Error, kept: EntryId, last: Option<EntryId>) -> Error {
        let advice = format!(
            "starting would lose {}. Put the file back, or make a new data folder from a backup with \
             `dolerite restore`, or give those commits up with `dolerite recover --data {} --accept-loss`",
            extent_of_loss(kept, last),
            self.data.path().display()
        );
        advised(cause, &advice)
    }

    /// The base files may be torn, or of unknown age, so only a snapshot or a backup can help.
    fn start_empty(&self, cause: Error, found: &Scan, on_loss: OnLoss) -> Result<()> {
        if on_loss != OnLoss::Refill {
            let advice = "the database files may be half written without it. Put the file back, or \
                          make a new data folder from a backup with `dolerite restore`";
            return Err(advised(cause, advice));
        }
        self.record_loss(cause, found)?;
        self.set_files_aside()?;
        let log_reset = LogReset {
            sequence: found.next_sequence,
            previous_term: Term::MIN,
            vote: found.contents.vote,
        };
        let mut manifest = Manifest::empty();
        manifest.log_reset = Some(log_reset);
        manifest.write(&self.folder)
    }

    fn set_files_aside(&self) -> Result<()> {
        let aside = self.folder.child(SET_ASIDE)?;
        // The manifest is copied and not moved, since a folder without one would pass for a new one.
        if let Ok(bytes) = (self.folder.open(manifest::NAME)).and_then(|file| file.read_all()) {
            aside.replace(&format!("{INTERNAL}{}", manifest::NAME), &bytes)?;
        }
        let databases = databases_folder(self.data, &self.folder, self.number)?;
        let staging = self.folder.child("staging")?;
        let links = self.names_in_other_shards()?;
        for name in databases.list()? {
            if !links.contains(&name) {
                databases.rename(&name, &aside, &name)?;
            }
        }
        for name in staging.list()? {
            staging.rename(&name, &aside, &format!("{INTERNAL}{name}"))?;
        }
        [aside, databases, staging]
            .iter()
            .try_for_each(Folder::sync)
    }

    /// Lists the other shards' base files, since a clean stop leaves links to them among shard 0's.
    fn names_in_other_shards(&self) -> Result<Vec<String>> {
        let shards = self.data.child("shards")?;
        let mut names = Vec::new();
        for name in shards.list()? {
            if self.number == 0 && matches!(name.parse(), Ok(1u32..)) {
                names.extend(shards.child(&name)?.child("databases")?.list()?);
            }
        }
        Ok(names)
    }
}

/// Removes the files that were set aside, once the shard is whole again. A file that nothing has replaced stays, since
/// it may never have been the server's.
pub(super) fn remove_replaced_files(shared: &Shared) -> Result<()> {
    if !shared.folder.contains(SET_ASIDE)? {
        return Ok(());
    }
    let aside = Folder::new(shared.folder.disk(), &shared.folder.path_of(SET_ASIDE));
    for name in aside.list()? {
        if name.starts_with(INTERNAL) || shared.databases.contains(&name)? {
            aside.remove(&name)?;
        }
    }
    Ok(())
}

/// The last entry before the damage, if that leaves all that `manifest` needs.
fn last_kept(found: &Scan, manifest: &Manifest) -> Option<EntryId> {
    let contents = &found.contents;
    let mut last = contents.segments.back()?.last_entry();
    // A committed entry is never voided, and those of a single node have term 0.
    while found.damage.is_some()
        && found.has_gap
        && last.term > Term::MIN
        && last.index > contents.committed.max(contents.indexes().start - 1)
    {
        last.index = last.index - 1;
        last.term = contents.term(last.index)?;
    }
    (last.index + 1 >= manifest.needed.end).then_some(last)
}

fn extent_of_loss(kept: EntryId, last: Option<EntryId>) -> String {
    let first = kept.index + 1;
    match last {
        Some(last) if last.index == first => format!("entry {first} of the log"),
        Some(last) => format!("entries {first} to {} of the log", last.index),
        None => format!("whatever the log held from entry {first} on"),
    }
}

fn advised(cause: Error, advice: &str) -> Error {
    let (path, offset, problem) = match cause {
        Error::Damaged {
            path,
            offset,
            problem,
        } => (path, offset, problem),
        Error::Io { path, cause, .. } => (path, 0, format!("it cannot be read: {cause}")),
        other => return other,
    };
    Error::damaged(path, offset, format!("{problem}; {advice}"))
}
