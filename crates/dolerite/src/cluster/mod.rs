//! `dolerite cluster`: lists and changes a cluster's members.

pub mod flags;
mod recover;

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use crate::output::print;
use crate::remote::RemoteArguments;
use crate::status::nodes_table;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    remote: RemoteArguments,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Let an empty node start a new cluster by itself. Run it once, before or after that node is started.
    ///
    /// Nodes that name each other in --join do not need this, and neither does a node that has data.
    Init {
        /// The node's data folder, which is made if it is missing.
        #[arg(long, env = "DOLERITE_DATA", value_name = "DIR")]
        data: PathBuf,
    },
    /// List the nodes. To add one, start it with --join, and with --read-replica if it is not to vote.
    List,
    /// Remove a node for good. Its replicas move to other nodes first, which this waits for.
    Remove { node: String },
    /// Hand leadership to a voter [default: the most suitable]
    #[command(alias = "transfer")]
    Handover {
        node: Option<String>,
        /// The shard whose leadership it is.
        #[arg(long, value_name = "N", default_value_t = 0)]
        shard: u32,
    },
    /// Add shards until there are this many. New databases go to the emptiest.
    Shards {
        #[arg(value_parser = flags::shards())]
        count: u32,
    },
    /// Set how many nodes vote on each shard.
    Replicas {
        #[arg(value_parser = flags::replicas())]
        count: u8,
    },
    /// Set how much a node is preferred as leader. All start at 0, and the highest that is up leads.
    Priority { node: String, priority: u32 },
    /// Give a read replica a vote, once it has caught up.
    Promote { node: String },
    /// Make a voter a read replica.
    Demote { node: String },
    /// After a majority is lost for good, make one stopped node a cluster of its own.
    ///
    /// Acknowledged writes that had not reached this node are lost, and writes that were never acknowledged
    /// may appear. Without --accept-loss it only shows what the node has, so that survivors can be compared.
    Recover {
        /// The node's data folder.
        #[arg(long, env = "DOLERITE_DATA", value_name = "DIR")]
        data: PathBuf,
        /// Where there are several shards, those that have lost their majority. This node becomes their only voter.
        #[arg(long, value_name = "N,…", value_delimiter = ',')]
        shard: Vec<u32>,

        /// Go ahead. With one shard, the other nodes can then join only with empty data folders.
        #[arg(long)]
        accept_loss: bool,
    },
}

pub fn run(Arguments { command, remote }: &Arguments) -> Result<()> {
    let request = match command {
        Command::Recover {
            data,
            shard,
            accept_loss,
        } => return recover::run(data, shard, *accept_loss),
        Command::Init { data } => {
            dolerite_cluster::allow_founding(data)?;
            print(&format!(
                "The node that serves {} with --peer will start a new cluster, unless it finds one",
                data.display()
            ));
            return Ok(());
        }
        Command::List => None,
        Command::Remove { node } => Some(json!({"action": "remove", "node": node})),
        Command::Handover { node, shard } => {
            Some(json!({"action": "handover", "node": node, "shard": shard}))
        }
        Command::Shards { count } => Some(json!({"action": "resize", "shards": count})),
        Command::Replicas { count } => Some(json!({"action": "resize", "replicas": count})),
        Command::Promote { node } => Some(json!({"action": "promote", "node": node})),
        Command::Demote { node } => Some(json!({"action": "demote", "node": node})),
        Command::Priority { node, priority } => {
            Some(json!({"action": "priority", "node": node, "priority": priority}))
        }
    };
    let remote = remote.to_remote()?;
    let Some(request) = request else {
        let table = nodes_table(&remote.get_json("/v1/status")?);
        print(
            table
                .as_deref()
                .unwrap_or("This server is in no cluster (--peer), or has yet to join it"),
        );
        return Ok(());
    };
    while remote.post_json("/v1/cluster", &request)?["done"] == false {
        eprintln!("Its replicas are still moving, which goes on if this is interrupted");
    }
    print("Done");
    Ok(())
}
