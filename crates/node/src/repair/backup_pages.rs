//! The backup as a source of good pages. The database is rebuilt at its present commit, as for `BEGIN AS OF`.

use std::sync::Arc;

use dolerite_archive::{Backup, DatabaseRef, HistoryReader, HistorySource, Point};
use dolerite_store::history::PastState;
use dolerite_store::{Database, RepairReply, RepairRequest, RepairSource};

pub(super) struct BackupPages {
    reader: Arc<HistoryReader>,
    source: HistorySource,
    /// The database is rebuilt for the first request, and kept for the others.
    rebuilt: Option<Arc<PastState>>,
}

impl BackupPages {
    pub fn new(reader: Arc<HistoryReader>, backup: Arc<Backup>) -> Self {
        Self {
            reader,
            source: HistorySource::Local(backup),
            rebuilt: None,
        }
    }
}

impl RepairSource for BackupPages {
    fn name(&self) -> String {
        "the backup".to_owned()
    }

    fn fetch(
        &mut self,
        database: &Arc<Database>,
        request: &RepairRequest,
    ) -> Result<RepairReply, String> {
        let rebuilt = match &mut self.rebuilt {
            Some(rebuilt) => rebuilt,
            empty => {
                let database = DatabaseRef::Present(database.clone());
                let point = Point::Commit(request.commit);
                let state = self.reader.state_at(&self.source, &database, point);
                empty.insert(state.map_err(|error| error.to_string())?)
            }
        };
        let reply = request.answer(rebuilt.database());
        reply.map_err(|error| error.to_string())
    }
}
