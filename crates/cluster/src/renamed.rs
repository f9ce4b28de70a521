//! Names that other crates are still moving away from.

use crate::*;

macro_rules! renamed {
    ($($old:ident => $new:ident,)*) => {$(
        #[deprecated = concat!("use ", stringify!($new))]
        pub type $old = $new;
    )*};
}

renamed! {
    Letter => PeerMessage,
    Message => RaftMessage,
    Duty => ReplicaChange,
    Seated => StoredShard,
    Job => LogWrite,
    Orders => WorkerTarget,
    Pace => NextStep,
    Worker => ApplyWorker,
    Settings => ReplicaSettings,
    Action => HostAction,
    Request => LeaderRequest,
    Change => MembershipChange,
    Report => ReplicaReport,
    Remains => LogSummary,
    Task => CopyTask,
    Step => PlacementStep,
    Phase => PlacementPhase,
}

#[deprecated = "use open_stored_shards"]
pub fn open_seated(
    first: &dolerite_store::Shard,
) -> Result<std::collections::BTreeMap<u32, StoredShard>> {
    open_stored_shards(first)
}

#[expect(non_upper_case_globals)]
impl PlacementPhase {
    #[deprecated = "use Cancelling"]
    pub const Staying: Self = Self::Cancelling;
    #[deprecated = "use CleaningUp"]
    pub const Clearing: Self = Self::CleaningUp;
}

impl PlacementEpoch {
    #[deprecated = "use copy_id"]
    pub fn id(self, database: dolerite_store::DatabaseId) -> dolerite_store::CopyId {
        self.copy_id(database)
    }
}

impl Placement {
    #[deprecated = "use allows_departure"]
    pub fn lets_depart(&self, epoch: PlacementEpoch, successor: PlacementEpoch) -> bool {
        self.allows_departure(epoch, successor)
    }
}

impl Membership {
    #[deprecated = "use for_new_cluster"]
    pub fn laid_out(
        cluster: u64,
        members: Vec<Member>,
        shards: u32,
        replicas: Option<u8>,
    ) -> Result<Self> {
        Self::for_new_cluster(cluster, members, shards, replicas)
    }
}

impl Survivor {
    #[deprecated = "use log_summaries"]
    pub fn remains(&self) -> Vec<LogSummary> {
        self.log_summaries()
    }
}

impl NextStep {
    #[deprecated = "use delay"]
    pub fn pause(self) -> Option<std::time::Duration> {
        self.delay()
    }
}

impl Replica {
    #[deprecated = "use open"]
    pub fn new(
        shard: std::sync::Arc<dolerite_store::Shard>,
        settings: ReplicaSettings,
    ) -> Result<Self> {
        Self::open(
            shard,
            settings,
            VersionGate::new(VersionRange::SUPPORTED).into(),
        )
    }
}

impl Host {
    #[deprecated = "use handle"]
    pub fn give(&mut self, shard: u32, input: Input) {
        self.handle(shard, input);
    }
    #[deprecated = "use wake"]
    pub fn prompt(&mut self, shard: u32) {
        self.wake(shard);
    }
    #[deprecated = "use report_unreachable"]
    pub fn note_unreachable(&mut self, node: NodeId) {
        self.report_unreachable(node);
    }
    #[deprecated = "use report_disk_failure"]
    pub fn note_trouble(&mut self) {
        self.report_disk_failure();
    }
    #[deprecated = "use finish_replica_change"]
    pub fn finish_duty(&mut self, shard: u32, outcome: std::result::Result<Option<Replica>, ()>) {
        self.finish_replica_change(shard, outcome);
    }
}
