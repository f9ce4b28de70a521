//! Finds the mistakes in a server's flags that their syntax does not show, before anything is created.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use dolerite_node::{ClusterConfig, PLACEMENT_DATABASE, SYSTEM_DATABASE};
use rustix::fs::{Access, access};
use socket2::{Domain, Socket, Type};

use crate::exit::mistake;

/// An address to listen on, and the name of the flag that gave it.
pub type Listener = (&'static str, SocketAddr);

/// Parses a flag that names a database for clients' data.
pub fn database_name(text: &str) -> Result<String> {
    dolerite_store::check_name(text)?;
    if [SYSTEM_DATABASE, PLACEMENT_DATABASE].contains(&text) {
        bail!("that name is reserved");
    }
    Ok(text.to_owned())
}

pub fn is_exposed(address: &SocketAddr) -> bool {
    !address.ip().to_canonical().is_loopback()
}

/// Whether no server has used the folder yet.
pub fn is_new(data: &Path) -> bool {
    !data.join("shards").exists()
}

/// Checks that the data folder is writable, or else its nearest ancestor that exists.
pub fn check_folder(data: &Path) -> Result<()> {
    let check = || {
        let path = std::path::absolute(data)?;
        let nearest = (path.ancestors()).find(|one| one.symlink_metadata().is_ok());
        // A trailing slash makes the check fail for a regular file.
        let folder = nearest.unwrap_or(&path).join("");
        io::Result::Ok(access(folder, Access::WRITE_OK | Access::EXEC_OK)?)
    };
    check().map_err(|error| {
        mistake(anyhow!(
            "cannot use the data folder {}: {error}; make it a folder to which this user may write, or \
             choose another with --data",
            data.display()
        ))
    })
}

/// Validates the cluster's flags, and returns the address on which the node will listen for its peers.
pub fn check_cluster(cluster: &ClusterConfig) -> Result<Listener> {
    let check = || {
        if let Some(name) = &cluster.name {
            dolerite_cluster::check_node_name(name).context("bad --node")?;
        }
        let peer = &cluster.listen;
        let unknown = || format!("cannot look up {peer}; give --peer an address of this machine");
        let addresses = Vec::from_iter(peer.to_socket_addrs().with_context(unknown)?);
        if addresses.iter().any(is_exposed) && cluster.secret.is_none() {
            bail!(
                "anyone who can reach {peer} could join the cluster and read its data; set --cluster-secret"
            );
        }
        // Of a name's addresses, the node takes the first that it can.
        let preference = |address: &SocketAddr| (try_bind(*address).is_err(), address.is_ipv6());
        let address = addresses.into_iter().min_by_key(preference);
        Ok(("peer", address.with_context(unknown)?))
    };
    check().map_err(mistake)
}

pub fn check_listeners(listeners: &[Listener]) -> Result<()> {
    for (index, &(flag, address)) in listeners.iter().enumerate() {
        let mut earlier = listeners[..index].iter();
        if let Some((other, _)) = earlier.find(|(_, other)| overlap(address, *other)) {
            let port = address.port();
            return Err(mistake(anyhow!(
                "--{other} and --{flag} both have port {port}; give each its own"
            )));
        }
        match try_bind(address) {
            // If a second server has been started by accident, the lock on the data folder says so better.
            Err(error) if error.kind() == ErrorKind::AddrInUse && flag != "peer" => {}
            bound => bound.map_err(|error| cannot_listen((flag, address), &error))?,
        }
    }
    Ok(())
}

fn overlap(one: SocketAddr, other: SocketAddr) -> bool {
    let covers = |wide: SocketAddr, narrow: SocketAddr| {
        wide.ip().is_unspecified() && (wide.is_ipv6() || narrow.is_ipv4())
    };
    let is_same_host = one.ip() == other.ip() || covers(one, other) || covers(other, one);
    one.port() != 0 && one.port() == other.port() && is_same_host
}

/// Binds the address without listening, so that a client which is waiting for the port to open is not misled.
fn try_bind(address: SocketAddr) -> io::Result<()> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())
}

/// A port that is taken may be free at the next try, so that is no mistake in the flags.
pub fn cannot_listen((flag, address): Listener, error: &io::Error) -> anyhow::Error {
    let advice = match (flag, error.kind()) {
        ("peer", _) => "give --peer an address of this machine whose port is free".to_owned(),
        (_, ErrorKind::AddrInUse) => format!(
            "stop the program that has the port, choose another address with --{flag}, or pass --{flag} off"
        ),
        _ => format!("choose another address with --{flag}, or pass --{flag} off"),
    };
    let failure = anyhow!("cannot listen on {address}: {error}; {advice}");
    match error.kind() {
        ErrorKind::AddrNotAvailable | ErrorKind::PermissionDenied | ErrorKind::InvalidInput => {
            mistake(failure)
        }
        _ => failure,
    }
}
