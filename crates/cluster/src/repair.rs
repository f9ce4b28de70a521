//! Other nodes as sources of good pages, and the check of all pages that `verify` asks of each node.

use std::sync::Arc;
use std::time::Duration;

use dolerite_platform::clock::{self, timeout};
use dolerite_platform::thread;
use dolerite_store::{
    CommitNumber, CopyId, Database, RepairReply, RepairRequest, RepairSource, Shard,
};
use serde::{Deserialize, Serialize};

use crate::control::Call;
use crate::executor::unblock;
use crate::group::RaftGroups;
use crate::net::{Network, Purpose};
use crate::{Error, Member, Result};

/// This is short, so that a node which is down soon gives way to the next.
const DIAL_TIMEOUT: Duration = Duration::from_millis(1500);
const REPLY_TIMEOUT: Duration = Duration::from_secs(20);
/// How long either node waits until it has applied as much as the other.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// A repair is repeated because it can miss a page that is damaged while it runs.
const REPAIR_ATTEMPTS: usize = 3;

/// The pages of another node, which may have a replica of the shard.
pub(crate) struct PeerPages {
    network: Arc<Network>,
    shard: u32,
    member: Member,
}

impl PeerPages {
    pub fn new(network: Arc<Network>, shard: u32, member: Member) -> Self {
        Self {
            network,
            shard,
            member,
        }
    }
}

impl RepairSource for PeerPages {
    fn name(&self) -> String {
        format!("node {}", self.member.name)
    }

    fn fetch(
        &mut self,
        database: &Arc<Database>,
        request: &RepairRequest,
    ) -> std::result::Result<RepairReply, String> {
        let network = self.network.clone();
        let node = self.member.node();
        let call = Call::Pages(self.shard, database.copy_id(), request.clone());
        let ask = async move {
            let silent = || Error::Unavailable("it does not answer".to_owned());
            let dial = network.dial_node(node, Purpose::Control);
            let link = timeout(DIAL_TIMEOUT, dial).await.ok_or_else(silent)??;
            let reply = call.send_on::<Result<RepairReply>>(&network, link);
            timeout(REPLY_TIMEOUT, reply).await.ok_or_else(silent)??
        };
        let reply = thread::block_on(self.network.executor.run(ask)).map_err(Error::from);
        let reply = reply.flatten().map_err(|error| error.to_string())?;
        wait_for_commit(database, reply.commit);
        Ok(reply)
    }
}

fn wait_for_commit(database: &Database, commit: CommitNumber) {
    let began = clock::now();
    while database.commit_number() < commit && clock::since(began) < CATCH_UP_TIMEOUT {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Answers another node's request for pages.
pub(crate) async fn answer(
    groups: &RaftGroups,
    shard: u32,
    copy: CopyId,
    request: RepairRequest,
) -> Result<RepairReply> {
    let database = groups
        .get(shard)
        .and_then(|group| group.shard.database_by_id(copy));
    let database = database.ok_or_else(|| Error::Unavailable("it has no copy".to_owned()))?;
    let reply = unblock(move || {
        wait_for_commit(&database, request.commit);
        request.answer(&database)
    });
    Ok(reply.await??)
}

/// What reading every page of one node's databases showed.
#[derive(Debug, Serialize, Deserialize)]
pub struct NodeCheck {
    pub node: String,
    pub databases: Result<Vec<DatabaseCheck>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DatabaseCheck {
    pub id: CopyId,
    pub name: String,
    /// The commit number, and the checksum that both the log and the pages give for it.
    pub outcome: std::result::Result<(CommitNumber, u64), String>,
    /// The damage that was found at first, if it has been repaired.
    pub repaired: Option<String>,
}

impl DatabaseCheck {
    /// Blocks for as long as reading every page takes, and with `repair` until whatever can be repaired has been.
    pub fn all_of(shard: &Shard, repair: bool) -> Vec<Self> {
        let databases = shard.databases();
        databases
            .iter()
            .filter_map(|database| Self::of(database, repair))
            .collect()
    }

    fn of(database: &Arc<Database>, repair: bool) -> Option<Self> {
        use dolerite_store::Error::{DamagedPages, Dropped};
        let mut checked = dolerite_store::verify(database);
        let mut found = None;
        for _ in 0..REPAIR_ATTEMPTS {
            let (Err(DamagedPages(damage)), true) = (&checked, repair) else {
                break;
            };
            found.get_or_insert_with(|| damage.to_string());
            thread::block_on(database.request_repair().wait()).ok()?;
            checked = dolerite_store::verify(database);
        }
        let outcome = match checked {
            Ok(state) => Ok((state.commit, state.checksum)),
            Err(Dropped(_)) => return None,
            Err(error) => Err(error.to_string()),
        };
        Some(Self {
            id: database.copy_id(),
            name: database.name().to_owned(),
            repaired: found.filter(|_| outcome.is_ok()),
            outcome,
        })
    }
}
