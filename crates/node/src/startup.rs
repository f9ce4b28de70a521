//! Starts the shards and their backups, on a single node or as a member of a cluster.

use std::sync::Arc;

use dolerite_cluster::Cluster;
use dolerite_cluster::transport::{Tcp, Transport};
use dolerite_engine::Result;
use dolerite_platform::thread;
use dolerite_store::disk::{Disk, OsDisk};

use crate::accounts::{NEEDS_SECRET, read_directory};
use crate::config::{Config, FIRST_DATABASE, is_reserved};
use crate::error::{cluster_error, from_archive, invalid, no_thread};
use crate::shards::{Shards, backup_owner};

/// The disk and the network that a node runs on. Time, threads and random numbers come from [`dolerite_platform`],
/// where a simulation can replace them too.
pub struct Environment {
    pub disk: Arc<dyn Disk>,
    pub transport: Arc<dyn Transport>,
}

impl Environment {
    pub(crate) fn real() -> Self {
        Self {
            disk: Arc::new(OsDisk),
            transport: Arc::new(Tcp),
        }
    }
}

/// Gives a new folder its first database, and then starts it. Returns the cluster, if the node is in one.
pub(crate) fn start_shards(
    config: &Config,
    shards: &Arc<Shards>,
    transport: Arc<dyn Transport>,
) -> Result<Option<Arc<Cluster>>> {
    let first = shards.first();
    let shard = first.shard();
    let is_member = dolerite_cluster::is_member(&config.data, shard).map_err(cluster_error)?;
    if !is_member && shard.databases().iter().all(|one| is_reserved(one.name())) {
        let created = shard.create_database(FIRST_DATABASE, None)?;
        shard.flush();
        thread::block_on(created.durable())?;
    }
    let Some(cluster) = &config.cluster else {
        if is_member {
            return Err(invalid(format!(
                "{} belongs to a cluster; pass --peer, or see `dolerite cluster recover --help`",
                config.data.display()
            )));
        }
        shard.start().map_err(no_thread)?;
        if let Some(backup) = first.backup() {
            backup.start().map_err(from_archive)?;
        }
        return Ok(None);
    };
    if cluster.secret.is_none() && read_directory(first.engine()).is_ok_and(|it| it.has_users()) {
        return Err(invalid(format!(
            "this server has users, but {NEEDS_SECRET}"
        )));
    }
    let cluster = Cluster::start_on(
        transport,
        cluster,
        &config.data,
        shard.clone(),
        shards.clone(),
    );
    let cluster = cluster.map_err(cluster_error)?;
    if let Some(backup) = first.backup() {
        backup
            .start_in_cluster(backup_owner)
            .map_err(from_archive)?;
    }
    Ok(Some(cluster))
}
