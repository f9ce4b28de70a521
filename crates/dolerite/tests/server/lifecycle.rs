//! Starting, refusing to start, and stopping.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::common::{BINARY, Server, rows, scratch, seeded, serve_command, try_rows};
use crate::load::{Load, TIGHT_BUDGETS};
use crate::raw::Raw;
use crate::support::*;

/// Checks that the server exits with an error that has all of `words`.
#[track_caller]
fn is_refused(command: &mut Command, words: &[&str]) {
    let command = command.stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = KillOnDrop(command.spawn().unwrap());
    eventually("the server exits", || child.0.try_wait().unwrap().is_some());
    let message = std::io::read_to_string(child.0.stderr.take().unwrap()).unwrap();
    let status = child.0.wait().unwrap();
    assert!(matches!(status.code(), Some(1 | 2)), "{status}: {message}");
    for word in words {
        assert!(message.contains(word), "no {word:?} in: {message}");
    }
}

struct KillOnDrop(std::process::Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill().unwrap();
    }
}

/// Listens nowhere, unless a flag is added.
fn serve_nothing(data: &Path) -> Command {
    let mut command = Command::new(BINARY);
    command.envs([("DOLERITE_PG", "off"), ("DOLERITE_HTTP", "off")]);
    command.env("DOLERITE_BEDROCK", "off");
    command.env("DOLERITE_REDIS", "off");
    command.args(["serve", "--data"]).arg(data);
    command
}

#[test]
fn health_says_that_it_serves() {
    let server = Server::start();
    assert!(http_get(&server, "/health").starts_with("HTTP/1.1 200"));
    assert!(http_get(&server, "/nothing").starts_with("HTTP/1.1 404"));
}

#[test]
fn sigterm_under_load_leaves_a_complete_sqlite_file() {
    let mut random = seeded();
    for flags in [&TIGHT_BUDGETS[..], &[]] {
        let mut server = Server::with(flags);
        let load = Load::new(&server, &mut random);
        for _ in 0..2 {
            let duration = Duration::from_millis(random.u64(..300));
            load.run_until(&mut server, duration, |server| {
                assert_eq!(server.stop().code(), Some(0));
            });
            let sqlite = open_database_file(&server);
            load.check(|sql| sqlite_rows(&sqlite, sql).unwrap());
            server.restart();
        }
    }
}

#[test]
fn sigterm_ends_whatever_clients_are_doing() {
    let mut server = Server::with(&["--threads=1"]);
    let mut asynchronous = server.connect();
    run(
        &mut asynchronous,
        "CREATE TABLE t(x); INSERT INTO t VALUES ('first')",
    );
    let [
        mut idle,
        mut reader,
        mut writer,
        mut queued,
        mut endless,
        mut stalled,
    ] = std::array::from_fn(|_| Raw::connect(&server));
    reader.query("BEGIN; SELECT * FROM t").succeeds();
    run(
        &mut asynchronous,
        "SET synchronous_commit = off; INSERT INTO t VALUES ('asynchronous')",
    );
    stalled.send(&format!("SELECT i, x FROM {}, t", series(1 << 40)));
    wait_until_idle(&server);
    writer
        .query("BEGIN; INSERT INTO t VALUES ('open')")
        .succeeds();
    queued.send("BEGIN; INSERT INTO t VALUES ('queued')");
    endless.send(ENDLESS);
    wait_until_busy(&server);

    assert_eq!(server.stop().code(), Some(0));
    // Stopping the writer may hand it the write lock a moment before it is stopped itself.
    while queued.reply().error.is_none() {}
    for client in [&mut idle, &mut reader, &mut writer, &mut endless] {
        client.reply().fails("57P01", "stopping");
    }
    let kept = sqlite_rows(&open_database_file(&server), "SELECT x FROM t");
    assert_eq!(kept.unwrap(), ["first", "asynchronous"]);
}

#[test]
fn sigterm_does_not_wait_for_a_function_that_cannot_be_interrupted() {
    let mut server = Server::start();
    let mut client = Raw::connect(&server);
    client
        .query("CREATE TABLE t(x); INSERT INTO t VALUES ('kept')")
        .succeeds();
    client.send(
        "INSERT INTO t SELECT instr(printf('%.*c', 20000000, 'a'), printf('%.*cb', 10000000, 'a'))",
    );
    wait_until_busy(&server);
    assert_eq!(server.stop().code(), Some(0));
    let kept = sqlite_rows(&open_database_file(&server), "SELECT x FROM t");
    assert_eq!(kept.unwrap(), ["kept"]);
}

#[test]
fn a_second_server_on_the_folder_is_refused() {
    let server = Server::start();
    let data = server.data();
    is_refused(
        &mut serve_command(&data),
        &["another server", data.to_str().unwrap()],
    );
    run(&mut server.connect(), "CREATE TABLE t(x)");
}

#[test]
fn a_taken_port_is_refused() {
    let (folder, taken) = (scratch(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = taken.local_addr().unwrap().to_string();
    for flag in ["--pg", "--http", "--redis"] {
        let mut command = serve_nothing(folder.path());
        is_refused(command.args([flag, &address]), &[flag, &address, "in use"]);
    }
}

#[test]
fn an_address_off_loopback_is_refused() {
    let folder = scratch();
    for flag in ["--pg", "--http", "--redis"] {
        let mut command = serve_nothing(folder.path());
        is_refused(
            command.args([flag, "0.0.0.0:0"]),
            &["0.0.0.0", "--insecure"],
        );
    }
}

#[test]
fn bad_values_are_refused_before_anything_is_made() {
    let folder = scratch();
    let data = folder.path().join("data");
    for (flag, value) in [
        ("--pg", "5433"),
        ("--http", "127.0.0.1:99999"),
        ("--threads", "0"),
        ("--threads", "many"),
        ("--max-connections", "0"),
        ("--max-prepared", "0"),
        ("--max-message", "2GiB"),
        ("--page-memory", "256"),
        ("--page-memory", "lots"),
        ("--lock-timeout", "30"),
        ("--lock-timeout", "1year"),
        ("--login-timeout", "0s"),
        ("--idle-writer-timeout", "0s"),
        ("--max-transaction-age", "0s"),
    ] {
        is_refused(serve_nothing(&data).args([flag, value]), &[flag, value]);
        let variable = format!("DOLERITE{}", flag[1..].replace('-', "_").to_uppercase());
        is_refused(serve_nothing(&data).env(variable, value), &[flag, value]);
    }
    assert!(!data.exists());

    fs::write(&data, "not a folder").unwrap();
    is_refused(
        &mut serve_nothing(&data),
        &["data folder", data.to_str().unwrap()],
    );
}

/// A killed server whose commits are all in its one log segment, and that segment.
fn killed_with_a_log() -> (Server, PathBuf) {
    let mut server = Server::start();
    let mut client = server.connect();
    run(&mut client, "CREATE TABLE t(x)");
    for number in 0..20 {
        run(
            &mut client,
            &format!("INSERT INTO t VALUES ('row {number} of the log')"),
        );
    }
    server.kill();
    let files = fs::read_dir(server.data().join("shards/0/log")).unwrap();
    let segment = files.map(|file| file.unwrap().path()).max().unwrap();
    (server, segment)
}

fn damage(segment: &Path, text: &str) {
    let bytes = fs::read(segment).unwrap();
    let offset = bytes
        .windows(text.len())
        .position(|window| window == text.as_bytes());
    let file = fs::File::options().write(true).open(segment).unwrap();
    file.write_all_at(b"?", offset.unwrap() as u64).unwrap();
}

#[test]
fn a_damaged_log_is_refused_and_left_as_it_is() {
    let (mut server, segment) = killed_with_a_log();
    let intact = fs::read(&segment).unwrap();
    damage(&segment, "row 10 of");
    let words = [segment.to_str().unwrap(), "damaged at offset"];
    is_refused(&mut serve_command(&server.data()), &words);

    fs::write(&segment, intact).unwrap();
    server.restart();
    assert_eq!(one(&mut server.connect(), "SELECT count(*) FROM t"), "20");
}

#[test]
fn a_missing_log_is_refused() {
    let (server, _) = killed_with_a_log();
    fs::remove_dir_all(server.data().join("shards/0/log")).unwrap();
    is_refused(&mut serve_command(&server.data()), &["log", "missing"]);
}

#[test]
fn a_torn_end_of_the_log_is_dropped() {
    let (mut server, segment) = killed_with_a_log();
    damage(&segment, "row 19 of");
    // It would show that the last write had been acknowledged.
    fs::remove_file(server.data().join("shards/0/watermark")).unwrap();
    server.restart();
    let counts = "SELECT count(*) FROM t; INSERT INTO t VALUES (1); PRAGMA integrity_check";
    assert_eq!(rows(&mut server.connect(), counts), ["19", "ok"]);
}

#[test]
fn a_database_file_that_has_lost_its_end_is_never_served() {
    let mut server = Server::start();
    let fill = format!(
        "CREATE TABLE t AS SELECT randomblob(1000) FROM {}",
        series(100)
    );
    run(&mut server.connect(), &fill);
    assert!(server.stop().success());
    let path = server.data().join("databases/app.db");
    fs::File::options()
        .write(true)
        .open(path)
        .unwrap()
        .set_len(8192)
        .unwrap();

    server.restart();
    let read = postgres::Client::connect(&server.url("app"), postgres::NoTls)
        .and_then(|mut client| try_rows(&mut client, "SELECT count(*) FROM t"));
    let error = read.unwrap_err();
    let error = error.as_db_error().unwrap();
    assert!(error.message().contains("app.db"), "{error:?}");
}
