//! The backup, and the past, of databases that move.

use crate::archive::{Archive, COUNT, assert_says, fill, now};
use crate::common::cluster::{Cluster, eventually};
use crate::common::{Server, failure, seeded, try_rows};
use crate::support::*;

/// Waits until every shard's leader has shipped all that there is.
fn wait_until_shipped(cluster: &Cluster) {
    for shard in 0..shards(&cluster.nodes[0].cluster_status()).len() {
        eventually("a shard's backup is up to date", || {
            let status = cluster.nodes[leader_of(&cluster.nodes[0], shard)].cluster_status();
            let backup = &status["shards"][shard]["backup"];
            assert!(
                backup["timeline"].as_u64() <= Some(1),
                "there is a gap: {backup}"
            );
            (backup["state"] == "shipping" && backup["lag_entries"] == 0).then_some(())
        });
    }
}

#[test]
fn history_follows_a_database_from_shard_to_shard() {
    let archive = Archive::in_folder();
    let cluster = start(3, &archive.flags(&["--shards=3", "--replicas=1"]));
    wait_until_shipped(&cluster);
    let node = &cluster.nodes[0];
    run(node, "app", "CREATE DATABASE shop; CREATE DATABASE other");
    run(node, "shop", "CREATE TABLE t(a)");
    let mut moments = Vec::new();
    for (round, shard) in [2, 0, 1, 2].into_iter().enumerate() {
        run(node, "shop", "INSERT INTO t VALUES (1)");
        moments.push((
            run(node, "shop", "SHOW commit_number").remove(0),
            now(),
            (round + 1).to_string(),
        ));
        move_to(node, "shop", shard);
    }
    run(node, "shop", "INSERT INTO t VALUES (1)");
    moments.push((
        run(node, "shop", "SHOW commit_number").remove(0),
        now(),
        "5".to_owned(),
    ));
    for (round, (commit, time, count)) in moments.iter().enumerate().rev() {
        let node = &cluster.nodes[round % 3];
        for (kind, point) in [
            ("c", format!("COMMIT {commit}")),
            ("t", format!("TIME '{time}'")),
        ] {
            assert_eq!(
                run(
                    node,
                    "shop",
                    &format!("BEGIN AS OF {point}; {COUNT}; COMMIT")
                ),
                [&**count],
                "{point}"
            );
            run(
                node,
                "app",
                &format!("CREATE DATABASE {kind}{round} FROM shop AS OF {point}"),
            );
            assert_eq!(
                run(node, &format!("{kind}{round}"), COUNT),
                [&**count],
                "{point}"
            );
        }
    }
    assert_says(
        &failure(&mut connect(node, "shop"), "BEGIN AS OF COMMIT 9999").1,
        "has no commit 9999",
    );
    run(
        node,
        "app",
        "DROP DATABASE shop; CREATE DATABASE back FROM shop",
    );
    assert_eq!(run(node, "back", COUNT), ["5"]);
    assert_says(
        &archive.verify(Some(node)).unwrap(),
        "has what the server has",
    );
    wait_until_shipped(&cluster);
    drop(cluster);

    for (commit, time, count) in &moments {
        let restored = archive.restore(&["--time", time]);
        assert_eq!(
            (restored.names(), restored.read("shop", COUNT)),
            (
                ["app", "other", "shop"].map(String::from).into(),
                count.clone()
            )
        );
        for flags in [["--time", time], ["--commit", commit]] {
            let restored = archive.restore(&[&["--database", "shop"], &flags[..]].concat());
            assert_eq!(
                (restored.names(), restored.read("shop", COUNT)),
                (vec!["shop".to_owned()], count.clone())
            );
        }
    }
    // The restored server has one shard, and so has its own backup, although the other shards' are still there.
    let restored = archive.restore(&[]);
    assert_says(&archive.refusal(&restored.data()), "may still be running");
    let mut server = restored.serve(&archive.flags(&["--backup-take-over"]));
    run(
        &server,
        "back",
        "INSERT INTO t VALUES (1); COMMIT; DROP DATABASE other",
    );
    assert!(server.stop().success());
    let restored = archive.restore(&[]);
    assert_eq!(
        (restored.read("back", COUNT), restored.names().len()),
        ("6".to_owned(), 12)
    );
}

#[test]
fn a_new_replica_does_not_use_a_take_over_flag_that_its_node_has_spent() {
    let archive = Archive::in_folder();
    let cluster = start(1, &archive.flags(&["--shards=2", "--backup-take-over"]));
    wait_until_shipped(&cluster);
    let layout = archive.files("shards").remove(0);
    let url = format!("file://{}/2", layout.display());
    let mut stranger = Server::with(&["--backup", &url]);
    run(&stranger, "app", &fill(1, 10));
    crate::archive::wait_until_shipped(&stranger);
    assert!(stranger.stop().success());

    let node = &cluster.nodes[0];
    node.run(&["cluster", "shards", "3"]);
    let backup = eventually("the new shard has tried its backup", || {
        let backup = node.cluster_status()["shards"][2]["backup"].clone();
        (backup["state"] == "refused" || backup["state"] == "shipping").then_some(backup)
    });
    assert_eq!(backup["state"], "refused", "{backup}");
    assert_says(backup["error"].as_str().unwrap(), "has already been used");
}

#[test]
fn a_database_that_is_dropped_after_its_move_was_cut_short_comes_back_whole() {
    let archive = Archive::in_folder();
    let mut cluster = start(1, &archive.flags(&["--shards=3"]));
    let mut random = seeded();
    for round in 0..4 {
        let node = &cluster.nodes[0];
        run(node, "app", "CREATE DATABASE shop");
        run(node, "shop", &fill(200 + round, 10_000));
        move_to(node, "shop", 1);
        archive.verify(Some(node)).unwrap();
        let began = std::time::Instant::now();
        move_to(node, "shop", 2);
        let (length, mut client) = (began.elapsed(), node.connect());
        let mover =
            std::thread::spawn(move || try_rows(&mut client, "ALTER DATABASE shop SET SHARD 1"));
        std::thread::sleep(length.mul_f64(random.f64()));
        cluster.restart(0);
        let node = &cluster.nodes[0];
        node.wait_until_healthy();
        let _cut_short = mover.join().unwrap();
        run(
            node,
            "app",
            &format!("DROP DATABASE shop; CREATE DATABASE back{round} FROM shop"),
        );
        assert_eq!(
            run(node, &format!("back{round}"), COUNT),
            [(200 + round).to_string()]
        );
    }
}

#[test]
fn a_restore_finds_a_database_whose_new_shard_had_not_shipped_it() {
    let archive = Archive::in_folder();
    let cluster = start(1, &archive.flags(&["--shards=3"]));
    let node = &cluster.nodes[0];
    run(
        node,
        "app",
        "CREATE DATABASE shop; CREATE USER admin PASSWORD 'secret' SUPERUSER; CREATE USER clerk PASSWORD 'secret'; GRANT READ ON DATABASE shop TO clerk",
    );
    let log_in = |server: &Server, user: &str| {
        postgres::Client::connect(
            &format!("postgres://{user}:secret@{}/shop", server.pg),
            postgres::NoTls,
        )
        .unwrap()
    };
    let admin = &mut log_in(node, "admin");
    let catch_up = || node.run(&["verify", "--password=secret", "--backup", &archive.url]);
    crate::common::rows(admin, "CREATE TABLE t(a); INSERT INTO t VALUES (1)");
    catch_up();
    let layout = archive.files("shards").remove(0);
    let segments = |shard: usize| {
        Vec::from_iter(
            std::fs::read_dir(layout.join(format!("{shard}/log")))
                .unwrap()
                .map(|file| file.unwrap().path()),
        )
    };
    let before = segments(2);
    crate::common::rows(
        admin,
        "ALTER DATABASE shop SET SHARD 2; INSERT INTO t VALUES (2)",
    );
    catch_up();
    drop(cluster);
    let count = || {
        crate::common::rows(
            &mut log_in(&archive.restore(&[]).serve(&[]), "clerk"),
            COUNT,
        )
    };
    assert_eq!(count(), ["2"]);
    segments(2)
        .iter()
        .filter(|file| !before.contains(file))
        .for_each(|file| std::fs::remove_file(file).unwrap());
    assert_eq!(count(), ["1"]);
    assert_says(
        &archive.restore(&[]).output,
        "\"shop\" is as it was when it moved",
    );
}

#[test]
fn a_restore_finds_what_shard_0_had_not_shipped_the_placement_of() {
    let archive = Archive::in_folder();
    let cluster = start(1, &archive.flags(&["--shards=4"]));
    let node = &cluster.nodes[0];
    wait_until_shipped(&cluster);
    let insert = |name| {
        run(
            node,
            name,
            "CREATE TABLE IF NOT EXISTS t(a); INSERT INTO t VALUES (1)",
        )
    };
    for name in ["moved", "dropped", "remade"] {
        run(node, "app", &format!("CREATE DATABASE {name}"));
        move_to(node, name, 1);
        insert(name);
    }
    move_to(node, "dropped", 2);
    insert("dropped");
    archive.verify(Some(node)).unwrap();
    let before = archive.files("log");

    move_to(node, "moved", 3);
    run(node, "app", "DROP DATABASE dropped; DROP DATABASE remade");
    run(node, "app", "CREATE DATABASE remade; CREATE DATABASE new");
    for name in ["remade", "new"] {
        move_to(node, name, 2);
    }
    for name in ["moved", "remade", "remade", "remade", "new"] {
        insert(name);
    }
    archive.verify(Some(node)).unwrap();
    drop(cluster);
    let unshipped = archive
        .files("log")
        .into_iter()
        .filter(|file| !before.contains(file));
    unshipped.for_each(|file| std::fs::remove_file(file).unwrap());

    let all = archive.restore(&[]);
    assert_says(&all.output, "\"new\" is newer than shard 0's backup");
    for (name, count) in [
        ("moved", "2"),
        ("dropped", "2"),
        ("remade", "3"),
        ("new", "1"),
    ] {
        assert_eq!(all.read(name, COUNT), count, "{name}");
        assert_eq!(
            archive.restore(&["--database", name]).read(name, COUNT),
            count,
            "{name} alone"
        );
    }
}

#[test]
fn moving_replicas_leaves_no_gap_in_the_backup() {
    let archive = Archive::in_folder();
    let mut cluster = start(1, &archive.flags(&["--shards=3", "--replicas=1"]));
    wait_until_shipped(&cluster);
    run(&cluster.nodes[0], "app", "CREATE DATABASE shop");
    run(&cluster.nodes[0], "shop", LEDGER);
    let new = cluster.add(&[]);
    cluster.nodes[new].wait_until_healthy();
    let writer = Writer::start(&cluster.nodes[new], "shop");
    cluster.nodes[new].run(&["cluster", "remove", "n0"]);
    writer.finish(&cluster.nodes[new], "shop");
    cluster.nodes.remove(0);
    assert_says(
        &archive.verify(Some(&cluster.nodes[0])).unwrap(),
        "has what the server has",
    );
    for shard in shards(&cluster.nodes[0].cluster_status()) {
        assert_eq!(
            (&shard["backup"]["timeline"], &shard["backup"]["gap"]),
            (&1.into(), &serde_json::Value::Null)
        );
    }
}
