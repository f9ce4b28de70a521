//! Reads changes back from the log, and applies them to pages.

use std::ops::Range;

use hashbrown::HashMap;

use crate::codec::{Decoded, Malformed};
use crate::delta::Delta;
use crate::entry::{Action, Change, Part, Payload};
use crate::log::{EntryKind, Log};
use crate::{CopyId, Error, LogIndex, Result, Sequential, State};

/// Why a change could not be applied.
pub(crate) enum Fault {
    /// The entry is intact, but does not fit what came before it.
    Entry(&'static str),
    Other(Error),
}

impl Fault {
    pub fn in_entry(self, log: &Log, index: LogIndex) -> Error {
        match self {
            Self::Entry(problem) => log.damaged(index, problem),
            Self::Other(error) => error,
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Malformed> for Fault {
    fn from(_: Malformed) -> Self {
        Self::Entry("cannot be decoded")
    }
}

impl From<bytes::TryGetError> for Fault {
    fn from(error: bytes::TryGetError) -> Self {
        Malformed::from(error).into()
    }
}

pub(crate) const UNFOLLOWED: Fault = Fault::Entry("does not follow its database's previous commit");

pub(crate) type Applied = std::result::Result<(), Fault>;

/// Calls `visit` with each change in the entry `index`.
pub(crate) fn read_entry(
    log: &Log,
    index: LogIndex,
    mut visit: impl FnMut(&Change<'_>) -> Applied,
) -> Result<()> {
    let entry = log.read(index)?;
    if entry.kind != EntryKind::Changes {
        return Ok(());
    }
    let visited = Payload::decode(&entry.payload)
        .map_err(Fault::from)
        .and_then(|payload| payload.changes.iter().try_for_each(&mut visit));
    visited.map_err(|fault| fault.in_entry(log, index))
}

/// Calls `visit` with the index and content of each change, in order. The parts of a large commit are
/// held back until its last, and are left out if that never comes.
pub(crate) fn read_whole_commits(
    log: &Log,
    indexes: Range<LogIndex>,
    mut visit: impl FnMut(LogIndex, &Change<'_>) -> Applied,
) -> Result<()> {
    let mut held_back: HashMap<CopyId, Vec<LogIndex>> = HashMap::new();
    for index in indexes.start.up_to(indexes.end) {
        read_entry(log, index, |change| {
            let Action::Pages(part) = &change.action else {
                return visit(index, change);
            };
            let mut earlier = held_back.remove(&change.database).unwrap_or_default();
            if part.sequence == 0 {
                earlier.clear();
            } else if earlier.len() != part.sequence as usize {
                // It began before `indexes`, so a checkpoint has saved it.
                return Ok(());
            }
            if !part.is_last {
                earlier.push(index);
                held_back.insert(change.database, earlier);
                return Ok(());
            }
            for index in earlier {
                read_entry(log, index, |other| {
                    match other.database == change.database {
                        true => visit(index, other),
                        false => Ok(()),
                    }
                })?;
            }
            visit(index, change)
        })?;
    }
    Ok(())
}

/// Pages that deltas can be applied to.
pub(crate) trait Pages {
    /// Cuts the pages down to `lowest`, then adds zeros up to `state`'s size.
    fn resize(&mut self, lowest: u32, state: &State) -> Result<()>;
    /// Their size and count.
    fn shape(&self) -> (u32, u32);
    fn read(&self, number: u32, page: &mut [u8]) -> Result<()>;
    /// `hash` is what the page must hash to if no later delta touches it (invariant 3).
    fn write(&mut self, number: u32, page: &[u8], hash: u64) -> Result<()>;
}

/// Applies `part` to pages that are at `state`, which moves on with the last part.
pub(crate) fn apply(pages: &mut impl Pages, state: &mut State, part: &Part<'_>) -> Applied {
    check_follows(state, pages.shape(), part)?;
    if part.sequence == 0 {
        pages.resize(part.lowest, &part.state)?;
    }
    let mut page = vec![0; part.state.page_size as usize];
    let mut deltas = part.deltas;
    while !deltas.is_empty() {
        let delta = next_delta(&mut deltas, &part.state)?;
        pages.read(delta.number, &mut page)?;
        delta.apply(&mut page);
        pages.write(delta.number, &page, delta.hash)?;
    }
    if part.is_last {
        *state = part.state;
    }
    Ok(())
}

/// `shape` is the size and count of the pages, which the commit's first part has set for the others.
pub(crate) fn check_follows(state: &State, shape: (u32, u32), part: &Part<'_>) -> Applied {
    let State {
        page_size,
        page_count,
        ..
    } = part.state;
    let keeps_shape = shape.1 == page_count && (shape.0 == page_size || page_count == 0);
    if part.lowest > page_count || part.sequence > 0 && !keeps_shape {
        return Err(Fault::Entry("contradicts itself about its database's size"));
    }
    let keeps_page_size = state.page_size == part.state.page_size || part.lowest == 0;
    if part.parent != state.stamp || part.lowest > state.page_count || !keeps_page_size {
        return Err(UNFOLLOWED);
    }
    Ok(())
}

pub(crate) fn next_delta<'a>(deltas: &mut &'a [u8], state: &State) -> Decoded<Delta<'a>> {
    let delta = Delta::decode(deltas, state.page_size)?;
    let is_within = (1..=state.page_count).contains(&delta.number);
    is_within.then_some(delta).ok_or(Malformed)
}
