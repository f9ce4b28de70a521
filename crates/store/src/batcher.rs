//! Group commit: turns what the databases have committed into the payloads of log entries.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use dolerite_platform::clock;

use bytes::Bytes;
use hashbrown::HashMap;

use crate::commit_group::Encoder;
use crate::entry::PayloadBuilder;
use crate::log::KEPT_BUFFER;
use crate::{CopyId, Database, LogIndex, State};

/// An entry is closed once it holds this many bytes, so that none is much more than twice as large.
const ENTRY_SIZE: usize = 1 << 20;
const ENTRIES_PER_BATCH: usize = 4;

#[derive(Default)]
pub(crate) struct Batcher {
    pub queue: VecDeque<Arc<Database>>,
    /// The commit groups of which only some parts have been encoded.
    pub unfinished: VecDeque<Encoder>,
    /// The state of each database's newest commit group that is encoded but not published.
    pub unpublished: HashMap<CopyId, State>,
    payload: PayloadBuilder,
    deltas: Vec<u8>,
}

impl Batcher {
    pub fn has_work(&self) -> bool {
        !self.queue.is_empty() || !self.unfinished.is_empty()
    }

    /// Encodes the next entries. Each database adds one part at most, so that a large commit does not hold up small
    /// ones. The caller puts back the encoders that are not done.
    pub fn next_batch(&mut self, first_index: LogIndex) -> (Vec<Bytes>, Vec<Encoder>) {
        let (mut payloads, mut encoders) = (Vec::new(), Vec::new());
        let busy = self
            .unfinished
            .iter()
            .map(|encoder| encoder.database.copy_id());
        let busy: Vec<CopyId> = busy.collect();
        let mut resumed = self.unfinished.len().min(ENTRIES_PER_BATCH / 2);
        let mut queued = self.queue.len();
        while payloads.len() < ENTRIES_PER_BATCH && resumed + queued > 0 {
            let encoder = if resumed > 0 {
                resumed -= 1;
                self.unfinished.pop_front()
            } else {
                queued -= 1;
                self.start_next_group(&busy)
            };
            let Some(mut encoder) = encoder else { continue };
            let index = first_index + payloads.len() as u64;
            encoder.encode_part(&mut self.payload, index, &mut self.deltas);
            encoders.push(encoder);
            if self.payload.size() >= ENTRY_SIZE {
                payloads.push(self.finish_payload());
            }
        }
        if self.payload.size() > 0 {
            payloads.push(self.finish_payload());
        }
        self.deltas.clear();
        self.deltas.shrink_to(KEPT_BUFFER);
        (payloads, encoders)
    }

    fn start_next_group(&mut self, busy: &[CopyId]) -> Option<Encoder> {
        let database = self.queue.pop_front()?;
        let (group, stays_queued) = match busy.contains(&database.copy_id()) {
            true => (None, true),
            false => database.publisher().take_group(),
        };
        if stays_queued {
            self.queue.push_back(database.clone());
        }
        let (group, durable) = group?;
        let parent = self.unpublished.get(&database.copy_id()).copied();
        Some(Encoder::new(database, group, parent.unwrap_or(durable)))
    }

    fn finish_payload(&mut self) -> Bytes {
        let since_epoch = clock::wall_time()
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        self.payload.finish(since_epoch.as_micros() as u64).into()
    }
}
