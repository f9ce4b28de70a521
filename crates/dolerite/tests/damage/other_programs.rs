//! What an operator's shell can do to the file of a database that is being served.

use std::time::Duration;

use rusqlite::{Connection, ErrorCode};

use super::*;

#[track_caller]
fn assert_locked(path: &Path) {
    let connection = Connection::open(path).unwrap();
    connection.busy_timeout(Duration::ZERO).unwrap();
    for sql in ["SELECT * FROM sqlite_schema", "CREATE TABLE intruder (a)"] {
        let error = connection.execute_batch(sql).unwrap_err();
        assert_eq!(
            error.sqlite_error_code(),
            Some(ErrorCode::DatabaseBusy),
            "{sql}"
        );
    }
}

fn stock_answer(path: &Path, sql: &str) -> i64 {
    let connection = Connection::open(path).unwrap();
    connection.query_row(sql, [], |row| row.get(0)).unwrap()
}

#[test]
fn sqlite_finds_a_served_file_locked_whether_or_not_it_is_in_use() {
    let mut server = saved(&[]);
    assert_locked(&server.data().join("databases/other.db"));
    one(&server, "VACUUM; CREATE DATABASE new");
    let new = server.data().join("databases/new.db");
    eventually("the new file is in place", || new.exists().then_some(()));
    assert_locked(&new);
    assert_locked(&file_of(&server));

    assert!(server.stop().success());
    assert_eq!(
        stock_answer(&file_of(&server), "SELECT count(*) FROM accounts"),
        3000
    );
}

#[test]
fn a_removed_file_is_written_again() {
    let removals: [fn(&Server); 3] = [
        |server| fs::remove_file(file_of(server)).unwrap(),
        |server| fs::rename(file_of(server), server.scratch().join("moved.db")).unwrap(),
        |server| {
            fs::rename(
                server.data().join("databases"),
                server.scratch().join("moved"),
            )
            .unwrap()
        },
    ];
    for (remove, is_in_use) in removals.into_iter().zip([true, false, true]) {
        let mut server = saved(&[]);
        if is_in_use {
            one(&server, "UPDATE accounts SET visits = 1 WHERE id = 1");
        }
        remove(&server);
        eventually("the file is back", || {
            has_true_balance(&file_of(&server)).then_some(())
        });
        one(&server, "UPDATE accounts SET visits = 1 WHERE id <= 2");
        assert_locked(&file_of(&server));
        server.run(&["verify"]);
        assert!(log_of(&server).contains("app.db was removed while in use"));

        assert!(server.stop().success());
        assert_eq!(
            stock_answer(&file_of(&server), "SELECT sum(visits) FROM accounts"),
            2
        );
    }
}

#[test]
fn a_file_that_is_removed_just_before_the_stop_is_not_lost() {
    let mut server = saved(&[]);
    fs::remove_file(file_of(&server)).unwrap();
    assert!(server.stop().success());
    assert_eq!(
        stock_answer(&file_of(&server), "SELECT count(*) FROM accounts"),
        3000
    );
}

#[test]
fn a_file_that_takes_a_databases_name_is_set_aside() {
    let server = saved(&[]);
    let mine = server.scratch().join("mine");
    fs::write(&mine, "precious").unwrap();
    fs::rename(mine, file_of(&server)).unwrap();
    assert_true_balance(&server);
    let files = fs::read_dir(server.data().join("databases")).unwrap();
    let mut contents = files.map(|entry| fs::read(entry.unwrap().path()).unwrap());
    assert!(contents.any(|bytes| bytes == b"precious"));
}

#[test]
fn an_edit_while_the_server_was_stopped_is_never_served() {
    let mut server = saved(&[]);
    assert!(server.stop().success());
    let edit = "UPDATE accounts SET note = 'balance=9000' WHERE id = 1500";
    Connection::open(file_of(&server))
        .unwrap()
        .execute_batch(edit)
        .unwrap();
    server.restart();
    assert_eq!(failure(&mut server.connect(), BALANCE).0, "XX001");

    // The way to keep such an edit.
    let edited = server.scratch().join("edited.db");
    fs::copy(file_of(&server), &edited).unwrap();
    server.run(&["import", "app", edited.to_str().unwrap(), "--replace"]);
    assert_eq!(one(&server, BALANCE), "balance=9000");
}

#[test]
fn a_file_that_another_program_had_open_at_the_start_is_kept_and_then_locked() {
    for is_removed in [false, true] {
        let mut server = saved(&[]);
        assert!(server.stop().success());
        let reader = Connection::open(file_of(&server)).unwrap();
        reader
            .execute_batch("BEGIN; SELECT count(*) FROM accounts")
            .unwrap();
        server.restart();
        if is_removed {
            fs::remove_file(file_of(&server)).unwrap();
        }
        drop(reader);
        assert_true_balance(&server);
        eventually("the file is locked", || {
            let connection = Connection::open(file_of(&server)).unwrap();
            connection.busy_timeout(Duration::ZERO).unwrap();
            connection
                .execute_batch("SELECT count(*) FROM accounts")
                .err()
        });
        assert_locked(&file_of(&server));
    }
}
