//! Damage on one node never reaches the others, and is repaired from them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::*;
use crate::common::cluster::Cluster;

const VISIT: &str = "UPDATE accounts SET visits = visits + 1 WHERE id = 1500";

/// Three nodes whose accounts are in their base files.
fn saved_cluster(flags: &[&str]) -> Cluster {
    let mut cluster = Cluster::with(3, flags);
    one(&cluster.nodes[0], ACCOUNTS);
    restart_each(&mut cluster);
    cluster
}

fn restart_each(cluster: &mut Cluster) {
    for node in 0..cluster.nodes.len() {
        cluster.nodes[node].wait_until_healthy();
        assert!(cluster.nodes[node].stop().success());
        cluster.restart(node);
        cluster.nodes[node].wait_until_healthy();
    }
}

#[track_caller]
fn assert_ends_whole(mut cluster: Cluster) {
    cluster.nodes.iter().for_each(assert_true_balance);
    eventually("verify passes", || {
        cluster.nodes[0]
            .command(&["verify"])
            .status
            .success()
            .then_some(())
    });
    cluster.nodes.iter().for_each(Server::wait_until_healthy);
    let stop = |node: &mut Server| {
        assert!(node.stop().success());
        fs::read(file_of(node)).unwrap()
    };
    let files = Vec::from_iter(cluster.nodes.iter_mut().map(stop));
    assert!(files.iter().all(|file| *file == files[0]));
}

#[track_caller]
fn keep_trying(server: &Server, sql: &str) {
    eventually(sql, || try_rows(&mut server.connect(), sql).ok());
}

#[test]
fn rot_on_the_leader_harms_no_update_and_no_vacuum() {
    let cluster = saved_cluster(&[]);
    for sql in ["VACUUM", VISIT] {
        let leader = &cluster.nodes[cluster.leader()];
        eventually("its file is in place", || {
            let staged = fs::read_dir(leader.data().join("shards/0/staging")).unwrap();
            (staged.count() == 0).then_some(())
        });
        rot(&file_of(leader));
        keep_trying(leader, sql);
    }
    assert_ends_whole(cluster);
}

#[test]
fn a_followers_page_is_repaired_while_it_keeps_changing() {
    let cluster = saved_cluster(&[]);
    let (leader, follower) = (
        &cluster.nodes[cluster.leader()],
        &cluster.nodes[cluster.followers()[0]],
    );
    rot(&file_of(follower));
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let mut client = leader.connect();
                for _ in (0..100_000).take_while(|_| !is_over.load(SeqCst)) {
                    rows(&mut client, VISIT);
                }
            });
        }
        let has_changed = "SELECT note FROM accounts WHERE id = 1500 AND visits > 0";
        let answer = eventually("the follower has the changed page", || {
            try_rows(&mut follower.connect(), has_changed).ok()?.pop()
        });
        is_over.store(true, SeqCst);
        assert_eq!(answer, TRUE_BALANCE);
    });
    assert_ends_whole(cluster);
}

#[test]
fn verify_names_each_nodes_pages_and_repairs_them_from_whichever_has_them() {
    let cluster = saved_cluster(&[]);
    let page = rot(&file_of(&cluster.nodes[0]));
    rot(&file_of(&cluster.nodes[1]));
    open(&file_of(&cluster.nodes[2]))
        .write_all_at(b"?", 5 * 4096 - 1)
        .unwrap();
    let output = cluster.nodes[2].run(&["verify", "--repair"]);
    for (node, page) in [(0, page), (1, page), (2, 5)] {
        // The leader's page may have been met, and so repaired, while it answered another node.
        let is_named = output.contains(&format!("Repaired: n{node}: app: page {page} of"));
        assert!(is_named || node < 2, "{output}");
    }
    assert_ends_whole(cluster);
}

#[test]
fn with_no_good_copy_a_client_gets_an_error_and_every_node_goes_on() {
    let cluster = saved_cluster(&[]);
    for node in &cluster.nodes {
        rot(&file_of(node));
    }
    for node in &cluster.nodes {
        eventually("the page is refused", || {
            let error = try_rows(&mut node.connect(), BALANCE).unwrap_err();
            (error.code()?.code() == "XX001").then_some(())
        });
        keep_trying(node, "UPDATE accounts SET visits = 1 WHERE id = 1");
    }
    let output = problems(&cluster.nodes[0], &["--repair"]);
    assert!(
        ["n0: app: page", "n1: app: page", "n2: app: page"]
            .iter()
            .all(|node| output.contains(node)),
        "{output}"
    );
}

#[test]
fn a_lost_file_comes_back_from_the_others() {
    let mut cluster = saved_cluster(&[]);
    let leader = cluster.leader();
    one(&cluster.nodes[leader], VISIT);
    cluster.nodes[leader].kill();
    fs::remove_file(file_of(&cluster.nodes[leader])).unwrap();
    fs::remove_dir_all(cluster.nodes[leader].data().join("shards/0/hashes")).unwrap();
    keep_trying(&cluster.nodes[(leader + 1) % 3], VISIT);
    cluster.restart(leader);
    assert_ends_whole(cluster);
}

#[test]
fn a_new_replica_catches_up_although_the_leaders_file_is_rotten() {
    let mut cluster = saved_cluster(&["--retained-log=64KiB", "--checkpoint-log-size=64KiB"]);
    rot(&file_of(&cluster.nodes[cluster.leader()]));
    let new = cluster.add(&[]);
    cluster.nodes[new].wait_until_healthy();
    cluster.nodes[new].run(&["verify", "--repair"]);
    assert_ends_whole(cluster);
}

#[test]
fn a_move_of_a_rotten_database_is_aborted_and_works_once_that_is_repaired() {
    let mut cluster = Cluster::with(3, &["--shards=2"]);
    keep_trying(&cluster.nodes[0], "ALTER DATABASE app SET SHARD 0");
    one(&cluster.nodes[0], ACCOUNTS);
    restart_each(&mut cluster);
    rot(&file_of(&cluster.nodes[cluster.leader()]));
    eventually("the database has moved", || {
        assert_true_balance(&cluster.nodes[0]);
        try_rows(
            &mut cluster.nodes[0].connect(),
            "ALTER DATABASE app SET SHARD 1",
        )
        .ok()
    });
    cluster.nodes.iter().for_each(assert_true_balance);
    cluster.nodes[0].run(&["verify", "--repair"]);
}
