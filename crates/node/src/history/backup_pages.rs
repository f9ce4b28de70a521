//! The backup as a source of good pages: the database is rebuilt as it is now, as time travel would.

use std::sync::Arc;

use dolerite_archive::{Backup, Point, Provenance, Subject};
use dolerite_store::history::Past;
use dolerite_store::{Database, RepairReply, RepairRequest, RepairSource};

use super::History;

pub(crate) struct BackupPages {
    history: Arc<History>,
    backup: Arc<Backup>,
    /// Made for the first request, and kept for the others.
    past: Option<Arc<Past>>,
}

impl BackupPages {
    pub fn new(history: Arc<History>, backup: Arc<Backup>) -> Self {
        let past = None;
        Self {
            history,
            backup,
            past,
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
        let past = match &mut self.past {
            Some(past) => past,
            none => {
                let (provenance, subject) = (
                    Provenance::Here(self.backup.clone()),
                    Subject::Present(database.clone()),
                );
                let visited = (self.history.time_machine).visit(
                    &provenance,
                    &subject,
                    Point::Commit(request.commit),
                );
                none.insert(visited.map_err(|error| error.to_string())?)
            }
        };
        request
            .answer(past.database())
            .map_err(|error| error.to_string())
    }
}
