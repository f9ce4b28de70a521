//! Names that other crates are still moving away from.

use crate::*;

macro_rules! renamed {
    ($($old:ident => $new:ident,)*) => {$(
        #[deprecated = concat!("use ", stringify!($new))]
        pub type $old = $new;
    )*};
}

renamed! {
    Request => LeaderRequest,
    Change => MembershipChange,
    Report => ReplicaReport,
    Task => CopyTask,
    Step => PlacementStep,
    Phase => PlacementPhase,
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

impl Survivor {
    #[deprecated = "use log_summaries"]
    pub fn remains(&self) -> Vec<LogSummary> {
        self.log_summaries()
    }
}
