//! Creating, listing and dropping databases.

use std::fs;
use std::thread;

use postgres::Client;

use crate::clients::*;
use crate::common::{Server, rows, try_rows};
use crate::raw::Raw;

fn open(server: &Server, database: &str) -> Client {
    log_in(server, "anyone", "", database).unwrap()
}

fn files_in(server: &Server, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(server.data().join(folder)).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.collect();
    names.sort();
    names
}

#[test]
fn databases_are_separate_and_outlast_a_kill() {
    let mut server = Server::start();
    let sql = r#"CREATE DATABASE shop; create database "Shop-2.x"; CREATE DATABASE gone;
                 CREATE DATABASE IF NOT EXISTS shop; DROP DATABASE gone; DROP DATABASE IF EXISTS gone"#;
    rows(&mut server.connect(), sql);
    rows(&mut open(&server, "shop"), "CREATE TABLE t AS SELECT 7");
    server.restart();

    let client = &mut server.connect();
    assert_eq!(rows(client, "SHOW DATABASES"), ["Shop-2.x", "app", "shop"]);
    assert_eq!(rows(&mut open(&server, "shop"), "SELECT * FROM t"), ["7"]);
    assert_fails(client, "SELECT * FROM t", "42P01", "no such table");
    assert_fails(client, "CREATE DATABASE shop", "42P04", "already exists");
    assert_fails(client, "DROP DATABASE gone", UNKNOWN_DATABASE, "gone");
    let (code, message) = refusal(&server, "anyone", "", "gone");
    assert_eq!(code, UNKNOWN_DATABASE);
    assert!(message.contains("SHOW DATABASES") && message.contains("CREATE DATABASE"));

    assert!(server.stop().success());
    let expected = ["Shop-2.x.db", "app.db", "shop.db"];
    assert_eq!(files_in(&server, "databases"), expected);
}

/// A power cut may take a new database's file, which is not synced: only the log is.
#[test]
fn a_new_database_is_rebuilt_from_the_log_alone() {
    let mut server = Server::start();
    rows(
        &mut server.connect(),
        "CREATE DATABASE a; CREATE DATABASE b",
    );
    rows(&mut open(&server, "a"), "CREATE TABLE t AS SELECT 7");
    server.kill();
    let staged = files_in(&server, "shards/0/staging");
    assert!(staged.len() >= 2, "{staged:?}");
    fs::remove_dir_all(server.data().join("shards/0/staging")).unwrap();

    server.restart();
    assert_eq!(rows(&mut open(&server, "a"), "SELECT * FROM t"), ["7"]);
    rows(&mut open(&server, "b"), "CREATE TABLE t(n)");
    assert!(server.stop().success());
    assert_eq!(files_in(&server, "databases"), ["a.db", "app.db", "b.db"]);
}

#[test]
fn a_name_cannot_leave_the_folder_or_reach_the_system_database() {
    let mut server = Server::start();
    let client = &mut server.connect();
    rows(client, "CREATE USER root PASSWORD 'pw' SUPERUSER");
    let long = "n".repeat(64);
    for name in ["../up", "a/b", "..", ".hidden", "", "-x", "a b", "é", &long] {
        let sql = format!("CREATE DATABASE \"{name}\"");
        assert_fails(client, &sql, "42000", "is not a database name");
    }
    for name in ["_system", "_SYSTEM", "IF NOT EXISTS _system"] {
        assert_fails(
            client,
            &format!("CREATE DATABASE {name}"),
            "42000",
            "reserved",
        );
    }
    for sql in [
        "DROP DATABASE _system",
        "CREATE DATABASE b FROM _system",
        "GRANT READ ON DATABASE _system TO root",
    ] {
        assert_fails(client, sql, UNKNOWN_DATABASE, "does not exist");
    }
    for name in ["_system", "../databases/app", "app.db", "./app"] {
        assert_eq!(refusal(&server, "root", "pw", name).0, UNKNOWN_DATABASE);
    }
    assert_fails(client, "CREATE DATABASE my-db", "42601", "near \"-\"");
    assert_eq!(rows(client, "SHOW DATABASES"), ["app"]);

    assert!(server.stop().success());
    assert_eq!(
        files_in(&server, "."),
        ["databases", "lock", "reserve", "shards"]
    );
    assert_eq!(files_in(&server, "databases"), ["_system.db", "app.db"]);
}

#[test]
fn a_stray_file_is_never_taken_for_a_database() {
    let server = Server::start();
    fs::write(server.data().join("databases/b.db"), "someone's").unwrap();
    let sql = "CREATE DATABASE IF NOT EXISTS b";
    assert_fails(&mut server.connect(), sql, "42P04", "is in the way");
}

#[test]
fn sqlite_keeps_the_words_that_the_commands_use() {
    let server = Server::start();
    let sql = "CREATE TABLE user(database, token, grant); CREATE TABLE token(n); DROP TABLE token;
               ALTER TABLE user ADD revoke; INSERT INTO user VALUES (1, 2, 3, 4); SELECT * FROM user";
    assert_eq!(rows(&mut server.connect(), sql), ["1|2|3|4"]);
}

#[test]
fn a_transaction_refuses_them_and_so_does_a_batch_that_has_written() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.set_up("CREATE TABLE t(n)");
    let replies = client.query("BEGIN; CREATE DATABASE b");
    assert_eq!(replies, "BEGIN | ERROR 25001 | E");
    client.set_up("ROLLBACK");

    let sql = "CREATE DATABASE b; DROP DATABASE b; INSERT INTO t VALUES (2); CREATE DATABASE b";
    let expected = "CREATE DATABASE | DROP DATABASE | INSERT 0 1 | ERROR 25001 | I";
    assert_eq!(client.query(sql), expected);

    // With no Sync the batch is not over, and yet another session can write.
    let replies = client.run("CREATE DATABASE c", &[]).flush(4);
    assert!(replies.ends_with("CREATE DATABASE"), "{replies}");
    let sql = "SET lock_timeout = '5s'; INSERT INTO t VALUES (4); SELECT n FROM t";
    assert_eq!(rows(&mut server.connect(), sql), ["4"]);
}

#[test]
fn sessions_on_a_dropped_database_fail_and_never_reach_its_successor() {
    let server = Server::start();
    let app = &mut server.connect();
    rows(app, "CREATE DATABASE b");
    let [idle, reader, writer] = &mut [(); 3].map(|()| open(&server, "b"));
    assert_fails(idle, "DROP DATABASE b", "55006", "connect to another");
    rows(idle, "CREATE TABLE t AS SELECT 1 AS n");
    rows(reader, "BEGIN; SELECT * FROM t");
    rows(writer, "BEGIN; INSERT INTO t VALUES (2)");

    rows(app, "DROP DATABASE b WITH (FORCE); CREATE DATABASE b");
    for (client, sql) in [(reader, "SELECT * FROM t"), (writer, "COMMIT")] {
        assert_fails(client, sql, UNKNOWN_DATABASE, "\"b\" has been dropped");
    }
    for sql in ["CREATE TABLE u(n)", "DROP DATABASE app"] {
        assert_fails(idle, sql, UNKNOWN_DATABASE, "\"b\" has been dropped");
    }
    let sql = "SELECT count(*) FROM sqlite_schema";
    assert_eq!(rows(&mut open(&server, "b"), sql), ["0"]);
}

#[test]
fn of_racing_clients_exactly_one_wins_and_the_others_find_its_work() {
    const NAMES: usize = 40;
    let server = Server::start();
    let race = |verb: &str, lost: &str, exists_after: bool| {
        let run = || {
            let client = &mut server.connect();
            let has_won = |number: &usize| {
                let name = format!("d{number}");
                let outcome = try_rows(client, &format!("{verb} DATABASE {name}"));
                if let Err(error) = &outcome {
                    assert_eq!(error.code().unwrap().code(), lost, "{error:?}");
                }
                assert_eq!(rows(client, "SHOW DATABASES").contains(&name), exists_after);
                outcome.is_ok()
            };
            (0..NAMES).filter(has_won).count()
        };
        let wins = thread::scope(|scope| [(); 6].map(|()| scope.spawn(run)).map(|one| one.join()));
        assert_eq!(wins.map(Result::unwrap).iter().sum::<usize>(), NAMES);
    };
    race("CREATE", "42P04", true);
    race("DROP", UNKNOWN_DATABASE, false);
}

#[test]
fn a_change_that_cannot_be_logged_is_never_revealed() {
    let server = Server::start();
    let app = &mut server.connect();
    rows(app, "CREATE DATABASE kept");
    rows(
        &mut open(&server, "kept"),
        "CREATE TABLE t AS SELECT 1 AS n",
    );
    with_full_disk(&server, || {
        let attempt = || {
            let (app, kept) = (&mut server.connect(), &mut open(&server, "kept"));
            for _ in 0..30 {
                assert_fails_to_log(app, "CREATE DATABASE IF NOT EXISTS lost");
                assert_fails_to_log(app, "DROP DATABASE IF EXISTS kept");
                assert_fails_to_log(kept, "INSERT INTO t VALUES (2)");
            }
        };
        thread::scope(|scope| drop([(); 4].map(|()| scope.spawn(attempt))));
    });
    assert_eq!(rows(app, "SHOW DATABASES"), ["app", "kept"]);
    assert_eq!(rows(&mut open(&server, "kept"), "SELECT * FROM t"), ["1"]);
    rows(app, "CREATE DATABASE lost; DROP DATABASE kept");
}

#[test]
fn postgresqls_options_are_taken_where_they_are_true() {
    let server = Server::with(&["--admin-password", "secret"]);
    let admin = &mut log_in(&server, "admin", "secret", "app").unwrap();
    rows(admin, "CREATE TABLE t AS SELECT 7");
    let sql = "CREATE USER ann PASSWORD 'x'; CREATE DATABASE copy WITH TEMPLATE = app OWNER admin; \
               CREATE DATABASE blank TEMPLATE template0 ENCODING 'utf8' LC_COLLATE = 'C' CONNECTION LIMIT -1";
    rows(admin, sql);
    for (name, tables) in [("copy", "1"), ("blank", "0")] {
        let client = &mut log_in(&server, "admin", "secret", name).unwrap();
        assert_eq!(rows(client, "SELECT count(*) FROM sqlite_schema"), [tables]);
    }
    for (options, code, named) in [
        ("ENCODING 'LATIN1'", "0A000", "ENCODING"),
        ("LC_COLLATE 'de_DE'", "0A000", "LC_COLLATE"),
        ("ICU_LOCALE 'de'", "0A000", "ICU_LOCALE"),
        ("OWNER ann", "0A000", "OWNER"),
        ("TEMPLATE app TEMPLATE copy", "42601", "twice"),
        ("TEMPLATE missing", UNKNOWN_DATABASE, "missing"),
    ] {
        assert_fails(
            admin,
            &format!("CREATE DATABASE other {options}"),
            code,
            named,
        );
    }
    assert_eq!(rows(admin, "SHOW DATABASES"), ["app", "blank", "copy"]);
}

#[test]
fn a_missing_postgres_database_is_an_empty_one_from_which_others_are_managed() {
    let mut server = Server::with(&["--admin-password", "secret"]);
    let admin = &mut log_in(&server, "admin", "secret", "postgres").unwrap();
    assert_eq!(rows(admin, "SELECT count(*) FROM sqlite_schema"), ["0"]);
    for write in ["CREATE TABLE t (a)", "PRAGMA user_version = 1", "VACUUM"] {
        assert_fails(admin, write, "25006", "does not exist");
    }
    rows(
        admin,
        "CREATE DATABASE shop; DROP DATABASE app; CREATE USER ann PASSWORD 'x'",
    );
    assert_eq!(rows(admin, "SHOW DATABASES"), ["shop"]);
    assert_eq!(refusal(&server, "ann", "wrong", "postgres").0, "28P01");

    // A real database of that name looks no different to a user who has no right to it.
    let other = &mut log_in(&server, "admin", "secret", "template1").unwrap();
    rows(other, "CREATE DATABASE postgres");
    let real = &mut log_in(&server, "admin", "secret", "postgres").unwrap();
    rows(real, "CREATE TABLE private AS SELECT 7");
    let ann = &mut log_in(&server, "ann", "x", "postgres").unwrap();
    assert_fails(ann, "SELECT * FROM private", "42P01", "private");
    assert_fails(ann, "CREATE DATABASE mine", "42501", "create databases");
    assert!(rows(ann, "SHOW DATABASES").is_empty());
    rows(other, "DROP DATABASE postgres; DROP USER ann");
    assert!(try_rows(ann, "SELECT 1").is_err());

    assert!(server.stop().success());
    let files = files_in(&server, "databases");
    assert!(
        !files
            .iter()
            .any(|name| name.contains("postgres") || name.contains("template"))
    );
}
