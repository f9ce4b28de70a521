//! The cache through any node of a cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::client::*;
use crate::common::cluster::Cluster;
use crate::common::rows;
use crate::copies::readers_keep_up;
use crate::transactions::commits;

#[test]
fn every_node_takes_every_command() {
    let cluster = Cluster::with(3, &["--threads=1", "--cache-max=100KB"]);
    let [one, other] = [0, 1].map(|index| &cluster.nodes[cluster.followers()[index]]);
    let (mut redis, mut rival) = (Redis::new(one), Redis::new(other));
    let replies = redis.pipeline(&["GET k", "INCR k", "HSET k f v", "PING", "GET k"]);
    assert_eq!([0, 1, 4].map(|index| &replies[index]), ["nil", "1", "1"]);
    is_error(&replies[2], "WRONGTYPE", "");

    for (command, breaks) in [("SET k 1", true), ("SET other 1", false), ("DEL k", true)] {
        redis.run(["WATCH k"]);
        rival.run([command]);
        assert_eq!(commits(&mut redis), !breaks, "{command}");
    }
    redis.run(["WATCH k"]);
    rival.run(["SET k 1", "DEL k"]);
    assert_eq!(redis.pipeline(&["MULTI", "GET k", "EXEC"])[2], "nil");

    let sql = &mut cache_sql(other);
    readers_keep_up(&Vec::from_iter(&cluster.nodes), 150, |number| {
        match number % 2 {
            0 => redis.run([format!("SET n {number}")]),
            _ => drop(rows(
                sql,
                &format!("UPDATE cache SET value = {number} WHERE name = 'n'"),
            )),
        }
    });

    redis.run((0..300).map(|number| format!("SET big:{number} {} PX 1000", "v".repeat(990))));
    assert!(rival.ask("DBSIZE").parse::<u32>().unwrap() <= 104);
    let left = "SELECT count(*) FROM cache WHERE expires_at";
    eventually("the rest are reclaimed", || rows(sql, left) == ["0"]);
}

#[test]
fn no_increment_is_lost_or_repeated_when_the_leader_is() {
    let mut cluster = Cluster::with(3, &["--threads=1"]);
    let (leader, followers) = cluster.roles();
    let (counted, is_over) = (
        Arc::new(AtomicU64::new(0)),
        Arc::new(AtomicBool::new(false)),
    );
    let start_counter = |&node: &usize| {
        let (mut redis, counted, is_over) = (
            Redis::new(&cluster.nodes[node]),
            counted.clone(),
            is_over.clone(),
        );
        thread::spawn(move || {
            let mut in_doubt = 0;
            while !is_over.load(SeqCst) {
                for reply in redis.pipeline(&["INCR n"; 3]) {
                    match reply.split(' ').next().unwrap() {
                        "-UNKNOWN" => in_doubt += 1,
                        "-ABORTED" => {}
                        number => {
                            assert!(number.parse::<u64>().is_ok(), "{reply}");
                            counted.fetch_add(1, SeqCst);
                        }
                    }
                }
            }
            in_doubt
        })
    };
    let counters: Vec<_> = followers
        .iter()
        .cycle()
        .take(4)
        .map(start_counter)
        .collect();
    let mut watcher = Redis::new(&cluster.nodes[followers[0]]);
    watcher.run(["WATCH n"]);
    eventually("they count", || counted.load(SeqCst) > 100);
    cluster.nodes[leader].kill();
    let before = counted.load(SeqCst);
    eventually("they count on", || counted.load(SeqCst) > before + 100);
    is_over.store(true, SeqCst);

    let in_doubt: u64 = counters.into_iter().map(|one| one.join().unwrap()).sum();
    assert!(!commits(&mut watcher));
    let (total, counted) = (watcher.ask("GET n").parse().unwrap(), counted.load(SeqCst));
    assert!(
        (counted..=counted + in_doubt).contains(&total),
        "{total} of {counted} and {in_doubt}"
    );
}

#[test]
fn a_command_that_is_resent_through_a_follower_runs_once() {
    let cluster = Cluster::start();
    let follower = &cluster.nodes[cluster.followers()[0]];
    let mut impatient = Redis::new(follower);
    assert_eq!(impatient.ask("SET n 0"), "OK");
    let blocker = &mut cache_sql(&cluster.nodes[cluster.leader()]);
    rows(blocker, "BEGIN IMMEDIATE");
    impatient.send("INCR n\r\n");
    // The client times out, and the lock is released soon after it has left.
    thread::sleep(Duration::from_millis(1200));
    drop(impatient);
    thread::sleep(Duration::from_millis(400));
    rows(blocker, "COMMIT");
    assert_eq!(Redis::new(follower).ask("INCR n"), "1");
}
