//! The node among others: starting as one, and what operators change of the cluster.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use dolerite_cluster::{Change, Cluster, Membership, Request, Survivor};
use dolerite_store::disk::OsDisk;
use dolerite_store::log::OnLoss;
use dolerite_store::{Options, Shard};

use crate::accounts::Accounts;
use crate::databases::is_for_clients;
use crate::folder::lock_folder;
use crate::history::from_archive;
use crate::node::no_thread;
use crate::shards::{Shards, backup_owner};
use crate::{Action, Config, Error, ErrorKind, FIRST_DATABASE, Identity, Node, Result, timeout};

/// What a node is called when it is in no cluster.
const ALONE: &str = "local";
/// How long a request to remove a node waits for its replicas to move.
const REMOVAL_WAIT: Duration = Duration::from_secs(10);

/// Why a server with users needs `--cluster-secret` even on loopback.
pub const NEEDS_SECRET: &str = "any program on this machine could join the cluster and read all data without \
                                logging in; start every node with the same --cluster-secret";

pub(crate) fn cluster_error(error: dolerite_cluster::Error) -> Error {
    let kind = match error {
        dolerite_cluster::Error::Refused(_) => ErrorKind::Invalid,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, error.to_string())
}

/// A member of a cluster goes on after damage to its log, since the others have what it lacks.
pub(crate) fn on_loss(data: &Path) -> Result<OnLoss> {
    if !dolerite_cluster::has_joined(data).map_err(cluster_error)? {
        return Ok(OnLoss::Refuse);
    }
    Shard::check_first_is_there(Arc::new(OsDisk), data)?;
    Ok(OnLoss::Refill)
}

/// Gives a new folder its first database, and starts the shards and their backups, alone or in a cluster.
pub(crate) fn start_shards(config: &Config, shards: &Arc<Shards>) -> Result<Option<Arc<Cluster>>> {
    let (first, backup) = (shards.first.shard(), shards.first.backup.as_ref());
    let is_member = dolerite_cluster::is_member(&config.data, first).map_err(cluster_error)?;
    if !is_member && !first.databases().iter().any(|one| is_for_clients(one)) {
        let created = first.create_database(FIRST_DATABASE, None)?;
        first.flush();
        futures_lite::future::block_on(created.durable())?;
    }
    match &config.cluster {
        Some(cluster) => {
            let has_users = |accounts: Accounts| accounts.directory().has_users();
            if cluster.secret.is_none() && Accounts::load(&shards.first.engine).is_ok_and(has_users)
            {
                let message = format!("this server has users, but {NEEDS_SECRET}");
                return Err(Error::new(ErrorKind::Invalid, message));
            }
            let cluster = Cluster::start(cluster, &config.data, first.clone(), shards.clone())
                .map_err(cluster_error)?;
            backup
                .map_or(Ok(()), |backup| backup.start_in_cluster(backup_owner))
                .map_err(from_archive)?;
            Ok(Some(cluster))
        }
        None if is_member => {
            let message = format!(
                "{} belongs to a cluster; pass --peer, or see `dolerite cluster recover --help`",
                config.data.display()
            );
            Err(Error::new(ErrorKind::Invalid, message))
        }
        None => {
            first.start().map_err(no_thread)?;
            backup
                .map_or(Ok(()), |backup| backup.start())
                .map_err(from_archive)?;
            Ok(None)
        }
    }
}

fn lock_existing_folder(data: &Path) -> Result<File> {
    if !data.join("shards").is_dir() {
        let message = format!("{} is not a data folder", data.display());
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    lock_folder(data)
}

/// Opens the data folder of a stopped member, which is locked for as long as the file is kept.
pub fn open_survivor(data: &Path) -> Result<(Survivor, File)> {
    let lock = lock_existing_folder(data)?;
    let first = Shard::open_first(Arc::new(OsDisk), data, Options::default(), on_loss(data)?)?;
    Ok((
        Survivor::open(data, Arc::new(first)).map_err(cluster_error)?,
        lock,
    ))
}

impl Node {
    /// Brings a stopped single node's databases up to date from its log. With `accepts_loss` it drops what follows
    /// damage to that. Returns the index of the last entry.
    pub fn recover_folder(data: &Path, accepts_loss: bool) -> Result<u64> {
        let _lock = lock_existing_folder(data)?;
        if dolerite_cluster::has_joined(data).map_err(cluster_error)? {
            let message = format!(
                "{} belongs to a cluster, whose other nodes repair it when it is started; if they are \
                 lost, see `dolerite cluster recover --help`",
                data.display()
            );
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let on_loss = if accepts_loss {
            OnLoss::Accept
        } else {
            OnLoss::Refuse
        };
        let shard = Shard::open_first(Arc::new(OsDisk), data, Options::default(), on_loss)?;
        // A backup may have yet to ship the log.
        let _hold = shard.log().hold(0);
        shard.close()?;
        Ok(shard.commit_index())
    }

    /// Fails if it is in a cluster that may have no users.
    pub(crate) fn check_has_secret(&self, subject: &str) -> Result<()> {
        match self
            .cluster
            .as_ref()
            .is_none_or(|cluster| cluster.has_secret())
        {
            true => Ok(()),
            false => Err(Error::new(
                ErrorKind::Invalid,
                format!("{subject}: {NEEDS_SECRET}"),
            )),
        }
    }

    pub fn name(&self) -> &str {
        self.cluster
            .as_ref()
            .map_or(ALONE, |cluster| cluster.name())
    }

    /// Where it listens for other nodes.
    pub fn peer_address(&self) -> Option<std::net::SocketAddr> {
        self.cluster.as_ref().map(|cluster| cluster.address())
    }

    #[inline]
    pub(crate) fn shard_count(&self) -> u32 {
        self.cluster
            .as_ref()
            .map_or(1, |cluster| cluster.shard_count())
    }

    #[inline]
    pub(crate) fn is_sharded(&self) -> bool {
        self.shard_count() > 1
    }

    /// It has every node.
    pub(crate) fn membership(&self) -> Option<Arc<Membership>> {
        self.cluster.as_ref()?.membership().borrow().clone()
    }

    pub(crate) fn check_shard(&self, shard: u64) -> Result<u32> {
        let count = self.shard_count();
        let message = format!(
            "there is no shard {shard}: the last is {}; `dolerite cluster shards` adds some to a cluster",
            count - 1
        );
        u32::try_from(shard)
            .ok()
            .filter(|&shard| shard < count)
            .ok_or_else(|| Error::new(ErrorKind::Invalid, message))
    }

    /// Returns whether it has taken effect. If not, a node is still leaving, and asking again waits on.
    pub async fn change_cluster(
        &self,
        identity: &Identity,
        shard: u64,
        request: Request,
    ) -> Result<bool> {
        self.catch_up_briefly().await;
        self.authorize(identity, Action::Administer)?;
        let alone = || Error::new(ErrorKind::Invalid, "this server is in no cluster (--peer)");
        let (cluster, shard) = (
            self.cluster.as_ref().ok_or_else(alone)?,
            self.check_shard(shard)?,
        );
        let request = match (request, self.membership()) {
            (Request::HandOver(Some(name)), Some(nodes)) if shard > 0 => {
                Request::Appoint(nodes.named(&name).map_err(cluster_error)?.id)
            }
            (request, _) => request,
        };
        cluster
            .request(shard, request.clone())
            .await
            .map_err(cluster_error)?;
        let Request::Change(Change::Remove(name)) = request else {
            self.catch_up_briefly().await;
            return Ok(true);
        };
        let is_there = |nodes: Arc<Membership>| nodes.is_managed() && nodes.named(&name).is_ok();
        let gone = async {
            while !cluster.is_removed() && self.membership().is_some_and(is_there) {
                futures_timer::Delay::new(REMOVAL_WAIT / 200).await;
            }
        };
        Ok(timeout(REMOVAL_WAIT, gone).await.is_some())
    }
}
