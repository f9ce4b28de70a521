//! An export is a complete SQLite file, or no file.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use rusqlite::Connection;
use rustix::process::{Pid, Signal, kill_process};

use crate::common::{Server, rows};
use crate::{ROWS, assert_fails, command, files_beside, outcome, query, sqlite_file};

fn read(path: &Path, sql: &str) -> String {
    Connection::open(path)
        .unwrap()
        .query_row(sql, [], |row| row.get(0))
        .unwrap()
}

#[test]
fn virtual_tables_work_after_the_way_in_and_the_way_out() {
    let server = Server::start();
    let schema = "CREATE VIRTUAL TABLE doc USING fts5(body, tokenize = 'porter'); INSERT INTO doc VALUES ('running');
                  CREATE VIRTUAL TABLE box USING rtree(id, low, high); INSERT INTO box VALUES (7, 1, 2)";
    let (path, _) = sqlite_file(&server, "source", schema);
    outcome(&mut command(&server, "import", "b", &path)).unwrap();
    let search = "SELECT group_concat(body) FROM doc, box WHERE doc MATCH 'run' AND low < 5";
    assert_eq!(
        query(
            &server,
            "b",
            &format!("{search}; INSERT INTO doc VALUES ('runs')")
        ),
        ["running"]
    );
    let copy = server.scratch().join("copy.db");
    outcome(&mut command(&server, "export", "b", &copy)).unwrap();
    assert_eq!(read(&copy, search), "running,runs");
}

#[test]
fn an_empty_database_goes_out_and_in() {
    let server = Server::start();
    let copy = server.scratch().join("copy.db");
    outcome(&mut command(&server, "export", "app", &copy)).unwrap();
    outcome(&mut command(&server, "import", "b", &copy)).unwrap();
    assert_eq!(
        query(&server, "b", "CREATE TABLE t(x); SELECT count(*) FROM t"),
        ["0"]
    );
}

#[test]
fn an_export_is_consistent_while_writes_and_checkpoints_go_on() {
    let server = Server::with(&["--checkpoint-log-size", "256KiB"]);
    query(&server, "app", ROWS);
    let (copy, is_done) = (server.scratch().join("copy.db"), AtomicBool::new(false));
    let mut writer = server.connect();
    let check = "SELECT count(*) || ' ' || (SELECT * FROM pragma_integrity_check) FROM t";
    let checks: Vec<_> = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                let rotate = "INSERT INTO t(body) VALUES (hex(randomblob(2000))); DELETE FROM t WHERE id = (SELECT min(id) FROM t)";
                rows(&mut writer, rotate);
            }
        });
        let export = |_| {
            outcome(command(&server, "export", "app", &copy).arg("--force"))
                .map(|()| read(&copy, check))
        };
        let checks = (0..10).map(export).collect();
        is_done.store(true, SeqCst);
        checks
    });
    assert_eq!(checks, vec![Ok("1000 ok".to_owned()); 10]);
}

#[test]
fn nothing_is_overwritten_by_accident() {
    let server = Server::start();
    let (path, application) = sqlite_file(&server, "mine", ROWS);
    let before = files_beside(&path);
    assert_fails(&mut command(&server, "export", "app", &path), "--force");
    assert_fails(
        command(&server, "export", "missing", &path).arg("--force"),
        "does not exist",
    );
    assert!(files_beside(&path) == before);
    application
        .execute_batch("PRAGMA journal_mode = WAL; DELETE FROM t")
        .unwrap();
    assert_fails(
        command(&server, "export", "app", &path).arg("--force"),
        "-wal",
    );
}

#[test]
fn a_download_that_is_broken_off_or_interrupted_leaves_no_file() {
    let server = Server::start();
    let (path, _) = sqlite_file(&server, "mine", ROWS);
    let before = files_beside(&path);
    let mock = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", mock.local_addr().unwrap());
    for is_interrupted in [false, true] {
        let mut export = command(&server, "export", "app", &path);
        let mut export = export.args(["--force", "--server", &url]).spawn().unwrap();
        let (mut socket, _) = mock.accept().unwrap();
        BufReader::new(&socket)
            .lines()
            .find(|line| line.as_ref().unwrap().is_empty());
        let half = "HTTP/1.1 200 OK\r\nContent-Type: application/vnd.sqlite3\r\nContent-Length: 8192\r\n\r\nSQLite";
        socket.write_all(half.as_bytes()).unwrap();
        match is_interrupted {
            true => kill_process(Pid::from_child(&export), Signal::TERM).unwrap(),
            false => socket.shutdown(std::net::Shutdown::Both).unwrap(),
        }
        assert!(!export.wait().unwrap().success());
        assert!(
            files_beside(&path) == before,
            "is_interrupted: {is_interrupted}"
        );
    }
}
