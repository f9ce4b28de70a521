//! The changes that operators make to a cluster: its members, its leaders and its number of shards.

use std::sync::Arc;
use std::time::Duration;

use dolerite_cluster::{LeaderRequest, Membership, MembershipChange};
use dolerite_engine::Result;
use dolerite_platform::clock;

use crate::accounts::Accounts;
use crate::cluster_view::ClusterView;
use crate::error::{cluster_error, invalid};
use crate::identity::Identity;

/// How long a request to remove a node waits for the node's replicas to move.
const REMOVAL_WAIT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct ClusterAdmin {
    pub(crate) view: Arc<ClusterView>,
    pub(crate) accounts: Arc<Accounts>,
}

impl ClusterAdmin {
    /// Sends `request` to the leader of `shard`, and returns whether it has taken effect. Only the removal of a
    /// node can take longer than this waits, and repeating the request then waits again.
    pub async fn change_cluster(
        &self,
        identity: &Identity,
        shard: u64,
        request: LeaderRequest,
    ) -> Result<bool> {
        self.accounts.catch_up_briefly().await;
        self.accounts.require_administrator(identity)?;
        let Some(cluster) = self.view.cluster() else {
            return Err(invalid("this server is in no cluster (--peer)"));
        };
        let shard = self.view.check_shard(shard)?;
        let request = match (request, self.view.membership()) {
            // Only shard 0 knows the nodes' names.
            (LeaderRequest::HandOver(Some(name)), Some(nodes)) if shard > 0 => {
                LeaderRequest::Appoint(nodes.named(&name).map_err(cluster_error)?.node())
            }
            (request, _) => request,
        };
        let requested = cluster.request(shard, request.clone()).await;
        requested.map_err(cluster_error)?;
        let LeaderRequest::Change(MembershipChange::Remove(name)) = request else {
            self.accounts.catch_up_briefly().await;
            return Ok(true);
        };
        let is_leaving = |nodes: Arc<Membership>| nodes.is_managed() && nodes.named(&name).is_ok();
        let gone = async {
            while !cluster.is_removed() && self.view.membership().is_some_and(is_leaving) {
                clock::sleep(POLL_INTERVAL).await;
            }
        };
        Ok(clock::timeout(REMOVAL_WAIT, gone).await.is_some())
    }
}
