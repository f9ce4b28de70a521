//! Other nodes as sources of good pages, and the check of all pages that `verify` asks of each node.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dolerite_store::{Database, RepairReply, RepairRequest, RepairSource, Shard};
use futures_lite::future::block_on;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::control::{Call, Control, call};
use crate::net::{Network, Purpose};
use crate::{Error, Member, Result};

/// Short, so that a node which is down soon gives way to the next.
const DIAL_TIMEOUT: Duration = Duration::from_millis(1500);
const REPLY_TIMEOUT: Duration = Duration::from_secs(20);
/// How long one node waits to have applied as much as the other.
const CATCH_UP: Duration = Duration::from_secs(1);
/// An attempt can miss a page that is damaged anew while it runs.
const ATTEMPTS: usize = 3;

/// Another node, which may have a copy of the shard.
pub(crate) struct Peer {
    pub control: Arc<Control>,
    pub runtime: Handle,
    pub shard: u32,
    pub member: Member,
}

impl RepairSource for Peer {
    fn name(&self) -> String {
        format!("node {}", self.member.name)
    }

    fn fetch(
        &mut self,
        database: &Arc<Database>,
        request: &RepairRequest,
    ) -> std::result::Result<RepairReply, String> {
        let (network, node) = (self.control.network.clone(), self.member.id);
        let question = Call::Pages(self.shard, database.id(), request.clone());
        let ask = async move {
            let silent = |_| Error::Unavailable("it does not answer".to_owned());
            let dial = network.dial_node(node, Purpose::Control);
            let mut link = timeout(DIAL_TIMEOUT, dial).await.map_err(silent)??;
            let reply = call::<Result<RepairReply>>(&mut link, &question);
            timeout(REPLY_TIMEOUT, reply)
                .await
                .map_err(silent)?
                .flatten()
        };
        let reply = block_on(self.runtime.spawn(ask)).map_err(|_| "the server is stopping")?;
        let reply = reply.map_err(|error| error.to_string())?;
        wait_for_commit(database, reply.commit);
        Ok(reply)
    }
}

fn wait_for_commit(database: &Database, commit: u64) {
    let began = Instant::now();
    while database.commit_number() < commit && began.elapsed() < CATCH_UP {
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub(crate) async fn answer(
    network: &Network,
    shard: u32,
    id: u64,
    request: RepairRequest,
) -> Result<RepairReply> {
    let database = network
        .group(shard)
        .and_then(|group| group.shard.database_by_id(id));
    let database = database.ok_or_else(|| Error::Unavailable("it has no copy".to_owned()))?;
    let answered = spawn_blocking(move || {
        wait_for_commit(&database, request.commit);
        request.answer(&database)
    });
    Ok(answered.await.map_err(std::io::Error::other)??)
}

/// What reading every page of one node's databases showed.
#[derive(Debug, Serialize, Deserialize)]
pub struct NodeCheck {
    pub node: String,
    pub databases: Result<Vec<DatabaseCheck>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DatabaseCheck {
    pub id: u64,
    pub name: String,
    /// The commit number, and the checksum that both the log and the pages give for it.
    pub outcome: std::result::Result<(u64, u64), String>,
    /// The damage that was found at first, if it is gone.
    pub repaired: Option<String>,
}

impl DatabaseCheck {
    /// Blocks for as long as reading every page takes, and with `repair` until what can be mended is.
    pub fn all_of(shard: &Shard, repair: bool) -> Vec<Self> {
        let databases = shard.databases();
        databases
            .iter()
            .filter_map(|database| Self::of(database, repair))
            .collect()
    }

    fn of(database: &Arc<Database>, repair: bool) -> Option<Self> {
        use dolerite_store::Error::{DamagedPages, Dropped};
        let (mut checked, mut found) = (dolerite_store::verify(database), None);
        for _ in 0..ATTEMPTS {
            let (Err(DamagedPages(damage)), true) = (&checked, repair) else {
                break;
            };
            found.get_or_insert_with(|| damage.to_string());
            block_on(database.ask_for_repair().durable()).ok()?;
            checked = dolerite_store::verify(database);
        }
        let outcome = match checked {
            Ok(state) => Ok((state.commit, state.checksum)),
            Err(Dropped(_)) => return None,
            Err(error) => Err(error.to_string()),
        };
        Some(Self {
            id: database.id(),
            name: database.name().to_owned(),
            repaired: found.filter(|_| outcome.is_ok()),
            outcome,
        })
    }
}
