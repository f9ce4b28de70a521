//! What a damaged copy of a database asks of a good one, and the answer.
//!
//! Nothing in an answer is trusted. A page counts only if it has the hash that the asker expects, and a list of
//! hashes only if it adds up to the asker's checksum.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{CommitNumber, Database, Result};

/// One reply has at most this many bytes of pages or of hashes.
pub(super) const BATCH_SIZE: usize = 4 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RepairRequest {
    /// The asker's newest commit. A reply from this commit or a later one is sure to be of use.
    pub commit: CommitNumber,
    pub(super) wanted: RepairItem,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum RepairItem {
    Pages(Vec<u32>),
    /// The hashes of the pages that follow this page.
    HashesAfter(u32),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RepairReply {
    /// The commit that the reply shows. The asker can use the reply once it has come as far.
    pub commit: CommitNumber,
    /// Pages that are damaged in the answering copy too are left out.
    pub(super) pages: Vec<(u32, Bytes)>,
    pub(super) hashes: Vec<u64>,
}

impl RepairRequest {
    /// Answers from the newest durable commit of another copy of the database.
    pub fn answer(&self, database: &Arc<Database>) -> Result<RepairReply> {
        let mut reader = database.reader_in(None)?;
        reader.pin()?;
        let view = reader.view();
        let mut reply = RepairReply::default();
        view.file.check_hashes()?;
        reply.commit = view.commit;
        match &self.wanted {
            RepairItem::Pages(numbers) => {
                let within = numbers
                    .iter()
                    .filter(|number| (1..=view.page_count).contains(number));
                let copy =
                    |&number| Some((number, Bytes::copy_from_slice(reader.page(number).ok()?)));
                let limit = BATCH_SIZE / view.page_size.max(512) as usize;
                reply.pages = within.take(limit).filter_map(copy).collect();
            }
            RepairItem::HashesAfter(count) => {
                let below = (*count..view.page_count).take(BATCH_SIZE / 8);
                reply.hashes = below.map(|below| reader.hash_in(view, below + 1)).collect();
            }
        }
        Ok(reply)
    }
}
