//! What identifies a database at one commit, and the page hashes that it sums.

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::codec::{COUNT_LIMIT, Decoded, Malformed, PutNumber, take_number};
use crate::{CommitId, CommitNumber, CopyId, DatabaseId};

pub(crate) const MAX_PAGE_SIZE: usize = 65_536;
pub(crate) static ZEROS: [u8; MAX_PAGE_SIZE + crate::pages::OVERREAD] = [0; _];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct State {
    pub commit: CommitNumber,
    /// The name by which the next commit refers to this one.
    pub commit_id: CommitId,
    /// The page size means nothing while there are no pages.
    pub page_size: u32,
    pub page_count: u32,
    /// The XOR of every page's hash.
    pub checksum: u64,
    pub first_page_hash: u64,
    /// How many times the database had moved between shards when this copy was made.
    pub placement_epoch: u32,
    pub ownership: Ownership,
}

/// Whether a shard's copy of a database is the one that clients use (invariant 10).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ownership {
    #[default]
    Owned,
    /// The copy is being filled from another shard, and its pages may be of different commits.
    Arriving,
    /// The copy has had its last commit, and clients must look for the database elsewhere.
    Departed,
}

impl State {
    pub fn file_size(&self) -> u64 {
        u64::from(self.page_size) * u64::from(self.page_count)
    }

    pub(crate) fn has_same_pages(&self, other: &Self) -> bool {
        self.page_count == other.page_count && self.checksum == other.checksum
    }

    /// Whether a state that was read from a disk or a peer is possible.
    pub fn is_valid(&self) -> bool {
        let page_size = self.page_size as usize;
        let has_shape =
            is_page_size(page_size) || self.page_count == 0 && page_size <= MAX_PAGE_SIZE;
        has_shape && u64::from(self.commit) < COUNT_LIMIT
    }

    /// The id that the copy `id` shares with the same database's copies in other shards.
    pub fn database_id(&self, id: CopyId) -> DatabaseId {
        crate::numbers::database_id(id, self.placement_epoch)
    }

    pub(crate) fn encode(&self, output: &mut impl BufMut) {
        output.put_number(self.commit);
        output.put_number(self.commit_id);
        output.put_u32_le(self.page_size);
        output.put_u32_le(self.page_count);
        output.put_u64_le(self.checksum);
        output.put_u64_le(self.first_page_hash);
        output.put_u32_le(self.placement_epoch);
        output.put_u8(self.ownership as u8);
    }

    pub(crate) fn decode(input: &mut &[u8]) -> Decoded<Self> {
        let state = Self {
            commit: take_number(input)?,
            commit_id: take_number(input)?,
            page_size: input.try_get_u32_le()?,
            page_count: input.try_get_u32_le()?,
            checksum: input.try_get_u64_le()?,
            first_page_hash: input.try_get_u64_le()?,
            placement_epoch: input.try_get_u32_le()?,
            ownership: match input.try_get_u8()? {
                0 => Ownership::Owned,
                1 => Ownership::Arriving,
                2 => Ownership::Departed,
                _ => return Err(Malformed),
            },
        };
        state.is_valid().then_some(state).ok_or(Malformed)
    }
}

pub(crate) fn is_page_size(size: usize) -> bool {
    size.is_power_of_two() && (512..=MAX_PAGE_SIZE).contains(&size)
}

/// Pages are numbered from 1.
pub(crate) fn page_offset(number: u32, page_size: u32) -> u64 {
    u64::from(number - 1) * u64::from(page_size)
}

/// A page of zeros hashes to zero, so a hole adds nothing to the checksum (invariant 4).
pub(crate) fn page_hash(number: u32, page: &[u8]) -> u64 {
    if page == &ZEROS[..page.len()] {
        return 0;
    }
    XxHash3_64::oneshot_with_seed(number.into(), &XxHash3_64::oneshot(page).to_le_bytes())
}
