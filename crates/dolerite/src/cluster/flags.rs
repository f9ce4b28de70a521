//! The flags that make a server a node of a cluster.

use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser, RangedI64ValueParser};
use dolerite_node::{ClusterConfig, MAX_REPLICAS, MAX_SHARDS};

const ELECTION_TIMEOUTS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(60);

#[derive(clap::Args)]
pub struct ClusterArguments {
    /// This node's name, which its data folder remembers [default: its peer address]
    #[arg(long, env = "DOLERITE_NODE", value_name = "NAME", requires = "peer")]
    node: Option<String>,
    /// Where to listen for other nodes. This makes the server a node of a cluster.
    #[arg(long, env = "DOLERITE_PEER", value_name = "ADDRESS", value_parser = address)]
    peer: Option<String>,
    /// Where other nodes reach this one, if not at --peer.
    #[arg(long, env = "DOLERITE_ADVERTISE", value_name = "ADDRESS", value_parser = address, requires = "peer")]
    advertise: Option<String>,
    /// Peer addresses, with commas: all the nodes of a new cluster, or any of an existing one.
    /// An empty node that knows of no other waits for `dolerite cluster init`.
    #[arg(long, env = "DOLERITE_JOIN", value_name = "ADDRESSES", value_parser = addresses, requires = "peer")]
    join: Vec<Vec<String>>,
    /// The secret with which nodes authenticate each other. It is required unless --peer is on loopback and there are
    /// no users.
    #[arg(long, env = "DOLERITE_CLUSTER_SECRET", value_name = "SECRET", hide_env_values = true,
          allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    cluster_secret: Option<String>,
    /// How many Raft groups a new cluster spreads its databases over. Give every founder the same.
    #[arg(long, env = "DOLERITE_SHARDS", value_name = "N", value_parser = shards(), default_value_t = 1, requires = "peer")]
    shards: u32,

    /// How many nodes of a new cluster vote on each shard [default: 3, but all while there is one shard]
    #[arg(long, env = "DOLERITE_REPLICAS", value_name = "N", value_parser = replicas(), requires = "peer")]
    replicas: Option<u8>,

    /// How long a node stays silent before its replicas are rebuilt on others. Give every node the same.
    #[arg(long, env = "DOLERITE_REBUILD_AFTER", value_name = "TIME", value_parser = rebuild_after, default_value = "10m")]
    rebuild_after: Duration,

    /// Join without a vote: the node serves reads and forwards writes, but commits do not wait for it.
    #[arg(long, env = "DOLERITE_READ_REPLICA", value_parser = BoolishValueParser::new(), requires = "join")]
    read_replica: bool,
    /// How long a silent leader is waited for. Give every node the same.
    #[arg(long, env = "DOLERITE_ELECTION_TIMEOUT", value_name = "TIME", value_parser = election_timeout,
          default_value = "600ms")]
    election_timeout: Duration,
    /// How much log is kept for a node that has been away. A node that needs more gets a Raft snapshot.
    #[arg(
        long,
        env = "DOLERITE_RETAINED_LOG",
        value_name = "SIZE",
        default_value = "128MiB"
    )]
    retained_log: ByteSize,
    /// Keep the cluster at or below this cluster version, so that this node can still go back to the previous
    /// release. Without it, the version rises once every node supports a higher one, and never falls.
    #[arg(
        long,
        env = "DOLERITE_MAX_CLUSTER_VERSION",
        value_name = "N",
        requires = "peer"
    )]
    max_cluster_version: Option<u32>,
}

pub fn shards() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(MAX_SHARDS))
}

pub fn replicas() -> RangedI64ValueParser<u8> {
    clap::value_parser!(u8).range(1..=i64::from(MAX_REPLICAS))
}

fn rebuild_after(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok();
    (time.filter(|time| time.as_secs() > 0)).ok_or("give a time of at least 1s, such as 10m")
}

/// Parses HOST:PORT. The host is kept as a name, so that it is resolved again for each connection.
fn address(text: &str) -> Result<String, String> {
    let text = text.trim();
    let is_host = |host: &str| !host.is_empty() && !host.contains(['/', ' ']);
    match text.rsplit_once(':') {
        Some((host, port)) if is_host(host) && port.parse::<u16>().is_ok() => Ok(text.to_owned()),
        _ => Err(format!(
            "\"{text}\" is not HOST:PORT, such as 127.0.0.1:7433"
        )),
    }
}

fn addresses(text: &str) -> Result<Vec<String>, String> {
    let items = text.split([',', ' ', '\n', '\r', '\t']);
    items.filter(|item| !item.is_empty()).map(address).collect()
}

fn election_timeout(text: &str) -> Result<Duration, &'static str> {
    let timeout = humantime::parse_duration(text).ok();
    (timeout.filter(|timeout| ELECTION_TIMEOUTS.contains(timeout)))
        .ok_or("give a time from 100ms to 60s")
}

impl ClusterArguments {
    pub fn to_config(&self, tls: Option<Arc<rustls::ServerConfig>>) -> Option<ClusterConfig> {
        Some(ClusterConfig {
            name: self.node.clone(),
            listen: self.peer.clone()?,
            advertise: self.advertise.clone(),
            join: self.join.concat(),
            secret: self.cluster_secret.clone(),
            tls,
            is_replica: self.read_replica,
            election_timeout: self.election_timeout,
            retained_log: self.retained_log.0,
            shards: self.shards,
            replicas: self.replicas,
            rebuild_after: self.rebuild_after,
            max_version: self.max_cluster_version,
        })
    }
}
