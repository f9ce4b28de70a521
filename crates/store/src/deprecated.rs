//! Forwarders for callers that have yet to move to the new interfaces.

use crate::*;
use bytes::Bytes;
use std::{collections::BTreeMap, path::Path, sync::Arc, task::Waker};
#[deprecated = "use RaftSnapshot"]
pub type Snapshot = RaftSnapshot;
#[deprecated = "use ReceivedRaftSnapshot"]
pub type ReceivedSnapshot = ReceivedRaftSnapshot;
#[deprecated = "use RaftSnapshotReceiver"]
pub type SnapshotReceiver = RaftSnapshotReceiver;
#[deprecated = "use RaftSnapshotMetadata"]
pub type Position = RaftSnapshotMetadata;
#[deprecated = "use HealthReport"]
pub type Condition = HealthReport;
#[deprecated = "use PublishedCommit<'a>"]
pub type Applied<'a> = PublishedCommit<'a>;
pub mod meters {
    #[deprecated = "use metrics::Histogram"]
    pub type Histogram = crate::metrics::Histogram;
    #[deprecated = "use metrics::Distribution"]
    pub type Distribution = crate::metrics::Distribution;
    #[deprecated = "use metrics::LogMetrics"]
    pub type Meters = crate::metrics::LogMetrics;
}
impl Shard {
    #[deprecated = "use data_folder().member_records"]
    pub fn seats(&self) -> Result<BTreeMap<u32, MemberRecord>> {
        self.data_folder().member_records()
    }
    #[deprecated = "use data_folder().write_member_record"]
    pub fn record_seat(&self, number: u32, seat: MemberRecord) -> Result<()> {
        self.data_folder().write_member_record(number, seat)
    }
    #[deprecated = "use data_folder().open_shard"]
    pub fn open_neighbour(&self, number: u32) -> Result<Shard> {
        self.data_folder().open_shard(number)
    }
    #[deprecated = "use data_folder().erase_shard"]
    pub fn erase_neighbour(&self, number: u32) -> Result<()> {
        self.data_folder().erase_shard(number)
    }
    #[deprecated = "use backup().archived"]
    pub fn archived(&self) -> LogIndex {
        self.backup().archived()
    }
    #[deprecated = "use backup().set_archived"]
    pub fn set_archived(&self, index: LogIndex) {
        self.backup().set_archived(index)
    }
    #[deprecated = "use backup().request_upload"]
    pub fn hurry_archive(&self) {
        self.backup().request_upload()
    }
    #[deprecated = "use backup().on_upload_request"]
    pub fn on_hurry_archive(&self, f: impl Fn() + Send + Sync + 'static) {
        self.backup().on_upload_request(f)
    }
    #[deprecated = "use backup().log_whole_files"]
    pub fn log_whole_files(&self) {
        self.backup().log_whole_files()
    }
    #[deprecated = "use repairs().has_damage"]
    pub fn has_damage(&self) -> bool {
        self.repairs().has_damage()
    }
    #[deprecated = "use repairs().report"]
    pub fn damage(&self) -> DamageReport {
        self.repairs().report()
    }
    #[deprecated = "use repairs().on_request"]
    pub fn on_damage(&self, f: impl Fn() + Send + Sync + 'static) {
        self.repairs().on_request(f)
    }
    #[deprecated = "use space().room"]
    pub fn room(&self) -> u64 {
        self.space().room()
    }
    #[deprecated = "use space().affordable_log"]
    pub fn affordable_log(&self) -> u64 {
        self.space().affordable_log()
    }
    #[deprecated = "use space().room_as_follower"]
    pub fn room_as_follower(&self) -> Room {
        self.space().room_as_follower()
    }
    #[deprecated = "use space().limit_growth"]
    pub fn limit_growth(&self, room: Room) {
        self.space().limit_growth(room)
    }
    #[deprecated = "use space().refuses_writes"]
    pub fn refuses_writes(&self) -> bool {
        self.space().refuses_writes()
    }
    #[deprecated = "use space().is_fuller_than"]
    pub fn is_fuller_than(&self, room: Room) -> bool {
        self.space().is_fuller_than(room)
    }
    #[deprecated = "use health"]
    pub fn condition(&self) -> HealthReport {
        self.health()
    }
    #[deprecated = "use check_running"]
    pub fn check(&self) -> Result<()> {
        self.check_running()
    }
    #[deprecated = "use read_barrier"]
    pub fn catch_up(&self) -> Option<Receipt> {
        self.read_barrier()
    }
    #[deprecated = "use drop_in_term"]
    pub fn drop_placed(&self, term: Term, database: &Arc<Database>) -> Result<Receipt> {
        self.drop_in_term(term, database)
    }
    #[deprecated = "use state_machine().wake"]
    pub fn prompt(&self) {
        self.state_machine().wake()
    }
    #[deprecated = "use state_machine().enable"]
    pub fn replicate(&self, waker: Waker) {
        self.state_machine().enable(waker)
    }
    #[deprecated = "use state_machine().membership"]
    pub fn membership(&self) -> Option<MembershipEntry> {
        self.state_machine().membership()
    }
    #[deprecated = "use state_machine().apply"]
    pub fn apply(&self, committed: LogIndex) -> Result<bool> {
        self.state_machine().apply(committed)
    }
    #[deprecated = "use state_machine().begin_leading"]
    pub fn begin_leading(&self, term: Term) -> bool {
        self.state_machine().begin_leading(term)
    }
    #[deprecated = "use state_machine().pause_leading"]
    pub fn pause_leading(&self, is_paused: bool) {
        self.state_machine().pause_leading(is_paused)
    }
    #[deprecated = "use state_machine().is_idle"]
    pub fn is_at_rest(&self) -> bool {
        self.state_machine().is_idle()
    }
    #[deprecated = "use state_machine().stop_leading"]
    pub fn stop_leading(&self) {
        self.state_machine().stop_leading()
    }
    #[deprecated = "use state_machine().fail_in_doubt"]
    pub fn give_up_doubts(&self, cause: Error) {
        self.state_machine().fail_in_doubt(cause)
    }
    #[deprecated = "use state_machine().next_proposals"]
    pub fn next_proposals(&self) -> Vec<Bytes> {
        self.state_machine().next_proposals()
    }
    #[deprecated = "use state_machine().take_read_round"]
    pub fn take_read_round(&self, is_due: bool) -> Option<ReadRound> {
        self.state_machine().take_read_round(is_due)
    }
    #[deprecated = "use state_machine().set_apply_error"]
    pub fn set_obstacle(&self, error: Option<Error>) {
        self.state_machine().set_apply_error(error)
    }
    #[deprecated = "use state_machine().snapshot_index"]
    pub fn snapshot_index(&self) -> LogIndex {
        self.state_machine().snapshot_index()
    }
    #[deprecated = "use state_machine().snapshot"]
    pub fn snapshot(&self) -> RaftSnapshot {
        self.state_machine().snapshot()
    }
    #[deprecated = "use state_machine().receive_snapshot"]
    pub fn receive_snapshot(&self) -> RaftSnapshotReceiver {
        self.state_machine().receive_snapshot()
    }
    #[deprecated = "use state_machine().empty_snapshot"]
    pub fn empty_snapshot(&self) -> ReceivedRaftSnapshot {
        self.state_machine().empty_snapshot()
    }
    #[deprecated = "use state_machine().install_snapshot"]
    pub fn install_snapshot(&self, snapshot: &mut ReceivedRaftSnapshot) -> Result<bool> {
        self.state_machine().install_snapshot(snapshot)
    }
    #[deprecated = "use dolerite_store::link_databases(shard)"]
    pub fn link_databases(&self) -> Result<()> {
        link_databases(self)
    }
    #[deprecated = "use dolerite_store::unlink_databases(shard, first)"]
    pub fn unlink_databases(&self, first: &Self) -> Result<()> {
        unlink_databases(self, first)
    }
    #[deprecated = "use DataFolder::check_has_first_shard"]
    pub fn check_first_is_there(disk: Arc<dyn disk::Disk>, data: &Path) -> Result<()> {
        DataFolder::check_has_first_shard(disk, data)
    }
    #[deprecated = "use history::start_base_backup(shard)"]
    pub fn bases(&self) -> (Vec<Arc<Database>>, LogIndex) {
        history::start_base_backup(self)
    }
    #[deprecated = "use create_in_term(term, id, name, contents)"]
    pub fn create_placed(
        &self,
        term: Term,
        named: (CopyId, &str),
        contents: Option<SealedFile>,
    ) -> Result<Receipt> {
        self.create_in_term(term, named.0, named.1, contents)
    }
    #[deprecated = "use Arrival::create_copy(shard, term, id, name, epoch)"]
    pub fn expect_arrival(&self, term: Term, named: (CopyId, &str), epoch: u32) -> Result<Receipt> {
        Arrival::create_copy(self, term, named.0, named.1, epoch)
    }
}
impl Database {
    #[deprecated = "use request_repair"]
    pub fn ask_for_repair(&self) -> Receipt {
        self.request_repair()
    }
    #[deprecated = "use Export::new(database)"]
    pub fn export(self: &Arc<Self>) -> Result<Export> {
        Export::new(self)
    }
    #[deprecated = "use Export::stage(database)"]
    pub fn stage_copy(self: &Arc<Self>) -> Result<SealedFile> {
        Export::stage(self)
    }
    #[deprecated = "use history::copy_base_file(database, visit)"]
    pub fn copy_base<E: From<Error>>(
        self: &Arc<Self>,
        visit: impl FnMut(&[u8], u64) -> std::result::Result<(), E>,
    ) -> std::result::Result<State, E> {
        history::copy_base_file(self, visit)
    }
}
