//! The commits to one database that share a sync, and how they become changes in log entries.

use std::ops::Range;
use std::sync::Arc;

use crate::database::CommitView;
use crate::entry::{Action, Change, Fragment, PayloadBuilder};
use crate::state::ZEROS;
use crate::{
    Check, CommitId, Database, FileId, LogIndex, Reader, Receipt, RequestId, State, WriteSet, delta,
};

/// How many bytes of deltas one fragment holds, give or take a page.
const FRAGMENT_SIZE: usize = 1 << 20;
/// How many bytes of pages are read for one fragment, so that a large commit with few changes does not delay others.
const FRAGMENT_EFFORT: usize = 16 << 20;

pub(crate) struct CommitGroup {
    /// The database before the group's commits, and after them.
    pub parent: Arc<CommitView>,
    pub view: Arc<CommitView>,
    pub operation: Operation,
    pub receipt: Receipt,
}

pub(crate) enum Operation {
    Pages {
        /// Each written page is listed once. Some may lie past the final size.
        pages: Vec<u32>,
        /// The smallest size that the file has had during the group. Pages past it were cut off, and read as zeros.
        min_page_count: u32,
        /// The ids of the forwarded requests that made these commits, by which their senders find them in the log.
        requests: Vec<RequestId>,
    },
    Create(State),
    /// Replaces the whole file, as an import or `VACUUM` does.
    Install(State),
    Drop,
}

impl Operation {
    pub fn pages(parent: &CommitView) -> Self {
        Self::Pages {
            pages: Vec::new(),
            min_page_count: parent.page_count,
            requests: Vec::new(),
        }
    }
}

impl CommitGroup {
    /// Whether later commits may join the group until it is taken for the log. Only ordinary writes of pages share a
    /// group. One that creates, replaces or drops the database, or is a step of its move to another shard, stays alone.
    pub fn is_open(&self) -> bool {
        matches!(self.operation, Operation::Pages { .. })
            && self.view.ownership == self.parent.ownership
    }

    pub fn pages(&self) -> Option<&[u32]> {
        match &self.operation {
            Operation::Pages { pages, .. } => Some(pages),
            _ => None,
        }
    }

    pub fn size(&self) -> u64 {
        self.pages().map_or(0, <[u32]>::len) as u64 * u64::from(self.view.page_size)
    }

    /// The file, written beforehand, that becomes the base file if the group creates or replaces the database.
    pub fn new_file(&self) -> Option<FileId> {
        matches!(self.operation, Operation::Create(_) | Operation::Install(_))
            .then_some(self.view.file.id)
    }

    pub fn add(&mut self, write_set: WriteSet, request: Option<RequestId>) {
        let Operation::Pages {
            pages,
            min_page_count,
            requests,
        } = &mut self.operation
        else {
            unreachable!("only an open group takes write sets");
        };
        *min_page_count = write_set.min_page_count().min(*min_page_count);
        requests.extend(request);
        let CommitView { table, commit, .. } = &*self.view;
        table.link(*commit, write_set.into_pages(), pages);
    }
}

/// A group that takes no more commits, on its way into the log, one fragment at a time.
pub(crate) struct Encoder {
    pub database: Arc<Database>,
    pub group: CommitGroup,
    /// The state that the group leads to. Its hashes are final once `is_done` is set.
    pub state: State,
    /// The log entries of the first and the latest fragment.
    pub first_index: LogIndex,
    pub last_index: LogIndex,
    pub is_done: bool,
    parent_id: CommitId,
    /// Whether a new file's bytes go into the log, as followers and backups need. If not, only its name does.
    logs_file: bool,
    /// This reader pins the parent commit, against which pages are compared.
    reader: Reader,
    /// The pages that the group has cut off, and whose hashes have yet to be taken out of the checksum.
    cut_off: Range<u32>,
    pages_done: usize,
    fragments_done: u32,
}

impl Encoder {
    pub fn new(database: Arc<Database>, mut group: CommitGroup, parent: State) -> Self {
        assert_eq!(
            group.parent.commit, parent.commit,
            "invariant 2: commits reach the log in order"
        );
        // The group is on its way to the log, so a later waiter need not ask for that.
        group.receipt.mark_requested();
        if let Operation::Pages { pages, .. } = &mut group.operation {
            // With sorted pages the same commits make the same entries, which lets a simulation be repeated.
            pages.sort_unstable();
        }
        let mut reader = database.background_reader();
        reader.pin().expect("no group follows a drop");
        let (hashes, cut_off) = match &group.operation {
            Operation::Pages { min_page_count, .. } => (parent, *min_page_count..parent.page_count),
            Operation::Create(state) | Operation::Install(state) => (*state, 0..0),
            Operation::Drop => (parent, 0..0),
        };
        let state = State {
            commit: group.view.commit,
            commit_id: database.shared.new_id(),
            page_size: group.view.page_size,
            page_count: group.view.page_count,
            ownership: group.view.ownership,
            ..hashes
        };
        Self {
            logs_file: group.new_file().is_some() && database.shared.backup.logs_whole_files(),
            database,
            group,
            state,
            first_index: LogIndex::MIN,
            last_index: LogIndex::MIN,
            is_done: false,
            parent_id: parent.commit_id,
            reader,
            cut_off,
            pages_done: 0,
            fragments_done: 0,
        }
    }

    /// Adds the next fragment to `payload`, which will be the log entry `index`.
    pub fn encode_fragment(
        &mut self,
        payload: &mut PayloadBuilder,
        index: LogIndex,
        deltas: &mut Vec<u8>,
    ) {
        deltas.clear();
        let offset = self.pages_done as u64 * u64::from(self.state.page_size);
        let is_chunk = self.copy_chunk(deltas);
        self.is_done = !is_chunk && self.encode_deltas(deltas);
        if self.is_done {
            self.reader.release();
        }
        let parent = self.parent_id;
        let state = self.state;
        let file = self.group.view.file.id;
        let action = match &self.group.operation {
            _ if is_chunk => Action::Chunk {
                file,
                sequence: self.fragments_done,
                offset,
                bytes: deltas,
            },
            Operation::Pages { min_page_count, .. } => Action::Pages(Fragment {
                parent,
                state,
                min_page_count: *min_page_count,
                sequence: self.fragments_done,
                is_last: self.is_done,
                deltas,
            }),
            Operation::Create(_) => {
                let name = self.database.name();
                Action::Create { name, file, state }
            }
            Operation::Install(_) => Action::Install {
                parent,
                file,
                state,
            },
            Operation::Drop => Action::Drop,
        };
        let requests = match &self.group.operation {
            Operation::Pages { requests, .. } if self.is_done => &requests[..],
            _ => &[],
        };
        let database = self.database.copy_id();
        payload.add(&Change { database, action }, requests);
        if self.fragments_done == 0 {
            self.first_index = index;
        }
        self.last_index = index;
        self.fragments_done += 1;
    }

    /// Copies the next pages of a new file that the log must carry. Returns whether there were any.
    fn copy_chunk(&mut self, bytes: &mut Vec<u8>) -> bool {
        let view = &self.group.view;
        if !self.logs_file {
            return false;
        }
        while bytes.len() < FRAGMENT_SIZE && self.pages_done < view.page_count as usize {
            self.pages_done += 1;
            bytes.extend_from_slice(written_page(&self.reader, view, self.pages_done as u32));
        }
        !bytes.is_empty()
    }

    /// Encodes about one fragment's worth of deltas, and returns whether they were the last.
    fn encode_deltas(&mut self, deltas: &mut Vec<u8>) -> bool {
        let CommitGroup { parent, view, .. } = &self.group;
        let Operation::Pages {
            pages,
            min_page_count,
            ..
        } = &self.group.operation
        else {
            return true;
        };
        let reader = &self.reader;
        let state = &mut self.state;
        for _ in 0..FRAGMENT_EFFORT / view.page_size.max(512) as usize {
            if let Some(below) = self.cut_off.next() {
                state.checksum ^= reader.hash_in(parent, below + 1);
                if below == 0 {
                    state.first_page_hash = 0;
                }
                continue;
            }
            let Some(&number) = pages.get(self.pages_done) else {
                return true;
            };
            if deltas.len() >= FRAGMENT_SIZE {
                break;
            }
            self.pages_done += 1;
            if number > view.page_count {
                continue;
            }
            let new = written_page(reader, view, number);
            let new_hash = reader.hash_in(view, number);
            let start = deltas.len();
            let mut encode = |old: &[u8]| delta::encode(deltas, number, new_hash, old, new);
            let mut old_hash = 0;
            if number > *min_page_count {
                encode(&ZEROS[..new.len()]);
            } else {
                old_hash = reader.hash_in(parent, number);
                if !reader.compare_with(parent, number, encode) {
                    // The old page is damaged here. Other copies have the true one, which may differ anywhere.
                    deltas.truncate(start);
                    delta::encode_whole(deltas, number, new_hash, new);
                }
            }
            state.checksum ^= old_hash ^ new_hash;
            if number == 1 {
                state.first_page_hash = new_hash;
            }
        }
        false
    }
}

/// Reads a page that the group has written. If the page comes back wrong from a scratch or staged file, there is no
/// other copy, and part of the group may be in the log. Stopping the node loses only this group, which has not been
/// acknowledged.
fn written_page<'a>(reader: &'a Reader, view: &'a CommitView, number: u32) -> &'a [u8] {
    (reader.page_in(view, number, Check::Now)).unwrap_or_else(|error| {
        panic!("the disk has not kept a commit until it was logged: {error}")
    })
}
