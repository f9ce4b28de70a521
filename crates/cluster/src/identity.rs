//! Which node, and which cluster, a data folder belongs to. The file that says so lies among the logs, so that it is
//! removed whenever they are (invariant 5).

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use dolerite_store::{Shard, replace_file};
use serde::{Deserialize, Serialize};

use crate::error::refused;
use crate::ids::new_id;
use crate::{Membership, NodeId, Result, check_node_name};

const FOLDER: &str = "shards";
const FILE: &str = "node.json";
/// This file lets a node found a cluster alone. A flag would still be set after the folder has been emptied, and the
/// node would then found a second cluster.
const NEW_CLUSTER: &str = "new-cluster";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub id: NodeId,
    pub name: String,
    /// The cluster that has admitted the node. If shard 0's membership names another, that one is right.
    pub cluster: Option<u64>,
}

fn path_in(data: &Path) -> PathBuf {
    data.join(FOLDER).join(FILE)
}

/// Whether a cluster has admitted the folder's node. This can be asked before any shard is open.
pub fn has_joined(data: &Path) -> Result<bool> {
    Ok(Identity::read(data)?.is_some_and(|own| own.cluster.is_some()))
}

/// Whether the folder belongs to a cluster, and so must not be served by a single node.
pub fn is_member(data: &Path, shard: &Shard) -> Result<bool> {
    Ok(has_joined(data)? || shard.state_machine().membership().is_some())
}

/// Lets the folder's node found a cluster by itself, once. The server may be running.
pub fn allow_founding(data: &Path) -> Result<()> {
    if has_joined(data)? {
        return refused(format!("{} already belongs to a cluster", data.display()));
    }
    if let Err(error) = fs::create_dir_all(data) {
        return refused(format!("cannot make {}: {error}", data.display()));
    }
    Ok(replace_file(data, NEW_CLUSTER, b"")?)
}

pub(crate) fn is_founding_allowed(data: &Path) -> bool {
    data.join(NEW_CLUSTER).exists()
}

pub(crate) fn forbid_founding(data: &Path) -> Result<()> {
    match fs::remove_file(data.join(NEW_CLUSTER)) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

impl Identity {
    pub fn read(data: &Path) -> Result<Option<Self>> {
        let path = path_in(data);
        match fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => {
                read.or_else(|error| refused(format!("cannot read {}: {error}", path.display())))
            }
        }
    }

    /// Returns the folder's identity, and creates one if there is none. The default `name` is the `address`.
    pub fn establish(
        data: &Path,
        shard: &Shard,
        name: Option<&str>,
        address: &str,
    ) -> Result<Self> {
        let recorded_cluster = Membership::of(shard)?.map(|membership| membership.cluster);
        let own = match Self::read(data)? {
            Some(own) if own.cluster.is_some() || recorded_cluster.is_some() => {
                if let Some(name) = name.filter(|name| *name != own.name) {
                    let data = data.display();
                    return refused(format!(
                        "{data} belongs to the node \"{}\", not \"{name}\" (--node)",
                        own.name
                    ));
                }
                if recorded_cluster.is_none() || recorded_cluster == own.cluster {
                    return Ok(own);
                }
                // A recovery gives the cluster a new id. The file must have it too, in case the shard is ever lost.
                Self {
                    cluster: recorded_cluster,
                    ..own
                }
            }
            None if recorded_cluster.is_some() => {
                return refused(format!(
                    "{} is missing; empty the data folder to join as a new node",
                    path_in(data).display()
                ));
            }
            earlier => {
                let name = name.unwrap_or(address).to_owned();
                check_node_name(&name)?;
                // The id is kept, since a cluster may already list it: as a founder, or by an interrupted join.
                let id = match earlier.filter(|earlier| earlier.name == name) {
                    Some(earlier) => earlier.id,
                    None => new_id()?.into(),
                };
                Self {
                    id,
                    name,
                    cluster: None,
                }
            }
        };
        own.write(data, shard)?;
        Ok(own)
    }

    pub fn write(&self, data: &Path, shard: &Shard) -> Result<()> {
        let bytes = serde_json::to_vec(self).expect("an identity is plain data");
        Ok(shard
            .data_folder()
            .replace_file(&data.join(FOLDER), FILE, &bytes)?)
    }
}
