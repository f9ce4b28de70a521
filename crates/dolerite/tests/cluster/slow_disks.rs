//! A leader whose disk is slow, hangs or fails, while the other two nodes are healthy.

use crate::common::cluster::{Cluster, eventually, name, new_peer_address};
use crate::common::faulty_sync::{FaultySync, SyncFault};
use crate::common::try_rows;
use crate::support::*;

/// The leader has the highest priority, which must not make it leader again while its disk has the `fault`.
fn assert_leader_hands_over(fault: SyncFault) {
    let mut cluster = Cluster::with(2, &[]);
    cluster.peers.push(new_peer_address());
    let flags = cluster.flags_of(2);
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    let (faulty, syncs) = FaultySync::serve(&flags);
    cluster.nodes.push(faulty);
    let healthy = &cluster.nodes[0];
    wait_for_voters(healthy, &[0, 1, 2]);
    one(healthy, TABLE);
    healthy.run(&["cluster", "priority", &name(2), "1"]);
    let leader = || healthy.shard_status()["leader"].as_str().map(str::to_owned);
    eventually("the third node leads", || {
        leader().filter(|it| *it == name(2))
    });

    syncs.inject(fault);
    let (mut client, mut acknowledged) = (healthy.connect(), Vec::new());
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
    // A new leader starts to respect priorities after three seconds, so this runs for longer.
    for _ in 0..100 {
        write();
        assert_ne!(leader(), Some(name(2)));
        std::thread::sleep(std::time::Duration::from_millis(50));
    }

    syncs.heal();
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
    assert_leader_hands_over(SyncFault::Slow);
}

#[test]
fn a_leader_whose_syncs_hang_hands_over() {
    assert_leader_hands_over(SyncFault::Hang);
}

#[test]
fn a_leader_whose_syncs_fail_hands_over() {
    assert_leader_hands_over(SyncFault::Fail);
}
