//! A leader whose disk is slow, hangs or fails, while the other two are well.

use std::fs;

use crate::common::cluster::{Cluster, eventually, name, new_peer_address};
use crate::common::{Server, compile_library, scratch, try_rows};
use crate::support::*;

/// `mode` is as in `slow_sync.c`. The leader has the highest priority, which must not bring it back.
fn leader_gives_way(mode: &str) {
    let folder = scratch();
    let library = compile_library("cluster/slow_sync.c", folder.path());
    let switch = folder.path().join("switch");

    let mut cluster = Cluster::with(2, &[]);
    cluster.peers.push(new_peer_address());
    let flags = cluster.flags_of(2);
    let prelude = format!("export LD_PRELOAD={library:?} SYNC_SWITCH={switch:?}");
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    cluster.nodes.push(Server::after(&prelude, &flags));
    let well = &cluster.nodes[0];
    wait_for_voters(well, &[0, 1, 2]);
    one(well, TABLE);
    well.run(&["cluster", "priority", &name(2), "1"]);
    let leader = || well.shard_status()["leader"].as_str().map(str::to_owned);
    eventually("the third node leads", || {
        leader().filter(|it| *it == name(2))
    });

    fs::write(&switch, mode).unwrap();
    let (mut client, mut acknowledged) = (well.connect(), Vec::new());
    let mut numbers = 1..;
    let mut write = || {
        let number = numbers.next().unwrap();
        let written = try_rows(&mut client, &format!("INSERT INTO t (n) VALUES ({number})"));
        acknowledged.extend(written.ok().map(|_| number.to_string()));
    };
    eventually("another node leads", || {
        write();
        leader().filter(|it| *it != name(2))
    });
    // Priorities count three seconds after an election.
    for _ in 0..100 {
        write();
        assert_ne!(leader(), Some(name(2)));
        std::thread::sleep(std::time::Duration::from_millis(50));
    }

    fs::remove_file(&switch).unwrap();
    cluster.nodes[2].wait_until_healthy();
    let found = format!(
        "SELECT count(*) FROM t WHERE n IN ({})",
        acknowledged.join(",")
    );
    assert!(acknowledged.len() >= 90);
    assert_eq!(
        one(&cluster.nodes[2], &found),
        acknowledged.len().to_string()
    );
}

#[test]
fn a_leader_whose_syncs_take_a_second_hands_over() {
    leader_gives_way("slow");
}

#[test]
fn a_leader_whose_syncs_hang_hands_over() {
    leader_gives_way("hang");
}

#[test]
fn a_leader_whose_syncs_fail_hands_over() {
    leader_gives_way("fail");
}
