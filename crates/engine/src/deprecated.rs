//! Old names, until their callers have moved.

use crate::*;
use std::sync::Arc;

impl Session {
    #[deprecated = "use loop_index"]
    pub fn lane(&self) -> usize {
        self.loop_index()
    }
    #[deprecated = "use restore_session_state"]
    pub fn unpack(&mut self, state: &SessionState) {
        self.restore_session_state(state)
    }
    #[deprecated = "use report_row_ids"]
    pub fn tell_row_ids(&mut self) {
        self.report_row_ids()
    }
    #[deprecated = "use apply_remote_rollback"]
    pub fn note_rollback_elsewhere(&mut self) {
        self.apply_remote_rollback()
    }
    #[deprecated = "use has_temp_objects"]
    pub fn has_own_objects(&mut self) -> bool {
        self.has_temp_objects()
    }
    #[deprecated = "use apply_client_limits"]
    pub fn serve_client(&mut self) {
        self.apply_client_limits()
    }
    #[deprecated = "use clear_cancel"]
    pub fn forget_cancel(&self) {
        self.clear_cancel()
    }
}

impl Engine {
    #[deprecated = "use loop_count"]
    pub fn lanes(&self) -> usize {
        self.loop_count()
    }
    #[deprecated = "use for_shard"]
    pub fn beside(&self, shard: Arc<dolerite_store::Shard>) -> Self {
        self.for_shard(shard)
    }
}

impl SchemaVersion {
    #[deprecated = "use for_remote"]
    pub fn abroad(self, term: u64) -> Self {
        self.for_remote(term)
    }
}

impl Limits {
    #[deprecated = "use memory_reservation"]
    pub fn claim(&self) -> MemoryReservation {
        self.memory_reservation()
    }
}

impl MemoryReservation {
    #[deprecated = "use try_resize"]
    pub fn cover(&mut self, bytes: usize) -> Result<()> {
        self.try_resize(bytes)
    }
    #[deprecated = "use resize"]
    pub fn note(&mut self, bytes: usize) {
        self.resize(bytes)
    }
}

impl Control {
    #[deprecated = "use watch_hangup"]
    pub fn watch_for(&self, hangup: Arc<std::sync::atomic::AtomicBool>) {
        self.watch_hangup(hangup)
    }
    #[deprecated = "use clear_cancel"]
    pub fn forget_cancel(&self) {
        self.clear_cancel()
    }
}

impl Receipt {
    #[deprecated = "use remote"]
    pub fn from_elsewhere() -> (Self, impl FnOnce(Result<()>) + Send) {
        Self::remote()
    }
}
