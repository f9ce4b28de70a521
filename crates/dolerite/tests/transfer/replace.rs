//! `import --replace`, which is one commit: whatever happens, the database is the old or the new, with its grants.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use postgres::{Client, NoTls};
use rustix::process::Signal;

use crate::common::cluster::{Cluster, eventually};
use crate::common::{Server, compile_library, failure, rows, try_rows};
use crate::{ROWS, assert_fails, command, outcome, query, sqlite_file};

const ADMIN: [&str; 2] = ["--admin-password", "pw"];

fn log_in(server: &Server, user: &str, database: &str) -> Result<Client, postgres::Error> {
    Client::connect(
        &format!("postgres://{user}:pw@{}/{database}", server.pg),
        NoTls,
    )
}

fn replace(server: &Server, name: &str, file: &Path) -> Command {
    let mut command = command(server, "import", name, file);
    command.args(["--replace", "--password=pw"]);
    command
}

/// Two files that differ in nothing but their rows, each of which has the file's number.
fn twins(server: &Server) -> [PathBuf; 2] {
    [0, 1].map(|number| {
        let fill = format!(
            "CREATE TABLE t(file, body); WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 3000)
             INSERT INTO t SELECT {number}, randomblob(1000) FROM n"
        );
        sqlite_file(server, &format!("twin{number}"), &fill).0
    })
}

fn set_up(server: &Server, file: &Path) -> Client {
    outcome(&mut replace(server, "shop", file)).unwrap();
    let mut admin = log_in(server, "admin", "app").unwrap();
    rows(
        &mut admin,
        "CREATE USER ann PASSWORD 'pw'; GRANT READ ON DATABASE shop TO ann",
    );
    admin
}

/// Which of the twins a user who is no superuser finds, once the server answers.
#[track_caller]
fn twin_in(server: &Server) -> usize {
    let sql = "SELECT file, count(*) FROM t GROUP BY file; PRAGMA integrity_check";
    let found = eventually("the database can be read", || {
        match log_in(server, "ann", "shop").and_then(|mut ann| try_rows(&mut ann, sql)) {
            Ok(found) => Some(found.join(" ")),
            Err(error) => {
                let code = error.code().map_or("", |code| code.code());
                assert!(["40001", "57P03"].contains(&code), "{error:?}");
                None
            }
        }
    });
    let whole = ["0|3000 ok", "1|3000 ok"];
    whole.iter().position(|one| *one == found).expect(&found)
}

/// Imports through the first of `nodes`, while one after another gets a signal at an ever later step on its disk.
fn interrupt_imports(nodes: &mut [Server], files: &[PathBuf; 2]) {
    for node in nodes.iter_mut() {
        let library = compile_library("transfer/stop_at_step.c", node.scratch());
        node.restart_after(&format!(
            "export LD_PRELOAD={library:?} && cd {:?}",
            node.scratch()
        ));
    }
    let (mut present, mut outcomes, mut unreached) = (0, [0; 2], 0);
    let steps = (1..).flat_map(|step| [Signal::KILL, Signal::TERM].map(|by| (step, by)));
    for (round, (step, signal)) in steps.enumerate() {
        nodes.iter().for_each(Server::wait_until_healthy);
        let (wanted, victim) = (1 - present, round % nodes.len());
        let order = nodes[victim].scratch().join("step");
        fs::write(&order, format!("{step} {}", signal.as_raw())).unwrap();
        let has_succeeded = outcome(&mut replace(&nodes[0], "shop", &files[wanted])).is_ok();
        // A clean stop takes the remaining steps, which move the new file into place.
        nodes[victim].stop();
        let is_reached = fs::remove_file(&order).is_err();
        nodes[victim].restart();
        nodes.iter().for_each(Server::wait_until_healthy);
        present = twin_in(&nodes[victim]);
        println!(
            "{signal:?} to node {victim} at step {step}: replaced: {}",
            present == wanted
        );
        assert!(present == wanted || !has_succeeded);
        outcomes[usize::from(present == wanted)] += 1;
        unreached = if is_reached { 0 } else { unreached + 1 };
        if unreached == nodes.len() {
            break;
        }
    }
    assert!(outcomes[0] > 0 && outcomes[1] > 0, "{outcomes:?}");
    outcome(&mut replace(&nodes[0], "shop", &files[1 - present])).unwrap();
    for node in nodes.iter() {
        assert_eq!(twin_in(node), 1 - present);
    }
    nodes[0].run(&["verify", "--password=pw"]);
}

#[test]
fn a_stop_at_any_step_leaves_the_old_or_the_new_on_one_node() {
    let server = Server::with(&ADMIN);
    let files = twins(&server);
    set_up(&server, &files[0]);
    interrupt_imports(&mut [server], &files);
}

#[test]
fn a_stop_at_any_step_leaves_the_old_or_the_new_on_three_nodes_with_shards() {
    let mut cluster = Cluster::with(3, &[&ADMIN[..], &["--shards=2"]].concat());
    let files = twins(&cluster.nodes[0]);
    let mut admin = set_up(&cluster.nodes[0], &files[0]);
    rows(&mut admin, "ALTER DATABASE shop SET SHARD 1");
    interrupt_imports(&mut cluster.nodes, &files);
}

#[test]
fn open_sessions_see_the_new_file_whatever_its_shape() {
    let server = Server::start();
    let mut client = server.connect();
    let shapes = [
        "",
        "",
        "PRAGMA page_size = 512;",
        "PRAGMA encoding = 'UTF-16le';",
        "PRAGMA auto_vacuum = 1;",
    ];
    for (number, shape) in shapes.iter().enumerate() {
        // Each file has the same change counter and schema cookie.
        let sql = format!("{shape} CREATE TABLE t(c{number}); INSERT INTO t VALUES ('é{number}')");
        let (file, _) = sqlite_file(&server, &format!("shape{number}"), &sql);
        outcome(&mut replace(&server, "app", &file)).unwrap();
        assert_eq!(
            rows(&mut client, &format!("SELECT c{number} FROM t")),
            [format!("é{number}")]
        );
        rows(
            &mut client,
            &format!("INSERT INTO t(c{number}) VALUES ('ü')"),
        );
        assert_eq!(
            rows(
                &mut client,
                "SELECT max(t.rowid) FROM t; PRAGMA foreign_keys"
            ),
            ["2", "1"]
        );
    }
}

#[test]
fn a_transaction_that_read_the_old_file_does_not_write_to_the_new() {
    let server = Server::start();
    let (file, _) = sqlite_file(&server, "new", ROWS);
    let mut client = server.connect();
    rows(
        &mut client,
        "CREATE TABLE t(id INTEGER PRIMARY KEY, body TEXT)",
    );
    assert_eq!(rows(&mut client, "BEGIN; SELECT count(*) FROM t"), ["0"]);
    outcome(&mut replace(&server, "app", &file)).unwrap();
    assert_eq!(rows(&mut client, "SELECT count(*) FROM t"), ["0"]);
    assert_eq!(failure(&mut client, "DELETE FROM t; COMMIT").0, "40001");
    assert_eq!(query(&server, "app", "SELECT count(*) FROM t"), ["1000"]);
}

#[test]
fn an_empty_file_replaces_nothing() {
    let server = Server::start();
    query(&server, "app", ROWS);
    let empty = server.scratch().join("empty.db");
    fs::write(&empty, "").unwrap();
    assert_fails(&mut replace(&server, "app", &empty), "the file is empty");
    assert_eq!(query(&server, "app", "SELECT count(*) FROM t"), ["1000"]);
}

#[test]
fn a_database_that_is_beyond_repair_can_be_replaced() {
    for loses_hashes in [false, true] {
        let mut server = Server::with(&ADMIN);
        let files = twins(&server);
        set_up(&server, &files[0]);
        assert!(server.stop().success());
        fs::write(server.data().join("databases/shop.db"), [7; 5000]).unwrap();
        if loses_hashes {
            let hashes = fs::read_dir(server.data().join("shards/0/hashes")).unwrap();
            hashes.for_each(|entry| fs::remove_file(entry.unwrap().path()).unwrap());
        }
        server.restart();
        let read = log_in(&server, "ann", "shop")
            .and_then(|mut ann| try_rows(&mut ann, "SELECT * FROM t"));
        assert!(read.is_err());
        outcome(&mut replace(&server, "shop", &files[1])).unwrap();
        assert_eq!(twin_in(&server), 1);
        server.run(&["verify", "--password=pw"]);
        server.restart();
        assert_eq!(twin_in(&server), 1);
        assert!(server.stop().success());
    }
}
