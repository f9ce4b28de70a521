//! Getting out of a volume that is really full.

use postgres::{Client, NoTls};

use crate::common::cluster::{Cluster, eventually};
use crate::common::{Server, failure, rows, try_rows};
use crate::health::{assert_out_of_service, wait_until_faults_clear};
use crate::small_volume::SmallVolume;

const TABLE: &str = "CREATE TABLE t(id INTEGER PRIMARY KEY, body)";
const COUNT: &str = "SELECT count(*) FROM t";
const ROWS_AT_A_TIME: usize = 100;

/// Rows that are smaller than a page, so that deleting them needs a journal as large as they are.
fn insert(count: usize) -> String {
    format!(
        "WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n LIMIT {count}) \
         INSERT INTO t(body) SELECT randomblob(900) FROM n"
    )
}

fn open(server: &Server, database: &str) -> Client {
    Client::connect(&server.url(database), NoTls).unwrap()
}

fn create(server: &Server, database: &str, count: usize) -> Client {
    rows(
        &mut server.connect(),
        &format!("CREATE DATABASE {database}"),
    );
    let mut client = open(server, database);
    rows(&mut client, &format!("{TABLE}; {}", insert(count)));
    client
}

/// Inserts until that is refused, and returns how many rows were acknowledged.
fn fill(client: &mut Client) -> usize {
    let mut count = 0;
    loop {
        match try_rows(client, &insert(ROWS_AT_A_TIME)) {
            Ok(_) => count += ROWS_AT_A_TIME,
            Err(error) => {
                assert_eq!(error.code().unwrap().code(), "53100", "{error:?}");
                return count;
            }
        }
    }
}

/// Inserts until `server` says that it is full. A refusal can come a moment before some log is purged.
fn fill_up(server: &Server, client: &mut Client) -> usize {
    let mut count = 0;
    eventually("the volume stays full", || {
        let more = fill(client);
        count += more;
        server
            .get("/health")
            .filter(|reply| more == 0 && reply.0 == 503)
    });
    count
}

#[track_caller]
fn assert_exports(server: &Server, database: &str, count: usize) {
    let file = server.scratch().join("export.db");
    server.run(&["export", "--force", database, file.to_str().unwrap()]);
    let sqlite = rusqlite::Connection::open(file).unwrap();
    let sql = format!("SELECT ({COUNT}) || ' ' || integrity_check FROM pragma_integrity_check");
    let found: String = sqlite.query_row(&sql, [], |row| row.get(0)).unwrap();
    assert_eq!(found, format!("{count} ok"));
}

fn wait_until_writable(client: &mut Client) {
    eventually("there is room", || try_rows(client, &insert(1000)).ok());
}

#[test]
fn what_fills_the_volume_can_be_checkpointed_exported_deleted_and_vacuumed() {
    let Some(volume) = SmallVolume::of_mib(48) else {
        return;
    };
    let mut server = Server::in_folder(volume.server_folder(), &[]);
    let log = server.divert_log();
    server.restart();
    let mut client = create(&server, "big", 0);
    let count = fill_up(&server, &mut client);
    assert_out_of_service(&server, &log, "disk_full", "the disk is full");
    let metrics = server.metrics();
    assert!(metrics.sum("data_size_bytes") > 0.8 * metrics.sum("disk_total_bytes"));
    assert_eq!(metrics.sum("checkpoint_failures_total"), 0.0);
    assert_exports(&server, "big", count);
    assert!(server.stop().success());

    server.restart();
    let mut client = open(&server, "big");
    assert_eq!(failure(&mut client, &insert(3000)).0, "53100");
    assert_eq!(rows(&mut client, COUNT), [count.to_string()]);
    rows(&mut client, "DELETE FROM t WHERE id > 2000");
    wait_until_faults_clear(&server);
    // It fits only in the pages that were freed.
    rows(&mut client, &insert(1000));
    rows(&mut client, "DELETE FROM t WHERE id > 1000");
    wait_until_writable(&mut client);
    rows(&mut client, "DELETE FROM t WHERE id > 1000");
    eventually("VACUUM fits", || try_rows(&mut client, "VACUUM").ok());
    eventually("the space is back", || {
        (server.metrics().sum("disk_room_bytes") > 35e6).then_some(())
    });
    assert_exports(&server, "big", 1000);
}

#[test]
fn a_drop_frees_the_volume_while_its_sessions_stay_open() {
    let Some(volume) = SmallVolume::of_mib(32) else {
        return;
    };
    let mut server = Server::in_folder(volume.server_folder(), &[]);
    drop(create(&server, "old", 10_000));
    let mut client = create(&server, "new", 0);
    let count = fill_up(&server, &mut client);
    server.restart();
    let mut idle = open(&server, "old");
    assert_eq!(rows(&mut idle, COUNT), ["10000"]);

    rows(&mut server.connect(), "DROP DATABASE old");
    wait_until_faults_clear(&server);
    let more = fill(&mut open(&server, "new"));
    assert!(more > 5000, "{more}");
    assert!(server.stop().success());
    server.restart();
    assert_exports(&server, "new", count + more);
}

#[test]
fn the_reserve_outlasts_a_program_that_takes_every_byte() {
    let Some(volume) = SmallVolume::of_mib(64) else {
        return;
    };
    let mut server = Server::in_folder(volume.server_folder(), &[]);
    let log = server.divert_log();
    server.restart();
    drop(create(&server, "old", 5000));
    // More than the reserve, and not checkpointed yet.
    let mut client = create(&server, "new", 6000);
    eventually("the reserve covers the next checkpoint", || {
        let metrics = server.metrics();
        let saved =
            std::fs::metadata(server.data().join("databases/new.db")).map_or(0, |it| it.len());
        (metrics.sum("disk_reserve_bytes") + saved as f64 > 10e6).then_some(())
    });
    // It also takes what the checkpoint gives back.
    eventually("the volume stays full", || {
        volume.fill();
        server.get("/health").filter(|(status, _)| *status == 503)
    });
    assert_out_of_service(&server, &log, "disk_full", "the disk is full");
    volume.fill();
    assert_eq!(failure(&mut client, &insert(20_000)).0, "53100");
    assert!(server.stop().success());

    for is_clean in [true, false] {
        volume.fill();
        server.restart();
        volume.fill();
        assert_exports(&server, "old", 5000);
        if !is_clean {
            rows(&mut server.connect(), "DROP DATABASE old");
        } else {
            rows(&mut open(&server, "new"), "DELETE FROM t WHERE id > 1000");
        }
    }
    wait_until_faults_clear(&server);
    assert_exports(&server, "new", 1000);
    volume.remove_filler();
    wait_until_writable(&mut open(&server, "new"));
}

#[test]
fn a_checkpoint_that_cannot_fit_leaves_the_reserve_to_deletes_and_drops() {
    let Some(volume) = SmallVolume::of_mib(64) else {
        return;
    };
    let mut server = Server::in_folder(volume.server_folder(), &[]);
    drop(create(&server, "old", 15_000));
    assert!(server.stop().success());
    server.restart();
    // No checkpoint gets past this.
    let obstacle = server.data().join("shards/0/manifest.new");
    eventually("no manifest is being written", || {
        std::fs::create_dir(&obstacle).ok()
    });
    drop(create(&server, "new", 10_000));
    server.kill();
    std::fs::remove_dir(obstacle).unwrap();
    // As if the other program had come before the reserve had grown to cover those rows.
    let reserve = std::fs::File::options()
        .write(true)
        .open(server.data().join("reserve"));
    reserve.unwrap().set_len(4 << 20).unwrap();
    volume.fill();

    server.restart();
    eventually("checkpoints fail", || {
        (server.metrics().sum("checkpoint_failures_total") >= 2.0).then_some(())
    });
    assert!(server.metrics().sum("disk_reserve_bytes") > 3e6);
    assert_exports(&server, "new", 10_000);
    rows(&mut open(&server, "new"), "DELETE FROM t WHERE id > 9000");
    rows(&mut server.connect(), "DROP DATABASE old");
    wait_until_faults_clear(&server);
    assert!(server.stop().success());
    server.restart();
    assert_exports(&server, "new", 9000);
}

#[test]
fn work_that_cannot_fit_is_refused_and_leaves_room_for_the_rest() {
    let Some(volume) = SmallVolume::of_mib(32) else {
        return;
    };
    let server = Server::in_folder(volume.server_folder(), &[]);
    let mut client = create(&server, "big", 10);
    let (code, message) = failure(&mut client, &insert(40_000));
    assert!(code == "53100" && message.contains("it needs"), "{message}");

    let file = server.scratch().join("large.db");
    let sqlite = rusqlite::Connection::open(&file).unwrap();
    sqlite
        .execute_batch(&format!("{TABLE}; {}", insert(40_000)))
        .unwrap();
    let import = server.command(&["import", "large", file.to_str().unwrap()]);
    let said = String::from_utf8_lossy(&import.stderr);
    assert!(said.contains("the disk is full"), "{said}");

    wait_until_faults_clear(&server);
    wait_until_writable(&mut client);
    assert_exports(&server, "big", 1010);
}

#[test]
fn a_backup_that_keeps_up_gets_no_gap() {
    let Some(volume) = SmallVolume::of_mib(32) else {
        return;
    };
    let bucket = crate::common::scratch();
    let flag = format!("--backup=file://{}", bucket.path().display());
    let server = Server::in_folder(volume.server_folder(), &[&flag]);
    let backup = || server.cluster_status()["backup"].clone();
    let is_shipped =
        || Some(backup()).filter(|it| it["state"] == "shipping" && it["lag_entries"] == 0);
    eventually("the backup has begun", is_shipped);
    let mut client = create(&server, "big", 0);
    let count = fill_up(&server, &mut client);
    assert!(count > 20_000, "{count}");
    rows(&mut client, "DELETE FROM t WHERE id % 2 = 0");
    let status = eventually("the backup has everything", is_shipped);
    assert!(
        status["gap"].is_null() && status["timeline"] == 1,
        "{status}"
    );
}

fn cluster_on(volumes: &[SmallVolume], flags: &[&str]) -> Cluster {
    Cluster::in_folders(
        volumes.iter().map(SmallVolume::server_folder).collect(),
        flags,
    )
}

fn three_volumes() -> Option<Vec<SmallVolume>> {
    (0..3).map(|_| SmallVolume::of_mib(32)).collect()
}

#[test]
fn a_cluster_that_is_full_on_every_node_gets_out_after_a_restart() {
    for flags in [&[][..], &["--shards=8"]] {
        let Some(volumes) = three_volumes() else {
            return;
        };
        let mut cluster = cluster_on(&volumes, flags);
        drop(create(&cluster.nodes[0], "old", 5000));
        let mut client = create(&cluster.nodes[0], "new", 0);
        let count = fill(&mut client);
        assert!(count > 5000, "{count}");
        volumes.iter().for_each(SmallVolume::fill);
        for node in 0..3 {
            assert!(cluster.nodes[node].stop().success());
        }
        volumes.iter().for_each(SmallVolume::fill);
        (0..3).for_each(|node| cluster.restart(node));

        let mut client = eventually("there is a leader", || {
            let mut client = Client::connect(&cluster.nodes[1].url("new"), NoTls).ok()?;
            try_rows(&mut client, COUNT).is_ok().then_some(client)
        });
        assert_exports(&cluster.nodes[2], "new", count);
        rows(&mut client, "DELETE FROM t WHERE id > 4000");
        rows(&mut cluster.nodes[0].connect(), "DROP DATABASE old");
        cluster.nodes.iter().for_each(wait_until_faults_clear);
        wait_until_writable(&mut client);
        cluster.nodes[0].run(&["verify"]);
    }
}

#[test]
fn a_leader_whose_volume_alone_is_full_hands_over() {
    let Some(volumes) = three_volumes() else {
        return;
    };
    let cluster = cluster_on(&volumes, &[]);
    let leader = cluster.leader();
    let mut client = create(&cluster.nodes[leader], "big", 10);
    eventually("another node leads", || {
        volumes[leader].fill();
        (cluster.leader() != leader).then_some(())
    });
    eventually("writes go on", || try_rows(&mut client, &insert(100)).ok());
    volumes[leader].remove_filler();
    wait_until_faults_clear(&cluster.nodes[leader]);
}

#[test]
fn a_leader_with_room_does_not_use_up_its_followers_reserves() {
    let volumes = [256, 32, 32].map(SmallVolume::of_mib);
    let Some(volumes) = volumes.into_iter().collect::<Option<Vec<_>>>() else {
        return;
    };
    let cluster = cluster_on(&volumes, &[]);
    eventually("the largest volume leads", || {
        cluster.nodes[0].command(&["cluster", "handover", "n0"]);
        (cluster.leader() == 0).then_some(())
    });
    let mut client = create(&cluster.nodes[0], "big", 0);
    eventually("the followers stay full", || {
        let is_full = |node: usize| cluster.nodes[node].get("/health").unwrap().0 == 503;
        (fill(&mut client) == 0 && is_full(1) && is_full(2)).then_some(())
    });
    let (_, message) = failure(&mut client, &insert(2000));
    assert!(message.contains("other nodes"), "{message}");
    rows(&mut cluster.nodes[1].connect(), "DROP DATABASE big");
    cluster.nodes.iter().for_each(wait_until_faults_clear);
}
