//! Who a data folder is. The file lies among the logs, so that it cannot outlive them (invariant 5).

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use dolerite_store::{Shard, replace_file};
use serde::{Deserialize, Serialize};

use crate::error::refused;
use crate::ids::new_id;
use crate::{Error, Membership, NodeId, Result, check_node_name};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub id: NodeId,
    pub name: String,
    /// Set when it has been let in. A shard's roster, once there is one, has the last word.
    pub cluster: Option<u64>,
}

const FOLDER: &str = "shards";
const FILE: &str = "node.json";
/// A flag would still be there after the folder has been emptied. This file is not.
const NEW_CLUSTER: &str = "new-cluster";

fn path_in(data: &Path) -> PathBuf {
    data.join(FOLDER).join(FILE)
}

/// Whether the folder has been let into a cluster. It can tell without opening a shard.
pub fn has_joined(data: &Path) -> Result<bool> {
    Ok(Identity::read(data)?.is_some_and(|own| own.cluster.is_some()))
}

/// Whether the folder belongs to a cluster, and so must not be served alone.
pub fn is_member(data: &Path, shard: &Shard) -> Result<bool> {
    Ok(has_joined(data)? || shard.membership().is_some())
}

/// Lets the node of this folder start a cluster by itself, once. Its server may be running.
pub fn allow_founding(data: &Path) -> Result<()> {
    if has_joined(data)? {
        return refused(format!("{} already belongs to a cluster", data.display()));
    }
    fs::create_dir_all(data)
        .or_else(|error| refused(format!("cannot make {}: {error}", data.display())))?;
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
        let unreadable =
            |cause: String| Error::Refused(format!("cannot read {}: {cause}", path.display()));
        match fs::read(&path) {
            Ok(bytes) => {
                serde_json::from_slice(&bytes).map_err(|error| unreadable(error.to_string()))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(unreadable(error.to_string())),
        }
    }

    /// The folder's identity, which is made if it has none. A name that is not given is `address`.
    pub fn establish(
        data: &Path,
        shard: &Shard,
        name: Option<&str>,
        address: &str,
    ) -> Result<Self> {
        let membership = Membership::of(shard)?;
        match Self::read(data)? {
            Some(own) if own.cluster.is_some() || membership.is_some() => match name {
                Some(name) if name != own.name => refused(format!(
                    "{} belongs to the node \"{}\", not \"{name}\" (--node)",
                    data.display(),
                    own.name
                )),
                _ => match membership.filter(|known| Some(known.cluster) != own.cluster) {
                    // As after a recovery. The file must know, in case the shard is ever lost.
                    Some(Membership { cluster, .. }) => {
                        let cluster = Some(cluster);
                        let own = Self { cluster, ..own };
                        own.write(data).map(|()| own)
                    }
                    None => Ok(own),
                },
            },
            None if membership.is_some() => refused(format!(
                "{} is missing; empty the data folder to join as a new node",
                path_in(data).display()
            )),
            // It may already be on the roster, as a founder or by a join that was cut short.
            earlier => {
                let name = name.unwrap_or(address).to_owned();
                check_node_name(&name)?;
                let earlier = earlier.filter(|earlier| earlier.name == name);
                let id = earlier.map_or_else(new_id, |earlier| Ok(earlier.id))?;
                let own = Self {
                    id,
                    name,
                    cluster: None,
                };
                own.write(data).map(|()| own)
            }
        }
    }

    pub fn write(&self, data: &Path) -> Result<()> {
        let bytes = serde_json::to_vec(self).expect("it is plain data");
        Ok(replace_file(&data.join(FOLDER), FILE, &bytes)?)
    }
}
