//! Applies the fragments of a commit to a copy's pages, after checking that they follow the copy's state (invariant 2).

use crate::codec::Malformed;
use crate::delta::Delta;
use crate::entry::Fragment;
use crate::{Error, Result, State};

/// Why a change could not be applied.
pub(crate) enum ReplayError {
    /// The entry is intact, but does not fit what came before it.
    Entry(&'static str),
    Other(Error),
}

impl ReplayError {
    /// `damaged` makes the error for an entry that does not fit, since only the caller knows where that came from.
    pub fn into_error(self, damaged: impl FnOnce(&str) -> Error) -> Error {
        match self {
            Self::Entry(problem) => damaged(problem),
            Self::Other(error) => error,
        }
    }
}

impl From<Error> for ReplayError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Malformed> for ReplayError {
    fn from(_: Malformed) -> Self {
        Self::Entry("cannot be decoded")
    }
}

impl From<bytes::TryGetError> for ReplayError {
    fn from(error: bytes::TryGetError) -> Self {
        Malformed::from(error).into()
    }
}

pub(crate) const DOES_NOT_FOLLOW: ReplayError =
    ReplayError::Entry("does not follow its database's previous commit");

pub(crate) type ReplayResult<T = ()> = std::result::Result<T, ReplayError>;

/// Pages that deltas can be applied to.
pub(crate) trait Pages {
    /// Cuts the pages down to `min_page_count`, then adds zeros up to `state`'s size.
    fn resize(&mut self, min_page_count: u32, state: &State) -> Result<()>;
    /// Applies a delta. The page has the delta's hash afterwards only if no later delta touches it (invariant 3).
    fn patch(&mut self, delta: &Delta<'_>) -> Result<()>;
    /// Returns the page size and the page count, or `None` for a mere selection of pages.
    fn shape(&self) -> Option<(u32, u32)> {
        None
    }
}

/// Applies `fragment` to pages that are at `state`, which moves on with the last fragment.
pub(crate) fn apply(
    pages: &mut impl Pages,
    state: &mut State,
    fragment: &Fragment<'_>,
) -> ReplayResult {
    check_follows(state, pages.shape(), fragment)?;
    apply_unchecked(pages, fragment)?;
    if fragment.is_last {
        *state = fragment.state;
    }
    Ok(())
}

/// Applies `fragment` to pages whose state is not known. The caller checks their hashes afterwards.
pub(crate) fn apply_unchecked(pages: &mut impl Pages, fragment: &Fragment<'_>) -> ReplayResult {
    if fragment.sequence == 0 {
        pages.resize(fragment.min_page_count, &fragment.state)?;
    }
    for delta in fragment.deltas() {
        pages.patch(&delta?)?;
    }
    Ok(())
}

/// Checks that `fragment` continues `state`. `shape` is the copy's, which the commit's first fragment has set for the others.
fn check_follows(
    state: &State,
    shape: Option<(u32, u32)>,
    fragment: &Fragment<'_>,
) -> ReplayResult {
    let page_count = fragment.state.page_count;
    let keeps_shape = shape.is_none_or(|(size, count)| {
        count == page_count && (size == fragment.state.page_size || count == 0)
    });
    if fragment.min_page_count > page_count || fragment.sequence > 0 && !keeps_shape {
        return Err(ReplayError::Entry(
            "contradicts itself about its database's size",
        ));
    }
    let keeps_page_size =
        state.page_size == fragment.state.page_size || fragment.min_page_count == 0;
    if fragment.parent != state.commit_id
        || fragment.min_page_count > state.page_count
        || !keeps_page_size
    {
        return Err(DOES_NOT_FOLLOW);
    }
    Ok(())
}
