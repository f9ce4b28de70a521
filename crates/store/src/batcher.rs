//! Group commit: turns what the databases have committed into the payloads of log entries.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use dolerite_platform::clock;
use hashbrown::HashMap;

use crate::commit_group::Encoder;
use crate::commit_queue::CommitQueue;
use crate::entry::PayloadBuilder;
use crate::log::KEPT_BUFFER;
use crate::{CopyId, Database, LogIndex, State};

/// An entry is closed once it holds this many bytes, so that none is much more than twice as large.
const ENTRY_SIZE: usize = 1 << 20;
const ENTRIES_PER_BATCH: usize = 4;

#[derive(Default)]
pub(crate) struct Batcher {
    queue: VecDeque<Arc<Database>>,
    /// The commit groups of which only some fragments have been encoded.
    unfinished: VecDeque<Encoder>,
    /// The number, size and checksum of each database's newest commit group that is encoded but not published.
    unpublished: HashMap<CopyId, State>,
    payload: PayloadBuilder,
    deltas: Vec<u8>,
}

impl Batcher {
    /// Takes over the databases that have been queued since the last call.
    pub fn fill_from(&mut self, queue: &CommitQueue) {
        self.queue.extend(queue.take());
    }

    /// Takes back the encoders of a batch that is on its way, and returns those whose commit groups it completes.
    pub fn keep_unfinished(&mut self, mut encoders: Vec<Encoder>) -> Vec<Encoder> {
        self.unfinished
            .extend(encoders.extract_if(.., |encoder| !encoder.is_done));
        encoders
    }

    /// Makes the database's next commit group follow this one, although it is not durable yet.
    pub fn mark_proposed(&mut self, encoder: &Encoder) {
        self.unpublished
            .insert(encoder.database.copy_id(), encoder.state);
    }

    pub fn mark_published(&mut self, encoder: &Encoder) {
        let id = encoder.database.copy_id();
        if self.unpublished.get(&id) == Some(&encoder.state) {
            self.unpublished.remove(&id);
        }
    }

    /// The first entry that has a fragment of an unfinished commit group.
    pub fn first_unfinished(&self) -> Option<LogIndex> {
        self.unfinished.iter().map(|it| it.first_index).min()
    }

    /// Gives up the queued databases and the unfinished commit groups.
    pub fn into_work(self) -> (VecDeque<Arc<Database>>, VecDeque<Encoder>) {
        (self.queue, self.unfinished)
    }

    pub fn has_work(&self) -> bool {
        !self.queue.is_empty() || !self.unfinished.is_empty()
    }

    /// Encodes the next entries. Each database adds one fragment at most, so that a large commit does not hold up small
    /// ones. The caller puts back the encoders that are not done.
    pub fn next_batch(&mut self, first_index: LogIndex) -> (Vec<Bytes>, Vec<Encoder>) {
        let mut payloads = Vec::new();
        let mut encoders = Vec::new();
        let busy = Vec::from_iter(self.unfinished.iter().map(|one| one.database.copy_id()));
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
            encoder.encode_fragment(&mut self.payload, index, &mut self.deltas);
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
        let micros = clock::unix_time().as_micros() as u64;
        self.payload.finish(micros).into()
    }
}
