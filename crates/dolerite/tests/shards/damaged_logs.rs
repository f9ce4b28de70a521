//! A node heals the log of any of its shards.

use crate::common::Server;
use crate::harm::Harm;
use crate::support::*;

#[test]
fn each_shard_of_a_node_is_refilled_from_the_others() {
    let mut cluster = start(3, &["--shards=2"]);
    run(&cluster.nodes[0], "app", "CREATE DATABASE shop");
    move_to(&cluster.nodes[0], "shop", 1);
    run(&cluster.nodes[0], "shop", LEDGER);
    let harms = [
        (1, Harm::RemoveSegment),
        (1, Harm::RotManifest),
        (0, Harm::RotManifest),
    ];
    for (shard, harm) in harms {
        println!("{harm:?} in shard {shard}");
        let node = leader_of(&cluster.nodes[0], 1);
        let writer = Writer::start(&cluster.nodes[(node + 1) % 3], "shop");
        writer.advance();
        match harm {
            Harm::RemoveSegment => cluster.nodes[node].kill(),
            _ => assert!(cluster.nodes[node].stop().success()),
        }
        harm.strike(&cluster.nodes[node].data().join(format!("shards/{shard}")));
        cluster.restart(node);
        balanced(&cluster, &[0, 1, 2]);
        cluster.nodes.iter().for_each(Server::wait_until_healthy);
        writer.finish(&cluster.nodes[node], "shop");
        cluster.nodes[node].run(&["verify"]);
    }
}
