//! `dolerite backups` lists what a restore can reach, and no more.

use std::fs;

use serde_json::{Value, json};

use crate::common::Server;
use crate::common::cluster::Cluster;
use crate::support::*;

fn count_at(archive: &Archive, time: &Value) -> String {
    let restored = archive.restore(&["--time", time.as_str().unwrap()]);
    restored.read("app", COUNT)
}

#[test]
fn each_range_can_be_restored_from_end_to_end() {
    let archive = Archive::in_folder();
    let nothing = outcome(&mut archive.list_command()).unwrap_err();
    assert_says(&nothing, "there is no backup at");
    let mut server = Server::start();
    run(&server, &fill(1, 10));
    server.restart_with(&archive.flags(&[]));
    wait_until_shipped(&server);
    run(&server, &fill(1, 10));
    assert!(server.stop().success());

    // Without a backup, the log does not get the file that a VACUUM makes.
    server.restart_with(&[]);
    run(&server, &fill(1, 10));
    run(&server, "VACUUM");
    server.restart_with(&archive.flags(&[]));
    wait_until_shipped(&server);
    run(&server, &fill(10, 10));
    assert!(server.stop().success());

    let mut server = archive
        .restore(&[])
        .serve(&archive.flags(&["--backup-take-over"]));
    for _ in 0..3 {
        wait_until_shipped(&server);
        run(&server, &fill(100, 10));
    }
    assert!(server.stop().success());

    let shard = archive.list()["shards"][0].take();
    let (ranges, gaps) = (shard["ranges"].as_array().unwrap(), &shard["gaps"]);
    let ends = |range: &Value| ["from", "to"].map(|end| count_at(&archive, &range[end]));
    let counts = Vec::from_iter(ranges.iter().map(ends));
    assert_eq!(counts[0][0], "1");
    assert_eq!(counts[1..], [["3", "13"], ["13", "313"]]);
    for (at, cause) in ["was not shipped", "a restore of timeline 2"]
        .iter()
        .enumerate()
    {
        assert_eq!(ranges[at]["timeline"], at + 1);
        assert_eq!(gaps[at]["after"], ranges[at]["to"]);
        assert_eq!(gaps[at]["before"], ranges[at + 1]["from"]);
        assert_says(gaps[at]["cause"].as_str().unwrap(), cause);
    }
    let table = outcome(&mut archive.list_command()).unwrap();
    assert_eq!(table.lines().count(), 6, "{table}");
    assert_says(&table, ranges[2]["to"].as_str().unwrap());

    let segments = archive.files("log");
    let lost = &segments[segments.len() - 3];
    fs::remove_file(lost).unwrap();
    fs::remove_file(&archive.files("pages")[0]).unwrap();
    let shard = archive.list()["shards"][0].take();
    assert_eq!(shard["ranges"][0]["timeline"], 2);
    assert_says(shard["problems"][0].as_str().unwrap(), "/pages/");
    assert_eq!(count_at(&archive, &shard["ranges"][1]["to"]), "113");
    assert_eq!(shard["gaps"][1]["before"], json!(null));
    assert_says(shard["gaps"][1]["cause"].as_str().unwrap(), name_of(lost));
}

#[test]
fn shards_that_shard_0_had_not_heard_of_are_listed_and_restored() {
    let archive = Archive::in_folder();
    // Its first snapshot is from before there were shards.
    let mut server = archive.serve(&[]);
    run(&server, &fill(1, 10));
    assert!(server.stop().success());
    let folder = scratch();
    fs::rename(server.data(), folder.path().join("data")).unwrap();
    let cluster = Cluster::in_folders(vec![folder], &archive.flags(&["--shards=3"]));
    let node = &cluster.nodes[0];
    run(node, "CREATE DATABASE shop");
    run(node, "ALTER DATABASE shop SET SHARD 2");
    crate::common::rows(&mut connect(node, "shop"), &fill(5, 10));
    archive.verify(Some(node)).unwrap();
    drop(cluster);
    let shards = archive.list()["shards"].take();
    for (number, shard) in shards.as_array().unwrap().iter().enumerate() {
        assert!(
            shard["shard"] == number && shard["ranges"][0].is_object(),
            "{shard}"
        );
    }
    assert_eq!(shards[2]["shard"], 2);

    // However early shard 0's log ends, a restore has the database or fails.
    let mut restores = 0;
    for segment in archive.files("log").iter().rev() {
        fs::remove_file(segment).unwrap();
        match archive.try_restore(&[]) {
            Ok(restored) => assert_eq!(restored.read("shop", COUNT), "5"),
            Err(error) => {
                assert_says(&error, "is missing");
                break;
            }
        }
        restores += 1;
    }
    assert!(restores > 0);
}
